"""New tensors for eager code, by the functions that Inductor's code calls: under half the time of `torch.empty`."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo import guards

from pagefold._torch.private import cuda_device


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, index: int) -> Tensor:
    """On the GPU of that `index`, or with -1 on the CPU."""
    if index < 0:
        return guards._empty_strided_cpu(shape, strides, dtype)  # type: ignore[attr-defined]
    if cuda_device() == index:
        return guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[attr-defined]
    return torch.empty_strided(shape, strides, dtype=dtype, device=index)


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Of contiguous tensors, on any device."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if device.type == "cpu":
        return functools.partial(guards._empty_strided_cpu, shape, strides, dtype)  # type: ignore[attr-defined]
    if device.type == "cuda":
        return functools.partial(empty, shape, strides, dtype, device.index)
    return functools.partial(torch.empty, shape, dtype=dtype, device=device)
