// As in the latent kernel, each PV warp is the producer of its own rows of the ring: here from the jobs' slots.
#pragma once

#include "sparse/formats.cuh"

namespace sparse {

// By the PV warps. Before the previous kernel has ended, nothing may come as near as L1, where it would go stale.
template <bool kFirst>
DEVICE void prefetch_job(const Call& call, u32 job) {
  const u32 thread = opaque(threadIdx.x) - kGroupThreads;
  const Head head(tile_of(call, job), thread / 4);
  if (head.live) {
    UNROLL for (int line = 0; line < kValueDim / 64; line += 4) prefetch(head.q(call) + 64 * (line + thread % 4));
    if (kRopeDim > 0 && thread % 4 == 0) prefetch(head.q_rope(call));
  }
  UNROLL for (int i = 0; i < kSources; ++i)
    with_selection(call, i, [&]<class Keys>(Keys keys) {
      if (const void* count = keys.place_of_count(head.token)) kFirst ? prefetch(count) : prefetch_to_l1(count);
      const Source& source = keys.source;
      if (kFirst && !Keys::kPlanned && 16 * thread < source.width)
        prefetch(source.slots + head.token * source.token_stride + 16 * thread * source.column_stride);
    });
}

// What a stage holds.
enum Content : u32 { kNothing, kBorder, kFirstSelection, kSecondSelection };

class Producer {
 public:
  DEVICE Producer(const Call& call, Shared& shared) : call_(call), shared_(shared) {}

  // What the stage that is refilled next holds, and what the one before it held.
  DEVICE Content oldest() const { return Content(contents_ >> 2 * (kStages - 1) & 3); }
  DEVICE Content recycled() const { return Content(contents_ >> 2 * kStages & 3); }

  // Comes before each `recycle`, under a product if there is one. So it marks what that will load, in idle time.
  DEVICE void prepare(Place place) {
    const bool bad = with_selection(call_, in_second(), [&](auto keys) { return keys.is_bad(entry_); });
    const u32 ends = block_ + 1 >= end_ ? kEndsJob : block_ + 1 >= run_end() ? kEndsRun : 0;
    const u32 fault = __any_sync(kWholeWarp, bad) * (kHasBadSlot << in_second());
    shared_.notes[place.stage].marks[producer_warp()] = ends | fault;
    if constexpr (kAnyPacked) advance();
  }

  // The warp is done with a stage, and fills it anew. The wait for the other warps goes to decoding the block before,
  // or else to `advance`. A stage without a product is soon done, so there the copies go first.
  DEVICE void recycle(Place place) {
    const Content done = oldest();
    __syncwarp();
    Barrier& empty = shared_.rings[0].empty[place.stage];
    if (done != kNothing) empty.arrive_as_warp();
    if constexpr (!kAnyPacked) advance();
    if (done >= kFirstSelection) decode_before<0>(place);
    contents_ = contents_ << 2 | due_;
    if (due_ != kNothing) {
      if (done != kNothing) empty.wait(place.lap);
      due_ == kBorder ? load_border(place.stage) : load_block(place.stage);
      if constexpr (kAnyPacked) commit_copies();
    }
    if (done < kFirstSelection) decode_before<1>(place);
  }

 private:
  static constexpr bool kAnyPacked = kStorages[0].codes != Codes::none || kStorages[kLastStorage].codes != Codes::none;

  DEVICE static u32 own_row() { return kWarpRows * producer_warp() + own_lane() % kWarpRows; }
  DEVICE Barrier& full(int stage) const { return shared_.rings[0].full[stage]; }
  DEVICE void announce_copies(int stage) const { full(stage).hold_for_copies(), arrive_for_warp(full(stage)); }

  // Chooses what `recycle` loads, and looks up the block after it. Loads return in order, so that goes ahead of the
  // copies.
  DEVICE void advance() {
    due_ = next_;
    if (due_ >= kFirstSelection) {
      slot_ = with_selection(call_, in_second(), [&](auto keys) { return keys.slot_from(entry_, token(), column()); });
      next_ = ++block_ >= run_end() ? kBorder : Content(kFirstSelection + in_second());
    } else {
      if ((!kRuns || block_ >= end_) && (job_ += gridDim.x) < call_.jobs) start_job();
      run_end_ = min(end_, block_ + kRunBlocks);
      next_ = job_ < call_.jobs ? Content(kFirstSelection + in_second()) : kNothing;
    }
    const bool wanted = block_ < end_ && column() < (in_second() ? counts_[1] : counts_[0]);
    entry_ = with_selection(call_, in_second(), [&](auto keys) { return keys.find(token(), column(), wanted); }).read();
  }

  // Decodes what was loaded into the stage before `place`, once all but the last kLater loads have landed.
  template <int kLater>
  DEVICE void decode_before(Place place) const {
    if constexpr (kAnyPacked) {
      const Content content = Content(contents_ >> 2 * kLater & 3);
      if (content < kFirstSelection) return;
      with_selection(call_, content == kSecondSelection, [&]<class Keys>(Keys) {
        if constexpr (Keys::kStorage.codes != Codes::none) {
          await_groups<kLater>();
          __syncwarp();
          Packed<Keys>::decode({shared_, place.previous().stage});
          arrive_for_warp(full(place.previous().stage));
        }
      });
    }
  }

  DEVICE void load_border(int stage) const {
    if (next_ == kNothing) return arrive_for_warp(full(stage)), admit_next_kernel();
    const Head head(tile_, own_row());
    copy_plain({shared_, stage}, {head.q(call_), head.live}, {head.q_rope(call_), head.live}, 0);
    announce_copies(stage);
    if (job_ + gridDim.x < call_.jobs) prefetch_job<false>(call_, job_ + gridDim.x);
  }

  DEVICE void load_block(int stage) const {
    with_selection(call_, due_ == kSecondSelection, [&]<class Keys>(Keys keys) {
      const Rows rows(keys.address_of(slot_), slot_ != kNoSlot);
      shared_.notes[stage].present[producer_warp()] = rows.reals;
      if constexpr (Keys::kStorage.codes != Codes::none) Packed<Keys>::copy({shared_, stage}, rows, slot_);
      else copy_plain({shared_, stage}, rows, rows, kValueDim * 2), announce_copies(stage);
    });
  }

  // The selections' blocks lie end to end. A job without any has one that is empty, so it is no special case.
  DEVICE void start_job() {
    tile_ = uniform(tile_of(call_, job_));
    UNROLL for (int i = 0; i < kSources; ++i)
      counts_[i] = uniform(with_selection(call_, i, [&](auto keys) { return keys.count(token()); }));
    block_ = 0, end_ = first_blocks() + ceil_div(counts_[1], u32{kKeys});
    if (job_ < call_.whole) return;
    const u32 split = (job_ - call_.whole) % call_.splits;
    block_ = uniform(end_ * split / call_.splits), end_ = uniform(end_ * (split + 1) / call_.splits);
  }

  DEVICE u32 run_end() const { return kRuns ? run_end_ : end_; }
  DEVICE u32 token() const { return tile_ / kKvHeads; }
  DEVICE u32 first_blocks() const { return ceil_div(counts_[0], u32{kKeys}); }
  DEVICE bool in_second() const { return kSources > 1 && block_ >= first_blocks(); }
  DEVICE u32 column() const { return (block_ - (in_second() ? first_blocks() : 0)) * kKeys + own_row(); }

  const Call& call_;
  Shared& shared_;
  u32 job_ = blockIdx.x - gridDim.x, tile_, block_ = 0, end_ = 0, run_end_, counts_[2] = {};
  Content due_, next_ = kBorder;
  u32 slot_;          // of the lane's key in `due_`
  u32 contents_ = 0;  // two bits for each stage, the newest lowest
  u64 entry_ = 0;         // of the lane's key in `next_`
};

}  // namespace sparse
