// Writing new tokens into a cache.
#pragma once

#include "nvfp4.h"
#include "packed.h"
#include "rotary.h"

namespace pagefold::PAGEFOLD_ISA {

// Writes one head of a token, and its token scales if the coding has any.
using Encoder = void (*)(const std::byte* source, std::byte* codes, std::byte* scales, int columns, float head_scale);

template <class Format>
void copy_head(const std::byte* source, std::byte* codes, std::byte*, int columns, float) {
  __builtin_memmove(codes, source, columns * kItemSize<Format>);
}

template <class From, class To>
void quantise(const std::byte* source, std::byte* codes, std::byte*, int columns, float head_scale) {
  for_each_chunk(columns, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
    store<To>(codes, column, left, load<From>(source, column, left) / head_scale);
  });
}

// The largest finite magnitude gets the largest code. No int8 code is NaN, so there the scale of a head with one is.
template <class From, class To>
void quantise_per_token(const std::byte* source, std::byte* codes, std::byte* scales, int columns, float) {
  Floats amax{}, nans{};
  for_each_chunk(columns, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
    const Floats size = abs(load<From>(source, column, left));
    amax = max(size < kInfinity ? size : Floats{}, amax);
    nans = size == size ? nans : splat(1.f);
  });
  const float scale = max(largest(amax) / To::kLargest, 0x1p-126f), inverse = 1 / scale;
  write(scales, __is_same(To, Int8) && any_greater(nans, Floats{}) ? __builtin_nanf("") : scale);
  for_each_chunk(columns, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
    store<To>(codes, column, left, load<From>(source, column, left) * inverse);
  });
}

// Its groups are coded as those of a packed latent.
template <class From>
void quantise_nvfp4(const std::byte* source, std::byte* codes, std::byte* scales, int columns, float head_scale) {
  for (int group = 0; group < columns / Nvfp4::kGroup; ++group) {
    encode_group<Nvfp4_288>(group, codes, scales, [&](int column) PAGEFOLD_INLINE_LAMBDA {
      return load<From>(source, column, kLanes) / head_scale;
    });
  }
}

template <class From>
Encoder encoder_of(const Side& side) {
  if (side.dtype == Dtype::nvfp4) return quantise_nvfp4<From>;
  if (side.dtype == Dtype::int8) return quantise_per_token<From, Int8>;
  if (side.dtype == Dtype::e4m3) return side.token_scales ? quantise_per_token<From, E4m3> : quantise<From, E4m3>;
  if (side.dtype == Dtype::e5m2) return side.token_scales ? quantise_per_token<From, E5m2> : quantise<From, E5m2>;
  return copy_head<From>;
}

inline void append(const Append& call, const Rotation* rotation, int64_t first_token, int64_t end_token) {
  const Pool& pool = call.pool;
  const Side keys = pool.keys(), values = pool.values();
  const Encoder encode_key = with_float_format(call.dtype, [&]<class From>() { return encoder_of<From>(keys); });
  const Encoder encode_value = with_float_format(call.dtype, [&]<class From>() { return encoder_of<From>(values); });
  const auto pack = with_float_format(call.dtype, [&]<class From>() {
    return with_packed_format(pool.k_dtype, []<class Packed>() { return encode_token<Packed, From>; });
  });
  const auto rotate = with_float_format(call.dtype, []<class Format>() { return rotate_head<Format>; });
  Angles angles;
  alignas(Floats) std::byte copy[kMaxKeyDim * sizeof(float)];
  const auto rotated = [&](const std::byte* key) -> const std::byte* {
    __builtin_memcpy(copy, key, pool.key_dim * call.k.item_size);
    rotate(copy + rotation->k_first * call.k.item_size, angles);
    return copy;
  };
  for (int64_t token = first_token; token < end_token; ++token) {
    const int64_t slot = call.slots.values.integer(token);
    if (rotation && (slot >= 0 || rotation->q)) {
      load_angles(*rotation, token, angles);
      for (int64_t head = 0; head < rotation->q_heads; ++head) {
        rotate(rotation->q.address(token, head, rotation->q_first), angles);
      }
    }
    if (slot < 0) continue;
    const int64_t page = slot / pool.extent.page_size, offset = slot % pool.extent.page_size;
    if (is_packed(pool.k_dtype)) {
      const std::byte* const key = call.k.address(token);
      pack(rotation ? rotated(key) : key, pool.k.address(page, offset), pool.v.address(page, offset));
      continue;
    }
    const auto write_side = [&](const View<3>& from, const Side& to, Encoder encode, bool rotates) {
      const std::byte* const source = from.address(token);
      std::byte *const codes = to.codes.address(page, offset), *const scales = to.token_scales.address(page, offset);
      const int64_t source_step = from.step(1), code_step = to.codes.step(2), scale_step = to.token_scales.step(2);
      for (int head = 0; head < pool.kv_heads; ++head) {
        const float scale = scale_of(to.head_scale, head);
        const std::byte* const row = source + head * source_step;
        encode(rotates ? rotated(row) : row, codes + head * code_step, scales + head * scale_step, to.dim, scale);
      }
    };
    write_side(call.k, keys, encode_key, rotation);
    if (call.v) write_side(call.v, values, encode_value, false);
  }
}

}  // namespace pagefold::PAGEFOLD_ISA
