// How K or V is stored, and how its codes become operands of the tensor cores. Each is held exactly.
#pragma once

#include "common/ptx.cuh"

// `Coding` of formats.py.
struct Coding {
  Format codes;
  bool per_token;  // a float32 scale for each token and head, in place of the head's

  constexpr bool is_coded() const { return codes != Format::f16 && codes != Format::bf16; }
  constexpr bool is_nvfp4() const { return codes == Format::e2m1; }
  constexpr bool has_head_scale() const { return is_coded() && !per_token; }
  constexpr bool has_own_scales() const { return per_token || is_nvfp4(); }
  constexpr int bits() const { return is_nvfp4() ? 4 : is_coded() ? 8 : 16; }
  // Of `dim` elements.
  constexpr int bytes(int dim) const { return dim * bits() / 8; }
  constexpr int block_scale_bytes(int dim) const { return is_nvfp4() ? dim / 16 : 0; }
  // What an operand of 1 stands for: see `widen_nibbles`.
  constexpr float unit() const { return is_nvfp4() ? 0x1p14f : 1.0f; }
};

// Any function of three bits, by its table. The compiler would take two instructions for one with two constants.
constexpr int kA = 0xf0, kB = 0xcc, kC = 0xaa;
template <int kTable>
DEVICE u32 bitwise(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(a) : "r"(b), "r"(c), "n"(kTable & 0xff));
  return a;
}

// Of two pairs of 16-bit numbers.
template <Format F>
DEVICE u32 subtract_pairs(u32 a, u32 b) {
  if constexpr (F == Format::bf16) asm("sub.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// A pair of one of a pair's numbers. A product takes it at no cost.
DEVICE u32 twice(u32 pair, bool later) {
  if (later) asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
  else asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
  return pair;
}

// Bytes 0 and 2 as a pair. Each code becomes the mantissa of a number whose last bit is worth 1.
template <Format F>
DEVICE u32 widen_even_integers(u32 codes) {
  const auto number = [&](u32 mask, u32 bits) { return bitwise<(kA & kB) ^ kC>(codes, mask, bits); };
  if constexpr (F == Format::f16) return subtract_pairs<F>(number(0x00ff00ff, 0x64806480), 0x64806480);
  else return subtract_pairs<F>(number(0x007f007f, 0x43004300), number(0x00800080, 0x43004300));
}

// Four 8-bit codes as two pairs of F: (0, 1) and (2, 3), or with kEvenFirst (0, 2) and (1, 3).
template <Format kCodes, Format F, bool kEvenFirst = false>
DEVICE uint2 widen_bytes(u32 codes) {
  if constexpr (kEvenFirst != (kCodes == Format::i8)) codes = __byte_perm(codes, 0, 0x3120);
  if constexpr (kCodes == Format::i8) {
    return {widen_even_integers<F>(codes), widen_even_integers<F>(codes >> 8)};
  } else {
    const uint2 pairs = widen<kCodes>(codes);
    if constexpr (F == Format::f16) return pairs;
    else return {upper_halves(floats_of(pairs.x)), upper_halves(floats_of(pairs.y))};
  }
}

// Eight e2m1 codes as the pairs (j, j + 4) of float16, times the pair `scales`. Their bits are only moved, which makes
// them 2^-14 of their value. Times e4m3, that is still a multiple of float16's least number.
DEVICE uint4 widen_nibbles(u32 codes, u32 scales) {
  const auto signed_bytes = [](u32 signs, u32 magnitudes) {
    return bitwise<(kA & kC) | (kB & ~kC)>(signs, magnitudes, 0x80808080);
  };
  const auto scaled = [&](u32 bytes) {
    bytes &= 0x8e008e00;
    asm("mul.f16x2 %0, %0, %1;" : "+r"(bytes) : "r"(scales));
    return bytes;
  };
  const u32 even = signed_bytes(codes << 4, codes << 1), odd = signed_bytes(codes, codes >> 3);
  return {scaled(even << 8), scaled(odd << 8), scaled(even), scaled(odd)};
}

// The same in their order.
DEVICE uint4 widen_nibbles_in_order(u32 codes, u32 scales) {
  const uint4 p = widen_nibbles(codes, scales);
  return {__byte_perm(p.x, p.y, 0x5410), __byte_perm(p.z, p.w, 0x5410), __byte_perm(p.x, p.y, 0x7632),
          __byte_perm(p.z, p.w, 0x7632)};
}
