// The kernel for many query rows of one KV head (prefill), which arithmetic bounds. Each lane is a query row, so the
// softmax needs no step across lanes, and K and V are never transposed. A block of them is unpacked once, and then
// serves the tile's rows one panel at a time.
#pragma once

#include "product.h"
#include "results.h"

namespace pagefold::PAGEFOLD_ISA {

constexpr int kWideBlock = 96;

// Scratch memory. Arrays by panel hold `[panel][index][vector of the panel]`; the last panel may have fewer vectors.
struct WideScratch {
  struct Panel {
    Range keys, sinks;  // that some row sees
    Range plain;        // that are plain for every row
  };

  WideScratch(const Pool& pool, const Tile& tile, int depth, Arena& arena)
      : vectors(ceil_div(tile.rows, kLanes)),
        key_steps(ceil_div(int(pool.key_dim), depth)),
        key_stride(round_up(key_steps, kLanes)),
        value_columns(round_up(int(pool.value_dim), kLanes)),
        value_stride(round_up(value_columns, 32) + 16),
        queries(arena.take<Floats>(vectors * key_stride)),
        values(arena.take<Floats>(vectors * value_columns)),
        tops(arena.take<Floats>(vectors)),
        weights(arena.take<Floats>(vectors)),
        lanes(arena.take<RowLanes>(vectors)),
        panels(arena.take<Panel>(ceil_div(vectors, kPanelVectors))),
        block_k(arena.take<float>(kWideBlock * key_stride)),
        block_v(arena.take<float>(kWideBlock / depth * value_stride)),
        scores(arena.take<Floats>(kWideBlock * kPanelVectors)),
        results(arena.take<Floats>(value_columns)) {}

  int vectors, key_steps, key_stride, value_columns;
  int value_stride;  // an odd number of cache lines, so that a column spreads over all sets of L1
  Floats* queries;   // by panel, [key_stride] operands
  Floats* values;    // by panel, [value_columns] running sums
  Floats* tops;      // [vector] the largest scores so far
  Floats* weights;   // [vector] running sums
  RowLanes* lanes;   // [vector]
  Panel* panels;
  float* block_k;   // [place][key_stride] operands
  float* block_v;   // [place / depth][value_stride] operands
  Floats* scores;   // one panel's [place][vector], and then in their place its weights, [place / depth][vector]
  Floats* results;  // [lane][value_columns / kLanes] one vector of rows, transposed back
};

// Fetches the rows of the next block a few at a time, between products.
class Lookahead {
 public:
  Lookahead(const Pool& pool, const Block<kWideBlock>& block, int calls)
      : block_(block),
        places_(block.keys.empty() ? Range{} : block.places(block.keys, 1)),
        k_bytes_(int(pool.key_dim * pool.k.item_size)),
        v_bytes_(int(pool.value_dim * pool.v.item_size)),
        keys_per_call_(ceil_div(places_.size(), calls)) {}

  PAGEFOLD_INLINE void advance() {
    for (int i = 0; i < keys_per_call_ && !places_.empty(); ++i, ++places_.begin) {
      for (int line = 0; line < k_bytes_; line += 64) prefetch(block_.k[places_.begin] + line);
      for (int line = 0; line < v_bytes_; line += 64) prefetch(block_.v[places_.begin] + line);
    }
  }

 private:
  const Block<kWideBlock>& block_;
  Range places_;
  int k_bytes_, v_bytes_, keys_per_call_;
};

template <class Arithmetic>
class Wide : WideScratch {
 public:
  Wide(const Attention& call, const Task& task, Arena arena)
      : WideScratch(call.pool, task.tile, kDepth, arena),
        call_(call),
        task_(task),
        tile_(task.tile),
        scorer_(call, first_token_of(call, tile_)),
        factor_(scorer_.factor(tile_.first_kv_head)) {}

  void run() {
    start();
    for_each_block<kWideBlock>(call_, tile_, [&](const KeyBlock& block, const KeyBlock& next) {
      with_cache_format(call_.pool.dtype, [&]<class Format>() { unpack<Format>(block); });
      const int products = ceil_div(vectors * (kWideBlock + int(call_.pool.value_dim)), kRegisters * 3 / 4);
      Lookahead lookahead(call_.pool, next, products);
      for_each_group<kPanelVectors>(0, vectors, [&]<int Vectors>(int first) { attend<Vectors>(block, first, lookahead); });
    });
    for (int vector = 0; vector < vectors; ++vector) finish(vector);
  }

 private:
  using KeyBlock = Block<kWideBlock>;
  static constexpr int kDepth = Arithmetic::kDepth, kChunk = kLanes * kDepth;

  // Where one vector of rows lies in an array by panel.
  struct Column {
    Floats* data;
    int stride;
    Floats& operator[](int index) const { return data[index * stride]; }
  };

  Column column_of(Floats* by_panel, int length, int vector) const {
    const int first = vector / kPanelVectors * kPanelVectors;
    return {by_panel + first * length + (vector - first), min(kPanelVectors, vectors - first)};
  }

  void start() {
    fill(values, vectors * value_columns, Floats{});
    fill(weights, vectors, Floats{});
    fill(tops, vectors, splat(kNoScore));
    fill(panels, ceil_div(vectors, kPanelVectors), Panel{{}, {}, {0, kMaxLength}});
    for (int vector = 0; vector < vectors; ++vector) {
      Panel& panel = panels[vector / kPanelVectors];
      Query query[kLanes];  // lanes past the tile's end repeat its last row
      for (int lane = 0; lane < kLanes; ++lane) {
        query[lane] = query_at(call_, tile_, 0, min(vector * kLanes + lane, tile_.rows - 1));
        const Row& row = call_.reads.rows[query[lane].token];
        panel = {panel.keys.joined(row.keys), panel.sinks.joined(row.sinks), panel.plain.within(scorer_.plain_keys(row))};
      }
      lanes[vector] = RowLanes::of([&](int lane) -> const Row& { return call_.reads.rows[query[lane].token]; },
                                   [&](int lane) { return scorer_.slope(query[lane].head); });
      with_float_format(call_.dtype, [&]<class Format>() { load_queries<Format>(query, vector); });
    }
  }

  template <class Format>
  void load_queries(const Query (&query)[kLanes], int vector) {
    const Column target = column_of(queries, key_stride, vector);
    const std::byte* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = call_.q.address(query[lane].token, query[lane].head);
    for (int column = 0, columns = int(call_.pool.key_dim); column < columns; column += kChunk) {
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = Arithmetic::template load_along<Format>(rows[lane], column, columns - column);
      }
      transpose(square);
      for (int i = 0; i < kLanes; ++i) target[column / kDepth + i] = square[i];
    }
  }

  template <class Format>
  [[gnu::noinline]] void unpack(const KeyBlock& block) {
    const Range places = block.places(block.keys, kDepth);
    const int key_dim = int(call_.pool.key_dim), value_dim = int(call_.pool.value_dim);
    for (int place = places.begin; place < places.end; ++place) {
      const std::byte* const row = block.k[place];
      auto* target = reinterpret_cast<Floats*>(block_k + place * key_stride);
      for_each_chunk<kChunk>(key_dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        *target++ = Arithmetic::template load_along<Format>(row, column, left);
      });
    }
    for (int place = places.begin; place < places.end; place += kDepth) {
      auto* target = reinterpret_cast<Floats*>(block_v + place / kDepth * value_stride);
      for_each_chunk<kChunk>(value_dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        Arithmetic::template load_across<Format>(block.v + place, 0, column, left, target);
        target += kDepth;
      });
    }
  }

  // One block, for the panel that starts at vector `first`.
  template <int Vectors>
  void attend(const KeyBlock& block, int first, Lookahead& lookahead) {
    const Panel& panel = panels[first / kPanelVectors];
    const Range keys = block.keys.within(panel.keys).joined(block.keys.within(panel.sinks));
    if (keys.empty()) return;
    const Range places = block.places(keys, kDepth);
    Floats top[Vectors], decay[Vectors];
    score<Vectors>(places, first, top, lookahead);
    const Range scored{block.base + places.begin, block.base + places.end};
    if (scored.within(keys).within(panel.plain).size() < scored.size()) adjust<Vectors>(block, places, first, top);
    weigh<Vectors>(places, first, top, decay);
    add_values<Vectors>(places, first, decay, lookahead);
  }

  // Also finds the rows' largest scores, which stand unless they are adjusted.
  template <int Vectors>
  [[gnu::noinline]] void score(Range places, int first, Floats* top, Lookahead& lookahead) {
    for (int j = 0; j < Vectors; ++j) top[j] = tops[first + j];
    const Floats* const panel_queries = queries + first * key_stride;
    for_each_group<kProductItems<Vectors>>(places.begin, places.end, [&]<int Keys>(int place) PAGEFOLD_INLINE_LAMBDA {
      lookahead.advance();
      Floats* const target = scores + place * Vectors;
      const Scalars keys{block_k + place * key_stride, key_stride, 1};
      multiply<Arithmetic, Keys, Vectors>(keys, panel_queries, key_steps, [&](int i, int j, Floats sum) PAGEFOLD_INLINE_LAMBDA {
        const Floats scaled = target[i * Vectors + j] = sum * factor_;
        top[j] = max(scaled, top[j]);
      });
    });
  }

  template <int Vectors>
  [[gnu::noinline]] void adjust(const KeyBlock& block, Range places, int first, Floats* top) {
    const Scorer scorer = scorer_;
    const Range loaded = block.keys;
    for (int j = 0; j < Vectors; ++j) {
      const RowLanes rows = lanes[first + j];
      Floats row_top = tops[first + j];
      Ints key = splat(block.base + places.begin);
      for (int place = places.begin; place < places.end; ++place, key += 1) {
        Floats& score = scores[place * Vectors + j];
        score = scorer.adjust(score, rows, key, loaded);
        row_top = max(score, row_top);
      }
      top[j] = row_top;
    }
  }

  template <int Vectors>
  [[gnu::noinline]] void weigh(Range places, int first, const Floats* new_top, Floats* decay) {
    Floats* const data = scores;
    Floats top[Vectors], weight[Vectors] = {};
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) top[j] = new_top[j];
    for (int step = places.begin / kDepth; step < places.end / kDepth; ++step) {
      PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) {
        Floats powers[kDepth];
        PAGEFOLD_UNROLL for (int i = 0; i < kDepth; ++i) {
          weight[j] += powers[i] = exp2(data[(step * kDepth + i) * Vectors + j] - top[j]);
        }
        data[step * Vectors + j] = Arithmetic::pack_across(powers);
      }
    }
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) {
      decay[j] = exp2(tops[first + j] - top[j]);
      tops[first + j] = top[j];
      weights[first + j] = multiply_add(weights[first + j], decay[j], weight[j]);
    }
  }

  // A block is summed by itself first, so that rounding errors grow with the blocks and not with the keys.
  template <int Vectors>
  [[gnu::noinline]] void add_values(Range places, int first, const Floats* decay, Lookahead& lookahead) {
    const int first_step = places.begin / kDepth, steps = places.size() / kDepth;
    const Floats* const panel_weights = scores + first_step * Vectors;
    for_each_group<kProductItems<Vectors>>(0, int(call_.pool.value_dim), [&]<int Columns>(int column) PAGEFOLD_INLINE_LAMBDA {
      lookahead.advance();
      Floats* const running = values + first * value_columns + column * Vectors;
      const Scalars columns{block_v + first_step * value_stride + column, 1, value_stride};
      multiply<Arithmetic, Columns, Vectors>(columns, panel_weights, steps, [&](int i, int j, Floats sum) PAGEFOLD_INLINE_LAMBDA {
        running[i * Vectors + j] = multiply_add(running[i * Vectors + j], decay[j], sum);
      });
    });
  }

  void finish(int vector) {
    const Column source = column_of(values, value_columns, vector);
    const int row_vectors = value_columns / kLanes;
    for (int chunk = 0; chunk < row_vectors; ++chunk) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = source[chunk * kLanes + i];
      transpose(square);
      for (int lane = 0; lane < kLanes; ++lane) results[lane * row_vectors + chunk] = square[lane];
    }
    for (int lane = 0; lane < min(kLanes, tile_.rows - vector * kLanes); ++lane) {
      const RowSums sums{results + lane * row_vectors, tops[vector][lane], weights[vector][lane]};
      finish_row(call_, task_, 0, vector * kLanes + lane, sums);
    }
  }

  const Attention& call_;
  const Task& task_;
  const Tile& tile_;
  const Scorer scorer_;
  const float factor_;
};

}  // namespace pagefold::PAGEFOLD_ISA
