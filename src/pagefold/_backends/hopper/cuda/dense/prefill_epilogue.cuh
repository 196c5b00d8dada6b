// The epilogue of a prefill job: combining the splits of a tile, and writing the output.
#pragma once

#include "common/faults.cuh"
#include "common/softmax.cuh"
#include "dense/scheduler.cuh"

namespace prefill {

// Output on its way to whole-line stores, in panels of 8 rows by 64 columns. Some variants have room for only one.
constexpr int kStagedPanels = kHalved || (kKeyDim > 128 && (kCoded || kPrefillKeys == 128)) ? 1 : 2;
using Staging = uint4[kStagedPanels * 8 * 8];

// A warp's 16 rows of a job, when all its blocks are in.
struct Epilogue {
  float row_max[2], row_sum[2];
  float (&sums)[kValueDim / 2];

  // Whether the warp now holds its rows of the whole tile. In an invariant plan it comes with `block`'s segment.
  DEVICE bool completes(const Layer& layer, const Job& job, int block, int warp) {
    if constexpr (kInvariant)
      return SegmentTree(job.tile).climb(layer, job.tile.splitting(), block, job.head, warp, row_max, row_sum, sums);
    if (__builtin_expect(job.splits + job.run == 1, 1)) return true;
    if (!end_run(uniform(job.run), layer, warp, row_max, row_sum, sums)) return false;
    return uniform(job.splits) == 1 || combine(layer, job, warp);
  }

  // Leaves this split's partial in scratch. The last warp to do so gets true, and holds the whole.
  DEVICE bool combine(const Layer& layer, const Job& job, int warp) {
    constexpr int kState = kValueDim / 8;
    const int splits = uniform(job.splits);
    const auto slot = [&](int split) { return kLists ? job.slot + split : (job.slot + split) * kKvHeads + job.head; };
    const auto partial = [&](int split) {
      return &layer.scratch->prefill_partials[slot(split)][warp][0][opaque_lane()];
    };
    float4* own = partial(job.split);
    UNROLL for (int i = 0; i < kState; ++i)
      own[32 * i] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    own[32 * kState] = {row_max[0], row_max[1], row_sum[0], row_sum[1]};
    __syncwarp();
    const bool last = lane_id() == 0 && arrive_last(&layer.counters->prefill_arrivals[slot(0)][warp], job.splits);
    if (!__any_sync(kWholeWarp, last)) return false;
    __syncwarp();

    // Its own partial is read back too: the order of the sum must not depend on who came last.
    row_max[0] = row_max[1] = minus_infinity(), row_sum[0] = row_sum[1] = 0.0f;
    UNROLL for (float& sum : sums) sum = 0.0f;
    for (int split = 0; split < splits; ++split) {
      const float4 state = __ldcg(partial(split) + 32 * kState);
      row_max[0] = fmaxf(row_max[0], state.x), row_max[1] = fmaxf(row_max[1], state.y);
    }
#pragma unroll 1
    for (int split = 0; split < splits; ++split) {
      const float4* other = partial(split);
      const float4 state = __ldcg(other + 32 * kState);
      const float upper = fast_exp2(state.x - reference_of(row_max[0]));
      const float lower = fast_exp2(state.y - reference_of(row_max[1]));
      row_sum[0] += state.z * upper, row_sum[1] += state.w * lower;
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
      const int partial = __ldg(&layer.prefix_token(job.tile, row / kGroup).partial) + job.tile.levels();
      const int head = job.head * kGroup + row % kGroup;
      float2* target = reinterpret_cast<float2*>(layer.scratch->prefix_partials[partial][head]);
      UNROLL for (int j = 0; j < kValueDim / 8; ++j)
        target[4 * j + lane % 4] = {sums[4 * j + 2 * r] * kWeightUnit, sums[4 * j + 2 * r + 1] * kWeightUnit};
      if (lane % 4 == 0) target[kValueDim / 2] = {row_max[r], row_sum[r]};
    }
  }

  DEVICE void write(const Layer& layer, const Job& job, int warp, Staging& staging) {
    const int lane = opaque_lane(), rows = job.rows;
    if constexpr (kLists)
      UNROLL for (int r = 0; r < 2; ++r)
        if (has_bad_id(job.tile, (16 * warp + lane / 4 + 8 * r) / kGroup)) row_sum[r] = not_a_number();
    float factor[2];
    if (layer.lse || layer.sink_logits) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const Query query(layer, job.tile, job.head, 16 * warp + lane / 4 + 8 * r);
        factor[r] = finish_row(layer, query, row_max[r], row_sum[r], query.live && lane % 4 == 0);
      }
    } else {
      UNROLL for (int r = 0; r < 2; ++r) factor[r] = row_sum[r] == 0.0f ? 0.0f : __fdividef(1.0f, row_sum[r]);
    }
    if constexpr (kCoded) factor[0] *= job.value_scale, factor[1] *= job.value_scale;
    // A row without weights is 0 even if another row's values were not finite.
    if (__any_sync(kWholeWarp, row_sum[0] == 0.0f || row_sum[1] == 0.0f))
      UNROLL for (int i = 0; i < kValueDim / 2; ++i) sums[i] = row_sum[i / 2 % 2] == 0.0f ? 0.0f : sums[i];
    short* first = job.out + lane % 8 * 8;
    const auto pair = [&](int i) {
      return i < kValueDim / 2 ? pack<kFormat>(sums[i] * factor[i / 2 % 2], sums[i + 1] * factor[i / 2 % 2]) : 0;
    };
    UNROLL for (int panel = 0; panel < 2 * ceil_div(kValueDim, 64); panel += kStagedPanels) {
      const int column = panel / 2 * 64, top = 16 * warp + panel % 2 * 8;
      UNROLL for (int j = 0; j < 2 * kStagedPanels; ++j) {
        const int i = column / 2 + j % 2 * 16 + (panel + j / 2) % 2 * 2;
        if (i < kValueDim / 2)
          store_matrices(shared_address(staging) + swizzled(j / 2 * 8 + lane % 8, j % 2 * 4 + lane / 8),
                         {pair(i), pair(i + 4), pair(i + 8), pair(i + 12)});
      }
      __syncwarp();
      uint4 pieces[2 * kStagedPanels];
      UNROLL for (int j = 0; j < 2 * kStagedPanels; ++j) pieces[j] = staging[swizzled(4 * j + lane / 8, lane % 8) / 16];
      UNROLL for (int j = 0; j < 2 * kStagedPanels; ++j) {
        const u32 row = top + 4 * j + lane / 8;
        short* target = first + row / kGroup * layer.out_token_stride + row % kGroup * layer.out_head_stride;
        const bool within = kValueDim % 64 == 0 || column + lane % 8 * 8 < kValueDim;
        store_16_if(target + column, pieces[j], int(row) < rows && within);
      }
      __syncwarp();
    }
  }
};

}  // namespace prefill
