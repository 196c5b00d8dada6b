"""The order in which threads and streams fill and read a plan on a GPU, where a refill writes in place.

A lock keeps one thread's launches apart from another's. A stream waits for the last fill before it first reads, and a
fill waits for the streams that have read. A graph's replays are the caller's to order, as for any of its tensors.
"""

from collections.abc import Sequence
from threading import RLock
from typing import Any, Protocol

import torch
from torch import Tensor

from pagefold._backends.scratch import is_capturing
from pagefold._contract.schedule import Schedule
from pagefold._torch.private import cuda_stream


class Memory(Protocol):
    def tensors(self) -> Sequence[Tensor]: ...


class Turns:
    """Hold `lock` from `before_reading` or `before_filling` until the launches are made."""

    __slots__ = ("_index", "_streams", "device", "handed_on", "lock")

    def __init__(self, device: torch.device) -> None:
        self.lock, self.device, self._index = RLock(), device, -1 if device.index is None else device.index
        self._streams: list[int] = []  # that of the last fill, and then those that have read since
        self.handed_on: str | None = None  # why the plan's back end last left a layer to Triton

    def before_reading(self, memory: Memory) -> None:
        if self._index >= 0:
            stream = cuda_stream(self._index)
            if stream not in self._streams and self._follow(memory, self._streams[:1]):
                self._streams.append(stream)

    def before_filling(self, memory: Memory) -> None:
        if self._index >= 0:
            alone = [cuda_stream(self._index)]
            if not self._streams or (self._streams != alone and self._follow(memory, self._streams)):
                self._streams = alone

    def _follow(self, memory: Memory, earlier: list[int]) -> bool:
        """Makes the current stream wait for these, and the allocator for it. A capture can do neither."""
        if is_capturing(self._index):
            return False
        current, default = torch.cuda.current_stream(self._index), torch.cuda.default_stream(self._index)
        for address in earlier:
            other = torch.cuda.ExternalStream(address, self._index) if address else default
            with torch.cuda.stream(other):
                if not is_capturing(self._index):
                    current.wait_stream(other)
        for tensor in memory.tensors():
            tensor.record_stream(current)
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, (self.device,)  # for a copy of the tensor that it is kept on


def turns_of(schedule: Schedule) -> Turns:
    """They are kept on the rows, since an operator gets a plan as its tensors."""
    kept = schedule.rows.__dict__
    return kept.get("turns") or kept.setdefault("turns", Turns(schedule.rows.device))
