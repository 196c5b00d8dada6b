// Cuts a step into tasks of similar cost.
#pragma once

#include <vector>

#include "work.h"

namespace pagefold {

// A tile whose keys are shared among several tasks. Their partial results lie one after another.
struct Split {
  Tile tile;
  int pieces;
  int64_t span;  // of the pieces of an invariant plan
  int64_t first_float;
};

struct Job {
  Tile tile;
  double cost;
  int split;  // an index into `Schedule::splits`, or -1 if the tile is whole
  int piece;
};

struct Schedule {
  int workers;
  std::vector<Job> jobs;  // the longest first
  std::vector<Split> splits;
  int64_t partial_floats;     // of all splits; bounded by the workers and the geometry, whatever the lengths
  std::size_t scratch_bytes;  // for each worker's kernel
  int64_t stack_floats;       // for each worker's folds of leaves
  bool long_jobs;             // as `share_out` means it
};

Schedule make_schedule(const Attention& call, const Kernels& kernels);

inline int64_t piece_floats(const Attention& call, const Tile& tile) {
  return partial_floats(call.pool) * tile.rows * tile.kv_heads;
}

}  // namespace pagefold
