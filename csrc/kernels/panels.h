// A tile's query rows in panels, with a row in each lane: loading their queries, and writing their results.
#pragma once

#include "bias.h"
#include "mass.h"
#include "results.h"
#include "wide_products.h"

namespace pagefold::PAGEFOLD_ISA {

// A few vectors of a tile's rows, at one KV head. Lanes past the tile's end repeat its last row.
struct Panel {
  int kv_head;               // of the tile's
  Factors factors;           // of that head
  const Query* row_queries;  // [row of the tile] at that head
  Range rows;
  int vectors;
  Range keys, sinks;  // that some row sees
  Range plain;        // that are plain for every row
  Range biased;       // positions, for some row
  enum { kWaiting, kOpen, kSumming, kClosed } state;  // `values` is first written in `kSumming`
  Floats* queries;  // [step along the key][vector] operands
  Floats* values;   // [column][vector] running sums
  Floats row_max[kPanelVectors];  // the scores that have a weight of 1
  Floats row_sum[kPanelVectors];  // running sums
  RowLanes lanes[kPanelVectors];

  Range keys_in(Range block) const { return block.within(keys).joined(block.within(sinks)); }
};

struct PanelScratch {
  PanelScratch(const Pool& pool, const Tile& tile, int depth, int panel_vectors, int column_multiple, Arena& arena) {
    const int head_vectors = ceil_div(tile.rows, kLanes), vectors = tile.kv_heads * head_vectors;
    head_panels = ceil_div(head_vectors, panel_vectors);
    panel_count = tile.kv_heads * head_panels;
    key_steps = ceil_div(int(pool.key_dim), depth);
    query_steps = round_up(key_steps, kLanes);
    value_columns = round_up(int(pool.value_dim), column_multiple);

    row_queries = arena.take<Query>(vectors * kLanes);
    panels = arena.take<Panel>(panel_count);
    queries = arena.take<Floats>(vectors * query_steps);
    values = arena.take<Floats>(vectors * value_columns);
    transposed = arena.take<Floats>(value_columns);
  }

  int head_panels, panel_count, key_steps;
  int query_steps, value_columns;  // with padding
  Query* row_queries;              // [KV head][row]
  Panel* panels;
  Floats *queries, *values;  // shared out among the panels
  Floats* transposed;        // [lane][value_columns / kLanes] the sums of one vector of rows
};

// Panels of up to `Vectors` vectors.
template <class Arithmetic, int Vectors>
class Panels : PanelScratch {
 public:
  Panels(const Attention& call, const Task& task, const PanelScratch& scratch)
      : PanelScratch(scratch),
        call_(call),
        task_(task),
        tile_(task.tile),
        scorer_(call, first_token_of(call, tile_)) {
    const int head_rows = round_up(tile_.rows, kLanes);
    for (int index = 0, vector = 0; index < panel_count; vector += panels[index++].vectors) {
      Panel& panel = panels[index];
      const int kv_head = index / head_panels, first_row = index % head_panels * kRows;
      Query* row = row_queries + kv_head * head_rows;
      panel.kv_head = kv_head;
      panel.factors = scorer_.factors(tile_.first_kv_head + kv_head);
      panel.row_queries = row;
      if (first_row == 0) for_each_query(call_, tile_, kv_head, head_rows, [&](Query query) { *row++ = query; });
      panel.rows = {first_row, min(first_row + kRows, tile_.rows)};
      panel.vectors = ceil_div(panel.rows.size(), kLanes);
      panel.state = Panel::kWaiting;
      panel.queries = queries + vector * query_steps;
      panel.values = values + vector * value_columns;
      Range keys{}, sinks{}, plain{0, kMaxLength}, biased{};
      const Row* token = nullptr;
      for (int own = first_row; own < panel.rows.end; ++own) {
        if (token == &token_of(panel, own)) continue;
        token = &token_of(panel, own);
        keys = keys.joined(token->keys);
        sinks = sinks.joined(token->sinks);
        plain = plain.within(scorer_.plain_keys(*token));
        biased = biased.joined(scorer_.biased_positions(*token));
      }
      if (task.chosen) keys = tile_.ranges[1], sinks = {};
      panel.keys = keys, panel.sinks = sinks, panel.plain = plain, panel.biased = biased;
    }
  }

  // Calls `add(panel, keys, closes)` for each panel that sees `keys` of a block, with what it should prefetch in
  // `lookahead`. A panel opens at its first block and `closes` at its last, so that q and out move while other panels
  // multiply.
  template <class KeyBlock, class Add>
  PAGEFOLD_INLINE void share_block(const KeyBlock& block, const KeyBlock& next, auto& lookahead, Add add) {
    Range unfetched = next.keys;
    for (int index = 0; index < panel_count; ++index) {
      Panel& panel = panels[index];
      const Range keys = panel.keys_in(block.keys);
      if (keys.empty()) continue;
      const bool opens = panel.state == Panel::kWaiting;
      const bool closes = next.keys.empty() || next.keys.begin >= panel.keys.end;

      lookahead.clear();
      if (opens && index + 1 < panel_count) want_rows(call_.q, call_.pool.key_dim, panels[index + 1], lookahead);
      if (closes && !task_.partial && !call_.mass) want_rows(call_.out, call_.pool.value_dim, panel, lookahead);
      const int32_t fetch_end = unfetched.begin + ceil_div(unfetched.size(), panel_count - index);
      want_keys(next, {unfetched.begin, fetch_end}, lookahead);
      unfetched.begin = fetch_end;

      if (opens) open(panel);
      add(panel, keys, closes);
    }
  }

  void want_keys(const auto& block, Range keys, auto& lookahead) const {
    const Pool& pool = call_.pool;
    for (int32_t key = keys.begin; key < keys.end; ++key) {
      const unsigned place = block.place_of(key - block.base);
      lookahead.add(block.k[place], pool.key_dim * pool.k.item_size);
      if (!pool.latent) lookahead.add(block.v[place], pool.value_dim * pool.v.item_size);
    }
  }

  // Of q or out.
  void want_rows(const View<3>& tensor, int64_t columns, const Panel& panel, auto& lookahead) const {
    for (int row = panel.rows.begin; row < panel.rows.end; ++row) {
      const Query query = panel.row_queries[row];
      lookahead.add(tensor.address(query.token, query.head), columns * tensor.item_size);
    }
  }

  [[gnu::noinline]] void open(Panel& panel) {
    panel.state = Panel::kOpen;
    for (int vector = 0, row = panel.rows.begin; vector < panel.vectors; ++vector, row += kLanes) {
      panel.row_max[vector] = splat(kNoScore);
      for (int lane = 0; call_.mass && lane < kLanes; ++lane) {
        const bool is_copy = row + lane >= tile_.rows;
        panel.row_max[vector][lane] = is_copy ? kInfinity : whole_score(call_, panel.row_queries[row + lane]);
      }
      panel.row_sum[vector] = Floats{};
      const Query* const own = panel.row_queries + row;
      panel.lanes[vector] = RowLanes::of([&](int lane) -> const Row& { return token_of(panel, row + lane); },
                                         [&](int lane) { return scorer_.slope(own[lane].token, own[lane].head); });
      with_float_format(call_.dtype, [&]<class Format>() {
        load_queries<Format>(panel.row_queries + row, panel.queries + vector, panel.vectors);
      });
    }
    scale_queries<Arithmetic>(panel.queries, panel.vectors * query_steps, panel.factors.query);
  }

  // Multiplies a panel's `products[place][vector]` by their keys' token scales.
  [[gnu::noinline]] static void scale_products(const Panel& panel, Range places, TokenScales scales, Floats* products) {
    for (int place = places.begin, vectors = panel.vectors; place < places.end; ++place) {
      const float scale = scales[place];
      for (int j = 0; j < vectors; ++j) *products++ *= scale;
    }
  }

  // Turns one vector of a panel's `products[key][vector]` with `keys` into scores, and returns the largest.
  [[gnu::noinline]] Floats make_scores(const Panel& panel, int vector, const auto& block, Range keys,
                                       Floats* products) const {
    const Floats factor = splat(panel.factors.product);
    if (keys.within(block.plain_among(panel.plain)).size() < keys.size()) {
      return adjust(panel, vector, block, {keys.begin - block.base, keys.end - block.base}, factor, products);
    }
    const int stride = panel.vectors;
    Floats most = splat(kNoScore), *score = products + vector;
    for (int32_t key = keys.begin; key < keys.end; ++key, score += stride) most = max(*score *= factor, most);
    return most;
  }

  // Likewise for `places` that are not all plain.
  [[gnu::noinline]] Floats adjust(const Panel& panel, int vector, const auto& block, Range places, Floats factor,
                                  Floats* products) const {
    const Scorer scorer = scorer_;
    const RowLanes rows = panel.lanes[vector];
    const Range loaded = block.loaded;
    const Query* const queries = panel.row_queries + panel.rows.begin + vector * kLanes;
    const int stride = panel.vectors;
    Floats most = splat(kNoScore), *score = products + vector;
    if (block.chosen) {
      const Ints bits = each_lane([&](int lane) { return chooser_bit(call_, tile_, queries[lane].token); });
      for (int place = places.begin; place < places.end; ++place, score += stride) {
        const Floats own = scorer.adjust(*score * factor, rows, splat(block.chosen_keys[place]), loaded);
        most = max(*score = (bits & int32_t(block.choosers[place])) != 0 ? own : splat(-kInfinity), most);
      }
    } else {
      for (int place = places.begin; place < places.end; ++place, score += stride) {
        const Ints key = splat(int32_t(block.number_at(unsigned(place))));
        most = max(*score = scorer.adjust(*score * factor, rows, key, loaded), most);
      }
    }
    if (!scorer.meets(panel.biased, loaded)) return most;
    return with_float_format(call_.bias.dtype, [&]<class Format>() {
      return add_bias<Format>(queries, block, places, products + vector, stride);
    });
  }

  // Adds the weights of a panel's `scores[place][vector]` to `sums[place]`, for `key_mass`.
  [[gnu::noinline]] static void add_weights(const Panel& panel, Range places, const Floats* scores, Floats* sums) {
    for (int j = 0, stride = panel.vectors; j < stride; ++j) {
      const Floats whole = panel.row_max[j], *score = scores + j;
      for (int place = places.begin; place < places.end; ++place, score += stride) {
        sums[place] += weight_of(*score, whole);
      }
    }
  }

  void clear_sums(Panel& panel) const {
    panel.state = Panel::kSumming;
    fill(panel.values, panel.vectors * value_columns, Floats{});
  }

  Results results_of(const Panel& panel) const { return {call_, tile_.first_kv_head + panel.kv_head}; }

  PAGEFOLD_INLINE void finish(const Panel& panel, const Results& results, int row, const Floats* values) const {
    const unsigned vector = unsigned(row - panel.rows.begin) / kLanes, lane = unsigned(row) % kLanes;
    const RowSums sums{values, panel.row_max[vector][lane], panel.row_sum[vector][lane]};
    finish_row(call_, task_, results, panel.kv_head * tile_.rows + row, panel.row_queries[row], sums);
  }

  [[gnu::noinline]] void close(Panel& panel) {
    panel.state = Panel::kClosed;
    const Results results = results_of(panel);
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
        finish(panel, results, row, transposed + lane * chunks);
      }
    }
  }

  // Also those that saw no key.
  void close_all() {
    for (Panel* panel = panels; panel < panels + panel_count; ++panel) {
      if (panel->state == Panel::kWaiting) open(*panel);
      if (panel->state == Panel::kOpen) clear_sums(*panel);
      if (panel->state == Panel::kSumming) close(*panel);
    }
  }

 private:
  static constexpr int kRows = Vectors * kLanes, kChunk = kLanes * Arithmetic::kDepth;

  const Row& token_of(const Panel& panel, int row) const { return call_.reads.rows[panel.row_queries[row].token]; }

  // To the scores of a vector of rows, which lie `stride` apart. Returns the largest.
  template <class Format>
  [[gnu::noinline]] Floats add_bias(const Query* queries, const auto& block, Range places, Floats* score,
                                    int stride) const {
    Floats most = splat(kNoScore);
    for (int place = places.begin, first = place & -kLanes; place < places.end; first += kLanes) {
      const BiasTerms terms(call_, scorer_.positions(block.keys_from(first), block.loaded));
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = terms.of<Format>(queries[lane].token, queries[lane].head);
      transpose(square);
      for (const int end = min(first + kLanes, places.end); place < end; ++place, score += stride) {
        most = max(*score = BiasTerms::add(*score, square[place - first]), most);
      }
    }
    return most;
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

  const Attention& call_;
  const Task& task_;
  const Tile& tile_;
  const Scorer scorer_;
};

}  // namespace pagefold::PAGEFOLD_ISA
