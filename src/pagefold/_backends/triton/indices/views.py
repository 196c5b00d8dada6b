"""Loads and stores through a `Vector` or a `Matrix`, which never leave it. One that is absent has no elements.

A kernel refuses what the CPU's refuses. It carries a `fault`, which is the last thing blamed if any, and reports it
after its loads, since none of them could pass that store. Results need not wait for the checks.

`ALIGNED` promises that the address is a multiple of 16, and the size and the row stride multiples of 4.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import faults
from pagefold._backends.triton.records import MAX_LENGTH
from pagefold._contract import index_calls
from pagefold._contract.index_calls import Matrix

MAX_INDEX = tl.constexpr(index_calls.MAX_INDEX)


def aligned(*matrices: Matrix) -> bool:
    bits = 0
    for matrix in matrices:
        bits |= matrix[0] & 15 | (matrix[3] | matrix[5]) & 3
    return not bits


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        tl.extra.cuda.gdc_wait()


@triton.jit
def no_fault(index: tl.tensor) -> tl.tensor:
    """A fault is an index above a code. Starting with the index that will be blamed saves choosing it."""
    return index.to(tl.int64) << 32


@triton.jit
def blame(fault: tl.tensor, view: tl.tuple, index: tl.tensor, wrong: tl.tensor) -> tl.tensor:
    """Where `wrong`, the fault becomes the view's message, for `index`."""
    if view[1] != 0:
        fault = tl.where(wrong, index.to(tl.int64) << 32 | tl.cast(view[4], tl.uint32).to(tl.int64), fault)
    return fault


@triton.jit
def is_fault(fault: tl.tensor) -> tl.tensor:
    return fault.to(tl.int32) != 0


@triton.jit
def first_of(cause: tl.tensor, consequence: tl.tensor) -> tl.tensor:
    return tl.where(is_fault(cause), cause, consequence)


@triton.jit
def report(word: tl.tensor, fault: tl.tensor) -> None:
    pointer = tl.cast(word, tl.int64).to(tl.pointer_type(tl.int64))
    faults.report(pointer, fault & 0xFFFFFFFF, fault >> 32, is_fault(fault))


@triton.jit
def unsigned(value: tl.tensor) -> tl.tensor:
    """A negative value becomes a huge one, so that one comparison tests both ends of a range."""
    return value.to(tl.uint64 if value.dtype == tl.int64 else tl.uint32)


@triton.jit
def size_of(view: tl.tuple) -> tl.tensor:
    """As int32."""
    return tl.minimum(tl.cast(view[3], tl.int64), MAX_INDEX).to(tl.int32)


@triton.jit
def _row(view: tl.tuple, row: tl.tensor, ALIGNED: tl.constexpr = False) -> tuple[tl.tensor, tl.tensor]:
    """A pointer to its first element, and its size: 0 if there is no such row."""
    address, size = tl.cast(view[0], tl.int64), tl.cast(view[3], tl.int64)
    if row is not None:
        row = tl.cast(row, tl.int64)
        address += row * view[5] * view[1]
        size = tl.where(row.to(tl.uint64) < tl.cast(view[6], tl.int64).to(tl.uint64), size, 0)
    if view[1] == 8:
        first = address.to(tl.pointer_type(tl.int64))
    elif view[1] == 4:
        first = address.to(tl.pointer_type(tl.int32))
    else:
        first = address.to(tl.pointer_type(tl.int8))
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first, size


@triton.jit
def _place(view: tl.tuple, row: tl.tensor, index: tl.tensor, ALIGNED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Pointers, and whether they are inside."""
    first, size = _row(view, row, ALIGNED)
    if index.dtype == tl.int64:
        inside = index.to(tl.uint64) < size.to(tl.uint64)
    elif ALIGNED:
        inside = (index >= 0) & (index < tl.minimum(size, MAX_INDEX).to(tl.int32) // 4 * 4)
    else:
        inside = index.to(tl.uint32) < tl.minimum(size, MAX_INDEX).to(tl.uint32)
    return first + index.to(tl.int64) * view[2], inside


@triton.jit
def load(
    view: tl.tuple, row: tl.tensor, index: tl.tensor, other: tl.tensor, wanted: tl.tensor, ALIGNED: tl.constexpr = False
) -> tl.tensor:
    """`other` where not `wanted`, and outside. `row` is None for a vector, and `wanted` may be None."""
    if view[1] == 0:
        value = tl.zeros_like(index) + other
    else:
        pointer, inside = _place(view, row, index, ALIGNED)
        if wanted is not None:
            inside &= wanted
        value = tl.load(pointer, mask=inside, other=other)
    return value


@triton.jit
def as_index(value: tl.tensor) -> tl.tensor:
    """As int32: negative if it does not fit."""
    if value.dtype == tl.int64:
        value = tl.where(value.to(tl.uint64) <= MAX_INDEX, value, -1)
    return value.to(tl.int32)


@triton.jit
def load_index(
    view: tl.tuple, row: tl.tensor, index: tl.tensor, wanted: tl.tensor, ALIGNED: tl.constexpr = False
) -> tl.tensor:
    """As int32: negative if it is missing or does not fit."""
    return as_index(load(view, row, index, -1, wanted, ALIGNED))


@triton.jit
def clamp(value: tl.tensor, most: tl.tensor) -> tl.tensor:
    """As int32, from 0 to `most`."""
    return tl.minimum(tl.maximum(value, 0), most).to(tl.int32)


@triton.jit
def load_count(vector: tl.tuple, index: tl.tensor, wanted: tl.tensor, fault: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As int32, and the fault if a wanted one is missing or not from 0 to MAX_LENGTH. An absent vector holds zeros."""
    count = tl.zeros_like(index)
    if vector[1] != 0:
        value = load(vector, None, index, -1, None)
        fits = unsigned(value) <= MAX_LENGTH
        count, fault = tl.where(fits, value, 0).to(tl.int32), blame(fault, vector, index, wanted & ~fits)
    return count, fault


@triton.jit
def store(
    view: tl.tuple, row: tl.tensor, index: tl.tensor, value: tl.tensor, wanted: tl.tensor, ALIGNED: tl.constexpr = False
) -> None:
    if view[1] != 0:
        pointer, inside = _place(view, row, index, ALIGNED)
        if wanted is not None:
            inside &= wanted
        tl.store(pointer, value.to(pointer.dtype.element_ty), mask=inside)


@triton.jit
def _slice(
    view: tl.tuple, row: tl.tensor, start: tl.tensor, count: tl.tensor, lane: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`_place` for `start + lane` where `lane < count`, with one comparison for each lane."""
    first, size = _row(view, row)
    if start.dtype != tl.int64:
        size = tl.minimum(size, MAX_INDEX).to(tl.int32)
    count = tl.where(unsigned(start) < size, tl.minimum(size - start, count), 0).to(tl.int32)
    return first + start.to(tl.int64) * view[2] + lane.to(tl.int64) * view[2], lane < count


@triton.jit
def load_slice(view: tl.tuple, row: tl.tensor, start: tl.tensor, count: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """`count` elements from `start`, then zeros. `lane` counts from 0."""
    pointer, inside = _slice(view, row, start, count, lane)
    return tl.load(pointer, mask=inside, other=0)


@triton.jit
def store_slice(
    view: tl.tuple, row: tl.tensor, start: tl.tensor, count: tl.tensor, lane: tl.tensor, value: tl.tensor
) -> None:
    pointer, inside = _slice(view, row, start, count, lane)
    tl.store(pointer, value.to(pointer.dtype.element_ty), mask=inside)


@triton.jit
def slots_of(
    table: tl.tuple, request: tl.tensor, key: tl.tensor, PAGE_SIZE: tl.constexpr, PITCH: tl.constexpr
) -> tl.tensor:
    """int32. -1 for a negative key, for one beyond the table, and for a page that is negative or passes int32."""
    slot = tl.full(key.shape, -1, tl.int32)
    if table[1] != 0:
        first, columns = _row(table, request)
        held = tl.minimum(tl.minimum(columns, (2**31 - 1) // PAGE_SIZE + 1).to(tl.uint32) * PAGE_SIZE, 2**31)
        place = key.to(tl.uint32)
        page = tl.load(first + (place // PAGE_SIZE).to(tl.int64) * table[2], mask=place < held, other=-1)
        slot = page.to(tl.int32) * PITCH + (place % PAGE_SIZE).to(tl.int32)
        slot = tl.where(unsigned(page) <= (2**31 - PAGE_SIZE) // PITCH, slot, -1)
    return slot


@triton.jit
def lacks_slot(key: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Whether any key that is not negative got a slot that is."""
    return tl.min(slot & ~key) < 0


@triton.jit
def report_negative(word: tl.tensor, view: tl.tuple, index: tl.tensor, values: tl.tensor) -> None:
    """Blames `view` if any of a block is negative. Each of 128 threads tests its own, so none waits for another."""
    lowest = tl.min(tl.reshape(values, [128, values.shape[0] // 128], can_reorder=True), 1)
    report(word, blame(no_fault(index), view, index, lowest < 0))
