// Brings a processor's first decode keys into L2 while the kernel before this one ends. That is a hint, so it does not
// matter what that kernel still writes. The plan can be read: a planner admits no kernel while it may change it.
#pragma once

#include "common/layer.cuh"
#include "common/segments.cuh"

// The start of a tile's blocks [begin, end), with a lane for each box.
template <int kKeys>
DEVICE void prefetch_blocks(const Layer& layer, const Tile& tile, int begin, int end, int head) {
  constexpr int kAhead = 256;  // keys; more gained nothing
  const int offset = lane_id() * kBoxKeys, index = begin + offset / kKeys;
  const Block block = Blocks(tile, kKeys)[index];
  const int key = block.first + offset % kKeys;
  if (offset >= kAhead || index >= end || key >= block.hi || (kInvariant && key + kBoxKeys <= block.lo)) return;
  const int page = kPageSize ? __ldcg(layer.table.entry(tile.source, key)) : 0;
  const int slot = slot_of(tile.source, key);
  if (!kPageSize && slot + kBoxKeys > layer.slots) return;  // the map of boxes cannot see a ragged cache's end
  const auto bring = [](int, int, const TensorMap& map, Corner at) { prefetch_box(map, at, l2_policy<true>()); };
  layer.keys.for_each_copy<kKeyCoding, kKeyDim>(slot, head, page, bring);
  layer.values.for_each_copy<kValueCoding, kValueDim>(slot, head, page, bring);
}

// For one warp.
DEVICE void warm_up(const Layer& layer) {
  Workspace& work = *layer.work;
  const u32 own = own_processor();
  if constexpr (kInvariant) {
    const Queue& queue = work.queues[place_of(kDecodeRound)];
    if (int(own) >= min(queue.jobs, queue.first_free)) return;
    const Split& split = work.queued(kDecodeRound, layer.planned_tokens, queue.jobs / kKvHeads)[own / kKvHeads];
    const auto begin = [&](int of) { return SegmentTree(split.tile).begin_of(of, split.tile.splitting().span); };
    prefetch_blocks<kPrefillKeys>(layer, split.tile, begin(split.number), begin(split.number + 1), own % kKvHeads);
  } else {
    const Stripe& stripe = work.stripes[own];
    if (stripe.first_tile == stripe.end_tile || work.queues[kPrefixRound].jobs) return;
    const int end =
        stripe.first_tile + 1 == stripe.end_tile ? stripe.end_block : Blocks(stripe.tile, kDecodeKeys).count();
    prefetch_blocks<kDecodeKeys>(layer, stripe.tile, stripe.first_block, end, stripe.head);
  }
}
