// The end of a decode tile: folding the warps' states, then the parts of a split tile, and writing the output.
#pragma once

#include "common/softmax.cuh"

namespace decode {

constexpr int kThreads = 32 * kWarps;
constexpr int kMeeting = 1;                           // a named barrier
constexpr int kRowsAtOnce = kValueDim > 128 ? 4 : 8;  // that the warps exchange
constexpr int kExchangeRow = kValueDim + 8;           // as kPartialRow, padded against bank conflicts
constexpr int kGroupParts = 8;

struct Meeting {
  alignas(16) float rows[kWarps][kRowsAtOnce][kExchangeRow];
  bool folds;
};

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
DEVICE Slice fold(const float* rows, int stride, int count, int column, Slice slice = {}, int state_at = kValueDim) {
  const auto read = [](const auto* address) { return kGlobal ? __ldcg(address) : *address; };
  for (int first = 0; first < count; first += kAtOnce, rows += kAtOnce * stride) {
    float4 sums[kAtOnce];
    float2 state[kAtOnce];
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      sums[i] = {}, state[i] = {minus_infinity()};
      if (first + i < count) sums[i] = read(reinterpret_cast<const float4*>(rows + i * stride + column));
      if (first + i < count) state[i] = read(reinterpret_cast<const float2*>(rows + i * stride + state_at));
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

DEVICE void store(float* row, int column, const Slice& slice, int state_at) {
  *reinterpret_cast<float4*>(row + column) = slice.sums;
  if (column == 0) *reinterpret_cast<float2*>(row + state_at) = {slice.top, slice.total};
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
                        const Softmax& softmax, const float (&sums)[kValueDim / 2], float value_scale,
                        Meeting& meeting) {
  const int rows = layer.live_tokens(tile) * kGroup;
  // Slots `holders.first + piece` of a tile are adjacent, and lie below those of any later tile.
  const auto slot = [&](int piece) { return (holders.first + piece) * kKvHeads + share.head; };
  const auto partial = [&](int piece, int row) { return layer.scratch->decode_partials[slot(piece)][row]; };

  const float totals[2] = {row_sum(softmax.total[0]), row_sum(softmax.total[1])};
  for (int first_row = 0; first_row < rows; first_row += kRowsAtOnce) {
    named_sync(kMeeting, kThreads);  // the exchange has been read
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = lane_id() / 4 + 8 * r - first_row;
      if (row < 0 || row >= min(rows - first_row, kRowsAtOnce)) continue;
      float* line = meeting.rows[warp][row];
      UNROLL for (int i = 0; i < kValueDim / 2; ++i)
        if (i / 2 % 2 == r) line[column_of(i)] = sums[i];
      line[kValueDim] = softmax.top[r], line[kValueDim + 1] = totals[r];
    }
    named_sync(kMeeting, kThreads);
    for_each_slice(warp, min(rows - first_row, kRowsAtOnce), [&](int row, int column) {
      const Slice slice = fold<kWarps, false>(meeting.rows[0][row], kRowsAtOnce * kExchangeRow, kWarps, column);
      if (holders.count == 1) return write_out(layer, tile, share.head, first_row + row, column, slice, value_scale);
      store(partial(share.piece, first_row + row), column, slice, kValueDim);
    });
  }
  if (holders.count == 1 || rows == 0) return;

  // A processor reads 60 KB in the time of a meeting, so many large parts fold in groups first. A group's result
  // replaces its first part, with the state beside that part's.
  const bool grouped = (holders.count - kGroupParts - holders.count / kGroupParts) * rows * kPartialRow * 4 > 60'000;
  const int group = grouped ? (share.piece - holders.first) / kGroupParts * kGroupParts : 0;
#pragma unroll 1
  for (int level = 0; level <= grouped; ++level) {
    const int first = holders.first + (level ? 0 : group), apart = level ? kGroupParts : 1;
    const int count = grouped && !level ? min(holders.count - group, kGroupParts) : ceil_div(holders.count, apart);
    named_sync(kMeeting, kThreads);
    if (warp == 0 && lane_id() == 0)
      meeting.folds = arrive_last(&layer.counters->decode_arrivals[slot(first)][level], count);
    named_sync(kMeeting, kThreads);
    if (!meeting.folds) return;
    for_each_slice(warp, rows, [&](int row, int column) {
      const int stride = apart * kKvHeads * kDecodeRows * kPartialRow;
      const Slice slice = fold<16, true>(partial(first, row), stride, count, column, {}, kValueDim + 2 * level);
      if (level < grouped) return store(partial(first, row), column, slice, kValueDim + 2);
      write_out(layer, tile, share.head, row, column, slice, value_scale);
    });
  }
}

}  // namespace decode
