// How one warp brings 16 rows into a stage: its half of their columns, and with the second half their rope.
#pragma once

#include "common/cluster.cuh"
#include "mla/stripe.cuh"

namespace latent {

// Where the rows go. FP8 lands in the upper half of their place, as a box of panels of 128 codes, and is widened there.
// Its rope lands as the end of a whole panel, since that is the least that a tensor map copies.
template <int kItem>
struct Landing {
  using Layout = Stages<kHalfDim * kItem / kKvBytes, 1, 1>;
  static constexpr int kRopePieces = 64 * kItem / 16, kFirstRopePiece = 8 - kRopePieces;

  const int half;
  const u32 columns, rope;

  DEVICE Landing(const Shared& shared, int stage, int half, int warp)
      : half(half),
        columns(shared.halves[half].at(stage) + (warp + 1) * Half::kBoxBytes - Layout::kBoxBytes),
        rope(shared.rope.at(stage) + warp * Rope::kBoxBytes) {}

  DEVICE bool has_rope() const { return kRopeDim > 0 && half == 1; }
};

// `Layer::keys` describes the two halves of the value as two heads, and `Layer::values` a key's last panel.
// Page -1 lies outside the tensor maps: nothing is read, and zeros arrive.
DEVICE void copy_boxes(const Layer& layer, const Landing<kKvBytes>& to, int page, int slot, bool for_both, u64 policy,
                       Barrier& done) {
  using Layout = Landing<kKvBytes>::Layout;
  const auto copy = [&](u32 target, const Side& side, int panel) {
    if constexpr (!kPaired) copy_box(target, side.boxes, {0, slot, panel, page}, done, policy);
    else if (for_both) copy_box_to_pair(target, side.boxes, {0, slot, panel, page}, done, policy);
  };
  done.expect_as_warp(Layout::kBoxBytes + (to.has_rope() ? Rope::kBoxBytes : 0));
  if (elected()) {
    copy(to.columns, layer.keys, to.half * Layout::kPanels);
    if (to.has_rope()) copy(to.rope, layer.values, 0);
  }
  __syncwarp();
}

// By plain copies. Lane i has the addresses of row i and of its rope. They become zeros unless it is `real`.
template <int kItem>
DEVICE void copy_rows(const Landing<kItem>& to, const void* own, const void* own_rope, bool real, Barrier& done) {
  using Layout = Landing<kItem>::Layout;
  constexpr u32 kPieces = 8 * Layout::kPanels, kRopePieces = Landing<kItem>::kRopePieces;
  // Of a row. Where keys come this way too, a lane takes a piece of every panel, and so needs fewer addresses.
  constexpr u32 kLanes = kByBoxes ? kPieces : 8;
  const u32 lane = opaque(threadIdx.x) % 32u, reals = __ballot_sync(kWholeWarp, real);
  const auto copy = [&](u32 target, const void* rows, u32 row, u32 offset, int panels = 1) {
    const char* source = reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, reinterpret_cast<u64>(rows), row));
    UNROLL for (int panel = 0; panel < panels; ++panel)
      copy_16_or_zero(target + panel * Layout::kPanelBytes, source + offset + 128 * panel, reals >> row & 1);
  };
  const u32 target = to.columns + Layout::offset(lane / kLanes, lane % kLanes);
#pragma unroll(kByBoxes ? 4 : 2)
  for (u32 first = 0; first < kBoxKeys; first += 32 / kLanes)
    copy((target ^ first % 8 * 16) + first % 8 * 128 + first / 8 * Layout::kGroupBytes, own,
         first + lane / kLanes, 16 * (to.half * kPieces + lane % kLanes), kPieces / kLanes);
  if (to.has_rope()) {
#pragma unroll 2
    for (u32 first = 0; first < kBoxKeys; first += 32 / kRopePieces) {
      const u32 row = first + lane / kRopePieces, piece = lane % kRopePieces;
      copy(to.rope + swizzled(row, to.kFirstRopePiece + piece), own_rope, row, 16 * piece);
    }
  }
  done.hold_for_copies();
  arrive_for_warp(done);
}

// FP8 codes in the format of the queries, which holds them exactly.
DEVICE uint4 widen_eight(u32 low, u32 high) {
  constexpr Format kCodes = kKeyCoding.codes;
  const uint2 first = widen_bytes<kCodes, kFormat>(low), second = widen_bytes<kCodes, kFormat>(high);
  return {first.x, first.y, second.x, second.y};
}

// In passes that each make two panels of 8 rows, and overwrite only codes that have been read. The last is the rope.
DEVICE void widen_in_place(const Landing<1>& at) {
  constexpr int kPairs = Half::kPanels;
  const u32 lane = opaque(threadIdx.x) % 32u, row = lane % 8, piece = lane / 8;
  const auto place = [](u32 address) -> uint4& { return *static_cast<uint4*>(__cvta_shared_to_generic(address)); };
  const auto write = [&](u32 panel, uint4 codes) {
    place(panel + swizzled(row, 2 * piece)) = widen_eight(codes.x, codes.y);
    place(panel + swizzled(row, 2 * piece + 1)) = widen_eight(codes.z, codes.w);
  };
#pragma unroll 1
  for (int pair = 0; pair < kPairs + at.has_rope(); ++pair) {
    const bool rope = pair == kPairs;
    const u32 source = (rope ? at.rope : at.columns + pair * 1024) + swizzled(row, rope ? 4 + piece : piece);
    const u32 target = rope ? at.rope : at.columns - Half::kGroupBytes + 2 * pair * Half::kPanelBytes;
    const uint4 first = place(source), second = place(rope ? source + 1024 : source ^ 64);
    __syncwarp();
    write(target, first), write(target + 1024, second);
  }
}

}  // namespace latent
