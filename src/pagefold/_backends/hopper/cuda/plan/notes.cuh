// A plan that each layer of a model fills anew notes its step's lengths, so that the next fill can keep all but the
// snapshot: see refills.py. A note is whether its plan serves any page table, and then three words for each offset.
#pragma once

#include "plan/bounds.cuh"
#include "plan/collective.cuh"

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
