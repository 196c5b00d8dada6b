"""The gate that every tensor passes before a kernel gets its address. `overlap` says which of them share memory.

`validate.tensor` takes each checked argument through it, and an operator each of its own. A call that skips the
checks, because it has seen its layouts before, must still `admit` its tensors or ask a `readmitter`: a storage
shrinks without a trace in any layout.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_compiling

from pagefold._torch.overlap import reach, reach_by_rows

# Takes a tuple of the caller's tensors that a kernel writes, so that autograd notices if it has saved one of them.
# It comes before the kernel, which Ctrl-C may end midway.
mark_written = torch._C._increment_version


def runs_own_operators(tensor: Tensor) -> bool:
    """As a fake or a distributed tensor does, whose own address is null."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_address(tensor: Tensor) -> bool:
    """False for what stands in for a tensor while it is compiled or transformed, or dispatches to another."""
    return not is_compiling() and not runs_own_operators(tensor) and torch._C._has_storage(tensor)


def admit(name: str, tensor: Tensor, known_reach: int | None = None) -> None:
    """Refuses a tensor whose memory does not hold its elements. `known_reach` is `reach` of an admitted layout."""
    if known_reach is None:
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view: pass {name}.resolve_neg()")
        known_reach = tensor.nbytes if tensor.is_contiguous() else reach(tensor)
    held = tensor.untyped_storage().nbytes()
    if held < tensor.storage_offset() * tensor.itemsize + known_reach and known_reach:
        raise ValueError(f"{name} lies outside its storage, which was resized to {held} bytes: restore the storage")


def guard_of(*tensors: Tensor) -> Callable[..., bool]:
    """torch.compile's test that as many distinct tensors have these layouts, in a third of the time of reading them.

    It aborts the process on a nested or sparse tensor, so rule those out first.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def rows_guard_of(*tensors: Tensor) -> Callable[..., bool]:
    """`guard_of` for any number of rows."""
    sizes: Any = [[None, *each.shape[1:]] for each in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=None).check


def readmitter(*tensors: Tensor | None) -> Callable[..., bool]:
    """The quickest test that one to three tensors have the layouts of these, and would be admitted.

    Any but the first may be None, and must then be None again. One tensor that is given twice fails the test.
    """
    guard = guard_of(*[each for each in tensors if each is not None])
    sizes = [(0, 0) if each is None else (each.itemsize, reach(each)) for each in (*tensors, None, None)[:3]]
    (a_item, a_bytes), (b_item, b_bytes), (c_item, c_bytes) = sizes

    def readmits(a: Tensor, b: Any = None, c: Any = None) -> bool:
        try:
            if a.is_nested or a.untyped_storage().nbytes() < a.storage_offset() * a_item + a_bytes:
                return False
            if b is not None and (b.is_nested or b.untyped_storage().nbytes() < b.storage_offset() * b_item + b_bytes):
                return False
            if c is None:
                return guard(a) if b is None else guard(a, b)
            if c.is_nested or c.untyped_storage().nbytes() < c.storage_offset() * c_item + c_bytes:
                return False
        except RuntimeError:  # a sparse tensor has no storage
            return False
        return guard(a, c) if b is None else guard(a, b, c)

    return readmits


def list_readmitter(tensors: Sequence[Tensor | None], by_rows: Container[int] = ()) -> Callable[[Sequence[Any]], bool]:
    """`readmitter` for a list of any length, in which a tensor may repeat. Later lists have None in the same places.

    The tensors at the places `by_rows` may have any positive number of rows, which is the same for all of them.
    """
    present = [(place, each) for place, each in enumerate(tensors) if each is not None]
    tests = [
        (
            place,
            each.itemsize,
            *reach_by_rows(each, place in by_rows),
            (rows_guard_of if place in by_rows else guard_of)(each),
        )
        for place, each in present
    ]
    varying = [place for place, _ in present if place in by_rows]

    def readmits(given: Sequence[Any]) -> bool:
        try:
            rows = given[varying[0]].shape[0] if varying else 0
            for place, item, base, step, guard in tests:
                each = given[place]
                if (
                    each.is_nested
                    or each.untyped_storage().nbytes() < each.storage_offset() * item + base + rows * step
                ):
                    return False
                if not guard(each):
                    return False
            return not varying or all([given[place].shape[0] == rows for place in varying])  # noqa: C419 (quicker)
        except (AttributeError, RuntimeError, IndexError):  # no tensor, sparse, or without axes
            return False

    return readmits
