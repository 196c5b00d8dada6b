"""The Triton planner: a kernel for the rows, and one for each pass's work. The first of those finds shared prefixes."""

import functools
from collections.abc import Callable

import torch

from pagefold._backends.triton import bounds, prefixes, scheduler, tuning
from pagefold._backends.triton.launch import INTERPRETED, Variants, on_device_of
from pagefold._backends.triton.scheduler import Planned
from pagefold._contract import settings
from pagefold._contract.calls import PlanCall
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import MAX_LENGTH
from pagefold._contract.schedule import Capacity, Hints, Schedule, Sharing, Step, Vectors, demands_of


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[tuple[int, ...], Vectors]:
    """The numbers of keys choose nothing, so later steps of as many tokens find their answer."""
    (tokens, requests, _), longest = capacity, hints.max_query_len
    is_plain = type(tokens) is type(requests) is int and (longest is None or type(longest) is int)  # else symbolic
    choices = tuning.gpu_of(device), geometry, tokens, requests, longest, hints.invariant, settings.forced_splits
    return (_known_layout if is_plain else lay_out)(*choices)


def lay_out(
    gpu: tuning.Gpu,
    geometry: Geometry,
    tokens: int,
    requests: int,
    longest: int | None,
    invariant: bool,
    forced_stripes: int | None,
) -> tuple[tuple[int, ...], Vectors]:
    """The variant is the passes' fields. The buffers are the demands, each pass's `Work`, and any for `prefixes`."""
    capacity, hints = Capacity(tokens, requests, 0), Hints(longest, None, invariant)
    variant: tuple[int, ...] = sum(tuning.passes(gpu, geometry, capacity, hints, forced_stripes), ())
    passes, vectors = planned_for(gpu, geometry, variant), [demands_of(capacity)]
    for launch, tile, _, _ in passes:
        vectors += scheduler.vectors_of(launch, tile, geometry, capacity)
    if passes[0].prefix_tile:
        vectors.append((prefixes.sizes_of(gpu, passes[0], geometry, tokens, requests).words, torch.int64))
    return variant, tuple(vectors)


_known_layout = functools.lru_cache(1024)(lay_out)


@functools.cache
def planned_for(gpu: tuning.Gpu, geometry: Geometry, variant: tuple[int, ...]) -> tuple[Planned, ...]:
    """Only decode tiles share prefixes, and their pass comes first."""
    fields, buffers, passes = len(tuning.Pass._fields), len(scheduler.Work._fields), []
    for index in range(len(variant) // fields):
        launch = tuning.Pass(*variant[index * fields : (index + 1) * fields])
        tile, work = tuning.tiling(gpu, geometry, launch.wide), slice(1 + index * buffers, 1 + (index + 1) * buffers)
        shares = not (index or launch.wide or launch.segment) and geometry.page_size is not None
        passes.append(Planned(launch, tile, work, prefixes.tiling(gpu, geometry, tile) if shares else None))
    return tuple(passes)


def passes_of(schedule: Schedule, geometry: Geometry) -> tuple[Planned, ...]:
    """Without prefix tiles if the schedule can never have any, so that attention takes a lighter kernel."""
    gpu, table = tuning.gpu_of(schedule.rows.device), schedule.page_table
    first, *others = passes = planned_for(gpu, geometry, schedule.variant)
    has_buffers = len(schedule.buffers) > passes[-1].work.stop
    least_keys = prefixes.least_saved_keys(gpu, first.launch, geometry)
    if has_buffers and table is not None and prefixes.may_share(table, geometry.page_size or 1, least_keys):
        return passes
    return first._replace(prefix_tile=None), *others


def describe(schedule: Schedule, geometry: Geometry) -> str:
    phrases = []
    for launch, tile, _, _ in passes_of(schedule, geometry):
        scope = f" for query lengths to {launch.most}" if launch.most < MAX_LENGTH else ""
        kind = ("decode", "prefill", "invariant" if launch.segment else "draft")[launch.wide]
        phrases.append(f"{kind} tiles of {tile.rows} rows x {tile.keys} keys in {launch.stripes} pieces{scope}")
    return ", then ".join(phrases) + (" (interpreted)" if INTERPRETED else "")


def sharing(schedule: Schedule, geometry: Geometry) -> Sharing | str:
    """Or why there is none."""
    launch, tile, _, prefix_tile = passes_of(schedule, geometry)[0]
    if prefix_tile:
        return Sharing(prefixes.most_tokens(tile, geometry), tuning.packing(prefix_tile, geometry).tokens)
    if launch.wide:
        return "the plan has no decode tiles"
    if prefixes.tiling(tuning.gpu_of(schedule.rows.device), geometry, tile):
        return "the page table is too small for sharing to pay"
    return f"a tile has no room for two tokens of {geometry.heads // geometry.kv_heads} heads"


def fill(call: PlanCall) -> None:
    schedule, geometry, step = call
    rows = schedule.rows
    if rows.shape[0]:
        with on_device_of(rows):
            bounds.write_rows(rows, step, geometry.page_size, schedule.buffers[0], schedule.page_table)
            work_writer(tuning.gpu_of(rows.device), geometry, schedule.variant, rows.get_device())(schedule, step)


@functools.cache
def work_writer(
    gpu: tuning.Gpu, geometry: Geometry, variant: tuple[int, ...], device: int
) -> Callable[[Schedule, Step | None], None]:
    """For schedules that have their rows and their snapshot. Without the step, it finds no prefix."""
    passes = planned_for(gpu, geometry, variant)
    writer = Variants(scheduler.work_kernel, num_warps=8, enable_fp_fusion=False)
    bound = [
        (work, scheduler.bind(launch, tile, geometry), shares and prefixes.bind(gpu, passes[0], geometry, device))
        for launch, tile, work, shares in passes
    ]

    def write(schedule: Schedule, step: Step | None) -> None:
        rows, buffers = schedule.rows, schedule.buffers
        for work, arguments_of, find in bound:
            arguments = arguments_of(buffers[work], rows, buffers[0])
            if not (find and step and find(schedule, step, arguments)):
                writer.launch(work.start, (1, 1, 1), None, *arguments)

    return write


def adopt(foreign: Schedule, geometry: Geometry) -> Schedule:
    """A schedule for one call, made on the device from the rows of another back end's. It shares no prefix."""
    rows, tokens, invariant = foreign.rows, foreign.rows.shape[0], foreign.invariant
    gpu = tuning.gpu_of(rows.device)
    variant, vectors = _known_layout(gpu, geometry, tokens, tokens, tokens, invariant, settings.forced_splits)
    end = planned_for(gpu, geometry, variant)[-1].work.stop
    works = [rows.new_empty(length, dtype=dtype) for length, dtype in vectors[1:end]]
    schedule = Schedule("triton", variant, invariant, rows, (foreign.buffers[0], *works), foreign.page_table)
    with on_device_of(rows):
        work_writer(gpu, geometry, variant, rows.get_device())(schedule, None)
    return schedule
