"""The main loop of attention: one tile of queries over some of its blocks of keys. `S` is a `flash.Shape`."""

import triton
import triton.language as tl

from pagefold._backends.triton import formats, softmax
from pagefold._backends.triton.records import ROW, TILE, field


@triton.jit
def sweep(
    state: tl.tuple,
    blocks: tl.tuple,
    task: tl.tuple,
    q: tl.tensor,
    table: tl.tensor,
    softcap: tl.tensor,
    slope: tl.tensor,
    S: tl.constexpr,
    UNIT: tl.constexpr,
    RAW_SCORES: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Adds two ranges of a tile's blocks, `blocks[0:2]` and `blocks[2:4]`, to a softmax `state`.

    `q` and `table` give types alone. With `RAW_SCORES` products serve as scores, and `rate` carries the scale.
    Masking is a property of the loop, since a branch inside it makes the compiler repeat the softmax in three layouts.
    """
    top, total, weighted = state
    tile, query, query_tail, keys, values, pages, rows, token, live, tokens, scale, rate = task
    extent = (field(tile, TILE.LO), field(tile, TILE.HI), field(tile, TILE.SINK_LO), field(tile, TILE.SINK_HI))
    route = (blocks, extent, field(tile, TILE.SINK_BLOCKS))
    source = (tl.load(tile + TILE.SOURCE), tl.load(tile + TILE.TABLE_STRIDE))
    if MASKED:
        bounds = _load_bounds(rows + token * ROW.WIDTH, live)
    if slope is not None:
        position = tl.load(rows + token * ROW.WIDTH + ROW.POSITION, mask=live, other=0)
        first_row = rows + tl.load(tile + TILE.TOKEN) * ROW.WIDTH
        drafts = (tl.load(tile + TILE.TOKEN) - tl.load(first_row + ROW.INDEX), tl.load(first_row + ROW.TREE_START))

    key, needed = _keys(0, route, S, MASKED)
    page = _pages(key, needed, table, source, S)
    for step in range(blocks[1] - blocks[0] + blocks[3] - blocks[2]):
        key, needed = _keys(step, route, S, MASKED)
        if not S.prefetch:
            page = _pages(key, needed, table, source, S)
        # Keys that are not needed, or whose page does not exist, load as zeros: their memory may hold NaN.
        place = (page, (key.to(tl.uint32) % S.page_size).to(tl.int32), (page >= 0) & (page < pages))
        key_block = _load_block(keys, place, q, 0, S.key_head, S.key_dim, S, UNIT)
        if S.key_tail:
            key_tail = _load_block(keys, place, q, S.key_head, S.key_tail, S.key_dim, S, UNIT)
        value_block = _load_block(values, place, q, 0, S.value_width, S.value_dim, S, UNIT)
        if S.prefetch:
            # A step early, so that the compiler gives all its pipeline stages to K and V.
            next_key, next_needed = _keys(step + 1, route, S, MASKED)
            page = _pages(next_key, next_needed, table, source, S)

        scores = _dot(query, tl.trans(key_block), None)
        if S.key_tail:
            scores = _dot(query_tail, tl.trans(key_tail), scores)
        if softcap is not None:
            scores = softcap * softmax.tanh(scores * (scale / softcap))
        elif not RAW_SCORES:
            scores *= scale
        if slope is not None:
            key_position = _positions(key, rows, drafts, tokens) if MASKED else key
            scores -= slope[:, None] * tl.abs(position[:, None] - key_position[None, :]).to(tl.float32)
        if MASKED:
            scores = tl.where(_sees(key[None, :], bounds) & needed[None, :], scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = softmax.weight(scores, new_top[:, None], rate), softmax.weight(top, new_top, rate)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        weighted = _dot(weights.to(value_block.dtype), value_block, weighted * decay[:, None])
    return top, total, weighted


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, addend, input_precision="ieee")  # the default would round float32 to 10 bits


@triton.jit
def _keys(step: tl.tensor, route: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys of a sweep's `step`-th block, and which of them the tile needs. Past the last block, that is none."""
    blocks, extent, sink_blocks = route
    lo, hi, sink_lo, sink_hi = extent
    block, first = blocks[0] + step, lo // S.keys - sink_blocks
    if MASKED:
        block += tl.where(block < blocks[1], 0, blocks[2] - blocks[1])
        sinks = block < sink_blocks
        first, lo, hi = (
            tl.where(sinks, sink_lo // S.keys, first),
            tl.where(sinks, sink_lo, lo),
            tl.where(sinks, sink_hi, hi),
        )
    key = (first + block) * S.keys + tl.arange(0, S.keys)
    needed = tl.broadcast_to(block, [S.keys]) < blocks[3]
    if MASKED:
        needed &= (lo <= key) & (key < hi)
    return key, needed


@triton.jit
def _pages(key: tl.tensor, needed: tl.tensor, table: tl.tensor, source: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Each key's page, or -1."""
    if table is None:
        page = tl.where(needed, source[0] + key, -1)
    else:
        column = (key.to(tl.uint32) // S.page_size).to(tl.int64)  # unsigned division needs no correction for the sign
        page = tl.load(source[0].to(table.dtype) + column * source[1], mask=needed, other=-1)
    return page


@triton.jit
def _load_block(
    side: tl.tuple,
    place: tl.tuple,
    q: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    S: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """`[keys, WIDTH]` of K or V from column `FIRST` on, in the dtype of `q`."""
    data, page_stride, slot_stride = side
    page, slot, readable = place
    row = data + (page.to(tl.int64) * page_stride + slot.to(tl.int64) * slot_stride) * UNIT
    column = FIRST + tl.arange(0, WIDTH)[None, :]
    mask = readable[:, None]
    if FIRST + WIDTH > DIM:
        mask = mask & (column < DIM)
    block = tl.load(row[:, None] + column, mask=mask, other=0.0)
    if S.fp8:
        block = formats.decode_fp8(block, S.fp8, S.native_fp8)
    return formats.to_operand(block, q.dtype.element_ty)


@triton.jit
def _load_bounds(row: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    return (
        tl.load(row + ROW.LO, mask=live, other=0)[:, None],
        tl.load(row + ROW.HI, mask=live, other=0)[:, None],
        tl.load(row + ROW.SINK_LO, mask=live, other=0)[:, None],
        tl.load(row + ROW.SINK_HI, mask=live, other=0)[:, None],
        tl.load(row + ROW.TREE_START, mask=live, other=0)[:, None],
        tl.load(row + ROW.TREE_LOW, mask=live, other=0)[:, None],
        tl.load(row + ROW.TREE_HIGH, mask=live, other=0)[:, None],
    )


@triton.jit
def _sees(key: tl.tensor, bounds: tl.tuple) -> tl.tensor:
    """The test that `interface.Row` describes, as `[rows, keys]`."""
    lo, hi, sink_lo, sink_hi, tree_start, tree_low, tree_high = bounds
    bit = key - tree_start
    in_tree = (bit < 0) | ((tl.where(bit < 32, tree_low, tree_high) >> (bit & 31)) & 1 != 0)
    return ((lo <= key) & (key < hi) & in_tree) | ((sink_lo <= key) & (key < sink_hi))


@triton.jit
def _positions(key: tl.tensor, rows: tl.tensor, drafts: tl.tuple, tokens: tl.tensor) -> tl.tensor:
    """A key's position is its index, except that a draft token stands at its depth."""
    first_token, tree_start = drafts
    token = first_token + key - tree_start
    is_draft = (key >= tree_start) & (token < tokens)
    return tl.where(is_draft, tl.load(rows + token * ROW.WIDTH + ROW.POSITION, mask=is_draft, other=0), key)
