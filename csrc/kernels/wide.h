// The kernel for many query rows of one KV head (prefill), which arithmetic bounds. Each lane is a query row, so the
// softmax needs no step across lanes, and K and V are never transposed. A block of them is unpacked once, and then
// serves the tile's rows one panel at a time.
#pragma once

#include "feed.h"
#include "lane_order.h"
#include "lookahead.h"
#include "narrow_products.h"
#include "panels.h"
#include "wide_products.h"

namespace pagefold::PAGEFOLD_ISA {

struct WideScratch : PanelScratch {
  WideScratch(const Pool& pool, const Tile& tile, int depth, Arena& arena)
      : PanelScratch(pool, tile, depth, kPanelVectors, kLanes, arena) {
    shares_block = pool.latent && depth == 1;
    value_stride = round_up(shares_block ? query_steps : value_columns, 32) + 16;
    key_stride = shares_block ? value_stride : query_steps;

    block_k = arena.take<float>(kWideBlock * key_stride);
    block_v = shares_block ? block_k : arena.take<float>(kWideBlock / depth * value_stride);
    scores = arena.take<Floats>(kWideBlock * kPanelVectors);
  }

  bool shares_block;  // a latent's operands serve both products
  int key_stride;
  int value_stride;  // an odd number of cache lines, so that a column spreads over all sets of L1
  float* block_k;    // [place][key_stride] operands
  float* block_v;    // [place / depth][value_stride] operands
  Floats* scores;    // one panel's [place][vector], and then its weights as operands, [place / depth][vector]
};

template <class Arithmetic>
class Wide : WideScratch {
 public:
  Wide(const Attention& call, const Task& task, Arena arena)
      : WideScratch(call.pool, task.tile, kDepth, arena),
        call_(call),
        task_(task),
        panels_(call, task, *this),
        lane_order_(call.invariant ? key_steps : 0, is_even_then_odd(kDepth, call.pool.k_dtype)) {}

  static WideLimits limits(const Attention&, int64_t) { return {kWideBlock, 1, 1}; }
  static void take_scratch(const Attention& call, const Tile& tile, Arena& arena) {
    WideScratch(call.pool, tile, kDepth, arena);
  }

  void run() {
    const Order order = call_.invariant ? Order::streams : Order::keys;
    for_each_block<KeyBlock>(call_, task_, order, kWideBlock, [&](const KeyBlock& block, const KeyBlock& next) {
      with_side_format(call_.pool.k_dtype, [&]<class Format>() { unpack_keys<Format>(block); });
      if (call_.mass) return add_masses(block, next);
      if (!shares_block) with_side_format(call_.pool.v_dtype, [&]<class Format>() { unpack_values<Format>(block); });
      panels_.share_block(block, next, lookahead_, [&](Panel& panel, Range keys, bool closes) {
        if (panel.state == Panel::kOpen) panels_.clear_sums(panel);
        add_block(panel, block, keys);
        if (closes) panels_.close(panel);
      });
    });
    if (!call_.mass) panels_.close_all();
  }

 private:
  using KeyBlock = Block<kWideBlock>;
  static constexpr int kDepth = Arithmetic::kDepth, kChunk = kLanes * kDepth;
  static constexpr float kOne = 1;

  // Rounded outwards to whole operands, or to whole sets of streams.
  static Range places_of(const KeyBlock& block, Range keys) {
    const int step = block.order == Order::streams ? kNarrowBlock : kDepth;
    return {(keys.begin - block.base) & -step, (keys.end - block.base + step - 1) & -step};
  }

  template <class Format>
  [[gnu::noinline]] void unpack_keys(const KeyBlock& block) {
    const Range places = places_of(block, block.keys);
    const int key_dim = int(call_.pool.key_dim);
    for (int place = places.begin; place < places.end; ++place) {
      const std::byte* const row = block.k[place];
      auto* target = reinterpret_cast<Floats*>(block_k + place * key_stride);
      for_each_chunk<kChunk>(key_dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        *target++ = Arithmetic::template load_along<Format>(row, column, left);
      });
    }
  }

  template <class Format>
  [[gnu::noinline]] void unpack_values(const KeyBlock& block) {
    const Range places = places_of(block, block.keys);
    const int value_dim = int(call_.pool.value_dim);
    for (int place = places.begin; place < places.end; place += kDepth) {
      const std::byte* const rows[] = {block.v[place], block.v[place + kDepth - 1]};
      auto* target = reinterpret_cast<Floats*>(block_v + place / kDepth * value_stride);
      for_each_chunk<kChunk>(value_dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        Arithmetic::template load_across<Format>(rows, 0, column, left, target);
        target += kDepth;
      });
    }
  }

  void add_masses(const KeyBlock& block, const KeyBlock& next) {
    fill(weight_sums_, kWideBlock, Floats{});
    const auto add = [&](Panel& panel, Range keys, bool) { add_block(panel, block, keys); };
    panels_.share_block(block, next, lookahead_, add);
    add_mass(call_, task_.tile, 0, block, [&](int place) { return total(weight_sums_[place]); });
  }

  template <int Vectors = kPanelVectors>
  void add_block(Panel& panel, const KeyBlock& block, Range keys) {
    if constexpr (Vectors > 1) {
      if (panel.vectors < Vectors) return add_block<Vectors - 1>(panel, block, keys);
    }
    const int narrow_blocks = call_.invariant ? ceil_div(keys.size(), kNarrowBlock) : 1;
    const int items = keys.size() + narrow_blocks * int(call_.pool.value_dim);
    lookahead_.spread_over(items / kProductItems<Vectors>);
    if (!call_.invariant) return add_keys<Vectors, false>(panel, block, keys);
    for (int32_t base = keys.begin / kNarrowBlock * kNarrowBlock; base < keys.end; base += kNarrowBlock) {
      add_keys<Vectors, true>(panel, block, keys.within({base, base + kNarrowBlock}));
    }
  }

  // If `Invariant`, the keys are of one block of the narrow kernel, and every sum has its terms in that kernel's order.
  template <int Vectors, bool Invariant>
  void add_keys(Panel& panel, const KeyBlock& block, Range keys) {
    const Range places = places_of(block, keys);
    Floats maxes[Vectors], decay[Vectors];
    const TokenScales k_scales = block.k_scales(call_.pool, 0), v_scales = block.v_scales(call_.pool, 0);
    score<Vectors, Invariant>(panel, places, k_scales ? kOne : panel.factors.product, maxes);
    if (k_scales) scale_scores(panel, places, k_scales, maxes);
    Floats* const own = scores + places.begin * Vectors;
    if (keys.within(block.plain_among(panel.plain)).size() < places.size()) {
      for (int j = 0; j < Vectors; ++j) {
        maxes[j] = max(panels_.adjust(panel, j, block, places, splat(kOne), own), panel.row_max[j]);
      }
    }
    if (call_.mass) return panels_.add_weights(panel, places, own, weight_sums_);
    v_scales ? weigh<Vectors, true>(panel, places, v_scales, maxes, decay)
             : weigh<Vectors, false>(panel, places, v_scales, maxes, decay);
    add_values<Vectors, Invariant>(panel, places, decay);
  }

  // Also finds the rows' largest scores, which stand unless they are adjusted. The factor stays in memory, since
  // the products need every register.
  template <int Vectors, bool Invariant>
  [[gnu::noinline]] void score(const Panel& panel, Range places, const float& product_factor, Floats* maxes) {
    for (int j = 0; j < Vectors; ++j) maxes[j] = panel.row_max[j];
    for_each_group<kProductItems<Vectors>>(places, [&]<int Keys>(int place) PAGEFOLD_INLINE_LAMBDA {
      lookahead_.advance();
      Floats* const target = scores + place * Vectors;
      const auto keep = [&](int j, const Floats (&sums)[Keys]) PAGEFOLD_INLINE_LAMBDA {
        const Floats factor = splat(product_factor);
        Floats most = maxes[j];
        PAGEFOLD_UNROLL for (int i = 0; i < Keys; ++i) most = max(target[i * Vectors + j] = sums[i] * factor, most);
        maxes[j] = most;
      };
      const Scalars k{block_k + place * key_stride, key_stride, 1};
      if constexpr (Invariant) return lane_order_.multiply<Arithmetic, Keys, Vectors>(k, panel.queries, keep);
      multiply<Arithmetic, Keys, Vectors>(k, panel.queries, key_steps, keep);
    });
  }

  // Turns products with codes into scores, rounding as the narrow kernel does.
  [[gnu::noinline]] void scale_scores(const Panel& panel, Range places, TokenScales scales, Floats* maxes) {
    const float factor = panel.factors.product;
    for (int j = 0, stride = panel.vectors; j < stride; ++j) {
      Floats most = panel.row_max[j], *score = scores + places.begin * stride + j;
      for (int place = places.begin; place < places.end; ++place, score += stride) {
        most = max(*score = *score * scales[place] * factor, most);
      }
      maxes[j] = most;
    }
  }

  // Turns scores into weights, and finds by how much the sums of earlier blocks decay. If `Scaled`, the weights take
  // on the token scales of V.
  template <int Vectors, bool Scaled>
  [[gnu::noinline]] void weigh(Panel& panel, Range places, TokenScales scales, const Floats* new_maxes, Floats* decay) {
    Floats* const data = scores;
    Floats maxes[Vectors], block_sums[Vectors] = {};
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) maxes[j] = new_maxes[j];
    for (int step = places.begin / kDepth; step < places.end / kDepth; ++step) {
      PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) {
        Floats powers[kDepth];
        PAGEFOLD_UNROLL for (int i = 0; i < kDepth; ++i) {
          block_sums[j] += powers[i] = exp2(data[(step * kDepth + i) * Vectors + j] - maxes[j]);
          if (Scaled) powers[i] *= scales[step * kDepth + i];
        }
        data[step * Vectors + j] = Arithmetic::pack_across(powers);
      }
    }
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) {
      decay[j] = exp2(panel.row_max[j] - maxes[j]);
      panel.row_max[j] = maxes[j];
      panel.row_sum[j] = panel.row_sum[j] * decay[j] + block_sums[j];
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

  const Attention& call_;
  const Task& task_;
  Panels<Arithmetic, kPanelVectors> panels_;
  const LaneOrder lane_order_;
  Lookahead<2 * kWideBlock + 2 * kPanelRows> lookahead_;  // K, V, q and out
  Floats weight_sums_[kWideBlock];                         // [place] in `key_mass`, whose lanes are added at the end
};

}  // namespace pagefold::PAGEFOLD_ISA
