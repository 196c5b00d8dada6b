// The options that modify scores, over accumulators in the layout of mma.cuh.
#pragma once

#include "common/softmax.cuh"

// `limit * tanh(product * inner)`, where those two are each other's inverse. To about 1e-7 of its value, which a soft
// cap multiplies; the hardware's tanh has 11 bits. Under a huge cap `inner` may flush to 0, and `limit` overflow.
DEVICE float capped(float product, float inner, float limit) {
  const float x = product * inner, square = x * x;
  const float series =
      product + product * square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  return square < 0.09f ? series : fmaf(-2.0f * limit, __fdividef(1.0f, fast_exp2(x * (2 * kLog2E)) + 1.0f), limit);
}

// Applies the soft cap and then ALiBi, if any, to the block of keys from `first_key()` on. `query_of(r)` is the
// thread's row r. Sets `rates`, which make the two rows' scores base-2 logarithms. Scales are positive.
template <int N, class FirstKey, class QueryOf>
DEVICE void modify_scores(float (&scores)[N], float2& rates, float2 scale, const Layer& layer, FirstKey first_key,
                          QueryOf query_of) {
  if constexpr (Has::softcap) {
    const float inner[2] = {fminf(scale.x / layer.softcap, 1e38f), fminf(scale.y / layer.softcap, 1e38f)};
    const float limit[2] = {layer.softcap / scale.x, layer.softcap / scale.y};
    UNROLL for (int i = 0; i < N; ++i) scores[i] = capped(scores[i], inner[i / 2 % 2], limit[i / 2 % 2]);
  }
  rates = {scale.x * kLog2E, scale.y * kLog2E};
  if constexpr (!Has::alibi_slopes) return;
  const int first = first_key(), own_first = own_first_key(first);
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
  rates = {1.0f, 1.0f};
}
