"""A part of a step that the first layer to need it makes, so that a CUDA graph holds its kernels."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from pagefold._backends import faults, scratch

_Made = TypeVar("_Made")


class Deferred(Generic[_Made]):
    """Made at its first use, and again within a graph that is captured from the same metadata. Or else `ahead`."""

    def __init__(self, make: Callable[[], _Made], device: torch.device, ahead: bool = False) -> None:
        faults.raise_pending()  # a replayed step makes no other call that would
        self._make, self._device, self._capture = make, device, 0
        self._made, self._follows_captures = make() if ahead else None, device.type == "cuda" and not ahead

    def __call__(self) -> _Made:
        capture = scratch.capture_on(self._device) if self._follows_captures else 0
        if self._made is None or capture != self._capture:
            self._made, self._capture = self._make(), capture
        return self._made

    def forget(self) -> None:
        self._made = None
