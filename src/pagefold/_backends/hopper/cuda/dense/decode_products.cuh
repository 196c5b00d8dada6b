// Decode's two products, for a warp and a box of keys. Codes are widened in registers.
#pragma once

#include "common/mma.cuh"
#include "dense/decode_producer.cuh"
#include "dense/shrink.cuh"

namespace decode {

constexpr bool kEvenFirst = kKeyCoding.codes == Format::i8;  // the order in which K's codes widen soonest

// A tile's queries as a left operand.
class QueryOperand {
 public:
  // For all consumers.
  DEVICE QueryOperand(Queries& queries, int warp) : row_(queries.pairs[lane_id() / 4]) {
    if constexpr (kShrinks) {
      if (warp < 2) {
        u32* row = row_ + 8 * warp * kQueryRow;
        const auto piece = [&](int i) -> uint2& { return reinterpret_cast<uint2*>(row)[4 * i + lane_id() % 4]; };
        row[kKeyDim / 2] = __float_as_uint(shrink_rows<kKeyDim / 16>(piece));
      }
      named_sync(kMeeting, kThreads);
    }
    UNROLL for (int i = 0; i < kHeld; ++i) held_[i] = stored(i);
  }

  DEVICE float restore(int r) const { return kShrinks ? __uint_as_float(row_[8 * r * kQueryRow + kKeyDim / 2]) : 1.0f; }
  DEVICE u32 operator[](int i) const { return i < kHeld ? held_[i] : stored(i); }

 private:
  // Registers cannot hold all of the widest beside the sums.
  static constexpr int kHeld = clamped((kCoded ? 136 : 144) - kValueDim / 2, 0, kKeyDim / 4);

  // A thread reads four bytes of a key, so the columns are dealt out in the order in which those codes are widened.
  DEVICE u32 stored(int i) const {
    const int own = lane_id() % 4, later = i / 2 % 2;
    const u32* row = row_ + i % 2 * 8 * kQueryRow;
    if constexpr (kKeyCoding.is_nvfp4()) {
      const u32* pairs = row + i / 8 * 16 + 4 * own + i / 4 % 2;
      return __byte_perm(pairs[0], pairs[2], later ? 0x7632 : 0x5410);
    } else if constexpr (kEvenFirst) {
      const u32* pairs = row + i / 4 * 8 + 2 * own;
      return __byte_perm(pairs[0], pairs[1], later ? 0x7632 : 0x5410);
    } else {
      return row[i / 4 * 8 + (kKeyCoding.is_coded() ? 2 * own + later : own + 4 * later)];
    }
  }

  u32* row_;  // the first of the thread's two
  u32 held_[kHeld];
};

// Four matrices of 8 keys by 16 bytes, from a box's `step`th 32 bytes. `skew` is that of the thread's keys.
DEVICE uint4 load_keys(u32 box, int step, u32 skew) {
  const int lane = lane_id();
  if constexpr (kSkewed) {
    const u32 at = box + Keys::skewed_row(step / 4, lane / 4) + skew + lane % 4 * 4 + step % 4 * 32;
    const u32 later = at + 4 * Keys::copied_bytes(step / 4);
    return {load_shared<u32>(at), load_shared<u32>(at + 16), load_shared<u32>(later), load_shared<u32>(later + 16)};
  }
  const int key = lane % 8 + lane / 16 * 8, half = lane / 8 % 2;
  return load_matrices<false>(box + step / 4 * Keys::kPanelBytes + Keys::offset(key, step % 4 * 2 + half));
}

// The same, transposed, so that a thread has an even key and an odd one.
DEVICE uint4 load_values(u32 box, int step, uint2 skews, int lane) {
  if constexpr (kSkewed) {
    const auto matrix = [&](int first_key, int half) {
      const auto codes = [&](int odd) {
        const u32 row = Values::skewed_row(step / 4, odd) + (first_key / 2 + lane % 4) * Values::copied_bytes(step / 4);
        return load_shared<unsigned short>(box + row + (&skews.x)[odd] + lane / 4 * 2 + step % 4 * 32 + 16 * half);
      };
      return __byte_perm(codes(0), codes(1), 0x5410);
    };
    return {matrix(0, 0), matrix(8, 0), matrix(0, 1), matrix(8, 1)};
  }
  const int key = lane % 16, half = lane / 16;
  return load_matrices<true>(box + step / 4 * Values::kPanelBytes + Values::offset(key, step % 4 * 2 + half));
}

// With kScalesInRows, for `scale_columns`: the scales that follow the codes in a warp's boxes.
template <class Buffer>
DEVICE auto pairs_in_rows(u32 boxes, uint2 skews) {
  return [=](int j) {
    constexpr int kLast = Buffer::kPanels - 1, kCodes = Buffer::kRowBytes - 128 * kLast;
    const auto scale = [&](int odd) {
      const u32 row = Buffer::skewed_row(kLast, odd) + (j % 2 * 4 + lane_id() % 4) * Buffer::copied_bytes(kLast);
      return load_shared<float>(boxes + j / 2 * Buffer::kBoxBytes + row + (&skews.x)[odd] + kCodes);
    };
    return float2{scale(0), scale(1)};
  };
}

// scores[16 x 16] = query keys^T, for the box at `keys`, whose block scales are at `scales`.
DEVICE void multiply_keys(const QueryOperand& query, u32 keys, u32 scales, u32 skew, float* scores) {
  constexpr int kProducts = 16 / kKeyCoding.bits();
  scales += lane_id() / 4 * Keys::kBlockScales;
  UNROLL for (int i = 0; i < ceil_div(kKeyBytes, 32); ++i) {
    const uint4 m = load_keys(keys, i, skew);
    u32 a[4 * kProducts];
    UNROLL for (int j = 0; j < 4 * kProducts; ++j) a[j] = query[4 * kProducts * i + j];
    if constexpr (kKeyCoding.is_nvfp4()) {
      UNROLL for (int j = 0; j < 4; ++j) {
        if (32 * i + j % 2 * 16 >= kKeyBytes) continue;
        const u32 four = load_shared<u32>(scales, j / 2 * 8 * Keys::kBlockScales + 4 * i);
        const u32 own = widen<Format::e4m3>(__byte_perm(four, 0, 0x20 + lane_id() / 2 % 2 * 0x11)).x;
        const uint4 k = widen_nibbles((&m.x)[j], twice(own, j % 2));
        warp_mma<kKeyOperands>(scores + j / 2 * 4, a + j % 2 * 8, k.x, k.y);
        warp_mma<kKeyOperands>(scores + j / 2 * 4, a + j % 2 * 8 + 4, k.z, k.w);
      }
    } else if constexpr (kKeyCoding.is_coded()) {
      const auto wide = [](u32 codes) { return widen_bytes<kKeyCoding.codes, kKeyOperands, kEvenFirst>(codes); };
      const uint2 k[4] = {wide(m.x), wide(m.y), wide(m.z), wide(m.w)};
      UNROLL for (int j = 0; j < 4; ++j)
        if (32 * i + j % 2 * 16 < kKeyDim) warp_mma<kKeyOperands>(scores + j / 2 * 4, a + j % 2 * 4, k[j].x, k[j].y);
    } else {
      warp_mma<kKeyOperands>(scores, a, m.x, m.y);
      warp_mma<kKeyOperands>(scores + 4, a, m.z, m.w);
    }
  }
}

// The weighted values of a tile. If it has 8 rows or fewer, they are summed transposed, which halves the products.
// Elements 8j + 2i + e are then row 2t + e, column 16j + 8i + g, and the other half of the elements is unused.
template <int kRows>
struct Sums {
  float (&own)[kValueDim / 2];

  // For accumulators `2 * pair` and the next, whose values are `a` and `b`.
  DEVICE void add(int pair, const u32* weights, uint2 a, uint2 b) const {
    UNROLL for (int term = 0; term < kWeightTerms; ++term, weights += kScores / 2) {
      if constexpr (kRows == 1) {
        const u32 values[4] = {a.x, b.x, a.y, b.y};
        warp_mma<kValueOperands>(own + 8 * pair, values, weights[0], weights[2]);
      } else {
        warp_mma<kValueOperands>(own + 8 * pair, weights, a.x, a.y);
        warp_mma<kValueOperands>(own + 8 * pair + 4, weights, b.x, b.y);
      }
    }
  }

  DEVICE void scale(const float (&decay)[2]) const {
    const auto of_row = [&](int e) { return __shfl_sync(kWholeWarp, decay[0], lane_id() % 4 * 8 + 4 * e); };
    if constexpr (kRows == 2) {
      scale_rows(own, decay);
    } else {
      const float factors[2] = {of_row(0), of_row(1)};
      UNROLL for (int i = 0; i < kValueDim / 4; ++i) own[i / 4 * 8 + i % 4] *= factors[i % 2];
    }
  }

  // To the layout of mma.cuh.
  DEVICE void transpose() const {
    const int lane = opaque_lane(), holder = lane % 4 * 8 + lane / 8;
    UNROLL for (int i = 0; i < kValueDim / 2; i += 8) {
      const float given[4] = {own[i], own[i + 1], own[i + 2], own[i + 3]};
      UNROLL for (int j = 0; j < 4; ++j) {
        const auto row = [&](int e) { return __shfl_sync(kWholeWarp, given[j / 2 * 2 + e], holder + j % 2 * 4); };
        const float even = row(0), odd = row(1);
        own[i + j / 2 * 4 + j % 2] = lane & 4 ? odd : even;
      }
    }
  }
};

// sums += weights values, likewise. The codes in 16 bits land in separate accumulators: see `column_of`.
template <int kRows>
DEVICE void multiply_values(const u32* weights, u32 values, u32 scales, uint2 skews, Sums<kRows> sums) {
  // The widest have no registers in which to keep the addresses.
  const int lane = kValueDim > 192 && kCoded ? opaque_lane() : lane_id();
  UNROLL for (int i = 0; i < ceil_div(kValueBytes, 32); ++i) {
    const uint4 m = load_values(values, i, skews, lane);
    if constexpr (kValueCoding.is_nvfp4()) {
      const auto pairs_from = [&](int first) {  // of the thread's two keys, for each 16 bytes
        const auto four = [&](int key) {
          return load_shared<u32>(scales + lane % 4 * 2 * Values::kBlockScales, key * Values::kBlockScales + 4 * i);
        };
        return widen<Format::e4m3>(__byte_perm(four(first), four(first + 1), 0x6240 + lane / 16 * 0x1111));
      };
      const uint2 early = pairs_from(0), late = pairs_from(8);
      UNROLL for (int half = 0; half < 2 && 32 * i + 16 * half < kValueBytes; ++half) {
        const uint4 a = widen_nibbles(half ? m.z : m.x, (&early.x)[half]);
        const uint4 b = widen_nibbles(half ? m.w : m.y, (&late.x)[half]);
        sums.add(4 * i + 2 * half, weights, {a.x, b.x}, {a.y, b.y});
        sums.add(4 * i + 2 * half + 1, weights, {a.z, b.z}, {a.w, b.w});
      }
    } else if constexpr (kValueCoding.is_coded()) {
      const auto by_column = [](u32 codes) { return widen_bytes<kValueCoding.codes, kValueOperands, true>(codes); };
      const uint2 v[4] = {by_column(m.x), by_column(m.y), by_column(m.z), by_column(m.w)};
      UNROLL for (int j = 0; j < 4 && 32 * i + 8 * j < kValueDim; j += 2)
        sums.add(2 * i + j / 2, weights, {v[j].x, v[j + 1].x}, {v[j].y, v[j + 1].y});
    } else {
      sums.add(i, weights, {m.x, m.y}, {m.z, m.w});
    }
  }
}

}  // namespace decode
