"""Loads and stores through a `Vector` or a `Matrix`, which never leave it. One that is absent has no elements.

`ALIGNED` promises that the address is a multiple of 16, and the size and the row stride multiples of 4.
"""

import triton
import triton.language as tl

from pagefold._backends import index_interface
from pagefold._backends.index_interface import Matrix
from pagefold._backends.triton.records import MAX_LENGTH

MAX_INDEX = tl.constexpr(index_interface.MAX_INDEX)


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
def size_of(view: tl.tuple) -> tl.tensor:
    """As int32."""
    return tl.minimum(tl.cast(view[3], tl.int64), MAX_INDEX).to(tl.int32)


@triton.jit
def _place(view: tl.tuple, row: tl.tensor, index: tl.tensor, ALIGNED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Pointers, and whether they are inside. A negative index is a huge one when it is compared without sign."""
    address, size = tl.cast(view[0], tl.int64), tl.cast(view[3], tl.int64)
    if row is not None:
        row = tl.cast(row, tl.int64)
        address += row * view[5] * view[1]
        size = tl.where(row.to(tl.uint64) < tl.cast(view[6], tl.uint64), size, 0)
    if view[1] == 8:
        first = address.to(tl.pointer_type(tl.int64))
    elif view[1] == 4:
        first = address.to(tl.pointer_type(tl.int32))
    else:
        first = address.to(tl.pointer_type(tl.int8))
    if ALIGNED:
        first = tl.multiple_of(first, 16)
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
def load_index(
    view: tl.tuple, row: tl.tensor, index: tl.tensor, wanted: tl.tensor, ALIGNED: tl.constexpr = False
) -> tl.tensor:
    """As int32: negative if it is missing or does not fit."""
    value = load(view, row, index, -1, wanted, ALIGNED)
    if value.dtype == tl.int64:
        value = tl.where(value.to(tl.uint64) <= MAX_INDEX, value, -1)
    return value.to(tl.int32)


@triton.jit
def load_count(vector: tl.tuple, index: tl.tensor) -> tl.tensor:
    """As int32, from 0 to MAX_LENGTH: 0 if it is missing."""
    return tl.minimum(tl.maximum(load(vector, None, index, 0, None), 0), MAX_LENGTH).to(tl.int32)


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
def slots_of(
    table: tl.tuple, request: tl.tensor, key: tl.tensor, PAGE_SIZE: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """int32. -1 for a negative key, for one beyond the table, and for a page that is negative or passes int32."""
    unsigned = key.to(tl.uint32)
    page = load_index(table, request, (unsigned // PAGE_SIZE).to(tl.int32), key >= 0)
    slot = page * SPAN + (unsigned % PAGE_SIZE).to(tl.int32)
    return tl.where(page.to(tl.uint32) <= (2**31 - PAGE_SIZE) // SPAN, slot, -1)
