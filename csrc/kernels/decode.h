// Decoding a cache's tokens whole, with all of their scales: for `read`, and for keys that are staged.
#pragma once

#include "nvfp4.h"
#include "packed.h"

namespace pagefold::PAGEFOLD_ISA {

template <class From, class To>
void convert(const std::byte* source, std::byte* target, int columns, float scale) {
  for_each_chunk(columns, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
    store<To>(target, column, left, load<From>(source, column, left) * From::kUnit * scale);
  });
}

// One head of a token of a cache that is not packed. No coding has both a float for each token and one for the head.
template <class To>
void decode_head(const Side& side, int kv_head, const std::byte* codes, const std::byte* scales, std::byte* target) {
  Floats products[nvfp4_vectors(kMaxKeyDim)];
  if (side.dtype == Dtype::nvfp4) {
    nvfp4_to_bf16(codes, scales, side.dim, products);
    codes = reinterpret_cast<const std::byte*>(products);
  }
  const float scale = side.has_float_scales() ? read<float>(scales) : scale_of(side.head_scale, kv_head);
  with_side_format(side.dtype, []<class From>() { return convert<From, To>; })(codes, target, side.dim, scale);
}

inline void read_tokens(const Read& call, int64_t first_token, int64_t end_token) {
  const Pool& pool = call.pool;
  const auto round_row = with_float_format(call.dtype, []<class To>() { return convert<Fp32, To>; });
  const auto unpack = with_packed_format(pool.k_dtype, []<class Packed>() { return decode_token<Packed, Fp32>; });
  std::byte floats[4 * kMaxKeyDim];
  for (int64_t token = first_token; token < end_token; ++token) {
    const int64_t slot = call.slots.values.integer(token);
    const int64_t page = slot / pool.extent.page_size, offset = slot % pool.extent.page_size;
    const auto read_side = [&](const Side& side, const View<3>& to) {
      for (int head = 0; head < pool.kv_heads; ++head) {
        if (slot < 0) {
          __builtin_memset(to.address(token, head), 0, side.dim * to.item_size);
          continue;
        }
        const std::byte* const codes = side.codes.address(page, offset, head);
        if (is_packed(side.dtype)) {
          unpack(codes, pool.v.address(page, offset), floats);
        } else {
          decode_head<Fp32>(side, head, codes, side.token_scales.address(page, offset, head), floats);
        }
        round_row(floats, to.address(token, head), side.dim, 1);
      }
    };
    read_side(pool.keys(), call.k);
    if (call.v) read_side(pool.values(), call.v);
  }
}

}  // namespace pagefold::PAGEFOLD_ISA
