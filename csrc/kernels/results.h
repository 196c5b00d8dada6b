// What becomes of a row once its keys are summed: a result, or a partial result that is folded with others.
#pragma once

#include "softmax.h"
#include "tile.h"

namespace pagefold::PAGEFOLD_ISA {

struct RowSums {
  const Floats* values;  // weighted, and not yet divided by `weight`
  float top;             // the score that has a weight of 1
  float weight;          // 0 if the row saw nothing
};

inline void write_result(const Attention& call, const Tile& tile, int kv_head, int row, RowSums sums) {
  const auto [token, head] = query_at(call, tile, kv_head, row);
  const Pool& pool = call.pool;
  std::byte* const out = call.out.address(token, head);
  float* const lse = call.lse ? call.lse + token * call.heads + head : nullptr;
  if (sums.weight == 0) {  // not a product with 0: the values may hold the NaN of a key that another row sees
    __builtin_memset(out, 0, pool.value_dim * call.out.item_size);
    if (lse) *lse = -kInfinity;
    return;
  }
  if (lse) *lse = float(sums.top / kLog2E + __builtin_logf(sums.weight));
  double weight = sums.weight;
  if (call.sink_logits) weight += __builtin_exp(call.sink_logits[head] - sums.top / kLog2E);
  const float unit = float(unit_of(pool.dtype, pool.v_scale, tile.first_kv_head + kv_head));
  const float divisor = float(weight);
  with_float_format(call.dtype, [&]<class Format>() {
    for_each_chunk(pool.value_dim, [&](int64_t column, int left) PAGEFOLD_INLINE_LAMBDA {
      store<Format>(out, column, left, sums.values[column / kLanes] / divisor * unit);
    });
  });
}

// One row of `Task::partial`.
struct PartialRow {
  Floats* values;
  float& top;
  float& weight;

  static PartialRow at(const Pool& pool, float* partials, int64_t index) {
    float *const row = partials + index * partial_floats(pool), *const end = row + partial_floats(pool);
    return {reinterpret_cast<Floats*>(row), end[-2], end[-1]};
  }
};

inline int value_vectors(const Pool& pool) { return ceil_div(int(pool.value_dim), kLanes); }

inline void finish_row(const Attention& call, const Task& task, int kv_head, int row, RowSums sums) {
  if (!task.partial) return write_result(call, task.tile, kv_head, row, sums);
  const PartialRow partial = PartialRow::at(call.pool, task.partial, kv_head * task.tile.rows + row);
  __builtin_memcpy(partial.values, sums.values, value_vectors(call.pool) * sizeof(Floats));
  partial.top = sums.top;
  partial.weight = sums.weight;
}

// Adds a tile's partial results up, in order, in the place of the first, and writes its result.
inline void fold(const Attention& call, const Tile& tile, float* partials, int pieces) {
  [[maybe_unused]] const FlushToZero flush;
  const int rows = tile.kv_heads * tile.rows, vectors = value_vectors(call.pool);
  for (int row = 0; row < rows; ++row) {
    const auto piece_at = [&](int64_t piece) { return PartialRow::at(call.pool, partials, piece * rows + row); };
    float top = kNoScore, weight = 0;
    for (int piece = 0; piece < pieces; ++piece) top = max(top, piece_at(piece).top);
    Floats* const values = piece_at(0).values;
    for (int piece = 0; piece < pieces; ++piece) {
      const PartialRow part = piece_at(piece);
      const Floats share = exp2(splat(part.top - top));
      weight += share[0] * part.weight;
      for (int i = 0; i < vectors; ++i) values[i] = multiply_add(share, part.values[i], piece ? values[i] : Floats{});
    }
    write_result(call, tile, row / tile.rows, row % tile.rows, {values, top, weight});
  }
}

}  // namespace pagefold::PAGEFOLD_ISA
