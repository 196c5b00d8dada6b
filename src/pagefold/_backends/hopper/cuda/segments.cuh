// Where an invariant plan cuts a tile's keys, and in what order the parts fold. docs/invariance.md draws the tree.
// A position numbers a request's blocks of keys. A node at `level` is the positions that agree but for that many low
// bits. Segments are the leaves, and sink tokens lie at position 0. Parts are the nodes at a tile's `span`.
#pragma once

#include "softmax.cuh"

class Segments {
 public:
  static constexpr int kKeys = kLatent ? kDecodeKeys : kPrefillKeys, kWhole = 30;

  DEVICE explicit Segments(const Tile& tile)
      : first_(u32(tile.lo) / kKeys),
        last_(max((tile.hi - 1) / kKeys, first_)),
        sinks_(Blocks(tile, kKeys).sink_count()) {}

  // The block at which the segment of `block` ends.
  DEVICE int end_of(int block) const { return end_of_node(position_of(block), leaf_level(position_of(block))); }

  // For parts of at most `limit` blocks, or of single segments.
  DEVICE int span_for(int limit) const {
    const int span = max(31 - __clz(limit), leaf_level(last_));
    return last_ - first_ >= limit && parts(span) > 1 ? span : kWhole;
  }
  DEVICE int parts(int span) const { return (last_ >> span) - (first_ >> span) + 1; }
  DEVICE int slots(int span) const { return span == kWhole ? 0 : parts(span) + (sinks_ > 0); }
  DEVICE int part_of(int block, int span) const { return (max(position_of(block), first_) >> span) - (first_ >> span); }
  DEVICE int begin_of(int part, int span) const {
    return part ? end_of_node((first_ >> span) + part - 1 << span, span) : 0;
  }

  // Takes a warp's state of the segment of `block` up the tree, until it has to wait for a sibling. Returns whether it
  // reached the root. Within a part, the earlier sibling waits on this processor's stack. Above, both go to the tile's
  // slots, and the second to arrive goes on.
  DEVICE bool climb(Workspace& work, Parting parting, int block, int head, int warp, float (&top)[2], float (&total)[2],
                    float (&sums)[kOwnSums]) {
    first_ = uniform(first_), last_ = uniform(last_), sinks_ = uniform(sinks_);
    const int position = position_of(uniform(block)), leaf = leaf_level(position), span = uniform(parting.span);
#pragma unroll 1
    for (int level = leaf; (sinks_ ? 0 : first_) >> level != last_ >> level; ++level) {
      const int node = position >> level, sibling = node ^ 1;
      if ((sibling < first_ >> level || sibling > last_ >> level) && (sibling || !sinks_)) continue;
      const bool within = level < span;
      // A node has the slot of its first part. Sink tokens have one of their own, ahead of the others.
      const auto slot = [&](int of) {
        if (within) return kPrefillSlots + int(blockIdx.x) * kStack + (of < 2 ? kOctaveBits : level - leaf);
        const int part = (max(of << level, first_) >> span) - (first_ >> span);
        return (parting.slot + part + (sinks_ && of)) * kKvHeads + head;
      };
      const auto stored = [&](int of) { return &work.prefill_partials[slot(of)][warp][0][opaque_lane()]; };
      if (!within || node < sibling) {
        store(stored(node), top, total, sums);
        if (within) return false;
        __syncwarp();
        const bool last = lane_id() == 0 && arrive_last(&work.prefill_arrivals[slot(node | 1)][warp], 2);
        if (!__any_sync(kWholeWarp, last)) return false;
        __syncwarp();
      }
      absorb(stored(sibling), top, total, sums);
    }
    return true;
  }

 private:
  // Far out, segments grow: there are 16 to each doubling of the position. That bounds the stack.
  static constexpr int kOctaveBits = 4, kQuads = kOwnSums / 4;
  static_assert(!kInvariant || kStack == kOctaveBits + 1);

  DEVICE static int leaf_level(int position) { return 31 - __clz(max(position >> kOctaveBits, kSegmentKeys / kKeys)); }
  DEVICE int position_of(int block) const { return block < sinks_ ? 0 : first_ + block - sinks_; }
  DEVICE int end_of_node(int position, int level) const {
    return sinks_ + max(min((position >> level) + 1 << level, last_ + 1) - first_, 0);
  }

  DEVICE static void store(float4* own, const float (&top)[2], const float (&total)[2], const float (&sums)[kOwnSums]) {
    UNROLL for (int i = 0; i < kQuads; ++i)
      __stcg(own + 32 * i, {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
    __stcg(own + 32 * kQuads, {top[0], top[1], total[0], total[1]});
  }

  // Without fused multiply-adds the two sides may change places, and one that saw nothing changes no bit.
  DEVICE static void absorb(const float4* other, float (&top)[2], float (&total)[2], float (&sums)[kOwnSums]) {
    const float4 state = __ldcg(other + 32 * kQuads);
    float own[2], theirs[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float other_top = r ? state.y : state.x, new_top = fmaxf(top[r], other_top);
      own[r] = fast_exp2(top[r] - reference_of(new_top)), theirs[r] = fast_exp2(other_top - reference_of(new_top));
      top[r] = new_top, total[r] = total[r] * own[r] + (r ? state.w : state.z) * theirs[r];
    }
    UNROLL for (int i = 0; i < kQuads; ++i) {
      const float4 quad = __ldcg(other + 32 * i);
      UNROLL for (int j = 0; j < 4; ++j) sums[4 * i + j] = sums[4 * i + j] * own[j / 2] + (&quad.x)[j] * theirs[j / 2];
    }
  }

  int first_, last_;  // the positions of the blocks that follow the sinks
  int sinks_;         // blocks
};
