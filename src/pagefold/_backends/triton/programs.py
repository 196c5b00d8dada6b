"""The programs that a step's launches would run, read from the scheduler's own lists."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from pagefold._backends.triton import plan, prefixes, tuning
from pagefold._backends.triton.launch import on_device_of
from pagefold._backends.triton.records import Cut, Tile
from pagefold._contract.geometry import Geometry
from pagefold._contract.schedule import Capacity, Hints, Schedule, Step

Visits = list[tuple[int, float]]  # tiles' first tokens, and how many blocks of each


class Programs(NamedTuple):
    """Of one launch."""

    wide: bool
    tiling: tuning.Tiling
    visits: list[Visits]  # for each program, in launch order
    prefix_blocks: float  # those of them that are in prefix tiles


def list_programs(
    rows: Tensor, step: Step | None, gpu: tuning.Gpu, geometry: Geometry, capacity: Capacity, hints: Hints
) -> Iterator[Programs]:
    """From any back end's `rows`, of good requests. Without their `step`, no prefix is shared."""
    variant, vectors = plan.lay_out(gpu, geometry, capacity.tokens, capacity.requests, hints.max_query_len, False, None)
    buffers = tuple([rows.new_ones(length, dtype=dtype) for length, dtype in vectors])  # so the demands are good too
    table = None if step is None or step.page_table is None else step.page_table.int().contiguous()
    with on_device_of(rows):
        write = plan.work_writer(gpu, geometry, variant, rows.get_device())
        write(Schedule("triton", variant, False, rows, buffers, table), step)
    for planned in plan.planned_for(gpu, geometry, variant):
        launch, tile, work, prefix_tile = planned
        tiles, cuts = buffers[work]
        stripes, shared = _stripes(tiles, cuts, 1)[::-1], []
        if prefix_tile and cuts[Cut.PREFIX_STRIPES]:
            layout = prefixes.sizes_of(gpu, planned, geometry, capacity.tokens, capacity.requests).layout
            shared = _stripes(buffers[-1][layout.tiles :], buffers[-1][: layout.branches], prefix_tile.keys / tile.keys)
        both = (first + own for first, own in itertools.zip_longest(shared, stripes, fillvalue=Visits()))
        head_groups = tuning.packing(tile, geometry).head_groups
        visits = [each for each in both if each for _ in range(head_groups)]
        yield Programs(bool(launch.wide), tile, visits, head_groups * sum(n for each in shared for _, n in each))


def _stripes(tiles: Tensor, cuts: Tensor, unit: float) -> list[Visits]:
    listed, bounds = tiles.view(-1, len(Tile)).tolist(), itertools.pairwise(cuts.view(-1, len(Cut)).tolist())
    return [[(token, blocks * unit) for token, blocks in _visits(listed, begin, end)] for begin, end in bounds]


def _visits(tiles: list[list[int]], begin: list[int], end: list[int]) -> list[tuple[int, int]]:
    """The loop of `flash.attend_dense` between two cuts."""
    visits = []
    for number in range(begin[Cut.TILE], end[Cut.TILE] + (end[Cut.BLOCK] > 0)):
        first = begin[Cut.BLOCK] if number == begin[Cut.TILE] else 0
        last = end[Cut.BLOCK] if number == end[Cut.TILE] else tiles[number][Tile.BLOCKS]
        visits.append((tiles[number][Tile.TOKEN], last - first))
    return visits
