"""The CPU's checks of index values alone, on host copies of any device's tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagefold._backends.cpu import arguments, indices, library
from pagefold._backends.cpu.arguments import bind_pool, pack
from pagefold._contract import index_calls
from pagefold._contract.calls import (
    NO_BLOCKS,
    AppendCall,
    AttentionCall,
    CopyCall,
    KeyBlocks,
    MassCall,
    PlanCall,
    ReadCall,
    RotaryCall,
    SparseCall,
)
from pagefold._contract.geometry import Pool
from pagefold._contract.schedule import Schedule, Step
from pagefold._contract.slot_bytes import common_slots


def check(call: object) -> None:
    """Raises what the CPU back end would for this record."""
    core = library.load()
    match call:
        case PlanCall(schedule, geometry, step):
            check_step(_on_host(step), len(schedule.rows), geometry.page_size)
        case AttentionCall() | MassCall():
            check_reads(call.schedule, len(call.q), call.pool, call.blocks)
        case AppendCall() | ReadCall():
            slots = call.slots.cpu()
            check_slots = core.check_slots if isinstance(call, AppendCall) else core.check_read_slots
            core.raise_for(check_slots(pack(*arguments.slots(slots)), pack(*arguments.extent(call.pool.k.shape))))
            check_scales(call.pool)
        case RotaryCall():
            check(call.append)
            slots, call = call.append.slots.cpu(), call._replace(positions=call.positions.cpu())
            core.raise_for(core.check_positions(pack(*arguments.rotation(call)), pack(*arguments.slots(slots))))
        case CopyCall():
            sources, targets = call.source.cpu(), call.target.cpu()
            core.raise_for(core.check_pairs(pack(*arguments.pairs(sources, targets, common_slots(call.stored)))))
        case SparseCall():
            for index, source in enumerate(call.sources):
                if isinstance(source.keys, Schedule):
                    check_reads(source.keys, len(call.q), source.pool)
                    continue
                source = _on_host(source)
                fields = pack(*bind_pool(source.pool)(source.pool), *arguments.selected_keys(source, len(call.q)))
                core.raise_for(core.check_source(fields, pack(index, len(call.q))))
                check_scales(source.pool)


def check_step(step: Step, tokens: int, page_size: int | None) -> None:
    """Its tensors are on the host, but for the table, of which only the shape is read."""
    core = library.load()
    core.raise_for(core.check_step(pack(*arguments.step(step, tokens, page_size))))


def check_reads(schedule: Schedule, tokens: int, pool: Pool, blocks: KeyBlocks = NO_BLOCKS) -> None:
    core, schedule, blocks = library.load(), _on_host(schedule), _on_host(blocks)
    reads = pack(*arguments.reads(schedule.rows, schedule.page_table, tokens))
    core.raise_for(core.check_reads(reads, pack(*arguments.extent(pool.k.shape))))
    core.raise_for(core.check_blocks(reads, pack(*arguments.key_blocks(blocks))))
    check_scales(pool)


def check_scales(pool: Pool) -> None:
    scales = {"kv_scale": pool.k_scale} if pool.latent else {"k_scale": pool.k_scale, "v_scale": pool.v_scale}
    for name, scale in scales.items():
        for head, value in enumerate([] if scale is None else scale.tolist()):
            if not 0 < value < math.inf:
                raise ValueError(f"{name}[{head}] is {value:g}: pass a finite, positive scale")


def check_builder(call: index_calls.Call, operands: Sequence[index_calls.Operand]) -> None:
    """Runs it on copies of all the memory from each tensor's first element to its last, so that strides stay true."""
    extents = [tensor.as_strided(((end - begin) // tensor.itemsize,), (1,)) for _, tensor, begin, end in operands]
    copies = [extent.to("cpu", copy=True) for extent in extents]
    call = index_calls.relocated(call, {label: copy.data_ptr() for label, copy in enumerate(copies)})
    if isinstance(call, index_calls.WindowSlots):
        call = call._replace(step=_on_host(call.step))
    indices.bind(call, index_calls.site_of(torch.device("cpu"), operands))()


def _on_host(record: Any) -> Any:
    """Hold the result for as long as its addresses are in use."""
    return type(record)(*(field.cpu() if isinstance(field, Tensor) else field for field in record))
