"""New results, as quickly as torch can make them."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo import guards


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """`torch.empty` for eager code, by the functions that Inductor's code calls: they take under half the time."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if device.type == "cpu":
        return functools.partial(guards._empty_strided_cpu, shape, strides, dtype)  # type: ignore[attr-defined]
    if device.type != "cuda":
        return functools.partial(torch.empty, shape, dtype=dtype, device=device)
    index = device.index

    def allocate() -> Tensor:
        if torch._C._cuda_getDevice() == index:
            return guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[attr-defined]
        return torch.empty(shape, dtype=dtype, device=device)

    return allocate
