// The attention kernel: one persistent block on each processor. It does its share of the decode tiles, if it has one,
// and then takes prefill jobs. In a mixed batch, some processors thus read memory while the others multiply.
#include "decode.cuh"
#include "prefill.cuh"

struct Shared {
  union {
    decode::Buffers decode;
    prefill::Buffers prefill;
  };
  decode::Control decode_control;
  prefill::Control prefill_control;
};

static_assert(sizeof(Shared) <= kSharedBytes);

constexpr int kLoaderWarps = 4;
constexpr int kLoaderRegisters = 40, kComputeRegisters = 232;
constexpr int kBlockThreads = 32 * (kLoaderWarps + kWarps);

// The buffers change hands between the phases.
DEVICE void end_decode_phase() {
  fence_async_proxy();
  named_sync(0, kBlockThreads);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 1) attend(const __grid_constant__ Layer layer) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_id();
  if (threadIdx.x == 0) shared.decode_control.init();
  if (threadIdx.x == 32) shared.prefill_control.init();
  if (threadIdx.x == 64) prefetch_map(layer.keys), prefetch_map(layer.values), prefetch_map(layer.value_rows);
  fence_async_proxy();
  __syncthreads();
  await_previous_kernel();
  admit_next_kernel();

  const Queue queue = layer.work->queue;
  if (warp < kLoaderWarps) {
    shrink_registers<kLoaderRegisters>();
    const Table table = layer.work->table;
    if constexpr (kHasDecode) {
      const Share share = layer.work->shares[blockIdx.x];
      if (warp == 0) decode::load<false>(layer, table, share, shared.decode.keys, shared.decode_control.keys);
      if (warp == 1) decode::load<true>(layer, table, share, shared.decode.values, shared.decode_control.values);
      if (warp == 2) decode::load_queries(layer, table, share, shared.decode, shared.decode_control);
    }
    if constexpr (kHasPrefill) {
      if (queue.jobs == 0) return;
      end_decode_phase();
      prefill::Control& control = shared.prefill_control;
      if (warp == 0) prefill::load<false>(layer, table, control.mailbox, shared.prefill.keys, control.keys);
      if (warp == 1) prefill::load<true>(layer, table, control.mailbox, shared.prefill.values, control.values);
      if (warp == 2) prefill::load_queries(layer, shared.prefill, control);
      if (warp == 3 && lane_id() == 0) post_jobs(layer, queue, control.mailbox);
    }
  } else {
    grow_registers<kComputeRegisters>();
    if constexpr (kHasDecode)
      decode::compute(layer, Share(layer.work->shares[blockIdx.x]), warp - kLoaderWarps, shared.decode, shared.decode_control);
    if constexpr (kHasPrefill) {
      if (uniform(queue.jobs) == 0) return;
      end_decode_phase();
      prefill::Consumer(layer, warp - kLoaderWarps, shared.prefill, shared.prefill_control).run();
    }
  }
}
