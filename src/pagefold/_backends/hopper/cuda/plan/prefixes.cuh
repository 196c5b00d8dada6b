// Finds decode tiles whose requests begin with the same pages. Those keys move into prefix tiles, where one read serves
// the tokens of many requests. A thread stands for one decode tile, so groups form among kPlanThreads at a time.
#pragma once

#include "plan/tiles.cuh"

constexpr int kShortestPrefix = 512;
constexpr float kLeastSavedBytes = 48e6f;  // the round of prefixes costs about as long as reading this

// The first thread with the same page, among those that ask; -1 for one that has its page to itself.
// Pages only suggest groups, so their low bits serve.
DEVICE int first_with_page(bool asks, u64 page) {
  constexpr int kSlots = 2 * kPlanThreads;
  __shared__ int pages[kSlots], first[kSlots], last[kSlots];
  for (int slot = threadIdx.x; slot < kSlots; slot += kPlanThreads)
    pages[slot] = -1, first[slot] = kPlanThreads, last[slot] = 0;
  __syncthreads();
  const int key = int(page) & 0x7fffffff;
  int slot = (u32(key) * 2654435761u >> 16) % kSlots;
  if (asks) {
    for (int found; found = atomicCAS(&pages[slot], -1, key), found != -1 && found != key;) slot = (slot + 1) % kSlots;
    atomicMin(&first[slot], int(threadIdx.x)), atomicMax(&last[slot], int(threadIdx.x));
  }
  __syncthreads();
  const int result = asks && first[slot] < last[slot] ? first[slot] : -1;
  __syncthreads();
  return result;
}

// The thread that leads this tile's group, or -1. `reach` is how many leading keys all its tokens see.
// Tiles that agree deepest group first, so that a request which shares a little does not shorten a long prefix.
DEVICE int find_leader(const GivenTable& table, int request, int reach) {
  const auto mates_at = [&](int depth, bool free) {
    const bool asks = free && reach >= depth;
    return first_with_page(asks, asks ? table.page(request, depth - 1) : 0);
  };
  const bool has_mate = mates_at(kShortestPrefix, true) >= 0;
  if (!__syncthreads_or(has_mate)) return -1;
  int leader = -1;
  for (int depth = 1 << (31 - __clz(max_of(has_mate ? reach : 0))); depth >= kShortestPrefix; depth /= 2)
    leader = max(leader, mates_at(depth, has_mate && leader < 0));
  return leader;
}

// How many leading keys of two requests, up to `reach`, lie on the same pages. For a whole warp.
DEVICE int common_keys(const GivenTable& table, int request, int other, int reach) {
  constexpr i64 kSize = kPageSize ? kPageSize : 1;
  int common = reach;
#pragma unroll 8
  for (i64 key = lane_id() * kSize; key < reach; key += 32 * kSize)
    if (table.page(request, key) != table.page(other, key)) common = min(common, int(key));
  return __reduce_min_sync(kWholeWarp, common);
}

// Shortens the decode tiles that share a prefix, and returns the prefix tiles.
DEVICE Tiles take_prefixes(const Step& step, const Tiles& decode, const Load& load) {
  Tiles prefixes{step.work->prefix_tiles, 0};
  const bool may_pay = (load.total - load.longest) * kDecodeKeys * kBytesAKey >= kLeastSavedBytes || step.forced_splits;
  if (!kFindsPrefixes || decode.count < 2 || !may_pay) return prefixes;
  // By thread. The last three are of the group, at its leader.
  __shared__ int leaders[kPlanThreads], counts[kPlanThreads], lengths[kPlanThreads], totals[kPlanThreads],
      places[kPlanThreads];
  const int own = threadIdx.x;
  int taken = 0;  // tokens
  for (int first = 0; first < decode.count; first += kPlanThreads) {
    Tile* tiles = decode.first + first;
    const Tile tile = first + own < decode.count ? tiles[own] : Tile{};
    const int reach = tile.inner_lo == 0 && tile.sink_hi == 0 ? tile.inner_hi : 0;
    const int leader = find_leader(step.table, tile.source, reach);
    if (!__syncthreads_or(leader >= 0)) continue;

    leaders[own] = leader, counts[own] = tile.count, lengths[own] = reach, totals[own] = 0;
    __syncthreads();
    for (int member = own / 32; member < kPlanThreads; member += kPlanThreads / 32) {
      const int its = leaders[member];
      if (its < 0 || its == member) continue;
      const int common = common_keys(step.table, tiles[member].source, tiles[its].source,
                                     min(tiles[member].inner_hi, tiles[its].inner_hi));
      if (lane_id() == 0) atomicMin(&lengths[its], common);
    }
    __syncthreads();
    const int length =
        leader < 0 || lengths[leader] < kShortestPrefix ? 0 : lengths[leader] / kPrefillKeys * kPrefillKeys;
    if (sum_of(leader == own ? 0 : length) * kBytesAKey < kLeastSavedBytes && !step.forced_splits) continue;

    // Tokens take their places group by group, in the batch's order, as far as there is room.
    if (length) atomicAdd(&totals[leader], tile.count);
    __syncthreads();
    const Scan tokens = running_sum(totals[own]);
    places[own] = taken + int(tokens.before);
    taken = min(taken + int(tokens.total), kPrefixTokens);
    __syncthreads();
    int place = length ? places[leader] : kPrefixTokens;
    for (int earlier = max(leader, 0); length && earlier < own; ++earlier)
      place += leaders[earlier] == leader ? counts[earlier] : 0;
    for (int index = 0; index < tile.count && place + index < kPrefixTokens; ++index)
      step.work->prefix_tokens[place + index] = tile.token + index;
    if (length && place + tile.count <= kPrefixTokens)
      tiles[own].prefix = place, tiles[own].lo = tiles[own].inner_lo = length;

    const int led = leader == own ? max(min(totals[own], kPrefixTokens - place), 0) : 0;
    const Scan made = running_sum(ceil_div(led, kPrefillTokens));
    for (int index = 0; index * kPrefillTokens < led; ++index)
      prefixes.first[prefixes.count + made.before + index] = {
          .count = short(min(led - index * kPrefillTokens, kPrefillTokens)),
          .plain = 1,
          .source = tile.source,
          .prefix = place + index * kPrefillTokens,
          .hi = length,
          .inner_hi = length};
    prefixes.count += int(made.total);
    __syncthreads();
  }
  return prefixes;
}
