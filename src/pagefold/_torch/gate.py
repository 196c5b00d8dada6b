"""The gate that every tensor passes before a kernel gets its address. `overlap` says which of them share memory.

`validate.tensor` takes each checked argument through it, and an operator each of its own. A call that skips the
checks, because it has seen its layouts before, must still `admit` its tensors or ask a `readmitter`: a storage
shrinks without a trace in any layout.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_compiling

from pagefold._torch.overlap import reach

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


def readmitter(q: Tensor, out: Tensor | None) -> Callable[[Tensor, Any], bool]:
    """The quickest test that two tensors have the layouts of these, and would be admitted. `out` is None if it was."""
    guard, item, q_bytes, out_bytes = guard_of(q) if out is None else guard_of(q, out), q.itemsize, reach(q), reach(out)

    def readmits(q: Tensor, out: Any) -> bool:
        try:
            if q.is_nested or q.untyped_storage().nbytes() < q.storage_offset() * item + q_bytes:
                return False
            if out is None:
                return guard(q)
            if out.is_nested or out.untyped_storage().nbytes() < out.storage_offset() * item + out_bytes:
                return False
        except RuntimeError:  # a sparse tensor has no storage
            return False
        return guard(q, out)

    return readmits
