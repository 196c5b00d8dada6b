// Rotary position embedding of one token's heads.
#pragma once

#include "formats.h"

namespace pagefold::PAGEFOLD_ISA {

// A position's cosines and sines: for each pair, or if pairs are neighbours for each element, the first's sine negated.
struct Angles {
  int dim;
  bool interleaved;
  float cos[kMaxKeyDim], sin[kMaxKeyDim];
};

inline void load_angles(const Rotation& rotation, int64_t token, Angles& angles) {
  const std::byte* const row = rotation.cos_sin.address(rotation.positions.integer(token));
  const int pairs = int(rotation.dim / 2);
  angles.dim = 2 * pairs, angles.interleaved = rotation.interleaved;
  with_float_format(rotation.dtype, [&]<class Format>() {
    for_each_chunk(pairs, [&](int pair, int left) PAGEFOLD_INLINE_LAMBDA {
      write(angles.cos + pair, load<Format>(row, pair, left));
      write(angles.sin + pair, load<Format>(row, pairs + pair, left));
    });
  });
  for (int pair = pairs - 1; angles.interleaved && pair >= 0; --pair) {
    const float cos = angles.cos[pair], sin = angles.sin[pair];
    angles.cos[2 * pair] = cos, angles.cos[2 * pair + 1] = cos;
    angles.sin[2 * pair] = -sin, angles.sin[2 * pair + 1] = sin;
  }
}

// In place. Each product is rounded, as on a GPU.
template <class Format>
void rotate_head(std::byte* head, const Angles& angles) {
  const auto at = [](const float* values, int left) PAGEFOLD_INLINE_LAMBDA { return read<Floats>(values, 4 * left); };
  if (angles.interleaved) {
    return for_each_chunk(angles.dim, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
      const Floats x = load<Format>(head, column, left), partner = shuffle<[](int lane) { return lane ^ 1; }>(x, x);
      store<Format>(head, column, left, x * at(angles.cos + column, left) + partner * at(angles.sin + column, left));
    });
  }
  const int pairs = angles.dim / 2;
  for_each_chunk(pairs, [&](int pair, int left) PAGEFOLD_INLINE_LAMBDA {
    const Floats x = load<Format>(head, pair, left), y = load<Format>(head, pairs + pair, left);
    const Floats cos = at(angles.cos + pair, left), sin = at(angles.sin + pair, left);
    store<Format>(head, pair, left, x * cos - y * sin);
    store<Format>(head, pairs + pair, left, y * cos + x * sin);
  });
}

}  // namespace pagefold::PAGEFOLD_ISA
