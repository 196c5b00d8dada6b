"""The planner's last stage: tokens form tiles, and the tiles' blocks, laid end to end, are cut into equal stripes.

This is stream-K. A stripe shares at most its first and last tile with others. So it leaves at most two partials, and
their memory depends on the number of stripes alone. An invariant plan cuts only where `segments` allows.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends.triton import ranges, segments, tuning
from pagefold._backends.triton.launch import Arguments, kernel
from pagefold._backends.triton.records import BRANCH, CUT, MAX_LENGTH, ROW, SUMMARY_WORDS, TILE, Cut, Tile
from pagefold._contract.geometry import Geometry
from pagefold._contract.schedule import Capacity, Row, Vectors

TILE_OVERHEAD = tl.constexpr(1)  # what starting and finishing a tile costs, in blocks
_AT_ONCE = tl.constexpr(1024)


class Work(NamedTuple):
    """The buffers of one pass: int64 vectors."""

    tiles: Tensor  # a `Tile` for each of the most tiles
    cuts: Tensor  # a `Cut` for each of the most stripes, and one more


class Planned(NamedTuple):
    """A pass of a plan."""

    launch: tuning.Pass
    tile: tuning.Tiling
    work: slice  # where its `Work` lies among the buffers
    prefix_tile: tuning.Tiling | None


def _may_keep_whole(launch: tuning.Pass) -> bool:
    return bool(launch.wide) and not launch.forced


def vectors_of(launch: tuning.Pass, tile: tuning.Tiling, geometry: Geometry, capacity: Capacity) -> Vectors:
    """What a pass's `Work` is to be."""
    packing = tuning.packing(tile, geometry)
    # Each request, and the padding, may end in a tile that is not full. A compiler would guard on a plain `min`.
    tiles = capacity.tokens // packing.tokens + torch.sym_min(capacity.requests + 1, capacity.tokens // launch.fewest)
    tiles = torch.sym_max(torch.sym_min(tiles, capacity.tokens), 1)  # the planner may read the first, used or not
    stripes = torch.sym_max(launch.stripes, tiles) if _may_keep_whole(launch) else launch.stripes
    return (tiles * TILE.WIDTH, torch.int64), ((stripes + 1) * CUT.WIDTH, torch.int64)


def bind(launch: tuning.Pass, tile: tuning.Tiling, geometry: Geometry) -> Callable[..., Arguments]:
    """Makes the arguments of `write_work`, but its first."""
    packing = tuning.packing(tile, geometry)
    # Combining one row of a partial reads as many bytes as this fraction of a block.
    row_cost = 4 * tuning.widths(geometry).value / (tile.keys * head_bytes(geometry))
    rules = (
        (Row.KEY_OFFSET if geometry.page_size is None else Row.REQUEST).value,
        *(launch.fewest, launch.most, launch.stripes, int(_may_keep_whole(launch))),
        0.0 if launch.forced or launch.segment else packing.heads * row_cost,
        packing.tokens,
    )
    fixed = rules, tile.keys, launch.segment, triton.next_power_of_2(packing.tokens)
    tile_width, cut_width = len(Tile), len(Cut)

    def arguments(work: Work, rows: Tensor, demands: Tensor) -> Arguments:
        tiles, cuts = work
        sizes = rows.shape[0], tiles.numel() // tile_width, cuts.numel() // cut_width
        return tiles, cuts, rows, demands, sizes, *fixed

    return arguments


def head_bytes(geometry: Geometry) -> int:
    """Of a key and its value."""
    _, k, v = geometry.format
    return k.head_bytes(geometry.key_dim) + (0 if geometry.latent else v.head_bytes(geometry.value_dim))


@triton.jit
def _union(row: tl.tensor, member: tl.tensor, LO: tl.constexpr, HI: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Over each tile's tokens: the union of a range, then its intersection."""
    lo, hi = tl.load(row + LO, mask=member, other=0), tl.load(row + HI, mask=member, other=0)
    union_hi = tl.max(hi, 1)
    union_lo = tl.minimum(tl.min(tl.where(lo < hi, lo, MAX_LENGTH), 1), union_hi)
    return union_lo, union_hi, tl.max(lo, 1), tl.min(tl.where(member, hi, MAX_LENGTH), 1)


@triton.jit
def write_work(
    found: tl.tuple,  # by `prefixes`: the number of its stripes, its branches and their number; or None
    tiles: tl.tensor,
    cuts: tl.tensor,
    rows: tl.tensor,
    demands: tl.tensor,
    sizes: tl.tuple,
    rules: tl.tuple,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    TOKEN_SLOTS: tl.constexpr,
) -> None:
    """One program's job: `work_kernel`'s, or that of the last to end in the kernel of `prefixes`."""
    tokens, tile_capacity, cut_count = sizes
    source_column, fewest, most, stripes, may_keep_whole, combine_cost, tile_tokens = rules
    lane = tl.arange(0, _AT_ONCE).to(tl.int64)
    demand = tl.max(tl.load(demands + tl.arange(0, SUMMARY_WORDS)).to(tl.int64) & 0xFFFFFFFF)
    prefix_stripes = 0 if found is None else found[0]

    # List the tokens that begin a tile of this pass.
    tile_count = 0
    for base in range(0, tokens, _AT_ONCE):
        token = base + lane
        index = tl.load(rows + token * ROW.WIDTH + ROW.INDEX, mask=token < tokens, other=0)
        query_len = tl.load(rows + token * ROW.WIDTH + ROW.QUERY_LEN, mask=token < tokens, other=0)
        begins = (index % tile_tokens == 0) & (fewest <= query_len) & (query_len <= most)
        place = (tile_count + tl.cumsum(begins.to(tl.int32), 0) - 1).to(tl.int64)
        tl.store(tiles + place * TILE.WIDTH + TILE.TOKEN, token, mask=begins & (place < tile_capacity))
        tile_count += tl.sum(begins.to(tl.int32))
    tile_count = tl.minimum(tile_count, tile_capacity)
    tl.debug_barrier()

    # Describe each tile, and lay their blocks end to end.
    TILES: tl.constexpr = _AT_ONCE // TOKEN_SLOTS
    slot = tl.arange(0, TOKEN_SLOTS)[None, :]
    total = tl.zeros([], tl.int64)
    longest, heaviest_combine = 0, 0.0
    for base in range(0, tile_count, TILES):
        number = base + tl.arange(0, TILES).to(tl.int64)
        tile, exists = tiles + number * TILE.WIDTH, number < tile_count
        first = tl.load(tile + TILE.TOKEN, mask=exists, other=0)
        request = tl.load(rows + first * ROW.WIDTH + ROW.REQUEST, mask=exists, other=0)
        row = rows + (first[:, None] + slot) * ROW.WIDTH
        member = exists[:, None] & (slot < tile_tokens) & (first[:, None] + slot < tokens)
        shared_keys, sharer = 0, -1
        if found is not None:
            branch, has_branch = found[1] + request * BRANCH.WIDTH, exists & (request >= 0) & (request < found[2])
            shared_keys = tl.load(branch + BRANCH.SHARED_KEYS, mask=has_branch, other=0, cache_modifier=".cg")
            sharer = tl.load(branch + BRANCH.PLACE, mask=has_branch, other=0, cache_modifier=".cg")
        member &= tl.load(row + ROW.REQUEST, mask=member, other=0) == request[:, None]
        count = tl.sum(member.to(tl.int32), 1)
        lo, hi, inner_lo, inner_hi = _union(row, member, ROW.LO, ROW.HI)
        sink_lo, sink_hi, _, _ = _union(row, member, ROW.SINK_LO, ROW.SINK_HI)
        tree_start = tl.min(tl.load(row + ROW.TREE_START, mask=member, other=MAX_LENGTH), 1)
        if not SEGMENT:
            sink_hi = tl.minimum(sink_hi, lo)
        lo, inner_lo = tl.maximum(lo, shared_keys), tl.maximum(inner_lo, shared_keys)
        sink_blocks = ranges.blocks_in(sink_lo, sink_hi, KEYS)
        blocks = sink_blocks + tl.maximum(ranges.blocks_in(lo, hi, KEYS), 1 if SEGMENT else 0)
        cost = tl.where(exists, TILE_OVERHEAD + tl.maximum(blocks, 1), 0).to(tl.int64)
        source = tl.load(rows + first * ROW.WIDTH + source_column, mask=exists, other=0)

        tl.store(tile + TILE.COUNT, count, mask=exists)
        tl.store(tile + TILE.LO, lo, mask=exists)
        tl.store(tile + TILE.HI, hi, mask=exists)
        tl.store(tile + TILE.SINK_LO, sink_lo, mask=exists)
        tl.store(tile + TILE.SINK_HI, sink_hi, mask=exists)
        tl.store(tile + TILE.INNER_BEGIN, sink_blocks - lo // KEYS + tl.cdiv(inner_lo, KEYS), mask=exists)
        tl.store(
            tile + TILE.INNER_END, sink_blocks - lo // KEYS + tl.minimum(inner_hi, tree_start) // KEYS, mask=exists
        )
        tl.store(tile + TILE.SINK_BLOCKS, sink_blocks, mask=exists)
        tl.store(tile + TILE.BLOCKS, blocks, mask=exists)
        tl.store(tile + TILE.START, total + tl.cumsum(cost, 0) - cost + TILE_OVERHEAD, mask=exists)
        tl.store(tile + TILE.SOURCE, source, mask=exists)
        tl.store(tile + TILE.PLACE, tl.where(shared_keys > 0, sharer, -1), mask=exists)
        total += tl.sum(cost)
        longest = tl.maximum(longest, tl.max(blocks))
        heaviest_combine = tl.maximum(heaviest_combine, tl.max(blocks.to(tl.float32) * count * combine_cost))
    tl.debug_barrier()

    # One program combines all splits of a tile. With shorter stripes, that would take longer than computing a split.
    stripe_blocks = tl.maximum(tl.cdiv(total, stripes), tl.sqrt(heaviest_combine).to(tl.int64) + 1)
    # Many short tiles balance well enough whole, and then neighbours read the same keys at the same time, from L2.
    keep_whole = (may_keep_whole != 0) & (2 * longest <= stripe_blocks)
    # Nor does a split repay its partials if the longest tile is about a stripe. Forced and invariant ones have no cost.
    fits_a_stripe = (tile_count <= stripes) & (longest <= stripe_blocks + stripe_blocks // 16)
    keep_whole |= fits_a_stripe & (combine_cost > 0) & (prefix_stripes == 0)
    if SEGMENT:
        keep_whole &= tokens > tile_count  # decodes have no keys in common
        stripe_blocks = tl.where(keep_whole, 8 * stripe_blocks, stripe_blocks)  # at which no tile is split
        segments.choose_splits(tiles, tile_count, stripe_blocks, stripes, KEYS, SEGMENT // KEYS, _AT_ONCE)
    if prefix_stripes > 0:
        for base in range(0, tile_count, _AT_ONCE):
            tile, exists = tiles + (base + lane) * TILE.WIDTH, base + lane < tile_count
            first_stripe, splits = stripes_of(tile, exists, stripe_blocks)
            tl.store(tile + TILE.FIRST_STRIPE, first_stripe, mask=exists)
            tl.store(tile + TILE.STRIPES, splits, mask=exists)
    for base in range(0, cut_count, _AT_ONCE):
        stripe = base + lane
        number, block = tl.minimum(stripe, tile_count), tl.zeros([_AT_ONCE], tl.int64)
        if not keep_whole:
            number, block = locate(tiles, tile_count, stripe * stripe_blocks)
        if SEGMENT:
            number, block = segments.nearest_cut(tiles, tile_count, number, block, KEYS)
        cut, exists = cuts + stripe * CUT.WIDTH, stripe < cut_count
        tl.store(cut + CUT.TILE, number, mask=exists)
        tl.store(cut + CUT.BLOCK, block, mask=exists)
        tl.store(cut + CUT.STRIPE_BLOCKS, stripe_blocks, mask=exists)
        tl.store(cut + CUT.DEMAND, demand, mask=exists)
        tl.store(cut + CUT.PREFIX_STRIPES, prefix_stripes, mask=exists)


work_kernel = kernel("tiles", "cuts", "rows")(write_work.fn)


@triton.jit
def locate(tiles: tl.tensor, tile_count: tl.tensor, work: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first tile that is unfinished after `work`, and how many of its blocks are done."""
    finished = tl.zeros_like(work)
    jump = 1
    while 2 * jump <= tile_count:
        jump *= 2
    while jump > 0:
        exists = finished + jump <= tile_count
        last = tiles + (finished + jump - 1) * TILE.WIDTH
        end = tl.load(last + TILE.START, mask=exists) + tl.maximum(tl.load(last + TILE.BLOCKS, mask=exists), 1)
        finished += tl.where(exists & (end <= work), jump, 0)
        jump //= 2
    start = tl.load(tiles + finished * TILE.WIDTH + TILE.START, mask=finished < tile_count, other=0)
    return finished, tl.where(finished < tile_count, tl.maximum(work - start, 0), 0)


@triton.jit
def stripes_of(tile: tl.tensor, exists: tl.tensor, stripe_blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first that has some of a tile, and how many do.

    With more divisions of 64 bits in the attention kernel, ptxas would give up its uniform registers throughout.
    """
    work, blocks = tl.load(tile + TILE.START, mask=exists, other=0), tl.load(tile + TILE.BLOCKS, mask=exists, other=0)
    first = work // stripe_blocks
    return first, (work + tl.maximum(blocks, 1) - 1) // stripe_blocks - first + 1
