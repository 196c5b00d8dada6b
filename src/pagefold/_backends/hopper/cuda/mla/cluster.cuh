// PTX for a cluster of two CTAs that load the same keys, half each.
#pragma once

#include "common/ptx.cuh"

DEVICE int rank_in_pair() { return blockIdx.x % 2; }

// A barrier of all threads of both CTAs, which also shows each the other's new `Barrier`s.
DEVICE void sync_pair() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

// On the other CTA's copy of `barrier`.
DEVICE void arrive_at_mate(Barrier& barrier) {
  asm volatile("{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at];}"
               :
               : "r"(barrier.at()), "r"(rank_in_pair() ^ 1)
               : "memory");
}

// As `copy_box`, to the same place in both CTAs.
DEVICE void copy_box_to_pair(u32 target, const TensorMap& map, int slot, int panel, int page, Barrier& done,
                             u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {0, %2, %3, 0, %4}], [%5], %6, %7;" ::"r"(target),
      "l"(&map), "r"(slot), "r"(panel), "r"(page), "r"(done.at()), "h"(short{3}), "l"(policy)
      : "memory");
}
