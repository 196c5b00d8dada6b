// Prefill and prefix tiles become a queue of jobs.
#pragma once

#include "common/segments.cuh"
#include "plan/tiles.cuh"

constexpr float kJobBlocks = 0.5f, kSplitBlocks = 2.0f;  // what a job, and a split's partial, cost in blocks
// The last of a tile's splits to end then reads them all, at this cost each. An invariant plan combines in pairs.
constexpr float kCombineBlocks = kInvariant ? 0.0f : kValueDim > 128 ? 2.0f : 0.7f;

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

// The processors that serve a queue: some from the start, and others once they have decoded for `delay` blocks' time.
struct Crew {
  int early, late = 0;
  float delay = 0.0f;

  // If they could share `work` blocks perfectly.
  DEVICE float shared_duration(float work) const {
    return work <= early * delay ? work / early : (work + late * delay) / (early + late);
  }

  // Of jobs that each take `blocks`.
  DEVICE float duration(float jobs, float blocks) const {
    const auto with_late_waves = [&](float waves) {
      const float left = fmaxf(jobs - late * waves, 0.0f);
      return fmaxf(left ? ceilf(left / early) * blocks : 0.0f, waves && late ? delay + waves * blocks : 0.0f);
    };
    const float waves = floorf(fmaxf(shared_duration(jobs * blocks) - delay, 0.0f) / blocks);
    return fminf(with_late_waves(waves), with_late_waves(waves + 1));
  }
};

// What cutting every tile into splits of at most `limit` blocks would give.
struct Cutting {
  int limit, splits;
  bool fits;
  float duration;  // in blocks
};

DEVICE Cutting try_cutting(const Tiles& tiles, const Load& load, int limit, Crew crew, Room room) {
  i64 counts = 0;  // all splits in the low half, those of split tiles in the high half
  int longest = 0;
  tiles.for_each([&](const Tile& tile) {
    const Cut cut(tile, limit);
    counts += cut.splits + (i64{cut.slots} << 32), longest = max(longest, cut.longest);
  });
  const Tally all = tally(counts, longest);
  const int splits = int(all.sum), partials = int(all.sum >> 32);
  const float mean = (load.total + kSplitBlocks * partials) / splits + kJobBlocks;
  const float alone = all.most + (partials ? kSplitBlocks : 0) + (crew.early ? 0 : crew.delay);
  const float combine = partials ? kCombineBlocks * ceil_div(load.longest, limit) : 0.0f;
  return {limit, splits, partials <= room.count, fmaxf(crew.duration(float(splits) * kKvHeads, mean), alone) + combine};
}

// Whole tiles, unless a few long ones would leave processors idle.
DEVICE Cutting choose_cutting(const Step& step, const Tiles& tiles, const Load& load, Crew crew, Room room) {
  const float work = float(load.total) * kKvHeads;
  const int processors = crew.late ? int(work / crew.shared_duration(work)) + 1 : crew.early;  // on average
  const int even = int(min(ceil_div(load.total, i64{max(processors / kKvHeads, 1)}), i64{kMaxLength}));
  Cutting best{load.longest, tiles.count, true, 0.0f};
  if (step.forced_splits) {
    const Cutting forced = try_cutting(tiles, load, ceil_div(load.longest, step.forced_splits), crew, room);
    return forced.fits ? forced : best;
  }
  if (load.longest <= even / 4) return best;
  best = try_cutting(tiles, load, load.longest, crew, room);
  for (int waves = 1; waves <= 3 + kInvariant; ++waves) {
    // Shorter splits would take longer to combine than to compute. An invariant plan's are powers of two.
    int limit = kInvariant ? max(min(even, load.longest) * 4 >> waves, 1)
                           : max(ceil_div(even, waves), int(sqrtf(load.longest * kCombineBlocks)) + 1);
    // Tiles round their splits up, and a few jobs too many are a wave more.
    const int wanted = kInvariant ? kMaxLength : max(waves * processors / kKvHeads, tiles.count);
    for (int tries = 0; tries < 4 && limit < load.longest; ++tries) {
      const Cutting cutting = try_cutting(tiles, load, limit, crew, room);
      if (cutting.fits && cutting.duration < best.duration) best = cutting;
      if (cutting.splits <= wanted) break;
      limit = max(limit + 1 + limit / 16, int(limit * (0.5f + 0.5f * cutting.splits / wanted)));
    }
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

// Roles from `first_free` on are dealt their first job.
DEVICE Queue queue_tiles(const Step& step, Round round, const Tiles& tiles, const Load& load, Crew crew, int first_free,
                         Room room = {}) {
  if (tiles.count == 0) return {};
  const Cutting cutting = choose_cutting(step, tiles, load, crew, room);
  queue_splits(tiles, cutting.limit, step.work->queued(round, step.tokens, cutting.splits), room);
  const i64 interleaved_heads = ceil_div(i64{cutting.limit} * kProcessors * 5 / 4, load.total);
  bool tall = false;
  tiles.for_each([&](const Tile& tile) { tall |= tile.count * kGroup > kPrefillRows / 2; });
  return {cutting.splits * kKvHeads, {int(min(interleaved_heads, i64{kKvHeads}))}, first_free, !__syncthreads_or(tall)};
}
