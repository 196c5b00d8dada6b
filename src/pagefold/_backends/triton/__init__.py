"""The Triton back end: every feature, on every GPU that Triton serves."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pagefold._backends import settings
from pagefold._backends.interface import MAX_LENGTH, Capacity, Geometry, Hints, Pool, Schedule, Scoring, Step
from pagefold._backends.triton import bounds, flash, scheduler, tuning
from pagefold._backends.triton.fold import merge
from pagefold._backends.triton.launch import INTERPRETED, on_device_of
from pagefold._backends.triton.store import append

__all__ = ["append", "attend", "describe", "fill", "merge", "prepare"]


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[tuple[int, ...], tuple[Tensor, ...]]:
    """The variant is the passes' fields, and the buffers are their `Work`, one pass after the other."""
    gpu = tuning.gpu_of(device)
    passes = tuning.passes(gpu, geometry, capacity, hints, settings.forced_splits)
    works = [
        scheduler.allocate(each, tuning.tiling(gpu, geometry, each.wide), geometry, capacity, device) for each in passes
    ]
    return sum(passes, ()), sum(works, ())


def _passes(schedule: Schedule) -> Iterator[tuple[tuning.Pass, scheduler.Work]]:
    fields, buffers = len(tuning.Pass._fields), len(scheduler.Work._fields)
    for index in range(len(schedule.variant) // fields):
        yield (
            tuning.Pass(*schedule.variant[index * fields : (index + 1) * fields]),
            scheduler.Work(*schedule.buffers[index * buffers : (index + 1) * buffers]),
        )


def describe(schedule: Schedule, geometry: Geometry) -> str:
    gpu, parts = tuning.gpu_of(schedule.rows.device), []
    for launch, _ in _passes(schedule):
        tile = tuning.tiling(gpu, geometry, launch.wide)
        scope = f" for query lengths to {launch.most}" if launch.most < MAX_LENGTH else ""
        kind = "prefill" if launch.wide else "decode"
        parts.append(f"{kind} tiles of {tile.rows} rows x {tile.keys} keys in {launch.pieces} pieces{scope}")
    return ", then ".join(parts) + (" (interpreted)" if INTERPRETED else "")


def fill(schedule: Schedule, geometry: Geometry, step: Step) -> Tensor | None:
    table, previous = step.page_table, schedule.page_table
    if table is not None and previous is not None and table.dtype != previous.dtype:
        table = table.clamp(-1, 2**31 - 1).to(previous.dtype)  # the type that a captured kernel reads
    if schedule.rows.shape[0]:
        gpu = tuning.gpu_of(schedule.rows.device)
        with on_device_of(schedule.rows):
            bounds.write_rows(schedule.rows, step, geometry.page_size)
            for launch, work in _passes(schedule):
                tile = tuning.tiling(gpu, geometry, launch.wide)
                scheduler.write_work(work, schedule.rows, table, launch, tile, geometry)
    return table


def attend(schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
    if not q.shape[0]:
        return
    k = pool.k
    page_size = k.shape[1] if k.ndim == 4 else None
    geometry = Geometry(q.shape[1], k.shape[-2], q.shape[2], out.shape[2], q.dtype, k.dtype, page_size)
    with on_device_of(q):
        for launch, work in _passes(schedule):
            flash.run_pass(schedule, work, launch.wide, geometry, q, pool, scoring, out, lse)
