// Prefill: tiles of 128 rows, bound by arithmetic. Two warpgroups own 64 rows each and take turns on the tensor cores.
// A step multiplies one block's keys and the previous block's values, and that pipeline runs on from job to job.
#pragma once

#include "loader.cuh"
#include "mma.cuh"
#include "scheduler.cuh"
#include "softmax.cuh"

namespace prefill {

using Keys = Stages<kKeyDim, kPrefillKeys / kBoxKeys, kKeyDim <= 64 ? 4 : 2>;
using Values = Stages<kValueDim, kPrefillKeys / kBoxKeys, kKeyDim <= 64 ? 4 : 2>;
constexpr int kQueryStages = kKeyDim <= 128 ? 2 : 1;
constexpr int kQueryPanelBytes = kPrefillRows * 128;
using QueryOperand = Operand<8 * 128>;
using KeyOperand = Operand<Keys::kGroupBytes>;
using ValueOperand = Operand<Values::kGroupBytes>;
constexpr int kFirstTurn = 2;  // named barriers, one for each warpgroup

struct Buffers {
  Keys keys;
  Values values;
  alignas(1024) char queries[kQueryStages][kKeyDim / 64][kQueryPanelBytes];
  int2 ranges[kQueryStages][kPrefillRows];  // each row's [lo, hi)
  uint4 staging[kWarps][16 * 8];            // 64 columns of a warp's output, on their way to whole-line stores
};

struct Control {
  Mailbox mailbox;
  Ring<Keys::kStages> keys;
  Ring<Values::kStages> values;
  Ring<kQueryStages> queries;

  DEVICE void init() {
    mailbox.init(kWarps + 3);  // and the loaders of queries, keys and values
    keys.init(kLoaderArrivals, kWarps);
    values.init(kLoaderArrivals, kWarps);
    queries.init(32, kWarps);
  }
};

template <bool kValues, class Buffer>
DEVICE void load(const Layer& layer, const Table& table, Mailbox& mailbox, Buffer& buffer,
                 Ring<Buffer::kStages>& ring) {
  Loader<Buffer, kValues, false> loader(layer, table, buffer, ring);
  mailbox.for_each_job([&](const Job& job) {
    const int asks_at = max(job.begin, job.end - Mailbox::kLeadBlocks);
    loader.load(job.tile, job.begin, job.end, job.head, [&](int index) {
      if (!kValues && index == asks_at && lane_id() == 0) mailbox.wanted.arrive();
    });
  });
  await_copies();
}

// Queries come by plain copies, since a tensor map of them would have to be encoded on the host in every call.
template <Round kRound>
DEVICE void load_queries(const Layer& layer, Buffers& buffers, Control& control) {
  Cursor cursor(control.queries);
  control.mailbox.for_each_job([&](const Job& job) {
    const Tile tile = job.tile;
    const int head = job.head, piece = lane_id() % 8;
    const auto query_of = [&](int row) {
      Query query(layer, tile, head, row);
      if (kRound == kPrefixRound && row / kGroup < tile.count) {
        query.token = layer.work->prefix_tokens[tile.prefix + row / kGroup];
        query.live = query.token < layer.tokens;
      }
      return query;
    };
    Barrier& full = cursor.acquire();
    const u32 target = shared_address(buffers.queries[cursor.stage()]);
#pragma unroll 2
    for (int row = lane_id() / 8; row < kPrefillRows; row += 4) {
      const Query query = query_of(row);
      const short* source = (query.live ? query.q(layer) : layer.q) + 8 * piece;
      UNROLL for (int panel = 0; panel < kKeyDim / 64; ++panel)
        copy_16_or_zero(target + panel * kQueryPanelBytes + swizzled(row, piece), source + 64 * panel, query.live);
    }
    UNROLL for (int row = lane_id(); kRound == kPrefillRound && row < kPrefillRows; row += 32) {
      const Query query = query_of(row);
      buffers.ranges[cursor.stage()][row] =
          query.live ? __ldg(reinterpret_cast<const int2*>(&layer.rows[query.token].lo)) : int2{};
    }
    await_copies();
    fence_async_proxy();
    full.arrive();
    cursor.advance();
  });
}

// A warp's 16 rows of a job, when all its blocks are in.
struct Result {
  float top[2], total[2];
  float (&sums)[kValueDim / 2];

  // Leaves this part of a split tile in scratch. The last warp to do so gets true, and holds the whole.
  DEVICE bool fold(const Layer& layer, const Job& job, int warp) {
    constexpr int kState = kValueDim / 8;
    const int parts = uniform(job.parts);
    const auto slot = [&](int part) { return (job.slot + part) * kKvHeads + job.head; };
    const auto stored = [&](int part) { return &layer.work->prefill_partials[slot(part)][warp][0][lane_id()]; };
    float4* own = stored(job.part);
    UNROLL for (int i = 0; i < kState; ++i)
      own[32 * i] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    own[32 * kState] = {top[0], top[1], total[0], total[1]};
    __syncwarp();
    const bool last = lane_id() == 0 && arrive_last(&layer.work->prefill_arrivals[slot(0)][warp], job.parts);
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
    const int lane = opaque(threadIdx.x) % 32u;
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = 16 * warp + lane / 4 + 8 * r;
      if (row >= job.tile.count * kGroup) continue;
      float2* result = reinterpret_cast<float2*>(Query(layer, job.tile, job.head, row).prefix_result(layer, job.tile));
      UNROLL for (int j = 0; j < kValueDim / 8; ++j)
        result[4 * j + lane % 4] = {sums[4 * j + 2 * r], sums[4 * j + 2 * r + 1]};
      if (lane % 4 == 0) result[kValueDim / 2] = {top[r], total[r]};
    }
  }

  DEVICE void write(const Layer& layer, const Job& job, int warp, uint4* staging) {
    const Tile tile = job.tile;
    const int head = job.head, lane = opaque(threadIdx.x) % 32u;
    float factor[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const Query query(layer, tile, head, 16 * warp + lane / 4 + 8 * r);
      factor[r] = finish_row(layer, query, top[r], total[r], query.live && lane % 4 == 0);
    }
    // A row without weights is 0 even if another row's values were not finite.
    const auto pair = [&](int i) {
      return total[i / 2 % 2] == 0.0f ? 0 : pack<kFormat>(sums[i] * factor[i / 2 % 2], sums[i + 1] * factor[i / 2 % 2]);
    };
    UNROLL for (int panel = 0; panel < kValueDim / 64; ++panel) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const int i = 32 * panel + 8 * j;
        store_matrices(shared_address(staging) + swizzled(lane % 16, 2 * j + lane / 16),
                       {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
      }
      __syncwarp();
      UNROLL for (int j = 0; j < 4; ++j) {
        const int row = 4 * j + lane / 8;
        const Query query(layer, tile, head, 16 * warp + row);
        const uint4 piece = staging[swizzled(row, lane % 8) / 16];
        if (query.live) __stcs(reinterpret_cast<uint4*>(query.out(layer) + 64 * panel) + lane % 8, piece);
      }
      __syncwarp();
    }
  }
};

// Prefix tiles need no masks, and their results go to the decode tiles.
template <Round kRound>
class Consumer {
 public:
  DEVICE Consumer(const Layer& layer, int warp, Buffers& buffers, Control& control)
      : layer_(layer),
        buffers_(buffers),
        mailbox_(control.mailbox),
        warp_(warp),
        jobs_(control.mailbox.ring),
        queries_(control.queries),
        keys_(control.keys),
        values_(control.values) {}

  DEVICE void run() {
    if (!start_job()) return;
    if (warp_ >= 4) named_arrive(kFirstTurn, 256);
    step<false, true>();
    for (;;) {
      while (index_ < end_) step<true, false>();
      const int finished = jobs_.stage();
      Result result{{softmax_.top[0], softmax_.top[1]}, {softmax_.total[0], softmax_.total[1]}, sums_};
      jobs_.advance(), queries_.advance();
      const bool more = start_job();
      if (more) {
        step<true, true>();
      } else {
        start_values(values_operand());
        finish_values();
      }
      finish_job(mailbox_.jobs[finished], result);
      if (!more) break;
      jobs_.release(finished);
      UNROLL for (float& sum : sums_) sum = 0.0f;
    }
    if (warp_ < 4) named_sync(kFirstTurn, 256);  // takes the last turn, so that a later round starts afresh
  }

 private:
  DEVICE const Job& job() const { return mailbox_.jobs[jobs_.stage()]; }
  DEVICE Query query(int r) const { return {layer_, job().tile, job().head, 16 * warp_ + lane_id() / 4 + 8 * r}; }

  DEVICE bool start_job() {
    jobs_.await();
    index_ = uniform(job().begin), end_ = uniform(job().end);
    if (index_ == end_) return false;
    inner_begin_ = uniform(job().inner_begin), inner_end_ = uniform(job().inner_end);
    softmax_ = {};
    queries_.await();
    return true;
  }

  // Scores of block `index_`. If kPending, the previous block's weights meet their values under its softmax.
  template <bool kPending, bool kFirstOfJob>
  DEVICE void step() {
    const int group = warp_ / 4;
    const QueryOperand queries(shared_address(buffers_.queries[queries_.stage()]) + group * 64 * 128);
    const KeyOperand keys(buffers_.keys.at(keys_.stage()));
    const ValueOperand values = values_operand();
    keys_.await();
    if constexpr (!kCopiesBoxes) fence_async_proxy();
    named_sync(kFirstTurn + group, 256);
    start_scores(queries, keys);
    if constexpr (kPending) start_values(values);
    named_arrive(kFirstTurn + (group ^ 1), 256);

    await_products<kPending>();
    pin(scores_);
    keys_.release();
    const float2 rates = to_scores(scores_, {layer_.scale, layer_.scale}, layer_.softcap);
    if (kRound == kPrefillRound && (index_ < inner_begin_ || index_ >= inner_end_)) hide();
    if (index_ + 1 == end_) queries_.release(queries_.stage());
    float decay[2];
    const bool decays = softmax_.update(scores_, rates, decay);
    pin(scores_);
    if constexpr (kPending) finish_values();
    pack_weights<kFormat>(scores_, weights_);
    if (!kFirstOfJob && decays) scale_rows(sums_, decay);
    ++index_;
  }

  DEVICE ValueOperand values_operand() const { return ValueOperand(buffers_.values.at(values_.stage())); }

  DEVICE void start_scores(const QueryOperand& queries, const KeyOperand& keys) {
    begin_products();
    group_mma<kFormat, kPrefillKeys, false>(scores_, queries.at(0), keys.at(0));
    UNROLL for (int i = 1; i < kKeyDim / 16; ++i)
      group_mma<kFormat, kPrefillKeys, true>(scores_, queries.at(i / 4 * kQueryPanelBytes + i % 4 * 32),
                                             keys.at(i / 4 * Keys::kPanelBytes + i % 4 * 32));
    commit_products();
  }

  DEVICE void start_values(const ValueOperand& values) {
    constexpr int kWidth = kValueDim < 128 ? kValueDim : 128;
    values_.await();
    if constexpr (!kCopiesBoxes) fence_async_proxy();
    pin(sums_), pin(weights_);
    begin_products();
    UNROLL for (int i = 0; i < kPrefillKeys / 16; ++i)
      UNROLL for (int column = 0; column < kValueDim; column += kWidth)
        group_mma<kFormat, kWidth>(sums_ + column / 2, weights_ + 4 * i,
                                   values.at(i * Values::kBoxBytes + column / 64 * Values::kPanelBytes));
    commit_products();
  }

  DEVICE void finish_values() {
    await_products<0>();
    pin(sums_), pin(weights_);
    values_.release();
  }

  DEVICE void hide() {
    const Block block = Blocks(job().tile, kPrefillKeys)[index_];
    const int first = own_first_key(block.first);
    u32 seen[2][kPrefillKeys / 32];
    if (uniform(job().tile.plain)) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const int2 range = buffers_.ranges[queries_.stage()][16 * warp_ + lane_id() / 4 + 8 * r];
        UNROLL for (int w = 0; w < kPrefillKeys / 32; ++w) seen[r][w] = bits_within(range.x, range.y, first + 32 * w);
      }
    } else {
      UNROLL for (int r = 0; r < 2; ++r) {
        const Row row = query(r).bounds(layer_);
        UNROLL for (int w = 0; w < kPrefillKeys / 32; ++w)
          seen[r][w] = row.seen(first + 32 * w) & bits_within(block.lo, block.hi, first + 32 * w);
      }
    }
    hide_unseen(scores_, seen);
  }

  DEVICE void finish_job(const Job& job, Result& result) {
    UNROLL for (float& total : result.total) total = row_sum(total);
    if (16 * warp_ < uniform(job.tile.count) * kGroup && (uniform(job.parts) == 1 || result.fold(layer_, job, warp_))) {
      if constexpr (kRound == kPrefixRound) result.leave_for_decode(layer_, job, warp_);
      else result.write(layer_, job, warp_, buffers_.staging[warp_]);
    }
    __syncwarp();
    if (kRound == kPrefixRound && lane_id() == 0) publish(&layer_.work->prefix_jobs_done);
  }

  const Layer& layer_;
  Buffers& buffers_;
  Mailbox& mailbox_;
  const int warp_;
  Cursor<Mailbox::kJobs> jobs_;
  Cursor<kQueryStages> queries_;
  Cursor<Keys::kStages> keys_;
  Cursor<Values::kStages> values_;

  int index_, end_, inner_begin_, inner_end_;  // blocks of the job; the inner ones need no mask
  // Prefix tiles and wide values do without a lift, whose extra code would spill registers there.
  Softmax<kFormat == Format::bf16 && kRound == kPrefillRound && kValueDim <= 128 ? 24 : 0> softmax_;
  float scores_[kPrefillKeys / 2] = {};
  u32 weights_[kPrefillKeys / 4];
  float sums_[kValueDim / 2] = {};
};

}  // namespace prefill
