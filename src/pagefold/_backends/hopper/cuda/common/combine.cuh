// Combines softmax states that lie in memory by rows: those of a decode tile's warps, of splits and of shared prefixes.
#pragma once

#include "common/softmax.cuh"

// Some quads of four columns of a row's state.
template <int kQuads = 1>
struct RowState {
  float4 sums[kQuads] = {};
  float row_max = minus_infinity(), row_sum = 0.0f;

  // Makes the sums relative to `new_max`, which is no less than `row_max`.
  DEVICE void move_to(float new_max) {
    const float decay = fast_exp2(row_max - reference_of(new_max));
    UNROLL for (float4& s : sums) s = {s.x * decay, s.y * decay, s.z * decay, s.w * decay};
    row_max = new_max, row_sum *= decay;
  }

  // Takes in `count` rows, `stride` floats apart, in their order. kAtOnce of them are read together. In a row, the
  // quads begin at `column` and are `apart` floats apart, and the row_max and row_sum are at `state_at`.
  // With kOnce, the slice is empty and takes only the first kAtOnce.
  template <int kAtOnce, bool kGlobal = true, bool kOnce = false>
  DEVICE void combine(const float* rows, int stride, int count, int column, int state_at, int apart = 0) {
    const auto read = [](const auto* address) { return kGlobal ? __ldcg(address) : *address; };
    for (int first = 0; first < (kOnce ? 1 : count); first += kAtOnce, rows += kAtOnce * stride) {
      float4 quads[kAtOnce][kQuads];
      float2 state[kAtOnce];
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        UNROLL for (float4& quad : quads[i]) quad = {};
        state[i] = {minus_infinity()};
        UNROLL for (int j = 0; j < kQuads; ++j)
          if (first + i < count)
            quads[i][j] = read(reinterpret_cast<const float4*>(rows + i * stride + column + j * apart));
        if (first + i < count) state[i] = read(reinterpret_cast<const float2*>(rows + i * stride + state_at));
      }
      float new_max = row_max;
      UNROLL for (const float2& other : state) new_max = fmaxf(new_max, other.x);
      if constexpr (kOnce) row_max = new_max;
      else move_to(new_max);
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const float weight = fast_exp2(state[i].x - reference_of(row_max));
        UNROLL for (int j = 0; j < kQuads; ++j) {
          float4 &s = sums[j], &p = quads[i][j];
          s = {s.x + p.x * weight, s.y + p.y * weight, s.z + p.z * weight, s.w + p.w * weight};
        }
        row_sum += state[i].y * weight;
      }
    }
  }
};
