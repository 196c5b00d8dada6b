// Cuts a step into tasks of similar cost.
#pragma once

#include <vector>

#include "prefixes.h"
#include "work.h"

namespace pagefold {

// A tile whose keys are shared among several tasks. Their partials lie one after another.
struct SplitTile {
  Tile tile;
  int64_t first_float;
  int64_t first_seam;  // in `Schedule::seams`
};

// With blocks, a worker cuts the tile further. See sharing.h.
struct Job {
  Tile tile;
  double cost;
  int split_tile;  // an index into `Schedule::split_tiles`, or -1 if the tile is whole
  int split;
  int64_t after = 0;  // it waits for this many jobs, which are those of earlier stages
};

// A stage is a level of prefixes, or the requests' own tiles, which come last.
struct Schedule {
  int workers;
  std::vector<Job> jobs;  // by stage, and then the longest first
  std::vector<SplitTile> split_tiles;
  // A tile's splits are the leaves of a binary tree. Before each, and after the last, lies a seam: the height of the
  // node that joins its two sides, or `kEdge`.
  static constexpr int kEdge = 64;
  std::vector<int> seams;
  int64_t partial_floats;     // of a stage's splits; bounded by the workers and the geometry, whatever the lengths
  std::size_t scratch_bytes;  // for each worker's kernel
  int64_t stack_floats;       // for each worker's leaves that wait to be combined
  int64_t list_ranges;        // for each worker's lists of chosen keys
  int64_t result_floats;      // for each worker's partial of a whole tile, where that meets those of prefixes
  bool long_jobs;             // as `share_out` means it
};

Schedule make_schedule(const Attention& call, const Kernels& kernels, const Prefixes& prefixes = {});

// Costs count multiply-adds of the wide kernel, in vectors.
double cost_of(const Attention& call, const Kernels& kernels, const Tile& tile);

// Of one key at all KV heads, for `rows` rows of each, in as few tiles as hold them.
double cost_of_key(const Attention& call, const Kernels& kernels, int64_t rows);

// This many take 30 ms, or up to half a second with portable code or the narrowest heads.
constexpr double kCostOfLongJob = 4e9;

// How many threads that much work repays.
int workers_for(double cost, const Threads& threads);

// Some of the `tokens` of a tile that has whole ones, counted from its first, with these of their chosen `keys`.
Tile part_of(const Attention& call, const Kernels& kernels, const Tile& whole, Range tokens, Range keys);

inline int64_t split_floats(const Attention& call, const Tile& tile) {
  return partial_floats(call.pool) * tile.rows * tile.kv_heads;
}

}  // namespace pagefold
