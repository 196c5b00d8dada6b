// Bad requests get NaN, at no cost to good steps: the main loops only keep inside the cache, and know of no fault.
#pragma once

#include "common/faults.cuh"
#include "common/layer.cuh"

DEVICE Demands demands_of(const Layer& layer) {
  return {layer.demands, layer.rows, layer.planned_tokens, layer.tokens, u32(kPageSize ? layer.pages : layer.slots)};
}

// For a whole warp. Reports any.
DEVICE bool has_bad_scale(const Layer& layer) {
  bool any = false;
  if constexpr (kKeyCoding.has_head_scale() || kValueCoding.has_head_scale()) {
    const auto is_bad = [](float scale) { return !(scale > 0.0f && scale < -minus_infinity()); };
#pragma unroll 1
    for (int first = 0; first < (kLatent ? 1 : kKvHeads); first += 32) {
      const int head = min(first + opaque_lane(), kLatent ? 0 : kKvHeads - 1);
      const bool keys = kKeyCoding.has_head_scale() && is_bad(layer.k_scales[head * layer.k_scales_stride]);
      const bool values = kValueCoding.has_head_scale() && is_bad(layer.v_scales[head * layer.v_scales_stride]);
      const int fault = kLatent ? Fault::kKvScale : keys ? Fault::kKScale : Fault::kVScale;
      if (keys | values) report(layer.fault_word, fault, head);
      any |= __any_sync(kWholeWarp, keys | values);
    }
  }
  return any;
}

// For a whole warp, while it waits for its first keys. All warps of all CTAs get the same answer.
DEVICE bool needs_audit(const Layer& layer) { return demands_of(layer).may_fail() | has_bad_scale(layer); }

// For each of a CTA's `warps` that write results, when it has. The grid's last overwrites the bad requests' rows.
DEVICE void audit(const Layer& layer, int warps) {
  __threadfence();
  __syncwarp();
  if (!__any_sync(kWholeWarp, lane_id() == 0 && arrive_last(&layer.counters->audit_arrivals, kProcessors * warps)))
    return;
  __syncwarp();
  const bool all = has_bad_scale(layer);
#pragma unroll 1
  for (int first = 0; first < layer.tokens; first += 32) {
    const int own = first + lane_id();
    const bool bad = own < layer.tokens && (all || demands_of(layer).judge(own, kPageSize > 0, layer.fault_word));
#pragma unroll 1
    for (u32 left = __ballot_sync(kWholeWarp, bad); left; left &= left - 1) {
      const i64 token = first + __ffs(left) - 1;
#pragma unroll 1
      for (int element = 8 * lane_id(); element < kHeads * kValueDim; element += 8 * 32) {
        const int head = element / kValueDim, column = element % kValueDim;
        short* target = layer.out + token * layer.out_token_stride + head * layer.out_head_stride + column;
        *reinterpret_cast<uint4*>(target) = {0x7fff7fff, 0x7fff7fff, 0x7fff7fff, 0x7fff7fff};  // in either format
        if (layer.lse && column == 0) layer.lse[token * kHeads + head] = not_a_number();
      }
    }
  }
}
