"""What all launches share: no recompiling for a length, wide loads where strides allow, and the right device."""

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
from torch import Tensor

from pagefold._backends.triton import interpreter
from pagefold._torch.private import cuda_stream

INTERPRETED: bool = triton.knobs.runtime.interpret
if INTERPRETED:
    interpreter.mend()
# Triton marks a kernel as loaded before it is, so a second thread could launch one that is not there.
LOADING = threading.RLock()


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised on constexprs, dtypes and the alignment of the named pointers, and on nothing else.

    Triton would otherwise compile anew whenever a length or an index tensor's offset became a multiple of 16, or 1.
    """

    def define(function: Callable[..., None]) -> Any:
        names = inspect.signature(function).parameters
        general = [name for name in names if name not in aligned and not name.isupper()]
        jitted = triton.jit(function, do_not_specialize=general)
        jitted.run = functools.partial(_in_turn, jitted.run)
        return jitted

    return define


def _in_turn(run: Callable[..., Any], /, *arguments: object, **options: object) -> Any:
    with LOADING:
        return run(*arguments, **options)


class Relauncher:
    """Launches a `kernel` without Triton's search for the compiled variant, and without its inspection of pointers."""

    def __init__(self, function: Any, **options: Any) -> None:
        self._function, self._options = function, options
        self._loaded: dict[Hashable, tuple[Any, ...]] = {}

    def launch(self, specialisation: Hashable, grid: tuple[int, int, int], *arguments: Any) -> None:
        """On the current device. Calls with one `specialisation` have the same constants, types and alignments."""
        loaded = self._loaded.get(specialisation)
        if loaded is None:  # as it stays under the interpreter
            if (compiled := self._function[grid](*arguments, **self._options)) is not None:
                pointers = [place for place, argument in enumerate(arguments) if isinstance(argument, Tensor)]
                head = compiled.function, compiled.packed_metadata, None, None, None  # no hooks
                self._loaded[specialisation] = compiled.run, head, pointers, torch.cuda.current_device()
            return
        (run, head, pointers, device), values = loaded, [*arguments]
        for place in pointers:
            values[place] = values[place].data_ptr()
        run(*grid, cuda_stream(device), *head, *values)


def alignments(*pointers: Tensor) -> tuple[int, ...]:
    """For `Relauncher.launch`."""
    return tuple([pointer.data_ptr() % 16 for pointer in pointers])


def with_stride(scales: Tensor | None) -> tuple[Tensor | None, int]:
    return scales, 0 if scales is None else scales.stride(0)


def outer_strides(*views: Tensor) -> tuple[int, list[list[int]]]:
    """A unit of up to 16 bytes, in elements, and each view's strides but the last as multiples of it.

    A kernel takes the unit as a constant, which shows the compiler how wide its loads may be.
    """
    strides = [
        [stride if size > 1 else 0 for size, stride in zip(view.shape[:-1], view.stride(), strict=False)]
        for view in views
    ]
    unit = math.gcd(16 // views[0].element_size(), *(stride for outer in strides for stride in outer))
    return unit, [[stride // unit for stride in outer] for outer in strides]


def as_bytes(side: Tensor) -> Tensor:
    """Kernels take FP8 as bytes, which every GPU can load."""
    return side.view(torch.uint8) if side.element_size() == 1 else side


def as_pages(side: Tensor) -> Tensor:
    """K or V as kernels address it: a ragged cache has pages of one slot."""
    return as_bytes(side if side.ndim == 4 else side.unsqueeze(1))


def padded(width: int) -> int:
    """The power of two that holds `width`, and that is wide enough for a matrix product."""
    return max(16, 1 << (width - 1).bit_length())


def on_device_of(value: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device's current stream."""
    elsewhere = value.is_cuda and value.get_device() != torch.cuda.current_device()
    return torch.cuda.device(value.device) if elsewhere else contextlib.nullcontext()
