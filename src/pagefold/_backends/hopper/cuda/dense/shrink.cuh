// Beside FP8, queries are float16. A row of bfloat16 becomes that exactly once a power of two has brought its largest
// element to about 2^14.
#pragma once

#include "common/softmax.cuh"

class Shrink {
 public:
  Shrink() = default;

  // The four threads of a row each give their pairs as `pair(i)`.
  template <class Pair>
  DEVICE Shrink(int pairs, Pair pair) {
    if constexpr (kOperands == kFormat) return;
    float largest = 0x1p-30f;
    UNROLL for (int i = 0; i < pairs; ++i) largest = fmaxf(largest, fmaxf(fabsf(low(pair(i))), fabsf(high(pair(i)))));
    factor_ = inverse(__uint_as_float(__float_as_uint(max_across_row(largest) * 0x1p-14f) & 0x7f800000));
  }

  DEVICE u32 operator()(u32 pair) const {
    return kOperands == kFormat ? pair : pack<kOperands>(low(pair) * factor_, high(pair) * factor_);
  }
  // The factor that restores the row's products.
  DEVICE float restore() const { return inverse(factor_); }

 private:
  DEVICE static float low(u32 pair) { return __uint_as_float(pair << 16); }
  DEVICE static float high(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
  DEVICE static float inverse(float power) { return __uint_as_float(0x7f000000 - __float_as_uint(power)); }

  float factor_ = 1.0f;
};
