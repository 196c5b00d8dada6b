// The scoring warpgroup. It keeps a tile's queries in registers, and turns each block of keys into weights.
#pragma once

#include "latent_fold.cuh"
#include "mma.cuh"
#include "softmax.cuh"

namespace latent {

// Its weights go straight to shared memory, since registers cannot hold them beside the scores.
struct StoringSoftmax : LazySoftmax<kFormat> {
  // `target` is where the lane's row of the first 16 keys goes. Returns the decay of earlier sums.
  DEVICE float2 weigh(float (&scores)[kKeys / 2], float rate, u32 target) {
    const bool tries = __all_sync(kWholeWarp, moderate());
    if (tries && store<true>(scores, rate, {top[0], top[1]}, target)) return {1.0f, 1.0f};
    float rates[2] = {rate, rate}, decay[2];
    move_tops<kLift>(scores, rates, decay);
    store<false>(scores, rates[0], {reference_of(top[0]), reference_of(top[1])}, target);
    return {decay[0], decay[1]};
  }

 private:
  template <bool kMayOverflow>
  DEVICE bool store(const float (&scores)[kKeys / 2], float rate, const float (&reference)[2], u32 target) {
    float added[2];
    UNROLL for (int first = 0; first < kKeys / 2; first += 8) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const float low = fast_exp2(fmaf(scores[first + 2 * i], rate, -reference[i % 2]));
        const float high = fast_exp2(fmaf(scores[first + 2 * i + 1], rate, -reference[i % 2]));
        added[i % 2] = first == 0 && i < 2 ? low + high : added[i % 2] + (low + high);
        pairs[i] = pack<kFormat>(low, high);
      }
      store_matrices(target ^ 4 * first, {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
    if (kMayOverflow && __any_sync(kWholeWarp, fmaxf(added[0], added[1]) >= kLimit)) return false;
    total[0] += added[0], total[1] += added[1];
    return true;
  }
};

class Scorer {
 public:
  DEVICE Scorer(const Layer& layer, Shared& shared, int warp)
      : layer_(layer), shared_(shared), warp_(warp), scale_(layer.scale * cache_scale(layer)) {}

  DEVICE void run(int first_tile, int end_tile) {
    float2 factors = {};
    for (tile_ = first_tile; tile_ < end_tile; ++tile_) {
      const Stint stint(layer_, tile_);
      const Tile& tile = stint.tile;
      const int origin = Blocks(tile, kKeys).origin(), begin = stint.begin(), end = stint.end();
      const int inner_begin = uniform(ceil_div(tile.inner_lo - origin, kKeys));
      const int inner_end = uniform((tile.inner_hi - origin) / kKeys);
      cross_border<true>(factors);
      softmax_ = {};
      for (int index = begin; index < end; ++index)
        weigh(index, index < inner_begin || index >= inner_end, index + 1 == end);
      factors = finish_tile();
    }
    admit_next_kernel();
    cross_border<false>(factors);
  }

 private:
  static constexpr int kHalfSteps = kHalfDim / 16, kNobody = -1;

  DEVICE const Tile& tile() const { return Stint(layer_, tile_).tile; }
  DEVICE void await_half(int half) { shared_.rings[half].full[place_.stage].wait(place_.lap); }

  // Hands over the factors that end the tile before, and takes the next one's queries.
  template <bool kTakesQueries>
  DEVICE void cross_border(float2 factors) {
    await_half(0), await_half(1);
    own_factors(shared_, place_, warp_) = factors;
    if constexpr (kTakesQueries) take_queries();
    arrive_for_warp(shared_.weighed[place_.stage]), arrive_for_warp(shared_.turn[place_.stage]);
    place_.advance();
  }

  DEVICE void take_queries() {
    const u32 lane = opaque(threadIdx.x) % 32u, row = 16 * warp_ + lane % 16;
    if (const Query query(layer_, tile(), own_head(), row); query.live)
      prefetch_to_l1(&layer_.rows[query.token].lo + lane / 16 * 4);  // for `hide`
    const auto address_of = [&](int step) {
      const u32 piece = step % 4 * 2 + lane / 16;
      if (step >= 2 * kHalfSteps) return shared_.rope.at(place_.stage) + Rope::offset(row, piece);
      return shared_.halves[step / kHalfSteps].at(place_.stage) + step % kHalfSteps / 4 * Half::kPanelBytes +
             Half::offset(row, piece);
    };
    UNROLL for (int step = kStepsInRegisters; step < kSteps; ++step)
      store_matrices(shared_address(&shared_.queries[step - kStepsInRegisters].pieces[row / 8][lane / 16][row % 8]),
                     load_matrices<false>(address_of(step)));
    UNROLL for (int step = 0; step < kStepsInRegisters; ++step) {
      const uint4 m = load_matrices<false>(address_of(step));
      u32* own = queries_ + 4 * step;
      own[0] = m.x, own[1] = m.y, own[2] = m.z, own[3] = m.w;
    }
    fence_async_proxy();
    named_sync(kScoringMeeting, kGroupThreads);
  }

  // Returns what turns the sums of a whole tile into its output. A part leaves its state for the fold instead.
  DEVICE float2 finish_tile() {
    const Stint stint(layer_, tile_);
    const Holders holders = stint.holders();
    const u32 lane = opaque(threadIdx.x) % 32u;
    float factors[2] = {};
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = 16 * warp_ + lane / 4 + 8 * r;
      const Query query(layer_, stint.tile, own_head(), row);
      const float top = softmax_.top[r], total = row_sum(softmax_.total[r]);
      if (holders.count > 1) partial_of(layer_, holders, stint.share.piece).states[row] = {top, total};
      else if (query.live) factors[r] = finish_row(layer_, query, top, total, lane % 4 == 0) * cache_scale(layer_);
    }
    return {factors[0], factors[1]};
  }

  DEVICE void multiply() {
    const auto halves = operand_of(shared_.halves[0], place_);
    const auto rope = operand_of(shared_.rope, place_);
    // Unswizzled: the next 8 columns are 128 bytes on, and the next 8 rows 256.
    const u64 queries = u64{256 / 16} << 32 | 128 / 16 << 16 | shared_address(shared_.queries) / 16 % (1 << 14);
    UNROLL for (int step = 0; step < kSteps; ++step) {
      const int half = step / kHalfSteps, within = step % kHalfSteps / 4 * Half::kPanelBytes + step % 4 * 32;
      if (half < 2 && within == 0) {
        if (half == 1 || waiting_ == kNobody) await_half(half);
        if constexpr (!kByBoxes || kFp8) fence_async_proxy();
        begin_products();
      }
      const u64 keys = half < 2 ? halves.at(half * sizeof(Half) + within) : rope.at(within);
      const int stored = step - kStepsInRegisters;
      if (stored < 0) group_mma<kFormat, kKeys, true>(scores_, queries_ + 4 * step, keys, step > 0);
      else group_mma<kFormat, kKeys, true>(scores_, queries + stored * sizeof(QueryStep) / 16, keys);
    }
    commit_products();
    if (waiting_ != kNobody) arrive_for_warp(shared_.turn[waiting_]);
    await_products<0>();
    pin(scores_), pin(queries_);
  }

  DEVICE void weigh(int index, bool edge, bool last) {
    multiply();
    const float2 rates = to_scores(scores_, {scale_, scale_}, layer_.softcap);
    if (edge) hide(Blocks(tile(), kKeys)[index]);
    Place next = place_;
    next.advance();
    Barrier& next_keys = shared_.rings[0].full[next.stage];
    named_sync(kScoringMeeting, kGroupThreads);  // no warp still reads the keys
    const bool arrived = next_keys.has_passed(next.lap);
    const u32 lane = opaque(threadIdx.x) % 32u;
    const u32 target = shared_.rope.at(place_.stage) + swizzled(16 * warp_ + lane % 16, lane / 16);
    const float2 decay = softmax_.weigh(scores_, rates.x, target);
    own_factors(shared_, place_, warp_) = decay;
    if (kByBoxes && edge) clear_unneeded(Blocks(tile(), kKeys)[index]);
    arrive_for_warp(shared_.weighed[place_.stage]);

    // If the next keys are here, their product goes first, so that this block's sums run under the next softmax.
    waiting_ = place_.stage;
    place_ = next;
    if (last || !(__all_sync(kWholeWarp, arrived) || __all_sync(kWholeWarp, next_keys.has_passed(next.lap))))
      arrive_for_warp(shared_.turn[waiting_]), waiting_ = kNobody;
  }

  // The four threads that share two rows each work out one word of one row.
  DEVICE void hide(const Block& block) {
    const u32 lane = opaque(threadIdx.x) % 32u;
    const int first = block.first + lane % 2 * 32;
    const Row row = Query(layer_, tile(), own_head(), 16 * warp_ + lane / 4 + lane / 2 % 2 * 8).bounds(layer_);
    const u32 own = row.seen(first) & bits_within(block.lo, block.hi, first);
    u32 seen[2][2];
    UNROLL for (int i = 0; i < 4; ++i) seen[i / 2][i % 2] = __shfl_sync(kWholeWarp, own, i, 4) >> lane % 4 * 2;
    hide_unseen(scores_, seen);
  }

  // A box comes whole, and its slots that the tile does not need may hold NaN, which a weight of zero would not cancel.
  DEVICE void clear_unneeded(const Block& block) {
    const u32 thread = opaque(threadIdx.x) % u32{kGroupThreads};
    char* half = shared_.halves[thread / 32 % 2].bytes + place_.stage * Half::kBytes;
    const auto clear = [&](int begin, int end) {
#pragma unroll 1
      for (int key = begin + thread / 64; key < end; key += 2)
        *reinterpret_cast<uint4*>(half + Half::offset(key, thread % 32)) = {};
    };
    const int hi = min(block.hi - block.first, kKeys);
    clear(0, block.lo - block.first), clear(hi, ceil_div(hi, kBoxKeys) * kBoxKeys);
  }

  const Layer& layer_;
  Shared& shared_;
  const int warp_;
  const float scale_;
  int tile_;
  Place place_;
  int waiting_ = kNobody;  // the stage whose sums await their turn
  StoringSoftmax softmax_;
  u32 queries_[4 * kStepsInRegisters];
  float scores_[kKeys / 2] = {};
};

}  // namespace latent
