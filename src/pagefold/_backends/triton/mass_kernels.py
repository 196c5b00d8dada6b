"""The kernels of `key_mass`. Each sum has one owner, so its order is fixed.

A program owns a *stretch* of one KV head's keys in one request, and takes that request's tiles through it in turn. So
that a long prefill fills the GPU, the step's tokens are cut into *periods*. The tiles that begin in a request's first
period add to the result itself, and those of each later one to a partial, which `add_periods` adds.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pagefold._backends.triton import (
    biases,
    blocks,
    codings,
    formats,
    main_loop,
    products,
    prologue,
    ranges,
    softmax,
    unions,
    visibility,
)
from pagefold._backends.triton.faults import cut_request, judge
from pagefold._backends.triton.launch import kernel
from pagefold._backends.triton.records import CHOICE, MAX_LENGTH, ROW, SUMMARY_WORDS, field

ADDED = tl.constexpr(512)  # keys, by a program of `add_periods`
_AT_ONCE = tl.constexpr(256)  # tokens or keys


class Shares(NamedTuple):
    """How programs share out a call."""

    tokens: int
    requests: int
    kv_heads: int
    width: int
    tile_tokens: int
    period: int  # tokens, and at least a tile's
    periods: int
    stretch: int  # keys, in whole blocks
    stretches: int


@kernel("rows", "q", "sides")
def weigh(
    mass: tl.tensor,
    partials: tl.tensor,  # [periods - 1, kv_heads, width]
    shares: tl.tuple,
    united: tl.tuple,  # `unions.Unions`, or None without blocks
    fault_word: tl.tensor,
    rows: tl.tensor,
    planned_tokens: tl.tensor,
    demands: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    pages: tl.tensor,
    totals: tl.tuple,  # the LSE, its heads, and the sink logits or None
    q: tl.tuple,  # from here on as `flash.attend_dense` takes them
    sides: tl.tuple,
    scales: tl.tuple,
    score_options: tl.tuple,
    bias: tl.tuple,
    S: tl.constexpr,
) -> None:
    # KV heads vary fastest, so a page's heads are read together. Owners come next, the later periods and then the
    # requests, so that a stretch's keys stay in L2 for all periods.
    kv_head, place = (tl.program_id(0) % shares.kv_heads).to(tl.int64), tl.program_id(0) // shares.kv_heads
    owners = shares.periods - 1 + shares.requests
    owner, first_key = place % owners, place // owners * shares.stretch
    stretch = (first_key, tl.minimum(first_key + shares.stretch, shares.width))
    request, is_later = owner - (shares.periods - 1), owner < shares.periods - 1
    if is_later:
        sums, token = partials + owner.to(tl.int64) * shares.kv_heads * shares.width, (owner + 1) * shares.period
    else:
        sums = mass + request.to(tl.int64) * shares.kv_heads * shares.width
        token = _first_token(rows, planned_tokens, request)
    row = rows + token.to(tl.int64) * ROW.WIDTH
    found, first_token, query_len = _request_at(row, token)
    begin = _tile_from(token, first_token, shares)
    end = _tile_from((token // shares.period + 1) * shares.period, first_token, shares)
    end = tl.minimum(end, first_token + query_len)
    has_tokens = tl.where(is_later, (found >= 0) & (first_token < token), found == request) & (begin < end)
    if is_later & ~has_tokens:
        return

    bad = tl.load(demands + SUMMARY_WORDS + 1 + tl.where(is_later, found, request)) < 0
    if has_tokens:
        cut = cut_request(rows, shares.tokens, planned_tokens)
        bad = judge(fault_word, demands, rows, token.to(tl.int64), cut, pages, table is not None)
        bad |= first_token + query_len > shares.tokens
    sums += kv_head * shares.width
    for first in range(stretch[0], stretch[1], _AT_ONCE):
        key = first + tl.arange(0, _AT_ONCE)
        tl.store(sums + key, tl.where(bad, float("nan"), 0.0), mask=key < stretch[1])
    if bad | ~has_tokens:
        return

    if end - begin > S.tile_tokens:
        begin, end = _viewers(rows, (begin, end), stretch, S)
    cache = prologue.cache_of(sides, scales, kv_head, fault_word, S)
    scale = score_options.scale * cache[2] if S.k.head_scale else score_options.scale
    rate = scale if S.raw_scores else 1.0
    paging = (table, visibility.source_of(row, table, table_width), pages)
    while begin < end:
        tile_token, count = begin.to(tl.int64), tl.minimum(first_token + query_len - begin, S.tile_tokens)
        if united is not None:
            choice, entries = unions.of_token(united, kv_head % united.lists, tile_token, shares.tokens)
            count = field(choice, CHOICE.TOKENS)
        for ahead in tl.range(0, S.group, S.tile_heads, num_stages=1):
            first_head, heads_left = kv_head.to(tl.int32) * S.group + ahead, S.group - ahead
            members = (tile_token, count, first_head, tl.minimum(heads_left, S.tile_heads))
            tile_rows = prologue.rows_in(tl.arange(0, S.rows), members, S)
            scoring = (score_options, scale, rate, tile_rows, bias)
            whole, queries = _load_whole(totals, tile_rows), prologue.load_queries(q, tile_rows, S)
            tile = (rows, tile_token, count, paging, visibility.places_of(rows, tile_rows, tile_token, shares.tokens))
            tl.debug_barrier()  # which orders the additions to a key
            if united is None:
                _weigh_ranges((queries, cache[0], scoring, whole, sums, stretch), tile, S)
            else:
                whole += unions.spoilers(united, tile_rows[0], tile_rows[2], shares.tokens)
                _weigh_blocks((queries, cache[0], scoring, whole, sums, stretch), tile, choice, entries, S)
        begin += tl.maximum(count, 1)


@kernel()
def add_periods(mass: tl.tensor, partials: tl.tensor, shares: tl.tuple, rows: tl.tensor) -> None:
    """The programs of a request's second period add all of its partials."""
    size, period = shares.kv_heads.to(tl.int64) * shares.width, tl.program_id(0) % (shares.periods - 1) + 1
    index = (tl.program_id(0) // (shares.periods - 1)).to(tl.int64) * ADDED + tl.arange(0, ADDED)
    token = period * shares.period
    request, first_token, query_len = _request_at(rows + token.to(tl.int64) * ROW.WIDTH, token)
    last_tile = first_token + (query_len - 1) // shares.tile_tokens * shares.tile_tokens
    if (request >= 0) & (first_token // shares.period == period - 1) & (token <= last_tile):
        total = tl.load(mass + request * size + index, mask=index < size)
        for later in range(period - 1, tl.minimum(last_tile // shares.period, shares.periods - 1)):
            total += tl.load(partials + later * size + index, mask=index < size)
        tl.store(mass + request * size + index, total, mask=index < size)


@triton.jit
def _first_token(rows: tl.tensor, tokens: tl.tensor, request: tl.tensor) -> tl.tensor:
    """Of a request that has any, and else some other's. Each round of the search looks at `_AT_ONCE` rows."""
    first, step = 0, tokens
    while step > 0:
        spacing = tl.cdiv(step, _AT_ONCE)
        token = first + (tl.arange(0, _AT_ONCE) + 1) * spacing - 1
        owner = tl.load(rows + token.to(tl.int64) * ROW.WIDTH + ROW.REQUEST, mask=token < tokens, other=-1)
        first += tl.sum((formats.unsigned(owner) < formats.unsigned(request)).to(tl.int32)) * spacing
        step = spacing - 1
    return tl.minimum(first, tokens - 1)


@triton.jit
def _request_at(row: tl.tensor, token: tl.tensor) -> tuple[tl.tensor, ...]:
    """The request of a token and its `row`, that request's first token, and how many it has."""
    return tl.load(row + ROW.REQUEST), token - tl.load(row + ROW.INDEX), tl.load(row + ROW.QUERY_LEN)


@triton.jit
def _tile_from(token: tl.tensor, first_token: tl.tensor, shares: tl.tuple) -> tl.tensor:
    """Where the first of a request's tiles begins that does not begin before `token`."""
    return first_token + tl.cdiv(token - first_token, shares.tile_tokens) * shares.tile_tokens


@triton.jit
def _viewers(rows: tl.tensor, tokens: tl.tuple, keys: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Narrows a range of `tokens` to the tiles from the first to the last that sees any of a range of `keys`."""
    begin, end = tokens
    least, most = tl.zeros([_AT_ONCE], tl.int32) + end, tl.zeros([_AT_ONCE], tl.int32)
    for first in range(begin, end, _AT_ONCE):
        token = first + tl.arange(0, _AT_ONCE)
        bounds = visibility.load_bounds(rows + token.to(tl.int64) * ROW.WIDTH, token < end)
        sees = visibility.meets(keys[0], keys[1], bounds)
        least, most = tl.minimum(least, tl.where(sees, token, end)), tl.where(sees, token + 1, most)
    return begin + (tl.min(least) - begin) // S.tile_tokens * S.tile_tokens, tl.max(most)


@triton.jit
def _load_whole(totals: tl.tuple, tile_rows: tl.tuple) -> tl.tensor:
    lse, heads, sink_logits = totals
    token, head, live = tile_rows
    sink_logit = float("-inf") if sink_logits is None else tl.load(sink_logits + head, mask=live, other=0.0)
    return softmax.whole_score(tl.load(lse + token * heads + head, mask=live, other=float("-inf")), sink_logit)


@triton.jit
def _weigh_ranges(operands: tl.tuple, tile: tl.tuple, S: tl.constexpr) -> None:
    """A tile's blocks are as `Tile` describes them, but end with the stretch."""
    rows, token, count, paging, places = tile
    tile_rows, bias, first_key, end_key = operands[2][3], operands[2][4], operands[5][0], operands[5][1]
    slot = tl.arange(0, triton.next_power_of_2(S.tile_tokens))
    own = visibility.load_bounds(rows + (token + slot) * ROW.WIDTH, slot < count)
    lo, hi = visibility.hull(own[0], own[1])
    sink_lo, sink_hi = visibility.hull(own[2], own[3])
    sink_lo, sink_hi = tl.maximum(sink_lo, first_key), tl.minimum(tl.minimum(sink_hi, lo), end_key)
    lo, hi = tl.maximum(lo, first_key), tl.minimum(hi, end_key)
    sink_blocks, extent = ranges.blocks_in(sink_lo, sink_hi, S.keys), (lo, hi, sink_lo, sink_hi)
    end = sink_blocks + ranges.blocks_in(lo, hi, S.keys)
    inner_begin, inner_end = end, end
    if S.unmasked_inner:
        inner_lo = tl.maximum(tl.max(own[0]), lo)
        inner_hi = tl.minimum(tl.min(tl.where(slot < count, tl.minimum(own[1], own[4]), MAX_LENGTH)), hi)
        if bias is not None:
            unbiased = biases.out_of_reach(bias, rows + token * ROW.WIDTH)
            inner_lo, inner_hi = tl.maximum(inner_lo, unbiased[0]), tl.minimum(inner_hi, unbiased[1])
        inner_begin = tl.minimum(sink_blocks - lo // S.keys + tl.cdiv(inner_lo, S.keys), end)
        inner_end = tl.maximum(sink_blocks - lo // S.keys + inner_hi // S.keys, inner_begin)
        inner = ((inner_begin, inner_end, inner_end, inner_end), extent, sink_blocks)
        _sweep_ranges(operands, (inner, paging, None, places), S, False)
    if inner_end - inner_begin < end:  # even an empty sweep fills its pipeline
        bounds = visibility.load_bounds(rows + tile_rows[0] * ROW.WIDTH, tile_rows[2])
        _sweep_ranges(
            operands, (((0, inner_begin, inner_end, end), extent, sink_blocks), paging, bounds, places), S, True
        )


@triton.jit
def _weigh_blocks(operands: tl.tuple, tile: tl.tuple, choice: tl.tensor, entries: tl.tensor, S: tl.constexpr) -> None:
    rows, token, count, paging, places = tile
    own, stretch = blocks.row_bits(operands[2][3], token), operands[5]
    ranks = unions.ranks_of((stretch[0], stretch[1], 0, 0), entries, field(choice, CHOICE.ENTRIES), S.block_size)
    begin, end = tl.maximum(ranks[0], field(choice, CHOICE.BEGIN)), tl.minimum(ranks[1], field(choice, CHOICE.END))
    if begin < end:
        inner, edges = blocks.routes_of(choice, entries, (begin // S.keys, tl.cdiv(end, S.keys)), (begin, end), S)
        if S.unmasked_inner:
            _sweep_blocks(operands, (inner, paging, (own, None), places), S)
        if ranges.trips_of(edges[1])[1] > 0:
            bounds = blocks.load_bounds(rows, choice, token, count, stretch, S)
            _sweep_blocks(operands, (edges, paging, (own, bounds), places), S)


@triton.jit
def _sweep_ranges(operands: tl.tuple, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> None:
    trips = ranges.trips_of(walk[0][0])
    _sweep(
        operands, trips[1], walk, ranges.find, ranges.place, ranges.keys_at, ranges.positions, ranges.hide, S, MASKED
    )


@triton.jit
def _sweep_blocks(operands: tl.tuple, walk: tl.tuple, S: tl.constexpr) -> None:
    trips = ranges.trips_of(walk[0][1])
    _sweep(operands, trips[1], walk, blocks.find, blocks.place, blocks.keys_at, blocks.positions, blocks.hide, S, True)


@triton.jit
def _sweep(
    operands: tl.tuple,
    trips: tl.tensor,
    walk: tl.tuple,
    FIND: tl.constexpr,
    PLACE: tl.constexpr,
    KEYS_AT: tl.constexpr,  # gives a trip's keys
    POSITIONS: tl.constexpr,
    HIDE: tl.constexpr,
    S: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    """As `main_loop.sweep` up to the scores. The additions are atomic only so that none waits for a load."""
    queries, keys, scoring, whole, sums, stretch = operands
    options, _, rate, tile_rows, bias = scoring
    slope = None if options.alibi_slopes is None else main_loop.slopes_of(options, tile_rows, S)
    found = FIND(0, None, walk, S, MASKED)
    for trip in range(trips):
        place = PLACE(trip, found, walk, S, MASKED)
        key_block = products.load_keys(keys, place, queries[2].dtype.element_ty, S)
        key_scales = codings.load_token_scales(keys, place, S.scale_columns) if S.k.token_scale else None
        found = FIND(trip + 1, found, walk, S, MASKED)

        scores = main_loop.scores_of(queries, key_block, key_scales, scoring, S)
        if slope is not None or (MASKED and bias is not None):
            scores = main_loop.positioned(scores, POSITIONS(trip, walk, S, MASKED), slope, scoring, MASKED)
        if MASKED:
            scores = HIDE(scores, trip, place[2], walk, S)
        key, weights = KEYS_AT(trip, walk, S, MASKED), softmax.final_weight(scores, whole[:, None], rate, S.raw_scores)
        tl.atomic_add(sums + key, tl.sum(weights, 0), mask=(stretch[0] <= key) & (key < stretch[1]), sem="relaxed")
