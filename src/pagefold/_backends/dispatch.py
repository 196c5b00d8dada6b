"""Chooses a back end, and has index values checked before it runs."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from pagefold._backends import cpu, settings
from pagefold._backends.interface import Backend, Capacity, Geometry, Hints, Pool, Row, Schedule, Scoring, Step


def _cpu_declines(device: torch.device) -> str | None:
    return None if device.type == "cpu" else f"the tensors are on {device}, not on the CPU"


def _triton_declines(device: torch.device) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and settings.enabled("TRITON_INTERPRET")):
        return f"the tensors are on {device}; it needs a GPU, or CPU tensors and TRITON_INTERPRET=1"
    return None if _installed("triton") else "the triton package is not installed"


# In order of preference. Reasons stand here so that a back end, which may be slow to import, loads only once chosen.
_DECLINES: dict[str, Callable[[torch.device], str | None]] = {"cpu": _cpu_declines, "triton": _triton_declines}
_NAMES = tuple(_DECLINES)


@functools.cache
def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"pagefold._backends.{name}"))


def _choose(device: torch.device) -> tuple[str, dict[str, str]]:
    """The first back end that serves `device`, and why each of the others is not used."""
    forced = settings.choice("PAGEFOLD_BACKEND", _NAMES)
    chosen, declined = None, {}
    for name, declines in _DECLINES.items():
        reason = declines(device) if forced in (None, name) else f"PAGEFOLD_BACKEND={forced}"
        if reason is None and chosen is None:
            chosen = name
        else:
            declined[name] = reason or f"{chosen} comes first"
    if chosen is None:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
        remedy = "unset PAGEFOLD_BACKEND" if forced else "use the CPU, or a GPU with triton installed"
        raise ValueError(f"no back end serves device {device} ({reasons}): {remedy}")
    return chosen, declined


def _needs_host_check(backend: str, device: torch.device) -> bool:
    """The CPU back end checks index values as it runs. For the others, its checks run on host copies."""
    if backend == "cpu":
        return False
    if device.type == "cpu":
        return True
    if not settings.enabled("PAGEFOLD_CHECK"):
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[Schedule, dict[str, str]]:
    """An unfilled schedule, and why the other back ends declined."""
    name, declined = _choose(device)
    variant, buffers = _load(name).prepare(geometry, capacity, hints, device)
    rows = torch.empty((capacity.tokens, len(Row)), dtype=torch.int32, device=device)
    return Schedule(name, variant, rows, buffers, None), declined


def describe(schedule: Schedule, geometry: Geometry) -> str:
    return _load(schedule.backend).describe(schedule, geometry)


def fill(schedule: Schedule, geometry: Geometry, step: Step) -> Schedule:
    if _needs_host_check(schedule.backend, schedule.rows.device):
        tensors = {name: value.cpu() for name, value in step._asdict().items() if isinstance(value, Tensor)}
        cpu.check_step(step._replace(**tensors), schedule.rows.shape[0], geometry.page_size)  # type: ignore[arg-type]
    return schedule._replace(page_table=_load(schedule.backend).fill(schedule, geometry, step))


def attend(schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
    if _needs_host_check(schedule.backend, q.device):
        table = schedule.page_table
        cpu.check_reads(schedule.rows.cpu(), None if table is None else table.cpu(), q.shape[0], pool.k.shape)
    _load(schedule.backend).attend(schedule, q, pool, scoring, out, lse)


def append(pool: Pool, k: Tensor, v: Tensor, slots: Tensor) -> None:
    name, _ = _choose(slots.device)
    if _needs_host_check(name, slots.device):
        cpu.check_slots(slots.cpu(), pool.k.shape)
    if slots.shape[0]:
        _load(name).append(pool, k, v, slots)


def merge(outs: list[Tensor], lses: list[Tensor], sink_logits: Tensor | None, out: Tensor, lse: Tensor) -> None:
    name, _ = _choose(out.device)
    if lse.numel():
        _load(name).merge(outs, lses, sink_logits, out, lse)
