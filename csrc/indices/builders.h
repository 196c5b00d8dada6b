// The index builders and their argument structs: `Threads`, then the fields that `_contract/index_calls.py` defines.
// Each checks the values that it will use, and throws through `refuse`, before it writes to a caller's buffer.
#pragma once

#include "arguments.h"
#include "views.h"

namespace pagefold {

struct Pages {
  Threads threads;
  Vector query_offsets, seq_lens;
  Matrix table;
  Vector indptr, indices, last_page_len, kv_lens;
  int64_t page_size, back, windowed_requests, shared_prefix;
};

struct WindowSlots {
  Threads threads;
  Matrix table, slots;
  Vector lens;
  int64_t page_size;
  Step step;
};

struct NewPositions {
  Threads threads;
  Vector query_offsets, seq_lens, tree, tree_offsets, out;
};

struct NewSlots {
  Threads threads;
  Vector query_offsets, seq_lens;
  Matrix table;
  Vector out;
  int64_t page_size, rank, world;
};

struct Ancestors {
  Threads threads;
  Vector query_offsets, parents, out;
};

struct Slices {
  Threads threads;
  Matrix table;
  Vector rows, starts, lens, offsets, mapping;
  Matrix out;
  int64_t batch, expand, sample, max_count;
};

struct TokenFacts {
  Threads threads;
  Vector query_offsets, seq_lens;
  int64_t end_token, first_token;
  Vector requests, own_slots, out_requests, out_valid;

  int64_t first_prefill, first_prefill_token;

  Vector span_offsets, span_starts, span_ends, span_tree, out_left, out_right;
  int64_t span_reach;

  Matrix entry_table;
  Vector out_entry_slots;
  int64_t page_size, ratio, ranks, interleave;

  Vector first_key, out_covered;
  int64_t window;

  Vector host_offsets, host_lens;
};

// A cache's pages. Slot `page * pitch + offset` must fit int32.
struct Paging {
  Matrix table;
  int64_t page_size, pitch;

  int64_t last_page() const { return (kMaxIndex + 1 - page_size) / pitch; }
};

// Rows with picks are always new tensors, so picks and given lists are checked as they are written.
struct SlotRows {
  Threads threads;
  Matrix out;
  Vector lens;
  int64_t rows;
  Vector requests, query_offsets, seq_lens;
  Paging pick_pages;

  int64_t given;
  Matrix given_picks;
  Vector given_valid, given_lens;
  Matrix given_window;
  int64_t given_blocks;

  Paging window_pages;
  int64_t window, window_columns, most_keys, first_token;
  Vector valid, first_key, left, right;
  int64_t blocks;
  Matrix picks;
  int64_t ratio, topk;
};

struct WorkspaceRows {
  Threads threads;
  Matrix out;
  Vector lens, query_offsets, seq_lens, covered, left, right;
  Matrix picks;
  int64_t window, most_keys, ratio, topk, request_rows, window_row;
};

struct SeenEntries {
  Threads threads;
  Vector query_offsets, seq_lens;
  Matrix table;
  Vector scale, out_requests, out_counts, out_blocks;
  Matrix out_scores;
  int64_t page_size, pages, ratio, most, block_size;
};

struct NewEntries {
  Threads threads;
  Vector query_offsets, seq_lens, first_key;
  Matrix state_table, entry_table;
  Vector out_requests, out_positions, out_slots;
  int64_t tokens, state_page_size, state_pages, page_size, ratio, lead;
};

struct BestEntries {
  Threads threads;
  Matrix scores, spare;
  Vector requests, counts;
  Matrix within, table, out, out_slots;
  Vector out_lens;
  int64_t first_token, rows, page_size, block_size, whole_blocks, groups, first, last;
};

void list_pages(const Pages& call);
void list_window_slots(const WindowSlots& call);
void list_positions(const NewPositions& call);
void list_slots(const NewSlots& call);
void list_ancestors(const Ancestors& call);
void copy_slices(const Slices& call);
void describe_tokens(const TokenFacts& call);
void list_slot_rows(const SlotRows& call);
void list_workspace_rows(const WorkspaceRows& call);
void count_seen_entries(const SeenEntries& call);
void list_new_entries(const NewEntries& call);
void pick_best_entries(const BestEntries& call);

}  // namespace pagefold
