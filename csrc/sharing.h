// Lists the keys that a job's tokens have chosen, and decides which neighbours share their loads.
#pragma once

#include "work.h"

namespace pagefold {

// The scheduler reads no ids. It takes this bound for a token's count of keys, and a task drops what lies past them.
PAGEFOLD_INLINE int64_t most_chosen_keys(const KeyBlocks& blocks) { return (blocks.width + blocks.tail) * blocks.size; }

// The ranges that the lists of so many tokens may take. A block can hold both sink tokens and other keys.
PAGEFOLD_INLINE int64_t list_room(const KeyBlocks& blocks, int64_t tokens) {
  return tokens * (2 * (blocks.width + 1) + kMaxTreeTokens + 1);
}

// A job's tile, cut into tiles of neighbours. Each row of a tile is multiplied with all of its keys, so tokens stay
// together only where that costs less than loading the keys for each.
class Sharing {
 public:
  // Of the request's keys, only those `within` count.
  Sharing(const Attention& call, const Kernels& kernels, const Tile& whole, Range within, Range* room);

  // Calls `visit(tile, walk)` for each, with the walk at the tile's first key.
  template <class Visit>
  void for_each_tile(const Visit& visit) const {
    for (int first = 0; first < tokens_; first = shares_[first].end) {
      const Range tokens{first, shares_[first].end};
      ChosenKeys walk = walk_of(tokens);
      const Tile tile = tile_of(tokens, whole_.ranges[1].within({0, shares_[first].keys}));
      for (int32_t skipped = key_count(tile) ? tile.ranges[1].begin : 0; skipped;) {
        skipped -= walk.take(skipped).keys.size();
      }
      visit(tile, walk);
    }
  }

 private:
  ChosenKeys walk_of(Range tokens) const;
  Tile tile_of(Range tokens, Range keys) const;
  double share(Range tokens);

  const Attention& call_;
  const Kernels& kernels_;
  const Tile& whole_;
  const int tokens_;
  const Range* lists_[kMaxChoosers];
  struct {
    int32_t end, keys;
  } shares_[kMaxChoosers];  // by a tile's first token: the end of its tokens, and the count of their keys
};

}  // namespace pagefold
