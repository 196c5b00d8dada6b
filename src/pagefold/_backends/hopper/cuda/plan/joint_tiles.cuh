// Over a latent cache a block takes as long for one token as for a full tile. So neighbours in the radix order join: a
// joint tile's keys are their common prefix, and then each request's own blocks in turn, which the others do not see.
#pragma once

#include "plan/radix_order.cuh"

namespace latent {

static_assert(!kLatent || kPrefillKeys == kDecodeKeys);  // a prefix ends with a block

// The cheapest way to cut the order into joint tiles. Returns how many tiles join from the thread's on, or 0 if an
// earlier one takes it in.
DEVICE int choose_members(const Step& step, const RadixOrder& order, int count, const Tile& tile) {
  // Of a block. A request's own are masked in a joint tile, which takes longer.
  const int plain_cost = 3, masked_cost = step.forced_splits ? plain_cost : 4;
  __shared__ int2 sizes[kPlanThreads];
  __shared__ int ending[kPlanThreads], beginning[kPlanThreads];  // members of the joint tile that does so at a tile
  sizes[threadIdx.x] = {tile.count, ceil_div(tile.hi, kDecodeKeys)}, beginning[threadIdx.x] = 0;
  __syncthreads();
  if (threadIdx.x < 32) {
    // A lane tries the joint tile that began at one of the last 32 tiles. Costs are relative to the best so far.
    int earlier = 0, members = 0, tokens = kJointTokens, blocks = 0, common = 0;
    for (int index = 0; index < count; ++index) {
      common = min(common, order.common[index]);
      if (index % 32 == threadIdx.x) earlier = members = tokens = blocks = 0, common = sizes[index].y;
      ++members, tokens += sizes[index].x, blocks += sizes[index].y;
      const bool fits = tokens <= kJointTokens && common > 0;
      const int cost = fits ? earlier + plain_cost * common + masked_cost * (blocks - members * common) : 0;
      const int best = __reduce_min_sync(kWholeWarp, fits ? 32 * cost + members - 1 : kMaxLength);
      ending[index] = best % 32 + 1, earlier -= best / 32;
    }
    __syncwarp();
    for (int end = count; end > 0; end -= ending[end - 1]) beginning[end - ending[end - 1]] = ending[end - 1];
  }
  __syncthreads();
  return beginning[threadIdx.x];
}

// Drops the tiles without tokens.
DEVICE Tiles close_gaps(const Tiles& tiles) {
  int kept = 0;
  for (int first = 0; first < tiles.count; first += kPlanThreads) {
    const Tile tile = first + threadIdx.x < tiles.count ? tiles.first[first + threadIdx.x] : Tile{};
    const Scan staying = running_sum(tile.count > 0);
    if (tile.count) tiles.first[kept + staying.before] = tile;
    kept += int(staying.total);
  }
  __syncthreads();
  return {tiles.first, kept};
}

// Returns the tiles that are left, in their order. A joint tile stands where its first member stood.
DEVICE Tiles join_tiles(const Step& step, const Tiles& tiles, const Load& load) {
  if (!kJoinsTiles || !sharing_may_pay(step, tiles, load)) return tiles;
  __shared__ RadixOrder order;
  Member* const members = step.work->members(step.tokens);
  int taken = 0;  // members
  for (int first = 0; first < min(step.requests, kSharingRequests); first += kPlanThreads) {
    const int own = threadIdx.x, count = order.fill(step, tiles, first);
    if (__builtin_expect(count == 0, 1)) continue;
    const auto tile_at = [&](int index) -> Tile& { return tiles.first[order.tiles[own + index]]; };
    const int joining = choose_members(step, order, count, own < count ? tile_at(0) : Tile{});
    int tokens = 0, common = kMaxLength;
    for (int index = 0; joining > 1 && index < joining; ++index) {
      tokens += tile_at(index).count;
      if (index) common = min(common, order.common[own + index] * kDecodeKeys);
    }
    const Scan listed = running_sum(tokens);
    const int begin = taken + int(listed.before);
    if (tokens && begin + tokens <= step.tokens) {  // bad offsets make tiles overlap
      int place = begin, keys = common;
      for (int index = 0; index < joining; ++index) {
        const Tile tile = tile_at(index);
        keys += ceil_div(tile.hi - common, kDecodeKeys) * kDecodeKeys, tile_at(index).count = 0;
        for (int i = 0; i < tile.count; ++i) members[place++] = {tile.token + i, tile.source, tile.hi, keys};
      }
      Tile& joint = tile_at(0);
      joint.count = short(tokens), joint.prefix = begin, joint.hi = keys, joint.inner_hi = common;
    }
    taken += int(listed.total);
    __syncthreads();
  }
  return taken ? close_gaps(tiles) : tiles;
}

}  // namespace latent
