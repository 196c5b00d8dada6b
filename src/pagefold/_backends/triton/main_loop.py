"""The main loop of attention: one tile of queries over some of its blocks of keys. `S` is a `constants.Constants`."""

import triton
import triton.language as tl

from pagefold._backends.triton import formats, packed, softmax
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
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Adds two ranges of a tile's blocks, `blocks[0:2]` and `blocks[2:4]`, to a softmax `state`.

    `q` gives its type alone. In an invariant plan the state's `row_sum` stays in its `S.sum_lanes` columns.
    Masking is a property of the loop, since a branch inside it makes the compiler repeat the softmax in three layouts.
    But if a product feeds another directly, the compiler shares it out by rows alone, and with too few rows two groups
    of warps compute the same scores. There (`S.shares_rows`) a branch hides the one from the other.
    """
    row_max, row_sum, weighted = state
    tile, query, query_tail, keys, values, pages, source, rows, token, live, tokens, scale, rate = task
    extent = (field(tile, TILE.LO), field(tile, TILE.HI), field(tile, TILE.SINK_LO), field(tile, TILE.SINK_HI))
    route = (blocks, extent, field(tile, TILE.SINK_BLOCKS))
    if S.shares_rows:
        inner = field(tile, TILE.INNER_BEGIN), field(tile, TILE.INNER_END)
    elif MASKED:
        bounds = _load_bounds(rows + token * ROW.WIDTH, live)
    if slope is not None:
        position = tl.load(rows + token * ROW.WIDTH + ROW.POSITION, mask=live, other=0)
        first_row = rows + tl.load(tile + TILE.TOKEN) * ROW.WIDTH
        drafts = (tl.load(tile + TILE.TOKEN) - tl.load(first_row + ROW.INDEX), tl.load(first_row + ROW.TREE_START))

    page = _pages(_block(0, route, S, MASKED), table, source, S, MASKED)
    row_sums = row_sum if S.segment else tl.zeros([S.rows, S.sum_lanes], tl.float32) + row_sum[:, None] / S.sum_lanes
    for trip in range(blocks[1] - blocks[0] + blocks[3] - blocks[2]):
        block = _block(trip, route, S, MASKED)
        key = block[0] + tl.arange(0, S.keys)
        # Keys that are not needed, or whose page does not exist, load as zeros: their memory may hold NaN.
        own_page = page if S.page_size % S.keys else tl.where(_needed(block, S, MASKED), page, -1)
        place = (own_page, key.to(tl.uint32) % S.page_size, _unsigned(own_page) < pages.to(tl.uint32))
        key_block = _load_block(keys, place, q, 0, S.key_head, S.key_dim, S)
        if S.key_tail:
            key_tail = _load_block(keys, place, q, S.key_head, S.key_tail, S.key_dim, S)
        value_block = key_block if S.latent else _load_block(values, place, q, 0, S.value_width, S.value_dim, S)
        # A trip early, so that the compiler gives all its pipeline stages to K and V.
        page = _pages(_block(trip + 1, route, S, MASKED), table, source, S, MASKED)

        scores = _dot(query, tl.trans(key_block), None)
        if S.key_tail and S.shares_rows:  # the compiler would make a sum into one product that feeds another
            scores = tl.fma(_dot(query_tail, tl.trans(key_tail), None), 1.0, scores)
        elif S.key_tail:
            scores = _dot(query_tail, tl.trans(key_tail), scores)
        if softcap is not None:
            scores = softmax.capped(scores, scale, softcap)
        if not S.raw_scores:
            scores *= scale
        if slope is not None:
            key_position = _positions(key, rows, drafts, tokens) if MASKED else key
            scores -= slope[:, None] * tl.abs(position[:, None] - key_position[None, :]).to(tl.float32)
        if S.shares_rows:
            if (blocks[0] + trip < inner[0]) | (blocks[0] + trip >= inner[1]):  # it sweeps only one range
                scores = tl.where(_sees(block, _load_bounds(rows + token * ROW.WIDTH, live), S), scores, float("-inf"))
        elif MASKED:
            scores = tl.where(_sees(block, bounds, S), scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = softmax.key_weight(scores, new_max[:, None], rate, q.dtype.element_ty)
        decay = softmax.weight(row_max, new_max, rate)
        sums = tl.sum(tl.reshape(weights, [S.rows, S.keys // S.sum_lanes, S.sum_lanes]), 1)
        row_max, row_sums = new_max, row_sums * decay[:, None] + sums
        weighted = _dot(weights.to(value_block.dtype), value_block, weighted * decay[:, None])
    return row_max, row_sums if S.segment else tl.sum(row_sums, 1), weighted


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, addend, input_precision="ieee")  # the default would round float32 to 10 bits


@triton.jit
def _unsigned(page: tl.tensor) -> tl.tensor:
    """So that one comparison rules out negative pages too."""
    return page.to(tl.uint64 if page.dtype == tl.int64 else tl.uint32, bitcast=True)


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
def _pages(block: tl.tuple, table: tl.tensor, source: tl.tensor, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """The page of each key of a block, or -1 for a key outside its range. Just one if a page holds whole blocks.

    `source` is where the request's row of the table begins, or its ragged keys.
    """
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
def _load_block(
    side: tl.tuple,
    place: tl.tuple,
    q: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """`[keys, WIDTH]` of K or V from column `FIRST` on, in the dtype of `q`."""
    data, page_stride, slot_stride = side
    page, slot, readable = place
    OFFSET: tl.constexpr = tl.uint32 if S.compact else tl.int64
    offset = page.to(OFFSET) * page_stride.to(OFFSET) + slot.to(OFFSET) * slot_stride.to(OFFSET)
    row = data + offset.to(tl.int64) * S.kv_unit
    column = FIRST + tl.arange(0, WIDTH)[None, :]
    mask = readable[:, None]
    if FIRST + WIDTH > DIM:
        mask = mask & (column < DIM)
    if S.coded:
        block = packed.load(row, slot, readable, FIRST, WIDTH, q.dtype.element_ty, S)
        if not FIRST:
            block = formats.settled(block)
    else:
        block = tl.load(row[:, None] + column, mask=mask, other=0.0)
    if S.fp8:
        block = formats.decode_fp8(block, S.fp8, S.native_fp8)
    return formats.to_operand(block, q.dtype.element_ty)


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


@triton.jit
def _positions(key: tl.tensor, rows: tl.tensor, drafts: tl.tuple, tokens: tl.tensor) -> tl.tensor:
    """A key's position is its index, except that a draft token stands at its depth."""
    first_token, tree_start = drafts
    token = first_token + key - tree_start
    is_draft = (key >= tree_start) & (token < tokens)
    return tl.where(is_draft, tl.load(rows + token * ROW.WIDTH + ROW.POSITION, mask=is_draft, other=0), key)
