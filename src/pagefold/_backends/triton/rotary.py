"""Rotary position embedding, for the kernels of `append`. `R` is a `Rotating`."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from pagefold._backends.triton import formats
from pagefold._backends.triton.faults import report
from pagefold._backends.triton.launch import Fixed, alignments, outer_strides
from pagefold._backends.triton.records import FAULT
from pagefold._contract.calls import RotaryCall

_ELEMENTS = 2048  # of q, at once


@dataclass(frozen=True, eq=False)
class Rotating(Fixed):
    dim: tl.constexpr
    interleaved: tl.constexpr
    k_first: tl.constexpr  # of a head's elements that turn
    q_first: tl.constexpr
    table_unit: tl.constexpr  # see `outer_strides`
    q_unit: tl.constexpr
    q_heads_at_once: tl.constexpr


class Rotation(NamedTuple):
    """A kernel's argument. It names the first two among its aligned pointers."""

    cos_sin: Any
    q: Any
    positions: Any
    positions_stride: int
    max_position: int
    table_stride: int
    q_heads: int
    q_token_stride: int
    q_head_stride: int

    def of(self, call: RotaryCall) -> "Rotation":
        return Rotation(call.cos_sin, call.q, call.positions, *self[3:])

    def alignments(self) -> tuple[int, ...]:
        return alignments(self.cos_sin) if self.q is None else alignments(self.cos_sin, self.q)


_rotating = functools.cache(Rotating)


def of_leading(dim: int, interleaved: bool) -> Rotating:
    """For a kernel that calls only `rotated`, on a head's first `dim` elements."""
    return _rotating(dim, interleaved, 0, 0, 1, 1, 1)


def bind(like: RotaryCall) -> tuple[Rotation, Rotating]:
    """The first is without tensors."""
    (max_position, dim), q = like.cos_sin.shape, like.q
    table_unit, (table_strides,) = outer_strides(like.cos_sin)
    q_unit, (q_strides,) = (1, [(0, 0)]) if q is None else outer_strides(q)
    heads = 1 if q is None else q.shape[1]
    at_once = min(triton.next_power_of_2(max(heads, 1)), _ELEMENTS // triton.next_power_of_2(dim))
    numbers = like.positions.stride(0), max_position, *table_strides, heads, *q_strides
    rotating = _rotating(dim, like.interleaved, *like.first_turned(), table_unit, q_unit, at_once)
    return Rotation(None, None, None, *numbers), rotating


@triton.jit
def angles_of(rotation: tl.tuple, token: tl.tensor, slot: tl.tensor, word: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """The token's cosines, its sines, and a factor: 1, or NaN for a bad position, which this reports if it is used."""
    position = tl.load(rotation.positions + token * rotation.positions_stride).to(tl.int64)
    bad = (position < 0) | (position >= rotation.max_position)
    report(word, FAULT.POSITIONS, token, bad & (slot != -1) if rotation.q is None else bad)
    row = rotation.cos_sin + tl.where(bad, 0, position) * rotation.table_stride * R.table_unit
    return row, row + R.dim // 2, tl.where(bad, float("nan"), 1.0)


@triton.jit
def rotated(
    data: tl.tensor, head: tl.tensor, column: tl.tensor, live: tl.tensor, angles: tl.tuple, R: tl.constexpr
) -> tl.tensor:
    """Keys' `data`, which was loaded from `head + column` where `live`, in its own dtype."""
    return _turned(data, head + R.k_first, column - R.k_first, live, angles, R.k_first % 2 == 0, R)


@triton.jit
def _turned(
    data: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,  # 0 for the first element that turns
    live: tl.tensor,
    angles: tl.tuple,
    STARTS_EVEN: tl.constexpr,  # the first column of `data` is even
    R: tl.constexpr,
) -> tl.tensor:
    PAIRS: tl.constexpr = R.dim // 2
    cosines, sines, factor = angles
    turns, own = (column >= 0) & (column < R.dim), data.to(tl.float32)
    if R.interleaved:
        is_first, pair = column % 2 == 0, column // 2
        if STARTS_EVEN:
            even, odd = tl.split(tl.reshape(own, [own.numel // 2, 2]))
            partner = tl.reshape(tl.join(odd, even), own.shape)
        else:
            partner = tl.load(head + (column ^ 1), mask=live & turns).to(tl.float32)
    else:
        is_first, pair = column < PAIRS, column % PAIRS
        partner = tl.load(head + (column + PAIRS) % R.dim, mask=live & turns).to(tl.float32)
    cos = tl.load(cosines + pair, mask=turns).to(tl.float32) * factor
    sin = tl.load(sines + pair, mask=turns).to(tl.float32) * tl.where(is_first, -1.0, 1.0)
    return tl.where(turns, formats.to_result(own * cos + partner * sin, data.dtype), data)


@triton.jit
def rotate_queries(rotation: tl.tuple, token: tl.tensor, angles: tl.tuple, R: tl.constexpr) -> None:
    """The programs along the grid's second axis share the token's heads."""
    if rotation.q is not None:
        HEADS: tl.constexpr = R.q_heads_at_once
        column = tl.arange(0, triton.next_power_of_2(R.dim))[None, :]
        for first in range(tl.program_id(1) * HEADS, rotation.q_heads, tl.num_programs(1) * HEADS):
            head = (first + tl.arange(0, HEADS)[:, None]).to(tl.int64)
            row = rotation.q + (token * rotation.q_token_stride + head * rotation.q_head_stride) * R.q_unit + R.q_first
            live = (head < rotation.q_heads) & (column < R.dim)
            data = _turned(tl.load(row + column, mask=live), row, column, live, angles, True, R)
            tl.debug_barrier()  # another thread reads this element as its own one's partner
            tl.store(row + column, data, mask=live)
