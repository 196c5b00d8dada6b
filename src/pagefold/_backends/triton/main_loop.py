"""The main loop of attention: a tile of queries over an iterator of key blocks. `S` is a `constants.Constants`.

An iterator, such as those of `ranges` and `selections`, is a tuple `walk` of its own and these functions:

    FIND(trip, walk, S, MASKED)            loads where a block lies, and nothing past the last trip
    PLACE(trip, found, walk, S, MASKED)    turns that into each key's `(page, slot, readable)`
    POSITIONS(trip, walk, S, MASKED)       gives the rows' and the keys' positions, if the scores depend on them
    HIDE(scores, trip, readable, walk, S)  sets the scores of unseen keys to -inf, in a `MASKED` loop
"""

import triton
import triton.language as tl

from pagefold._backends.triton import formats, packed, softmax


@triton.jit
def sweep(
    state: tl.tuple,
    operands: tl.tuple,
    trips: tl.tuple,
    walk: tl.tuple,
    FIND: tl.constexpr,
    PLACE: tl.constexpr,
    POSITIONS: tl.constexpr,
    HIDE: tl.constexpr,
    S: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Adds a block to a softmax `state` for each `trip` of `range(*trips)`.

    In an invariant plan the state's `row_sum` stays in its `S.sum_lanes` columns.
    Masking is a property of the loop, since a branch inside it makes the compiler repeat the softmax in three layouts.
    But if a product feeds another directly, the compiler shares it out by rows alone, and with too few rows two groups
    of warps compute the same scores. There (`S.shares_rows`) `HIDE` must branch, which hides the one from the other.
    """
    row_max, row_sum, weighted = state
    queries, keys, values, scoring = operands
    options, scale, rate, head, live = scoring
    slope = None if options.alibi_slopes is None else tl.load(options.alibi_slopes + head, mask=live, other=0.0)
    query, query_tail, q = queries
    begin, end, step = trips
    found = FIND(begin, walk, S, MASKED)
    row_sums = row_sum if S.segment else tl.zeros([S.rows, S.sum_lanes], tl.float32) + row_sum[:, None] / S.sum_lanes
    for trip in range(begin, end, step):
        place = PLACE(trip, found, walk, S, MASKED)
        key_block = _load_block(keys, place, q, 0, S.key_head, S.key_dim, S)
        if S.key_tail:
            key_tail = _load_block(keys, place, q, S.key_head, S.key_tail, S.key_dim, S)
        value_block = key_block if S.latent else _load_block(values, place, q, 0, S.value_width, S.value_dim, S)
        # A trip early, so that the compiler gives all its pipeline stages to K and V.
        found = FIND(trip + step, walk, S, MASKED)

        scores = _dot(query, tl.trans(key_block), None)
        if S.key_tail and S.shares_rows:  # the compiler would make a sum into one product that feeds another
            scores = tl.fma(_dot(query_tail, tl.trans(key_tail), None), 1.0, scores)
        elif S.key_tail:
            scores = _dot(query_tail, tl.trans(key_tail), scores)
        if options.softcap is not None:
            scores = softmax.capped(scores, scale, options.softcap)
        if not S.raw_scores:
            scores *= scale
        if slope is not None:
            position, key_position = POSITIONS(trip, walk, S, MASKED)
            scores -= slope[:, None] * tl.abs(position[:, None] - key_position[None, :]).to(tl.float32)
        if MASKED:
            scores = HIDE(scores, trip, place[2], walk, S)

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
def _load_block(
    side: tl.tuple,
    place: tl.tuple,
    q: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """`[keys, WIDTH]` of K or V from column `FIRST` on, in the dtype of `q`.

    Keys that are not `readable` load as zeros: their memory may hold NaN.
    """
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
