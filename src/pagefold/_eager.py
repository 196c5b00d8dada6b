"""Calls that are no torch operators, and so run outside any graph: the planner and the index builders."""

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import torch
from torch._guards import detect_fake_mode

from pagefold import _ops
from pagefold._gate import runs_own_operators

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_REAL = (torch.Tensor, type(None))  # quicker to rule out than by `isinstance`


def outside_graphs(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like `torch.compiler.disable`, which as a decorator would import the compiler with this package."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


def refuse_tracers(call: str, tensors: Mapping[str, object]) -> None:
    """A trace would leave the call out, and a fake tensor would hand it a null pointer."""
    _ops.refuse_transforms()
    for name, value in tensors.items():
        if type(value) not in _REAL and isinstance(value, torch.Tensor) and runs_own_operators(value):
            kind = type(value).__name__
            raise TypeError(f"{name} is a {kind}: call {call} with real, plain index tensors, outside any trace")
    if torch._C._len_torch_dispatch_stack():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

        if get_proxy_mode() or detect_fake_mode():
            raise ValueError(
                f"{call} cannot run under make_fx, torch.export or FakeTensorMode: call {call} outside the trace"
            )
