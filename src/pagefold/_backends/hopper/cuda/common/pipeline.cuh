// A ring of buffers in shared memory between a producer and its consumers.
#pragma once

#include "common/records.cuh"

// Of the dense kernel's shared memory, beside its buffers.
constexpr int kControlBytes = (2 + kHalved + (kCoded || kWidensAhead)) * 1024;

// K or V in shared memory: stages of swizzled panels of 8 keys by 128 bytes, in the order in which copies bring them.
// That is [group of 8 keys][panel] for whole boxes, and else [panel][group]. With kWide, codes are widened in place.
// A stage ends with its scales. Those of tokens, V's too, come with K. They are needed after its release, so a stage
// has room for two laps of them.
template <int kDim_, int kBoxes_, int kStages_, bool kValues = false, bool kWide = false, bool kTwoWarps = false>
struct Stages {
  static constexpr int kDim = kDim_, kBoxes = kBoxes_, kStages = kStages_, kKeys = kBoxes * kBoxKeys;
  static constexpr Coding kCoding = kValues ? kValueCoding : kKeyCoding;
  static constexpr bool kOfValues = kValues, kWidens = kWide && kCoding.is_coded(), kWhole = whole_boxes(kCoding, kDim);
  static constexpr bool kInSlabs = kWide && goes_in_slabs(kCoding);
  static constexpr int kRowBytes = kCoding.bytes(kDim), kPanels = ceil_div(kWide ? 2 * kDim : kRowBytes, 128);
  static constexpr int kGrowth = kWidens ? 16 / kCoding.bits() : 1;
  static constexpr int kPitch = kSkewed && !kWide ? 144 : 128;        // the room for a key's panel
  static constexpr int kPanelBytes = kWhole ? 1024 : kKeys * kPitch;  // these three are strides
  static constexpr int kGroupBytes = 8 * kPitch * (kWhole ? kPanels : 1), kBoxBytes = 2 * kGroupBytes;

  static constexpr int kBlockScales = ceil_div(kCoding.block_scale_bytes(kDim), 4) * 4;  // a key's room for them
  static constexpr int kTokenScales =
      kValues || (kScalesInRows && !kWide) ? 0 : kKeyCoding.per_token + kValueCoding.per_token;
  static constexpr int kBytes = ceil_div(kKeys * (kPitch * kPanels + kBlockScales + 8 * kTokenScales), 1024) * 1024;

  // The warps that load it. One keeps only about 6 KB of plain copies in flight.
  static constexpr int kProducers = kCopiesBoxes && !kTwoWarps ? 1 : 2;
  // Those that arrive for a block's copies: each warp, and where keys come one by one, each of its lanes too.
  static constexpr int kCopiers = kProducers * (kCopiesBoxes ? 1 : 1 + 32);

  alignas(1024) char bytes[kStages * kBytes];

  DEVICE u32 at(int stage) const { return shared_address(bytes) + stage * kBytes; }
  DEVICE u32 block_scales(int stage, int key) const {
    return at(stage) + kKeys * kPitch * kPanels + key * kBlockScales;
  }
  // Of each 16 keys, the four that are a consumer thread's columns lie together.
  DEVICE u32 token_scales(int stage, u32 lap, bool of_values, u32 key) const {
    key = key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
    return block_scales(stage, kKeys) + 4 * ((lap * kTokenScales + (of_values && kKeyCoding.per_token)) * kKeys + key);
  }
  // Of a 16-byte piece of a key, within a stage.
  DEVICE static u32 offset(u32 key, u32 piece) {
    return key / 8 * kGroupBytes + piece / 8 * kPanelBytes + swizzled(key % 8, piece % 8);
  }

  // In a slab, a box is a part of kPartBytes for each panel. This is where one lies in a stage.
  DEVICE static constexpr int part(int box, int panel) {
    return panel * (kWhole ? kPartBytes : kPanelBytes) + box * kBoxBytes;
  }

  // Where a copy lands, within its box. A panel of codes takes the first of the panels that it becomes.
  DEVICE static constexpr int landing(int panel, int odd) {
    return panel * kGrowth * kPanelBytes + odd * (kWidens && copied_bytes(panel) > 128 ? kPanelBytes : kGroupBytes);
  }
  DEVICE static constexpr int copied_bytes(int panel) {  // of a key
    return clamped(kRowBytes - 128 * panel, 0, 128) + 16 * kSkewed;
  }
  // With kSkewed: where a key's panel begins within its box, but for its skew.
  DEVICE static u32 skewed_row(int panel, u32 key) { return landing(panel, key % 2) + key / 2 * copied_bytes(panel); }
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

// The ring of a `Stages`. Codes that are to be widened have `landed` before they are `full`.
template <class Buffer>
struct KeyRing : Ring<Buffer::kStages> {
  Barrier landed[Buffer::kWidens ? Buffer::kStages : 1];

  DEVICE void init(int consumers) {
    Ring<Buffer::kStages>::init(Buffer::kWidens ? Buffer::kProducers : Buffer::kCopiers, consumers);
    if constexpr (Buffer::kWidens)
      for (Barrier& barrier : landed) barrier.init(Buffer::kCopiers);
  }
};

// One warp's place in a ring.
template <int kStages>
class Cursor {
 public:
  DEVICE explicit Cursor(Ring<kStages>& ring) : ring_(&ring) {}

  DEVICE int stage() const { return stage_; }
  DEVICE u32 lap() const { return lap_; }
  DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, lap_ ^= 1;
  }

  DEVICE Cursor before(int stages) const {
    Cursor earlier = *this;
    if ((earlier.stage_ -= stages) < 0) earlier.stage_ += kStages, earlier.lap_ ^= 1;
    return earlier;
  }

  // Producer: waits for the stage to be free, and returns the barrier that announces its contents.
  DEVICE Barrier& acquire() {
    ring_->empty[stage_].wait(lap_ ^ 1);
    return ring_->full[stage_];
  }

  DEVICE bool is_free() const { return __all_sync(kWholeWarp, ring_->empty[stage_].has_passed(lap_ ^ 1)); }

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
