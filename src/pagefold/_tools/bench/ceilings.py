"""The fastest that torch reads memory and multiplies matrices on this device, now."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from pagefold._tools.bench import machine, timing
from pagefold._tools.bench.workload import Work

_READ_BYTES = {"cpu": 2**30, "cuda": 2**32}
_LARGEST_GEMM = 8192
_LONG_ENOUGH = 0.02  # seconds, past which a larger product is no faster


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: dict[torch.dtype, float]

    def floor(self, work: Work, dtype: torch.dtype) -> tuple[float, str]:
        """The seconds that `work` takes at the ceiling that bounds it, and which that is."""
        arithmetic = work.flops / self.flops_per_second[dtype] if work.flops else 0.0
        return max((work.bytes / self.bytes_per_second, "read"), (arithmetic, "GEMM"))


def measure(device: torch.device, dtypes: Iterable[torch.dtype]) -> Ceilings:
    dtypes = [dtype for dtype in dtypes if dtype.is_floating_point]
    # A CPU without 16-bit arithmetic is fastest by widening to float32, which any kernel is free to do.
    widened = _gemm(device, torch.float32) if dtypes and device.type == "cpu" else 0.0
    rates = {
        dtype: widened if widened and dtype.itemsize == 4 else max(widened, _gemm(device, dtype)) for dtype in dtypes
    }
    return Ceilings(_read(device), rates)


def _read(device: torch.device) -> float:
    size = min(_READ_BYTES[device.type], machine.free_bytes(device) // 4)
    data = torch.empty((size // 2**16, 2**14), device=device)
    data.copy_(torch.randn(2**14, device=device))
    return data.nbytes / _best([data.sum, lambda: data.sum(1)], device)


def _gemm(device: torch.device, dtype: torch.dtype) -> float:
    size, rate = 256, 0.0
    while True:
        seconds = _best(_products(size, device, dtype), device)
        rate = max(rate, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH or size == _LARGEST_GEMM:
            return rate
        size *= 2


def _products(size: int, device: torch.device, dtype: torch.dtype) -> list[timing.Action]:
    a, b, product = (torch.randn((size, size), device=device).to(dtype) for _ in range(3))
    actions: list[timing.Action] = [lambda: torch.mm(a, b.T, out=product)]
    # torch sends float32 to MKL, which on AMD's processors is much slower than oneDNN.
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        operands = a.to_mkldnn(), b.to_mkldnn()
        actions.append(lambda: torch.nn.functional.linear(*operands))
    return actions


def _best(actions: list[timing.Action], device: torch.device) -> float:
    return min(min(samples) for samples in timing.interleaved(actions, device, cold=False))
