"""Launches the planner."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pagefold._backends import hopper, spans
from pagefold._backends.hopper import arguments, compiler, structs, variant
from pagefold._backends.hopper.variant import Variant
from pagefold._backends.scratch import current_stream, for_launch
from pagefold._contract import settings
from pagefold._contract.calls import PlanCall
from pagefold._contract.geometry import Geometry
from pagefold._contract.schedule import SUMMARY_WORDS, Capacity, Hints, Schedule, Sharing, Step, Vectors, demands_of

if TYPE_CHECKING:
    from pagefold._backends.hopper.driver import Kernel

_ARRIVALS = structs.STEP_FIELDS.index("arrivals")


@functools.cache
def _planner(
    geometry: Geometry, device: int, invariant: bool, long_segments: int
) -> tuple["Kernel", "Kernel", variant.Sizes]:
    from pagefold._backends.hopper.driver import Kernel

    processors = hopper.processors(device)
    header = Variant(geometry, processors, invariant, long_segments=bool(long_segments)).header()
    cubin = compiler.cubin_of("plan/plan.cu", header, invariant)
    sizes = variant.sizes(geometry, processors, invariant)
    return Kernel(cubin, "write_rows", device), Kernel(cubin, "plan", device), sizes


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[tuple[int, ...], Vectors]:
    """One kernel and one grid serve every batch, so lengths are of no use. A `Workspace` follows the demands."""
    words, dtype = demands_of(capacity)
    sizes = variant.sizes(geometry, hopper.processors(device.index), hints.invariant)
    words += sizes.workspace_for(capacity.tokens) // 4
    fp8_scores = hints.fp8_arithmetic and variant.has_fp8_scores(geometry)
    long_segments = hints.long_segments and hints.invariant and not geometry.latent
    return (settings.forced_splits or 0, int(fp8_scores), int(long_segments)), ((words, dtype),)


def describe(schedule: Schedule, geometry: Geometry) -> str:
    by_keys = geometry.latent if geometry.page_size is None else geometry.page_size % variant.BOX_KEYS
    by_keys_or_boxes = "by TMA where slots are consecutive, and else key by key"
    loading = by_keys_or_boxes if geometry.page_size == 1 else "key by key" if by_keys else "by TMA"
    kind = "invariant" if schedule.invariant else "persistent"
    processors, rounding = hopper.processors(schedule.rows.get_device()), ", with q in FP8" * schedule.variant[1]
    return f"one {kind} kernel on {processors} processors, loading {loading}{rounding}"


def sharing(schedule: Schedule, geometry: Geometry) -> Sharing | str:
    """Or why there is none."""
    return variant.sharing(geometry, hopper.processors(schedule.rows.get_device()))


def bind(
    schedule: Schedule, geometry: Geometry, step: Step, ordered_spans: Tensor | None
) -> tuple[list[int], Callable[[int, bytes], None]]:
    """The planner's argument, and what launches it on a stream. The schedule has tokens."""
    tokens, ctas = schedule.rows.shape[0], 1 + (min(step.seq_lens.numel(), SUMMARY_WORDS) or 1)
    write_rows, plan, sizes = _planner(geometry, schedule.rows.get_device(), schedule.invariant, schedule.variant[2])
    room = sizes.workspace_for(tokens)

    def launch(stream: int, packed: bytes) -> None:
        if tokens > plan.threads:
            write_rows.launch(-(-tokens // write_rows.threads), stream, packed)
        plan.launch(ctas, stream, packed)

    fields = arguments.step_fields(schedule, tokens, room, plan.code_bytes, step, ordered_spans, geometry.page_size)
    return fields, launch


def fill(call: PlanCall) -> None:
    schedule, geometry, step = call
    if not schedule.rows.shape[0]:
        return
    ordered_spans = None if step.spans is None else spans.searchable(step.spans)
    (fields, launch), device = bind(schedule, geometry, step, ordered_spans), schedule.rows.get_device()
    scratch = for_launch(device, stream := current_stream(device), 1, 0)  # held until the launch is made
    fields[_ARRIVALS] = scratch.addresses[0]
    launch(stream, structs.STEP.pack(*fields))
