// The planner: rows of bounds, then tiles, then a queue of shared prefixes, equal stripes of the decode tiles, and a
// queue of prefill jobs. That is one CTA's work. Beside it, others compare the page table's rows and take its snapshot.
#include "plan/mla.cuh"
#include "plan/notes.cuh"
#include "plan/prefixes.cuh"
#include "plan/queue.cuh"
#include "plan/slabs.cuh"
#include "plan/snapshot.cuh"
#include "plan/stripes.cuh"

// How many processors start on decode, so that the step ends soonest.
DEVICE int divide_processors(const Costs& costs, const Load& blocks, int prefill_tiles) {
  if (costs.decode_keys == 0 || blocks.total == 0) return costs.decode_keys ? kProcessors : 0;
  const float prefill_us = (blocks.total + kJobBlocks * prefill_tiles) * kKvHeads * costs.block_us();
  int best = kKvHeads;
  float soonest = -minus_infinity();
  for (int reading = kKvHeads; reading <= kProcessors; reading += kKvHeads) {
    const float read = costs.decode_us(reading);
    const float end = fmaxf(read, (prefill_us + reading * read) / kProcessors);
    if (end < 0.995f * soonest) best = reading, soonest = end;
  }
  return best;
}

// An invariant plan queues both kinds of tile.
DEVICE void queue_both(const Step& step, const Tiles& decode, const Tiles& prefill) {
  const Load reads(decode, kPrefillKeys), blocks(prefill, kPrefillKeys);
  const Costs costs{float(reads.total) * kPrefillKeys, decode.count, queue_slabs(step, prefill)};
  const int reading = divide_processors(costs, blocks, prefill.count), all = Room{}.count;
  const int slots = !decode.count ? 0 : prefill.count ? all / 2 : all;  // for decode
  Queue first = queue_tiles(step, kPrefillRound, prefill, blocks, costs.prefill_crew(reading), 0, {slots, all - slots});
  Queue second = queue_tiles(step, kDecodeRound, decode, reads, {reading}, 0, {0, slots});
  first.first_free = second.first_free = reading;
  second.interleaved_heads = kKvHeads;  // a page's heads are read together
  if (threadIdx.x == 0) step.work->queues[kPrefillRound] = first, step.work->queues[place_of(kDecodeRound)] = second;
}

// Returns whether requests share keys, which ties the plan to its page table.
DEVICE bool schedule_rows(const Step& step) {
  Workspace& work = *step.work;
  if (const int role = threadIdx.x; role < kProcessors) work.stripes[role] = {};
  if (kPageSize == 0 && threadIdx.x == 0) work.empty_tile = {.prefix = SegmentTree::kWhole};

  Tiles decode, prefill;
  list_tiles(step, decode, prefill);
  if constexpr (kLatent) return latent::deal_stripes(step, decode);
  if constexpr (kInvariant) return queue_both(step, decode, prefill), false;
  Load reads(decode, kDecodeKeys);
  const Tiles prefixes = take_prefixes(step, decode, reads);
  if constexpr (kFindsPrefixes) release_branches(step);
  if (prefixes.count) reads = {decode, kDecodeKeys};
  const Queue prefix_queue =
      queue_tiles(step, kPrefixRound, prefixes, {prefixes, kPrefillKeys}, {kProcessors}, kProcessors);

  const Load blocks(prefill, kPrefillKeys);
  const Costs costs{float(reads.total) * kDecodeKeys, decode.count, queue_slabs(step, prefill)};
  const int most = divide_processors(costs, blocks, prefill.count);
  const int reading = decode.count ? deal_stripes(step, decode, reads, most) : 0;
  const Crew crew = costs.prefill_crew(reading);
  const Queue prefill_queue = queue_tiles(step, kPrefillRound, prefill, blocks, crew, reading);
  if (threadIdx.x == 0) work.queues[kPrefixRound] = prefix_queue, work.queues[kPrefillRound] = prefill_queue;
  return prefixes.count > 0;
}

// A step of few tokens is one launch of `plan`. For more, `write_rows` runs first, on many processors.
extern "C" __global__ void __launch_bounds__(kPlanThreads, 1) write_rows(const __grid_constant__ Step step) {
  await_previous_kernel();
  admit_next_kernel();
  if (!repeats_last_step(step, false)) stage_chunk(step, blockIdx.x * kPlanThreads);
}

extern "C" __global__ void __launch_bounds__(kPlanThreads, 1) plan(const __grid_constant__ Step step) {
  PREFETCH_CODE(plan, step.code_bytes);
  await_previous_kernel();
  const bool repeats = repeats_last_step(step, blockIdx.x == 0);
  if (repeats) admit_next_kernel();
  if (blockIdx.x == 0) {
    const bool shares = !repeats && schedule_rows(step);
    if (step.note && threadIdx.x == 0) step.note[0] = !shares;
  } else if (!repeats || !has_same_pages(step, blockIdx.x - 1, gridDim.x - 1)) {
    if (kSharesKeys && !repeats) write_branches(step, blockIdx.x - 1, gridDim.x - 1);
    take_snapshot(step, blockIdx.x - 1, gridDim.x - 1);
  }
  if (!repeats) __threadfence();  // for `warm_up`, which reads before it waits
}
