"""Counters for the blocks of a GPU kernel to meet by. A kernel finds them at 0, and leaves them so.

Kernels that may run at once need separate sets, and zeroing one at each call would cost a launch. So each stream has a
set, and so has each capture on it, since graphs replay on any stream. All come from one zeroed tensor for each device.
"""

import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

SET_WORDS = 4608  # what the kernels need on up to 148 processors
_SETS = 1024


class _Arena:
    """Made in a thread of its own: the caller's may be allocating from a pool that a graph owns or an engine frees."""

    def __init__(self, device: int) -> None:
        with torch.cuda.device(device):
            self.words = torch.zeros((_SETS, SET_WORDS), dtype=torch.int32, device=device)
            self.zeroed = torch.cuda.current_stream().record_event()
        self.taken = 0


_arenas: dict[int, _Arena] = {}
_sets: dict[tuple[int, ...], Tensor] = {}  # by device, stream and any capture
_lock = threading.Lock()


def for_launch(device: int, words: int) -> Tensor:
    """At least `words` int32 zeros, for the next launch on the current stream of that GPU, or with -1 on the CPU."""
    if device >= 0 and words <= SET_WORDS:
        stream = torch._C._cuda_getCurrentRawStream(device)
        user = (device, stream, _capture_id(stream)) if stream and is_capturing(device) else (device, stream)
        known = _sets.get(user)
        if known is not None or (known := _take_set(user)) is not None:
            return known
    return torch.zeros(words, dtype=torch.int32, device="cpu" if device < 0 else device)


def is_capturing(device: int) -> bool:
    """Whether that GPU's current stream is."""
    if torch._C._cuda_getDevice() == device:
        return torch._C._cuda_isCurrentStreamCapturing()
    with torch.cuda.device(device):
        return torch._C._cuda_isCurrentStreamCapturing()


def _capture_id(stream: int) -> int:
    """0 where the driver cannot be asked, as on ROCm."""
    if torch.version.hip or importlib.util.find_spec("cuda") is None:
        return 0
    from cuda.bindings import driver

    status, _, capture, *_ = driver.cuStreamGetCaptureInfo(stream)
    return 0 if status else int(capture)


def _take_set(user: tuple[int, ...]) -> Tensor | None:
    """None if none is left, or a capture can have none. Sets are never given back: nothing tells when a graph dies."""
    device, _, *capture = user
    with _lock:
        if capture == [0] or (capture and device not in _arenas):
            return None
        if device not in _arenas:
            with ThreadPoolExecutor(1) as elsewhere:
                _arenas[device] = elsewhere.submit(_Arena, device).result()
        arena = _arenas[device]
        if user not in _sets and arena.taken < _SETS:
            if not capture:  # which comes after an eager call, that has waited
                torch.cuda.current_stream(device).wait_event(arena.zeroed)
            _sets[user] = arena.words[arena.taken]
            arena.taken += 1
        return _sets.get(user)
