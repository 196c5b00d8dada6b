"""The CPU back end: a thin binding of the native core in csrc/, which checks index values before it writes."""

from collections.abc import Sequence

import torch
from torch import Tensor, get_num_threads

from pagefold._backends import settings
from pagefold._backends.cpu import arguments, library
from pagefold._backends.cpu.arguments import DTYPES, address, block, view
from pagefold._backends.interface import (
    Capacity,
    Geometry,
    Hints,
    Launch,
    Pool,
    Schedule,
    Scoring,
    Step,
    Vectors,
    Write,
)


def supported_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, newest first."""
    return library.load().supported_isas


def chosen_isa(core: library.Library) -> int:
    if settings.raw_value(b"PAGEFOLD_CPU_ISA") is None:
        return core.best_isa
    name = settings.choice("PAGEFOLD_CPU_ISA", core.isas) or core.isas[core.best_isa]
    if name not in core.supported_isas:
        raise ValueError(
            f"PAGEFOLD_CPU_ISA={name}, which this CPU lacks: set it to one of {', '.join(core.supported_isas)}, "
            "or unset it"
        )
    return core.isas.index(name)


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[tuple[int, ...], Vectors]:
    """Needs no bounds and no buffers: `attend` sees the true lengths, and the core keeps its own scratch."""
    return (chosen_isa(library.load()), settings.forced_splits or 0, int(hints.invariant)), ()


def describe(schedule: Schedule, geometry: Geometry) -> str:
    core = library.load()
    isa, forced_splits, invariant = schedule.variant
    cache_dtype = DTYPES[geometry.q_dtype if geometry.format else geometry.kv_dtype]
    rows = core.narrow_rows(isa, geometry.latent, DTYPES[geometry.q_dtype], cache_dtype, invariant)
    tokens = rows // (geometry.heads // geometry.kv_heads)
    kernels = f"narrow kernel for query lengths up to {tokens}, wide kernel beyond" if tokens else "wide kernel"
    splits = f"KV splits forced to {forced_splits}" if forced_splits else "KV splits as the threads need them"
    return f"{core.isas[isa]}, {kernels}, {splits}" + (", at invariant positions" if invariant else "")


def fill(schedule: Schedule, geometry: Geometry, step: Step) -> None:
    core, rows = library.load(), schedule.rows
    fields = arguments.step(step, rows.shape[0], geometry.page_size, schedule.page_table)
    if status := core.fill(arguments.STEP.pack(*fields), rows.data_ptr()):
        core.raise_for(status)


def bind(schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor) -> Launch:
    core, (isa, *splitting), (tokens, heads, _) = library.load(), schedule.variant, q.shape
    first = arguments.ATTENTION.pack(
        *(isa, *core.threads(), *splitting, *arguments.reads(schedule.rows, schedule.page_table, tokens)),
        *(*arguments.bind_pool(pool)(pool), DTYPES[q.dtype], heads, *view(q), *view(out), 0),
        *(scoring.scale, scoring.softcap or 0.0, 0, 0),
    )
    pack, attend, value_offset = arguments.repeating(first, 12), core.attend, arguments.value_offset(pool)

    # Spelt out, since each call of a helper, and each starred argument, would add a hundredth to a small step.
    def launch(schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        table, (k, v, k_scale, v_scale, _, _), (_, _, sink_logits, alibi_slopes) = schedule.page_table, pool, scoring
        call = pack(
            get_num_threads(),
            schedule.rows.data_ptr(),
            0 if table is None else table.data_ptr(),
            k.data_ptr(),
            v.data_ptr() + value_offset,
            0 if k_scale is None else k_scale.data_ptr(),
            0 if v_scale is None else v_scale.data_ptr(),
            q.data_ptr(),
            out.data_ptr(),
            0 if lse is None else lse.data_ptr(),
            0 if sink_logits is None else sink_logits.data_ptr(),
            0 if alibi_slopes is None else alibi_slopes.data_ptr(),
        )
        if status := attend(call):
            core.raise_for(status)

    return launch


def bind_append(pool: Pool, k: Tensor, v: Tensor | None, slots: Tensor) -> Write:
    core, source = library.load(), (DTYPES[k.dtype], *view(k), *arguments.optional_view(v, 3))
    first = block(0, *core.threads(), *arguments.bind_pool(pool)(pool), *arguments.slots(slots), *source)
    pack, value_offset = arguments.repeating(first, 9), arguments.value_offset(pool)

    def write(pool: Pool, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
        keys, values, k_scale, v_scale, _, _ = pool
        call = pack(
            chosen_isa(core),
            get_num_threads(),
            keys.data_ptr(),
            values.data_ptr() + value_offset,
            0 if k_scale is None else k_scale.data_ptr(),
            0 if v_scale is None else v_scale.data_ptr(),
            slots.data_ptr(),
            k.data_ptr(),
            0 if v is None else v.data_ptr(),
        )
        if status := core.append(call):
            core.raise_for(status)

    return write


def merge(outs: list[Tensor], lses: list[Tensor], sink_logits: Tensor | None, out: Tensor, lse: Tensor) -> None:
    core = library.load()
    narrowest = min((out, *outs), key=Tensor.element_size).dtype
    sizes, result = (DTYPES[narrowest], *out.shape, len(outs)), (*view(out), lse.data_ptr())
    call = block(chosen_isa(core), *core.threads(), *sizes, address(sink_logits), *result)
    parts = b"".join(block(*view(part), *view(part_lse)) for part, part_lse in zip(outs, lses, strict=True))
    core.raise_for(core.merge(call, parts))


def check_step(step: Step, tokens: int, page_size: int | None) -> None:
    """The checks of `fill` alone, for other back ends. Here and below, tensors are on the host."""
    core = library.load()
    core.raise_for(core.check_step(block(*arguments.step(step, tokens, page_size))))


def check_reads(rows: Tensor, page_table: Tensor | None, q_tokens: int, k_shape: Sequence[int]) -> None:
    """The index checks of `attend` alone."""
    core = library.load()
    reads = block(*arguments.reads(rows, page_table, q_tokens))
    core.raise_for(core.check_reads(reads, block(*arguments.extent(k_shape))))


def check_slots(slots: Tensor, k_shape: Sequence[int]) -> None:
    """The index checks of `append` alone."""
    core = library.load()
    core.raise_for(core.check_slots(block(*arguments.slots(slots)), block(*arguments.extent(k_shape))))
