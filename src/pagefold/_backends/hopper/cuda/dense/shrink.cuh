// Beside coded keys, queries are float16. A row of bfloat16 becomes that exactly once a power of two has brought its
// largest element to about 2^14. With kFp8Scores, prefill brings it to about 2^7, and rounds the row to e4m3.
#pragma once

#include "common/softmax.cuh"

constexpr bool kShrinks = kKeyOperands != kFormat;

// For 8 rows by a warp. The four threads of a row each have some `pieces` of it, at `piece(i)`.
class Shrink {
 public:
  template <class Piece>
  DEVICE Shrink(int pieces, float aim, Piece piece) {
    float largest = 0x1p-112f;  // so that the power is a normal number
#pragma unroll 4
    for (int i = 0; i < pieces; ++i) {
      const auto own = piece(i);
      UNROLL for (int j = 0; j < sizeof(own) / 4; ++j) {
        const float2 pair = wide((&own.x)[j]);
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      }
    }
    power_ = __float_as_uint(max_across_row(largest) * (1 / aim)) & 0x7f800000;
  }

  DEVICE float2 operator()(u32 pair) const {
    const float factor = __uint_as_float(0x7f000000 - power_);
    return {wide(pair).x * factor, wide(pair).y * factor};
  }
  // The factor that restores the row's products.
  DEVICE float restore() const { return __uint_as_float(power_); }

 private:
  DEVICE static float2 wide(u32 pair) {
    if constexpr (kFormat == Format::f16) return floats_of(pair);
    else return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }

  u32 power_;
};

// The scale of a shrunk row's products. It must be positive, and below this they are as good as 0 anyway.
DEVICE float restored(float scale, float restore) { return kCoded ? fmaxf(scale * restore, 0x1p-126f) : scale; }

// These work in place, and return the factor that restores.
template <int kPieces, class Piece>
DEVICE float shrink_rows(Piece piece) {
  const Shrink shrink(kPieces, 0x1p14f, piece);
#pragma unroll 4
  for (int i = 0; i < kPieces; ++i) {
    auto own = piece(i);
    UNROLL for (int j = 0; j < sizeof(own) / 4; ++j) {
      const float2 pair = shrink((&own.x)[j]);
      (&own.x)[j] = pack<kKeyOperands>(pair.x, pair.y);
    }
    piece(i) = own;
  }
  return shrink.restore();
}

// `piece(panel, index)` is of the thread's row. The codes of two panels fill the first of them.
template <int kPanels, class Piece>
DEVICE float round_rows_to_fp8(Piece piece) {
  const int own = opaque_lane() % 4;
  const Shrink shrink(2 * kPanels, 0x1p7f, [&](int i) { return piece(i / 2, 2 * own + i % 2); });
  UNROLL for (int panel = 0; panel < kPanels; ++panel) {
    const uint4 a = piece(panel, 2 * own), b = piece(panel, 2 * own + 1);
    __syncwarp();
    piece(panel / 2 * 2, panel % 2 * 4 + own) = {narrow(shrink(a.x), shrink(a.y)), narrow(shrink(a.z), shrink(a.w)),
                                                 narrow(shrink(b.x), shrink(b.y)), narrow(shrink(b.z), shrink(b.w))};
  }
  return shrink.restore();
}
