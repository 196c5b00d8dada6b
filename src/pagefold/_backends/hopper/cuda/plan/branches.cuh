// Where each request branches off the earlier ones in the radix tree of their pages. To compare tables reads as much as
// to copy them, so it is work for the CTAs that take the snapshot. Requests meet kPlanThreads at a time, as a cohort.
#pragma once

#include "plan/bounds.cuh"
#include "plan/collective.cuh"

constexpr int kShortestPrefix = 512;
constexpr int kSharingTokens = kLatent ? kJointTokens / 2 : kDecodeTokens;  // the most of a request that shares

// How many leading keys the request's new tokens may share. Its tile has the last word.
DEVICE int shareable_keys(const Step& step, int request) {
  const int count = step.offsets[request + 1] - step.offsets[request], cached = step.seq_lens[request] - max(count, 0);
  const bool shares = count > 0 && count <= kSharingTokens && reach_of(step, request, cached).back >= cached;
  return shares ? min(step.local_key(cached + 1), step.key_limit) : 0;
}

// In a radix tree, two requests that have one page in common have all before it. Other tables make this a guess.
DEVICE int guess_common_blocks(const Step& step, int request, int other) {
  const auto agree = [&](int blocks) {
    return step.table.page(request, blocks * kPrefillKeys - 1) == step.table.page(other, blocks * kPrefillKeys - 1);
  };
  int least = kShortestPrefix / kPrefillKeys;
  int most = min(shareable_keys(step, request), shareable_keys(step, other)) / kPrefillKeys;
  if (most < least || !agree(least)) return 0;
  while (least < most) {
    const int middle = (least + most + 1) / 2;
    if (agree(middle)) least = middle;
    else most = middle - 1;
  }
  return least;
}

// How many leading keys of two requests, up to `reach`, lie on the same pages. For the whole CTA.
DEVICE int common_keys(const GivenTable& table, int request, int other, int reach) {
  constexpr int kSize = kPageSize ? kPageSize : 1, kAtOnce = 8;
  // In words, of which an int64 entry has two, so that nothing but a count stands between the loads.
  const u32 wide = table.values.entry_bytes / 8, words = ceil_div(reach, kSize) << wide;
  const auto word = [&](int row, u32 index) {
    const i64 entry = row * table.values.stride + (index >> wide) * table.column_stride;
    return reinterpret_cast<const int*>(table.values.address)[(entry << wide) + (index & wide)];
  };
  u32 same = words;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < same; first += kPlanThreads * kAtOnce) {
    int differences[kAtOnce];
    const auto index = [&](int i) { return min(first + kPlanThreads * i, words - 1); };
    UNROLL for (int i = 0; i < kAtOnce; ++i) differences[i] = word(request, index(i)) ^ word(other, index(i));
    UNROLL for (int i = 0; i < kAtOnce; ++i) same = differences[i] ? min(same, index(i)) : same;
  }
  return min_of(same == words ? reach : int(same >> wide) * kSize);
}

// For the whole CTA, with a thread for each earlier request of the cohort.
DEVICE Branch find_branch(const Step& step, int request) {
  const int first = request / kPlanThreads * kPlanThreads, other = first + threadIdx.x;
  const int guess = other < request ? guess_common_blocks(step, request, other) : 0;
  if (!__syncthreads_or(guess)) return {};
  const int deepest = max_of(guess), parent = min_of(guess == deepest ? other : request);
  return {parent - first, common_keys(step.table, request, parent, deepest * kPrefillKeys) / kPrefillKeys};
}

// For CTA `cta` of the `ctas` that do not schedule.
DEVICE void write_branches(const Step& step, int cta, int ctas) {
  for (int request = cta; request < min(step.requests, kSharingRequests); request += ctas) {
    const Branch branch = find_branch(step, request);
    if (threadIdx.x == 0) step.work->branches[request] = branch;
  }
  if (threadIdx.x == 0) arrive_last(step.arrivals, gridDim.x);
}

// These two are for the CTA that schedules. It waits only where requests begin alike, but always arrives afterwards,
// so that the counter returns to 0.
DEVICE void await_branches(const Step& step) {
  if (threadIdx.x == 0) await_count(step.arrivals, gridDim.x - 1);
  __syncthreads();
}
DEVICE void release_branches(const Step& step) {
  if (threadIdx.x == 0) atomicInc(step.arrivals, gridDim.x - 1);
}
