// Puts a cohort's decode tiles in the order in which a walk through the radix tree meets them. The tiles under any
// node are then neighbours, and have as many blocks in common as the two neighbours among them that have fewest.
#pragma once

#include "plan/branches.cuh"
#include "plan/tiles.cuh"

// Sharing costs about as long as reading this many. Latents take no less time in FP8.
constexpr float kLeastSavedKeys = 48e6f / (kLatent ? 2 * kKeyDim : kBytesAKey);

DEVICE bool sharing_may_pay(const Step& step, const Tiles& decode, const Load& load) {
  return decode.count > 1 && ((load.total - load.longest) * kDecodeKeys >= kLeastSavedKeys || step.forced_splits);
}

// Shared memory for the steps of `RadixOrder::fill`, one after the other.
union OrderRoom {
  int pages[2 * kPlanThreads];  // a hash table
  struct alignas(16) Relative {
    int parent, blocks, family, place;  // the last two: itself with its descendants; after its parent
  } tree[kPlanThreads];
  struct Visit {
    int tile, reach, blocks;
  } walk[kPlanThreads];
};

// Whether two requests of the cohort from `first` on may share a prefix. That is a guess, so a page's low bits serve.
DEVICE bool some_begin_alike(const Step& step, int first, int* pages) {
  const int request = first + threadIdx.x;
  const bool asks = request < step.requests && shareable_keys(step, request) >= kShortestPrefix;
  const int page = asks ? int(step.table.page(request, kShortestPrefix - 1)) & 0x7fffffff : 0;
  pages[threadIdx.x] = pages[kPlanThreads + threadIdx.x] = -1;
  __syncthreads();
  int found = -1;
  for (u32 slot = u32(page) * 2654435761u >> 16; asks; ++slot)
    if (found = atomicCAS(&pages[slot % (2 * kPlanThreads)], -1, page); found == -1 || found == page) break;
  return __syncthreads_or(found == page);
}

// A request's place in the walk: after its parent, and after the siblings that branch off deeper, with all theirs.
// What it has in common with the request before it is then `branch.blocks`. For a thread of each of `requests`.
DEVICE int place_in_walk(Branch branch, int requests, OrderRoom::Relative* tree) {
  const int own = threadIdx.x;
  tree[own] = {branch.parent, branch.blocks, 1};
  __syncthreads();
  // If it leaves before its parent does, as after a wrong guess, it is a sibling.
  int parent = branch.blocks ? branch.parent : -1;
  while (parent >= 0 && tree[parent].blocks >= branch.blocks) parent = tree[parent].parent;
  __syncthreads();
  tree[own].parent = parent;
  __syncthreads();
  for (int above = parent; above >= 0; above = tree[above].parent) atomicAdd(&tree[above].family, 1);
  __syncthreads();
  int place = own < requests ? parent >= 0 : own;
#pragma unroll 4
  for (int index = 0; index < (own < requests ? requests : 0); ++index) {
    const OrderRoom::Relative other = tree[index];
    place += other.parent == parent && other.blocks + (index < own) > branch.blocks ? other.family : 0;
  }
  __syncthreads();
  tree[own].place = place;
  __syncthreads();
  for (int above = parent; above >= 0; above = tree[above].parent) place += tree[above].place;
  __syncthreads();
  return place;
}

// In shared memory.
struct RadixOrder {
  int tiles[kPlanThreads];       // among the decode tiles
  int common[kPlanThreads + 1];  // blocks that a tile and the one before it both see; 0 at either end

  // Of the cohort from request `first` on. Returns the number of tiles, or 0 if they have too little in common.
  DEVICE int fill(const Step& step, const Tiles& decode, int first) {
    __shared__ OrderRoom room;
    if (__builtin_expect(!some_begin_alike(step, first, room.pages), 1)) return 0;
    const int own = threadIdx.x, requests = min(step.requests - first, kPlanThreads);
    tiles[own] = -1;  // for now, by request
    __syncthreads();
    decode.for_each([&](const Tile& tile) {
      const bool fits = tile.count <= kSharingTokens && (!kLatent || tile.hi <= kMaxLength / 4 / kJointTokens);
      if (fits && u32(tile.source - first) < requests && tile.inner_lo == 0 && tile.sink_hi == 0)
        atomicMax(&tiles[tile.source - first], int(&tile - decode.first));
    });
    await_branches(step);
    const int reach = tiles[own] < 0 ? 0 : decode.first[tiles[own]].inner_hi / kPrefillKeys;
    const int2 found = own < requests ? __ldcg(reinterpret_cast<int2*>(&step.work->branches[first + own])) : int2{};
    const int place = place_in_walk({found.x, found.y}, requests, room.tree);
    OrderRoom::Visit* const walk = room.walk;
    walk[place] = {tiles[own], reach, found.y};
    __syncthreads();

    // Requests that cannot share drop out.
    const OrderRoom::Visit visit = walk[own];
    int blocks = min(visit.blocks, visit.reach), before = own - 1;
    for (; blocks && !walk[before].reach; --before) blocks = min(blocks, walk[before].blocks);
    if (blocks) blocks = min(blocks, walk[before].reach);
    const Scan kept = running_sum(i64{blocks} * 2 * kPlanThreads + (visit.reach > 0));
    const int count = int(kept.total % (2 * kPlanThreads)), index = int(kept.before % (2 * kPlanThreads));
    if (visit.reach) tiles[index] = visit.tile, common[index] = blocks;
    if (own == 0) common[count] = 0;
    __syncthreads();
    return kept.total / (2 * kPlanThreads) * kPrefillKeys >= kLeastSavedKeys || step.forced_splits ? count : 0;
  }
};
