// The planner: rows of bounds, then tiles, then a queue of shared prefixes, equal shares of the decode tiles, and a
// queue of prefill jobs.
#include "latent_shares.cuh"
#include "prefixes.cuh"
#include "queue.cuh"
#include "shares.cuh"

// A cost model, in microseconds on an H100. It needs to be right only in its ratios.
constexpr float kMemoryBytesPerUs = 3.0e6f;
constexpr float kProcessorBytesPerUs = kFp8 ? 36e3f : 48e3f;  // what one processor decodes when memory is not the limit
constexpr float kPrefillBlockUs =
    2.0f * kPrefillRows * kPrefillKeys * (kKeyDim + kValueDim) / (kFp8 || !kCopiesBoxes ? 3.8e6f : 4.9e6f);

// How many processors start on decode, and how many prefill gets on average, so that the step ends soonest.
struct Division {
  int reading, multiplying;
};

DEVICE Division divide_processors(const Load& reads, const Load& blocks, int prefill_tiles) {
  if (reads.total == 0 || blocks.total == 0) return {kProcessors, kProcessors};
  const float bytes = float(reads.total) * kDecodeKeys * kBytesAKey;
  const float prefill_us = (blocks.total + kJobBlocks * prefill_tiles) * kKvHeads * kPrefillBlockUs;
  int best = kKvHeads;
  float soonest = -minus_infinity();
  for (int reading = kKvHeads; reading <= kProcessors; reading += kKvHeads) {
    const float decode_us = __fdividef(bytes, fminf(reading * kProcessorBytesPerUs, kMemoryBytesPerUs));
    const float end = fmaxf(decode_us, (prefill_us + reading * decode_us) / kProcessors);
    if (end < 0.995f * soonest) best = reading, soonest = end;
  }
  return {best, min(int(prefill_us / soonest) + 1, kProcessors)};
}

DEVICE void schedule_rows(const Step& step) {
  Workspace& work = *step.work;
  if (threadIdx.x == 0) work.table = step.table, work.prefix_lists = {};
  if (threadIdx.x == 0) work.prefix_jobs_done = work.prefix_waits_done = work.role_claims = 0;
  if (const int role = threadIdx.x; role < kProcessors) work.roles_taken[role] = 0, work.shares[role] = {};
  if (const int slot = threadIdx.x; slot < kDecodeSlots)
    work.decode_arrivals[slot][0] = work.decode_arrivals[slot][1] = 0;
  for (int index = threadIdx.x; index < kPrefillSlots * kWarps; index += kPlanThreads)
    work.prefill_arrivals[index / kWarps][index % kWarps] = 0;

  Tiles decode, prefill;
  list_tiles(step, decode, prefill);
  if constexpr (kLatent) return latent::deal_shares(step, decode);
  Load reads(decode, kDecodeKeys);
  const Tiles prefixes = take_prefixes(step, decode, reads);
  if (prefixes.count) reads = {decode, kDecodeKeys};
  const Queue prefix_queue =
      queue_tiles(step, kPrefixRound, prefixes, {prefixes, kPrefillKeys}, kProcessors, kProcessors);

  const Load blocks(prefill, kPrefillKeys);
  const Division division = divide_processors(reads, blocks, prefill.count);
  const int reading = decode.count ? deal_shares(step, decode, reads, division.reading) : 0;
  const int multiplying = max(kProcessors - reading, division.multiplying);
  const Queue prefill_queue = queue_tiles(step, kPrefillRound, prefill, blocks, multiplying, reading);
  if (threadIdx.x == 0) work.queues[kPrefixRound] = prefix_queue, work.queues[kPrefillRound] = prefill_queue;
}

// A step of few tokens is one launch of `plan`. For more, `write_rows` runs first, on many processors.
extern "C" __global__ void __launch_bounds__(kPlanThreads, 1) write_rows(const __grid_constant__ Step step) {
  await_previous_kernel();
  stage_chunk(step, blockIdx.x * kPlanThreads);
}

extern "C" __global__ void __launch_bounds__(kPlanThreads, 1) plan(const __grid_constant__ Step step) {
  await_previous_kernel();
  schedule_rows(step);
  __threadfence();  // for `warm_up`, which reads before it waits
}
