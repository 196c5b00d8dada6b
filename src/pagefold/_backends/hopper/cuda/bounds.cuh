// The visibility rule becomes a row of bounds for each token.
// Index values are not trusted. Whatever they are, loads stay inside their tensors and ranges inside the page table.
#pragma once

#include "records.cuh"

// An int32 or int64 tensor; absent if `address` is null.
struct Indices {
  const char* address;
  i64 stride, entry_bytes;

  DEVICE i64 raw(i64 offset) const {
    if (entry_bytes == 8) return reinterpret_cast<const i64*>(address)[offset];
    return reinterpret_cast<const int*>(address)[offset];
  }
  DEVICE int length(i64 offset) const { return int(min(max(raw(offset), 0ll), i64{kMaxLength})); }
  DEVICE int operator[](int index) const { return length(index * stride); }
};

// Packed by `_STEP` in arguments.py.
struct Step {
  Indices offsets, seq_lens, first_key, spans, tree;
  i64 span_stride, span_end_stride;
  Table table;
  Row* rows;
  Workspace* work;
  int tokens, requests, span_count, tree_len, key_limit;
  int back, ahead, chunk, sink_tokens, span_back, span_ahead;  // `Rule` of interface.py
  int rank, world;                                             // the table holds pages rank, rank + world, ...
  int forced_splits;

  // How many of a request's keys below `key` lie in the shard, which is the number that the shard gives to `key`.
  // The map keeps the keys' order, so ranges stay ranges and unions stay whole.
  DEVICE int local_key(int key) const {
    constexpr int kSize = kPageSize ? kPageSize : 1;
    if (world == 1 || key < 0) return key;
    const int page = key / kSize, holder = page % world;
    return page / world * kSize + (holder == rank ? key % kSize : holder > rank ? kSize : 0);
  }
};

// The last request that starts at or before the token; `requests` stands for the padding after them all.
DEVICE int request_of(const Step& step, int token) {
  if (token < step.requests && (step.offsets[token] <= token) & (token < step.offsets[token + 1])) return token;
  int request = 0;
  for (int jump = step.requests ? 1 << (31 - __clz(step.requests)) : 0; jump; jump /= 2)
    if (request + jump <= step.requests && step.offsets[request + jump] <= token) request += jump;
  return request;
}

// All but `key_offset`.
DEVICE Row bounds_of(const Step& step, int token) {
  const int request = request_of(step, token);
  const bool real = request < step.requests;
  const int start = min(step.offsets[request], token);
  const int query_len = max(real ? step.offsets[request + 1] : step.tokens, token + 1) - start;
  const int seq_len = real ? step.seq_lens[request] : 0, cached = seq_len - query_len;
  const int first = real && step.first_key.address ? step.first_key[request] : 0;

  Row row{real ? request : -1, token - start, query_len, cached + token - start};
  row.tree_start = kMaxLength;
  const bool in_tree = seq_len > 0 && token < step.tree_len;
  const auto word_of = [&](int draft) { return u64(step.tree.raw(draft * step.tree.stride)); };
  if (in_tree) row.position = cached + __popcll(word_of(token)) - 1, row.tree_start = cached;

  const i64 position = row.position;
  i64 back = step.back, ahead = step.ahead;
  if (step.chunk) {
    const int remainder = row.position % step.chunk;
    const i64 into_chunk = remainder < 0 ? remainder + step.chunk : remainder;
    back = min(back, into_chunk), ahead = min(ahead, step.chunk - 1 - into_chunk);
  }
  for (int span = 0; real && span < step.span_count; ++span) {
    const i64 at = request * step.spans.stride + span * step.span_stride;
    const i64 span_start = step.spans.length(at), span_end = step.spans.length(at + step.span_end_stride);
    if (position < span_start || position >= span_end) continue;
    back = max(back, min(position - span_start, i64{step.span_back}));
    ahead = max(ahead, min(span_end - 1 - position, i64{step.span_ahead}));
  }
  const i64 floor = position - back;
  const int lo = step.local_key(int(max(min(floor, i64{row.tree_start}), i64{first})));
  const int hi = min(step.local_key(in_tree ? seq_len : int(min(position + ahead + 1, i64{seq_len}))), step.key_limit);

  if (in_tree) row.tree_start = step.local_key(cached);
  for (int bit = 0; in_tree && bit < min(min(query_len, 64), step.tree_len - start); ++bit) {
    const int other = cached + __popcll(word_of(start + bit)) - 1;
    const int key = step.local_key(cached + bit);
    const bool held = step.local_key(cached + bit + 1) > key;
    if (held && cached + bit >= first && (other >= floor || other < step.sink_tokens))
      row.tree |= (word_of(token) >> bit & 1) << (key - row.tree_start);
  }
  const int sink_lo = step.local_key(first), sink_hi = min(lo, step.local_key(step.sink_tokens));
  const bool sees_sinks = sink_lo < sink_hi && lo <= hi;
  if (sees_sinks) row.sink_lo = sink_lo, row.sink_hi = sink_hi;
  if (sees_sinks || lo < hi) row.lo = lo, row.hi = hi;
  return row;
}
