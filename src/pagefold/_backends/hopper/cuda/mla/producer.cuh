// No registers are left for warps that only load, so each PV warp is also the producer of its own rows of the ring.
#pragma once

#include "mla/copies.cuh"

namespace latent {

DEVICE u64 policy_of(const Stripe& stripe) { return stripe.rereads ? l2_policy<false>() : l2_policy<true>(); }

// As in dense/warm_up.cuh, by the PV warps.
DEVICE void warm_up(const Layer& layer, int warp) {
  constexpr int kBlocks = 3;
  const Stripe& stripe = stripe_of(layer);
  if (stripe.first_tile == stripe.end_tile) return;
  if (const Query query(layer, stripe.tile, own_head(), 8 * warp + lane_id() / 4); query.live) {
    for (int line = lane_id() % 4; line < kValueDim / 64; line += 4) prefetch(query.q(layer) + 64 * line);
    if (kRopeDim > 0) prefetch(query.q_rope(layer));
  }

  const Blocks blocks(stripe.tile, kKeys);
  const int box = warp + kWarps * lane_id(), index = stripe.first_block + box / 4;
  const int key = blocks[index].first + box % 4 * kBoxKeys, slot = slot_of(stripe.tile.source, key);
  const int end = stripe.first_tile + 1 == stripe.end_tile ? stripe.end_block : blocks.count();
  if (!kByBoxes || box >= 4 * kBlocks || index >= end || key >= blocks[index].hi) return;
  if ((kPaired && box % 2 != rank_in_pair()) || is_unshared(stripe.tile, index)) return;
  const int page = __ldcg(layer.table.entry(stripe.tile.source, key));
  prefetch_box(layer.keys.boxes, {0, slot, 0, page}, policy_of(stripe));
  prefetch_box(layer.keys.boxes, {0, slot, Landing<kKvBytes>::Layout::kPanels, page}, policy_of(stripe));
  if (kRopeDim > 0) prefetch_box(layer.values.boxes, {0, slot, 0, page}, policy_of(stripe));
}

class Producer {
 public:
  DEVICE Producer(const Layer& layer, Shared& shared, int half, int warp, int first_tile, int end_tile)
      : layer_(layer),
        shared_(shared),
        half_(half),
        warp_(warp),
        policy_(policy_of(stripe_of(layer))),
        end_tile_(end_tile),
        tile_(first_tile) {
#pragma unroll 1
    for (int stage = 0; stage < kStages && tile_ <= end_tile_; ++stage) load({stage, 0}, true);
  }

  // The warp is done with a stage. Nobody arrives for a refill that will not come, since the mate may have left.
  DEVICE void recycle(Place place) {
    if (tile_ > end_tile_) return;
    __syncwarp();
    if (half_ == 0) release(shared_.rings[0].empty[place.stage]);
    release(shared_.rings[1].empty[place.stage]);
    shared_.rings[half_].empty[place.stage].wait(place.lap);
    load({place.stage, place.lap ^ 1}, false);
  }

 private:
  static constexpr int kBorder = -1, kPause = -2;  // the latter lies between two runs

  DEVICE static bool holds_keys(int block) { return block >= 0; }

  DEVICE static int own_row() { return opaque(threadIdx.x) % u32{kBoxKeys}; }

  DEVICE static void release(Barrier& empty) {
    empty.arrive_as_warp();
    if constexpr (kPaired) arrive_at_mate(empty);
  }

  DEVICE void load(Place place, bool at_start) {
    Barrier& full = shared_.rings[half_].full[place.stage];
    Barrier& landed = kFp8 ? shared_.landed[half_][place.stage] : full;
    const int current = block_;
    const bool is_block = holds_keys(current);
    if (kFp8 && !is_block) arrive_for_warp(landed);  // keeps its phases in step
    if (is_block) {
      const Landing<kKvBytes> to(shared_, place.stage, half_, warp_);
      const int page = next_page();
      const bool goes_on = kFindsBoxes && block_ + 1 < whole_end_;
      if constexpr (kFindsBoxes)
        entry_ = load_4_if(layer_.table.entries + u32(origin_ + (block_ + 1) * kKeys + own_row()), goes_on, 0);
      if constexpr (kByBoxes)
        copy_boxes(layer_, to, uniform(page), uniform(slot_), warp_ % 2 == rank_in_pair(), policy_, landed);
      else if (kFindsBoxes && __all_sync(kWholeWarp, (page >= 0) & (page - own_row() == uniform(page))))
        copy_boxes(layer_, to, uniform(page), 0, warp_ % 2 == rank_in_pair(), policy_, landed);
      else copy_rows(to, address_of(page), address_of(page) + kValueDim * kKvBytes, page >= 0, landed);
      if (++block_ < end_) {
        if (!goes_on) look_up(StripeTile(layer_, tile_, at_start).tile);
      } else if (end_ < StripeTile(layer_, tile_, at_start).end()) {
        block_ = kPause;
      } else {
        block_ = kBorder, ++tile_;
      }
    } else if (current == kPause) {
      block_ = end_, end_ = StripeTile(layer_, tile_).end_from(end_);
      look_up(StripeTile(layer_, tile_).tile);
      arrive_for_warp(full);
    } else if (tile_ < end_tile_) {
      const StripeTile held(layer_, tile_, at_start);
      const Query query(layer_, held.tile, own_head(), warp_ * kBoxKeys + own_row());
      block_ = held.begin(), end_ = held.end_from(block_);
      look_up(held.tile);
      copy_rows(Landing<2>(shared_, place.stage, half_, warp_), query.q(layer_), query.q_rope(layer_), query.live,
                full);
    } else {
      arrive_for_warp(full);
      admit_next_kernel();  // only now, so that its `warm_up` has memory to itself
      ++tile_;
    }
    if constexpr (kFp8) {
      if (holds_keys(previous_)) widen(place.previous());
      previous_ = current;
    }
  }

  DEVICE void widen(Place place) const {
    shared_.landed[half_][place.stage].wait(place.lap);
    widen_in_place({shared_, place.stage, half_, warp_});
    arrive_for_warp(shared_.rings[half_].full[place.stage]);
  }

  // The page of the lane's next key; -1 if it is not needed. It is first used a block later.
  DEVICE void look_up(const Tile& tile) {
    const SourceBlock block = block_of(layer_, tile, block_);
    const int key = block.first + warp_ * kBoxKeys + own_row();
    const bool needed = key < block.hi && (kByBoxes || block.lo <= key);
    slot_ = kPageSize > 0 ? slot_of(block.source, key) : min(u32(block.source) + key, u32(layer_.slots));
    entry_ = kPageSize > 0 ? layer_.table.page(block.source, key, needed) : needed && slot_ < layer_.slots ? 0 : -1;
    if constexpr (kFindsBoxes) {
      const int hi = kJoinsTiles && tile.prefix >= 0 && !is_unshared(tile, block_) ? tile.inner_hi : block.hi;
      const u64 row = u64{u32(block.source)} * u32(layer_.table.width);
      origin_ = uniform(u32(row) + key - block_ * kKeys);
      whole_end_ = uniform((row + hi) >> 32 ? 0 : block_ + (hi - block.first) / kKeys);
    }
  }

  DEVICE int next_page() const { return entry_ < layer_.pages ? int(entry_) : -1; }
  DEVICE const char* address_of(int page) const {
    const Side& side = layer_.keys;
    return side.address + u64{u32(page)} * u32(side.page_stride) + u64{slot_} * u32(side.slot_stride);
  }

  const Layer& layer_;
  Shared& shared_;
  const int half_, warp_;
  const u64 policy_;
  const int end_tile_;
  int tile_, block_ = kBorder, end_;  // what comes next: the border before this tile, or one of its blocks
  u32 entry_, slot_;
  // Loads return in order, so on pages of 1 a look at the tile would wait for copies and entries. These spare it, while
  // blocks go on in one row of the table.
  u32 origin_;     // where among the table's entries the warp's keys of block 0 would be
  int whole_end_;  // of the blocks that follow from it
  int previous_ = kBorder;
};

}  // namespace latent
