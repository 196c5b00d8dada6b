// Partials, which wait in memory as each thread's registers. And runs: a long sum starts afresh every kRunKeys
// keys, since tensor cores truncate each term to their accumulator's last bits.
#pragma once

#include "common/combine.cuh"

// `place` is the thread's in a `WarpPartial`.
DEVICE void store_sums(float4* place, const float (&sums)[kOwnSums]) {
  UNROLL for (int i = 0; i < kOwnSums / 4; ++i)
    __stcg(place + 32 * i, {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
}

// `row_max` and `row_sum` are those of the thread's two rows.
DEVICE void store_partial(float4* place, const float (&row_max)[2], const float (&row_sum)[2],
                          const float (&sums)[kOwnSums]) {
  store_sums(place, sums);
  __stcg(place + 8 * kOwnSums, {row_max[0], row_sum[0], row_max[1], row_sum[1]});
}

// Takes in `count` partials, of which `place_of(i)` is the thread's place.
template <class PlaceOf>
DEVICE void combine_partials(int count, PlaceOf place_of, float (&row_max)[2], float (&row_sum)[2],
                             float (&sums)[kOwnSums]) {
  const auto rows_of = [&](int i) { return __ldcg(place_of(i) + 8 * kOwnSums); };
  combine<1>(row_max, row_sum, sums, count, rows_of, [&](int i, int j) { return __ldcg(place_of(i) + 32 * j); });
}

// A run's place among those of its sum: no bit is set if it is the only one.
enum RunFlags : u32 { kFollowsRun = 1, kPrecedesRun = 2 };
DEVICE u32 run_flags(bool follows, bool precedes) { return follows * kFollowsRun | precedes * kPrecedesRun; }

// Ends a consumer warp's run: its state takes in the earlier runs, and waits for any later one. Returns whether the
// state is whole.
DEVICE bool end_run(u32 flags, const Layer& layer, int warp, float (&row_max)[2], float (&row_sum)[2],
                    float (&sums)[kOwnSums]) {
  float4* place = &layer.scratch->runs[blockIdx.x].warps[warp][0][opaque_lane()];
  if (flags & kFollowsRun) combine_partials(1, [&](int) { return place; }, row_max, row_sum, sums);
  if (flags & kPrecedesRun) store_partial(place, row_max, row_sum, sums);
  return !(flags & kPrecedesRun);
}
