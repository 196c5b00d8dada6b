// FP8 codes to bf16 through tables in registers, one for each byte of the result. Shifts alone would not do, since
// they make FP8's subnormal numbers subnormal in bf16, where products take them for 0.
#pragma once

#include "formats.h"

namespace pagefold::PAGEFOLD_ISA {

// Two operands from up to 32 codes of each of two rows. Number `i` of an operand is code `code_of(operand, i)`, counted
// through both rows.
template <class Format, auto code_of>
void look_up_fp8(const std::byte* const* rows, int64_t offset, int left, Floats* operands);

#ifndef __AVX512VBMI__
constexpr bool kLooksUpFp8 = false;
#else
constexpr bool kLooksUpFp8 = true;

// Two registers of bytes.
struct ByteTable {
  consteval explicit ByteTable(auto entry) {
    for (int index = 0; index < 128; ++index) bytes[index] = std::uint8_t(entry(index));
  }

  PAGEFOLD_INLINE __m512i half(int index) const { return read<__m512i>(bytes + 64 * index); }
  PAGEFOLD_INLINE __m512i at(__m512i indices) const { return _mm512_permutex2var_epi8(half(0), indices, half(1)); }

  alignas(64) std::uint8_t bytes[128]{};
};

// What `Format::decode` makes of a positive code, as the bits of a bf16.
template <class Format>
constexpr unsigned bf16_of(int code) {
  if (code > Format::kLargestCode) return code == Format::kInfinityCode ? 0x7f80 : 0x7fc0;
  const int exponent = code >> Format::kMantissa, one = 1 << Format::kMantissa, fraction = code % one;
  const float steps = exponent ? float(one + fraction) * float(1 << (exponent - 1)) : float(fraction);
  return __builtin_bit_cast(unsigned, steps * 0x1p-14f / float(one)) >> 16;
}

template <class Format, int Byte>
constexpr ByteTable kBf16Bytes([](int code) { return bf16_of<Format>(code) >> 8 * Byte; });

// Where the operands' bytes are, among 64 low ones and then 64 high ones.
template <auto code_of>
constexpr ByteTable kBytePlaces([](int byte) { return code_of(byte / 64, byte % 64 / 2) + byte % 2 * 64; });

template <class Format, auto code_of>
PAGEFOLD_INLINE void look_up_fp8(const std::byte* const* rows, int64_t offset, int left, Floats* operands) {
  const auto row = [&](int i) PAGEFOLD_INLINE_LAMBDA { return __m256i(read<TwiceBytes>(rows[i] + offset, left)); };
  const __m512i codes = _mm512_inserti64x4(_mm512_castsi256_si512(row(0)), row(1), 1);
  const __m512i low = kBf16Bytes<Format, 0>.at(codes);  // a lookup ignores the sign
  const __m512i high = kBf16Bytes<Format, 1>.at(codes) | (codes & _mm512_set1_epi8(-0x80));
  PAGEFOLD_UNROLL for (int i = 0; i < 2; ++i) {
    operands[i] = Floats(_mm512_permutex2var_epi8(low, kBytePlaces<code_of>.half(i), high));
  }
}
#endif

}  // namespace pagefold::PAGEFOLD_ISA
