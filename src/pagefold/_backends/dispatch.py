"""Chooses a back end, and has index values checked before it runs."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Hashable
from typing import cast

import torch
from torch import Tensor

from pagefold._backends import cpu, faults, hopper, settings
from pagefold._backends.hopper import prefixes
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
    Write,
)

NAMES = ("cpu", "hopper", "triton")  # in order of preference
_CPU = torch.device("cpu")
_ROW_COLUMNS = len(Row)

# The geometry, capacity and hints of a step; None when appending or merging.
_Work = tuple[Geometry, Capacity, Hints] | None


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


@functools.lru_cache(64)
def _remembered_choice(device: torch.device, forced: Hashable) -> tuple[str, dict[str, str]]:
    return _choose(device)


def _needs_host_check(device: torch.device) -> bool:
    """For the back ends but the CPU's, which checks index values as it runs: whether its checks run on host copies."""
    if device == _CPU:
        return True
    if not settings.enabled("PAGEFOLD_CHECK"):
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def screen(backend: str, device: torch.device) -> bool:
    """Comes before each launch. Raises what earlier kernels have found, and says whether to check on the host."""
    if backend == "cpu":
        return False
    faults.raise_pending()
    return _needs_host_check(device)


def checks_values(device: torch.device) -> bool:
    """Whether index values on `device` are checked on the host, for calls that read them outside a kernel."""
    return _needs_host_check(device)


def refuse_where(wrong: Tensor, message: str) -> None:
    """For a check written in torch: `wrong` is a vector of bools, and `message` may hold a true one's `{index}`.

    It raises at once where values are checked on the host. Elsewhere a later call does, as for any kernel's fault.
    """
    if not screen("", wrong.device):
        importlib.import_module("pagefold._backends.triton.faults").report_where(wrong, faults.code_of(message))
    elif wrong.any():
        raise ValueError(message.format(index=int(wrong.nonzero()[0])))


def check_reads(schedule: Schedule, tokens: int, pool: Pool) -> None:
    rows, table = schedule.rows.cpu(), None if schedule.page_table is None else schedule.page_table.cpu()
    cpu.check_reads(rows, table, tokens, pool.k.shape)
    if schedule.backend == "hopper" and table is not None and len(rows):
        prefixes.check_shared(schedule, rows, table, pool.k.shape[1])
    check_scales(pool)


def check_scales(pool: Pool) -> None:
    scales = {"kv_scale": pool.k_scale} if pool.latent else {"k_scale": pool.k_scale, "v_scale": pool.v_scale}
    for name, scale in scales.items():
        for head, value in enumerate([] if scale is None else scale.tolist()):
            if not 0 < value < math.inf:
                raise ValueError(f"{name}[{head}] is {value:g}: pass a finite, positive scale")


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[Schedule, dict[str, str]]:
    """An unfilled schedule, and why the other back ends declined."""
    if device == _CPU:  # no work makes a back end decline there
        name, declined = _remembered_choice(device, forced_choice())
    else:
        name, declined = _choose(device, (geometry, capacity, hints))
    variant, buffers = _load(name).prepare(geometry, capacity, hints, device)
    rows = torch.empty(capacity.tokens, _ROW_COLUMNS, dtype=torch.int32, device=device)
    return Schedule(name, variant, rows, buffers, None), declined


def describe(schedule: Schedule, geometry: Geometry) -> str:
    return _load(schedule.backend).describe(schedule, geometry)


def fill(schedule: Schedule, geometry: Geometry, step: Step) -> Schedule:
    if screen(schedule.backend, schedule.rows.device):
        tensors = {name: value.cpu() for name, value in step._asdict().items() if isinstance(value, Tensor)}
        cpu.check_step(step._replace(**tensors), schedule.rows.shape[0], geometry.page_size)  # type: ignore[arg-type]
    table, previous = step.page_table, schedule.page_table
    if table is not None and previous is not None and table.dtype != previous.dtype:
        step = step._replace(page_table=(table := converted(table, previous)))
    _load(schedule.backend).fill(schedule, geometry, step)
    return Schedule(*schedule[:-1], table)


def converted(table: Tensor, previous: Tensor | None) -> Tensor:
    """A refill's table, in the dtype that a captured kernel reads."""
    if previous is None or table.dtype == previous.dtype or not table.is_cuda:
        return table
    return table.clamp(-1, 2**31 - 1).to(previous.dtype)


def bind(schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor) -> Launch | None:
    return _load(schedule.backend).bind(schedule, q, pool, scoring, out)


def attend(
    schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor, lse: Tensor | None, launch: Launch | None
) -> None:
    """`launch` is from `bind`."""
    if schedule.backend != "cpu" and screen(schedule.backend, q.device):  # spares reading the device
        check_reads(schedule, q.shape[0], pool)
    elif pool.k_scale is not None and q.is_cpu:
        check_scales(pool)
    if launch is None or not launch(schedule, q, pool, scoring, out, lse):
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
    if pool.k_scale is not None and (checked or slots.is_cpu):
        check_scales(pool)
    if slots.numel():
        write(pool, k, v, slots)


def merge(outs: list[Tensor], lses: list[Tensor], sink_logits: Tensor | None, out: Tensor, lse: Tensor) -> None:
    name = general_backend(out.device)
    screen(name, out.device)
    if lse.numel():
        _load(name).merge(outs, lses, sink_logits, out, lse)
