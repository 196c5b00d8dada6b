// Heads wider than 256 go to a cluster of two CTAs, each with half of the columns of q, K, V and the output. The two
// are one processor of the plan. They do the same work on a `Layer` each, and add each other's scores to their own.
#pragma once

#include "common/cluster.cuh"
#include "common/pipeline.cuh"
#include "common/softmax.cuh"

// Where the mate's scores arrive: N for each thread of a warp.
template <int N>
struct Inbox {
  float4 quads[kHalved ? N / 4 : 1][kHalved ? 32 : 1];
};

// Of each consumer warp: its inbox is full, and its mate's is empty.
using Inboxes = Ring<kHalved ? kWarps : 1>;

// One warp's. With kShared, warps w and w + 4 take turns at one inbox.
template <bool kShared>
class ScoreExchange {
 public:
  DEVICE ScoreExchange(Inboxes& inboxes, int warp) : inboxes_(inboxes), warp_(warp) {}

  // Beside codes the halves' `scales` differ, so they are applied first, and become 1.
  template <int N>
  DEVICE void add_mates(float (&scores)[N], float2& scales, Inbox<N>& inbox) {
    if constexpr (kCoded) scale_rows(scores, {scales.x, scales.y}), scales = {1.0f, 1.0f};
    Barrier& full = inboxes_.full[warp_];
    const u32 own = shared_address(&inbox.quads[0][opaque_lane()]), theirs = at_mate(own), done = at_mate(full.at());
    inboxes_.empty[warp_].wait(lap_ ^ goes_first());
    UNROLL for (int i = 0; i < N; i += 4) send_16(theirs + 128 * i, scores + i, done);
    full.expect_as_warp(sizeof(inbox));
    full.wait(lap_);
    u32 loaded = 0;
    UNROLL for (int i = 0; i < N; i += 4) {
      const uint4 quad = load_16(own + 128 * i);
      loaded |= quad.x;
      // Never fused with the scaling, so both CTAs get the same bits.
      UNROLL for (int j = 0; j < 4; ++j) scores[i + j] = __fadd_rn(scores[i + j], __uint_as_float((&quad.x)[j]));
    }
    __syncwarp();
    arrive_at_mate(inboxes_.empty[warp_ ^ 4 * kShared], loaded);
    lap_ ^= 1;
  }

  // A CTA must not leave before its mate's last arrival.
  DEVICE void finish() {
    if (kHalved && goes_first()) inboxes_.empty[warp_].wait(lap_ ^ 1);
  }

 private:
  DEVICE bool goes_first() const { return !kShared || warp_ < 4; }

  Inboxes& inboxes_;
  const int warp_;
  u32 lap_ = 0;
};

// Both CTAs take the same jobs, so the first draws the tickets and passes them on. Their consumers work in step, so it
// is never further ahead than a mailbox of jobs and one more.
class TicketRelay {
 public:
  static constexpr int kTickets = kHalved ? 8 : 1;

  DEVICE void init() {
    for (Barrier& full : full_) full.init(1);
  }

  // For a whole warp, after `earlier` others.
  template <class Draw>
  DEVICE u32 ticket(u32 earlier, Draw draw) {
    if constexpr (!kHalved) return draw();
    const u32 place = earlier % kTickets;
    if (rank_in_pair() == 0) {
      const u32 drawn = draw();
      send_4_as_warp(at_mate(shared_address(tickets_ + place)), drawn, at_mate(full_[place].at()));
      return drawn;
    }
    full_[place].expect_as_warp(4);
    full_[place].wait(earlier / kTickets % 2);
    return uniform(tickets_[place]);
  }

 private:
  Barrier full_[kTickets];
  u32 tickets_[kTickets];
};
