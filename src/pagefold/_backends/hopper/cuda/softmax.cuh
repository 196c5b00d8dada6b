// Online softmax over accumulators in the layout of mma.cuh, in which a thread has a part of two rows.
// Top scores are base-2 logarithms.
#pragma once

#include "layer.cuh"

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

template <class Combine>
DEVICE float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return combine(value, __shfl_xor_sync(kWholeWarp, value, 2));
}
DEVICE float row_max(float value) {
  return across_row(value, [](float a, float b) { return fmaxf(a, b); });
}
DEVICE float row_sum(float value) {
  return across_row(value, [](float a, float b) { return a + b; });
}

// What weights are relative to: the top score, or 0 while nothing was seen.
DEVICE float reference_of(float top) { return top == minus_infinity() ? 0.0f : top; }

// To about 1e-7 of its value, which a soft cap multiplies; the hardware's tanh has 11 bits.
DEVICE float accurate_tanh(float x) {
  const float square = x * x;
  const float series =
      x + x * square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  return square < 0.09f ? series : 1.0f - __fdividef(2.0f, fast_exp2(x * (2 * kLog2E)) + 1.0f);
}

// The factor that turns weighted values into the output. Writes the row's LSE if `writes_lse`.
DEVICE float finish_row(const Layer& layer, const Query& query, float top, float total, bool writes_lse) {
  if (layer.lse && writes_lse) layer.lse[i64{query.token} * kHeads + query.head] = top * kLn2 + logf(total);
  const float sink = layer.sink_logits ? fast_exp2(layer.sink_logits[query.head] * kLog2E - top) : 0.0f;
  return total == 0.0f ? 0.0f : __fdividef(1.0f, total + sink);
}

// Applies the soft cap, if any. Returns the factor that makes a score of row `r` a base-2 logarithm. Scales are
// positive.
template <int N>
DEVICE float2 to_scores(float (&products)[N], float2 scale, float softcap) {
  if constexpr (!kSoftcap) return {scale.x * kLog2E, scale.y * kLog2E};
  const float inner[2] = {scale.x / softcap, scale.y / softcap};
  UNROLL for (int i = 0; i < N; ++i) products[i] = accurate_tanh(products[i] * inner[i / 2 % 2]);
  return {softcap * kLog2E, softcap * kLog2E};
}

// A row's `top` is set kLift above its largest score. Any top serves as long as no weight overflows, so with a lift
// a block first tries the tops that it finds: no maximum, no exchange between threads and no rescaling.
// A lift makes weights smaller, which float16 cannot afford.
template <int kLift>
struct Softmax {
  float top[2] = {minus_infinity(), minus_infinity()};
  float total[2] = {};  // of this thread's columns

  // Turns scores into weights, in place. Returns whether earlier sums must be multiplied by `decay`.
  template <int N>
  DEVICE bool update(float (&scores)[N], float2 rates, float (&decay)[2]) {
    float rate[2] = {rates.x, rates.y}, subtracted[2] = {};
    if (kLift && settled_) {
      if (try_keeping_tops(scores, rate)) return false;
      UNROLL for (float& weight : scores) weight = weight < 0.0f ? -weight : fast_log2(weight);
      UNROLL for (int r = 0; r < 2; ++r) rate[r] = 1.0f, subtracted[r] = top[r];
    }
    move_tops(scores, rate, subtracted, decay);
    UNROLL for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(scores[i]);
      total[i / 2 % 2] += scores[i];
    }
    return __any_sync(kWholeWarp, decay[0] != 1.0f || decay[1] != 1.0f);
  }

 private:
  // A fused multiply-add leaves the top's rounding error in the exponent. Beyond this, that would matter.
  static constexpr float kHuge = 65536.0f;
  // Subtracting a top below this would cost the scores that pass it their precision.
  static constexpr float kLowest = -64.0f;

  // An exponent of 1 or more, which might overflow, stays in place of its weight, negated. That shows in the sum of
  // magnitudes, and loses nothing, so the caller can start over.
  template <int N>
  DEVICE bool try_keeping_tops(float (&scores)[N], const float (&rate)[2]) {
    float added[2] = {};
    UNROLL for (int i = 0; i < N; ++i) {
      scores[i] = fmaf(scores[i], -rate[i / 2 % 2], top[i / 2 % 2]);
      if (scores[i] > -1.0f) scores[i] = fast_exp2(-scores[i]);
      added[i / 2 % 2] += fabsf(scores[i]);
    }
    if (__any_sync(kWholeWarp, fmaxf(added[0], added[1]) >= 1.0f)) return false;
    total[0] += added[0], total[1] += added[1];
    return true;
  }

  // From `scores * rate + subtracted` to scores less their rows' new tops.
  template <int N>
  DEVICE void move_tops(float (&scores)[N], float (&rate)[2], const float (&subtracted)[2], float (&decay)[2]) {
    float shift[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      float even = scores[2 * r], odd = scores[2 * r + 1];
      UNROLL for (int i = 4 + 2 * r; i < N; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float new_top = fmaxf(top[r], __fmul_rn(row_max(fmaxf(even, odd)), rate[r]) + subtracted[r] + kLift);
      shift[r] = reference_of(new_top) - subtracted[r];
      decay[r] = fast_exp2(top[r] - reference_of(new_top));
      top[r] = new_top, total[r] *= decay[r];
    }
    if (__any_sync(kWholeWarp, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > kHuge)) {
      UNROLL for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(scores[i], rate[i / 2 % 2]);
      rate[0] = rate[1] = 1.0f;
    }
    UNROLL for (int i = 0; i < N; ++i) scores[i] = fmaf(scores[i], rate[i / 2 % 2], -shift[i / 2 % 2]);
    if constexpr (kLift)
      settled_ = __all_sync(kWholeWarp, fminf(top[0], top[1]) >= kLowest && fmaxf(top[0], top[1]) <= kHuge);
  }

  bool settled_ = false;  // every row of the warp has a moderate top
};

// The key of a thread's first column, in a block that begins at `first`.
DEVICE int own_first_key(int first) { return first + lane_id() % 4 * 2; }

// Sets unseen scores to -inf. Word w of `seen[r]` has a bit for each of the 32 keys from `own_first_key + 32 w` on.
template <int N, int kWords>
DEVICE void hide_unseen(float (&scores)[N], const u32 (&seen)[2][kWords]) {
  UNROLL for (int i = 0; i < N; ++i) {
    const int column = i / 4 * 8 + i % 2;
    if (!(seen[i / 2 % 2][column / 32] >> column % 32 & 1)) scores[i] = minus_infinity();
  }
}

template <int N>
DEVICE void scale_rows(float (&values)[N], const float (&factor)[2]) {
  UNROLL for (int i = 0; i < N; ++i) values[i] *= factor[i / 2 % 2];
}

// Weights as the left operand of a product, whose layout is the accumulator's in pairs.
template <Format F, int N>
DEVICE void pack_weights(const float (&weights)[N], u32 (&pairs)[N / 2]) {
  UNROLL for (int i = 0; i < N / 2; ++i) pairs[i] = pack<F>(weights[2 * i], weights[2 * i + 1]);
}
