"""The kernel behind `append`."""

import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends.interface import Pool
from pagefold._backends.triton import formats
from pagefold._backends.triton.launch import as_pages, kernel, on_device_of, outer_strides, padded

_ELEMENTS = 2048  # of K, and of V, for one program


def append(pool: Pool, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    tokens, heads, key_dim = k.shape
    k_pages, v_pages = as_pages(pool.k), as_pages(pool.v)
    new_unit, (k_strides, v_strides) = outer_strides(k, k if v is None else v)
    pool_unit, (k_pages_strides, v_pages_strides) = outer_strides(k_pages, v_pages)
    value_dim = 0 if v is None else v.shape[2]
    heads_at_once = min(triton.next_power_of_2(heads), _ELEMENTS // padded(max(key_dim, value_dim)))
    with on_device_of(k):
        _append[(tokens, triton.cdiv(heads, heads_at_once))](
            *(slots, slots.stride(0)),
            *k_pages.shape[:3],
            *(k, *k_strides, k_pages, *k_pages_strides),
            *((None, 0) if pool.k_scale is None else (pool.k_scale, pool.k_scale.stride(0))),
            *(v, *v_strides, v_pages, *v_pages_strides),
            *((None, 0) if pool.v_scale is None else (pool.v_scale, pool.v_scale.stride(0))),
            HEADS=heads_at_once,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            FP8=formats.mantissa_bits(pool.k.dtype),
            NEW_UNIT=new_unit,
            POOL_UNIT=pool_unit,
            enable_fp_fusion=False,
        )


@kernel("k", "k_pages", "v", "v_pages")
def _append(
    slots: tl.tensor,
    slots_stride: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    heads: tl.tensor,
    k: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_pages: tl.tensor,
    k_page_stride: tl.tensor,
    k_slot_stride: tl.tensor,
    k_pages_head_stride: tl.tensor,
    k_scales: tl.tensor,
    k_scales_stride: tl.tensor,
    v: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    v_pages: tl.tensor,
    v_page_stride: tl.tensor,
    v_slot_stride: tl.tensor,
    v_pages_head_stride: tl.tensor,
    v_scales: tl.tensor,
    v_scales_stride: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    FP8: tl.constexpr,
    NEW_UNIT: tl.constexpr,
    POOL_UNIT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slots_stride).to(tl.int64)
    page, offset = slot // page_size, slot % page_size
    if (slot >= 0) & (page < pages):  # -1 is padding, and any other bad write is dropped
        head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)
        live = head < heads
        source = k + (token * k_token_stride + head * k_head_stride) * NEW_UNIT
        target = k_pages + (page * k_page_stride + offset * k_slot_stride + head * k_pages_head_stride) * POOL_UNIT
        _copy(source, target, live, k_scales, head * k_scales_stride, KEY_DIM, FP8)
        if v is not None:
            source = v + (token * v_token_stride + head * v_head_stride) * NEW_UNIT
            target = v_pages + (page * v_page_stride + offset * v_slot_stride + head * v_pages_head_stride) * POOL_UNIT
            _copy(source, target, live, v_scales, head * v_scales_stride, VALUE_DIM, FP8)


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    scales: tl.tensor,
    scale_index: tl.tensor,
    DIM: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    mask = live[:, None] & (column < DIM)
    data = tl.load(source[:, None] + column, mask=mask)
    if FP8:
        scale = tl.load(scales + scale_index, mask=live, other=1.0)
        data = formats.encode_fp8(tl.div_rn(data.to(tl.float32), tl.broadcast_to(scale[:, None], data.shape)), FP8)
    tl.store(target[:, None] + column, data, mask=mask)
