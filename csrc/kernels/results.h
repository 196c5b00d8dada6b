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
      : call_(call), unit_(unit_of(call.pool.dtype)), scale_(scale_of(call.pool.v_scale, kv_head)) {}

  void write(Query query, RowSums sums) const {
    std::byte* const out = call_.out.address(query.token, query.head);
    const int columns = int(call_.pool.value_dim);
    const double top = SoftCap::natural(sums.top, call_.softcap);
    // If every score has overflowed to -inf, the row must not pass for an empty one.
    if (sums.weight == 0 && sees_keys(call_.reads.rows[query.token])) sums.weight = __builtin_nanf("");
    if (call_.lse) call_.lse[query.token * call_.heads + query.head] = float(top + __builtin_logf(sums.weight));
    if (call_.tops) call_.tops[query.token * call_.heads + query.head] = sums.weight == 0 ? -kInfinity : float(top);
    if (sums.weight == 0) {  // not a product with 0: the values may hold the NaN of a key that another row sees
      __builtin_memset(out, 0, columns * call_.out.item_size);
      return;
    }
    const double sink = call_.sink_logits ? __builtin_exp(call_.sink_logits[query.head] - top) : 0;
    const Floats share = splat(float(unit_ / (sums.weight + sink))), scale = splat(scale_);
    with_float_format(call_.dtype, [=]<class Format>() PAGEFOLD_INLINE_LAMBDA {
      const Floats* value = sums.values;
      for_each_chunk(columns, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        store<Format>(out, column, left, multiply_add(*value++, share, Floats{}) * scale);  // the 0 absorbs a -0
      });
    });
  }

 private:
  static bool sees_keys(const Row& row) {
    return !row.sinks.empty() || !row.keys.within({0, row.tree_start}).empty() || row.tree_low || row.tree_high;
  }

  const Attention& call_;
  double unit_;
  float scale_;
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

// Likewise for all rows, whose sums are `sums_of(KV head of the tile, row)`.
template <class SumsOf>
PAGEFOLD_INLINE void finish_rows(const Attention& call, const Task& task, SumsOf sums_of) {
  for (int kv_head = 0, index = 0; kv_head < task.tile.kv_heads; ++kv_head) {
    const Results results(call, task.tile.first_kv_head + kv_head);
    int row = 0;
    for_each_query(call, task.tile, kv_head, task.tile.rows, [&](Query query) {
      finish_row(call, task, results, index++, query, sums_of(kv_head, row++));
    });
  }
}

// Adds the partial result of later keys to `partial`. Where a row saw nothing in one of them, it gets the other's bits.
inline void fold(const Attention& call, const Tile& tile, float* partial, float* later) {
  [[maybe_unused]] const FlushToZero flush;
  for (int row = 0, vectors = value_vectors(call.pool); row < tile.kv_heads * tile.rows; ++row) {
    const PartialRow a = PartialRow::at(call.pool, partial, row), b = PartialRow::at(call.pool, later, row);
    const float top = max(a.top, b.top);
    const Floats a_share = exp2(splat(a.top - top)), b_share = exp2(splat(b.top - top));
    for (int i = 0; i < vectors; ++i) a.values[i] = multiply_add(b_share, b.values[i], a_share * a.values[i]);
    a.weight = a_share[0] * a.weight + b_share[0] * b.weight;
    a.top = top;
  }
}

inline void write_partial(const Attention& call, const Tile& tile, float* partial) {
  [[maybe_unused]] const FlushToZero flush;
  finish_rows(call, {tile, nullptr}, [&](int kv_head, int row) {
    const PartialRow sums = PartialRow::at(call.pool, partial, kv_head * tile.rows + row);
    return RowSums{sums.values, sums.top, sums.weight};
  });
}

}  // namespace pagefold::PAGEFOLD_ISA
