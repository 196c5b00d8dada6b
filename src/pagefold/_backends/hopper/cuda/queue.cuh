// Prefill and prefix tiles become a queue of jobs.
#pragma once

#include "tiles.cuh"

constexpr float kJobBlocks = 0.5f, kPartBlocks = 2.0f;  // what a job, and a part's partial result, cost in blocks

// What cutting every tile into parts of at most `limit` blocks would give.
struct Cutting {
  int limit, parts;
  bool fits;
  float duration;  // in blocks
};

DEVICE Cutting try_cutting(const Tiles& tiles, const Load& load, int limit, int processors) {
  i64 counts = 0;  // all parts in the low half, those of split tiles in the high half
  int longest = 0;
  tiles.for_each([&](const Tile& tile) {
    const int blocks = Blocks(tile, kPrefillKeys).count(), parts = ceil_div(blocks, limit);
    counts += parts + (parts > 1 ? i64{parts} << 32 : 0), longest = max(longest, ceil_div(blocks, parts));
  });
  const Tally all = tally(counts, longest);
  const int parts = int(all.sum), split = int(all.sum >> 32);
  const float mean = (load.total + kPartBlocks * split) / parts + kJobBlocks;
  const float waves = ceil_div(i64{parts} * kKvHeads, i64{processors});
  return {limit, parts, i64{split} * kKvHeads <= kPrefillSlots,
          fmaxf(waves * mean, all.most + (split ? kPartBlocks : 0))};
}

// Whole tiles, unless a few long ones would leave processors idle.
DEVICE Cutting choose_cutting(const Step& step, const Tiles& tiles, const Load& load, int processors) {
  const int share = int(min(ceil_div(load.total, i64{max(processors / kKvHeads, 1)}), i64{kMaxLength}));
  Cutting best{load.longest, tiles.count, true, 0.0f};
  if (step.forced_splits) {
    const Cutting forced = try_cutting(tiles, load, ceil_div(load.longest, step.forced_splits), processors);
    return forced.fits ? forced : best;
  }
  if (load.longest <= share / 4) return best;
  best = try_cutting(tiles, load, load.longest, processors);
  for (int waves = 1; waves <= 3; ++waves) {
    // One warp folds all parts of its rows, so more parts than this would take longer than computing one.
    const int limit = max(ceil_div(share, waves), int(sqrtf(load.longest)) + 1);
    const Cutting cutting = try_cutting(tiles, load, limit, processors);
    if (cutting.fits && cutting.duration < best.duration) best = cutting;
  }
  return best;
}

// Queues the parts, longest first, by a counting sort. Order and slots may differ between runs; results do not.
DEVICE void queue_parts(const Tiles& tiles, int limit, Part* queue) {
  __shared__ int places[kPlanThreads], slots;
  const auto for_each_tile = [&](auto visit) {
    tiles.for_each([&](const Tile& tile) {
      const int blocks = Blocks(tile, kPrefillKeys).count(), parts = ceil_div(blocks, limit);
      const int bucket = int(i64{limit - ceil_div(blocks, parts)} * kPlanThreads / limit);
      visit(tile, parts, atomicAdd(&places[bucket], parts));
    });
    __syncthreads();
  };
  places[threadIdx.x] = slots = 0;
  __syncthreads();
  for_each_tile([](const Tile&, int, int) {});
  places[threadIdx.x] = int(running_sum(places[threadIdx.x]).before);
  __syncthreads();
  for_each_tile([&](const Tile& tile, int parts, int place) {
    const int slot = parts > 1 ? atomicAdd(&slots, parts) : 0;
    for (int part = 0; part < parts; ++part) queue[place + part] = {tile, part, parts, slot};
  });
}

// For `processors` on average, of which those from `first_free` on can start at once.
DEVICE Queue queue_tiles(const Step& step, Round round, const Tiles& tiles, const Load& load, int processors,
                         int first_free) {
  if (tiles.count == 0) return {};
  const Cutting cutting = choose_cutting(step, tiles, load, processors);
  queue_parts(tiles, cutting.limit, step.work->parts(round, step.tokens));
  const i64 interleaved_heads = ceil_div(i64{cutting.limit} * kProcessors * 5 / 4, load.total);
  return {cutting.parts * kKvHeads, int(min(interleaved_heads, i64{kKvHeads})), first_free};
}
