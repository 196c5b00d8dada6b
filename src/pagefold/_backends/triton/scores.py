"""The indexer's scores. A program takes a few tokens, and one split of the keys that they see.

Keys are the rows of each product, so the sum over heads stays mostly within a thread.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pagefold._backends.triton import formats, packed, tuning
from pagefold._backends.triton.launch import as_bytes, kernel, on_device_of, outer_strides, padded
from pagefold._contract.calls import EntryScores

_WAVES = 2  # programs for each place on a processor, so that uneven requests even out
_FEWEST_KEYS = 512  # of a split of the longest possible row, to repay loading the queries


@dataclass(frozen=True, eq=False)
class _Constants(packed.Storage):
    heads: tl.constexpr
    dim: tl.constexpr
    head_lanes: tl.constexpr
    dim_lanes: tl.constexpr
    keys: tl.constexpr
    block_size: tl.constexpr
    q_fp8: tl.constexpr
    key_fp8: tl.constexpr
    fp4: tl.constexpr
    fp8_products: tl.constexpr
    q_unit: tl.constexpr
    key_unit: tl.constexpr
    slot_stride: tl.constexpr  # so that a thread's keys lie at constant offsets from one address


def _tiling(
    gpu: tuning.Gpu, dtype: torch.dtype, head_lanes: int, sharing: bool, fp8: bool
) -> tuple[tuning.Tiling, int]:
    """The tile of one product, and how many products a block of keys enters. Measured on an H100.

    While one program weighs its products, another's keep the tensor cores busy.
    """
    if dtype == torch.float32 or gpu.before_ampere:
        return tuning.Tiling(head_lanes, 16, 8, 2, 2), 1
    if not sharing:
        return tuning.Tiling(head_lanes, 64, 4, 3, 4 if head_lanes <= 64 and gpu.arch == 90 else 2), 1
    if fp8:  # weighing now takes nearly as long as multiplying
        return tuning.Tiling(128, 64, 4, 3, 3), 2
    return tuning.Tiling(128, 64, 4, 3, 2), 2 if gpu.arch == 90 else 1


def run(call: EntryScores) -> None:
    q, pool, table, within, scores = call.q, call.pool, call.page_table, call.within, call.scores
    (tokens, heads, dim), gpu = q.shape, tuning.gpu_of(q.device)
    keys, format = packed.sides(pool)[0], pool.format.packing
    q_fp8 = formats.mantissa_bits(q.dtype)
    key_fp8 = 3 if format and format.codes == "e4m3" else formats.mantissa_bits(pool.k.dtype)
    fp8_products = call.fp8_arithmetic and gpu.arch == 90 and q_fp8 == key_fp8 == 3 and padded(dim) >= 32
    sharing = within is None and tokens >= 2 * table.shape[0]  # tokens share their keys only if they are of one request
    tiling, products = _tiling(gpu, q.dtype, padded(heads), sharing, fp8_products)
    if gpu.before_ampere and 4 * (tiling.rows + tiling.keys) * padded(dim) > gpu.shared_bytes:
        raise ValueError(
            f"q has shape {list(q.shape)}, which needs more than this GPU's {gpu.shared_bytes // 1024} KiB of shared "
            "memory: pass at most 64 heads, or heads of at most 64 elements"
        )
    tile_tokens = tiling.rows // padded(heads)
    tiles = -(-tokens // (tile_tokens * products))
    splits = max(_WAVES * tiling.resident * gpu.processors // tiles, 1)
    splits = min(splits, -(-scores.shape[1] // _FEWEST_KEYS))

    q_unit, (q_strides,) = outer_strides(q)
    key_unit, ((page_stride, slot_stride, _),) = outer_strides(keys)
    fixed = packed.constants(
        _Constants,
        format,
        page_size=keys.shape[1],
        native_fp8=gpu.arch >= 89,
        heads=heads,
        dim=dim,
        head_lanes=padded(heads),
        dim_lanes=padded(dim),
        keys=tiling.keys,
        block_size=call.block_size,
        q_fp8=q_fp8,
        key_fp8=key_fp8,
        fp4=format is not None and format.codes == "e2m1",
        fp8_products=fp8_products,
        q_unit=q_unit,
        key_unit=key_unit,
        slot_stride=slot_stride * key_unit,
    )
    with on_device_of(q):
        _score_entries.launch(
            (tiles, splits),
            (as_bytes(q), *q_strides),
            (call.weights, *call.weights.stride()),
            (keys, page_stride, keys.shape[0]),
            (table, *table.stride()),
            *(pool.k_scale, tokens, call.requests, call.counts, call.unscored),
            *((None, 0, 0) if within is None else (within, *within.stride())),
            *(scores, *scores.shape[1:], scores.stride(0)),
            *(tile_tokens, products, tiling.stages, fixed),
            **tuning.threads(gpu, tiling.warps, tiling.resident),
        )


@kernel("q", "keys")
def _score_entries(
    q: tl.tuple,  # in these a pointer is followed by its strides
    weights: tl.tuple,
    keys: tl.tuple,  # and this one by the number of pages
    table: tl.tuple,
    key_scale: tl.tensor,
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
    TOKENS: tl.constexpr,
    PRODUCTS: tl.constexpr,
    STAGES: tl.constexpr,
    S: tl.constexpr,
) -> None:
    first_token = tl.program_id(0).to(tl.int64) * (PRODUCTS * TOKENS)
    token = first_token + tl.arange(0, PRODUCTS * TOKENS)
    owners, unserved = tl.load(requests + token, token < tokens, 0), tl.load(counts + token, token < tokens, 0)
    unserved = tl.where(unserved > unscored, unserved, 0)

    inputs, cache = q + weights, keys + table
    end = first_token + tl.max(tl.where(unserved > 0, tl.arange(1, PRODUCTS * TOKENS + 1), 0))
    queries: tl.tuple = ()
    unfit = tl.zeros([TOKENS * S.head_lanes], tl.int1)
    for product in tl.static_range(PRODUCTS):
        first = first_token + product * TOKENS
        query, weight = _load_queries(inputs, first, end, TOKENS, S)
        if S.fp8_products:
            query = query.to(tl.float8e4nv, bitcast=True)
        elif S.q_fp8:
            query = formats.decode_fp8(query, S.q_fp8, S.native_fp8)
            query = formats.to_operand(query, tl.bfloat16 if S.fp4 else tl.float16)
        elif S.key_fp8 and query.dtype == tl.bfloat16:
            query, weight = _in_float16(query, weight)
            unfit |= weight != weight
        queries += ((_as_operand(query, (S.fp4 or S.key_fp8) and not S.fp8_products), weight),)

    listed = None if within is None else within + first_token * within_row_stride
    if S.key_fp8 and q[0].dtype.element_ty == tl.bfloat16:  # noqa: SIM102 (this test is made when compiling)
        if tl.max(unfit.to(tl.int32)) != 0:  # rare, so a token at a time in bfloat16, which takes few registers
            for index in range(PRODUCTS * TOKENS):
                own = first_token + index
                heads, factors = _load_queries(inputs, own, end, 1, S)
                alone = own + tl.arange(0, 1)
                owner, count = tl.load(requests + alone, alone < end, 0), tl.load(counts + alone, alone < end, 0)
                row = (owner, count, scores + alone * scores_stride, columns)
                operands = ((_as_operand(heads, True), factors),)
                _sweep(operands, row, cache, key_scale, listed, within_stride, 1, 1, S)
            return
    tile = (owners, unserved, scores + token * scores_stride, columns)
    _sweep(queries, tile, cache, key_scale, listed, within_stride, TOKENS, STAGES, S)


@triton.jit
def _load_queries(
    inputs: tl.tuple, first: tl.tensor, end: tl.tensor, TOKENS: tl.constexpr, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row and a weight for each head of `TOKENS` tokens. Those from `end` on are zeros."""
    q, q_token_stride, q_head_stride, weights, weights_token_stride, weights_head_stride = inputs
    lane, element = tl.arange(0, TOKENS * S.head_lanes), tl.arange(0, S.dim_lanes)
    token, head = first + lane // S.head_lanes, (lane % S.head_lanes).to(tl.int64)
    live = (token < end) & (head < S.heads)
    weight = tl.load(weights + token * weights_token_stride + head * weights_head_stride, live, 0).to(tl.float32)
    rows = q + (token * q_token_stride + head * q_head_stride) * S.q_unit
    return tl.load(rows[:, None] + element, live[:, None] & (element < S.dim), 0), weight


@triton.jit
def _as_operand(query: tl.tensor, DEALT: tl.constexpr) -> tl.tensor:
    if DEALT:
        query = _dealt(query)
    return tl.trans(formats.to_operand(query, query.dtype))


@triton.jit
def _sweep(
    queries: tl.tuple,
    tile: tl.tuple,
    cache: tl.tuple,
    key_scale: tl.tensor,
    listed: tl.tensor,
    within_stride: tl.tensor,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Scores the program's split of the keys. `queries` has the operand and the weights of each product."""
    owners, unserved, scores, columns = tile
    keys, page_stride, pages, table, table_row_stride, table_stride = cache
    element = tl.arange(0, queries[0][0].shape[0])
    while tl.max(unserved) > 0:  # once for each request in the tile
        request = tl.min(tl.where(unserved > 0, owners, 2**31 - 1))
        ends = tl.where(owners == request, unserved, 0)
        unserved -= ends
        seen = tl.max(ends)
        if listed is not None:
            ends = tl.zeros_like(ends) + columns
        blocks = tl.cdiv(tl.max(ends), S.keys)
        split_blocks = tl.cdiv(blocks, tl.num_programs(1))
        first = tl.program_id(1) * split_blocks
        source = (table + request.to(tl.int64) * table_row_stride, table_stride, seen, columns, within_stride)
        page, offset = _locate(first, source, listed, S)
        for block in tl.range(first, tl.minimum(first + split_blocks, blocks), num_stages=STAGES):
            if listed is not None:  # Triton 3.6 cannot make two dependent loads a trip early
                page, offset = _locate(block, source, listed, S)
            wide = page.to(tl.int64) + tl.zeros([S.keys], tl.int64)
            exists = (wide >= 0) & (wide < pages)
            slot = offset.to(tl.int64)
            if len(offset.shape) == 0:
                slot = tl.arange(0, S.keys).to(tl.int64) + (slot if S.page_size > S.keys else 0)
            row = keys + wide * page_stride * S.key_unit + slot * S.slot_stride
            if S.fp4:
                key = _dealt(packed.load(row, slot, exists, 0, S.dim, queries[0][0].dtype, S))
            elif S.fp8_products:  # loaded as bytes, keys would reach the tensor cores through registers
                codes = row.to(tl.pointer_type(tl.float8e4nv))
                key = tl.load(codes[:, None] + element, exists[:, None] & (element < S.dim), 0.0)
            else:
                key = tl.load(row[:, None] + element, exists[:, None] & (element < S.dim), 0)
                if S.key_fp8:
                    key = formats.decode_fp8(_dealt(key), S.key_fp8, S.native_fp8)
            key = key.to(queries[0][0].dtype)
            # A key's one scale is positive, so it can wait for the sums, and the products take the codes unrounded.
            scale = 1.0
            if key_scale is not None:
                scale = tl.load(key_scale)
            elif S.key_fp8:
                scale = tl.load(packed.scales_of(row, slot, S), exists, 0)[:, None]
            if listed is None:  # a trip early, so that the compiler gives all its pipeline stages to the keys
                page, offset = _locate(block + 1, source, listed, S)

            sums = _all_sums(key, queries, TOKENS)
            column = block * S.keys + tl.arange(0, S.keys)[:, None]
            tl.store(scores + column, sums * scale, column < ends)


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
def _locate(block: tl.tensor, source: tl.tuple, listed: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each key's page, or -1, and its place there. If a block never leaves its page, only the first key's."""
    table, table_stride, seen, columns, listed_stride = source
    entry = block * S.keys
    if listed is not None:
        column = entry + tl.arange(0, S.keys)
        place = listed + (column // S.block_size).to(tl.int64) * listed_stride
        named = tl.load(place, column < columns, -1).to(tl.int64)
        entry = named * S.block_size + column % S.block_size
        entry = tl.where((named >= 0) & (named < seen), tl.minimum(entry, seen), seen).to(tl.int32)
    elif S.page_size % S.keys:
        entry += tl.arange(0, S.keys)
    unsigned = entry.to(tl.uint32)
    page = tl.load(table + (unsigned // S.page_size).to(tl.int64) * table_stride, entry < seen, -1)
    return page, (unsigned % S.page_size).to(tl.int32)


@triton.jit
def _all_sums(key: tl.tensor, queries: tl.tuple, TOKENS: tl.constexpr) -> tl.tensor:
    """`[keys, products * TOKENS]`."""
    if len(queries) == 1:
        sums = _weighted_sums(key, queries[0], TOKENS)
    else:
        HALF: tl.constexpr = len(queries) // 2
        both = tl.join(_all_sums(key, queries[:HALF], TOKENS), _all_sums(key, queries[HALF:], TOKENS))
        sums = tl.reshape(tl.permute(both, 0, 2, 1), [key.shape[0], len(queries) * TOKENS])
    return sums


@triton.jit
def _weighted_sums(key: tl.tensor, queries: tl.tuple, TOKENS: tl.constexpr) -> tl.tensor:
    """`[keys, TOKENS]`."""
    query, weight = queries
    terms = tl.maximum(tl.dot(key, query, input_precision="ieee"), 0.0, propagate_nan=tl.PropagateNan.ALL) * weight
    return tl.sum(tl.reshape(terms, [key.shape[0], TOKENS, weight.shape[0] // TOKENS]), 2)
