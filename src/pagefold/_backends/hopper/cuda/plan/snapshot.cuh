// The planner's other CTAs: each request is checked, its seen pages are copied, and its demand is noted.
// The checks are those of csrc/checks.cpp. A team of warps takes a request.
#pragma once

#include "common/faults.cuh"
#include "plan/bounds.cuh"
#include "plan/collective.cuh"

struct Team {
  int member, size;  // in threads
  int own, count;    // among the CTA's teams

  // One of `ctas` CTAs takes `count` consecutive requests at a time.
  DEVICE Team(const Step& step, int ctas) {
    const int warps = 1 << (31 - __clz(min(max(ctas * kPlanWarps / max(step.requests, 1), 1), kPlanWarps)));
    size = 32 * warps, member = threadIdx.x % size, own = threadIdx.x / size, count = kPlanWarps / warps;
  }
};

// For a whole warp. Of a request that is a tree, also finds the keys before that, and its new tokens' least depth.
DEVICE bool has_bad_tree(const Step& step, int request, int count, int seq_len, int& cached, int& depth) {
  if (!step.tree.entry_bytes || count <= 0 || seq_len == 0) return false;
  const i64 start = step.tree_offsets.raw(request * step.tree_offsets.stride);
  const i64 end = step.tree_offsets.raw((request + 1) * step.tree_offsets.stride);
  if (start < 0 || end < start || end > step.tree_len) return true;
  const int size = int(end - start);
  bool is_tree = false, bad = size < count || size > min(64, seq_len);
  int least = 64;
  for (int index = lane_id(); index < size; index += 32) {
    const u64 word = step.tree.raw((start + index) * step.tree.stride);
    is_tree |= word != 0;
    bad |= !(word >> (index & 63) & 1) || word >> (size - 1 & 63) > 1;
    if (index >= size - count) least = min(least, __popcll(word) - 1);
  }
  if (!__any_sync(kWholeWarp, is_tree)) return false;
  cached = seq_len - size, depth = __reduce_min_sync(kWholeWarp, least);
  return __any_sync(kWholeWarp, bad);
}

// Returns the most pages that the member's entries need, or 2^31 if no cache has one of them.
DEVICE u32 copy_pages(const Step& step, int request, int lo, int hi, Team team) {
  constexpr int kSize = kPageSize ? kPageSize : 1, kAtOnce = 8;
  int* const own = step.own_table + request * step.own_width;
  const int end = lo < hi ? (hi - 1) / kSize + 1 : 0;
  u32 pages = 0;
#pragma unroll 1
  for (int first = lo / kSize + team.member; first < end; first += kAtOnce * team.size) {
    i64 entries[kAtOnce];
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      entries[i] = step.table.entry(request, min(first + i * team.size, end - 1));
    }
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      const int page = int(min(max(entries[i], -0x80000000ll), 0x7fffffffll));
      if (first + i * team.size < end) own[first + i * team.size] = page;
      pages = max(pages, min(u32(page), 0x7fffffffu) + 1);
    }
  }
  return pages;
}

// A request's demand, as the member sees it. As unsigned numbers, faults outrank counts, and earlier faults later ones.
DEVICE int snapshot_request(const Step& step, int request, Team team) {
  const i64 given_len = step.given_len(request);
  const i64 given_first = step.first_key.address ? step.first_key.raw(request * step.first_key.stride) : 0;
  const i64 given_end = step.offsets.raw((request + 1) * step.offsets.stride);
  const int start = step.offsets[request], count = as_length(given_end) - start;
  const int seq_len = as_length(given_len), first = as_length(given_first);
  int cached = seq_len - count, depth = 0;
  const bool bad_tree = has_bad_tree(step, request, count, seq_len, cached, depth);
  bool bad_spans = false;
  for (int span = team.member; span < step.span_count; span += team.size) {
    const i64 opens = step.given_spans.raw(request, span, 0), closes = step.given_spans.raw(request, span, 1);
    bad_spans |= opens > closes || (opens < 0 && opens != closes);
  }
  const bool bad_sinks = step.own_sinks.address && step.own_sinks.raw(request * step.own_sinks.stride) < 0;
  const int keys = step.local_key(seq_len);
  const int fault = given_end > step.tokens                         ? Fault::kQueryOffsets
                    : given_len != seq_len || keys > step.key_limit ? Fault::kSeqLens
                    : given_first < 0                               ? Fault::kFirstKey
                    : bad_spans                                     ? Fault::kSpans
                    : bad_tree                                      ? Fault::kTree
                    : bad_sinks                                     ? Fault::kSinkTokens
                                                                    : 0;
  if (fault) {  // good requests may read a shared prefix through this one's pages
    if constexpr (kPageSize > 0) copy_pages(step, request, 0, min(keys, step.key_limit), team);
    return -fault;
  }
  if (count <= 0 || first >= seq_len) return 0;
  if constexpr (kPageSize == 0) return seq_len;

  // No token looks further back than the one at the least position, and the last key is seen.
  const i64 floor = cached + depth - reach_of(step, request, cached + depth).back;
  const int lo = int(max(min(floor, i64{cached}), i64{first}));
  const int sinks_end = min(step.sinks_of(request), lo);
  const u32 pages = max(copy_pages(step, request, step.local_key(first), step.local_key(sinks_end), team),
                        copy_pages(step, request, step.local_key(lo), keys, team));
  return pages >> 31 ? -Fault::kPageTable : int(pages);
}

// For CTA `cta` of `ctas`, which are at most kSummaryWords.
DEVICE void take_snapshot(const Step& step, int cta, int ctas) {
  __shared__ u32 demands[kPlanWarps], summary;
  const Team team(step, ctas);
  const int teams = team.count, own_team = team.own;

  // Offsets that fall leave no row's owner certain, so every CTA looks for them.
  const bool placed = kPageSize == 0 && step.key_offsets.address;
  bool falls = step.offsets.raw(0) != 0, keys_fall = placed && step.key_offset(0) < 0;
  i64 keys = 0;
  for (int request = threadIdx.x; request < step.requests; request += kPlanThreads) {
    falls |= step.offsets.raw((request + 1) * step.offsets.stride) < step.offsets.raw(request * step.offsets.stride);
    if (placed) keys_fall |= step.key_offset(request + 1) < step.key_offset(request);
    else if (kPageSize == 0) keys += step.seq_lens[request];
  }
  if constexpr (kPageSize == 0) keys = placed ? step.key_offset(step.requests) : sum_of(keys);
  if (threadIdx.x < kPlanWarps) demands[threadIdx.x] = 0;
  const u32 everyones = __syncthreads_or(falls)                 ? u32(-Fault::kQueryOffsets)
                        : placed && __syncthreads_or(keys_fall) ? u32(-Fault::kKeyOffsets)
                                                                : 0;
  if (threadIdx.x == 0) summary = max(everyones, u32(min(keys, 1ll << 31)));
  if (threadIdx.x == 0 && cta == 0) step.demands[kSummaryWords] = everyones;
  if (threadIdx.x == 0 && cta == 0 && everyones) report(step.fault_word, -everyones, 0);

  for (int first = cta * teams; first < step.requests; first += ctas * teams) {
    const int request = first + own_team;
    const bool real = request < step.requests;
    const u32 own = __reduce_max_sync(kWholeWarp, real ? u32(snapshot_request(step, request, team)) : 0);
    if (lane_id() == 0) atomicMax(&demands[own_team], everyones ? everyones : own);
    __syncthreads();
    if (team.member == 0 && real) {
      const int demand = step.demands[kSummaryWords + 1 + request] = atomicExch(&demands[own_team], 0);
      atomicMax(&summary, u32(demand));
      if (demand < 0 && demand != -Fault::kPageTable) report(step.fault_word, -demand, request);
    }
    __syncthreads();
  }
  if (threadIdx.x == 0)
    for (int word = cta; word < kSummaryWords; word += ctas) step.demands[word] = summary;
}
