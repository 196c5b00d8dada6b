// The slots that a token has selected, column by column. Kernels include this too.
#pragma once

#include "arguments.h"

namespace pagefold {

PAGEFOLD_INLINE int64_t column_count(const Selection& source, int64_t token) {
  if (source.planned) return int64_t{source.reads.rows[token].sinks.size()} + source.reads.rows[token].keys.size();
  return source.lens ? source.lens.integer(token) : source.width;
}

// A plan's columns are the token's sink keys and then its other keys.
PAGEFOLD_INLINE int64_t planned_slot(const Selection& source, const Row& row, int64_t column) {
  const int64_t past_sinks = column - row.sinks.size();
  const int64_t key = past_sinks < 0 ? row.sinks.begin + column : row.keys.begin + past_sinks;
  const std::uint64_t tree = std::uint64_t{row.tree_high} << 32 | row.tree_low;
  if (past_sinks >= 0 && key >= row.tree_start && !(tree >> (key - row.tree_start) & 1)) return -1;
  const View<2>& table = source.reads.page_table;
  const int64_t page_size = source.pool.extent.page_size;
  return table ? table.integer(row.request, key / page_size) * page_size + key % page_size : row.key_offset + key;
}

// -1 if the column is skipped.
PAGEFOLD_INLINE int64_t slot_at(const Selection& source, int64_t token, int64_t column) {
  if (source.planned) return planned_slot(source, source.reads.rows[token], column);
  const int64_t slot = source.slots.integer(token, column);
  return slot >= 0 && slot < source.pool.extent.pages * source.pool.extent.page_size ? slot : -1;
}

// A walk through the columns of all of a token's selections.
struct SelectedKeys {
  int64_t token;
  const Selection* source;  // of the last column taken
  int64_t column = 0;
  int32_t found = 0;  // keys so far

  // The slot of the next column, of which there must be one, or -1.
  PAGEFOLD_INLINE int64_t take() {
    while (column >= column_count(*source, token)) ++source, column = 0;
    const int64_t slot = slot_at(*source, token, column++);
    found += slot >= 0;
    return slot;
  }
};

}  // namespace pagefold
