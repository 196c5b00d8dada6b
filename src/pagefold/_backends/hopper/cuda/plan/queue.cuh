// Prefill and prefix tiles become a queue of jobs.
#pragma once

#include "common/segments.cuh"
#include "plan/tiles.cuh"

constexpr float kJobBlocks = 0.5f, kSplitBlocks = 2.0f;  // what a job, and a split's partial, cost in blocks

// One tile in splits of at most `limit` blocks, as far as an invariant plan's segments allow.
struct Cut {
  int splits, longest, slots, span;

  DEVICE Cut(const Tile& tile, int limit) {
    const int blocks = Blocks(tile, kPrefillKeys).count();
    if constexpr (kInvariant) {
      const SegmentTree tree(tile);
      span = tree.span_for(limit), splits = tree.splits(span);
      longest = min(blocks, 1 << span), slots = tree.slots(span);
    } else {
      splits = ceil_div(blocks, limit), longest = ceil_div(blocks, splits), slots = splits > 1 ? splits : 0;
    }
  }
};

// A queue's slots for the partials of split tiles, each for all KV heads.
struct Room {
  int first = 0, count = kPrefillSlots / kKvHeads;
};

// What cutting every tile into splits of at most `limit` blocks would give.
struct Cutting {
  int limit, splits;
  bool fits;
  float duration;  // in blocks
};

DEVICE Cutting try_cutting(const Tiles& tiles, const Load& load, int limit, int processors, Room room) {
  i64 counts = 0;  // all splits in the low half, those of split tiles in the high half
  int longest = 0;
  tiles.for_each([&](const Tile& tile) {
    const Cut cut(tile, limit);
    counts += cut.splits + (i64{cut.slots} << 32), longest = max(longest, cut.longest);
  });
  const Tally all = tally(counts, longest);
  const int splits = int(all.sum), partials = int(all.sum >> 32);
  const float mean = (load.total + kSplitBlocks * partials) / splits + kJobBlocks;
  const float waves = ceil_div(i64{splits} * kKvHeads, i64{processors});
  return {limit, splits, partials <= room.count, fmaxf(waves * mean, all.most + (partials ? kSplitBlocks : 0))};
}

// Whole tiles, unless a few long ones would leave processors idle.
DEVICE Cutting choose_cutting(const Step& step, const Tiles& tiles, const Load& load, int processors, Room room) {
  const int even = int(min(ceil_div(load.total, i64{max(processors / kKvHeads, 1)}), i64{kMaxLength}));
  Cutting best{load.longest, tiles.count, true, 0.0f};
  if (step.forced_splits) {
    const Cutting forced = try_cutting(tiles, load, ceil_div(load.longest, step.forced_splits), processors, room);
    return forced.fits ? forced : best;
  }
  if (load.longest <= even / 4) return best;
  best = try_cutting(tiles, load, load.longest, processors, room);
  for (int waves = 1; waves <= 3 + kInvariant; ++waves) {
    // One warp combines all splits of its rows, so more splits than this would take longer than computing one.
    // An invariant plan combines in pairs, and its splits are powers of two.
    const int limit = kInvariant ? max(min(even, load.longest) * 4 >> waves, 1)
                                 : max(ceil_div(even, waves), int(sqrtf(load.longest)) + 1);
    const Cutting cutting = try_cutting(tiles, load, limit, processors, room);
    if (cutting.fits && cutting.duration < best.duration) best = cutting;
  }
  return best;
}

// Queues the splits, longest first, by a counting sort. Order and slots may differ between launches; results do not.
DEVICE void queue_splits(const Tiles& tiles, int limit, Split* queue, Room room) {
  __shared__ int places[kPlanThreads], slots;
  const auto for_each_tile = [&](auto visit) {
    tiles.for_each([&](const Tile& tile) {
      const Cut cut(tile, limit);
      const int bucket = int(i64{max(limit - cut.longest, 0)} * kPlanThreads / limit);
      visit(tile, cut, atomicAdd(&places[bucket], cut.splits));
    });
    __syncthreads();
  };
  places[threadIdx.x] = 0, slots = room.first;
  __syncthreads();
  for_each_tile([](const Tile&, const Cut&, int) {});
  places[threadIdx.x] = int(running_sum(places[threadIdx.x]).before);
  __syncthreads();
  for_each_tile([&](Tile tile, const Cut& cut, int place) {
    const int slot = cut.slots ? atomicAdd(&slots, cut.slots) : 0;
    if constexpr (kInvariant) tile.set_splitting(cut.span, slot);
    for (int split = 0; split < cut.splits; ++split) queue[place + split] = {tile, split, cut.splits, slot};
  });
}

// For `processors` on average, of which those from `first_free` on can start at once.
DEVICE Queue queue_tiles(const Step& step, Round round, const Tiles& tiles, const Load& load, int processors,
                         int first_free, Room room = {}) {
  if (tiles.count == 0) return {};
  const Cutting cutting = choose_cutting(step, tiles, load, processors, room);
  queue_splits(tiles, cutting.limit, step.work->queued(round, step.tokens, cutting.splits), room);
  const i64 interleaved_heads = ceil_div(i64{cutting.limit} * kProcessors * 5 / 4, load.total);
  return {cutting.splits * kKvHeads, int(min(interleaved_heads, i64{kKvHeads})), first_free};
}
