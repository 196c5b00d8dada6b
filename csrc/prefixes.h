// Which nodes of a step's radix tree are read once for all the requests under them.
#pragma once

#include <vector>

#include "work.h"

namespace pagefold {

// Keys that all of some tokens see, on the same pages.
struct Prefix {
  Range places;  // in `Prefixes::tokens`
  Range keys;
};

struct Prefixes {
  struct Share {
    int32_t place;  // in `tokens`
    int32_t keys;   // that the token's prefixes hold, from key 0 on
  };

  // A token is in at most one prefix of a level, which begins where its prefix of the level before ends.
  std::vector<std::vector<Prefix>> levels;
  std::vector<int32_t> tokens;  // that have a prefix, in the tree's order
  std::vector<Share> shares;    // by token of the step, unless there is no level

  Share share_of(int64_t token) const { return shares.empty() ? Share{} : shares[token]; }
};

// Whether the tile is a prefix's, or that of a request that has one.
inline bool meets_prefixes(const Attention& call, const Prefixes& prefixes, const Tile& tile) {
  return !prefixes.levels.empty() && (tile.tokens || prefixes.shares[tile.first_row / call.group()].keys);
}

// The choice does not depend on the threads. With `forced_splits` every node is taken, whether it pays or not.
Prefixes find_prefixes(const Attention& call, const Kernels& kernels);

}  // namespace pagefold
