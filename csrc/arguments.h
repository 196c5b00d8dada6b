// What callers pass. Every field of an argument struct is 8 bytes wide, and `_backends/cpu/arguments.py` packs them
// in this order.
#pragma once

#include <cstddef>
#include <cstdint>

// Kernels are compiled with wider instruction sets than the rest, and the linker keeps any one copy of an inline
// function. So a function in a header that kernels include must leave no copy behind.
#define PAGEFOLD_INLINE [[gnu::always_inline]] inline

namespace pagefold {

using std::int32_t;
using std::int64_t;

constexpr int32_t kMaxLength = 1 << 30;
constexpr int kMaxKeyDim = 576;
constexpr int kMaxTreeTokens = 64;

enum class Dtype : int64_t {
  fp32, fp16, bf16, e4m3, e5m2,
  fp8_656, fp8_584, fp8_528, nvfp4_288, fp8_132, mxfp4_68, fp8_528_interleaved, nvfp4_288_interleaved, fp8_528_group128,
  nvfp4_352,
  int8, nvfp4  // with token scales, which FP8 may have too
};

PAGEFOLD_INLINE bool is_packed(Dtype dtype) { return dtype >= Dtype::fp8_656 && dtype < Dtype::int8; }

// A tensor, or none if `item_size` is 0.
template <int Rank>
struct View {
  std::byte* data;
  int64_t item_size;
  int64_t strides[Rank];  // in items

  PAGEFOLD_INLINE explicit operator bool() const { return item_size != 0; }
  PAGEFOLD_INLINE int64_t step(int axis) const { return strides[axis] * item_size; }  // in bytes

  // Trailing indices that are left out are 0.
  template <class... Index>
  PAGEFOLD_INLINE std::byte* address(Index... indices) const {
    int64_t offset = 0;
    int axis = 0;
    ((offset += indices * strides[axis++]), ...);
    return data + offset * item_size;
  }

  template <class... Index>
  PAGEFOLD_INLINE int64_t integer(Index... indices) const {
    const void* item = address(indices...);
    return item_size == 4 ? *static_cast<const int32_t*>(item) : *static_cast<const int64_t*>(item);
  }

  template <class... Index>
  PAGEFOLD_INLINE float real(Index... indices) const {
    return *reinterpret_cast<const float*>(address(indices...));
  }
};

// Half-open.
struct Range {
  int32_t begin, end;

  PAGEFOLD_INLINE bool empty() const { return begin >= end; }
  PAGEFOLD_INLINE int32_t size() const { return empty() ? 0 : end - begin; }

  PAGEFOLD_INLINE Range within(Range other) const {
    return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
  }

  // The smallest range that holds both.
  PAGEFOLD_INLINE Range joined(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {begin < other.begin ? begin : other.begin, end > other.end ? end : other.end};
  }
};

// What one token sees. `Row` in `_contract/schedule.py` defines the columns.
struct Row {
  int32_t request, index, query_len, position;
  Range keys, sinks;
  int32_t key_offset, tree_start;
  std::uint32_t tree_low, tree_high;
};

static_assert(sizeof(Row) == 12 * 4);

struct Rule {
  int64_t back, ahead, chunk, sink_tokens, span_back, span_ahead;
};

// A request's pages `rank, rank + world, ...`.
struct Shard {
  int64_t rank, world;
};

struct Step {
  int64_t tokens;     // planned
  int64_t page_size;  // 0 if ragged
  int64_t requests;
  View<1> query_offsets, seq_lens;
  int64_t table_width;
  View<2> page_table;
  int64_t span_count;
  View<3> spans;
  View<1> first_key;
  View<1> causal, sink_tokens;  // each request's, in place of the rule's. `causal` may be bool
  int64_t tree_tokens;
  View<1> tree, tree_offsets;
  View<1> key_offsets;  // these two are as in schedule.py
  View<2> token_ranges;
  Rule rule;
  Shard shard;
  int64_t* own_table;  // the plan's, which gets the seen entries; or null
  int64_t own_width;
};

struct Planning {
  Step step;
  Row* rows;
};

// How many slots a cache has. A ragged one is a single page that holds every token.
struct Extent {
  int64_t pages, page_size;
};

// The keys or the values of a `Pool`. An element is its code times those scales that the side has.
struct Side {
  Dtype dtype;
  int dim;
  const View<4> &codes, &token_scales;
  const View<1>& head_scale;

  PAGEFOLD_INLINE bool has_float_scales() const { return token_scales.item_size == 4; }  // one for each token and head
  PAGEFOLD_INLINE int row_bytes() const { return dtype == Dtype::nvfp4 ? dim / 2 : dim * int(codes.item_size); }
};

struct Pool {
  Dtype k_dtype, v_dtype;  // of the codes. A packed cache has its format as both
  Extent extent;
  int64_t kv_heads, key_dim, value_dim;
  int64_t latent;  // 1 if there is one KV head, whose value is the start of its key
  View<4> k, v;    // of a packed cache: each token's data and its scales, whose bytes are the head strides
  View<1> k_scale, v_scale;
  View<4> k_token_scales, v_token_scales;  // for each token and head a float, or NVFP4's e4m3 scales

  PAGEFOLD_INLINE Side keys() const { return {k_dtype, int(key_dim), k, k_token_scales, k_scale}; }
  PAGEFOLD_INLINE Side values() const { return {v_dtype, int(value_dim), v, v_token_scales, v_scale}; }
  PAGEFOLD_INLINE bool has_token_scales() const { return k_token_scales || v_token_scales; }
  PAGEFOLD_INLINE bool has_nvfp4() const { return k_dtype == Dtype::nvfp4 || v_dtype == Dtype::nvfp4; }
};

// A filled plan, and how much of it a call uses.
struct Reads {
  const Row* rows;
  int64_t planned_tokens, tokens;
  View<2> page_table;
};

// One selection of sparse attention: each token's `slots`, or the keys that a plan shows it.
struct Selection {
  Pool pool;
  int64_t planned;
  Reads reads;
  int64_t width;
  View<2> slots;
  View<1> lens;
  int64_t lenient;  // 1 if a slot outside the cache is skipped, as -1 is, and not refused
};

// Each token's blocks of keys, or none.
struct KeyBlocks {
  View<3> ids;  // [token][KV head][column], with a stride of 0 if the KV heads share a list
  int64_t lists, width, size, tail;

  PAGEFOLD_INLINE explicit operator bool() const { return bool(ids); }
};

// Terms for the scores, or none.
struct ScoreBias {
  View<3> values;  // [token][head][index], with strides of 0 along what they share
  Dtype dtype;
  int64_t width, by_distance;

  PAGEFOLD_INLINE explicit operator bool() const { return width != 0; }
};

// The caller's thread pool. `parallel_for` has the signature of `torch_parallel_for`, and may be null.
struct Threads {
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*job)(int64_t, int64_t, void*), void*);
  int64_t count;
};

struct Attention {
  int64_t isa;
  Threads threads;
  int64_t forced_splits;  // 0 leaves splitting to the scheduler
  int64_t invariant;      // 1 if a row's bits must not depend on how the step is cut up. See cuts.h
  Reads reads;
  Pool pool;
  Dtype dtype;  // of q and out
  int64_t heads;
  View<3> q, out;
  float* lse;
  KeyBlocks blocks;
  ScoreBias bias;
  int64_t slope_step;  // from a token's slopes to the next's, which is 0 if all share them
  double scale, softcap;  // this line and the next are `Scoring` of calls.py, with 0 for None
  const float *sink_logits, *alibi_slopes;
  // Callers pass only the fields above. See sparse.h for the rest.
  float* max_logits;  // each row's largest score
  const Selection* sources;
  int64_t source_count;
  int64_t selects;  // 1 if keys come from the selections of `sources`, and not from `reads`
  int64_t staged;   // 1 if keys are decoded from `sources` into scratch memory, whose layout `pool` gives
  View<3> mass;     // if there is one, `lse` is read, the keys' weights are added here, and `pool` has no values

  PAGEFOLD_INLINE int64_t group() const { return heads / pool.kv_heads; }
};

struct KeyMass {
  std::byte attention[offsetof(Attention, max_logits)];  // the call whose weights are meant, without `out`
  int64_t requests, width;
  View<3> mass;  // [request][KV head][key], contiguous
};

struct SparseAttention {
  int64_t isa;
  Threads threads;
  int64_t forced_splits;
  Dtype dtype;
  int64_t tokens, heads, source_count;
  View<3> q, out;
  float *lse, *max_logits;
  const float* sink_logits;
  double scale;
};

struct Slots {
  int64_t tokens;
  View<1> values;
};

struct Append {
  int64_t isa;
  Threads threads;
  Pool pool;
  Slots slots;
  Dtype dtype;  // of k and v
  View<3> k, v;  // without v, only keys are written
};

// Of an append's keys, and of queries that have their dtype.
struct Rotation {
  int64_t max_position;
  View<1> positions;
  Dtype dtype;  // of `cos_sin`
  int64_t dim, interleaved;
  int64_t k_first, q_first;  // of a head's elements that turn
  View<2> cos_sin;
  int64_t q_heads;
  View<3> q;
};

struct Pairs {
  int64_t count, capacity;  // the latter in slots, of the smallest cache
  View<1> source, target;
};

// An address, and then `SlotBytes` of `_contract/slot_bytes.py`.
struct SlotBytes {
  std::byte* data;
  int64_t page_size, page_step, slot_step, heads, head_step, width;
};

struct Copy {
  Threads threads;
  Pairs pairs;
  int64_t part_count;
};

struct Read {
  int64_t isa;
  Threads threads;
  Pool pool;
  Slots slots;
  Dtype dtype;   // of k and v
  View<3> k, v;  // a latent cache has no v
};

enum class IndexScore : int64_t { relu, max, bounds };

// `requests` and `counts` come from `count_seen_entries`, which has checked the table.
struct EntryScores {
  int64_t isa;
  Threads threads;
  Pool pool;
  Dtype dtype;  // of q
  int64_t tokens, heads;
  View<3> q;
  View<2> weights, page_table, within, scores;
  const int32_t* requests;
  const int32_t* counts;
  int64_t columns, block_size, unscored, groups;
  IndexScore score;
};

// `requests` and `positions` come from `list_new_entries`, likewise.
struct Compression {
  int64_t isa;
  Threads threads;
  Pool state;
  int64_t rows, ratio;
  View<2> page_table;
  const int32_t* requests;
  const int32_t* positions;
  const float* bias;  // [ratio][kv_heads][dim], or null
  float* out;
};

struct Part {
  View<3> out;
  View<2> lse;
};

struct Merge {
  int64_t isa;
  Threads threads;
  Dtype dtype;
  int64_t tokens, heads, value_dim, part_count;
  const float* sink_logits;
  View<3> out;
  float* lse;
};

}  // namespace pagefold
