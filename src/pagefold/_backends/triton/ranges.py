"""The dense kernel's iterator of key blocks: those that cover a tile's ranges, under its tokens' bounds.

A `walk` is a route, the paging, the rows' bounds, and what positions need. A route is two ranges of blocks, the tile's
range of keys and that of its sinks, and how many blocks cover the latter.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import formats, main_loop, visibility
from pagefold._backends.triton.records import ROW, TILE, field


@triton.jit
def sweep(
    state: tl.tuple,
    blocks: tl.tuple,
    task: tl.tuple,
    S: tl.constexpr,
    MASKED: tl.constexpr,
    KEEPS_MAX: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    """Adds two ranges of a tile's blocks, `blocks[0:2]` and `blocks[2:4]`, to a softmax `state`."""
    tile, operands, paging, rows, token, live, tokens = task
    extent = (field(tile, TILE.LO), field(tile, TILE.HI), field(tile, TILE.SINK_LO), field(tile, TILE.SINK_HI))
    route, row = (blocks, extent, field(tile, TILE.SINK_BLOCKS)), rows + token * ROW.WIDTH
    mask: tl.tuple = ()
    places: tl.tuple = ()
    if S.shares_rows:
        mask = (field(tile, TILE.INNER_BEGIN), field(tile, TILE.INNER_END), row, live)
    elif MASKED:
        mask = visibility.load_bounds(row, live)
    if not S.raw_scores:  # with raw scores there are no slopes and no bias
        places = visibility.places_of(rows, operands[3][3], tl.load(tile + TILE.TOKEN), tokens)
    walk = (route, paging, mask, places)
    return main_loop.sweep(state, operands, trips_of(blocks), walk, find, place, positions, hide, S, MASKED, KEEPS_MAX)


@triton.jit
def trips_of(blocks: tl.tuple) -> tl.tuple:
    """Of two ranges of blocks, as the main loop takes them."""
    return 0, blocks[1] - blocks[0] + blocks[3] - blocks[2], 1


@triton.jit
def blocks_in(lo: tl.tensor, hi: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    return tl.where(lo < hi, tl.cdiv(hi, KEYS) - lo // KEYS, 0)


@triton.jit
def _block(trip: tl.tensor, route: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A sweep's `trip`-th block: its first key, the keys that it serves (none past the last trip), and if sinks."""
    blocks, extent, sink_blocks = route
    lo, hi, sink_lo, sink_hi = extent
    block, origin, sinks = blocks[0] + trip, lo // S.keys - sink_blocks, False
    if MASKED:
        block += tl.where(block < blocks[1], 0, blocks[2] - blocks[1])
        sinks = block < sink_blocks
        origin = tl.where(sinks, sink_lo // S.keys, origin)
        lo, hi = tl.where(sinks, sink_lo, lo), tl.where(sinks, sink_hi, hi)
    return (origin + block) * S.keys, lo, tl.where(block < blocks[3], hi, 0), sinks


@triton.jit
def _needed(block: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    first, lo, hi, _ = block
    key = first + tl.arange(0, S.keys)
    return (lo <= key) & (key < hi) if MASKED else tl.broadcast_to(hi, [S.keys]) > 0


@triton.jit
def find(trip: tl.tensor, last: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """The page of each key of a block, or -1 for a key outside its range. Or that of each of the `S.page_runs`.

    Every thread loads those, whereas the keys' own pages pass through shared memory to each layout that needs them.
    """
    route, paging, _, _ = walk
    block = _block(trip, route, S, MASKED)
    first, _, hi, _ = block
    if S.page_runs:
        pages: tl.tuple = ()
        for ahead in tl.static_range(0, S.keys, S.keys // S.page_runs):
            needed = first + ahead < hi if MASKED else hi > 0
            pages += (page_of(first + ahead, needed, paging, S, S.movable_pages),)
    else:
        pages = page_of(first + tl.arange(0, S.keys), _needed(block, S, MASKED), paging, S, S.movable_pages)
    return pages


@triton.jit
def page_of(
    key: tl.tensor, needed: tl.tensor, paging: tl.tuple, S: tl.constexpr, MOVABLE: tl.constexpr = False
) -> tl.tensor:
    table, source, _ = paging  # `source` is where the request's row of the table begins, or its ragged keys
    if table is None:
        page = tl.where(needed, source + key, -1)
    else:
        entry = source + (key.to(tl.uint32) // S.page_size).to(tl.int64)  # unsigned needs no correction for the sign
        # A plain load follows the trip's last barrier. To start it sooner, ptxas holds all of V in registers.
        page = formats.load_index(entry, needed, -1) if MOVABLE else tl.load(entry, mask=needed, other=-1)
    return page


@triton.jit
def place_of(key: tl.tensor, page: tl.tensor, paging: tl.tuple, S: tl.constexpr) -> tl.tuple:
    return page, key.to(tl.uint32) % S.page_size, formats.unsigned(page) < paging[2].to(tl.uint32)


@triton.jit
def place(trip: tl.tensor, pages: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tuple:
    """Keys that are not needed, or whose page does not exist, are not read."""
    route, paging, _, _ = walk
    block = _block(trip, route, S, MASKED)
    ahead = tl.arange(0, S.keys)
    if S.page_runs:
        RUN: tl.constexpr = S.keys // S.page_runs
        page, first = tl.broadcast_to(pages[0], [S.keys]), tl.broadcast_to(block[0], [S.keys])
        for run in tl.static_range(1, S.page_runs):
            later = ahead >= run * RUN
            page, first = tl.where(later, pages[run], page), tl.where(later, block[0] + run * RUN, first)
        page, slot, readable = place_of(first, page, paging, S)
        slot += (ahead % RUN).to(tl.uint32)
        if MASKED:
            readable &= _needed(block, S, MASKED)
    else:
        page, slot, readable = place_of(block[0] + ahead, pages, paging, S)
    return page, slot, readable


@triton.jit
def keys_at(trip: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    return _block(trip, walk[0], S, MASKED)[0] + tl.arange(0, S.keys)


@triton.jit
def positions(trip: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tuple[tl.tensor, ...]:
    position, drafts = walk[3]
    key = keys_at(trip, walk, S, MASKED)
    return position, visibility.position_of(key, drafts) if MASKED else key, _block(trip, walk[0], S, MASKED)[0]


@triton.jit
def hide(scores: tl.tensor, trip: tl.tensor, readable: tl.tensor, walk: tl.tuple, S: tl.constexpr) -> tl.tensor:
    route, _, mask, _ = walk
    block = _block(trip, route, S, True)
    if S.shares_rows:
        inner_begin, inner_end, row, live = mask
        if (route[0][0] + trip < inner_begin) | (route[0][0] + trip >= inner_end):  # it sweeps only one range
            scores = tl.where(_sees(block, visibility.load_bounds(row, live), S), scores, float("-inf"))
    else:
        scores = tl.where(_sees(block, mask, S), scores, float("-inf"))
    return scores


@triton.jit
def _bits_between(lo: tl.tensor, hi: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    """A word in which those bits are set, for any bounds."""
    BITS: tl.constexpr = WORD.primitive_bitwidth
    below_lo = tl.where(lo < BITS, (1 << (tl.maximum(lo, 0) % BITS).to(WORD)) - 1, -1)
    return tl.where(hi < BITS, (1 << (tl.maximum(hi, 0) % BITS).to(WORD)) - 1, -1) & ~below_lo


@triton.jit
def _sees(block: tl.tuple, bounds: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The test that `Row` describes, as `[rows, keys]`: one word a row, and then one bit a score."""
    tl.static_assert(S.keys <= 64)
    first, block_lo, block_hi, sinks = block
    lo, hi, sink_lo, sink_hi, tree_start, tree = bounds
    if S.segment:  # one token's sinks may lie in another's main range, and must not be summed with those blocks
        hi, sink_hi = tl.where(sinks, 0, hi), tl.where(sinks, sink_hi, 0)
    WORD: tl.constexpr = tl.int64 if S.keys > 32 else tl.int32
    ahead = tree_start - first
    shift = tl.minimum(tl.abs(ahead), 63).to(tl.int64)
    word = tl.where(ahead < 0, tree >> shift, ~(~tree << shift) | tl.where(ahead < 64, 0, -1)).to(WORD)
    word &= _bits_between(lo - first, hi - first, WORD)
    word |= _bits_between(sink_lo - first, sink_hi - first, WORD)
    word &= _bits_between(block_lo - first, block_hi - first, WORD)
    column, half = tl.arange(0, S.keys)[None, :], word.to(tl.int32)[:, None]
    if S.keys > 32:
        half = tl.where(column < 32, half, (word >> 32).to(tl.int32)[:, None])
    if S.spares_registers:
        # Bits 1 and 2 of a column are its thread's, so one shift leaves each score a constant to test.
        half, column = formats.opaque(half >> (column & 6)), column & ~6
    return half & 1 << column % 32 != 0
