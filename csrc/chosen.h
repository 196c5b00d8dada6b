// The keys that tokens have chosen by `KeyBlocks`. Kernels include this too.
//
// A tile of such a call holds whole tokens. Its keys are those that any of them has chosen and sees, numbered in order
// and without gaps, so that it is cut and summed as any other.
#pragma once

#include "arguments.h"

namespace pagefold {

constexpr int kMaxChoosers = 32;  // tokens of a tile

// Neighbouring keys of a request that the same tokens have chosen.
struct Stretch {
  Range keys;
  std::uint32_t choosers;  // a bit for each token of the tile
};

// A walk through a tile's keys.
struct ChosenKeys {
  static constexpr Range kListEnd{kMaxLength, INT32_MAX};

  int tokens;
  const Range* lists[kMaxChoosers];  // what is left of each token's keys: disjoint and ascending, and then `kListEnd`
  int32_t from = 0;                  // the end of the last stretch

  // The next, of at most `most` keys. It is empty past the last key.
  PAGEFOLD_INLINE Stretch take(int32_t most) {
    int32_t begin = kMaxLength;
    for (int token = 0; token < tokens; ++token) {
      lists[token] += lists[token]->end <= from;
      if (lists[token]->begin < begin) begin = lists[token]->begin;
    }
    if (begin < from) begin = from;
    Stretch stretch{{begin, most < kMaxLength - begin ? begin + most : kMaxLength}, 0};
    for (int token = 0; token < tokens; ++token) {
      const bool chose = lists[token]->begin <= begin;
      stretch.choosers |= std::uint32_t{chose} << token;
      stretch.keys = stretch.keys.within({0, chose ? lists[token]->end : lists[token]->begin});
    }
    from = stretch.keys.end;
    return stretch;
  }
};

// Whether a token sees any key that it has chosen for this KV head.
bool sees_chosen_keys(const Attention& call, int64_t token, int64_t kv_head);

}  // namespace pagefold
