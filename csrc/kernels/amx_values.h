// For up to eight rows, tiles multiply bf16 values where they lie. A product sums over pairs, which there are two
// columns of one key. So each row takes two rows of a tile: with weights (w, 0) for its even columns, and (0, w) for
// its odd ones.
#pragma once

#include "amx.h"
#include "amx_lookahead.h"
#include "softmax.h"
#include "wide_products.h"

namespace pagefold::PAGEFOLD_ISA {

// Whether tiles can load the rows of some groups: those of each half group have one and the same stride.
inline bool are_evenly_spaced(const std::byte* const* rows, Range groups) {
  const auto address = [&](int place) { return reinterpret_cast<std::uintptr_t>(rows[place]); };
  const int first = groups.begin * kSquare;
  for (int place = first; place < groups.end * kSquare; ++place) {
    if (place % kLanes && address(place) - address(place - 1) != address(first + 1) - address(first)) return false;
  }
  return true;
}

// One KV head's values in a block. Sums are [square of columns][row][even, odd], in the first half of a `Square`.
struct UnzippedValues {
  static constexpr int kRows = kLanes / 2, kSquares = 4;  // the most rows, and the squares that are summed at a time
  static constexpr int kSpareSquares = kSquares / 2;

  const std::byte* const* rows;
  int64_t offset;
  Square* spare;  // [kSpareSquares] for copies, or null if the rows are evenly spaced

  // Where rows are seldom evenly spaced, zipping them costs no more than copying.
  static bool suit(const Attention& call, int64_t rows) {
    const Pool& pool = call.pool;
    const bool in_squares = pool.v_dtype == Dtype::bf16 && pool.value_dim % kSquare == 0;
    return rows <= kRows && in_squares && pool.extent.page_size >= kLanes && !call.selects && !call.mass;
  }

  // Turns a group's `scores[key]` into `weights[half of the keys][row][even, odd]`, and returns their sums.
  PAGEFOLD_INLINE static Floats weigh(const Floats* scores, Floats row_max, Square& weights, Trickle& lookahead) {
    constexpr auto low_halves = [](int lane) { return lane % kRows + lane / kRows * kLanes; };
    const Floats maxes = shuffle<low_halves>(row_max, row_max);
    Floats square[kLanes], sum{};
    lookahead.advance();
    PAGEFOLD_UNROLL for (int key = 0; key < kLanes; ++key) {
      sum += square[key] = rough_exp2(shuffle<low_halves>(scores[key], scores[kLanes + key]) - maxes);
    }
    lookahead.advance();
    transpose(square);
    lookahead.advance();
    PAGEFOLD_UNROLL for (int i = 0; i < kLanes; ++i) {
      const Words rounded = Words(square[i]) + 0x8000;  // as in `zip_weights`
      weights.operands[2 * i] = Floats(rounded >> 16);
      weights.operands[2 * i + 1] = Floats(rounded & 0xffff0000);
    }
    return sum + shuffle<[](int lane) { return lane ^ kRows; }>(sum, sum);
  }

  // Adds the `taken` groups to `sums`, or unless these `have_begun`, writes them. `weights` is by group.
  [[gnu::noinline]] void add_to(Square* sums, int squares, bool have_begun, const Square* weights, Range taken,
                                Trickle& shared) const {
    constexpr long kBytes = sizeof(Floats);
    Trickle lookahead = shared;
    for_each_group<kSquares>({0, squares}, [&]<int Count>(int first) PAGEFOLD_INLINE_LAMBDA {
// Registers 0 to 3 hold sums, 4 weights, and 6 and 7 values in turn.
#define PAGEFOLD_EACH_SQUARE(step) step(0, 6) if (Count > 1) { step(1, 7) } if (Count > 2) { step(2, 6) step(3, 7) }
#define PAGEFOLD_BEGIN(i, _) if (have_begun) { _tile_loadd(i, sums + first + i, kBytes); } else { _tile_zero(i); }
#define PAGEFOLD_ADD(i, b) lookahead.advance(); _tile_loadd(b, v + i * kBytes, stride); _tile_dpbf16ps(i, 4, b);
#define PAGEFOLD_END(i, _) _tile_stored(i, sums + first + i, kBytes);
      tile_fence();
      PAGEFOLD_EACH_SQUARE(PAGEFOLD_BEGIN)
      for (int half = 2 * taken.begin; half < 2 * taken.end; ++half) {
        const auto [v, stride] = find(rows + half * kLanes, offset + first * kBytes, Count);
        tile_fence();
        _tile_loadd(4, weights[half / 2].operands + half % 2 * kLanes, kBytes);
        PAGEFOLD_EACH_SQUARE(PAGEFOLD_ADD)
        tile_fence();
      }
      PAGEFOLD_EACH_SQUARE(PAGEFOLD_END)
      tile_fence();
#undef PAGEFOLD_EACH_SQUARE
#undef PAGEFOLD_BEGIN
#undef PAGEFOLD_ADD
#undef PAGEFOLD_END
    });
    shared = lookahead;
  }

 private:
  struct Strided {
    const std::byte* first;
    long stride;
  };

  // Some `squares` of half a group's `own` rows, from the byte `at` on.
  PAGEFOLD_INLINE Strided find(const std::byte* const* own, int64_t at, int squares) const {
    if (!spare) return {own[0] + at, own[1] - own[0]};
    auto* const copy = reinterpret_cast<std::byte*>(spare);
    const long bytes = squares * sizeof(Floats);
    for (int key = 0; key < kLanes; ++key) __builtin_memcpy(copy + key * bytes, own[key] + at, bytes);
    return {copy, bytes};
  }
};

}  // namespace pagefold::PAGEFOLD_ISA
