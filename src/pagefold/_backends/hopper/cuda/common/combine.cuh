// How softmax states combine: those of warps, runs, splits, segments and shared prefixes.
// Without fused multiply-adds two states may change places, and one that saw nothing changes no bit.
#pragma once

#include "common/softmax.cuh"

// Takes others' row_max and row_sum into a row's. Returns the factor of its own sums, and leaves theirs in `weights`.
template <int N>
DEVICE float combine_row(const float2 (&others)[N], float& row_max, float& row_sum, float (&weights)[N]) {
  const float own_max = row_max;
  UNROLL for (const float2& other : others) row_max = fmaxf(row_max, other.x);
  const float reference = reference_of(row_max), decay = fast_exp2(own_max - reference);
  row_sum *= decay;
  UNROLL for (int i = 0; i < N; ++i)
    weights[i] = fast_exp2(others[i].x - reference), row_sum += others[i].y * weights[i];
  return decay;
}

// Takes `count` other states into a thread's, in their order, reading kAtOnce together. `sums[j]` is of row
// `j / 2 % kRows`. `rows_of(i)` has the row_max and row_sum of each row of state i, and `quad_of(i, j / 4)` its sums.
template <int kAtOnce, int kRows, int kSums, class RowsOf, class QuadOf>
DEVICE void combine(float (&row_max)[kRows], float (&row_sum)[kRows], float (&sums)[kSums], int count, RowsOf rows_of,
                    QuadOf quad_of) {
  constexpr bool kAlone = kAtOnce == 1;  // then sums are read as they are needed, since they may fill the registers
  int first = 0;
#pragma unroll 1
  do {
    float2 rows[kRows][kAtOnce];
    float4 quads[kSums / 4][kAtOnce] = {};
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      const bool exists = kAlone || first + i < count;
      UNROLL for (int j = 0; j < kSums / 4; ++j)
        if (exists && !kAlone) quads[j][i] = quad_of(first + i, j);
      const auto given = exists ? rows_of(first + i) : decltype(rows_of(0)){minus_infinity()};
      UNROLL for (int r = 0; r < kRows; ++r) rows[r][i] = {(&given.x)[2 * r], (&given.x)[2 * r + 1]};
    }
    float decay[kRows], weights[kRows][kAtOnce];
    UNROLL for (int r = 0; r < kRows; ++r) decay[r] = combine_row(rows[r], row_max[r], row_sum[r], weights[r]);
    UNROLL for (int j = 0; j < kSums; ++j) {
      if (kAlone && j % 4 == 0) quads[j / 4][0] = quad_of(first, j / 4);
      sums[j] *= decay[j / 2 % kRows];
      UNROLL for (int i = 0; i < kAtOnce; ++i) sums[j] += (&quads[j / 4][i].x)[j % 4] * weights[j / 2 % kRows][i];
    }
  } while ((first += kAtOnce) < count);
}

// Some columns of one row's state, four to a quad.
template <int kQuads = 1>
struct Slice {
  float row_max[1] = {minus_infinity()}, row_sum[1] = {}, sums[4 * kQuads] = {};

  DEVICE float2 row() const { return {row_max[0], row_sum[0]}; }
  DEVICE float4 quad(int j = 0) const { return {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]}; }

  template <int kAtOnce, class RowOf, class QuadOf>
  DEVICE void take(int count, RowOf row_of, QuadOf quad_of) {
    combine<kAtOnce>(row_max, row_sum, sums, count, row_of, quad_of);
  }
};
