"""Tensors that depend on shapes alone, kept on a GPU so that later calls launch nothing to make them."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pagefold._backends import scratch
from pagefold._backends.turns import Memory, Turns
from pagefold._torch.private import cuda_stream
from pagefold._torch.tracing import traced

_MOST_VALUES, _MOST_BYTES = 256, 64 << 20

_Value = TypeVar("_Value", bound=Memory)


class _Entry(NamedTuple):
    value: Any
    turns: Turns
    nbytes: int


class _Constant(NamedTuple):
    tensor: Tensor

    def tensors(self) -> Sequence[Tensor]:
        return (self.tensor,)


_entries: dict[Hashable, _Entry] = {}  # the oldest first
_captured: dict[int, _Entry] = {}  # for ever, since nothing tells when a graph dies
_lock = threading.Lock()


def kept(key: Hashable, device: torch.device, make: Callable[[], _Value]) -> _Value:
    """What `make` gave for this key and device, ready for the current stream. It must never be written."""
    if device.type != "cuda" or traced():
        return make()
    index = device.index
    capturing = cuda_stream(index) and scratch.is_capturing(index)  # the default stream never is
    if (entry := _entries.get((key, index))) is None:
        if capturing:  # its tensors would hold nothing until a replay
            return make()
        value = scratch.lasting(index, make)
        entry = _Entry(value, Turns(device), sum(each.nbytes for each in value.tensors()))
        entry.turns.before_filling(value)
        _remember((key, index), entry)
    elif capturing:
        _captured[id(entry)] = entry
    with entry.turns.lock:
        entry.turns.before_reading(entry.value)
    return entry.value


def _remember(key: Hashable, entry: _Entry) -> None:
    if entry.nbytes <= _MOST_BYTES:
        with _lock:
            _entries[key] = entry
            held = sum(each.nbytes for each in _entries.values())
            while held > _MOST_BYTES or len(_entries) > _MOST_VALUES:
                held -= _entries.pop(next(iter(_entries))).nbytes


def steps(count: int, step: int, device: torch.device, most: int | None = None) -> Tensor:
    """`[0, step, 2 * step, ...]`, int64 `[count]`, with no entry above `most`."""

    def make() -> _Constant:
        values = torch.arange(0, count * step, step, device=device) if step else full(count, 0, device)
        return _Constant(values if most is None else values.clamp(max=most))

    return kept((count, step, most), device, make).tensor


class Even(NamedTuple):
    """Of requests with as many tokens each."""

    offsets: Tensor
    table: Tensor  # gives each the page of its own number

    def tensors(self) -> Sequence[Tensor]:
        return self


def even(requests: int, tokens: int, device: torch.device) -> Even:
    def make() -> Even:
        numbers = torch.arange(requests + 1, device=device)
        return Even(numbers * tokens, numbers[:-1, None])

    return kept((requests, tokens), device, make)


def ones(count: int, device: torch.device) -> Tensor:
    return kept(count, device, lambda: _Constant(torch.ones(count, dtype=torch.float32, device=device))).tensor


def full(count: int, value: int, device: torch.device) -> Tensor:
    """New, since the value may change at each step."""
    return torch.full((count,), value, device=device)
