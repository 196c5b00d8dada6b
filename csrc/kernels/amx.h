// Products on Intel's matrix unit.
//
// A tile register holds 16 vectors. An instruction adds `a[item][step] * b[step][lane]` to `c[item][lane]` over 16
// steps of bf16 pairs, which is the layout of a panel as it is. It sums them apart and adds once, so a running sum may
// stay in `c`.
#pragma once

#include "band.h"

namespace pagefold::PAGEFOLD_ISA {

constexpr int kAmxVectors = 2;  // of a panel

constexpr int kAmxSpeedup = 5;  // over products in vectors, as measured with the softmax

// Keys come in groups of this many. A product has as many items, and each of its rounds sums over as many numbers.
constexpr int kSquare = 32;

// One round's `a[item]` or `b[step][vector]`.
struct Square {
  Floats operands[kSquare];
};

// The groups of the block at `base` that hold `keys`.
PAGEFOLD_INLINE Range groups_of(int32_t base, Range keys) {
  return {(keys.begin - base) / kSquare, ceil_div(keys.end - base, kSquare)};
}

// The `a` of scores: `kSquare` columns of a group's keys, which have `left` more.
template <class Format>
PAGEFOLD_INLINE void copy_keys(const std::byte* const* rows, int64_t offset, int column, int left, Square& target) {
  offset += column * kItemSize<Format>;
  PAGEFOLD_UNROLL for (int key = 0; key < kSquare; key += 2) {
    Band<Bf16Arithmetic, Format>::load_along(rows + key, offset, left, target.operands + key);
  }
}

PAGEFOLD_INLINE constexpr int zipped_column(int vector, int lane) { return lane / 4 * 8 + vector * 4 + lane % 4; }

// Pairs up `kSquare` columns of two rows. That is cheapest within each quarter of a vector, so see `zipped_column`.
template <class Format>
PAGEFOLD_INLINE void zip_values(const std::byte* const* rows, int64_t offset, int column, int left, Floats& first,
                                Floats& second) {
  if constexpr (kIsFp8<Format>) {
    constexpr auto code_of = [](int vector, int i) { return zipped_column(vector, i / 2) + i % 2 * kSquare; };
    Floats both[2];
    look_up_fp8<Format, code_of>(rows, offset + column, left, both);
    first = both[0], second = both[1];
  } else {
    const auto even = __m512i(in_register(Bf16Arithmetic::load_along<Format>(rows[0] + offset, column, left)));
    const auto odd = __m512i(in_register(Bf16Arithmetic::load_along<Format>(rows[1] + offset, column, left)));
    first = Floats(_mm512_unpacklo_epi16(even, odd));
    second = Floats(_mm512_unpackhi_epi16(even, odd));
  }
}

// As `to_zipped_bf16` in half the time, but ties round up, and a NaN may be lost: the sum of the weights keeps it.
PAGEFOLD_INLINE Floats zip_weights(Floats even, Floats odd) {
  const auto top_halves = __m512i(lane_numbers() % 4 * 0x0404 + 0x0302);
  const auto low = __m512i(Words(even) + 0x8000), high = __m512i(Words(odd) + 0x8000);
  return Floats(_mm512_mask_shuffle_epi8(high, 0x3333333333333333, low, top_halves));
}

// Tile registers are usable while one lives.
class TileRegisters {
 public:
  TileRegisters() { _tile_loadconfig(&kShapes); }
  ~TileRegisters() { _tile_release(); }

 private:
  struct alignas(64) Shapes {
    std::uint8_t palette, first_row, reserved[14];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };
  static constexpr Shapes kShapes{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

// GCC does not know that tile loads and stores touch memory.
PAGEFOLD_INLINE void tile_fence() { asm volatile("" ::: "memory"); }

// The operand that is read once, and should not displace the other from L1.
enum class Streamed { neither, a, b };

// A round's `a` where it lies: two halves of the items, each `stride` bytes apart.
struct Items {
  const void *upper, *lower;
  long stride;
};

// Sums `c[item][vector]` for one or two `Halves` of a square's items, and one or two `Vectors`. Registers 0 to 3 hold
// `c`, 4 and 5 `a`, and 6 and 7 `b`.
template <int Halves, int Vectors>
class TileSums {
 public:
  PAGEFOLD_INLINE static void clear() {
    _tile_zero(0);
    if (kRight) _tile_zero(1);
    if (kLower) _tile_zero(2);
    if (kLower && kRight) _tile_zero(3);
  }

  PAGEFOLD_INLINE static void load(const Floats* c) {
    tile_fence();
    _tile_loadd(0, c, kBytes);
    if (kRight) _tile_loadd(1, c + 1, kBytes);
    if (kLower) _tile_loadd(2, c + kHalf, kBytes);
    if (kLower && kRight) _tile_loadd(3, c + kHalf + 1, kBytes);
  }

  PAGEFOLD_INLINE static void store(Floats* c) {
    tile_fence();
    _tile_stored(0, c, kBytes);
    if (kRight) _tile_stored(1, c + 1, kBytes);
    if (kLower) _tile_stored(2, c + kHalf, kBytes);
    if (kLower && kRight) _tile_stored(3, c + kHalf + 1, kBytes);
    tile_fence();
  }

  // Adds a round. Calls `meanwhile()` four times, for vector work to run beside the products.
  template <Streamed Once, class Meanwhile>
  PAGEFOLD_INLINE static void add(const Floats* a, const Floats* b, Meanwhile meanwhile) {
    add<Once>(Items{a, a + kLanes, sizeof(Floats)}, b, meanwhile);
  }

  template <Streamed Once, class Meanwhile>
  PAGEFOLD_INLINE static void add(Items a, const Floats* b, Meanwhile meanwhile) {
#define PAGEFOLD_LOAD_TILE(tile, side, source, bytes) \
  if (Once == Streamed::side) {                       \
    _tile_stream_loadd(tile, source, bytes);          \
  } else {                                            \
    _tile_loadd(tile, source, bytes);                 \
  }
    tile_fence();
    PAGEFOLD_LOAD_TILE(4, a, a.upper, a.stride)
    PAGEFOLD_LOAD_TILE(6, b, b, kBytes)
    _tile_dpbf16ps(0, 4, 6);
    meanwhile();
    if (kRight) {
      PAGEFOLD_LOAD_TILE(7, b, b + 1, kBytes)
      _tile_dpbf16ps(1, 4, 7);
    }
    meanwhile();
    if (kLower) {
      PAGEFOLD_LOAD_TILE(5, a, a.lower, a.stride)
      _tile_dpbf16ps(2, 5, 6);
    }
    meanwhile();
    if (kLower && kRight) _tile_dpbf16ps(3, 5, 7);
    meanwhile();
    tile_fence();
#undef PAGEFOLD_LOAD_TILE
  }

 private:
  static constexpr bool kLower = Halves == 2, kRight = Vectors == 2;
  static constexpr long kBytes = Vectors * sizeof(Floats), kHalf = kLanes * Vectors;
};

}  // namespace pagefold::PAGEFOLD_ISA
