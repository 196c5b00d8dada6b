// A compressed entry: for each channel, the softmax-weighted sum of its tokens' values.
#pragma once

#include "interrupts.h"
#include "softmax.h"
#include "tile.h"

namespace pagefold::PAGEFOLD_ISA {

template <class Format>
void compress_row(const Compression& call, int64_t row, Interrupts& interrupts) {
  constexpr int kMostVectors = 512 / kLanes;  // the widest value of any cache
  const Pool& state = call.state;
  const int dim = int(state.key_dim), vectors = ceil_div(dim, kLanes);
  const int64_t request = call.requests[row], own = call.positions[row], page_size = state.extent.page_size;
  float* const out = call.out + row * dim;
  if (request < 0) return fill(out, dim, 0.f);

  // Calls `visit(begin, end)` for each run of the entry's tokens. With two heads, the group before gives its first.
  const int64_t first = max<int64_t>(own - (state.kv_heads - 1) * call.ratio, 0), last = own + call.ratio - 1;
  const auto for_each_run = [&](auto visit) PAGEFOLD_INLINE_LAMBDA {
    for (int64_t begin = first; begin <= last; begin += kFloatTerms) {
      if (begin > first) interrupts.check();
      [[maybe_unused]] const FlushToZero flush;
      visit(begin, min(begin + kFloatTerms, last + 1));
    }
  };

  // Calls `visit(vector, logits, values)` for each token of a run.
  const auto for_each_term = [&](int64_t begin, int64_t end, auto visit) PAGEFOLD_INLINE_LAMBDA {
    for (int64_t position = begin; position < end; ++position) {
      const int64_t head = position < own ? 0 : state.kv_heads - 1;
      const int64_t page = call.page_table.integer(request, position / page_size), offset = position % page_size;
      const std::byte* const values = state.k.address(page, offset, head);
      const std::byte* const gates = state.v.address(page, offset, head);
      const float* const bias = call.bias ? call.bias + (position % call.ratio * state.kv_heads + head) * dim : nullptr;
      for_each_chunk(dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        Floats logits = load<Format>(gates, column, left);
        if (bias) logits += read<Floats>(bias + column, 4 * left);
        visit(column / kLanes, logits, load<Format>(values, column, left));
      });
    }
  };

  Floats row_max[kMostVectors];
  fill(row_max, vectors, splat(-kInfinity));
  for_each_run([&](int64_t begin, int64_t end) PAGEFOLD_INLINE_LAMBDA {
    for_each_term(begin, end,
                  [&](int i, Floats logits, Floats) PAGEFOLD_INLINE_LAMBDA { row_max[i] = max(logits, row_max[i]); });
  });

  Doubles all_row_sum[kMostVectors], all_sums[kMostVectors];  // of the runs so far, if there are several
  for_each_run([&](int64_t begin, int64_t end) PAGEFOLD_INLINE_LAMBDA {
    Floats row_sum[kMostVectors] = {}, sums[kMostVectors] = {};
    for_each_term(begin, end, [&](int i, Floats logits, Floats values) PAGEFOLD_INLINE_LAMBDA {
      const Floats weights = exp2((logits - row_max[i]) * float(kLog2E));
      row_sum[i] += weights;
      sums[i] = multiply_add(weights, values, sums[i]);
    });
    for (int i = 0; i < vectors && last - first >= kFloatTerms; ++i) {
      if (begin == first) all_row_sum[i] = all_sums[i] = Doubles{};
      row_sum[i] = __builtin_convertvector(all_row_sum[i] += __builtin_convertvector(row_sum[i], Doubles), Floats);
      sums[i] = __builtin_convertvector(all_sums[i] += __builtin_convertvector(sums[i], Doubles), Floats);
    }
    if (end <= last) return;
    for_each_chunk(dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
      write(out + column, sums[column / kLanes] / row_sum[column / kLanes], 4 * left);
    });
  });
}

inline void compress(const Compression& call, int64_t row, Interrupts& interrupts) {
  with_float_format(call.state.k_dtype, [&]<class Format>() { compress_row<Format>(call, row, interrupts); });
}

}  // namespace pagefold::PAGEFOLD_ISA
