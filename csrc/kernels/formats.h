// How numbers are stored. A format turns a `Raw` vector into floats and back; a stored number is `decode` x `kUnit`.
#pragma once

#include "vector.h"

namespace pagefold::PAGEFOLD_ISA {

struct Fp32 {
  using Raw = Floats;
  static constexpr float kUnit = 1;
  PAGEFOLD_INLINE static Floats decode(Raw raw) { return raw; }
  PAGEFOLD_INLINE static Raw encode(Floats x) { return x; }
};

struct Fp16 {
  using Raw = Halves;
  static constexpr float kUnit = 1;
  PAGEFOLD_INLINE static Floats decode(Raw raw) { return from_fp16(raw); }
  PAGEFOLD_INLINE static Raw encode(Floats x) { return to_fp16(x); }
};

struct Bf16 {
  using Raw = Halves;
  static constexpr float kUnit = 1;
  PAGEFOLD_INLINE static Floats decode(Raw raw) { return from_bf16(raw); }

  PAGEFOLD_INLINE static Raw encode(Floats x) {
#ifdef PAGEFOLD_BF16_DOT
    return to_bf16(x);
#else
    const Words bits = Words(x), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Raw);
#endif
  }
};

// Saturates at `most`, and keeps NaN.
template <int Mantissa, int Bias>
PAGEFOLD_INLINE Bytes to_fp8(Floats x, float most) {
  const Words size = round_to_format<Mantissa, Bias>(min(abs(x), splat(most)));
  return low_bytes((x == x ? size : Words{} + 0x7f) | (Words(x) >> 24 & 0x80));
}

struct E4m3 {
  using Raw = Bytes;
  static constexpr float kUnit = 256;  // the difference between its exponent bias and that of fp16
  static constexpr float kLargest = 448;
  static constexpr int kMantissa = 3, kLargestCode = 0x7e, kInfinityCode = -1;

  // The shift leaves a copy of the sign in the top bit of the exponent. The sum carries into that bit only for the NaN
  // code, so the exclusive or clears it for numbers and sets it for NaN.
  PAGEFOLD_INLINE static auto as_fp16(auto codes) {
    const auto bits = widen(codes) << 7;
    return bits ^ ((bits + 0x80) & 0x4000);
  }

  PAGEFOLD_INLINE static Floats decode(Raw raw) { return from_fp16(as_fp16(raw)); }
  PAGEFOLD_INLINE static Raw encode(Floats x) { return to_fp8<kMantissa, 7>(x, kLargest); }
};

struct E5m2 {
  using Raw = Bytes;
  static constexpr float kUnit = 1, kLargest = 57344;
  static constexpr int kMantissa = 2, kLargestCode = 0x7b, kInfinityCode = 0x7c;
  PAGEFOLD_INLINE static auto as_fp16(auto codes) { return widen(codes) << 8; }
  PAGEFOLD_INLINE static Floats decode(Raw raw) { return from_fp16(as_fp16(raw)); }
  PAGEFOLD_INLINE static Raw encode(Floats x) { return to_fp8<kMantissa, 15>(x, kLargest); }
};

struct Int8 {
  using Raw = Bytes;
  static constexpr float kUnit = 1, kLargest = 127;
  PAGEFOLD_INLINE static Floats decode(Raw raw) { return to_floats(to_ints(raw)); }

  // Saturates, rounds ties away from zero, and makes 0 of NaN.
  PAGEFOLD_INLINE static Raw encode(Floats x) {
    const Ints size = __builtin_convertvector(x == x ? min(abs(x), splat(kLargest)) + 0.5f : Floats{}, Ints);
    return low_bytes(Words(x < 0 ? -size : size));
  }
};

template <class Format>
constexpr int kItemSize = sizeof(typename Format::Raw) / kLanes;
template <class Format>
constexpr bool kIsFp8 = __is_same(Format, E4m3) || __is_same(Format, E5m2);

// A vector of a row's elements from `column` on. The row has `left` more; lanes past them are 0, and are not read.
template <class Format>
PAGEFOLD_INLINE Floats load(const std::byte* row, int64_t column, int left) {
  return Format::decode(read<typename Format::Raw>(row + column * kItemSize<Format>, left * kItemSize<Format>));
}

// Likewise two vectors. FP8 codes become fp16 together, in half the instructions.
template <class Format>
PAGEFOLD_INLINE void load_two(const std::byte* row, int left, Floats* target) {
  if constexpr (kIsFp8<Format>) {
    from_fp16(Format::as_fp16(read<TwiceBytes>(row, left)), target);
  } else {
    target[0] = load<Format>(row, 0, left);
    target[1] = left > kLanes ? load<Format>(row, kLanes, left - kLanes) : Floats{};
  }
}

template <class Format>
PAGEFOLD_INLINE void store(std::byte* row, int64_t column, int left, Floats x) {
  write(row + column * kItemSize<Format>, Format::encode(x), left * kItemSize<Format>);
}

// Calls `visit(column, left)` for each step of `Width` through a row. `left` is a constant in every whole step.
template <int Width = kLanes, class Index, class Visit>
PAGEFOLD_INLINE void for_each_chunk(Index columns, Visit visit) {
  Index column = 0;
  for (; column + Width <= columns; column += Width) visit(column, Width);
  if (column < columns) visit(column, int(columns - column));
}

// Calls `visit<Format>()` for the dtype of a query or a result.
template <class Visit>
PAGEFOLD_INLINE auto with_float_format(Dtype dtype, Visit visit) {
  if (dtype == Dtype::bf16) return visit.template operator()<Bf16>();
  if (dtype == Dtype::fp16) return visit.template operator()<Fp16>();
  return visit.template operator()<Fp32>();
}

// Likewise for the dtype of a cache.
template <class Visit>
PAGEFOLD_INLINE auto with_cache_format(Dtype dtype, Visit visit) {
  if (dtype == Dtype::e4m3) return visit.template operator()<E4m3>();
  if (dtype == Dtype::e5m2) return visit.template operator()<E5m2>();
  return with_float_format(dtype, visit);
}

// Likewise for one side of any cache but a packed one. NVFP4 counts as bf16, into which it is staged.
template <class Visit>
PAGEFOLD_INLINE auto with_side_format(Dtype dtype, Visit visit) {
  if (dtype == Dtype::int8) return visit.template operator()<Int8>();
  return with_cache_format(dtype == Dtype::nvfp4 ? Dtype::bf16 : dtype, visit);
}

// A decoded element of one head of K or V is to be multiplied by these two, whose product a float may not hold.
PAGEFOLD_INLINE float unit_of(Dtype dtype) {
  return with_side_format(dtype, []<class Format>() { return Format::kUnit; });
}

PAGEFOLD_INLINE float scale_of(const View<1>& scale, int kv_head) { return scale ? scale.real(kv_head) : 1; }

}  // namespace pagefold::PAGEFOLD_ISA
