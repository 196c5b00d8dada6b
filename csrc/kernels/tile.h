// Where a tile's queries, keys and scratch memory are.
#pragma once

#include "scratch.h"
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

// How the places of a block follow its keys. With `streams`, every 32 keys form four streams, and places take one from
// each in turn. Measured on Zen 5: 12% faster to read than one stream, and faster than two or eight.
enum class Order { keys, streams };

// The keys of a tile between two multiples of `size`, so that sums do not depend on how the batch was cut into tiles.
// A kernel takes them by `place`.
template <int Capacity>
struct Block {
  static constexpr int kCapacity = Capacity;

  Order order;
  int size;
  int32_t base;  // the multiple of `size`
  Range keys;    // empty past the tile's last block
  Range gap;     // among `keys`, between the tile's two ranges. No row sees it
  // By place, rows at the tile's first KV head. Keys outside `keys` or in `gap` get a seen row, so that a kernel may
  // round its loops up, hide their scores, and still read nothing that is unseen.
  const std::byte* k[Capacity];
  const std::byte* v[Capacity];

  unsigned place_of(unsigned offset) const {
    return order == Order::keys ? offset : (offset & ~31u) + offset % 8 * 4 + offset % 32 / 8;
  }

  // Of one place, or a vector of them.
  template <class Unsigned>
  Unsigned key_at(Unsigned place) const {
    return unsigned(base) + (order == Order::keys ? place : (place & ~31u) + place % 4 * 8 + place % 32 / 4);
  }

  // Takes the range of the tile's first block that has keys at or past `from`, and says whether there is one.
  bool begin_at(const Tile& tile, int32_t from) {
    Range sinks = tile.ranges[0].within({from, kMaxLength}), rest = tile.ranges[1].within({from, kMaxLength});
    base = (sinks.empty() ? rest : sinks).begin / size * size;
    sinks = sinks.within({base, base + size}), rest = rest.within({base, base + size});
    keys = sinks.joined(rest);
    gap = sinks.empty() || rest.empty() ? Range{keys.end, keys.end} : Range{sinks.end, rest.begin};
    return !keys.empty();
  }

  void find_pages(const Pool& pool, const Reads& reads, const Tile& tile, const Row& token) {
    find_pages({keys.begin, gap.begin}, pool, reads, tile, token);
    if (gap.end == keys.end) return;
    repeat(gap.begin - 1, gap);
    find_pages({gap.end, keys.end}, pool, reads, tile, token);
  }

  void pad() {
    repeat(keys.begin, {base, keys.begin});
    repeat(keys.end - 1, {keys.end, base + size});
  }

  void set(int offset, const std::byte* key, const std::byte* value) {
    const unsigned place = place_of(offset);
    k[place] = key, v[place] = value;
  }

 private:
  void repeat(int32_t key, Range others) {
    const unsigned place = place_of(key - base);
    for (int32_t other = others.begin; other < others.end; ++other) set(other - base, k[place], v[place]);
  }

  void find_pages(Range range, const Pool& pool, const Reads& reads, const Tile& tile, const Row& token) {
    const View<2>& table = reads.page_table;
    const int first = range.begin - base, end = range.end - base;
    const int64_t key = int64_t{token.key_offset} + range.begin, page_size = pool.extent.page_size;
    const int64_t k_step = pool.k.strides[1] * pool.k.item_size, v_step = pool.v.strides[1] * pool.v.item_size;
    int offset = first;
    for (int64_t column = key / page_size, slot = key % page_size; offset < end; ++column, slot = 0) {
      const int64_t page = table ? table.integer(token.request, column) : 0;
      const std::byte* const page_k = pool.k.address(page, slot, tile.first_kv_head);
      const std::byte* const page_v = pool.v.address(page, slot, tile.first_kv_head);
      for (int64_t i = 0, count = min<int64_t>(end - offset, page_size - slot); i < count; ++i) {
        set(offset++, page_k + i * k_step, page_v + i * v_step);
      }
    }
  }
};

// Hands out a worker's scratch memory. Without any, it only counts.
class Arena {
 public:
  explicit Arena(std::byte* memory) : memory_(memory) {}

  template <class T>
  T* take(std::size_t count) {
    T* const items = memory_ ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    const std::size_t room = round_up(count * sizeof(T), kScratchAlignment) + kScratchGap;
    if (items) open_scratch(items, count * sizeof(T), room);
    used_ += room;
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
