"""The Hopper back end: CUDA C++ for the hot shapes on sm_90. See docs/internals/hopper.md."""

import functools

import torch

from pagefold._backends.hopper import compiler, variant
from pagefold._contract.geometry import Geometry


@functools.cache
def declines_device(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    return compiler.unavailable() if (major, minor) == (9, 0) else f"{device} is sm_{major}{minor}, not sm_90"


def declines_step(geometry: Geometry, device: torch.device) -> str | None:
    return variant.declines(geometry)


@functools.cache
def processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
