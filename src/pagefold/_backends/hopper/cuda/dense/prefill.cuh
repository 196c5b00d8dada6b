// Prefill: tiles of 128 rows, bound by arithmetic. Two consumer warpgroups own 64 rows each, and work in ping-pong.
// An iteration multiplies one block's keys and the previous block's values, and that pipeline goes on from job to job.
#pragma once

#include "common/mma.cuh"
#include "common/scores.cuh"
#include "dense/prefill_epilogue.cuh"
#include "dense/producer.cuh"
#include "dense/shrink.cuh"
#include "dense/staged_bias.cuh"

namespace prefill {

// The producers widen codes, but for keys that meet queries in FP8.
template <int kStages>
using KeyStages = Stages<kKeyDim, kPrefillKeys / kBoxKeys, kStages, false, !kFp8Scores, kCoded>;
template <int kStages>
using ValueStages = Stages<kValueDim, kPrefillKeys / kBoxKeys, kStages, true, true, kCoded>;
constexpr int kQueryPanels = ceil_div(kKeyDim, 64), kQueryPanelBytes = kPrefillRows * 128;
constexpr int kPingPong = 2;  // named barriers, one for each warpgroup

// What the consumers have to themselves.
template <bool kWithBias>
struct RowsOf {
  alignas(1024) char queries[kQueryPanels][kQueryPanelBytes];
  Staging staging[kWarps];
  Inbox<kPrefillKeys / 2> inboxes[kWarps / 2];
  float2 scales[kPrefillRows / 2];  // beside codes, of a thread's two rows
  int2 ranges[kPrefillRows];        // each row's [lo, hi)
  StagedBias<kWithBias> biases[kWarps];
};

constexpr int kFewestStageBytes = 2 * (KeyStages<1>::kBytes + ValueStages<1>::kBytes);
constexpr bool kStagesBias = kBiased && sizeof(RowsOf<true>) + kFewestStageBytes + kControlBytes <= kSharedBytes;
using Rows = RowsOf<kStagesBias>;

constexpr int kRoom = kSharedBytes - kControlBytes - sizeof(Rows);
using Keys = KeyStages<clamped(kRoom / (KeyStages<1>::kBytes + ValueStages<1>::kBytes), 2, 4)>;
using Values = ValueStages<clamped((kRoom - sizeof(Keys)) / ValueStages<1>::kBytes, 2, 4)>;
// Plain copies land with no fence of the producer's.
constexpr bool kFences = !kCopiesBoxes && !(Keys::kWidens && Values::kWidens);
using QueryOperand = Operand<8 * 128>;
using KeyOperand = Operand<Keys::kGroupBytes>;
using ValueOperand = Operand<Values::kGroupBytes, Values::kPanelBytes>;

struct Buffers {
  Rows rows;
  Keys keys;
  Values values;
};

struct Control {
  Mailbox mailbox;
  KeyRing<Keys> keys;
  KeyRing<Values> values;
  Inboxes inboxes;

  DEVICE void init(int consumers) {
    mailbox.init(consumers + 2 * Keys::kProducers);  // and the producers
    keys.init(consumers), values.init(consumers);
    if constexpr (kHalved) inboxes.init(1, 1);
  }
};

// Calls `ask(job)` once in each job, when it is time to claim the next.
template <Round kRound, bool kValues, class Ask>
DEVICE void produce(const Layer& layer, Buffers& buffers, Control& control, int warp, Ask ask) {
  constexpr bool kReadOnce = kRound == kDecodeRound || kRound == kWideningRound;
  constexpr bool kFindsWidened = kRound == kPrefillRound && !kLists;
  auto producer = producer_of<kValues, kReadOnce, kSkewed, kFindsWidened>(layer, buffers, control, warp);
  control.mailbox.for_each_job([&](const Job& job) {
    if constexpr (kRound == kWideningRound && !(kValues ? Values::kInSlabs : Keys::kInSlabs)) return ask(job);
    const int asks_at = max(job.begin, job.end - Mailbox::kLeadBlocks);
    producer.load(job.tile, job.begin, job.end, job.head, [&](int index) {
      if (index == asks_at) ask(job);
      // Where keys come from memory, not L2, values far ahead would delay the keys that are due first. On pages of 1
      // that measured the other way.
      if (kValues && !kCoded && Values::kStages > Keys::kStages &&
          (kRound == kDecodeRound || (!kFindsBoxes && (job.splits > 1 || job.tile.alone))))
        producer.hold_back();
    });
  });
  await_copies();
}

// For the second warpgroup, where no job has rows for it. It only passes stages and turns on, so that the first has
// the tensor cores to itself.
DEVICE void stand_by(Control& control) {
  Cursor keys(control.keys);
  Cursor values(control.values);
  bool first = true;
  control.mailbox.for_each_job([&](const Job& job) {
    if (first) named_arrive(kPingPong, 256), first = false;
    for (int blocks = uniform(job.end - job.begin); blocks > 0; --blocks) {
      keys.await(), keys.release();
      named_sync(kPingPong + 1, 256), named_arrive(kPingPong, 256);
      values.await(), values.release();
    }
  });
}

// Prefix tiles need no masks, and their partials go to the decode tiles. The decode round has one warpgroup.
// In an invariant plan each segment ends as a job does, but the queries stay and the producers go on unaware.
template <Round kRound>
class Consumer {
 public:
  DEVICE Consumer(const Layer& layer, int warp, Buffers& buffers, Control& control)
      : layer_(layer),
        buffers_(buffers),
        rows_(buffers.rows),
        mailbox_(control.mailbox),
        warp_(warp),
        jobs_(control.mailbox.ring),
        keys_(control.keys),
        values_(control.values),
        exchange_(control.inboxes, warp) {}

  DEVICE void consume() {
    fetch_queries(jobs_);
    if (!start_job()) return;
    if (kPlaysPingPong && warp_ >= 4) named_arrive(kPingPong, 256);
    multiply_edge_block<false>();
    int ended_stage = -1;  // in the mailbox, of a job whose sums have just become whole
    for (bool first = true, tries = false;;) {
      const bool more = index_ < end_;
      if (more) weigh(first, tries);
      if (ended_stage >= 0) {
        const Job& ended = mailbox_.jobs[ended_stage];
        const bool goes_on = kInvariant && ended_stage == jobs_.stage();  // and has weighed one more block
        finish_job(ended, goes_on ? index_ - 2 : ended.end - 1);
        if (!more) break;
        if (!goes_on) jobs_.release(ended_stage);
      }
      const bool overflowed = !multiply_inner_blocks();
      first = index_ == end_, ended_stage = first ? jobs_.stage() : -1, tries = !overflowed && !first;
      if (overflowed) continue;
      if (first) {
        parked() = {softmax_.row_max[0], softmax_.row_max[1], softmax_.row_sum[0], softmax_.row_sum[1]};
        if (ends_job()) jobs_.advance(), start_job();
        else start_segment();
      }
      if (index_ < end_) multiply_edge_block<true>();
      else multiply_last_values();
    }
    if (kPlaysPingPong && warp_ < 4) named_sync(kPingPong, 256);  // so that a later round starts afresh
    exchange_.finish();
  }

 private:
  static constexpr bool kPlaysPingPong = kRound != kDecodeRound, kMasks = kRound != kPrefixRound;
  static constexpr bool kHasEdges = kMasks || kBiased;

  DEVICE const Job& job() const { return mailbox_.jobs[jobs_.stage()]; }

  // Each warp copies its own queries, as soon as it is done with the last ones. A tensor map of them would have to be
  // encoded on the host in every call, and one warp cannot keep enough plain copies in flight.
  DEVICE void fetch_queries(Cursor<Mailbox::kJobs> at) {
    at.await();
    const Job& job = mailbox_.jobs[at.stage()];
    const int lane = opaque_lane(), rows = job.rows;
    const short* first = job.q + lane % 8 * 8;
#pragma unroll(kValueDim > 192 && kRound == kPrefixRound ? 1 : 4)  // for want of registers
    for (int j = 0; j < 4; ++j) {
      const u32 row = 16 * warp_ + 4 * j + lane / 8;
      u32 token = row / kGroup;  // after the tile's, which in a prefix tile is 0
      bool live = int(row) < rows;
      if constexpr (kRound == kPrefixRound) {
        token = load_4_if(&layer_.prefix_token(job.tile, token).token, live, 0);
        live &= token < layer_.tokens;
      }
      const short* source = first + token * layer_.q_token_stride + row % kGroup * layer_.q_head_stride;
      const u32 target = shared_address(rows_.queries) + swizzled(row, lane % 8);
      UNROLL for (int panel = 0; panel < kQueryPanels; ++panel)
        copy_16_or_zero(target + panel * kQueryPanelBytes, source + 64 * panel,
                        live && (kKeyDim % 64 == 0 || 64 * panel + lane % 8 * 8 < kKeyDim));
    }
    if (const u32 row = 16 * warp_ + lane % 16; kMasks && !kLists)
      copy_small_or_zero<8>(shared_address(&rows_.ranges[row]), &layer_.rows[job.tile.token + row / kGroup].lo,
                            int(row) < rows);
    if (const u32 row = 16 * warp_ + lane % 16; kMasks && kStagesBias)
      copy_small_or_zero<4>(shared_address(&bias().positions[lane % 16]),
                            &layer_.rows[job.tile.token + row / kGroup].position, int(row) < rows);
  }

  // Its queries were fetched, so it has been posted.
  DEVICE bool start_job() {
    index_ = uniform(job().begin), end_ = uniform(job().end);
    inner_begin_ = uniform(job().inner_begin), inner_end_ = uniform(job().inner_end);
    if (kInvariant && index_ < end_) start_segment();
    softmax_ = {};
    await_copies();
    if constexpr (kCoded)
      scales() = {restored(job().score_scale, shrink_query(0)), restored(job().score_scale, shrink_query(1))};
    fence_async_proxy();
    __syncwarp();
    return index_ != end_;
  }

  DEVICE void start_segment() { end_ = uniform(SegmentTree(job().tile).end_of(index_)), softmax_ = {}; }
  DEVICE bool ends_job() const { return !kInvariant || end_ == uniform(job().end); }

  DEVICE float2& scales() const { return rows_.scales[8 * warp_ + opaque_lane() / 4]; }

  // Makes row `r` an operand, in place. Returns the factor that restores its products.
  DEVICE float shrink_query(int r) {
    if constexpr (!kShrinks && !kFp8Scores) return 1.0f;
    __syncwarp();
    const int lane = opaque_lane(), row = 16 * warp_ + lane / 4 + 8 * r;
    const auto piece = [&](int panel, int index) -> uint4& {
      return reinterpret_cast<uint4&>(rows_.queries[panel][swizzled(row, index)]);
    };
    if constexpr (kFp8Scores) return round_rows_to_fp8<kQueryPanels>(piece);
    else return shrink_rows<2 * kQueryPanels>([&](int i) -> uint4& { return piece(i / 2, lane % 4 * 2 + i % 2); });
  }

  // Runs of like blocks, before the job's last. Which code takes a block depends on its index alone.
  DEVICE bool multiply_inner_blocks() {
    const auto biased = [&] {
      multiply<true>([&] { fetch_first_bias(); });
      add_staged_bias(), hide<true>();
    };
    if (!kByDistance && stages_bias() && !multiply_until(min(end_ - 1, inner_begin_), biased)) return false;
    if (!kHasEdges || index_ >= inner_begin_)
      if (!multiply_until(kHasEdges ? min(end_ - 1, inner_end_) : end_ - 1, [&] { multiply<true>([] {}); }))
        return false;
    if constexpr (kLists)
      return multiply_until(end_ - 1, [&] {
        const u32 listed[2] = {listed_columns(0), listed_columns(1)};
        multiply<true>([] {});
        hide_columns(scores_, listed);
      });
    return !(kByDistance && index_ >= inner_end_ && stages_bias()) || multiply_until(end_ - 1, biased);
  }

  // Blocks that keep their row_max, in straight code: jumps over the rest cost 300 cycles a block. Returns false at a
  // block whose scores must move it. The warp comes back after it, so all four of a warpgroup issue a block's products
  // from the same instructions.
  template <class Score>
  DEVICE bool multiply_until(int end, Score score) {
    constexpr int kEarly = kValueDim <= 128 ? 8 : 0;  // exponentials under the end of the values' product
    for (; index_ < end; ++index_) {
      score();
      adds_ = true;
      const bool weighed = softmax_.template try_weighing<kEarly>(scores_, rates_, weights_, [&] {
        if constexpr (kEarly) jobs_.await();  // never waits, but keeps the compiler from moving the next line up
        await_values();
      });
      if (!weighed) return false;
    }
    return true;
  }

  DEVICE bool stages_bias() const { return kMasks && bias().serves(layer_) && uniform(job().tile.plain); }
  DEVICE void fetch_bias(int index) {
    bias().fetch(layer_, plain_first_key(index), [&](int r) { return query_of(r); });
  }
  DEVICE void fetch_first_bias() {
    if (!bias_fetched_) fetch_bias(index_);
  }
  DEVICE void add_staged_bias() {
    bias().add(scores_, rates_, plain_first_key(index_));
    bias_fetched_ = index_ + 1 < end_ && is_edge(index_ + 1);
    if (bias_fetched_) fetch_bias(index_ + 1);
  }

  // A job's first or last block, or one with a mask or a bias.
  template <bool kPending>
  DEVICE void multiply_edge_block() {
    u32 listed[2];
    if constexpr (kLists) UNROLL for (int r = 0; r < 2; ++r) listed[r] = listed_columns(r);
    const bool staged = stages_bias() && is_edge(index_);
    multiply<kPending>([&] {
      if (staged) fetch_first_bias();
    });
    if (staged) add_staged_bias();
    if constexpr (kPending && kBiased) await_values();  // which frees the weights' registers
    if (kHasEdges && is_edge(index_)) {
      if (kBiased && !staged) add_bias(scores_, rates_, layer_, first_key(), [&](int r) { return query_of(r); });
      if constexpr (kLists) hide_columns(scores_, listed);
      else if constexpr (kMasks) hide();
    }
    if (index_ + 1 == end_ && ends_job()) {
      Cursor next = jobs_;
      next.advance();
      __syncwarp();
      fetch_queries(next);
    }
    if constexpr (kPending && !kBiased) await_values();
  }

  DEVICE void weigh(bool first_of_job, bool tries) {
    float decay[2];
    if (softmax_.weigh(scores_, rates_, tries, weights_, decay) && !first_of_job) scale_rows(sums_, decay);
    adds_ = !first_of_job, ++index_;
  }

  // Scores of block `index_`. If kPending, the previous block's weights also start to meet their values.
  template <bool kPending, class Meanwhile>
  DEVICE void multiply(Meanwhile meanwhile) {
    const int group = warp_ / 4;
    const QueryOperand queries(in_own_cta(shared_address(rows_.queries)) + group * 64 * 128);
    const KeyOperand keys(in_own_cta(buffers_.keys.at(0)) + keys_.stage() * Keys::kBytes);
    const ValueOperand values = next_values();
    keys_.await();
    if constexpr (kFences) fence_async_proxy();
    float2 scales = kCoded ? this->scales() : float2{layer_.scale, layer_.scale};
    pin(sums_), pin(weights_);
    if constexpr (kPlaysPingPong) named_sync(kPingPong + anew(group), 256);
    start_scores(queries, keys);
    if constexpr (kPending) start_values(values);
    if constexpr (kPlaysPingPong) named_arrive(kPingPong + 1 - anew(group), 256);
    meanwhile();
    await_products<kPending>();
    pin(scores_);
    const u32 key_scales = buffers_.keys.token_scales(keys_.stage(), keys_.lap(), false, 0);
    softmax_.value_scales = buffers_.keys.token_scales(keys_.stage(), keys_.lap(), true, 0);
    keys_.release();
    if constexpr (kKeyCoding.per_token) scale_columns(scores_, pairs_at(key_scales));
    if constexpr (kHalved) exchange_.add_mates(scores_, scales, rows_.inboxes[warp_ % 4]);
    modify_scores(scores_, rates_, scales, layer_, [&] { return first_key(); }, [&](int r) { return query_of(r); });
  }

  DEVICE int first_key() const { return Blocks(job().tile, kPrefillKeys)[index_].first; }
  DEVICE int plain_first_key(int index) const { return job().origin + index * kPrefillKeys; }
  DEVICE bool is_edge(int index) const { return index < inner_begin_ || index >= inner_end_; }
  DEVICE StagedBias<kStagesBias>& bias() const { return rows_.biases[warp_]; }

  // The widest have no registers in which to keep what follows from it.
  DEVICE static int anew(int value) { return kValueDim > 192 ? opaque(value) : value; }
  // A descriptor has no room for the high bits of an address, which in a cluster name the CTA.
  DEVICE static u32 in_own_cta(u32 address) { return kHalved ? address % (1 << 18) : address; }
  DEVICE ValueOperand next_values() const {
    return ValueOperand(in_own_cta(buffers_.values.at(0)) + values_.stage() * Values::kBytes);
  }

  DEVICE Query query_of(int r) const {
    Query query(layer_, job().tile, job().head, 16 * warp_ + opaque_lane() / 4 + 8 * r);
    if constexpr (kRound == kPrefixRound) {
      query.live = query.token < job().tile.count;
      query.token = load_4_if(&layer_.prefix_token(job().tile, query.token).token, query.live, 0);
    }
    return query;
  }

  DEVICE void multiply_last_values() {
    start_values(next_values());
    await_values();
  }

  DEVICE void start_scores(const QueryOperand& queries, const KeyOperand& keys) {
    begin_products();
    const auto step = [&]<bool kAdd>(int i) {  // of 32 bytes
      const u64 query = queries.at(i / 4 * (1 + kFp8Scores) * kQueryPanelBytes + i % 4 * 32);
      const u64 key = keys.at(i / 4 * Keys::kPanelBytes + i % 4 * 32);
      if constexpr (kFp8Scores) fp8_group_mma<kKeyCoding.codes, kPrefillKeys, kAdd>(scores_, query, key);
      else group_mma<kKeyOperands, kPrefillKeys, kAdd>(scores_, query, key);
    };
    step.template operator()<false>(0);
    UNROLL for (int i = 1; i < kKeyDim / (kFp8Scores ? 32 : 16); ++i) step.template operator()<true>(i);
    commit_products();
  }

  DEVICE void start_values(const ValueOperand& values) {
    constexpr int kFirst = clamped(kValueDim, 0, 128), kRest = kValueDim - kFirst;  // columns
    values_.await();
    if constexpr (kFences) fence_async_proxy();
    begin_products();
    UNROLL for (int i = 0; i < kWeightTerms * Values::kBoxes; ++i) {
      const int box = i % Values::kBoxes * Values::kBoxBytes;
      group_mma<kValueOperands, kFirst>(sums_, weights_ + 4 * i, values.at(box), i > 0 || adds_);
      if constexpr (kRest > 0)
        group_mma<kValueOperands, kRest>(sums_ + kFirst / 2, weights_ + 4 * i,
                                         values.at(box + 2 * Values::kPanelBytes), i > 0 || adds_);
    }
    commit_products();
  }

  DEVICE void await_values() {
    await_products<0>();
    pin(sums_), pin(weights_);
    values_.release();
  }

  // A row past the tile's takes the last token's: one that saw nothing would keep the warp from trying its row_max.
  DEVICE u32 listed_columns(int r) const {
    const int lane = opaque_lane(), token = min((16 * warp_ + lane / 4 + 8 * r) / kGroup, job().tile.count - 1);
    return __ldcg(&list_of(job().tile)[index_].columns[max(token, 0)][lane % 4]);
  }

  template <bool kPlain = false>
  DEVICE void hide() {
    const int lane = opaque_lane(), row = 16 * warp_ + lane / 4;
    u32 seen[2] = {};
    if (kPlain || __builtin_expect(job().tile.plain, 1)) {
      const int first = plain_first_key(index_) + lane % 4 * 2;
      UNROLL for (int r = 0; r < 2; ++r) {
        const int2 range = rows_.ranges[row + 8 * r];
        seen[r] = columns_within(range.x - first, range.y - first);
      }
    } else {
      const Block block = Blocks(job().tile, kPrefillKeys)[index_];
#pragma unroll 1
      for (int r = 0; r < 2; ++r) {
        Row bounds = Query(layer_, job().tile, 0, row + 8 * r).bounds(layer_);
        if constexpr (kInvariant) bounds = Blocks(job().tile, kPrefillKeys).confined(bounds, index_);
        seen[0] = seen[1], seen[1] = 0;  // `seen[r]` would put them in memory
#pragma unroll 1
        for (int word = 0; word < kPrefillKeys / 32; ++word) {
          const int first = block.first + lane % 4 * 2 + 32 * word;
          seen[1] |= columns_of(bounds.seen(first) & bits_within(block.lo, block.hi, first), word);
        }
      }
    }
    hide_columns(scores_, seen);
  }

  // The softmax of a job whose last product is still to come.
  DEVICE float4& parked() const { return reinterpret_cast<float4&>(rows_.staging[warp_][opaque_lane()]); }

  DEVICE void finish_job(const Job& job, int last_block) {
    const float4 state = parked();
    Epilogue epilogue{{state.x, state.y}, {sum_across_row(state.z), sum_across_row(state.w)}, sums_};
    __syncwarp();
    if (16 * warp_ < job.rows && epilogue.completes(layer_, job, last_block, warp_)) {
      if constexpr (kRound == kPrefixRound) epilogue.leave_for_decode(layer_, job, warp_);
      else epilogue.write(layer_, job, warp_, rows_.staging[warp_]);
    }
    if constexpr (kInvariant)  // so that the combine may have their registers
      UNROLL for (float& score : scores_) score = 0.0f;
    __syncwarp();
    if (kRound == kPrefixRound && lane_id() == 0 && !(job.run & kPrecedesRun))
      publish(&layer_.counters->queues[kPrefixRound].jobs_done);
  }

  const Layer& layer_;
  Buffers& buffers_;
  Rows& rows_;
  Mailbox& mailbox_;
  const int warp_;
  Cursor<Mailbox::kJobs> jobs_;
  Cursor<Keys::kStages> keys_;
  Cursor<Values::kStages> values_;
  ScoreExchange<kPlaysPingPong> exchange_;

  int index_, end_, inner_begin_, inner_end_;  // blocks of the job or segment; the inner ones need no mask
  float2 rates_;                               // make the two rows' scores base-2 logarithms
  bool adds_ = false;                          // the pending weights are not their job's first
  bool bias_fetched_ = false;                  // that of the next edge block
  LazySoftmax<kValueOperands, kInvariant> softmax_;
  float scores_[kPrefillKeys / 2] = {};
  u32 weights_[kWeightTerms * kPrefillKeys / 4] = {};
  float sums_[kValueDim / 2] = {};
};

}  // namespace prefill
