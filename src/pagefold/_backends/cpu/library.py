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

        names: list[str] = []
        while name := native.pagefold_isa_name(len(names)):
            names.append(name.decode())
        self.isas = tuple(names)  # newest first; the core knows them by their place here
        self.supported_isas = tuple(name for isa, name in enumerate(names) if native.pagefold_isa_supported(isa))
        self.best_isa: int = native.pagefold_best_isa()

    def __getattr__(self, name: str) -> Callable[..., int]:
        """Structs are strings of bytes, which ctypes passes sooner if it is not told their type."""
        setattr(self, name, function := getattr(self._native, f"pagefold_{name}"))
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
