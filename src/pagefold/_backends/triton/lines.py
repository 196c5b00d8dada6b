"""Lets a kernel have L2 fetch the whole line of 128 bytes for each of its copies to shared memory.

Heads that end inside a line share it with their neighbours, which other programs read at about the same time, and
memory delivers parts of lines more slowly. PTX has a hint for this and Triton has no way to give it. So it is added to
the PTX of kernels that bear a mark, which is in their source and so in their key in Triton's cache.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import triton
import triton.backends
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_MARK = "// pagefold fetches whole lines"
_MARKING = tl.constexpr(f"mov.b32 $0, 0; {_MARK}\n")
_COPY = re.compile(r"cp\.async\.c[ag]\.shared\.global(?= )")


@triton.jit
def fetch_whole() -> None:
    """For a kernel that reads all heads of its keys. It changes no result."""
    if not _INTERPRETED and cuda_capability_geq(8):
        tl.inline_asm_elementwise(_MARKING, "=r", [], tl.int32, is_pure=False, pack=1)


@contextlib.contextmanager
def hinting() -> Iterator[None]:
    """Around a compilation, one at a time. What other threads compile meanwhile has no mark, and stays as it is.

    Triton's hook for stages would not do: in 3.9 every launch, in any thread, tests for it and then calls it.
    """
    backend = triton.backends.backends.get("nvidia")
    if backend is None or (make_ptx := getattr(backend.compiler, "make_ptx", None)) is None:
        yield
        return

    def make_hinted_ptx(*arguments: Any, **options: Any) -> str:
        ptx: str = make_ptx(*arguments, **options)
        return _COPY.sub(r"\g<0>.L2::128B", ptx) if _MARK in ptx else ptx

    backend.compiler.make_ptx = make_hinted_ptx
    try:
        yield
    finally:
        backend.compiler.make_ptx = make_ptx
