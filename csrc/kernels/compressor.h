// A compressed entry: for each channel, the softmax-weighted sum of its tokens' values.
#pragma once

#include "softmax.h"
#include "tile.h"

namespace pagefold::PAGEFOLD_ISA {

template <class Format>
void compress_row(const Compression& call, int64_t row) {
  constexpr int kMostVectors = 512 / kLanes;  // the widest value of any cache
  const Pool& state = call.state;
  const int dim = int(state.key_dim), vectors = ceil_div(dim, kLanes);
  const int64_t request = call.requests[row], own = call.positions[row], page_size = state.extent.page_size;
  float* const out = call.out + row * dim;
  if (request < 0) return fill(out, dim, 0.f);

  // Calls `visit(vector, logits, values)` for each token. With two heads, the group before gives its first.
  const auto for_each_term = [&](auto visit) PAGEFOLD_INLINE_LAMBDA {
    const int64_t first = max<int64_t>(own - (state.kv_heads - 1) * call.ratio, 0);
    for (int64_t position = first; position < own + call.ratio; ++position) {
      const int64_t head = position < own ? 0 : state.kv_heads - 1;
      const int64_t page = call.page_table.integer(request, position / page_size), offset = position % page_size;
      const std::byte* const values = state.k.address(page, offset, head);
      const std::byte* const gates = state.v.address(page, offset, head);
      const int64_t bias_row = (position % call.ratio * state.kv_heads + head) * dim;
      for_each_chunk(dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        Floats logits = load<Format>(gates, column, left);
        if (call.bias) logits += read<Floats>(call.bias + bias_row + column, 4 * left);
        visit(column / kLanes, logits, load<Format>(values, column, left));
      });
    }
  };

  Floats tops[kMostVectors], totals[kMostVectors] = {}, sums[kMostVectors] = {};
  fill(tops, vectors, splat(-kInfinity));
  for_each_term([&](int i, Floats logits, Floats) PAGEFOLD_INLINE_LAMBDA { tops[i] = max(logits, tops[i]); });
  for_each_term([&](int i, Floats logits, Floats values) PAGEFOLD_INLINE_LAMBDA {
    const Floats weights = exp2((logits - tops[i]) * float(kLog2E));
    totals[i] += weights;
    sums[i] = multiply_add(weights, values, sums[i]);
  });
  for_each_chunk(dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
    write(out + column, sums[column / kLanes] / totals[column / kLanes], 4 * left);
  });
}

inline void compress(const Compression& call, int64_t row) {
  [[maybe_unused]] const FlushToZero flush;
  with_float_format(call.state.dtype, [&]<class Format>() { compress_row<Format>(call, row); });
}

}  // namespace pagefold::PAGEFOLD_ISA
