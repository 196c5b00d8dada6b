// Decode tiles become equal shares.
#pragma once

#include "tiles.cuh"

static_assert(kProcessors < kPlanThreads);

// Lays the decode tiles' blocks end to end and cuts them into equal pieces. Returns how many processors have a share.
DEVICE int deal_shares(const Step& step, const Tiles& tiles, const Load& load, int processors) {
  const int most = step.forced_splits ? min(step.forced_splits, kProcessors / kKvHeads) : max(processors / kKvHeads, 1);
  // One processor folds all parts of a tile, at this cost each, in blocks. Smaller shares would lose more than they
  // win.
  constexpr float kFoldBlocks = 0.06f * ceil_div(kGroup * kValueDim, 4 * 32 * kWarps);
  const int least_blocks = step.forced_splits ? 1 : max(__float2int_rn(sqrtf(load.longest * kFoldBlocks)), 1);
  const int pieces = int(min(ceil_div(load.total, i64{least_blocks}), i64{most}));
  i64 before = 0;
  for (int first = 0; first < tiles.count; first += kPlanThreads) {
    const int index = first + threadIdx.x;
    const Scan<i64> blocks = running_sum(index < tiles.count ? Blocks(tiles.first[index], kDecodeKeys).count() : 0);
    if (index < tiles.count) tiles.first[index].start = before + blocks.before;
    before += blocks.total;
  }
  __syncthreads();

  // Where each piece begins, as (tile, block). A cut near a tile's end moves there: a split costs about two blocks.
  __shared__ int2 cuts[kProcessors + 1];
  if (const int piece = threadIdx.x; piece <= pieces) {
    const i64 block = piece * load.total / pieces;
    int index = 0;
    for (int jump = 1 << (31 - __clz(tiles.count)); jump; jump /= 2)
      if (index + jump < tiles.count && tiles.first[index + jump].start <= block) index += jump;
    const int done = int(block - tiles.first[index].start),
              left = Blocks(tiles.first[index], kDecodeKeys).count() - done;
    const bool moves = min(done, left) <= min(load.total / pieces / 6, 2ll);
    cuts[piece] = !moves ? int2{index, done} : int2{index + (left < done), 0};
  }
  __syncthreads();

  const auto holders_of = [&](int tile, int piece) {
    int first = piece, last = piece;
    while (cuts[first].x == tile && cuts[first].y > 0) --first;
    while (cuts[last + 1].x == tile) ++last;
    return Holders{first, last - first + 1};
  };
  if (const int piece = threadIdx.x / kKvHeads; piece < pieces) {
    const int2 begin = cuts[piece], end = cuts[piece + 1];
    const int last = end.x - (end.y == 0);
    if (begin.x <= last)
      step.work->shares[threadIdx.x] = {.tile = tiles.first[begin.x],
                                        .first_tile = begin.x,
                                        .first_block = begin.y,
                                        .end_tile = last + 1,
                                        .end_block = end.y ? end.y : Blocks(tiles.first[last], kDecodeKeys).count(),
                                        .head = int(threadIdx.x % kKvHeads),
                                        .piece = piece,
                                        .of_first = holders_of(begin.x, piece),
                                        .of_last = holders_of(last, piece)};
  }
  return pieces * kKvHeads;
}
