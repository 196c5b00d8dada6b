// What becomes of a row once its keys are summed: a result, or a partial result that is folded with others.
#pragma once

#include "softmax.h"
#include "tile.h"

namespace pagefold::PAGEFOLD_ISA {

struct RowSums {
  const Floats* values;  // weighted, and not yet divided by `weight`
  float top;             // the score that has a weight of 1
  float weight;          // 0 if the row saw nothing, which makes its LSE -inf
};

// Writes rows of `out` and `lse` that belong to one KV head.
class Results {
 public:
  Results(const Attention& call, int kv_head)
      : call_(call), unit_(float(unit_of(call.pool.dtype, call.pool.v_scale, kv_head))) {}

  void write(Query query, RowSums sums) const {
    std::byte* const out = call_.out.address(query.token, query.head);
    const int columns = int(call_.pool.value_dim);
    const double top = sums.top * kLn2;
    if (call_.lse) call_.lse[query.token * call_.heads + query.head] = float(top + __builtin_logf(sums.weight));
    if (call_.tops) call_.tops[query.token * call_.heads + query.head] = sums.weight == 0 ? -kInfinity : float(top);
    if (sums.weight == 0) {  // not a product with 0: the values may hold the NaN of a key that another row sees
      __builtin_memset(out, 0, columns * call_.out.item_size);
      return;
    }
    const double sink = call_.sink_logits ? __builtin_exp(call_.sink_logits[query.head] - top) : 0;
    const Floats weight = splat(float(sums.weight + sink)), unit = splat(unit_);
    with_float_format(call_.dtype, [=]<class Format>() PAGEFOLD_INLINE_LAMBDA {
      const Floats* value = sums.values;
      for_each_chunk(columns, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        store<Format>(out, column, left, *value++ / weight * unit);
      });
    });
  }

 private:
  const Attention& call_;
  float unit_;
};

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

// Ends a task's work on its row `index`, counted through all of its KV heads.
inline void finish_row(const Attention& call, const Task& task, const Results& results, int index, Query query,
                       RowSums sums) {
  if (!task.partial) return results.write(query, sums);
  const PartialRow partial = PartialRow::at(call.pool, task.partial, index);
  __builtin_memcpy(partial.values, sums.values, value_vectors(call.pool) * sizeof(Floats));
  partial.top = sums.top;
  partial.weight = sums.weight;
}

// Adds one row of all pieces up, in order, in the place of the first. A piece has `rows` rows.
inline RowSums fold_row(const Pool& pool, float* partials, int pieces, int rows, int row) {
  const auto piece_at = [&](int64_t piece) { return PartialRow::at(pool, partials, piece * rows + row); };
  float top = kNoScore, weight = 0;
  for (int piece = 0; piece < pieces; ++piece) top = max(top, piece_at(piece).top);
  Floats* const values = piece_at(0).values;
  for (int piece = 0, vectors = value_vectors(pool); piece < pieces; ++piece) {
    const PartialRow part = piece_at(piece);
    const Floats share = exp2(splat(part.top - top));
    weight += share[0] * part.weight;
    for (int i = 0; i < vectors; ++i) values[i] = multiply_add(share, part.values[i], piece ? values[i] : Floats{});
  }
  return {values, top, weight};
}

inline void fold(const Attention& call, const Tile& tile, float* partials, int pieces) {
  [[maybe_unused]] const FlushToZero flush;
  for (int kv_head = 0, index = 0; kv_head < tile.kv_heads; ++kv_head) {
    const Results results(call, tile.first_kv_head + kv_head);
    for_each_query(call, tile, kv_head, tile.rows, [&](Query query) {
      results.write(query, fold_row(call.pool, partials, pieces, tile.kv_heads * tile.rows, index++));
    });
  }
}

}  // namespace pagefold::PAGEFOLD_ISA
