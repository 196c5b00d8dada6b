"""The kernel behind `merge`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends.triton import formats, softmax
from pagefold._backends.triton.launch import kernel, on_device_of, outer_strides, padded
from pagefold._contract.calls import Launch, MergeCall

_ELEMENTS = 2048  # for one program
_PARTS = 4  # for one launch
_CHAIN = 64  # the most parts of one running result, which rounds at each launch


class _Part(NamedTuple):
    out: Tensor
    strides: tuple[int, ...]  # of tokens and heads
    lse: Tensor
    lse_strides: tuple[int, ...]


def bind(like: MergeCall) -> Launch[MergeCall]:
    return _merge_all if like.lse.numel() else lambda _: None


def _merge_all(call: MergeCall) -> None:
    """Combines a few parts at a time, so that few kernels serve any number. Results on the way stay in float32."""
    outs, lses, sink_logits, out, lse = call
    parts = list(zip(outs, lses, strict=True))
    with on_device_of(out):
        while len(parts) > _CHAIN:
            chains = (parts[first : first + _CHAIN] for first in range(0, len(parts), _CHAIN))
            parts = [part for chain in chains for part in _shortened(chain, 1, out, lse)]
        _launch(_shortened(parts, _PARTS, out, lse), sink_logits, out, lse)


def _shortened(parts: list[tuple[Tensor, Tensor]], most: int, out: Tensor, lse: Tensor) -> list[tuple[Tensor, Tensor]]:
    """At most `most` parts, by combining the first ones into a new one with the shapes of `out` and `lse`."""
    if len(parts) > most:
        running = out.new_empty(out.shape, dtype=torch.float32), torch.empty_like(lse)
        while len(parts) > most:
            _launch(parts[:_PARTS], None, *running)
            parts = [running, *parts[_PARTS:]]
    return parts


def _launch(parts: list[tuple[Tensor, Tensor]], sink_logits: Tensor | None, out: Tensor, lse: Tensor) -> None:
    tokens, heads, dim = out.shape
    views = [out, *(part for part, _ in parts)]
    unit, (_, out_strides, *strides) = outer_strides(min(views, key=Tensor.element_size), *views)
    width = min(padded(dim), _ELEMENTS)
    _merge.launch(
        (triton.cdiv(tokens * heads, _ELEMENTS // width),),
        tokens,
        heads,
        tuple([_Part(part, own, log, log.stride()) for (part, log), own in zip(parts, strides, strict=True)]),
        *(out, out_strides, lse, sink_logits),
        ROWS=_ELEMENTS // width,
        WIDTH=width,
        DIM=dim,
        UNIT=unit,
        enable_fp_fusion=False,
    )


@triton.jit
def _load_lse(part: tl.tuple, token: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tensor:
    """-inf for an empty row, which some libraries mark with +inf."""
    place = part.lse + token * part.lse_strides[0] + head * part.lse_strides[1]
    lse = tl.load(place, mask=live, other=float("-inf"))
    return tl.where(lse == float("inf"), float("-inf"), lse)


@kernel("out")
def _merge(
    tokens: tl.tensor,
    heads: tl.tensor,
    parts: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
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
    row_max = nothing
    for index in tl.static_range(len(parts)):
        row_max = tl.maximum(row_max, _load_lse(parts[index], token, head, live))
    sink_logit = nothing if sink_logits is None else tl.load(sink_logits + head)

    out_rows = (out + (token * out_strides[0] + head * out_strides[1]) * UNIT)[:, None]
    row_lse = nothing
    for first in range(0, tl.maximum(DIM, 1), WIDTH):
        column = first + tl.arange(0, WIDTH)[None, :]
        inside = live[:, None] & (column < DIM)
        _, row_sum, weighted = softmax.start(ROWS, WIDTH)
        state = (row_max, row_sum, weighted)  # from the final maximum, so that no sum is rescaled and rounded again
        for index in tl.static_range(len(parts)):
            log = _load_lse(parts[index], token, head, live)
            rows = parts[index].out + (token * parts[index].strides[0] + head * parts[index].strides[1]) * UNIT
            # An empty part is not read: it may hold NaN, which a weight of zero would not cancel.
            values = tl.load(rows[:, None] + column, mask=inside & (log != nothing)[:, None], other=0.0).to(tl.float32)
            state = softmax.combine(state, (log, 1.0, values), 1.0)
        result, row_lse = softmax.finish(row_max, state[1], state[2], 1.0, sink_logit, tl.float32)
        tl.store(out_rows + column, formats.to_result(result, out.dtype.element_ty), mask=inside)
    tl.debug_barrier()  # `lse` may be the first part's, which every thread of a row must have read
    tl.store(lse + row, row_lse, mask=live)
