"""One layer's attention."""

from collections.abc import Hashable
from typing import Literal, overload

import torch
from torch import Tensor, is_grad_enabled

from pagefold import _ops, _validate
from pagefold._backends.interface import Scoring
from pagefold._cache import Cache
from pagefold._memo import UNREADABLE, Memo, layout_of
from pagefold._plan import Plan, check_geometry, geometry_of

_PLAIN = (type(None), float, int)  # not bool, which is refused although True equals 1

_known_calls: Memo[_ops.BoundAttention] = Memo()


@overload
def attention(
    q: Tensor,
    cache: Cache,
    plan: Plan,
    *,
    scale: float | None = ...,
    sink_logits: Tensor | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    out: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    cache: Cache,
    plan: Plan,
    *,
    scale: float | None = ...,
    sink_logits: Tensor | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    out: Tensor | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    cache: Cache,
    plan: Plan,
    *,
    scale: float | None = None,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends from `q` to the keys that `plan` makes visible. A row that sees nothing gives 0, with an LSE of -inf.

    A score is `scale * q.k`, then `softcap * tanh(score / softcap)`, then less `slope * |position - key|`.

    Args:
        q: `[tokens, heads, dim]`, with at most as many rows as were planned.
        cache: This layer's keys and values, the new tokens' included.
        plan: From `pagefold.plan`, for this geometry.
        scale: The default is `dim ** -0.5`. A latent cache has none, since its width is not that of the model's heads.
        sink_logits: `[heads]`, one more term in each softmax's denominator, neither scaled nor capped.
        softcap: Bounds the scores.
        alibi_slopes: `[heads]`.
        out: Where to write the result.
        return_lse: Return `(out, lse)`. The LSE is float32 `[tokens, heads]`, a natural log, without sink logits.

    Returns:
        `[tokens, heads, v_dim]` in the dtype of `q`.
    """
    if type(cache) is not Cache:
        _validate.instance("cache", cache, Cache)
    if _ops.traced(q, cache._k, cache._v, q if out is None else out):
        shape, scoring = _check(q, cache, plan, scale, sink_logits, softcap, alibi_slopes, out, return_lse)
        result = q.new_empty(shape) if out is None else out
        lse = q.new_empty(shape[:2], dtype=torch.float32) if return_lse else None
        _ops.trace_attend(plan._schedule, _validate.with_unit_stride(q), cache, scoring, result, lse)
        return result if lse is None else (result, lse)

    signature = _signature(cache, plan, scale, sink_logits, softcap, alibi_slopes, out, return_lse)
    call = _known_calls.get(signature)
    if call is None or not call.takes(q, out):
        shape, scoring = _check(q, cache, plan, scale, sink_logits, softcap, alibi_slopes, out, return_lse)
        call = _ops.BoundAttention(plan._schedule, q, cache._pool, scoring, shape, out)
        _known_calls.remember(signature, call)
    return call.run(plan._schedule, q, cache._pool, sink_logits, alibi_slopes, out, return_lse)


def _signature(
    cache: Cache,
    plan: Plan,
    scale: float | None,
    sink_logits: Tensor | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None,
    return_lse: bool,
) -> Hashable:
    """All that `_check` and `BoundAttention` read, but for the layouts of `q` and `out`, which that compares."""
    plain_scale = type(scale) in _PLAIN or isinstance(scale, float)  # as NumPy's float64 is
    if not plain_scale or type(softcap) not in _PLAIN or type(return_lse) is not bool:
        return None
    cache_layout = (cache._watch or cache._new_watch()).signature()
    try:
        return (
            cache_layout,
            plan._signature,
            out is None,
            sink_logits is None or layout_of(sink_logits),
            alibi_slopes is None or layout_of(alibi_slopes),
            scale,
            softcap,
            is_grad_enabled(),
        )
    except UNREADABLE:
        return None


def _check(
    q: Tensor,
    cache: Cache,
    plan: Plan,
    scale: float | None,
    sink_logits: Tensor | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None,
    return_lse: bool,
) -> tuple[tuple[int, int, int], Scoring]:
    """The result's shape and the scoring. Whatever this reads is compared before a call is repeated."""
    geometry = geometry_of(q, cache)
    _validate.memory("q", q)
    check_geometry("plan", plan, geometry)
    tokens, device = q.shape[0], plan._device
    if tokens > plan._capacity.tokens:
        raise ValueError(f"q has {tokens} rows but the plan was made for {plan._capacity.tokens}: plan with this q")
    _validate.on_device("q", q, device, "the plan's batch")
    _validate.on_device("cache", cache._k, device, "the plan's batch")
    _validate.flag("return_lse", return_lse)
    if alibi_slopes is not None and plan._sharded:
        raise ValueError("alibi_slopes is given but the plan was made for a shard: ALiBi needs a Batch without one")
    scoring = scoring_of(q, cache, scale, sink_logits, softcap, alibi_slopes)
    shape = (tokens, geometry.heads, geometry.value_dim)
    if out is not None:
        _validate.output(out, shape, q, "q")
    _validate.no_gradient(q=q, sink_logits=sink_logits, alibi_slopes=alibi_slopes, out=out, **cache._given)
    return shape, scoring


def scoring_of(
    q: Tensor,
    cache: Cache,
    scale: float | None,
    sink_logits: Tensor | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
) -> Scoring:
    _, heads, dim = q.shape
    if scale is None and cache._pool.latent:
        raise ValueError(
            f"scale=None with a latent cache, whose width of {dim} is not that of the model's heads: "
            "pass the model's own, such as (qk_nope_head_dim + qk_rope_head_dim) ** -0.5"
        )
    return Scoring(
        dim**-0.5 if scale is None else _validate.real("scale", scale),
        None if softcap is None else _validate.real("softcap", softcap, positive=True),
        _validate.per_head("sink_logits", sink_logits, heads, q.device),
        _validate.per_head("alibi_slopes", alibi_slopes, heads, q.device),
    )
