// Decode's buffers, and the warps that fill them along a processor's stripe.
#pragma once

#include "dense/decode_epilogue.cuh"
#include "dense/halves.cuh"
#include "dense/producer.cuh"

namespace decode {

constexpr int kQueryStages = 4;
constexpr int kWarpKeys = kWarpBoxes * kBoxKeys, kScores = kWarpKeys / 2, kRunBlocks = kRunKeys / kWarpKeys;
constexpr int kQueryRow = kKeyDim / 2 + (kKeyCoding.is_coded() ? 8 : 4);  // padded against bank conflicts

// What the warps need to start on a tile. With memory saturated, a load of their own would take microseconds.
struct Queries {
  Tile tile;
  Row rows[kDecodeRows];
  u32 pairs[kDecodeRows][kQueryRow];  // with kShrinks, a row's padding takes the factor that restores it
};

// Enough to saturate memory. More only lengthens its queues: 192 KiB took 1 to 4% longer.
constexpr int kRingBytes = (kCoded && kKeyDim <= 64 ? 96 : 160) * 1024;
constexpr int kRoom =
    kSharedBytes - kControlBytes - kQueryStages * sizeof(Queries) - kWarps * sizeof(Inbox<kScores>) - sizeof(Meeting);

// With kScaled, instructions bound decode, so all four of a processor's schedulers share those of the producers.
template <bool kValues, int kStages>
using SideStages = Stages<kValues ? kValueDim : kKeyDim, kWarps * kWarpBoxes, kStages, kValues, false, kScaled>;

// As many stages as it takes to hold `bytes` of the cache, and as fit in `room`.
template <bool kValues>
constexpr int stages_for(int bytes, int room) {
  const int fitting = clamped(room / SideStages<kValues, 1>::kBytes, 1, 8);
  return clamped(bytes / (kDecodeKeys * (kValues ? kValueBytes : kKeyBytes)), 1, fitting);
}

using Keys = SideStages<false, stages_for<false>(kRingBytes / 2, kRoom / 2)>;
using Values =
    SideStages<true, stages_for<true>(kRingBytes - Keys::kStages * kDecodeKeys * kKeyBytes, kRoom - sizeof(Keys))>;

struct Buffers {
  Keys keys;
  Values values;
  Queries queries[kQueryStages];
  Inbox<kScores> inboxes[kWarps];
  Meeting meeting;
};

struct Control {
  KeyRing<Keys> keys;
  KeyRing<Values> values;
  Ring<kQueryStages> queries;
  Inboxes inboxes;

  DEVICE void init() {
    keys.init(kWarps), values.init(kWarps), queries.init(32, kWarps);
    if constexpr (kHalved) inboxes.init(1, 1);
  }
};

// The blocks of tile `index` that are in a stripe.
DEVICE int begin_of(const Stripe& stripe, int index) { return index == stripe.first_tile ? stripe.first_block : 0; }
DEVICE int end_of(const Layer& layer, const Stripe& stripe, int index, const Tile& tile) {
  if (layer.overruns(tile)) return begin_of(stripe, index);
  const int end = index + 1 == stripe.end_tile ? stripe.end_block : Blocks(tile, kDecodeKeys).count();
  // Those stripes were cut before the lists' lengths were known.
  return kLists ? max(min(end, Blocks(tile, kDecodeKeys).count()), begin_of(stripe, index)) : end;
}

DEVICE const Tile* tile_of(const Layer& layer, int index, int head) {
  return kLists ? single_tile(*layer.work, layer.tokens, index, head) : layer.work->tiles() + index;
}

// With kLists, a stripe comes without its first tile, and even if the call runs as jobs.
DEVICE void complete(Stripe& stripe, const Layer& layer) {
  if (layer.work->queues[kPrefillRound].jobs) stripe.end_tile = stripe.first_tile;
  if (stripe.first_tile < stripe.end_tile) stripe.tile = *tile_of(layer, stripe.first_tile, stripe.head);
}

// Calls `visit(index, tile)` for each tile of a stripe, reading one ahead.
template <class Visit>
DEVICE void for_each_tile(const Layer& layer, const Stripe& stripe, Visit visit) {
  Tile next = stripe.tile;
  for (int index = stripe.first_tile; index < stripe.end_tile; ++index) {
    const Tile tile = next;
    if (index + 1 < stripe.end_tile) next = *tile_of(layer, index + 1, stripe.head);
    visit(index, tile);
  }
}

DEVICE void copy_queries(const Layer& layer, int index, const Tile& tile, int head, Buffers& buffers,
                         Cursor<kQueryStages>& cursor) {
  Barrier& full = cursor.acquire();
  Queries& queries = buffers.queries[cursor.stage()];
  const auto copy = [](auto& target, const void* source, int piece, bool real) {
    copy_16_or_zero(shared_address(&target) + 16 * piece, static_cast<const char*>(source) + 16 * piece, real);
  };
  const int lane = opaque_lane();
  const Query query(layer, tile, head, lane / 2);
#pragma unroll 4
  for (int pair = 0; pair < kKeyDim / 16; ++pair)
    copy(queries.pairs[lane / 2], query.q(layer), 2 * pair + lane % 2, query.live);
  // Lanes repeat each other's copies of the small records, rather than branch.
  UNROLL for (int piece = 0; piece < sizeof(Row) / 16 - 1; ++piece)
    copy(queries.rows[lane / 2], layer.rows + query.token, piece + lane % 2, query.live);
  copy(queries.tile, tile_of(layer, index, head), min(lane, int(sizeof(Tile)) / 16 - 1), true);
  arrive_after_copies(full);
  cursor.advance();
}

// With `brings_queries`, the warp copies those too.
template <bool kValues>
DEVICE void produce(const Layer& layer, const Stripe& stripe, Buffers& buffers, Control& control, int warp,
                    bool brings_queries) {
  auto producer = producer_of<kValues, true, true>(layer, buffers, control, warp);
  Cursor queries(control.queries);
  for_each_tile(layer, stripe, [&](int index, const Tile& tile) {
    if (brings_queries) copy_queries(layer, index, tile, stripe.head, buffers, queries);
    producer.load(tile, begin_of(stripe, index), end_of(layer, stripe, index, tile), stripe.head, [](int) {});
  });
  await_copies();
}

// Runs some tiles ahead of the other warps, so it also brings the table's entries into L2 for the other producers.
DEVICE void produce_queries(const Layer& layer, const Stripe& stripe, Buffers& buffers, Control& control) {
  Cursor cursor(control.queries);
  for_each_tile(layer, stripe, [&](int index, const Tile& tile) {
    const Block first = Blocks(tile, kDecodeKeys)[begin_of(stripe, index)];
    const int key = first.first + lane_id() * 2 * kDecodeKeys;
    if (kPageSize && !kLists && key < first.hi) prefetch(layer.table.entry(tile.source, key));
    copy_queries(layer, index, tile, stripe.head, buffers, cursor);
  });
  await_copies();
}

}  // namespace decode
