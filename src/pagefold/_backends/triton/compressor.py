"""The kernel behind `compress`. A program takes some channels of one entry."""

import triton
import triton.language as tl

from pagefold._backends.triton.launch import kernel, on_device_of, outer_strides, padded
from pagefold._contract.calls import Compression
from pagefold._contract.index_calls import BAD_REQUEST

_ELEMENTS, _MOST_TERMS = 4096, 128  # that a program holds at once
_BAD_REQUEST = tl.constexpr(BAD_REQUEST)


def run(call: Compression) -> None:
    values, gates, table = call.state.k, call.state.v, call.page_table
    pages, page_size, heads, dim = values.shape
    unit, (value_strides, gate_strides) = outer_strides(values, gates)
    terms = min(triton.next_power_of_2(heads * call.ratio), _MOST_TERMS)
    channels = min(padded(dim), _ELEMENTS // terms)
    with on_device_of(values):
        _compress.launch(
            (call.out.shape[0], triton.cdiv(dim, channels)),
            *(values, *value_strides, gates, *gate_strides, pages),
            *(table, *table.stride(), table.shape[1]),
            *(call.requests, call.positions, call.bias, call.out),
            PAGE_SIZE=page_size,
            RATIO=call.ratio,
            HEADS=heads,
            DIM=dim,
            TERMS=terms,
            CHANNELS=channels,
            UNIT=unit,
        )


@kernel("values", "gates", "bias", "out")
def _compress(
    values: tl.tensor,
    value_page_stride: tl.tensor,
    value_slot_stride: tl.tensor,
    value_head_stride: tl.tensor,
    gates: tl.tensor,
    gate_page_stride: tl.tensor,
    gate_slot_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    table_row_stride: tl.tensor,
    table_stride: tl.tensor,
    table_width: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TERMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    request, own = tl.load(requests + row).to(tl.int64), tl.load(positions + row).to(tl.int64)
    SUM: tl.constexpr = tl.float64 if HEADS * RATIO > 32 * TERMS else tl.float32  # whose rounding grows with the trips
    result = tl.zeros([CHANNELS], SUM)
    if request >= 0:
        row_max = tl.full([CHANNELS], -3.4028234e38, tl.float32)  # finite, so that `-inf - row_max` is no NaN
        row_sum = tl.zeros([CHANNELS], SUM)
        for first in range(0, HEADS * RATIO, TERMS):
            term = first + tl.arange(0, TERMS).to(tl.int64)
            position, head = own - (HEADS - 1) * RATIO + term, term // RATIO
            real = (term < HEADS * RATIO) & (position >= 0)
            column, offset = position // PAGE_SIZE, position % PAGE_SIZE
            listed = real & (column < table_width)
            page = tl.load(table + request * table_row_stride + column * table_stride, listed, -1).to(tl.int64)
            mask = ((page >= 0) & (page < pages))[:, None] & (channel < DIM)
            place = (page * gate_page_stride + offset * gate_slot_stride + head * gate_head_stride) * UNIT
            logits = tl.load(gates + place[:, None] + channel, mask, 0.0).to(tl.float32)
            if bias is not None:
                logits += tl.load(bias + ((term % RATIO * HEADS + head) * DIM)[:, None] + channel, mask, 0.0)
            logits = tl.where(real[:, None], logits, float("-inf"))
            place = (page * value_page_stride + offset * value_slot_stride + head * value_head_stride) * UNIT
            terms = tl.load(values + place[:, None] + channel, mask, 0.0).to(tl.float32)

            new_max = tl.maximum(row_max, tl.max(logits, 0))
            weights, decay = tl.exp(logits - new_max), tl.exp(row_max - new_max)
            row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 0)
            result = result * decay + tl.sum(weights * terms, 0)
        result /= row_sum
    tl.store(out + row * DIM + channel, tl.where(request == _BAD_REQUEST, float("nan"), result), channel < DIM)
