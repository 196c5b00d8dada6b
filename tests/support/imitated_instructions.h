// AVX-512 BF16 and AMX in software, after Intel's manual, so that a CPU with plain AVX-512 can test the kernels for
// them. See `test-imitated` in the Makefile. It proves their logic, and says nothing of their encoding or speed.
#pragma once

#pragma GCC diagnostic push
#ifndef __clang__  // as in vector.h
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>

namespace imitated {
namespace {

using Words [[gnu::vector_size(64)]] = std::uint32_t;
using Halves [[gnu::vector_size(32)]] = std::uint16_t;

// All of these instructions take subnormal numbers as 0, and give none.
inline __m512 flushed(Words bits) { return __m512((bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits); }
inline __m512 even(Words pairs) { return flushed(pairs << 16); }
inline __m512 odd(Words pairs) { return flushed(pairs & 0xffff0000); }
inline __m512 multiply_add(__m512 a, __m512 b, __m512 c) { return flushed(Words(_mm512_fmadd_ps(a, b, c))); }

inline __m512 dot(__m512 sum, Words a, Words b) {
  return multiply_add(even(a), even(b), multiply_add(odd(a), odd(b), flushed(Words(sum))));
}

inline Halves to_bf16(__m512 x) {
  const Words bits = Words(flushed(Words(x)));
  return __builtin_convertvector(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40, Halves);
}

inline __m512 to_bf16(__m512 high, __m512 low) {
  const Halves halves[] = {to_bf16(low), to_bf16(high)};
  return _mm512_loadu_ps(halves);
}

// Only tiles of 16 rows of 64 bytes. As on the processor, a thread that has not configured them faults.
struct Tiles {
  bool configured;
  Words rows[8][16];
};
thread_local Tiles tiles;

inline Words* tile(int index) {
  if (!tiles.configured) __builtin_trap();
  return tiles.rows[index];
}

inline void configure(const void* shapes) {
  std::uint8_t expected[64] = {1};  // the palette; bytes in a row are at 16, and rows at 48
  for (int index = 0; index < 8; ++index) expected[16 + 2 * index] = 64, expected[48 + index] = 16;
  if (std::memcmp(shapes, expected, sizeof expected)) __builtin_trap();
  tiles = {true, {}};
}

inline void load(int index, const void* source, long stride) {
  for (int row = 0; row < 16; ++row) std::memcpy(tile(index) + row, (const char*)source + row * stride, 64);
}

inline void store(int index, void* target, long stride) {
  for (int row = 0; row < 16; ++row) std::memcpy((char*)target + row * stride, tile(index) + row, 64);
}

inline void multiply(Words* c, const Words* a, const Words* b) {
  for (int row = 0; row < 16; ++row) {
    __m512 evens{}, odds{};
    for (int step = 0; step < 16; ++step) {
      const Words pair = Words{} + a[row][step];
      evens = multiply_add(even(pair), even(b[step]), evens);
      odds = multiply_add(odd(pair), odd(b[step]), odds);
    }
    c[row] = Words(flushed(Words(flushed(c[row]) + flushed(Words(evens + odds)))));
  }
}

}  // namespace
}  // namespace imitated

#undef _mm512_dpbf16_ps
#undef _mm512_cvtneps_pbh
#undef _mm512_cvtne2ps_pbh
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _mm512_dpbf16_ps(sum, a, b) imitated::dot(sum, imitated::Words(a), imitated::Words(b))
#define _mm512_cvtneps_pbh imitated::to_bf16
#define _mm512_cvtne2ps_pbh imitated::to_bf16
#define _tile_loadconfig imitated::configure
#define _tile_release() (imitated::tiles.configured = false)
#define _tile_loadd imitated::load
#define _tile_stream_loadd imitated::load
#define _tile_stored imitated::store
#define _tile_zero(index) std::memset(imitated::tile(index), 0, 16 * 64)
#define _tile_dpbf16ps(c, a, b) imitated::multiply(imitated::tile(c), imitated::tile(a), imitated::tile(b))
