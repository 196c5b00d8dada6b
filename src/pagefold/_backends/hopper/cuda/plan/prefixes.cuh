// The keys that a group of decode tiles shares move into prefix tiles, where one read serves many requests' tokens.
#pragma once

#include "plan/groups.cuh"

// Shortens the decode tiles that share a prefix, as far as there is room, and returns the prefix tiles.
DEVICE Tiles take_prefixes(const Step& step, const Tiles& decode, const Load& load) {
  Tiles prefixes{step.work->prefix_tiles, 0};
  if (!kFindsPrefixes || !sharing_may_pay(step, decode, load)) return prefixes;
  int taken = 0;  // tokens
  for (int first = 0; first < decode.count; first += kPlanThreads) {
    Tile* tiles = decode.first + first;
    const int own = threadIdx.x;
    const Tile tile = first + own < decode.count ? tiles[own] : Tile{};
    const Membership group = find_groups(step, tiles, tile);
    if (!group.places) continue;

    const int length = group.length, place = length ? taken + group.place : kPrefixTokens;
    taken = min(taken + group.places, kPrefixTokens);
    for (int index = 0; index < tile.count && place + index < kPrefixTokens; ++index)
      step.work->prefix_tokens[place + index] = tile.token + index;
    if (length && place + tile.count <= kPrefixTokens)
      tiles[own].prefix = place, tiles[own].lo = tiles[own].inner_lo = length;

    const int led = group.place == group.begin ? max(min(group.end - group.begin, kPrefixTokens - place), 0) : 0;
    const Scan made = running_sum(ceil_div(led, kPrefillTokens));
    for (int index = 0; index * kPrefillTokens < led; ++index)
      prefixes.first[prefixes.count + made.before + index] = {
          .count = short(min(led - index * kPrefillTokens, kPrefillTokens)),
          .plain = true,
          .source = tile.source,
          .prefix = place + index * kPrefillTokens,
          .hi = length,
          .inner_hi = length};
    prefixes.count += int(made.total);
    __syncthreads();
  }
  return prefixes;
}
