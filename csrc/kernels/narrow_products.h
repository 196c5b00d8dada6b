// The inner loops of the narrow kernel. Each takes a few keys through all KV heads: in the usual layout that reads
// memory in a few sequential streams, which it serves much faster than one head after another.
#pragma once

#include "band.h"

namespace pagefold::PAGEFOLD_ISA {

constexpr int kNarrowBlock = 32;
// A bundle's rows share each load, and its sums fill half the registers. So a short bundle takes four keys, or four
// vectors of values, at a time, and a tall one, whose rows are even in number, takes two.
constexpr int kShortRows = kRegisters / 8, kTallRows = kRegisters / 4;

// The rows of K or V at consecutive places of a block.
struct Cursor {
  const std::byte* const* rows;  // at the first head
  int64_t head_bytes;
  Cursor operator+(int places) const { return {rows + places, head_bytes}; }
};

// Such rows from some head or column on.
struct Columns {
  const std::byte* const* rows;
  int64_t offset;
};

// The query rows of a tile, in bundles of one size. A `slot` is a place in a bundle, counted through all KV heads.
struct Bundles {
  int kv_heads, per_head, key_dim, key_steps, value_dim, value_stride;
  Floats* queries;  // [bundle][key_steps][row of the bundle] operands
  float* scores;    // [slot][kNarrowBlock] a block's products, and then in their place its weights, as operands
  Floats* values;   // [slot][value_stride] running sums. Here and in `queries`, columns are in the order of `Band`
  // Sums go on from key to key, as an invariant plan needs, whose segments are short. Otherwise some keys are summed
  // apart and then added, so that rounding errors do not grow with each.
  bool chained;
  int heads_ahead;  // how far prefetches run ahead, up to `kv_heads`

  // What to prefetch beside a KV head of the keys `now`, which the keys `later` follow.
  PAGEFOLD_INLINE Columns ahead(int kv_head, Cursor now, Cursor later) const {
    const int head = kv_head + heads_ahead;
    if (head < kv_heads) return {now.rows, head * now.head_bytes};
    return {later.rows, (head - kv_heads) * later.head_bytes};
  }

  template <int Rows, int Vectors>
  PAGEFOLD_INLINE void begin_sums(Floats (&sums)[Rows][Vectors], const Floats* running) const {
    if (chained) return for_each_sum(sums, [&](Floats& sum, int i, int j) { sum = running[i * value_stride + j]; });
    for_each_sum(sums, [](Floats& sum, int, int) { sum = Floats{}; });
  }

  template <int Rows, int Vectors>
  PAGEFOLD_INLINE void end_sums(Floats (&sums)[Rows][Vectors], Floats* running) const {
    if (!chained) for_each_sum(sums, [&](Floats& sum, int i, int j) { sum += running[i * value_stride + j]; });
    for_each_sum(sums, [&](Floats& sum, int i, int j) { running[i * value_stride + j] = sum; });
  }
};

template <class Arithmetic, class Format, int Rows>
class NarrowProducts {
 public:
  // Multiplies every row with the four keys at `k`, whose first has the place `place`. Prefetches four at `later`.
  static void score(const Bundles& bundles, int place, Cursor k, Cursor later) {
    const int64_t key_dim = bundles.key_dim;
    const Floats* queries = bundles.queries;
    float* target = bundles.scores + place;
    for (int kv_head = 0; kv_head < bundles.kv_heads; ++kv_head) {
      const Columns ahead = bundles.ahead(kv_head, k, later);
      for (int bundle = 0; bundle < bundles.per_head; ++bundle) {
        for (int first = 0; first < 4; first += kWidth) {
          const std::byte *keys[kWidth], *wanted[kWidth];
          PAGEFOLD_UNROLL for (int j = 0; j < kWidth; ++j) {
            keys[j] = k.rows[first + j] + kv_head * k.head_bytes;
            wanted[j] = ahead.rows[first + j] + ahead.offset;
          }
          score_keys(queries, keys, wanted, key_dim, target + first);
        }
        queries += Rows * bundles.key_steps;
        target += Rows * kNarrowBlock;
      }
    }
  }

  // Multiplies a bundle's rows with `keys`, and prefetches as many that are `wanted`.
  PAGEFOLD_INLINE static void score_keys(const Floats* query, const std::byte* const* keys,
                                         const std::byte* const* wanted, int64_t key_dim, float* target) {
    Floats sums[Rows * kWidth / 4][4] = {};  // [row][key] in fours
    for_each_chunk<kStep>(key_dim, [&](int64_t column, int left) PAGEFOLD_INLINE_LAMBDA {
      const int64_t offset = column * kItemSize<Format>;
      PAGEFOLD_UNROLL for (int pair = 0; pair < kWidth; pair += 2) {
        PAGEFOLD_UNROLL for (int j = 0; j < 2; ++j) prefetch_step(wanted[pair + j], offset);
        Floats operands[2 * Cache::kOperands];
        Cache::load_along(keys + pair, offset, min(left, kStep), operands);
        PAGEFOLD_UNROLL for (int step = 0; step < kStepOperands; ++step) {
          PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {
            const Floats row = in_register(query[step * Rows + i]);
            PAGEFOLD_UNROLL for (int j = 0, index = i * kWidth + pair; j < 2; ++j, ++index) {
              Floats& sum = sums[index / 4][index % 4];
              sum = Arithmetic::dot(sum, row, operands[j * Cache::kOperands + step]);
            }
          }
        }
      }
      query += kStepOperands * Rows;
    });
    PAGEFOLD_UNROLL for (const auto& four : sums) {
      float totals[4];
      write_totals(totals, four);
      PAGEFOLD_UNROLL for (int j = 0; j < 4; j += kWidth, target += kNarrowBlock) {
        __builtin_memcpy(target, totals + j, kWidth * sizeof(float));
      }
    }
  }

  // Adds the weighted values of `places`, which start at `v`, to every row's sums. Prefetches as many at `later`.
  // So many `Streams` have instructions of their own.
  template <int Streams>
  static void add_values(const Bundles& shared, Range places, Cursor v, Cursor later) {
    const Bundles bundles = shared;  // a copy, which stores cannot change
    const float* weights = bundles.scores + places.begin / kDepth;
    Floats* running = bundles.values;
    for (int kv_head = 0; kv_head < bundles.kv_heads; ++kv_head) {
      const Columns ahead = bundles.ahead(kv_head, v, later);
      for (int bundle = 0; bundle < bundles.per_head; ++bundle) {
        const auto add = [&]<int Vectors>(int64_t column, int left) PAGEFOLD_INLINE_LAMBDA {
          const int64_t offset = column * kItemSize<Format>;
          Floats sums[Rows][Vectors];
          bundles.begin_sums(sums, running + column / kLanes);
          sum_columns<Streams>(sums, weights, places.size(), left, {v.rows, kv_head * v.head_bytes + offset},
                               {ahead.rows, ahead.offset + offset});
          bundles.end_sums(sums, running + column / kLanes);
        };
        int64_t column = 0;
        for (; column + kWidth * kLanes <= bundles.value_dim; column += kWidth * kLanes) {
          add.template operator()<kWidth>(column, kBand);
        }
        for (; column < bundles.value_dim; column += kBand) {
          add.template operator()<2>(column, int(bundles.value_dim - column));
        }
        weights += Rows * kNarrowBlock;
        running += Rows * bundles.value_stride;
      }
    }
  }

  // Likewise for four places and a short bundle in floats, whose weights and addresses then stay in registers.
  // A KV head must have just one bundle, as it has wherever a pass takes four places.
  static void add_four_values(const Bundles& shared, Range places, Cursor v, Cursor later) {
    const Bundles bundles = shared;
    const float* scores = bundles.scores + places.begin;
    Floats* running = bundles.values;
    for (int kv_head = 0; kv_head < bundles.kv_heads; ++kv_head) {
      const Columns ahead = bundles.ahead(kv_head, v, later);
      const std::byte *values[4], *wanted[4];
      PAGEFOLD_UNROLL for (int j = 0; j < 4; ++j) {
        values[j] = v.rows[j] + kv_head * v.head_bytes;
        wanted[j] = ahead.rows[j] + ahead.offset;
      }
      Floats weights[Rows][4];
      for_each_sum(weights, [&](Floats& weight, int i, int j) { weight = splat(scores[i * kNarrowBlock + j]); });
      for_each_chunk<kStep>(int64_t{bundles.value_dim}, [&](int64_t column, int left) PAGEFOLD_INLINE_LAMBDA {
        const int64_t offset = column * kItemSize<Format>;
        Floats sums[Rows][kStepOperands], *const own = running + std::uint64_t(column) / kLanes;
        bundles.begin_sums(sums, own);
        PAGEFOLD_UNROLL for (int j = 0; j < 4; ++j) {
          prefetch_step(wanted[j], offset);
          Floats operands[2];
          Cache::load_across(values + j, offset, min(left, kStep), operands);
          for_each_sum(sums, [&](Floats& sum, int i, int m) { sum = multiply_add(weights[i][j], operands[m], sum); });
        }
        bundles.end_sums(sums, own);
      });
      scores += Rows * kNarrowBlock;
      running += Rows * bundles.value_stride;
    }
  }

 private:
  using Cache = Band<Arithmetic, Format>;
  static constexpr int kDepth = Arithmetic::kDepth, kBandBytes = kBand * kItemSize<Format>;
  static constexpr int kWidth = Rows > kShortRows ? 2 : 4;
  // The columns that a loop takes from a stream before it turns to the next: a band, but no more than a cache line.
  static constexpr int kStep = kBandBytes > kCacheLine ? kLanes : kBand, kStepOperands = kStep / kLanes / kDepth;

  PAGEFOLD_INLINE static void prefetch_step(const std::byte* row, int64_t offset) {
    if (kBandBytes >= kCacheLine || offset % kCacheLine == 0) prefetch<kIntoL1>(row + offset);
  }

  template <int Bytes>
  PAGEFOLD_INLINE static void prefetch_lines(const std::byte* row) {
    PAGEFOLD_UNROLL for (int line = 0; line < Bytes; line += kCacheLine) prefetch<kIntoL1>(row + line);
  }

  template <int Streams, int Vectors>
  PAGEFOLD_INLINE static void sum_columns(Floats (&sums)[Rows][Vectors], const float* weights, int count, int left,
                                          Columns v, Columns later) {
    const std::byte* const* const end = v.rows + count;
    do {
      PAGEFOLD_UNROLL for (int stream = 0; stream < Streams; stream += kDepth) {
        Floats operands[Vectors];
        PAGEFOLD_UNROLL for (int j = 0; j < Vectors; j += 2) {
          Cache::load_across(v.rows, v.offset + j / 2 * kBandBytes, left, operands + j);
        }
        PAGEFOLD_UNROLL for (int j = 0; j < kDepth; ++j) {
          prefetch_lines<Vectors / 2 * kBandBytes>(*later.rows++ + later.offset);
        }
        PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {
          const Floats weight = splat(weights[i * kNarrowBlock]);
          PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) {
            sums[i][j] = Arithmetic::dot(sums[i][j], weight, operands[j]);
          }
        }
        ++weights;
        v.rows += kDepth;
      }
    } while (v.rows != end);
  }
};

}  // namespace pagefold::PAGEFOLD_ISA
