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
constexpr int kQueryRow = kKeyDim / 2 + (kKeyCoding.is_coded() ? 8 : 4);  // padded against bank conflicts

// What the warps need to start on a tile. With memory saturated, a load of their own would take microseconds.
struct Queries {
  Tile tile;
  Row rows[kDecodeRows];
  u32 pairs[kDecodeRows][kQueryRow];  // with kShrinks, a row's padding takes the factor that restores it
};

// Enough to saturate memory. More only lengthens its queues: 192 KiB took 1 to 4% longer.
constexpr int kRingBytes = (kCoded && kKeyDim <= 64 ? 96 : 160) * 1024;
constexpr int kRoom =
    kSharedBytes - kControlBytes - kQueryStages * sizeof(Queries) - kWarps * sizeof(Inbox<kScores>) - sizeof(Meeting);

// With kScaled, instructions bound decode, so all four of a processor's schedulers share those of the producers.
template <bool kValues, int kStages>
using SideStages = Stages<kValues ? kValueDim : kKeyDim, kWarps * kWarpBoxes, kStages, kValues, false, kScaled>;

// As many stages as it takes to hold `bytes` of the cache, and as fit in `room`.
template <bool kValues>
constexpr int stages_for(int bytes, int room) {
  const int fitting = clamped(room / SideStages<kValues, 1>::kBytes, 1, 8);
  return clamped(bytes / (kDecodeKeys * (kValues ? kValueBytes : kKeyBytes)), 1, fitting);
}

using Keys = SideStages<false, stages_for<false>(kRingBytes / 2, kRoom / 2)>;
using Values =
    SideStages<true, stages_for<true>(kRingBytes - Keys::kStages * kDecodeKeys * kKeyBytes, kRoom - sizeof(Keys))>;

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

constexpr bool kEvenFirst = kKeyCoding.codes == Format::i8;  // the order in which K's codes widen soonest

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
  static constexpr int kHeld = clamped((kCoded ? 136 : 144) - kValueDim / 2, 0, kKeyDim / 4);

  // A thread reads four bytes of a key, so the columns are dealt out in the order in which those codes are widened.
  DEVICE u32 stored(int i) const {
    const int own = lane_id() % 4, later = i / 2 % 2;
    const u32* row = row_ + i % 2 * 8 * kQueryRow;
    if constexpr (kKeyCoding.is_nvfp4()) {
      const u32* pairs = row + i / 8 * 16 + 4 * own + i / 4 % 2;
      return __byte_perm(pairs[0], pairs[2], later ? 0x7632 : 0x5410);
    } else if constexpr (kEvenFirst) {
      const u32* pairs = row + i / 4 * 8 + 2 * own;
      return __byte_perm(pairs[0], pairs[1], later ? 0x7632 : 0x5410);
    } else {
      return row[i / 4 * 8 + (kKeyCoding.is_coded() ? 2 * own + later : own + 4 * later)];
    }
  }

  u32* row_;  // the first of the thread's two
  u32 held_[kHeld];
};

// Four matrices of 8 keys by 16 bytes, from a box's `step`th 32 bytes. `skew` is that of the thread's keys.
DEVICE uint4 load_keys(u32 box, int step, u32 skew) {
  const int lane = lane_id();
  if constexpr (kSkewed) {
    const u32 at = box + Keys::skewed_row(step / 4, lane / 4) + skew + lane % 4 * 4 + step % 4 * 32;
    const u32 later = at + 4 * Keys::copied_bytes(step / 4);
    return {load_shared<u32>(at), load_shared<u32>(at + 16), load_shared<u32>(later), load_shared<u32>(later + 16)};
  }
  const int key = lane % 8 + lane / 16 * 8, half = lane / 8 % 2;
  return load_matrices<false>(box + step / 4 * Keys::kPanelBytes + Keys::offset(key, step % 4 * 2 + half));
}

// The same, transposed, so that a thread has an even key and an odd one.
DEVICE uint4 load_values(u32 box, int step, uint2 skews, int lane) {
  if constexpr (kSkewed) {
    const auto matrix = [&](int first_key, int half) {
      const auto codes = [&](int odd) {
        const u32 row = Values::skewed_row(step / 4, odd) + (first_key / 2 + lane % 4) * Values::copied_bytes(step / 4);
        return load_shared<unsigned short>(box + row + (&skews.x)[odd] + lane / 4 * 2 + step % 4 * 32 + 16 * half);
      };
      return __byte_perm(codes(0), codes(1), 0x5410);
    };
    return {matrix(0, 0), matrix(8, 0), matrix(0, 1), matrix(8, 1)};
  }
  return load_matrices<true>(box + step / 4 * Values::kPanelBytes + Values::offset(lane % 16, step % 4 * 2 + lane / 16));
}

// With kSkewed, for `scale_columns`: the scales that follow the codes in a warp's boxes.
template <class Buffer>
DEVICE auto pairs_in_rows(u32 boxes, uint2 skews) {
  return [=](int j) {
    constexpr int kLast = Buffer::kPanels - 1;
    const auto scale = [&](int odd) {
      const u32 row = Buffer::skewed_row(kLast, odd) + (j % 2 * 4 + lane_id() % 4) * Buffer::copied_bytes(kLast);
      return load_shared<float>(boxes + j / 2 * Buffer::kBoxBytes + row + (&skews.x)[odd] + Buffer::kRowBytes - 128 * kLast);
    };
    return float2{scale(0), scale(1)};
  };
}

// scores[16 x 16] = query keys^T, for the box at `keys`, whose block scales are at `scales`.
DEVICE void multiply_keys(const QueryOperand& query, u32 keys, u32 scales, u32 skew, float* scores) {
  constexpr int kProducts = 16 / kKeyCoding.bits();
  scales += lane_id() / 4 * Keys::kBlockScales;
  UNROLL for (int i = 0; i < ceil_div(kKeyBytes, 32); ++i) {
    const uint4 m = load_keys(keys, i, skew);
    u32 a[4 * kProducts];
    UNROLL for (int j = 0; j < 4 * kProducts; ++j) a[j] = query[4 * kProducts * i + j];
    if constexpr (kKeyCoding.is_nvfp4()) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const u32 four = load_shared<u32>(scales, j / 2 * 8 * Keys::kBlockScales + 4 * i);
        const u32 own = widen<Format::e4m3>(__byte_perm(four, 0, 0x20 + lane_id() / 2 % 2 * 0x11)).x;
        const uint4 k = widen_nibbles((&m.x)[j], twice(own, j % 2));
        warp_mma<kKeyOperands>(scores + j / 2 * 4, a + j % 2 * 8, k.x, k.y);
        warp_mma<kKeyOperands>(scores + j / 2 * 4, a + j % 2 * 8 + 4, k.z, k.w);
      }
    } else if constexpr (kKeyCoding.is_coded()) {
      const auto wide = [](u32 codes) { return widen_bytes<kKeyCoding.codes, kKeyOperands, kEvenFirst>(codes); };
      const uint2 k[4] = {wide(m.x), wide(m.y), wide(m.z), wide(m.w)};
      UNROLL for (int j = 0; j < 4; ++j)
        if (32 * i + j % 2 * 16 < kKeyDim) warp_mma<kKeyOperands>(scores + j / 2 * 4, a + j % 2 * 4, k[j].x, k[j].y);
    } else {
      warp_mma<kKeyOperands>(scores, a, m.x, m.y);
      warp_mma<kKeyOperands>(scores + 4, a, m.z, m.w);
    }
  }
}

// The weighted values of a tile. If it has 8 rows or fewer, they are summed transposed, which halves the products.
// Elements 8j + 2i + e are then row 2t + e, column 16j + 8i + g, and the other half of the elements is unused.
template <int kRows>
struct Sums {
  float (&own)[kValueDim / 2];

  // For accumulators `2 * pair` and the next, whose values are `a` and `b`.
  DEVICE void add(int pair, const u32* weights, uint2 a, uint2 b) const {
    if constexpr (kRows == 1) {
      const u32 values[4] = {a.x, b.x, a.y, b.y};
      warp_mma<kValueOperands>(own + 8 * pair, values, weights[0], weights[2]);
    } else {
      warp_mma<kValueOperands>(own + 8 * pair, weights, a.x, a.y);
      warp_mma<kValueOperands>(own + 8 * pair + 4, weights, b.x, b.y);
    }
  }

  DEVICE void scale(const float (&decay)[2]) const {
    const auto of_row = [&](int e) { return __shfl_sync(kWholeWarp, decay[0], lane_id() % 4 * 8 + 4 * e); };
    if constexpr (kRows == 2) {
      scale_rows(own, decay);
    } else {
      const float factors[2] = {of_row(0), of_row(1)};
      UNROLL for (int i = 0; i < kValueDim / 4; ++i) own[i / 4 * 8 + i % 4] *= factors[i % 2];
    }
  }

  // To the layout of mma.cuh.
  DEVICE void transpose() const {
    const int lane = opaque_lane(), holder = lane % 4 * 8 + lane / 8;
    UNROLL for (int i = 0; i < kValueDim / 2; i += 8) {
      const float given[4] = {own[i], own[i + 1], own[i + 2], own[i + 3]};
      UNROLL for (int j = 0; j < 4; ++j) {
        const auto row = [&](int e) { return __shfl_sync(kWholeWarp, given[j / 2 * 2 + e], holder + j % 2 * 4); };
        const float even = row(0), odd = row(1);
        own[i + j / 2 * 4 + j % 2] = lane & 4 ? odd : even;
      }
    }
  }
};

// sums += weights values, likewise. The codes in 16 bits land in separate accumulators: see `column_of`.
template <int kRows>
DEVICE void multiply_values(const u32* weights, u32 values, u32 scales, uint2 skews, Sums<kRows> sums) {
  // The widest have no registers in which to keep the addresses.
  const int lane = kValueDim > 192 && kCoded ? opaque_lane() : lane_id();
  UNROLL for (int i = 0; i < ceil_div(kValueBytes, 32); ++i) {
    const uint4 m = load_values(values, i, skews, lane);
    if constexpr (kValueCoding.is_nvfp4()) {
      const auto pairs_from = [&](int first) {  // of the thread's two keys, for each 16 bytes
        const auto four = [&](int key) {
          return load_shared<u32>(scales + lane % 4 * 2 * Values::kBlockScales, key * Values::kBlockScales + 4 * i);
        };
        return widen<Format::e4m3>(__byte_perm(four(first), four(first + 1), 0x6240 + lane / 16 * 0x1111));
      };
      const uint2 early = pairs_from(0), late = pairs_from(8);
      UNROLL for (int half = 0; half < 2; ++half) {
        const uint4 a = widen_nibbles(half ? m.z : m.x, (&early.x)[half]);
        const uint4 b = widen_nibbles(half ? m.w : m.y, (&late.x)[half]);
        sums.add(4 * i + 2 * half, weights, {a.x, b.x}, {a.y, b.y});
        sums.add(4 * i + 2 * half + 1, weights, {a.z, b.z}, {a.w, b.w});
      }
    } else if constexpr (kValueCoding.is_coded()) {
      const auto by_column = [](u32 codes) { return widen_bytes<kValueCoding.codes, kValueOperands, true>(codes); };
      const uint2 v[4] = {by_column(m.x), by_column(m.y), by_column(m.z), by_column(m.w)};
      UNROLL for (int j = 0; j < 4 && 32 * i + 8 * j < kValueDim; j += 2)
        sums.add(2 * i + j / 2, weights, {v[j].x, v[j + 1].x}, {v[j].y, v[j + 1].y});
    } else {
      sums.add(i, weights, {m.x, m.y}, {m.z, m.w});
    }
  }
}

// In a warp's boxes at `values`, whose first key is `first`. Nearly every request ends inside a box, and copying that
// one row by row took 2 us longer.
DEVICE void clear_unneeded(u32 values, int first, const Block& block) {
  const int lane = opaque_lane(), key = first + lane % kWarpKeys;
  if (key < block.lo || key >= block.hi) {
    const u32 box = values + lane % kWarpKeys / kBoxKeys * Values::kBoxBytes;
    UNROLL for (int panel = 0; panel < Values::kPanels; ++panel) {
#pragma unroll 2
      for (int piece = lane / kWarpKeys; piece < (kSkewed ? Values::copied_bytes(panel) / 16 : 8); piece += 32 / kWarpKeys)
        store_16(box + (kSkewed ? Values::skewed_row(panel, lane % kBoxKeys) + 16 * piece
                                : Values::offset(lane % kBoxKeys, 8 * panel + piece)), {}, {});
    }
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
  const u32 key_skew = layer.keys.skew(stripe.head, lane_id() / 4 % 2);
  const uint2 key_skews = {layer.keys.skew(stripe.head, 0), layer.keys.skew(stripe.head, 1)};
  const uint2 value_skews = {layer.values.skew(stripe.head, 0), layer.values.skew(stripe.head, 1)};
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
    // A thread's second row is left out where no tile's row reaches it.
    const auto attend_block = [&]<int kRows>(int index) {
      const Block block = blocks[index];
      const int first = block.first + warp * kWarpKeys;
      keys.await();
      if (__builtin_expect(kCoded && first >= block.hi, 0)) return keys.release(), values.await(), values.release();
      float scores[kScores] = {};
      const u32 own_keys = buffers.keys.at(keys.stage()) + warp * kWarpBoxes * Keys::kBoxBytes;
      UNROLL for (int box = 0; box < kWarpBoxes; ++box)
        multiply_keys(query, own_keys + box * Keys::kBoxBytes,
                      buffers.keys.block_scales(keys.stage(), warp * kWarpKeys + box * kBoxKeys), key_skew,
                      scores + 8 * box);
      const auto token_scales = [&, stage = keys.stage(), lap = keys.lap()](bool of_values) {
        return pairs_at(buffers.keys.token_scales(stage, lap, of_values, warp * kWarpKeys));
      };
      if constexpr (kSkewed) scale_columns(scores, pairs_in_rows<Keys>(own_keys, key_skews));
      keys.release();
      if constexpr (kKeyCoding.per_token && !kSkewed) scale_columns(scores, token_scales(false));
      float2 scales = own_scales;
      if constexpr (kHalved) exchange.add_mates(scores, scales, buffers.inboxes[warp]);

      const auto query_of = [&](int r) { return Query(layer, tile, stripe.head, lane_id() / 4 + 8 * r); };
      float2 rates;
      modify_scores(scores, rates, scales, layer, [&] { return first; }, query_of);
      if (__builtin_expect(first < inner_lo || first + kWarpKeys > min(inner_hi, block.hi), 0)) {
        const int key = own_first_key(first);
        const u32 needed = bits_within(block.lo, block.hi, key);
        const Row* rows = given.rows + lane_id() / 4;
        const u32 seen[2][1] = {{rows[0].seen(key) & needed}, {rows[8].seen(key) & needed}};
        hide_unseen(scores, seen);
      }
      softmax.update<kRows>(scores, rates, [&](const float (&decay)[2]) { Sums<kRows>{sums}.scale(decay); });
      scale_rows<kRows>(scores, {kWeightUnit, kWeightUnit});

      values.await();
      const u32 own_values = buffers.values.at(values.stage()) + warp * kWarpBoxes * Values::kBoxBytes;
      if (__builtin_expect(kCopiesBoxes && (first < block.lo || first + kWarpKeys > block.hi), 0))
        clear_unneeded(own_values, first, block);
      if constexpr (kSkewed) scale_columns<kRows>(scores, pairs_in_rows<Values>(own_values, value_skews));
      else if constexpr (kValueCoding.per_token) scale_columns<kRows>(scores, token_scales(true));
      u32 weights[kScores / 2];
      pack_weights<kValueOperands>(scores, weights);
      UNROLL for (int box = 0; box < kWarpBoxes; ++box)
        multiply_values(weights + 4 * box, own_values + box * Values::kBoxBytes,
                        buffers.values.block_scales(values.stage(), warp * kWarpKeys + box * kBoxKeys), value_skews,
                        Sums<kRows>{sums});
      values.release();
    };
    const bool low = kScaled && kGroup <= 8 && uniform(tile.count) * kGroup <= 8;
    for (int index = begin;;) {
      const int run_begin = index, run_end = min(end, index + kRunBlocks);
      softmax = {};
      UNROLL for (float& sum : sums) sum = 0.0f;
      if (low) {
        for (; index < run_end; ++index) attend_block.template operator()<1>(index);
        Sums<1>{sums}.transpose();
      } else {
        for (; index < run_end; ++index) attend_block.template operator()<2>(index);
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
