"""The memory that a call takes beyond its inputs and its output."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from pagefold._tools.bench import machine
from pagefold._tools.bench.timing import Action

_PROBE_BYTES = 2**22


class _HeapTotals(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _names = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")
    _fields_ = [(name, ctypes.c_size_t) for name in _names]


def extra_bytes(call: Action, device: torch.device) -> int | None:
    """For a `call` that has run before. None on a host that does not tell."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return _peak_rise(call, torch.cuda.memory_allocated, torch.cuda.max_memory_allocated)
    if not _host_tells():
        return None
    _resident()  # trims the heap, which must precede the reset
    _reset_resident_peak()
    passing = _peak_rise(call, _resident, functools.partial(machine.process_bytes, "VmHWM"))
    # A library may keep its scratch with the calling thread, as pagefold does, so a new thread has to allocate it.
    # That thread would start with OpenMP's own count, which vLLM refuses unless it has planned for it.
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)) as thread:
        return passing + thread.submit(_kept, call).result()


def _peak_rise(call: Action, held: Callable[[], int], peak: Callable[[], int]) -> int:
    before = held()
    returned = call()
    highest, with_output = peak(), held()
    del returned
    return max(0, highest - before - (with_output - held()))


def _kept(call: Action) -> int:
    before = _allocated()
    call()
    return max(0, _allocated() - before)


def _resident() -> int:
    """After freed memory is given back to the system, so that using it again shows."""
    _libc().malloc_trim(0)
    return machine.process_bytes("VmRSS")


def _reset_resident_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _allocated() -> int:
    totals = _libc().mallinfo2()
    return totals.uordblks + totals.hblkhd


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL("libc.so.6")
    libc.mallinfo2.restype = _HeapTotals
    return libc


def _host_tells() -> bool:
    """Whether this is Linux with tensors on the heap of glibc 2.33 or later, and not on a preloaded allocator's."""
    try:
        _reset_resident_peak()
        before = _allocated()
    except (OSError, AttributeError):
        return False
    probe = torch.empty(_PROBE_BYTES, dtype=torch.uint8)
    return _allocated() - before >= probe.nbytes // 2
