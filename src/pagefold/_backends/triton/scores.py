"""Chooses the tiles and the grid of the indexer's scores, and launches `score_kernels`."""

import torch
import triton

from pagefold._backends.triton import formats, launch, packed, score_kernels, tuning
from pagefold._backends.triton.launch import as_bytes, on_device_of, outer_strides, padded
from pagefold._contract.calls import EntryScores

_WAVES = 2  # programs for each place on a processor, so that uneven requests even out
_FEWEST_KEYS = 512  # of a split of the longest possible row, to repay loading the queries
_DRAFT_TOKENS = 4  # requests with more than one new token count as having at least these, so that few tiles compile


def _is_fp4(call: EntryScores) -> bool:
    return (format := call.pool.format.packing) is not None and format.codes == "e2m1"


def _tiling(gpu: tuning.Gpu, call: EntryScores, lanes: int, sharing: bool, fp8: bool) -> tuple[tuning.Tiling, int]:
    """The tile of one product, and how many products a block of keys enters. `lanes` would hold a request's queries.

    While one program weighs its products, another's keep the tensor cores busy. The tiles for "relu" over 32 or 64
    heads of 128 are measured on an H100.
    """
    q, is_max, on_hopper = call.q, call.score == "max", gpu.arch == 90
    fewest, width = padded(q.shape[1] // call.groups), padded(q.shape[2]) * (2 if call.score == "bounds" else 1)
    query_bytes, key_bytes = width * (1 if fp8 else max(q.itemsize, 2)), width * call.pool.k.itemsize
    if q.dtype == torch.float32 or gpu.before_ampere:
        return _fitted(gpu, call, tuning.Tiling(fewest, 16, 8, 2, 2), 1, 4 * width, 4 * width)
    if lanes <= 64 or not sharing:
        resident = 4 if lanes <= 64 and lanes * width <= 64 * 128 and on_hopper else 2
        # Five stages of short keys have enough bytes in flight, and leave no room for more than `resident` programs.
        stages = 5 if on_hopper and key_bytes <= 128 and call.within is None and not is_max else 3
        tiling, products = tuning.Tiling(min(lanes, 128), 128 if is_max else 64, 4, stages, resident), 1
    elif is_max:  # fewer rows would wait for L2. With `fp8` there is room for two programs, whose work overlaps
        tiling, products = tuning.Tiling(128, 128, 8, 3, 2 if fp8 else 1), 2 if on_hopper and not fp8 else 1
    else:  # with `fp8`, weighing takes nearly as long as multiplying
        stages = 2 if fewest == 16 and key_bytes >= 256 and on_hopper else 3  # room to transpose many lists' sums
        tiling = tuning.Tiling(128, 64, 4, stages, 3 if fp8 and width <= 128 else 2)
        has_registers = width <= 128 or (call.score == "relu" and key_bytes == query_bytes)  # widened keys take more
        products = 2 if on_hopper and has_registers else 1
    return _fitted(gpu, call, tiling, products, query_bytes, key_bytes)


def _fitted(
    gpu: tuning.Gpu, call: EntryScores, tiling: tuning.Tiling, products: int, query_bytes: int, key_bytes: int
) -> tuple[tuning.Tiling, int]:
    """Shrunk until shared memory holds the queries, the keys in flight, and a trip's results on their way out."""
    rows, keys, head_lanes = tiling.rows, tiling.keys, triton.next_power_of_2(call.q.shape[1] // call.groups)
    pooled = call.block_size if call.score == "max" else 1
    asynchronous = 90 <= gpu.arch < 120 and call.q.dtype != torch.float32  # such a product holds its keys a trip longer
    buffers = tiling.stages - (not asynchronous)
    widened = query_bytes if key_bytes < query_bytes and (call.score == "max" or not asynchronous) else 0
    while True:
        results = max(4 * -(-keys // pooled) * rows * products // head_lanes, 2048) + 1024
        if rows * products * query_bytes + keys * (buffers * key_bytes + widened) + results <= gpu.shared_bytes:
            resident = min(tiling.resident, gpu.shared_bytes // (buffers * keys * key_bytes))
            return tiling._replace(rows=rows, keys=keys, resident=resident), products
        if keys > 64 or (keys > 16 and rows * products <= max(keys, padded(head_lanes))):
            keys //= 2
        elif products > 1:
            products = 1
        elif rows > padded(head_lanes):
            rows //= 2
        else:
            raise ValueError(
                f"q has shape {list(call.q.shape)}, which needs more than this GPU's {gpu.shared_bytes // 1024} KiB of "
                "shared memory: pass fewer heads in a group, or narrower ones"
            )


def run(call: EntryScores) -> None:
    q, pool, table, within, scores = call.q, call.pool, call.page_table, call.within, call.scores
    (tokens, heads, dim), gpu, requests = q.shape, tuning.gpu_of(q.device), table.shape[0]
    sides, format = packed.sides(pool)[: 2 if call.score == "bounds" else 1], pool.format.packing
    pages, page_size, kv_heads, _ = sides[0].shape
    q_fp8 = formats.mantissa_bits(q.dtype)
    key_fp8 = 3 if format and format.codes == "e4m3" else formats.mantissa_bits(pool.k.dtype)
    fp8_products = call.fp8_arithmetic and gpu.arch == 90 and q_fp8 == key_fp8 == 3 and padded(dim) >= 32

    heads, groups = heads // call.groups, call.groups // kv_heads
    new = tokens // max(requests, 1) if within is None else 1  # only tokens of one request share their keys
    head_lanes, lists = triton.next_power_of_2(heads), triton.next_power_of_2(groups)
    if new < 2:
        head_lanes = max(head_lanes, 16 // lists)
    lanes = lists * head_lanes if new < 2 else max(max(new, _DRAFT_TOKENS) * lists * head_lanes, 64)
    tiling, products = _tiling(gpu, call, lanes, new > 1, fp8_products)
    tile_lists = tiling.rows // head_lanes * products
    tiles = programs = -(-tokens * groups // tile_lists)
    offsets = call.query_offsets if groups % tile_lists else None  # else no tile passes the end of its token
    if offsets is not None:  # each request has a tile at least
        tiles, programs = max(tiles, requests * tokens // call.step_tokens), tiles + requests
    pooled = call.block_size if call.score == "max" else 1
    splits = max(_WAVES * tiling.resident * gpu.processors // (tiles * kv_heads), 1)
    splits = min(splits, -(-scores.shape[1] * pooled // _FEWEST_KEYS))

    q_unit, (q_strides,) = outer_strides(q)
    key_unit, strides = outer_strides(*sides)
    fixed = packed.constants(
        score_kernels.Constants,
        format,
        page_size=page_size,
        native_fp8=gpu.arch >= 89,
        score=call.score,
        kv_heads=kv_heads,
        groups=groups,
        heads=heads,
        dim=dim,
        head_lanes=head_lanes,
        dim_lanes=padded(dim),
        keys=tiling.keys,
        block_size=call.block_size,
        span=triton.next_power_of_2(pooled) if pooled < tiling.keys else -(-pooled // tiling.keys) * tiling.keys,
        q_fp8=q_fp8,
        key_fp8=key_fp8,
        fp4=_is_fp4(call),
        fp8_products=fp8_products,
        q_unit=q_unit,
        key_unit=key_unit,
        key_slot_stride=strides[0][1] * key_unit,
        high_slot_stride=strides[-1][1] * key_unit,
    )
    with on_device_of(q):
        score_kernels.score_entries.launch(
            (programs * kv_heads, splits),
            (as_bytes(q), *q_strides),
            *((None, 0, 0) if call.weights is None else (call.weights, *call.weights.stride())),
            (sides[0], *strides[0][::2], sides[-1], *strides[-1][::2], pages),
            (table, *table.stride()),
            *launch.with_stride(pool.k_scale),
            *(*launch.with_stride(offsets), call.first_token, requests),
            *(tokens, call.requests, call.counts, call.unscored),
            *((None, 0, 0) if within is None else (within, *within.stride())),
            *(scores, *scores.shape[1:], scores.stride(0)),
            *(tile_lists // products, products, tiling.stages, fixed),
            **tuning.threads(gpu, tiling.warps, tiling.resident),
        )
