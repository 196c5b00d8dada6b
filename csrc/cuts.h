// Where an invariant plan cuts a tile's keys, and in what order the parts fold.
//
// Keys are summed in segments that start at multiples of `kSegmentKeys`. Segments fold as the leaves of one binary
// tree over all positions, and a part that a row does not see changes none of its bits. So the result is the same
// whatever other rows the tile has, and whichever subtrees go to other threads.
#pragma once

#include <bit>

#include "work.h"

namespace pagefold {

// A multiple of the kernels' blocks. Shorter segments would let more threads share a short request, and cost a
// prefill more: each opens and closes its tile once.
constexpr int64_t kSegmentKeys = 768;

// The levels of the tree over the tile's keys, above leaves of `span` keys.
inline int tree_height(const Tile& tile, int64_t span) {
  const Range keys = tile.ranges[0].joined(tile.ranges[1]);
  return keys.empty() ? 0 : int(std::bit_width(std::uint64_t(keys.begin / span ^ (keys.end - 1) / span)));
}

// Calls `leaf(part)` for each part of the tile between two multiples of `span`, in order, and combines what they
// return with `fold(earlier, later)`. `span` is `kSegmentKeys` times a power of two.
template <class Leaf, class Fold>
auto fold_tree(const Tile& tile, int64_t span, const Leaf& leaf, const Fold& fold) {
  const int height = tree_height(tile, span);
  if (height == 0) return leaf(tile);
  const int64_t half = span << (height - 1);
  const auto cut = int32_t((tile.ranges[0].joined(tile.ranges[1]).end - 1) / half * half);
  Tile before = tile, after = tile;
  for (Range& keys : before.ranges) keys = keys.within({0, cut});
  for (Range& keys : after.ranges) keys = keys.within({cut, kMaxLength});
  const auto earlier = fold_tree(before, span, leaf, fold);
  return fold(earlier, fold_tree(after, span, leaf, fold));
}

}  // namespace pagefold
