// The inner loops of the narrow kernel for codes that are dear to widen, where arithmetic is the bound. They take a
// block one KV head at a time: its codes are widened into L1, and then serve each bundle from there. Meanwhile the next
// codes come into L2, in the order of memory.
#pragma once

#include "narrow_products.h"

namespace pagefold::PAGEFOLD_ISA {

// The codes of one side of a block.
struct Codes : Cursor {
  int row_bytes;
};

// One side of a block, and what to prefetch beside it.
struct BlockSide {
  int columns;
  Codes codes;
  Cursor scales;
  Codes later;                        // the next that these loops take
  const std::byte* const* following;  // the next rows that the kernel reads
};

// Prefetches four rows at a time. Those of `later` go into L2 as `NarrowProducts` reads them, through all KV heads.
class BlockLookahead {
 public:
  static constexpr int kStreams = 4, kStepsPerHead = kNarrowBlock / kStreams;

  BlockLookahead(Codes later, int kv_heads)
      : later_(later), later_end_(later.rows + kNarrowBlock), kv_heads_(kv_heads) {}

  // These go into L1. Measured on Zen 3, that takes 5% off a decode over e4m3, whose widening waits for them.
  void want_soon(Columns head, int bytes) { soon_ = head, soon_end_ = head.rows + kNarrowBlock, soon_bytes_ = bytes; }

  PAGEFOLD_INLINE void advance() {
    if (soon_.rows != soon_end_) {
      fetch<kIntoL1>(soon_, soon_bytes_);
      soon_.rows += kStreams;
    }
    if (later_.rows != later_end_) {
      fetch<kIntoL2>({later_.rows, kv_head_ * later_.head_bytes}, later_.row_bytes);
      if (++kv_head_ == kv_heads_) kv_head_ = 0, later_.rows += kStreams;
    }
  }

  // For a task's first codes.
  void finish() {
    while (later_.rows != later_end_) advance();
  }

 private:
  template <int Level>
  PAGEFOLD_INLINE static void fetch(Columns from, int bytes) {
    const int64_t end = from.offset + bytes;
    do {
      PAGEFOLD_UNROLL for (int i = 0; i < kStreams; ++i) prefetch<Level>(from.rows[i] + from.offset);
    } while ((from.offset += kCacheLine) < end);
  }

  Codes later_;
  Columns soon_{};
  const std::byte *const *later_end_, *const *soon_end_ = nullptr;
  int kv_heads_, kv_head_ = 0, soon_bytes_ = 0;
};

// What codes become: a format whose bands are quick to load, and have their columns in the same order.
template <class Format>
struct Widened {
  using To = Fp16;
  PAGEFOLD_INLINE static auto widen(TwiceBytes codes) { return Format::as_fp16(codes); }
};

template <>
struct Widened<Int8> {
  using To = Int8;
  PAGEFOLD_INLINE static auto widen(TwiceBytes codes) { return codes; }
};

template <>
struct Widened<Nvfp4> {
  using To = Bf16;
};

// Room for one KV head of a block, in 16 bits.
struct WidenedRows {
  std::byte* rows[kNarrowBlock];
};

// Returns the rows of a KV head in whole bands, with zeros past their end: in `room`, or where they lie.
template <class Format>
Columns widen_head(const BlockSide& side, int kv_head, const WidenedRows& room) {
  using To = typename Widened<Format>::To;
  const Columns codes{side.codes.rows, kv_head * side.codes.head_bytes};
  const Columns scales{side.scales.rows, kv_head * side.scales.head_bytes};
  if (__is_same(Format, To) && side.columns % kBand == 0) return codes;
  constexpr int kStep = __is_same(Format, Nvfp4) ? 2 * Nvfp4::kGroup : kBand;
  const auto widen = [&]<int Steps>(int64_t first, int left) PAGEFOLD_INLINE_LAMBDA {
    for (int place = 0; place < kNarrowBlock; ++place) {
      const std::byte* const row = codes.rows[place] + codes.offset;
      std::byte* const target = room.rows[place] + first * kItemSize<To>;
      if constexpr (__is_same(Format, Nvfp4)) {
        const std::byte* const own = scales.rows[place] + scales.offset + first / Nvfp4::kGroup;
        PAGEFOLD_UNROLL for (int at = 0; at < Steps * kStep; at += kStep) {
          auto* const vectors = reinterpret_cast<Floats*>(target) + at / kBand;
          nvfp4_to_bf16(row + first / 2 + at / 2, own + at / Nvfp4::kGroup, left, vectors);
        }
      } else {
        PAGEFOLD_UNROLL for (int at = 0; at < Steps * kStep; at += kStep) {
          write(target + at * kItemSize<To>, Widened<Format>::widen(read<TwiceBytes>(row + first + at, left)));
        }
      }
    }
  };
  const int64_t columns = side.columns;
  int64_t column = 0;
  for (; column + 4 * kStep <= columns; column += 4 * kStep) widen.template operator()<4>(column, kStep);
  for (; column + kStep <= columns; column += kStep) widen.template operator()<1>(column, kStep);
  if (column < columns) widen.template operator()<1>(column, int(columns - column));
  return {room.rows, 0};
}

// For one bundle, and the rows of its KV head. Sums have their terms in the order of `NarrowProducts`.
template <class Format, int Rows>
class HeadProducts {
 public:
  static void score(const Bundles& bundles, int bundle, Columns k, BlockLookahead& shared) {
    BlockLookahead later = shared;
    const Floats* const queries = bundles.queries + bundle * Rows * bundles.key_steps;
    const Floats* const end = queries + Rows * bundles.key_steps;
    // Adding up lanes is one long chain, which would hold up the next keys' products.
    Floats products[Rows * kNarrowBlock / 4][4];  // [row][place] in fours
    for (int place = 0; place < kNarrowBlock; place += kWidth) {
      if (place % BlockLookahead::kStreams == 0) later.advance();
      const std::byte* keys[kWidth];
      PAGEFOLD_UNROLL for (int j = 0; j < kWidth; ++j) keys[j] = k.rows[place + j];
      Floats sums[Rows][kWidth] = {};
      int64_t offset = k.offset;
      const Floats* query = queries;
      do {
        PAGEFOLD_UNROLL for (int pair = 0; pair < kWidth; pair += 2) {
          Floats operands[4];
          Cache::load_along(keys + pair, offset, kBand, operands);
          PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {  // with the steps outermost, GCC spills a sum
            PAGEFOLD_UNROLL for (int step = 0; step < 2; ++step) {
              const Floats row = in_register(query[step * Rows + i]);
              PAGEFOLD_UNROLL for (int j = 0; j < 2; ++j) {
                sums[i][pair + j] = multiply_add(row, operands[2 * j + step], sums[i][pair + j]);
              }
            }
          }
        }
        offset += kBandBytes;
      } while ((query += 2 * Rows) != end);
      Floats* const target = reinterpret_cast<Floats*>(products) + place;
      for_each_sum(sums, [&](Floats& sum, int i, int j) { target[i * kNarrowBlock + j] = sum; });
    }
    float* target = bundles.scores + bundle * Rows * kNarrowBlock;
    for (const auto& four : products) write_totals(target, four), target += 4;
    shared = later;
  }

  static void add_values(const Bundles& given, int bundle, Columns v, BlockLookahead& shared) {
    const Bundles bundles = given;  // copies, which stores cannot change
    BlockLookahead later = shared;
    const int steps_per_band = ceil_div(2 * BlockLookahead::kStepsPerHead, bundles.value_stride);
    const float* const weights = bundles.scores + bundle * Rows * kNarrowBlock;
    Floats* const running = bundles.values + bundle * Rows * bundles.value_stride;
    for (int vector = 0; vector < bundles.value_stride; vector += 2, v.offset += kBandBytes) {
      for (int step = 0; step < steps_per_band; ++step) later.advance();
      Floats sums[Rows][2];
      bundles.begin_sums(sums, running + vector);
      for (int64_t first = 0; first < kNarrowBlock; first += 4) {
        PAGEFOLD_UNROLL for (int turn = 0; turn < 4; ++turn) {
          Floats operands[2];
          Cache::load_across(v.rows + first + turn, v.offset, kBand, operands);
          PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {
            const Floats weight = splat(weights[i * kNarrowBlock + first + turn]);
            PAGEFOLD_UNROLL for (int j = 0; j < 2; ++j) sums[i][j] = multiply_add(weight, operands[j], sums[i][j]);
          }
        }
      }
      bundles.end_sums(sums, running + vector);
    }
    shared = later;
  }

 private:
  using Cache = Band<Fp32Arithmetic, Format>;
  static constexpr int kBandBytes = kBand * kItemSize<Format>, kWidth = Rows > kShortRows ? 2 : 4;
};

// Those loops for one format and size of bundle.
struct HeadLoops {
  using Products = void (*)(const Bundles&, int bundle, Columns, BlockLookahead&);

  Columns (*widen)(const BlockSide&, int kv_head, const WidenedRows&);
  Products score, add_values;

  template <class Format, int Rows>
  static HeadLoops of() {
    using Own = HeadProducts<typename Widened<Format>::To, Rows>;
    return {widen_head<Format>, Own::score, Own::add_values};
  }

  // Runs `score` or `add_values` on a block.
  void run(Products products, const Bundles& bundles, const BlockSide& side, const WidenedRows& room) const {
    BlockLookahead later(side.later, bundles.kv_heads);
    for (int kv_head = 0, bundle = 0; kv_head < bundles.kv_heads; ++kv_head) {
      const Columns next_head{side.codes.rows, (kv_head + 1) * side.codes.head_bytes};
      later.want_soon(kv_head + 1 < bundles.kv_heads ? next_head : Columns{side.following, 0}, side.codes.row_bytes);
      const Columns rows = widen(side, kv_head, room);
      for (const int end = bundle + bundles.per_head; bundle < end; ++bundle) products(bundles, bundle, rows, later);
    }
  }
};

}  // namespace pagefold::PAGEFOLD_ISA
