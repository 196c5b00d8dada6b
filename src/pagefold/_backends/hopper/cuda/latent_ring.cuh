// The latent kernel's shared memory: one ring, through which pass a border with a tile's queries, then the tile's
// blocks of keys, and after the last tile an empty border.
#pragma once

#include "loader.cuh"
#include "mma.cuh"

namespace latent {

constexpr int kRows = kDecodeRows, kKeys = kDecodeKeys, kStages = 3;
constexpr int kHalfDim = kValueDim / 2, kRopeDim = kKeyDim - kValueDim;
// Of the scores' product. The registers hold no more queries than this, and shared memory no more than the rest.
constexpr int kSteps = kKeyDim / 16, kStepsInRegisters = 31;
constexpr int kGroupThreads = 128;
constexpr int kScoringMeeting = 1, kSummingMeeting = 2;  // named barriers

static_assert(kValueDim == 512 && (kRopeDim == 0 || kRopeDim == 64) && kRows == kKeys);

// Always of 16-bit elements.
using Half = Stages<kHalfDim * 2 / kKvBytes, kKeys / kBoxKeys, kStages>;
using Rope = Stages<64 * 2 / kKvBytes, kKeys / kBoxKeys, kStages>;

// The left operand of a product of depth 16, unswizzled.
struct QueryStep {
  uint4 pieces[kRows / 8][2][8];
};

// A holder of a split tile folds slice `rank` of `helpers`, or nothing if those are none.
struct Duty {
  int rank, helpers;
};

struct Shared {
  Half halves[2];  // of the columns that are both key and value
  Rope rope;       // the columns that only keys have; once those are used, the block's weights
  QueryStep queries[kSteps - kStepsInRegisters];
  float2 factors[kStages][kRows / 2];  // of a thread's two rows: the decay before a block, or what ends a tile
  Ring<kStages> rings[2];              // of each half; the second stands for `rope` too
  Barrier weighed[kStages], turn[kStages];
  Barrier landed[2][kStages];  // FP8 codes of each half, which are `full` once widened
  Table table;
  Duty duties[2];  // for the share's first tile, if others follow, and for its last

  DEVICE void init() {
    constexpr int kBlocks = kPaired ? 2 : 1;
    duties[0] = duties[1] = {};
    rings[0].init(4, 4 * kBlocks), rings[1].init(4, 8 * kBlocks);
    for (int stage = 0; stage < kStages; ++stage)
      weighed[stage].init(4), turn[stage].init(4), landed[0][stage].init(4), landed[1][stage].init(4);
  }
};

static_assert(sizeof(Shared) <= kSharedBytes);

// A place in the ring.
struct Place {
  int stage = 0;
  u32 lap = 0;

  DEVICE void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }
  DEVICE Place previous() const { return stage ? Place{stage - 1, lap} : Place{kStages - 1, lap ^ 1}; }
};

// In a cluster, the high bits of an address name the block, and a descriptor has no room for them.
template <class Buffer>
DEVICE Operand<Buffer::kGroupBytes> operand_of(const Buffer& buffer, Place place) {
  return Operand<Buffer::kGroupBytes>(buffer.at(0) % (1 << 18) + place.stage * Buffer::kBytes);
}

DEVICE void arrive_for_warp(Barrier& barrier) {
  __syncwarp();
  barrier.arrive_as_warp();
}

DEVICE float2& own_factors(Shared& shared, Place place, int warp) {
  return shared.factors[place.stage][8 * warp + opaque(threadIdx.x) % 32u / 4];
}

DEVICE float cache_scale(const Layer& layer) { return kFp8 ? *layer.k_scales : 1.0f; }
DEVICE int own_head() { return blockIdx.x % kKvHeads; }

// Registers and shared memory are full, so the share and its tiles are read anew at each use, from L1.
DEVICE const Share& share_of(const Layer& layer) { return layer.work->shares[blockIdx.x]; }

// A tile of the share.
struct Stint {
  const Share& share;
  const int index;
  const Tile& tile;

  // At the start, the share's own copy of its first tile saves a trip to memory.
  DEVICE Stint(const Layer& layer, int index, bool at_start = false)
      : share(share_of(layer)),
        index(index),
        tile(at_start && index == share.first_tile ? share.tile : layer.work->tiles()[index]) {}

  // Its blocks that are in the share.
  DEVICE int begin() const { return uniform(index == share.first_tile ? share.first_block : 0); }
  DEVICE int end() const {
    return uniform(index + 1 == share.end_tile ? share.end_block : Blocks(tile, kKeys).count());
  }
  DEVICE Holders holders() const {
    return index == share.first_tile ? share.of_first : index + 1 == share.end_tile ? share.of_last : Holders{0, 1};
  }
};

}  // namespace latent
