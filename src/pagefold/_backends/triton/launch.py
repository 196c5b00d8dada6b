"""What all launches share: no recompiling for a length, wide loads where strides allow, and the right device."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised on constexprs, dtypes and the alignment of the named pointers, and on nothing else.

    Triton would otherwise compile anew whenever a length or an index tensor's offset became a multiple of 16, or 1.
    """

    def define(function: Callable[..., None]) -> Any:
        names = inspect.signature(function).parameters
        general = [name for name in names if name not in aligned and not name.isupper()]
        return triton.jit(function, do_not_specialize=general)

    return define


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


def as_pages(side: Tensor) -> Tensor:
    """K or V as kernels take it: a ragged cache has pages of one slot, and FP8 is bytes, which every GPU can load."""
    side = side if side.ndim == 4 else side.unsqueeze(1)
    return side.view(torch.uint8) if side.element_size() == 1 else side


def padded(width: int) -> int:
    """The power of two that holds `width`, and that is wide enough for a matrix product."""
    return max(16, 1 << (width - 1).bit_length())


def on_device_of(value: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device's current stream."""
    return torch.cuda.device(value.device) if value.is_cuda else contextlib.nullcontext()
