// The arguments of one attention call, and where a tile's rows lie in them.
#pragma once

#include "common/records.cuh"

// K or V. A panel is 128 bytes of a key, or what is left of it.
// With kSkewed, as in vLLM's rows with scales, a key may begin at any multiple of 4 bytes, though a copy cannot. So
// a panel comes unswizzled, with the 16 bytes around it. Even and odd keys differ in their skew, and come separately.
struct Side {
  // With `whole_boxes`, its axes are (128 bytes, slot, panel, group of 8 slots, page), where panels go on through all
  // heads, and one copy brings 16 whole keys. If not, they are (column, slot, head, 1, page), and it brings one panel.
  // With kSkewed, they are (column, pair of slots, 16 bytes, 1, page).
  TensorMap boxes;
  TensorMap tails;  // as `boxes`, for a last panel that is shorter. Copies that pass a tensor's side are slow.
  const char* address;
  i64 page_stride, slot_stride, head_stride;  // in bytes
  const char* scales;                         // of tokens or blocks, if it has such
  i64 scales_page_stride, scales_slot_stride, scales_head_stride;

  // Of a head's first even or odd key in a page, from the maps' origin.
  DEVICE u64 offset(int head, int odd) const { return u64(address) % 16 + head * head_stride + odd * slot_stride; }
  DEVICE u32 skew(int head, int odd) const { return offset(head, odd) % 16; }

  // Calls `visit(panel, odd, map, corner)` for each copy that a box of one head takes.
  template <Coding kCoding, int kDim, class Visit>
  DEVICE void for_each_copy(int slot, int head, int page, Visit visit) const {
    if constexpr (whole_boxes(kCoding, kDim)) {
      visit(0, 0, boxes, Corner{0, slot, head * int(head_stride / 128), page});
    } else {
      constexpr int kBytes = kCoding.bytes(kDim), kColumns = kCoding.is_coded() ? 128 : 64;  // of a map, in a panel
      UNROLL for (int panel = 0; 128 * panel < kBytes; ++panel)
        UNROLL for (int odd = 0; odd <= kSkewed; ++odd)
          visit(panel, odd, panel < kBytes / 128 ? boxes : tails,
                Corner{panel * kColumns, slot >> kSkewed, kSkewed ? int(offset(head, odd) / 16) : head, page});
    }
  }
};

// Where a box that begins at `key` lies on the maps' axis of slots.
DEVICE int slot_of(int source, int key) {
  return kPageSize ? u32(key) % max(kPageSize, 1) : int(min(u32(source) + key, 0x7fffffffu - kBoxKeys));
}

// What calls share comes first. Strides are in elements.
struct Layer {
  Side keys, values;
  i64 pages, slots;  // a ragged cache is one page
  i64 code_bytes;
  i64 q_token_stride, q_head_stride, q_rope_token_stride, q_rope_head_stride, out_token_stride, out_head_stride;
  i64 k_scales_stride, v_scales_stride;
  u64* fault_word;
  int tokens, planned_tokens;
  float SCORING_NUMBERS;  // with SCORING_WEIGHTS, the fields of `Scoring` in calls.py; 0 for None
  Table table;
  const Row* rows;
  const int* demands;
  Workspace* work;
  Counters* counters;
  Scratch* scratch;
  const short *q, *q_rope;  // the latter: over a latent cache, the columns past the values'
  short* out;
  float* lse;
  const float SCORING_WEIGHTS, *k_scales, *v_scales;
  struct {
    const char* values;
    i64 token_stride, head_stride, count;
  } bias;

  // Of a tile's tokens, those that `q` has.
  DEVICE int live_tokens(const Tile& tile) const { return min(max(tokens - tile.token, 0), int{tile.count}); }
  // Whether a tile's keys pass the end of a ragged cache. Nothing bounds their number, and the audit will overwrite its
  // rows, so all who hold some of it skip them.
  DEVICE bool overruns(const Tile& tile) const { return !kPageSize && tile.hi > max(slots - tile.source, 0ll); }
  // Outside [x, y) no key has a bias for a tile that starts at `position`. Drafts lie within 64 of their depth.
  DEVICE int2 biased_keys(const Tile& tile, int position) const {
    const int slack = tile.plain ? 0 : 64;
    return kByDistance ? int2{position - slack + 1 - int(bias.count), kMaxLength} : int2{0, int(bias.count) + slack};
  }
  DEVICE const PrefixToken& prefix_token(const Tile& tile, int index) const {
    return work->prefix_tokens[tile.place() + index];
  }
  // Of a joint tile. Past its tokens, the last.
  DEVICE const Member& member(const Tile& tile, int index) const {
    return work->members(planned_tokens)[tile.prefix + min(index, tile.count - 1)];
  }
  // A box of widened keys, whose panels lie as they will in shared memory.
  DEVICE char* widened(int box, int kv_head, bool of_values) const {
    constexpr int kKeyPanels = goes_in_slabs(kKeyCoding) * ceil_div(kKeyDim, 64);
    constexpr int kPanels = kKeyPanels + goes_in_slabs(kValueCoding) * ceil_div(kValueDim, 64);
    static_assert(!kWidensAhead || kSlabKeys / kBoxKeys * kKvHeads * kPanels * kPartBytes == kSlabBytes);
    const u32 panel = (box * kKvHeads + kv_head) * kPanels + of_values * kKeyPanels;
    return reinterpret_cast<char*>(scratch) + kScratchBytes + panel * kPartBytes;
  }
  DEVICE float score_scale(int kv_head) const {
    return kKeyCoding.has_head_scale() ? scale * k_scales[kv_head * k_scales_stride] * kKeyCoding.unit() : scale;
  }
  DEVICE float value_scale(int kv_head) const {
    return kValueCoding.has_head_scale() ? v_scales[kv_head * v_scales_stride] * kValueCoding.unit() : 1.0f;
  }
};
ASSERT_PACKED_LAYER;

// For a whole warp. Other layers have pushed these out of L2 and their pages out of the TLB, so a first use would wait.
DEVICE void prefetch_small_records(const Layer& layer) {
  const void* line = layer.demands + lane_id() * (kSummaryWords / 32);
  if (lane_id() == 1) line = reinterpret_cast<const char*>(layer.counters) + 128 * blockIdx.x % sizeof(Counters);
  if (lane_id() == 2) line = layer.scratch->decode_partials[blockIdx.x % kDecodeSlots];
  if (lane_id() == 3) line = layer.scratch->decode_partials[kDecodeSlots - 1];
  asm volatile("{.reg .b32 unused; ld.volatile.global.u32 unused, [%0];}" ::"l"(line));
}

// A row of a tile: tokens by the query heads of one KV head.
struct Query {
  int token, head;
  bool live;

  DEVICE Query(const Layer& layer, const Tile& tile, int kv_head, int row)
      : token(kJoinsTiles && tile.prefix >= 0 ? layer.member(tile, row / kGroup).token : tile.token + row / kGroup),
        head(kv_head * kGroup + row % kGroup),
        live(row / kGroup < tile.count && token < layer.tokens && (kHeads % kKvHeads == 0 || head < kHeads)) {}

  DEVICE const short* q(const Layer& layer) const {
    return layer.q + token * layer.q_token_stride + head * layer.q_head_stride;
  }
  DEVICE const short* q_rope(const Layer& layer) const {
    return layer.q_rope + token * layer.q_rope_token_stride + head * layer.q_rope_head_stride;
  }
  DEVICE short* out(const Layer& layer) const {
    return layer.out + token * layer.out_token_stride + head * layer.out_head_stride;
  }
  DEVICE Row bounds(const Layer& layer) const { return live ? layer.rows[token] : Row{}; }
};
