// The planner: rows of bounds, then tiles, then a queue of shared prefixes, equal stripes of the decode tiles, and a
// queue of prefill jobs. That is one CTA's work. Beside it, others take a snapshot of the page table.
#include "plan/mla.cuh"
#include "plan/prefixes.cuh"
#include "plan/queue.cuh"
#include "plan/slabs.cuh"
#include "plan/snapshot.cuh"
#include "plan/stripes.cuh"

// A cost model, in microseconds on an H100. It needs to be right only in its ratios.
constexpr float kMemoryBytesPerUs = kHalved ? 1.5e6f : 3.0e6f;  // bytes are counted for one half
// What one processor decodes when memory is not the limit. Widening bounds it beside codes, whatever their size.
constexpr float kProcessorKeysPerUs = !kCoded ? 48e3f / (kKeyBytes + kValueBytes)
                                              : (kInvariant ? 20e3f : 36e3f) / (kKeyDim + kValueDim);
constexpr float kDecodeTileUs = kCoded ? 2.5f : 0.0f;  // over plain caches, it made small steps slower
constexpr float kBlockProducts = 2.0f * kPrefillRows * kPrefillKeys * (kKeyDim + kValueDim);

// Of a step.
struct Costs {
  float decode_keys;
  int decode_tiles;
  bool is_widened;

  DEVICE float block_us() const { return kBlockProducts / (is_widened || (!kCoded && kCopiesBoxes) ? 4.9e6f : 3.8e6f); }
  DEVICE float decode_us(int reading) const {
    const float work = kKvHeads * (decode_keys / kProcessorKeysPerUs + decode_tiles * kDecodeTileUs);
    return fmaxf(decode_keys * (kBytesAKey / kMemoryBytesPerUs), __fdividef(work, reading));
  }
  // The processors that decode then help with prefill.
  DEVICE Crew prefill_crew(int reading) const {
    return {kProcessors - reading, reading, reading ? decode_us(reading) / block_us() : 0.0f};
  }
};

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

DEVICE void schedule_rows(const Step& step) {
  Workspace& work = *step.work;
  if (const int role = threadIdx.x; role < kProcessors) work.stripes[role] = {};
  if (kPageSize == 0 && threadIdx.x == 0) work.empty_tile = {.prefix = SegmentTree::kWhole};

  Tiles decode, prefill;
  list_tiles(step, decode, prefill);
  if constexpr (kLatent) return latent::deal_stripes(step, decode);
  if constexpr (kInvariant) return queue_both(step, decode, prefill);
  Load reads(decode, kDecodeKeys);
  const Tiles prefixes = take_prefixes(step, decode, reads);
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
}

// A step of few tokens is one launch of `plan`. For more, `write_rows` runs first, on many processors.
extern "C" __global__ void __launch_bounds__(kPlanThreads, 1) write_rows(const __grid_constant__ Step step) {
  await_previous_kernel();
  stage_chunk(step, blockIdx.x * kPlanThreads);
}

extern "C" __global__ void __launch_bounds__(kPlanThreads, 1) plan(const __grid_constant__ Step step) {
  PREFETCH_CODE(plan, step.code_bytes);
  await_previous_kernel();
  if (blockIdx.x == 0) schedule_rows(step);
  else take_snapshot(step, blockIdx.x - 1, gridDim.x - 1);
  __threadfence();  // for `warm_up`, which reads before it waits
}
