// Decode: tiles of up to 16 rows, bound by memory. Each warp attends to its boxes of every block, on its own, and the
// warps meet only when a tile ends.
#pragma once

#include "common/runs.cuh"
#include "common/scores.cuh"
#include "dense/decode_products.cuh"

namespace decode {

// A bit for each of a warp's keys in a list that the tile's token sees.
DEVICE u32 listed_keys(const Tile& tile, const Block& block, int warp) {
  const int offset = warp * kWarpKeys + lane_id() % kWarpKeys;
  const Unit unit = load_unit_if(unit_of(tile, block.first, offset), block.first + offset < block.hi);
  return __ballot_sync(kWholeWarp, unit.needed >> offset % kListUnit & 1);
}

// In a warp's boxes at `values`, whose first key is `first`. Nearly every request ends inside a box, and copying that
// one row by row took 2 us longer.
DEVICE void clear_unneeded(u32 values, int first, const Block& block, u32 listed) {
  const int lane = opaque_lane(), key = first + lane % kWarpKeys;
  if (kLists ? !(listed >> lane & 1) : key < block.lo || key >= block.hi) {
    const u32 box = values + lane % kWarpKeys / kBoxKeys * Values::kBoxBytes;
    UNROLL for (int panel = 0; panel < Values::kPanels; ++panel) {
      const u32 own = lane % kBoxKeys, pieces = kSkewed ? Values::copied_bytes(panel) / 16 : 8;
#pragma unroll 2
      for (u32 i = lane / kWarpKeys; i < pieces; i += 32 / kWarpKeys)
        store_16(box + (kSkewed ? Values::skewed_row(panel, own) + 16 * i : Values::offset(own, 8 * panel + i)), {},
                 {});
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
    const int2 biased = layer.biased_keys(tile, given.rows[0].position);
    const QueryOperand query(given, warp);
    const float2 own_scales = {restored(scale, query.restore(0)), restored(scale, query.restore(1))};
    const int begin = uniform(begin_of(stripe, tile_index)), end = uniform(end_of(layer, stripe, tile_index, tile));
    const Holders of_first = stripe.of_first, of_last = stripe.of_last;
    const Holders holders = tile_index == first_tile ? of_first : tile_index + 1 == end_tile ? of_last : Holders{0, 1};

    Softmax softmax;
    float sums[kValueDim / 2];
    // With kRows = 1 the tile has at most 8 rows, and a thread's second is left out.
    const auto attend_block = [&]<int kRows>(int index) {
      const Block block = blocks[index];
      const int first = block.first + warp * kWarpKeys;
      u32 listed = ~0u;
      if (kLists && __builtin_expect(first + kWarpKeys > inner_hi, 0)) listed = listed_keys(tile, block, warp);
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
      if constexpr (kScalesInRows) scale_columns(scores, pairs_in_rows<Keys>(own_keys, key_skews));
      keys.release();
      if constexpr (kKeyCoding.per_token && !kScalesInRows) scale_columns(scores, token_scales(false));
      float2 scales = own_scales;
      if constexpr (kHalved) exchange.add_mates(scores, scales, buffers.inboxes[warp]);

      const auto query_of = [&](int r) { return Query(layer, tile, stripe.head, lane_id() / 4 + 8 * r); };
      float2 rates;
      modify_scores(scores, rates, scales, layer, [&] { return first; }, query_of);
      if constexpr (kBiased)
        if (first < biased.y && first + kWarpKeys > biased.x) add_bias(scores, rates, layer, first, query_of);
      if constexpr (kLists) {
        const u32 seen[2][1] = {{listed >> own_first_key(0)}, {listed >> own_first_key(0)}};
        if (__builtin_expect(~listed, 0)) hide_unseen(scores, seen);
      } else if (__builtin_expect(first < inner_lo || first + kWarpKeys > min(inner_hi, block.hi), 0)) {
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
      if (__builtin_expect(kCopiesBoxes && (kLists ? ~listed : first < block.lo || first + kWarpKeys > block.hi), 0))
        clear_unneeded(own_values, first, block, listed);
      if constexpr (kScalesInRows) scale_columns<kRows>(scores, pairs_in_rows<Values>(own_values, value_skews));
      else if constexpr (kValueCoding.per_token) scale_columns<kRows>(scores, token_scales(true));
      u32 weights[kWeightTerms * kScores / 2];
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
