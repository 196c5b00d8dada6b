#include <bit>

#include "builders.h"
#include "checks.h"
#include "errors.h"
#include "gather.h"
#include "rows.h"

namespace pagefold {
namespace {

// Calls `take` with the keys that a token sees, as ascending ranges. Some may be empty.
template <class Take>
void for_each_range(const Row& row, const Take& take) {
  take(row.sinks);
  take(row.keys.within({0, row.tree_start}));
  for (auto word = std::uint64_t{row.tree_high} << 32 | row.tree_low; word; word &= word - 1) {
    const int32_t key = row.tree_start + std::countr_zero(word);
    take(row.keys.within({key, key + 1}));
  }
}

void check_width(const std::vector<Row>& rows, int64_t width) {
  int64_t most = 0, widest = 0;
  for (int64_t token = 0; token < std::ssize(rows); ++token) {
    int64_t seen = 0;
    for_each_range(rows[token], [&](Range keys) { seen += keys.size(); });
    if (seen > most) most = seen, widest = token;
  }
  if (most > width) refuse("width=", width, " but token ", widest, " sees ", most, " keys: pass at least that");
}

// Every slot of a page that is seen must fit int32.
void check_seen_pages(const WindowSlots& call, const std::vector<Row>& rows) {
  const int64_t page_size = call.page_size;
  std::vector<Slice> slices;
  for (std::size_t token = 0; token < rows.size() && rows[token].request >= 0; token += rows[token].query_len) {
    for (const Range keys : keys_seen(&rows[token], rows[token].query_len)) {
      const int64_t first = keys.begin / page_size, last = (keys.end - 1) / page_size;
      if (!keys.empty()) slices.push_back({rows[token].request, first, last + 1 - first, 0});
    }
  }
  check_page_slices(call.threads, call.table.view(), slices, (kMaxIndex + 1) / page_size - 1);
}

int32_t write_row(const WindowSlots& call, const Row& row, int32_t* slots) {
  const Source source{call.table.view(), call.page_size};
  const View<1> out{reinterpret_cast<std::byte*>(slots), sizeof(int32_t), {1}};
  int32_t length = 0;
  for_each_range(row, [&](Range keys) {
    if (call.table) {
      gather(source, {row.request, keys.begin, keys.size(), length}, out);
    } else {
      for (int32_t j = 0; j < keys.size(); ++j) slots[length + j] = row.key_offset + keys.begin + j;
    }
    length += keys.size();
  });
  std::fill(slots + length, slots + call.slots.columns(), -1);
  return length;
}

}  // namespace

void list_window_slots(const WindowSlots& call) {
  const int64_t tokens = call.step.tokens, used = call.step.query_offsets.integer(call.step.requests);
  if (used > tokens) refuse("tokens=", tokens, " but query_offsets end at ", used, ": pass at least that");
  check_step(call.step);
  std::vector<Row> rows(tokens);
  fill_rows(call.step, rows.data());
  check_width(rows, call.slots.columns());
  if (call.table) check_seen_pages(call, rows);

  share_evenly(call.threads, tokens, call.slots.columns(), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      call.lens.store(token, write_row(call, rows[token], call.slots.row(token).plain()));
    }
  });
}

}  // namespace pagefold
