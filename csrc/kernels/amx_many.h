// The wide kernel for many rows on Intel's matrix unit, whose products are so fast that the softmax costs as much.
// So a panel takes its keys in groups of 32, and one group's exponentials are issued among the next one's products.
//
// That leaves no time to find a group's largest score first. A row keeps its max until a score passes it by `kSlack`,
// which is rare, and only then is the group weighed again. Sums of values thus hardly ever decay.
#pragma once

#include "amx.h"
#include "amx_lookahead.h"
#include "feed.h"
#include "panels.h"

namespace pagefold::PAGEFOLD_ISA {

struct AmxManyScratch : PanelScratch {
  AmxManyScratch(const Pool& pool, const Tile& tile, int block_keys, Arena& arena)
      : PanelScratch(pool, tile, Bf16Arithmetic::kDepth, kAmxVectors, kSquare, arena) {
    groups = block_keys / kSquare;
    key_squares = query_steps / kLanes;
    value_squares = value_columns / kSquare;

    largest_scores = arena.take<Floats>(panel_count * kAmxVectors);
    block_k = arena.take<Square>(groups * key_squares);
    block_v = arena.take<Square>(value_squares * groups);
    scores = arena.take<Floats>(2 * kSquare * kAmxVectors);
    weights = arena.take<Floats>(groups * kLanes * kAmxVectors);
    const int key_fetches = Trickle::fetches_in(pool.key_dim, 2) + Trickle::fetches_in(pool.value_dim, 2);
    fetches = arena.take<const std::byte*>((block_keys + kAmxVectors * kLanes) * key_fetches);
  }

  int groups, key_squares, value_squares;
  Floats* largest_scores;     // [panel][vector] so far
  Square* block_k;            // [group][key_squares], whose items are keys
  Square* block_v;            // [value_squares][group], whose items are columns
  Floats* scores;             // one panel's, for two groups: [group % 2][key][vector]
  Floats* weights;            // one panel's operands, [group][pair of keys][vector]
  const std::byte** fetches;  // to prefetch: of a block's K and V, and a panel's q and out
};

class AmxMany : AmxManyScratch {
 public:
  AmxMany(const Attention& call, const Task& task, Arena arena)
      : AmxManyScratch(call.pool, task.tile, KeyBlock::kCapacity, arena),
        call_(call),
        task_(task),
        panels_(call, task, *this),
        lookahead_(fetches) {}

  static WideLimits limits(const Attention&, int64_t) { return {KeyBlock::kCapacity, 2, 1, kAmxSpeedup}; }
  static void take_scratch(const Attention& call, const Tile& tile, Arena& arena) {
    AmxManyScratch(call.pool, tile, KeyBlock::kCapacity, arena);
  }

  void run() {
    fill(largest_scores, panel_count * kAmxVectors, splat(kNoScore));
    for_each_block<KeyBlock>(call_, task_, Order::keys, groups * kSquare, [&](const auto& block, const auto& next) {
      with_side_format(call_.pool.k_dtype, [&]<class Format>() { unpack_keys<Format>(block); });
      with_side_format(call_.pool.v_dtype, [&]<class Format>() { unpack_values<Format>(block); });
      v_scales_ = block.v_scales(call_.pool, 0);
      panels_.share_block(block, next, lookahead_, [&](Panel& panel, Range keys, bool closes) {
        lookahead_.spread_over(groups_of(block.base, keys).size() * (key_squares + value_squares));
        panel.vectors == 2 ? add_block<2>(panel, block, keys) : add_block<1>(panel, block, keys);
        if (call_.max_logits) raise_row_max(panel);
        if (closes) panels_.close(panel);
      });
    });
    panels_.close_all();
  }

 private:
  using KeyBlock = Block<256>;
  static constexpr float kSlack = 4, kMostSum = kSquare << int(kSlack);  // of a group's weights
  // A fused `product * factor - row_max` is not quite 0 for the max's own product. Below this max, it is under 2^-14.
  static constexpr float kMostFusedMax = 2048;

  // What a group adds to a panel's rows.
  template <int Vectors>
  struct Weighed {
    Floats sums[Vectors];  // of the weights
  };

  Floats* largest_of(const Panel& panel) const { return largest_scores + (&panel - panels) * kAmxVectors; }
  Floats* scores_of(int group) const { return scores + group % 2 * kSquare * kAmxVectors; }

  template <class Format>
  [[gnu::noinline]] void unpack_keys(const KeyBlock& block) {
    const Range taken = groups_of(block.base, block.keys);
    for (int group = taken.begin; group < taken.end; ++group) {
      const std::byte* const* const k = block.k + group * kSquare;
      Square* square = block_k + group * key_squares;
      for_each_chunk<kSquare>(int(call_.pool.key_dim), [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        copy_keys<Format>(k, 0, column, left, *square++);
      });
    }
  }

  template <class Format>
  [[gnu::noinline]] void unpack_values(const KeyBlock& block) {
    const Range taken = groups_of(block.base, block.keys);
    for (int group = taken.begin; group < taken.end; ++group) {
      const std::byte* const* const v = block.v + group * kSquare;
      for_each_chunk<kSquare>(int(call_.pool.value_dim), [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        transpose_values<Format>(v, column, left, block_v[column / kSquare * groups + group]);
      });
    }
  }

  template <class Format>
  PAGEFOLD_INLINE static void transpose_values(const std::byte* const* rows, int column, int left, Square& target) {
    Floats halves[2][kLanes];
    PAGEFOLD_UNROLL for (int pair = 0; pair < kLanes; ++pair) {
      zip_values<Format>(rows + 2 * pair, 0, column, left, halves[0][pair], halves[1][pair]);
    }
    PAGEFOLD_UNROLL for (int half = 0; half < 2; ++half) {
      transpose(halves[half]);
      PAGEFOLD_UNROLL for (int i = 0; i < kLanes; ++i) target.operands[zipped_column(half, i)] = halves[half][i];
    }
  }

  // Takes the groups from last to first, since scores tend to rise with the position, and with ALiBi surely do.
  template <int Vectors>
  [[gnu::noinline]] void add_block(Panel& panel, const KeyBlock& block, Range keys) {
    const Range taken = groups_of(block.base, keys), plain = keys.within(block.plain_among(panel.plain));
    Floats* const largest = largest_of(panel);
    int unadded_end = taken.end;  // of the groups whose weights wait for `add_values`
    const TokenScales k_scales = block.k_scales(call_.pool, 0);
    bool fuses = has_small_row_max(panel);
    multiply_and_weigh<Vectors, true, false>(panel, taken.end, 0);
    for (int group = taken.end - 1; group >= taken.begin; --group) {
      const Range own{block.base + group * kSquare, block.base + (group + 1) * kSquare};
      const bool hopes = fuses && !call_.max_logits && own.within(plain).size() == kSquare;
      const auto prepare = [&] {
        bool passes = false;
        for (int j = 0; j < Vectors; ++j) {
          largest[j] = max(panels_.make_scores(panel, j, block, own, scores_of(group)), largest[j]);
          passes |= any_greater(largest[j] - panel.row_max[j], splat(kSlack));
        }
        if (!passes) return;
        add_values<Vectors>(panel, {group + 1, unadded_end});
        unadded_end = group + 1;
        raise_row_max(panel);
        fuses = has_small_row_max(panel);
      };

      if (k_scales) panels_.scale_products(panel, {group * kSquare, (group + 1) * kSquare}, k_scales, scores_of(group));
      if (!hopes) prepare();
      const float factor = hopes ? panel.factors.product : 1;
      Weighed<Vectors> weighed = group > taken.begin ? multiply_and_weigh<Vectors, true, true>(panel, group, factor)
                                                     : multiply_and_weigh<Vectors, false, true>(panel, group, factor);
      const auto overflows = [&](int j) { return any_greater(weighed.sums[j], splat(kMostSum)); };
      if (hopes && (overflows(0) || overflows(Vectors - 1))) {
        prepare();
        weighed = multiply_and_weigh<Vectors, false, true>(panel, group, 1);
      }
      for (int j = 0; j < Vectors; ++j) panel.row_sum[j] += weighed.sums[j];
    }
    add_values<Vectors>(panel, {taken.begin, unadded_end});
  }

  // False too while a row has seen nothing.
  static bool has_small_row_max(const Panel& panel) {
    return !any_greater(max(abs(panel.row_max[0]), abs(panel.row_max[panel.vectors - 1])), splat(kMostFusedMax));
  }

  // Multiplies the queries with the keys of the group before `group`, and turns `factor` times the scores of `group`
  // into weights; or does one of the two. If `Scaled`, the weights take on the token scales of V.
  template <int Vectors, bool Multiplies, bool Weighs, bool Scaled = false>
  [[gnu::noinline]] Weighed<Vectors> multiply_and_weigh(const Panel& panel, int group, float factor) {
    if constexpr (Weighs && !Scaled) {
      if (v_scales_) return multiply_and_weigh<Vectors, Multiplies, true, true>(panel, group, factor);
    }
    const TokenScales scales = v_scales_;
    int place = group * kSquare;
    Floats offsets[Vectors], sums[Vectors] = {};
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) offsets[j] = -panel.row_max[j];
    const Floats* score = scores_of(group);
    const Floats* const end = score + (Weighs ? kSquare * Vectors : 0);
    Floats* weight = weights + group * kLanes * Vectors;
    const auto weigh_pair = [&]() PAGEFOLD_INLINE_LAMBDA {
      PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) {
        const Floats even = multiply_add(score[j], splat(factor), offsets[j]);
        const Floats odd = multiply_add(score[Vectors + j], splat(factor), offsets[j]);
        const Floats even_weight = rough_exp2(even), odd_weight = rough_exp2(odd);
        sums[j] += even_weight + odd_weight;
        *weight++ = Scaled ? zip_weights(even_weight * scales[place], odd_weight * scales[place + 1])
                           : zip_weights(even_weight, odd_weight);
      }
      score += 2 * Vectors, place += 2;
    };

    if constexpr (Multiplies) {
      const Square *k = block_k + (group - 1) * key_squares, *const k_end = k + key_squares;
      const Floats* q = panel.queries;
      TileSums<2, Vectors>::clear();
      for (; k < k_end && score < end; ++k, q += kLanes * Vectors) {
        lookahead_.advance();
        TileSums<2, Vectors>::template add<Streamed::a>(k->operands, q, weigh_pair);
      }
      for (; k < k_end; ++k, q += kLanes * Vectors) {
        lookahead_.advance();
        TileSums<2, Vectors>::template add<Streamed::a>(k->operands, q, [] {});
      }
    }
    while (score < end) weigh_pair();
    if constexpr (Multiplies) TileSums<2, Vectors>::store(scores_of(group - 1));

    Weighed<Vectors> weighed;
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) weighed.sums[j] = sums[j];
    return weighed;
  }

  // Makes each row's largest score its `row_max`.
  [[gnu::noinline]] void raise_row_max(Panel& panel) {
    for (int j = 0, stride = panel.vectors; j < stride; ++j) {
      const Floats decay = exp2(panel.row_max[j] - largest_of(panel)[j]);
      panel.row_max[j] = largest_of(panel)[j];
      if (panel.state != Panel::kSumming || !any_greater(splat(1.f), decay)) continue;
      panel.row_sum[j] *= decay;
      for (Floats *sum = panel.values + j, *const end = sum + value_columns * stride; sum < end; sum += stride) {
        *sum *= decay;
      }
    }
  }

  template <int Vectors>
  [[gnu::noinline]] void add_values(Panel& panel, Range taken) {
    if (taken.empty()) return;
    for (int square = 0; square < value_squares; ++square) {
      Floats* const sums = panel.values + square * kSquare * Vectors;
      const Square* const v = block_v + square * groups;
      panel.state == Panel::kSumming ? TileSums<2, Vectors>::load(sums) : TileSums<2, Vectors>::clear();
      for (int group = taken.end - 1; group >= taken.begin; --group) {
        lookahead_.advance();
        TileSums<2, Vectors>::template add<Streamed::a>(v[group].operands, weights + group * kLanes * Vectors, [] {});
      }
      TileSums<2, Vectors>::store(sums);
    }
    panel.state = Panel::kSumming;
  }

  const TileRegisters registers_;
  const Attention& call_;
  const Task& task_;
  Panels<Bf16Arithmetic, kAmxVectors> panels_;
  Trickle lookahead_;
  TokenScales v_scales_{};  // of the block
};

}  // namespace pagefold::PAGEFOLD_ISA
