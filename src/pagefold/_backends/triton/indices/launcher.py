"""Launches an index kernel in a fraction of the time that Triton's binding of arguments would take."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from pagefold._backends.index_interface import Launch
from pagefold._backends.triton.launch import INTERPRETED, LOADING

# Triton reads a parameter's type and alignment from a first value. These say int32 and int64, and nothing more.
_ANY_NUMBER, _ANY_OFFSET = 3, 2**40 + 3


class Launcher:
    """Wraps a kernel whose parameters are fields of a call, then `EARLY` and other constants in capitals.

    Fields marked `tl.tuple` are views; the others fit int32. The kernel is compiled for its constants, its views' types
    and whether their strides are 1, and for nothing else. With `EARLY` it may start before the kernel ahead of it ends,
    so it begins with `views.await_inputs`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = [p for p in inspect.signature(function).parameters.values() if not p.name.isupper()]
        self._kernel = triton.jit(function)
        self._fields = operator.attrgetter(*(p.name for p in parameters))
        self._views = operator.attrgetter(*(p.name for p in parameters if p.annotation is tl.tuple))
        self._loaded: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def bind(self, call: Any, device: torch.device, grid: tuple[int, int], warps: int, *constants: int) -> Launch:
        fields, index = self._fields(call), device.index
        if 0 in grid:
            return lambda: None
        if INTERPRETED:
            if device.type != "cpu":  # it would take the addresses for the host's
                raise ValueError(f"TRITON_INTERPRET=1 but the tensors are on {device}: unset it, or use CPU tensors")
            values = [_with_constants(field, field) for field in fields]
            return functools.partial(self._kernel[grid], *values, False, *constants)

        key = (index, warps, *constants, *[view[1] if view[2] == 1 else -view[1] for view in self._views(call)])
        if (loaded := self._loaded.get(key)) is None:
            with LOADING, torch.cuda.device(index):
                early = torch.version.hip is None and torch.cuda.get_device_capability() >= (9, 0)
                compiled = self.compile(call, warps, early, constants)
                # Asking for `run` loads the kernel, and so comes before `function`.
                loaded = self._loaded[key] = compiled.run, compiled.function, compiled.packed_metadata
        run, function, metadata = loaded
        arguments = (function, metadata, None, None, None, *fields, None, *constants)  # no hooks; EARLY is not read

        def launch() -> None:
            if torch._C._cuda_getDevice() == index:
                run(*grid, 1, torch._C._cuda_getCurrentRawStream(index), *arguments)
            else:
                with torch.cuda.device(index):
                    run(*grid, 1, torch._C._cuda_getCurrentRawStream(index), *arguments)

        return launch

    def compile(self, call: Any, warps: int, early: bool, constants: tuple[int, ...]) -> Any:
        samples = [
            _with_constants(field, (_ANY_OFFSET,) * len(field) if type(field) is tuple else _ANY_NUMBER)
            for field in self._fields(call)
        ]
        options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False} | (
            {"launch_pdl": True} if early else {}
        )
        return self._kernel.warmup(*samples, early, *constants, grid=(1,), **options)


def _with_constants(field: Any, values: Any) -> Any:
    """`values`, but with those parts of a view that a kernel is compiled for as constants."""
    if type(field) is not tuple:
        return int(values)
    if not field[1]:
        return (tl.constexpr(0),) * len(field)
    stride = tl.constexpr(1) if field[2] == 1 else values[2]
    return (values[0], tl.constexpr(field[1]), stride, values[3], tl.constexpr(0), *values[5:])


def reach(width: int) -> int:
    """The power of two that covers `width`, or 0."""
    return width and 1 << (width - 1).bit_length()
