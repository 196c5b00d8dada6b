// The end of a prefill job: folding the parts of a split tile, and writing the output.
#pragma once

#include "common/softmax.cuh"
#include "dense/scheduler.cuh"

namespace prefill {

// A warp's 16 rows of a job, when all its blocks are in.
struct Result {
  float top[2], total[2];
  float (&sums)[kValueDim / 2];

  // Whether the warp now holds its rows of the whole tile. In an invariant plan it comes with `block`'s segment.
  DEVICE bool completes(const Layer& layer, const Job& job, int block, int warp) {
    if constexpr (kInvariant)
      return Segments(job.tile).climb(layer, job.tile.parting(), block, job.head, warp, top, total, sums);
    if (__builtin_expect(job.parts + job.run == 1, 1)) return true;
    if (!end_run(uniform(job.run), layer, warp, top, total, sums)) return false;
    return uniform(job.parts) == 1 || fold(layer, job, warp);
  }

  // Leaves this part of a split tile in scratch. The last warp to do so gets true, and holds the whole.
  DEVICE bool fold(const Layer& layer, const Job& job, int warp) {
    constexpr int kState = kValueDim / 8;
    const int parts = uniform(job.parts);
    const auto slot = [&](int part) { return (job.slot + part) * kKvHeads + job.head; };
    const auto stored = [&](int part) { return &layer.scratch->prefill_partials[slot(part)][warp][0][lane_id()]; };
    float4* own = stored(job.part);
    UNROLL for (int i = 0; i < kState; ++i)
      own[32 * i] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    own[32 * kState] = {top[0], top[1], total[0], total[1]};
    __syncwarp();
    const bool last = lane_id() == 0 && arrive_last(&layer.counters->prefill_arrivals[slot(0)][warp], job.parts);
    if (!__any_sync(kWholeWarp, last)) return false;
    __syncwarp();

    // Its own part is read back too: the order of the sum must not depend on who came last.
    top[0] = top[1] = minus_infinity(), total[0] = total[1] = 0.0f;
    UNROLL for (float& sum : sums) sum = 0.0f;
    for (int part = 0; part < parts; ++part) {
      const float4 state = __ldcg(stored(part) + 32 * kState);
      top[0] = fmaxf(top[0], state.x), top[1] = fmaxf(top[1], state.y);
    }
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
      const float4* other = stored(part);
      const float4 state = __ldcg(other + 32 * kState);
      const float upper = fast_exp2(state.x - reference_of(top[0])), lower = fast_exp2(state.y - reference_of(top[1]));
      total[0] += state.z * upper, total[1] += state.w * lower;
      UNROLL for (int i = 0; i < kState; ++i) {
        const float4 s = __ldcg(other + 32 * i);
        sums[4 * i] += s.x * upper, sums[4 * i + 1] += s.y * upper;
        sums[4 * i + 2] += s.z * lower, sums[4 * i + 3] += s.w * lower;
      }
    }
    return true;
  }

  DEVICE void leave_for_decode(const Layer& layer, const Job& job, int warp) {
    const int lane = opaque_lane();
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = 16 * warp + lane / 4 + 8 * r;
      if (row >= job.tile.count * kGroup) continue;
      float2* result = reinterpret_cast<float2*>(Query(layer, job.tile, job.head, row).prefix_result(layer, job.tile));
      UNROLL for (int j = 0; j < kValueDim / 8; ++j)
        result[4 * j + lane % 4] = {sums[4 * j + 2 * r] * kWeightUnit, sums[4 * j + 2 * r + 1] * kWeightUnit};
      if (lane % 4 == 0) result[kValueDim / 2] = {top[r], total[r]};
    }
  }

  DEVICE void write(const Layer& layer, const Job& job, int warp, uint4* staging) {
    const int lane = opaque_lane(), rows = job.rows;
    float factor[2];
    if (layer.lse || layer.sink_logits) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const Query query(layer, job.tile, job.head, 16 * warp + lane / 4 + 8 * r);
        factor[r] = finish_row(layer, query, top[r], total[r], query.live && lane % 4 == 0);
      }
    } else {
      UNROLL for (int r = 0; r < 2; ++r) factor[r] = total[r] == 0.0f ? 0.0f : __fdividef(1.0f, total[r]);
    }
    if constexpr (kFp8) factor[0] *= job.value_scale, factor[1] *= job.value_scale;
    // A row without weights is 0 even if another row's values were not finite.
    if (__any_sync(kWholeWarp, total[0] == 0.0f || total[1] == 0.0f))
      UNROLL for (int i = 0; i < kValueDim / 2; ++i) sums[i] = total[i / 2 % 2] == 0.0f ? 0.0f : sums[i];
    short* first = job.out + lane % 8 * 8;
    const auto pair = [&](int i) {
      return pack<kFormat>(sums[i] * factor[i / 2 % 2], sums[i + 1] * factor[i / 2 % 2]);
    };
    UNROLL for (int panel = 0; panel < kValueDim / 64; ++panel) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const int i = 32 * panel + 8 * j;
        store_matrices(shared_address(staging) + swizzled(lane % 16, 2 * j + lane / 16),
                       {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
      }
      __syncwarp();
      uint4 pieces[4];
      UNROLL for (int j = 0; j < 4; ++j) pieces[j] = staging[swizzled(4 * j + lane / 8, lane % 8) / 16];
      UNROLL for (int j = 0; j < 4; ++j) {
        const u32 row = 16 * warp + 4 * j + lane / 8;
        short* target = first + row / kGroup * layer.out_token_stride + row % kGroup * layer.out_head_stride;
        store_16_if(target + 64 * panel, pieces[j], int(row) < rows);
      }
      __syncwarp();
    }
  }
};

}  // namespace prefill
