// Shared memory of the latent and the sparse kernel: one ring, through which pass a border with a tile's queries, then
// the tile's blocks of keys, and after the last tile an empty border. Runs of one tile have one between them too.
#pragma once

#include "common/mma.cuh"
#include "common/pipeline.cuh"

namespace latent {

constexpr int kRows = kDecodeRows, kKeys = kDecodeKeys, kRunBlocks = kRunKeys / kKeys;
constexpr int kStages = kValueDim == 512 ? 3 : 5;
constexpr int kHalfDim = kValueDim / 2, kRopeDim = kKeyDim - kValueDim;
// Fragments of the queries. The registers hold no more than this, and shared memory no more than the rest.
constexpr int kFrags = kKeyDim / 16, kHeldFrags = clamped(kFrags, 0, 31);
constexpr int kGroupThreads = 128, kQkRegisters = 184, kPvRegisters = 160;
constexpr int kQkMeeting = 1, kPvMeeting = 2;  // named barriers

static_assert(kValueDim % 256 == 0 && (kRopeDim == 0 || kRopeDim == 64) && kRows == kKeys);

// Always of 16-bit elements.
using Half = Stages<kHalfDim * 2 / kKvBytes, kKeys / kBoxKeys, kStages>;
using Rope = Stages<64 * 2 / kKvBytes, kKeys / kBoxKeys, kStages>;

// The left operand of a product of depth 16, unswizzled.
struct QueryFrag {
  uint4 pieces[kRows / 8][2][8];
};

struct Buffers {
  Half halves[2];  // of the columns that are both key and value
  Rope rope;       // the columns that only keys have; once those are used, the block's weights
  QueryFrag queries[clamped(kFrags - kHeldFrags, 1, kFrags)];
  float2 factors[kStages][kRows / 2];  // of a thread's two rows: the decay before a block, or what ends a tile
  Ring<kStages> rings[2];              // of each half; the second stands for `rope` too
  Barrier weighed[kStages], turn[kStages];
  u32 runs[kStages];  // with a border, unless kInvariant: the `RunFlags` of the run before it

  // Of the warps that fill a half, and that release each.
  DEVICE void init(int fillers, int first_half, int second_half) {
    rings[0].init(fillers, first_half), rings[1].init(fillers, second_half);
    for (int stage = 0; stage < kStages; ++stage) weighed[stage].init(4), turn[stage].init(4);
  }
};

// Left to itself, the compiler would read the CTA's rank in its cluster anew for each use of this address.
template <class Shared>
DEVICE Shared& shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return *static_cast<Shared*>(__cvta_shared_to_generic(uniform(opaque(shared_address(memory)))));
}

// A place in the ring.
struct Place {
  int stage = 0;
  u32 lap = 0;

  DEVICE void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }
  DEVICE Place previous() const { return stage ? Place{stage - 1, lap} : Place{kStages - 1, lap ^ 1}; }
};

// In a cluster, the high bits of an address name the CTA, and a descriptor has no room for them.
template <class Buffer>
DEVICE Operand<Buffer::kGroupBytes> operand_of(const Buffer& buffer, Place place) {
  return Operand<Buffer::kGroupBytes>(buffer.at(0) % (1 << 18) + place.stage * Buffer::kBytes);
}

DEVICE void arrive_for_warp(Barrier& barrier) {
  __syncwarp();
  barrier.arrive_as_warp();
}

DEVICE float2& own_factors(Buffers& shared, Place place, int warp) {
  return shared.factors[place.stage][8 * warp + opaque(threadIdx.x) % 32u / 4];
}

// In an invariant plan, a border brings row_max and row_sum of a thread's two rows, in place of their queries' rope.
DEVICE float4& own_state(Buffers& shared, Place place, int warp) {
  char* rows = shared.rope.bytes + place.stage * Rope::kBytes + warp * Rope::kBoxBytes;
  return reinterpret_cast<float4*>(rows)[opaque(threadIdx.x) % 32u / 4];
}

}  // namespace latent
