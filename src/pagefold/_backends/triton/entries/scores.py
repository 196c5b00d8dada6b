"""The indexer's scores. A program takes a few tokens, and an equal share of the keys that they see.

Keys are the rows of each product, so the sum over heads stays mostly within a thread.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from pagefold._backends.entry_interface import EntryScores
from pagefold._backends.triton import formats, packed, tuning
from pagefold._backends.triton.launch import as_bytes, kernel, on_device_of, outer_strides, padded

_WAVES = 8  # programs for each processor, so that uneven requests even out
_FEWEST_KEYS = 512  # of a share of the longest possible row, to repay loading the queries


class _Tiling(NamedTuple):
    lanes: int  # (token, head) pairs, if tokens share their keys
    keys: int
    warps: int
    stages: int  # of which the table's loads take half


def _tiling(dtype: torch.dtype) -> _Tiling:
    return _Tiling(0, 16, 8, 2) if dtype == torch.float32 else _Tiling(128, 64, 4, 5)


def score_entries(call: EntryScores) -> None:
    q, pool, table, within, scores = call.q, call.pool, call.page_table, call.within, call.scores
    (tokens, heads, dim), gpu, tiling = q.shape, tuning.gpu_of(q.device), _tiling(q.dtype)
    # Tokens share their keys only if they are of one request.
    sharing = within is None and tokens >= 2 * table.shape[0]
    tile = max(tiling.lanes // padded(heads), 1) if sharing else 1
    tiles = triton.cdiv(tokens, tile)
    shares = min(triton.cdiv(_WAVES * gpu.processors, tiles), triton.cdiv(scores.shape[1], _FEWEST_KEYS))

    keys, format, native_fp8 = packed.sides(pool)[0], pool.format, gpu.arch >= 89
    q_unit, (q_strides,) = outer_strides(q)
    key_unit, ((page_stride, slot_stride, _),) = outer_strides(keys)
    with on_device_of(q):
        _score_entries[(tiles, shares)](
            *(as_bytes(q), *q_strides, tokens, call.weights, *call.weights.stride()),
            *(keys, page_stride, slot_stride, keys.shape[0], pool.k_scale, table, *table.stride()),
            *(call.requests, call.counts, call.unscored),
            *((None, 0, 0) if within is None else (within, *within.stride())),
            *(scores, *scores.shape[1:], scores.stride(0)),
            TOKENS=tile,
            HEADS=heads,
            DIM=dim,
            HEAD_LANES=padded(heads),
            DIM_LANES=padded(dim),
            KEYS=tiling.keys,
            PAGE_SIZE=keys.shape[1],
            BLOCK_SIZE=call.block_size,
            STORAGE=format and packed.constants(format, keys.shape[1], native_fp8),
            Q_FP8=formats.mantissa_bits(q.dtype),
            KEY_FP8=3 if format and format.codes == "e4m3" else formats.mantissa_bits(pool.k.dtype),
            FP4=format is not None and format.codes == "e2m1",
            NATIVE_FP8=native_fp8,
            Q_UNIT=q_unit,
            KEY_UNIT=key_unit,
            STAGES=tiling.stages,
            num_warps=tiling.warps,
        )


@kernel("q", "keys")
def _score_entries(
    q: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    tokens: tl.tensor,
    weights: tl.tensor,
    weights_token_stride: tl.tensor,
    weights_head_stride: tl.tensor,
    keys: tl.tensor,
    page_stride: tl.tensor,
    slot_stride: tl.tensor,
    pages: tl.tensor,
    key_scale: tl.tensor,
    table: tl.tensor,
    table_row_stride: tl.tensor,
    table_stride: tl.tensor,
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
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    DIM_LANES: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STORAGE: tl.constexpr,
    Q_FP8: tl.constexpr,
    KEY_FP8: tl.constexpr,
    FP4: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    Q_UNIT: tl.constexpr,
    KEY_UNIT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    first_token = tl.program_id(0).to(tl.int64) * TOKENS
    token = first_token + tl.arange(0, TOKENS)
    owners, unserved = tl.load(requests + token, token < tokens, 0), tl.load(counts + token, token < tokens, 0)
    unserved = tl.where(unserved > unscored, unserved, 0)

    lane, element = tl.arange(0, TOKENS * HEAD_LANES), tl.arange(0, DIM_LANES)
    lane_token, head = first_token + lane // HEAD_LANES, (lane % HEAD_LANES).to(tl.int64)
    live = (lane_token < tl.where(tl.max(unserved) > 0, tokens, 0)) & (head < HEADS)
    weight = tl.load(weights + lane_token * weights_token_stride + head * weights_head_stride, live, 0).to(tl.float32)
    rows = q + (lane_token * q_token_stride + head * q_head_stride) * Q_UNIT
    query = tl.load(rows[:, None] + element, live[:, None] & (element < DIM), 0)
    if Q_FP8:
        query = formats.to_operand(formats.decode_fp8(query, Q_FP8, NATIVE_FP8), tl.bfloat16 if FP4 else tl.float16)
    else:
        query = formats.to_operand(query, query.dtype)

    while tl.max(unserved) > 0:  # once for each request in the tile
        request = tl.min(tl.where(unserved > 0, owners, 2**31 - 1))
        ends = tl.where(owners == request, unserved, 0)
        unserved -= ends
        seen = tl.max(ends)
        if within is not None:
            ends = tl.zeros_like(ends) + columns
        blocks = tl.cdiv(tl.max(ends), KEYS)
        share = tl.cdiv(blocks, tl.num_programs(1))
        first = tl.program_id(1) * share
        for block in tl.range(first, tl.minimum(first + share, blocks), num_stages=STAGES):
            column = block * KEYS + tl.arange(0, KEYS)
            entry = column
            if within is not None:
                listed = within + first_token * within_row_stride + (column // BLOCK_SIZE).to(tl.int64) * within_stride
                named = tl.load(listed, column < columns, -1).to(tl.int64)
                entry = tl.where((named >= 0) & (named < seen), named * BLOCK_SIZE + column % BLOCK_SIZE, seen)
            place = request.to(tl.int64) * table_row_stride + (entry // PAGE_SIZE).to(tl.int64) * table_stride
            page = tl.load(table + place, entry < seen, -1).to(tl.int64)
            exists, offset = (page >= 0) & (page < pages), (entry % PAGE_SIZE).to(tl.int64)
            row = keys + (page * page_stride + offset * slot_stride) * KEY_UNIT
            if FP4:
                key = packed.load(row, offset, exists, 0, DIM, STORAGE)
            else:
                key = tl.load(row[:, None] + element, exists[:, None] & (element < DIM), 0)
                if KEY_FP8:
                    key = formats.decode_fp8(key, KEY_FP8, NATIVE_FP8)

            products = tl.dot(key.to(query.dtype), tl.trans(query), input_precision="ieee")
            terms = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight
            sums = tl.sum(tl.reshape(terms, [KEYS, TOKENS, HEAD_LANES]), 2)
            # A key's one scale is positive, so it can wait until here, and the product takes the codes unrounded.
            if key_scale is not None:
                sums *= tl.load(key_scale)
            elif KEY_FP8:
                sums *= tl.load(packed.scales_of(row, offset, STORAGE), exists, 0)[:, None]
            tl.store(scores + token * scores_stride + column[:, None], sums, column[:, None] < ends)
