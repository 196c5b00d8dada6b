// The packed latent formats. A token is `kCoded` codes, in groups of `kGroup` that share a scale, and then perhaps
// elements without a scale. A format says where these are, and how a scale is chosen and stored.
#pragma once

#include "formats.h"

namespace pagefold::PAGEFOLD_ISA {

// The bits of the least power of two that is at least `x`.
PAGEFOLD_INLINE std::uint32_t power_above(float x) {
  return (__builtin_bit_cast(std::uint32_t, x) + 0x7fffff) & ~0x7fffff;
}

struct Fp8Codes {
  PAGEFOLD_INLINE static Floats load_codes(const std::byte* data, int column) {
    return load<E4m3>(data, column, kLanes) * E4m3::kUnit;
  }

  PAGEFOLD_INLINE static void store_codes(std::byte* data, int column, Floats x) {
    store<E4m3>(data, column, kLanes, x);
  }

  PAGEFOLD_INLINE static float least_scale(float amax) { return max(amax, 1e-4f) / 448; }
};

// e2m1, the even column in the low half of a byte. No code is NaN, so the scale of a group that holds one is.
struct Fp4Codes {
  PAGEFOLD_INLINE static Floats load_codes(const std::byte* data, int column) {
    std::uint32_t words[2] = {};
    __builtin_memcpy(words, data + column / 2, kLanes / 2);
    const Ints lane = lane_numbers();
    const Words codes = (lane < 8 ? Words{} + words[0] : Words{} + words[1]) >> Words(lane % 8 * 4), size = codes & 7;
    return Floats((size < 2 ? -size & 126 << 23 : (size << 22) + (126 << 23)) | (codes & 8) << 28);
  }

  PAGEFOLD_INLINE static void store_codes(std::byte* data, int column, Floats x) {
    const Words codes = x == x ? round_to_format<1, 1>(min(abs(x), splat(6.f))) | (Words(x) >> 28 & 8) : Words{};
    for (int i = 0; i < kLanes; i += 2) data[(column + i) / 2] = std::byte(codes[i] | codes[i + 1] << 4);
  }
};

// The three kinds of scale. `store_scale` takes the least that would do.
struct FloatScales {
  PAGEFOLD_INLINE static float load_scale(const std::byte* scales, int group) {
    return read<float>(scales + 4 * group);
  }

  PAGEFOLD_INLINE static void store_scale(std::byte* scales, int group, float least) {
    write(scales + 4 * group, power_above(least));
  }
};

// A byte `u` stands for 2^(u - 127).
struct ExponentScales {
  PAGEFOLD_INLINE static float load_scale(const std::byte* scales, int group) {
    return __builtin_bit_cast(float, max(std::uint32_t(scales[group]) << 23, 1u << 22));
  }

  PAGEFOLD_INLINE static void store_scale(std::byte* scales, int group, float least) {
    scales[group] = std::byte(power_above(min(least, kInfinity)) >> 23);
  }
};

struct Fp8Scales {
  PAGEFOLD_INLINE static float load_scale(const std::byte* scales, int group) {
    return E4m3::decode(Bytes{} + std::int8_t(scales[group]))[0] * E4m3::kUnit;
  }

  PAGEFOLD_INLINE static void store_scale(std::byte* scales, int group, float least) {
    scales[group] = std::byte(E4m3::encode(splat(least))[0]);
  }
};

template <int Coded, int Group, int Plain = 0, int PlainAt = 0, int SpareScales = 0>
struct Layout {
  static constexpr int kCoded = Coded, kGroup = Group, kPlain = Plain, kPlainAt = PlainAt, kSpareScales = SpareScales;
  using Rest = Bf16;
  static constexpr float kRestUnit = 1;  // see formats.h
};

template <int Plain>
struct Fp8Group128 : Fp8Codes, FloatScales, Layout<512, 128, Plain, 528> {
  PAGEFOLD_INLINE static float least_scale(float amax) { return max(amax / 448, 1e-4f); }
};

struct Fp8_584 : Fp8Codes, ExponentScales, Layout<448, 64, 64, 448, 1> {};
struct Fp8_528 : Fp8Codes, ExponentScales, Layout<512, 32> {};
struct Fp8_132 : Fp8Codes, FloatScales, Layout<128, 128> {};

struct Nvfp4_288 : Fp4Codes, Fp8Scales, Layout<512, 16> {
  PAGEFOLD_INLINE static float least_scale(float amax) { return max(amax * (1.f / 6), 0x1p-9f); }
};

// Its scales are an 8 x 4 matrix, transposed.
struct Nvfp4_352 : Nvfp4_288 {
  static constexpr int kPlain = 64, kPlainAt = 256;
  using Rest = E4m3;
  static constexpr float kRestUnit = E4m3::kUnit;

  PAGEFOLD_INLINE static float load_scale(const std::byte* scales, int group) {
    return Fp8Scales::load_scale(scales, group % 4 * 8 + group / 4);
  }

  PAGEFOLD_INLINE static void store_scale(std::byte* scales, int group, float least) {
    Fp8Scales::store_scale(scales, group % 4 * 8 + group / 4, least);
  }
};

struct Mxfp4_68 : Fp4Codes, ExponentScales, Layout<128, 32> {
  PAGEFOLD_INLINE static float least_scale(float amax) { return max(amax / 6, 0x1p-126f); }
};

// A token's `data` and `scales` are at its place in `Pool::k` and `Pool::v`.
template <class Packed, class To>
void decode_token(const std::byte* data, const std::byte* scales, std::byte* target) {
  for (int group = 0; group < Packed::kCoded / Packed::kGroup; ++group) {
    const float scale = Packed::load_scale(scales, group);
    for (int column = group * Packed::kGroup; column < (group + 1) * Packed::kGroup; column += kLanes) {
      store<To>(target, column, kLanes, Packed::load_codes(data, column) * scale);
    }
  }
  for (int column = 0; column < Packed::kPlain; column += kLanes) {
    const Floats rest = load<typename Packed::Rest>(data + Packed::kPlainAt, column, kLanes);
    store<To>(target, Packed::kCoded + column, kLanes, rest * Packed::kRestUnit);
  }
}

// `at(column)` loads a vector of the token's elements.
template <class Packed, class Load>
PAGEFOLD_INLINE void encode_group(int group, std::byte* data, std::byte* scales, Load at) {
  const int begin = group * Packed::kGroup, end = begin + Packed::kGroup;
  Floats amax{}, nans{};
  for (int column = begin; column < end; column += kLanes) {
    const Floats x = at(column);
    amax = max(abs(x), amax);
    nans = x == x ? nans : splat(1.f);
  }
  const bool spoilt = __is_base_of(Fp4Codes, Packed) && any_greater(nans, Floats{});
  Packed::store_scale(scales, group, spoilt ? __builtin_nanf("") : Packed::least_scale(largest(amax)));
  const float scale = Packed::load_scale(scales, group);
  for (int column = begin; column < end; column += kLanes) Packed::store_codes(data, column, at(column) / scale);
}

template <class Packed, class From>
void encode_token(const std::byte* source, std::byte* data, std::byte* scales) {
  constexpr int kGroups = Packed::kCoded / Packed::kGroup;
  const auto at = [source](int column) PAGEFOLD_INLINE_LAMBDA { return load<From>(source, column, kLanes); };
  for (int group = 0; group < kGroups; ++group) encode_group<Packed>(group, data, scales, at);
  for (int spare = 0; spare < Packed::kSpareScales; ++spare) scales[kGroups + spare] = std::byte{};
  for (int column = 0; column < Packed::kPlain; column += kLanes) {
    store<typename Packed::Rest>(data + Packed::kPlainAt, column, kLanes, at(Packed::kCoded + column));
  }
}

// Calls `visit<Packed>()` for the dtype of a packed cache. Where a page keeps its scales is a matter of strides.
template <class Visit>
PAGEFOLD_INLINE auto with_packed_format(Dtype dtype, Visit visit) {
  switch (dtype) {  // without a default, so that the compiler asks for a new format's case
    case Dtype::fp8_656: return visit.template operator()<Fp8Group128<64>>();
    case Dtype::fp8_528_group128: return visit.template operator()<Fp8Group128<0>>();
    case Dtype::fp8_584: return visit.template operator()<Fp8_584>();
    case Dtype::fp8_528: case Dtype::fp8_528_interleaved: return visit.template operator()<Fp8_528>();
    case Dtype::nvfp4_288: case Dtype::nvfp4_288_interleaved: return visit.template operator()<Nvfp4_288>();
    case Dtype::nvfp4_352: return visit.template operator()<Nvfp4_352>();
    case Dtype::fp8_132: return visit.template operator()<Fp8_132>();
    case Dtype::mxfp4_68: return visit.template operator()<Mxfp4_68>();
    case Dtype::fp32: case Dtype::fp16: case Dtype::bf16: case Dtype::e4m3: case Dtype::e5m2:
    case Dtype::int8: case Dtype::nvfp4: break;
  }
  return decltype(visit.template operator()<Fp8_584>()){};  // no function, for a plain format
}

}  // namespace pagefold::PAGEFOLD_ISA
