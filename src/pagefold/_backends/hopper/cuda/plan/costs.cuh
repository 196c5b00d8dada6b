// A cost model of the dense kernel, in microseconds on an H100. It needs to be right only in its ratios.
#pragma once

#include "plan/queue.cuh"

constexpr float kMemoryBytesPerUs = kHalved ? 1.5e6f : 3.0e6f;  // bytes are counted for one half
// What one processor decodes when memory is not the limit. Widening bounds it beside codes, whatever their size.
constexpr float kProcessorKeysPerUs = !kCoded ? 48e3f / (kKeyBytes + kValueBytes)
                                              : (kInvariant ? 20e3f : 36e3f) / (kKeyDim + kValueDim);
constexpr float kDecodeTileUs = kCoded ? 2.5f : 0.0f;  // over plain caches, it made small steps slower
constexpr float kBlockProducts = 2.0f * kPrefillRows * kPrefillKeys * (kKeyDim + kValueDim);
// One key of one head, in a step in which all processors decode.
constexpr float kMemoryKeyUs = kProcessors * (kKeyBytes + kValueBytes) / kMemoryBytesPerUs;
constexpr float kDecodeKeyUs = kMemoryKeyUs > 1 / kProcessorKeysPerUs ? kMemoryKeyUs : 1 / kProcessorKeysPerUs;
constexpr int kAll = 16;  // as a share

// Of a step.
struct Costs {
  float decode_keys;
  int decode_tiles;
  int laborious = kCoded || !kCopiesBoxes ? kAll : 0;  // of prefill's keys, those that producers widen or gather

  DEVICE constexpr float block_us() const { return kBlockProducts / (4.9e6f - 1.1e6f * laborious / kAll); }
  DEVICE float decode_us(int reading) const {
    const float work = kKvHeads * (decode_keys / kProcessorKeysPerUs + decode_tiles * kDecodeTileUs);
    return fmaxf(decode_keys * (kBytesAKey / kMemoryBytesPerUs), __fdividef(work, reading));
  }
  // The processors that decode then help with prefill.
  DEVICE Crew prefill_crew(int reading) const {
    return {kProcessors - reading, reading, reading ? decode_us(reading) / block_us() : 0.0f};
  }
};

// `Costs::laborious`. On pages of 1, a sample of the tiles' boxes shows how many are scattered.
DEVICE int laborious_share(const Step& step, const Tiles& tiles) {
  if (!kFindsBoxes || kCoded || tiles.count == 0) return Costs{}.laborious;
  const Tile& tile = tiles.first[i64{threadIdx.x} * tiles.count / kPlanThreads];
  const int boxes = max(tile.hi - tile.lo, 0) / kBoxKeys;
  const int key = tile.lo + kBoxKeys * __umulhi(threadIdx.x * 2654435761u, boxes);
  const auto page = [&](int key) { return u32(step.table.page(tile.source, key)); };
  return __syncthreads_count(boxes && page(key + kBoxKeys - 1) - page(key) != kBoxKeys - 1) * kAll / kPlanThreads;
}
