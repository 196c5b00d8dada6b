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

// Infinity too becomes the largest float, and NaN stays.
PAGEFOLD_INLINE float saturated(double x) { return float(min<double>(__FLT_MAX__, max<double>(-__FLT_MAX__, x))); }

// The largest caps and biases would overflow in units of log2. So in a call that has them, scores grow at half the rate
// beyond twice `kHalf`. That keeps their order, and nothing else counts where neighbouring floats are so far apart.
struct Knee {
  static constexpr float kHalf = 0x1p125f;

  // The largest size of a call's scores, as natural logs. They bend if it is above `kHalf`.
  static double bound(const Attention& call) { return call.bias ? __FLT_MAX__ : call.softcap; }

  static double natural(float score, double bound) {
    const double size = __builtin_fabs(score);
    if (bound <= kHalf || size <= 2 * kHalf) return score * kLn2;
    return __builtin_copysign(min(bound, 2 * (size - kHalf) * kLn2), score);
  }

  // Its inverse.
  static float score(double natural, double bound) {
    const double half = natural * (kLog2E / 2);
    return saturated(half + (bound <= kHalf ? half : min<double>(kHalf, max<double>(-kHalf, half))));
  }

  PAGEFOLD_INLINE static Floats score(Floats natural) {
    const Floats half = natural * float(kLog2E / 2);
    return half + min(splat(kHalf), max(splat(-kHalf), half));
  }
};

// `cap * tanh(score / cap)`, for any cap that a float holds. Where the quotient is small this is the score times a
// factor near 1, so the quotient may underflow.
class SoftCap {
 public:
  // Scores arrive in this unit, so that only one that the largest cap saturates can overflow.
  static constexpr double kUnit = 16;

  explicit SoftCap(double cap) : rate_(cap ? saturated(-2 * kUnit / cap) : 0), half_cap_(float(cap * kLog2E / 2)) {}

  explicit operator bool() const { return rate_ != 0; }

  // Near 0, where the exponential form cancels, this takes Lambert's continued fraction instead.
  PAGEFOLD_INLINE Floats operator()(Floats score) const {
    constexpr double kX2 = kLn2 * kLn2 / 4, kX4 = kX2 * kX2;  // turn powers of `exponent` into those of the quotient
    const Floats size = abs(score), exponent = size * rate_, square = exponent * exponent, decay = exp2(exponent);
    const auto series = [square](double unit, double second, double fourth) PAGEFOLD_INLINE_LAMBDA {
      const Floats rest = multiply_add(square, splat(float(unit * fourth * kX4)), splat(float(unit * second * kX2)));
      return multiply_add(rest, square, splat(float(unit)));
    };
    const Floats near_numer = size * series(kUnit / 2, 105. / 945, 1. / 945);
    const Floats near_denom = series(1, 420. / 945, 15. / 945);
    const Floats far_numer = multiply_add(decay, splat(-half_cap_), splat(half_cap_)), far_denom = 1.f + decay;
    const Ints near = exponent > float(-2 * kLog2E * 0.75);
    const Floats half = (near ? near_numer : far_numer) / (near ? near_denom : far_denom);
    return Floats(Words(half + min(splat(Knee::kHalf), half)) | (Words(score) & 0x80000000));
  }

 private:
  float rate_, half_cap_;
};

// The scale of one KV head's scores, in two factors.
struct Factors {
  float query;    // a power of two, and 1 unless the scale is so extreme that products would leave the range of floats
  float product;  // turns a product into a score, or into what `SoftCap` takes
};

// Multiplies queries, which are loaded as operands, by `Factors::query`.
template <class Arithmetic>
PAGEFOLD_INLINE void scale_queries(Floats* operands, int count, float power) {
  for (int i = 0; power != 1 && i < count; ++i) operands[i] = Arithmetic::scale(operands[i], power);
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

// The scoring options of a call, for the rows of one tile, of which `row` is the first.
class Scorer {
 public:
  Scorer(const Attention& call, const Row* row)
      : call_(call),
        new_tokens_(row - row->index),
        tree_start_(row->tree_start),
        softcap_(call.softcap) {}

  Factors factors(int kv_head) const {
    const double unit = unit_of(call_.pool.k_dtype) * (softcap_ ? kLog2E / SoftCap::kUnit : kLog2E);
    const double factor = call_.scale * scale_of(call_.pool.k_scale, kv_head) * unit, size = __builtin_fabs(factor);
    if (size >= 0x1p-64 && size <= 0x1p64) return {1, float(factor)};
    const double excess = min(0x1p96, max(0x1p-96, size * (size > 1 ? 0x1p-64 : 0x1p64)));
    const double power = __builtin_ldexp(1, __builtin_ilogb(excess));
    return {float(power), saturated(factor / power)};
  }

  float slope(int64_t token, int64_t head) const {
    return call_.alibi_slopes ? saturated(call_.alibi_slopes[token * call_.slope_step + head] * kLog2E) : 0;
  }

  // The keys whose score for this row is the product times its factor and no more. They skip `adjust`.
  Range plain_keys(const Row& row) const {
    if (softcap_ || call_.alibi_slopes) return {};
    const Range keys = row.keys.within({0, tree_start_}), biased = biased_positions(row);
    return keys.within(call_.bias.by_distance ? Range{0, biased.begin} : Range{biased.end, kMaxLength});
  }

  // Where the call's bias has terms for this row.
  Range biased_positions(const Row& row) const {
    const int32_t width = int32_t(call_.bias.width), end = call_.bias.by_distance ? row.position + 1 : width;
    return {end - width, end};
  }

  // Whether some of the keys `loaded` may stand at such positions.
  bool meets(Range biased, Range loaded) const {
    return !biased.within({min(loaded.begin, tree_start_), loaded.end > tree_start_ ? kMaxLength : loaded.end}).empty();
  }

  PAGEFOLD_INLINE Ints positions(Ints key, Range loaded) const {
    return loaded.end > tree_start_ ? tree_positions(key, loaded) : key;
  }

  // Caps scaled products, adds ALiBi, and gives -inf to keys that a row does not see or that lie outside `loaded`.
  PAGEFOLD_INLINE Floats adjust(Floats score, const RowLanes& rows, Ints key, Range loaded) const {
    const bool in_tree = loaded.end > tree_start_;
    if (softcap_) score = softcap_(score);
    if (call_.alibi_slopes) {
      score = multiply_add(abs(to_floats(rows.position - positions(key, loaded))), -rows.slope, score);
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
  SoftCap softcap_;
};

}  // namespace pagefold::PAGEFOLD_ISA
