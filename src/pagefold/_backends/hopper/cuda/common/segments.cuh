// Where an invariant plan cuts a tile's keys, and in what order they combine: see docs/internals/invariance.md.
// A position numbers a request's blocks of keys. A node at `level` is the positions that agree but for that many low
// bits. Segments are the leaves, and sink tokens lie at position 0. Splits are the nodes at a tile's `span`.
#pragma once

#include "common/runs.cuh"

class SegmentTree {
 public:
  static constexpr int kKeys = kLatent ? kDecodeKeys : kPrefillKeys, kWhole = 30;

  DEVICE explicit SegmentTree(const Tile& tile)
      : first_(u32(tile.lo) / kKeys),
        last_(max((tile.hi - 1) / kKeys, first_)),
        sinks_(Blocks(tile, kKeys).sink_count()) {}

  // The block at which the run of `block` ends: with its segment, at a multiple of kRunKeys, or with the sinks.
  DEVICE int end_of(int block) const {
    if (block < sinks_) return min((block >> kRunLevel) + 1 << kRunLevel, sinks_);
    return end_of_node(position_of(block), min(leaf_level(position_of(block)), kRunLevel));
  }

  // For splits of at most `limit` blocks, or of single segments.
  DEVICE int span_for(int limit) const {
    const int span = max(31 - __clz(limit), leaf_level(last_));
    return last_ - first_ >= limit && splits(span) > 1 ? span : kWhole;
  }
  DEVICE int splits(int span) const { return (last_ >> span) - (first_ >> span) + 1; }
  DEVICE int slots(int span) const { return span == kWhole ? 0 : splits(span) + (sinks_ > 0); }
  DEVICE int split_of(int block, int span) const {
    return (max(position_of(block), first_) >> span) - (first_ >> span);
  }
  DEVICE int begin_of(int split, int span) const {
    return split ? end_of_node((first_ >> span) + split - 1 << span, span) : 0;
  }

  // Takes a warp's state of the run that ends with `block` up the tree, until it has to wait. Returns whether it
  // reached the root. A segment's runs combine in a row. Within a split, the earlier sibling waits on this processor's
  // stack. Above, both go to the tile's slots, and the second to arrive goes on.
  DEVICE bool climb(const Layer& layer, Splitting splitting, int block, int head, int warp, float (&row_max)[2],
                    float (&row_sum)[2], float (&sums)[kOwnSums]) {
    first_ = uniform(first_), last_ = uniform(last_), sinks_ = uniform(sinks_);
    const int position = position_of(uniform(block)), leaf = leaf_level(position), span = uniform(splitting.span);
    u32 flags = 0;
    if (__builtin_expect(sinks_ || leaf > kRunLevel, 0)) {
      const int begin = position >> leaf ? end_of_node((position >> leaf << leaf) - 1, 0) : 0;
      flags = uniform(run_flags(end_of(begin) <= block, block + 1 < end_of_node(position, leaf)));
    }
    // Two levels below the leaves a run is the later sibling of those before it, and one below the earlier of the next.
    const int lowest = flags ? leaf - 2 : leaf;
#pragma unroll 1
    for (int level = lowest; level < leaf || (sinks_ ? 0 : first_) >> level != last_ >> level; ++level) {
      const int node = level < leaf ? leaf - 1 - level : position >> level, sibling = node ^ 1;
      if (level < leaf ? !(flags & (node ? kFollowsRun : kPrecedesRun))
                       : (sibling < first_ >> level || sibling > last_ >> level) && (sibling || !sinks_))
        continue;
      const bool within = level < span;
      // A node has the slot of its first split. Sink tokens have one of their own, ahead of the others.
      const auto slot = [&](int of) {
        const int height = level < leaf ? kOctaveBits + 1 : of < 2 ? kOctaveBits : level - leaf;
        if (within) return kPrefillSlots + own_processor() * kStack + height;
        const int split = (max(of << level, first_) >> span) - (first_ >> span);
        return (splitting.slot + split + (sinks_ && of)) * kKvHeads + head;
      };
      const auto partial = [&](int of) { return &layer.scratch->prefill_partials[slot(of)][warp][0][opaque_lane()]; };
      if (!within || node < sibling) {
        store_partial(partial(node), row_max, row_sum, sums);
        if (within) return false;
        __syncwarp();
        const bool last = lane_id() == 0 && arrive_last(&layer.counters->prefill_arrivals[slot(node | 1)][warp], 2);
        if (!__any_sync(kWholeWarp, last)) return false;
        __syncwarp();
      }
      combine_partial(partial(sibling), row_max, row_sum, sums);
    }
    return true;
  }

 private:
  // Far out, segments grow: there are 16 to each doubling of the position. That bounds the stack.
  static constexpr int kOctaveBits = 4, kRunLevel = kKeys == 64 ? 8 : 7;
  static_assert(kKeys << kRunLevel == kRunKeys);
  static_assert(!kInvariant || kStack == kOctaveBits + 2);

  DEVICE static int leaf_level(int position) { return 31 - __clz(max(position >> kOctaveBits, kSegmentKeys / kKeys)); }
  DEVICE int position_of(int block) const { return block < sinks_ ? 0 : first_ + block - sinks_; }
  DEVICE int end_of_node(int position, int level) const {
    return sinks_ + max(min((position >> level) + 1 << level, last_ + 1) - first_, 0);
  }

  int first_, last_;  // the positions of the blocks that follow the sinks
  int sinks_;         // blocks
};
