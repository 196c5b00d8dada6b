// PTX for a cluster of two CTAs, each the other's mate.
#pragma once

#include "common/ptx.cuh"

DEVICE int rank_in_pair() { return blockIdx.x % 2; }

// A barrier of all threads of both CTAs, which also shows each the other's new `Barrier`s.
DEVICE void sync_pair() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

// The same place in the mate's shared memory.
DEVICE u32 at_mate(u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank_in_pair() ^ 1));
  return address;
}

// One lane arrives for its warp, on the mate's copy of `barrier`.
DEVICE void arrive_at_mate(Barrier& barrier) {
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; @one mbarrier.arrive.shared::cluster.b64 _, [%0];}"
               :
               : "r"(at_mate(barrier.at()))
               : "memory");
}

// The same, once `loaded` has come. An arrival at the mate can overtake reads of shared memory, even past a fence.
DEVICE void arrive_at_mate(Barrier& barrier, u32 loaded) {
  asm volatile(
      "{.reg .pred one, zero, other; elect.sync _|one, 0xffffffff; setp.eq.and.u32 zero|other, %1, 0, one;"
      " @zero mbarrier.arrive.shared::cluster.b64 _, [%0]; @other mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
          at_mate(barrier.at())),
      "r"(loaded)
      : "memory");
}

// Stores to the mate, whose barrier at `done` counts the bytes as it does a copy's.
DEVICE void send_16(u32 target, const float* quad, u32 done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(target), "f"(quad[0]), "f"(quad[1]), "f"(quad[2]), "f"(quad[3]), "r"(done)
               : "memory");
}
DEVICE void send_4_as_warp(u32 target, u32 word, u32 done) {
  asm volatile(
      "{.reg .pred one; elect.sync _|one, 0xffffffff;"
      " @one st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];}" ::"r"(target),
      "r"(word), "r"(done)
      : "memory");
}

// As `copy_box`, to the same place in both CTAs.
DEVICE void copy_box_to_pair(u32 target, const TensorMap& map, Corner at, Barrier& done, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {0, %2, %3, 0, %4}], [%5], %6, %7;" ::"r"(target),
      "l"(&map), "r"(at.slot), "r"(at.across), "r"(at.page), "r"(done.at()), "h"(short{3}), "l"(policy)
      : "memory");
}
