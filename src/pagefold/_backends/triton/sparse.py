"""Launches sparse attention: a kernel for each pair of selections, and one that combines if rows were split."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from pagefold._backends import faults, scratch
from pagefold._backends.triton import footprint, packed, prologue, sparse_kernels, tuning
from pagefold._backends.triton.constants import Constants, constants, is_compact
from pagefold._backends.triton.epilogue import Results
from pagefold._backends.triton.launch import Variants, alignments, as_bytes, on_device_of, outer_strides, with_stride
from pagefold._backends.triton.selections import Selected
from pagefold._backends.triton.softmax import query_factor
from pagefold._contract import settings
from pagefold._contract.calls import Launch, Scoring, Source, SparseCall
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import MAX_LENGTH

_MOST_SPLITS = 16
_LEAST_KEYS = 64  # of a split: with fewer, its partial is more to move than its keys


def tiling(gpu: tuning.Gpu, geometries: Sequence[Geometry]) -> tuning.Tiling:
    """A tile is heads of one token, as in decoding. It is the largest that suits every cache."""
    sliced, *others = (_sliced_tiling(gpu, geometry) for geometry in geometries)
    if sliced and all(others):
        return sliced
    tiles = [_tiling(gpu, geometry) for geometry in geometries]
    smallest = tuning.Tiling(*map(min, zip(*tiles, strict=True)))
    tile = smallest._replace(warps=min(tiles).warps)
    if len({(geometry.format.k.dtype, geometry.format.v.dtype) for geometry in geometries}) > 1:
        for geometry in geometries:
            tile = tuning.fitted(gpu, tile, geometry, query_layouts=2)
    return tile


def _sliced_tiling(gpu: tuning.Gpu, geometry: Geometry) -> tuning.Tiling | None:
    """For up to 32 rows on wide latents of 16 bits, if it suits them: see `slices`. The slots need registers too."""
    rows = tuning.tiling(gpu, geometry, 0, chosen=True).rows
    if rows > 32 or geometry.value_dim <= 256 or geometry.format.dtype.itemsize != 2:
        return None
    tile = tuning.Tiling(16, 16, 2, 3, 4) if rows <= 16 else tuning.Tiling(32, 32, 4, 2, 2)
    tile = tuning.with_parking(gpu, tile, geometry)
    stays = tile.resident * tuning.shared_bytes(gpu, tile, geometry, 0) <= gpu.shared_bytes
    return tile if stays and footprint.slices(gpu, tile, geometry) > 1 else None


def _tiling(gpu: tuning.Gpu, geometry: Geometry) -> tuning.Tiling:
    """The dense kernel's, but for up to 32 rows on wide latents of 16 bits that have no `_sliced_tiling`.

    A token has few blocks, so small programs that hide one another's waits beat one deep pipeline: on an H100 by 1.46
    times with 16 rows, and by 1.15 with 32.
    """
    dense = tuning.tiling(gpu, geometry, 0, chosen=True)
    if dense.warps == 1:  # a tile for planes, which this kernel does not make
        return tuning.fitted(gpu, tuning.Tiling(16, dense.keys, 2, 3, 4), geometry)
    if dense.rows > 32 or not geometry.latent or geometry.value_dim <= 256 or geometry.format.dtype.itemsize != 2:
        return dense
    small = tuning.Tiling(dense.rows, 32, 4, 2, 64 // dense.rows)
    fitting = gpu.shared_bytes // tuning.shared_bytes(gpu, small, geometry)
    return small._replace(resident=min(small.resident, fitting)) if fitting >= 2 else dense


def splits_of(gpu: tuning.Gpu, tile: tuning.Tiling, tiles: int, keys: int) -> int:
    """Into how many a row of up to `keys` is split, so that a small batch fills the GPU."""
    filling = gpu.processors * tile.resident // tiles
    return settings.forced_splits or max(1, min(filling, keys // _LEAST_KEYS, _MOST_SPLITS))


@functools.cache
def _constants(dense: Constants, piece: int, invariant: bool) -> Constants:
    sum_lanes = 1 if dense.rows.value >= 64 and not dense.unchained.value else dense.keys
    if dense.slices.value > 1:
        sum_lanes = dense.sum_lanes
    keeps_max = dense.keeps_max.value and not invariant
    return dataclasses.replace(dense, piece=piece, sum_lanes=sum_lanes, keeps_max=keeps_max, combine_splits=4)


def bind(like: SparseCall) -> Launch[SparseCall]:
    q, sources, scale, _, out, _, _, _, invariant = like
    tokens, heads, _ = q.shape
    if not tokens:
        return lambda *_: None
    if (factor := query_factor(scale, q.dtype)) != 1:
        usual = bind(like._replace(q=q.contiguous() * factor, scale=scale / factor))
        return lambda call: usual(call._replace(q=call.q.contiguous() * factor))
    gpu, latent = tuning.gpu_of(q.device), all(source.pool.latent for source in sources)
    geometries = [source.pool.geometry(q)._replace(latent=latent) for source in sources]
    tile = tiling(gpu, geometries)
    head_groups = tuning.packing(tile, geometries[0]).head_groups
    q_unit, (q_strides, out_strides) = outer_strides(q, out)

    piece = max(footprint.piece(gpu, tile, each) for each in geometries)  # the queries are loaded once for all
    layouts, fixed = [], []
    for index, (source, geometry) in enumerate(zip(sources, geometries, strict=True)):
        kv_unit, compact, layout = _bind_source(source, index)
        layouts.append(layout)
        dense = constants(gpu, geometry, 0, q_unit, kv_unit, compact, False, tile=tile)
        fixed.append(_constants(dense, piece, invariant))
    keys = sum(source.keys.shape[1] if isinstance(source.keys, Tensor) else MAX_LENGTH for source in sources)
    splits = 1 if invariant else splits_of(gpu, tile, tokens * head_groups, keys)
    pairs = triton.cdiv(len(sources), 2)
    all_splits, width = splits * pairs, tuning.widths(geometries[0]).value
    threads, word = tuning.threads(gpu, tile.warps, tile.resident), faults.word_for(q.device)
    attend = Variants(sparse_kernels.attend, num_stages=tile.stages, enable_fp_fusion=False, **threads)
    combine = Variants(sparse_kernels.combine, enable_fp_fusion=False)
    seats = gpu.processors * tile.resident if keys + 2 * tile.keys > tuning.run_keys(geometries[0]) else 0
    device, seat_floats = q.get_device(), 2 * seats * tile.rows * (width + 4)
    grid = tokens * head_groups * splits, 1, 1
    scoring = Scoring(scale)

    def launch(call: SparseCall) -> None:
        q, sources, _, sink_logits, out, lse, max_logits, _, _ = call
        partials = q.new_empty((tokens, heads, all_splits, width + 4), dtype=torch.float32) if all_splits > 1 else None
        taken, waiting = None, None
        if seats:
            taken, waiting, _, _ = scratch.for_launch(device, scratch.current_stream(device), seats, seat_floats)
        room = partials, waiting, taken, seats, word
        results = Results(out, out_strides, lse, heads, sink_logits, None, max_logits)
        given = [layout(source) for layout, source in zip(layouts, sources, strict=True)]
        kind = alignments(q, out, *(side for each in given for side in each.sides[::4]))
        with on_device_of(q):
            for pair in range(pairs):
                sizes = tokens, heads, head_groups, splits, pair * splits, all_splits, scoring
                both = *(*given[2 * pair :], None)[:2], *(*fixed[2 * pair :], None)[:2]
                attend.launch((pair, kind), grid, (q, *q_strides), results, *room, *sizes, *both)
            if all_splits > 1:
                combine.launch(kind, (tokens * heads, 1, 1), results, partials, heads, all_splits, fixed[0])

    return launch


def _bind_source(like: Source, index: int) -> tuple[int, bool, Callable[[Source], Selected]]:
    """A cache's `kv_unit` and `compact`, and the kernel's arguments for any source with the layout of this one."""
    k, v = packed.sides(like.pool)
    unit, (k_strides, v_strides) = outer_strides(k, v)
    slots = min(k.shape[0], 2**31 - 1) * k.shape[1]
    compact = slots < 2**31 and is_compact(k, k_strides, v_strides)
    codes = faults.selection_codes(index, like.lenient)

    def arguments(source: Source) -> Selected:
        pool, keys, lens, _ = source
        sides = as_bytes(pool.k), *k_strides, as_bytes(pool.v), *v_strides
        scales = prologue.scales_of(pool)
        if isinstance(keys, Tensor):
            token_stride, column_stride = keys.stride()
            listed = keys, None if column_stride == 1 else column_stride, *with_stride(lens), *codes
            return Selected(sides, scales, slots, token_stride, keys.shape[1], *listed)
        if not keys.buffers:
            raise ValueError("a plan was made by the CPU back end, but Triton is to run it: plan again")
        (table, table_width), rows = with_stride(keys.page_table), keys.rows
        return Selected(sides, scales, slots, table_width, len(rows), rows=rows, demands=keys.buffers[0], table=table)

    return unit, compact, arguments
