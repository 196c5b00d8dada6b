// The epilogue of a decode tile: combining the warps' states, then the splits of a tile, and writing the output.
#pragma once

#include "common/combine.cuh"
#include "common/lists.cuh"

namespace decode {

constexpr int kThreads = 32 * kWarps;
constexpr int kMeeting = 1;                           // a named barrier
constexpr int kRowsAtOnce = kValueDim > 128 ? 4 : 8;  // that the warps exchange
constexpr int kExchangeRow = kValueDim + 8;           // as kPartialRow, padded against bank conflicts
constexpr int kGroupSplits = 8;

struct Meeting {
  alignas(16) float rows[kWarps][kRowsAtOnce][kExchangeRow];
  bool combines;
};

DEVICE int column_of(int element) {
  const int t = lane_id() % 4;
  constexpr int kPacked = 16 / kValueCoding.bits();  // neighbouring columns, which go to as many accumulators
  return element / (4 * kPacked) * 8 * kPacked + (2 * t + element % 2) * kPacked + element / 4 % kPacked;
}

DEVICE void store(float* row, int column, const RowState<>& slice, int state_at) {
  *reinterpret_cast<float4*>(row + column) = slice.sums[0];
  if (column == 0) *reinterpret_cast<float2*>(row + state_at) = {slice.row_max, slice.row_sum};
}

DEVICE void write_out(const Layer& layer, const Tile& tile, int head, int row, int column, RowState<> slice,
                      float value_scale) {
  const Query query(layer, tile, head, row);
  if (kFindsPrefixes && tile.prefix >= 0) {
    const float* first = layer.scratch->prefix_partials[tile.place() + row / kGroup * tile.levels()][query.head];
    slice.combine<3>(first, kHeads * kPartialRow, tile.levels(), column, kValueDim);
  }
  if (kLists && has_bad_id(tile, 0)) slice.row_sum = not_a_number();
  const float factor = finish_row(layer, query, slice.row_max, slice.row_sum, column == 0) * value_scale;
  const float4 s = slice.row_sum == 0.0f ? float4{} : slice.sums[0];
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

// Combines the warps' states. If other stripes hold splits of the tile too, the last one to finish combines those.
DEVICE void finish_tile(const Layer& layer, const Stripe& stripe, const Tile& tile, Holders holders, int warp,
                        const Softmax& softmax, const float (&sums)[kValueDim / 2], float value_scale,
                        Meeting& meeting) {
  const int rows = layer.live_tokens(tile) * kGroup;
  // A tile's slots, `holders.first` plus a stripe's number, are adjacent, and lie below those of any later tile.
  const auto slot = [&](int number) { return (holders.first + number) * kKvHeads + stripe.head; };
  const auto partial = [&](int number, int row) { return layer.scratch->decode_partials[slot(number)][row]; };

  const float row_sums[2] = {sum_across_row(softmax.row_sum[0]), sum_across_row(softmax.row_sum[1])};
  for (int first_row = 0; first_row < rows; first_row += kRowsAtOnce) {
    named_sync(kMeeting, kThreads);  // the exchange has been read
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = lane_id() / 4 + 8 * r - first_row;
      if (row < 0 || row >= min(rows - first_row, kRowsAtOnce)) continue;
      float* line = meeting.rows[warp][row];
      UNROLL for (int i = 0; i < kValueDim / 2; ++i)
        if (i / 2 % 2 == r) line[column_of(i)] = sums[i];
      line[kValueDim] = softmax.row_max[r], line[kValueDim + 1] = row_sums[r];
    }
    named_sync(kMeeting, kThreads);
    for_each_slice(warp, min(rows - first_row, kRowsAtOnce), [&](int row, int column) {
      RowState slice;
      slice.combine<kWarps, false>(meeting.rows[0][row], kRowsAtOnce * kExchangeRow, kWarps, column, kValueDim);
      if (holders.count == 1) return write_out(layer, tile, stripe.head, first_row + row, column, slice, value_scale);
      store(partial(stripe.number, first_row + row), column, slice, kValueDim);
    });
  }
  if (holders.count == 1 || rows == 0) return;

  // A processor reads 60 KB in the time of a meeting, so many large partials combine in groups first. A group's result
  // replaces its first partial, with its row_max and row_sum beside that one's.
  const bool grouped = (holders.count - kGroupSplits - holders.count / kGroupSplits) * rows * kPartialRow * 4 > 60'000;
  const int group = grouped ? (stripe.number - holders.first) / kGroupSplits * kGroupSplits : 0;
#pragma unroll 1
  for (int level = 0; level <= grouped; ++level) {
    const int first = holders.first + (level ? 0 : group), apart = level ? kGroupSplits : 1;
    const int count = grouped && !level ? min(holders.count - group, kGroupSplits) : ceil_div(holders.count, apart);
    named_sync(kMeeting, kThreads);
    if (warp == 0 && lane_id() == 0)
      meeting.combines = arrive_last(&layer.counters->decode_arrivals[slot(first)][level], count);
    named_sync(kMeeting, kThreads);
    if (!meeting.combines) return;
    for_each_slice(warp, rows, [&](int row, int column) {
      const int stride = apart * kKvHeads * kDecodeRows * kPartialRow;
      RowState slice;
      slice.combine<16>(partial(first, row), stride, count, column, kValueDim + 2 * level);
      if (level < grouped) return store(partial(first, row), column, slice, kValueDim + 2);
      write_out(layer, tile, stripe.head, row, column, slice, value_scale);
    });
  }
}

}  // namespace decode
