// The widening round. A long prefill reads each key in many tiles, and to widen it for each would take more of shared
// memory's bandwidth than the products leave. So the producers widen it once, and the consumers store what they get.
// Keys that come one by one are gathered likewise, even if there is nothing to widen.
#pragma once

#include "dense/prefill.cuh"

namespace prefill {

// For all consumers. `box` is the block's first among the widened keys.
template <class Buffer>
DEVICE void store_block(const Layer& layer, const Buffer& buffer, Cursor<Buffer::kStages>& cursor, int box, int head,
                        int warp) {
  if constexpr (Buffer::kInSlabs) {
    constexpr int kOwnBytes = Buffer::kBoxes * kPartBytes / kWarps;
    const int own = warp * kOwnBytes + 16 * opaque_lane();
    char* target = layer.widened(box + own / kPartBytes, head, Buffer::kOfValues) + own % kPartBytes;
    const int source = Buffer::kWhole ? Buffer::part(own / kPartBytes, 0) + own % kPartBytes : own;
    cursor.await();
    UNROLL for (int panel = 0; panel < Buffer::kPanels; ++panel)
      UNROLL for (int at = 0; at < kOwnBytes; at += 16 * 32)
        __stcg(reinterpret_cast<uint4*>(target + panel * kPartBytes + at),
               load_16(buffer.at(cursor.stage()) + Buffer::part(0, panel) + source + at));
    cursor.release();
  }
}

DEVICE void store_slabs(const Layer& layer, int warp, const Buffers& buffers, Control& control) {
  Cursor keys(control.keys);
  Cursor values(control.values);
  control.mailbox.for_each_job([&](const Job& job) {
    for (int index = 0, end = uniform(job.end); index < end; ++index) {
      const int box = (job.slot * kSlabKeys + index * kPrefillKeys) / kBoxKeys;
      store_block(layer, buffers.keys, keys, box, job.head, warp);
      store_block(layer, buffers.values, values, box, job.head, warp);
    }
    fence_global_async_proxy();
    __syncwarp();
    if (lane_id() == 0) publish(&layer.counters->queues[kWideningRound].jobs_done);
  });
}

}  // namespace prefill
