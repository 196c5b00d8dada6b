"""How kernels report a bad value: see `_backends/faults.py`."""

import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends import faults
from pagefold._backends.triton.launch import kernel, on_device_of
from pagefold._backends.triton.records import FAULT, ROW, SUMMARY_WORDS

_AT_ONCE = 1024


@triton.jit
def report(word: tl.tensor, code: tl.tensor, index: tl.tensor, wrong: tl.tensor) -> None:
    """Wherever `wrong`. `index` has its shape and is not negative, and `code` may be one for all."""
    index = index.to(tl.int64)
    tl.store(word + index * 0, index << 32 | code, mask=wrong)


@triton.jit
def is_bad_scale(scale: tl.tensor) -> tl.tensor:
    return ~((scale > 0.0) & (scale < float("inf")))


@triton.jit
def checked_scales(
    word: tl.tensor, k_scale: tl.tensor, v_scale: tl.tensor, head: tl.tensor, LATENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Both are NaN where either is bad, which this reports."""
    bad_k, bad = is_bad_scale(k_scale), is_bad_scale(k_scale) | is_bad_scale(v_scale)
    report(word, FAULT.KV_SCALE if LATENT else tl.where(bad_k, FAULT.K_SCALE, FAULT.V_SCALE), head, bad)
    return tl.where(bad, float("nan"), k_scale), tl.where(bad, float("nan"), v_scale)


@triton.jit
def cut_request(rows: tl.tensor, tokens: tl.tensor, planned_tokens: tl.tensor) -> tl.tensor:
    """The first request with a token that q lacks, or -1."""
    return tl.load(rows + tl.cast(tokens, tl.int64) * ROW.WIDTH + ROW.REQUEST, mask=tokens < planned_tokens, other=-1)


@triton.jit
def judge(
    word: tl.tensor,
    demands: tl.tensor,
    rows: tl.tensor,
    token: tl.tensor,
    cut: tl.tensor,
    capacity: tl.tensor,
    PAGED: tl.constexpr,
) -> tl.tensor:
    """Whether the token's request has a fault in a call with `capacity` pages, or ragged rows. This reports it."""
    row, cut = rows + token * ROW.WIDTH, cut + token * 0  # the interpreter cannot broadcast a scalar's comparison
    request = tl.load(row + ROW.REQUEST)
    demand = tl.load(demands + SUMMARY_WORDS + 1 + request)
    outside = (demand > 0) & (tl.load(row + ROW.KEY_OFFSET).to(tl.int64) + demand > capacity)
    fault = tl.where(demand < 0, -demand, tl.where(outside, FAULT.PAGE_TABLE if PAGED else FAULT.RAGGED, 0))
    index = tl.where(fault > 0, tl.maximum(request, 0), cut)
    report(word, tl.where(fault > 0, fault, FAULT.Q_ROWS), index, (fault > 0) | ((cut >= 0) & (token == 0)))
    return (fault > 0) | ((cut >= 0) & (request == cut))


def report_where(wrong: Tensor, code: int) -> None:
    if count := len(wrong):
        with on_device_of(wrong):
            grid = (triton.cdiv(count, _AT_ONCE),)
            _report_where.launch(grid, faults.word_for(wrong.device), code, wrong, wrong.stride(0), count, _AT_ONCE)


@kernel()
def _report_where(
    word: tl.tensor, code: tl.tensor, wrong: tl.tensor, stride: tl.tensor, count: tl.tensor, AT_ONCE: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    report(word, code, index, tl.load(wrong + index * stride, mask=index < count, other=0) != 0)
