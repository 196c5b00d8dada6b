// Loading NVFP4. A code has two significant bits and its block's scale four, so a bf16 holds their product exactly.
#pragma once

#include "formats.h"

namespace pagefold::PAGEFOLD_ISA {

struct Nvfp4 {
  static constexpr int kGroup = 16;  // the elements that share a scale

  // Two vectors' worth of a row from `column` on, times their scales: the even columns, and then the odd ones. The
  // row has `left` more, in whole groups. Lanes past them are 0, and are not read.
  static void load_two(const std::byte* codes, const std::byte* scales, int64_t column, int left, Floats* target);
};

template <>
inline constexpr int kItemBits<Nvfp4> = 4;

struct Nvfp4Tables {
  consteval Nvfp4Tables() {
    constexpr float kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    for (int code = 0; code < 16; ++code) codes[code] = code < 8 ? kSizes[code] : -kSizes[code - 8];
    for (int scale = 0; scale < 256; ++scale) {
      const int exponent = scale >> 3 & 15, fraction = scale & 7;
      const float size = 0x1p-9f * float(exponent ? (8 + fraction) << (exponent - 1) : fraction);
      const bool is_nan = scale % 128 > E4m3::kLargestCode;
      scales[scale] = is_nan ? __builtin_nanf("") : scale < 128 ? size : -size;
      for (int code = 0; code < 16; ++code) {
        const auto bits = __builtin_bit_cast(std::uint32_t, is_nan ? scales[scale] : scales[scale] * codes[code]);
        products[scale][0][code] = std::uint8_t(bits >> 16), products[scale][1][code] = std::uint8_t(bits >> 24);
      }
    }
  }

  alignas(64) float codes[16]{}, scales[256]{};
  alignas(64) std::uint8_t products[256][2][16]{};  // [scale][byte of the bf16, low first][code]
};

inline constexpr Nvfp4Tables kNvfp4;

PAGEFOLD_INLINE void Nvfp4::load_two(const std::byte* codes, const std::byte* scales, int64_t column,
                                     [[maybe_unused]] int left, Floats* target) {
  codes += std::size_t(column) / 2, scales += std::size_t(column) / kGroup;
  const auto scale = std::size_t(scales[0]);
#if PAGEFOLD_VECTOR_BITS == 512
  const Floats table = read<Floats>(kNvfp4.codes), later = splat(left > kGroup ? kNvfp4.scales[int(scales[1])] : 0.f);
  const Floats factors = lane_numbers() < kLanes / 2 ? splat(kNvfp4.scales[scale]) : later;
  const Ints pairs = to_ints(read<Bytes>(codes, left / 2));  // a lookup ignores all but the low four bits
  target[0] = _mm512_permutexvar_ps(__m512i(pairs), table) * factors;
  target[1] = _mm512_permutexvar_ps(__m512i(pairs >> 4), table) * factors;
#elif PAGEFOLD_VECTOR_BITS == 256
  // Each half of the vector gets four even codes in its word 0, and four odd ones in its word 2.
  const __m256i shifted = _mm256_srlv_epi64(_mm256_set1_epi64x(read<int64_t>(codes)), __m256i{0, 4, 32, 36});
  const auto look_up = [&](int byte) PAGEFOLD_INLINE_LAMBDA {
    const __m256i table = _mm256_broadcastsi128_si256(read<__m128i>(kNvfp4.products[scale][byte]));
    return Floats(_mm256_shuffle_epi8(table, shifted & _mm256_set1_epi8(15)));
  };
  const __m256i bytes = __m256i(_mm256_shuffle_ps(look_up(0), look_up(1), 0x88));
  PAGEFOLD_UNROLL for (int odd = 0; odd < 2; ++odd) {
    const Ints places = (lane_numbers() % 4 + 4 * odd) * 0x01010000 + 0x08008080;
    target[odd] = Floats(_mm256_shuffle_epi8(bytes, __m256i(places)));
  }
#elif defined(PAGEFOLD_NEON)
  // Each byte of codes fills a lane, whose four bytes then look up the halves of two bf16 numbers.
  const auto each_word = [](std::uint32_t word) { return uint8x16_t(vdupq_n_u32(word)); };
  const uint8x16_t spread = vqtbl1q_u8(each_word(read<std::uint32_t>(codes)), uint8x16_t(lane_numbers() * 0x01010101));
  const uint8x16_t places = (vshlq_u8(spread, int8x16_t(each_word(0xfcfc0000))) & 15) | each_word(0x10001000);
  const Words pairs = Words(vqtbl2q_u8(vld1q_u8_x2(kNvfp4.products[scale][0]), places));
  target[0] = Floats(pairs << 16);
  target[1] = Floats(pairs & 0xffff0000);
#else
  const auto even = [=](int lane) PAGEFOLD_INLINE_LAMBDA { return kNvfp4.codes[int(codes[lane]) & 15]; };
  const auto odd = [=](int lane) PAGEFOLD_INLINE_LAMBDA { return kNvfp4.codes[int(codes[lane]) >> 4]; };
  target[0] = Floats{PAGEFOLD_EACH_LANE(even)} * kNvfp4.scales[scale];
  target[1] = Floats{PAGEFOLD_EACH_LANE(odd)} * kNvfp4.scales[scale];
#endif
}

// A row times its blocks' scales, in bf16.
inline void nvfp4_to_bf16(const std::byte* codes, const std::byte* scales, std::byte* target, int columns) {
  for_each_chunk<2 * kLanes>(columns, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
    Floats halves[2];
    Nvfp4::load_two(codes, scales, column, left, halves);
    write(target + 2 * column, Words(halves[0]) >> 16 | Words(halves[1]), 2 * left);
  });
}

}  // namespace pagefold::PAGEFOLD_ISA
