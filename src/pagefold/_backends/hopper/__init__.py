"""The Hopper back end: CUDA C++ for the hot shapes on sm_90. docs/hopper.md describes the kernels."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pagefold._backends import scratch, settings, spans
from pagefold._backends.hopper import arguments, compiler, variant
from pagefold._backends.hopper.arguments import Layout
from pagefold._backends.hopper.variant import Variant
from pagefold._backends.interface import (
    SMALLEST_RATE,
    SUMMARY_WORDS,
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

if TYPE_CHECKING:
    from pagefold._backends.hopper.driver import Kernel


@functools.cache
def declines_device(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    return compiler.unavailable() if (major, minor) == (9, 0) else f"{device} is sm_{major}{minor}, not sm_90"


def declines_step(geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device) -> str | None:
    return variant.declines(geometry, capacity, hints, processors(device.index))


@functools.cache
def processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def _planner(geometry: Geometry, device: int, invariant: bool) -> tuple["Kernel", "Kernel"]:
    from pagefold._backends.hopper.driver import Kernel

    cubin = compiler.cubin_of("plan.cu", Variant(geometry, processors(device), invariant=invariant).header())
    return Kernel(cubin, "write_rows", device), Kernel(cubin, "plan", device)


@functools.cache
def _attender(chosen: Variant, device: int) -> "Kernel":
    from pagefold._backends.hopper.driver import Kernel

    cubin = compiler.cubin_of("latent.cu" if chosen.geometry.latent else "attend.cu", chosen.header())
    return Kernel(cubin, "attend", device, variant.SHARED_BYTES)


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[tuple[int, ...], Vectors]:
    """One kernel and one grid serve every batch, so lengths are of no use. A `Workspace` follows the demands."""
    size = variant.sizes(geometry, processors(device.index), hints.invariant).workspace_bytes
    size += variant.WORKSPACE_BYTES_PER_TOKEN * capacity.tokens
    return (settings.forced_splits or 0, int(hints.invariant)), (demands_of(capacity), (size, torch.uint8))


def is_invariant(schedule: Schedule) -> bool:
    return bool(schedule.variant[1])


def describe(schedule: Schedule, geometry: Geometry) -> str:
    by_keys = geometry.latent if geometry.page_size is None else geometry.page_size % variant.BOX_KEYS
    loader = "key by key" if by_keys else "by TMA"
    kind = "invariant" if is_invariant(schedule) else "persistent"
    return f"one {kind} kernel on {processors(schedule.rows.get_device())} processors, loading {loader}"


def fill(schedule: Schedule, geometry: Geometry, step: Step) -> None:
    tokens = schedule.rows.shape[0]
    if not tokens:
        return
    device = schedule.rows.get_device()
    (write_rows, plan), stream = _planner(geometry, device, is_invariant(schedule)), scratch.current_stream(device)
    ordered_spans = spans.searchable(step.spans)
    packed = arguments.pack_step(schedule, step, ordered_spans, geometry.page_size)
    if tokens > plan.threads:
        write_rows.launch(-(-tokens // write_rows.threads), stream, packed)
    plan.launch(1 + (min(step.seq_lens.numel(), SUMMARY_WORDS) or 1), stream, packed)


@functools.lru_cache(64)
def _launchers(
    chosen: Variant, device: int, k: Layout, v: Layout
) -> Callable[[int, int], tuple["Kernel", bytes] | None]:
    """By the addresses of K and V: the kernel and its description of the cache, or None if it cannot address it."""

    @functools.lru_cache(1024)
    def launcher(k_address: int, v_address: int) -> tuple["Kernel", bytes] | None:
        item, keys = chosen.geometry.kv_dtype.itemsize, (k_address, *k)
        sides = arguments.latent_sides(item, keys) if chosen.geometry.latent else (keys, (v_address, *v))
        cache = arguments.pack_cache(device, item, *sides)
        return None if cache is None else (_attender(chosen, device), cache)

    return launcher


def bind(schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor) -> Launch:
    if not q.shape[0]:
        return lambda *_: None
    if scoring.scale <= SMALLEST_RATE:
        return lambda *_: f"its scale is not above {SMALLEST_RATE}"
    device, geometry, invariant = q.get_device(), pool.geometry(q), is_invariant(schedule)
    blocks, pack_layer = processors(device), arguments.bind_layer(schedule, q, out)
    chosen = Variant(geometry, blocks, scoring.softcap is not None, invariant, scoring.alibi_slopes is not None)
    launchers = _launchers(chosen, device, *((side.shape, side.stride()) for side in (pool.k, pool.v)))
    _, scratch_bytes, counter_words = variant.sizes(geometry, blocks, invariant)
    floats, current_stream = scratch_bytes // 4, torch._C._cuda_getCurrentRawStream

    def launch(
        schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor, lse: Tensor | None
    ) -> str | None:
        launcher = launchers(pool.k.data_ptr(), pool.v.data_ptr())
        if launcher is None:
            return "TMA cannot address its cache"
        (kernel, cache), stream = launcher, current_stream(device)
        held = scratch.for_launch(device, stream, counter_words, floats)
        packed = pack_layer(schedule, cache, q, pool, scoring, out, lse, held.addresses)
        if packed is None:
            return "the rows of its q or out do not start at multiples of 16 bytes"
        kernel.launch(blocks, stream, packed)
        return None

    return launch
