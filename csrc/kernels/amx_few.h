// The wide kernel for few rows on Intel's matrix unit: drafts, latents and sparse attention. They would not repay
// transposing V, nor a trip of the unpacked block through L2. Instead the weights are transposed, and the sums have a
// column in each lane. K and V pass through small rings, where a square is refilled right after its last product.
#pragma once

#include "amx_values.h"
#include "feed.h"
#include "panels.h"

namespace pagefold::PAGEFOLD_ISA {

// A panel's `values` are [value_squares][row][vector], with the columns in the order of `zip_values`, or as
// `UnzippedValues` has them.
struct AmxFewScratch : PanelScratch {
  AmxFewScratch(const Pool& pool, const Tile& tile, int block_keys, Arena& arena)
      : PanelScratch(pool, tile, Bf16Arithmetic::kDepth, kAmxVectors, kSquare, arena) {
    groups = block_keys / kSquare;
    key_squares = query_steps / kLanes;
    value_squares = value_columns / kSquare;
    ring_squares = head_panels > 1 ? key_squares : min(key_squares, 4);

    ring_k = arena.take<Square>(ring_squares);
    ring_v = arena.take<Square>(max(groups, UnzippedValues::kSpareSquares));
    scores = arena.take<Square>(head_panels * groups * kAmxVectors);
    weights = arena.take<Square>(head_panels * groups);
    const int key_fetches = Trickle::fetches_in(pool.key_dim, 2) + Trickle::fetches_in(pool.value_dim, 2);
    fetches = arena.take<const std::byte*>(tile.kv_heads * max(block_keys, tile.rows) * key_fetches);
  }

  int groups, key_squares, value_squares;
  int ring_squares;          // several panels need all of a group's keys at once
  Square* ring_k;             // [ring_squares], whose items are keys
  Square* ring_v;             // [group][pair of keys][vector] operands, for one square of columns
  Square* scores;             // [panel][key of the block][vector]
  Square* weights;            // [panel][group], whose items are rows
  const std::byte** fetches;  // to prefetch: of a block's K and V, or of out
};

class AmxFew : AmxFewScratch {
 public:
  AmxFew(const Attention& call, const Task& task, Arena arena)
      : AmxFewScratch(call.pool, task.tile, limits(call, task.tile.rows).block, arena),
        call_(call),
        task_(task),
        panels_(call, task, *this),
        lookahead_(fetches),
        unzipped_(UnzippedValues::suit(call, task.tile.rows)) {}

  // Heads that are neighbours in memory share a tile, with smaller blocks.
  static WideLimits limits(const Attention& call, int64_t rows) {
    const Pool& pool = call.pool;
    const int heads = pool.kv_heads == 1 || pool.k.strides[2] > pool.k.strides[1] || pool.has_nvfp4() ? 1 : 8;
    const int smaller = UnzippedValues::suit(call, rows) ? kSquare : 2 * kSquare;
    return {heads > 1 ? smaller : KeyBlock::kCapacity, 1, heads, kAmxSpeedup};
  }
  static void take_scratch(const Attention& call, const Tile& tile, Arena& arena) {
    AmxFewScratch(call.pool, tile, limits(call, tile.rows).block, arena);
  }

  void run() {
    const Pool& pool = call_.pool;
    for (Panel* panel = panels; panel < panels + panel_count; ++panel) panels_.open(*panel);
    for_each_block<KeyBlock>(call_, task_, Order::keys, groups * kSquare, [&](const auto& block, const auto& next) {
      const Range taken = groups_of(block.base, block.keys);
      lookahead_.clear();
      if (!call_.staged && !next.keys.empty()) want_keys(next);
      for (int index = 0; index < panel_count && next.keys.empty() && !task_.partial && !call_.mass; ++index) {
        panels_.want_rows(call_.out, pool.value_dim, panels[index], lookahead_);
      }
      const int rounds = key_squares * head_panels + value_squares + ceil_div(task_.tile.rows, kLanes) * 2;
      lookahead_.spread_over(task_.tile.kv_heads * taken.size() * rounds * 2);
      const bool in_place = is_in_place(block, taken);
      Square* const spare = unzipped_ && !are_evenly_spaced(block.v, taken) ? ring_v : nullptr;
      for (Panel* own = panels; own < panels + panel_count; own += head_panels) {
        with_side_format(pool.k_dtype, [&]<class Format>() {
          in_place ? multiply_in_place(own, block, taken) : multiply_copies<Format>(own, block, taken);
        });
        for (int index = 0; index < head_panels; ++index) scale_products(own[index], index, block, taken);
        if (call_.mass) {
          add_masses(own, block, taken);
          continue;
        }
        const auto weigh = pool.values().has_float_scales() ? &AmxFew::weigh<true> : &AmxFew::weigh<false>;
        for (int index = 0; index < head_panels; ++index) (this->*weigh)(own[index], index, block, taken);
        if (unzipped_) {
          const UnzippedValues values{block.v, own->kv_head * head_bytes(pool.v), spare};
          Square* const sums = reinterpret_cast<Square*>(own->values);
          values.add_to(sums, value_squares, own->state == Panel::kSumming, weights, taken, lookahead_);
        } else {
          with_side_format(pool.v_dtype, [&]<class Format>() { add_values<Format>(own, block, taken); });
        }
        for (int index = 0; index < head_panels; ++index) own[index].state = Panel::kSumming;
      }
    });
    for (Panel* panel = panels; panel < panels + panel_count && !call_.mass; ++panel) close(*panel);
  }

 private:
  using KeyBlock = Block<128>;

  static int64_t head_bytes(const View<4>& side) { return side.strides[2] * side.item_size; }

  // In the order of memory, and in several streams, which the hardware then runs ahead of.
  void want_keys(const KeyBlock& block) {
    constexpr int kStreams = 4;
    const Pool& pool = call_.pool;
    const Range taken = groups_of(block.base, block.keys);
    const int length = taken.size() * kSquare / kStreams;
    for (int place = taken.begin * kSquare, end = place + length; place < end; ++place) {
      const std::byte *k[kStreams], *v[kStreams];
      for (int i = 0; i < kStreams; ++i) k[i] = block.k[place + i * length], v[i] = block.v[place + i * length];
      for (int head = 0; head < task_.tile.kv_heads; ++head) {
        lookahead_.add_streams(k, kStreams, head * head_bytes(pool.k), pool.key_dim * pool.k.item_size);
        if (pool.latent) continue;
        lookahead_.add_streams(v, kStreams, head * head_bytes(pool.v), pool.value_dim * pool.v.item_size);
      }
    }
  }

  // Whether tiles can load the keys from where they are.
  bool is_in_place(const KeyBlock& block, Range taken) const {
    const bool is_bf16 = with_side_format(call_.pool.k_dtype, []<class Format>() { return __is_same(Format, Bf16); });
    return is_bf16 && call_.pool.key_dim % kSquare == 0 && are_evenly_spaced(block.k, taken);
  }

  Floats* scores_of(const Panel& panel, int index, int group) const {
    return scores[index * groups * kAmxVectors + group * panel.vectors].operands;
  }

  Floats* sums_of(const Panel& panel, int square, int row) const {
    return panel.values + (square * panel.vectors * kLanes + row) * 2;
  }

  // Calls `visit(column, left)` for a square of a row. `left` is a constant unless the square is a partial one.
  PAGEFOLD_INLINE static void at_square(int square, int64_t columns, auto visit) {
    const int column = square * kSquare, left = int(columns) - column;
    left >= kSquare ? visit(column, kSquare) : visit(column, left);
  }

  // Multiplies a group with the panels `own` of one KV head. `items(square)` is a square of its keys, and
  // `done(square)` follows that square's last use.
  PAGEFOLD_INLINE void multiply_group(const Panel* own, int group, Trickle& lookahead, auto items, auto done) {
    for (int index = 0; index < head_panels; ++index) {
      const Panel& panel = own[index];
      const auto multiply = [&]<int Vectors>() PAGEFOLD_INLINE_LAMBDA {
        TileSums<2, Vectors>::clear();
        const Floats* q = panel.queries;
        for (int square = 0; square < key_squares; ++square, q += kLanes * Vectors) {
          lookahead.advance();
          TileSums<2, Vectors>::template add<Streamed::b>(items(square), q, [] {});
          lookahead.advance();
          if (index + 1 == head_panels) done(square);
        }
        TileSums<2, Vectors>::store(scores_of(panel, index, group));
      };
      panel.vectors == 2 ? multiply.template operator()<2>() : multiply.template operator()<1>();
    }
  }

  [[gnu::noinline]] void multiply_in_place(const Panel* own, const KeyBlock& block, Range taken) {
    Trickle lookahead = lookahead_;
    const int64_t head = own->kv_head * head_bytes(call_.pool.k);
    for (int group = taken.begin; group < taken.end; ++group) {
      const std::byte* const* const rows = block.k + group * kSquare;
      const auto items = [upper = rows[0] + head, lower = rows[kLanes] + head, stride = rows[1] - rows[0]](int square) {
        return Items{upper + square * sizeof(Floats), lower + square * sizeof(Floats), stride};
      };
      multiply_group(own, group, lookahead, items, [](int) {});
    }
    lookahead_ = lookahead;
  }

  template <class Format>
  [[gnu::noinline]] void multiply_copies(const Panel* own, const KeyBlock& block, Range taken) {
    Trickle lookahead = lookahead_;
    const int64_t head = own->kv_head * head_bytes(call_.pool.k);
    int later_group = taken.begin, later_square = 0, slot = 0;
    const auto refill = [&](Square& target) {
      if (later_group == taken.end) return;
      at_square(later_square, call_.pool.key_dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        copy_keys<Format>(block.k + later_group * kSquare, head, column, left, target);
      });
      if (++later_square == key_squares) later_square = 0, ++later_group;
    };
    for (Square* square = ring_k; square < ring_k + ring_squares; ++square) refill(*square);

    Square* used = ring_k;
    const auto items = [&](int) {
      used = ring_k + slot;
      if (++slot == ring_squares) slot = 0;
      return used->operands;
    };
    for (int group = taken.begin; group < taken.end; ++group) {
      multiply_group(own, group, lookahead, items, [&](int) { refill(*used); });
    }
    lookahead_ = lookahead;
  }

  void scale_products(const Panel& panel, int index, const KeyBlock& block, Range taken) const {
    if (const TokenScales k_scales = block.k_scales(call_.pool, panel.kv_head)) {
      const Range places{taken.begin * kSquare, taken.end * kSquare};
      panels_.scale_products(panel, places, k_scales, scores_of(panel, index, taken.begin));
    }
  }

  [[gnu::noinline]] void add_masses(const Panel* own, const KeyBlock& block, Range taken) {
    const Range places{taken.begin * kSquare, taken.end * kSquare};
    const Range keys{block.base + places.begin, block.base + places.end};
    Floats sums[KeyBlock::kCapacity] = {};
    for (int index = 0; index < head_panels; ++index) {
      Floats* const products = scores_of(own[index], index, taken.begin);
      for (int j = 0; j < own[index].vectors; ++j) panels_.make_scores(own[index], j, block, keys, products);
      panels_.add_weights(own[index], places, products, sums);
    }
    add_mass(call_, task_.tile, own->kv_head, block, [&](int place) { return total(sums[place]); });
  }

  // Turns a panel's products into weights, and lets the sums of earlier blocks decay. If `Scaled`, the weights take on
  // the token scales of V.
  template <bool Scaled>
  [[gnu::noinline]] void weigh(Panel& panel, int index, const KeyBlock& block, Range taken) {
    const TokenScales scales = block.v_scales(call_.pool, panel.kv_head);
    for (int j = 0, stride = panel.vectors; j < stride; ++j) {
      Floats row_max = panel.row_max[j], sum{};
      for (int group = taken.begin; group < taken.end; ++group) {
        const Range own{block.base + group * kSquare, block.base + (group + 1) * kSquare};
        lookahead_.advance();
        row_max = max(panels_.make_scores(panel, j, block, own, scores_of(panel, index, group)), row_max);
      }
      for (int group = taken.begin; group < taken.end; ++group) {
        const Floats* score = scores_of(panel, index, group) + j;
        if (unzipped_) {
          sum += UnzippedValues::weigh(score, row_max, weights[group], lookahead_);
          continue;
        }
        Floats square[kLanes];
        lookahead_.advance();
        PAGEFOLD_UNROLL for (int pair = 0; pair < kLanes; ++pair, score += 2 * stride) {
          const Floats even = rough_exp2(score[0] - row_max), odd = rough_exp2(score[stride] - row_max);
          sum += even + odd;
          const int place = group * kSquare + 2 * pair;
          square[pair] = Scaled ? zip_weights(even * scales[place], odd * scales[place + 1]) : zip_weights(even, odd);
        }
        lookahead_.advance();
        transpose(square);
        lookahead_.advance();
        Floats* const target = weights[index * groups + group].operands + j * kLanes;
        PAGEFOLD_UNROLL for (int lane = 0; lane < kLanes; ++lane) target[lane] = square[lane];
      }
      const Floats decay = exp2(panel.row_max[j] - row_max);
      panel.row_max[j] = row_max;
      panel.row_sum[j] = panel.row_sum[j] * decay + sum;
      if (panel.state != Panel::kSumming || !any_greater(splat(1.f), decay)) continue;
      for (int lane = 0; lane < min(kLanes, panel.rows.size()); ++lane) {
        for (int square = 0; square < value_squares && decay[lane] < 1; ++square) {
          Floats* const sums = sums_of(panel, square, j * kLanes + lane);
          sums[0] *= decay[lane], sums[1] *= decay[lane];
        }
      }
    }
  }

  template <class Format>
  [[gnu::noinline]] void add_values(Panel* own, const KeyBlock& block, Range taken) {
    Trickle lookahead = lookahead_;
    const int64_t head = own->kv_head * head_bytes(call_.pool.v);
    const auto refill = [&](int square, int group) PAGEFOLD_INLINE_LAMBDA {
      at_square(square, call_.pool.value_dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        Floats* const target = ring_v[group].operands;
        PAGEFOLD_UNROLL for (int key = 0; key < kSquare; key += 2) {
          if (key % kLanes == 0) lookahead.advance();
          zip_values<Format>(block.v + group * kSquare + key, head, column, left, target[key], target[key + 1]);
        }
      });
    };
    for (int group = taken.begin; group < taken.end; ++group) refill(0, group);

    for (int square = 0; square < value_squares; ++square) {
      for (int index = 0; index < head_panels; ++index) {
        const Panel& panel = own[index];
        const auto add = [&]<int Halves>() PAGEFOLD_INLINE_LAMBDA {
          using Sums = TileSums<Halves, 2>;
          panel.state == Panel::kSumming ? Sums::load(sums_of(panel, square, 0)) : Sums::clear();
          for (int group = taken.begin; group < taken.end; ++group) {
            const Square& weight = weights[index * groups + group];
            Sums::template add<Streamed::neither>(weight.operands, ring_v[group].operands, [] {});
            if (index + 1 == head_panels && square + 1 < value_squares) refill(square + 1, group);
          }
          Sums::store(sums_of(panel, square, 0));
        };
        panel.vectors == 2 ? add.template operator()<2>() : add.template operator()<1>();
      }
    }
    lookahead_ = lookahead;
  }

  // In two vectors of sums: the inverse of `zipped_column`.
  static constexpr int place_of_column(int column) { return column / 4 % 2 * kLanes + column / 8 * 4 + column % 4; }
  static constexpr int place_of_later_column(int lane) { return place_of_column(kLanes + lane); }

  [[gnu::noinline]] void close(Panel& panel) {
    if (panel.state == Panel::kOpen) panels_.clear_sums(panel);
    const Results results = panels_.results_of(panel);
    for (int own = 0, row = panel.rows.begin; row < panel.rows.end; ++own, ++row) {
      for (int square = 0; square < value_squares; ++square) {
        const Floats* const sums = sums_of(panel, square, own);
        Floats &first = transposed[2 * square], &second = transposed[2 * square + 1];
        if (unzipped_) {
          from_even_then_odd(first = sums[0], second = sums[1]);
        } else {
          first = shuffle<place_of_column>(sums[0], sums[1]), second = shuffle<place_of_later_column>(sums[0], sums[1]);
        }
      }
      panels_.finish(panel, results, row, transposed);
    }
  }

  const TileRegisters registers_;
  const Attention& call_;
  const Task& task_;
  Panels<Bf16Arithmetic, kAmxVectors> panels_;
  Trickle lookahead_;
  const bool unzipped_;
};

}  // namespace pagefold::PAGEFOLD_ISA
