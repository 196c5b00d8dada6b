// How a PV warp brings its eight rows into a stage, and decodes them there. Each copy is of a long piece of one
// row: with 64 bytes of eight rows, a decode step is bound by the copies.
#pragma once

#include "sparse/call.cuh"

namespace sparse {

DEVICE u32 own_lane() { return opaque(threadIdx.x) % 32u; }
DEVICE u32 producer_warp() { return opaque(threadIdx.x) / 32u - 4; }
DEVICE uint4& piece_at(u32 address) { return *static_cast<uint4*>(__cvta_shared_to_generic(address)); }

// Where the rows go.
struct Target {
  const u32 columns, rope;

  DEVICE Target(const Shared& shared, int stage)
      : columns(shared.halves[0].at(stage) + producer_warp() * Half::kGroupBytes),
        rope(shared.rope.at(stage) + producer_warp() * Rope::kGroupBytes) {}

  // Of 64 columns.
  DEVICE u32 panel(u32 index) const { return columns + index / 4 * sizeof(Half) + index % 4 * Half::kPanelBytes; }
  DEVICE u32 last_panel() const { return kRopeDim ? rope : panel(7); }
};

// From a piece of a panel's first row to that of another.
DEVICE u32 in_row(u32 first, u32 row) { return (first ^ 16 * row) + 128 * row; }

// Lane i has the address of row i % 8, and bit i says whether that is real. Any other becomes zeros.
struct Rows {
  const char* own;
  u32 reals;

  DEVICE Rows(const void* own, bool real)
      : own(static_cast<const char*>(own)), reals(__ballot_sync(kWholeWarp, real)) {}

  DEVICE bool is_real(u32 row) const { return reals >> row & 1; }
  DEVICE const char* address_of(u32 row) const {
    return reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, reinterpret_cast<u64>(own), row));
  }
};

// The last kPieces of each row's last panel, which lie `offset` bytes into the row.
template <int kPieces, bool kStreams>
DEVICE void copy_tails(const Target& to, Rows rows, int offset) {
  const u32 lane = own_lane();
  UNROLL for (int first = 0; first < kWarpRows; first += 32 / kPieces) {
    const u32 row = first + lane / kPieces;
    const u32 target = to.last_panel() + swizzled(row, 8 - kPieces + lane % kPieces);
    const char* source = rows.address_of(row) + (offset + lane % kPieces * 16);
    if constexpr (kStreams) stream_or_zero<16>(target, source, rows.is_real(row));
    else copy_16_or_zero(target, source, rows.is_real(row));
  }
}

// The rows' ropes lie `rope_offset` bytes past `ropes`.
DEVICE void copy_plain(const Target& to, Rows rows, Rows ropes, int rope_offset) {
  const u32 lane = own_lane(), first = to.panel(lane / 8) + lane % 8 * 16;
  UNROLL for (int row = 0; row < kWarpRows; ++row) {
    const char* source = rows.address_of(row) + 16 * lane;
    UNROLL for (int half = 0; half < 2; ++half)
      copy_16_or_zero(in_row(first, row) + half * sizeof(Half), source + half * kHalfDim * 2, rows.is_real(row));
  }
  if constexpr (kRopeDim > 0) copy_tails<8, false>(to, ropes, rope_offset);
}

// Eight e2m1 codes as e4m3.
DEVICE uint2 e4m3_of(u32 nibbles) {
  const auto four = [&](u32 sizes, u32 signs) {
    return __byte_perm(0x3c383000, 0x4c484440, sizes) | __byte_perm(nibbles << 4, nibbles, signs) & 0x80808080;
  };
  const u32 sizes = nibbles & 0x77777777;
  return {four(sizes, 0x5140), four(sizes >> 16, 0x7362)};
}

// A lane has 16 columns of each row. The codes land side by side in the row's first panels, since scattered pieces take
// several times as long to copy, and the scales after them. Packed caches serve decodes, which read a key once.
template <class Keys>
class Packed {
 public:
  DEVICE static void copy(const Target& to, Rows rows, u32 own_slot) {
    const u32 lane = own_lane();
    const u32 first = has_codes(lane) ? place_of_codes(to, lane) : to.last_panel() + lane % 4 * 16;
    UNROLL for (int row = 0; row < kWarpRows; ++row)
      stream_or_zero<kCodeBytes>(in_row(first, row), rows.address_of(row) + lane * kCodeBytes, rows.is_real(row));
    if constexpr (kHasTail) copy_tails<kTailPieces, true>(to, rows, kTailEnd - 16 * kTailPieces);

    constexpr u32 kAllData = Keys::kPageSize * kStorage.data_bytes;
    constexpr u32 kCloser = kStorage.data_bytes - kStorage.scale_bytes;
    const u32 to_scales = kStorage.split ? kAllData - own_slot % Keys::kPageSize * kCloser : kOwnCodes;
    const u32 byte = lane / kWarpRows * 16;
    if (byte < kStorage.scale_bytes)
      stream_or_zero<kStorage.scale_bytes < 16 ? 8 : 16>(in_row(place_of_scales(to, byte), lane % kWarpRows),
                                                         rows.own + (to_scales + byte), own_slot != kNoSlot);
  }

  // Once the warp's copies have landed.
  DEVICE static void decode(const Target& at) {
    const u32 lane = own_lane(), landed = place_of_codes(at, lane);
    // Odd panels begin with the second piece, so that eight lanes meet all banks.
    const bool swapped = lane / 4 % 2;
    const u32 own = at.panel(lane / 4) + lane % 4 * 32 + swapped * 16;
    constexpr u32 kLanes = kStorage.scale_lanes;
    const u32 group = 16 * lane / kStorage.scale_group;
    const u32 run = group % kLanes * (kStorage.scale_bytes / kLanes);
    const u32 scales = place_of_scales(at, run + group / kLanes * kScaleBytes);
    const auto stored_codes = [&](int row) {
      if constexpr (kCodeBytes == 16) return piece_at(in_row(landed, row));
      else return *static_cast<const uint2*>(__cvta_shared_to_generic(in_row(landed, row)));
    };
    const auto stored_scale = [&](int row) {
      const void* at = __cvta_shared_to_generic(in_row(scales, row));
      return kScaleBytes == 4 ? *static_cast<const u32*>(at) : *static_cast<const unsigned char*>(at);
    };
    auto next = stored_codes(0);
    u32 next_scale = stored_scale(0);
    UNROLL for (int row = 0; row < kWarpRows; ++row) {
      const auto codes = next;
      const float scale = scale_of(next_scale);
      __syncwarp();  // all have read this row
      if (row + 1 < kWarpRows) next = stored_codes(row + 1), next_scale = stored_scale(row + 1);
      UNROLL for (int other = 0; other < 2; ++other) {
        const uint4 values = scaled(eight_of(codes, swapped != other), scale);
        store_shared_16_if(in_row(own ^ 16 * other, row), values, has_codes(lane));
      }
    }
    if constexpr (kStorage.fp8_rest) {
      const uint4 codes = piece_at(at.last_panel() + swizzled(lane / 4, 4 + lane % 4));
      __syncwarp();
      UNROLL for (int i = 0; i < 2; ++i)
        piece_at(at.last_panel() + swizzled(lane / 4, lane % 4 * 2 + i)) = scaled(eight_of(codes, i), 1.0f);
    } else if constexpr (kHasTail && kFormat == Format::f16)
      UNROLL for (int i = 0; i < 2; ++i) {
        const auto convert = [](u32 pair) {
          return pack<kFormat>(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
        };
        uint4& piece = piece_at(at.last_panel() + 512 * i + 16 * lane);
        piece = {convert(piece.x), convert(piece.y), convert(piece.z), convert(piece.w)};
      }
  }

 private:
  static constexpr Storage kStorage = Keys::kStorage;
  static constexpr int kCodeBytes = kStorage.codes == Codes::e2m1 ? 8 : 16;  // of 16 columns
  // A key's last 64 columns may be bfloat16, or e4m3. Lanes without codes bring their first half along.
  static constexpr bool kHasTail = kStorage.coded < kKeyDim;
  static constexpr int kTailPieces = kStorage.coded < kValueDim || kStorage.fp8_rest ? 4 : 8;
  static constexpr u32 kOwnCodes = kStorage.coded / 16 * kCodeBytes + 64 * kStorage.fp8_rest;
  static constexpr int kTailEnd = kStorage.fp8_rest ? kOwnCodes : kStorage.data_bytes;
  static constexpr int kScaleBytes = kStorage.scales == Scales::float32 ? 4 : 1;
  static_assert(kStorage.coded == kKeyDim - 64 * kHasTail && kStorage.coded <= kValueDim);
  static_assert(kStorage.data_bytes % 16 == 0 && kStorage.scale_group % 16 == 0);
  static_assert(kStorage.scale_bytes == 8 || kStorage.scale_bytes == 16 || kStorage.scale_bytes == 32);

  DEVICE static bool has_codes(u32 lane) { return 16 * lane < kStorage.coded; }
  DEVICE static u32 place_of_codes(const Target& to, u32 lane) {
    return to.columns + lane * kCodeBytes / 128 * Half::kPanelBytes + lane * kCodeBytes % 128;
  }
  DEVICE static u32 place_of_scales(const Target& to, u32 byte) { return to.panel(4) + byte; }

  // Half of a lane's codes, as e4m3.
  DEVICE static uint2 eight_of(uint4 codes, bool high) { return {high ? codes.z : codes.x, high ? codes.w : codes.y}; }
  DEVICE static uint2 eight_of(uint2 nibbles, bool high) { return e4m3_of(high ? nibbles.y : nibbles.x); }

  DEVICE static float scale_of(u32 stored) {
    if constexpr (kStorage.scales == Scales::float32) return __uint_as_float(stored);
    if constexpr (kStorage.scales == Scales::e4m3) return floats_of(widen<Format::e4m3>(stored).x).x;
    return __uint_as_float(max(stored << 23, 1u << 22));
  }

  // Eight e4m3 codes times their scale.
  DEVICE static uint4 scaled(uint2 codes, float scale) {
    const auto convert = [&](u32 halves) {
      const float2 wide = floats_of(halves);
      if constexpr (kFormat == Format::f16 || kStorage.scales == Scales::float32)
        return pack<kFormat>(wide.x * scale, wide.y * scale);
      // Codes, such scales and their products are all exact in bfloat16, so two are multiplied at once.
      u32 pair = upper_halves(wide);
      asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(upper_halves({scale, scale})));
      return pair;
    };
    const uint2 low = widen<Format::e4m3>(codes.x), high = widen<Format::e4m3>(codes.y);
    return {convert(low.x), convert(low.y), convert(high.x), convert(high.y)};
  }
};

}  // namespace sparse
