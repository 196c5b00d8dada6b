// Sparse attention: a persistent CTA on each processor takes every gridDim.x-th job through the latent kernel's ring
// and products. docs/internals/hopper-latent.md draws the protocol.
#include "mla/products.cuh"
#include "sparse/producer.cuh"

namespace sparse {

class QkConsumer : QkProduct<true, 1> {
 public:
  DEVICE QkConsumer(const Call& call, Shared& shared, int warp) : QkProduct(shared, warp), call_(call) {}

  DEVICE void consume() {
    bool judges = false;
    UNROLL for (int i = 0; i < kSources; ++i)
      judges |= with_selection(call_, i, [&](auto keys) { return keys.may_fail(call_); });
    shared().judges = judges;

    float2 factors = {};
    u32 flags = 0, marks;
    for (u32 job = blockIdx.x; job < call_.jobs;) {
      cross_border<true>(factors, flags);
      softmax_ = {};
      if (!(flags & kPrecedesRun)) max_logit_[0] = max_logit_[1] = minus_infinity(), marks = 0;
      marks &= ~kEndsRun;
      do marks |= weigh();
      while (!(marks & (kEndsJob | kEndsRun)));
      if constexpr (kRuns) flags = run_flags(flags & kPrecedesRun, marks & kEndsRun);
      if (__builtin_expect(flags, 0)) end_run(flags, call_.runs[blockIdx.x]);
      if (!(flags & kPrecedesRun)) factors = finish(job, marks), job += gridDim.x;
    }
    admit_next_kernel();
    cross_border<false>(factors, flags);
  }

 private:
  DEVICE Shared& shared() const { return static_cast<Shared&>(shared_); }
  DEVICE const Note& note() const { return shared().notes[place_.stage]; }

  // Returns the block's marks.
  DEVICE u32 weigh() {
    u32 marks;
    bool gaps;
    multiply([&] {
      const uint2 present = reinterpret_cast<const uint2&>(note());
      gaps = __any_sync(kWholeWarp, ~(present.x & present.y));
      marks = __reduce_or_sync(kWholeWarp, note().marks[opaque(threadIdx.x) % kProducerWarps]);
    });
    if (gaps) {
      const uint2 present = reinterpret_cast<const uint2&>(note());
      const u32 skipped = opaque(threadIdx.x) % 4u * 2;
      const u32 columns = columns_of(present.x >> skipped, 0) | columns_of(present.y >> skipped, 1);
      hide_columns(scores_, {columns, columns});
    }
    if constexpr (kMaxLogits)
      UNROLL for (int i = 0; i < kKeys / 2; ++i) max_logit_[i / 2 % 2] = fmaxf(max_logit_[i / 2 % 2], scores_[i]);
    pass_weights(call_.scale * kLog2E, marks & (kEndsJob | kEndsRun), [] { fence_async_proxy(); });
    return marks;
  }

  // Reports what it finds.
  DEVICE bool is_bad(u32 job, u32 marks) const {
    if (__builtin_expect(marks < kHasBadSlot && !uniform(shared().judges), 1)) return false;
    const u32 token = tile_of(call_, opaque(job)) / kKvHeads;
    bool bad = false;
    UNROLL for (int i = 0; i < kSources; ++i) {
      const int fault = marks & kHasBadSlot << i ? call_.sources[i].slots_fault : 0;
      if (fault) report(call_.fault_word, fault, token);
      bad |= with_selection(call_, i, [&](auto keys) { return keys.judge(call_, token); }) || fault;
    }
    return bad;
  }

  // Returns what turns the sums of a whole tile into its output. A split leaves its partial for the combine instead.
  DEVICE float2 finish(u32 job, u32 marks) {
    const u32 lane = opaque(threadIdx.x) % 32u;
    float factors[2] = {};
    if (is_bad(job, marks)) softmax_.row_sum[0] = softmax_.row_sum[1] = not_a_number();
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = 16 * warp_ + lane / 4 + 8 * r;
      const float row_max = softmax_.row_max[r], row_sum = sum_across_row(softmax_.row_sum[r]);
      const float max_logit = kMaxLogits ? max_across_row(max_logit_[r]) * call_.scale : 0.0f;
      if (job >= call_.whole) {
        Partial& partial = call_.partials[job - call_.whole];
        partial.states[row] = {row_max, row_sum};
        if constexpr (kMaxLogits) partial.max_logit[row] = max_logit;
      } else if (const Head head(job, row); head.live) {
        factors[r] = finish_row(call_, head, row_max, row_sum, lane % 4 == 0);
        if constexpr (kMaxLogits) head.write_max_logit(call_, max_logit, row_sum);
      }
    }
    return {factors[0], factors[1]};
  }

  const Call& call_;
  float max_logit_[2];
};

class PvConsumer {
 public:
  DEVICE PvConsumer(const Call& call, Shared& shared, int half, int warp)
      : call_(call), shared_(shared), half_(half), warp_(warp), producer_(call, shared) {}

  // The ring starts empty, on the lap before its first.
  DEVICE void consume() {
    for (Place place{0, 1};; place.advance()) {
      const Content content = producer_.oldest();
      if (content >= kFirstSelection) {
        add_block<true>(sums_, shared_, place, half_, await_factors(place), [&] { producer_.prepare(place); });
      } else {
        if (content == kBorder && !cross_border(place)) return;
        producer_.prepare(place);
      }
      producer_.recycle(place);
    }
  }

 private:
  DEVICE float2 await_factors(Place place) const {
    shared_.weighed[place.stage].wait(place.lap);
    return own_factors(shared_, place, warp_);
  }

  // Ends the job before the border, if there is one. Returns whether another follows.
  DEVICE bool cross_border(Place place) {
    shared_.weighed[place.stage].wait(place.lap);
    if (producer_.recycled() == kNothing || (kRuns && !end_run(sums_, shared_, place, call_.runs))) return true;
    const float2 factors = own_factors(shared_, place, warp_);
    if (job_ < call_.whole) write_out(factors, shared_.halves[half_].at(place.stage) + warp_ * Half::kBoxBytes);
    else write_sums(call_.partials[job_ - call_.whole], sums_, half_, warp_, kGroup);
    UNROLL for (float& sum : sums_) sum = 0.0f;
    job_ += gridDim.x;
    return job_ < call_.jobs;
  }

  // By way of the warp's rows of the border, whose queries have been taken, so that each store is of whole lines.
  DEVICE void write_out(float2 factors, u32 staging) const {
    if (!Head(job_, 16 * warp_).live) return;
    const u32 lane = opaque(threadIdx.x) % 32u, target = staging + Half::offset(lane % 16, lane / 16);
    UNROLL for (int j = 0; j < kHalfDim / 16; ++j) {
      const auto pair = [&](int i, float factor) {
        return pack<kFormat>(sums_[8 * j + i] * factor, sums_[8 * j + i + 1] * factor);
      };
      store_matrices((target ^ j % 4 * 32) + j / 4 * Half::kPanelBytes,
                     {pair(0, factors.x), pair(2, factors.y), pair(4, factors.x), pair(6, factors.y)});
    }
    __syncwarp();
    const u32 source = staging + Half::offset(0, lane);
    short* out = Head(job_, 16 * warp_).out(call_) + half_ * kHalfDim + 8 * lane;
    UNROLL for (int first = 0; first < 16; first += 4) {
      uint4 pieces[4];
      UNROLL for (int row = first; row < first + 4; ++row)
        pieces[row % 4] = piece_at((source ^ row % 8 * 16) + row % 8 * 128 + row / 8 * Half::kGroupBytes);
      UNROLL for (int row = first; row < first + 4; ++row, out += call_.out_head_stride)
        store_16_if(out, pieces[row % 4], Head(job_, 16 * warp_ + row).live);
    }
  }

  const Call& call_;
  Shared& shared_;
  const int half_, warp_;
  u32 job_ = blockIdx.x;
  Producer producer_;
  float sums_[kHalfDim / 2] = {};
};

extern "C" __global__ void __launch_bounds__(3 * kGroupThreads, 1) attend(const __grid_constant__ Call call) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_id();
  if (threadIdx.x == 0) shared.init(kProducerWarps, kProducerWarps, 1);
  if (warp >= 4) prefetch_job<true>(call, blockIdx.x);
  __syncthreads();
  await_previous_kernel();
  if (warp < 4) {
    grow_registers<kQkRegisters>();
    QkConsumer(call, shared, warp).consume();
  } else {
    shrink_registers<kPvRegisters>();
    PvConsumer(call, shared, warp / 4 - 1, warp % 4).consume();
  }
}

// A CTA combines one row of a tile's splits, in their order.
extern "C" __global__ void __launch_bounds__(kQuads) combine_splits(const __grid_constant__ Call call) {
  const u32 tile = blockIdx.x / kGroup, row = blockIdx.x % kGroup;
  const Head head(call.whole + tile, row);
  const Partial* partials = call.partials + tile * call.splits;
  await_previous_kernel();
  admit_next_kernel();
  if (!head.live) return;

  const bool has_logit = kMaxLogits && lane_id() < call.splits;
  float max_logit = has_logit ? __ldcg(&partials[lane_id()].max_logit[row]) : minus_infinity();
  RowState slice;
  partials->combine<8>(slice, 1, call.splits, row, threadIdx.x);
  const float factor = finish_row(call, head, slice.row_max, slice.row_sum, threadIdx.x == 0);
  write_quad(head.out(call) + column_of(threadIdx.x), slice.sums[0], factor, true);
  if constexpr (kMaxLogits) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2)
      max_logit = fmaxf(max_logit, __shfl_xor_sync(kWholeWarp, max_logit, distance));
    if (threadIdx.x == 0) head.write_max_logit(call, max_logit, slice.row_sum);
  }
}

}  // namespace sparse
