"""`append` for requests that each get as many tokens, in one launch that also finds their slots and new lengths."""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends import faults
from pagefold._backends.triton import rotary, tuning
from pagefold._backends.triton.faults import report
from pagefold._backends.triton.launch import kernel, outer_strides, padded
from pagefold._backends.triton.records import FAULT

_ELEMENTS = 2048  # at once


class EvenAppend(NamedTuple):
    """Tokens are `[requests, count, heads, dim]`, not empty, in the cache's dtype. All last strides are 1."""

    k: Tensor
    k_pages: Tensor
    v: Tensor
    v_pages: Tensor
    q: Tensor | None  # these four are for a rotation, of floats
    turned: Tensor | None  # gets the rotated `q`
    cos: Tensor | None  # [positions, pairs]
    sin: Tensor | None
    cached: Tensor  # [requests]: the keys before the new ones, and so the first position
    table: Tensor
    lengths: Tensor  # int32 and contiguous. Gets -1, which a planner refuses, where the tokens do not fit


def bind(like: EvenAppend, interleaved: bool, queries_advance: bool) -> Callable[[EvenAppend], None]:
    """Unless `queries_advance`, all of a request's stand at its first position."""
    k, k_pages, v, v_pages, q, turned, cos, sin, cached, table, _ = like
    (requests, count, heads, key_dim), (pages, page_size, _, value_dim) = k.shape, v_pages.shape
    views = [each for each in (k, k_pages, v, v_pages, q, turned, cos, sin) if each is not None]
    (unit, strides), at_once = outer_strides(*views), _ELEMENTS // padded(max(key_dim, value_dim))
    room = min(table.shape[1] * page_size, 2**31 - 1, *(() if cos is None else cos.shape[:1]))
    most_heads = heads if q is None else q.shape[2]
    at_once = min(triton.next_power_of_2(most_heads), at_once)
    sizes = count, heads, most_heads, pages, page_size, room - count, int(queries_advance)
    numbers = sizes, (cached.stride(0), *table.stride()), tuple(strides)
    rotating = None if cos is None else rotary.of_leading(2 * cos.shape[1], interleaved)
    constants = at_once, key_dim, value_dim, unit, tuning.gpu_of(k.device).arch >= 90, rotating
    launch = _append_even.bind(k.get_device(), (*numbers, *constants), enable_fp_fusion=False)
    grid, word = (requests * count, -(-most_heads // at_once), 1), faults.word_for(k.device)
    return lambda call: launch(grid, *call, word)


@triton.jit
def _heads_at(strides: tl.tuple, outer: tl.tensor, inner: tl.tensor, head: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return (outer * strides[0] + inner * strides[1] + head * strides[2]) * UNIT


@triton.jit
def _copy(
    source: tl.tensor, target: tl.tensor, live: tl.tensor, angles: tl.tuple, DIM: tl.constexpr, R: tl.constexpr
) -> None:
    column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    live &= column < DIM
    data = tl.load(source + column, mask=live)
    if R is not None:
        data = rotary.rotated(data, source, column, live, angles, R)
    tl.store(target + column, data, mask=live)


@kernel(*EvenAppend._fields[:8])
def _append_even(
    k: tl.tensor,
    k_pages: tl.tensor,
    v: tl.tensor,
    v_pages: tl.tensor,
    q: tl.tensor,
    turned: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    cached: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    fault_word: tl.tensor,
    sizes: tl.tuple,
    index_strides: tl.tuple,
    strides: tl.tuple,  # of each of the first eight, in units
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    UNIT: tl.constexpr,
    ADMITS_NEXT: tl.constexpr,
    R: tl.constexpr,
) -> None:
    if ADMITS_NEXT:  # Hopper's planner may start and prefetch now. It waits for this kernel's end before it reads
        tl.extra.cuda.gdc_launch_dependents()
    count, heads, q_heads, pages, page_size, most_cached, advance = sizes
    request, index = (tl.program_id(0) // count).to(tl.int64), (tl.program_id(0) % count).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
    first = tl.load(cached + request * index_strides[0]).to(tl.int64)
    fits = (first >= 0) & (first <= most_cached)
    tl.store(lengths + request, tl.where(fits, first + count, -1), mask=(index == 0) & (tl.program_id(1) == 0))
    if fits:
        key, angles = first + index, None
        page = tl.load(table + request * index_strides[1] + key // page_size * index_strides[2]).to(tl.int64)
        if R is not None:
            position = first + index * advance
            own = cos + position * strides[6][0] * UNIT, sin + position * strides[7][0] * UNIT, 1.0
            given = q + _heads_at(strides[4], request, index, head, UNIT)
            _copy(given, turned + _heads_at(strides[5], request, index, head, UNIT), head < q_heads, own, KEY_DIM, R)
            angles = cos + key * strides[6][0] * UNIT, sin + key * strides[7][0] * UNIT, 1.0
        report(fault_word, FAULT.PAGE_TABLE, request, (page < 0) | (page >= pages))
        page += head * 0  # the interpreter cannot broadcast a scalar's comparison
        live, slot = (head < heads) & (page >= 0) & (page < pages), key % page_size
        keys = k + _heads_at(strides[0], request, index, head, UNIT)
        _copy(keys, k_pages + _heads_at(strides[1], page, slot, head, UNIT), live, angles, KEY_DIM, R)
        values = v + _heads_at(strides[2], request, index, head, UNIT)
        _copy(values, v_pages + _heads_at(strides[3], page, slot, head, UNIT), live, None, VALUE_DIM, None)
