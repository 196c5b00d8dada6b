"""Where the blocks of a GPU kernel meet: counters, which a kernel finds at 0 and leaves so, and room for partials.

Kernels that may run at once need scratch of their own. Zeroing counters at each call would cost a launch, so each
stream keeps a set, and so does each capture on it, since graphs replay on any stream. The first few streams also keep
their room. The others allocate it at each call, and a capture does so in its graph's pool.
"""

import importlib.util
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from pagefold._torch.allocate import empty
from pagefold._torch.private import cuda_device, cuda_is_capturing, cuda_stream

SET_WORDS = 4608  # what the kernels need on up to 148 processors
_SETS = 1024
_KEPT_ROOMS = 4

_Made = TypeVar("_Made")


class Scratch(NamedTuple):
    counters: Tensor  # int32
    room: Tensor  # float32
    floats: int  # of the room
    addresses: tuple[int, int]


class _Arena:
    """A device's sets of counters. They are never given back: nothing tells when a graph dies."""

    def __init__(self, device: int) -> None:
        self.words = torch.zeros((_SETS, SET_WORDS), dtype=torch.int32, device=device)
        self.zeroed = torch.cuda.current_stream(device).record_event()
        self.sets: dict[tuple[int, ...], Tensor] = {}  # by stream, and any capture
        self.kept: dict[int, Scratch] = {}  # by stream


_arenas: dict[int, _Arena] = {}
_lock = threading.Lock()


def for_launch(device: int, stream: int, words: int, floats: int) -> Scratch:
    """At least that many counters and floats, for the next launch alone on that GPU's stream; with -1, the CPU's."""
    capturing = stream and is_capturing(device)
    if not capturing and (arena := _arenas.get(device)) is not None:
        kept = arena.kept.get(stream)
        if kept is not None and kept.floats >= floats and words <= SET_WORDS:
            return kept
    if device >= 0 and words <= SET_WORDS:
        with _lock:
            counters = _set_of(device, (stream, _capture_id(stream)) if capturing else (stream,))
            if counters is not None and not capturing:
                rooms = _arenas[device].kept
                if stream in rooms or len(rooms) < _KEPT_ROOMS:
                    rooms[stream] = _scratch(counters, lasting(device, lambda: _room(device, floats)))
                    return rooms[stream]
        if counters is not None:
            return _scratch(counters, _room(device, floats))
    zeros = torch.zeros(words, dtype=torch.int32, device="cpu" if device < 0 else device)
    return _scratch(zeros, _room(device, floats))


def current_stream(device: int) -> int:
    return 0 if device < 0 else cuda_stream(device)


def is_capturing(device: int) -> bool:
    """Whether that GPU's current stream is."""
    if cuda_device() == device:
        return cuda_is_capturing()
    with torch.cuda.device(device):
        return cuda_is_capturing()


def capture_on(device: torch.device) -> int:
    """Stands for the capture on that GPU's current stream, and is 0 without one."""
    index = cuda_device() if device.index is None else device.index
    return (_capture_id(cuda_stream(index)) or -1) if is_capturing(index) else 0


def _scratch(counters: Tensor, room: Tensor) -> Scratch:
    return Scratch(counters, room, room.numel(), (counters.data_ptr(), room.data_ptr()))


def _room(device: int, floats: int) -> Tensor:
    return empty((floats,), (1,), torch.float32, device)


def lasting(device: int, make: Callable[[], _Made]) -> _Made:
    """In a thread of its own: this one may be allocating from a pool that a graph owns, or that an engine frees."""
    stream, made = torch.cuda.current_stream(device), Future[_Made]()

    def on_stream() -> None:
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                made.set_result(make())
        except Exception as error:
            made.set_exception(error)

    threading.Thread(target=on_stream).start()  # an executor takes no work once the main thread has returned
    return made.result()


def _capture_id(stream: int) -> int:
    """0 where the driver cannot be asked, as on ROCm."""
    if torch.version.hip or importlib.util.find_spec("cuda") is None:
        return 0
    from cuda.bindings import driver

    status, _, capture, *_ = driver.cuStreamGetCaptureInfo(stream)
    return 0 if status else int(capture)


def _set_of(device: int, user: tuple[int, ...]) -> Tensor | None:
    """None if none is left. A capture gets one only after an eager call, which has waited for the zeros."""
    _, *capture = user
    if capture == [0] or (capture and device not in _arenas):
        return None
    if device not in _arenas:
        _arenas[device] = lasting(device, lambda: _Arena(device))
    arena = _arenas[device]
    if user not in arena.sets and len(arena.sets) < _SETS:
        if not capture:
            torch.cuda.current_stream(device).wait_event(arena.zeroed)
        arena.sets[user] = arena.words[len(arena.sets)]
    return arena.sets.get(user)
