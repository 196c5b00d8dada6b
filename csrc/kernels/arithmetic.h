// The ways to multiply. Each lane of an operand holds `kDepth` numbers, whose products `dot` adds to one float.
// Operands have the type `Floats` whatever their bits mean.
#pragma once

#include "formats.h"

namespace pagefold::PAGEFOLD_ISA {

struct Fp32Arithmetic {
  static constexpr int kDepth = 1;

  PAGEFOLD_INLINE static Floats dot(Floats sum, Floats a, Floats b) { return multiply_add(a, b, sum); }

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

  PAGEFOLD_INLINE static Floats dot(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }

  template <class Format>
  PAGEFOLD_INLINE static Floats load_along(const std::byte* row, int column, int left) {
    if constexpr (__is_same(Format, Bf16)) return read<Floats>(row + 2 * column, 2 * left);
    const Floats halves[] = {load<Format>(row, column, left),
                             left > kLanes ? load<Format>(row, column + kLanes, left - kLanes) : Floats{}};
    return pack_along(halves);
  }

  template <class Format>
  PAGEFOLD_INLINE static void load_across(const std::byte* const* rows, int64_t offset, int column, int left,
                                          Floats* operands) {
    const auto a = __m512i(load_along<Format>(rows[0] + offset, column, left));
    const auto b = __m512i(load_along<Format>(rows[1] + offset, column, left));
    operands[0] = Floats(_mm512_permutex2var_epi16(a, pairs(0, 32), b));
    operands[1] = Floats(_mm512_permutex2var_epi16(a, pairs(16, 48), b));
  }

  PAGEFOLD_INLINE static Floats pack_along(const Floats* x) { return Floats(_mm512_cvtne2ps_pbh(x[1], x[0])); }

  PAGEFOLD_INLINE static Floats pack_across(const Floats* x) {
    return Floats(_mm512_permutexvar_epi16(pairs(0, 16), __m512i(pack_along(x))));
  }

 private:
  // A permutation that gives lane `i` the 16-bit elements `low + i` and `high + i`.
  PAGEFOLD_INLINE static __m512i pairs(int low, int high) {
    return __m512i((lane_numbers() + low) | (lane_numbers() + high) << 16);
  }
};

#endif

}  // namespace pagefold::PAGEFOLD_ISA
