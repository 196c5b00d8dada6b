// The inner loops of the narrow kernel for a latent cache, where many rows share one wide head and arithmetic is the
// bound. A block comes from memory once, and then serves each bundle's scores and values from L1 and L2.
#pragma once

#include "lookahead.h"
#include "narrow_products.h"

namespace pagefold::PAGEFOLD_ISA {

// Rows are prefetched a few lines at a time, since a burst of a whole row's lines would stall the products. This is a
// whole fraction of DeepSeek's latent in each format, and measured 3 to 7% faster than fetches of 3 or 8 lines.
constexpr int kLatentFetch = 9 * kCacheLine;
using LatentLookahead = Lookahead<kNarrowBlock * ceil_div(4 * kMaxKeyDim, kLatentFetch)>;

template <class Arithmetic, class Format, int Rows>
class LatentProducts {
 public:
  // How often `score` and `add_values` advance the lookahead for one block.
  static int advances(const Bundles& bundles) {
    return bundles.per_head * (kNarrowBlock / 2 + ceil_div(bundles.value_dim, kBand));
  }

  // Multiplies every row with a block's `latents`. A bundle's queries stay in L1 while the latents pass.
  [[gnu::noinline]] static void score(const Bundles& shared, const std::byte* const* latents, LatentLookahead& later) {
    const Bundles bundles = shared;  // a copy, which stores cannot change
    for (int bundle = 0; bundle < bundles.per_head; ++bundle) {
      const Floats* const queries = bundles.queries + bundle * Rows * bundles.key_steps;
      float* const target = bundles.scores + bundle * Rows * kNarrowBlock;
      for (int place = 0; place < kNarrowBlock; place += 2) {
        later.advance();
        const std::byte* const keys[] = {latents[place], latents[place + 1]};
        const int next = (place + 2) % kNarrowBlock;
        const std::byte* const wanted[] = {latents[next], latents[next + 1]};  // from L2
        NarrowProducts<Arithmetic, Format, Rows>::score_keys(queries, keys, wanted, bundles.key_dim, target + place);
      }
    }
  }

  // Adds the weighted values of a block to every row's sums. Its columns stay in L1 while the bundles pass.
  [[gnu::noinline]] static void add_values(const Bundles& shared, const std::byte* const* latents,
                                           LatentLookahead& later) {
    const Bundles bundles = shared;
    for_each_chunk<kBand>(int64_t{bundles.value_dim}, [&](int64_t column, int left) PAGEFOLD_INLINE_LAMBDA {
      for (int bundle = 0; bundle < bundles.per_head; ++bundle) {
        later.advance();
        const float* weights = bundles.scores + bundle * Rows * kNarrowBlock;
        Floats* const running = bundles.values + bundle * Rows * bundles.value_stride + column / kLanes;
        Floats sums[Rows][2];
        bundles.begin_sums(sums, running);
        for (int place = 0; place < kNarrowBlock; place += kDepth, ++weights) {
          Floats operands[2];
          Cache::load_across(latents + place, column * kItem, left, operands);
          PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {
            const Floats weight = splat(weights[i * kNarrowBlock]);
            PAGEFOLD_UNROLL for (int j = 0; j < 2; ++j) sums[i][j] = Arithmetic::dot(sums[i][j], weight, operands[j]);
          }
        }
        bundles.end_sums(sums, running);
      }
    });
  }

 private:
  using Cache = Band<Arithmetic, Format>;
  static constexpr int kDepth = Arithmetic::kDepth, kItem = kItemSize<Format>;
};

}  // namespace pagefold::PAGEFOLD_ISA
