// What the kernels do with a block's scores in `key_mass`, in place of a softmax and the values.
#pragma once

#include "softmax.h"
#include "tile.h"

namespace pagefold::PAGEFOLD_ISA {

// The score that had a weight of 1 in the attention call. No score reaches that of a row that saw nothing.
inline float whole_score(const Attention& call, Query query) {
  double total = call.lse[query.token * call.heads + query.head];
  if (total == -kInfinity) return kInfinity;
  if (call.sink_logits) {
    const double sink = call.sink_logits[query.head];
    total = max(total, sink) + __builtin_log1p(__builtin_exp(-__builtin_fabs(total - sink)));
  }
  return Knee::score(total, Knee::bound(call));
}

// The LSE was rounded, so a score may pass `whole`.
PAGEFOLD_INLINE Floats weight_of(Floats score, Floats whole) { return exp2(min(Floats{}, score - whole)); }

// Adds `mass_at(place)` to each of a block's keys, at the tile's `kv_head`-th KV head.
template <class KeyBlock, class MassAt>
PAGEFOLD_INLINE void add_mass(const Attention& call, const Tile& tile, int kv_head, const KeyBlock& block,
                              MassAt mass_at) {
  auto* const mass =
      reinterpret_cast<float*>(call.mass.address(first_token_of(call, tile)->request, tile.first_kv_head + kv_head));
  for (int32_t key = block.keys.begin; key < block.keys.end; ++key) {
    const unsigned place = block.place_of(key - block.base);
    mass[block.chosen ? block.chosen_keys[place] : key] += mass_at(place);
  }
}

}  // namespace pagefold::PAGEFOLD_ISA
