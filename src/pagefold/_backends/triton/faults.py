"""How kernels report a bad value: see `_backends/faults.py`."""

import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends import faults
from pagefold._backends.triton.launch import kernel, on_device_of

_AT_ONCE = 1024


@triton.jit
def report(word: tl.tensor, code: tl.tensor, index: tl.tensor, wrong: tl.tensor) -> None:
    """Wherever `wrong`. `index` has its shape and is not negative, and `code` may be one for all."""
    index = index.to(tl.int64)
    tl.store(word + index * 0, index << 32 | code, mask=wrong)


@triton.jit
def is_bad_scale(scale: tl.tensor) -> tl.tensor:
    return ~((scale > 0.0) & (scale < float("inf")))


def report_where(wrong: Tensor, code: int) -> None:
    if count := len(wrong):
        with on_device_of(wrong):
            grid = (triton.cdiv(count, _AT_ONCE),)
            _report_where[grid](faults.word_for(wrong.device), code, wrong, wrong.stride(0), count, _AT_ONCE)


@kernel()
def _report_where(
    word: tl.tensor, code: tl.tensor, wrong: tl.tensor, stride: tl.tensor, count: tl.tensor, AT_ONCE: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    report(word, code, index, tl.load(wrong + index * stride, mask=index < count, other=0) != 0)
