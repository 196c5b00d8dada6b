"""A row's cache, in its format and its layout."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import pagefold as pf
from pagefold._tools.bench.workload import Workload
from pagefold.engines import _vllm_layouts

_RANDOM_TOKENS = 2039  # a prime, so that neighbouring pages differ


def places(workload: Workload) -> tuple[int, ...]:
    """The axes before the heads."""
    return (workload.pages,) if workload.page_size is None else (workload.pages, workload.page_size)


def uniform(workload: Workload, make: Callable[[tuple[int, ...]], Tensor]) -> pf.Cache:
    """Of the contiguous tensors that `make(shape)` returns."""
    heads, (*pages, slots) = workload.heads, places(workload)

    def side(dim: int) -> Tensor:
        if workload.head_major:
            return make((*pages, heads.kv, slots, dim)).transpose(-3, -2)
        return make((*pages, slots, heads.kv, dim))

    k = side(heads.key_dim)
    return pf.Cache.latent(k.squeeze(-2), heads.value_dim) if workload.latent else pf.Cache(k, side(heads.value_dim))


def quantised(workload: Workload, generator: torch.Generator) -> pf.Cache:
    """Repeats what `append` makes of some random normal tokens. Token scales have the layout of the codes."""
    heads, outer, device = workload.heads, places(workload), generator.device
    assert workload.kv_dtype is not None
    tokens, axis = min(math.prod(outer), _RANDOM_TOKENS), len(outer)
    block = pf.Cache.zeros((tokens, heads.kv, heads.key_dim), workload.kv_dtype, v_dim=heads.value_dim, device=device)
    k, v = (torch.randn((tokens, heads.kv, dim), generator=generator, device=device) for dim in heads[2:])
    pf.append(block, k, v, torch.arange(tokens, device=device))

    def spread(stored: Tensor) -> Tensor:
        whole = repeated(stored, math.prod(outer)).unflatten(0, outer)
        return whole.transpose(axis - 1, axis).contiguous().transpose(axis - 1, axis) if workload.head_major else whole

    cache = mapped(block, spread)
    return in_vllm_pages(workload, cache) if workload.vllm_pages else cache


def in_vllm_pages(workload: Workload, cache: pf.Cache) -> pf.Cache:
    """A copy, in the row's order of heads and tokens."""
    format, dims = str(workload.kv_dtype), workload.heads[2:]
    copy = _vllm_layouts.empty(format, cache.k.shape[:3], dims, cache.k.device, workload.head_major)
    for name in ("k", "v", "k_scale", "v_scale", "k_block_scales", "v_block_scales"):
        if (stored := getattr(cache, name)) is not None:
            getattr(copy, name).copy_(stored)
    return copy


def repeated(block: Tensor, length: int) -> Tensor:
    """Along its first axis."""
    result, whole = block.new_empty((length, *block.shape[1:])), length - length % len(block)
    result[:whole].view(-1, *block.shape).copy_(block)
    result[whole:].copy_(block[: length - whole])
    return result


def mapped(cache: pf.Cache, change: Callable[[Tensor], Tensor]) -> pf.Cache:
    """With `change` of each tensor that has a row for every token. A row's scales for whole heads are all 1."""
    k_scale, v_scale, k_blocks, v_blocks = (
        change(scales) if isinstance(scales, Tensor) else None
        for scales in (cache.k_scale, cache.v_scale, cache.k_block_scales, cache.v_block_scales)
    )
    if k_blocks is None and v_blocks is None:
        return pf.Cache(change(cache.k), change(cache.v), k_scale=k_scale, v_scale=v_scale)
    return pf.Cache.nvfp4(change(cache.k), change(cache.v), k_blocks, v_blocks, k_scale=k_scale, v_scale=v_scale)
