"""The kernel behind `append`."""

from typing import Any

import triton
import triton.language as tl

from pagefold._backends import faults
from pagefold._backends.triton import codings, packed, rotary, tuning
from pagefold._backends.triton.faults import checked_scales, report
from pagefold._backends.triton.launch import (
    INTERPRETED,
    Variants,
    alignments,
    as_bytes,
    as_pages,
    kernel,
    on_device_of,
    outer_strides,
    padded,
    with_stride,
)
from pagefold._backends.triton.records import FAULT
from pagefold._contract.calls import AppendCall, Launch, RotaryCall

_ELEMENTS = 2048  # of K, and of V, for one program


def bind(like: AppendCall | RotaryCall) -> Launch[Any]:
    pool, k, v, slots = like if isinstance(like, AppendCall) else like.append
    if not slots.numel():
        return lambda _: None
    if pool.format.packing is not None:
        return packed.bind_append(like, pool.format.packing)
    (_, heads, key_dim), value_dim = k.shape, 0 if v is None else v.shape[2]
    k_pages, v_pages = as_pages(pool.k), as_pages(pool.v)
    new_unit, (k_strides, v_strides) = outer_strides(k, k if v is None else v)
    pool_unit, (k_pages_strides, v_pages_strides) = outer_strides(k_pages, v_pages)
    heads_at_once = min(triton.next_power_of_2(heads), _ELEMENTS // padded(max(key_dim, value_dim)))
    numbers = (
        *(slots.stride(0), *k_pages.shape[:3]),
        *(*k_strides, *k_pages_strides, with_stride(pool.k_scale)[1], codings.scale_strides(pool.k_token_scales)),
        *(*v_strides, *v_pages_strides, with_stride(pool.v_scale)[1], codings.scale_strides(pool.v_token_scales)),
    )
    constants = (
        *(heads_at_once, key_dim, value_dim, codings.side(pool.format.k), codings.side(pool.format.v)),
        *(new_unit, pool_unit),
        tuning.gpu_of(k.device).arch >= 90,
    )
    head_groups, word = -(-heads // heads_at_once), faults.word_for(k.device)
    if isinstance(like, RotaryCall):
        return _bind_rotary(like, head_groups, numbers, constants)
    append = _append.bind(k.get_device(), (*numbers, None, *constants, None), enable_fp_fusion=False)

    def launch(call: AppendCall) -> None:
        (k_pages, v_pages, k_scales, v_scales, _, _, k_tokens, v_tokens), k, v, slots = call
        grid = slots.shape[0], head_groups, 1
        append(grid, k, k_pages, v, v_pages, k_scales, v_scales, k_tokens, v_tokens, slots, word)

    return launch


def _bind_rotary(
    like: RotaryCall, head_groups: int, numbers: tuple[Any, ...], constants: tuple[Any, ...]
) -> Launch[RotaryCall]:
    (strides, rotating), word = rotary.bind(like), faults.word_for(like.positions.device)
    append = Variants(_append, enable_fp_fusion=False)

    def launch(call: RotaryCall) -> None:
        (k_pages, v_pages, k_scales, v_scales, _, _, k_tokens, v_tokens), k, v, slots = call.append
        rotation = strides.of(call)
        key = alignments(k, k_pages, k if v is None else v, v_pages), rotation.alignments()
        tensors: Any = k, k_pages, v, v_pages, k_scales, v_scales, k_tokens, v_tokens, slots
        if key not in append or INTERPRETED:  # a loaded kernel takes only their addresses
            tensors = [each if each is None else as_bytes(each) for each in tensors]
        with on_device_of(k):
            grid = slots.shape[0], head_groups, 1
            append.launch(key, grid, *tensors, word, *numbers, rotation, *constants, rotating)

    return launch


@kernel("k", "k_pages", "v", "v_pages", "cos_sin", "q")
def _append(
    k: tl.tensor,
    k_pages: tl.tensor,
    v: tl.tensor,
    v_pages: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    k_token_scales: tl.tensor,
    v_token_scales: tl.tensor,
    slots: tl.tensor,
    fault_word: tl.tensor,
    slots_stride: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    heads: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_page_stride: tl.tensor,
    k_slot_stride: tl.tensor,
    k_pages_head_stride: tl.tensor,
    k_scales_stride: tl.tensor,
    k_token_scales_strides: tl.tuple,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    v_page_stride: tl.tensor,
    v_slot_stride: tl.tensor,
    v_pages_head_stride: tl.tensor,
    v_scales_stride: tl.tensor,
    v_token_scales_strides: tl.tuple,
    rotation: tl.tuple,  # this and `R` are `rotary`'s, or None
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    K: tl.constexpr,  # a `codings.Side`
    V: tl.constexpr,
    NEW_UNIT: tl.constexpr,
    POOL_UNIT: tl.constexpr,
    ADMITS_NEXT: tl.constexpr,
    R: tl.constexpr,
) -> None:
    if ADMITS_NEXT:  # Hopper's attention may start and prefetch now. It waits for this kernel's end before it reads
        tl.extra.cuda.gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slots_stride).to(tl.int64)
    page, offset = slot // page_size, slot % page_size
    report(fault_word, FAULT.SLOTS, token, (slot < -1) | ((slot >= 0) & (page >= pages)))
    angles = None
    if R is not None:
        angles = rotary.angles_of(rotation, token, slot, fault_word, R)
        rotary.rotate_queries(rotation, token, angles, R)
    if (slot >= 0) & (page < pages):
        head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)
        live = head < heads
        k_scale, v_scale = None, None
        if K.head_scale or V.head_scale:
            one = tl.full([HEADS], 1.0, tl.float32)
            k_scale = tl.load(k_scales + head * k_scales_stride, mask=live, other=1.0) if K.head_scale else one
            v_scale = tl.load(v_scales + head * v_scales_stride, mask=live, other=1.0) if V.head_scale else one
            k_scale, v_scale = checked_scales(fault_word, k_scale, v_scale, head, v is None)
        source = k + (token * k_token_stride + head * k_head_stride) * NEW_UNIT
        target = k_pages + (page * k_page_stride + offset * k_slot_stride + head * k_pages_head_stride) * POOL_UNIT
        scales = None if k_token_scales is None else k_token_scales + _at(page, offset, head, k_token_scales_strides)
        codings.store(source, target, scales, live, k_scale, angles, KEY_DIM, K, R)
        if v is not None:
            source = v + (token * v_token_stride + head * v_head_stride) * NEW_UNIT
            target = v_pages + (page * v_page_stride + offset * v_slot_stride + head * v_pages_head_stride) * POOL_UNIT
            place = None if v_token_scales is None else v_token_scales + _at(page, offset, head, v_token_scales_strides)
            codings.store(source, target, place, live, v_scale, None, VALUE_DIM, V, None)


@triton.jit
def _at(page: tl.tensor, offset: tl.tensor, head: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return page * strides[0] + offset * strides[1] + head * strides[2]
