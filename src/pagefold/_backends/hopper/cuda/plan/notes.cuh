// A plan that each layer of a model fills anew notes its step's lengths, so that the next fill can keep what follows
// from them: see refills.py. A note is whether its plan serves any page table, and then three words for each offset.
#pragma once

#include "plan/snapshot.cuh"

// For a whole CTA. All get the same answer, since none writes the note that they read.
DEVICE bool repeats_last_step(const Step& step, bool takes_note) {
  if (!step.note) return false;
  bool same = step.last_note && step.last_note[0];
#pragma unroll 1
  for (int index = threadIdx.x; index <= step.requests; index += kPlanThreads) {
    const i64 words[3] = {step.offsets.raw(index * step.offsets.stride),
                          index < step.requests ? step.seq_lens.raw(index * step.seq_lens.stride) : 0,
                          kPageSize == 0 && step.key_offsets.address ? step.key_offset(index) : 0};
    if (step.last_note) UNROLL for (int i = 0; i < 3; ++i) same &= step.last_note[1 + 3ll * index + i] == words[i];
    if (takes_note) UNROLL for (int i = 0; i < 3; ++i) step.note[1 + 3ll * index + i] = words[i];
  }
  return __syncthreads_and(same);
}

// In a step that repeats the last: whether this CTA's part of the snapshot holds too.
DEVICE bool has_same_pages(const Step& step, int cta, int ctas) {
  bool same = true;
  if constexpr (kPageSize > 0) {
    constexpr int kSize = kPageSize ? kPageSize : 1;
    const Team team(step, ctas);
#pragma unroll 1
    for (int request = cta * team.count + team.own; request < step.requests; request += ctas * team.count) {
      const int keys = min(step.seq_lens[request], step.key_limit);
      const int cached = step.seq_lens[request] - (step.offsets[request + 1] - step.offsets[request]);
      const int lo = int(max(cached - reach_of(step, request, cached).back, 0ll));
      const int end = lo < keys ? (keys - 1) / kSize + 1 : 0;
      const int* const own = step.own_table + request * step.own_width;
#pragma unroll 4
      for (int column = lo / kSize + team.member; column < end; column += team.size)
        same &= step.table.entry(request, column) == own[column];
    }
  }
  return __syncthreads_and(same);
}
