// Which compressed entries a step's tokens see, and which they complete. Results are new tensors, so values are
// checked as they are written.
#include <bit>
#include <cmath>

#include "builders.h"
#include "tokens.h"

namespace pagefold {
namespace {

int64_t last_page(int64_t page_size) { return std::min(kMaxIndex, (kMaxIndex + 1) / page_size) - 1; }

}  // namespace

void count_seen_entries(const SeenEntries& call) {
  for (int64_t head = 0; head < call.scale.size; ++head) {
    const auto scale = std::bit_cast<float>(static_cast<int32_t>(call.scale[head]));
    if (!(scale > 0) || std::isinf(scale)) {
      refuse(call.scale.name(), "[", head, "] is ", scale, ": pass a finite, positive scale");
    }
  }
  const Tokens tokens(call.query_offsets, call.seq_lens, {}, call.out_counts.size);
  int64_t request = 0, checked = 0;  // columns of that request's row
  for (int64_t index = 0; index < call.out_counts.size; ++index) {
    const auto token = tokens.locate(index, request);
    const int64_t seen = token ? std::max<int64_t>(token->position + 1, 0) : 0, count = seen / call.ratio;
    if (token && token->request != request) request = token->request, checked = 0;
    for (; checked * call.page_size < count; ++checked) {
      page_at(call.table, request, checked, call.pages - 1);
    }
    if (count > call.most) {
      refuse("width=", call.most, " but request ", request, " has ", token->seq_len / call.ratio,
             " entries: pass at least that");
    }
    call.out_requests.store(index, token ? request : 0);
    call.out_counts.store(index, count);
    if (call.out_blocks) call.out_blocks.store(index, (seen + call.block_size - 1) / call.block_size);
  }
}

void list_new_entries(const NewEntries& call) {
  const Tokens tokens(call.query_offsets, call.seq_lens, {}, call.tokens);
  const auto write = [&](int64_t row, int64_t request, int64_t position, int64_t slot) {
    call.out_requests.store(row, request);
    call.out_positions.store(row, position);
    call.out_slots.store(row, slot);
  };
  for (int64_t row = 0; row < call.out_slots.size; ++row) write(row, -1, 0, -1);
  for (int64_t request = 0; request < call.seq_lens.size; ++request) {
    const int64_t length = tokens.seq_len(request), cached = std::max<int64_t>(length - tokens.query_len(request), 0);
    const int64_t first_key = count_at(call.first_key, request);
    int64_t row = call.query_offsets[request] / call.ratio + request;
    for (int64_t entry = cached / call.ratio; entry < length / call.ratio; ++entry, ++row) {
      const int64_t position = entry * call.ratio, first = std::max<int64_t>(position - call.lead, 0);
      if (first < first_key) continue;
      const int64_t last_column = (position + call.ratio - 1) / call.state_page_size;
      for (int64_t column = first / call.state_page_size; column <= last_column; ++column) {
        page_at(call.state_table, request, column, call.state_pages - 1);
      }
      const int64_t page = page_at(call.entry_table, request, entry / call.page_size, last_page(call.page_size));
      write(row, request, position, page * call.page_size + entry % call.page_size);
    }
  }
}

}  // namespace pagefold
