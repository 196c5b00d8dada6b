// The kernel for a few query rows per KV head (decode), which memory bounds. Lanes run along the head dimension, so
// K and V go from the cache straight into registers.
#pragma once

#include "bias.h"
#include "feed.h"
#include "head_products.h"
#include "latent_products.h"
#include "mass.h"
#include "narrow_products.h"
#include "results.h"

namespace pagefold::PAGEFOLD_ISA {

// With AVX2, arithmetic bounds 8-bit codes too.
template <class Format>
constexpr bool kGoesByHead = __is_same(Format, Nvfp4) || (kLanes == 8 && (kIsFp8<Format> || __is_same(Format, Int8)));

// The loops for one side's format and a size of bundle. Only they are compiled for each, not the kernel around them.
struct NarrowLoops {
  void (*score)(const Bundles&, int place, Cursor k, Cursor later);
  void (*add_values)(const Bundles&, Range places, Cursor v, Cursor later);
  HeadLoops by_head;  // in place of those two

  // `add_values` will get `pass` places at a time.
  template <class Arithmetic>
  static NarrowLoops of(const Side& side, int rows, int pass) {
    const bool apart = side.codes.step(1) > 512;
    return with_band_format(side.dtype, [=]<class Format>() {
      if constexpr (Arithmetic::kDepth == 1 || kMakesPairs<Format>) {
        return of<Arithmetic, Format, kTallRows>(rows, apart, pass);
      }
      return NarrowLoops{};
    });
  }

 private:
  template <class Arithmetic, class Format, int Rows>
  static NarrowLoops of(int rows, bool apart, int pass) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return of<Arithmetic, Format, Rows - (Rows > kShortRows ? 2 : 1)>(rows, apart, pass);
    }
    // Measured on Zen 3: a single row does not repay the trip of FP8 through L1.
    if constexpr (kGoesByHead<Format> && (Rows > 1 || !kIsFp8<Format>)) {
      return {nullptr, nullptr, HeadLoops::of<Format, Rows>()};
    } else {
      using Products = NarrowProducts<Arithmetic, Format, Rows>;
      // A load that takes the four streams in turn looks like a stride to the hardware. If they lie far `apart`, it
      // then fetches other pages. Measured on Zen 5: that halves this loop's speed in fp32. Pairs and 8-bit codes keep
      // theirs.
      if constexpr (Arithmetic::kDepth == 1 && kItemSize<Format> > 1) {
        if constexpr (kLanes == 16 && Rows <= kShortRows) {  // with AVX2 it is slower
          if (pass == 4) return {Products::score, Products::add_four_values, {}};
        }
        if (apart) return {Products::score, Products::template add_values<4>, {}};
      }
      return {Products::score, Products::template add_values<Arithmetic::kDepth>, {}};
    }
  }
};

// The tile's rows at each KV head are padded to whole bundles with copies of the last.
struct NarrowScratch {
  NarrowScratch(const Pool& pool, const Tile& tile, int depth, Arena& arena) {
    latent = pool.latent && tile.rows > kShortRows;
    bundles.kv_heads = tile.kv_heads;
    // Tall bundles repay their extra loads of queries only where widening is dear, or short ones are very short.
    const bool tall = latent || pool.k.item_size == 1 || pool.v.item_size == 1 || kRegisters < 32;
    bundles.per_head = ceil_div(tile.rows, tall ? kTallRows : kShortRows);
    bundles.key_dim = int(pool.key_dim);
    bundles.key_steps = round_up(bundles.key_dim, kBand) / (kLanes * depth);
    bundles.value_dim = int(pool.value_dim);
    bundles.value_stride = round_up(value_vectors(pool), 2);  // whole bands
    if (latent && tile.rows > 16) bundles.value_stride += 2;  // or a column of the sums overflows its sets of L1
    bundle_rows = ceil_div(tile.rows, bundles.per_head);
    if (bundle_rows > kShortRows) bundle_rows = round_up(bundle_rows, 2);
    head_slots = bundles.per_head * bundle_rows;
    slots = tile.kv_heads * head_slots;

    bundles.queries = arena.take<Floats>(slots * bundles.key_steps);
    bundles.scores = arena.take<float>(slots * kNarrowBlock);
    bundles.values = arena.take<Floats>(slots * bundles.value_stride);
    row_sums = arena.take<Floats>(slots);
    row_maxes = arena.take<float>(slots);
    factors = arena.take<float>(tile.kv_heads);
    const auto by_head = [](Dtype side) {
      return with_band_format(side, []<class Format>() { return kGoesByHead<Format>; });
    };
    const int widest = max(by_head(pool.k_dtype) * bundles.key_dim, by_head(pool.v_dtype) * bundles.value_dim);
    // An odd number of cache lines, so that a column spreads over all of L1.
    widened_bytes = latent || !widest ? 0 : round_up(2 * widest, 2 * kCacheLine) + kCacheLine;
    widened = arena.take<std::byte>(kNarrowBlock * widened_bytes);
    k_scales = arena.take<float>(pool.keys().has_float_scales() * tile.kv_heads * kNarrowBlock);
    v_scales = arena.take<float>(pool.values().has_float_scales() * tile.kv_heads * kNarrowBlock);
  }

  bool latent;  // takes the loops for latents. With one small bundle memory is the bound, and the others are faster
  Bundles bundles;
  int bundle_rows, head_slots, slots;
  Floats* row_sums;  // [slot] running sums, whose lanes are added at the end
  float* row_maxes;  // [slot] the largest score so far, or in `key_mass` the whole score
  float* factors;    // [KV head] of products
  float *k_scales, *v_scales;  // [KV head][place] a block's float token scales
  std::byte* widened;          // [place][widened_bytes] for `HeadLoops`
  int widened_bytes;
};

template <class Arithmetic>
class Narrow : NarrowScratch {
 public:
  Narrow(const Attention& call, const Task& task, Arena arena)
      : NarrowScratch(call.pool, task.tile, kDepth, arena),
        call_(call),
        task_(task),
        tile_(task.tile),
        scorer_(call, first_token_of(call, tile_)) {
    bundles.chained = call.invariant;
  }

  void run() {
    const Pool& pool = call_.pool;
    start();
    if (latent) {
      with_cache_format(pool.k_dtype, [&]<class Format>() {
        if constexpr (kDepth == 1 || kMakesPairs<Format>) add_latents<Format>();
      });
    } else {
      const int pass = keys_per_pass();
      const auto loops_of = [&](const Side& side) { return NarrowLoops::of<Arithmetic>(side, bundle_rows, pass); };
      add_blocks(loops_of(pool.keys()), loops_of(pool.values()));
    }
    if (call_.mass) return;
    if (is_even_then_odd(kDepth, pool.v_dtype)) {
      for (Floats* band = values_of(0); band < values_of(slots); band += 2) from_even_then_odd(band[0], band[1]);
    }
    finish_rows(call_, task_, [&](int kv_head, int row) {
      const int slot = kv_head * head_slots + row;
      return RowSums{values_of(slot), row_maxes[slot], total(row_sums[slot])};
    });
  }

 private:
  using KeyBlock = Block<kNarrowBlock>;
  static constexpr int kDepth = Arithmetic::kDepth, kScoreVectors = kNarrowBlock / kLanes;
  static constexpr int kPrefetchedBytes = 8192;  // measured on Zen 5: less leaves memory idle, and more crowds L1

  Floats* scores_of(int slot) const { return reinterpret_cast<Floats*>(bundles.scores) + slot * kScoreVectors; }
  Floats* values_of(int slot) const { return bundles.values + slot * bundles.value_stride; }

  void start() {
    fill(bundles.values, slots * bundles.value_stride, Floats{});
    fill(row_sums, slots, Floats{});
    fill(row_maxes, slots, kNoScore);
    for (int kv_head = 0, slot = 0; kv_head < tile_.kv_heads; ++kv_head) {
      Floats* const queries = bundles.queries + slot * bundles.key_steps;
      for_each_query(call_, tile_, kv_head, head_slots, [&](Query query) {
        plain_ = plain_.within(scorer_.plain_keys(call_.reads.rows[query.token]));
        const int in_bundle = slot % bundle_rows;
        Floats* const bundle = bundles.queries + (slot - in_bundle) * bundles.key_steps;
        load_query(call_.q.address(query.token, query.head), bundle + in_bundle);
        if (call_.mass) row_maxes[slot] = whole_score(call_, query);
        ++slot;
      });
      const Factors own = scorer_.factors(tile_.first_kv_head + kv_head);
      scale_queries<Arithmetic>(queries, head_slots * bundles.key_steps, own.query);
      factors[kv_head] = own.product;
    }
  }

  void load_query(const std::byte* query, Floats* target) const {
    with_float_format(call_.dtype, [&]<class Format>() {
      for (int column = 0; column < bundles.key_dim; column += kBand, target += 2 / kDepth * bundle_rows) {
        Floats band[2];
        load_two<Format>(query + column * kItemSize<Format>, bundles.key_dim - column, band);
        if (is_even_then_odd(kDepth, call_.pool.k_dtype)) to_even_then_odd(band[0], band[1]);
        for (int i = 0; i < 2; i += kDepth) target[i * bundle_rows] = Arithmetic::pack_along(band + i);
      }
    });
  }

  // How many keys' values are taken through all heads at a time, which is also the most that prefetches run ahead.
  // With several bundles, adding to the sums must be rarer.
  int keys_per_pass() const {
    int keys = tile_.rows > kShortRows ? 8 : 4;
    while (keys < 16 && 2 * keys * tile_.kv_heads * streamed_bytes() <= kPrefetchedBytes) keys *= 2;
    return keys;
  }

  int value_bytes() const { return call_.pool.values().row_bytes(); }
  int streamed_bytes() const { return call_.mass ? call_.pool.keys().row_bytes() : value_bytes(); }

  void add_blocks(NarrowLoops k_loops, NarrowLoops v_loops) {
    const Pool& pool = call_.pool;
    const int64_t k_head_bytes = pool.k.strides[2] * pool.k.item_size;
    const int64_t v_head_bytes = pool.v.strides[2] * pool.v.item_size;
    const int pass = keys_per_pass();
    bundles.heads_ahead = min(ceil_div(kPrefetchedBytes, 4 * streamed_bytes()), tile_.kv_heads);
    const bool k_by_head = k_loops.by_head.widen, v_by_head = v_loops.by_head.widen;
    const int key_bytes = pool.keys().row_bytes();
    bool is_first = true;
    WidenedRows room;
    for (int place = 0; place < kNarrowBlock; ++place) room.rows[place] = widened + place * widened_bytes;
    const auto later = [pass](Cursor side, Cursor following, int place) {
      return place + pass < kNarrowBlock ? side + (place + pass) : following + (place + pass - kNarrowBlock);
    };
    for_each_block<KeyBlock>(call_, task_, Order::streams, kNarrowBlock, [&](const auto& block, const auto& next) {
      const KeyBlock& wanted = next.keys.empty() ? block : next;
      const Codes k{{block.k, k_head_bytes}, key_bytes}, next_k{{wanted.k, k_head_bytes}, key_bytes};
      const Codes v{{block.v, v_head_bytes}, value_bytes()}, next_v{{wanted.v, v_head_bytes}, value_bytes()};
      if (is_first && (k_by_head || v_by_head)) BlockLookahead(k_by_head ? k : v, tile_.kv_heads).finish();
      is_first = false;
      if (k_by_head) {
        const Cursor scales{block.scales.k, pool.k_token_scales.step(2)};
        const BlockSide side{bundles.key_dim, k, scales, v_by_head ? v : next_k, call_.mass ? wanted.k : block.v};
        k_loops.by_head.run(k_loops.by_head.score, bundles, side, room);
      } else {
        for (int place = 0; place < kNarrowBlock; place += 4) {
          k_loops.score(bundles, place, k + place, later(k, call_.mass ? next_k : v, place));
        }
      }
      if (pool.has_token_scales()) take_scales(block);
      if (call_.mass) return add_masses(block);
      weigh(block);
      if (v_by_head) {
        const Cursor scales{block.scales.v, pool.v_token_scales.step(2)};
        const BlockSide side{bundles.value_dim, v, scales, k_by_head ? next_k : next_v, wanted.k};
        v_loops.by_head.run(v_loops.by_head.add_values, bundles, side, room);
      } else {
        for (int place = 0; place < kNarrowBlock; place += pass) {
          v_loops.add_values(bundles, {place, place + pass}, v + place, later(v, next_k, place));
        }
      }
    });
  }

  template <class Format>
  void add_latents() {
    if (bundle_rows == kTallRows) {
      add_latent_blocks<LatentProducts<Arithmetic, Format, kTallRows>>();
    } else if constexpr (kTallRows - 2 > kShortRows) {
      add_latent_blocks<LatentProducts<Arithmetic, Format, kTallRows - 2>>();
    }
  }

  template <class Products>
  void add_latent_blocks() {
    const int bytes = int(bundles.key_dim * call_.pool.k.item_size);
    LatentLookahead later;
    for_each_block<KeyBlock>(call_, task_, Order::streams, kNarrowBlock, [&](const auto& block, const auto& next) {
      later.clear();
      for (int place = 0; place < kNarrowBlock && !next.keys.empty(); ++place) {
        for (int at = 0; at < bytes; at += kLatentFetch) later.add(next.k[place] + at, min(bytes - at, kLatentFetch));
      }
      later.spread_over(Products::advances(bundles));
      Products::score(bundles, block.k, later);
      if (call_.mass) return add_masses(block);
      weigh(block);
      Products::add_values(bundles, block.k, later);
    });
  }

  // Float token scales multiply a key's products here, and its weights in `weigh`, so the loops see only codes.
  [[gnu::noinline]] void take_scales(const KeyBlock& block) {
    const auto gather = [&](const Side& side, const std::byte* const* rows, float* target) {
      const int64_t head_bytes = side.token_scales.step(2), kv_heads = tile_.kv_heads;
      for (int place = 0; place < kNarrowBlock && side.has_float_scales(); place += 8) {
        const std::byte* own[8];
        PAGEFOLD_UNROLL for (int i = 0; i < 8; ++i) own[i] = rows[place + i];
        for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
          float* const eight = target + kv_head * kNarrowBlock + place;
          PAGEFOLD_UNROLL for (int i = 0; i < 8; ++i) eight[i] = read<float>(own[i] + kv_head * head_bytes);
        }
      }
    };
    gather(call_.pool.keys(), block.scales.k, k_scales);
    gather(call_.pool.values(), block.scales.v, v_scales);
    if (!call_.pool.keys().has_float_scales()) return;
    for (int kv_head = 0, slot = 0; kv_head < tile_.kv_heads; ++kv_head) {
      for (const int end = slot + head_slots; slot < end; ++slot) scale(scores_of(slot), k_scales, kv_head);
    }
  }

  PAGEFOLD_INLINE static void scale(Floats* row, const float* scales, int kv_head) {
    const auto* const own = reinterpret_cast<const Floats*>(scales) + kv_head * kScoreVectors;
    PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; ++i) row[i] *= own[i];
  }

  // Turns a block's products into weights.
  void weigh(const KeyBlock& block) {
    const bool scales_weights = call_.pool.values().has_float_scales();
    const bool plain = block.plain_among(plain_).size() == kNarrowBlock;
    if (!plain) adjust(block);
    for (int kv_head = 0, slot = 0; kv_head < tile_.kv_heads; ++kv_head) {
      const Floats factor = splat(plain ? factors[kv_head] : 1.f);
      for (const int end = slot + head_slots; slot < end; ++slot) {
        Floats* const row = scores_of(slot);
        Floats x[kScoreVectors], row_max = splat(row_maxes[slot]), block_max = row_max, block_sum{};
        PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; ++i) block_max = max(x[i] = row[i] * factor, block_max);
        // Rare after the first few blocks.
        if (any_greater(block_max, row_max)) row_max = raise_row_max(slot, largest(block_max));
        PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; ++i) block_sum += x[i] = exp2(x[i] - row_max);
        if (call_.invariant) block_sum = Floats{sum_in_order(x)};
        if (scales_weights) scale(x, v_scales, kv_head);
        PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; i += kDepth) {
          row[i / kDepth] = Arithmetic::pack_along(x + i);
        }
        row_sums[slot] += block_sum;
      }
    }
  }

  [[gnu::noinline]] void add_masses(const KeyBlock& block) {
    const bool plain = block.plain_among(plain_).size() == kNarrowBlock;
    if (!plain) adjust(block);
    for (int kv_head = 0; kv_head < tile_.kv_heads; ++kv_head) {
      const Floats factor = splat(plain ? factors[kv_head] : 1.f);
      Floats sums[kScoreVectors] = {};
      for (int slot = kv_head * head_slots, end = slot + tile_.rows; slot < end; ++slot) {
        const Floats *const row = scores_of(slot), whole = splat(row_maxes[slot]);
        PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; ++i) sums[i] += weight_of(row[i] * factor, whole);
      }
      add_mass(call_, tile_, kv_head, block, [&](int place) { return reinterpret_cast<const float*>(sums)[place]; });
    }
  }

  // As the wide kernel adds them.
  PAGEFOLD_INLINE static float sum_in_order(const Floats (&x)[kScoreVectors]) {
    float numbers[kNarrowBlock], sum = 0;
    PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; ++i) write(numbers + i * kLanes, x[i]);
    asm("" : "+m"(numbers));  // loads are cheaper than taking lanes out of a register
    PAGEFOLD_UNROLL for (const float number : numbers) sum += number;
    return sum;
  }

  PAGEFOLD_INLINE Floats raise_row_max(int slot, float row_max) {
    const Floats decay = exp2(splat(row_maxes[slot] - row_max));
    for (Floats *sum = values_of(slot), *const end = values_of(slot + 1); sum < end; ++sum) *sum *= decay;
    row_sums[slot] *= decay;
    return splat(row_maxes[slot] = row_max);
  }

  [[gnu::noinline]] void adjust(const KeyBlock& block) {
    const Scorer scorer = scorer_;
    const int64_t group = call_.group();
    Ints keys[kScoreVectors];
    for (int i = 0; i < kScoreVectors; ++i) keys[i] = block.keys_from(i * kLanes);
    int row = 0;
    for_each_query(call_, tile_, 0, head_slots, [&](Query query) {
      const Row& token = call_.reads.rows[query.token];
      const bool biased = scorer.meets(scorer.biased_positions(token), block.loaded);
      RowLanes lanes = RowLanes::of([&](int) -> const Row& { return token; }, [](int) { return 0.f; });
      for (int kv_head = 0; kv_head < tile_.kv_heads; ++kv_head) {
        lanes.slope = splat(scorer.slope(query.token, query.head + kv_head * group));
        Floats* const products = scores_of(kv_head * head_slots + row);
        for (int i = 0; i < kScoreVectors; ++i) {
          products[i] = scorer.adjust(products[i] * factors[kv_head], lanes, keys[i], block.loaded);
        }
        if (block.chosen && !block.chosen_by_all) hide_unchosen(block, query.token, products);
        if (biased) add_bias(keys, block.loaded, {query.token, query.head + kv_head * group}, products);
      }
      ++row;
    });
  }

  void hide_unchosen(const KeyBlock& block, int64_t token, Floats* scores) const {
    const int32_t bit = chooser_bit(call_, tile_, token);
    for (int i = 0; i < kScoreVectors; ++i) {
      scores[i] = (read<Ints>(block.choosers + i * kLanes) & bit) != 0 ? scores[i] : splat(-kInfinity);
    }
  }

  [[gnu::noinline]] void add_bias(const Ints* keys, Range loaded, Query query, Floats* scores) const {
    with_float_format(call_.bias.dtype, [&]<class Format>() {
      for (int i = 0; i < kScoreVectors; ++i) {
        const BiasTerms terms(call_, scorer_.positions(keys[i], loaded));
        scores[i] = BiasTerms::add(scores[i], terms.of<Format>(query.token, query.head));
      }
    });
  }

  const Attention& call_;
  const Task& task_;
  const Tile& tile_;
  const Scorer scorer_;
  Range plain_{0, kMaxLength};  // keys that are plain for every row
};

}  // namespace pagefold::PAGEFOLD_ISA
