// What the planner writes and the attention kernel reads. `model.h` holds a variant's constants (see variant.py),
// and `structs.h` asserts that arguments lie as structs.py packs them.
#pragma once

#include "common/codings.cuh"

#include "model.h"
#include "structs.h"

constexpr int kMaxLength = 1 << 30;
constexpr int kGroup = ceil_div(kHeads, kKvHeads);  // with a latent cache, the "KV heads" are head groups
constexpr bool kCoded = kKeyCoding.is_coded() || kValueCoding.is_coded();
constexpr bool kScaled = kKeyCoding.has_own_scales() || kValueCoding.has_own_scales();  // tokens or blocks
constexpr int kKeyBytes = kKeyCoding.bytes(kKeyDim), kValueBytes = kValueCoding.bytes(kValueDim);
// Of the dense kernel's two products. A weight times a token's scale needs the range of bfloat16, so for the
// precision of float16 it takes two terms.
constexpr Format kKeyOperands = kKeyCoding.is_coded() ? Format::f16 : kFormat;
constexpr Format kValueOperands =
    kValueCoding.per_token ? Format::bf16 : kValueCoding.has_head_scale() ? Format::f16 : kFormat;
constexpr int kWeightTerms = kValueCoding.per_token && kFormat == Format::f16 ? 2 : 1;

constexpr int kBoxKeys = 16;                         // what one copy brings
constexpr int kPartBytes = kBoxKeys * 128;           // of a box in a slab, for each panel
constexpr int kWarps = 8;                            // consumers
constexpr int kDecodeRows = kLatent ? 64 : 16;       // (token, head) pairs of a tile
constexpr int kPrefillRows = 128;                    // each warp holds 16
// 0 if a group does not fit, or a KV head would have no processor: then all tiles are prefill tiles.
constexpr int kDecodeTokens = kKvHeads > kProcessors ? 0 : (kInvariant ? 64 : kDecodeRows) / kGroup;
constexpr int kPrefillTokens = kPrefillRows / kGroup;
// Of a decode block, for each warp. A box of few bytes comes sooner than a warp's chain of latencies ends.
constexpr int kWarpBoxes = kKeyBytes <= 128 && kValueBytes <= 128 && kValueDim <= 128 ? 2 : 1;
constexpr int kDecodeKeys = kLatent ? 64 : kWarps * kWarpBoxes * kBoxKeys;  // of a block
// Fewer where registers or shared memory have no room.
constexpr int kPrefillKeys =
    kValueDim > 128 || kWeightTerms > 1 || kKeyDim > (kHalved && (kValueDim > 64 || kScaled) ? 128 : 192) ? 64 : 128;
constexpr bool kHasDecode = kDecodeTokens > 0;
constexpr bool kHasPrefill = !kLatent;
// In an invariant plan, decode tiles are jobs for one warpgroup of the prefill code.
constexpr bool kHasStripes = kHasDecode && !kInvariant;
// Whether prefill's second warpgroup may sit a step out. Halves' warpgroups share their inboxes, so both must play.
constexpr bool kStandsBy = !kInvariant && !kHalved;
constexpr bool kFindsPrefixes = kHasStripes && kHasPrefill && kPageSize > 0 && !kLists;
// Over a latent cache, tiles that share a prefix join instead: see plan/joint_tiles.cuh. A lane stands for each token.
constexpr bool kJoinsTiles = kLatent && !kInvariant && kPageSize > 0 && kDecodeTokens > 1;
constexpr int kJointTokens = !kJoinsTiles ? 1 : kDecodeTokens < 32 ? kDecodeTokens : 32;
constexpr bool kSharesKeys = kFindsPrefixes || kJoinsTiles;
// Otherwise a box would cross pages or chosen blocks, and keys come one by one.
constexpr bool kCopiesBoxes = kPageSize % kBoxKeys == 0 && kListUnit == kBoxKeys;
// On pages of 1, 16 keys in consecutive slots are a box all the same. In the tensor maps a box begins at each page.
constexpr bool kFindsBoxes = kPageSize == 1 && !kLists;
static_assert(!kSkewed || (kCopiesBoxes && kPageSize > 0 && kKeyCoding.per_token && kValueCoding.per_token));
constexpr bool kScalesInRows = kSkewed && !kHalved;  // decode finds them after the codes that it has copied

// Whether a side is worth storing ahead of prefill, as its stages hold it: see dense/widening.cuh.
__device__ constexpr bool goes_in_slabs(Coding coding) { return !kLists && (coding.is_coded() || !kCopiesBoxes); }
constexpr bool kWidensAhead = kHasPrefill && (goes_in_slabs(kKeyCoding) || goes_in_slabs(kValueCoding));

// Whether one copy brings all panels of a box, as in variant.py. See `Side`.
__device__ constexpr bool whole_boxes(Coding coding, int width) {
  return kLatent || (!coding.is_coded() && width % 64 == 0);
}

// With kHalved, a processor is a cluster of two CTAs, and the widths are a CTA's: see dense/halves.cuh.
DEVICE int own_processor() { return blockIdx.x >> kHalved; }

namespace latent {
constexpr bool kFp8 = kCoded;
constexpr int kKvBytes = kKeyCoding.bytes(1);
constexpr bool kByBoxes = kPageSize > 0 && kCopiesBoxes;
// Two head groups over the same keys are a cluster, in which each CTA loads half of the boxes for both.
constexpr bool kPaired = (kByBoxes || kFindsBoxes) && kKvHeads % 2 == 0;
}  // namespace latent

DEVICE u32 bits_below(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }
// Which of the 32 keys from `first` on lie in [lo, hi).
DEVICE u32 bits_within(int lo, int hi, int first) { return bits_below(hi - first) & ~bits_below(lo - first); }

// `Row` of schedule.py.
struct alignas(16) Row {
  int request, index, query_len, position;
  int lo, hi, sink_lo, sink_hi;
  int key_offset, tree_start;
  u64 tree;

  // Which of the 32 keys from `first` on the token sees.
  DEVICE u32 seen(int first) const {
    const int ahead = tree_start - first;
    const u32 in_tree = ahead < 0 ? tree >> min(-ahead, 63) : tree << min(ahead, 32) | bits_below(ahead);
    return (bits_within(lo, hi, first) & in_tree) | bits_within(sink_lo, sink_hi, first);
  }
};

// How an invariant plan splits a tile: the level of its splits, and the first of their slots. See segments.cuh.
struct alignas(4) Splitting {
  short span, slot;
};

// Where a prefill tile finds its keys widened: see dense/widening.cuh.
struct alignas(8) Widened {
  int box, end;  // the box that key 0 would be in; the key after the last whole block, or 0
};

// Consecutive tokens of one request. Or, in a prefix tile or a joint tile, those of several that share keys.
struct alignas(16) Tile {
  int token;
  short count;
  bool plain, alone;             // no sink tokens and no tree; no other tile of its request
  int source;                    // the request; in a ragged cache, the row of its key 0
  int prefix;                    // -1 if it shares no keys. Of a joint tile, its first place in `members`
  int lo, hi, sink_lo, sink_hi;  // the unions of the tokens' ranges; unless kInvariant, the sinks end by lo
  int inner_lo, inner_hi;        // keys that every token sees
  i64 start;                     // decode tiles: the blocks of all tiles before this one

  // In a prefix tile, its first place in `prefix_tokens`, and the levels above it. In a decode tile, the first of its
  // `prefix_partials`, and how many each token has.
  DEVICE int place() const { return prefix % (1u << 20); }
  DEVICE int levels() const { return prefix >> 20; }
  DEVICE void set_sharing(int place, int levels) { prefix = place | levels << 20; }
  // An invariant plan shares no prefixes, and uses their field.
  DEVICE Splitting splitting() const { return __builtin_bit_cast(Splitting, prefix); }
  DEVICE void set_splitting(int span, int slot) { prefix = span | slot << 16; }
  // A prefill tile has no `start`.
  DEVICE Widened widened() const { return __builtin_bit_cast(Widened, start); }
  DEVICE void set_widened(Widened place) { start = __builtin_bit_cast(i64, place); }
};

// Of the earlier requests of its cohort, the one with which a request has most leading keys in common, and how many
// blocks of them: see plan/branches.cuh.
struct alignas(8) Branch {
  int parent, blocks;
};

// A token of prefix tiles, and the first of its `prefix_partials`.
struct PrefixToken {
  int token, partial;
};

// A token of a joint tile.
struct alignas(16) Member {
  int token, request;
  int hi, end;  // where the request's keys end; and where their last block ends, among the joint tile's keys
};

// Keys [first, first + size), of which the tile needs those in [lo, hi).
struct Block {
  int first, lo, hi;
};

// A tile's keys in blocks of `size`, sinks first. A tile without keys has one empty block, so it is no special case.
// In an invariant plan blocks lie at multiples of their size, and at least one follows the sinks.
class Blocks {
 public:
  DEVICE Blocks(const Tile& tile, int size)
      : sinks_{tile.sink_lo & -(kInvariant ? size : kBoxKeys), tile.sink_lo, tile.sink_hi},
        main_{tile.lo & -(kInvariant ? size : kBoxKeys), tile.lo, tile.hi},
        size_(size),
        sink_count_(tile.sink_lo < tile.sink_hi ? ceil_div(sinks_.hi - sinks_.first, size) : 0) {}

  DEVICE int count() const {
    return max(kInvariant ? sink_count_ + 1 : 1, sink_count_ + ceil_div(main_.hi - main_.first, size_));
  }
  DEVICE int sink_count() const { return sink_count_; }
  DEVICE int origin() const { return main_.first - sink_count_ * size_; }  // where block 0 would begin, but for sinks
  DEVICE Block operator[](int index) const {
    if (index < sink_count_) return {sinks_.first + index * size_, sinks_.lo, sinks_.hi};
    return {main_.first + (index - sink_count_) * size_, main_.lo, main_.hi};
  }
  // For an invariant plan: one token's sinks may lie in another's main range, and must not be summed with those blocks.
  DEVICE Row confined(Row row, int index) const {
    return row.hi = index < sink_count_ ? 0 : row.hi, row.sink_hi = index < sink_count_ ? row.sink_hi : 0, row;
  }

 private:
  Block sinks_, main_;
  int size_, sink_count_;
};

// The stripes that hold splits of one decode tile.
struct Holders {
  int first, count;
};

// One processor's stripe of the decode tiles: for one KV head, from a block of one tile up to a block of another.
struct alignas(16) Stripe {
  Tile tile;                                         // the first, here so that starting takes one trip to memory
  int first_tile, first_block, end_tile, end_block;  // end_block bounds tile end_tile - 1
  int head, number;                                  // the heads of one number are neighbours, with the same blocks
  Holders of_first, of_last;                         // no tile between those two is split
  bool rereads;                                      // over a latent cache: other stripes read the same keys
};

// One of `splits` equal ranges of a prefill tile's blocks. Every KV head makes a job of it.
struct alignas(16) Split {
  Tile tile;
  int number, splits, slot;  // slot: where the tile's partials begin
};

// The plan's own page table.
struct Table {
  i64 width;
  const int* entries;

  DEVICE const int* entry(int request, int key) const {
    return entries + (u64{u32(request)} * u32(width) + u32(key) / max(kPageSize, 1));
  }
  // A negative entry comes out too large.
  DEVICE u32 page(int request, int key, bool wanted) const { return load_4_if(entry(request, key), wanted, ~0u); }
};

constexpr int kPartialRow = kValueDim + 4;  // weighted values, row_max, row_sum
// Decode's weights, and so its weighted values, are this much larger: float16's whole range, so small ones survive.
constexpr float kWeightUnit = kValueCoding.has_head_scale() ? 0x1p15f : 1.0f;
constexpr int kDecodeSlots = kHasStripes ? 2 * kProcessors : 1;
constexpr int kPrefillSlots = kHasPrefill || kInvariant ? 3 * kProcessors : 1;
constexpr int kStack = kInvariant ? 6 : 0;                 // further slots of each processor; see segments.cuh
constexpr int kOwnSums = kValueDim / (kLatent ? 4 : 2);  // of a consumer's thread
constexpr int kPrefixPartials = kFindsPrefixes ? 2 * kProcessors * kPrefillRows / kHeads : 1;

// The kernel runs the queues of slabs to widen and of shared prefixes, the decode stripes, and the queue of prefill
// tiles. An invariant plan has a queue of decode tiles instead of the middle two, in the place of the prefixes'.
enum Round { kPrefixRound, kPrefillRound, kWideningRound, kDecodeRound };
constexpr int kQueues = 2 + kWidensAhead;
DEVICE constexpr int place_of(Round round) { return round == kDecodeRound ? kPrefixRound : round; }

// Prefill jobs go head by head, so that those running together share their keys in L2. Only the last few heads are
// interleaved: as many as give the shorter jobs time to even out the longest.
struct alignas(16) Queue {
  int jobs;
  union {
    int interleaved_heads;
    int splits;  // with kLists: of each tile
  };
  int first_free;    // roles from here on have no decode stripe, and start on prefill job `role - first_free`
  bool short_tiles;  // none has rows for the second warpgroup, as in a step of drafts
};

struct QueueCounters {
  u32 claimed, jobs_done, waits_done;  // the last two where every processor waits for the round's end
};

// One call's, from scratch.py. They return to 0 by themselves.
struct Counters {
  QueueCounters queues[3];
  u32 audit_arrivals;
  u32 role_claims, roles_taken[kProcessors];  // see `claim_role`
  u32 decode_arrivals[kDecodeSlots][2];       // of a group of splits, and of a tile's groups
  u32 prefill_arrivals[kPrefillSlots][kWarps];
};

using WarpPartial = float4[kOwnSums / 4 + 1][32];  // each thread's registers, as they are

// Where a processor's earlier runs of keys wait: see runs.cuh.
struct Runs {
  WarpPartial warps[kWarps];
  float4 qk[6][128];  // over a latent cache, the QK consumer's row_max and row_sum, then each stage's factors
};

// One call's. It needs no contents. Widened keys follow it.
struct Scratch {
  alignas(128) float decode_partials[kDecodeSlots][kDecodeRows][kPartialRow];
  WarpPartial prefill_partials[kPrefillSlots + kStack * kProcessors][kWarps];
  float prefix_partials[kPrefixPartials][kHeads][kPartialRow];
  alignas(128) Runs runs[kInvariant ? 1 : kProcessors];
};

// A plan's buffer, after its demands. Tiles follow it, one for each planned token (decode tiles from the front,
// prefill tiles from the back), and then the splits.
struct Workspace {
  Queue queues[kQueues];
  Tile empty_tile;  // of no tokens, for one that `Layer::overruns`
  Stripe stripes[kProcessors];
  Tile prefix_tiles[kPrefixPartials];
  Split prefix_splits[kPrefixPartials + (kInvariant ? 0 : kPrefillSlots)];
  PrefixToken prefix_tokens[kPrefixPartials];
  Split slabs[kSlabs + 1];  // each is a tile of its own, and its number is the `slot`
  Branch branches[kSharesKeys ? kSharingRequests : 1];

  DEVICE Tile* tiles() { return reinterpret_cast<Tile*>(this + 1); }
  // Over a latent cache, in the room of the splits, after a spare tile for each token.
  DEVICE Member* members(int tokens) { return reinterpret_cast<Member*>(tiles() + tokens + tokens); }
  // `count` splits of a round. Decode's lie at the far end of the room.
  DEVICE Split* queued(Round round, int planned_tokens, int count) {
    if (round == kWideningRound) return slabs;
    Split* room = round == kPrefixRound ? prefix_splits : reinterpret_cast<Split*>(tiles() + planned_tokens);
    return round == kDecodeRound ? room + planned_tokens + kPrefillSlots - count : room;
  }
};

static_assert(sizeof(Workspace) + kPrefillSlots * sizeof(Split) <= kWorkspaceBytes);
static_assert(sizeof(Scratch) <= kScratchBytes && sizeof(Counters) <= 4 * kCounterWords);
static_assert(sizeof(Tile) + sizeof(Split) == kWorkspaceBytesPerToken);
static_assert(sizeof(Tile) + sizeof(Member) <= sizeof(Split));
