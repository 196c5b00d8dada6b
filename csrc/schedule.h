// Cuts a step into tasks of similar cost.
#pragma once

#include <vector>

#include "work.h"

namespace pagefold {

// A tile whose keys are shared among several tasks. Their partials lie one after another.
struct SplitTile {
  Tile tile;
  int splits;
  int64_t split_keys;  // in an invariant plan, splits lie between two multiples of this
  int64_t first_float;
};

struct Job {
  Tile tile;
  double cost;
  int split_tile;  // an index into `Schedule::split_tiles`, or -1 if the tile is whole
  int split;
};

struct Schedule {
  int workers;
  std::vector<Job> jobs;  // the longest first
  std::vector<SplitTile> split_tiles;
  int64_t partial_floats;     // of all splits; bounded by the workers and the geometry, whatever the lengths
  std::size_t scratch_bytes;  // for each worker's kernel
  int64_t stack_floats;       // for each worker's leaves that wait to be combined
  bool long_jobs;             // as `share_out` means it
};

Schedule make_schedule(const Attention& call, const Kernels& kernels);

inline int64_t split_floats(const Attention& call, const Tile& tile) {
  return partial_floats(call.pool) * tile.rows * tile.kv_heads;
}

}  // namespace pagefold
