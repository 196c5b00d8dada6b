// The planner: rows of bounds, then tiles, then equal shares of the decode tiles and a queue of prefill jobs.
#include "bounds.cuh"
#include "collective.cuh"

// A cost model, in microseconds on an H100. It needs to be right only in its ratios.
constexpr float kMemoryBytesPerUs = 3.0e6f;
constexpr float kProcessorBytesPerUs = 48e3f;  // what one processor decodes when memory is not the limit
constexpr float kKeyBytes = (kKeyDim + kValueDim) * kKvBytes;  // of one head
constexpr float kPrefillBlockUs = 2.0f * kPrefillRows * kPrefillKeys * (kKeyDim + kValueDim) / 4.1e6f;  // beside busy memory
constexpr float kJobBlocks = 0.5f, kPartBlocks = 2.0f;  // what a job, and a part's partial result, cost in blocks

static_assert(kProcessors < kPlanThreads);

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
  Tile tile{token, 0, kMaxLength, 0, kMaxLength, 0, 0, kMaxLength, kPageSize ? request : rows->key_offset, 1};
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

// How many processors start on decode, and how many prefill gets on average, so that the step ends soonest.
struct Division {
  int reading, multiplying;
};

DEVICE Division divide_processors(const Load& reads, const Load& blocks, int prefill_tiles) {
  if (reads.total == 0 || blocks.total == 0) return {kProcessors, kProcessors};
  const float bytes = float(reads.total) * kDecodeKeys * kKvHeads * kKeyBytes;
  const float prefill_us = (blocks.total + kJobBlocks * prefill_tiles) * kKvHeads * kPrefillBlockUs;
  int best = kKvHeads;
  float soonest = -minus_infinity();
  for (int reading = kKvHeads; reading <= kProcessors; reading += kKvHeads) {
    const float decode_us = __fdividef(bytes, fminf(reading * kProcessorBytesPerUs, kMemoryBytesPerUs));
    const float end = fmaxf(decode_us, (prefill_us + reading * decode_us) / kProcessors);
    if (end < 0.995f * soonest) best = reading, soonest = end;
  }
  return {best, min(int(prefill_us / soonest) + 1, kProcessors)};
}

// Lays the decode tiles' blocks end to end and cuts them into equal pieces. Returns how many processors have a share.
DEVICE int deal_shares(const Step& step, const Tiles& tiles, const Load& load, int processors) {
  const int most = step.forced_splits ? min(step.forced_splits, kProcessors / kKvHeads) : max(processors / kKvHeads, 1);
  const int pieces = int(min(load.total, i64{most}));
  i64 before = 0;
  for (int first = 0; first < tiles.count; first += kPlanThreads) {
    const int index = first + threadIdx.x;
    const Scan<i64> blocks = running_sum(index < tiles.count ? Blocks(tiles.first[index], kDecodeKeys).count() : 0);
    if (index < tiles.count) tiles.first[index].start = before + blocks.before;
    before += blocks.total;
  }
  __syncthreads();

  // Where each piece begins, as (tile, block). A cut near a tile's end moves there: a split costs about two blocks.
  __shared__ int2 cuts[kProcessors + 1];
  if (const int piece = threadIdx.x; piece <= pieces) {
    const i64 block = piece * load.total / pieces;
    int index = 0;
    for (int jump = 1 << (31 - __clz(tiles.count)); jump; jump /= 2)
      if (index + jump < tiles.count && tiles.first[index + jump].start <= block) index += jump;
    const int done = int(block - tiles.first[index].start), left = Blocks(tiles.first[index], kDecodeKeys).count() - done;
    const bool moves = min(done, left) <= min(load.total / pieces / 6, 2ll);
    cuts[piece] = !moves ? int2{index, done} : int2{index + (left < done), 0};
  }
  __syncthreads();

  const auto holders_of = [&](int tile, int piece) {
    int first = piece, last = piece;
    while (cuts[first].x == tile && cuts[first].y > 0) --first;
    while (cuts[last + 1].x == tile) ++last;
    return Holders{first, last - first + 1};
  };
  if (const int piece = threadIdx.x / kKvHeads; piece < pieces) {
    const int2 begin = cuts[piece], end = cuts[piece + 1];
    const int last = end.x - (end.y == 0);
    if (begin.x <= last)
      step.work->shares[threadIdx.x] = {tiles.first[begin.x], begin.x, begin.y, last + 1,
                                        end.y ? end.y : Blocks(tiles.first[last], kDecodeKeys).count(),
                                        holders_of(begin.x, piece), holders_of(last, piece)};
  }
  return pieces * kKvHeads;
}

// What cutting every tile into parts of at most `limit` blocks would give.
struct Cutting {
  int limit, parts;
  bool fits;
  float duration;  // in blocks
};

DEVICE Cutting try_cutting(const Tiles& tiles, const Load& load, int limit, int processors) {
  i64 counts = 0;  // all parts in the low half, those of split tiles in the high half
  int longest = 0;
  tiles.for_each([&](const Tile& tile) {
    const int blocks = Blocks(tile, kPrefillKeys).count(), parts = ceil_div(blocks, limit);
    counts += parts + (parts > 1 ? i64{parts} << 32 : 0), longest = max(longest, ceil_div(blocks, parts));
  });
  counts = sum_of(counts), longest = max_of(longest);
  const int parts = int(counts), split = int(counts >> 32);
  const float mean = (load.total + kPartBlocks * split) / parts + kJobBlocks;
  const float waves = ceil_div(i64{parts} * kKvHeads, i64{processors});
  return {limit, parts, i64{split} * kKvHeads <= kPrefillSlots, fmaxf(waves * mean, longest + (split ? kPartBlocks : 0))};
}

// Whole tiles, unless a few long ones would leave processors idle.
DEVICE Cutting choose_cutting(const Step& step, const Tiles& tiles, const Load& load, int processors) {
  const int share = int(min(ceil_div(load.total, i64{max(processors / kKvHeads, 1)}), i64{kMaxLength}));
  Cutting best{load.longest, tiles.count, true, 0.0f};
  if (step.forced_splits) {
    const Cutting forced = try_cutting(tiles, load, ceil_div(load.longest, step.forced_splits), processors);
    return forced.fits ? forced : best;
  }
  if (load.longest <= share / 4) return best;
  best = try_cutting(tiles, load, load.longest, processors);
  for (int waves = 1; waves <= 3; ++waves) {
    // One warp folds all parts of its rows, so more parts than this would take longer than computing one.
    const int limit = max(ceil_div(share, waves), int(sqrtf(load.longest)) + 1);
    const Cutting cutting = try_cutting(tiles, load, limit, processors);
    if (cutting.fits && cutting.duration < best.duration) best = cutting;
  }
  return best;
}

// Queues the parts, longest first, by a counting sort. Order and slots may differ between runs; results do not.
DEVICE void queue_parts(const Step& step, const Tiles& tiles, int limit) {
  __shared__ int places[kPlanThreads], slots;
  const auto for_each_tile = [&](auto visit) {
    tiles.for_each([&](const Tile& tile) {
      const int blocks = Blocks(tile, kPrefillKeys).count(), parts = ceil_div(blocks, limit);
      const int bucket = int(i64{limit - ceil_div(blocks, parts)} * kPlanThreads / limit);
      visit(int(&tile - step.work->tiles()), parts, atomicAdd(&places[bucket], parts));
    });
    __syncthreads();
  };
  places[threadIdx.x] = slots = 0;
  __syncthreads();
  for_each_tile([](int, int, int) {});
  places[threadIdx.x] = int(running_sum(places[threadIdx.x]).before);
  __syncthreads();
  for_each_tile([&](int tile, int parts, int place) {
    const int slot = parts > 1 ? atomicAdd(&slots, parts) : 0;
    for (int part = 0; part < parts; ++part) step.work->parts(step.tokens)[place + part] = {tile, part, parts, slot};
  });
}

DEVICE void schedule_rows(const Step& step) {
  Workspace& work = *step.work;
  for (int index = threadIdx.x; index < kProcessors; index += kPlanThreads) work.decode_arrivals[index] = 0, work.shares[index] = {};
  for (int index = threadIdx.x; index < kPrefillSlots * kWarps; index += kPlanThreads) work.prefill_arrivals[index / kWarps][index % kWarps] = 0;
  Tiles decode, prefill;
  list_tiles(step, decode, prefill);

  const Load reads(decode, kDecodeKeys), blocks(prefill, kPrefillKeys);
  const Division division = divide_processors(reads, blocks, prefill.count);
  Queue queue{};
  if (decode.count) queue.first_free = deal_shares(step, decode, reads, division.reading);
  if (prefill.count) {
    const Cutting cutting = choose_cutting(step, prefill, blocks, max(kProcessors - queue.first_free, division.multiplying));
    queue_parts(step, prefill, cutting.limit);
    queue.jobs = cutting.parts * kKvHeads;
    queue.interleaved_heads = int(min(ceil_div(i64{cutting.limit} * kProcessors * 5 / 4, blocks.total), i64{kKvHeads}));
  }
  if (threadIdx.x == 0) work.queue = queue, work.table = step.table;
}

// A step of few tokens is one launch of `plan`. For more, `write_rows` runs first, on many processors.
extern "C" __global__ void __launch_bounds__(kPlanThreads) write_rows(const __grid_constant__ Step step) {
  await_previous_kernel();
  const int token = blockIdx.x * kPlanThreads + threadIdx.x;
  if (token < step.tokens) step.rows[token] = bounds_of(step, token);
}

extern "C" __global__ void __launch_bounds__(kPlanThreads) plan(const __grid_constant__ Step step) {
  await_previous_kernel();
  if (step.tokens <= kPlanThreads && threadIdx.x < step.tokens) step.rows[threadIdx.x] = bounds_of(step, threadIdx.x);
  __syncthreads();
  schedule_rows(step);
}
