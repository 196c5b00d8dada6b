// NVFP4 to bf16, by table. A code has two significant bits and its block's scale four, so bf16 holds their product.
#pragma once

#include "formats.h"

namespace pagefold::PAGEFOLD_ISA {

struct Nvfp4 {
  static constexpr int kGroup = 16;  // the elements that share a scale
};

// By the byte of a scale, its 16 products with the codes. AVX2 looks up bytes, so there all low ones come first.
struct Nvfp4Products {
  consteval Nvfp4Products() {
    constexpr float kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    for (int scale = 0; scale < 256; ++scale) {
      const int exponent = scale >> 3 & 15, fraction = scale & 7;
      const float size = 0x1p-9f * float(exponent ? (8 + fraction) << (exponent - 1) : fraction);
      for (int code = 0; code < 16; ++code) {
        const unsigned sign = (scale >> 7 ^ code >> 3) << 15;
        const unsigned product = __builtin_bit_cast(unsigned, size * kSizes[code % 8]) >> 16 | sign;
        const unsigned bits = scale % 128 > E4m3::kLargestCode ? 0x7fc0 : product;
        for (int byte = 0; byte < 2; ++byte) {
          bytes[scale][kLanes == 8 ? 16 * byte + code : 2 * code + byte] = std::uint8_t(bits >> 8 * byte);
        }
      }
    }
  }

  PAGEFOLD_INLINE const std::uint8_t* of(std::byte scale) const { return bytes[std::size_t(scale)]; }

  alignas(64) std::uint8_t bytes[256][32]{};
};

inline constexpr Nvfp4Products kNvfp4Products;

// Writes a row times its blocks' scales, as whole vectors of bf16. Lanes past the row's end are 0.
PAGEFOLD_INLINE void nvfp4_to_bf16(const std::byte* codes, const std::byte* scales, int columns, Floats* target) {
#if PAGEFOLD_VECTOR_BITS == 512
  for_each_chunk<2 * Nvfp4::kGroup>(columns, [&](int, int left) PAGEFOLD_INLINE_LAMBDA {
    const auto products = [](std::byte scale) { return read<__m256i>(kNvfp4Products.of(scale)); };
    const __m256i second = products(left > Nvfp4::kGroup ? scales[1] : std::byte{});
    const __m512i table = _mm512_inserti64x4(_mm512_castsi256_si512(products(scales[0])), second, 1);
    const Ints pairs = to_ints(read<Bytes>(codes, left / 2));
    const Ints places = (pairs & 15) | (pairs << 12 & 15 << 16) | lane_numbers() / 8 * 0x100010;
    *target = Floats(_mm512_permutexvar_epi16(__m512i(places), table));
    codes += Nvfp4::kGroup, scales += 2, ++target;
  });
#elif PAGEFOLD_VECTOR_BITS == 256
  for_each_chunk<2 * Nvfp4::kGroup>(columns, [&](int, int left) PAGEFOLD_INLINE_LAMBDA {
    // Each half of the vector gets its half of the first block's codes and then of the second's. Every byte goes
    // there twice, to keep one code each, and the product moves the odd code to the low end of its byte.
    const __m128i bytes = left > Nvfp4::kGroup ? read<__m128i>(codes) : _mm_loadu_si64(codes);
    const Ints sources = each_lane([](int lane) { return lane / 4 * 4 + lane % 4 / 2 * 8 + lane % 2 * 2; });
    const auto spread = __m256i(sources * 0x01010101 + 0x01010000);
    const __m256i twice = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), spread);
    const __m256i places = _mm256_maddubs_epi16(__m256i(Words(twice) & 0xf00ff00f), __m256i(splat(0x10011001)));
    const auto look_up = [&](int block, int byte) PAGEFOLD_INLINE_LAMBDA {
      const __m128i table = read<__m128i>(kNvfp4Products.of(scales[block]) + 16 * byte);
      return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), places);
    };
    const __m256i first = _mm256_unpacklo_epi8(look_up(0, 0), look_up(0, 1));
    if (left > Nvfp4::kGroup) target[1] = Floats(_mm256_unpackhi_epi8(look_up(1, 0), look_up(1, 1)));
    target[0] = Floats(first);
    codes += Nvfp4::kGroup, scales += 2, target += 2;
  });
#else
  for (int block = 0; block < columns / Nvfp4::kGroup; ++block, codes += Nvfp4::kGroup / 2, target += 2) {
    const std::uint8_t* const products = kNvfp4Products.of(scales[block]);
#ifdef PAGEFOLD_NEON
    const uint8x8_t pairs = read<uint8x8_t>(codes);
    const uint8x8x2_t zipped = vzip_u8(pairs & 15, pairs >> 4);
    const uint8x16_t low = vcombine_u8(zipped.val[0], zipped.val[1]) * 2, high = low + 1;
    const uint8x16x2_t table = vld1q_u8_x2(products);
    target[0] = Floats(vqtbl2q_u8(table, vzip1q_u8(low, high)));
    target[1] = Floats(vqtbl2q_u8(table, vzip2q_u8(low, high)));
#else
    const auto product = [=](int code) { return std::uint32_t{read<std::uint16_t>(products + 2 * code)}; };
    PAGEFOLD_UNROLL for (int half = 0; half < 2; ++half) {
      target[half] = Floats(each_lane([&](int lane) {
        const int pair = int(codes[half * kLanes + lane]);
        return int32_t(product(pair & 15) | product(pair >> 4) << 16);
      }));
    }
#endif
  }
#endif
}

// The vectors that it writes for a row.
PAGEFOLD_INLINE constexpr int64_t nvfp4_vectors(int64_t columns) { return ceil_div<int64_t>(columns, 2 * kLanes); }

}  // namespace pagefold::PAGEFOLD_ISA
