// Turns a call's chosen blocks into the lists of common/lists.cuh. A CTA takes one tile's ids for one KV head at a
// time, and a bitmap of them gives their union, in order and without repeats.
#include "common/faults.cuh"
#include "common/lists.cuh"
#include "common/mask.cuh"
#include "plan/collective.cuh"

struct Choice {
  const char* ids;
  i64 token_stride, head_stride, column_stride, id_bytes;  // in bytes
  i64 token_bytes;                                         // of `lists`, for each token and list
  Table table;
  const Row* rows;
  const int* demands;
  u64 *counter, *fault_word;  // the first is 0 between calls
  Workspace* work;            // the call's own, with room for two tiles for each token and KV head
  char* lists;
  int tokens, planned_tokens, pages;
  int heads, count, size, tail;  // of the ids
  int tile_tokens, most_splits, most_stripes;  // the last of one KV head; 0 to run only jobs
};
ASSERT_PACKED_CHOICE;

constexpr int kDrafts = 64;

struct Shared {
  Row rows[kListTokens];
  int tail_lo[kListTokens];  // a tail ends with its token
  int draft_positions[kDrafts];
  u32 spoilt;                           // a bit for each token with a bad id
  u32 bitmap[kListIds / 32];            // of the blocks that are listed, or are a tail
  unsigned short ranks[kListIds / 32];  // the bits before each word
  int ids[kListUnits];                  // by rank, like the next
  u32 members[kListUnits];              // a bit for each token that lists the block
  unsigned short order[kListUnits];     // candidates: those that need no mask from the front, the others from the back
};

static_assert(sizeof(Shared) <= kListerBytes && kListTokens <= 32);

// A draft token stands at its depth, not at its index. So the units that hold drafts are candidates of their own, after
// those of the blocks, which leave such keys out.
struct Candidate {
  int first;  // key
  u32 members;
  bool of_drafts;
};

// All threads call every function that is not const.
class Lister {
 public:
  DEVICE Lister(const Choice& call, Shared& shared, int token, int count, int head)
      : call_(call), shared_(shared), token_(token), count_(count), head_(head),
        units_a_block_(call.size / kListUnit), inverse_((1u << 31) / units_a_block_ + 1) {}

  DEVICE void list() {
    read_rows();  // as in dense/warm_up.cuh, the plan can be read while the kernel before ends
    await_previous_kernel();
    admit_next_kernel();
    unite();
    order();
    char* list = call_.lists + (i64{head_} * call_.tokens + token_) * call_.token_bytes;
    if constexpr (kLatent) write_slots(reinterpret_cast<int*>(list));
    else write_blocks(reinterpret_cast<ListedBlock*>(list));
    __syncthreads();
  }

 private:
  DEVICE void read_rows() {
    const int own = threadIdx.x;
    if (own < count_) {
      const int after = (shared_.rows[own] = call_.rows[token_ + own]).position + 1;
      shared_.tail_lo[own] = call_.tail && after > 0 ? after - after % call_.size : kMaxLength;
    }
    if (own == 0) shared_.spoilt = 0;
    __syncthreads();
    tree_start_ = max(shared_.rows[0].tree_start, 0), inner_hi_ = tree_start_;
    for (int t = 0; t < count_; ++t) {
      const Row& row = shared_.rows[t];
      hi_ = max(hi_, row.hi), inner_lo_ = max(inner_lo_, row.lo);
      inner_hi_ = min(inner_hi_, min(row.hi, shared_.tail_lo[t]));
    }
    const bool has_drafts = tree_start_ < hi_;
    id_limit_ = min(ceil_div(has_drafts ? tree_start_ + kDrafts : hi_, call_.size), kListIds);
    draft_units_ = has_drafts ? ceil_div(min(hi_, tree_start_ + kDrafts), kListUnit) - tree_start_ / kListUnit : 0;
    if (has_drafts && own < kDrafts) {
      const u32 draft = token_ - shared_.rows[0].index + own;
      shared_.draft_positions[own] = draft < u32(call_.planned_tokens) ? call_.rows[draft].position : -1;
    }
    for (int word = own; 32 * word < id_limit_; word += kPlanThreads) shared_.bitmap[word] = 0;
    __syncthreads();
  }

  // Calls `visit(t, id)` for the ids that may show a key.
  template <class Visit>
  DEVICE void for_each_id(Visit visit) const {
    if (shared_.rows[0].request < 0) return;
    for (int i = threadIdx.x; i < count_ * call_.count; i += kPlanThreads) {
      const int t = i / call_.count;
      const char* at = call_.ids + (token_ + t) * call_.token_stride + head_ * call_.head_stride;
      at += i % call_.count * call_.column_stride;
      const i64 id = call_.id_bytes == 8 ? *reinterpret_cast<const i64*>(at) : *reinterpret_cast<const int*>(at);
      if (u64(id) < u64(id_limit_)) visit(t, int(id));
      else if (id < -1) atomicOr(&shared_.spoilt, 1u << t), report(call_.fault_word, Fault::kBlockIds, token_ + t);
    }
  }

  DEVICE void unite() {
    const auto mark = [&](int, int id) { atomicOr(&shared_.bitmap[id / 32], 1u << id % 32); };
    for_each_id(mark);
    if (const int t = threadIdx.x; t < count_ && shared_.tail_lo[t] <= shared_.rows[t].position)
      if (const int id = shared_.tail_lo[t] / call_.size; id < id_limit_) mark(t, id);
    __syncthreads();
    const int words = ceil_div(id_limit_, 32), each = ceil_div(words, kPlanThreads);
    const int begin = threadIdx.x * each, end = min(begin + each, words);
    int own = 0;
    for (int word = begin; word < end; ++word) own += __popc(shared_.bitmap[word]);
    const Scan scan = running_sum(own);
    for (int word = begin, rank = int(scan.before); word < end; ++word) {
      shared_.ranks[word] = rank;
      for (u32 left = shared_.bitmap[word]; left; left &= left - 1, ++rank)
        shared_.ids[rank] = 32 * word + __ffs(left) - 1, shared_.members[rank] = 0;
    }
    block_units_ = int(scan.total) * units_a_block_;
    __syncthreads();
    for_each_id([&](int t, int id) {
      if (const int rank = rank_of(id); rank >= 0) atomicOr(&shared_.members[rank], 1u << t);
    });
    __syncthreads();
  }

  // -1 for a block that is not in the union.
  DEVICE int rank_of(int id) const {
    const u32 word = id < id_limit_ ? shared_.bitmap[id / 32] : 0;
    return word >> id % 32 & 1 ? shared_.ranks[id / 32] + __popc(word & bits_below(id % 32)) : -1;
  }

  DEVICE Candidate candidate(int index) const {
    if (index >= block_units_) return {(tree_start_ / kListUnit + index - block_units_) * kListUnit, 0, true};
    const int rank = __umulhi(2 * index, inverse_), unit = index - rank * units_a_block_;
    return {shared_.ids[rank] * call_.size + unit * kListUnit, shared_.members[rank], false};
  }

  // Whether a token sees all of it or none, as it lists the block or not.
  DEVICE bool is_inner(const Candidate& unit) const {
    return !unit.of_drafts && inner_lo_ <= unit.first && unit.first + kListUnit <= inner_hi_;
  }

  // A bit for each of a unit's keys that token `t` sees.
  DEVICE u32 seen(const Candidate& unit, int t) const {
    const u32 all = bits_below(kListUnit), listed = unit.members >> t & 1 ? all : 0;
    if (is_inner(unit)) return listed;
    const Row& row = shared_.rows[t];
    u32 chosen = 0;
    if (unit.of_drafts) {
      for (int key = 0; key < kListUnit; ++key) {
        const u32 draft = unit.first + key - tree_start_;
        const int position = draft < kDrafts ? shared_.draft_positions[draft] : -1;
        const int rank = position < 0 ? -1 : rank_of(position / call_.size);
        const bool in_tail = shared_.tail_lo[t] <= position && position <= row.position;
        chosen |= u32(rank >= 0 && (in_tail || shared_.members[rank] >> t & 1)) << key;
      }
    } else {
      chosen = listed | bits_within(shared_.tail_lo[t], max(row.position + 1, 0), unit.first);
      chosen &= bits_below(tree_start_ - unit.first);
    }
    return row.seen(unit.first) & chosen & all;
  }

  // The keys that any token sees, and those that all do.
  DEVICE uint2 seen_by_any_and_all(const Candidate& unit) const {
    const u32 all = bits_below(kListUnit);
    if (is_inner(unit)) return {unit.members ? all : 0, unit.members == bits_below(count_) ? all : 0};
    uint2 keys = {0, ~0u};
    for (int t = 0; t < count_; ++t) {
      const u32 own = seen(unit, t);
      keys.x |= own, keys.y &= own;
    }
    return keys;
  }

  DEVICE void order() {
    int masked = 0;
    for (int first = 0; first < block_units_ + draft_units_; first += kPlanThreads) {
      const int index = first + threadIdx.x;
      const uint2 keys = index < block_units_ + draft_units_ ? seen_by_any_and_all(candidate(index)) : uint2{};
      const bool whole = keys.y == bits_below(kListUnit);
      const Scan scan = running_sum(whole ? 1 : i64{keys.x != 0} << 32);
      const int place = whole ? whole_ + int(scan.before) : kListUnits - 1 - masked - int(scan.before >> 32);
      if (keys.x) shared_.order[place] = index;
      whole_ += int(scan.total), masked += scan.total >> 32;
    }
    units_ = whole_ + masked;
    __syncthreads();
  }

  DEVICE Candidate unit_at(int place) const {
    return candidate(shared_.order[place < whole_ ? place : kListUnits - 1 - (place - whole_)]);
  }

  // Nothing is needed past the list's end, or of a page outside the cache, whose request the audit finds.
  DEVICE Unit located(int place) const {
    if (place >= units_) return {};
    const Candidate unit = unit_at(place);
    const u32 page = call_.table.page(shared_.rows[0].request, unit.first, true);
    if (page >= u32(call_.pages)) return {};
    return {page * kPageSize + u32(unit.first) % kPageSize, seen_by_any_and_all(unit).x};
  }

  // For the sparse kernel: their number, which is negative for a token with a fault, and then the slots.
  DEVICE void write_slots(int* list) const {
    for (int key = threadIdx.x; key < units_ * kListUnit; key += kPlanThreads) {
      const Unit unit = located(key / kListUnit);
      list[1 + key] = unit.needed >> key % kListUnit & 1 ? int(unit.slot) + key % kListUnit : -1;
    }
    if (threadIdx.x) return;
    const Demands demands{call_.demands, call_.rows, call_.planned_tokens, call_.tokens, u32(call_.pages)};
    list[0] = demands.judge(token_, true, call_.fault_word) || shared_.spoilt ? -1 : units_ * kListUnit;
  }

  DEVICE void write_blocks(ListedBlock* list) {
    constexpr int kUnits = kPrefillKeys / kListUnit;  // of a block
    const int blocks = max(ceil_div(units_, kUnits), 1), inner = whole_ / kUnits;
    if (threadIdx.x == kPlanThreads - 1) queue(list);
    for (int place = threadIdx.x; place < blocks * kUnits; place += kPlanThreads)
      list[place / kUnits].units[place % kUnits] = located(place);
    for (int i = threadIdx.x; i < (blocks - inner) * kListTokens; i += kPlanThreads)
      if (const int t = i % kListTokens; t < count_) write_columns(list, inner + i / kListTokens, t);
  }

  // A warp's threads take the same few units, for different tokens.
  DEVICE void write_columns(ListedBlock* list, int block, int t) const {
    u32 columns[4] = {};
#pragma unroll 1
    for (int word = 0; word < kPrefillKeys / 32; ++word) {
      const int first = (block * kPrefillKeys + 32 * word) / kListUnit;
      u32 keys = 0;
      for (int place = first; place < min(first + 32 / kListUnit, units_); ++place)
        keys |= seen(unit_at(place), t) << (place - first) * kListUnit;
      UNROLL for (int quarter = 0; quarter < 4; ++quarter) columns[quarter] |= columns_of(keys >> 2 * quarter, word);
    }
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) list[block].columns[t][quarter] = columns[quarter];
  }

  // Adds a tile for each KV head of the list. The counter holds the tokens done, the tiles, and the tall ones.
  DEVICE void queue(const ListedBlock* list) const {
    constexpr int kBits = 21, kMask = (1 << kBits) - 1;
    const int heads = kKvHeads / call_.heads;
    const u64 own = count_ | u64(heads) << kBits | u64(count_ * kGroup > kPrefillRows / 2) << 2 * kBits;
    const u64 all = atomicAdd(call_.counter, own) + own;
    const int tiles = all >> kBits & kMask;
    for (int head = 0; head < heads; ++head) {
      const Tile tile = {
          .token = token_,
          .count = short(count_),
          .alone = shared_.rows[0].query_len == count_,
          .source = int(shared_.spoilt),
          .prefix = head_ + head,
          .hi = units_ * kListUnit,
          .inner_hi = whole_ * kListUnit,
          .start = i64(list),
      };
      call_.work->tiles()[tiles - heads + head] = *single_tile(*call_.work, call_.tokens, token_, head_ + head) = tile;
    }
    if (int(all & kMask) < call_.tokens * call_.heads) return;
    const bool decodes = kHasStripes && call_.most_stripes && tiles == call_.tokens * kKvHeads;
    const int splits = clamped(kProcessors / tiles, 1, call_.most_splits);
    call_.work->queues[kPrefixRound] = {};
    call_.work->queues[kPrefillRound] = {decodes ? 0 : tiles * splits, {splits}, 0, all >> 2 * kBits == 0};
    *call_.counter = 0;
  }

  const Choice& call_;
  Shared& shared_;
  const int token_, count_, head_;
  const u32 units_a_block_, inverse_;  // the latter divides by the former, exactly below 2^31 / units_a_block_
  int hi_ = 0, inner_lo_ = 0, inner_hi_;  // between the last two, a token sees just the blocks that it lists
  int tree_start_, id_limit_;
  int block_units_, draft_units_;  // candidates
  int whole_ = 0, units_;          // of those, the ones that all tokens see whole, and that any sees at all
};

// Whatever a bad step's rows hold, each token is in one tile.
DEVICE bool starts_tile(const Choice& call, int token) {
  if (call.tile_tokens == 1 || token == 0 || token >= call.tokens) return true;
  const Row &row = call.rows[token], &before = call.rows[token - 1];
  return (row.index % call.tile_tokens == 0) | (row.request != before.request) | (row.index != before.index + 1);
}

// Cuts the tokens into equal stripes before their lists are known, as if each had all the blocks that it may choose.
DEVICE Stripe stripe_of(const Choice& call, int role) {
  constexpr int kEpilogueBlocks = 2;  // worth waiting for, to split no tile
  const int blocks = max(ceil_div(call.count * call.size, kDecodeKeys), 1), total = call.tokens * blocks;
  const int number = role / kKvHeads, even = ceil_div(total, max(call.most_stripes, 1));
  const int whole = ceil_div(even, blocks) * blocks, each = whole - even <= kEpilogueBlocks ? whole : even;
  if (number >= ceil_div(total, each)) return {};
  const int begin = number * each, end = min(begin + each, total), first = begin / blocks, last = (end - 1) / blocks;
  const auto holders_of = [&](int token) {
    const int earliest = token * blocks / each;
    return Holders{earliest, (token * blocks + blocks - 1) / each - earliest + 1};
  };
  return {.first_tile = first,
          .first_block = begin % blocks,
          .end_tile = last + 1,
          .end_block = end % blocks ? end % blocks : kMaxLength,
          .head = role % kKvHeads,
          .number = number,
          .of_first = holders_of(first),
          .of_last = holders_of(last)};
}

// The grid has no factor in common with a tile's tokens, so that tiles fall to all CTAs alike.
extern "C" __global__ void __launch_bounds__(kPlanThreads, 2) list_blocks(const __grid_constant__ Choice call) {
  extern __shared__ __align__(16) char memory[];
  const int items = call.tokens * call.heads;
  for (int first = blockIdx.x; first < items; first += 32 * gridDim.x) {
    const int own = first + lane_id() * gridDim.x;
    for (u32 left = __ballot_sync(kWholeWarp, own < items && starts_tile(call, own % call.tokens)); left;) {
      const int item = first + (__ffs(left) - 1) * gridDim.x, token = item % call.tokens;
      const int count = __ffs(__ballot_sync(kWholeWarp, starts_tile(call, token + 1 + lane_id())));
      Lister(call, *reinterpret_cast<Shared*>(memory), token, count, item / call.tokens).list();
      left &= left - 1;
    }
  }
  await_previous_kernel();
  if (kHasStripes && !kLatent && blockIdx.x == gridDim.x - 1 && threadIdx.x < kProcessors)
    call.work->stripes[threadIdx.x] = stripe_of(call, threadIdx.x);
}
