// The vector layer: the compiler's vector types and operators, and the few operations that need an intrinsic to be
// fast. Kernels call nothing from the standard library that is a template or inline (see PAGEFOLD_INLINE).
#pragma once

#include "work.h"

#if PAGEFOLD_VECTOR_BITS > 128
#pragma GCC diagnostic push
#ifndef __clang__  // GCC 12 warns of the lanes that its own intrinsics leave undefined
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(PAGEFOLD_NEON)
#include <arm_neon.h>
#endif

#define PAGEFOLD_UNROLL _Pragma("GCC unroll 16")
#define PAGEFOLD_INLINE_LAMBDA __attribute__((always_inline))

namespace pagefold::PAGEFOLD_ISA {

constexpr int kLanes = PAGEFOLD_VECTOR_BITS / 32;
#if PAGEFOLD_VECTOR_BITS == 512 || defined(PAGEFOLD_NEON)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr float kInfinity = __builtin_inff();
// A float sum can lose 2^-24 of itself with each term. Longer sums than this go on in `Doubles`, a run at a time.
constexpr int kFloatTerms = 256;

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Doubles [[gnu::vector_size(8 * kLanes)]] = double;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = std::uint32_t;
using Halves [[gnu::vector_size(2 * kLanes)]] = std::uint16_t;
using Bytes [[gnu::vector_size(kLanes)]] = std::int8_t;
// For two vectors of floats.
using TwiceHalves [[gnu::vector_size(4 * kLanes)]] = std::uint16_t;
using TwiceBytes [[gnu::vector_size(2 * kLanes)]] = std::int8_t;

#if PAGEFOLD_VECTOR_BITS == 512
#define PAGEFOLD_EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif PAGEFOLD_VECTOR_BITS == 256
#define PAGEFOLD_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define PAGEFOLD_EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

// Lane `i` of the result is lane `source(i)` of `a` followed by `b`.
template <auto source>
PAGEFOLD_INLINE Floats shuffle(Floats a, Floats b) {
  return __builtin_shufflevector(a, b, PAGEFOLD_EACH_LANE(source));
}

template <class Make>
PAGEFOLD_INLINE Ints each_lane(Make make) { return Ints{PAGEFOLD_EACH_LANE(make)}; }

PAGEFOLD_INLINE Ints lane_numbers() { return each_lane([](int lane) { return lane; }); }

PAGEFOLD_INLINE Floats splat(float value) {
  const auto same = [=](int) PAGEFOLD_INLINE_LAMBDA { return value; };
  return Floats{PAGEFOLD_EACH_LANE(same)};
}

PAGEFOLD_INLINE Ints splat(int32_t value) { return Ints{} + value; }

// Both give `b` if either is NaN.
template <class T>
PAGEFOLD_INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T>
PAGEFOLD_INLINE T max(T a, T b) { return a > b ? a : b; }

// For a loaded value with two uses, which GCC would otherwise load for each.
PAGEFOLD_INLINE Floats in_register(Floats x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

PAGEFOLD_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }
PAGEFOLD_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Reads the first `bytes` bytes of a vector, and no memory past them. The rest is 0.
template <class Vector>
PAGEFOLD_INLINE Vector read(const void* source, int bytes = sizeof(Vector)) {
  Vector result{};
  if (bytes >= int{sizeof result}) {
    __builtin_memcpy(&result, source, sizeof result);
    return result;
  }
#if PAGEFOLD_VECTOR_BITS == 512
  const __m512i padded = _mm512_maskz_loadu_epi8((1ull << bytes) - 1, source);
  __builtin_memcpy(&result, &padded, sizeof result);
  return result;
#else
  Vector padded{};
  __builtin_memcpy(&padded, source, unsigned(bytes) % sizeof padded);
  return padded;
#endif
}

// Writes the first `bytes` bytes of a vector.
template <class Vector>
PAGEFOLD_INLINE void write(void* target, Vector value, int bytes = sizeof(Vector)) {
  if (bytes >= int{sizeof value}) {
    __builtin_memcpy(target, &value, sizeof value);
  } else {
    const Vector whole = value;
    __builtin_memcpy(target, &whole, unsigned(bytes) % sizeof whole);
  }
}

#if PAGEFOLD_VECTOR_BITS == 512

PAGEFOLD_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
PAGEFOLD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
PAGEFOLD_INLINE bool any_greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
PAGEFOLD_INLINE Words widen(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
PAGEFOLD_INLINE Halves widen(Bytes x) { return Halves(_mm256_cvtepi8_epi16(__m128i(x))); }
PAGEFOLD_INLINE TwiceHalves widen(TwiceBytes x) { return TwiceHalves(_mm512_cvtepi8_epi16(__m256i(x))); }
PAGEFOLD_INLINE Ints to_ints(Bytes x) { return Ints(_mm512_cvtepi8_epi32(__m128i(x))); }
PAGEFOLD_INLINE Floats from_fp16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
PAGEFOLD_INLINE Halves to_fp16(Floats x) { return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT)); }

#elif PAGEFOLD_VECTOR_BITS == 256

PAGEFOLD_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
PAGEFOLD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
PAGEFOLD_INLINE bool any_greater(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a > b)); }
PAGEFOLD_INLINE Words widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
PAGEFOLD_INLINE Halves widen(Bytes x) { return Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(&x))); }
PAGEFOLD_INLINE TwiceHalves widen(TwiceBytes x) { return TwiceHalves(_mm256_cvtepi8_epi16(__m128i(x))); }
PAGEFOLD_INLINE Ints to_ints(Bytes x) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(&x))); }
PAGEFOLD_INLINE Floats from_fp16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
PAGEFOLD_INLINE Halves to_fp16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(PAGEFOLD_NEON)

PAGEFOLD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
PAGEFOLD_INLINE bool any_greater(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)); }
PAGEFOLD_INLINE Floats from_bf16(Halves x) { return Floats(vshll_n_u16(x, 16)); }
PAGEFOLD_INLINE TwiceHalves widen(TwiceBytes x) { return TwiceHalves(vmovl_s8(int8x8_t(x))); }
PAGEFOLD_INLINE Floats from_fp16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
PAGEFOLD_INLINE Halves to_fp16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

// Intrinsics have no vector of four bytes, and making one of eight costs an instruction.
PAGEFOLD_INLINE Halves widen(Bytes x) {
  Halves low;
  asm("sxtl %0.8h, %1.8b" : "=w"(low) : "w"(__builtin_bit_cast(float, x)));
  return low;
}

PAGEFOLD_INLINE Ints to_ints(Bytes x) { return vmovl_s16(int16x4_t(widen(x))); }

PAGEFOLD_INLINE Bytes low_bytes(Words x) {
  const uint16x4_t halves = vmovn_u32(x);
  return Bytes(uint32x2_t(vmovn_u16(vcombine_u16(halves, halves)))[0]);
}

#else

PAGEFOLD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

PAGEFOLD_INLINE bool any_greater(Floats a, Floats b) {
  const Ints greater = a > b;
  return greater[0] | greater[1] | greater[2] | greater[3];
}

PAGEFOLD_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
PAGEFOLD_INLINE Halves widen(Bytes x) { return __builtin_convertvector(x, Halves); }
PAGEFOLD_INLINE TwiceHalves widen(TwiceBytes x) { return __builtin_convertvector(x, TwiceHalves); }
PAGEFOLD_INLINE Ints to_ints(Bytes x) { return Ints(widen(widen(x)) << 16) >> 16; }

PAGEFOLD_INLINE Floats from_fp16(Halves x) {
  const Words bits = widen(x);
  const Ints size = Ints(bits & 0x7fff);
  const Ints normal = (size << 13) + ((size >= 0x7c00) & (112 << 23)) + (112 << 23);  // infinity and NaN move twice
  const Ints subnormal = Ints(to_floats(size) * 0x1p-24f);
  return Floats(Words(size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

#endif

#ifndef PAGEFOLD_NEON
PAGEFOLD_INLINE Floats from_bf16(Halves x) { return Floats(widen(x) << 16); }
PAGEFOLD_INLINE Bytes low_bytes(Words x) { return __builtin_convertvector(x, Bytes); }
#endif

PAGEFOLD_INLINE void from_fp16(TwiceHalves x, Floats* target) {
#if PAGEFOLD_VECTOR_BITS == 256
  // Measured on Zen 3: converting from memory takes less time than extracting the upper half.
  asm("" : "+m"(x));
  for (int i = 0; i < 2; ++i) target[i] = from_fp16(read<Halves>(reinterpret_cast<const Halves*>(&x) + i));
#else
  constexpr auto low = [](int lane) { return lane; };
  constexpr auto high = [](int lane) { return kLanes + lane; };
  target[0] = from_fp16(__builtin_shufflevector(x, x, PAGEFOLD_EACH_LANE(low)));
  target[1] = from_fp16(__builtin_shufflevector(x, x, PAGEFOLD_EACH_LANE(high)));
#endif
}

// A vector of bf16 numbers has the type `Floats` too, with two in each lane.
#if defined(PAGEFOLD_BF16_DOT) && defined(PAGEFOLD_NEON)

// BFDOT rounds to odd, twice: each sum may be off by a whole last place and not half of one, but leans to no side.
PAGEFOLD_INLINE Floats dot_bf16(Floats sum, Floats a, Floats b) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}

PAGEFOLD_INLINE Halves to_bf16(Floats x) { return vreinterpret_u16_bf16(vcvt_bf16_f32(x)); }

PAGEFOLD_INLINE Floats to_bf16(Floats low, Floats high) {
  return vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
}

PAGEFOLD_INLINE void zip_bf16(Floats a, Floats b, Floats* zipped) {
  zipped[0] = Floats(vzip1q_u16(uint16x8_t(a), uint16x8_t(b)));
  zipped[1] = Floats(vzip2q_u16(uint16x8_t(a), uint16x8_t(b)));
}

PAGEFOLD_INLINE Floats to_zipped_bf16(Floats a, Floats b) {
  const uint16x8_t first = vreinterpretq_u16_bf16(vcvtq_low_bf16_f32(a));
  return Floats(vzip1q_u16(first, vreinterpretq_u16_bf16(vcvtq_low_bf16_f32(b))));
}

#elif defined(PAGEFOLD_BF16_DOT)

// A permutation that gives lane `i` the 16-bit elements `low + i` and `high + i`.
PAGEFOLD_INLINE __m512i pairs(int low, int high) {
  return __m512i((lane_numbers() + low) | (lane_numbers() + high) << 16);
}

PAGEFOLD_INLINE Floats dot_bf16(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

PAGEFOLD_INLINE Halves to_bf16(Floats x) { return Halves(_mm512_cvtneps_pbh(x)); }
PAGEFOLD_INLINE Floats to_bf16(Floats low, Floats high) { return Floats(_mm512_cvtne2ps_pbh(high, low)); }

PAGEFOLD_INLINE void zip_bf16(Floats a, Floats b, Floats* zipped) {
  zipped[0] = Floats(_mm512_permutex2var_epi16(__m512i(a), pairs(0, 32), __m512i(b)));
  zipped[1] = Floats(_mm512_permutex2var_epi16(__m512i(a), pairs(16, 48), __m512i(b)));
}

PAGEFOLD_INLINE Floats to_zipped_bf16(Floats a, Floats b) {
  return Floats(_mm512_permutexvar_epi16(pairs(0, 16), __m512i(to_bf16(a, b))));
}

#endif

// The bits of `size`, rounded to nearest even, in a format with this mantissa and exponent bias. `size` is neither
// negative nor beyond the format's largest exponent.
template <int Mantissa, int Bias>
PAGEFOLD_INLINE Words round_to_format(Floats size) {
  constexpr int kDropped = 23 - Mantissa;
  const Words bits = Words(size) - ((127 - Bias) << 23);
  const Words normal = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  // Added to a number whose last place is the format's smallest step, a subnormal is rounded by the hardware.
  const Words anchor = Words{} + ((128 - Bias + kDropped) << 23);
  const Words subnormal = Words(size + Floats(anchor)) - anchor;
  return Ints(size) < ((128 - Bias) << 23) ? subnormal : normal;
}

#if PAGEFOLD_VECTOR_BITS == 128 && !defined(PAGEFOLD_NEON)
PAGEFOLD_INLINE Halves to_fp16(Floats x) {
  const Words size = round_to_format<10, 15>(min(abs(x), splat(65536.f)));
  return __builtin_convertvector((x == x ? size : Words{} + 0x7e00) | (Words(x) >> 16 & 0x8000), Halves);
}
#endif

// `power(f) * 2^n`, where `x = n + f` with `f` from 0 to 1. `x` is at most 0, and may be -inf or NaN.
template <class Power>
PAGEFOLD_INLINE Floats by_octave(Floats x, Power power) {
#if PAGEFOLD_VECTOR_BITS == 512
  return _mm512_scalef_ps(power(_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)), x);
#elif defined(PAGEFOLD_NEON)
  x = vmaxq_f32(x, splat(-127.f));  // keeps NaN; n = -127 has the bits of 0
  return power(x - vrndmq_f32(x)) * Floats((Words(vcvtmq_s32_f32(x)) + 127) << 23);
#else
  constexpr float kRounder = 0x1.8p23f;  // a sum with this has `n` in its low bits
  x = max(splat(-126.5f), x);            // n = -127 has the bits of 0
  const Floats rounded = (x - 0.5f) + kRounder;
  return power(x - (rounded - kRounder)) * Floats((Words(rounded) + 127) << 23);
#endif
}

// Every lane gets the combination of all lanes.
template <int Distance = kLanes / 2, class Combine>
PAGEFOLD_INLINE Floats across_lanes(Floats x, Combine combine) {
  x = combine(x, shuffle<[](int lane) { return lane ^ Distance; }>(x, x));
  if constexpr (Distance > 1) return across_lanes<Distance / 2>(x, combine);
  return x;
}

PAGEFOLD_INLINE float largest(Floats x) { return across_lanes(x, [](Floats a, Floats b) { return max(a, b); })[0]; }
PAGEFOLD_INLINE float total(Floats x) { return across_lanes(x, [](Floats a, Floats b) { return a + b; })[0]; }

// Writes the totals of four vectors, for a third of the cost of taking them one by one.
PAGEFOLD_INLINE void write_totals(float* target, const Floats (&x)[4]) {
  constexpr auto zip = [](int i) { return (i & ~3) + (i & 3) / 2 + (i & 1) * kLanes; };
  constexpr auto zip_high = [](int i) { return (i & ~3) + (i & 3) / 2 + (i & 1) * kLanes + 2; };
  constexpr auto halves = [](int i) { return (i & ~2) + (i & 2) / 2 * kLanes; };
  constexpr auto halves_high = [](int i) { return (i & ~2) + (i & 2) / 2 * kLanes + 2; };
  const Floats ab = shuffle<zip>(x[0], x[1]) + shuffle<zip_high>(x[0], x[1]);
  const Floats cd = shuffle<zip>(x[2], x[3]) + shuffle<zip_high>(x[2], x[3]);
  Floats sums = shuffle<halves>(ab, cd) + shuffle<halves_high>(ab, cd);  // a, b, c, d in every four lanes
  if constexpr (kLanes >= 16) sums += shuffle<[](int i) { return (i ^ 8) % kLanes; }>(sums, sums);
  if constexpr (kLanes >= 8) sums += shuffle<[](int i) { return (i ^ 4) % kLanes; }>(sums, sums);
  write(target, __builtin_shufflevector(sums, sums, 0, 1, 2, 3));
}

PAGEFOLD_INLINE void transpose(Floats (&rows)[kLanes]) {
  constexpr auto zip = [](int i) { return i / 2 + i % 2 * kLanes; };
  constexpr auto zip_high = [](int i) { return i / 2 + i % 2 * kLanes + kLanes / 2; };
  PAGEFOLD_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Floats zipped[kLanes];
    PAGEFOLD_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = shuffle<zip>(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = shuffle<zip_high>(rows[i], rows[i + kLanes / 2]);
    }
    PAGEFOLD_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

constexpr int kCacheLine = 64;
constexpr int kIntoL1 = 3, kIntoL2 = 2;

template <int Level>
PAGEFOLD_INLINE void prefetch(const std::byte* address, int bytes = 1) {
  for (int line = 0; line < bytes; line += kCacheLine) __builtin_prefetch(address + line, 0, Level);
  asm volatile("");  // or GCC drops the calls of a function that only prefetches
}

// While one lives, results too small for a normal float become 0. Weights far below a row's largest would otherwise
// be subnormal, which costs some x86 cores a hundred cycles an operation. Subnormal inputs count on every thread:
// `torch.set_flush_denormal` turns them to 0 on one alone, and bits would depend on which thread took a task.
class FlushToZero {
#ifdef __x86_64__
 public:
  FlushToZero() : saved_(__builtin_ia32_stmxcsr()) { __builtin_ia32_ldmxcsr((saved_ | kResults) & ~kInputs); }
  ~FlushToZero() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  static constexpr unsigned kResults = 0x8000, kInputs = 0x40;  // the flags FTZ and DAZ
  unsigned saved_;
#endif
};

}  // namespace pagefold::PAGEFOLD_ISA
