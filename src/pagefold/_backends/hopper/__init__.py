"""The Hopper back end: CUDA C++ for the hot shapes on sm_90. docs/hopper.md describes the kernels."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pagefold._backends import settings
from pagefold._backends.hopper import arguments, compiler, variant
from pagefold._backends.hopper.arguments import Side
from pagefold._backends.hopper.variant import Variant
from pagefold._backends.interface import SMALLEST_RATE, Capacity, Geometry, Hints, Pool, Schedule, Scoring, Step

if TYPE_CHECKING:
    from pagefold._backends.hopper.driver import Kernel

_PLAN_THREADS, _ATTEND_THREADS = 512, 384


@functools.cache
def declines_device(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    return compiler.unavailable() if (major, minor) == (9, 0) else f"{device} is sm_{major}{minor}, not sm_90"


def declines_step(geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device) -> str | None:
    return variant.declines(geometry, capacity, hints, _processors(device.index))


@functools.cache
def _processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def _planner(geometry: Geometry, device: int) -> tuple["Kernel", "Kernel"]:
    from pagefold._backends.hopper.driver import Kernel

    cubin = compiler.cubin_of("plan.cu", Variant(geometry, _processors(device)).header())
    return Kernel(cubin, "write_rows", device, _PLAN_THREADS), Kernel(cubin, "plan", device, _PLAN_THREADS)


@functools.cache
def _attender(geometry: Geometry, device: int, softcap: bool) -> "Kernel":
    from pagefold._backends.hopper.driver import Kernel

    cubin = compiler.cubin_of("attend.cu", Variant(geometry, _processors(device), softcap).header())
    return Kernel(cubin, "attend", device, _ATTEND_THREADS, variant.SHARED_BYTES)


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[tuple[int, ...], tuple[Tensor, ...]]:
    """One kernel and one grid serve every batch, so hints are of no use. The one buffer is a `Workspace`."""
    size = variant.workspace_bytes(geometry, _processors(device.index))
    size += variant.WORKSPACE_BYTES_PER_TOKEN * capacity.tokens
    return (settings.forced_splits or 0,), (torch.empty(size // 8, dtype=torch.int64, device=device),)


def describe(schedule: Schedule, geometry: Geometry) -> str:
    loader = "key by key" if (geometry.page_size or 0) % variant.BOX_KEYS else "by TMA"
    return f"one persistent kernel on {_processors(schedule.rows.get_device())} processors, loading {loader}"


def fill(schedule: Schedule, geometry: Geometry, step: Step) -> None:
    tokens = schedule.rows.shape[0]
    if not tokens:
        return
    write_rows, plan = _planner(geometry, schedule.rows.get_device())
    key_ends = step.seq_lens.cumsum(0, dtype=torch.int64) if geometry.page_size is None else None
    packed = arguments.pack_step(schedule, step, geometry.page_size, key_ends)
    if tokens > _PLAN_THREADS:
        write_rows.launch(-(-tokens // _PLAN_THREADS), packed)
    plan.launch(1, packed)


@functools.lru_cache(4096)
def _launcher(
    device: int, heads: int, q_dtype: torch.dtype, kv_dtype: torch.dtype, softcap: bool, k: Side, v: Side
) -> tuple["Kernel", int, bytes] | None:
    """The kernel, its grid and its description of the cache, or None if it cannot address the cache."""
    cache = arguments.pack_cache(device, kv_dtype.itemsize, k, v)
    if cache is None:
        return None
    return _attender(Geometry.of(heads, q_dtype, k[1], v[1], kv_dtype), device, softcap), _processors(device), cache


def attend(schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor, lse: Tensor | None) -> bool:
    tokens, heads, _ = q.shape
    if not tokens:
        return True
    if scoring.alibi_slopes is not None or scoring.scale <= SMALLEST_RATE:
        return False
    k, v = pool.k, pool.v
    sides = (k.data_ptr(), k.shape, k.stride()), (v.data_ptr(), v.shape, v.stride())
    launcher = _launcher(q.get_device(), heads, q.dtype, k.dtype, scoring.softcap is not None, *sides)
    if launcher is None:
        return False
    kernel, blocks, cache = launcher
    packed = arguments.pack_layer(schedule, cache, q, pool, scoring, out, lse)
    if packed is not None:
        kernel.launch(blocks, packed)
    return packed is not None
