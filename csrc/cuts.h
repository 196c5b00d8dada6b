// Where a task cuts its tile's keys, and in what order their sums combine.
//
// A kernel sums in float, which loses a little with each addition, so it is given one leaf of a tree at a time.
//
// In an invariant plan the leaves are segments, of one binary tree over all positions, and one that a row does not
// see changes none of its bits. So the result is the same whatever other rows the tile has, and whichever subtrees go
// to other threads.
#pragma once

#include <bit>

#include "work.h"

namespace pagefold {

// A multiple of the kernels' blocks. Shorter segments would let more threads share a short request, and cost a
// prefill more: each opens and closes its tile once.
constexpr int64_t kSegmentKeys = 768;

// The leaves of other plans. The narrow kernel adds to its sums for every 4 keys or more, and the wide ones for every
// 32 or more, so a run is off by 1e-4 at worst. It also takes well under a second, which is when a call can stop.
constexpr int64_t kNarrowRunKeys = 8 * kSegmentKeys, kWideRunKeys = 32 * kSegmentKeys;
// Two levels of this many bits hold the runs of the longest request, so memory does not grow with the keys.
constexpr int kRunLevelBits = 9;
static_assert(kNarrowRunKeys << 2 * kRunLevelBits >= kMaxLength);

struct KeyTree {
  int64_t leaf_keys;   // leaves lie between two multiples of this
  int level_bits = 1;  // a node has 2 to this power children

  // The levels above the leaves that hold the tile's keys.
  int height(const Tile& tile) const {
    const Range keys = tile.ranges[0].joined(tile.ranges[1]);
    if (keys.empty() || keys.end <= leaf_keys) return 0;
    const auto differing = std::uint64_t(keys.begin / leaf_keys ^ (keys.end - 1) / leaf_keys);
    return ceil_div(int(std::bit_width(differing)), level_bits);
  }

  // Calls `leaf` with the tile cut down to each leaf, in order, and joins what they return with
  // `combine(earlier, later)`. At most `height + 1` results wait at a time.
  template <class Leaf, class Combine>
  auto combine_leaves(const Tile& tile, const Leaf& leaf, const Combine& combine) const {
    const int levels = height(tile);
    if (levels == 0) return leaf(tile);
    Tile rest = tile;
    const auto next_child = [&, child_keys = leaf_keys << (levels - 1) * level_bits] {
      const auto end = int32_t((rest.ranges[0].joined(rest.ranges[1]).begin / child_keys + 1) * child_keys);
      Tile child = rest;
      for (Range& keys : child.ranges) keys = keys.within({0, end});
      for (Range& keys : rest.ranges) keys = keys.within({end, kMaxLength});
      return child;
    };
    auto result = combine_leaves(next_child(), leaf, combine);
    while (key_count(rest)) result = combine(result, combine_leaves(next_child(), leaf, combine));
    return result;
  }
};

inline KeyTree tree_of(const Attention& call, const Tile& tile) {
  if (call.invariant) return {kSegmentKeys};
  const int64_t run = tile.wide ? kWideRunKeys : kNarrowRunKeys;
  return {key_count(tile) > run ? run : kMaxLength, kRunLevelBits};
}

}  // namespace pagefold
