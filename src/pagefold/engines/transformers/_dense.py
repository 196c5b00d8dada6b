"""Attention over transformers' own `[rows, kv_heads, columns, dim]`, read where they lie.

This serves every cache and mask that pages do not. A compiler can trace it, and a step of one token does not sync.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._lazy import made
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._pages import PAGE_SIZE
from pagefold.engines.transformers._requests import by_column
from pagefold.engines.transformers._step import Step
from pagefold.engines.transformers._terms import ByDistance, Choice, attention, has_sink, mean_where_blind


class _Planned(NamedTuple):
    mask: LayerMask | None
    kind: tuple[Any, ...]
    plans: list[pf.Plan]  # one for all rows, or one for each
    holes: Tensor | None  # additive `[rows, 1, 1, keys]`, for padding that the plans do not hide
    padded: bool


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
    if choice and k.shape[1] % choice.ids.shape[2]:  # a KV head has one list
        k, v = (side.repeat_interleave(q.shape[2] // k.shape[1], 1) for side in (k, v))  # type: ignore[union-attr]
    q, (cache, row_pages) = q.flatten(0, 1), _as_pages(k, v)
    planned, sizes = None, (rows, queries, keys, row_pages)
    if isinstance(mask, LayerMask) and not mask.changed() and mask.shape[2:] == (queries, keys):
        planned = _planned(step, mask, mask.causal, q, cache, sizes)
    planned = planned or _planned(step, None, mask is None and causal and queries > 1, q, cache, sizes)
    assert planned is not None

    hidden = planned.holes if planned.mask is mask else _additive(made(mask)[..., :keys], q.dtype)
    terms: Any = None
    is_causal = hidden is None and mask is not None and mask.causal
    if by_distance := is_causal and isinstance(bias, ByDistance) and not bias.changed():
        terms = bias.terms
    elif bias is not None or hidden is not None:
        terms = hidden if bias is None else made(bias) if hidden is None else made(bias) + hidden
        terms = terms[(None,) * (4 - terms.ndim)].expand(rows, -1, queries, keys)
    blind = queries > 1 and (choice is not None or planned.padded)  # in decode, a mean would read the values again
    blind = blind and not isinstance(v, int) and not has_sink(options)

    def attended(plan: pf.Plan, new: Tensor, part: slice) -> Tensor:
        own = dict(options)
        if terms is not None:
            own["bias"] = pf.Bias(terms[part].transpose(1, 2).flatten(0, 1), "distance" if by_distance else "position")
        if options["sinks"] is not None:
            own["sinks"] = options["sinks"][part].flatten(0, 1)
        if choice:
            own["blocks"] = pf.Blocks(choice.for_heads(k.shape[1]).ids[part].flatten(0, 1), choice.size)
        if not blind:
            return attention(new, cache, plan, **own).unflatten(0, (-1, queries))
        out, lse = (each.unflatten(0, (-1, queries)) for each in attention(new, cache, plan, **own, return_lse=True))
        return mean_where_blind(out, lse.isneginf(), v[part])  # type: ignore[index]

    if len(planned.plans) == 1:
        return attended(planned.plans[0], q, slice(None))
    return torch.cat([attended(planned.plans[row], new, slice(row, row + 1)) for row, new in enumerate(q.chunk(rows))])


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
) -> _Planned | None:
    """Once a step for each kind of layer. None if only a term for each query and key can stand for the mask."""
    kind = (causal, q.dtype, q.device, *sizes, *q.shape[1:], *cache.v.shape[2:])
    for each in step.dense_plans:  # a list, since a compiler would fix the sizes that it hashed
        if each.mask is mask and each.kind == kind:
            return each
    (rows, queries, keys, row_pages), size = sizes, cache.k.shape[1]
    may_sync = queries > 1 and not torch.compiler.is_compiling()  # it pays only where the terms would be many
    plain = mask is None or mask.plain
    if not plain and not (causal and may_sync):
        return None
    numbers = torch.arange(rows + 1, dtype=torch.int32, device=q.device)
    length = keys if not causal else queries if mask is None else mask.lead + queries
    lengths, first_key, holes = torch.zeros_like(numbers[1:]) + _on(length, q.device), None, None
    if mask is not None and mask.seen is not None:
        seen = mask.seen.to(q.device).expand(rows, -1) != 0
        columns = torch.arange(keys, dtype=torch.int32, device=q.device)
        first_key = columns.where(seen, keys).amin(1)
        if not causal:
            lengths = (columns + 1).where(seen, 0).amax(1)
        shown = seen | (columns < first_key[:, None]) | (columns >= lengths[:, None])
        if not may_sync or not shown.all():
            holes = _additive(shown, q.dtype)[:, None, None]
    padded = holes is not None or (first_key is not None and bool(first_key.any()))

    # One row's tokens share its holes. Several rows' need a copy each, which must not outgrow a layer's keys.
    by_row = may_sync and causal and holes is not None and queries > cache.k.shape[2] * cache.k.shape[3]
    if mask is not None and (by_row or not plain):
        if (requests := by_column(mask)) is None:
            return None
        pages = np.arange(rows)[:, None] * row_pages + np.arange(requests.lengths.max() // size + 1)[: keys // size]
        batches = [
            part.batch(pages, q.device) for part in (map(requests.of_row, range(rows)) if by_row else [requests])
        ]
    else:
        table = numbers[:-1, None] * row_pages + torch.arange(keys // size, dtype=torch.int32, device=q.device)
        batches = [pf.Batch(numbers * queries, lengths, table, first_key=first_key)]
    rule, like = pf.Mask(causal) if mask is None else mask.rule(), q[:queries] if by_row else q
    plans = [pf.plan(like, cache, batch, rule, max_query_len=queries, max_seq_len=keys) for batch in batches]
    step.dense_plans.append(planned := _Planned(mask, kind, plans, holes, padded))
    return planned


def _on(number: Any, device: torch.device) -> Any:
    return number.to(device, torch.int32) if isinstance(number, Tensor) else number
