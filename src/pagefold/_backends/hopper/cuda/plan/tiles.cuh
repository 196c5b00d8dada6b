// Rows of bounds become tiles.
#pragma once

#include "plan/bounds.cuh"
#include "plan/collective.cuh"

constexpr float kBytesAKey = kKvHeads * (kKeyBytes + kValueBytes);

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

// What a tile needs to know of its tokens.
struct Extent {
  int request, lo, hi, sink_lo, sink_hi, tree_start;
};

DEVICE Tile describe_tile(const Step& step, int token, const Row& first, const Extent* rows) {
  const int most = min(min(tile_tokens(first.query_len), first.query_len - first.index), step.tokens - token);
  Tile tile{.token = token,
            .plain = true,
            .alone = most == first.query_len,
            .source = kPageSize ? first.request : first.key_offset,
            .prefix = -1,
            .lo = kMaxLength,
            .sink_lo = kMaxLength,
            .inner_hi = kMaxLength};
#pragma unroll 4
  for (int index = 0; index < most; ++index) {
    const Extent row = rows[index];
    if (row.request != first.request) continue;  // only if the offsets fall
    ++tile.count;
    if (row.lo < row.hi) tile.lo = min(tile.lo, row.lo);
    tile.hi = max(tile.hi, row.hi);  // in a shard, even an empty range says where the sinks must end
    if (row.sink_lo < row.sink_hi) tile.sink_lo = row.sink_lo, tile.sink_hi = max(tile.sink_hi, row.sink_hi);
    tile.inner_lo = max(tile.inner_lo, row.lo), tile.inner_hi = min(tile.inner_hi, min(row.hi, row.tree_start));
    tile.plain &= row.sink_hi == 0 && row.tree_start == kMaxLength;
  }
  tile.lo = min(tile.lo, tile.hi);
  if constexpr (!kInvariant) tile.sink_hi = min(tile.sink_hi, tile.lo);
  tile.sink_lo = min(tile.sink_lo, tile.sink_hi);
  return tile;
}

// In a ragged cache, the rows before this thread's request.
DEVICE int keys_before(const Step& step, int request) {
  if (step.key_offsets.address) return request < 0 ? 0 : int(min(max(step.key_offset(request), 0ll), 0x7fffffffll));
  __shared__ i64 before[kPlanThreads];
  i64 earlier = 0, own = 0;
  for (int first = 0, last = max_of(request); first <= last; first += kPlanThreads) {
    const Scan keys = running_sum(first + threadIdx.x < last ? step.seq_lens[first + threadIdx.x] : 0);
    before[threadIdx.x] = earlier + keys.before, earlier += keys.total;
    __syncthreads();
    if (request >= first && request < first + kPlanThreads) own = before[request - first];
  }
  return int(min(own, 0x7fffffffll));
}

// The tile that begins at a thread's token, if one does.
struct Start {
  bool decode, prefill;
  Tile tile;
};

// Writes the rows of kPlanThreads tokens, from `first` on.
DEVICE Start write_chunk(const Step& step, int first) {
  constexpr int kBeyond =
      (kPrefillTokens > kDecodeTokens ? kPrefillTokens : kDecodeTokens) - 1;  // that a tile may reach
  __shared__ Extent extents[kPlanThreads + kBeyond];
  const int token = first + threadIdx.x;
  Row row{.request = -1};
#pragma unroll 1
  for (int index = threadIdx.x + (threadIdx.x < kBeyond ? kPlanThreads : 0); index >= 0; index -= kPlanThreads) {
    if (first + index >= step.tokens) continue;
    row = bounds_of(step, first + index);
    extents[index] = {row.request, row.lo, row.hi, row.sink_lo, row.sink_hi, row.tree_start};
  }
  if constexpr (kPageSize == 0) row.key_offset = keys_before(step, row.request);
  __syncthreads();
  if (token >= step.tokens) return {};
  step.rows[token] = row;
  const bool decodes = is_decode(row.query_len);
  if (row.index % tile_tokens(row.query_len)) return {};
  return {decodes, !decodes, describe_tile(step, token, row, extents + threadIdx.x)};
}

// Between the two launches of a long step, tiles wait at their tokens' places, in the room of the splits.
struct Staged {
  Tile* tiles;
  uint2* starts;  // a bit for each token: does a decode tile begin there, and does a prefill tile

  DEVICE explicit Staged(const Step& step)
      : tiles(step.work->tiles() + step.tokens), starts(reinterpret_cast<uint2*>(tiles + step.tokens)) {}
};

DEVICE void stage_chunk(const Step& step, int first) {
  const Start start = write_chunk(step, first);
  const uint2 bits = {__ballot_sync(kWholeWarp, start.decode), __ballot_sync(kWholeWarp, start.prefill)};
  const int token = first + threadIdx.x;
  if (start.decode || start.prefill) Staged(step).tiles[token] = start.tile;
  if (lane_id() == 0 && token < step.tokens) Staged(step).starts[token / 32] = bits;
}

// Lists the tiles of both kinds, in the order of their tokens.
DEVICE void list_tiles(const Step& step, Tiles& decode, Tiles& prefill) {
  Tile *next_decode, *next_prefill;
  const auto make_room = [&](int decodes, int prefills) {
    const Scan counted = running_sum(decodes | i64{prefills} << 32);
    decode = {step.work->tiles(), int(counted.total)};
    prefill = {step.work->tiles() + step.tokens - (counted.total >> 32), int(counted.total >> 32)};
    next_decode = decode.first + int(counted.before), next_prefill = prefill.first + (counted.before >> 32);
  };
  if (step.tokens <= kPlanThreads) {
    const Start start = write_chunk(step, 0);
    make_room(start.decode, start.prefill);
    if (start.decode || start.prefill) *(start.decode ? next_decode : next_prefill) = start.tile;
  } else {
    const Staged staged(step);
    const int words = ceil_div(step.tokens, 32), each = ceil_div(words, kPlanThreads);
    const int begin = threadIdx.x * each, end = min(begin + each, words);
    int decodes = 0, prefills = 0;
    for (int word = begin; word < end; ++word)
      decodes += __popc(staged.starts[word].x), prefills += __popc(staged.starts[word].y);
    make_room(decodes, prefills);
    for (int word = begin; word < end; ++word) {
      const uint2 bits = staged.starts[word];
      for (u32 left = bits.x | bits.y; left; left &= left - 1)
        (bits.x & left & -left ? next_decode++ : next_prefill++)->token = 32 * word + __ffs(left) - 1;
    }
    __syncthreads();
    for (int index = threadIdx.x; index < decode.count + prefill.count; index += kPlanThreads) {
      Tile& tile = index < decode.count ? decode.first[index] : prefill.first[index - decode.count];
      tile = staged.tiles[tile.token];
    }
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
    const Tally all = tally(total, longest);
    total = all.sum, longest = all.most;
  }
};
