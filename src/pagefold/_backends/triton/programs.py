"""The programs that a step's launches would run, read from the scheduler's own lists."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from pagefold._backends.triton import scheduler, tuning
from pagefold._backends.triton.launch import on_device_of
from pagefold._backends.triton.records import Cut, Tile
from pagefold._contract.geometry import Geometry
from pagefold._contract.schedule import Capacity, Hints, demands_of


class Programs(NamedTuple):
    """Of one launch."""

    wide: bool
    tiling: tuning.Tiling
    visits: list[list[tuple[int, int]]]  # for each program, in launch order: its tiles' first tokens, and its blocks


def list_programs(
    rows: Tensor, gpu: tuning.Gpu, geometry: Geometry, capacity: Capacity, hints: Hints
) -> Iterator[Programs]:
    for launch in tuning.passes(gpu, geometry, capacity, hints, None):
        tiling = tuning.tiling(gpu, geometry, launch.wide)
        vectors = (*scheduler.vectors_of(launch, tiling, geometry, capacity), demands_of(capacity))
        *buffers, demands = (rows.new_zeros(length, dtype=dtype) for length, dtype in vectors)
        work = scheduler.Work(*buffers)
        with on_device_of(rows):
            scheduler.write_work(work, rows, demands, launch, tiling, geometry)
        tiles, cuts = work.tiles.view(-1, len(Tile)).tolist(), work.cuts.view(-1, len(Cut)).tolist()
        stripes = [_visits(tiles, begin, end) for begin, end in itertools.pairwise(cuts)]
        head_groups = tuning.packing(tiling, geometry).head_groups
        yield Programs(bool(launch.wide), tiling, [each for each in stripes[::-1] if each for _ in range(head_groups)])


def _visits(tiles: list[list[int]], begin: list[int], end: list[int]) -> list[tuple[int, int]]:
    """The loop of `flash.attend_dense` between two cuts."""
    visits = []
    for number in range(begin[Cut.TILE], end[Cut.TILE] + (end[Cut.BLOCK] > 0)):
        first = begin[Cut.BLOCK] if number == begin[Cut.TILE] else 0
        last = end[Cut.BLOCK] if number == end[Cut.TILE] else tiles[number][Tile.BLOCKS]
        visits.append((tiles[number][Tile.TOKEN], last - first))
    return visits
