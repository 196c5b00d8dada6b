// What a CTA of the latent kernel knows of its stripe.
#pragma once

#include "common/segments.cuh"
#include "mla/ring.cuh"

namespace latent {

// A holder of a split tile combines slice `rank` of `helpers`, or nothing if those are none.
struct Duty {
  int rank, helpers;
};

struct Shared : Buffers {
  Barrier landed[2][kStages];  // FP8 codes of each half, which are `full` once widened
  bool audits;
  Duty duties[2];  // for the stripe's first tile, if others follow, and for its last

  DEVICE void init() {
    constexpr int kCtas = kPaired ? 2 : 1;
    duties[0] = duties[1] = {};
    Buffers::init(4, 4 * kCtas, 8 * kCtas);
    for (int stage = 0; stage < kStages; ++stage) landed[0][stage].init(4), landed[1][stage].init(4);
  }
};

static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE float cache_scale(const Layer& layer) { return kFp8 ? *layer.k_scales : 1.0f; }
DEVICE int own_head() { return blockIdx.x % kKvHeads; }

// Registers and shared memory are full, so the stripe and its tiles are read anew at each use, from L1.
DEVICE const Stripe& stripe_of(const Layer& layer) { return layer.work->stripes[blockIdx.x]; }

// Whether a block lies past the prefix of a joint tile, and so is one member's.
DEVICE bool is_unshared(const Tile& tile, int index) {
  return kJoinsTiles && tile.prefix >= 0 && index >= tile.inner_hi / kKeys;
}

struct SourceBlock : Block {
  int source;
};

// For a whole warp. The keys have the numbers that their request gives them.
DEVICE SourceBlock block_of(const Layer& layer, const Tile& tile, int index) {
  if (!kJoinsTiles || !uniform(is_unshared(tile, index))) return {Blocks(tile, kKeys)[index], tile.source};
  const int first = index * kKeys;
  const u32 ended = __ballot_sync(kWholeWarp, layer.member(tile, opaque_lane()).end <= first);
  const Member& owner = layer.member(tile, __popc(ended));
  return {{first - owner.end + (owner.hi + kKeys - 1 & -kKeys), 0, owner.hi}, owner.request};
}

// A tile of the stripe.
struct StripeTile {
  static constexpr int kSkipped = -2;  // an index that is no stripe's first or last

  const Stripe& stripe;
  const int index;
  const Tile& tile;

  // At the start, the stripe's own copy of its first tile saves a trip to memory.
  DEVICE StripeTile(const Layer& layer, int index, bool at_start = false)
      : stripe(stripe_of(layer)),
        index(layer.overruns(layer.work->tiles()[index]) ? kSkipped : index),
        tile(!kPageSize && this->index == kSkipped    ? layer.work->empty_tile
             : at_start && index == stripe.first_tile ? stripe.tile
                                                      : layer.work->tiles()[index]) {}

  // Its blocks that are in the stripe.
  DEVICE int begin() const { return uniform(index == stripe.first_tile ? stripe.first_block : 0); }
  DEVICE int end() const {
    return uniform(index + 1 == stripe.end_tile ? stripe.end_block : Blocks(tile, kKeys).count());
  }
  // Of the run from `block` on, which is summed without a border. Unless kInvariant, the first is the short one.
  DEVICE int end_from(int block) const {
    return kInvariant ? uniform(SegmentTree(tile).end_of(block)) : block + 1 + u32(end() - block - 1) % kRunBlocks;
  }
  DEVICE Holders holders() const {
    return index == stripe.first_tile ? stripe.of_first : index + 1 == stripe.end_tile ? stripe.of_last : Holders{0, 1};
  }
};

}  // namespace latent
