// Brings a tile its blocks of keys: a request's, or those that its tokens chose or selected; as they are or staged.
// A staged block is decoded into scratch memory, so that the kernels' loops need no version for each packed format.
#pragma once

#include "decode.h"
#include "selected.h"
#include "tile.h"

namespace pagefold::PAGEFOLD_ISA {

// The narrow kernel widens NVFP4 itself. The wide ones get such a side in bf16, and have one KV head in a tile.
PAGEFOLD_INLINE bool stages_nvfp4(const Pool& pool, const Tile& tile) { return tile.wide && pool.has_nvfp4(); }

// Of one staged key, over the tile's KV heads. An odd number of cache lines, so that a column spreads over all of L1.
PAGEFOLD_INLINE int64_t staged_bytes(const Pool& pool, const Tile& tile) {
  const int64_t vectors = nvfp4_vectors(pool.key_dim) + nvfp4_vectors(pool.value_dim);
  const int64_t bytes = pool.has_nvfp4() ? vectors * int{sizeof(Floats)} : tile.kv_heads * pool.k.step(2);
  return round_up<int64_t>(bytes, 2 * kCacheLine) + kCacheLine;
}

// Decodes the key at a block's `place`, which is of `from`, into the layout of `to`.
template <class To, class KeyBlock>
void stage(const Pool& from, const KeyBlock& block, unsigned place, const Pool& to, const Tile& tile,
           std::byte* target) {
  const std::byte *const k = block.k[place], *const v = block.v[place];
  const int key_dim = int(to.key_dim), value_dim = int(to.value_dim);
  if (is_packed(from.k_dtype)) {
    with_packed_format(from.k_dtype, []<class Packed>() { return decode_token<Packed, To>; })(k, v, target);
    if (!to.latent) __builtin_memcpy(target + key_dim * kItemSize<To>, target, value_dim * kItemSize<To>);
    return;
  }
  for (int head = 0; head < tile.kv_heads; ++head, target += to.k.step(2)) {
    const auto decode = [&](const Side& side, const std::byte* codes, const std::byte* const* scales, int column) {
      const std::byte* const own = side.token_scales ? scales[place] + head * side.token_scales.step(2) : nullptr;
      std::byte* const row = target + column * kItemSize<To>;
      decode_head<To>(side, tile.first_kv_head + head, codes + head * side.codes.step(2), own, row);
    };
    decode(from.keys(), k, block.scales.k, 0);
    if (!to.latent) decode(from.values(), v, block.scales.v, key_dim);
  }
}

template <class KeyBlock>
class Feed {
 public:
  Feed(const Attention& call, const Task& task) : call_(call), task_(task), token_(*first_token_of(call, task.tile)) {}

  // Makes `block` the tile's first that has keys at or past `from`, which never falls. `buffer` is 0 or 1.
  [[gnu::noinline]] void locate(KeyBlock& block, int32_t from, int buffer) {
    if (!block.begin_at(task_.tile, from)) return;
    const Pool* owners[KeyBlock::kCapacity];  // by key, from the block's base
    if (call_.selects) {
      find_selected(block, owners);
    } else {
      const Pool& pool = call_.staged ? call_.sources->pool : call_.pool;
      block.chosen ? block.find_chosen(pool, call_.reads, task_.tile, token_, *task_.chosen)
                   : block.find_pages(pool, call_.reads, task_.tile, token_);
      if (call_.staged) fill(owners, block.size, &pool);
    }
    if (call_.staged) stage_block(block, owners, buffer);
    if (call_.pool.has_token_scales()) take_scales(block, buffer);
    block.pad(block);
  }

 private:
  void find_selected(KeyBlock& block, const Pool** owners) {
    SelectedKeys& selected = *task_.selected;
    while (selected.found < block.keys.end) {
      const int64_t slot = selected.take();
      if (slot < 0) continue;
      const Pool& pool = selected.source->pool;
      const int64_t page = slot / pool.extent.page_size, offset = slot % pool.extent.page_size;
      const int head = task_.tile.first_kv_head, index = selected.found - 1 - block.base;
      const auto set = [&](auto& rows, const View<4>& k, const View<4>& v) PAGEFOLD_INLINE_LAMBDA {
        block.set(rows, index, k.address(page, offset, head), v.address(page, offset, head));
      };
      set(block, pool.k, pool.v);
      if (pool.has_token_scales()) set(block.scales, pool.k_token_scales, pool.v_token_scales);
      owners[index] = &pool;
    }
  }

  void stage_block(KeyBlock& block, const Pool* const* owners, int buffer) const {
    constexpr int kAhead = 4;  // keys
    const Pool& staged = call_.pool;
    const auto stage_key = staged.k_dtype == Dtype::bf16 ? stage<Bf16, KeyBlock> : stage<Fp32, KeyBlock>;
    const int64_t bytes = staged_bytes(staged, task_.tile);
    const int first = block.keys.begin - block.base, end = block.keys.end - block.base;
    for (int index = first - kAhead; index < end; ++index) {
      if (const int later = index + kAhead; later < end) {
        const Pool& pool = *owners[later];
        const int key_bytes = is_packed(pool.k_dtype) ? int(pool.k.step(2)) : pool.keys().row_bytes();
        prefetch<kIntoL1>(block.k[block.place_of(later)], key_bytes);
        prefetch<kIntoL1>(block.v[block.place_of(later)]);
      }
      if (index < first) continue;
      std::byte* const row = task_.staging + (buffer * block.size + index) * bytes;
      stage_key(*owners[index], block, block.place_of(index), staged, task_.tile, row);
      block.set(block, index, row, staged.latent ? row : row + staged.key_dim * staged.k.item_size);
    }
  }

  [[gnu::noinline]] void take_scales(KeyBlock& block, int buffer) const {
    const Pool& pool = call_.pool;
    block.pad(block.scales);
    prefetch_scales(block, pool.k_token_scales, block.scales.k);
    prefetch_scales(block, pool.v_token_scales, block.scales.v);
    if (!stages_nvfp4(pool, task_.tile)) return;
    const int64_t bytes = staged_bytes(pool, task_.tile);
    const int first = block.keys.begin - block.base, end = block.keys.end - block.base;
    const auto stage_side = [&](const Side& side, const std::byte** rows, const std::byte* const* scales, int64_t at) {
      if (side.dtype != Dtype::nvfp4) return;
      for (int index = first; index < end; ++index) prefetch<kIntoL1>(rows[block.place_of(index)], side.row_bytes());
      for (int index = first; index < end; ++index) {
        const unsigned place = block.place_of(index);
        std::byte* const row = task_.staging + (buffer * block.size + index) * bytes + at * sizeof(Floats);
        nvfp4_to_bf16(rows[place], scales[place], side.dim, reinterpret_cast<Floats*>(row));
        rows[place] = row;
      }
    };
    stage_side(pool.keys(), block.k, block.scales.k, 0);
    stage_side(pool.values(), block.v, block.scales.v, nvfp4_vectors(pool.key_dim));
  }

  // They are few, and are wanted a block later.
  void prefetch_scales(const KeyBlock& block, const View<4>& scales, const std::byte* const* rows) const {
    if (!scales) return;
    const int64_t step = max<int64_t>(scales.step(2), kCacheLine), last = (task_.tile.kv_heads - 1) * scales.step(2);
    for (int64_t offset = 0; offset <= last; offset += step) {
      for (int place = 0; place < block.size; ++place) prefetch<kIntoL2>(rows[place] + offset);
    }
  }

  const Attention& call_;
  const Task& task_;
  const Row& token_;
};

// Calls `visit(block, next)` for each of a task's blocks of `size` keys. `next` is there to be prefetched.
template <class KeyBlock, class Visit>
PAGEFOLD_INLINE void for_each_block(const Attention& call, const Task& task, Order order, int size, Visit visit) {
  Feed<KeyBlock> feed(call, task);
  KeyBlock blocks[2];
  blocks[0].order = blocks[1].order = order;
  blocks[0].size = blocks[1].size = size;
  blocks[0].chosen = blocks[1].chosen = task.chosen;
  feed.locate(blocks[0], 0, 0);
  for (int now = 0; !blocks[now].keys.empty(); now ^= 1) {
    feed.locate(blocks[now ^ 1], blocks[now].keys.end, now ^ 1);
    visit(blocks[now], blocks[now ^ 1]);
  }
}

}  // namespace pagefold::PAGEFOLD_ISA
