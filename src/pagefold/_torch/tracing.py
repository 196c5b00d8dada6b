"""Whether a call is being traced, and the calls that are no torch operators and so run outside any graph."""

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._guards import detect_fake_mode
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from pagefold._torch.gate import runs_own_operators

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_REAL = (torch.Tensor, type(None))  # quicker to rule out than by `isinstance`


def refuse_transforms() -> None:
    """These cannot see a kernel: they would record an unwritten result, drop a tangent or pass it a null pointer."""
    if _is_tracing():
        raise ValueError("torch.jit.trace cannot record pagefold's kernels: use torch.compile or torch.export")
    if forward_ad._current_level >= 0:
        raise ValueError(
            "forward-mode AD is on, but pagefold computes no gradients: call it outside dual_level and jvp"
        )
    if _are_functorch_transforms_active():
        raise ValueError("torch.func transforms, such as vmap and grad, cannot run pagefold: call it outside them")


def traced(*tensors: Tensor) -> bool:
    """Whether a compiler, a dispatch mode or a tensor subclass needs to see the call."""
    if is_compiling():
        return True
    if _is_tracing() or forward_ad._current_level >= 0 or _are_functorch_transforms_active():
        refuse_transforms()
    if _len_torch_dispatch_stack():
        return True
    for tensor in tensors:  # noqa: SIM110 (a generator would double the cost)
        if type(tensor) is not Tensor:
            return True
    return False


def outside_graphs(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like `torch.compiler.disable`, which as a decorator would import the compiler with this package."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return (torch.compiler.disable(function) if is_compiling() else function)(*args, **kwargs)

    return call


def refuse_tracers(call: str, tensors: Mapping[str, object]) -> None:
    """A trace would leave the call out, and a fake tensor would hand it a null pointer."""
    refuse_transforms()
    for name, value in tensors.items():
        if type(value) not in _REAL and isinstance(value, torch.Tensor) and runs_own_operators(value):
            kind = type(value).__name__
            raise TypeError(f"{name} is a {kind}: call {call} with real, plain index tensors, outside any trace")
    if _len_torch_dispatch_stack():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

        if get_proxy_mode() or detect_fake_mode():
            raise ValueError(
                f"{call} cannot run under make_fx, torch.export or FakeTensorMode: call {call} outside the trace"
            )
