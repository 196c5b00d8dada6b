// Brings a tile its blocks of keys: from a request's pages or a token's selections, and as they are or staged.
// A staged block is decoded into scratch memory, so that the kernels' loops need no version for each packed format.
#pragma once

#include "packed.h"
#include "selected.h"
#include "tile.h"

namespace pagefold::PAGEFOLD_ISA {

// Of one staged key, over the tile's KV heads. An odd number of cache lines, so that a column spreads over all of L1.
PAGEFOLD_INLINE int64_t staged_bytes(const Pool& staged, const Tile& tile) {
  return round_up<int64_t>(tile.kv_heads * staged.k.strides[2] * staged.k.item_size, 2 * kCacheLine) + kCacheLine;
}

template <class From, class To>
void convert(const std::byte* source, std::byte* target, int columns, float scale) {
  for_each_chunk(columns, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
    store<To>(target, column, left, load<From>(source, column, left) * From::kUnit * scale);
  });
}

// Decodes a key of `from`, whose rows at the tile's first KV head are `k` and `v`, into the layout of `to`.
template <class To>
void stage(const Pool& from, const std::byte* k, const std::byte* v, const Pool& to, const Tile& tile,
           std::byte* target) {
  const int key_dim = int(to.key_dim), value_dim = int(to.value_dim);
  if (is_packed(from.dtype)) {
    with_packed_format(from.dtype, []<class Packed>() { return decode_token<Packed, To>; })(k, v, target);
    if (!to.latent) __builtin_memcpy(target + key_dim * kItemSize<To>, target, value_dim * kItemSize<To>);
    return;
  }
  const auto convert_row = with_cache_format(from.dtype, []<class From>() { return convert<From, To>; });
  for (int head = 0; head < tile.kv_heads; ++head, target += to.k.strides[2] * kItemSize<To>) {
    const int kv_head = tile.first_kv_head + head;
    convert_row(k + head * from.k.strides[2] * from.k.item_size, target, key_dim, scale_of(from.k_scale, kv_head));
    if (to.latent) continue;
    const std::byte* const value = v + head * from.v.strides[2] * from.v.item_size;
    convert_row(value, target + key_dim * kItemSize<To>, value_dim, scale_of(from.v_scale, kv_head));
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
      block.find_pages(pool, call_.reads, task_.tile, token_);
      if (call_.staged) fill(owners, block.size, &pool);
    }
    if (call_.staged) stage_block(block, owners, buffer);
    block.pad();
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
      block.set(index, pool.k.address(page, offset, head), pool.v.address(page, offset, head));
      owners[index] = &pool;
    }
  }

  void stage_block(KeyBlock& block, const Pool* const* owners, int buffer) const {
    constexpr int kAhead = 4;  // keys
    const Pool& staged = call_.pool;
    const auto stage_key = staged.dtype == Dtype::bf16 ? stage<Bf16> : stage<Fp32>;
    const int64_t bytes = staged_bytes(staged, task_.tile);
    const int first = block.keys.begin - block.base, end = block.keys.end - block.base;
    for (int index = first - kAhead; index < end; ++index) {
      if (const int later = index + kAhead; later < end) {
        const Pool& pool = *owners[later];
        const int64_t items = is_packed(pool.dtype) ? pool.k.strides[2] : pool.key_dim;
        prefetch<kIntoL1>(block.k[block.place_of(later)], int(items * pool.k.item_size));
        prefetch<kIntoL1>(block.v[block.place_of(later)]);
      }
      if (index < first) continue;
      std::byte* const row = task_.staging + (buffer * block.size + index) * bytes;
      const unsigned place = block.place_of(index);
      stage_key(*owners[index], block.k[place], block.v[place], staged, task_.tile, row);
      block.set(index, row, staged.latent ? row : row + staged.key_dim * staged.k.item_size);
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
  feed.locate(blocks[0], 0, 0);
  for (int now = 0; !blocks[now].keys.empty(); now ^= 1) {
    feed.locate(blocks[now ^ 1], blocks[now].keys.end, now ^ 1);
    visit(blocks[now], blocks[now ^ 1]);
  }
}

}  // namespace pagefold::PAGEFOLD_ISA
