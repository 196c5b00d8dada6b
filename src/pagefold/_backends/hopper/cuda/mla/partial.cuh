// The partial of one split, in the latent or the sparse kernel.
#pragma once

#include "common/combine.cuh"
#include "mla/ring.cuh"

namespace latent {

constexpr int kQuads = kValueDim / 4;

// A quad is a thread's four columns of a row: 2t, 2t + 1, 2t + 8 and 2t + 9 of sixteen, where t = quad % 4.
struct Partial {
  float4 sums[kRows][kQuads];
  float2 states[kRows];    // row_max and row_sum
  float max_logit[kRows];  // the largest score, where that is asked for
  float padding[kRows];

  // Takes a row of `count` partials from this one on, `step` apart, into `slice`: from `quad` on, every `width`-th.
  template <int kAtOnce, bool kOnce = false, int kVectors>
  DEVICE void combine(RowState<kVectors>& slice, int step, int count, int row, int quad, int width = 0) const {
    const float* first = &sums[row][0].x;
    const int stride = step * sizeof(Partial) / sizeof(float);
    slice.template combine<kAtOnce, true, kOnce>(first, stride, count, 4 * quad, &states[row].x - first, 4 * width);
  }
};

// Quad j of a PV thread's row r.
DEVICE float4 quad_of(const float (&sums)[kHalfDim / 2], int r, int j) {
  return {sums[8 * j + 2 * r], sums[8 * j + 2 * r + 1], sums[8 * j + 2 * r + 4], sums[8 * j + 2 * r + 5]};
}
DEVICE int first_quad(int half) { return half * kQuads / 2 + opaque(threadIdx.x) % 4u; }

// A PV warp's sums, as far as they are among the tile's first `rows`.
DEVICE void write_sums(Partial& partial, const float (&sums)[kHalfDim / 2], int half, int warp, int rows) {
  const int row = 16 * warp + opaque(threadIdx.x) % 32u / 4;
  float4* quads = partial.sums[row] + first_quad(half);
  UNROLL for (int j = 0; j < kHalfDim / 16; ++j)
    UNROLL for (int r = 0; r < 2; ++r)
      if (row + 8 * r < rows) quads[8 * r * kQuads + 4 * j] = quad_of(sums, r, j);
}

DEVICE u32 column_of(u32 quad) { return quad / 4 * 16 + quad % 2 * 8 + quad / 2 % 2 * 4; }

// Lanes 2i and 2i + 1 hold neighbouring quads, and trade so that each has four adjacent columns.
// A row without weights is 0 even if another row's values were not finite.
DEVICE void write_quad(short* target, float4 sums, float factor, bool writes) {
  const u32 low = pack<kFormat>(sums.x * factor, sums.y * factor);
  const u32 high = pack<kFormat>(sums.z * factor, sums.w * factor);
  const bool odd = threadIdx.x % 2;
  const u32 traded = __shfl_xor_sync(kWholeWarp, odd ? low : high, 1);
  const uint2 columns = factor == 0.0f ? uint2{} : odd ? uint2{traded, high} : uint2{low, traded};
  if (writes) *reinterpret_cast<uint2*>(target) = columns;
}

}  // namespace latent
