// Sums and maxima over the planner's one block of threads. Every thread must call them.
#pragma once

#include "ptx.cuh"

constexpr int kPlanThreads = 512;

template <class T>
struct Scan {
  T before, total;  // over the threads before this one, and over all
};

template <class T, class Combine>
__device__ __noinline__ Scan<T> scan(T value, Combine combine) {
  constexpr int kPlanWarps = kPlanThreads / 32;
  __shared__ T of_warp[kPlanWarps];
  const auto running = [&](T own, int width) {
    for (int distance = 1; distance < width; distance *= 2) {
      const T other = __shfl_up_sync(kWholeWarp, own, distance);
      if (lane_id() >= distance) own = combine(other, own);
    }
    return own;
  };
  value = running(value, 32);
  const int warp = threadIdx.x / 32;
  if (lane_id() == 31) of_warp[warp] = value;
  __syncthreads();
  const T warps = running(of_warp[lane_id() % kPlanWarps], kPlanWarps);
  __syncthreads();
  const T in_warp = __shfl_up_sync(kWholeWarp, value, 1), earlier = __shfl_sync(kWholeWarp, warps, max(warp - 1, 0));
  return {combine(warp ? earlier : T{}, lane_id() ? in_warp : T{}), __shfl_sync(kWholeWarp, warps, kPlanWarps - 1)};
}

// Values are not negative.
DEVICE Scan<i64> running_sum(i64 value) {
  return scan(value, [](i64 a, i64 b) { return a + b; });
}
DEVICE i64 sum_of(i64 value) { return running_sum(value).total; }
DEVICE int max_of(int value) {
  return scan(value, [](int a, int b) { return max(a, b); }).total;
}
