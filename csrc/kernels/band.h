// A band is two vectors' worth of a row's columns, which is how the narrow kernel reads the cache.
#pragma once

#include "arithmetic.h"
#include "fp8_lookup.h"
#include "nvfp4.h"

namespace pagefold::PAGEFOLD_ISA {

constexpr int kBand = 2 * kLanes;

// A bf16 is the top half of a float, so a shift and a mask widen a band, for half the cost of keeping its order. Its
// first vector then has the even columns, and its second the odd ones. NVFP4 is loaded as bf16.
PAGEFOLD_INLINE constexpr bool is_even_then_odd(int depth, Dtype side) {
  return depth == 1 && (side == Dtype::bf16 || side == Dtype::nvfp4);
}

// Whether the narrow kernel can load the format as bf16 pairs. Without a lookup, each element of 8 bits serves too few
// rows to repay converting it to anything but a float.
template <class Format>
constexpr bool kMakesPairs = __is_same(Format, Bf16) || (kLooksUpFp8 && kIsFp8<Format>);

// As `with_side_format`, for the narrow kernel, which widens NVFP4 itself.
template <class Visit>
PAGEFOLD_INLINE auto with_band_format(Dtype dtype, Visit visit) {
  return dtype == Dtype::nvfp4 ? visit.template operator()<Nvfp4>() : with_side_format(dtype, visit);
}

PAGEFOLD_INLINE void to_even_then_odd(Floats& first, Floats& second) {
  const Floats low = first, high = second;
  first = shuffle<[](int lane) { return 2 * lane; }>(low, high);
  second = shuffle<[](int lane) { return 2 * lane + 1; }>(low, high);
}

PAGEFOLD_INLINE void from_even_then_odd(Floats& first, Floats& second) {
  const Floats even = first, odd = second;
  first = shuffle<[](int lane) { return lane / 2 + lane % 2 * kLanes; }>(even, odd);
  second = shuffle<[](int lane) { return lane / 2 + lane % 2 * kLanes + kLanes / 2; }>(even, odd);
}

// The row has `left` more columns. Lanes past them are 0, and are not read.
template <class Arithmetic, class Format>
struct Band {
  static constexpr int kDepth = Arithmetic::kDepth, kOperands = 2 / kDepth;

  // For each of two rows, `kOperands` operands for sums along it.
  PAGEFOLD_INLINE static void load_along(const std::byte* const* rows, int64_t offset, int left, Floats* operands) {
    if constexpr (kLooksUp) {
      look_up_fp8<Format, in_order>(rows, offset, left, operands);
    } else {
      PAGEFOLD_UNROLL for (int j = 0; j < 2; ++j) load_row(rows[j] + offset, left, operands + j * kOperands);
    }
  }

  // Two operands for sums across `kDepth` rows.
  PAGEFOLD_INLINE static void load_across(const std::byte* const* rows, int64_t offset, int left, Floats* operands) {
    if constexpr (kLooksUp) {
      look_up_fp8<Format, zipped>(rows, offset, left, operands);
    } else if constexpr (kDepth == 2) {
      Arithmetic::template load_across<Format>(rows, offset, 0, left, operands);
    } else {
      load_row(rows[0] + offset, left, operands);
    }
  }

 private:
  static constexpr bool kLooksUp = kDepth == 2 && kIsFp8<Format>;

  static constexpr int in_order(int operand, int i) { return operand * kBand + i; }
  static constexpr int zipped(int operand, int i) { return operand * kLanes + i / 2 + i % 2 * kBand; }

  PAGEFOLD_INLINE static void load_row(const std::byte* row, int left, Floats* operands) {
    if constexpr (kDepth == 2) {
      operands[0] = Arithmetic::template load_along<Format>(row, 0, left);
    } else if constexpr (__is_same(Format, Bf16)) {
      const Words pairs = Words(in_register(read<Floats>(row, 2 * left)));
      operands[0] = Floats(pairs << 16);
      operands[1] = Floats(pairs & 0xffff0000);
    } else {
      load_two<Format>(row, left, operands);
    }
  }
};

}  // namespace pagefold::PAGEFOLD_ISA
