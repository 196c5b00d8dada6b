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
  int64_t place = tile.first_row / group, member = tile.first_row % group;
  for (int row = 0; row < count; ++row) {
    visit(Query{token_at(tile, place), first_head + member});
    if (row + 1 < tile.rows && ++member == group) member = 0, ++place;
  }
}

PAGEFOLD_INLINE const Row* first_token_of(const Attention& call, const Tile& tile) {
  return call.reads.rows + token_at(tile, tile.first_row / call.group());
}

// A token's bit among the `choosers` of a tile's keys.
PAGEFOLD_INLINE int32_t chooser_bit(const Attention& call, const Tile& tile, int64_t token) {
  return int32_t(1u << (token - tile.first_row / call.group()) % kMaxChoosers);
}

// How the places of a block follow its keys. With `streams`, every 32 keys form four streams, and places take one from
// each in turn. Measured on Zen 5: 12% faster to read than one stream, and faster than two or eight.
enum class Order { keys, streams };

// By place, where K and V are at the tile's first KV head.
template <int Capacity>
struct Addresses {
  const std::byte* k[Capacity];
  const std::byte* v[Capacity];
};

// The float token scales of one side at one KV head, by place. False if the side has none.
struct TokenScales {
  const std::byte* const* rows;
  int64_t offset;

  PAGEFOLD_INLINE static TokenScales of(const Side& side, const std::byte* const* rows, int kv_head) {
    return {side.has_float_scales() ? rows : nullptr, kv_head * side.token_scales.step(2)};
  }

  PAGEFOLD_INLINE explicit operator bool() const { return rows; }
  PAGEFOLD_INLINE float operator[](int place) const { return read<float>(rows[place] + offset); }
};

// The keys of a tile between two multiples of `size`, so that sums do not depend on how the batch was cut into tiles.
// A kernel takes them by `place`. Keys outside `keys` or in `gap` get a seen row, so that a kernel may round its loops
// up, hide their scores, and still read nothing that is unseen. If keys are `chosen`, these are their numbers in the
// tile, and `chosen_keys` has those in the request.
template <int Capacity>
struct Block : Addresses<Capacity> {
  using Rows = Addresses<Capacity>;
  static constexpr int kCapacity = Capacity;

  Order order;
  int size;
  int32_t base;  // the multiple of `size`
  Range keys;    // empty past the tile's last block
  Range gap;     // among `keys`, between the tile's two ranges. No row sees it
  Rows scales;   // of the token scales, if the cache has any
  Range loaded;  // the request's keys from the block's first to its last

  bool chosen, chosen_by_all;
  int32_t chosen_keys[Capacity];     // by place, and -1 outside `keys`
  std::uint32_t choosers[Capacity];  // likewise, as in `Stretch`

  // `kv_head` is of the tile's.
  TokenScales k_scales(const Pool& pool, int kv_head) const { return TokenScales::of(pool.keys(), scales.k, kv_head); }
  TokenScales v_scales(const Pool& pool, int kv_head) const {
    return TokenScales::of(pool.values(), scales.v, kv_head);
  }

  unsigned place_of(unsigned offset) const {
    return order == Order::keys ? offset : (offset & ~31u) + offset % 8 * 4 + offset % 32 / 8;
  }

  // Of one place, or a vector of them.
  template <class Unsigned>
  Unsigned number_at(Unsigned place) const {
    return unsigned(base) + (order == Order::keys ? place : (place & ~31u) + place % 4 * 8 + place % 32 / 4);
  }

  // The request's keys at a vector of places.
  Ints keys_from(int place) const {
    return chosen ? read<Ints>(chosen_keys + place) : Ints(number_at(Words(lane_numbers() + place)));
  }

  // Those of `keys` that are plain for rows whose plain keys in the request are these.
  Range plain_among(Range plain) const {
    if (!chosen) return keys.within(plain);
    return chosen_by_all && loaded.within(plain).size() == loaded.size() ? keys : Range{};
  }

  // Takes the range of the tile's first block that has keys at or past `from`, and says whether there is one.
  bool begin_at(const Tile& tile, int32_t from) {
    Range sinks = tile.ranges[0].within({from, kMaxLength}), rest = tile.ranges[1].within({from, kMaxLength});
    base = (sinks.empty() ? rest : sinks).begin / size * size;
    sinks = sinks.within({base, base + size}), rest = rest.within({base, base + size});
    keys = loaded = sinks.joined(rest);
    gap = sinks.empty() || rest.empty() ? Range{keys.end, keys.end} : Range{sinks.end, rest.begin};
    return !keys.empty();
  }

  void find_pages(const Pool& pool, const Reads& reads, const Tile& tile, const Row& token) {
    const auto find = [&](Rows& rows, const View<4>& k, const View<4>& v) PAGEFOLD_INLINE_LAMBDA {
      find_pages(rows, {keys.begin, gap.begin}, keys.begin, k, v, pool.extent.page_size, reads, tile, token);
      if (gap.end == keys.end) return;
      repeat(rows, gap.begin - 1, gap);
      find_pages(rows, {gap.end, keys.end}, gap.end, k, v, pool.extent.page_size, reads, tile, token);
    };
    find(*this, pool.k, pool.v);
    if (pool.has_token_scales()) find(scales, pool.k_token_scales, pool.v_token_scales);
  }

  // Likewise for the next keys of the walk.
  [[gnu::noinline]] void find_chosen(const Pool& pool, const Reads& reads, const Tile& tile, const Row& token,
                                     ChosenKeys& walk) {
    for (int place = 0; place < size; ++place) chosen_keys[place] = -1, choosers[place] = 0;
    loaded = {}, chosen_by_all = true;
    for (Range own{keys.begin, keys.begin}; own.end < keys.end;) {
      const Stretch stretch = walk.take(keys.end - own.end);
      own = {own.end, own.end + stretch.keys.size()};
      const auto find = [&](Rows& rows, const View<4>& k, const View<4>& v) PAGEFOLD_INLINE_LAMBDA {
        find_pages(rows, own, stretch.keys.begin, k, v, pool.extent.page_size, reads, tile, token);
      };
      find(*this, pool.k, pool.v);
      if (pool.has_token_scales()) find(scales, pool.k_token_scales, pool.v_token_scales);
      for (int i = 0; i < own.size(); ++i) {
        const unsigned place = place_of(own.begin + i - base);
        chosen_keys[place] = stretch.keys.begin + i, choosers[place] = stretch.choosers;
      }
      loaded = loaded.joined(stretch.keys);
      chosen_by_all &= stretch.choosers == ~0u >> (kMaxChoosers - walk.tokens);
    }
  }

  // `rows` is the block itself, or its `scales`.
  void pad(Rows& rows) const {
    repeat(rows, keys.begin, {base, keys.begin});
    repeat(rows, keys.end - 1, {keys.end, base + size});
  }

  void set(Rows& rows, int offset, const std::byte* key, const std::byte* value) const {
    const unsigned place = place_of(offset);
    rows.k[place] = key, rows.v[place] = value;
  }

 private:
  void repeat(Rows& rows, int32_t key, Range others) const {
    const unsigned place = place_of(key - base);
    for (int32_t other = others.begin; other < others.end; ++other) {
      set(rows, other - base, rows.k[place], rows.v[place]);
    }
  }

  // `range` gets the request's keys from `first_key` on.
  void find_pages(Rows& rows, Range range, int32_t first_key, const View<4>& k, const View<4>& v, int64_t page_size,
                  const Reads& reads, const Tile& tile, const Row& token) const {
    const View<2>& table = reads.page_table;
    const int first = range.begin - base, end = range.end - base;
    const int64_t key = int64_t{token.key_offset} + first_key, k_step = k.step(1), v_step = v.step(1);
    int offset = first;
    for (int64_t column = key / page_size, slot = key % page_size; offset < end; ++column, slot = 0) {
      const int64_t page = table ? table.integer(token.request, column) : 0;
      const std::byte* const page_k = k.address(page, slot, tile.first_kv_head);
      const std::byte* const page_v = v.address(page, slot, tile.first_kv_head);
      for (int64_t i = 0, count = min<int64_t>(end - offset, page_size - slot); i < count; ++i) {
        set(rows, offset++, page_k + i * k_step, page_v + i * v_step);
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
