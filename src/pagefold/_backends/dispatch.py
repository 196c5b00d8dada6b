"""Chooses a back end, and has index values checked before it runs."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Hashable
from typing import cast

import torch
from torch import Tensor

from pagefold._backends import cpu, faults, hopper, scratch, settings
from pagefold._backends.allocate import empty
from pagefold._backends.interface import (
    Backend,
    Capacity,
    Geometry,
    Hints,
    Launch,
    Pool,
    Row,
    Schedule,
    Scoring,
    Step,
    Vectors,
    Write,
)
from pagefold._backends.turns import turns_of

NAMES = ("cpu", "hopper", "triton")  # in order of preference
_CPU = torch.device("cpu")
_ROW_COLUMNS = len(Row)
_ANY_CAPACITY = Capacity(0, 0, 0)

# The geometry, capacity and hints of a step; None when appending or merging.
_Work = tuple[Geometry, Capacity, Hints] | None
# A back end, its variant and its buffers, and why the others declined.
Choice = tuple[str, tuple[int, ...], Vectors, dict[str, str]]


def declines_device(name: str, device: torch.device) -> str | None:
    if name == "cpu":
        return None if device.type == "cpu" else f"the tensors are on {device}, not on the CPU"
    if name == "hopper":
        return hopper.declines_device(device)
    # Triton's reasons stand here, since it is slow to import.
    if device.type != "cuda" and not (device.type == "cpu" and settings.enabled("TRITON_INTERPRET")):
        return f"the tensors are on {device}; it needs a GPU, or CPU tensors and TRITON_INTERPRET=1"
    return None if _installed("triton") else "the triton package is not installed"


def _declines_work(name: str, device: torch.device, work: _Work) -> str | None:
    if name != "hopper":
        return None
    if work is not None and work[0].format:
        return f"it has no kernels for a cache packed as {work[0].format}"
    return "it only attends" if work is None else hopper.declines_step(*work, device)


@functools.cache
def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"pagefold._backends.{name}"))


def _choose(device: torch.device, work: _Work = None) -> tuple[str, dict[str, str]]:
    """The first back end that serves, and why each of the others is not used.

    A forced back end must serve the device. Work that it then declines goes on down the list.
    """
    settings.review()
    forced = settings.choice("PAGEFOLD_BACKEND", NAMES)
    if forced and (reason := declines_device(forced, device)):
        raise ValueError(f"PAGEFOLD_BACKEND={forced} cannot serve device {device} ({reason}): unset it")
    chosen, declined = None, {}
    for name in NAMES:
        if forced and NAMES.index(name) < NAMES.index(forced):
            declined[name] = f"PAGEFOLD_BACKEND={forced}"
        elif reason := declines_device(name, device) or _declines_work(name, device, work):
            declined[name] = reason
        elif chosen:
            declined[name] = f"{chosen} comes first"
        else:
            chosen = name
    if chosen is None:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
        raise ValueError(f"no back end serves device {device} ({reasons}): use the CPU, or a GPU with triton installed")
    return chosen, declined


def forced_choice() -> Hashable:
    """Stands for the variables that `_choose` reads."""
    forced = settings.raw_value(b"PAGEFOLD_BACKEND")
    return forced and (forced, settings.raw_value(b"TRITON_INTERPRET"))


def general_backend(device: torch.device) -> str:
    """The name of the back end for all work but attention."""
    return _remembered_choice(device, forced_choice())[0]


def prefers_hopper(device: torch.device) -> bool:
    """For sparse attention, which has no plan to choose its back end."""
    return settings.choice("PAGEFOLD_BACKEND", NAMES) != "triton" and not hopper.declines_device(device)


@functools.lru_cache(1024)
def _remembered_choice(device: torch.device, forced: Hashable, work: _Work = None) -> tuple[str, dict[str, str]]:
    return _choose(device, work)


def checks_values(device: torch.device) -> bool:
    """Whether index values on `device` are checked on the host. The CPU back end also checks them as it runs."""
    if device == _CPU:
        return True
    is_set = settings.raw_value(b"PAGEFOLD_CHECK") is not None
    return is_set and settings.enabled("PAGEFOLD_CHECK") and not scratch.is_capturing(device.index)


def screen(backend: str, device: torch.device) -> bool:
    """Comes before each launch. Raises what earlier kernels have found, and says whether to check on the host."""
    if backend == "cpu":
        return False
    faults.raise_pending()
    return checks_values(device)


def check_reads(schedule: Schedule, tokens: int, pool: Pool) -> None:
    table = None if schedule.page_table is None else schedule.page_table.cpu()
    cpu.check_reads(schedule.rows.cpu(), table, tokens, pool.k.shape)
    check_scales(pool)


def check_scales(pool: Pool) -> None:
    scales = {"kv_scale": pool.k_scale} if pool.latent else {"k_scale": pool.k_scale, "v_scale": pool.v_scale}
    for name, scale in scales.items():
        for head, value in enumerate([] if scale is None else scale.tolist()):
            if not 0 < value < math.inf:
                raise ValueError(f"{name}[{head}] is {value:g}: pass a finite, positive scale")


def choose_kernels(geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device) -> Choice:
    if device == _CPU:  # no work makes a back end decline there
        name, declined = _remembered_choice(device, forced_choice())
    elif type(capacity.tokens) is type(capacity.requests) is int and not isinstance(hints.max_query_len, torch.SymInt):
        likely = Hints(hints.likely_query_len(capacity), None, hints.invariant)  # all that the choice reads of sizes
        name, declined = _remembered_choice(device, forced_choice(), (geometry, _ANY_CAPACITY, likely))
    else:
        name, declined = _choose(device, (geometry, capacity, hints))
    return name, *_load(name).prepare(geometry, capacity, hints, device), declined


def table_dtype(backend: str) -> torch.dtype:
    """The CPU's messages quote a bad entry, so it keeps them whole."""
    return torch.int64 if backend == "cpu" else torch.int32


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[Schedule, dict[str, str]]:
    """An unfilled schedule, and why the other back ends declined."""
    name, variant, vectors, declined = choose_kernels(geometry, capacity, hints, device)
    (tokens, requests, width), index, table = capacity, -1 if device.index is None else device.index, None
    rows = empty((tokens, _ROW_COLUMNS), (_ROW_COLUMNS, 1), torch.int32, index)
    if geometry.page_size is not None:
        table = empty((requests, width), (width, 1), table_dtype(name), index)
    buffers = tuple([empty((length,), (1,), dtype, index) for length, dtype in vectors])
    return Schedule(name, variant, rows, buffers, table), declined


def describe(schedule: Schedule, geometry: Geometry) -> list[str]:
    """A line for each back end that runs."""
    lines = [f"{schedule.backend}: {_load(schedule.backend).describe(schedule, geometry)}"]
    if schedule.backend == "hopper" and (reason := turns_of(schedule).handed_on):
        lines.insert(0, f"triton: served the last layer, which hopper declined: {reason}")
    return lines


def fill(schedule: Schedule, geometry: Geometry, step: Step) -> None:
    if schedule.backend == "cpu":
        return cpu.fill(schedule, geometry, step)
    turns = turns_of(schedule)
    if screen(schedule.backend, turns.device):
        tensors = {name: value.cpu() for name, value in step._asdict().items() if isinstance(value, Tensor)}
        cpu.check_step(step._replace(**tensors), schedule.rows.shape[0], geometry.page_size)  # type: ignore[arg-type]
    with turns.lock:
        turns.before_filling(schedule)
        return _load(schedule.backend).fill(schedule, geometry, step)


def copy_of(schedule: Schedule) -> Schedule:
    turns = turns_of(schedule)
    with turns.lock:
        turns.before_reading(schedule)
        copy = schedule.mapped(Tensor.clone)
    turns_of(copy).before_filling(copy)
    return copy


def bind(schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor) -> Launch:
    return _load(schedule.backend).bind(schedule, q, pool, scoring, out)


def attend(
    schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor, lse: Tensor | None, launch: Launch
) -> None:
    """`launch` is from `bind`."""
    if schedule.backend == "cpu":
        if pool.k_scale is not None:
            check_scales(pool)
        launch(schedule, q, pool, scoring, out, lse)
        return
    turns = turns_of(schedule)
    with turns.lock:
        turns.before_reading(schedule)
        faults.raise_pending()
        if checks_values(turns.device):
            check_reads(schedule, q.shape[0], pool)
        turns.handed_on = launch(schedule, q, pool, scoring, out, lse)
        if turns.handed_on:
            from pagefold._backends import triton  # serves every layer, from any back end's rows

            schedule = triton.adopt(schedule, q, pool, hopper.is_invariant(schedule))
            triton.bind(schedule, q, pool, scoring, out)(schedule, q, pool, scoring, out, lse)


def bind_append(pool: Pool, k: Tensor, v: Tensor | None, slots: Tensor) -> tuple[str, Write]:
    """A back end's name, and its `Write`. They hold for as long as `forced_choice` stays the same."""
    name = general_backend(slots.device)
    return name, _load(name).bind_append(pool, k, v, slots)


def append(pool: Pool, k: Tensor, v: Tensor | None, slots: Tensor, writer: tuple[str, Write]) -> None:
    name, write = writer
    if checked := name != "cpu" and screen(name, slots.device):
        cpu.check_slots(slots.cpu(), pool.k.shape)
    if pool.k_scale is not None and (checked or name == "cpu"):
        check_scales(pool)
    if slots.numel():
        write(pool, k, v, slots)


def merge(outs: list[Tensor], lses: list[Tensor], sink_logits: Tensor | None, out: Tensor, lse: Tensor) -> None:
    name = general_backend(out.device)
    screen(name, out.device)
    if lse.numel():
        _load(name).merge(outs, lses, sink_logits, out, lse)
