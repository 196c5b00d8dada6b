"""Small caches of every format and layout, and the tests' own rotation."""

import torch
from support.cases import Guarded
from support.codings import E4M3, NAMED, mapped, stored_in, vllm_pool
from support.sparse_cases import KEY_DIMS, packed_pages

import pagefold as pf

PAGES, PAGE, KV_HEADS, DIM = 3, 4, 2, 32
VLLM = ["vllm-int8_per_token", "vllm-nvfp4"]
KINDS = ["paged", "ragged", "latent", E4M3, *NAMED, (torch.bfloat16, "nvfp4"), *VLLM, *KEY_DIMS]


def make_cache(kind, device="cpu", dtype=torch.bfloat16, pages=PAGES):
    """A cache, and tensors that hold all its memory and the gaps in it. Those have the same random bytes each time."""
    if kind in KEY_DIMS:
        raw = packed_pages(kind, pages, PAGE, device)
        cache, pools = pf.Cache.packed(raw, kind), [raw._base]
    elif kind in VLLM:
        pool, cut = vllm_pool(kind.removeprefix("vllm-"), pages, PAGE, KV_HEADS, DIM, device)
        cache, pools = cut(pool), [pool]
    elif kind == "latent":
        pool = torch.zeros(pages, PAGE, 43, dtype=dtype, device=device)
        cache, pools = pf.Cache.latent(pool[..., :41], 24), [pool]
    else:
        places = (pages * PAGE,) if kind == "ragged" else (pages, PAGE)
        format = dtype if kind in ("paged", "ragged") else kind
        cache = pf.Cache.zeros((*places, KV_HEADS, DIM), format, v_dim=16, device=device)
        cache = mapped(cache, lambda each: Guarded(each, margin=16).view) if kind == "paged" else cache
        pools = [each if each._base is None else each._base for each in stored_in(cache)]
    generator = torch.Generator().manual_seed(0)
    for pool in pools:
        data = pool.view(torch.uint8)
        data.copy_(torch.randint(256, data.shape, generator=generator))
    return cache, pools


def new_tokens(cache, tokens, dtype=torch.bfloat16):
    k, v = (torch.randn(tokens, cache.k.shape[-2], dim).to(cache.k.device, dtype) for dim in cache._pool.widths())
    return k, None if cache._pool.latent else v


def table(positions, dim):
    angles = torch.arange(positions)[:, None] * 100 ** -(torch.arange(0, dim, 2) / dim)
    return torch.cat([angles.cos(), angles.sin()], 1)


def rotated(x, rotary):
    """With the kernels' roundings, and within those of the reference."""
    cos, sin = rotary.cos_sin[rotary.positions.long(), None].float().chunk(2, 2)
    pairs, result = cos.shape[2], x.clone()
    axis, shape = (3, (pairs, 2)) if rotary.interleaved else (2, (2, pairs))
    part = result[..., -2 * pairs :] if rotary.last else result[..., : 2 * pairs]
    first, second = part.float().unflatten(2, shape).unbind(axis)
    part[:] = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(2)
    exact, limits = pf.reference.rotate(x, rotary), torch.finfo(x.dtype)
    allowed = limits.eps * (exact.abs() + limits.tiny) + 2**-22 * x.abs().amax(2, keepdim=True).double()
    assert ((result - exact).abs() <= allowed).all()
    return result
