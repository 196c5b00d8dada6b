// A ring of buffers in shared memory between a producer and its consumers.
#pragma once

#include "common/records.cuh"

// K or V in shared memory: stages of [group of 8 keys][panel][key][128 bytes], swizzled. Where elements are
// wider there than in the cache, half a stage more holds codes on their way.
template <int kDim, int kBoxes_, int kStages_, int kItem = kKvBytes>
struct Stages {
  static constexpr int kBoxes = kBoxes_, kStages = kStages_;
  static constexpr int kPanels = kDim * kItem / 128;
  static constexpr int kPanelBytes = 8 * 128, kGroupBytes = kPanels * kPanelBytes,
                       kBoxBytes = kBoxKeys / 8 * kGroupBytes;
  static constexpr int kBytes = kBoxes * kBoxBytes;

  static constexpr bool kWidens = kItem > kKvBytes, kByBoxes = kCopiesBoxes && !kWidens;
  // The warps that load it. One keeps only about 6 KB of plain copies in flight.
  static constexpr int kProducers = kByBoxes ? 1 : 2, kArrivals = kByBoxes ? 1 : 32 * kProducers;

  alignas(1024) char bytes[kStages * kBytes + kWidens * kBytes / 2];

  DEVICE u32 at(int stage) const { return shared_address(bytes) + stage * kBytes; }
  // Of a 16-byte piece of a key, within a stage.
  DEVICE static u32 offset(u32 key, u32 piece) {
    return key / 8 * kGroupBytes + piece / 8 * kPanelBytes + swizzled(key % 8, piece % 8);
  }
};

template <int kStages>
struct Ring {
  Barrier full[kStages], empty[kStages];

  DEVICE void init(int producers, int consumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumers);
    }
  }
};

// One warp's place in a ring.
template <int kStages>
class Cursor {
 public:
  DEVICE explicit Cursor(Ring<kStages>& ring) : ring_(&ring) {}

  DEVICE int stage() const { return stage_; }
  DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, lap_ ^= 1;
  }

  // Producer: waits for the stage to be free, and returns the barrier that announces its contents.
  DEVICE Barrier& acquire() {
    ring_->empty[stage_].wait(lap_ ^ 1);
    return ring_->full[stage_];
  }

  // Consumer.
  DEVICE void await() { ring_->full[stage_].wait(lap_); }
  DEVICE void release(int stage) {
    __syncwarp();
    ring_->empty[stage].arrive_as_warp();
  }
  DEVICE void release() {
    release(stage_);
    advance();
  }

 private:
  Ring<kStages>* ring_;
  int stage_ = 0;
  u32 lap_ = 0;
};
