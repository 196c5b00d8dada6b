"""The dense kernel's iterator of key blocks: those that cover a tile's ranges, under its tokens' bounds."""

import triton
import triton.language as tl

from pagefold._backends.triton import formats, main_loop
from pagefold._backends.triton.records import ROW, TILE, field


@triton.jit
def sweep(
    state: tl.tuple, blocks: tl.tuple, task: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr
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
        mask = _load_bounds(row, live)
    if not S.raw_scores:  # with raw scores there are no slopes
        position = tl.load(row + ROW.POSITION, mask=live, other=0)
        first_row = rows + tl.load(tile + TILE.TOKEN) * ROW.WIDTH
        first_token = tl.load(tile + TILE.TOKEN) - tl.load(first_row + ROW.INDEX)
        places = (position, rows, first_token, tl.load(first_row + ROW.TREE_START), tokens)
    trips, walk = (0, blocks[1] - blocks[0] + blocks[3] - blocks[2], 1), (route, paging, mask, places)
    return main_loop.sweep(state, operands, trips, walk, _pages, _place, _positions, _hide, S, MASKED)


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
def _pages(trip: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """The page of each key of a block, or -1 for a key outside its range. Just one if a page holds whole blocks."""
    route, paging, _, _ = walk
    table, source, _ = paging  # `source` is where the request's row of the table begins, or its ragged keys
    block = _block(trip, route, S, MASKED)
    first, _, hi, _ = block
    if S.page_size % S.keys:
        key, needed = first + tl.arange(0, S.keys), _needed(block, S, MASKED)
    else:
        key, needed = first, first < hi
    if table is None:
        page = tl.where(needed, source + key, -1)
    else:
        column = key.to(tl.uint32) // S.page_size  # unsigned division needs no correction for the sign
        page = tl.load(source + column.to(tl.int64), mask=needed, other=-1)
    return page


@triton.jit
def _place(trip: tl.tensor, page: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tuple:
    """Keys that are not needed, or whose page does not exist, are not read."""
    route, paging, _, _ = walk
    block, pages = _block(trip, route, S, MASKED), paging[2]
    key = block[0] + tl.arange(0, S.keys)
    own_page = page if S.page_size % S.keys else tl.where(_needed(block, S, MASKED), page, -1)
    return own_page, key.to(tl.uint32) % S.page_size, formats.unsigned(own_page) < pages.to(tl.uint32)


@triton.jit
def _positions(trip: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A key's position is its index, except that a draft token stands at its depth."""
    route, _, _, places = walk
    position, rows, first_token, tree_start, tokens = places
    key = _block(trip, route, S, MASKED)[0] + tl.arange(0, S.keys)
    if MASKED:
        token = first_token + key - tree_start
        is_draft = (key >= tree_start) & (token < tokens)
        key = tl.where(is_draft, tl.load(rows + token * ROW.WIDTH + ROW.POSITION, mask=is_draft, other=0), key)
    return position, key


@triton.jit
def _hide(scores: tl.tensor, trip: tl.tensor, readable: tl.tensor, walk: tl.tuple, S: tl.constexpr) -> tl.tensor:
    route, _, mask, _ = walk
    block = _block(trip, route, S, True)
    if S.shares_rows:
        inner_begin, inner_end, row, live = mask
        if (route[0][0] + trip < inner_begin) | (route[0][0] + trip >= inner_end):  # it sweeps only one range
            scores = tl.where(_sees(block, _load_bounds(row, live), S), scores, float("-inf"))
    else:
        scores = tl.where(_sees(block, mask, S), scores, float("-inf"))
    return scores


@triton.jit
def _load_bounds(row: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    return (
        tl.load(row + ROW.LO, mask=live, other=0),
        tl.load(row + ROW.HI, mask=live, other=0),
        tl.load(row + ROW.SINK_LO, mask=live, other=0),
        tl.load(row + ROW.SINK_HI, mask=live, other=0),
        tl.load(row + ROW.TREE_START, mask=live, other=0),
        tl.load((row + ROW.TREE_LOW).to(tl.pointer_type(tl.int64)), mask=live, other=0),
    )


@triton.jit
def _bits_below(count: tl.tensor) -> tl.tensor:
    """A word whose lowest `count` bits are set, for any `count`."""
    return tl.where(count < 64, (1 << (tl.maximum(count, 0) % 64).to(tl.int64)) - 1, -1)


@triton.jit
def _sees(block: tl.tuple, bounds: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The test that `Row` describes, as `[rows, keys]`: one word a row, and then one bit a score."""
    tl.static_assert(S.keys <= 64)
    first, block_lo, block_hi, sinks = block
    lo, hi, sink_lo, sink_hi, tree_start, tree = bounds
    if S.segment:  # one token's sinks may lie in another's main range, and must not be summed with those blocks
        hi, sink_hi = tl.where(sinks, 0, hi), tl.where(sinks, sink_hi, 0)
    ahead = tree_start - first
    shift = tl.minimum(tl.abs(ahead), 63).to(tl.int64)
    word = tl.where(ahead < 0, tree >> shift, tree << shift | _bits_below(ahead))
    word &= _bits_below(hi - first) & ~_bits_below(lo - first)
    word |= _bits_below(sink_hi - first) & ~_bits_below(sink_lo - first)
    word &= _bits_below(block_hi - first) & ~_bits_below(block_lo - first)
    column = tl.arange(0, S.keys)[None, :]
    half = tl.where(column < 32, word.to(tl.int32)[:, None], (word >> 32).to(tl.int32)[:, None])
    return (half >> (column % 32)) & 1 != 0
