// The wide kernel's scratch memory: a tile's rows in panels, and one unpacked block.
#pragma once

#include "amx.h"
#include "softmax.h"
#include "tile.h"

namespace pagefold::PAGEFOLD_ISA {

// Up to `kPanelRows` rows of a tile. Lanes past the tile's end repeat its last row.
struct Panel {
  Range rows;
  int vectors;
  Range keys, sinks;  // that some row sees
  Range plain;        // that are plain for every row
  enum { kWaiting, kOpen, kClosed } state;
  Floats* queries;  // [step along the key][vector] operands
  Floats* values;   // [column][vector] running sums
  Floats tops[kPanelVectors];     // the largest scores so far
  Floats weights[kPanelVectors];  // running sums
  RowLanes lanes[kPanelVectors];

  Range keys_in(Range block) const { return block.within(keys).joined(block.within(sinks)); }
};

struct WideScratch {
  WideScratch(const Pool& pool, const Tile& tile, int depth, bool in_tiles, Arena& arena) {
    const int vectors = ceil_div(tile.rows, kLanes);
    panel_count = ceil_div(vectors, kPanelVectors);
    key_steps = ceil_div(int(pool.key_dim), depth);
    key_stride = round_up(key_steps, kLanes);
    value_columns = round_up(int(pool.value_dim), in_tiles ? kTileItems : kLanes);
    shares_block = pool.latent && depth == 1;
    value_stride = round_up(shares_block ? key_stride : value_columns, 32) + 16;
    if (shares_block) key_stride = value_stride;

    row_queries = arena.take<Query>(vectors * kLanes);
    panels = arena.take<Panel>(panel_count);
    queries = arena.take<Floats>(vectors * key_stride);
    values = arena.take<Floats>(vectors * value_columns);
    block_k = arena.take<float>(kWideBlock * key_stride);
    block_v = shares_block ? block_k : arena.take<float>(kWideBlock / depth * value_stride);
    scores = arena.take<Floats>(kWideBlock * kPanelVectors);
    transposed = arena.take<Floats>(value_columns);
  }

  int panel_count, key_steps, key_stride, value_columns;
  bool shares_block;   // a latent's operands serve both products
  int value_stride;    // an odd number of cache lines, so that a column spreads over all sets of L1
  Query* row_queries;  // [row]
  Panel* panels;
  Floats *queries, *values;  // shared out among the panels
  float* block_k;            // [place][key_stride] operands
  float* block_v;            // [place / depth][value_stride] operands; for tiles, [column][place / depth]
  Floats* scores;            // one panel's [place][vector], and then its weights as operands, [place / depth][vector]
  Floats* transposed;        // [lane][value_columns / kLanes] the sums of one vector of rows
};

}  // namespace pagefold::PAGEFOLD_ISA
