// Decode tiles become equal stripes (stream-K).
#pragma once

#include "plan/tiles.cuh"

static_assert(kProcessors < kPlanThreads);

// Sets each tile's `start` to the sum of `length(blocks)` over the tiles before it.
template <class Length>
DEVICE void lay_end_to_end(const Tiles& tiles, Length length) {
  i64 before = 0;
  for (int first = 0; first < tiles.count; first += kPlanThreads) {
    const int index = first + threadIdx.x;
    const int own = index < tiles.count ? length(Blocks(tiles.first[index], kDecodeKeys).count()) : 0;
    const Scan scan = running_sum(own);
    if (index < tiles.count) tiles.first[index].start = before + scan.before;
    before += scan.total;
  }
  __syncthreads();
}

// The last tile that starts at or before `place`.
DEVICE int tile_at(const Tiles& tiles, i64 place) {
  int index = 0;
  for (int jump = 1 << (31 - __clz(tiles.count)); jump; jump /= 2)
    if (index + jump < tiles.count && tiles.first[index + jump].start <= place) index += jump;
  return index;
}

// `cut(stripe)` says where a stripe begins, as (tile, block). Two cuts may coincide only at a tile's beginning, or in
// an invariant plan, which needs no holders.
template <class Cut>
DEVICE void write_stripes(const Step& step, const Tiles& tiles, int stripes, Cut cut) {
  __shared__ int2 cuts[kProcessors + 1];
  if (const int stripe = threadIdx.x; stripe <= stripes) cuts[stripe] = cut(stripe);
  __syncthreads();

  const auto holders_of = [&](int tile, int stripe) {
    int first = stripe, last = stripe;
    const auto within = [&](int cut) { return cuts[cut].x == tile && cuts[cut].y > 0; };
    while (first >= 8 && within(first - 7)) first -= 8;
    while (within(first)) --first;
    while (last + 8 < stripes && cuts[last + 8].x == tile) last += 8;
    while (cuts[last + 1].x == tile) ++last;
    return Holders{first, last - first + 1};
  };
  if (const int stripe = threadIdx.x / kKvHeads; stripe < stripes) {
    const int2 begin = cuts[stripe], end = cuts[stripe + 1];
    const int last = end.x - (end.y == 0);
    if (begin.x <= last && !(kInvariant && begin.x == end.x && begin.y == end.y))
      step.work->stripes[threadIdx.x] = {.tile = tiles.first[begin.x],
                                         .first_tile = begin.x,
                                         .first_block = begin.y,
                                         .end_tile = last + 1,
                                         .end_block = end.y ? end.y : Blocks(tiles.first[last], kDecodeKeys).count(),
                                         .head = int(threadIdx.x % kKvHeads),
                                         .number = stripe,
                                         .of_first = holders_of(begin.x, stripe),
                                         .of_last = holders_of(last, stripe)};
  }
}

// The fewest blocks, from `least` up to `most`, such that splits of that size are no more than `stripes`; else 0.
DEVICE int fitting_limit(const Tiles& tiles, int stripes, int least, float most, int& splits) {
  for (int limit = least; limit <= most && tiles.count <= stripes; limit += 1 + limit / 64) {
    i64 own = 0;
    tiles.for_each([&](const Tile& tile) { own += ceil_div(Blocks(tile, kDecodeKeys).count(), limit); });
    splits = int(min(sum_of(own), i64{kMaxLength}));
    if (splits <= stripes) return limit;
  }
  return 0;
}

// Cuts each tile in equal splits of at most `limit` blocks, and makes a stripe of each.
DEVICE void deal_equal_splits(const Step& step, const Tiles& tiles, int limit, int splits) {
  const auto splits_of = [&](int blocks) { return ceil_div(blocks, limit); };
  lay_end_to_end(tiles, splits_of);
  write_stripes(step, tiles, splits, [&](int stripe) {
    const int tile = tile_at(tiles, stripe), blocks = Blocks(tiles.first[tile], kDecodeKeys).count();
    const int done = int((stripe - tiles.first[tile].start) * blocks / splits_of(blocks));
    return done < blocks ? int2{tile, done} : int2{tile + 1, 0};
  });
}

// Lays the decode tiles' blocks end to end and cuts them into equal stripes. Returns how many processors have a stripe.
DEVICE int deal_stripes(const Step& step, const Tiles& tiles, const Load& load, int processors) {
  const int most = step.forced_splits ? min(step.forced_splits, kProcessors / kKvHeads) : max(processors / kKvHeads, 1);
  // One processor combines a tile's splits, at this cost each, in blocks, so smaller stripes lose more than they win.
  // Many splits combine in groups, which keeps stripes of 4 blocks worth making.
  constexpr float kPartialBlocks = 0.06f * ceil_div(kGroup * kValueDim, 4 * 32 * kWarps);
  const int least_blocks =
      step.forced_splits ? 1 : min(max(__float2int_rn(sqrtf(load.longest * kPartialBlocks)), 1), 4);
  const int stripes = int(min(ceil_div(load.total, i64{least_blocks}), i64{most}));
  // A stripe that ends one tile and begins another has two epilogues.
  constexpr int kEpilogueBlocks = 2;
  if (int splits; tiles.count > 1 && !step.forced_splits) {
    const int least = int(min(ceil_div(load.total, i64{stripes}), i64{kMaxLength}));
    if (const int limit = fitting_limit(tiles, most, least, float(load.total) / stripes + kEpilogueBlocks, splits))
      return deal_equal_splits(step, tiles, limit, splits), splits * kKvHeads;
  }
  lay_end_to_end(tiles, [](int blocks) { return blocks; });
  // A cut near a tile's end moves there.
  write_stripes(step, tiles, stripes, [&](int stripe) {
    const i64 block = stripe * load.total / stripes;
    const int index = tile_at(tiles, block), done = int(block - tiles.first[index].start);
    const int left = Blocks(tiles.first[index], kDecodeKeys).count() - done;
    const bool moves = min(done, left) <= min(load.total / stripes / 6, i64{kEpilogueBlocks});
    return !moves ? int2{index, done} : int2{index + (left < done), 0};
  });
  return stripes * kKvHeads;
}
