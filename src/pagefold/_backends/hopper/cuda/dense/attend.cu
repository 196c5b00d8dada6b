// The attention kernel: one persistent CTA on each processor. After any widening and shared prefixes it does its stripe
// of the decode tiles, if it has one, and then takes prefill jobs. In a mixed batch, some processors thus read memory
// while the others multiply.
#include "common/audit.cuh"
#include "dense/decode.cuh"
#include "dense/warm_up.cuh"
#include "dense/widening.cuh"

struct Shared {
  union {
    decode::Buffers decode;
    prefill::Buffers prefill;
  };
  decode::Control decode_control;
  prefill::Control prefill_controls[kQueues];
  Queue queues[kQueues];
  Stripe stripe;
  int role;  // the index of the stripe
  bool audits;
};

static_assert(sizeof(Shared) <= kSharedBytes);

// Prefill's keys come by TMA and are not widened, which leaves the scheduler a warp of its own.
constexpr bool kByBoxes = prefill::Keys::kProducers == 1;
constexpr bool kUsesMaps = kCopiesBoxes || kFindsBoxes;
constexpr int kProducerWarps = 4;
constexpr int kProducerRegisters = kByBoxes ? 40 : 56, kConsumerRegisters = kByBoxes ? 232 : 224;
// It schedules prefill jobs and copies decode queries. Where two warps load V, it is the second.
constexpr int kErrandWarp = 3;
constexpr int kWarmUpWarp = 8;
constexpr int kCtaThreads = 32 * (kProducerWarps + kWarps);

// `__syncthreads`, but that nobody waits for the warp that warms up: its trips to memory may outlast the kernel before.
DEVICE void meet_at_start(int warp) {
  constexpr int kOthers = 14, kAll = 15;  // named barriers
  __syncwarp();
  if (warp == kWarmUpWarp) return named_sync(kAll, kCtaThreads);
  named_arrive(kAll, kCtaThreads);
  named_sync(kOthers, kCtaThreads - 32);
}

// The buffers change hands between decode and prefill.
DEVICE void end_phase() {
  __syncwarp();
  fence_async_proxy();
  named_sync(0, kCtaThreads);
  if constexpr (kHalved) sync_pair();  // the mate writes to them too
}

// For a round that deals out no job beforehand. Its jobs are then on processors that run, so this cannot deadlock.
DEVICE void await_round(QueueCounters& counters, int jobs) {
  await_count(&counters.jobs_done, jobs * kWarps);
  if (arrive_last(&counters.waits_done, kProcessors)) counters.jobs_done = 0;
}

// In a mixed batch the low roles read at a processor's full rate, and a region of the chip that has too many of them
// holds the step up. CTAs land anywhere, so roles go by processor instead, whose numbers alternate between regions.
// A role that is taken in this launch (when CTAs share processors) passes to the next.
DEVICE int claim_role(Counters& counters) {
  int role = processor_id() % kProcessors;
  while (atomicExch(&counters.roles_taken[role], 1)) role = (role + 1) % kProcessors;
  if (arrive_last(&counters.role_claims, kProcessors))
    for (u32& taken : counters.roles_taken) taken = 0;
  return role;
}

template <Round kRound>
DEVICE void produce_round(const Layer& layer, Shared& shared, u32 warp) {
  constexpr int kSideWarps = prefill::Keys::kProducers;
  prefill::Control& control = shared.prefill_controls[place_of(kRound)];
  Mailbox& mailbox = control.mailbox;
  Scheduler scheduler(layer, kRound, shared.queues[place_of(kRound)], mailbox);
  bool more = warp == kErrandWarp && scheduler.post_first(shared.role);
  if (warp / kSideWarps == 0) {
    prefill::produce<kRound, false>(layer, shared.prefill, control, warp % kSideWarps, [&](const Job& job) {
      if (kByBoxes && job.asks(kRound)) mailbox.wanted.arrive_as_warp();
    });
  } else if (warp / kSideWarps == 1) {
    prefill::produce<kRound, true>(layer, shared.prefill, control, warp % kSideWarps, [&](const Job&) {
      if (!kByBoxes && warp == kErrandWarp) scheduler.post_next();
    });
  } else if constexpr (kByBoxes) {
    for (u32 parity = 0; more; parity ^= 1) {
      while (more && !scheduler.awaits_request()) more = scheduler.post_next();
      if (more) mailbox.wanted.wait(parity), more = scheduler.post_next();
    }
  }
}

DEVICE bool has_jobs(const Shared& shared, Round round) { return uniform(shared.queues[round].jobs) > 0; }

DEVICE bool decodes(const Shared& shared) { return uniform(shared.role < shared.queues[kPrefillRound].first_free); }

// A round whose results any processor may need.
template <Round kRound>
DEVICE void produce_for_all(const Layer& layer, Shared& shared, u32 warp) {
  if (!has_jobs(shared, kRound)) return;
  produce_round<kRound>(layer, shared, warp);
  if (threadIdx.x == 0) await_round(layer.counters->queues[kRound], shared.queues[kRound].jobs);
  end_phase();
  if constexpr (kRound == kWideningRound) fence_global_async_proxy();
}

template <bool kHasJobs>
DEVICE void produce(const Layer& layer, Shared& shared, u32 warp) {
  if constexpr (kWidensAhead && kHasJobs) produce_for_all<kWideningRound>(layer, shared, warp);
  if constexpr (kFindsPrefixes && kHasJobs) produce_for_all<kPrefixRound>(layer, shared, warp);
  if constexpr (kInvariant && kHasDecode) {
    if (decodes(shared)) produce_round<kDecodeRound>(layer, shared, warp);
  } else if constexpr (kHasDecode) {
    constexpr int kSideWarps = decode::Keys::kProducers;
    decode::Control& control = shared.decode_control;
    const bool errands = warp == kErrandWarp;
    if (warp / kSideWarps == 0)
      decode::produce<false>(layer, shared.stripe, shared.decode, control, warp % kSideWarps, false);
    else if (warp / kSideWarps == 1)
      decode::produce<true>(layer, shared.stripe, shared.decode, control, warp % kSideWarps, kSideWarps > 1 && errands);
    else if (errands) decode::produce_queries(layer, shared.stripe, shared.decode, control);
  }
  if constexpr (kHasJobs) {
    if (!has_jobs(shared, kPrefillRound)) return;
    if (decodes(shared)) end_phase();
    produce_round<kPrefillRound>(layer, shared, warp);
  }
}

template <bool kHasJobs>
DEVICE void consume(const Layer& layer, Shared& shared, int warp) {
  if constexpr (kWidensAhead && kHasJobs) {
    if (has_jobs(shared, kWideningRound)) {
      prefill::store_slabs(layer, warp, shared.prefill, shared.prefill_controls[kWideningRound]);
      end_phase();
    }
  }
  if constexpr (kFindsPrefixes && kHasJobs) {
    if (has_jobs(shared, kPrefixRound)) {
      prefill::Consumer<kPrefixRound>(layer, warp, shared.prefill, shared.prefill_controls[kPrefixRound]).consume();
      end_phase();
    }
  }
  if constexpr (kInvariant && kHasDecode) {
    prefill::Control& control = shared.prefill_controls[place_of(kDecodeRound)];
    if (decodes(shared) && warp < 4) prefill::Consumer<kDecodeRound>(layer, warp, shared.prefill, control).consume();
  } else if constexpr (kHasDecode) {
    decode::consume(layer, shared.stripe, warp, shared.decode, shared.decode_control);
  }
  if constexpr (kHasJobs) {
    if (!has_jobs(shared, kPrefillRound)) return;
    if (decodes(shared)) end_phase();
    prefill::Control& control = shared.prefill_controls[kPrefillRound];
    if (kStandsBy && warp >= 4 && uniform(shared.queues[kPrefillRound].short_tiles)) return prefill::stand_by(control);
    prefill::Consumer<kPrefillRound>(layer, warp, shared.prefill, control).consume();
  }
}

// Without kHasJobs, for a step whose queues are empty.
template <bool kHasJobs>
DEVICE void play_role(const Layer& layer, Shared& shared, int warp) {
  if (warp < kProducerWarps) {
    shrink_registers<kProducerRegisters>();
    produce<kHasJobs>(layer, shared, warp);
  } else {
    grow_registers<kConsumerRegisters>();
    shared.audits = needs_audit(layer);
    consume<kHasJobs>(layer, shared, warp - kProducerWarps);
    if (uniform(shared.audits)) audit(layer, kWarps);
  }
}

struct Halves {
  Layer layers[1 + kHalved];
};

#if HALVED  // the others are launched without clusters
#define CLUSTER __cluster_dims__(2)
#else
#define CLUSTER
#endif

extern "C" __global__ void __launch_bounds__(kCtaThreads, 1) CLUSTER attend(const __grid_constant__ Halves halves) {
  const Layer& layer = halves.layers[kHalved ? rank_in_pair() : 0];
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_id();
  PREFETCH_CODE(attend, layer.code_bytes);
  if (threadIdx.x == 0) shared.decode_control.init();
  if (threadIdx.x == 32) shared.prefill_controls[0].init(kInvariant ? 4 : kWarps);
  if (threadIdx.x == 64) shared.prefill_controls[1].init(kWarps);
  if (threadIdx.x == 224 && kWidensAhead) shared.prefill_controls[kQueues - 1].init(kWarps);
  if (threadIdx.x == 96 && kUsesMaps) prefetch_map(layer.keys.boxes), prefetch_map(layer.values.boxes);
  if (threadIdx.x == 128 && kUsesMaps && (kKeyBytes | kValueBytes) % 128)
    prefetch_map(layer.keys.tails), prefetch_map(layer.values.tails);
  if constexpr (kHalved) __syncwarp(), sync_pair();
  if (kHasDecode && kCopiesBoxes && !kLists && warp == kWarmUpWarp) warm_up(layer);
  if (warp == 9) prefetch_small_records(layer);
  fence_async_proxy();
  await_previous_kernel();
  admit_next_kernel();
  if (threadIdx.x == 160) shared.role = own_processor(), shared.stripe = layer.work->stripes[own_processor()];
  if (kLists && kHasStripes && threadIdx.x == 160) decode::complete(shared.stripe, layer);
  if (const u32 queue = threadIdx.x - 192; queue < kQueues) shared.queues[queue] = layer.work->queues[queue];
  meet_at_start(warp);
  const Queue& queue = shared.queues[kPrefillRound];
  if (!kHalved && !kLists && queue.jobs > 0 && queue.first_free > 0) {
    if (threadIdx.x == 0) shared.role = claim_role(*layer.counters), shared.stripe = layer.work->stripes[shared.role];
    __syncthreads();
  }

  // Between two layers a model's weights push this code out of every cache, and a launch fetches only its start ahead.
  // So steps that only decode have a copy of their own, which this condition places first.
  if (!kHasStripes || __builtin_expect(uniform(shared.queues[0].jobs | shared.queues[1].jobs) > 0, 0))
    play_role<true>(layer, shared, warp);
  else play_role<false>(layer, shared, warp);
}
