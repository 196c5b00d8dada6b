// A ring of buffers in shared memory between a producer and its consumers.
#pragma once

#include "ptx.cuh"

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
