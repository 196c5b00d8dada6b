// Partials, which wait in memory as each thread's registers. And runs: a long sum starts afresh every kRunKeys
// keys, since tensor cores truncate each term to their accumulator's last bits.
#pragma once

#include "common/softmax.cuh"

// `place` is the thread's in a `WarpPartial`.
DEVICE void store_sums(float4* place, const float (&sums)[kOwnSums]) {
  UNROLL for (int i = 0; i < kOwnSums / 4; ++i)
    __stcg(place + 32 * i, {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
}

// `row_max` and `row_sum` are those of the thread's two rows.
DEVICE void store_partial(float4* place, const float (&row_max)[2], const float (&row_sum)[2],
                          const float (&sums)[kOwnSums]) {
  store_sums(place, sums);
  __stcg(place + 8 * kOwnSums, {row_max[0], row_max[1], row_sum[0], row_sum[1]});
}

// Takes in another row_max and row_sum. Returns the factors of the two rows' own sums, and then of the other's.
DEVICE float4 combine_row_sums(float4 other, float (&row_max)[2], float (&row_sum)[2]) {
  float own[2], theirs[2];
  UNROLL for (int r = 0; r < 2; ++r) {
    const float other_max = r ? other.y : other.x, new_max = fmaxf(row_max[r], other_max);
    own[r] = fast_exp2(row_max[r] - reference_of(new_max)), theirs[r] = fast_exp2(other_max - reference_of(new_max));
    row_max[r] = new_max, row_sum[r] = row_sum[r] * own[r] + (r ? other.w : other.z) * theirs[r];
  }
  return {own[0], own[1], theirs[0], theirs[1]};
}

// Without fused multiply-adds the two sides may change places, and one that saw nothing changes no bit.
DEVICE void combine_partial(const float4* place, float (&row_max)[2], float (&row_sum)[2], float (&sums)[kOwnSums]) {
  const float4 factors = combine_row_sums(__ldcg(place + 8 * kOwnSums), row_max, row_sum);
  UNROLL for (int i = 0; i < kOwnSums / 4; ++i) {
    const float4 quad = __ldcg(place + 32 * i);
    UNROLL for (int j = 0; j < 4; ++j)
      sums[4 * i + j] = sums[4 * i + j] * (&factors.x)[j / 2] + (&quad.x)[j] * (&factors.z)[j / 2];
  }
}

// A run's place among those of its sum: no bit is set if it is the only one.
enum RunFlags : u32 { kFollowsRun = 1, kPrecedesRun = 2 };
DEVICE u32 run_flags(bool follows, bool precedes) { return follows * kFollowsRun | precedes * kPrecedesRun; }

// Ends a consumer warp's run: its state takes in the earlier runs, and waits for any later one. Returns whether the
// state is whole.
DEVICE bool end_run(u32 flags, const Layer& layer, int warp, float (&row_max)[2], float (&row_sum)[2],
                    float (&sums)[kOwnSums]) {
  float4* place = &layer.scratch->runs[own_processor()].warps[warp][0][opaque_lane()];
  if constexpr (kValueDim > 192 && !kCoded && !kLatent) place = opaque(place);  // or the compiler spills for it
  if (flags & kFollowsRun) combine_partial(place, row_max, row_sum, sums);
  if (flags & kPrecedesRun) store_partial(place, row_max, row_sum, sums);
  return !(flags & kPrecedesRun);
}
