// Sums and maxima over a CTA of the planner. Every thread must call them.
#pragma once

#include "common/ptx.cuh"

constexpr int kPlanThreads = 512;
constexpr int kPlanWarps = kPlanThreads / 32;

struct Scan {
  i64 before, total;  // over the threads before this one, and over all
};

__device__ __noinline__ Scan running_sum(i64 value) {
  __shared__ i64 of_warp[kPlanWarps];
  const auto running = [&](i64 own, int width) {
    for (int distance = 1; distance < width; distance *= 2) {
      const i64 other = __shfl_up_sync(kWholeWarp, own, distance);
      if (lane_id() >= distance) own += other;
    }
    return own;
  };
  const i64 in_warp = running(value, 32);
  const int warp = threadIdx.x / 32;
  if (lane_id() == 31) of_warp[warp] = in_warp;
  __syncthreads();
  const i64 warps = running(of_warp[lane_id() % kPlanWarps], kPlanWarps), own_warp = of_warp[warp];
  __syncthreads();
  return {__shfl_sync(kWholeWarp, warps, warp) - own_warp + in_warp - value,
          __shfl_sync(kWholeWarp, warps, kPlanWarps - 1)};
}

struct Tally {
  i64 sum;
  int most;
};

// The sum of `value`, which is not negative, and the maximum of `other`.
__device__ __noinline__ Tally tally(i64 value, int other) {
  __shared__ Tally of_warp[kPlanWarps];
  const auto across_warp = [](Tally own) {
    const auto third = [&](int shift) {
      return i64{__reduce_add_sync(kWholeWarp, u32(own.sum >> shift) % (1 << 21))} << shift;
    };
    return Tally{third(0) + third(21) + third(42), __reduce_max_sync(kWholeWarp, own.most)};
  };
  of_warp[threadIdx.x / 32] = across_warp({value, other});
  __syncthreads();
  const Tally warps = lane_id() < kPlanWarps ? of_warp[lane_id()] : Tally{0, other};
  __syncthreads();
  return across_warp(warps);
}

DEVICE i64 sum_of(i64 value) { return tally(value, 0).sum; }
DEVICE int max_of(int value) { return tally(0, value).most; }
DEVICE int min_of(int value) { return -max_of(-value); }
