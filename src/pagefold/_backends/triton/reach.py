"""How the planner reads a step, and how far a token sees."""

import triton
import triton.language as tl

from pagefold._backends import spans as span_order
from pagefold._backends.triton.records import MAX_LENGTH

_MOST_SCANNED = tl.constexpr(span_order.MOST_SCANNED)


@triton.jit
def load_given(values: tl.tensor, index: tl.tensor, stride: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(values + index * stride, mask=valid, other=0).to(tl.int64)


@triton.jit
def clamped(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), MAX_LENGTH)


@triton.jit
def load_index(values: tl.tensor, index: tl.tensor, stride: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return clamped(load_given(values, index, stride, valid))


@triton.jit
def given_length(lengths: tl.tuple, request: tl.tensor, real: tl.tensor) -> tl.tensor:
    seq_lens, stride, key_offsets, key_offsets_stride = lengths[2], lengths[3], lengths[6], lengths[7]
    length = load_given(seq_lens, request, stride, real)
    if key_offsets is not None:
        end = load_given(key_offsets, request + 1, key_offsets_stride, real)
        length = tl.minimum(length, end - load_given(key_offsets, request, key_offsets_stride, real))
    return length


@triton.jit
def depth_of(word: tl.tensor) -> tl.tensor:
    """A token's ancestors: its word's set bits, less its own."""
    count = word - ((word >> 1) & 0x5555555555555555)
    count = (count & 0x3333333333333333) + ((count >> 2) & 0x3333333333333333)
    count = (count + (count >> 4)) & 0x0F0F0F0F0F0F0F0F
    count += count >> 8
    count += count >> 16
    return ((count + (count >> 32)) & 0x7F) - 1


@triton.jit
def is_bad_word(word: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether token `index` of a tree of `count`, at most 64, lacks its own bit or has one past the last."""
    beyond = word.to(tl.uint64, bitcast=True) >> ((count - 1) & 63).to(tl.uint64) > 1
    return (word >> (index & 63) & 1 == 0) | beyond


@triton.jit
def local_key(key: tl.tensor, shard: tl.tuple) -> tl.tensor:
    """How many of a request's keys below `key` lie in the shard, which is the number that the shard gives to `key`."""
    rank, world, page_size = shard
    key = tl.maximum(key, 0).to(tl.int32)
    page = key // page_size
    holder = page % world
    into_round = tl.where(holder == rank, key % page_size, tl.where(holder > rank, page_size, 0))
    return (page // world * page_size + into_round).to(tl.int64)


@triton.jit
def _passed(bounds: tl.tensor, stride: tl.tensor, count: tl.tensor, position: tl.tensor, real: tl.tensor) -> tl.tensor:
    """How many of `count` ordered bounds are at or before the position."""
    low, high, left = position * 0, position * 0 + count, count + 0 * tl.program_id(0)
    while left > 0:
        middle = (low + high) // 2
        passed = (low < high) & (load_index(bounds, middle, stride, real & (low < high)) <= position)
        low, high, left = tl.where(passed, middle + 1, low), tl.where(passed, high, middle), left // 2
    return low


@triton.jit
def rule_of(rule: tl.tuple, own: tl.tuple, request: tl.tensor, real: tl.tensor) -> tl.tuple:
    """With the requests' `own` causal flags and sink tokens, if the step has any. A negative count stays negative."""
    back, ahead, chunk, sink_tokens, span_back, span_ahead = rule
    causal, causal_stride, sinks, sinks_stride = own
    if causal is not None:
        ahead = tl.where(load_given(causal, request, causal_stride, real) != 0, 0, ahead)
    if sinks is not None:
        sink_tokens = tl.minimum(tl.maximum(load_given(sinks, request, sinks_stride, real), -1), MAX_LENGTH)
    return back, ahead, chunk, sink_tokens, span_back, span_ahead


@triton.jit
def reach_of(
    position: tl.tensor, request: tl.tensor, real: tl.tensor, rule: tl.tuple, spans: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """How far back and ahead. `spans` are as `spans.searchable` leaves them."""
    max_back, max_ahead, chunk, _sink_tokens, span_back, span_ahead = rule
    back, ahead = position * 0 + max_back, position * 0 + max_ahead
    if chunk > 0:
        into_chunk = (position % chunk + chunk) % chunk  # Triton's remainder has the dividend's sign
        back, ahead = tl.minimum(back, into_chunk), tl.minimum(ahead, chunk - 1 - into_chunk)
    if spans[0] is not None:
        bounds, request_stride, stride, end_stride, count = spans
        starts = bounds + request * request_stride
        span, apart = position * 0, position * 0 + 1
        if count > _MOST_SCANNED:
            span = _passed(starts + end_stride, stride, count, position, real)
            apart = _passed(starts, stride, count, position, real) - 1 - span
        for _ in range(tl.where(count > _MOST_SCANNED, 2, count)):
            exists = real & (span >= 0) & (span < count)
            start, end = load_index(starts, span, stride, exists), load_index(starts + end_stride, span, stride, exists)
            inside = (start <= position) & (position < end)
            back = tl.where(inside, tl.maximum(back, tl.minimum(position - start, span_back)), back)
            ahead = tl.where(inside, tl.maximum(ahead, tl.minimum(end - 1 - position, span_ahead)), ahead)
            span += apart
    return back, ahead
