"""What an attention kernel is compiled for. No length is among it, so serving compiles nothing."""

import functools
import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends.triton import codings, footprint, packed, tuning
from pagefold._contract.geometry import Geometry


@dataclass(frozen=True, eq=False)
class Constants(packed.Storage):
    rows: tl.constexpr
    keys: tl.constexpr
    group: tl.constexpr  # query heads of a KV head
    tile_heads: tl.constexpr  # those of them that share a tile
    key_dim: tl.constexpr
    key_head: tl.constexpr  # see `footprint.Widths`
    key_tail: tl.constexpr
    value_dim: tl.constexpr
    value_width: tl.constexpr
    latent: tl.constexpr  # the key's first `key_head` columns are the value
    page_runs: tl.constexpr  # a block is so many equal runs of keys, each within a page. 0 if they are many
    k: tl.constexpr  # a `codings.Side`
    v: tl.constexpr
    q_unit: tl.constexpr  # see `launch.outer_strides`
    kv_unit: tl.constexpr
    compact: tl.constexpr  # offsets into the cache fit 32 bits of `kv_unit` (64 GiB): a tenth less time in prefill
    raw_scores: tl.constexpr  # products serve as scores, and the softmax's rate carries the scale
    unmasked_inner: tl.constexpr  # inner blocks get a loop of their own, with fewer instructions
    keeps_max: tl.constexpr  # in which the dense kernel takes `softmax.kept_weight`s
    skips_empty: tl.constexpr  # sweeps, which fill their pipeline too. The branch costs warpgroups more, in registers
    hoists: tl.constexpr  # work may move out of the loop over tiles: set for those that were timed quicker so
    spares_registers: tl.constexpr  # where warps have whole rows, whose sums leave few. Codes are better widened early
    movable_pages: tl.constexpr  # see `ranges.page_of`
    shares_offsets: tl.constexpr  # K and V, if their strides allow; see `prologue.cache_of`
    piece: tl.constexpr  # these four as `products` uses them
    turned: tl.constexpr
    unchained: tl.constexpr
    shares_rows: tl.constexpr  # two warpgroups share 64 rows, each with half of a block's keys
    slices: tl.constexpr  # see `footprint.slices`
    slices_values: tl.constexpr  # a decoded block then passes through shared memory once, for both products
    parks: tl.constexpr  # see `footprint.Tiling`
    settles: tl.constexpr  # a block of bytes is decoded once for all warps, and passes through shared memory again
    scale_columns: tl.constexpr  # see `codings.load_token_scales`
    sum_lanes: tl.constexpr  # a row's weights are summed in this many columns, so that threads need not meet
    combine_rows: tl.constexpr  # partials are combined in slabs of [combine_splits, combine_rows, value_width]
    combine_splits: tl.constexpr
    pair_rows: tl.constexpr  # rows of a slab where there are just two splits
    team: tl.constexpr  # of many splits, so many neighbours are combined first, side by side. 0 for none
    run_keys: tl.constexpr  # see `runs`
    segment: tl.constexpr  # see `tuning.Pass`
    transposed: tl.constexpr  # see `footprint.Tiling`
    block_size: tl.constexpr  # of chosen blocks, or 0
    tile_tokens: tl.constexpr  # the most of a tile, where no plan has made the tiles
    slope_step: tl.constexpr  # see `Scoring`


def is_compact(k: Tensor, *strides: tuple[int, ...]) -> bool:
    """`Constants.compact`, from the strides of K and V in `kv_unit`."""
    return all(k.shape[0] * page + k.shape[1] * slot < 2**32 for page, slot, _ in strides)


@functools.cache
def constants(
    gpu: tuning.Gpu,
    geometry: Geometry,
    wide: int,
    q_unit: int,
    kv_unit: int,
    compact: bool,
    raw_scores: bool,
    segment: int = 0,
    k_layout: codings.Layout = codings.ANY_LAYOUT,
    v_layout: codings.Layout = codings.ANY_LAYOUT,
    tile: tuning.Tiling | None = None,  # in place of the dense kernel's
    tile_tokens: int = 1,
    block_size: int = 0,
    slope_step: int = 0,
) -> Constants:
    if geometry.format.packing:  # whose tensor's strides are not those of its tokens' data
        k_layout = v_layout = codings.ANY_LAYOUT
    tile = tile or tuning.tiling(gpu, geometry, wide)
    heads, (key_head, key_tail, width) = tuning.packing(tile, geometry).heads, tuning.widths(geometry)
    slab_rows = max(1, 1024 * tile.warps // width)
    combine_rows = min(slab_rows, tile.rows if wide else triton.next_power_of_2(heads))
    k_planes, v_planes = footprint.in_planes(gpu, tile, geometry)
    k, v = codings.side(geometry.format.k, k_layout, k_planes), codings.side(geometry.format.v, v_layout, v_planes)
    by_warps = footprint.multiplies_by_warps(gpu, tile, geometry)
    shares_rows = tile.rows == 64 and tile.warps == 8 and geometry.latent and not by_warps
    whole_rows = footprint.gives_warps_whole_rows(gpu, tile, geometry)
    slices = footprint.slices(gpu, tile, geometry)
    fills_slices = slices > 1 and tile.rows == 8 * tile.warps  # with as many rows as they can take
    unchained = by_warps and not whole_rows and (tile.rows > 16 or geometry.latent)
    keeps_rows = whole_rows or fills_slices or tile.warps == 1 or (tile.rows >= 64 and not by_warps)  # within a warp
    multiplies = tile.rows >= 64 if segment else bool(wide) or (by_warps and not block_size)
    page_runs = tile.keys // math.gcd(tile.keys, geometry.page_size or 1)
    unmasked_inner = multiplies and geometry.q_dtype.itemsize == 2 and not shares_rows
    is_plain = not (geometry.format.k.is_quantised or geometry.format.v.is_quantised)
    is_broad_prefill = wide == 1 and width > 128 and is_plain and not geometry.latent
    has_range = geometry.q_dtype == torch.bfloat16  # for weights above 1
    is_busy = bool(wide) or fills_slices
    keeps_max = unmasked_inner and has_range and is_busy and not segment and (by_warps or gpu.arch == 90)
    return Constants(
        rows=tile.rows,
        keys=tile.keys,
        group=geometry.heads // geometry.kv_heads,
        tile_heads=heads,
        key_dim=geometry.key_dim,
        key_head=key_head,
        key_tail=key_tail,
        value_dim=geometry.value_dim,
        value_width=width,
        latent=geometry.latent,
        page_size=geometry.page_size or 1,
        page_runs=page_runs if page_runs <= 4 else 0,
        k=k,
        v=v,
        native_fp8=gpu.arch >= 89,
        **packed.format_fields(geometry.format.packing),
        q_unit=q_unit,
        kv_unit=kv_unit,
        compact=compact,
        raw_scores=raw_scores,
        unmasked_inner=unmasked_inner,
        keeps_max=keeps_max,
        skips_empty=by_warps or tile.rows < 64,
        hoists=not segment and (is_broad_prefill if by_warps else not keeps_max),
        spares_registers=whole_rows and is_plain,
        movable_pages=(whole_rows or keeps_max) and is_plain,
        shares_offsets=whole_rows or keeps_max,  # on sm_90 that costs the loop which rescales a tenth
        piece=footprint.piece(gpu, tile, geometry),
        turned=tile.rows == 8 and min(k.planes.value, v.planes.value) > 1,
        unchained=unchained,
        shares_rows=shares_rows,
        slices=slices,
        slices_values=slices > 1 and geometry.format.k.is_quantised,
        parks=tile.parks,
        settles=by_warps,
        scale_columns=footprint.scale_columns(tile),
        sum_lanes=1 if shares_rows else 8 if keeps_rows else tile.keys,
        team=0 if wide or width > 256 else 8,  # beside wider sums, it makes the main loop spill
        pair_rows=0 if wide else min(slab_rows, tile.rows),
        combine_rows=combine_rows,
        combine_splits=min(slab_rows // combine_rows, 8),
        run_keys=tuning.run_keys(geometry),
        segment=segment,
        transposed=tile.transposed,
        block_size=block_size,
        tile_tokens=tile_tokens,
        slope_step=slope_step,
    )
