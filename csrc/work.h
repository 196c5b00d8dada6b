// The seam between the code that is compiled once and the kernels, which are compiled per instruction set.
#pragma once

#include "arguments.h"
#include "chosen.h"
#include "selected.h"

namespace pagefold {

class Interrupts;

template <class T>
PAGEFOLD_INLINE constexpr T ceil_div(T count, T step) { return (count + step - 1) / step; }

template <class T>
PAGEFOLD_INLINE constexpr T round_up(T count, T step) { return ceil_div(count, step) * step; }

// Query rows that share their loads of K and V: of one request, or of several under a prefix. For each KV head, row `r`
// is member `r % group` of that head's group, at the token in place `r / group`.
struct Tile {
  int64_t first_row;
  int rows;
  int first_kv_head, kv_heads;
  Range ranges[2];  // the keys to load, disjoint and ascending: sink tokens, then the rest
  bool wide;        // which kernel
  // A prefix's tokens by place. Each sees all the tile's keys, and none of those is in a tree. Null for a request's.
  const int32_t* tokens = nullptr;
};

PAGEFOLD_INLINE int64_t token_at(const Tile& tile, int64_t place) { return tile.tokens ? tile.tokens[place] : place; }

PAGEFOLD_INLINE int64_t key_count(const Tile& tile) { return int64_t{tile.ranges[0].size()} + tile.ranges[1].size(); }

// A tile, with its ranges cut down to one leaf of one split. See cuts.h.
struct Task {
  Tile tile;
  float* partial;  // [kv_heads * rows][partial_floats], or null to write the result
  SelectedKeys* selected = nullptr;  // in sparse attention, at the tile's first key. A kernel leaves it past the last
  ChosenKeys* chosen = nullptr;      // likewise, in a call with blocks
  std::byte* staging = nullptr;      // two blocks of staged keys, in the worker's scratch memory
};

// A row of a partial: its unnormalised values, then its `row_max` and its `row_sum`.
PAGEFOLD_INLINE int64_t partial_floats(const Pool& pool) { return round_up<int64_t>(pool.value_dim, 16) + 16; }

// Columns of the indexer's scores, for tokens of one request that share their loads of keys.
struct ScoreTask {
  Range tokens, columns;  // under `IndexScore::max` the latter counts keys, and starts a block
  int32_t kv_head;
};

constexpr int kScoreTokens = 8, kScoreBlock = 96;  // the most tokens of a task, and the keys that are decoded at once

constexpr std::size_t kScratchAlignment = 64;

// What suits a wide kernel.
struct WideLimits {
  int block;        // keys are taken in blocks that start at multiples of this
  int size;         // of a tile, in units of the usual
  int most_heads;   // KV heads of a tile
  int speedup = 1;  // over products in vectors
};

struct Kernels {
  int lanes;
  int panel_rows;    // the wide kernel is at its best on multiples of this
  int narrow_block;  // the narrow one takes keys in blocks that start at multiples of this
  WideLimits (*wide_limits)(const Attention&, int64_t rows);

  // The most rows per KV head for which the narrow kernel is the faster.
  int (*most_narrow_rows)(bool latent, Dtype queries, Dtype cache, bool invariant);
  std::size_t (*scratch_bytes)(const Attention&, const Tile&);
  void (*attend)(const Attention&, const Task&, std::byte* scratch);
  void (*combine)(const Attention&, const Tile&, float* partial, float* later);
  void (*write_partial)(const Attention&, const Tile&, float* partial);
  void (*append)(const Append&, const Rotation*, int64_t first_token, int64_t end_token);
  void (*read)(const Read&, int64_t first_token, int64_t end_token);
  void (*merge)(const Merge&, const Part*, int64_t first_token, int64_t end_token, float* part_weights);
  std::size_t (*score_scratch_bytes)(const EntryScores&);
  void (*score_entries)(const EntryScores&, const ScoreTask&, std::byte* scratch);
  void (*compress)(const Compression&, int64_t row, Interrupts&);
};

}  // namespace pagefold
