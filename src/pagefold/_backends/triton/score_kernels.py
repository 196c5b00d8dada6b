"""The indexer's scores. A program takes a few *lists* of one request and KV head, and one split of the keys they see.

A list is a row of the scores: one group of one token's heads. Keys are the rows of each product, so the sum over heads
stays mostly within a thread. For the maximum over keys they are its columns instead, if the queries fill enough rows.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from pagefold._backends.triton import formats, launch, packed
from pagefold._backends.triton.indices.views import clamp
from pagefold._backends.triton.launch import kernel

_QUERY_ROWS = tl.constexpr(64)  # the fewest rows of one of Hopper's products
_MANY_LISTS = tl.constexpr(8)  # with these, lanes go head by head: a thread holds columns 8 apart, and so whole sums
_INTERPRETED = tl.constexpr(launch.INTERPRETED)


@dataclass(frozen=True, eq=False)
class Constants(packed.Storage):
    score: tl.constexpr
    kv_heads: tl.constexpr
    groups: tl.constexpr  # of a KV head
    heads: tl.constexpr  # of a group
    dim: tl.constexpr
    head_lanes: tl.constexpr
    dim_lanes: tl.constexpr
    keys: tl.constexpr
    block_size: tl.constexpr
    span: tl.constexpr  # the places that a block of "max" takes in the loop: a divisor or a multiple of `keys`. Else 1
    q_fp8: tl.constexpr
    key_fp8: tl.constexpr
    fp4: tl.constexpr
    fp8_products: tl.constexpr
    q_unit: tl.constexpr
    key_unit: tl.constexpr
    key_slot_stride: tl.constexpr  # so that a thread's keys lie at constant offsets from one address
    high_slot_stride: tl.constexpr


@kernel("q", "keys")
def score_entries(
    q: tl.tuple,  # in the tuples a pointer is followed by its strides
    weights: tl.tensor,
    weights_token_stride: tl.tensor,
    weights_head_stride: tl.tensor,
    keys: tl.tuple,  # keys or lows, then highs, each with the strides of a page and a head; then the number of pages
    table: tl.tuple,
    key_scale: tl.tensor,
    key_scale_stride: tl.tensor,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    first_token: tl.tensor,
    request_count: tl.tensor,
    tokens: tl.tensor,
    requests: tl.tensor,
    counts: tl.tensor,
    unscored: tl.tensor,
    within: tl.tensor,
    within_row_stride: tl.tensor,
    within_stride: tl.tensor,
    scores: tl.tensor,
    columns: tl.tensor,
    scores_stride: tl.tensor,
    LISTS: tl.constexpr,  # of a product
    PRODUCTS: tl.constexpr,
    STAGES: tl.constexpr,
    S: tl.constexpr,
) -> None:
    TILE: tl.constexpr = PRODUCTS * LISTS
    program, kv_head = (tl.program_id(0) // S.kv_heads).to(tl.int64), (tl.program_id(0) % S.kv_heads).to(tl.int64)
    if offsets is None:
        first, end = program * TILE, (program + 1) * TILE
        request = tl.load(requests + first // S.groups).to(tl.int64)
    else:
        # Each request is cut into tiles from its own start. The first programs take the requests' first tiles. Each
        # other one stands for a multiple of TILE, and takes the later tile of that list's request that starts next.
        mark = (program - request_count) * TILE
        request = tl.where(mark < 0, program, tl.load(requests + mark // S.groups, mark >= 0, 0))
        own, exists = offsets + request * offsets_stride, (request >= 0) & (request < request_count)
        begin = clamp(tl.load(own, exists, 0).to(tl.int64) - first_token, tokens) * S.groups
        end = clamp(tl.load(own + offsets_stride, exists, 0).to(tl.int64) - first_token, tokens) * S.groups
        first = begin + tl.cdiv(tl.maximum(mark - begin, 0), TILE) * TILE
        end = tl.minimum(first + TILE, end)
        if (first >= end) | ((mark >= 0) & (mark <= begin)):
            return
    step = (request, kv_head, end, requests, counts, unscored, scores, scores_stride)

    inputs = (kv_head, end, weights_token_stride, weights_head_stride) + q  # noqa: RUF005
    queries: tl.tuple = ()
    unfit = tl.zeros([LISTS * S.head_lanes], tl.int1)
    for product in tl.static_range(PRODUCTS):
        query, weight = _load_queries(inputs, weights, first + product * LISTS, LISTS, S)
        if S.fp8_products:
            query = query.to(tl.float8e4nv, bitcast=True)
        elif S.q_fp8:
            query = formats.decode_fp8(query, S.q_fp8, S.native_fp8)
            query = formats.to_operand(query, tl.bfloat16 if S.fp4 else tl.float16)
        elif S.key_fp8 and query.dtype == tl.bfloat16:
            query, weight = _in_float16(query, weight)
            unfit |= weight != weight
        queries += (_operands(query, weight, S),)

    cache = (table[0] + request * table[1], table[2], columns, within_stride, kv_head) + keys  # noqa: RUF005
    scale = None if key_scale is None else key_scale + kv_head * key_scale_stride
    listed = None if within is None else within + first * within_row_stride
    if S.key_fp8 and q[0].dtype.element_ty == tl.bfloat16:  # noqa: SIM102 (this test is made when compiling)
        if tl.max(unfit.to(tl.int32)) != 0:  # rare, so a few lists at a time in bfloat16, which takes few registers
            FEW: tl.constexpr = max(16 // S.head_lanes, 1)
            for index in range(0, TILE, FEW):
                heads, factors = _load_queries(inputs, weights, first + index, FEW, S)
                few = _lists(step, first + index, FEW, S)
                _sweep((_operands(heads, factors, S),), few, cache, scale, listed, 1, S)
            return
    _sweep(queries, _lists(step, first, TILE, S), cache, scale, listed, STAGES, S)


@triton.jit
def _lists(step: tl.tuple, first: tl.tensor, COUNT: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """How many entries each is to score, and its row of the scores. Only bad offsets put other requests in a tile."""
    request, kv_head, end, requests, counts, unscored, scores, scores_stride = step
    own = first + tl.arange(0, COUNT)
    token = own // S.groups
    owners, seen = tl.load(requests + token, own < end, 0), tl.load(counts + token, own < end, 0)
    ends = tl.where((owners == request) & (seen > unscored), seen, 0)
    return ends, scores + ((token * S.kv_heads + kv_head) * S.groups + own % S.groups) * scores_stride


@triton.jit
def _load_queries(
    inputs: tl.tuple, weights: tl.tensor, first: tl.tensor, LISTS: tl.constexpr, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row and a weight for each head of `LISTS` lists. Spare lanes are zeros, or for a maximum repeat a head."""
    kv_head, end, weights_token_stride, weights_head_stride, q, q_token_stride, q_head_stride = inputs
    lane, element = tl.arange(0, LISTS * S.head_lanes), tl.arange(0, S.dim_lanes)
    own, member = first + lane // S.head_lanes, lane % S.head_lanes
    if S.score == "max":
        member = tl.minimum(member, S.heads - 1)
    elif LISTS >= _MANY_LISTS:
        own, member = first + lane % LISTS, lane // LISTS
    live = (own < end) & (member < S.heads)
    token, head = own // S.groups, (kv_head * S.groups + own % S.groups) * S.heads + member
    if weights is None:
        weight = tl.full(lane.shape, 1, tl.float32)
    else:
        weight = tl.load(weights + token * weights_token_stride + head * weights_head_stride, live, 0).to(tl.float32)
    rows = q + (token * q_token_stride + head * q_head_stride) * S.q_unit
    return tl.load(rows[:, None] + element, live[:, None] & (element < S.dim), 0), weight


@triton.jit
def _operands(query: tl.tensor, weight: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The weights, and the queries as they meet the keys. Of bounds, those that meet the lows, and then the highs."""
    query = formats.to_operand(_like_keys(query, weight.shape[0], S), query.dtype)
    if S.score != "max" or weight.shape[0] < _QUERY_ROWS:  # here, or Triton 3.9 would keep them in registers
        query = tl.trans(query)
    if S.score == "bounds":  # NaN goes to both
        zeros = tl.zeros_like(query)
        operands: tl.tuple = (weight, tl.where(query > 0, zeros, query), tl.where(query < 0, zeros, query))
    else:
        operands = (weight, query)
    return operands


@triton.jit
def _like_keys(x: tl.tensor, LANES: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Queries or FP8 codes, with their columns in the order in which they are multiplied."""
    if S.fp4:
        x = _dealt(tl.reshape(tl.permute(tl.reshape(x, [x.shape[0], x.shape[1] // 8, 2, 4]), 0, 1, 3, 2), x.shape))
    elif S.key_fp8 and not S.fp8_products and (S.score != "max" or LANES < _QUERY_ROWS):
        x = _dealt(x)
    return x


@triton.jit
def _sweep(
    queries: tl.tuple,
    lists: tl.tuple,
    cache: tl.tuple,
    key_scale: tl.tensor,
    listed: tl.tensor,
    STAGES: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Scores the program's split of the keys. `queries` has the `_operands` of each product."""
    ends, scores = lists
    table, table_stride, columns, within_stride = cache[:4]
    TRIPS: tl.constexpr = max(S.span // S.keys, 1)  # of a round
    COLUMNS: tl.constexpr = max(S.keys // S.span, 1)  # that a round fills
    seen, filled = tl.max(ends), ends
    if listed is not None:
        filled = tl.where(ends > 0, columns, 0)
    elif S.score == "max":
        filled = tl.cdiv(ends, S.block_size)
    rounds, seen_by_all = tl.cdiv(tl.max(filled), COLUMNS), tl.min(tl.where(ends > 0, ends, seen))
    share = tl.cdiv(rounds, tl.num_programs(1))
    begin, end = tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, rounds)
    source = (table, table_stride, seen, columns, within_stride)
    # This runs at most once. Without it, Hopper's matrix descriptors take the registers of every thread, which spill.
    for first in range(begin, end, columns):
        best = tl.full([COLUMNS, ends.shape[0]], float("-inf"), tl.float32)
        page, offset = _locate(first * TRIPS, source, listed, S)
        for trip in tl.range(first * TRIPS, end * TRIPS, num_stages=STAGES):
            if listed is not None:  # Triton 3.6 cannot make two dependent loads a trip early
                page, offset = _locate(trip, source, listed, S)
            sides, scale = _load_keys(cache[4:], page, offset, key_scale, queries[0], S)
            if listed is None:  # a trip early, so that the compiler gives all its pipeline stages to the keys
                page, offset = _locate(trip + 1, source, listed, S)

            column = trip // TRIPS * COLUMNS + tl.arange(0, COLUMNS)[:, None]
            if S.score == "max":
                results = _all_results(sides, queries, (scale, trip, seen_by_all), ends, S)
                part = tl.cast(trip, tl.int32) % TRIPS
                if TRIPS > 1:
                    results = tl.where(part == 0, results, _greater(best, results))
                    best = results
                tl.store(scores + column, results, column < tl.where(part == TRIPS - 1, filled, 0))
            else:
                tl.store(scores + column, _all_results(sides, queries, (), ends, S) * scale, column < filled)


@triton.jit
def _load_keys(
    pool: tl.tuple, page: tl.tensor, offset: tl.tensor, key_scale: tl.tensor, operands: tl.tuple, S: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """A trip's keys, or its lows and highs, as they meet `operands`. And their scale."""
    kv_head, keys, page_stride, head_stride, highs, high_page_stride, high_head_stride, pages = pool
    DTYPE: tl.constexpr = operands[1].dtype
    wide, element = page.to(tl.int64) + tl.zeros([S.keys], tl.int64), tl.arange(0, S.dim_lanes)
    exists = (wide >= 0) & (wide < pages)
    slot = offset.to(tl.int64)
    if len(offset.shape) == 0:
        slot = tl.arange(0, S.keys).to(tl.int64) + (slot if S.page_size > S.keys else 0)
    row = keys + kv_head * head_stride * S.key_unit + wide * page_stride * S.key_unit + slot * S.key_slot_stride
    readable = exists[:, None] & (element < S.dim)
    if S.fp4:
        key = _dealt(packed.load(row, slot, exists, 0, S.dim, DTYPE, S, BY_WORDS=True))
    elif S.fp8_products:  # loaded as bytes, keys would reach the tensor cores through registers
        key = tl.load(row.to(tl.pointer_type(tl.float8e4nv))[:, None] + element, readable, 0.0)
    else:
        key = tl.load(row[:, None] + element, readable, 0)
        if S.key_fp8:
            key = formats.decode_fp8(_like_keys(key, operands[0].shape[0], S), S.key_fp8, S.native_fp8)
    sides: tl.tuple = (key.to(DTYPE),)
    if S.score == "bounds":
        place = (kv_head * high_head_stride + wide * high_page_stride) * S.key_unit + slot * S.high_slot_stride
        sides += (tl.load((highs + place)[:, None] + element, readable, 0).to(DTYPE),)
    # A key's one scale is positive, so it can wait for the sums, and the products take the codes unrounded.
    scale = 1.0
    if key_scale is not None:
        scale = tl.load(key_scale)
    elif S.key_fp8:
        scale = tl.load(packed.scales_of(row, slot, S), exists, 0)[:, None]
    return sides, scale


@triton.jit
def _dealt(x: tl.tensor) -> tl.tensor:
    """Reorders columns, so that the pairs which a thread gives to tensor cores were neighbours, and take wide loads."""
    return tl.reshape(tl.permute(tl.reshape(x, [x.shape[0], 4, x.shape[1] // 8, 2]), 0, 2, 1, 3), x.shape)


@triton.jit
def _in_float16(query: tl.tensor, weight: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """FP8 keys widen to float16 in a quarter of the instructions, so bfloat16 queries go there to meet them.

    A power of two moves from each head to its weight. That is exact unless a head has an element below 2^-31 of its
    largest, and such a head gets a weight of NaN.
    """
    wide = query.to(tl.float32)
    magnitude = wide.to(tl.uint32, bitcast=True) & 0x7FFFFFFF
    exponent = tl.maximum((tl.max(magnitude, 1) >> 23).to(tl.int32) - 14, 1)
    inverse = (254 - exponent << 23).to(tl.float32, bitcast=True)
    fits = tl.min(magnitude - 1, 1) >= tl.maximum(exponent - 17, 0).to(tl.uint32) << 23  # zeros wrap round, and pass
    power = tl.where(fits, exponent << 23, 0x7FC00000).to(tl.float32, bitcast=True)
    return (wide * inverse[:, None]).to(tl.float16), weight * power


@triton.jit
def _entries(trip: tl.tensor, place: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The entry at each place of a trip. A block that is shorter than its span repeats its last key."""
    if S.score != "max" or S.span == S.block_size:
        entry = trip * S.keys + place
    else:
        index = tl.cast(trip, tl.int64) * S.keys + place
        entry = (index // S.span * S.block_size + tl.minimum(index % S.span, S.block_size - 1)).to(tl.int32)
    return entry


@triton.jit
def _locate(trip: tl.tensor, source: tl.tuple, listed: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each key's page, or -1, and its place there. If a trip never leaves its page, only the first key's."""
    table, table_stride, seen, columns, listed_stride = source
    entry = trip * S.keys
    if listed is not None:
        column = entry + tl.arange(0, S.keys)
        place = listed + (column // S.block_size).to(tl.int64) * listed_stride
        named = tl.load(place, column < columns, -1).to(tl.int64)
        entry = named * S.block_size + column % S.block_size
        entry = tl.where(formats.unsigned(named) < seen.to(tl.uint64), tl.minimum(entry, seen), seen).to(tl.int32)
    elif S.page_size % S.keys or (S.score == "max" and S.span != S.block_size):
        entry = _entries(trip, tl.arange(0, S.keys), S)
    unsigned = entry.to(tl.uint32)
    page = tl.load(table + (unsigned // S.page_size).to(tl.int64) * table_stride, entry < seen, -1)
    return page, (unsigned % S.page_size).to(tl.int32)


@triton.jit
def _all_results(sides: tl.tuple, queries: tl.tuple, pooling: tl.tuple, ends: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`[a trip's columns, lists]`, of one product or two."""
    if len(queries) == 2:
        first_ends, second_ends = tl.split(tl.trans(tl.reshape(ends, [2, ends.shape[0] // 2])))
        first = _all_results(sides, queries[:1], pooling, first_ends, S)
        both = tl.join(first, _all_results(sides, queries[1:], pooling, second_ends, S))
        results = tl.reshape(tl.permute(both, 0, 2, 1), [first.shape[0], ends.shape[0]])
    elif S.score == "max":
        results = _block_maxima(sides[0], queries[0], pooling, ends, S)
    else:
        results = _weighted_sums(sides, queries[0], S)
    return results


@triton.jit
def _weighted_sums(sides: tl.tuple, operands: tl.tuple, S: tl.constexpr) -> tl.tensor:
    weight, terms = operands[0], tl.dot(sides[0], operands[1], input_precision="ieee")
    if S.score == "bounds":
        terms = tl.dot(sides[1], operands[2], terms, input_precision="ieee")
    else:
        terms = _greater(terms, 0.0)
    LISTS: tl.constexpr = weight.shape[0] // S.head_lanes
    if LISTS >= _MANY_LISTS:
        sums = tl.sum(tl.reshape(terms * weight, [S.keys, S.head_lanes, LISTS]), 1)
    else:
        sums = tl.sum(tl.reshape(terms * weight, [S.keys, LISTS, S.head_lanes]), 2)
    return sums


@triton.jit
def _block_maxima(key: tl.tensor, operands: tl.tuple, pooling: tl.tuple, ends: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The weights are positive: they only undo `_in_float16`."""
    weight, query = operands
    scale, trip, seen_by_all = pooling
    LANES: tl.constexpr = weight.shape[0]
    SPAN: tl.constexpr = min(S.span, S.keys)
    if LANES >= _QUERY_ROWS:
        products = tl.dot(query, tl.trans(key), input_precision="ieee")
    else:
        products = tl.trans(tl.dot(key, query, input_precision="ieee"))
    if S.scales == "float32":  # a scale for all keys changes no pick
        products *= tl.trans(scale)
    if _entries(trip, S.keys - 1, S) >= seen_by_all:
        lane_ends = tl.reshape(tl.broadcast_to(ends[:, None], [ends.shape[0], S.head_lanes]), [LANES, 1])
        products = tl.where(_entries(trip, tl.arange(0, S.keys), S) < lane_ends, products, float("-inf"))
    maxima = _greatest(tl.reshape(products, [LANES, S.keys // SPAN, SPAN]), 2) * weight[:, None]
    return tl.trans(_greatest(tl.reshape(maxima, [ends.shape[0], S.head_lanes, S.keys // SPAN]), 1))


@triton.jit
def _greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _greatest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """NaN beats every number. The interpreter would call `_greater` for each element."""
    if _INTERPRETED:
        greatest = tl.where(tl.sum((x != x).to(tl.int32), AXIS) > 0, float("nan"), tl.max(x, AXIS))
    else:
        greatest = tl.reduce(x, AXIS, _greater)
    return greatest
