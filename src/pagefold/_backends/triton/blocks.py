"""The iterator of chosen keys: a tile's union (see `unions`), `S.keys` ranks to a trip, whatever the blocks' size.

A `walk` is a route, the paging as `ranges` has it, the mask, and what positions need. A route is the union's entries,
two ranges of trips, and the rank at which they end.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import main_loop, ranges, visibility
from pagefold._backends.triton.records import CHOICE, MAX_LENGTH, ROW, field

# Of a load for each key, of which all but the first are idle. The compiler repeats a load of fewer elements than
# threads in each layout that needs it, where a thread has 16 keys.
_COLUMNS = tl.constexpr(8)


@triton.jit
def sweep(state: tl.tuple, operands: tl.tuple, walk: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    return main_loop.sweep(state, operands, ranges.trips_of(walk[0][1]), walk, find, place, positions, hide, S, True)


@triton.jit
def routes_of(choice: tl.tensor, entries: tl.tensor, trips: tl.tuple, ranks: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """For a range of `trips`, and of `ranks` in them: the inner route, which needs no bounds, and that of the rest."""
    begin, end = trips
    inner_begin, inner_end = end, end
    if S.unmasked_inner:
        inner_begin = tl.cdiv(tl.maximum(field(choice, CHOICE.INNER_BEGIN), ranks[0]), S.keys)
        inner_end = tl.minimum(field(choice, CHOICE.INNER_END), ranks[1]) // S.keys
        inner_begin = tl.minimum(tl.maximum(inner_begin, begin), end)
        inner_end = tl.minimum(tl.maximum(inner_end, inner_begin), end)
    inner, edges = (inner_begin, inner_end, inner_end, inner_end), (begin, inner_begin, inner_end, end)
    return (entries, inner, ranks[1]), (entries, edges, ranks[1])


@triton.jit
def load_bounds(
    rows: tl.tensor, choice: tl.tensor, token: tl.tensor, count: tl.tensor, keys: tl.tuple, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Of a tile's `count` tokens, as columns or for one as scalars: what they see of a range of `keys`, and tails."""
    slot = count * 0 if S.tile_tokens == 1 else tl.arange(0, triton.next_power_of_2(S.tile_tokens))[:, None]
    row, member = rows + (token + slot) * ROW.WIDTH, slot < count
    lo, hi, sink_lo, sink_hi, tree_start, tree = visibility.load_bounds(row, member)
    tail = tl.load(choice + slot * CHOICE.WIDTH + CHOICE.TAIL, mask=member, other=0).to(tl.int32)
    tree = tl.load(choice + slot * CHOICE.WIDTH + CHOICE.TREE, mask=member & (tree_start < MAX_LENGTH), other=0)
    lo, hi = tl.maximum(lo, keys[0]), tl.minimum(hi, keys[1])
    sink_lo, sink_hi = tl.maximum(sink_lo, keys[0]), tl.minimum(sink_hi, keys[1])
    return (lo, hi, sink_lo, sink_hi, tree_start, tree), (slot, tail, tl.load(row + ROW.POSITION, mask=member, other=0))


@triton.jit
def _ranks(trip: tl.tensor, route: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A trip's ranks, or just the first if a block holds whole trips; their entries' indices; and which are taken."""
    _, trips, end = route
    number = trips[0] + trip
    number += tl.where(number < trips[1], 0, trips[2] - trips[1])
    rank = number * S.keys
    if S.block_size % S.keys:
        rank += tl.arange(0, S.keys)
    return rank, (rank.to(tl.uint32) // S.block_size).to(tl.int32), rank < tl.where(number < trips[3], end, 0)


@triton.jit
def _load_entries(trip: tl.tensor, route: tl.tuple, S: tl.constexpr) -> tl.tensor:
    _, index, taken = _ranks(trip, route, S)
    if S.block_size % S.keys:
        column = tl.arange(0, _COLUMNS)[None, :]
        entries = tl.load(route[0] + index[:, None] + column, mask=taken[:, None] & (column == 0), other=0)
    else:
        entries = tl.load(route[0] + index, mask=taken, other=0)
    return entries


@triton.jit
def _listed(trip: tl.tensor, route: tl.tuple, entries: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The key of each of `_ranks`, and a bit for each token that lists it."""
    rank, index, taken = _ranks(trip, route, S)
    entry = tl.sum(entries, 1) if S.block_size % S.keys else entries
    return tl.where(taken, rank + ((entry >> 32).to(tl.int32) - index) * S.block_size, MAX_LENGTH), entry.to(tl.int32)


@triton.jit
def _entries(trip: tl.tensor, route: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return _listed(trip, route, _load_entries(trip, route, S), S)


@triton.jit
def _spread(key: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return key if S.block_size % S.keys else key + tl.arange(0, S.keys)


@triton.jit
def keys_at(trip: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """At least MAX_LENGTH where there is none."""
    return _spread(_entries(trip, walk[0], S)[0], S)


@triton.jit
def _viewers(key: tl.tensor, listers: tl.tensor, bounds: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """`[keys]`: a bit for each token that sees the key."""
    slot, tail, position = bounds[1]
    if S.tile_tokens > 1:
        key, listers = key[None, :], listers[None, :] if S.block_size % S.keys else listers
    chosen = ((listers >> slot) & 1 != 0) | ((tail <= key) & (key <= position)) | (key >= bounds[0][4])
    bits = (chosen & visibility.sees(key, bounds[0])).to(tl.int32) << slot
    return bits if S.tile_tokens == 1 else tl.sum(bits, 0)


@triton.jit
def find(trip: tl.tensor, last: tl.tuple, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tuple:
    """Keys, their pages or -1, and the next trip's entries, so that no load waits for another."""
    route, paging, mask, _ = walk
    key, listers = _listed(trip, route, _load_entries(trip, route, S) if last is None else last[2], S)
    if mask[1] is not None:  # only keys that some token sees may be read
        key = _spread(key, S)
        needed = _viewers(key, listers, mask[1], S) != 0
    else:
        key = _spread(key, S) if S.page_size % S.keys or S.block_size % S.keys else key
        needed = key < MAX_LENGTH
    if S.block_size % S.keys:
        column = tl.arange(0, _COLUMNS)[None, :]
        page = ranges.page_of(key[:, None] + column, needed[:, None] & (column == 0), paging, S)
    else:
        page = ranges.page_of(key, needed, paging, S)
    return key, page, _load_entries(trip + 1, route, S)


@triton.jit
def place(trip: tl.tensor, found: tl.tuple, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tuple:
    key, page = found[0], tl.max(found[1], 1) if S.block_size % S.keys else found[1]
    if len(key.shape) == 0:  # one page holds them all
        key, page = key + tl.arange(0, S.keys), tl.broadcast_to(page, [S.keys])
    return ranges.place_of(key, page, walk[1], S)


@triton.jit
def positions(trip: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tuple[tl.tensor, ...]:
    position, drafts = walk[3]
    key = keys_at(trip, walk, S, MASKED)
    return position, key if walk[2][1] is None else visibility.position_of(key, drafts)


@triton.jit
def hide(scores: tl.tensor, trip: tl.tensor, readable: tl.tensor, walk: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The mask is each row's bit, and the result of `load_bounds`, or None where a token sees all that it lists."""
    own, bounds = walk[2]
    if not S.shares_rows or walk[1][2] >= 0:  # always, but the main loop asks for a branch there
        if S.tile_tokens == 1:
            seen = readable[None, :]
        else:
            key, viewers = _entries(trip, walk[0], S)
            if bounds is not None:
                viewers = _viewers(_spread(key, S), viewers, bounds, S)
            seen = own[:, None] & (viewers[None, :] if len(viewers.shape) else viewers) != 0
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def row_bits(tile_rows: tl.tuple, first_token: tl.tensor) -> tl.tensor:
    token, _, live = tile_rows
    return live.to(tl.int32) << ((token - first_token).to(tl.int32) & 31)
