// The keys of a node of the radix tree move into prefix tiles, where one read serves many requests' tokens. A token
// gets a partial from each such node above it, which is one of its levels.
#pragma once

#include "plan/costs.cuh"
#include "plan/radix_order.cuh"

// What a block costs a prefix tile, and a decode tile; and what a prefix tile costs besides, for its partials.
constexpr int kTileCost = 16, kLevelCost = 3 * kTileCost;
constexpr int kReadCost = kTileCost * kPrefillKeys * kDecodeKeyUs / Costs{}.block_us() + 0.5f;

// A node has the tiles [begin, end) of the order under it. It goes by the first place among them whose `common` is its
// depth, and that thread stands for it. Place 0 is the root.
struct Node {
  int begin, end, depth;   // all 0 for a thread that stands for none
  int parent, above_tile;  // the nodes next above this one, and above the thread's tile
};

DEVICE Node find_node(const RadixOrder& order, int count) {
  __shared__ int nodes[kPlanThreads];  // in which each tile parts from the one before it
  const int own = threadIdx.x, depth = own < count ? order.common[own] : 0;
  int begin = own, end = own, first = 0;
  for (; depth && order.common[begin] >= depth; --begin) first = order.common[begin] == depth ? begin : first;
  const bool stands = depth && first == own;
  while (stands && order.common[end] >= depth) ++end;
  nodes[own] = first;
  __syncthreads();
  const auto above = [&](int begin, int end) { return nodes[order.common[begin] >= order.common[end] ? begin : end]; };
  const int above_tile = own < count ? above(own, own + 1) : 0;
  return stands ? Node{begin, end, depth, above(begin, end), above_tile} : Node{.above_tile = above_tile};
}

// What prefix tiles take of the way from the root to somewhere.
struct Path {
  int blocks, levels;
};

struct Choice {
  bool is_level;  // the thread's node
  Path to_node, to_tile;
};

// From the root down: a node that would not pay leaves its keys to those below it. `tokens` are the thread's tile's.
// Where more than `room` partials would be needed, those that save least for their tokens go too.
DEVICE Choice choose_levels(const Step& step, const Node& node, int tokens, int room) {
  __shared__ int before[kPlanThreads + 1], costs_below[kPlanThreads];
  __shared__ Path paths[kPlanThreads];
  const int own = threadIdx.x;
  before[own + 1] = int(running_sum(tokens).before) + tokens, before[0] = costs_below[own] = 0;
  __syncthreads();
  const int served = before[node.end] - before[node.begin], tiles = ceil_div(served, kPrefillTokens);
  const int cost = tiles * kTileCost;
  if (tokens) atomicAdd(&costs_below[node.above_tile], kReadCost);
  if (node.depth) atomicAdd(&costs_below[node.parent], min(cost, (node.end - node.begin) * kReadCost));

  for (float price = 0.0f;; price = 2 * price + 1) {  // of a partial
    Choice choice{};
    paths[own] = {0, own ? -1 : 0};
    for (bool waits = node.depth; __syncthreads_or(waits);) {
      const Path path = paths[node.parent];
      __syncthreads();
      if (!waits || path.levels < 0) continue;
      const float blocks = node.depth - path.blocks;
      const float gain = step.forced_splits ? blocks : blocks * (costs_below[own] - cost) - tiles * kLevelCost;
      choice = {gain > price * served, path}, waits = false;
      paths[own] = choice.is_level ? Path{node.depth, path.levels + 1} : path;
    }
    choice.to_tile = paths[node.above_tile];
    const Tally needs = tally(tokens * choice.to_tile.levels, choice.to_tile.levels);
    if (needs.sum <= room || needs.most <= 1) return choice;
  }
}

// Shortens the decode tiles that share keys, as far as there is room, and returns the prefix tiles.
DEVICE Tiles take_prefixes(const Step& step, const Tiles& decode, const Load& load) {
  Tiles prefixes{step.work->prefix_tiles, 0};
  if (!kFindsPrefixes || !sharing_may_pay(step, decode, load)) return prefixes;
  __shared__ RadixOrder order;
  __shared__ int places[kPlanThreads + 1];  // of each tile's tokens in `prefix_tokens`
  int placed = 0, partials = 0;
  for (int first = 0; first < min(step.requests, kSharingRequests); first += kPlanThreads) {
    const int own = threadIdx.x, count = order.fill(step, decode, first);
    if (__builtin_expect(count == 0, 1)) continue;
    Tile& tile = decode.first[own < count ? order.tiles[own] : 0];
    const int tokens = own < count ? tile.count : 0;
    const Node node = find_node(order, count);
    const int to_come = max(min(decode.count, kSharingRequests) - first, count);  // about, with this cohort's tiles
    const Choice choice = choose_levels(step, node, tokens, (kPrefixPartials - partials) * count / to_come);

    const int levels = choice.to_tile.levels;
    const Scan wanted = running_sum(tokens * levels);
    const int partial = partials + int(wanted.before);
    const int sharing = levels && partial + tokens * levels <= kPrefixPartials ? tokens : 0;
    const Scan listed = running_sum(sharing);
    const int place = placed + int(listed.before);
    places[own + 1] = place + sharing, places[0] = placed;
    for (int index = 0; index < sharing; ++index)
      step.work->prefix_tokens[place + index] = {tile.token + index, partial + index * levels};
    if (sharing) tile.set_sharing(partial, levels), tile.lo = tile.inner_lo = choice.to_tile.blocks * kPrefillKeys;
    placed += int(listed.total), partials = min(partials + int(wanted.total), kPrefixPartials);
    __syncthreads();

    const int served = choice.is_level ? places[node.end] - places[node.begin] : 0;
    const Scan made = running_sum(ceil_div(served, kPrefillTokens));
    const int lo = choice.to_node.blocks * kPrefillKeys, hi = node.depth * kPrefillKeys;
    for (int index = 0; index * kPrefillTokens < served; ++index) {
      Tile prefix{.count = short(min(served - index * kPrefillTokens, kPrefillTokens)),
                  .plain = true,
                  .alone = served <= kPrefillTokens && choice.to_node.blocks == order.common[node.parent],
                  .source = decode.first[order.tiles[node.begin]].source,
                  .lo = lo,
                  .hi = hi,
                  .inner_lo = lo,
                  .inner_hi = hi};
      prefix.set_sharing(places[node.begin] + index * kPrefillTokens, choice.to_node.levels);
      prefixes.first[prefixes.count + made.before + index] = prefix;
    }
    prefixes.count += int(made.total);
    __syncthreads();
  }
  return prefixes;
}
