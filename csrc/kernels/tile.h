// Where a tile's queries, keys and scratch memory are.
#pragma once

#include "vector.h"

namespace pagefold::PAGEFOLD_ISA {

struct Query {
  int64_t token, head;
};

// Calls `visit(query)` for `count` rows of a tile, at its `kv_head`-th KV head. Rows past its end repeat the last.
template <class Visit>
PAGEFOLD_INLINE void for_each_query(const Attention& call, const Tile& tile, int kv_head, int count, Visit visit) {
  const int64_t group = call.group(), first_head = (tile.first_kv_head + kv_head) * group;
  int64_t token = tile.first_row / group, member = tile.first_row % group;
  for (int row = 0; row < count; ++row) {
    visit(Query{token, first_head + member});
    if (row + 1 < tile.rows && ++member == group) member = 0, ++token;
  }
}

PAGEFOLD_INLINE const Row* first_token_of(const Attention& call, const Tile& tile) {
  return call.reads.rows + tile.first_row / call.group();
}

// The keys of a tile between two multiples of `Size`, so that sums do not depend on how the batch was cut into tiles.
template <int Size>
struct Block {
  int32_t base;  // key `base + i` has the place `i`
  Range keys;    // empty past the tile's last block
  // Rows at the tile's first KV head. Places outside `keys` repeat the nearest row inside, so that a kernel may round
  // its loops up, hide their scores, and still read nothing that is unseen.
  const std::byte* k[Size];
  const std::byte* v[Size];

  // The places of `part`, rounded outwards to multiples of `step`.
  Range places(Range part, int step) const {
    return {(part.begin - base) / step * step, round_up(part.end - base, step)};
  }
};

// Calls `visit(block, next)` for each of a tile's blocks. `next` is there to be prefetched.
template <int Size, class Visit>
PAGEFOLD_INLINE void for_each_block(const Attention& call, const Tile& tile, Visit visit) {
  const Pool& pool = call.pool;
  const Row& row = *first_token_of(call, tile);
  const View<2>& table = call.reads.page_table;

  const auto locate = [&](Block<Size>& block, int32_t from) {
    const Range later{from, kMaxLength};
    Range keys = tile.ranges[0].within(later);
    if (keys.empty()) keys = tile.ranges[1].within(later);
    block.base = keys.begin / Size * Size;
    block.keys = keys.within({block.base, block.base + Size});
    if (keys.empty()) return;

    const int first = block.keys.begin - block.base, end = block.keys.end - block.base;
    const int64_t key = int64_t{row.key_offset} + block.keys.begin, page_size = pool.extent.page_size;
    const int64_t k_step = pool.k.strides[1] * pool.k.item_size, v_step = pool.v.strides[1] * pool.v.item_size;
    int place = first;
    for (int64_t column = key / page_size, slot = key % page_size; place < end; ++column, slot = 0) {
      const int64_t page = table ? table.integer(row.request, column) : 0;
      const std::byte* k = pool.k.address(page, slot, tile.first_kv_head);
      const std::byte* v = pool.v.address(page, slot, tile.first_kv_head);
      const int count = int(min<int64_t>(end - place, page_size - slot));
      for (int i = 0; i < count; ++i) block.k[place + i] = k + i * k_step, block.v[place + i] = v + i * v_step;
      place += count;
    }
    for (int i = 0; i < first; ++i) block.k[i] = block.k[first], block.v[i] = block.v[first];
    for (int i = end; i < Size; ++i) block.k[i] = block.k[end - 1], block.v[i] = block.v[end - 1];
  };

  Block<Size> blocks[2];
  locate(blocks[0], 0);
  for (int now = 0; !blocks[now].keys.empty(); now ^= 1) {
    locate(blocks[now ^ 1], blocks[now].keys.end);
    visit(blocks[now], blocks[now ^ 1]);
  }
}

// Hands out a worker's scratch memory. Without any, it only counts.
class Arena {
 public:
  explicit Arena(std::byte* memory) : memory_(memory) {}

  template <class T>
  T* take(std::size_t count) {
    T* const items = memory_ ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    used_ += round_up(count * sizeof(T), kScratchAlignment);
    return items;
  }

  std::size_t used() const { return used_; }

 private:
  std::byte* memory_;
  std::size_t used_ = 0;
};

template <class T>
PAGEFOLD_INLINE void fill(T* items, int64_t count, T value) {
  for (int64_t i = 0; i < count; ++i) items[i] = value;
}

}  // namespace pagefold::PAGEFOLD_ISA
