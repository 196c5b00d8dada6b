// Writing new tokens into a cache.
#pragma once

#include "packed.h"

namespace pagefold::PAGEFOLD_ISA {

template <class From, class To>
void quantise(const std::byte* source, std::byte* target, int columns, float scale) {
  for_each_chunk(columns, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
    store<To>(target, column, left, load<From>(source, column, left) / scale);
  });
}

inline void append(const Append& call, int64_t first_token, int64_t end_token) {
  const Pool& pool = call.pool;
  const auto quantise_row = with_float_format(call.dtype, [&]<class From>() {
    return pool.dtype == Dtype::e4m3 ? quantise<From, E4m3> : quantise<From, E5m2>;
  });
  const auto encode = with_float_format(call.dtype, [&]<class From>() {
    return with_packed_format(pool.dtype, []<class Packed>() { return encode_token<Packed, From>; });
  });
  for (int64_t token = first_token; token < end_token; ++token) {
    const int64_t slot = call.slots.values.integer(token);
    if (slot < 0) continue;
    const int64_t page = slot / pool.extent.page_size, offset = slot % pool.extent.page_size;
    if (is_packed(pool.dtype)) {
      encode(call.k.address(token), pool.k.address(page, offset), pool.v.address(page, offset));
      continue;
    }
    const auto write_side = [&](const View<3>& from, const View<4>& to, const View<1>& scale, int64_t columns) {
      for (int64_t head = 0; head < pool.kv_heads; ++head) {
        const std::byte* const source = from.address(token, head);
        std::byte* const target = to.address(page, offset, head);
        if (scale) {
          quantise_row(source, target, int(columns), scale.real(head));
        } else {
          __builtin_memmove(target, source, columns * to.item_size);
        }
      }
    };
    write_side(call.k, pool.k, pool.k_scale, pool.key_dim);
    if (call.v) write_side(call.v, pool.v, pool.v_scale, pool.value_dim);
  }
}

}  // namespace pagefold::PAGEFOLD_ISA
