"""Finds and loads the native core, on first use."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from pagefold._torch.private import extension_file

_FILE_NAME = "libpagefold_cpu.so"
_ERRORS = {1: ValueError, 2: MemoryError}  # by the `Status` of csrc/api.cpp
_IMPORTER = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags


class Library:
    """The functions of csrc/api.cpp. Those that take argument structs return a status for `raise_for`.

    Signal handlers run during a long call, and an error that one raises ends it.
    """

    def __init__(self, native: ctypes.CDLL, parallel_for: int) -> None:
        self._native, self.parallel_for = native, parallel_for
        native.pagefold_last_error.restype = native.pagefold_isa_name.restype = ctypes.c_char_p
        self.check_step = self._function("check_step", pointers=1)
        self.check_reads = self._function("check_reads", pointers=2)
        self.check_slots = self._function("check_slots", pointers=2)
        self.check_source = self._function("check_source", pointers=2)
        self.fill = self._function("fill", pointers=2)
        self.attend = self._function("attend", pointers=1)
        self.attend_sparse = self._function("attend_sparse", pointers=2)
        self.append = self._function("append", pointers=1)
        self.merge = self._function("merge", pointers=2)
        self.list_pages = self._function("list_pages", pointers=1)
        self.list_window_slots = self._function("list_window_slots", pointers=1)
        self.copy_slices = self._function("copy_slices", pointers=1)
        self.describe_tokens = self._function("describe_tokens", pointers=1)
        self.list_slot_rows = self._function("list_slot_rows", pointers=1)
        self.list_workspace_rows = self._function("list_workspace_rows", pointers=1)
        self.count_seen_entries = self._function("count_seen_entries", pointers=1)
        self.list_new_entries = self._function("list_new_entries", pointers=1)
        self.pick_best_entries = self._function("pick_best_entries", pointers=1)
        self.score_entries = self._function("score_entries", pointers=1)
        self.compress = self._function("compress", pointers=1)
        self.list_jobs = self._function("list_jobs", pointers=1)
        self.narrow_rows: Callable[[int, bool, int, int, int], int] = native.pagefold_narrow_rows

        names: list[str] = []
        while name := native.pagefold_isa_name(len(names)):
            names.append(name.decode())
        self.isas = tuple(names)  # newest first; the core knows them by their place here
        self.supported_isas = tuple(name for isa, name in enumerate(names) if native.pagefold_isa_supported(isa))
        self.best_isa: int = native.pagefold_best_isa()

    def _function(self, name: str, pointers: int) -> Callable[..., int]:
        function = self._native[f"pagefold_{name}"]
        if pointers > 1:  # the first is a string of bytes, which ctypes passes sooner if it is not told the type
            function.argtypes = [ctypes.c_void_p] * pointers
        return function

    def threads(self) -> tuple[int, int]:
        """The fields of `Threads`."""
        return self.parallel_for, torch.get_num_threads()

    def raise_for(self, status: int) -> None:
        if status:
            raise _ERRORS.get(status, RuntimeError)(self._native.pagefold_last_error().decode())


def _torch_parallel_for() -> int:
    """The address of the function that lends torch's threads. A lookup in torch's extension covers what it links."""
    return ctypes.cast(ctypes.CDLL(extension_file).torch_parallel_for, ctypes.c_void_p).value or 0


def _is_forked() -> bool:
    """Only Linux tells of a fork before this module's import. On macOS, torch's OpenMP survives forks anyway."""
    if os.getpid() != _IMPORTER:
        return True
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(after_name[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False


def open_library(path: Path) -> Library:
    # The core releases the GIL itself, to take it again for signal handlers. `PyDLL` then raises what they have raised.
    native, python = ctypes.PyDLL(str(path)), ctypes.pythonapi
    functions = python.PyEval_SaveThread, python.PyEval_RestoreThread, python.PyErr_CheckSignals
    native.pagefold_set_interpreter((ctypes.c_void_p * 3)(*(ctypes.cast(each, ctypes.c_void_p) for each in functions)))
    if _is_forked():
        native.pagefold_note_fork()  # see csrc/threads.cpp
    return Library(native, _torch_parallel_for())


@functools.cache
def load() -> Library:
    # An editable install spreads the package over two folders: the sources, and what was built.
    folders = list(sys.modules[__name__.rpartition(".")[0]].__path__)
    for folder in folders:
        if (path := Path(folder, _FILE_NAME)).is_file():
            return open_library(path)
    raise ImportError(
        f"pagefold's native core, {_FILE_NAME}, is not in {' or '.join(folders)}: "
        "build it by running `pip install .` or `pip install -e .` in the source tree, with a C++20 compiler"
    )
