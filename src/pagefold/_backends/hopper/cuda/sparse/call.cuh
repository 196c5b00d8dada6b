// The arguments of a sparse call, its jobs, and the slots that a token selects.
#pragma once

#include "common/faults.cuh"
#include "mla/partial.cuh"

namespace sparse {

using namespace latent;

// `blocks` are slots from plan/lists.cu, which has reported any fault. The last two are plans.
enum class Listing { slots32, slots64, blocks, table, ragged };
enum class Codes { none, e4m3, e2m1 };
enum class Scales { none, float32, ue8m0, e4m3 };

// What is compiled in of a selection. From `codes` on it is a `Packing` of formats.py.
struct Storage {
  Listing listing;
  u32 page_size;
  Codes codes;
  Scales scales;
  int coded, scale_group, scale_bytes, data_bytes;
  bool split, fp8_rest;
  int scale_lanes;

  constexpr bool is_wide() const { return listing == Listing::slots64; }
};

constexpr Storage kStorages[] = {STORAGES};  // of the kSources selections, or just one if they are alike
constexpr int kLastStorage = sizeof(kStorages) / sizeof(Storage) - 1;

// Strides are in bytes.
struct Source {
  const char* cache;
  u32 page_stride, slot_stride;
  u32 pages, width;              // or a plan's tokens
  int slots_fault, lens_fault;   // the codes to report; the first is 0 if a bad slot is skipped, as -1 is
  const char* slots;             // or a plan's rows
  i64 token_stride, column_stride;
  const char* lens;
  i64 lens_stride, lens_bytes;
  const int* demands;  // of a plan
  Table table;
};

// A tile is a head group of one token. The first `whole` are a job each, and any other is `splits` jobs.
struct Call {
  Source sources[2];
  const short* q;
  i64 q_token_stride, q_head_stride;  // in elements
  short* out;
  i64 out_token_stride, out_head_stride;
  const short* q_rope;  // the columns past the values'
  i64 q_rope_token_stride, q_rope_head_stride;
  float *lse, *max_logits;
  const float* sink_logits;
  Partial* partials;  // one for each job that is a split
  Runs* runs;         // one for each CTA, if a job may be that long
  u64* fault_word;
  u32 tokens, whole, splits, jobs;
  float scale;
};
ASSERT_PACKED_CALL;

// A row of a tile.
struct Head {
  u32 token, head;
  bool live;

  DEVICE Head(u32 tile, u32 row)
      : token(tile / kKvHeads),
        head(tile % kKvHeads * kGroup + row),
        live(kHeads % kRows == 0 || (row < kGroup && head < kHeads)) {}

  DEVICE const short* q(const Call& call) const {
    return call.q + token * call.q_token_stride + head * call.q_head_stride;
  }
  DEVICE const short* q_rope(const Call& call) const {
    return call.q_rope + token * call.q_rope_token_stride + head * call.q_rope_head_stride;
  }
  DEVICE short* out(const Call& call) const {
    return call.out + token * call.out_token_stride + head * call.out_head_stride;
  }
  DEVICE void write_max_logit(const Call& call, float max_logit, float row_sum) const {
    call.max_logits[i64{token} * kHeads + head] = row_sum == row_sum ? max_logit : row_sum;
  }
};

DEVICE u32 tile_of(const Call& call, u32 job) {
  return job < call.whole ? job : call.whole + (job - call.whole) / call.splits;
}

constexpr u32 kNoSlot = ~0u;
constexpr int kProducerWarps = 8, kWarpRows = kKeys / kProducerWarps;

// Where a column's slot or page is listed.
struct Entry {
  const char* at;
  bool wanted, wide;
  u32 otherwise = kNoSlot;

  DEVICE u64 read() const {
    constexpr bool kAnyWide = kStorages[0].is_wide() || kStorages[kLastStorage].is_wide();
    return load_4_if(at, wanted, otherwise) | u64{kAnyWide ? load_4_if(at + 4, wanted && wide, -wide) : 0} << 32;
  }
};

template <int kIndex>
struct Selection {
  static constexpr Storage kStorage = kStorages[kIndex];
  static constexpr Listing kListing = kStorage.listing;
  static constexpr bool kPlanned = kListing >= Listing::table;
  static constexpr u32 kPageSize = kStorage.page_size;

  const Source& source;

  DEVICE const Row& row_of(u32 token) const { return reinterpret_cast<const Row*>(source.slots)[token]; }

  // A token's columns. Those of a plan are its sink keys and then its other keys.
  DEVICE u32 count(u32 token) const {
    if constexpr (kPlanned) {
      const int4 bounds = *reinterpret_cast<const int4*>(&row_of(token).lo);
      // As `Layer::overruns`.
      if (kListing == Listing::ragged && u32(row_of(token).key_offset) + bounds.y > source.pages) return 0;
      return bounds.y - bounds.x + bounds.w - bounds.z;
    }
    return source.lens ? min(given_length(token), u64{source.width}) : source.width;
  }

  // For a whole warp: false if `judge` is sure to pass every token.
  DEVICE bool may_fail(const Call& call) const { return kPlanned ? demands(call).may_fail() : source.lens != nullptr; }

  // Whether the token's length is bad, or its request in a plan. This reports it.
  DEVICE bool judge(const Call& call, u32 token) const {
    if constexpr (kPlanned) return demands(call).judge(token, kListing == Listing::table, call.fault_word);
    const bool bad = source.lens && given_length(token) > source.width;
    if (bad && kListing != Listing::blocks) report(call.fault_word, source.lens_fault, token);
    return bad;
  }

  // What `count` reads, if anything.
  DEVICE const void* place_of_count(u32 token) const {
    if constexpr (kPlanned) return &row_of(token).lo;
    return source.lens ? source.lens + token * source.lens_stride : nullptr;
  }

  // What is read there goes to `slot_from`, a block later.
  DEVICE Entry find(u32 token, u32 column, bool wanted) const {
    const char* at;
    if constexpr (kPlanned) {
      const Row& row = row_of(token);
      const int key = key_of(row, column);
      wanted &= key < row.sink_hi || key < row.tree_start || row.tree >> (key - row.tree_start & 63) & 1;
      if constexpr (kListing == Listing::ragged)
        return {nullptr, false, false, wanted ? u32(row.key_offset) + key : kNoSlot};
      at = reinterpret_cast<const char*>(source.table.entries + (row.request * source.table.width + key / kPageSize));
    } else {
      at = source.slots + token * source.token_stride + column * source.column_stride;
    }
    return {at, wanted, kWide};
  }

  // Whatever lies outside the cache is kNoSlot. A cache has under 2^31 slots, so that takes in what is negative.
  DEVICE u32 slot_from(u64 entry, u32 token, u32 column) const {
    if constexpr (!kPlanned || kListing == Listing::ragged) return entry < source.pages * kPageSize ? entry : kNoSlot;
    else return entry < source.pages ? u32(entry) * kPageSize + key_of(row_of(token), column) % kPageSize : kNoSlot;
  }

  // Outside the cache, and not -1. A plan's entries are judged by its demands.
  DEVICE bool is_bad(u64 entry) const {
    return !kPlanned && (kWide ? entry + 1 : u32(entry) + 1) > source.pages * kPageSize;
  }

  DEVICE const char* address_of(u32 slot) const {
    const char* page = add_product(source.cache, slot / kPageSize, source.page_stride);
    return kPageSize == 1 ? page : add_product(page, slot % kPageSize, source.slot_stride);
  }

 private:
  static constexpr bool kWide = kStorage.is_wide();

  // A negative one comes out too large.
  DEVICE u64 given_length(u32 token) const {
    const char* at = source.lens + token * source.lens_stride;
    return source.lens_bytes == 8 ? *reinterpret_cast<const i64*>(at) : *reinterpret_cast<const int*>(at);
  }

  DEVICE Demands demands(const Call& call) const {
    const Row* rows = reinterpret_cast<const Row*>(source.slots);
    return {source.demands, rows, int(source.width), int(call.tokens), source.pages};
  }

  DEVICE static int key_of(const Row& row, int column) {
    const int past_sinks = column - (row.sink_hi - row.sink_lo);
    return past_sinks < 0 ? row.sink_lo + column : row.lo + past_sinks;
  }
};

// Calls `work` with the first selection, or the second.
template <class Work>
DEVICE auto with_selection(const Call& call, bool second, Work work) {
  if constexpr (kLastStorage == 0) return work(Selection<0>{call.sources[kSources > 1 && second]});
  else if (second) return work(Selection<kLastStorage>{call.sources[1]});
  else return work(Selection<0>{call.sources[0]});
}

enum Mark : u32 { kEndsJob = 1, kEndsRun = 2, kHasBadSlot = 4 };  // the last is doubled in the second selection

// What the QK warps learn of a block from each of those that load it.
struct alignas(16) Note {
  unsigned char present[kProducerWarps];  // a bit for each key
  unsigned char marks[kProducerWarps];
};

struct Shared : Buffers {
  Note notes[kStages];
  bool judges;  // some token's length or request may be bad
};

static_assert(sizeof(Shared) <= kSharedBytes);

}  // namespace sparse
