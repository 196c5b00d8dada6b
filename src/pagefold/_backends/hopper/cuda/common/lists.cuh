// Chosen blocks, as plan/lists.cu writes them for one call. The keys that a tile's tokens have chosen for one KV head
// are laid end to end, in units of kListUnit keys that share a page, and the tile's ranges number them in that order.
// Such a `Tile` has its list in `start`, its KV head in `prefix`, and in `source` a bit for each token with a bad id.
// A call in which no tokens share a list runs as decode stripes, and any other as prefill jobs.
#pragma once

#include "common/records.cuh"

struct alignas(8) Unit {
  u32 slot;    // of the first key, counted through all pages
  u32 needed;  // a bit for each key that some token sees
};

template <bool kWide>
struct ColumnBits {
  using Word = u32;
};
template <>
struct ColumnBits<false> {
  using Word = unsigned short;
};

struct ListedBlock {
  Unit units[kPrefillKeys / kListUnit];
  // What `hide_columns` takes, for the four threads of a token's rows. Not written where all tokens see all keys.
  ColumnBits<(kPrefillKeys > 64)>::Word columns[kListTokens][4];
};

static_assert(sizeof(ListedBlock) == kPrefillKeys / 8 * (64 / kListUnit + kListTokens));  // as in lists.py

DEVICE const ListedBlock* list_of(const Tile& tile) { return reinterpret_cast<const ListedBlock*>(tile.start); }
DEVICE const Unit* unit_of(const Tile& tile, u32 first, u32 offset) {  // of a key, in a block that begins at `first`
  return list_of(tile)[first / kPrefillKeys + offset / kPrefillKeys].units + offset % kPrefillKeys / kListUnit;
}
// The jobs' tiles lie in any order. Those of single tokens follow again, in theirs.
DEVICE Tile* single_tile(Workspace& work, int tokens, int token, int head) {
  return work.tiles() + (tokens + token) * kKvHeads + head;
}
DEVICE bool has_bad_id(const Tile& tile, int token) { return __funnelshift_rc(tile.source, 0, token) & 1; }

// Lists come from L2, since the kernel that wrote them ran beside this one. No branch, as in `load_4_if`.
DEVICE Unit load_unit_if(const Unit* source, bool wanted) {
  Unit unit{};
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted ld.global.cg.v2.u32 {%0, %1}, [%2];}"
               : "+r"(unit.slot), "+r"(unit.needed)
               : "l"(source), "r"(int{wanted}));
  return unit;
}
