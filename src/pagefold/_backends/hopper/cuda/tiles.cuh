// Rows of bounds become tiles.
#pragma once

#include "bounds.cuh"
#include "collective.cuh"

constexpr float kBytesAKey = kKvHeads * (kKeyDim + kValueDim) * kKvBytes;

struct Tiles {
  Tile* first;
  int count;

  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    for (int index = threadIdx.x; index < count; index += kPlanThreads) visit(first[index]);
  }
};

DEVICE bool is_decode(int query_len) { return !kHasPrefill || query_len <= kDecodeTokens; }
DEVICE int tile_tokens(int query_len) { return is_decode(query_len) ? max(kDecodeTokens, 1) : kPrefillTokens; }

DEVICE Tile describe_tile(const Step& step, int token) {
  const Row* rows = step.rows + token;
  const int request = rows->request;
  const int most = min(min(tile_tokens(rows->query_len), rows->query_len - rows->index), step.tokens - token);
  Tile tile{.token = token,
            .plain = 1,
            .source = kPageSize ? request : rows->key_offset,
            .prefix = -1,
            .lo = kMaxLength,
            .sink_lo = kMaxLength,
            .inner_hi = kMaxLength};
#pragma unroll 4
  for (int index = 0; index < most; ++index) {
    const Row row = rows[index];
    if (row.request != request) continue;  // only if the offsets fall
    ++tile.count;
    if (row.lo < row.hi) tile.lo = min(tile.lo, row.lo), tile.hi = max(tile.hi, row.hi);
    if (row.sink_lo < row.sink_hi) tile.sink_lo = row.sink_lo, tile.sink_hi = max(tile.sink_hi, row.sink_hi);
    tile.inner_lo = max(tile.inner_lo, row.lo), tile.inner_hi = min(tile.inner_hi, min(row.hi, row.tree_start));
    tile.plain &= row.sink_hi == 0 && row.tree_start == kMaxLength;
  }
  tile.lo = min(tile.lo, tile.hi);
  tile.sink_hi = min(tile.sink_hi, tile.lo), tile.sink_lo = min(tile.sink_lo, tile.sink_hi);
  return tile;
}

// Lists the tiles of both kinds. A thread scans a run of tokens.
DEVICE void list_tiles(const Step& step, Tiles& decode, Tiles& prefill) {
  const int run = ceil_div(step.tokens, kPlanThreads);
  const int begin = threadIdx.x * run, end = min(begin + run, step.tokens);
  const auto for_each_start = [&](auto visit) {
#pragma unroll 8
    for (int token = begin; token < end; ++token) {
      const int index = step.rows[token].index, query_len = step.rows[token].query_len;
      if (index % tile_tokens(query_len) == 0) visit(token, is_decode(query_len));
    }
  };
  i64 counts = 0;  // decode tiles in the low half
  for_each_start([&](int, bool decodes) { counts += decodes ? 1 : 1ll << 32; });
  const Scan<i64> counted = running_sum(counts);
  decode = {step.work->tiles(), int(counted.total)};
  prefill = {step.work->tiles() + step.tokens - (counted.total >> 32), int(counted.total >> 32)};
  Tile* next_decode = decode.first + int(counted.before);
  Tile* next_prefill = prefill.first + (counted.before >> 32);
  for_each_start([&](int token, bool decodes) { (decodes ? next_decode++ : next_prefill++)->token = token; });
  __syncthreads();
  for (int index = threadIdx.x; index < decode.count + prefill.count; index += kPlanThreads) {
    Tile& tile = index < decode.count ? decode.first[index] : prefill.first[index - decode.count];
    tile = describe_tile(step, tile.token);
  }
  __syncthreads();
}

// The blocks of some tiles.
struct Load {
  i64 total = 0;
  int longest = 0;

  DEVICE Load(const Tiles& tiles, int block_keys) {
    if (tiles.count == 0) return;
    tiles.for_each([&](const Tile& tile) {
      const int blocks = Blocks(tile, block_keys).count();
      total += blocks, longest = max(longest, blocks);
    });
    total = sum_of(total), longest = max_of(longest);
  }
};
