// The index builders and their argument blocks, which `_backends/cpu/indices.py` packs in this order. Each checks the
// values that it will use, and throws through `refuse`, before it writes anything.
#pragma once

#include "arguments.h"

namespace pagefold {

struct PageList {
  Threads threads;
  Step step;  // `rule.back` is the window
  View<2> page_table;
  int64_t windowed_requests, shared_prefix;
  int64_t request_capacity, index_capacity;
  View<1> indptr, indices, last_page_len, kv_lens;  // int32
};

struct WindowSlots {
  Threads threads;
  Step step;
  View<2> page_table;
  int64_t width;
  int32_t *slots, *lens;  // [step.tokens, width] and [step.tokens], contiguous
};

// `Segments` in `_backends/interface.py` defines the fields.
struct Segments {
  Threads threads;
  int64_t count, table_rows, table_width;
  View<2> table;
  View<1> rows, starts, lens, offsets;
  int64_t expand, sample, max_count, mapping_size;
  View<1> mapping;
  int64_t out_width;
  View<2> out;  // one row, with offsets
};

struct SegmentNames {
  const char *table, *rows, *starts, *lens, *offsets, *mapping, *out;
};

void list_pages(const PageList& call);
void list_window_slots(const WindowSlots& call);
void copy_segments(const Segments& call, const SegmentNames& names);

}  // namespace pagefold
