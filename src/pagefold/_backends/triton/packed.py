"""Packed latent caches: the loader that attention kernels call, and the kernel behind `append`."""

import functools
from dataclasses import dataclass, fields
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends import faults
from pagefold._backends.triton import formats, rotary, tuning
from pagefold._backends.triton.faults import report
from pagefold._backends.triton.launch import Fixed, Variants, alignments, as_pages, kernel, on_device_of, outer_strides
from pagefold._backends.triton.records import FAULT
from pagefold._contract.calls import AppendCall, Launch, RotaryCall
from pagefold._contract.formats import Packing
from pagefold._contract.geometry import Pool


@dataclass(frozen=True, eq=False)
class Storage(Fixed):
    """How a cache holds its keys. From `codes` on these are a `Packing`'s, or 0 if the cache is not packed."""

    page_size: tl.constexpr
    native_fp8: tl.constexpr
    codes: tl.constexpr
    scales: tl.constexpr
    coded: tl.constexpr
    scale_group: tl.constexpr
    scale_bytes: tl.constexpr
    code_bytes: tl.constexpr
    data_bytes: tl.constexpr
    split: tl.constexpr
    fp8_rest: tl.constexpr
    scale_lanes: tl.constexpr


def format_fields(format: Packing | None) -> dict[str, object]:
    return {field.name: getattr(format, field.name, 0) for field in fields(Storage)[2:]}


@functools.cache
def constants(record: type[Storage], format: Packing | None, **values: object) -> Storage:
    """One object for equal values, since these are compared by identity."""
    return record(**format_fields(format), **values)


def sides(pool: Pool) -> tuple[Tensor, Tensor]:
    """K and V of any cache as kernels address them. Of a packed one, both are its tokens' data."""
    k, format = pool.k, pool.format.packing
    if format is None:
        return as_pages(k), as_pages(pool.v)
    data = k.as_strided((*k.shape[:3], format.data_bytes), (k.stride(0), format.places(k)[0], 0, 1))
    return data, data


@triton.jit
def scales_of(row: tl.tensor, offset: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """From the data of the token at `offset` in its page to its scales."""
    if S.split:
        place = row + (S.page_size - offset.to(tl.int64)) * S.data_bytes + offset.to(tl.int64) * S.scale_bytes
    else:
        place = row + S.code_bytes
    return place.to(tl.pointer_type(tl.float32)) if S.scales == "float32" else place


@triton.jit
def _plain_of(row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The 64 elements in bfloat16 that end a token's data."""
    return (row + (S.data_bytes - 128)).to(tl.pointer_type(tl.bfloat16))


@triton.jit
def _place_of(group: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Among a token's scales."""
    if S.scale_lanes > 1:
        group = group % S.scale_lanes * (S.scale_bytes // S.scale_lanes) + group // S.scale_lanes
    return group


@triton.jit
def _load_scales(scales: tl.tensor, group: tl.tensor, exists: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """As they are stored."""
    if S.scales == "float32":
        stored = tl.load(scales + group, mask=exists, other=0)
    elif group.numel == 8 and S.scale_lanes == 1:  # a word for each group would take four times the shared memory
        words = scales.to(tl.pointer_type(tl.uint32))
        word = tl.where(group < 4, tl.load(words, mask=exists, other=0), tl.load(words + 1, mask=exists, other=0))
        stored = (word >> group % 4 * 8).to(tl.uint8)
    else:
        stored = formats.load_byte(scales, _place_of(group, S), exists)
    return stored


@triton.jit
def _decode_scale(stored: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.scales == "ue8m0":
        scale = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif S.scales == "e4m3":
        scale = formats.decode_fp8(stored, 3, S.native_fp8).to(tl.float32)
    else:
        scale = stored
    return scale


@triton.jit
def load(
    row: tl.tensor,
    offset: tl.tensor,
    readable: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    S: tl.constexpr,
    BY_WORDS: tl.constexpr = False,
) -> tl.tensor:
    """The operand `[keys, WIDTH]`: all of each key's first 512 elements or fewer, or with `FIRST` all the others.

    `row` points to each key's data, and `offset` is its place in its page. A key that is not `readable` is 0.
    `BY_WORDS` leaves e2m1 elements in the order of `decode_fp4_words`.
    """
    if FIRST and S.fp8_rest:
        rest = tl.load(row[:, None] + (S.code_bytes - 64) + tl.arange(0, WIDTH), mask=readable[:, None], other=0)
        block = formats.to_operand(formats.decode_fp8(rest, 3, S.native_fp8).to(tl.float32), DTYPE)
    elif FIRST:
        plain = _plain_of(row, S)[:, None] + tl.arange(0, WIDTH)[None, :]
        block = formats.to_operand(tl.load(plain, mask=readable[:, None], other=0.0), DTYPE)
    else:
        group = tl.arange(0, WIDTH // S.scale_group)[None, :, None]
        data, exists = row[:, None, None], readable[:, None, None]
        is_coded = group < S.coded // S.scale_group
        scale = _decode_scale(_load_scales(scales_of(row, offset, S)[:, None, None], group, exists, S), S)
        if S.codes == "e2m1" and BY_WORDS:
            place = row.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, WIDTH // 8)
            words = tl.load(place, mask=readable[:, None], other=0)
            words = tl.reshape(words, [row.shape[0], WIDTH // S.scale_group, S.scale_group // 8])
            groups = formats.decode_fp4_words(words, scale)
        elif S.codes == "e2m1":
            pairs = tl.load(row[:, None] + tl.arange(0, WIDTH // 2), mask=readable[:, None], other=0)
            pairs = tl.reshape(pairs, [row.shape[0], WIDTH // S.scale_group, S.scale_group // 2])
            groups = formats.decode_fp4(pairs, scale)
        else:
            coded = exists & is_coded if S.coded < WIDTH else exists
            codes = tl.load(data + group * S.scale_group + tl.arange(0, S.scale_group), mask=coded, other=0)
            if S.scales == "ue8m0" and tl.bfloat16 == DTYPE:  # which holds any such scale
                groups = formats.decode_bytes(codes, 3, DTYPE, S.native_fp8)
            else:
                groups = formats.decode_fp8(codes, 3, S.native_fp8).to(tl.float32)
            groups *= scale.to(groups.dtype)
            if S.coded < WIDTH:  # the plain elements take the place of the last group
                plain = tl.load(_plain_of(data, S) + tl.arange(0, S.scale_group), mask=exists, other=0.0)
                groups = tl.where(is_coded, groups, plain.to(groups.dtype))
        block = formats.to_operand(tl.reshape(groups, [row.shape[0], WIDTH]), DTYPE)
    return block


def bind_append(like: AppendCall | RotaryCall, format: Packing) -> Launch[Any]:
    pool, k, _, slots = like if isinstance(like, AppendCall) else like.append
    new_unit, ((token_stride, _),) = outer_strides(k)
    pool_unit, ((page_stride, slot_stride, _),) = outer_strides(sides(pool)[0])
    sizes = slots.stride(0), pool.k.shape[0], token_stride, page_stride, slot_stride
    storage = constants(Storage, format, page_size=pool.k.shape[1], native_fp8=tuning.gpu_of(k.device).arch >= 89)
    fixed = format.key_dim, format.value_dim, format.least_amax, format.least_scale, new_unit, pool_unit, storage
    append, word = Variants(_append_packed, num_warps=2, enable_fp_fusion=False), faults.word_for(k.device)

    def launch(call: AppendCall) -> None:
        pool, k, _, slots = call
        with on_device_of(k):
            append.launch(alignments(k, pool.k), (len(k), 1, 1), k, pool.k, word, slots, *sizes, None, *fixed, None)

    if isinstance(like, AppendCall):
        return launch
    strides, rotating = rotary.bind(like)

    def launch_rotary(call: RotaryCall) -> None:
        (pool, k, _, slots), rotation = call.append, strides.of(call)
        key = alignments(k, pool.k), rotation.alignments()
        with on_device_of(k):
            append.launch(key, (len(k), 1, 1), k, pool.k, word, slots, *sizes, rotation, *fixed, rotating)

    return launch_rotary


@kernel("k", "raw", "cos_sin", "q")
def _append_packed(
    k: tl.tensor,
    raw: tl.tensor,
    fault_word: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    pages: tl.tensor,
    token_stride: tl.tensor,
    page_stride: tl.tensor,
    slot_stride: tl.tensor,
    rotation: tl.tuple,  # this and `R` are `rotary`'s, or None
    KEY_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    LEAST_AMAX: tl.constexpr,
    LEAST_SCALE: tl.constexpr,
    NEW_UNIT: tl.constexpr,
    POOL_UNIT: tl.constexpr,
    S: tl.constexpr,
    R: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slots_stride).to(tl.int64)
    page, offset = slot // S.page_size, slot % S.page_size
    inside = (slot >= 0) & (page < pages)
    report(fault_word, FAULT.SLOTS, token, ~inside & (slot != -1))
    angles = None
    if R is not None:
        angles = rotary.angles_of(rotation, token, slot, fault_word, R)
        rotary.rotate_queries(rotation, token, angles, R)
    if inside:
        source, row = k + token * token_stride * NEW_UNIT, raw + (page * page_stride + offset * slot_stride) * POOL_UNIT
        group = tl.arange(0, WIDTH // S.scale_group)[:, None]
        column = group * S.scale_group + tl.arange(0, S.scale_group)[None, :]
        x = _new_elements(source, column, angles, R)
        stored = _encode_scale(x, LEAST_AMAX, LEAST_SCALE, S)
        tl.store(scales_of(row, offset, S) + _place_of(group, S), tl.where(group < S.coded // S.scale_group, stored, 0))
        x = tl.div_rn(x, tl.broadcast_to(_decode_scale(stored, S), x.shape))
        if S.codes == "e2m1":
            even, odd = tl.split(tl.reshape(formats.encode_fp4(x), [WIDTH // 2, 2]))
            tl.store(row + tl.arange(0, WIDTH // 2), (even | odd << 4).to(tl.uint8))
        else:
            tl.store(row + column, formats.encode_fp8(x, 3), mask=column < S.coded)
        if S.coded < KEY_DIM:
            plain = _new_elements(source, tl.arange(0, 64) + S.coded, angles, R)
            if S.fp8_rest:
                tl.store(row + (S.code_bytes - 64) + tl.arange(0, 64), formats.encode_fp8(plain, 3))
            else:
                tl.store(_plain_of(row, S) + tl.arange(0, 64), formats.to_result(plain, tl.bfloat16))


@triton.jit
def _new_elements(source: tl.tensor, column: tl.tensor, angles: tl.tuple, R: tl.constexpr) -> tl.tensor:
    data = tl.load(source + column)
    if R is not None:
        data = rotary.rotated(data, source, column, column >= 0, angles, R)
    return data.to(tl.float32)


@triton.jit
def _encode_scale(x: tl.tensor, LEAST_AMAX: tl.constexpr, LEAST_SCALE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Of each row of `x`, as it is stored. Integer arithmetic finds the power of two, alike on every GPU."""
    if S.scales == "e4m3":
        stored = formats.encode_block_scale(x, LEAST_AMAX, LEAST_SCALE)
    else:
        amax = tl.maximum(tl.max(tl.where(x == x, tl.abs(x), 0.0), 1, keep_dims=True), LEAST_AMAX)
        most = tl.full(amax.shape, 6.0 if S.codes == "e2m1" else 448.0, tl.float32)
        exponent = (tl.maximum(tl.div_rn(amax, most), LEAST_SCALE).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        stored = exponent.to(tl.uint8) if S.scales == "ue8m0" else (exponent << 23).to(tl.float32, bitcast=True)
        if S.codes == "e2m1":  # no code is NaN, so the scale of a group that holds one is
            stored = tl.where(tl.max((x != x).to(tl.int32), 1, keep_dims=True) > 0, 0xFF, stored).to(tl.uint8)
    return stored
