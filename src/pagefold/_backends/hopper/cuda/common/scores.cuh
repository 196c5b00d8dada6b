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

// Calls `visit(position_of)`, which gives the position of the key in a thread's column: a draft token stands at its
// depth.
template <class Visit>
DEVICE void with_draft_positions(const Layer& layer, const Row* row, int tree_start, int own_first, Visit visit) {
  const int first_token = int(row - layer.rows) - row->index;
  const u32 drafts = min(row->query_len, layer.planned_tokens - first_token);
  visit([&](int column) {
    const u32 key = own_first + column, draft = key - tree_start;
    return int(load_4_if(&layer.rows[first_token + draft].position, draft < drafts, key));
  });
}

template <int N, class QueryOf>
DEVICE void add_alibi(float (&scores)[N], float2& rates, const Layer& layer, int first, QueryOf query_of) {
  const int own_first = own_first_key(first);
  UNROLL for (int r = 0; r < 2; ++r) {
    const Query query = query_of(r);
    const Row* row = layer.rows + (query.live ? query.token : 0);
    const float* slopes = layer.alibi_slopes + (Has::slopes_by_token ? i64{query.token} * kHeads : 0);
    const float slope = query.live ? -kLog2E * slopes[query.head] : 0.0f, rate = r ? rates.y : rates.x;
    const int position = row->position, tree_start = row->tree_start;
    const auto add = [&](auto distance_of) {
      UNROLL for (int j = 0; j < N / 2; ++j) {
        float& score = scores[j / 2 * 4 + 2 * r + j % 2];
        score = fmaf(slope, fabsf(distance_of(j / 2 * 8 + j % 2)), __fmul_rn(score, rate));
      }
    };
    if (!__any_sync(kWholeWarp, first + 2 * N > tree_start || position - first >= 1 << 23)) {
      add([distance = float(position - own_first)](int column) { return distance - column; });
    } else {
      with_draft_positions(layer, row, tree_start, own_first, [&](auto position_of) {
        add([&](int column) { return float(position - position_of(column)); });
      });
    }
  }
  rates = {1.0f, 1.0f};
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
  if constexpr (Has::alibi_slopes) add_alibi(scores, rates, layer, first_key(), query_of);
  // A row must round alike whether or not others have a bias here, and a latent tile has one rate.
  else if constexpr (kBiased && (kInvariant || kLatent)) scale_rows(scores, {rates.x, rates.y}), rates = {1.0f, 1.0f};
}

constexpr int kBiasBytes = kBiasFormat == Format::f32 ? 4 : 2;
constexpr int kBiasStep = kByDistance ? -1 : 1;  // of the index, from one key to the next

DEVICE const char* bias_row(const Layer& layer, const Query& query) {
  return layer.bias.values + query.token * layer.bias.token_stride + query.head * layer.bias.head_stride;
}

// Adds `bias_of(column)` to row `r`, whose rate becomes 1. Rounded towards zero, the lowest finite bias stays finite.
template <int N, class BiasOf>
DEVICE void add_to_row(float (&scores)[N], int r, float2& rates, BiasOf bias_of) {
  float& rate = r ? rates.y : rates.x;
  UNROLL for (int j = 0; j < N / 2; ++j) {
    float& score = scores[j / 2 * 4 + 2 * r + j % 2];
    score = fmaf(score, rate, __fmul_rz(bias_of(j / 2 * 8 + j % 2), kLog2E));
  }
  rate = 1.0f;
}

// Follows `modify_scores`. A block for which none of a warp's rows has a bias may do without.
template <int N, class QueryOf>
DEVICE void add_bias(float (&scores)[N], float2& rates, const Layer& layer, int first, QueryOf query_of) {
  const int own_first = own_first_key(first);
  UNROLL for (int r = 0; r < 2; ++r) {
    const Query query = query_of(r);
    const bool live = query.live && query.token < layer.tokens;
    const Row* row = layer.rows + (live ? query.token : 0);
    const int origin = kByDistance ? row->position : 0, tree_start = row->tree_start;
    const int count = live ? layer.bias.count : 0, index = origin + kBiasStep * own_first;
    const char* values = bias_row(layer, query);
    const u32 later = index + kBiasStep * (2 * N + lane_id() % 4 * N / 2);
    if (later < count) prefetch(values + u64{later} * kBiasBytes);
    const bool reaches = kByDistance ? index >= 0 && index - 2 * N < count : index < count;
    if (__any_sync(kWholeWarp, live && first + 2 * N > tree_start)) {
      with_draft_positions(layer, row, tree_start, own_first, [&](auto position_of) {
        add_to_row(scores, r, rates, [&](int column) {
          const u32 own = origin + kBiasStep * position_of(column);
          return load_float_if<kBiasFormat>(values + u64{own} * kBiasBytes, own < count);
        });
      });
    } else if (__any_sync(kWholeWarp, reaches)) {
      add_to_row(scores, r, rates, [&, own = values + i64{index} * kBiasBytes](int column) {
        const int step = kBiasStep * column;
        return load_float_if<kBiasFormat>(own + step * kBiasBytes, u32(index + step) < count);
      });
    }
  }
}
