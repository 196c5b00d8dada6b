"""Attention over transformers' own `[rows, kv_heads, columns, dim]`, read where they lie.

This serves every cache and mask that pages do not. A compiler can trace it, and a step of one token does not sync.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._lazy import made
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._pages import PAGE_SIZE
from pagefold.engines.transformers._step import Step
from pagefold.engines.transformers._terms import ByDistance, Choice, attention, has_sink, mean_where_blind


class _Planned(NamedTuple):
    mask: LayerMask | None
    kind: tuple[Any, ...]
    plan: pf.Plan
    holes: Tensor | None  # additive `[rows, 1, 1, keys]`, for padding that the plan does not hide


def attend_in_place(
    step: Step,
    q: Tensor,
    k: Tensor,
    v: Tensor | int,
    mask: Any,
    causal: bool,
    bias: Any,
    choice: Choice | None,
    options: dict[str, Any],
) -> Tensor:
    """`q` is `[rows, queries, heads, dim]`, as is the result. An int is the `v_dim` of latents.

    `causal` counts only without a mask, as in SDPA.
    """
    (rows, queries), keys = q.shape[:2], k.shape[2]
    if isinstance(mask, LayerMask) and mask.shape[3] != keys and mask.hides_nothing():
        mask, causal = None, False  # as eager attention's is, so a step may pass a stand-in for the encoder's states
    described = isinstance(mask, LayerMask) and mask.plain and not mask.changed() and mask.shape[2:] == (queries, keys)
    if choice and k.shape[1] % choice.ids.shape[2]:  # a KV head has one list
        k, v = (side.repeat_interleave(q.shape[2] // k.shape[1], 1) for side in (k, v))  # type: ignore[union-attr]
    q, (cache, row_pages) = q.flatten(0, 1), _as_pages(k, v)
    causal = mask.causal if described else mask is None and causal and queries > 1
    planned = _planned(step, mask if described else None, causal, q, cache, (rows, queries, keys, row_pages))

    hidden = planned.holes if described or mask is None else _additive(made(mask)[..., :keys], q.dtype)
    if isinstance(bias, ByDistance) and not bias.changed() and described and causal and hidden is None:
        options = options | {"bias": pf.Bias(bias.terms.transpose(1, 2).flatten(0, 1), "distance")}
    elif bias is not None or hidden is not None:
        terms: Any = hidden if bias is None else made(bias) if hidden is None else made(bias) + hidden
        terms = terms[(None,) * (4 - terms.ndim)].expand(rows, -1, queries, keys).transpose(1, 2).flatten(0, 1)
        options = options | {"bias": pf.Bias(terms, "position")}
    if options["sinks"] is not None:
        options = options | {"sinks": options["sinks"].flatten(0, 1)}
    if choice:
        options = options | {"blocks": pf.Blocks(choice.for_heads(k.shape[1]).ids.flatten(0, 1), choice.size)}
    padded = choice or (described and mask.seen is not None)
    if queries == 1 or isinstance(v, int) or not padded or has_sink(options):  # a mean would read the values again
        return attention(q, cache, planned.plan, **options).unflatten(0, (rows, queries))
    results = attention(q, cache, planned.plan, **options, return_lse=True)
    out, lse = (each.unflatten(0, (rows, queries)) for each in results)
    return mean_where_blind(out, lse.isneginf(), v)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)
    return mask if mask.dtype in (torch.float32, torch.float16, torch.bfloat16) else mask.float()


def _as_pages(k: Tensor, v: Tensor | int) -> tuple[pf.Cache, int]:
    """Also how many pages apart rows begin. Kernels are compiled for a page size, so a row is not one page."""
    rows, heads, keys, _ = k.shape
    size, sides = 1 if keys % PAGE_SIZE else PAGE_SIZE, [k] if isinstance(v, int) else [k, v]
    apart = keys // size
    if heads == 1 or all(side.transpose(1, 2).is_contiguous() for side in sides):
        sides = [side.transpose(1, 2).contiguous().view(rows * apart, size, heads, -1) for side in sides]
    else:  # only the pages that begin in a row's first head are used
        shape, apart = (((rows - 1) * heads + 1) * apart, size, heads), heads * apart
        dims = [side.shape[3] for side in sides]
        sides = [
            side.contiguous().as_strided((*shape, dim), (size * dim, dim, keys * dim, 1))
            for side, dim in zip(sides, dims, strict=True)
        ]
    return pf.Cache.latent(sides[0].squeeze(2), v) if isinstance(v, int) else pf.Cache(*sides), apart


def _planned(
    step: Step, mask: LayerMask | None, causal: bool, q: Tensor, cache: pf.Cache, sizes: tuple[int, int, int, int]
) -> _Planned:
    """Once a step for each kind of layer. It searches a list, since a compiler would fix the sizes that it hashed."""
    kind = (causal, q.dtype, q.device, *sizes, *q.shape[1:], *cache.v.shape[2:])
    for each in step.dense_plans:
        if each.mask is mask and each.kind == kind:
            return each
    (rows, queries, keys, row_pages), size = sizes, cache.k.shape[1]
    numbers = torch.arange(rows + 1, dtype=torch.int32, device=q.device)
    table = numbers[:-1, None] * row_pages + torch.arange(keys // size, dtype=torch.int32, device=q.device)
    length = keys if not causal else queries if mask is None else mask.lead + queries
    lengths, first_key, holes = torch.zeros_like(numbers[1:]) + _on(length, q.device), None, None
    if mask is not None and mask.seen is not None:
        seen = mask.seen.to(q.device).expand(rows, -1) != 0
        columns = torch.arange(keys, dtype=torch.int32, device=q.device)
        first_key = columns.where(seen, keys).amin(1)
        if not causal:
            lengths = (columns + 1).where(seen, 0).amax(1)
        shown = seen | (columns < first_key[:, None]) | (columns >= lengths[:, None])
        # Asking waits for the device, which pays only where the terms would be many.
        if queries == 1 or torch.compiler.is_compiling() or not shown.all():
            holes = _additive(shown, q.dtype)[:, None, None]
    rule = pf.Mask(causal, None if mask is None else mask.window)
    batch = pf.Batch(numbers * queries, lengths, table, first_key=first_key)
    planned = _Planned(mask, kind, pf.plan(q, cache, batch, rule, max_query_len=queries, max_seq_len=keys), holes)
    step.dense_plans.append(planned)
    return planned


def _on(number: Any, device: torch.device) -> Any:
    return number.to(device, torch.int32) if isinstance(number, Tensor) else number
