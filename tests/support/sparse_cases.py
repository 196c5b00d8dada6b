"""Hostile selections and their earned tolerance."""

import math
from dataclasses import dataclass, field

import torch
from support.cases import FP8, assert_earned, decoded, varied_cache
from support.codings import e2m1_pairs

import pagefold as pf
from pagefold import reference

KEY_DIMS = {
    "fp8_656": 576,
    "fp8_584": 512,
    "fp8_528": 512,
    "fp8_528_interleaved": 512,
    "fp8_528_group128": 512,
    "nvfp4_288": 512,
    "nvfp4_288_interleaved": 512,
    "nvfp4_352": 576,
    "fp8_132": 128,
    "mxfp4_68": 128,
}
LATENT_FORMATS = [format for format, dim in KEY_DIMS.items() if dim >= 512]
FORMATS_OF = {width: [format for format in LATENT_FORMATS if KEY_DIMS[format] == width] for width in (512, 576)}


def packed_pages(format, pages, page_size, device="cpu", gap=64):
    """Bytes of all ones, which are NaN in every format, with `gap` more between pages."""
    width = int(format.split("_")[1])
    pool = torch.full((pages, page_size * width + gap), 255, dtype=torch.uint8, device=device)
    return pool[:, : page_size * width].unflatten(1, (page_size, width))


def quantise(raw, format, values, slots):
    """Writes `values [tokens, dim]` in plain torch, by the formulas of vLLM's writers."""
    page_size, x = raw.shape[1], values.float().cpu()
    float_rows = format in ("fp8_656", "fp8_528_group128")
    interleaved, format = float_rows or format.endswith("_interleaved"), format.removesuffix("_interleaved")
    coded, group = {
        "fp8_656": (512, 128),
        "fp8_584": (448, 64),
        "fp8_528": (512, 32),
        "fp8_528_group128": (512, 128),
        "nvfp4_288": (512, 16),
        "nvfp4_352": (512, 16),
        "fp8_132": (128, 128),
        "mxfp4_68": (128, 32),
    }[format]
    groups, plain = x[:, :coded].unflatten(1, (-1, group)), x[:, coded:].bfloat16().contiguous().view(torch.uint8)
    top = groups.abs().amax(2)
    if format.startswith("nvfp4"):
        stored = (top * (1 / 6)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
        scale = stored.float()
    else:
        least = (top / 448).clamp(min=1e-4) if float_rows else top.clamp(min=1e-4) / 448
        exponent = ((top / 6).clamp(min=2**-126) if format == "mxfp4_68" else least).double().log2().ceil()
        scale = (2**exponent).float()
        stored = scale if float_rows or format == "fp8_132" else (exponent + 127).to(torch.uint8)
    scales, ratio = stored.view(torch.uint8), (groups / scale[..., None]).flatten(1)
    if format.startswith("fp8"):
        codes = ratio.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = e2m1_pairs(ratio)
    if format == "nvfp4_352":
        rest = x[:, coded:].clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        data, scales = torch.cat([codes, rest, scales.view(-1, 8, 4).mT.flatten(1)], 1), scales[:, :0]
    elif interleaved:
        data, scales = torch.cat([codes, scales, plain], 1), scales[:, :0]
    else:
        data, scales = torch.cat([codes, plain], 1), torch.nn.functional.pad(scales, (0, format == "fp8_584"))
    pages = raw.cpu().flatten(1).clone()
    for row, slot in enumerate(slots.tolist()):
        page, offset = divmod(slot, page_size)
        if slot >= 0:
            pages[page, offset * data.shape[1] :][: data.shape[1]] = data[row]
            pages[page, page_size * data.shape[1] + offset * scales.shape[1] :][: scales.shape[1]] = scales[row]
    raw.copy_(pages.view(raw.shape))


def make_cache(kind, slots, generator, device="cpu", *, dims=(512, 512), kv_heads=None, pages=5, page_size=16):
    """Random values at `slots`, and NaN elsewhere. `kind` is a format or a dtype. Without `kv_heads` it is latent."""
    slots = slots[slots >= 0].unique()
    values = torch.randn((len(slots), kv_heads or 1, sum(dims)), generator=generator)
    if kind in KEY_DIMS:
        raw = packed_pages(kind, pages, page_size, device)
        sizes = 2.0 ** torch.randint(-3, 2, (len(slots), dims[0] // 16), generator=generator)  # so that scales differ
        quantise(raw, kind, values[:, 0, : dims[0]] * sizes.repeat_interleave(16, 1), slots)
        return pf.Cache.packed(raw, kind)
    pool = torch.full((pages * (page_size or 1), *values.shape[1:]), math.nan)
    pool[slots] = values
    pool = pool.unflatten(0, (pages, page_size)) if page_size else pool
    if not isinstance(kind, torch.dtype):
        return varied_cache(*pool.split(dims, -1), kind, generator, device)
    k, v = pool.to(kind).to(device).split(dims, -1)
    scale = (0.5 + torch.rand(kv_heads or 1, generator=generator)).to(device) if kind in FP8 else None
    if kv_heads is None:
        return pf.Cache.latent(k[..., 0, :], dims[1], kv_scale=scale)
    return pf.Cache(k, v, k_scale=scale, v_scale=None if scale is None else 0.75)


def make_selection(kind, tokens, width, generator, device="cpu", *, lens=True, index_dtype=torch.int32, **layout):
    """Rows with repeats and with -1 anywhere. Past its length a row holds garbage, and slot 0 is never chosen."""
    capacity = layout.get("pages", 5) * (layout.get("page_size", 16) or 1)
    slots = torch.randint(1, capacity, (tokens, width), generator=generator)
    slots[torch.rand(slots.shape, generator=generator) < 0.2] = -1
    lengths = torch.randint(0, width + 1, (tokens,), generator=generator) if lens else torch.full((tokens,), width)
    lengths[:1] = width
    counted = torch.arange(width) < lengths[:, None]
    cache = make_cache(kind, slots[counted], generator, device, **layout)
    slots = torch.where(counted, slots, torch.tensor([0, -9, 2**31 - 1]).repeat(width)[:width])
    return pf.Selection(cache, slots.to(device, index_dtype), lengths.to(device, index_dtype) if lens else None)


@dataclass
class SparseCase:
    q: torch.Tensor
    selections: list
    options: dict = field(default_factory=dict)

    def run(self, *selections):
        """`(out, lse)`, written over NaN so that an unwritten row shows."""
        width = self.selections[0].cache._pool.widths()[1]
        out = self.q.new_full((*self.q.shape[:2], width), math.nan)
        return pf.sparse_attention(self.q, *(selections or self.selections), out=out, return_lse=True, **self.options)

    def check(self, result=None):
        """As `Case.check`."""
        out, lse = result or self.run()
        exact, exact_lse = reference.sparse_attention(self.q, *self.selections, return_lse=True, **self.options)
        sides = [[side.float() for side in decoded(each.cache)] for each in self.selections]
        absolute = [
            pf.Selection(pf.Cache(k, v.abs()), each.slots, each.lens)
            for each, (k, v) in zip(self.selections, sides, strict=True)
        ]
        magnitude = reference.sparse_attention(self.q.float(), *absolute, **self.options)
        assert_earned(out, lse, exact, exact_lse, magnitude, self.q.dtype)


def make_sparse(kinds, device="cpu", *, tokens=3, heads=16, dtype=torch.bfloat16, sinks=True, seed=0, **layout):
    """One selection for each `(kind, width)`. A kind of None is a cache in the dtype of q."""
    generator = torch.Generator().manual_seed(seed)
    format = next((kind for kind, _ in kinds if kind in KEY_DIMS), None)
    dims = layout.pop("dims", (KEY_DIMS[format], min(KEY_DIMS[format], 512)) if format else (512, 512))
    selections = [
        make_selection(kind or dtype, tokens, width, generator, device, dims=dims, **layout) for kind, width in kinds
    ]
    q = torch.randn((tokens, heads, dims[0]), generator=generator).to(device, dtype)
    sink_logits = (2 * torch.randn(heads, generator=generator)).to(device) if sinks else None
    return SparseCase(q, selections, {"scale": dims[0] ** -0.5, "sink_logits": sink_logits})
