// Combining normalised results over separate sets of keys into one.
#pragma once

#include "formats.h"

namespace pagefold::PAGEFOLD_ISA {

constexpr float kIgnored = -1;  // the weight of a part that saw nothing, whose values may be NaN

// Sets each part's weight in one row, and returns the row's LSE. An LSE of either infinity marks an empty part.
inline float weigh_parts(const Merge& call, const Part* parts, int64_t token, int64_t head, float* weights) {
  float row_max = -kInfinity;
  for (int64_t part = 0; part < call.part_count; ++part) {
    const float lse = parts[part].lse.real(token, head);
    weights[part] = lse == kInfinity ? -kInfinity : lse;
    row_max = max(weights[part], row_max);
  }
  double row_sum = 0;
  for (int64_t part = 0; part < call.part_count; ++part) {
    weights[part] = weights[part] == -kInfinity ? kIgnored : __builtin_expf(weights[part] - row_max);
    if (weights[part] != kIgnored) row_sum += weights[part];
  }
  if (row_sum == 0) return -kInfinity;
  const double with_sink = row_sum + (call.sink_logits ? __builtin_exp(double{call.sink_logits[head]} - row_max) : 0);
  for (int64_t part = 0; part < call.part_count; ++part) {
    if (weights[part] != kIgnored) weights[part] = float(weights[part] / with_sink);
  }
  return row_max + __builtin_logf(float(row_sum));
}

// Any part, and the result, may be float32 beside others of `Format`. `Long` is for more than `kFloatTerms` parts.
template <class Format, bool Long>
void merge_rows(const Merge& call, const Part* parts, int64_t first_token, int64_t end_token, float* weights) {
  for (int64_t token = first_token; token < end_token; ++token) {
    for (int64_t head = 0; head < call.heads; ++head) {
      call.lse[token * call.heads + head] = weigh_parts(call, parts, token, head, weights);
      std::byte* const out = call.out.address(token, head);
      // A chunk of every part is read before that of `out` is written, since `out` may be one of them.
      for_each_chunk(call.value_dim, [&](int64_t column, int left) PAGEFOLD_INLINE_LAMBDA {
        const auto sum_of = [&](int64_t first, int64_t end) PAGEFOLD_INLINE_LAMBDA {
          Floats sum{};
          for (int64_t part = first; part < end; ++part) {
            if (weights[part] == kIgnored) continue;
            const View<3>& from = parts[part].out;
            const Floats values = from.item_size == 4 ? load<Fp32>(from.address(token, head), column, left)
                                                      : load<Format>(from.address(token, head), column, left);
            sum = multiply_add(values, splat(weights[part]), sum);
          }
          return sum;
        };
        Doubles runs{};
        for (int64_t first = 0; Long && first < call.part_count; first += kFloatTerms) {
          runs += __builtin_convertvector(sum_of(first, min(first + kFloatTerms, call.part_count)), Doubles);
        }
        const Floats sum = Long ? __builtin_convertvector(runs, Floats) : sum_of(0, call.part_count);
        call.out.item_size == 4 ? store<Fp32>(out, column, left, sum) : store<Format>(out, column, left, sum);
      });
    }
  }
}

inline void merge(const Merge& call, const Part* parts, int64_t first_token, int64_t end_token, float* weights) {
  with_float_format(call.dtype, [&]<class Format>() {
    return call.part_count > kFloatTerms ? merge_rows<Format, true> : merge_rows<Format, false>;
  })(call, parts, first_token, end_token, weights);
}

}  // namespace pagefold::PAGEFOLD_ISA
