// The ways to multiply. Each lane of an operand holds `kDepth` numbers, whose products `dot` adds to one float.
// Operands have the type `Floats` whatever their bits mean.
#pragma once

#include "formats.h"

namespace pagefold::PAGEFOLD_ISA {

template <int Outer, int Inner, class Visit>
PAGEFOLD_INLINE void for_each_sum(Floats (&sums)[Outer][Inner], Visit visit) {
  PAGEFOLD_UNROLL for (int i = 0; i < Outer; ++i) {
    PAGEFOLD_UNROLL for (int j = 0; j < Inner; ++j) visit(sums[i][j], i, j);
  }
}

struct Fp32Arithmetic {
  static constexpr int kDepth = 1;

  PAGEFOLD_INLINE static Floats dot(Floats sum, Floats a, Floats b) { return multiply_add(a, b, sum); }
  PAGEFOLD_INLINE static Floats scale(Floats operand, float power_of_two) { return operand * power_of_two; }

  // An operand for sums along a row: lanes take its elements in order.
  template <class Format>
  PAGEFOLD_INLINE static Floats load_along(const std::byte* row, int column, int left) {
    return load<Format>(row, column, left);
  }

  // Operands for sums across `kDepth` rows: each lane takes one column of them all.
  template <class Format>
  PAGEFOLD_INLINE static void load_across(const std::byte* const* rows, int64_t offset, int column, int left,
                                          Floats* operands) {
    operands[0] = load<Format>(rows[0] + offset, column, left);
  }

  // The same two, from `kDepth` vectors of floats.
  PAGEFOLD_INLINE static Floats pack_along(const Floats* x) { return x[0]; }
  PAGEFOLD_INLINE static Floats pack_across(const Floats* x) { return x[0]; }
};

#ifdef PAGEFOLD_BF16_DOT

// Twice the products per instruction. Exact for bf16 queries with a bf16 or FP8 cache, but for rounding the weights.
struct Bf16Arithmetic {
  static constexpr int kDepth = 2;

  PAGEFOLD_INLINE static Floats dot(Floats sum, Floats a, Floats b) { return dot_bf16(sum, a, b); }

  PAGEFOLD_INLINE static Floats scale(Floats operand, float power_of_two) {
    const Floats low = Floats(Words(operand) << 16), high = Floats(Words(operand) & 0xffff0000);
    return Floats(Words(low * power_of_two) >> 16 | (Words(high * power_of_two) & 0xffff0000));
  }

  template <class Format>
  PAGEFOLD_INLINE static Floats load_along(const std::byte* row, int column, int left) {
    if constexpr (__is_same(Format, Bf16)) return read<Floats>(row + 2 * column, 2 * left);
    Floats halves[2];
    load_two<Format>(row + column * kItemSize<Format>, left, halves);
    return pack_along(halves);
  }

  template <class Format>
  PAGEFOLD_INLINE static void load_across(const std::byte* const* rows, int64_t offset, int column, int left,
                                          Floats* operands) {
    const Floats first = load_along<Format>(rows[0] + offset, column, left);
    zip_bf16(first, load_along<Format>(rows[1] + offset, column, left), operands);
  }

  PAGEFOLD_INLINE static Floats pack_along(const Floats* x) { return to_bf16(x[0], x[1]); }
  PAGEFOLD_INLINE static Floats pack_across(const Floats* x) { return to_zipped_bf16(x[0], x[1]); }
};

#endif

}  // namespace pagefold::PAGEFOLD_ISA
