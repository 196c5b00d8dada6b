// From products to weights. Scores are kept in units of log2, so that a weight is `exp2(score - largest score)`.
#pragma once

#include "formats.h"

namespace pagefold::PAGEFOLD_ISA {

constexpr double kLog2E = 1.4426950408889634, kLn2 = 1 / kLog2E;
// The largest score of a row that has seen nothing. It is finite, so that a hidden key's `-inf - kNoScore` is no NaN.
constexpr float kNoScore = -__FLT_MAX__;

// For x <= 0. A minimax polynomial: exact at 0, and within 9e-8 relative error before rounding.
PAGEFOLD_INLINE Floats exp2(Floats x) {
  return by_octave(x, [](Floats fraction) PAGEFOLD_INLINE_LAMBDA {
    Floats power = multiply_add(fraction, splat(0.00186713958f), splat(0.00901701018f));
    power = multiply_add(fraction, power, splat(0.0557999275f));
    power = multiply_add(fraction, power, splat(0.240164446f));
    power = multiply_add(fraction, power, splat(0.693151312f));
    return multiply_add(fraction, power, splat(1.f));
  });
}

// For weights that are rounded to bf16: within 4e-6.
PAGEFOLD_INLINE Floats rough_exp2(Floats x) {
  return by_octave(x, [](Floats fraction) PAGEFOLD_INLINE_LAMBDA {
    Floats power = multiply_add(fraction, splat(0.01342668f), splat(0.05224247f));
    power = multiply_add(fraction, power, splat(0.24128021f));
    power = multiply_add(fraction, power, splat(0.69304484f));
    return multiply_add(fraction, power, splat(1.f));
  });
}

// Near 0, where the exponential form cancels, this takes Lambert's continued fraction instead.
PAGEFOLD_INLINE Floats tanh(Floats x) {
  const Floats size = abs(x), square = x * x, decay = exp2(size * float(-2 * kLog2E));
  const Floats near_top = size * multiply_add(square + 105.f, square, splat(945.f));
  const Floats near_bottom = multiply_add(multiply_add(square, splat(15.f), splat(420.f)), square, splat(945.f));
  const Floats ratio = (size < 0.75f ? near_top : 1.f - decay) / (size < 0.75f ? near_bottom : 1.f + decay);
  return Floats(Words(ratio) | (Words(x) & 0x80000000));
}

// What decides each lane's score, beside its product and its key. The lanes are different rows in the wide kernel,
// and copies of one row in the narrow kernel.
struct RowLanes {
  Ints keys_begin, keys_end, sinks_begin, sinks_end, position, tree_low, tree_high;
  Floats slope;

  template <class RowAt, class SlopeAt>
  PAGEFOLD_INLINE static RowLanes of(RowAt row, SlopeAt slope) {
    return {each_lane([&](int lane) { return row(lane).keys.begin; }),
            each_lane([&](int lane) { return row(lane).keys.end; }),
            each_lane([&](int lane) { return row(lane).sinks.begin; }),
            each_lane([&](int lane) { return row(lane).sinks.end; }),
            each_lane([&](int lane) { return row(lane).position; }),
            each_lane([&](int lane) { return int32_t(row(lane).tree_low); }),
            each_lane([&](int lane) { return int32_t(row(lane).tree_high); }),
            Floats{PAGEFOLD_EACH_LANE(slope)}};
  }
};

// The scoring options of a call, for the rows of one request.
class Scorer {
 public:
  Scorer(const Attention& call, const Row* row)
      : call_(call),
        new_tokens_(row - row->index),
        tree_start_(row->tree_start),
        softcap_(call.softcap) {}

  // Turns a product into a score, or into the argument of tanh if there is a soft cap.
  float factor(int kv_head) const {
    const double unit = unit_of(call_.pool.dtype, call_.pool.k_scale, kv_head);
    const double factor = call_.scale * unit * (softcap_ ? 1 / softcap_ : kLog2E);
    return float(max<double>(min<double>(factor, __FLT_MAX__), -__FLT_MAX__));
  }

  float slope(int64_t head) const { return call_.alibi_slopes ? float(call_.alibi_slopes[head] * kLog2E) : 0; }

  // The keys whose score for this row is the product times `factor` and no more. They skip `adjust`.
  Range plain_keys(const Row& row) const {
    return softcap_ || call_.alibi_slopes ? Range{} : row.keys.within({0, tree_start_});
  }

  // Caps and biases scaled products, and gives -inf to keys that a row does not see or that lie outside `loaded`.
  PAGEFOLD_INLINE Floats adjust(Floats score, const RowLanes& rows, Ints key, Range loaded) const {
    const bool in_tree = loaded.end > tree_start_;
    if (softcap_) score = tanh(score) * float(softcap_ * kLog2E);
    if (call_.alibi_slopes) {
      const Ints position = in_tree ? tree_positions(key, loaded) : key;
      score = multiply_add(abs(to_floats(rows.position - position)), -rows.slope, score);
    }
    // A key lies in a range if both differences are negative, so the sign bit of `seen` says whether it is seen.
    Ints seen = ((rows.keys_begin - 1 - key) & (key - rows.keys_end)) |
                ((rows.sinks_begin - 1 - key) & (key - rows.sinks_end));
    seen &= (loaded.begin - 1 - key) & (key - loaded.end);
    if (in_tree) {
      const Ints bit = key - tree_start_;
      seen &= bit | Ints(Words(bit < 32 ? rows.tree_low : rows.tree_high) << Words(~bit & 31));
    }
    return seen < 0 ? score : splat(-kInfinity);
  }

 private:
  Ints tree_positions(Ints key, Range loaded) const {
    return each_lane([&](int lane) {
      return key[lane] >= tree_start_ && key[lane] < loaded.end ? new_tokens_[key[lane] - tree_start_].position
                                                                : key[lane];
    });
  }

  const Attention& call_;
  const Row* new_tokens_;
  int32_t tree_start_;
  double softcap_;
};

}  // namespace pagefold::PAGEFOLD_ISA
