// Decode: tiles of up to 16 rows, bound by memory. Each warp attends to one box of every block, on its own, and the
// warps meet only when a tile ends.
#pragma once

#include "loader.cuh"
#include "mma.cuh"
#include "softmax.cuh"

namespace decode {

// Enough to saturate memory. More only lengthens its queues: 192 KiB took 1 to 4% longer.
constexpr int kRingBytes = (kKeyDim == 256 ? 128 : kFp8 ? 96 : 160) * 1024;
constexpr int kKeyBytes = Stages<kKeyDim, kWarps, 1>::kBytes, kValueBytes = Stages<kValueDim, kWarps, 1>::kBytes;
constexpr int kKeyStages = kRingBytes / 2 / kKeyBytes;
constexpr int kQueryStages = 4;
using Keys = Stages<kKeyDim, kWarps, kKeyStages>;
using Values = Stages<kValueDim, kWarps, (kRingBytes - kKeyStages * kKeyBytes) / kValueBytes>;

constexpr Format kOperands = kFp8 ? Format::f16 : kFormat;
constexpr float kWeightUnit = kFp8 ? 0x1p15f : 1.0f;  // float16's whole range, so that small weights survive
constexpr int kRowsAtOnce = kValueDim > 128 ? 4 : 8;  // that the warps exchange
constexpr int kExchangeRow = kValueDim + 8;           // as kPartialRow, padded against bank conflicts
constexpr int kThreads = 32 * kWarps;
constexpr int kMeeting = 1;  // a named barrier

// What the warps need to start on a tile. With memory saturated, a load of their own would take microseconds.
struct Queries {
  Tile tile;
  Row rows[kDecodeRows];
  u32 pairs[kDecodeRows][kKeyDim / 2 + 4];  // padded against bank conflicts
};

struct Buffers {
  Keys keys;
  Values values;
  Queries queries[kQueryStages];
  float exchange[kWarps][kRowsAtOnce][kExchangeRow];
};

struct Control {
  Ring<Keys::kStages> keys;
  Ring<Values::kStages> values;
  Ring<kQueryStages> queries;
  bool folds;

  DEVICE void init() {
    keys.init(kLoaderArrivals, kWarps);
    values.init(kLoaderArrivals, kWarps);
    queries.init(32, kWarps);
  }
};

// The blocks of tile `index` that are in a share.
DEVICE int begin_of(const Share& share, int index) { return index == share.first_tile ? share.first_block : 0; }
DEVICE int end_of(const Share& share, int index, const Blocks& blocks) {
  return index + 1 == share.end_tile ? share.end_block : blocks.count();
}

// Calls `visit(index, tile)` for each tile of a share, reading one ahead.
template <class Visit>
DEVICE void for_each_tile(const Layer& layer, const Share& share, Visit visit) {
  Tile next = share.tile;
  for (int index = share.first_tile; index < share.end_tile; ++index) {
    const Tile tile = next;
    if (index + 1 < share.end_tile) next = layer.work->tiles()[index + 1];
    visit(index, tile);
  }
}

template <bool kValues, class Buffer>
DEVICE void load(const Layer& layer, const Table& table, const Share& share, Buffer& buffer,
                 Ring<Buffer::kStages>& ring) {
  Loader<Buffer, kValues, true> loader(layer, table, buffer, ring);
  for_each_tile(layer, share, [&](int index, const Tile& tile) {
    loader.load(tile, begin_of(share, index), end_of(share, index, {tile, kDecodeKeys}), share.head, [](int) {});
  });
  await_copies();
}

// Runs some tiles ahead of the other warps, so it also brings the table's entries into L2 for the page loaders.
DEVICE void load_queries(const Layer& layer, const Table& table, const Share& share, Buffers& buffers,
                         Control& control) {
  Cursor cursor(control.queries);
  for_each_tile(layer, share, [&](int index, const Tile& tile) {
    const Block first = Blocks(tile, kDecodeKeys)[begin_of(share, index)];
    const int key = first.first + lane_id() * 2 * kDecodeKeys;
    if (kPageSize && key < first.hi) prefetch(table.entry(tile.source, key));

    Barrier& full = cursor.acquire();
    Queries& queries = buffers.queries[cursor.stage()];
    const auto copy = [](auto& target, const void* source, int piece, bool real) {
      copy_16_or_zero(shared_address(&target) + 16 * piece, static_cast<const char*>(source) + 16 * piece, real);
    };
    const Query query(layer, tile, share.head, lane_id() / 2);
#pragma unroll 4
    for (int piece = lane_id() % 2; piece < kKeyDim / 8; piece += 2)
      copy(queries.pairs[lane_id() / 2], query.live ? query.q(layer) : layer.q, piece, query.live);
    for (int piece = lane_id() % 2; piece < sizeof(Row) / 16; piece += 2)
      copy(queries.rows[lane_id() / 2], layer.rows + (query.live ? query.token : 0), piece, query.live);
    if (lane_id() < sizeof(Tile) / 16) copy(queries.tile, layer.work->tiles() + index, lane_id(), true);
    arrive_after_copies(full);
    cursor.advance();
  });
  await_copies();
}

// Row `r` of the query as a left operand. Returns the factor that restores its products.
// A thread reads four adjacent FP8 codes of a key, so for FP8 the query's columns are dealt out in that order.
DEVICE float read_query(const Queries& queries, int r, u32 (&operand)[kKeyDim / 4]) {
  const u32* pairs = queries.pairs[lane_id() / 4 + 8 * r] + lane_id() % 4 * (kFp8 ? 2 : 1);
  UNROLL for (int i = 0; i < kKeyDim / 8; ++i) operand[2 * i + r] = pairs[i / 2 * 8 + i % 2 * (kFp8 ? 1 : 4)];
  if constexpr (kOperands == kFormat) return 1.0f;

  // bfloat16 to float16, exactly: a power of two brings the row's largest element to about 2^14.
  const auto low = [](u32 pair) { return __uint_as_float(pair << 16); };
  const auto high = [](u32 pair) { return __uint_as_float(pair & 0xffff0000); };
  float largest = 0x1p-30f;
  UNROLL for (int i = r; i < kKeyDim / 4; i += 2)
    largest = fmaxf(largest, fmaxf(fabsf(low(operand[i])), fabsf(high(operand[i]))));
  const float restore = __uint_as_float(__float_as_uint(row_max(largest)) & 0x7f800000) * 0x1p-14f;
  const float shrink = __frcp_rn(restore);
  UNROLL for (int i = r; i < kKeyDim / 4; i += 2)
    operand[i] = pack<kOperands>(low(operand[i]) * shrink, high(operand[i]) * shrink);
  return restore;
}

// scores[16 x 16] = query keys^T, for the box at `keys`.
DEVICE void multiply_keys(const u32 (&query)[kKeyDim / 4], u32 keys, float (&scores)[8]) {
  const int key = lane_id() % 8 + lane_id() / 16 * 8, half = lane_id() / 8 % 2;
  UNROLL for (int i = 0; i < kKeyDim * kKvBytes / 32; ++i) {
    const uint4 m = load_matrices<false>(keys + i / 4 * Keys::kPanelBytes + Keys::offset(key, i % 4 * 2 + half));
    if constexpr (kFp8) {
      const uint2 k[4] = {widen<kKvFormat>(m.x), widen<kKvFormat>(m.y), widen<kKvFormat>(m.z), widen<kKvFormat>(m.w)};
      UNROLL for (int j = 0; j < 4; ++j)
        warp_mma<kOperands>(scores + j / 2 * 4, query + 8 * i + j % 2 * 4, k[j].x, k[j].y);
    } else {
      warp_mma<kOperands>(scores, query + 4 * i, m.x, m.y);
      warp_mma<kOperands>(scores + 4, query + 4 * i, m.z, m.w);
    }
  }
}

// sums[16 x dim] += weights values. With FP8, even and odd columns land in separate accumulators: see `column_of`.
DEVICE void multiply_values(const u32 (&weights)[4], u32 values, float (&sums)[kValueDim / 2]) {
  const int key = lane_id() % 16, half = lane_id() / 16;
  UNROLL for (int i = 0; i < kValueDim * kKvBytes / 32; ++i) {
    const uint4 m = load_matrices<true>(values + i / 4 * Values::kPanelBytes + Values::offset(key, i % 4 * 2 + half));
    if constexpr (kFp8) {
      const auto by_column = [](u32 codes) { return widen<kKvFormat>(__byte_perm(codes, 0, 0x3120)); };
      const uint2 v[4] = {by_column(m.x), by_column(m.y), by_column(m.z), by_column(m.w)};
      UNROLL for (int j = 0; j < 4; j += 2) {
        warp_mma<kOperands>(sums + 16 * i + 4 * j, weights, v[j].x, v[j + 1].x);
        warp_mma<kOperands>(sums + 16 * i + 4 * j + 4, weights, v[j].y, v[j + 1].y);
      }
    } else {
      warp_mma<kOperands>(sums + 8 * i, weights, m.x, m.y);
      warp_mma<kOperands>(sums + 8 * i + 4, weights, m.z, m.w);
    }
  }
}

DEVICE int column_of(int element) {
  const int t = lane_id() % 4;
  return kFp8 ? element / 8 * 16 + 4 * t + element % 2 * 2 + element / 4 % 2 : element / 4 * 8 + 2 * t + element % 2;
}

// Four columns of a row's softmax state.
struct Slice {
  float4 sums = {};
  float top = minus_infinity(), total = 0.0f;
};

// Folds `count` stored rows, `stride` floats apart, into `slice` in order. kAtOnce of them are read together.
template <int kAtOnce, bool kGlobal>
DEVICE Slice fold(const float* rows, int stride, int count, int column, Slice slice = {}) {
  const auto read = [](const auto* address) { return kGlobal ? __ldcg(address) : *address; };
  for (int first = 0; first < count; first += kAtOnce, rows += kAtOnce * stride) {
    float4 sums[kAtOnce];
    float2 state[kAtOnce];
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      sums[i] = {}, state[i] = {minus_infinity()};
      if (first + i < count) sums[i] = read(reinterpret_cast<const float4*>(rows + i * stride + column));
      if (first + i < count) state[i] = read(reinterpret_cast<const float2*>(rows + i * stride + kValueDim));
    }
    float top = slice.top;
    UNROLL for (int i = 0; i < kAtOnce; ++i) top = fmaxf(top, state[i].x);
    const float reference = reference_of(top), decay = fast_exp2(slice.top - reference);
    float4& s = slice.sums;
    slice = {{s.x * decay, s.y * decay, s.z * decay, s.w * decay}, top, slice.total * decay};
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      const float weight = fast_exp2(state[i].x - reference);
      s = {s.x + sums[i].x * weight, s.y + sums[i].y * weight, s.z + sums[i].z * weight, s.w + sums[i].w * weight};
      slice.total += state[i].y * weight;
    }
  }
  return slice;
}

DEVICE void write_out(const Layer& layer, const Tile& tile, int head, int row, int column, Slice slice,
                      float value_scale) {
  const Query query(layer, tile, head, row);
  if (kFindsPrefixes && tile.prefix >= 0) slice = fold<1, true>(query.prefix_result(layer, tile), 0, 1, column, slice);
  const float factor = finish_row(layer, query, slice.top, slice.total, column == 0) * value_scale;
  const float4 s = slice.total == 0.0f ? float4{} : slice.sums;
  *reinterpret_cast<uint2*>(query.out(layer) + column) = {pack<kFormat>(s.x * factor, s.y * factor),
                                                          pack<kFormat>(s.z * factor, s.w * factor)};
}

// Deals the slices of `rows` rows out to the threads: `visit(row, column)`.
template <class Visit>
DEVICE void for_each_slice(int warp, int rows, Visit visit) {
  constexpr u32 kSlices = kValueDim / 4;
#pragma unroll 1
  for (u32 task = warp * 32 + lane_id(); task < rows * kSlices; task += kThreads)
    visit(task / kSlices, task % kSlices * 4);
}

// Folds the warps' states. If other pieces hold parts of the tile too, the last one to finish folds those.
DEVICE void finish_tile(const Layer& layer, const Share& share, const Tile& tile, Holders holders, int warp,
                        const Softmax<0>& softmax, const float (&sums)[kValueDim / 2], float value_scale,
                        Buffers& buffers, Control& control) {
  const int rows = min(int{tile.count}, layer.tokens - tile.token) * kGroup;
  // Slots `holders.first + piece` of a tile are adjacent, and lie below those of any later tile.
  const auto partial = [&](int piece, int row) {
    return layer.work->decode_partials[(holders.first + piece) * kKvHeads + share.head][row];
  };

  const float totals[2] = {row_sum(softmax.total[0]), row_sum(softmax.total[1])};
  for (int first_row = 0; first_row < rows; first_row += kRowsAtOnce) {
    named_sync(kMeeting, kThreads);  // the exchange has been read
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = lane_id() / 4 + 8 * r - first_row;
      if (row < 0 || row >= min(rows - first_row, kRowsAtOnce)) continue;
      float* line = buffers.exchange[warp][row];
      UNROLL for (int i = 0; i < kValueDim / 2; ++i)
        if (i / 2 % 2 == r) line[column_of(i)] = sums[i];
      line[kValueDim] = softmax.top[r], line[kValueDim + 1] = totals[r];
    }
    named_sync(kMeeting, kThreads);
    for_each_slice(warp, min(rows - first_row, kRowsAtOnce), [&](int row, int column) {
      const Slice slice = fold<kWarps, false>(buffers.exchange[0][row], kRowsAtOnce * kExchangeRow, kWarps, column);
      if (holders.count == 1) return write_out(layer, tile, share.head, first_row + row, column, slice, value_scale);
      float* line = partial(share.piece, first_row + row);
      *reinterpret_cast<float4*>(line + column) = slice.sums;
      if (column == 0) *reinterpret_cast<float2*>(line + kValueDim) = {slice.top, slice.total};
    });
  }
  if (holders.count == 1 || rows <= 0) return;

  named_sync(kMeeting, kThreads);
  if (warp == 0 && lane_id() == 0)
    control.folds = arrive_last(&layer.work->decode_arrivals[holders.first * kKvHeads + share.head], holders.count);
  named_sync(kMeeting, kThreads);
  if (!control.folds) return;
  for_each_slice(warp, rows, [&](int row, int column) {
    const Slice slice =
        fold<16, true>(partial(holders.first, row), kKvHeads * kDecodeRows * kPartialRow, holders.count, column);
    write_out(layer, tile, share.head, row, column, slice, value_scale);
  });
}

DEVICE void compute(const Layer& layer, const Share& share, int warp, Buffers& buffers, Control& control) {
  Cursor queries(control.queries);
  Cursor keys(control.keys);
  Cursor values(control.values);
  const float scale = layer.scale * (kFp8 ? layer.k_scales[share.head * layer.k_scales_stride] : 1.0f);
  const float value_scale = kFp8 ? layer.v_scales[share.head * layer.v_scales_stride] / kWeightUnit : 1.0f;
  const int end_tile = uniform(share.end_tile);

  for (int tile_index = uniform(share.first_tile); tile_index < end_tile; ++tile_index, queries.release()) {
    queries.await();
    const Queries& given = buffers.queries[queries.stage()];
    const Tile& tile = given.tile;
    const Blocks blocks(tile, kDecodeKeys);
    const int inner_lo = tile.inner_lo, inner_hi = tile.inner_hi, end = uniform(end_of(share, tile_index, blocks));
    u32 query[kKeyDim / 4];
    const float2 scales = {scale * read_query(given, 0, query), scale * read_query(given, 1, query)};

    Softmax<0> softmax;
    float sums[kValueDim / 2] = {};
    for (int index = uniform(begin_of(share, tile_index)); index < end; ++index) {
      float scores[8] = {}, decay[2];
      keys.await();
      // The widest query is read anew, since registers cannot hold it beside the sums.
      if constexpr (kKeyDim == 256 && !kFp8) read_query(given, 0, query), read_query(given, 1, query);
      multiply_keys(query, buffers.keys.at(keys.stage()) + warp * Keys::kBoxBytes, scores);
      keys.release();

      const Block block = blocks[index];
      const int first = block.first + warp * kBoxKeys;
      const float2 rates = to_scores(scores, scales, layer.softcap);
      if (first < inner_lo || first + kBoxKeys > min(inner_hi, block.hi)) {
        const int key = own_first_key(first);
        const u32 needed = bits_within(block.lo, block.hi, key);
        const Row* rows = given.rows + lane_id() / 4;
        const u32 seen[2][1] = {{rows[0].seen(key) & needed}, {rows[8].seen(key) & needed}};
        hide_unseen(scores, seen);
      }
      if (softmax.update(scores, rates, decay)) scale_rows(sums, decay);
      scale_rows(scores, {kWeightUnit, kWeightUnit});
      u32 weights[4];
      pack_weights<kOperands>(scores, weights);

      values.await();
      multiply_values(weights, buffers.values.at(values.stage()) + warp * Values::kBoxBytes, sums);
      values.release();
    }
    const Holders holders = tile_index == share.first_tile ? share.of_first
                            : tile_index + 1 == end_tile   ? share.of_last
                                                           : Holders{0, 1};
    finish_tile(layer, share, tile, holders, warp, softmax, sums, value_scale, buffers, control);
  }
}

}  // namespace decode
