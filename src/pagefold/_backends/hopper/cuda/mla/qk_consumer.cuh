// The latent kernel's QK consumer: its way through a stripe, its masks and its LSE.
#pragma once

#include "common/scores.cuh"
#include "mla/combine.cuh"
#include "mla/products.cuh"

namespace latent {

class QkConsumer : QkProduct<!kByBoxes || kFp8> {
 public:
  DEVICE QkConsumer(const Layer& layer, Shared& shared, int warp)
      : QkProduct(shared, warp), layer_(layer), scale_(layer.scale * cache_scale(layer)) {}

  DEVICE void consume(int first_tile, int end_tile) {
    float2 factors = {};
    u32 flags = 0;
    for (tile_ = first_tile; tile_ < end_tile; ++tile_) {
      const StripeTile held(layer_, tile_);
      const Tile& tile = held.tile;
      const int origin = Blocks(tile, kKeys).origin(), begin = held.begin();
      int end = held.end_from(begin);
      const int inner_begin = uniform(ceil_div(tile.inner_lo - origin, kKeys));
      const int inner_end = uniform((tile.inner_hi - origin) / kKeys);
      prefetch_bounds();
      cross_border<true>(factors, flags);
      softmax_ = {};
      for (int index = begin; index < end; ++index) {
        weigh(index, index < inner_begin || index >= inner_end, index + 1 == end);
        if (index + 1 < end) continue;
        const StripeTile own(layer_, tile_);
        flags = run_flags(end - own.begin() > kRunBlocks, end < own.end());
        if (!kInvariant && __builtin_expect(flags, 0)) end_run(flags, layer_.scratch->runs[blockIdx.x]);
        if (flags & kPrecedesRun) cross_border<false>({}, flags), softmax_ = {}, end = own.end_from(end);
      }
      if constexpr (!kInvariant) factors = finish_tile();
    }
    admit_next_kernel();
    cross_border<false>(factors, flags);
  }

 private:
  DEVICE const Tile& tile() const { return StripeTile(layer_, tile_).tile; }

  DEVICE void prefetch_bounds() const {
    const u32 lane = opaque(threadIdx.x) % 32u;
    if (const Query query(layer_, tile(), own_head(), 16 * warp_ + lane % 16); query.live)
      prefetch_to_l1(&layer_.rows[query.token].lo + lane / 16 * 4);  // for `seen_word`
  }

  // Returns what turns the sums of a whole tile into its output. A split leaves its partial for the combine instead.
  DEVICE float2 finish_tile() {
    const StripeTile held(layer_, tile_);
    const Holders holders = held.holders();
    const u32 lane = opaque(threadIdx.x) % 32u;
    float factors[2] = {};
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = 16 * warp_ + lane / 4 + 8 * r;
      const Query query(layer_, held.tile, own_head(), row);
      const float row_max = softmax_.row_max[r], row_sum = sum_across_row(softmax_.row_sum[r]);
      if (holders.count > 1) partial_of(layer_, holders, held.stripe.number).states[row] = {row_max, row_sum};
      else if (query.live)
        factors[r] = finish_row(layer_, query, row_max, row_sum, lane % 4 == 0) * cache_scale(layer_);
    }
    return {factors[0], factors[1]};
  }

  // What an edge block needs is looked up under its product.
  DEVICE void weigh(int index, bool edge, bool last) {
    u32 seen = 0;
    bool unshared = false, ragged = false;
    multiply([&] {
      if (!edge) return;
      const SourceBlock block = block_of(layer_, tile(), index);
      seen = seen_word(block, index), unshared = is_unshared(tile(), index);
      ragged = block.lo > block.first || block.hi < block.first + kKeys;
    });
    const bool spoilt = kJoinsTiles && edge && __any_sync(kWholeWarp, unshared) && spoil_scores();
    const int row = Has::alibi_slopes || kBiased ? 16 * warp_ + opaque(threadIdx.x) % 32u / 4 : 0;
    const auto first_key = [&] { return block_of(layer_, tile(), index).first; };
    const auto query_of = [&](int r) { return Query(layer_, tile(), own_head(), row + 8 * r); };
    float2 rates;
    modify_scores(scores_, rates, {scale_, scale_}, layer_, first_key, query_of);
    if constexpr (kBiased) add_bias(scores_, rates, layer_, first_key(), query_of);
    if (edge) hide(seen);
    pass_weights(rates.x, last, [&] {
      if (kByBoxes && edge && __any_sync(kWholeWarp, ragged)) clear_unneeded(block_of(layer_, tile(), index));
      if (spoilt) clear_non_finite();
    });
  }

  // The four threads that share two rows each work out one word of one row.
  DEVICE u32 seen_word(const SourceBlock& block, int index) const {
    const u32 lane = opaque(threadIdx.x) % 32u;
    const int first = block.first + lane % 2 * 32;
    Row row = Query(layer_, tile(), own_head(), 16 * warp_ + lane / 4 + lane / 2 % 2 * 8).bounds(layer_);
    if constexpr (kInvariant) row = Blocks(tile(), kKeys).confined(row, index);
    if (kJoinsTiles && row.request != block.source) return 0;
    return row.seen(first) & bits_within(block.lo, block.hi, first);
  }

  DEVICE void hide(u32 word) {
    u32 seen[2][2];
    UNROLL for (int i = 0; i < 4; ++i)
      seen[i / 2][i % 2] = __shfl_sync(kWholeWarp, word, i, 4) >> opaque(threadIdx.x) % 4u * 2;
    hide_unseen(scores_, seen);
  }

  // A box comes whole, and its slots that the tile does not need may hold NaN, which a weight of zero would not cancel.
  DEVICE void clear_unneeded(const Block& block) {
    const u32 thread = opaque(threadIdx.x) % u32{kGroupThreads};
    char* half = shared_.halves[thread / 32 % 2].bytes + place_.stage * Half::kBytes;
    const auto clear = [&](int begin, int end) {
#pragma unroll 1
      for (int key = begin + thread / 64; key < end && thread % 32 < kHalfDim / 8; key += 2)
        *reinterpret_cast<uint4*>(half + Half::offset(key, thread % 32)) = {};
    };
    const int hi = min(block.hi - block.first, kKeys);
    clear(0, block.lo - block.first), clear(hi, ceil_div(hi, kBoxKeys) * kBoxKeys);
  }

  // In a joint tile, one request's NaN or infinity must not reach the others. Values are keys too, so it shows in every
  // row's scores. Those become NaN, for the rows that see the key, and the value is cleared. Returns whether any did.
  DEVICE bool spoil_scores() {
    float zeros[2] = {};
    UNROLL for (int i = 0; i < kKeys / 4; ++i) zeros[i % 2] = fmaf(scores_[i / 2 * 4 + i % 2], 0.0f, zeros[i % 2]);
    if (__builtin_expect(__all_sync(kWholeWarp, zeros[0] == zeros[1]), 1)) return false;
    UNROLL for (float& score : scores_) score = fmaf(score, 0.0f, score);
    return true;
  }

  DEVICE void clear_non_finite() {
    constexpr u32 kExponents = kFormat == Format::bf16 ? 0x7f807f80 : 0x7c007c00;
    const u32 thread = opaque(threadIdx.x) % u32{kGroupThreads};
    u32* pairs = reinterpret_cast<u32*>(shared_.halves[thread / 64].bytes + place_.stage * Half::kBytes);
#pragma unroll 2
    for (u32 pair = thread % 64; pair < Half::kBytes / 4; pair += 64)
      pairs[pair] &= ~__vcmpeq2(pairs[pair] & kExponents, kExponents);
  }

  const Layer& layer_;
  const float scale_;
  int tile_;
};

}  // namespace latent
