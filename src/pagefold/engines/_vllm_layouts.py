"""How vLLM lays out the formats that have scales beside their tokens. The benchmark uses this without vLLM.

A layer's pages are bytes `[pages, rows, page_size, row_bytes]`. In memory, either middle axis may be the outer one.
With a scale for each token, a row is a KV head's key, its scale, its value, and that one's scale. With NVFP4 the shape
only gives a page's size and order: it holds K's codes, K's scales, V's codes and V's scales, each in that order.
"""

import torch
from torch import Tensor

import pagefold as pf
from pagefold._contract.formats import BY_NAME, NVFP4

# By vLLM's `kv_cache_dtype`.
FORMATS = {"int8_per_token_head": "int8_per_token", "fp8_per_token_head": "fp8_per_token", "nvfp4": "nvfp4"}
_SCALE_BYTES = torch.float32.itemsize


def declines(format: str, dims: tuple[int, int]) -> str | None:
    """Why keys and values of these widths have no layout."""
    step = BY_NAME[format].scale_group or _SCALE_BYTES
    if dims[0] % step or dims[1] % step:
        return f"needs heads that are a multiple of {step} wide, not {dims[0]}/{dims[1]}"
    if format == NVFP4.name and dims[0] != dims[1]:
        return f"needs keys and values of one width, not {dims[0]}/{dims[1]}"
    return None


def rows(format: str, kv_heads: int, dims: tuple[int, int]) -> tuple[int, int]:
    """A token's rows, and the bytes of each."""
    key_bytes, value_bytes = map(BY_NAME[format].head_bytes, dims)
    return (2 * kv_heads, key_bytes) if format == NVFP4.name else (kv_heads, key_bytes + value_bytes)


def empty(
    format: str, shape: tuple[int, ...], dims: tuple[int, int], device: torch.device | str, head_major: bool = False
) -> pf.Cache:
    """Of `(pages, page_size, kv_heads)`, whose values are not set. vLLM's default order is not `head_major`."""
    count, page_size, kv_heads = shape
    height, row_bytes = rows(format, kv_heads, dims)
    pages = torch.empty((count, page_size, height, row_bytes), dtype=torch.uint8, device=device)
    ordered = pages.view(count, height, page_size, row_bytes) if head_major else pages.transpose(1, 2)
    return cache_of(ordered, format, kv_heads, dims)


def cache_of(pages: Tensor, format: str, kv_heads: int, dims: tuple[int, int], **head_scales: Tensor) -> pf.Cache:
    height, row_bytes = rows(format, kv_heads, dims)
    if (pages.shape[1], pages.shape[3], pages.itemsize) != (height, row_bytes, 1):
        raise ValueError(
            f"a layer has {pages.dtype} pages {list(pages.shape)}, where {format} takes bytes "
            f"[pages, {height}, page_size, {row_bytes}]: choose another kv_cache_dtype"
        )
    if format == NVFP4.name:
        k, k_blocks, v, v_blocks = (part.transpose(1, 2) for part in nvfp4_parts(pages))
        e4m3 = torch.float8_e4m3fn
        return pf.Cache.nvfp4(k, v, k_blocks.view(e4m3), v_blocks.view(e4m3), **head_scales)
    codes, floats = (pages.view(dtype).transpose(1, 2) for dtype in (BY_NAME[format].dtype, torch.float32))
    k, v = codes[..., : dims[0]], codes[..., dims[0] + _SCALE_BYTES : -_SCALE_BYTES]
    return pf.Cache(k, v, k_scale=floats[..., dims[0] // _SCALE_BYTES], v_scale=floats[..., -1])


def nvfp4_parts(pages: Tensor) -> list[Tensor]:
    """A page's four parts in turn, as bytes `[pages, kv_heads, page_size, bytes]`."""
    count, height, page_size, row_bytes = pages.shape
    head_major = pages[:1].is_contiguous()
    ordered = pages if head_major else pages.transpose(1, 2)
    if not ordered[:1].is_contiguous():
        raise ValueError(f"nvfp4 pages have strides {pages.stride()}: choose a layout that keeps each in one piece")
    kv_heads, scale_bytes = height // 2, row_bytes // NVFP4.head_bytes(NVFP4.scale_group)
    sizes = [kv_heads * page_size * width for width in (row_bytes - scale_bytes, scale_bytes)]
    parts = ordered.view(count, -1).split(2 * sizes, 1)
    if head_major:
        return [part.unflatten(1, (kv_heads, page_size, -1)) for part in parts]
    return [part.unflatten(1, (page_size, kv_heads, -1)).transpose(1, 2) for part in parts]
