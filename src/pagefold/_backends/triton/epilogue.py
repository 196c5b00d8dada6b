"""How an attention kernel turns a softmax state into its results. `S` is a `constants.Constants`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends.triton import formats, softmax


class Results(NamedTuple):
    """A kernel is compiled without what is None. Given `sink_heads`, a count of 0 leaves a tensor out as it runs."""

    out: Tensor
    strides: tuple[int, ...]  # of tokens and heads
    lse: Tensor | None
    lse_heads: int
    sink_logits: Tensor | None
    sink_heads: int | None
    max_logits: Tensor | None  # with the shape of `lse`


@triton.jit
def store(
    state: tl.tuple, rate: tl.tensor, v_scale: tl.tensor, tile_rows: tl.tuple, results: tl.tuple, S: tl.constexpr
) -> None:
    row_max, row_sum, weighted = state
    token, head, live = tile_rows
    out, strides, lse, lse_heads, sink_logits, sink_heads, max_logits = results
    sink_logit = float("-inf")
    if sink_logits is not None:
        has_sink = live if sink_heads is None else live & (head < sink_heads)
        sink_logit = tl.load(sink_logits + head, mask=has_sink, other=float("-inf"))
    result, row_lse = softmax.finish(row_max, row_sum, weighted * v_scale, rate, sink_logit, out.dtype.element_ty)
    column = tl.arange(0, S.value_width)[None, :]
    out_rows = out + (token * strides[0] + head.to(tl.int64) * strides[1]) * S.q_unit
    result = formats.to_result(result, out.dtype.element_ty)
    tl.store(out_rows[:, None] + column, result, mask=live[:, None] & (column < S.value_dim))
    if lse is not None:
        has_lse = live if sink_heads is None else live & (head < lse_heads)
        tl.store(lse + token * lse_heads + head, row_lse, mask=has_lse)
    if max_logits is not None:
        tl.store(max_logits + token * lse_heads + head, tl.where(row_sum == row_sum, row_max, row_sum), mask=live)


@triton.jit
def store_nan(token: tl.tensor, bad: tl.tensor, heads: tl.tensor, results: tl.tuple, S: tl.constexpr) -> None:
    out, strides, lse, lse_heads, _, _, _ = results
    column = tl.arange(0, S.value_width)[None, :]
    nan = formats.to_result(tl.full([1, S.value_width], float("nan"), tl.float32), out.dtype.element_ty)
    for head in range(heads):
        out_rows = out + (token * strides[0] + tl.cast(head, tl.int64) * strides[1]) * S.q_unit
        tl.store(out_rows[:, None] + column, nan, mask=bad[:, None] & (column < S.value_dim))
        tl.store(lse + token * lse_heads + head, float("nan"), mask=bad & (token * 0 < lse_heads))
