// The inner loops of the narrow kernel for a latent cache, where many rows share one wide head and arithmetic is the
// bound. A block comes from memory once, and then serves each bundle's scores and values from L1 and L2.
#pragma once

#include "lookahead.h"
#include "narrow_products.h"

namespace pagefold::PAGEFOLD_ISA {

// With two keys, or two vectors of values, the sums of this many rows fill half the registers.
constexpr int kLatentRows = kRegisters / 4;
// The loops take this many columns at a time.
constexpr int kSpan = 2 * kLanes;

// Rows are prefetched in pieces, since a burst of a whole row's lines would stall the products. This is a
// whole fraction of DeepSeek's latent in each format, and measured 3 to 7% faster than pieces of 3 or 8 lines.
constexpr int kLatentPiece = 9 * kCacheLine;
using LatentLookahead = Lookahead<kNarrowBlock * ceil_div(4 * kMaxKeyDim, kLatentPiece)>;

template <class Arithmetic, class Format, int Rows>
class LatentProducts {
 public:
  // Puts the columns of every query into the order of `load_span`.
  static void arrange_queries(const Bundles& bundles) {
    if constexpr (kEvenThenOdd) {
      for (int span = 0; span < bundles.per_head * bundles.key_steps / 2; ++span) {
        for (Floats *row = bundles.queries + span * 2 * Rows, *const end = row + Rows; row < end; ++row) {
          const Floats low = row[0], high = row[Rows];
          row[0] = shuffle<[](int lane) { return 2 * lane; }>(low, high);
          row[Rows] = shuffle<[](int lane) { return 2 * lane + 1; }>(low, high);
        }
      }
    }
  }

  // How often `score` and `add_values` advance the lookahead for one block.
  static int advances(const Bundles& bundles) {
    return bundles.per_head * (kNarrowBlock / 2 + ceil_div(bundles.value_dim, kSpan));
  }

  // Multiplies every row with a block's `latents`. A bundle's queries stay in L1 while the latents pass.
  [[gnu::noinline]] static void score(const Bundles& shared, const std::byte* const* latents, LatentLookahead& later) {
    const Bundles bundles = shared;  // a copy, which stores cannot change
    for (int bundle = 0; bundle < bundles.per_head; ++bundle) {
      for (int place = 0; place < kNarrowBlock; place += 2) {
        later.advance();
        const std::byte* const keys[] = {latents[place], latents[place + 1]};
        const Floats* query = bundles.queries + bundle * Rows * bundles.key_steps;
        Floats sums[Rows / 2][4] = {};  // [pair of rows][row, key]
        for_each_chunk<kSpan>(int64_t{bundles.key_dim}, [&](int64_t column, int left) PAGEFOLD_INLINE_LAMBDA {
          Floats operands[2][kOperands];
          PAGEFOLD_UNROLL for (int j = 0; j < 2; ++j) load_span(keys[j] + column * kItem, left, operands[j]);
          PAGEFOLD_UNROLL for (int step = 0; step < kOperands; ++step, query += Rows) {
            PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {
              const Floats row = in_register(query[i]);
              PAGEFOLD_UNROLL for (int j = 0; j < 2; ++j) {
                Floats& sum = sums[i / 2][i % 2 * 2 + j];
                sum = Arithmetic::dot(sum, row, operands[j][step]);
              }
            }
          }
        });
        float* target = bundles.scores + bundle * Rows * kNarrowBlock + place;
        PAGEFOLD_UNROLL for (int i = 0; i < Rows / 2; ++i, target += 2 * kNarrowBlock) {
          float totals[4];
          write_totals(totals, sums[i]);
          __builtin_memcpy(target, totals, 2 * sizeof(float));
          __builtin_memcpy(target + kNarrowBlock, totals + 2, 2 * sizeof(float));
        }
      }
    }
  }

  // Adds the weighted values of a block to every row's sums. Its columns stay in L1 while the bundles pass.
  [[gnu::noinline]] static void add_values(const Bundles& shared, const std::byte* const* latents,
                                           LatentLookahead& later) {
    const Bundles bundles = shared;
    for_each_chunk<kSpan>(int64_t{bundles.value_dim}, [&](int64_t column, int left) PAGEFOLD_INLINE_LAMBDA {
      for (int bundle = 0; bundle < bundles.per_head; ++bundle) {
        later.advance();
        const float* weights = bundles.scores + bundle * Rows * kNarrowBlock;
        Floats sums[Rows][2] = {};  // summed apart first, so that rounding errors do not grow with each key
        for (int place = 0; place < kNarrowBlock; place += kDepth, ++weights) {
          Floats operands[2];
          if constexpr (kDepth == 1) {
            load_span(latents[place] + column * kItem, left, operands);
          } else {
            Arithmetic::template load_across<Format>(latents + place, column * kItem, 0, left, operands);
          }
          PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {
            const Floats weight = splat(weights[i * kNarrowBlock]);
            PAGEFOLD_UNROLL for (int j = 0; j < 2; ++j) sums[i][j] = Arithmetic::dot(sums[i][j], weight, operands[j]);
          }
        }
        Floats* running = bundles.values + bundle * Rows * bundles.value_stride + column / kLanes;
        PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i, running += bundles.value_stride) {
          const auto [first, second] = sums[i];
          constexpr auto zip = [](int lane) { return lane / 2 + lane % 2 * kLanes; };
          constexpr auto zip_high = [](int lane) { return lane / 2 + lane % 2 * kLanes + kLanes / 2; };
          running[0] += kEvenThenOdd ? shuffle<zip>(first, second) : first;
          running[1] += kEvenThenOdd ? shuffle<zip_high>(first, second) : second;
        }
      }
    });
  }

 private:
  static constexpr int kDepth = Arithmetic::kDepth, kOperands = 2 / kDepth, kItem = kItemSize<Format>;
  // A bf16 is the top half of a float, so a shift and a mask widen a span, for half the cost of keeping its order.
  static constexpr bool kEvenThenOdd = kDepth == 1 && __is_same(Format, Bf16);

  // The `kOperands` operands of the span at `row`, which has `left` more columns.
  PAGEFOLD_INLINE static void load_span(const std::byte* row, int left, Floats* operands) {
    if constexpr (kEvenThenOdd) {
      const Words pairs = read<Words>(row, left * kItem);
      operands[0] = Floats(pairs << 16);
      operands[1] = Floats(pairs & 0xffff0000);
    } else {
      operands[0] = Arithmetic::template load_along<Format>(row, 0, left);
      if constexpr (kOperands == 2) operands[1] = left > kLanes ? load<Format>(row, kLanes, left - kLanes) : Floats{};
    }
  }
};

}  // namespace pagefold::PAGEFOLD_ISA
