// Brings a decode share's first keys into L2 while the kernel before this one ends. That is a hint, so it does not
// matter what that kernel still writes. The plan can be read: a planner admits no kernel until it is done.
#pragma once

#include "layer.cuh"

// For one warp, with a lane for each box.
DEVICE void warm_up(const Layer& layer) {
  constexpr int kBlocks = 2;  // more gained nothing
  const Workspace& work = *layer.work;
  const Share& share = work.shares[blockIdx.x];
  if (share.first_tile == share.end_tile || work.queues[kPrefixRound].jobs) return;
  const Blocks blocks(share.tile, kDecodeKeys);
  const int end = share.first_tile + 1 == share.end_tile ? share.end_block : blocks.count();
  const int offset = lane_id() * kBoxKeys, index = share.first_block + offset / kDecodeKeys;
  const int key = blocks[index].first + offset % kDecodeKeys;
  if (offset >= kBlocks * kDecodeKeys || index >= end || key >= blocks[index].hi) return;
  // The caller's table may yet change, so the entry must not stay in L1.
  const int page = kPageSize ? __ldcg(reinterpret_cast<const int*>(work.table.entry(share.tile.source, key))) : 0;
  const int slot = slot_of(share.tile.source, key);
  if (!kPageSize && slot + kBoxKeys > layer.slots) return;  // the map of boxes cannot see a ragged cache's end
  prefetch_box(layer.keys.boxes, slot, layer.keys.first_panel(share.head), page, l2_policy<true>());
  prefetch_box(layer.values.boxes, slot, layer.values.first_panel(share.head), page, l2_policy<true>());
}
