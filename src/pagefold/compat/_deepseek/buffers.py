"""The memory that a `SparseSWAMetadataBuilder` keeps from step to step."""

import threading
from typing import Self

import torch
from torch import Tensor

from pagefold._backends.scratch import is_capturing
from pagefold._backends.turns import Turns


class Buffers:
    """Tensors on one device that start as zeros and stay where they are. A build holds them in a `with` block."""

    def __init__(self, device: torch.device, capacity: int) -> None:
        self._device, self._is_gpu, self._capacity = device, device.type == "cuda", capacity
        self._wholes: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self._kept: dict[str, Tensor] = {}
        self._sent: dict[str, tuple[Tensor, Tensor]] = {}  # a kept copy, and the same on the device
        self._turns = Turns(device)
        self._in_use, self.capturing = threading.Lock(), False

    def __enter__(self) -> Self:
        if not self._in_use.acquire(blocking=False):
            raise ValueError(
                "another thread is in this builder's build, whose results this one would overwrite: give each thread "
                "a builder of its own"
            )
        try:
            if self._is_gpu:
                self.capturing = is_capturing(self._device.index)
                if not self.capturing:  # another stream's last build, and its work on the results, come first
                    self._turns.before_filling(self)
        except BaseException:
            self._in_use.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._in_use.release()

    def rows(self, name: str, count: int, *row: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """The first `count` rows of a buffer."""
        key = (name, row)
        whole = self._wholes.get(key)
        # Steps may have more requests than tokens. A buffer made in a capture holds nothing until that graph runs.
        if count > self._capacity or (whole is None and self.capturing):
            return torch.zeros(count, *row, dtype=dtype, device=self._device)
        if whole is None:
            with torch.inference_mode(False):
                whole = self._wholes[key] = torch.zeros(self._capacity, *row, dtype=dtype, device=self._device)
        return whole[:count]

    def keep(self, name: str, values: Tensor) -> Tensor:
        """An int64 copy on the host, which is the same object while the values stay, as decodes' offsets do."""
        kept = self._kept.get(name)
        if kept is None or not torch.equal(kept, values):
            kept = self._kept[name] = values.to(torch.int64, copy=True)
        return kept

    def send(self, name: str, kept: Tensor) -> Tensor | None:
        """A copy from `keep`, for a kernel to compare. A graph gets none, since it serves other steps too."""
        if not self._is_gpu:
            return kept
        if self.capturing:
            return None
        source, sent = self._sent.get(name, (None, kept))
        if source is not kept:
            sent = self.rows(name, kept.shape[0], dtype=torch.int64).copy_(kept.pin_memory(), non_blocking=True)
            self._sent[name] = kept, sent
        return sent

    def tensors(self) -> list[Tensor]:
        return [*self._wholes.values(), *(sent for _, sent in self._sent.values())]
