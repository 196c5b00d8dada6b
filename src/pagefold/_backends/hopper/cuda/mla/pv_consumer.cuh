// The two summing warpgroups. Each holds half of the columns of a tile's weighted values.
#pragma once

#include "mla/combine.cuh"
#include "mla/producer.cuh"
#include "mla/products.cuh"

namespace latent {

class Summer {
 public:
  DEVICE Summer(const Layer& layer, Shared& shared, int half, int warp, int first_tile, int end_tile)
      : layer_(layer),
        shared_(shared),
        half_(half),
        warp_(warp),
        tile_(first_tile),
        end_tile_(end_tile),
        refiller_(layer, shared, half, warp, first_tile, end_tile) {}

  DEVICE void run() {
    await_factors();
    recycle();
    if constexpr (kInvariant) run_segments();
    else run_tiles();
  }

 private:
  DEVICE void run_tiles() {
    do {
      const Stint stint(layer_, tile_);
      int left = stint.end() - stint.begin();
      UNROLL for (float& sum : sums_) sum = 0.0f;
      float2 factors;
      for (bool border = false; left > 0 || border; border = !border && u32(--left) % kRunBlocks == 0) {
        shared_.weighed[place_.stage].wait(place_.lap);
        if (border) end_run(sums_, shared_, place_, layer_.scratch->runs);
        factors = own_factors(shared_, place_, warp_);
        if (!border) add_block(sums_, shared_, place_, half_, factors, [] {});
        recycle();
      }
      if (uniform(Stint(layer_, tile_).holders().count) == 1) write_out(factors);
      else write_part();
    } while (++tile_ < end_tile_);
    fold_split_tiles();
  }

  DEVICE void run_segments() {
    for (int block = Stint(layer_, tile_).begin(); tile_ < end_tile_;) {
      UNROLL for (float& sum : sums_) sum = 0.0f;
      for (const int end = Stint(layer_, tile_).end_from(block); block < end; ++block)
        add_block(sums_, shared_, place_, half_, await_factors(), [] {}), recycle();
      await_factors();
      const float4 state = own_state(shared_, place_, warp_);
      recycle();
      finish_segment(block - 1, state);
      if (block == Stint(layer_, tile_).end()) block = 0, ++tile_;
    }
  }

  DEVICE void finish_segment(int block, float4 state) {
    const Tile& tile = Stint(layer_, tile_).tile;
    float top[2] = {state.x, state.y}, total[2] = {state.z, state.w}, factors[2] = {};
    if (16 * warp_ >= uniform(tile.count) * kGroup) return;
    if (!Segments(tile).climb(layer_, tile.parting(), block, own_head(), 4 * half_ + warp_, top, total, sums_))
      return;
    const bool writes_lse = half_ == 0 && opaque(threadIdx.x) % 4u == 0;
    UNROLL for (int r = 0; r < 2; ++r)
      if (const Query query(layer_, tile, own_head(), own_row(r)); query.live)
        factors[r] = finish_row(layer_, query, top[r], total[r], writes_lse) * cache_scale(layer_);
    write_out({factors[0], factors[1]});
  }

  DEVICE float2 await_factors() {
    shared_.weighed[place_.stage].wait(place_.lap);
    return own_factors(shared_, place_, warp_);
  }

  DEVICE void recycle() {
    refiller_.recycle(place_);
    place_.advance();
  }

  DEVICE int own_row(int r) const { return 16 * warp_ + opaque(threadIdx.x) % 32u / 4 + 8 * r; }

  DEVICE void write_out(float2 factors) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const Query query(layer_, Stint(layer_, tile_).tile, own_head(), own_row(r));
      if (!__any_sync(kWholeWarp, query.live)) return;
      short* out = query.out(layer_) + column_of(first_quad(half_));
      UNROLL for (int j = 0; j < kHalfDim / 16; ++j)
        write_quad(out + 16 * j, quad_of(sums_, r, j), r ? factors.y : factors.x, query.live);
    }
  }

  DEVICE bool leads() const { return opaque(threadIdx.x) == kGroupThreads; }
  DEVICE u32* counter(Holders holders) const {
    return layer_.counters->decode_arrivals[holders.first * kKvHeads + own_head()];
  }

  DEVICE void write_part() {
    const Stint stint(layer_, tile_);
    const Holders holders = stint.holders();
    write_sums(partial_of(layer_, holders, stint.share.piece), sums_, half_, warp_, uniform(stint.tile.count) * kGroup);
    named_sync(kSummingMeeting, 2 * kGroupThreads);
    if (tile_ + 1 < end_tile_ && leads()) shared_.duties[0] = pass_by(counter(holders), holders.count);
    __syncwarp();
  }

  // Folding needs the registers of the sums, so even that of the share's first tile waits until now.
  DEVICE void fold_split_tiles() {
    // What the fold needs is read beforehand, since waiting empties L1.
    const Share& share = share_of(layer_);
    Split split(layer_, Stint(layer_, end_tile_ - 1));
    const Holders holders = split.holders;
    const bool stays = split.rows * holders.count > kRowsInOneTrip;
    if (leads() && holders.count > 1)
      shared_.duties[1] = stays ? stay(counter(holders), holders.count) : pass_by(counter(holders), holders.count);
    __syncwarp();
    named_sync(kSummingMeeting, 2 * kGroupThreads);
#pragma unroll 1
    for (int last = 1;; last = 0, split = {layer_, Stint(layer_, share.first_tile)}) {
      const Duty duty{uniform(shared_.duties[last].rank), uniform(shared_.duties[last].helpers)};
      if (duty.helpers > 0) fold(layer_, split, duty, 4 * half_ + warp_);
      if (!last || uniform(shared_.duties[0].helpers) == 0) break;
    }
    if (leads() && holders.count > 1 && stays) leave(counter(holders), holders.count);
  }

  const Layer& layer_;
  Shared& shared_;
  const int half_, warp_;
  int tile_;
  const int end_tile_;
  Refiller refiller_;
  Place place_;
  float sums_[kHalfDim / 2];
};

}  // namespace latent
