"""Whether views share memory: a kernel that wrote over its own input would be silently wrong.

Only addresses count, since two storages may wrap the same memory. What depends on layouts alone is remembered.
"""

import functools
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides, bytes of an element


def _layout(view: Tensor) -> _Layout:
    return view.shape, view.stride(), view.itemsize


def _reach(layout: _Layout, period: int) -> int:
    """`reach`, leaving out axes that step by whole periods."""
    shape, strides, item = layout
    steps = [(size - 1, stride * item) for size, stride in zip(shape, strides, strict=True)]
    return item + sum(count * step for count, step in steps if step % period)


def reach(view: Tensor | None) -> int:
    """Bytes from the address of a view to the end of its last element."""
    if view is None or not view.numel():
        return 0
    strides = view.stride()
    return (1 + sum(map(operator.mul, view.shape, strides)) - sum(strides)) * view.itemsize


def reach_by_rows(view: Tensor, varies: bool = True) -> tuple[int, int]:
    """`(base, step)`: with any positive number of rows, such a view reaches `base + rows * step`."""
    step = view.stride(0) * view.itemsize if varies else 0
    return reach(view) - (step and view.shape[0] * step), step


def overlap(a: Tensor, b: Tensor) -> bool:
    """For views on one device. False if they lie apart or interleave, as slices of one fused tensor do."""
    distance = b.data_ptr() - a.data_ptr()
    lower = a if distance >= 0 else b
    # The storage's size is the quicker bound, and settles nearly every call.
    if abs(distance) >= lower.untyped_storage().nbytes() or abs(distance) >= reach(lower):
        return False
    return not a.is_meta and not _interleave(_layout(a), _layout(b), distance)


@functools.lru_cache(maxsize=1024)
def _interleave(a: _Layout, b: _Layout, distance: int) -> bool:
    """Whether, modulo one of their strides, `b` at `distance` bytes from `a` falls into the gap that `a` leaves."""
    if 0 in a[0] or 0 in b[0]:
        return True
    periods = {stride * item for _, strides, item in (a, b) for stride in strides if stride}
    return any(_reach(a, period) <= distance % period <= period - _reach(b, period) for period in periods)


@functools.lru_cache(maxsize=1024)
def _overlaps_itself(layout: _Layout) -> bool:
    """Whether two elements may share an address, as after `expand`."""
    shape, strides, _ = layout
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def overlaps_itself(view: Tensor) -> bool:
    return not view.is_contiguous() and _overlaps_itself(_layout(view))


class Neighbours:
    """The quickest `overlap` of some pairs of places, in lists of tensors with these layouts. It keeps no tensor."""

    def __init__(self, like: Sequence[Any], pairs: Iterable[tuple[int, int]], by_rows: Container[int] = ()) -> None:
        """The tensors at the places `by_rows` may have any number of rows."""
        others: dict[int, list[tuple[int, int, int]]] = {}
        for first, second in pairs:
            others.setdefault(first, []).append((second, *reach_by_rows(like[second], second in by_rows)))
        self._firsts = [(place, *reach_by_rows(like[place], place in by_rows), own) for place, own in others.items()]
        self._interleaved: dict[tuple[int, int], tuple[int, int]] = {}  # the last distance and rows at which a pair did

    def overlapping(self, tensors: Sequence[Any], rows: int = 0) -> list[tuple[int, int]]:
        found = []
        for first, first_base, first_step, others in self._firsts:
            begin, size = tensors[first].data_ptr(), first_base + rows * first_step
            for second, base, step in others:
                distance = tensors[second].data_ptr() - begin
                if -base - rows * step < distance < size and self._interleaved.get((first, second)) != (distance, rows):
                    if overlap(tensors[first], tensors[second]):
                        found.append((first, second))
                    else:
                        self._interleaved[first, second] = distance, rows
        return found


def require_separate(name: str, written: Tensor, others: Mapping[str, Tensor | None]) -> None:
    if overlaps_itself(written):
        raise ValueError(f"{name} has strides {written.stride()}, so its elements share memory: do not expand it")
    for other_name, other in others.items():
        if other is not None and overlap(written, other):
            raise ValueError(f"{name} is written but shares memory with {other_name}: give it memory of its own")


def require_all_separate(written: Mapping[str, Tensor], read: Mapping[str, Tensor]) -> None:
    """`require_separate` for several outputs. Each storage is asked for its place once, not once for each pair."""
    others = [(name, view, *_storage_bounds(view)) for name, view in read.items()]
    for name, view in written.items():
        begin, end = _storage_bounds(view)
        require_separate(name, view, {other: near for other, near, low, high in others if low < end and begin < high})
        others.append((name, view, begin, end))


def _storage_bounds(view: Tensor) -> tuple[int, int]:
    storage = view.untyped_storage()
    begin = storage.data_ptr()
    return begin, begin + storage.nbytes()
