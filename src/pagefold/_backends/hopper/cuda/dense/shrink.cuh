// Beside FP8, queries are float16. A row of bfloat16 becomes that exactly once a power of two has brought its largest
// element to about 2^14.
#pragma once

#include "common/softmax.cuh"

constexpr bool kShrinks = kOperands != kFormat;

// In place, for 8 rows by a warp. The four threads of a row each have kPieces of it, at `piece(i)`. Returns the factor
// that restores the row's products.
template <int kPieces, class Piece>
DEVICE float shrink_rows(Piece piece) {
  const auto low = [](u32 pair) { return __uint_as_float(pair << 16); };
  const auto high = [](u32 pair) { return __uint_as_float(pair & 0xffff0000); };
  const auto for_each_pair = [&](auto visit) {
#pragma unroll 4
    for (int i = 0; i < kPieces; ++i) {
      auto own = piece(i);
      UNROLL for (int j = 0; j < sizeof(own) / 4; ++j) visit((&own.x)[j]);
      piece(i) = own;
    }
  };
  float largest = 0x1p-30f;
  for_each_pair([&](u32 pair) { largest = fmaxf(largest, fmaxf(fabsf(low(pair)), fabsf(high(pair)))); });
  const u32 power = __float_as_uint(max_across_row(largest) * 0x1p-14f) & 0x7f800000;
  const float factor = __uint_as_float(0x7f000000 - power);
  for_each_pair([&](u32& pair) { pair = pack<kOperands>(low(pair) * factor, high(pair) * factor); });
  return __uint_as_float(power);
}
