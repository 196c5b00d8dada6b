// Tiles over a latent cache become stripes. Here a tile and a split each cost several blocks, and the tiles of a
// request read the same keys.
#pragma once

#include "common/segments.cuh"
#include "plan/joint_tiles.cuh"
#include "plan/stripes.cuh"

namespace latent {

constexpr int kMostStripes = kProcessors / kKvHeads;

// Puts every request's first tile first, then every second, and so on in rotation. Equal stripes of these tracks then
// pass over the same keys at the same time, and all but one find them in L2. Returns the number of tracks.
DEVICE int sort_into_tracks(const Step& step, const Tiles& tiles) {
  constexpr int kMostTracks = kKvHeads > 1 ? 3 : 4;
  const auto number_of = [&](const Tile& tile) { return step.rows[tile.token].index / kDecodeTokens; };
  int most = 1;
  tiles.for_each([&](const Tile& tile) { most = max(most, tile.hi > 0 ? number_of(tile) + 1 : 1); });
  most = max_of(most);
  const int tracks = most <= kMostTracks ? most : most % kMostTracks && most % 2 == 0 ? 2 : kMostTracks;
  if (tracks == 1 || tracks > kMostStripes) return 1;

  Tile* spare = tiles.first + step.tokens;  // the room for splits, which is not used
  tiles.for_each([&](const Tile& tile) { spare[&tile - tiles.first] = tile; });
  __syncthreads();
  int placed = 0;
  for (int track = 0; track < tracks; ++track) {
    for (int first = 0; first < tiles.count; first += kPlanThreads) {
      const int index = first + threadIdx.x;
      const bool belongs = index < tiles.count && number_of(spare[index]) % tracks == track;
      const Scan members = running_sum(belongs);
      if (belongs) tiles.first[placed + members.before] = spare[index];
      placed += int(members.total);
    }
  }
  __syncthreads();
  return tracks;
}

// Gives the stripes that read the same keys to neighbouring processors, which reach them by the same region of L2.
DEVICE void place_tracks_together(const Step& step, int stripes, int tracks, bool joined = false) {
  __syncthreads();
  const int stripe = threadIdx.x / kKvHeads, in_track = stripes / tracks;
  Stripe own = stripe < stripes ? step.work->stripes[threadIdx.x] : Stripe{};
  own.rereads = joined || tracks * kKvHeads > (kPaired ? 2 : 1);
  __syncthreads();
  const int place = stripe < in_track * tracks ? stripe % in_track * tracks + stripe / in_track : stripe;
  if (stripe < stripes) step.work->stripes[place * kKvHeads + threadIdx.x % kKvHeads] = own;
}

// A cost model. Its unit is the time in which one processor computes a block.
struct Costs {
  static constexpr float kCopiesUs = kByBoxes ? 0.0f : kFindsBoxes ? 0.1f : 0.6f;
  static constexpr float kUnitUs = 0.7f + ((kFp8 ? 1.5f : 0.65f) + kCopiesUs) * kValueDim / 512;
  // In one unit, on an H200. Too high a rate costs a split's 1%, and too low a one leaves processors idle.
  static constexpr float kBlocksFromMemory = kUnitUs * 4.4e6f / (kDecodeKeys * kKeyDim * kKvBytes);

  int tile;          // for its queries and its output
  float split, combine;  // for writing a partial; for the combine at the end
  int least_blocks;      // of a split: fewer lose more in the combine than they win

  DEVICE explicit Costs(int rows)
      : tile(rows > 32 ? 2 : 1), split(rows / 32.0f), combine(1.5f + rows / 16.0f), least_blocks(rows > 32 ? 2 : 1) {}

  // While most processors run, memory may hold them back. The longest stripe then goes on alone.
  DEVICE static float duration(float longest, float mean, float distinct_blocks) {
    return fmaxf(longest, distinct_blocks / kBlocksFromMemory + longest - mean);
  }
};

// An invariant plan's equal stripes, with each cut moved to where a split begins. Splits are about a quarter of a
// stripe, or as much longer as makes the slots suffice.
DEVICE void deal_splits(const Step& step, const Tiles& tiles, i64 total, int stripes, int tile_cost) {
  __shared__ int slots;
  for (int limit = int(min(total / stripes / 4 + 1, i64{kMaxLength}));; limit *= 2) {
    if (threadIdx.x == 0) slots = 0;
    __syncthreads();
    i64 own = 0;
    tiles.for_each([&](Tile& tile) {
      const int span = SegmentTree(tile).span_for(limit), needs = SegmentTree(tile).slots(span);
      tile.set_splitting(span, needs ? atomicAdd(&slots, needs) : 0), own += needs;
    });
    if (sum_of(own) * kKvHeads <= kPrefillSlots) break;
  }
  lay_end_to_end(tiles, [&](int blocks) { return blocks + tile_cost; });
  write_stripes(step, tiles, stripes, [&](int stripe) {
    const i64 place = stripe * total / stripes;
    const int index = tile_at(tiles, place);
    const Tile& tile = tiles.first[index];
    const SegmentTree tree(tile);
    const int blocks = Blocks(tile, kDecodeKeys).count(), done = max(int(place - tile.start) - tile_cost, 0);
    const int span = tile.splitting().span, split = tree.split_of(min(done, blocks - 1), span);
    const int before = tree.begin_of(split, span), after = tree.begin_of(split + 1, span);
    const int cut = done - before <= after - done ? before : after;
    return cut < blocks ? int2{index, cut} : int2{index + 1, 0};
  });
}

// Takes the quickest of three ways to cut. Returns whether any tiles have joined.
DEVICE bool deal_stripes(const Step& step, const Tiles& listed) {
  Load load(listed, kDecodeKeys);
  const Tiles tiles = join_tiles(step, listed, load);
  if constexpr (kJoinsTiles) release_branches(step);
  if (tiles.count == 0) return false;
  const bool joined = tiles.count < listed.count;
  if (joined) load = {tiles, kDecodeKeys};
  const int tracks = sort_into_tracks(step, tiles);
  int tokens = 1;
  tiles.for_each([&](const Tile& tile) { tokens = max(tokens, tile.hi > 0 ? int{tile.count} : 1); });
  const Costs costs(max_of(tokens) * kGroup);
  const auto blocks_of = [&](int tile) { return Blocks(tiles.first[tile], kDecodeKeys).count(); };
  const i64 total = load.total + i64{costs.tile} * tiles.count;
  const int most = step.forced_splits ? min(step.forced_splits, kMostStripes) : kMostStripes / tracks * tracks;
  const int stripes = int(min(total, i64{most}));
  if constexpr (kInvariant)
    return deal_splits(step, tiles, total, stripes, costs.tile), place_tracks_together(step, stripes, tracks), false;
  const float distinct = float(load.total) / tracks, mean = fmaxf(float(total) / stripes, costs.least_blocks);

  const float equal_time = Costs::duration(mean + costs.tile, mean, distinct) + costs.split + costs.combine;
  const float longest = ceil_div(tiles.count, stripes) * float(load.longest + costs.tile);
  const float whole_time = Costs::duration(longest, float(total) / min(stripes, tiles.count), distinct);
  const float best_time = fminf(equal_time, whole_time);
  const int least = int(min(max(ceil_div(load.total, i64{kMostStripes}), i64{costs.least_blocks}), i64{kMaxLength}));
  int splits = 0;
  const int limit = fitting_limit(tiles, kMostStripes, least, fminf(best_time, 2.0f * least), splits);
  const float splits_time =
      Costs::duration(limit + costs.tile, float(load.total) / splits + costs.tile, distinct) + costs.combine;

  int used = stripes;
  if (!step.forced_splits && limit && splits_time < best_time) {
    deal_equal_splits(step, tiles, limit, used = splits);
  } else if (!step.forced_splits && whole_time <= equal_time) {
    // The same number of whole tiles for each.
    write_stripes(step, tiles, stripes, [&](int stripe) { return int2{int(i64{stripe} * tiles.count / stripes), 0}; });
  } else {
    // Equal stripes of all tiles, end to end. A cut near a tile's end moves there.
    lay_end_to_end(tiles, [&](int blocks) { return blocks + costs.tile; });
    write_stripes(step, tiles, stripes, [&](int stripe) {
      const i64 place = stripe * total / stripes;
      const int tile = tile_at(tiles, place), done = max(int(place - tiles.first[tile].start) - costs.tile, 0);
      const int left = blocks_of(tile) - done;
      return min(done, left) > (step.forced_splits ? 0 : costs.tile) ? int2{tile, done} : int2{tile + (left < done), 0};
    });
  }
  place_tracks_together(step, used, tracks, joined);
  return joined;
}

}  // namespace latent
