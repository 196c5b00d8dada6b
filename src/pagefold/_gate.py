"""The gate that every tensor passes before a kernel gets its address. `_overlap` says which of them share memory.

`_validate.tensor` takes each checked argument through it, and an operator each of its own. A call that skips the
checks, because it has seen its layouts before, must still `admit` its tensors: a storage shrinks without a trace in
any layout.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pagefold._overlap import reach

# Takes a tuple of the caller's tensors that a kernel writes, so that autograd notices if it has saved one of them.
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
