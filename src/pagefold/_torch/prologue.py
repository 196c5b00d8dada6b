"""What a compiled function checks at each call, just before its graph.

The call is part of the function's bytecode. A guard would not do, since engines drop guards, and neither would an
operator, since a CUDA graph's replay runs no Python.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import add
from typing import Protocol

import torch
from torch import Tensor

from pagefold._torch.gate import admit
from pagefold._torch.overlap import overlap, reach
from pagefold._torch.placement import Placement

# Plain tuples, since they are constants of the bytecode. Of the graph's inputs:
Layout = tuple[
    tuple[str, ...],  # their names
    tuple[int, ...],  # the `reach` of each
    tuple[int, ...],  # the indices of those with dynamic shapes, whose reach is read anew
    tuple[tuple[int, str | None], ...],  # each written one's index, and its operator, or None for one of torch's
    tuple[int, ...],  # the indices of those that pagefold reads or writes
    tuple[int, ...],  # the indices of the caches' memories
]


class OutsideCache(Protocol):
    @property
    def _given(self) -> dict[str, Tensor]: ...

    @property
    def _watch(self) -> object: ...

    @property
    def _placements(self) -> tuple[Placement, ...]: ...

    def _check_placements(self) -> None: ...


def overlap_message(writer: str | None, names: Sequence[str]) -> str:
    return (
        f"{writer or 'the function'} writes into the storage of {' and '.join(names)}, which overlap or interleave, "
        "and torch.compile loses track of such inputs: pass the tensor that holds them and cut it inside the "
        "compiled function, or pass a Cache and read its k and v"
    )


@torch.compiler.disable
def check(caches: Sequence[OutsideCache], inputs: Sequence[Tensor], layout: Layout) -> None:
    """Refuses a changed cache, a shrunk input, and written inputs that overlap others, which the graph holds apart."""
    with torch._C.DisableTorchFunction():  # a mode, such as a default device, would run Python for each address
        for cache in caches:
            cache._check_placements()
        if inputs:
            _check_inputs(inputs, layout)


def _check_inputs(inputs: Sequence[Tensor], layout: Layout) -> None:
    names, reaches, dynamic, written, used, memories = layout
    begins = [*map(Tensor.data_ptr, inputs)]
    ends = [*map(add, begins, reaches)]
    for index in dynamic:
        value = inputs[index]
        ends[index] = begins[index] + (value.nbytes if value.is_contiguous() else reach(value))
    for index in used:
        admit(names[index], inputs[index], ends[index] - begins[index])
    sorted_begins, sorted_ends = sorted(begins), sorted(ends)
    for index, writer in written:
        value, begin, end = inputs[index], begins[index], ends[index]
        # The ranges that meet this one begin before its end, and have not ended by its beginning.
        if bisect_left(sorted_begins, end) - bisect_right(sorted_ends, begin) > 1:
            # What torch writes is its own business, unless a Cache has brought its whole storage into the graph.
            for other in range(len(inputs)) if writer or index in memories else memories:
                if other != index and begins[other] < end and begin < ends[other] and overlap(value, inputs[other]):
                    raise ValueError(overlap_message(writer, (names[index], names[other])))
