"""Slices of a table's rows, copied out. Several programs share a slice, so that a long request fills the GPU.

Slices whose places rise cannot overlap, and each program compares its own with the next. Only where they do not rise
are pairs tried. That would be too slow for a large batch, so there the places are sorted.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from pagefold._backends import faults
from pagefold._backends.triton.faults import report_where
from pagefold._backends.triton.indices.launcher import launcher
from pagefold._backends.triton.indices.lists import sharers
from pagefold._backends.triton.indices.views import (
    MAX_INDEX,
    await_inputs,
    blame,
    is_fault,
    load,
    load_slice,
    no_fault,
    report,
    report_negative,
    size_of,
    store,
    store_slice,
    unsigned,
)
from pagefold._contract.index_calls import Launch, Matrix, Site, Slices, Vector

MOST_PAIRED = 1024  # slices
_BLOCK = 1024
_SAMPLED_BLOCK = 128  # each value is a cache line of its own
_WARPS = 4
_SLICES_AT_ONCE = tl.constexpr(128)
_BAD_OFFSETS = "{offsets} is negative or makes segments overlap: pass the running sum of {lens}"


class _Measured(NamedTuple):
    lens: Vector
    offsets: Vector
    places: Matrix


def copy_slices(call: Slices, site: Site) -> Launch:
    block = _BLOCK if call.sample == 1 else _SAMPLED_BLOCK
    longest = min(-(-call.table[3] * call.expand // call.sample), call.out[3], call.max_count)
    grid, paired = (call.batch, sharers(call.batch, longest, block)), call.batch <= MOST_PAIRED
    compared = call if paired else call._replace(batch=0)
    copy = _copy_slices.bind(compared, site, grid, _WARPS, call.expand, call.sample, block)
    if paired or not call.offsets[1]:
        return copy
    (device, names), batch = site, call.batch
    code = faults.code_of(_BAD_OFFSETS.format(offsets=names[call.offsets[4]], lens=names[call.lens[4]]))

    def launch() -> None:
        places = torch.empty(2, batch, dtype=torch.int64, device=device)
        measured = _Measured(call.lens, call.offsets, (places.data_ptr(), 8, 1, batch, 0, batch, 2))
        _list_places.bind(measured, site, (triton.cdiv(batch, _BLOCK), 1), _WARPS, _BLOCK)()
        begins, ends = places.sort().values
        report_where(begins[1:] < ends[:-1], code)
        copy()

    return launch


@triton.jit
def _place_of(lens: tl.tuple, offsets: tl.tuple, number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    begin = load(offsets, None, number, 0, None).to(tl.int64)
    return begin, begin + tl.maximum(load(lens, None, number, 0, None), 0)


@launcher()
def _list_places(
    lens: tl.tuple, offsets: tl.tuple, places: tl.tuple, word: tl.tensor, EARLY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    begin, end = _place_of(lens, offsets, number)
    store(places, 0, number, tl.where(begin < end, begin, 0), None)
    store(places, 1, number, tl.where(begin < end, end, 0), None)


@triton.jit
def _report_overlaps(lens: tl.tuple, offsets: tl.tuple, last: tl.tensor, batch: tl.tensor, word: tl.tensor) -> None:
    """Tries the rising series of slices that ends with `last` against all later ones."""
    for first in range(last + 1, batch, _SLICES_AT_ONCE):
        later = first + tl.arange(0, _SLICES_AT_ONCE)
        begins, ends = _place_of(lens, offsets, later)
        real, meets = (later < batch) & (begins < ends), tl.zeros([_SLICES_AT_ONCE], tl.int1)
        begin, end = _place_of(lens, offsets, last)
        own, rises = last, tl.max((real & (begins < end)).to(tl.int32)) != 0
        while rises:
            meets |= (begin < end) & (begins < end) & (begin < ends)
            following, own = begin, own - 1
            begin, end = _place_of(lens, offsets, own)
            rises = (own >= 0) & (end <= following)
        report(word, blame(no_fault(later), offsets, later, real & meets))


@launcher(
    table="{table} gives segment {index} a slot that is negative where a page begins, or does not fit the dtype of "
    "{out}: give every token a slot that fits",
    rows="{rows}[{index}] is no row of {table}: name one of them",
    starts="{starts}[{index}] is outside a row of {table}, or inside a page that is listed whole: pass a position of "
    "the row at which a page begins",
    lens="{lens}[{index}] runs past the end of a row of {table}: widen the table, or correct the length",
    offsets=_BAD_OFFSETS,
    mapping="{mapping} lacks a slot of segment {index}, or maps it beyond the dtype of {out}: map every slot",
    out="{out} has no room for segment {index}: enlarge it, or correct the segment's length and place",
)
def _copy_slices(
    table: tl.tuple,
    rows: tl.tuple,
    starts: tl.tuple,
    lens: tl.tuple,
    offsets: tl.tuple,
    mapping: tl.tuple,
    out: tl.tuple,
    batch: tl.tensor,
    max_count: tl.tensor,
    word: tl.tensor,
    EARLY: tl.constexpr,
    EXPAND: tl.constexpr,
    SAMPLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`batch` says only which slices to test for overlap."""
    number, lane = tl.program_id(0), tl.arange(0, BLOCK)
    positions = tl.minimum(size_of(table).to(tl.int64) * EXPAND, MAX_INDEX).to(tl.int32)
    out_row = number if offsets[1] == 0 else None
    await_inputs(EARLY)
    row = load(rows, None, number, -1, None).to(tl.int64)
    start, length = load(starts, None, number, 0, None), load(lens, None, number, 0, None)
    offset, end = _place_of(lens, offsets, number)
    falls = (number + 1 < batch) & (end > load(offsets, None, number + 1, 0, None))
    count = tl.minimum(((length - 1).to(tl.uint32) // SAMPLE).to(tl.int32) + 1, max_count)

    no_row = row.to(tl.uint64) >= tl.cast(table[6], tl.int64).to(tl.uint64)
    bad_start = (start < 0) | (start > positions) | (start % SAMPLE != 0)
    too_long, no_room = length > positions - start, offset > tl.cast(out[3], tl.int64) - count
    if no_row | bad_start | too_long | (offset < 0) | no_room | (length <= 0):
        fault = blame(blame(no_fault(number), out, number, no_room), offsets, number, offset < 0)
        fault = blame(blame(fault, lens, number, too_long), starts, number, bad_start)
        fault = tl.where(length > 0, blame(fault, rows, number, no_row), 0)
        report(word, fault)
        falls &= ~is_fault(fault)
    else:
        for block in range(tl.program_id(1), ((count - 1).to(tl.uint32) // BLOCK).to(tl.int32) + 1, tl.num_programs(1)):
            first = tl.cast(block, tl.int32) * BLOCK
            left = count - first
            if EXPAND == 1 and SAMPLE == 1:
                value = load_slice(table, row, start.to(tl.int32) + first, left, lane)
            else:
                position = (start + first * SAMPLE).to(tl.uint32) + lane.to(tl.uint32) * SAMPLE
                value = load(table, row, (position // EXPAND).to(tl.int32), 0, lane < left)
            if EXPAND > 1:
                value = value.to(tl.int64) * EXPAND + (position % EXPAND).to(tl.int64)
            if offsets[1] == 0:
                wrong, value = value < 0, tl.where(value < 0, -1, (unsigned(value) // SAMPLE).to(value.dtype))
            elif mapping[1] != 0:
                wrong, value = value >= tl.cast(mapping[3], tl.int64), load(mapping, None, value, -1, lane < left)
            else:
                wrong = tl.zeros([BLOCK], tl.int1)
            if out[1] == 4 and value.dtype == tl.int64:
                wraps = value.to(tl.int32) != value
                wrong, value = wrong | wraps, tl.where(wraps, -1, value)
            store_slice(out, out_row, offset + first, left, lane, value)
            signs = tl.where(wrong & (lane < left), -1, 0)
            if mapping[1] != 0:
                report_negative(word, mapping, number, signs)
            elif offsets[1] == 0 or (out[1] == 4 and value.dtype == tl.int64):
                report_negative(word, table, number, signs)
    if offsets[1] != 0:  # noqa: SIM102 (the first test is made when compiling)
        if falls & (tl.program_id(1) == 0):
            _report_overlaps(lens, offsets, number, batch, word)
