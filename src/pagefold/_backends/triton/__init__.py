"""The Triton back end: every feature, on every GPU that Triton serves."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pagefold._backends import settings
from pagefold._backends.interface import (
    MAX_LENGTH,
    Capacity,
    Geometry,
    Hints,
    Launch,
    Pool,
    Schedule,
    Scoring,
    Step,
    Vectors,
    demands_of,
)
from pagefold._backends.triton import bounds, flash, scheduler, tuning
from pagefold._backends.triton.fold import merge
from pagefold._backends.triton.launch import INTERPRETED, on_device_of
from pagefold._backends.triton.softmax import query_factor
from pagefold._backends.triton.store import bind_append

__all__ = ["adopt", "bind", "bind_append", "describe", "fill", "merge", "prepare"]


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[tuple[int, ...], Vectors]:
    """The variant is the passes' fields, and the buffers are the demands and then each pass's `Work`."""
    gpu = tuning.gpu_of(device)
    passes = tuning.passes(gpu, geometry, capacity, hints, settings.forced_splits)
    works = [scheduler.vectors_of(each, tuning.tiling(gpu, geometry, each.wide), geometry, capacity) for each in passes]
    return sum(passes, ()), (demands_of(capacity), *sum(works, ()))


def _passes(schedule: Schedule) -> Iterator[tuple[tuning.Pass, scheduler.Work]]:
    fields = len(tuning.Pass._fields)
    for index in range(len(schedule.variant) // fields):
        yield tuning.Pass(*schedule.variant[index * fields : (index + 1) * fields]), _work(schedule, index)


def _work(schedule: Schedule, index: int) -> scheduler.Work:
    buffers = len(scheduler.Work._fields)
    return scheduler.Work(*schedule.buffers[1 + index * buffers :][:buffers])


def describe(schedule: Schedule, geometry: Geometry) -> str:
    gpu, parts = tuning.gpu_of(schedule.rows.device), []
    for launch, _ in _passes(schedule):
        tile = tuning.tiling(gpu, geometry, launch.wide)
        scope = f" for query lengths to {launch.most}" if launch.most < MAX_LENGTH else ""
        kind = ("decode", "prefill", "invariant")[launch.wide]
        parts.append(f"{kind} tiles of {tile.rows} rows x {tile.keys} keys in {launch.pieces} pieces{scope}")
    return ", then ".join(parts) + (" (interpreted)" if INTERPRETED else "")


def fill(schedule: Schedule, geometry: Geometry, step: Step) -> None:
    if schedule.rows.shape[0]:
        with on_device_of(schedule.rows):
            bounds.write_rows(schedule.rows, step, geometry.page_size, schedule.buffers[0], schedule.page_table)
            _write_work(schedule, geometry)


def _write_work(schedule: Schedule, geometry: Geometry) -> None:
    gpu = tuning.gpu_of(schedule.rows.device)
    for launch, work in _passes(schedule):
        tile = tuning.tiling(gpu, geometry, launch.wide)
        scheduler.write_work(work, schedule.rows, schedule.buffers[0], launch, tile, geometry)


def adopt(foreign: Schedule, q: Tensor, pool: Pool, invariant: bool) -> Schedule:
    """A schedule for one call, made on the device from the rows of another back end's."""
    geometry, tokens = pool.geometry(q), foreign.rows.shape[0]
    variant, vectors = prepare(geometry, Capacity(tokens, tokens, 0), Hints(tokens, None, invariant), q.device)
    works = [q.new_empty(length, dtype=dtype) for length, dtype in vectors[1:]]
    schedule = Schedule("triton", variant, foreign.rows, (foreign.buffers[0], *works), foreign.page_table)
    with on_device_of(q):
        _write_work(schedule, geometry)
    return schedule


def bind(schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor) -> Launch:
    if not q.shape[0]:
        return lambda *_: None
    if (factor := query_factor(scoring.scale, q.dtype)) != 1:
        scale = scoring.scale / factor
        scaled = bind(schedule, q.contiguous() * factor, pool, scoring._replace(scale=scale), out)
        return lambda schedule, q, pool, scoring, out, lse: scaled(
            schedule, q.contiguous() * factor, pool, scoring._replace(scale=scale), out, lse
        )
    passes = [flash.bind_pass(each, q, pool, scoring, out) for each, _ in _passes(schedule)]

    def launch(schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        with on_device_of(q):
            for index, run_pass in enumerate(passes):
                run_pass(schedule, _work(schedule, index), q, pool, scoring, out, lse)

    return launch
