"""The Triton planner: a kernel for the rows, and one for each pass's work."""

from collections.abc import Iterator

import torch

from pagefold._backends.triton import bounds, scheduler, tuning
from pagefold._backends.triton.launch import INTERPRETED, on_device_of
from pagefold._contract import settings
from pagefold._contract.calls import PlanCall
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import MAX_LENGTH
from pagefold._contract.schedule import Capacity, Hints, Schedule, Vectors, demands_of


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[tuple[int, ...], Vectors]:
    """The variant is the passes' fields, and the buffers are the demands and then each pass's `Work`."""
    gpu = tuning.gpu_of(device)
    passes = tuning.passes(gpu, geometry, capacity, hints, settings.forced_splits)
    works = [scheduler.vectors_of(each, tuning.tiling(gpu, geometry, each.wide), geometry, capacity) for each in passes]
    return sum(passes, ()), (demands_of(capacity), *sum(works, ()))


def passes_of(schedule: Schedule) -> Iterator[tuple[tuning.Pass, slice]]:
    """Each pass, and where its `Work` lies among the buffers."""
    fields, buffers = len(tuning.Pass._fields), len(scheduler.Work._fields)
    for index in range(len(schedule.variant) // fields):
        launch = tuning.Pass(*schedule.variant[index * fields : (index + 1) * fields])
        yield launch, slice(1 + index * buffers, 1 + (index + 1) * buffers)


def describe(schedule: Schedule, geometry: Geometry) -> str:
    gpu, phrases = tuning.gpu_of(schedule.rows.device), []
    for launch, _ in passes_of(schedule):
        tile = tuning.tiling(gpu, geometry, launch.wide)
        scope = f" for query lengths to {launch.most}" if launch.most < MAX_LENGTH else ""
        kind = ("decode", "prefill", "invariant")[launch.wide]
        phrases.append(f"{kind} tiles of {tile.rows} rows x {tile.keys} keys in {launch.stripes} pieces{scope}")
    return ", then ".join(phrases) + (" (interpreted)" if INTERPRETED else "")


def fill(call: PlanCall) -> None:
    schedule, geometry, step = call.schedule, call.geometry, call.step
    if schedule.rows.shape[0]:
        with on_device_of(schedule.rows):
            bounds.write_rows(schedule.rows, step, geometry.page_size, schedule.buffers[0], schedule.page_table)
            _write_work(schedule, geometry)


def _write_work(schedule: Schedule, geometry: Geometry) -> None:
    gpu = tuning.gpu_of(schedule.rows.device)
    for launch, own in passes_of(schedule):
        tile, work = tuning.tiling(gpu, geometry, launch.wide), scheduler.Work(*schedule.buffers[own])
        scheduler.write_work(work, schedule.rows, schedule.buffers[0], launch, tile, geometry)


def adopt(foreign: Schedule, geometry: Geometry) -> Schedule:
    """A schedule for one call, made on the device from the rows of another back end's."""
    rows, tokens, invariant = foreign.rows, foreign.rows.shape[0], foreign.invariant
    variant, vectors = prepare(geometry, Capacity(tokens, tokens, 0), Hints(tokens, None, invariant), rows.device)
    works = [rows.new_empty(length, dtype=dtype) for length, dtype in vectors[1:]]
    schedule = Schedule("triton", variant, invariant, rows, (foreign.buffers[0], *works), foreign.page_table)
    with on_device_of(rows):
        _write_work(schedule, geometry)
    return schedule
