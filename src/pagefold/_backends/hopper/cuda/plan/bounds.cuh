// The visibility rule becomes a row of bounds for each token.
// Index values are not trusted. Whatever they are, loads stay inside their tensors and ranges inside the page table.
#pragma once

#include "common/records.cuh"

DEVICE int as_length(i64 value) { return int(min(max(value, 0ll), i64{kMaxLength})); }

// An int32 or int64 tensor; absent if `address` is null.
struct Indices {
  const char* address;
  i64 entry_bytes, stride;

  DEVICE i64 raw(i64 offset) const {
    if (entry_bytes == 8) return reinterpret_cast<const i64*>(address)[offset];
    return reinterpret_cast<const int*>(address)[offset];
  }
  DEVICE int length(i64 offset) const { return as_length(raw(offset)); }
  DEVICE int operator[](int index) const { return length(index * stride); }
  // These entries may be bool too.
  DEVICE bool flag(int index) const { return entry_bytes == 1 ? address[index * stride] : raw(index * stride); }
};

// `[requests, spans, 2]`.
struct Spans {
  Indices values;
  i64 span_stride, end_stride;

  DEVICE i64 raw(int request, int span, int end) const {
    return values.raw(request * values.stride + span * span_stride + end * end_stride);
  }
};

// The caller's page table, or another matrix of indices.
struct GivenTable {
  Indices values;
  i64 column_stride;

  DEVICE i64 entry(int request, int column) const {
    return values.raw(request * values.stride + column * column_stride);
  }
  DEVICE i64 page(int request, int key) const { return entry(request, u32(key) / max(kPageSize, 1)); }
};

struct Step {
  Indices offsets, seq_lens, first_key, tree, tree_offsets;
  Indices causal, own_sinks;  // each request's, in place of the rule's
  Indices key_offsets;
  Spans given_spans, spans;  // the same, unless there are more than kMostScannedSpans: then as spans.py orders them
  GivenTable table, token_ranges;
  Row* rows;
  Workspace* work;
  int *demands, *own_table;
  i64 own_width;
  u64* fault_word;
  u32* arrivals;  // a counter from scratch.py: see branches.cuh
  const i64* last_note;  // either may be null: see notes.cuh
  i64* note;
  i64 code_bytes;
  int tokens, requests, span_count, tree_len, key_limit;
  int back, ahead, chunk, sink_tokens, span_back, span_ahead;  // `Rule` of schedule.py
  int rank, world;                                             // the table holds pages rank, rank + world, ...
  int forced_splits;

  DEVICE i64 key_offset(int request) const { return key_offsets.raw(request * key_offsets.stride); }
  DEVICE i64 given_len(int request) const {
    const i64 length = seq_lens.raw(request * seq_lens.stride);
    return kPageSize || !key_offsets.address ? length : min(length, key_offset(request + 1) - key_offset(request));
  }
  DEVICE int ahead_of(int request) const { return causal.address && causal.flag(request) ? 0 : ahead; }
  DEVICE int sinks_of(int request) const { return own_sinks.address ? own_sinks[request] : sink_tokens; }

  // How many of a request's keys below `key` lie in the shard, which is the number that the shard gives to `key`.
  // The map keeps the keys' order, so ranges stay ranges and unions stay whole.
  DEVICE int local_key(int key) const {
    constexpr int kSize = kPageSize ? kPageSize : 1;
    if (world == 1 || key < 0) return key;
    const int page = key / kSize, holder = page % world;
    return page / world * kSize + (holder == rank ? key % kSize : holder > rank ? kSize : 0);
  }
};
ASSERT_PACKED_STEP;

// The last request that starts at or before the token; `requests` stands for the padding after them all.
DEVICE int request_of(const Step& step, int token) {
  if (token < step.requests && (step.offsets[token] <= token) & (token < step.offsets[token + 1])) return token;
  int request = 0;
  for (int jump = step.requests ? 1 << (31 - __clz(step.requests)) : 0; jump; jump /= 2)
    if (request + jump <= step.requests && step.offsets[request + jump] <= token) request += jump;
  return request;
}

struct Reach {
  i64 back, ahead;
};

// How far a token sees.
DEVICE Reach reach_of(const Step& step, int request, int position) {
  Reach reach{step.back, step.ahead_of(request)};
  if (step.chunk) {
    const int remainder = position % step.chunk;
    const i64 into_chunk = remainder < 0 ? remainder + step.chunk : remainder;
    reach = {min(reach.back, into_chunk), min(reach.ahead, step.chunk - 1 - into_chunk)};
  }
  const auto bound = [&](int span, int end) { return max(step.spans.raw(request, span, end), 0ll); };
  // Of ordered spans, how many start, or end, at or before the position.
  const auto passed = [&](int end) {
    int count = 0;
    for (int jump = 1 << (31 - __clz(step.span_count)); jump; jump /= 2)
      if (count + jump <= step.span_count && bound(count + jump - 1, end) <= position) count += jump;
    return count;
  };
  int first = 0, last = step.span_count - 1, apart = 1;
  if (step.span_count > kMostScannedSpans) first = passed(1), last = passed(0) - 1, apart = max(last - first, 1);
  for (int span = first; span <= last; span += apart) {
    const i64 start = bound(span, 0), end = min(bound(span, 1), i64{kMaxLength});
    if (position < start || position >= end) continue;
    reach = {max(reach.back, min(position - start, i64{step.span_back})),
             max(reach.ahead, min(end - 1 - position, i64{step.span_ahead}))};
  }
  return reach;
}

// All but `key_offset`.
DEVICE Row bounds_of(const Step& step, int token) {
  const int request = request_of(step, token);
  const bool real = request < step.requests;
  const int start = min(step.offsets[request], token);
  const int query_len = max(real ? step.offsets[request + 1] : step.tokens, token + 1) - start;
  const int seq_len = real ? as_length(step.given_len(request)) : 0, cached = seq_len - query_len;
  const int first = real && step.first_key.address ? step.first_key[request] : 0;
  const int sink_tokens = real ? step.sinks_of(request) : 0;

  Row row{real ? request : -1, token - start, query_len, cached + token - start};
  row.tree_start = kMaxLength;
  const bool has_words = seq_len > 0 && step.tree_len;
  const int first_word = has_words ? step.tree_offsets[request] : 0;
  const int size = has_words ? min(step.tree_offsets[request + 1], step.tree_len) - first_word : 0;
  const int own = size - query_len + row.index, root = seq_len - size;  // the token's draft, and the first draft's key
  const auto word_of = [&](int draft) { return u64(step.tree.raw((first_word + draft) * step.tree.stride)); };
  const bool in_tree = own >= 0 && word_of(own);
  if (in_tree) row.position = root + __popcll(word_of(own)) - 1, row.tree_start = root;

  const i64 position = row.position;
  const auto [back, ahead] = real ? reach_of(step, request, row.position) : Reach{};
  const i64 floor = position - back;
  int lo = step.local_key(int(max(min(floor, i64{row.tree_start}), i64{first})));
  int hi = min(step.local_key(in_tree ? seq_len : int(min(position + ahead + 1, i64{seq_len}))), step.key_limit);
  if (const GivenTable& ranges = step.token_ranges; ranges.values.address)
    lo = max(lo, as_length(ranges.entry(token, 0))), hi = min(hi, as_length(ranges.entry(token, 1)));

  if (in_tree) row.tree_start = step.local_key(root);
  for (int bit = 0; in_tree && bit < min(size, 64); ++bit) {
    const int other = root + __popcll(word_of(bit)) - 1;
    const int key = step.local_key(root + bit);
    const bool held = step.local_key(root + bit + 1) > key;
    if (held && root + bit >= first && (other >= floor || other < sink_tokens))
      row.tree |= (word_of(own) >> bit & 1) << (key - row.tree_start);
  }
  const int sink_lo = step.local_key(first), sink_hi = min(lo, step.local_key(sink_tokens));
  const bool sees_sinks = sink_lo < sink_hi && lo <= hi;
  if (sees_sinks) row.sink_lo = sink_lo, row.sink_hi = sink_hi;
  if (sees_sinks || lo < hi) row.lo = lo, row.hi = hi;
  return row;
}
