"""Attention over keys that are chosen token by token."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from pagefold._backends.choice import forced_choice
from pagefold._contract.calls import Source, SparseCall
from pagefold._contract.geometry import Geometry, Pool
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import sparse_run, validate
from pagefold._core.attention import as_pair, geometry_of_pair
from pagefold._core.cache import Cache
from pagefold._core.memo import UNREADABLE, checked_calls, layout_of
from pagefold._core.plan import Plan, check_geometry, geometry_of
from pagefold._core.selection import Selection
from pagefold._torch.gate import admit
from pagefold._torch.tracing import traced

Keys = Selection | tuple[Cache, Plan]


class Options(NamedTuple):
    scale: float
    sink_logits: Tensor | None
    out: Tensor | None
    return_lse: bool
    return_max_logits: bool = False  # each row's largest score
    lenient: bool = False  # see `Source`
    invariant: bool = False  # see `SparseCall`


@overload
def sparse_attention(
    q: Tensor | tuple[Tensor, Tensor],
    *selections: Keys,
    scale: float,
    sink_logits: Tensor | None = ...,
    out: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...


@overload
def sparse_attention(
    q: Tensor | tuple[Tensor, Tensor],
    *selections: Keys,
    scale: float,
    sink_logits: Tensor | None = ...,
    out: Tensor | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def sparse_attention(
    q: Tensor | tuple[Tensor, Tensor],
    *selections: Keys,
    scale: float,
    sink_logits: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """One softmax over the keys of all selections, read in place. A row with none gives 0, with an LSE of -inf.

    Args:
        q: `[tokens, heads, dim]`. Over latent caches it may be a pair `(q_latent, q_rope)`, as in `attention`.
        selections: One or more, each a `Selection` with a row for each token, or a `(cache, plan)` pair, which
            stands for the keys that the plan makes visible. Their caches agree in KV heads and widths, and may differ
            in format and page size.
        scale: A score is `scale * q.k`.
        sink_logits: `[heads]`, one more term in each softmax's denominator, not scaled.
        out: Where to write the result.
        return_lse: Return `(out, lse)`. The LSE is float32 `[tokens, heads]`, a natural log, without sink logits.

    Returns:
        `[tokens, heads, v_dim]` in the dtype of `q`.
    """
    call = attend(q, selections, Options(scale, sink_logits, out, return_lse))
    return call.out if call.lse is None else (call.out, call.lse)


def attend(q: Tensor | tuple[Tensor, Tensor], selections: Sequence[Keys], options: Options) -> SparseCall:
    """Returns the record, which holds the results."""
    caches = [_cache_of(index, selection) for index, selection in enumerate(selections)]
    q, q_rope = as_pair(q) if isinstance(q, tuple) else (q, None)
    out = options.out
    if traced(q, q if q_rope is None else q_rope, q if out is None else out, *(cache._k for cache in caches)):
        call = checked(q, selections, options, q_rope, is_traced=True)
        sparse_run.trace(call)
        return call
    signature = _signature(q, q_rope, selections, options)
    bound = checked_calls.get(signature)
    if bound is None:
        checked_calls.remember(signature, bound := sparse_run.Bound(checked(q, selections, options, q_rope)))
    admit("q", q)
    if q_rope is not None:
        admit("q[1]", q_rope)
    if out is not None:
        admit("out", out)
    sources = []
    for selection, cache in zip(selections, caches, strict=True):
        if isinstance(selection, Selection):
            admit("slots", selection.slots)
            if selection.lens is not None:
                admit("lens", selection.lens)
        sources.append(_source_of(selection, cache._pool, options.lenient))
    return bound.run(q, q_rope, sources, options.sink_logits, out)


def _cache_of(index: int, selection: Any) -> Cache:
    if isinstance(selection, Selection):
        return selection.cache
    if not isinstance(selection, (tuple, list)) or len(selection) != 2:
        raise TypeError(
            f"selections[{index}] is a {type(selection).__name__}: pass a pagefold.Selection or a (cache, plan) pair"
        )
    validate.instance(f"selections[{index}][0]", selection[0], Cache)
    validate.instance(f"selections[{index}][1]", selection[1], Plan)
    return selection[0]


def _source_of(selection: Keys, pool: Pool, lenient: bool) -> Source:
    if not isinstance(selection, Selection):
        return Source(pool, selection[1]._schedule)
    slots = selection.slots
    return Source(pool, slots[:, 0] if slots.ndim == 3 else slots, selection.lens, lenient)


def _signature(q: Tensor, q_rope: Tensor | None, selections: Sequence[Keys], options: Options) -> Hashable:
    """All that `checked` and `Bound` read."""
    scale, sink_logits, out, return_lse, *private = options
    if not (isinstance(scale, float) or type(scale) is int) or type(return_lse) is not bool:
        return None
    try:
        keys = [
            (each.cache._signature(), layout_of(each.slots), each.lens is None or layout_of(each.lens))
            if isinstance(each, Selection)
            else (each[0]._signature(), each[1]._signature)
            for each in selections
        ]
        queries = layout_of(q), q_rope is None or layout_of(q_rope)
        tensors = queries, out is None or layout_of(out), sink_logits is None or layout_of(sink_logits)
    except UNREADABLE:
        return None
    return "sparse_attention", *keys, tensors, scale, return_lse, *private, torch.is_grad_enabled(), forced_choice()


def checked(
    q: Tensor, selections: Sequence[Keys], options: Options, q_rope: Tensor | None = None, is_traced: bool = False
) -> SparseCall:
    """Whatever this reads belongs in `_signature`."""
    if not selections:
        raise ValueError("selections is empty: pass at least one Selection or (cache, plan) pair after q")
    caches = [_cache_of(index, selection) for index, selection in enumerate(selections)]
    sizes = [(cache._k.shape[-2], *cache._pool.widths()) for cache in caches]
    for index, size in enumerate(sizes):
        if size != sizes[0]:
            raise ValueError(
                f"selections[{index}] has (KV heads, key width, value width) {size} but selections[0] has "
                f"{sizes[0]}: one softmax takes caches that agree in these"
            )
    for index, (selection, cache) in enumerate(zip(selections, caches, strict=True)):
        geometry = geometry_of(q, cache) if q_rope is None else geometry_of_pair(q, q_rope, cache)
        _check_selection(f"selections[{index}]", selection, q, geometry)
        validate.on_device(f"the cache of selections[{index}]", cache._k, q.device, "q")
        validate.no_gradient(**cache._given)
    validate.memory("q", q)
    shape = (q.shape[0], q.shape[1], sizes[0][2])
    validate.flag("return_lse", options.return_lse)
    sinks = validate.per_head("sink_logits", options.sink_logits, shape[1], q.device)
    if options.out is not None:
        validate.output(options.out, shape, q, "q")
    validate.no_gradient(q=q, sink_logits=options.sink_logits, out=options.out)
    return SparseCall(
        q,
        [_source_of(each, caches[i]._pool_for(is_traced), options.lenient) for i, each in enumerate(selections)],
        validate.real("scale", options.scale),
        sinks,
        q.new_empty(shape) if options.out is None else options.out,
        q.new_empty(shape[:2], dtype=torch.float32) if options.return_lse else None,
        q.new_empty(shape[:2], dtype=torch.float32) if options.return_max_logits else None,
        q_rope,
        options.invariant,
    )


def _check_selection(name: str, selection: Keys, q: Tensor, geometry: Geometry) -> None:
    tokens = q.shape[0]
    if tokens > MAX_LENGTH:
        raise ValueError(f"q has {tokens} rows: pass at most {MAX_LENGTH} at a time")
    if isinstance(selection, Selection):
        selection.__post_init__()  # its tensors may have been resized since
        if selection.slots.shape[0] != tokens:
            raise ValueError(f"{name} has {selection.slots.shape[0]} rows but q has {tokens}: pass one for each token")
        return
    plan = selection[1]
    check_geometry(f"the plan of {name}", plan, geometry)
    if plan._schedule.invariant:
        raise ValueError(f"the plan of {name} has invariant=True, which sparse attention lacks: plan without it")
    if tokens > plan._capacity.tokens:
        raise ValueError(f"q has {tokens} rows but {name} was planned for {plan._capacity.tokens}: plan with this q")
    validate.on_device("q", q, plan._device, f"the plan of {name}")
