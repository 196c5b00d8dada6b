"""The kernel behind `merge`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends.triton import formats, softmax
from pagefold._backends.triton.launch import kernel, on_device_of, outer_strides, padded

_ELEMENTS = 2048  # for one program


def merge(outs: list[Tensor], lses: list[Tensor], sink_logits: Tensor | None, out: Tensor, lse: Tensor) -> None:
    """Folds parts two at a time, so that one kernel serves any number. Results on the way stay in float32."""
    so_far = outs[0], lses[0]
    with on_device_of(out):
        if len(outs) > 2:
            running = out.new_empty(out.shape, dtype=torch.float32), torch.empty_like(lse)
            for part in zip(outs[1:-1], lses[1:-1], strict=True):
                so_far = _merge_pair(so_far, part, None, *running)
        _merge_pair(so_far, (outs[-1], lses[-1]), sink_logits, out, lse)


def _merge_pair(
    a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor], sink_logits: Tensor | None, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = out.shape
    unit, (b_strides, a_strides, out_strides) = outer_strides(b[0], a[0], out)
    width = min(padded(dim), _ELEMENTS)
    _merge[(triton.cdiv(tokens * heads, _ELEMENTS // width),)](
        tokens,
        heads,
        *(a[0], *a_strides, a[1], *a[1].stride()),
        *(b[0], *b_strides, b[1], *b[1].stride()),
        *(out, *out_strides, lse),
        sink_logits,
        ROWS=_ELEMENTS // width,
        WIDTH=width,
        DIM=dim,
        UNIT=unit,
        enable_fp_fusion=False,
    )
    return out, lse


@kernel("a", "b", "out")
def _merge(
    tokens: tl.tensor,
    heads: tl.tensor,
    a: tl.tensor,
    a_token_stride: tl.tensor,
    a_head_stride: tl.tensor,
    a_lse: tl.tensor,
    a_lse_token_stride: tl.tensor,
    a_lse_head_stride: tl.tensor,
    b: tl.tensor,
    b_token_stride: tl.tensor,
    b_head_stride: tl.tensor,
    b_lse: tl.tensor,
    b_lse_token_stride: tl.tensor,
    b_lse_head_stride: tl.tensor,
    out: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    lse: tl.tensor,
    sink_logits: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = row // heads, row % heads
    live = token < tokens
    nothing = tl.full([ROWS], float("-inf"), tl.float32)
    a_log = tl.load(a_lse + token * a_lse_token_stride + head * a_lse_head_stride, mask=live, other=nothing)
    b_log = tl.load(b_lse + token * b_lse_token_stride + head * b_lse_head_stride, mask=live, other=nothing)
    top = tl.maximum(a_log, b_log)
    a_weight, b_weight = softmax.weight(a_log, top, 1.0), softmax.weight(b_log, top, 1.0)
    sink_logit = nothing if sink_logits is None else tl.load(sink_logits + head)

    a_rows = (a + (token * a_token_stride + head * a_head_stride) * UNIT)[:, None]
    b_rows = (b + (token * b_token_stride + head * b_head_stride) * UNIT)[:, None]
    out_rows = (out + (token * out_token_stride + head * out_head_stride) * UNIT)[:, None]
    log_total = nothing
    for first in range(0, tl.maximum(DIM, 1), WIDTH):
        column = first + tl.arange(0, WIDTH)[None, :]
        inside = live[:, None] & (column < DIM)
        # An empty side is not read: it may hold NaN, which a weight of zero would not cancel.
        a_values = tl.load(a_rows + column, mask=inside & (a_log != nothing)[:, None], other=0.0).to(tl.float32)
        b_values = tl.load(b_rows + column, mask=inside & (b_log != nothing)[:, None], other=0.0).to(tl.float32)
        weighted = a_values * a_weight[:, None] + b_values * b_weight[:, None]
        result, log_total = softmax.finish(top, a_weight + b_weight, weighted, 1.0, sink_logit)
        tl.store(out_rows + column, formats.to_result(result, out.dtype.element_ty), mask=inside)
    tl.debug_barrier()  # `lse` may be `a_lse`, which every thread of a row must have read
    tl.store(lse + row, log_total, mask=live)
