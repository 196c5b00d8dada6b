// Chooses the keys that are widened or gathered once, before prefill, and cuts them into slabs: see dense/widening.cuh.
#pragma once

#include "common/segments.cuh"
#include "plan/costs.cuh"

// To widen in place adds a quarter to a block's time with FP8 and a scale for each head, and over half with others.
// To gather adds up to a quarter, and less in a short step.
// In such additions, this is what widening a block ahead costs, and what the round costs each processor besides.
constexpr int kBlockCost = kScaled ? 4 : 8, kRoundCost = kScaled ? 11 : kCoded ? 27 : 100;

// The keys from a request's first tile to its last, if tile `index` is the first, and what widening them would save.
struct Candidate {
  int lo = 0, hi = 0;
  i64 saving = 0;

  DEVICE Candidate(const Step& step, const Tiles& tiles, int index, int laborious) {
    if (index >= tiles.count) return;
    const Tile& first = tiles.first[index];
    const Row& row = step.rows[first.token];
    const int count = min(ceil_div(row.query_len, kPrefillTokens), tiles.count - index);
    if (row.index || count <= kBlockCost) return;
    const Tile& last = tiles.first[index + count - 1];
    if (!first.plain || !last.plain || first.lo >= min(first.hi, last.hi)) return;
    const auto blocks = [](const Tile& tile) { return i64{Blocks(tile, kPrefillKeys).count()}; };
    const i64 additions = count * (blocks(first) + blocks(last)) / 2 * laborious / kAll;
    const i64 gain = additions - kBlockCost * blocks({.lo = first.lo, .hi = last.hi});
    if (gain > 0) lo = first.lo, hi = last.hi, saving = min(gain, i64{kMaxLength});
  }
};

// Tells the tiles where their widened keys are. Room goes to the first requests, and to a request's first keys.
// Returns the number of slabs.
DEVICE int cut_slabs(const Step& step, const Tiles& tiles, int laborious) {
  const int room = min(step.tokens / kTokensASlab, kSlabs);
  int taken = 0;
  for (int first = 0; first < tiles.count && taken < room; first += kPlanThreads) {
    const int index = first + threadIdx.x;
    const Candidate keys(step, tiles, index, laborious);
    const int origin = Blocks({.lo = keys.lo}, kPrefillKeys).origin(), wanted = ceil_div(keys.hi - origin, kSlabKeys);
    const Scan scan = running_sum(wanted);
    const int slab = int(min(taken + scan.before, i64{room})), count = min(wanted, room - slab);
    taken = int(min(taken + scan.total, i64{room}));
    if (count == 0) continue;
    Tile tile{.alone = true, .source = tiles.first[index].source, .prefix = SegmentTree::kWhole, .hi = keys.lo};
    for (int i = 0; i < count; ++i) {
      tile.lo = tile.hi, tile.hi = min(origin + (i + 1) * kSlabKeys, keys.hi);
      step.work->slabs[slab + i] = {tile, 0, 1, slab + i};
    }
    const int end = origin + ceil_div(tile.hi - origin, kPrefillKeys) * kPrefillKeys;
    tiles.first[index].set_widened({(slab * kSlabKeys - origin) / kBoxKeys, end});
  }
  __syncthreads();
  // A request's later tiles follow its first, unless a span takes them further back.
  tiles.for_each([&](Tile& tile) {
    const Tile& first = (&tile)[-min(step.rows[tile.token].index / kPrefillTokens, int(&tile - tiles.first))];
    if (tile.plain && tile.lo >= first.lo) tile.set_widened(first.widened());
  });
  __syncthreads();
  return taken;
}

// Returns what is left of `Costs::laborious`.
DEVICE int queue_slabs(const Step& step, const Tiles& tiles) {
  const int laborious = laborious_share(step, tiles);
  if constexpr (!kWidensAhead) return laborious;
  i64 saving = 0;
  tiles.for_each([&](const Tile& tile) { saving += Candidate(step, tiles, &tile - tiles.first, laborious).saving; });
  const int least = step.forced_splits ? 0 : kRoundCost * kProcessors;
  const bool pays = tiles.count > kBlockCost && sum_of(saving) * kKvHeads > least;
  const int slabs = pays ? cut_slabs(step, tiles, laborious) : 0;
  if (threadIdx.x == 0) step.work->queues[kQueues - 1] = {slabs * kKvHeads, kKvHeads, kProcessors};
  return slabs ? 0 : laborious;
}
