"""The reader and the writer of one side of a cache, for every kernel. `C` is a `Side`, and `S` a `packed.Storage`."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends.triton import formats, packed, rotary
from pagefold._backends.triton.launch import Fixed, as_pages
from pagefold._contract.formats import LEAST_BLOCK_SCALE, LEAST_TOKEN_SCALE, Coding

_LEAST_TOKEN_SCALE, _LEAST_BLOCK_SCALE = tl.constexpr(LEAST_TOKEN_SCALE), tl.constexpr(LEAST_BLOCK_SCALE)

Layout = tuple[int, bool]  # a `Side`'s `alignment` and `scales_in_words`
ANY_LAYOUT: Layout = (0, False)


@dataclass(frozen=True, eq=False)
class Side(Fixed):
    """A `Coding` as kernels are compiled for it."""

    fp8: tl.constexpr  # see `formats`
    int8: tl.constexpr
    head_scale: tl.constexpr
    token_scale: tl.constexpr  # one float32 for a token's head, which `load` leaves to its caller
    block: tl.constexpr  # so many e2m1 codes share an e4m3 scale, which `load` applies. 0 for other codes
    largest: tl.constexpr
    # Bytes at whose multiples each head's codes begin. With 0 the compiler goes by the pointer, of which it knows only
    # whether it is a multiple of 16: V in rows of 264 bytes would come byte by byte.
    alignment: tl.constexpr
    scales_in_words: tl.constexpr  # each head's block scales are whole, aligned words
    planes: tl.constexpr  # in which the main loop takes a block; see `planes`
    unit: tl.constexpr  # those are so many times too small, which saves them an instruction


@functools.cache
def side(coding: Coding, layout: Layout = ANY_LAYOUT, in_planes: bool = False) -> Side:
    kind = formats.mantissa_bits(coding.dtype), coding.dtype == torch.int8
    scales = coding.has_head_scale, coding.token_scales == torch.float32, coding.scale_group
    alignment, scales_in_words = layout
    in_planes = in_planes and alignment >= 4 and (scales_in_words or not coding.scale_group)
    if not in_planes:
        return Side(*kind, *scales, coding.largest, *layout, 1, 1)
    unit = formats.FP4_UNIT if coding.scale_group else formats.INT8_UNIT if coding.dtype == torch.int8 else 1
    return Side(*kind, *scales, coding.largest, *layout, 16 // coding.bits, unit)


def layout_of(codes: Tensor, token_scales: Tensor | None) -> Layout:
    """It depends on the two addresses modulo 16. Sides that are not quantised go by their pointers alone."""
    if codes.itemsize > 1:
        return ANY_LAYOUT
    in_words = False
    if token_scales is not None and token_scales.itemsize == 1:
        in_words = math.gcd(4, token_scales.shape[-1], *_starts(token_scales)) == 4
    return math.gcd(16, *_starts(codes)), in_words


def _starts(view: Tensor) -> tuple[int, ...]:
    """Of a tensor of bytes: each row's address is a sum of multiples of these."""
    return view.data_ptr(), *view.stride()[:-1]


def scale_strides(token_scales: Tensor | None) -> tuple[int, ...] | None:
    """Of pages, slots and heads."""
    return None if token_scales is None else as_pages(token_scales).stride()[:3]


def with_strides(token_scales: Tensor | None) -> tuple[Any, ...] | None:
    """As `head_of` takes them."""
    if token_scales is None:
        return None
    pages = as_pages(token_scales)
    return pages, *pages.stride()[:3]


@triton.jit
def head_of(codes: tl.tuple, token_scales: tl.tuple, kv_head: tl.tensor, UNIT: tl.constexpr) -> tl.tuple:
    """What `load` takes: a KV head's codes, and then any token scales, each with its strides of pages and slots."""
    data, page_stride, slot_stride, head_stride = codes
    if token_scales is None:
        head: tl.tuple = (data + kv_head * head_stride * UNIT, page_stride, slot_stride)
    else:
        scales = (token_scales[0] + kv_head * token_scales[3], token_scales[1], token_scales[2])
        head = (data + kv_head * head_stride * UNIT, page_stride, slot_stride, scales)
    return head


@triton.jit
def scales_at(head: tl.tuple, place: tl.tuple) -> tl.tensor:
    scales, page_stride, slot_stride = head[3]
    return scales + (place[0].to(tl.int64) * page_stride + place[1].to(tl.int64) * slot_stride)


@triton.jit
def load_token_scales(head: tl.tuple, place: tl.tuple, COLUMNS: tl.constexpr) -> tl.tensor:
    """`[keys]`, and 0 where a key is not readable.

    The compiler repeats a load of fewer elements than threads in the scores' layout, where each thread finds the
    addresses of 16 keys and spills. Hence idle `COLUMNS`.
    """
    if COLUMNS == 1:
        scales = tl.load(scales_at(head, place), mask=place[2], other=0.0)
    else:
        column = tl.arange(0, COLUMNS)[None, :]
        mask = place[2][:, None] & (column == 0)
        scales = tl.sum(tl.load(scales_at(head, place)[:, None] + column, mask=mask, other=0.0), 1)
    return scales


@triton.jit
def load(
    head: tl.tuple,
    place: tl.tuple,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """The operand `[keys, WIDTH]` from column `FIRST` on, without the head's scale or a float32 token scale.

    What is left is exact in 16 bits, unless packed. `place` is each key's `(page, slot, readable)`. Keys that are not
    readable load as zeros: their memory may hold NaN. `S` also has `kv_unit` and `compact`: see `constants`.
    """
    row, readable = rows_at(head, place, C, S), place[2]
    if S.coded:
        block = packed.load(row, place[1], readable, FIRST, WIDTH, DTYPE, S)
        if not FIRST:
            block = formats.settled(block)
    elif C.block:
        scale = formats.decode_fp8(_load_block_scales(head, place, FIRST, WIDTH, DIM, C), 3, S.native_fp8)
        pairs = _load_columns(row, readable, FIRST // 2, WIDTH // 2, DIM // 2)
        pairs = tl.reshape(pairs, [row.shape[0], WIDTH // C.block, C.block // 2])
        groups = formats.decode_fp4(pairs, scale.to(tl.float32))
        block = formats.settled(formats.to_operand(tl.reshape(groups, [row.shape[0], WIDTH]), DTYPE))
    elif C.fp8 or C.int8:
        block = formats.decode_bytes(_load_columns(row, readable, FIRST, WIDTH, DIM), C.fp8, DTYPE, S.native_fp8)
        if S.settles:
            block = formats.settled(block)
    else:
        block = _load_columns(row, readable, FIRST, WIDTH, DIM)
    return formats.to_operand(block, DTYPE)


@triton.jit
def rows_at(head: tl.tuple, place: tl.tuple, C: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Where each key's codes begin."""
    data, page_stride, slot_stride = head[0], head[1], head[2]
    OFFSET: tl.constexpr = tl.uint32 if S.compact else tl.int64
    offset = place[0].to(OFFSET) * page_stride.to(OFFSET) + place[1].to(OFFSET) * slot_stride.to(OFFSET)
    row = data + offset.to(tl.int64) * S.kv_unit
    if C.alignment:
        row = tl.multiple_of(row, C.alignment)
    return row


@triton.jit
def _load_block_scales(
    head: tl.tuple, place: tl.tuple, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Their bytes, `[keys, WIDTH / C.block, 1]`."""
    scales = scales_at(head, place)[:, None, None]
    group = FIRST // C.block + tl.arange(0, WIDTH // C.block)[None, :, None]
    exists = place[2][:, None, None] & (group < DIM // C.block)
    if C.scales_in_words:
        stored = formats.load_byte(scales, group, exists)
    else:
        stored = tl.load(scales + group, mask=exists, other=0)
    return stored


@triton.jit
def _load_columns(
    row: tl.tensor, readable: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    column = FIRST + tl.arange(0, WIDTH)[None, :]
    mask = readable[:, None]
    if FIRST + WIDTH > END:
        mask = mask & (column < END)
    return tl.load(row[:, None] + column, mask=mask, other=0.0)


@triton.jit
def store(
    source: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    head_scale: tl.tensor,
    angles: tl.tuple,
    DIM: tl.constexpr,
    C: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """Codes some heads of a token. The first three point to each one's elements, codes and token scales.

    `angles` and `R` are `rotary`'s, or None.
    """
    WIDTH: tl.constexpr = triton.next_power_of_2(DIM)
    column = tl.arange(0, WIDTH)[None, :]
    mask = live[:, None] & (column < DIM)
    data = tl.load(source[:, None] + column, mask=mask)
    if R is not None:
        data = rotary.rotated(data, source[:, None], column, mask, angles, R)
    if C.head_scale:
        data = tl.div_rn(data.to(tl.float32), tl.broadcast_to(head_scale[:, None], data.shape))
    if C.token_scale:
        data, scale = _normalised(tl.where(mask, data.to(tl.float32), 0.0), C)
        tl.store(scales, scale, mask=live)
    if C.block:
        HEADS: tl.constexpr = live.shape[0]
        groups = tl.reshape(data, [HEADS * WIDTH // C.block, C.block])
        stored = formats.encode_block_scale(groups, 0.0, _LEAST_BLOCK_SCALE)
        scale = formats.decode_fp8(stored, 3, False).to(tl.float32)
        codes = formats.encode_fp4(tl.div_rn(groups, tl.broadcast_to(scale, groups.shape)))
        even, odd = tl.split(tl.reshape(codes, [HEADS, WIDTH // 2, 2]))
        _store_columns(scales, tl.reshape(stored, [HEADS, WIDTH // C.block]), live, DIM // C.block)
        _store_columns(target, (even | odd << 4).to(tl.uint8), live, DIM // 2)
    else:
        if C.fp8:
            data = formats.encode_fp8(data, C.fp8)
        elif C.int8:
            data = formats.encode_int8(data)
        tl.store(target[:, None] + column, data, mask=mask)


@triton.jit
def _normalised(x: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row over its scale, and the scales. Only finite elements count, so an infinite one just saturates."""
    size = tl.abs(x)
    amax = tl.max(tl.where(size < float("inf"), size, 0.0), 1)
    scale = tl.maximum(tl.div_rn(amax, tl.full(amax.shape, C.largest, tl.float32)), _LEAST_TOKEN_SCALE)
    normalised = x * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)[:, None]
    if C.int8:  # no code is NaN, so the scale of a head that holds one is
        scale = tl.where(tl.max((x != x).to(tl.int32), 1) > 0, float("nan"), scale)
    return normalised, scale


@triton.jit
def _store_columns(row: tl.tensor, values: tl.tensor, live: tl.tensor, END: tl.constexpr) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(row[:, None] + column, values, mask=live[:, None] & (column < END))
