"""Launches sparse attention: a kernel for each pair of selections, and one that folds if rows were split."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends import settings
from pagefold._backends.interface import MAX_LENGTH, Geometry, Results, Source, SparseLaunch
from pagefold._backends.triton import gather, packed, tuning
from pagefold._backends.triton.constants import Constants, constants
from pagefold._backends.triton.launch import Relauncher, alignments, as_bytes, on_device_of, outer_strides, with_stride

_MOST_PIECES = 16
_LEAST_KEYS = 64  # of a piece: with fewer, its partial result is more to move than its keys
_NO_SOURCE = (None,) * gather.SOURCE_ARGUMENTS


def tiling(gpu: tuning.Gpu, geometries: Sequence[Geometry]) -> tuning.Tiling:
    """A tile is heads of one token, as in decoding. It is the largest that suits every cache."""
    tiles = [tuning.tiling(gpu, geometry, 0) for geometry in geometries]
    smallest = tuning.Tiling(*map(min, zip(*tiles, strict=True)))
    return smallest._replace(warps=min(tiles).warps)


def pieces_of(gpu: tuning.Gpu, tile: tuning.Tiling, tiles: int, keys: int) -> int:
    """Into how many a row of up to `keys` is split, so that a small batch fills the GPU."""
    return max(1, min(gpu.processors * tile.resident // tiles, keys // _LEAST_KEYS, _MOST_PIECES))


@functools.cache
def _constants(dense: Constants, tile: tuning.Tiling, heads: int) -> Constants:
    shares_rows = tile.rows == 64 and tile.warps == 8
    values = {"rows": tile.rows, "keys": tile.keys, "tile_heads": heads, "shares_rows": shares_rows}
    values["sum_lanes"] = 1 if tile.rows >= 64 else tile.keys
    return dataclasses.replace(dense, **{name: tl.constexpr(value) for name, value in values.items()})


def bind(q: Tensor, sources: Sequence[Source], scale: float, results: Results) -> SparseLaunch:
    tokens, heads, _ = q.shape
    if not tokens:
        return lambda *_: None
    gpu, latent = tuning.gpu_of(q.device), all(source.pool.latent for source in sources)
    geometries = [source.pool.geometry(q)._replace(latent=latent) for source in sources]
    tile = tiling(gpu, geometries)
    _, tile_heads, lanes = tuning.packing(tile, geometries[0])
    q_unit, (q_strides, out_strides) = outer_strides(q, results.out)

    layouts, fixed = [], []
    for source, geometry in zip(sources, geometries, strict=True):
        kv_unit, layout = _bind_source(source)
        layouts.append(layout)
        fixed.append(_constants(constants(gpu, geometry, 0, q_unit, kv_unit, False, False), tile, tile_heads))
    keys = sum(source.keys.shape[1] if isinstance(source.keys, Tensor) else MAX_LENGTH for source in sources)
    pieces, pairs = settings.forced_splits or pieces_of(gpu, tile, tokens * lanes, keys), triton.cdiv(len(sources), 2)
    parts, width = pieces * pairs, tuning.widths(geometries[0]).value
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    attend = Relauncher(gather.attend, **options, **({"maxnreg": tuning.registers(tile)} if gpu.arch else {}))
    fold = Relauncher(gather.fold, enable_fp_fusion=False)

    def launch(q: Tensor, sources: Sequence[Source], sink_logits: Tensor | None, results: Results) -> None:
        out, lse, tops = results
        partials = q.new_empty((tokens, heads, parts, width + 4), dtype=torch.float32) if parts > 1 else None
        ends = out, *out_strides, lse, tops, sink_logits
        given = [layout(source) for layout, source in zip(layouts, sources, strict=True)]
        pointers = (argument for each in given for argument in each if isinstance(argument, Tensor))
        kind = alignments(q, out), sink_logits is None, *((each.dtype, each.data_ptr() % 16) for each in pointers)
        with on_device_of(q):
            for pair in range(pairs):
                a, b = (*given[2 * pair :], _NO_SOURCE)[:2]
                sizes = heads, lanes, pieces, pair * pieces, parts, scale
                both = (*fixed[2 * pair :], None)[:2]
                grid = tokens * lanes * pieces, 1, 1
                attend.launch((pair, kind), grid, q, *q_strides, *ends, partials, *sizes, *a, *b, *both)
            if parts > 1:
                fold.launch(kind, (tokens * heads, 1, 1), *ends, partials, heads, parts, fixed[0])

    return launch


def _bind_source(like: Source) -> tuple[int, Callable[[Source], tuple[object, ...]]]:
    """The unit of a cache's strides, and the kernel's arguments for any source with the layout of this one."""
    k, v = packed.sides(like.pool)
    unit, (k_strides, v_strides) = outer_strides(k, v)
    pages = min(k.shape[0], 2**31 - 1)

    def arguments(source: Source) -> tuple[object, ...]:
        pool, keys, lens, _ = source
        cache = as_bytes(pool.k), *k_strides, as_bytes(pool.v), *v_strides, pages
        scales = *with_stride(pool.k_scale), *with_stride(pool.v_scale)
        if isinstance(keys, Tensor):
            return *cache, *scales, keys, *keys.stride(), keys.shape[1], *with_stride(lens), None, None, None
        if not keys.buffers:
            raise ValueError("a plan was made by the CPU back end, but Triton is to run it: plan again")
        return *cache, *scales, None, 0, 0, 0, None, 0, keys.rows, keys.page_table, keys.buffers[0]

    return unit, arguments
