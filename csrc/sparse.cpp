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
  const auto same = [&](const Side& x, const Side& y) {
    const bool same_heads = x.codes.step(2) == y.codes.step(2) && x.token_scales.step(2) == y.token_scales.step(2);
    const bool same_scale = x.head_scale.data == y.head_scale.data && x.head_scale.step(0) == y.head_scale.step(0);
    const bool same_coding = x.dtype == y.dtype && bool(x.token_scales) == bool(y.token_scales);
    return same_coding && (a.kv_heads == 1 || same_heads) && same_scale;
  };
  return same(a.keys(), b.keys()) && same(a.values(), b.values());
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
  call.staged = is_packed(pool.k_dtype) || std::ranges::any_of(sources, [&](const Selection& source) {
                  return !alike(pool, source.pool);
                });
  if (!call.staged) return;
  // bf16 holds a packed value, but not the product of a code and a scale that the caller chose.
  const bool scaled = std::ranges::any_of(sources, [](const Selection& source) {
    return source.pool.k_scale || source.pool.v_scale || source.pool.has_token_scales();
  });
  pool.k_dtype = pool.v_dtype = call.dtype == Dtype::bf16 && !scaled ? Dtype::bf16 : Dtype::fp32;
  const int64_t head_items = pool.key_dim + (pool.latent ? 0 : pool.value_dim);
  pool.k = pool.v = {nullptr, pool.k_dtype == Dtype::bf16 ? 2 : 4, {0, 0, head_items, 1}};
  pool.k_scale = pool.v_scale = {};
  pool.k_token_scales = pool.v_token_scales = {};
}

}  // namespace pagefold
