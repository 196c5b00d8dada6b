#include "sparse.h"

#include <algorithm>
#include <span>

#include "errors.h"
#include "interrupts.h"
#include "selected.h"

namespace pagefold {
namespace {

constexpr int64_t kColumnsPerCheck = 1 << 16;  // of interrupts

// Whether one loop reads rows of both.
bool alike(const Pool& a, const Pool& b) {
  const auto same_scales = [](const View<1>& x, const View<1>& y) {
    return x.data == y.data && x.strides[0] == y.strides[0];
  };
  const bool same_heads = a.kv_heads == 1 || (a.k.strides[2] == b.k.strides[2] && a.v.strides[2] == b.v.strides[2]);
  return a.dtype == b.dtype && same_heads && same_scales(a.k_scale, b.k_scale) && same_scales(a.v_scale, b.v_scale);
}

}  // namespace

std::vector<Row> selected_rows(const Attention& call, Interrupts& interrupts) {
  std::vector<Row> rows(call.reads.tokens);
  for (int64_t token = 0; token < call.reads.tokens; ++token) {
    int64_t keys = 0;
    for (const Selection& source : std::span(call.sources, call.source_count)) {
      for (int64_t column = 0, columns = column_count(source, token); column < columns;) {
        if (token || column) interrupts.check();
        for (const int64_t end = std::min(column + kColumnsPerCheck, columns); column < end; ++column) {
          keys += slot_at(source, token, column) >= 0;
        }
      }
    }
    if (keys > kMaxLength) refuse("selections give token ", token, " ", keys, " keys: select at most ", kMaxLength);
    Row& row = rows[token];
    row.query_len = 1;
    row.keys = {0, int32_t(keys)};
    row.tree_start = kMaxLength;
  }
  return rows;
}

SelectedKeys first_selected(const Attention& call, const Tile& tile, Interrupts& interrupts) {
  SelectedKeys selected{tile.first_row / call.group(), call.sources};
  while (selected.found < tile.ranges[1].begin) {
    selected.take();
    if (selected.column % kColumnsPerCheck == 0) interrupts.check();
  }
  return selected;
}

void choose_pool(Attention& call) {
  const std::span sources(call.sources, call.source_count);
  Pool& pool = call.pool = sources[0].pool;
  pool.latent = std::ranges::all_of(sources, [](const Selection& source) { return source.pool.latent; });
  call.staged = is_packed(pool.dtype) || std::ranges::any_of(sources, [&](const Selection& source) {
                  return !alike(pool, source.pool);
                });
  if (!call.staged) return;
  // bf16 holds a packed value, but not the product of a code and a scale that the caller chose.
  const bool scaled = std::ranges::any_of(sources, [](const Selection& source) { return bool(source.pool.k_scale); });
  pool.dtype = call.dtype == Dtype::bf16 && !scaled ? Dtype::bf16 : Dtype::fp32;
  const int64_t head_items = pool.key_dim + (pool.latent ? 0 : pool.value_dim);
  pool.k = pool.v = {nullptr, pool.dtype == Dtype::bf16 ? 2 : 4, {0, 0, head_items, 1}};
  pool.k_scale = pool.v_scale = {};
}

}  // namespace pagefold
