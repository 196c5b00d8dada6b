"""The sparse kernel's iterator of key blocks: a token's selected slots, taken by their columns."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends.triton import formats, main_loop
from pagefold._backends.triton.faults import cut_request, judge, report
from pagefold._backends.triton.records import ROW

CHECKED = tl.constexpr(512)  # slots at a time


class Selected(NamedTuple):
    """A selection as kernels take it: `slots` and `lens`, or else a plan's `rows` and `table`."""

    sides: tuple[Any, ...]  # these two as `prologue.cache_of` takes them
    scales: tuple[Any, ...]
    capacity: int  # in slots
    token_stride: int  # of `slots` or of `table`
    width: int  # of `slots`, or a plan's tokens
    slots: Tensor | None = None
    column_stride: int | None = None  # None for 1
    lens: Tensor | None = None
    lens_stride: int = 0
    slots_fault: int = 0
    lens_fault: int = 0
    rows: Tensor | None = None
    demands: Tensor | None = None
    table: Tensor | None = None


@triton.jit
def count(
    selected: tl.tuple, token: tl.tensor, tokens: tl.tensor, word: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A token's columns, and whether its length or its request is bad. A plan's are its sink keys and then the rest."""
    if selected.rows is not None:
        row = selected.rows + token * ROW.WIDTH
        found = tl.load(row + ROW.SINK_HI) - tl.load(row + ROW.SINK_LO) + tl.load(row + ROW.HI) - tl.load(row + ROW.LO)
        cut, pages = cut_request(selected.rows, tokens, selected.width), selected.capacity // S.page_size
        bad = judge(word, selected.demands, selected.rows, token, cut, pages, selected.table is not None)
        if selected.table is None:  # nothing bounds a length past a ragged cache's end
            found = tl.where(bad, 0, found)
    elif selected.lens is not None:
        given = tl.load(selected.lens + token * selected.lens_stride)
        bad = (given < 0) | (given > selected.width)
        report(word, selected.lens_fault, token, bad)
        found = tl.where(bad, 0, given).to(tl.int32)
    else:
        found, bad = selected.width, token < 0
    return found, bad


@triton.jit
def outside(selected: tl.tuple, token: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """For the columns from `first` on: the fault of a bad slot, and else 0. A look in the main loop costs more."""
    column = first + tl.arange(0, CHECKED)
    found = column * 0
    if selected.slots is not None:
        slot = _listed(selected, token, column, end)
        found = tl.where((slot < -1) | (slot >= selected.capacity), selected.slots_fault, 0)
    return found


@triton.jit
def sweep(
    state: tl.tuple, operands: tl.tuple, walk: tl.tuple, is_repeat: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Adds to a softmax `state` a `walk`: a selection, a token, and the range of its columns.

    Once every row has a maximum it is kept, unless `is_repeat`, and the caller must ask `softmax.is_sound`. With None
    for that, no maximum is kept.
    """
    _, _, begin, end = walk
    if is_repeat is None:
        state = main_loop.sweep(state, operands, (begin, end, S.keys), walk, _slots, _place, None, _hide, S, True)
    else:
        while tl.condition((begin < end) & (is_repeat | (tl.min(state[0]) == float("-inf"))), disable_licm=True):
            trips = (begin, tl.where(is_repeat, end, begin + S.keys), S.keys)
            state, begin = main_loop.sweep(state, operands, trips, walk, _slots, _place, None, _hide, S, True), trips[1]
        trips = (begin, end, S.keys)
        state = main_loop.sweep(state, operands, trips, walk, _slots, _place, None, _hide, S, True, True)
    return state


@triton.jit
def _listed(selected: tl.tuple, token: tl.tensor, column: tl.tensor, end: tl.tensor) -> tl.tensor:
    offset = column if selected.column_stride is None else column.to(tl.int64) * selected.column_stride
    return tl.load(selected.slots + token * selected.token_stride + offset, mask=column < end, other=-1)


@triton.jit
def _slots(first: tl.tensor, last: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """Of the block of columns from `first` on. Unsigned, and at least the capacity where there is no key."""
    column = first + tl.arange(0, S.keys)  # in the interpreter, only an assignment makes this a tensor
    return _slots_at(column, walk, S)


@triton.jit
def _slots_at(column: tl.tensor, walk: tl.tuple, S: tl.constexpr) -> tl.tensor:
    selected, token, _, end = walk
    if selected.rows is None:
        slot = _listed(selected, token, column, end)
    else:
        row = selected.rows + token * ROW.WIDTH
        sink_lo, tree_start = tl.load(row + ROW.SINK_LO), tl.load(row + ROW.TREE_START)
        past_sinks = column - (tl.load(row + ROW.SINK_HI) - sink_lo)
        key = tl.where(past_sinks < 0, sink_lo + column, tl.load(row + ROW.LO) + past_sinks)
        tree = tl.load((row + ROW.TREE_LOW).to(tl.pointer_type(tl.int64)))
        is_ancestor = (tree >> ((key - tree_start) & 63).to(tl.int64)) & 1 != 0
        seen = (column < end) & ((past_sinks < 0) | (key < tree_start) | is_ancestor)
        if selected.table is None:
            slot = tl.where(seen, tl.load(row + ROW.KEY_OFFSET) + key.to(tl.int64), -1)
        else:
            entry = tl.load(row + ROW.REQUEST).to(tl.int64) * selected.token_stride + key // S.page_size
            page = tl.load(selected.table + entry, mask=seen, other=-1).to(tl.int64)
            slot = tl.where((page >= 0) & (page < 2**31 - 1), page * S.page_size + key % S.page_size, -1)
    if not S.compact:
        slot = slot.to(tl.int64)
    elif slot.dtype == tl.int64:
        slot = tl.minimum(formats.unsigned(slot), selected.capacity.to(tl.uint64)).to(tl.int32)
    return formats.unsigned(slot)


@triton.jit
def _place(first: tl.tensor, slot: tl.tensor, walk: tl.tuple, S: tl.constexpr, MASKED: tl.constexpr) -> tl.tuple:
    return slot // S.page_size, slot % S.page_size, slot < walk[0].capacity.to(slot.dtype)


@triton.jit
def _hide(scores: tl.tensor, first: tl.tensor, readable: tl.tensor, walk: tl.tuple, S: tl.constexpr) -> tl.tensor:
    if S.slices > 1 and S.rows == 32 and S.keys == 32:  # as one word: each thread's own slots would spill
        key = tl.arange(0, S.keys)
        slot = _slots_at(first + key, walk, S)
        readable = tl.sum((slot < walk[0].capacity.to(slot.dtype)).to(tl.int32) << key) & 1 << key != 0
    if not S.shares_rows or walk[0].capacity >= 0:  # always, but the main loop asks for a branch there
        scores = tl.where(readable[None, :], scores, float("-inf"))
    return scores
