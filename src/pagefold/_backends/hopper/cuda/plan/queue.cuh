// Prefill and prefix tiles become a queue of jobs.
#pragma once

#include "common/segments.cuh"
#include "plan/tiles.cuh"

constexpr float kJobBlocks = 0.5f, kPartBlocks = 2.0f;  // what a job, and a part's partial result, cost in blocks

// One tile in parts of at most `limit` blocks, as far as an invariant plan's segments allow.
struct Cut {
  int parts, longest, slots, span;

  DEVICE Cut(const Tile& tile, int limit) {
    const int blocks = Blocks(tile, kPrefillKeys).count();
    if constexpr (kInvariant) {
      const Segments segments(tile);
      span = segments.span_for(limit), parts = segments.parts(span);
      longest = min(blocks, 1 << span), slots = segments.slots(span);
    } else {
      parts = ceil_div(blocks, limit), longest = ceil_div(blocks, parts), slots = parts > 1 ? parts : 0;
    }
  }
};

// A queue's slots for the parts of split tiles, each for all KV heads.
struct Room {
  int first = 0, count = kPrefillSlots / kKvHeads;
};

// What cutting every tile into parts of at most `limit` blocks would give.
struct Cutting {
  int limit, parts;
  bool fits;
  float duration;  // in blocks
};

DEVICE Cutting try_cutting(const Tiles& tiles, const Load& load, int limit, int processors, Room room) {
  i64 counts = 0;  // all parts in the low half, those of split tiles in the high half
  int longest = 0;
  tiles.for_each([&](const Tile& tile) {
    const Cut cut(tile, limit);
    counts += cut.parts + (i64{cut.slots} << 32), longest = max(longest, cut.longest);
  });
  const Tally all = tally(counts, longest);
  const int parts = int(all.sum), split = int(all.sum >> 32);
  const float mean = (load.total + kPartBlocks * split) / parts + kJobBlocks;
  const float waves = ceil_div(i64{parts} * kKvHeads, i64{processors});
  return {limit, parts, split <= room.count, fmaxf(waves * mean, all.most + (split ? kPartBlocks : 0))};
}

// Whole tiles, unless a few long ones would leave processors idle.
DEVICE Cutting choose_cutting(const Step& step, const Tiles& tiles, const Load& load, int processors, Room room) {
  const int share = int(min(ceil_div(load.total, i64{max(processors / kKvHeads, 1)}), i64{kMaxLength}));
  Cutting best{load.longest, tiles.count, true, 0.0f};
  if (step.forced_splits) {
    const Cutting forced = try_cutting(tiles, load, ceil_div(load.longest, step.forced_splits), processors, room);
    return forced.fits ? forced : best;
  }
  if (load.longest <= share / 4) return best;
  best = try_cutting(tiles, load, load.longest, processors, room);
  for (int waves = 1; waves <= 3 + kInvariant; ++waves) {
    // One warp folds all parts of its rows, so more parts than this would take longer than computing one.
    // An invariant plan folds in pairs, and its parts are powers of two.
    const int limit = kInvariant ? max(min(share, load.longest) * 4 >> waves, 1)
                                 : max(ceil_div(share, waves), int(sqrtf(load.longest)) + 1);
    const Cutting cutting = try_cutting(tiles, load, limit, processors, room);
    if (cutting.fits && cutting.duration < best.duration) best = cutting;
  }
  return best;
}

// Queues the parts, longest first, by a counting sort. Order and slots may differ between runs; results do not.
DEVICE void queue_parts(const Tiles& tiles, int limit, Part* queue, Room room) {
  __shared__ int places[kPlanThreads], slots;
  const auto for_each_tile = [&](auto visit) {
    tiles.for_each([&](const Tile& tile) {
      const Cut cut(tile, limit);
      const int bucket = int(i64{max(limit - cut.longest, 0)} * kPlanThreads / limit);
      visit(tile, cut, atomicAdd(&places[bucket], cut.parts));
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
    if constexpr (kInvariant) tile.set_parting(cut.span, slot);
    for (int part = 0; part < cut.parts; ++part) queue[place + part] = {tile, part, cut.parts, slot};
  });
}

// For `processors` on average, of which those from `first_free` on can start at once.
DEVICE Queue queue_tiles(const Step& step, Round round, const Tiles& tiles, const Load& load, int processors,
                         int first_free, Room room = {}) {
  if (tiles.count == 0) return {};
  const Cutting cutting = choose_cutting(step, tiles, load, processors, room);
  queue_parts(tiles, cutting.limit, step.work->queued(round, step.tokens, cutting.parts), room);
  const i64 interleaved_heads = ceil_div(i64{cutting.limit} * kProcessors * 5 / 4, load.total);
  return {cutting.parts * kKvHeads, int(min(interleaved_heads, i64{kKvHeads})), first_free};
}
