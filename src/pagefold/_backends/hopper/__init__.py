"""The Hopper back end: CUDA C++ for the hot shapes on sm_90. docs/hopper.md describes the kernels."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pagefold._backends import settings, spans
from pagefold._backends.hopper import arguments, compiler, variant
from pagefold._backends.hopper.arguments import Layout
from pagefold._backends.hopper.variant import Variant
from pagefold._backends.interface import (
    LARGEST_RATE,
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
from pagefold._backends.scratch import current_stream, for_launch

if TYPE_CHECKING:
    from pagefold._backends.hopper.driver import Kernel

_UNALIGNED = "the rows of its q or out do not start at multiples of 16 bytes"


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
def _planner(geometry: Geometry, device: int, invariant: bool) -> tuple["Kernel", "Kernel", int]:
    """Its two kernels, and the bytes of a workspace without tokens."""
    from pagefold._backends.hopper.driver import Kernel

    cubin = compiler.cubin_of("plan.cu", Variant(geometry, processors(device), invariant=invariant).header())
    fixed_bytes = _workspace_bytes(geometry, device, invariant, 0)
    return Kernel(cubin, "write_rows", device), Kernel(cubin, "plan", device), fixed_bytes


@functools.cache
def _attender(chosen: Variant, device: int) -> "Kernel":
    from pagefold._backends.hopper.driver import Kernel

    cubin = compiler.cubin_of("latent.cu" if chosen.geometry.latent else "attend.cu", chosen.header())
    return Kernel(cubin, "attend", device, variant.SHARED_BYTES)


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[tuple[int, ...], Vectors]:
    """One kernel and one grid serve every batch, so lengths are of no use. A `Workspace` follows the demands."""
    words, dtype = demands_of(capacity)
    words += _workspace_bytes(geometry, device.index, hints.invariant, capacity.tokens) // 4
    return (settings.forced_splits or 0, int(hints.invariant)), ((words, dtype),)


def _workspace_bytes(geometry: Geometry, device: int, invariant: bool, tokens: int) -> int:
    fixed = variant.sizes(geometry, processors(device), invariant).workspace_bytes
    return fixed + variant.WORKSPACE_BYTES_PER_TOKEN * tokens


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
    (write_rows, plan, fixed_bytes), stream = _planner(geometry, device, is_invariant(schedule)), current_stream(device)
    workspace_bytes = fixed_bytes + variant.WORKSPACE_BYTES_PER_TOKEN * tokens
    ordered_spans = None if step.spans is None else spans.searchable(step.spans)
    packed = arguments.pack_step(schedule, tokens, workspace_bytes, step, ordered_spans, geometry.page_size)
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
    if not SMALLEST_RATE < scoring.scale < LARGEST_RATE:
        return lambda *_: f"its scale is not between {SMALLEST_RATE} and {LARGEST_RATE:.0e}"
    if any(stride % 8 for stride in q.stride()[:2] + out.stride()[:2]):
        return lambda *_: _UNALIGNED
    device, geometry, invariant = q.get_device(), pool.geometry(q), is_invariant(schedule)
    blocks, shared = processors(device), arguments.pack_shared(schedule, q, pool, scoring, out)
    chosen = Variant(geometry, blocks, scoring.softcap is not None, invariant, scoring.alibi_slopes is not None)
    launchers = _launchers(chosen, device, *((side.shape, side.stride()) for side in (pool.k, pool.v)))
    _, scratch_bytes, words = variant.sizes(geometry, blocks, invariant)
    work_offset = schedule.buffers[0].nbytes - _workspace_bytes(geometry, device, invariant, schedule.rows.shape[0])
    floats, pack, raw_stream = scratch_bytes // 4, arguments.LAYER.pack, torch._C._cuda_getCurrentRawStream

    # Spelt out, since each call of a helper would add a hundredth to the host's time.
    def launch(
        schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor, lse: Tensor | None
    ) -> str | None:
        (k, v, k_scale, v_scale, _, _), q_address, out_address = pool, q.data_ptr(), out.data_ptr()
        if (q_address | out_address) % 16:
            return _UNALIGNED
        if (launcher := launchers(k.data_ptr(), v.data_ptr())) is None:
            return "TMA cannot address its cache"
        (_, _, rows, (buffer,), table), (_, _, sink_logits, alibi_slopes) = schedule, scoring
        (kernel, cache), demands, stream = launcher, buffer.data_ptr(), raw_stream(device)
        scratch = for_launch(device, stream, words, floats)  # held until the launch is made
        counters, partials = scratch.addresses
        layer = pack(
            cache,
            shared,
            0 if table is None else table.data_ptr(),
            rows.data_ptr(),
            demands,
            demands + work_offset,
            counters,
            partials,
            q_address,
            out_address,
            0 if lse is None else lse.data_ptr(),
            0 if sink_logits is None else sink_logits.data_ptr(),
            0 if alibi_slopes is None else alibi_slopes.data_ptr(),
            0 if k_scale is None else k_scale.data_ptr(),
            0 if v_scale is None else v_scale.data_ptr(),
        )
        kernel.launch(blocks, stream, layer)
        return None

    return launch
