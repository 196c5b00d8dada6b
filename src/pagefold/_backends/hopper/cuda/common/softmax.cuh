// Online softmax over accumulators in the layout of mma.cuh, in which a thread has some columns of two rows.
// A `row_max` is a base-2 logarithm.
#pragma once

#include "common/layer.cuh"
#include "common/mask.cuh"

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

template <class Reduce>
DEVICE float across_row(float value, Reduce reduce) {
  value = reduce(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return reduce(value, __shfl_xor_sync(kWholeWarp, value, 2));
}
DEVICE float max_across_row(float value) {
  return across_row(value, [](float a, float b) { return fmaxf(a, b); });
}
DEVICE float sum_across_row(float value) {
  return across_row(value, [](float a, float b) { return a + b; });
}

// What weights are relative to: the row_max, or 0 while nothing was seen.
DEVICE float reference_of(float row_max) { return row_max == minus_infinity() ? 0.0f : row_max; }

// The factor that turns weighted values into the output. Writes the row's LSE if `writes_lse`.
template <class Call, class Place>
DEVICE float finish_row(const Call& layer, const Place& query, float row_max, float row_sum, bool writes_lse) {
  if (layer.lse && writes_lse) layer.lse[i64{query.token} * kHeads + query.head] = row_max * kLn2 + logf(row_sum);
  const float sink = layer.sink_logits ? fast_exp2(layer.sink_logits[query.head] * kLog2E - row_max) : 0.0f;
  return row_sum == 0.0f ? 0.0f : __fdividef(1.0f, row_sum + sink);
}

// Weights as the left operand of a product, whose layout is the accumulator's in pairs. If there is room, a second
// term of bfloat16 follows, with what rounding took from the first.
template <Format F, int N, int kPairs>
DEVICE void pack_weights(const float (&weights)[N], u32 (&pairs)[kPairs]) {
  static_assert(kPairs == N / 2 || (kPairs == N && F == Format::bf16));
  UNROLL for (int i = 0; i < N / 2; ++i) {
    const u32 pair = pairs[i] = pack<F>(weights[2 * i], weights[2 * i + 1]);
    if constexpr (kPairs == N)
      pairs[N / 2 + i] = pack<F>(weights[2 * i] - __uint_as_float(pair << 16),
                                 weights[2 * i + 1] - __uint_as_float(pair & 0xffff0000));
  }
}

template <int kRows = 2, int N>
DEVICE void scale_rows(float (&values)[N], const float (&factor)[2]) {
  UNROLL for (int i = 0; i < N; ++i)
    if (i / 2 % 2 < kRows) values[i] *= factor[i / 2 % 2];
}

// Multiplies scores or weights by a scale for each key. `pair(j)` is the thread's two among keys 8j to 8j + 7.
template <int kRows = 2, int N, class Pair>
DEVICE void scale_columns(float (&values)[N], Pair pair) {
  UNROLL for (int i = 0; i < N; i += 4) {
    const float2 scales = pair(i / 4);
    UNROLL for (int j = 0; j < 2 * kRows; ++j) values[i + j] *= j % 2 ? scales.y : scales.x;
  }
}

// For `Stages::token_scales`.
DEVICE auto pairs_at(u32 address) {
  return [own = address + opaque_lane() % 4 * 16](int j) {
    const float4 quad = load_shared<float4>(own, j / 2 * 64);
    return j % 2 ? float2{quad.z, quad.w} : float2{quad.x, quad.y};
  };
}

struct Softmax {
  float row_max[2] = {minus_infinity(), minus_infinity()};
  float row_sum[2] = {};  // of this thread's columns

  // Turns the scores of the first kRows into weights, in place. Calls `rescale(decay)` if earlier sums need it.
  template <int kRows, int N, class Rescale>
  DEVICE void update(float (&scores)[N], float2 rates, Rescale rescale) {
    // Beside codes, kWeightUnit lifts float16.
    constexpr int kLift = kValueOperands == Format::bf16 || kValueCoding.has_head_scale() ? 0 : kHalfLift;
    float rate[2] = {rates.x, rates.y}, reference[2] = {row_max[0], row_max[1]}, decay[2];
    bool keeps = true;
    UNROLL for (int r = 0; r < kRows; ++r)
      keeps &= (__fmul_rn(own_max(scores, r), rate[r]) + kLift <= row_max[r]) & (fabsf(row_max[r]) <= kHuge);
    if (!__all_sync(kWholeWarp, keeps)) {
      move_row_max<kLift, 0, kRows>(scores, rate, decay);
      rescale(decay);
      UNROLL for (int r = 0; r < kRows; ++r) reference[r] = reference_of(row_max[r]);
    }
    UNROLL for (int i = 0; i < N; ++i) {
      const int r = i / 2 % 2;
      scores[i] = r < kRows ? fast_exp2(fmaf(scores[i], rate[r], -reference[r])) : 0.0f;
      if (r < kRows) row_sum[r] += scores[i];
    }
  }

 protected:
  // A fused multiply-add leaves the row_max's rounding error in the exponent. Beyond this, that would matter.
  static constexpr float kHuge = 65536.0f;
  // Weights start at 2^7 in float16, which leaves range for the faint ones. A huge row_max could round 2^8 to 2^16.
  static constexpr int kHalfLift = -7;

  template <int N>
  DEVICE static float own_max(const float (&scores)[N], int r) {
    float even = scores[2 * r], odd = scores[2 * r + 1];
    UNROLL for (int i = 4 + 2 * r; i < N; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
    return fmaxf(even, odd);
  }

  // To at least kLift above the rows' largest scores. Huge scores are multiplied by their rate, which becomes 1.
  // With kSlack, each row decides alone, and keeps a moderate row_max unless a weight would pass 2^(kSlack - 1/2).
  template <int kLift, int kSlack = 0, int kRows = 2, int N>
  DEVICE void move_row_max(float (&scores)[N], float (&rate)[2], float (&decay)[2]) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      const float most = max_across_row(own_max(scores, r));
      const bool keeps = kSlack && fabsf(row_max[r]) <= kHuge && fmaf(most, rate[r], -row_max[r]) <= kSlack - 0.5f;
      const float new_max = keeps ? row_max[r] : fmaxf(row_max[r], __fmul_rn(most, rate[r]) + kLift);
      decay[r] = fast_exp2(row_max[r] - reference_of(new_max));
      row_max[r] = new_max, row_sum[r] *= decay[r];
    }
    if (__any_sync(kWholeWarp, fmaxf(fabsf(reference_of(row_max[0])), fabsf(reference_of(row_max[1]))) > kHuge)) {
      const auto huge = [&](int r) { return !kSlack || fabsf(reference_of(row_max[r])) > kHuge; };
      UNROLL for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(scores[i], huge(i / 2 % 2) ? rate[i / 2 % 2] : 1.0f);
      UNROLL for (int r = 0; r < 2; ++r) rate[r] = huge(r) ? 1.0f : rate[r];
    }
  }
};

// Any row_max serves as long as no weight overflows, so a block first tries the one that it finds: no maximum, no
// exchange between threads and no rescaling. Its scores are left as they are, so that it can start over.
// With kAlone, a row that could have kept its row_max does so even then, so that no other row changes its bits.
template <Format F, bool kAlone = false>
struct LazySoftmax : Softmax {
  u32 value_scales;  // where those of the block's tokens are, if V has such

  // Writes the weights as a product's left operand, calling `await_pairs()` first, after kEarly of the exponentials.
  template <int kEarly, int N, int kPairs, class Await>
  DEVICE bool try_weighing(const float (&scores)[N], float2 rates, u32 (&pairs)[kPairs], Await await_pairs) {
    return exponentiate<kEarly>(scores, {rates.x, rates.y}, {row_max[0], row_max[1]}, true, pairs, await_pairs);
  }

  // Moves row_max, at once unless it `tries`. Returns whether it did: earlier sums must then be multiplied by `decay`.
  template <int N, int kPairs>
  DEVICE bool weigh(float (&scores)[N], float2 rates, bool tries, u32 (&pairs)[kPairs], float (&decay)[2]) {
    for (float rate[2] = {rates.x, rates.y};; tries = false) {
      if (!tries) move_row_max<kLift, kSlack>(scores, rate, decay);
      if (exponentiate<0>(scores, rate, {reference_of(row_max[0]), reference_of(row_max[1])}, tries, pairs, [] {}))
        return !tries;
    }
  }

 protected:
  // Weights start at 2^-kLift and must stay below kLimit.
  static constexpr int kLift = F == Format::bf16 ? 24 : kHalfLift;
  static constexpr float kLimit = F == Format::bf16 ? 1 : 0x1p15f;
  static constexpr int kSlack = !kAlone ? 0 : F == Format::bf16 ? 1 : 16;  // twice kLimit

  // Neither huge nor -inf: only such a row_max can be kept.
  DEVICE bool moderate() const { return fmaxf(fabsf(row_max[0]), fabsf(row_max[1])) <= kHuge; }

  template <int kEarly, int N, int kPairs, class Await>
  DEVICE bool exponentiate(const float (&scores)[N], const float (&rate)[2], const float (&reference)[2],
                           bool may_overflow, u32 (&pairs)[kPairs], Await await_pairs) {
    float weights[N], added[2] = {};
    UNROLL for (int i = 0; i < N; ++i) {
      if (i == kEarly) await_pairs();
      weights[i] = fast_exp2(fmaf(scores[i], rate[i / 2 % 2], -reference[i / 2 % 2]));
      added[i / 2 % 2] = i == 0 || i == 2 ? weights[i] : added[i / 2 % 2] + weights[i];
      if (i < kEarly) asm volatile("" : "+f"(weights[i]));
    }
    if constexpr (kValueCoding.per_token) scale_columns(weights, pairs_at(value_scales));
    pack_weights<F>(weights, pairs);
    if (may_overflow && __any_sync(kWholeWarp, !moderate() || fmaxf(added[0], added[1]) >= kLimit)) return false;
    row_sum[0] += added[0], row_sum[1] += added[1];
    return true;
  }
};
