"""Bad values that only a call built on the core can know: a last kernel reports them and makes their rows NaN.

With good values it reads a few words for each request. Only after a bad one is it slow.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends import faults
from pagefold._backends.triton import formats
from pagefold._backends.triton.faults import is_bad_scale, report
from pagefold._backends.triton.launch import kernel, on_device_of
from pagefold._backends.triton.records import FAULT
from pagefold._contract.schedule import SUMMARY_WORDS, Schedule

# Values that must be from 0 to a limit, which is one for all or one for each; the code to report; and whether they are
# offsets, of which a bad one puts all later requests in doubt. Otherwise there is one for each request.
Limit = tuple[Tensor, int | Tensor, int, bool]

_REQUESTS, _TOKENS, _ELEMENTS = tl.constexpr(64), tl.constexpr(128), tl.constexpr(256)  # at once
_LIMITS, _FIELDS = tl.constexpr(16), tl.constexpr(10)  # the most in a call, and the numbers that encode each
_NONE = tl.constexpr(2**31 - 1)  # no index
_WIDE = tl.constexpr(2**62)


def demands_in(schedule: Schedule, requests: int) -> Tensor:
    """The padding's word, and then each request's."""
    return schedule.buffers[0][SUMMARY_WORDS : SUMMARY_WORDS + 1 + requests]


def refuse_demands(
    demands: Tensor, offsets: Tensor, pages: int, kv_scale: Tensor | None, out: Tensor, lse: Tensor
) -> None:
    """`demands` are as from `demands_in`, for a latent cache. `offsets` are the rows'."""
    with on_device_of(out):
        _refuse_demands.launch(
            (len(demands),), faults.word_for(out.device), demands, offsets, pages, kv_scale, out, lse, _layout(out)
        )


def refuse_limits(limits: Sequence[Limit], offsets: Tensor, out: Tensor, lse: Tensor | None) -> None:
    """`offsets` are the requests' in `out`, and good unless a limit says otherwise."""
    with on_device_of(out):
        word, requests = faults.word_for(out.device), offsets.shape[0] - 1
        _refuse_limits.launch(
            (1,), word, _encoded(limits), offsets, offsets.stride(0), requests, out, lse, _layout(out), num_warps=8
        )


def find_slots(
    limits: Sequence[Limit],
    offsets: Tensor,
    lengths: Tensor,
    table: Tensor,
    pages: int,
    page_size: int,
    slots: Tensor,
    lost: Tensor,
) -> None:
    """Writes the slots of the tokens that end each request's `lengths` keys, and 1 for each request that loses any.

    Padding and a bad page get -1. So does a request that breaks a limit, whose place in the contiguous `lengths` this
    sets to 0. The limits keep the others inside `table`. `lost` has one word more.
    """
    requests, tokens = lengths.shape[0], slots.shape[0]
    with on_device_of(slots):
        _judge.launch((1,), _encoded(limits), requests, lost, lengths, num_warps=8)
        _new_slots.launch(
            (triton.cdiv(tokens, _TOKENS.value),),
            *(offsets, offsets.stride(0), lengths, table, *table.stride(), pages, page_size),
            *(requests, requests.bit_length(), lost, slots, tokens),
        )


def _wide(*numbers: int) -> tuple[int, ...]:
    """A kernel is compiled for whether each integer fits int32. None of these does."""
    offset = _WIDE.value
    return tuple([number + offset for number in numbers])


def _layout(out: Tensor) -> tuple[int, ...]:
    return _wide(*out.shape, out.stride(0), out.stride(1))


def _encoded(limits: Sequence[Limit]) -> tuple[int, ...]:
    """End to end, as `_columns` reads them."""
    fields: list[int] = []
    for values, most, code, cumulative in limits:
        fields += values.data_ptr(), values.itemsize, values.stride(0)
        fields += (0, 0, 0, most) if isinstance(most, int) else (most.data_ptr(), most.itemsize, most.stride(0), 0)
        fields += values.shape[0], code, cumulative
    return _wide(*fields)


@triton.jit
def _number(wide: tl.tensor) -> tl.tensor:
    return tl.cast(wide, tl.int64) - _WIDE


@triton.jit
def _column(encoded: tl.tuple, FIELD: tl.constexpr) -> tl.tensor:
    """`[_LIMITS, 1]`: a field of each limit, and then 0. All limits share one load, which keeps the kernels small."""
    tl.static_assert(len(encoded) <= _LIMITS * _FIELDS)
    place, column = tl.arange(0, _LIMITS)[:, None], tl.full([_LIMITS, 1], _WIDE, tl.int64)
    for limit in tl.static_range(len(encoded) // _FIELDS):
        column = tl.where(place == limit, tl.cast(encoded[limit * _FIELDS + FIELD], tl.int64), column)
    return _number(column)


@triton.jit
def _columns(encoded: tl.tuple) -> tl.tuple:
    """Values and own limits, as (address, item size, stride); common limits, counts, codes, and which are offsets."""
    values = _column(encoded, 0), _column(encoded, 1), _column(encoded, 2)
    own = _column(encoded, 3), _column(encoded, 4), _column(encoded, 5)
    return values, own, _column(encoded, 6), _column(encoded, 7), _column(encoded, 8), _column(encoded, 9)


@triton.jit
def _load(vectors: tl.tuple, index: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    address, item, stride = vectors
    place = address + index * stride * item
    narrow = tl.load(place.to(tl.pointer_type(tl.int32)), mask=wanted & (item == 4), other=0)
    return narrow + tl.load(place.to(tl.pointer_type(tl.int64)), mask=wanted & (item == 8), other=0)


@triton.jit
def _is_outside(limits: tl.tuple, index: tl.tensor) -> tl.tensor:
    values, own, common, counts, _, _ = limits
    exists = index < counts
    value = _load(values, index, exists)
    return exists & ((value < 0) | (value > _load(own, index, exists) + common))


@triton.jit
def _survey(
    limits: tl.tuple, requests: tl.tensor, broken: tl.tensor, lengths: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each limit's first bad index, and the first request that bad offsets touch, or else `_NONE`.

    `broken`, unless None, gets 1 for each request with a bad value of its own, and `lengths` then gets 0.
    """
    least = tl.full([_LIMITS, _REQUESTS], _NONE, tl.int32)
    for first in range(0, requests + 1, _REQUESTS):
        index = first + tl.arange(0, _REQUESTS)
        wrong = _is_outside(limits, index[None, :])
        least = tl.minimum(least, tl.where(wrong, index[None, :], _NONE))
        if broken is not None:
            is_broken = tl.max(wrong.to(tl.int32), 0)
            tl.store(broken + index, is_broken, mask=index < requests)
            tl.store(lengths + index, 0, mask=(index < requests) & (is_broken != 0))
    firsts = tl.min(least, 1)[:, None]
    return firsts, tl.min(tl.where((limits[5] != 0) & (firsts < _NONE), tl.maximum(firsts - 1, 0), _NONE))


@triton.jit
def _spoil(out: tl.tensor, lse: tl.tensor, layout: tl.tuple, start: tl.tensor, stop: tl.tensor) -> None:
    heads, dim = _number(layout[1]), _number(layout[2])
    nan = tl.full([_ELEMENTS], float("nan"), tl.float32)
    for first in range(start * heads * dim, stop * heads * dim, _ELEMENTS):
        element = first + tl.arange(0, _ELEMENTS).to(tl.int64)
        row, column = element // dim, element % dim
        place = out + row // heads * _number(layout[3]) + row % heads * _number(layout[4]) + column
        tl.store(place, formats.to_result(nan, out.dtype.element_ty), mask=row < stop * heads)
        if lse is not None:
            tl.store(lse + row, nan, mask=(row < stop * heads) & (column == 0))


@kernel()
def _refuse_demands(
    word: tl.tensor,
    demands: tl.tensor,
    offsets: tl.tensor,
    pages: tl.tensor,
    kv_scale: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    layout: tl.tuple,
) -> None:
    request = tl.program_id(0) - 1  # -1 is the padding
    demand = tl.load(demands + 1 + request)
    code, index = tl.where(demand > pages, FAULT.PAGE_TABLE, tl.maximum(-demand, 0)), tl.maximum(request, 0)
    if kv_scale is not None:
        by_scale = is_bad_scale(tl.load(kv_scale)) & (request >= 0) & (code == 0)
        code, index = tl.where(by_scale, FAULT.KV_SCALE, code), tl.where(by_scale, 0, index)
    if code != 0:
        report(word, code, index, code != 0)
        start = tl.load(offsets + tl.where(request < 0, tl.num_programs(0) - 1, request))
        _spoil(out, lse, layout, start, tl.where(request < 0, _number(layout[0]), tl.load(offsets + request + 1)))


@kernel()
def _refuse_limits(
    word: tl.tensor,
    encoded: tl.tuple,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    requests: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    layout: tl.tuple,
) -> None:
    limits = _columns(encoded)
    firsts, unsound = _survey(limits, requests, None, None)
    place = tl.arange(0, _LIMITS)[:, None]
    earliest = tl.min(tl.where(firsts < _NONE, place, _LIMITS))  # a later one may break only because of it
    if earliest < _LIMITS:
        report(word, limits[4], firsts, place == earliest)
        for each in range(tl.minimum(unsound, requests) + 1):
            request = tl.cast(each, tl.int64)
            if (request == unsound) | (tl.max(_is_outside(limits, request).to(tl.int32)) != 0):
                start = tl.load(offsets + request * offsets_stride, mask=request > 0, other=0).to(tl.int64)
                stop = tl.load(offsets + (request + 1) * offsets_stride, mask=request < unsound, other=0)
                _spoil(out, lse, layout, start, tl.where(request < unsound, stop, _number(layout[0])))


@kernel()
def _judge(encoded: tl.tuple, requests: tl.tensor, broken: tl.tensor, lengths: tl.tensor) -> None:
    """A last word after the requests' says how many of them have good offsets."""
    _, unsound = _survey(_columns(encoded), requests, broken, lengths)
    tl.store(broken + requests, tl.minimum(unsound, requests))


@kernel()
def _new_slots(
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    table_row_stride: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    requests: tl.tensor,
    search_steps: tl.tensor,
    broken: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
) -> None:
    token, sound = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS), tl.load(broken + requests)
    request = tl.zeros([_TOKENS], tl.int64)  # the last that starts at or before the token, and `sound` for all later
    for step in range(search_steps):
        later = request + (1 << (search_steps - 1 - step))
        start = tl.load(offsets + later * offsets_stride, mask=later <= sound, other=0)
        request = tl.where((later <= sound) & (start <= token), later, request)
    written = (request < sound) & (token < tokens)
    written &= tl.load(broken + request, mask=written, other=1) == 0
    key = token - tl.load(offsets + (request + 1) * offsets_stride, mask=written, other=0)
    key += tl.load(lengths + request, mask=written, other=0)
    entry = table + request * table_row_stride + key // page_size * table_stride
    page = tl.load(entry, mask=written, other=0).to(tl.int64)
    exists = (page >= 0) & (page < pages)
    tl.store(broken + request, 1, mask=written & ~exists)
    tl.store(slots + token, tl.where(written & exists, page * page_size + key % page_size, -1), mask=token < tokens)
