"""The planner's rows of bounds, spelled out as slots."""

from typing import NamedTuple

import torch
import triton.language as tl

from pagefold._backends import faults
from pagefold._backends.triton import bounds
from pagefold._backends.triton.faults import report_where
from pagefold._backends.triton.indices.launcher import launcher, reach
from pagefold._backends.triton.indices.lists import sharers
from pagefold._backends.triton.indices.tokens import bad_pages
from pagefold._backends.triton.indices.views import (
    aligned,
    await_inputs,
    blame,
    no_fault,
    report,
    report_negative,
    size_of,
    slots_of,
    store,
)
from pagefold._backends.triton.launch import on_device_of
from pagefold._backends.triton.records import MAX_TREE_TOKENS, ROW, field
from pagefold._contract.index_calls import MAX_INDEX, Launch, Matrix, Site, Vector, WindowSlots
from pagefold._contract.schedule import Row
from pagefold._torch.allocate import empty

_ROW_WIDTH = len(Row)
_TOO_MANY_KEYS = faults.code_of(f"seq_lens[{{index}}] takes a ragged batch past {MAX_INDEX} keys: pass fewer at a time")


class _Planned(NamedTuple):
    rows: Vector
    table: Matrix
    slots: Matrix
    lens: Vector


def list_window_slots(call: WindowSlots, site: Site) -> Launch:
    tokens, width, device = call.lens[3], call.slots[3], site[0]
    rows = empty((tokens, _ROW_WIDTH), (_ROW_WIDTH, 1), torch.int32, -1 if device.index is None else device.index)
    block = min(max(reach(width), 128), 1024)
    spell_out = _list_window_slots.bind(
        _Planned((rows.data_ptr(), 4, 1, rows.numel(), 0), call.table, call.slots, call.lens),
        site,
        (tokens, sharers(tokens, width, block)),
        min(block // 128, 4),
        call.page_size,
        call.step.tree is not None,
        block,
        aligned(call.slots),
    )

    def launch() -> None:
        with on_device_of(rows):
            bounds.write_rows(rows, call.step, call.page_size or None)
        spell_out()
        if not call.page_size:
            report_where(call.step.seq_lens.cumsum(0, dtype=torch.int64) > MAX_INDEX, _TOO_MANY_KEYS)

    return launch


@launcher(
    table=bad_pages("table"),
    slots="width is less than the keys that token {index} sees: pass at least as many as any token sees",
)
def _list_window_slots(
    rows: tl.tuple,
    table: tl.tuple,
    slots: tl.tuple,
    lens: tl.tuple,
    word: tl.tensor,
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TREE: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    token, width = tl.program_id(0), size_of(slots)
    row = tl.cast(rows[0], tl.int64).to(tl.pointer_type(tl.int32)) + token.to(tl.int64) * ROW.WIDTH
    await_inputs(EARLY)
    request, key_offset, tree_start = field(row, ROW.REQUEST), field(row, ROW.KEY_OFFSET), field(row, ROW.TREE_START)
    sink_lo, lo, hi = field(row, ROW.SINK_LO), field(row, ROW.LO), field(row, ROW.HI)
    sinks = field(row, ROW.SINK_HI) - sink_lo
    ranged = sinks + tl.maximum(tl.minimum(hi, tree_start) - lo, 0)
    length = ranged
    if TREE:
        bit = tl.arange(0, MAX_TREE_TOKENS)
        half = tl.where(bit < 32, field(row, ROW.TREE_LOW), field(row, ROW.TREE_HIGH))
        ancestor = ((half >> (bit & 31) & 1) != 0) & (tree_start + bit >= lo) & (tree_start + bit < hi)
        place = tl.cumsum(ancestor.to(tl.int32), 0) - 1
        length += tl.sum(ancestor.to(tl.int32))

    for first in range(tl.program_id(1) * BLOCK, width, tl.num_programs(1) * BLOCK):
        column = tl.multiple_of(tl.cast(first, tl.int32), BLOCK) + tl.arange(0, BLOCK)
        key = tl.where(column < sinks, sink_lo + column, tl.where(column < ranged, lo + column - sinks, -1))
        if TREE:
            for index in range(tl.maximum(first - ranged, 0), tl.minimum(first + BLOCK, length) - ranged):
                found = tree_start + tl.sum(tl.where(ancestor & (place == index), bit, 0))
                key = tl.where(column == ranged + index, found, key)
        if PAGE_SIZE:
            slot = slots_of(table, request, key, PAGE_SIZE, PAGE_SIZE)
        else:
            slot = tl.where(key < 0, -1, tl.maximum(key_offset + key, -1))
        store(slots, token, column, slot, None, ALIGNED)
        if PAGE_SIZE:
            report_negative(word, table, request, slot & ~key)
    store(lens, None, token, tl.minimum(length, width), tl.program_id(1) == 0)
    report(word, blame(no_fault(token), slots, token, length > width))
