// Carries each token's partial from one level of prefixes to the next, and into its request's own tiles.
#pragma once

#include <algorithm>

#include "prefixes.h"

namespace pagefold {

struct PrefixSums {
  const Attention& call;
  const Kernels& kernels;
  const Prefixes& prefixes;
  float* partials;  // [KV head][place][member of the group][partial_floats]

  static std::size_t bytes(const Attention& call, const Prefixes& prefixes) {
    return prefixes.tokens.size() * call.heads * partial_floats(call.pool) * sizeof(float);
  }

  // Takes the partial of all of a tile's keys. A prefix's is kept, and a request's becomes its result.
  void finish(const Tile& tile, float* partial) const {
    if (meets_prefixes(call, prefixes, tile)) combine(tile, partial);
    if (!tile.tokens) kernels.write_partial(call, tile, partial);
  }

 private:
  void combine(const Tile& tile, float* partial) const {
    const int64_t group = call.group(), floats = partial_floats(call.pool), place = tile.first_row / group;
    const int64_t first_row = (tile.tokens ? place : prefixes.shares[place].place) * group + tile.first_row % group;
    const int64_t head_rows = std::ssize(prefixes.tokens) * group;
    Tile one_head = tile;
    one_head.kv_heads = 1;
    for (int64_t head = 0; head < tile.kv_heads; ++head, partial += tile.rows * floats) {
      float* const kept = partials + ((tile.first_kv_head + head) * head_rows + first_row) * floats;
      if (!tile.tokens) {
        kernels.combine(call, one_head, partial, kept);
      } else if (tile.ranges[1].begin) {
        kernels.combine(call, one_head, kept, partial);
      } else {
        std::copy_n(partial, tile.rows * floats, kept);
      }
    }
  }
};

}  // namespace pagefold
