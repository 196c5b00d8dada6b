"""The tests' own writer of quantised sides, from each format's definition, and vLLM's layouts of them."""

import math
from typing import NamedTuple

import torch

import pagefold as pf

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PER_TOKEN = {"int8_per_token": (torch.int8, 127), "fp8_per_token": (E4M3, 448), "fp8_e5m2_per_token": (E5M2, 57344)}
NAMED = [*PER_TOKEN, "nvfp4"]


class Side(NamedTuple):
    codes: torch.Tensor
    scale: torch.Tensor | float | None = None
    block_scales: torch.Tensor | None = None

    def stored(self):
        """What `append` writes."""
        per_token = torch.is_tensor(self.scale) and self.scale.ndim > 1
        return [each for each in (self.codes, self.scale if per_token else None, self.block_scales) if each is not None]

    def mapped(self, change):
        """With `change` of each stored tensor, which must keep the number of axes."""
        stored = self.stored()
        return Side(*(change(each) if any(each is other for other in stored) else each for each in self))


def pair_of(format):
    return format if isinstance(format, tuple) else (format, format)


def label(format):
    return "+".join(str(each).removeprefix("torch.") for each in dict.fromkeys(pair_of(format)))


def cache_of(k, v):
    scales = {"k_scale": k.scale, "v_scale": v.scale}
    if k.block_scales is None and v.block_scales is None:
        return pf.Cache(k.codes, v.codes, **scales)
    return pf.Cache.nvfp4(k.codes, v.codes, k.block_scales, v.block_scales, **scales)


def sides_of(cache):
    return Side(cache.k, cache.k_scale, cache.k_block_scales), Side(cache.v, cache.v_scale, cache.v_block_scales)


def stored_in(cache):
    return [tensor for side in sides_of(cache) for tensor in side.stored()]


def mapped(cache, change):
    """A cache of the same format, not a packed one, with `change` of each stored tensor."""
    if cache._pool.latent:
        return pf.Cache.latent(change(cache.k)[..., 0, :], cache.v.shape[-1], kv_scale=cache.k_scale)
    return cache_of(*(side.mapped(change) for side in sides_of(cache)))


def e2m1_pairs(ratio):
    """Saturated and rounded to nearest, with ties to the even code. NaN gives 0."""
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # even codes first, since the first of two equals wins
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[order]
    nibbles = order[(ratio.abs().clamp(max=6)[..., None] - sizes).abs().argmin(-1)] + 8 * ratio.signbit()
    nibbles = nibbles.masked_fill(ratio.isnan(), 0)
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)


def encode(values, coding, head_scale=None):
    """A `Side` of `values [..., kv_heads, dim]`, on the host. Only plain FP8 and NVFP4 take the `head_scale`."""
    x = values.float().cpu()
    if coding in PER_TOKEN:
        dtype, largest = PER_TOKEN[coding]
        scale = (x.abs().nan_to_num(0.0, 0.0).amax(-1) / largest).clamp(min=2**-126)
        ratio = (x * (1 / scale)[..., None]).clamp(-largest, largest)
        if dtype != torch.int8:
            return Side(ratio.to(dtype), scale)
        codes = (ratio + 0.5 * ratio.sign()).nan_to_num(0.0).to(dtype)
        return Side(codes, scale.masked_fill(x.isnan().any(-1), math.nan))
    if coding != "nvfp4" and coding.itemsize > 1:
        return Side(x.to(coding))
    if head_scale is not None:
        x = x / torch.as_tensor(head_scale).cpu().reshape(-1, 1)
    if coding != "nvfp4":
        return Side(x.clamp(-torch.finfo(coding).max, torch.finfo(coding).max).to(coding), head_scale)
    blocks = x.unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1) * (1 / 6)).clamp(2**-9, 448).to(E4M3)
    return Side(e2m1_pairs((blocks / scales.float()[..., None]).flatten(-2)), head_scale, scales)


def quantised_cache(k, v, format, device="cpu", head_scales=(None, None)):
    """Of these values. A token of NaN has NaN in every code and scale that can hold it."""
    sides = (encode(*each) for each in zip((k, v), pair_of(format), head_scales, strict=True))
    return cache_of(*(Side(*(part.to(device) if torch.is_tensor(part) else part for part in side)) for side in sides))


def vllm_rows(pool, dtype):
    """Of uint8 `[pages, kv_heads, page_size, 2 * (dim + 4)]`: each row is K's codes, its scale, and then V's."""
    dim, codes, floats = pool.shape[-1] // 2 - 4, pool.view(dtype).transpose(1, 2), pool.view(torch.float32)
    scales = {"k_scale": floats[..., dim // 4].transpose(1, 2), "v_scale": floats[..., -1].transpose(1, 2)}
    return pf.Cache(codes[..., :dim], codes[..., dim + 4 : -4], **scales)


def vllm_nvfp4(pool, **scales):
    """Of uint8 `[pages, 2 * kv_heads, page_size, dim / 2 + dim / 16]`: in each half of a page, codes precede scales."""
    pages, sides, page_size, _ = pool.shape
    halves, places = pool.view(pages, 2, -1), (sides // 2, page_size, -1)
    first_scale = halves.shape[2] * 8 // 9
    codes, blocks = halves[..., :first_scale], pool.view(E4M3).view(pages, 2, -1)[..., first_scale:]
    parts = [part[:, side].unflatten(1, places).transpose(1, 2) for part in (codes, blocks) for side in (0, 1)]
    return pf.Cache.nvfp4(*parts, **scales)


def vllm_pool(format, pages, page_size, kv_heads, dim, device="cpu"):
    """Bytes of all ones, which are NaN as any scale, and the function that makes a cache of such bytes."""
    shape = (2 * kv_heads, page_size, dim * 9 // 16) if format == "nvfp4" else (kv_heads, page_size, 2 * dim + 8)
    cut = vllm_nvfp4 if format == "nvfp4" else lambda pool: vllm_rows(pool, PER_TOKEN[format][0])
    return torch.full((pages, *shape), 255, dtype=torch.uint8, device=device), cut
