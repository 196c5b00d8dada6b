"""A core that was built for another processor, behind the interface of `ctypes.CDLL`.

It runs in core_server.cpp, under an emulator. A call's arguments are integers and blocks of them. Each that points into
a tensor's storage is moved to a copy of that storage in shared memory, and the copies come back after the call.
"""

import array
import ctypes
import mmap
import subprocess
import tempfile
import threading
import weakref

import pytest
import torch

SHARED_BYTES = 2**28
PAGE = mmap.PAGESIZE


def watch_storages():
    """A set that gains each storage whose address is asked for. It misses those who took `data_ptr` before."""
    storages, data_ptr = weakref.WeakValueDictionary(), torch.Tensor.data_ptr

    def noting_data_ptr(tensor):
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage
        return data_ptr(tensor)

    torch.Tensor.data_ptr = noting_data_ptr
    return storages


class EmulatedCore:
    def __init__(self, server_command, library, storages):
        self._storages, self._lock, self.called = storages, threading.Lock(), set()
        with tempfile.TemporaryFile() as file:
            file.truncate(SHARED_BYTES)
            self._shared = mmap.mmap(file.fileno(), SHARED_BYTES)
            command = [*server_command, library, str(file.fileno()), str(SHARED_BYTES)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._server = subprocess.Popen(command, pass_fds=[file.fileno()], **pipes)
        self._here = ctypes.addressof(ctypes.c_char.from_buffer(self._shared))
        self._there, self.parallel_for = self._reply()

    def close(self):
        self._server.communicate()

    def __getattr__(self, name):
        def function(*arguments):
            with self._lock:
                self.called.add(name)
                result = self._call_on_copies(name, arguments)
                return self._string_at(result) if function.restype is ctypes.c_char_p else ctypes.c_int(result).value

        function.restype = ctypes.c_int
        setattr(self, name, function)
        return function

    def _reply(self):
        line = self._server.stdout.readline()
        if not line:
            pytest.exit(f"the emulated core ended with status {self._server.wait()}", returncode=1)
        return [int(word) for word in line.split()]

    def _call(self, name, *words):
        print(name, *map(int, (*words, 0, 0, 0, 0)[:4]), file=self._server.stdin, flush=True)
        return self._reply()[0]

    def _string_at(self, address):
        if not address:
            return None
        self._call("strcpy", self._there, address)
        return ctypes.string_at(self._here)

    def _call_on_copies(self, name, arguments):
        spans = [(each.data_ptr(), each.nbytes()) for each in list(self._storages.values()) if each.data_ptr()]
        copies, used = {}, 0  # by span, its offset in the shared memory

        def copy(source, size, page_offset=0):
            nonlocal used
            offset = used + page_offset
            used = -(-(offset + size) // PAGE) * PAGE + PAGE
            if used > SHARED_BYTES:
                pytest.skip("too large for the emulator's shared memory")
            ctypes.memmove(self._here + offset, source, size)
            return offset

        def moved(value):
            # An empty view may point at the end of its storage, unless another starts there.
            span = max((span for span in spans if 0 <= value - span[0] <= span[1]), default=None)
            if span is None:
                return value
            if span not in copies:
                copies[span] = copy(*span, page_offset=span[0] % PAGE)
            return self._there + copies[span] + value - span[0]

        def moved_block(block):
            return self._there + copy(array.array("q", map(moved, array.array("q", block))).tobytes(), len(block))

        words = [moved_block(each) if isinstance(each, bytes) else moved(each) for each in arguments]
        # Tests put a closed page after a storage that ends with a page, so its copy gets one too.
        ends = [self._there + offset + size for (_, size), offset in copies.items() if (offset + size) % PAGE == 0]
        for end in ends:
            self._call("mprotect", end, PAGE, 0)
        result = self._call(name, *words)
        for end in ends:
            self._call("mprotect", end, PAGE, mmap.PROT_READ | mmap.PROT_WRITE)
        for (start, size), offset in copies.items():
            ctypes.memmove(start, self._here + offset, size)
        return result
