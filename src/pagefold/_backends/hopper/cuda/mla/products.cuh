// The arithmetic of the latent and the sparse kernel. The QK consumer keeps a tile's queries in registers, and turns
// each block of keys into weights. Two PV consumers each hold half of the columns of the weighted values.
#pragma once

#include "common/runs.cuh"
#include "mla/ring.cuh"

namespace latent {

// Its weights go straight to shared memory, since registers cannot hold them beside the scores.
struct StoringSoftmax : LazySoftmax<kFormat, kInvariant> {
  // `target` is where the lane's row of the first 16 keys goes. Returns the decay of earlier sums.
  DEVICE float2 weigh(float (&scores)[kKeys / 2], float rate, u32 target) {
    const bool tries = __all_sync(kWholeWarp, moderate());
    if (tries && store<true>(scores, {rate, rate}, {row_max[0], row_max[1]}, target)) return {1.0f, 1.0f};
    float rates[2] = {rate, rate}, decay[2];
    move_row_max<kLift, kSlack>(scores, rates, decay);
    store<false>(scores, {rates[0], rates[kInvariant]}, {reference_of(row_max[0]), reference_of(row_max[1])}, target);
    return {decay[0], decay[1]};
  }

 private:
  template <bool kMayOverflow>
  DEVICE bool store(const float (&scores)[kKeys / 2], const float (&rate)[2], const float (&reference)[2], u32 target) {
    float added[2];
    UNROLL for (int first = 0; first < kKeys / 2; first += 8) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const float low = fast_exp2(fmaf(scores[first + 2 * i], rate[i % 2], -reference[i % 2]));
        const float high = fast_exp2(fmaf(scores[first + 2 * i + 1], rate[i % 2], -reference[i % 2]));
        added[i % 2] = first == 0 && i < 2 ? low + high : added[i % 2] + (low + high);
        pairs[i] = pack<kFormat>(low, high);
      }
      store_matrices(target ^ 4 * first, {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
    if (kMayOverflow && __any_sync(kWholeWarp, fmaxf(added[0], added[1]) >= kLimit)) return false;
    row_sum[0] += added[0], row_sum[1] += added[1];
    return true;
  }
};

// With kPlainWrites, something other than TMA wrote the keys. With one ring, that stands for both halves.
template <bool kPlainWrites, int kRings = 2>
class QkProduct {
 protected:
  static constexpr int kHalfFrags = kHalfDim / 16, kNobody = -1;

  DEVICE QkProduct(Buffers& shared, int warp) : shared_(shared), warp_(warp) {}

  DEVICE void await_half(int half) {
    if (half < kRings) shared_.rings[half].full[place_.stage].wait(place_.lap);
  }

  // `::end_run` for the row_max and row_sum, ahead of the run's border. The PV warps get the factors for their sums.
  DEVICE void end_run(u32 flags, Runs& runs) {
    await_half(0), await_half(1);
    float row_sum[2] = {sum_across_row(softmax_.row_sum[0]), sum_across_row(softmax_.row_sum[1])};
    const u32 thread = opaque(threadIdx.x);
    float4* earlier = &runs.qk[0][thread];
    if (flags & kFollowsRun)
      __stcg(&runs.qk[1 + place_.stage][thread], combine_row_sums(__ldcg(earlier), softmax_.row_max, row_sum));
    __stcg(earlier, {softmax_.row_max[0], softmax_.row_max[1], row_sum[0], row_sum[1]});
    UNROLL for (int r = 0; r < 2; ++r) softmax_.row_sum[r] = thread % 4 ? 0.0f : row_sum[r];
  }

  // Hands over the factors that end the tile before, and its last run's flags, and takes the next one's queries.
  template <bool kTakesQueries>
  DEVICE void cross_border(float2 factors, u32 flags = 0) {
    await_half(0), await_half(1);
    own_factors(shared_, place_, warp_) = factors;
    if constexpr (!kInvariant) shared_.runs[place_.stage] = flags;
    if constexpr (kTakesQueries) take_queries();
    if constexpr (kInvariant)
      own_state(shared_, place_, warp_) = {softmax_.row_max[0], softmax_.row_max[1],
                                           sum_across_row(softmax_.row_sum[0]), sum_across_row(softmax_.row_sum[1])};
    arrive_for_warp(shared_.weighed[place_.stage]), arrive_for_warp(shared_.turn[place_.stage]);
    place_.advance();
  }

  DEVICE void take_queries() {
    const u32 lane = opaque(threadIdx.x) % 32u, row = 16 * warp_ + lane % 16;
    const auto address_of = [&](int frag) {
      const u32 piece = frag % 4 * 2 + lane / 16;
      if (frag >= 2 * kHalfFrags) return shared_.rope.at(place_.stage) + Rope::offset(row, piece);
      return shared_.halves[frag / kHalfFrags].at(place_.stage) + frag % kHalfFrags / 4 * Half::kPanelBytes +
             Half::offset(row, piece);
    };
    UNROLL for (int frag = kHeldFrags; frag < kFrags; ++frag)
      store_matrices(shared_address(&shared_.queries[frag - kHeldFrags].pieces[row / 8][lane / 16][row % 8]),
                     load_matrices<false>(address_of(frag)));
    UNROLL for (int frag = 0; frag < kHeldFrags; ++frag) {
      const uint4 m = load_matrices<false>(address_of(frag));
      u32* own = queries_ + 4 * frag;
      own[0] = m.x, own[1] = m.y, own[2] = m.z, own[3] = m.w;
    }
    fence_async_proxy();
    named_sync(kQkMeeting, kGroupThreads);
  }

  // The scores of the next block. `meanwhile()` runs under the product, when the block has come.
  template <class Work>
  DEVICE void multiply(Work meanwhile) {
    const auto halves = operand_of(shared_.halves[0], place_);
    const auto rope = operand_of(shared_.rope, place_);
    // Unswizzled: the next 8 columns are 128 bytes on, and the next 8 rows 256.
    const u64 queries = u64{256 / 16} << 32 | 128 / 16 << 16 | shared_address(shared_.queries) / 16 % (1 << 14);
    UNROLL for (int frag = 0; frag < kFrags; ++frag) {
      const int half = frag / kHalfFrags, within = frag % kHalfFrags / 4 * Half::kPanelBytes + frag % 4 * 32;
      if (half < kRings && within == 0) {
        if (half == 1 || waiting_ == kNobody) await_half(half);
        if constexpr (kPlainWrites) fence_async_proxy();
        begin_products();
      }
      const u64 keys = half < 2 ? halves.at(half * sizeof(Half) + within) : rope.at(within);
      const int stored = frag - kHeldFrags;
      if (stored < 0) group_mma<kFormat, kKeys, true>(scores_, queries_ + 4 * frag, keys, frag > 0);
      else group_mma<kFormat, kKeys, true>(scores_, queries + stored * sizeof(QueryFrag) / 16, keys);
    }
    commit_products();
    if (waiting_ != kNobody) arrive_for_warp(shared_.turn[waiting_]);
    meanwhile();
    await_products<0>();
    pin(scores_), pin(queries_);
  }

  // Turns the scores into weights and, after `before_passing()`, passes the block on. `last` is of a tile.
  template <class Work>
  DEVICE void pass_weights(float rate, bool last, Work before_passing) {
    Place next = place_;
    next.advance();
    Barrier& next_keys = shared_.rings[0].full[next.stage];
    named_sync(kQkMeeting, kGroupThreads);  // no warp still reads the keys
    const bool arrived = next_keys.has_passed(next.lap);
    const u32 lane = opaque(threadIdx.x) % 32u;
    const u32 target = shared_.rope.at(place_.stage) + swizzled(16 * warp_ + lane % 16, lane / 16);
    const float2 decay = softmax_.weigh(scores_, rate, target);
    own_factors(shared_, place_, warp_) = decay;
    before_passing();
    arrive_for_warp(shared_.weighed[place_.stage]);

    // If the next keys are here, their product goes first, so that this block's sums run under the next softmax.
    waiting_ = place_.stage;
    place_ = next;
    if (last || !(__all_sync(kWholeWarp, arrived) || __all_sync(kWholeWarp, next_keys.has_passed(next.lap))))
      arrive_for_warp(shared_.turn[waiting_]), waiting_ = kNobody;
  }

  Buffers& shared_;
  const int warp_;
  Place place_;
  int waiting_ = kNobody;  // the stage whose sums await their turn
  StoringSoftmax softmax_;
  u32 queries_[4 * kHeldFrags];
  float scores_[kKeys / 2] = {};
};

// For a PV warp, once a border is weighed. Returns whether the tile ends there; if not, the sums start afresh.
DEVICE bool end_run(float (&sums)[kHalfDim / 2], Buffers& shared, Place place, Runs* runs) {
  const u32 flags = uniform(shared.runs[place.stage]);
  if (__builtin_expect(!flags, 1)) return true;
  const u32 thread = opaque(threadIdx.x) - kGroupThreads;
  float4* earlier = &runs[blockIdx.x].warps[thread / 32][0][thread % 32];
  if (flags & kFollowsRun) {  // a little at a time, since hardly a register is free
    const auto* factors = reinterpret_cast<float2*>(&runs[blockIdx.x].qk[1 + place.stage][thread % kGroupThreads]);
    const float2 own = __ldcg(factors);
    scale_rows(sums, {own.x, own.y});
    const float2 theirs = __ldcg(factors + 1);
    UNROLL for (int i = 0; i < kOwnSums / 4; ++i) {
      if (i % 2 == 0) __syncwarp();
      const float4 quad = __ldcg(earlier + 32 * i);
      UNROLL for (int j = 0; j < 4; ++j) sums[4 * i + j] += (&quad.x)[j] * (&theirs.x)[j / 2];
    }
  }
  if (!(flags & kPrecedesRun)) return true;
  store_sums(earlier, sums);
  UNROLL for (float& sum : sums) sum = 0.0f;
  return false;
}

// For a PV consumer, once the block is weighed. `meanwhile()` runs under the product.
// With kFenced, the QK warps have fenced their weights.
template <bool kFenced = false, class Work>
DEVICE void add_block(float (&sums)[kHalfDim / 2], Buffers& shared, Place place, int half, float2 decay,
                      Work meanwhile) {
  const auto weights = operand_of(shared.rope, place);
  const auto values = operand_of(shared.halves[half], place);
  if (__any_sync(kWholeWarp, decay.x != 1.0f || decay.y != 1.0f)) scale_rows(sums, {decay.x, decay.y});
  if constexpr (!kFenced) fence_async_proxy();
  shared.turn[place.stage].wait(place.lap);
  pin(sums);
  begin_products();
  UNROLL for (int i = 0; i < kKeys / 16; ++i)
    group_mma<kFormat, kHalfDim, true, false>(sums, weights.at(32 * i), values.at(i * Half::kBoxBytes));
  commit_products();
  meanwhile();
  await_products<0>();
  pin(sums);
}

}  // namespace latent
