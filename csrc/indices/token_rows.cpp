// Rows of a window and of picks, one for each token: as slots of two caches, or as rows of a workspace.
#include <atomic>
#include <bit>
#include <memory>

#include "builders.h"
#include "gather.h"
#include "tokens.h"

namespace pagefold {
namespace {

// What a token attends to. Padding attends to nothing.
struct Sight {
  int32_t request;
  Range keys;
  int32_t picks;
};

// Division by a page size, for values from 0 to kMaxIndex, as one multiplication.
class Divider {
 public:
  explicit Divider(int64_t size)
      : shift_(31 + std::bit_width(std::uint64_t(size - 1))), factor_((std::uint64_t{1} << shift_) / size + 1) {}

  int64_t operator()(int64_t value) const { return std::uint64_t(value) * factor_ >> shift_; }

 private:
  int shift_;
  std::uint64_t factor_;
};

// Calls `work(row)` for rows `[first, end)`. If it throws, the caller gets the error of the first such row.
template <class Work>
void for_each_row(const Threads& threads, int64_t first, int64_t end, int64_t indices_per_row, const Work& work) {
  std::atomic<bool> failed{false};
  share_evenly(threads, end - first, indices_per_row, [&](int64_t begin, int64_t stop) {
    try {
      for (int64_t row = first + begin; row < first + stop; ++row) work(row);
    } catch (...) {
      failed.store(true, std::memory_order_relaxed);
    }
  });
  for (int64_t row = first; failed && row < end; ++row) work(row);
}

constexpr int64_t kCostOfChecks = 64;  // of a row, in indices written

// Calls `work` with the vector, as a pointer if its layout allows.
template <class Work>
PAGEFOLD_INLINE auto with_items(const Vector& vector, const Work& work) {
  return vector.is_plain() ? work(static_cast<const int32_t*>(vector.plain())) : work(vector);
}

template <class Call>
Sight sight_of(const Call& call, int64_t index, const Token& token, int64_t first_key, bool whole_block = false) {
  const int64_t left = count_at(call.left, index), right = count_at(call.right, index);
  if (token.position + right >= token.seq_len) {
    refuse(call.right.name(), "[", index, "] is ", right, " at position ", token.position, " of ", token.seq_len,
           " keys: prefill an image in one step");
  }
  const int64_t back = whole_block ? token.position - token.cached + call.window : std::max(call.window - 1, left);
  const int64_t lo = std::max({token.position - back, first_key, int64_t{0}});
  const int64_t hi = std::max(whole_block ? token.seq_len : token.position + right + 1, lo);
  if (hi - lo > call.most_keys) {
    refuse(call.out.name(), " has room for ", call.most_keys, " keys of a window but token ", index, " sees ", hi - lo,
           ": pass a wider row, or an image of at most window_size + max_image_tokens tokens");
  }
  const int64_t picks = call.ratio ? std::clamp<int64_t>((token.position + 1) / call.ratio, 0, call.topk) : 0;
  return {int32_t(token.request), {int32_t(lo), int32_t(hi)}, int32_t(picks)};
}

Sight sight_of_row(const SlotRows& call, const Tokens& tokens, int64_t row) {
  const int64_t index = call.first_token + row;
  if (call.valid && !call.valid[index]) return {};
  const auto token = tokens.locate(index);
  if (!token && call.valid) {
    refuse(call.valid.name(), "[", index, "] marks a token as real but ", call.query_offsets.name(), " ends at ",
           tokens.end(), ": mark it as padding");
  }
  if (!token) return {};
  const int64_t first_key = count_at(call.first_key, token->request);
  if (first_key > std::max<int64_t>(token->cached, 0)) {
    refuse(call.first_key.name(), "[", token->request, "] is ", first_key, " but the request has ", token->cached,
           " cached keys: start a replay at or before its first new token");
  }
  return sight_of(call, index, *token, first_key, call.blocks);
}

// Writes entries' slots, and returns how many are not negative; or returns `~j` if entry `j` has no slot. Its arguments
// are copies, and it is not inlined, so that they stay in registers.
template <class Entries, class Table>
[[gnu::noinline]] int64_t translate(Entries entries, int64_t count, Table table, Divider page_of, int64_t capacity,
                                    int64_t page_size, int64_t pitch, int64_t last_page, int32_t* out) {
  int64_t found = count;
#pragma GCC unroll 4
  for (int64_t j = 0; j < count; ++j) {
    const int64_t entry = entries[j];
    if (std::uint64_t(entry) >= std::uint64_t(capacity)) [[unlikely]] {
      if (entry >= 0) return ~j;
      out[j] = -1, --found;
      continue;
    }
    const int64_t column = page_of(entry), page = table[column];
    if (std::uint64_t(page) > std::uint64_t(last_page)) [[unlikely]] return ~j;
    out[j] = static_cast<int32_t>(page * pitch + entry - column * page_size);
  }
  return found;
}

// Writes the slots of the first `count` entries in a row of `picks`, and returns how many are not negative.
int64_t write_picks(const Paging& pages, int64_t request, const Matrix& picks, int64_t row, int64_t count,
                    int32_t* out) {
  if (!count) return 0;
  const int64_t size = pages.page_size, last_page = pages.last_page();
  const int64_t columns = request < pages.table.rows ? pages.table.columns() : 0;
  const int64_t capacity = std::min(std::min(columns, kMaxIndex) * size, kMaxIndex + 1);
  const int64_t found = with_items(picks.row(row), [&](const auto entries) {
    return with_items(pages.table.row(request), [&](const auto table) {
      return translate(entries, count, table, Divider(size), capacity, size, pages.pitch, last_page, out);
    });
  });
  if (found >= 0) return found;
  const int64_t entry = picks.row(row)[~found];
  if (entry < capacity) page_at(pages.table, request, entry / size, last_page);
  refuse(picks.name(), "[", row, ", ", ~found, "] is ", entry, " but ", pages.table.name(), " holds ", capacity,
         " entries for request ", request, ": name one of them, or pass -1");
}

// Copies `count` slots from column `first` of a row, as a cache whose pages lie `pitch` apart numbers them.
void copy_slots(const Paging& pages, const Matrix& slots, int64_t row, int64_t first, int64_t count, int32_t* out) {
  const Vector source = slots.row(row);
  if (pages.pitch == pages.page_size && source.is_plain()) {
    for (int64_t j = 0; j < count; ++j) out[j] = std::max(source.plain()[first + j], -1);
    return;
  }
  const int64_t last_page = pages.pitch == pages.page_size ? kMaxIndex : pages.last_page();
  const Divider page_of(pages.page_size);
  for (int64_t j = 0; j < count; ++j) {
    const int64_t slot = source[first + j], page = slot < 0 ? 0 : page_of(slot);
    if (page > last_page) {
      refuse(slots.name(), "[", row, ", ", first + j, "] is ", slot, ", which passes int32 with pages ", pages.pitch,
             " slots apart: use a smaller cache");
    }
    out[j] = slot < 0 ? -1 : static_cast<int32_t>(slot + page * (pages.pitch - pages.page_size));
  }
}

// Returns the column at which the row's picks begin.
int64_t copy_window(const SlotRows& call, const Tokens& tokens, int64_t row, int32_t* out) {
  int64_t kept = call.given_window.columns(), spilled = 0, end = call.window_columns;
  if (call.given_blocks) {
    const auto token = tokens.locate(row);
    kept = token ? std::clamp<int64_t>(token->position + 1, 0, call.window) : 0;
    spilled = token ? token->seq_len - std::max<int64_t>(token->cached - call.window, 0) - kept : 0;
    end = call.window + spilled;
    if (end > call.window_columns || kept + spilled > call.given_window.columns()) {
      refuse(call.given_window.name(), " has ", call.given_window.columns(), " columns but the draft block of token ",
             row, " needs ", end, ": pass rows as wide as the window and the block");
    }
    copy_slots(call.window_pages, call.given_window, row, kept, spilled, out + call.window);
  }
  copy_slots(call.window_pages, call.given_window, row, 0, kept, out);
  std::fill(out + kept, out + end - spilled, -1);
  return end;
}

void write_given_row(const SlotRows& call, const Tokens& tokens, int64_t row) {
  int32_t* const out = call.out.row(row).plain();
  const int64_t start = call.given_window ? copy_window(call, tokens, row, out) : 0;
  int64_t written = call.given_picks.columns(), counted = written;
  if (!call.given_valid) {
    copy_slots(call.pick_pages, call.given_picks, row, 0, written, out + start);
    if (call.given_lens && written) counted = count_at(call.given_lens, row);
    if (counted > written) {
      refuse(call.given_lens.name(), "[", row, "] is ", counted, " but ", call.given_picks.name(), " has ", written,
             " columns: count only those");
    }
  } else if (call.given_valid[row]) {
    counted = write_picks(call.pick_pages, count_at(call.requests, row), call.given_picks, row, written, out + start);
  } else {
    written = counted = 0;
  }
  std::fill(out + start + written, out + call.out.columns(), -1);
  call.lens.store(row, start + counted);
}

void write_row(const SlotRows& call, const Divider& page_of, const Sight& sight, int64_t row) {
  const Paging& pages = call.window_pages;
  const Vector table = pages.table.row(sight.request);
  int32_t* const out = call.out.row(row).plain();
  for (int64_t key = sight.keys.begin, column = page_of(key); key < sight.keys.end; ++column) {
    const int64_t first = column * pages.page_size, end = std::min<int64_t>(first + pages.page_size, sight.keys.end);
    count_up(out + key - sight.keys.begin, static_cast<int32_t>(table[column] * pages.pitch + key - first), end - key);
    key = end;
  }
  std::fill(out + sight.keys.size(), out + call.window_columns, -1);
  const int64_t picks = std::min<int64_t>(sight.picks, call.picks.columns());
  write_picks(call.pick_pages, sight.request, call.picks, row - call.given, picks, out + call.window_columns);
  std::fill(out + call.window_columns + picks, out + call.out.columns(), -1);
  call.lens.store(row, call.pick_pages.table ? call.window_columns + sight.picks : sight.keys.size());
}

// Its keys are rows of the request's part of the workspace.
Sight sight_of_row(const WorkspaceRows& call, const Tokens& tokens, int64_t row) {
  const auto token = tokens.locate(row);
  if (!token) return {};
  const int64_t covered = count_at(call.covered, token->request), first_key = token->seq_len - covered;
  if (covered > call.request_rows - call.window_row) {
    refuse(call.covered.name(), "[", token->request, "] is ", covered, " but M - N is ",
           call.request_rows - call.window_row, ": make room for every gathered key");
  }
  Sight sight = sight_of(call, row, *token, first_key);
  if (sight.picks > call.picks.columns()) {
    refuse(call.picks.name(), " has ", call.picks.columns(), " columns but token ", row, " takes ", sight.picks,
           ": pass as many as topk");
  }
  const int64_t shift = call.window_row - first_key;
  sight.keys = {int32_t(sight.keys.begin + shift), int32_t(sight.keys.end + shift)};
  return sight;
}

}  // namespace

void list_slot_rows(const SlotRows& call) {
  const Tokens tokens(call.query_offsets, call.seq_lens, call.requests);
  const Paging& pages = call.window_pages;
  const Divider page_of(pages.page_size);
  const int64_t last_page = pages.last_page();
  const auto sights = std::make_unique_for_overwrite<Sight[]>(call.rows);
  for_each_row(call.threads, call.given, call.rows, kCostOfChecks, [&](int64_t row) {
    const Sight sight = sights[row] = sight_of_row(call, tokens, row);
    if (sight.keys.empty()) return;
    for (int64_t column = page_of(sight.keys.begin); column * pages.page_size < sight.keys.end; ++column) {
      page_at(pages.table, sight.request, column, last_page);
    }
  });
  const int64_t cost = call.out.columns() + 8 * (call.out.columns() - call.window_columns);  // a pick is a lookup
  for_each_row(call.threads, 0, call.rows, cost, [&](int64_t row) {
    row < call.given ? write_given_row(call, tokens, row) : write_row(call, page_of, sights[row], row);
  });
}

void list_workspace_rows(const WorkspaceRows& call) {
  const Tokens tokens(call.query_offsets, call.seq_lens, {}, call.picks.rows, true);
  const auto sights = std::make_unique_for_overwrite<Sight[]>(call.out.rows);
  for_each_row(call.threads, 0, call.out.rows, kCostOfChecks,
               [&](int64_t row) { sights[row] = sight_of_row(call, tokens, row); });
  for_each_row(call.threads, 0, call.out.rows, call.out.columns(), [&](int64_t row) {
    const Sight sight = sights[row];
    const auto base = static_cast<std::uint32_t>(sight.request * call.request_rows);
    int32_t* const out = call.out.row(row).plain();
    with_items(call.picks.row(row), [&](const auto picks) {
      for (int32_t j = 0; j < sight.picks; ++j) out[j] = picks[j] < 0 ? -1 : static_cast<int32_t>(base + picks[j]);
    });
    count_up(out + sight.picks, static_cast<int32_t>(base + sight.keys.begin), sight.keys.size());
    std::fill(out + sight.picks + sight.keys.size(), out + call.out.columns(), -1);
    call.lens.store(row, sight.picks + sight.keys.size());
  });
}

}  // namespace pagefold
