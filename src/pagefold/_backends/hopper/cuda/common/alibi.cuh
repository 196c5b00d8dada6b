// ALiBi over accumulators in the layout of mma.cuh.
#pragma once

#include "common/softmax.cuh"

// For the block of keys from `first` on, where `query_of(r)` is the thread's row r. The scores become base-2
// logarithms, so their new rates, which this returns, are 1.
template <int N, class QueryOf>
DEVICE float2 add_alibi(float (&scores)[N], float2 rates, const Layer& layer, int first, QueryOf query_of) {
  if constexpr (!kAlibi) return rates;
  const int own_first = own_first_key(first);
  UNROLL for (int r = 0; r < 2; ++r) {
    const Query query = query_of(r);
    const Row* row = layer.rows + (query.live ? query.token : 0);
    const float slope = query.live ? -kLog2E * layer.alibi_slopes[query.head] : 0.0f, rate = r ? rates.y : rates.x;
    const int position = row->position, tree_start = row->tree_start;
    const auto add = [&](auto distance_of) {
      UNROLL for (int j = 0; j < N / 2; ++j) {
        float& score = scores[j / 2 * 4 + 2 * r + j % 2];
        score = fmaf(slope, fabsf(distance_of(j / 2 * 8 + j % 2)), __fmul_rn(score, rate));
      }
    };
    if (!__any_sync(kWholeWarp, first + 2 * N > tree_start || position - first >= 1 << 23)) {
      add([distance = float(position - own_first)](int column) { return distance - column; });
    } else {  // a draft token stands at its depth
      const int first_token = int(row - layer.rows) - row->index;
      const u32 drafts = min(row->query_len, layer.planned_tokens - first_token);
      add([&](int column) {
        const u32 key = own_first + column, draft = key - tree_start;
        return float(position - int(load_4_if(&layer.rows[first_token + draft].position, draft < drafts, key)));
      });
    }
  }
  return {1.0f, 1.0f};
}
