// Decode: tiles of up to 16 rows, bound by memory. Each warp attends to its boxes of every block, on its own, and the
// warps meet only when a tile ends.
#pragma once

#include "common/mma.cuh"
#include "common/runs.cuh"
#include "common/scores.cuh"
#include "dense/decode_epilogue.cuh"
#include "dense/halves.cuh"
#include "dense/producer.cuh"
#include "dense/shrink.cuh"

namespace decode {

constexpr int kQueryStages = 4;
constexpr int kWarpKeys = kWarpBoxes * kBoxKeys, kScores = kWarpKeys / 2, kRunBlocks = kRunKeys / kWarpKeys;
constexpr int kQueryRow = kKeyDim / 2 + (kFp8 ? 8 : 4);  // padded against bank conflicts

// What the warps need to start on a tile. With memory saturated, a load of their own would take microseconds.
struct Queries {
  Tile tile;
  Row rows[kDecodeRows];
  u32 pairs[kDecodeRows][kQueryRow];  // with kShrinks, a row's padding takes the factor that restores it
};

// Enough to saturate memory. More only lengthens its queues: 192 KiB took 1 to 4% longer.
constexpr int kRingBytes = (kFp8 && kKeyDim <= 64 ? 96 : 160) * 1024;
constexpr int kRoom =
    kSharedBytes - kControlBytes - kQueryStages * sizeof(Queries) - kWarps * sizeof(Inbox<kScores>) - sizeof(Meeting);

// As many stages as it takes to hold `bytes` of the cache, and as fit in `room`.
template <int kDim>
constexpr int stages_for(int bytes, int room) {
  const int fitting = clamped(room / Stages<kDim, kWarps * kWarpBoxes, 1>::kBytes, 1, 8);
  return clamped(bytes / (kDecodeKeys * kDim * kKvBytes), 1, fitting);
}

using Keys = Stages<kKeyDim, kWarps * kWarpBoxes, stages_for<kKeyDim>(kRingBytes / 2, kRoom / 2)>;
using Values = Stages<kValueDim, kWarps * kWarpBoxes,
                      stages_for<kValueDim>(kRingBytes - Keys::kStages * kDecodeKeys * kKeyDim * kKvBytes,
                                            kRoom - sizeof(Keys))>;

struct Buffers {
  Keys keys;
  Values values;
  Queries queries[kQueryStages];
  Inbox<kScores> inboxes[kWarps];
  Meeting meeting;
};

struct Control {
  KeyRing<Keys> keys;
  KeyRing<Values> values;
  Ring<kQueryStages> queries;
  Inboxes inboxes;

  DEVICE void init() {
    keys.init(kWarps), values.init(kWarps), queries.init(32, kWarps);
    if constexpr (kHalved) inboxes.init(1, 1);
  }
};

// The blocks of tile `index` that are in a stripe.
DEVICE int begin_of(const Stripe& stripe, int index) { return index == stripe.first_tile ? stripe.first_block : 0; }
DEVICE int end_of(const Layer& layer, const Stripe& stripe, int index, const Tile& tile) {
  if (layer.overruns(tile)) return begin_of(stripe, index);
  return index + 1 == stripe.end_tile ? stripe.end_block : Blocks(tile, kDecodeKeys).count();
}

// Calls `visit(index, tile)` for each tile of a stripe, reading one ahead.
template <class Visit>
DEVICE void for_each_tile(const Layer& layer, const Stripe& stripe, Visit visit) {
  Tile next = stripe.tile;
  for (int index = stripe.first_tile; index < stripe.end_tile; ++index) {
    const Tile tile = next;
    if (index + 1 < stripe.end_tile) next = layer.work->tiles()[index + 1];
    visit(index, tile);
  }
}

DEVICE void copy_queries(const Layer& layer, int index, const Tile& tile, int head, Buffers& buffers,
                         Cursor<kQueryStages>& cursor) {
  Barrier& full = cursor.acquire();
  Queries& queries = buffers.queries[cursor.stage()];
  const auto copy = [](auto& target, const void* source, int piece, bool real) {
    copy_16_or_zero(shared_address(&target) + 16 * piece, static_cast<const char*>(source) + 16 * piece, real);
  };
  const int lane = opaque_lane();
  const Query query(layer, tile, head, lane / 2);
#pragma unroll 4
  for (int pair = 0; pair < kKeyDim / 16; ++pair)
    copy(queries.pairs[lane / 2], query.q(layer), 2 * pair + lane % 2, query.live);
  // Lanes repeat each other's copies of the small records, rather than branch.
  UNROLL for (int piece = 0; piece < sizeof(Row) / 16 - 1; ++piece)
    copy(queries.rows[lane / 2], layer.rows + query.token, piece + lane % 2, query.live);
  copy(queries.tile, layer.work->tiles() + index, min(lane, int(sizeof(Tile)) / 16 - 1), true);
  arrive_after_copies(full);
  cursor.advance();
}

// With `brings_queries`, the warp copies those too.
template <bool kValues>
DEVICE void produce(const Layer& layer, const Stripe& stripe, Buffers& buffers, Control& control, int warp,
                    bool brings_queries) {
  auto producer = producer_of<kValues, true, true>(layer, buffers, control, warp);
  Cursor queries(control.queries);
  for_each_tile(layer, stripe, [&](int index, const Tile& tile) {
    if (brings_queries) copy_queries(layer, index, tile, stripe.head, buffers, queries);
    producer.load(tile, begin_of(stripe, index), end_of(layer, stripe, index, tile), stripe.head, [](int) {});
  });
  await_copies();
}

// Runs some tiles ahead of the other warps, so it also brings the table's entries into L2 for the other producers.
DEVICE void produce_queries(const Layer& layer, const Stripe& stripe, Buffers& buffers, Control& control) {
  Cursor cursor(control.queries);
  for_each_tile(layer, stripe, [&](int index, const Tile& tile) {
    const Block first = Blocks(tile, kDecodeKeys)[begin_of(stripe, index)];
    const int key = first.first + lane_id() * 2 * kDecodeKeys;
    if (kPageSize && key < first.hi) prefetch(layer.table.entry(tile.source, key));
    copy_queries(layer, index, tile, stripe.head, buffers, cursor);
  });
  await_copies();
}

// A tile's queries as a left operand.
class QueryOperand {
 public:
  // For all consumers.
  DEVICE QueryOperand(Queries& queries, int warp) : row_(queries.pairs[lane_id() / 4]) {
    if constexpr (kShrinks) {
      if (warp < 2) {
        u32* row = row_ + 8 * warp * kQueryRow;
        const auto piece = [&](int i) -> uint2& { return reinterpret_cast<uint2*>(row)[4 * i + lane_id() % 4]; };
        row[kKeyDim / 2] = __float_as_uint(shrink_rows<kKeyDim / 16>(piece));
      }
      named_sync(kMeeting, kThreads);
    }
    UNROLL for (int i = 0; i < kHeld; ++i) held_[i] = stored(i);
  }

  DEVICE float restore(int r) const { return kShrinks ? __uint_as_float(row_[8 * r * kQueryRow + kKeyDim / 2]) : 1.0f; }
  DEVICE u32 operator[](int i) const { return i < kHeld ? held_[i] : stored(i); }

 private:
  // Registers cannot hold all of the widest beside the sums.
  static constexpr int kHeld = clamped((kFp8 ? 136 : 144) - kValueDim / 2, 0, kKeyDim / 4);

  // A thread reads four adjacent FP8 codes of a key, so for FP8 the columns are dealt out in that order.
  DEVICE u32 stored(int i) const {
    const int own = lane_id() % 4, later = i / 2 % 2;
    return row_[i % 2 * 8 * kQueryRow + i / 4 * 8 + (kFp8 ? 2 * own + later : own + 4 * later)];
  }

  u32* row_;  // the first of the thread's two
  u32 held_[kHeld];
};

// scores[16 x 16] = query keys^T, for the box at `keys`.
DEVICE void multiply_keys(const QueryOperand& query, u32 keys, float* scores) {
  const int key = lane_id() % 8 + lane_id() / 16 * 8, half = lane_id() / 8 % 2;
  UNROLL for (int i = 0; i < ceil_div(kKeyDim * kKvBytes, 32); ++i) {
    const uint4 m = load_matrices<false>(keys + i / 4 * Keys::kPanelBytes + Keys::offset(key, i % 4 * 2 + half));
    u32 a[8 / kKvBytes];
    UNROLL for (int j = 0; j < 8 / kKvBytes; ++j) a[j] = query[8 / kKvBytes * i + j];
    if constexpr (kFp8) {
      const uint2 k[4] = {widen<kKvFormat>(m.x), widen<kKvFormat>(m.y), widen<kKvFormat>(m.z), widen<kKvFormat>(m.w)};
      UNROLL for (int j = 0; j < 4; ++j)
        if (32 * i + j % 2 * 16 < kKeyDim) warp_mma<kOperands>(scores + j / 2 * 4, a + j % 2 * 4, k[j].x, k[j].y);
    } else {
      warp_mma<kOperands>(scores, a, m.x, m.y);
      warp_mma<kOperands>(scores + 4, a, m.z, m.w);
    }
  }
}

// sums[16 x dim] += weights values. With FP8, even and odd columns land in separate accumulators: see `column_of`.
DEVICE void multiply_values(const u32* weights, u32 values, float (&sums)[kValueDim / 2]) {
  // The widest have no registers in which to keep the addresses.
  const int lane = kValueDim > 192 && kFp8 ? opaque_lane() : lane_id(), key = lane % 16, half = lane / 16;
  UNROLL for (int i = 0; i < ceil_div(kValueDim * kKvBytes, 32); ++i) {
    const uint4 m = load_matrices<true>(values + i / 4 * Values::kPanelBytes + Values::offset(key, i % 4 * 2 + half));
    if constexpr (kFp8) {
      const auto by_column = [](u32 codes) { return widen<kKvFormat>(__byte_perm(codes, 0, 0x3120)); };
      const uint2 v[4] = {by_column(m.x), by_column(m.y), by_column(m.z), by_column(m.w)};
      UNROLL for (int j = 0; j < 4 && 32 * i + 8 * j < kValueDim; j += 2) {
        warp_mma<kOperands>(sums + 16 * i + 4 * j, weights, v[j].x, v[j + 1].x);
        warp_mma<kOperands>(sums + 16 * i + 4 * j + 4, weights, v[j].y, v[j + 1].y);
      }
    } else {
      warp_mma<kOperands>(sums + 8 * i, weights, m.x, m.y);
      warp_mma<kOperands>(sums + 8 * i + 4, weights, m.z, m.w);
    }
  }
}

// In a warp's boxes at `values`, whose first key is `first`. Nearly every request ends inside a box, and copying that
// one row by row took 2 us longer.
DEVICE void clear_unneeded(u32 values, int first, const Block& block) {
  const int lane = opaque_lane(), key = first + lane % kWarpKeys;
  if (key < block.lo || key >= block.hi) {
#pragma unroll 2
    for (int piece = lane / kWarpKeys; piece < 8 * Values::kPanels; piece += 32 / kWarpKeys)
      store_16(values + Values::offset(lane % kWarpKeys, piece), {}, {});
  }
  fence_async_proxy();
  __syncwarp();
}

DEVICE void consume(const Layer& layer, const Stripe& stripe, int warp, Buffers& buffers, Control& control) {
  Cursor queries(control.queries);
  Cursor keys(control.keys);
  Cursor values(control.values);
  ScoreExchange<false> exchange(control.inboxes, warp);
  const float scale = layer.score_scale(stripe.head), value_scale = layer.value_scale(stripe.head);
  const int first_tile = uniform(stripe.first_tile), end_tile = uniform(stripe.end_tile);

  for (int tile_index = first_tile; tile_index < end_tile; ++tile_index, queries.release()) {
    queries.await();
    Queries& given = buffers.queries[queries.stage()];
    const Tile& tile = given.tile;
    const Blocks blocks(tile, kDecodeKeys);
    const int inner_lo = tile.inner_lo, inner_hi = tile.inner_hi;
    const QueryOperand query(given, warp);
    const float2 own_scales = {restored(scale, query.restore(0)), restored(scale, query.restore(1))};
    const int begin = uniform(begin_of(stripe, tile_index)), end = uniform(end_of(layer, stripe, tile_index, tile));
    const Holders of_first = stripe.of_first, of_last = stripe.of_last;
    const Holders holders = tile_index == first_tile ? of_first : tile_index + 1 == end_tile ? of_last : Holders{0, 1};

    Softmax softmax;
    float sums[kValueDim / 2];
    for (int index = begin;;) {
      const int run_begin = index, run_end = min(end, index + kRunBlocks);
      softmax = {};
      UNROLL for (float& sum : sums) sum = 0.0f;
      for (; index < run_end; ++index) {
        float scores[kScores] = {}, decay[2];
        keys.await();
        const u32 own_keys = buffers.keys.at(keys.stage()) + warp * kWarpBoxes * Keys::kBoxBytes;
        UNROLL for (int box = 0; box < kWarpBoxes; ++box)
          multiply_keys(query, own_keys + box * Keys::kBoxBytes, scores + 8 * box);
        keys.release();
        float2 scales = own_scales;
        if constexpr (kHalved) exchange.add_mates(scores, scales, buffers.inboxes[warp]);

        const Block block = blocks[index];
        const int first = block.first + warp * kWarpKeys;
        const auto query_of = [&](int r) { return Query(layer, tile, stripe.head, lane_id() / 4 + 8 * r); };
        float2 rates;
        modify_scores(scores, rates, scales, layer, [&] { return first; }, query_of);
        if (first < inner_lo || first + kWarpKeys > min(inner_hi, block.hi)) {
          const int key = own_first_key(first);
          const u32 needed = bits_within(block.lo, block.hi, key);
          const Row* rows = given.rows + lane_id() / 4;
          const u32 seen[2][1] = {{rows[0].seen(key) & needed}, {rows[8].seen(key) & needed}};
          hide_unseen(scores, seen);
        }
        if (softmax.update(scores, rates, decay)) scale_rows(sums, decay);
        scale_rows(scores, {kWeightUnit, kWeightUnit});
        u32 weights[kScores / 2];
        pack_weights<kOperands>(scores, weights);

        values.await();
        const u32 own_values = buffers.values.at(values.stage()) + warp * kWarpBoxes * Values::kBoxBytes;
        if (kCopiesBoxes && (first < block.lo || first + kWarpKeys > block.hi))
          clear_unneeded(own_values, first, block);
        UNROLL for (int box = 0; box < kWarpBoxes; ++box)
          multiply_values(weights + 4 * box, own_values + box * Values::kBoxBytes, sums);
        values.release();
      }
      if (__builtin_expect(end - begin <= kRunBlocks, 1)) break;
      if (end_run(run_flags(run_begin > begin, index < end), layer, warp, softmax.row_max, softmax.row_sum, sums))
        break;
    }
    finish_tile(layer, stripe, tile, holders, warp, softmax, sums, value_scale / kWeightUnit, buffers.meeting);
  }
  exchange.finish();
}

}  // namespace decode
