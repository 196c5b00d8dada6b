// The kernel for a latent cache: one persistent CTA on each processor, which does its stripe of tiles of 64 rows.
// docs/internals/hopper-latent.md draws the protocol.
#include "common/audit.cuh"
#include "mla/pv_consumer.cuh"
#include "mla/qk_consumer.cuh"

using namespace latent;

extern "C" __global__ void __launch_bounds__(3 * kGroupThreads, 1) __cluster_dims__(kPaired ? 2 : 1)
    attend(const __grid_constant__ Layer layer) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_id();
  PREFETCH_CODE(attend, layer.code_bytes);
  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == 32 && (kByBoxes || kFindsBoxes)) prefetch_map(layer.keys.boxes), prefetch_map(layer.values.boxes);
  fence_async_proxy();
  if constexpr (kPaired) sync_pair();
  if (warp >= 4) warm_up(layer, warp - 4);
  if (warp == 2) prefetch_small_records(layer);
  __syncwarp();
  await_previous_kernel();
  if (warp == 2) shared.audits = needs_audit(layer);
  if (warp == 3 && lane_id() < sizeof(Stripe) / 16)
    prefetch_to_l1(reinterpret_cast<const uint4*>(&stripe_of(layer)) + lane_id());
  const int first_tile = uniform(stripe_of(layer).first_tile), end_tile = uniform(stripe_of(layer).end_tile);
  __syncthreads();

  if (warp < 4) {
    grow_registers<kQkRegisters>();
    if (first_tile < end_tile) QkConsumer(layer, shared, warp).consume(first_tile, end_tile);
    if (uniform(shared.audits)) audit(layer, 4 + kWarps);
  } else {
    shrink_registers<kPvRegisters>();
    if (first_tile < end_tile) PvConsumer(layer, shared, warp / 4 - 1, warp % 4, first_tile, end_tile).consume();
    if (uniform(shared.audits)) audit(layer, 4 + kWarps);
  }
}
