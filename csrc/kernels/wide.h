// The kernel for many query rows of one KV head (prefill), which arithmetic bounds. Each lane is a query row, so the
// softmax needs no step across lanes, and K and V are never transposed. A block of them is unpacked once, and then
// serves the tile's rows one panel at a time.
#pragma once

#include "feed.h"
#include "lane_order.h"
#include "lookahead.h"
#include "narrow_products.h"
#include "panels.h"
#include "results.h"
#include "wide_products.h"

namespace pagefold::PAGEFOLD_ISA {

template <class Arithmetic>
class Wide : WideScratch {
 public:
  Wide(const Attention& call, const Task& task, Arena arena)
      : WideScratch(call.pool, task.tile, kDepth, kInTiles<Arithmetic>, arena),
        call_(call),
        task_(task),
        tile_(task.tile),
        scorer_(call, first_token_of(call, tile_)),
        factor_(scorer_.factor(tile_.first_kv_head)),
        lane_order_(call.invariant ? key_steps : 0, is_even_then_odd(kDepth, call.pool.dtype)) {}

  // A panel opens at its first block and closes at its last, so that q and out move while other panels multiply.
  void run() {
    lay_out_panels();
    const Order order = call_.invariant ? Order::streams : Order::keys;
    for_each_block<KeyBlock>(call_, task_, order, [&](const KeyBlock& block, const KeyBlock& next) {
      with_cache_format(call_.pool.dtype, [&]<class Format>() { unpack<Format>(block); });
      Range unfetched = next.keys;
      for (int index = 0; index < panel_count; ++index) {
        Panel& panel = panels[index];
        const Range keys = panel.keys_in(block.keys);
        if (keys.empty()) continue;
        const bool opens = panel.state == Panel::kWaiting;
        const bool closes = next.keys.empty() || next.keys.begin >= panel.keys.end;

        lookahead_.clear();
        if (opens && index + 1 < panel_count) want_rows(call_.q, call_.pool.key_dim, panels[index + 1]);
        if (closes && !task_.partial) want_rows(call_.out, call_.pool.value_dim, panel);
        want_keys(next, unfetched, ceil_div(unfetched.size(), panel_count - index));

        if (opens) open(panel);
        add_block(panel, block, keys);
        if (closes) close(panel);
      }
    });
    for (Panel* panel = panels; panel < panels + panel_count; ++panel) {
      if (panel->state == Panel::kWaiting) open(*panel);
      if (panel->state == Panel::kOpen) close(*panel);
    }
  }

 private:
  using KeyBlock = Block<kWideBlock>;
  static constexpr int kDepth = Arithmetic::kDepth, kChunk = kLanes * kDepth;

  // Rounded outwards to whole operands, or to whole tiles or runs of streams.
  static Range places_of(const KeyBlock& block, Range keys) {
    const int step = kInTiles<Arithmetic> || block.order == Order::streams ? kNarrowBlock : kDepth;
    return {(keys.begin - block.base) & -step, (keys.end - block.base + step - 1) & -step};
  }

  const Row& token_of(int row) const { return call_.reads.rows[row_queries[row].token]; }

  void lay_out_panels() {
    for_each_query(call_, tile_, 0, round_up(tile_.rows, kLanes), [row = row_queries](Query query) mutable {
      *row++ = query;
    });
    for (int index = 0; index < panel_count; ++index) {
      Panel& panel = panels[index];
      panel.rows = {index * kPanelRows, min((index + 1) * kPanelRows, tile_.rows)};
      panel.vectors = ceil_div(panel.rows.size(), kLanes);
      panel.state = Panel::kWaiting;
      panel.queries = queries + index * kPanelVectors * key_stride;
      panel.values = values + index * kPanelVectors * value_columns;
      Range keys{}, sinks{}, plain{0, kMaxLength};
      for (const Row* token = &token_of(panel.rows.begin); token <= &token_of(panel.rows.end - 1); ++token) {
        keys = keys.joined(token->keys);
        sinks = sinks.joined(token->sinks);
        plain = plain.within(scorer_.plain_keys(*token));
      }
      panel.keys = keys, panel.sinks = sinks, panel.plain = plain;
    }
  }

  void want_rows(const View<3>& tensor, int64_t columns, const Panel& panel) {
    for (int row = panel.rows.begin; row < panel.rows.end; ++row) {
      lookahead_.add(tensor.address(row_queries[row].token, row_queries[row].head), columns * tensor.item_size);
    }
  }

  void want_keys(const KeyBlock& block, Range& keys, int count) {
    const Pool& pool = call_.pool;
    for (; count > 0; --count, ++keys.begin) {
      const unsigned place = block.place_of(keys.begin - block.base);
      lookahead_.add(block.k[place], pool.key_dim * pool.k.item_size);
      if (!pool.latent) lookahead_.add(block.v[place], pool.value_dim * pool.v.item_size);
    }
  }

  [[gnu::noinline]] void open(Panel& panel) {
    panel.state = Panel::kOpen;
    fill(panel.values, panel.vectors * value_columns, Floats{});
    for (int vector = 0, row = panel.rows.begin; vector < panel.vectors; ++vector, row += kLanes) {
      panel.tops[vector] = splat(kNoScore);
      panel.weights[vector] = Floats{};
      panel.lanes[vector] = RowLanes::of([&](int lane) -> const Row& { return token_of(row + lane); },
                                         [&](int lane) { return scorer_.slope(row_queries[row + lane].head); });
      with_float_format(call_.dtype, [&]<class Format>() {
        load_queries<Format>(row_queries + row, panel.queries + vector, panel.vectors);
      });
    }
  }

  template <class Format>
  void load_queries(const Query* query, Floats* target, int stride) const {
    const std::byte* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = call_.q.address(query[lane].token, query[lane].head);
    for (int column = 0, columns = int(call_.pool.key_dim); column < columns; column += kChunk) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        square[i] = Arithmetic::template load_along<Format>(rows[i], column, columns - column);
      }
      transpose(square);
      PAGEFOLD_UNROLL for (int i = 0; i < kLanes; ++i, target += stride) *target = square[i];
    }
  }

  [[gnu::noinline]] void close(Panel& panel) {
    panel.state = Panel::kClosed;
    const Results results(call_, tile_.first_kv_head);
    const int chunks = value_columns / kLanes, stride = panel.vectors;
    for (int vector = 0, row = panel.rows.begin; vector < panel.vectors; ++vector) {
      const Floats* source = panel.values + vector;
      for (Floats *target = transposed, *const end = transposed + chunks; target < end; ++target) {
        Floats square[kLanes];
        PAGEFOLD_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = source[i * stride];
        transpose(square);
        PAGEFOLD_UNROLL for (int lane = 0; lane < kLanes; ++lane) target[lane * chunks] = square[lane];
        source += kLanes * stride;
      }
      for (int lane = 0; lane < kLanes && row < panel.rows.end; ++lane, ++row) {
        const RowSums sums{transposed + lane * chunks, panel.tops[vector][lane], panel.weights[vector][lane]};
        finish_row(call_, task_, results, row, row_queries[row], sums);
      }
    }
  }

  template <class Format>
  [[gnu::noinline]] void unpack(const KeyBlock& block) {
    const Range places = places_of(block, block.keys);
    const int key_dim = int(call_.pool.key_dim), value_dim = int(call_.pool.value_dim);
    for (int place = places.begin; place < places.end; ++place) {
      const std::byte* const row = block.k[place];
      auto* target = reinterpret_cast<Floats*>(block_k + place * key_stride);
      for_each_chunk<kChunk>(key_dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        *target++ = Arithmetic::template load_along<Format>(row, column, left);
      });
    }
    if (shares_block) return;
    if constexpr (kInTiles<Arithmetic>) return transpose_values<Format>(block, places);
    for (int place = places.begin; place < places.end; place += kDepth) {
      const std::byte* const rows[] = {block.v[place], block.v[place + kDepth - 1]};
      auto* target = reinterpret_cast<Floats*>(block_v + place / kDepth * value_stride);
      for_each_chunk<kChunk>(value_dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        Arithmetic::template load_across<Format>(rows, 0, column, left, target);
        target += kDepth;
      });
    }
  }

  template <class Format>
  void transpose_values(const KeyBlock& block, Range places) {
    constexpr int kVectors = kWideBlock / kChunk;  // of a column
    for (int place = places.begin; place < places.end; place += kChunk) {
      Floats* target = reinterpret_cast<Floats*>(block_v) + place / kChunk;
      for_each_chunk<kChunk>(int(call_.pool.value_dim), [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        Floats squares[kDepth][kLanes];
        for (int i = 0; i < kLanes; ++i) {
          Floats operands[kDepth];
          Arithmetic::template load_across<Format>(block.v + place + i * kDepth, 0, column, left, operands);
          PAGEFOLD_UNROLL for (int j = 0; j < kDepth; ++j) squares[j][i] = operands[j];
        }
        for (auto& square : squares) {
          transpose(square);
          PAGEFOLD_UNROLL for (int i = 0; i < kLanes; ++i, target += kVectors) *target = square[i];
        }
      });
    }
  }

  template <int Vectors = kPanelVectors>
  void add_block(Panel& panel, const KeyBlock& block, Range keys) {
    if constexpr (Vectors > 1) {
      if (panel.vectors < Vectors) return add_block<Vectors - 1>(panel, block, keys);
    }
    const int parts = call_.invariant ? ceil_div(keys.size(), kNarrowBlock) : 1;
    const int items = keys.size() + parts * int(call_.pool.value_dim);
    lookahead_.spread_over(items / (kInTiles<Arithmetic> ? kTileItems : kProductItems<Vectors>));
    if constexpr (!kInTiles<Arithmetic>) {
      if (call_.invariant) {
        for (int32_t base = keys.begin / kNarrowBlock * kNarrowBlock; base < keys.end; base += kNarrowBlock) {
          add_keys<Vectors, true>(panel, block, keys.within({base, base + kNarrowBlock}));
        }
        return;
      }
    }
    add_keys<Vectors, false>(panel, block, keys);
  }

  // If `Invariant`, the keys are of one block of the narrow kernel, and every sum has its terms in that kernel's order.
  template <int Vectors, bool Invariant>
  void add_keys(Panel& panel, const KeyBlock& block, Range keys) {
    const Range places = places_of(block, keys);
    Floats tops[Vectors], decay[Vectors];
    if constexpr (kInTiles<Arithmetic>) {
      score_in_tiles<Vectors>(panel, places, tops);
    } else {
      score<Vectors, Invariant>(panel, places, tops);
    }
    if (keys.within(panel.plain).size() < places.size()) adjust(panel, block, places, tops);
    weigh<Vectors>(panel, places, tops, decay);
    if constexpr (kInTiles<Arithmetic>) {
      add_values_in_tiles<Vectors>(panel, places, decay);
    } else {
      add_values<Vectors, Invariant>(panel, places, decay);
    }
  }

  // Also finds the rows' largest scores, which stand unless they are adjusted.
  template <int Vectors, bool Invariant>
  [[gnu::noinline]] void score(const Panel& panel, Range places, Floats* tops) {
    for (int j = 0; j < Vectors; ++j) tops[j] = panel.tops[j];
    for_each_group<kProductItems<Vectors>>(places, [&]<int Keys>(int place) PAGEFOLD_INLINE_LAMBDA {
      lookahead_.advance();
      Floats* const target = scores + place * Vectors;
      const auto keep = [&](int j, const Floats (&sums)[Keys]) PAGEFOLD_INLINE_LAMBDA {
        const Floats factor = splat(factor_);
        Floats top = tops[j];
        PAGEFOLD_UNROLL for (int i = 0; i < Keys; ++i) top = max(target[i * Vectors + j] = sums[i] * factor, top);
        tops[j] = top;
      };
      const Scalars k{block_k + place * key_stride, key_stride, 1};
      if constexpr (Invariant) return lane_order_.multiply<Arithmetic, Keys, Vectors>(k, panel.queries, keep);
      multiply<Arithmetic, Keys, Vectors>(k, panel.queries, key_steps, keep);
    });
  }

  [[gnu::noinline]] void adjust(const Panel& panel, const KeyBlock& block, Range places, Floats* tops) {
    const Scorer scorer = scorer_;
    const Range loaded = block.keys;
    for (int j = 0, stride = panel.vectors; j < stride; ++j) {
      const RowLanes rows = panel.lanes[j];
      Floats top = panel.tops[j], *score = scores + places.begin * stride + j;
      for (int place = places.begin; place < places.end; ++place, score += stride) {
        top = max(*score = scorer.adjust(*score, rows, splat(int32_t(block.key_at(unsigned(place)))), loaded), top);
      }
      tops[j] = top;
    }
  }

  // Turns scores into weights, and finds by how much the sums of earlier blocks decay.
  template <int Vectors>
  [[gnu::noinline]] void weigh(Panel& panel, Range places, const Floats* new_tops, Floats* decay) {
    Floats* const data = scores;
    Floats tops[Vectors], weights[Vectors] = {};
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) tops[j] = new_tops[j];
    for (int step = places.begin / kDepth; step < places.end / kDepth; ++step) {
      PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) {
        Floats powers[kDepth];
        PAGEFOLD_UNROLL for (int i = 0; i < kDepth; ++i) {
          weights[j] += powers[i] = exp2(data[(step * kDepth + i) * Vectors + j] - tops[j]);
        }
        data[step * Vectors + j] = Arithmetic::pack_across(powers);
      }
    }
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) {
      decay[j] = exp2(panel.tops[j] - tops[j]);
      panel.tops[j] = tops[j];
      panel.weights[j] = panel.weights[j] * decay[j] + weights[j];
    }
  }

  // See `Bundles::chained`.
  template <int Vectors, bool Chained>
  [[gnu::noinline]] void add_values(Panel& panel, Range places, const Floats* decay) {
    const int first_step = places.begin / kDepth, steps = places.size() / kDepth;
    const Range columns{0, int(call_.pool.value_dim)};
    for_each_group<kProductItems<Vectors>>(columns, [&]<int Columns>(int column) PAGEFOLD_INLINE_LAMBDA {
      lookahead_.advance();
      Floats* const running = panel.values + column * Vectors;
      const Scalars v{block_v + first_step * value_stride + column, 1, value_stride};
      Floats sums[Vectors][Columns] = {};
      if (Chained) for_each_sum(sums, [&](Floats& sum, int j, int i) { sum = running[i * Vectors + j] * decay[j]; });
      accumulate<Arithmetic>(sums, v, scores + first_step * Vectors, steps);
      PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) {
        const Floats kept = decay[j];
        PAGEFOLD_UNROLL for (int i = 0; i < Columns; ++i) {
          running[i * Vectors + j] = Chained ? sums[j][i] : multiply_add(running[i * Vectors + j], kept, sums[j][i]);
        }
      }
    });
  }

  template <int Vectors>
  [[gnu::noinline]] void score_in_tiles(const Panel& panel, Range places, Floats* tops) {
    Floats* const first = scores + places.begin * Vectors;
    const Scalars k{block_k + places.begin * key_stride, key_stride, 1};
    using Tiles = typename Arithmetic::Tiles;
    Tiles::template multiply<Vectors, false>(k, places.size(), panel.queries, key_stride, first, lookahead_);
    const Floats factor = splat(factor_);
    Floats top[Vectors];
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) top[j] = panel.tops[j];
    for (Floats *score = first, *const end = first + places.size() * Vectors; score < end; score += Vectors) {
      PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) top[j] = max(score[j] *= factor, top[j]);
    }
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) tops[j] = top[j];
  }

  template <int Vectors>
  [[gnu::noinline]] void add_values_in_tiles(Panel& panel, Range places, const Floats* decay) {
    for (int j = 0; j < Vectors; ++j) {
      const Floats kept = decay[j];
      if (!any_greater(splat(1.f), kept)) continue;
      for (int column = 0; column < value_columns; ++column) panel.values[column * Vectors + j] *= kept;
    }
    const int first = places.begin / kDepth, steps = places.size() / kDepth;
    const Scalars v{block_v + first, kWideBlock / kDepth, 1};
    const Floats* const weights = scores + first * Vectors;
    using Tiles = typename Arithmetic::Tiles;
    Tiles::template multiply<Vectors, true>(v, value_columns, weights, steps, panel.values, lookahead_);
  }

  const Attention& call_;
  const Task& task_;
  const Tile& tile_;
  const Scorer scorer_;
  const float factor_;
  const LaneOrder lane_order_;
  Lookahead<2 * kWideBlock + 2 * kPanelRows> lookahead_;  // K, V, q and out
};

}  // namespace pagefold::PAGEFOLD_ISA
