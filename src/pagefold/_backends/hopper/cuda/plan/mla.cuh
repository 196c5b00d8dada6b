// Tiles over a latent cache become shares. Here a tile and a split each cost several blocks, and the tiles of a request
// read the same keys.
#pragma once

#include "common/segments.cuh"
#include "plan/stripes.cuh"

namespace latent {

constexpr int kMostPieces = kProcessors / kKvHeads;

// Puts every request's first tile first, then every second, and so on in rotation. Equal pieces of these lanes then
// pass over the same keys at the same time, and all but one find them in L2. Returns the number of lanes.
DEVICE int sort_into_lanes(const Step& step, const Tiles& tiles) {
  constexpr int kMostLanes = kKvHeads > 1 ? 3 : 4;
  const auto number_of = [&](const Tile& tile) { return step.rows[tile.token].index / kDecodeTokens; };
  int most = 1;
  tiles.for_each([&](const Tile& tile) { most = max(most, tile.hi > 0 ? number_of(tile) + 1 : 1); });
  most = max_of(most);
  const int lanes = most <= kMostLanes ? most : most % kMostLanes && most % 2 == 0 ? 2 : kMostLanes;
  if (lanes == 1 || lanes > kMostPieces) return 1;

  Tile* spare = tiles.first + step.tokens;  // the room for parts, which is not used
  tiles.for_each([&](const Tile& tile) { spare[&tile - tiles.first] = tile; });
  __syncthreads();
  int placed = 0;
  for (int lane = 0; lane < lanes; ++lane) {
    for (int first = 0; first < tiles.count; first += kPlanThreads) {
      const int index = first + threadIdx.x;
      const bool belongs = index < tiles.count && number_of(spare[index]) % lanes == lane;
      const Scan members = running_sum(belongs);
      if (belongs) tiles.first[placed + members.before] = spare[index];
      placed += int(members.total);
    }
  }
  __syncthreads();
  return lanes;
}

// Gives the pieces that read the same keys to neighbouring processors, which reach them by the same part of L2.
DEVICE void seat_lanes_together(const Step& step, int pieces, int lanes) {
  __syncthreads();
  const int piece = threadIdx.x / kKvHeads, in_lane = pieces / lanes;
  Share share = piece < pieces ? step.work->shares[threadIdx.x] : Share{};
  share.rereads = lanes * kKvHeads > (kPaired ? 2 : 1);
  __syncthreads();
  const int seat = piece < in_lane * lanes ? piece % in_lane * lanes + piece / in_lane : piece;
  if (piece < pieces) step.work->shares[seat * kKvHeads + threadIdx.x % kKvHeads] = share;
}

// A cost model. Its unit is the time in which one processor computes a block.
struct Costs {
  static constexpr float kUnitUs = (kFp8 ? 2.2f : 1.3f) + (kByBoxes ? 0.0f : 0.6f);  // on an H100
  static constexpr float kBlocksFromMemory = kUnitUs * 3.1e6f / (kDecodeKeys * kKeyDim * kKvBytes);  // in one unit

  int tile;          // for its queries and its output
  float part, fold;  // for writing a part; for the fold at the end
  int least_blocks;  // of a part: fewer lose more in the fold than they win

  DEVICE explicit Costs(int rows)
      : tile(rows > 32 ? 2 : 1), part(rows / 32.0f), fold(1.5f + rows / 16.0f), least_blocks(rows > 32 ? 2 : 1) {}

  // While most processors run, memory may hold them back. The longest piece then goes on alone.
  DEVICE static float duration(float longest, float mean, float distinct_blocks) {
    return fmaxf(longest, distinct_blocks / kBlocksFromMemory + longest - mean);
  }
};

// The fewest blocks, from `least` up to `most`, such that parts of that size have a processor each; else 0.
DEVICE int fitting_limit(const Tiles& tiles, int least, float most, int& parts) {
  for (int limit = least; limit <= most; limit += 1 + limit / 64) {
    i64 own = 0;
    tiles.for_each([&](const Tile& tile) { own += ceil_div(Blocks(tile, kDecodeKeys).count(), limit); });
    parts = int(min(sum_of(own), i64{kMaxLength}));
    if (parts <= kMostPieces) return limit;
  }
  return 0;
}

// An invariant plan's equal pieces, with each cut moved to where a part begins. Parts are about a quarter of a piece,
// or as much longer as makes the slots suffice.
DEVICE void deal_parts(const Step& step, const Tiles& tiles, i64 total, int pieces, int tile_cost) {
  __shared__ int slots;
  for (int limit = int(min(total / pieces / 4 + 1, i64{kMaxLength}));; limit *= 2) {
    if (threadIdx.x == 0) slots = 0;
    __syncthreads();
    i64 own = 0;
    tiles.for_each([&](Tile& tile) {
      const int span = Segments(tile).span_for(limit), needs = Segments(tile).slots(span);
      tile.set_parting(span, needs ? atomicAdd(&slots, needs) : 0), own += needs;
    });
    if (sum_of(own) * kKvHeads <= kPrefillSlots) break;
  }
  lay_end_to_end(tiles, [&](int blocks) { return blocks + tile_cost; });
  write_shares(step, tiles, pieces, [&](int piece) {
    const i64 place = piece * total / pieces;
    const int index = tile_at(tiles, place);
    const Tile& tile = tiles.first[index];
    const Segments segments(tile);
    const int blocks = Blocks(tile, kDecodeKeys).count(), done = max(int(place - tile.start) - tile_cost, 0);
    const int span = tile.parting().span, part = segments.part_of(min(done, blocks - 1), span);
    const int before = segments.begin_of(part, span), after = segments.begin_of(part + 1, span);
    const int cut = done - before <= after - done ? before : after;
    return cut < blocks ? int2{index, cut} : int2{index + 1, 0};
  });
}

// Takes the quickest of three ways to cut.
DEVICE void deal_shares(const Step& step, const Tiles& tiles) {
  if (tiles.count == 0) return;
  const int lanes = sort_into_lanes(step, tiles);
  const Load load(tiles, kDecodeKeys);
  int tokens = 1;
  tiles.for_each([&](const Tile& tile) { tokens = max(tokens, tile.hi > 0 ? int{tile.count} : 1); });
  const Costs costs(max_of(tokens) * kGroup);
  const auto blocks_of = [&](int tile) { return Blocks(tiles.first[tile], kDecodeKeys).count(); };
  const i64 total = load.total + i64{costs.tile} * tiles.count;
  const int most = step.forced_splits ? min(step.forced_splits, kMostPieces) : kMostPieces / lanes * lanes;
  const int pieces = int(min(total, i64{most}));
  if constexpr (kInvariant)
    return deal_parts(step, tiles, total, pieces, costs.tile), seat_lanes_together(step, pieces, lanes);
  const float distinct = float(load.total) / lanes, piece = fmaxf(float(total) / pieces, costs.least_blocks);

  const float equal_time = Costs::duration(piece + costs.tile, piece, distinct) + costs.part + costs.fold;
  const float longest = ceil_div(tiles.count, pieces) * float(load.longest + costs.tile);
  const float whole_time = Costs::duration(longest, float(total) / min(pieces, tiles.count), distinct);
  const float best_time = fminf(equal_time, whole_time);
  const int least = int(min(max(ceil_div(load.total, i64{kMostPieces}), i64{costs.least_blocks}), i64{kMaxLength}));
  int parts = 0;
  const int limit = tiles.count > kMostPieces ? 0 : fitting_limit(tiles, least, fminf(best_time, 2.0f * least), parts);
  const float parts_time =
      Costs::duration(limit + costs.tile, float(load.total) / parts + costs.tile, distinct) + costs.fold;

  int used = pieces;
  if (!step.forced_splits && limit && parts_time < best_time) {
    // Each tile in equal parts of at most `limit` blocks, and one part for each.
    const auto parts_of = [&](int blocks) { return ceil_div(blocks, limit); };
    lay_end_to_end(tiles, parts_of);
    write_shares(step, tiles, used = parts, [&](int piece) {
      const int tile = tile_at(tiles, piece), blocks = blocks_of(tile);
      const int done = int((piece - tiles.first[tile].start) * blocks / parts_of(blocks));
      return done < blocks ? int2{tile, done} : int2{tile + 1, 0};
    });
  } else if (!step.forced_splits && whole_time <= equal_time) {
    // The same number of whole tiles for each.
    write_shares(step, tiles, pieces, [&](int piece) { return int2{int(i64{piece} * tiles.count / pieces), 0}; });
  } else {
    // Equal pieces of all tiles, end to end. A cut near a tile's end moves there.
    lay_end_to_end(tiles, [&](int blocks) { return blocks + costs.tile; });
    write_shares(step, tiles, pieces, [&](int piece) {
      const i64 place = piece * total / pieces;
      const int tile = tile_at(tiles, place), done = max(int(place - tiles.first[tile].start) - costs.tile, 0);
      const int left = blocks_of(tile) - done;
      return min(done, left) > (step.forced_splits ? 0 : costs.tile) ? int2{tile, done} : int2{tile + (left < done), 0};
    });
  }
  seat_lanes_together(step, used, lanes);
}

}  // namespace latent
