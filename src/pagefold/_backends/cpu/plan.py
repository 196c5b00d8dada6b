"""The CPU's planner, which writes the rows and copies the pages."""

import torch

from pagefold._backends.cpu import arguments, chosen_isa, library
from pagefold._backends.cpu.arguments import CODES, DTYPES
from pagefold._contract import settings
from pagefold._contract.calls import PlanCall
from pagefold._contract.geometry import Geometry
from pagefold._contract.schedule import Capacity, Hints, Schedule, Sharing, Vectors

_MOST_SHARING_ROWS = 64  # as in csrc/prefixes.cpp


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[tuple[int, ...], Vectors]:
    """Needs no bounds and no buffers: `attend` sees the true lengths, and the core keeps its own scratch."""
    return (chosen_isa(library.load()), settings.forced_splits or 0), ()


def describe(schedule: Schedule, geometry: Geometry) -> str:
    core = library.load()
    (isa, forced_splits), invariant = schedule.variant, schedule.invariant
    cache_dtype = DTYPES[geometry.q_dtype] if geometry.format.packing else CODES[geometry.format.k.name]
    rows = core.narrow_rows(isa, geometry.latent, DTYPES[geometry.q_dtype], cache_dtype, invariant)
    tokens = rows // (geometry.heads // geometry.kv_heads)
    kernels = f"narrow kernel for query lengths up to {tokens}, wide kernel beyond" if tokens else "wide kernel"
    splits = f"KV splits forced to {forced_splits}" if forced_splits else "KV splits as the threads need them"
    return f"{core.isas[isa]}, {kernels}, {splits}" + (", at invariant positions" if invariant else "")


def sharing(schedule: Schedule, geometry: Geometry) -> Sharing:
    return Sharing(max(_MOST_SHARING_ROWS // (geometry.heads // geometry.kv_heads), 1), None)


def fill(call: PlanCall) -> None:
    schedule, geometry, step = call.schedule, call.geometry, call.step
    core, rows = library.load(), schedule.rows
    fields = arguments.step(step, rows.shape[0], geometry.page_size, schedule.page_table)
    if status := core.fill(arguments.pack(*fields, rows.data_ptr())):
        core.raise_for(status)
