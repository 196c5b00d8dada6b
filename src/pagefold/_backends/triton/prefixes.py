"""The keys of a node of the radix tree move into prefix tiles, where one read serves many requests' tokens.

Such a node is a *level* of its tokens. The tiles are laid end to end and cut into stripes, as `scheduler` does with the
others, and `prefix_tiles` attends to them.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends import scratch
from pagefold._backends.triton import radix_order, scheduler, tuning
from pagefold._backends.triton.launch import Arguments, Variants, kernel
from pagefold._backends.triton.radix_order import COHORT, at, follow
from pagefold._backends.triton.records import (
    BRANCH,
    CUT,
    MEMBER,
    PREFIX_BLOCK,
    SHORTEST_PREFIX,
    TILE,
    Branch,
    Cut,
    Member,
    Tile,
)
from pagefold._backends.triton.scheduler import TILE_OVERHEAD, Planned
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import SHARING_KEYS
from pagefold._contract.schedule import Schedule, Step

MOST_REQUESTS = 8 * COHORT.value
_LEAST_SAVED_BYTES = 1_250_000  # for each processor. Sharing costs 25 us on an H200, in which L2 delivers about these
_SHORTEST, _MOST_MEAN_LEVELS = SHORTEST_PREFIX.value, 16
# In sixteenths of what a block costs a decode tile: that; a level, for each of its tiles; and for each of its tokens.
_READ_COST, _LEVEL_COST, _PARTIAL_COST = tl.constexpr(16), tl.constexpr(48), tl.constexpr(8)


class Layout(NamedTuple):
    """Of a plan's int64 buffer, which begins with the cuts: where each other list does."""

    branches: int
    first_members: int  # for each token that shares: the one at its top level
    members: int
    tiles: int


class Sizes(NamedTuple):
    layout: Layout
    words: int  # of the buffer
    places: int  # the most tokens that share
    members: int  # each needs a partial, so they are as many and a fixed number more


@functools.cache
def tiling(gpu: tuning.Gpu, geometry: Geometry, own: tuning.Tiling) -> tuning.Tiling | None:
    """Of prefix tiles, which run in the kernel of the decode tiles `own`. None if they would hold just one token."""
    rows, group = max(own.rows, 16), geometry.heads // geometry.kv_heads
    if geometry.q_dtype.itemsize == 2 and not gpu.before_ampere:
        # Sums take a quarter of the registers, or half over a latent, whose queries stay in shared memory.
        registers = min(65536 // own.resident, 256 * 32 * own.warps) // (2 if geometry.latent else 4)
        most = 32 if geometry.latent or 90 <= gpu.arch < 120 else 64  # more rows would there need other instructions
        while 2 * rows <= most and 2 * rows * max(tuning.widths(geometry)) <= registers:
            rows *= 2

    def fits(tile: tuning.Tiling) -> bool:
        stays = own.resident * tuning.shared_bytes(gpu, tile, geometry, 0) <= gpu.shared_bytes
        return stays and tuning.shared_bytes(gpu, tile, geometry) <= gpu.shared_bytes

    shapes = (rows, own.keys), (rows, min(own.keys, 32)), (max(rows // 2, own.rows), own.keys)
    tiles = (own._replace(rows=rows, keys=keys) for rows, keys in shapes if rows > own.rows)
    best = next(filter(fits, (tuning.with_parking(gpu, tile, geometry) for tile in tiles)), own)
    return best if best.rows >= 2 * group and own.rows >= group else None


def most_tokens(own: tuning.Tiling, geometry: Geometry) -> int:
    """Of a request that shares. Scratch memory has room for so many of each."""
    return min(tuning.packing(own, geometry).tokens, 4)


def sizes_of(gpu: tuning.Gpu, planned: Planned, geometry: Geometry, tokens: int, requests: int) -> Sizes:
    """For that capacity, which may be symbolic."""
    assert planned.prefix_tile
    requests = torch.sym_min(requests, MOST_REQUESTS)
    places = torch.sym_min(tokens, requests * most_tokens(planned.tile, geometry))
    members = torch.sym_min(_MOST_MEAN_LEVELS * places, places + max(256 * gpu.processors // geometry.heads, 512))
    tiles = members // tuning.packing(planned.prefix_tile, geometry).tokens + requests
    lengths = (planned.launch.stripes + 1) * len(Cut), requests * -(-len(Branch) // 2), tokens, members * len(Member)
    layout = Layout(*itertools.accumulate(lengths))
    return Sizes(layout, layout.tiles + tiles * len(Tile), places, members)


def least_saved_keys(gpu: tuning.Gpu, launch: tuning.Pass, geometry: Geometry) -> int:
    """A cohort with fewer keys in common shares none."""
    key_bytes = geometry.kv_heads * scheduler.head_bytes(geometry)
    least = 0 if launch.forced else _LEAST_SAVED_BYTES * gpu.processors // key_bytes
    return min(max(least, _SHORTEST), SHARING_KEYS)


def may_share(table: Tensor, page_size: int, least_keys: int) -> bool:
    """As far as its shape tells. A step or a plan that is too small needs no kernel that could."""
    requests, columns = table.shape
    return columns * page_size >= _SHORTEST and (requests - 1) * columns * page_size >= least_keys


def bind(
    gpu: tuning.Gpu, planned: Planned, geometry: Geometry, device: int
) -> Callable[[Schedule, Step, Arguments], bool]:
    """`find` also runs `scheduler.write_work` on those arguments. It returns False at once if nothing can be shared."""
    (launch, own, _, tile), page_size = planned, geometry.page_size
    assert page_size and tile
    least_keys, tile_cost = least_saved_keys(gpu, launch, geometry), _READ_COST.value * (3 + tile.rows // own.rows) // 4
    numbers = (
        *(page_size, most_tokens(own, geometry), least_keys // PREFIX_BLOCK.value, launch.stripes),
        *(tuning.packing(tile, geometry).tokens, PREFIX_BLOCK.value // tile.keys, tile_cost, launch.forced),
    )
    finder = Variants(_find_prefixes, num_warps=8, enable_fp_fusion=False)
    known_sizes = functools.lru_cache(1024)(functools.partial(sizes_of, gpu, planned, geometry))

    def find(schedule: Schedule, step: Step, work: Arguments) -> bool:
        _, _, _, rows, buffers, table = schedule
        if table is None or step.page_table is None or not may_share(step.page_table, page_size, least_keys):
            return False
        offsets, (most_requests, width) = step.query_offsets, table.shape
        requests, stride = min(step.seq_lens.shape[0], MOST_REQUESTS), offsets.stride(0)
        layout, _, _, room = known_sizes(rows.shape[0], most_requests)
        arrivals = scratch.for_launch(device, scratch.current_stream(device), 1, 0).counters
        own = buffers[-1], layout, room, arrivals, offsets, stride, table, width, numbers
        finder.launch((offsets.dtype, stride < 2**31, width < 2**31), (requests, 1, 1), *own, *work)
        return True

    return find


@kernel("own_tiles", "own_cuts", "rows")
def _find_prefixes(
    cuts: tl.tensor,
    layout: tl.tuple,
    room: tl.tensor,  # for members
    arrivals: tl.tensor,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    numbers: tl.tuple,
    own_tiles: tl.tensor,  # from here on as `scheduler.write_work` takes them
    own_cuts: tl.tensor,
    rows: tl.tensor,
    demands: tl.tensor,
    sizes: tl.tuple,
    rules: tl.tuple,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    TOKEN_SLOTS: tl.constexpr,
) -> None:
    """A program finds one request's branch, and the last to end does all the rest.

    Requests of up to `most_tokens` share, if their cohort saves `least_saved` `PREFIX_BLOCK`s. Such a block takes a
    tile `trips`, at a `tile_cost` beside `_READ_COST`. If `forced`, every node is a level, as far as there is room.
    """
    page_size, most_tokens, least_saved, stripes, tile_tokens, trips, tile_cost, forced = numbers
    step, requests = (rows, sizes[0], demands, offsets, offsets_stride, most_tokens), tl.num_programs(0)
    tiles, members, first_members = cuts + layout.tiles, cuts + layout.members, cuts + layout.first_members
    branches = (cuts + layout.branches).to(tl.pointer_type(tl.int32))
    radix_order.write_branch(branches, tl.program_id(0), step, (table, table_width, page_size))
    tl.debug_barrier()
    if tl.atomic_add(arrivals, 1, sem="acq_rel") == requests - 1:
        tl.store(arrivals, 0)
        lane, costs = tl.arange(0, COHORT), (tile_tokens, trips, tile_cost, forced)
        tile_count, member_count, placed, work = 0, 0, 0, tl.zeros([], tl.int64)
        for first in range(0, requests, COHORT):
            cohort, count = branches + first * BRANCH.WIDTH, tl.minimum(requests - first, COHORT)
            own, real = cohort + lane * BRANCH.WIDTH, lane < count
            blocks = tl.load(own + BRANCH.BLOCKS, mask=real, other=0, cache_modifier=".cg")
            if tl.sum(blocks) >= least_saved:
                parent = tl.load(own + BRANCH.PARENT, mask=real, other=-1, cache_modifier=".cg")
                radix_order.write_order(cohort, parent, blocks, count)
                request = first + tl.load(own + BRANCH.VISITED, mask=real, other=0)
                common = tl.load(own + BRANCH.COMMON, mask=real, other=0)
                token, token_count, _ = radix_order.sharers(request, real, step)
                place = placed + _sum_before(token_count)
                tl.store(branches + request * BRANCH.WIDTH + BRANCH.PLACE, place, mask=real)
                placed += tl.sum(token_count)
                share = (room - member_count).to(tl.int64) * count // (requests - first)
                levels = _choose_levels(cohort, common, token_count, count, share, costs)
                lists, made = (tiles, members, first_members, branches), (tile_count, member_count, work)
                tile_count, member_count, work = _write_tiles(lists, made, (request, token, token_count), levels, costs)
        stripe_blocks = tl.maximum(tl.cdiv(work, stripes), 1)
        tl.debug_barrier()
        for base in range(0, tl.where(work > 0, stripes + 1, 0), COHORT):
            stripe = base + lane
            number, block = scheduler.locate(tiles, tile_count, stripe * stripe_blocks)
            cut, exists = cuts + stripe * CUT.WIDTH, stripe <= stripes
            tl.store(cut + CUT.TILE, number, mask=exists)
            tl.store(cut + CUT.BLOCK, block, mask=exists)
            tl.store(cut + CUT.STRIPE_BLOCKS, stripe_blocks, mask=exists)
        for base in range(0, member_count, COHORT):
            member, exists = members + (base + lane) * MEMBER.WIDTH, base + lane < member_count
            tile = tiles + tl.load(member + MEMBER.TILE, mask=exists, other=0) * TILE.WIDTH
            first_stripe, splits = scheduler.stripes_of(tile, exists, stripe_blocks)
            tl.store(member + MEMBER.FIRST_STRIPE, first_stripe, mask=exists)
            tl.store(member + MEMBER.STRIPES, splits, mask=exists)
        found = (tl.cdiv(work, stripe_blocks), branches, requests)
        scheduler.write_work(found, own_tiles, own_cuts, rows, demands, sizes, rules, KEYS, SEGMENT, TOKEN_SLOTS)


@triton.jit
def _choose_levels(
    cohort: tl.tensor, common: tl.tensor, tokens: tl.tensor, count: tl.tensor, room: tl.tensor, costs: tl.tuple
) -> tl.tuple:
    """From the root down: a node that would not pay leaves its keys to those below it.

    Where more than `room` members would be needed, the levels that save least for theirs go too. Lanes are places of
    the radix order. A node goes by the first place at which its children part, and place 0 is the root.
    """
    tile_tokens, trips, tile_cost, forced = costs
    lane, through = tl.arange(0, COHORT), tl.cumsum(tokens, 0)
    before, after = radix_order.neighbours(cohort, common, count)
    parts = common > 0
    child_cost = _least_cost(lane, after, through, tokens, costs)
    node, _ = follow(tl.where(parts & (at(common, before) == common), before, lane), lane, count)
    goes_on = parts & (after < count) & (at(common, after) == common)
    last, below = follow(tl.where(goes_on, after, lane), child_cost, count)
    stands, node, begin, end = parts & (node == lane), tl.where(parts, node, 0), before, at(after, last)
    below += at(child_cost, last) + _least_cost(begin, lane, through, tokens, costs)
    parent, first_token = _node_above(begin, end, node, common, count), at(through - tokens, begin)
    served = at(through, end - 1) - first_token
    tiles = tl.cdiv(served, tile_tokens)
    saving, overhead = (below - tiles * tile_cost) * trips, tiles * _LEVEL_COST + served * _PARTIAL_COST

    level, price, needed = lane * 0, 0.0, room + 1  # the nearest at or above each node; of a member
    while needed > room:
        level = tl.where(stands, -1, 0)
        while tl.min(level) < 0:
            above = at(level, parent)
            blocks = (common - at(common, above)).to(tl.float32)
            pays = tl.where(forced != 0, blocks * served, blocks * saving - overhead) > price * served
            level = tl.where((level < 0) & (above >= 0), tl.where(pays, lane, above), level)
        price, needed = 2 * price + 1, tl.sum(tl.where(stands & (level == lane), served, 0)).to(tl.int64)
    lowest = tl.where(lane < count, at(level, _node_above(lane, lane + 1, node, common, count)), 0)
    served = tl.where(stands & (level == lane), served, 0)
    return lowest, through - tokens, common, at(level, parent), served, first_token


@triton.jit
def _least_cost(begin: tl.tensor, end: tl.tensor, through: tl.tensor, tokens: tl.tensor, costs: tl.tuple) -> tl.tensor:
    """Of a block that the requests at those places read, together or apart."""
    served = at(through, end - 1) - at(through - tokens, begin)
    return tl.minimum(tl.cdiv(served, costs[0]) * costs[2], (end - begin) * _READ_COST)


@triton.jit
def _node_above(begin: tl.tensor, end: tl.tensor, node: tl.tensor, common: tl.tensor, count: tl.tensor) -> tl.tensor:
    return at(node, tl.where((end < count) & (at(common, end) > at(common, begin)), end, begin))


@triton.jit
def _write_tiles(lists: tl.tuple, made: tl.tuple, requests: tl.tuple, levels: tl.tuple, costs: tl.tuple) -> tl.tuple:
    """Each request climbs through its levels and adds its tokens. `made` is the tiles, members and work so far."""
    tiles, members, first_members, branches = lists
    request, first_token, tokens = requests
    level, tokens_before, depths, levels_above, served, served_before = levels
    tile_tokens, trips = costs[0], costs[1]
    tile_counts, lows = tl.cdiv(served, tile_tokens), at(depths, levels_above)
    works = tile_counts.to(tl.int64) * (TILE_OVERHEAD + (depths - lows) * trips)
    tile_starts, work_starts = made[0] + _sum_before(tile_counts), made[2] + _sum_before(works)
    member_starts, below = made[1] + _sum_before(served), level * 0 - 1
    tl.store(branches + request * BRANCH.WIDTH + BRANCH.SHARED_KEYS, at(depths, level) * PREFIX_BLOCK, mask=level > 0)
    while tl.max(level) > 0:
        lo, hi, all_tokens = at(lows, level), at(depths, level), at(served, level)
        first_place, blocks = tokens_before - at(served_before, level), (hi - lo) * trips
        first_member = at(member_starts, level) + first_place
        first_tile, first_work = at(tile_starts, level), at(work_starts, level)
        for index in range(tl.max(tokens)):
            exists, place, token = (level > 0) & (index < tokens), first_place + index, first_token + index
            number, member = place // tile_tokens, members + (first_member + index) * MEMBER.WIDTH
            start = first_work + number.to(tl.int64) * (TILE_OVERHEAD + blocks) + TILE_OVERHEAD
            tl.store(member + MEMBER.TOKEN, token, mask=exists)
            tl.store(member + MEMBER.TILE, first_tile + number, mask=exists)
            tl.store(member + MEMBER.NEXT, tl.where(below < 0, -1, below + index), mask=exists)
            tl.store(first_members + token, first_member + index, mask=exists & (lo == 0))

            tile, begins = tiles + (first_tile + number) * TILE.WIDTH, exists & (place % tile_tokens == 0)
            tl.store(tile + TILE.TOKEN, token, mask=begins)
            tl.store(tile + TILE.COUNT, tl.minimum(all_tokens - place, tile_tokens), mask=begins)
            tl.store(tile + TILE.LO, lo * PREFIX_BLOCK, mask=begins)
            tl.store(tile + TILE.HI, hi * PREFIX_BLOCK, mask=begins)
            tl.store(tile + TILE.SINK_LO, 0, mask=begins)
            tl.store(tile + TILE.SINK_HI, 0, mask=begins)
            tl.store(tile + TILE.SINK_BLOCKS, 0, mask=begins)
            tl.store(tile + TILE.BLOCKS, blocks, mask=begins)
            tl.store(tile + TILE.INNER_BEGIN, 0, mask=begins)
            tl.store(tile + TILE.INNER_END, blocks, mask=begins)
            tl.store(tile + TILE.START, start, mask=begins)
            tl.store(tile + TILE.SOURCE, request, mask=begins)
            tl.store(tile + TILE.MEMBER, first_member + index, mask=begins)
        level, below = tl.where(level > 0, at(levels_above, level), 0), first_member
    return made[0] + tl.sum(tile_counts), made[1] + tl.sum(served), made[2] + tl.sum(works)


@triton.jit
def _sum_before(values: tl.tensor) -> tl.tensor:
    return tl.cumsum(values, 0) - values
