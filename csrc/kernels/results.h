// What becomes of a row once its keys are summed: a result, or a partial that is combined with others.
#pragma once

#include "softmax.h"
#include "tile.h"

namespace pagefold::PAGEFOLD_ISA {

struct RowSums {
  const Floats* values;  // weighted, and not yet divided by `row_sum`
  float row_max;         // the score that has a weight of 1
  float row_sum;         // 0 if the row saw nothing, which makes its LSE -inf
};

// Writes rows of `out` and `lse` that belong to one KV head.
class Results {
 public:
  Results(const Attention& call, int kv_head)
      : call_(call), unit_(unit_of(call.pool.v_dtype)), scale_(scale_of(call.pool.v_scale, kv_head)) {}

  void write(Query query, RowSums sums) const {
    std::byte* const out = call_.out.address(query.token, query.head);
    const int columns = int(call_.pool.value_dim);
    const double row_max = Knee::natural(sums.row_max, Knee::bound(call_));
    // If every score has overflowed to -inf, the row must not pass for an empty one.
    if (sums.row_sum == 0 && sees_keys(query)) sums.row_sum = __builtin_nanf("");
    if (call_.lse) call_.lse[query.token * call_.heads + query.head] = float(row_max + __builtin_logf(sums.row_sum));
    if (call_.max_logits) {
      call_.max_logits[query.token * call_.heads + query.head] = sums.row_sum == 0 ? -kInfinity : float(row_max);
    }
    if (sums.row_sum == 0) {  // not a product with 0: the values may hold the NaN of a key that another row sees
      __builtin_memset(out, 0, columns * call_.out.item_size);
      return;
    }
    const double sink = call_.sink_logits ? __builtin_exp(call_.sink_logits[query.head] - row_max) : 0;
    const Floats factor = splat(float(unit_ / (sums.row_sum + sink))), scale = splat(scale_);
    with_float_format(call_.dtype, [=]<class Format>() PAGEFOLD_INLINE_LAMBDA {
      const Floats* value = sums.values;
      for_each_chunk(columns, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        store<Format>(out, column, left, multiply_add(*value++, factor, Floats{}) * scale);  // the 0 absorbs a -0
      });
    });
  }

 private:
  // False too where a bias may have hidden them all.
  bool sees_keys(Query query) const {
    if (call_.bias) return false;
    if (call_.blocks) return sees_chosen_keys(call_, query.token, query.head / call_.group());
    const Row& row = call_.reads.rows[query.token];
    return !row.sinks.empty() || !row.keys.within({0, row.tree_start}).empty() || row.tree_low || row.tree_high;
  }

  const Attention& call_;
  double unit_;
  float scale_;
};

// One row of `Task::partial`.
struct PartialRow {
  Floats* values;
  float& row_max;
  float& row_sum;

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
  partial.row_max = sums.row_max;
  partial.row_sum = sums.row_sum;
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

// Adds the partial of later keys to `partial`. Where a row saw nothing in one of them, it gets the other's bits.
inline void combine(const Attention& call, const Tile& tile, float* partial, float* later) {
  [[maybe_unused]] const FlushToZero flush;
  for (int row = 0, vectors = value_vectors(call.pool); row < tile.kv_heads * tile.rows; ++row) {
    const PartialRow a = PartialRow::at(call.pool, partial, row), b = PartialRow::at(call.pool, later, row);
    const float row_max = max(a.row_max, b.row_max);
    const Floats a_decay = exp2(splat(a.row_max - row_max)), b_decay = exp2(splat(b.row_max - row_max));
    for (int i = 0; i < vectors; ++i) a.values[i] = multiply_add(b_decay, b.values[i], a_decay * a.values[i]);
    a.row_sum = a_decay[0] * a.row_sum + b_decay[0] * b.row_sum;
    a.row_max = row_max;
  }
}

inline void write_partial(const Attention& call, const Tile& tile, float* partial) {
  [[maybe_unused]] const FlushToZero flush;
  finish_rows(call, {tile, nullptr}, [&](int kv_head, int row) {
    const PartialRow sums = PartialRow::at(call.pool, partial, kv_head * tile.rows + row);
    return RowSums{sums.values, sums.row_max, sums.row_sum};
  });
}

}  // namespace pagefold::PAGEFOLD_ISA
