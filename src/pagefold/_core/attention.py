"""One layer's attention."""

from collections.abc import Hashable
from typing import Any, Literal, overload

import torch
from torch import Tensor, is_grad_enabled

from pagefold._backends import dispatch
from pagefold._contract.calls import (
    NO_BIAS,
    NO_BLOCKS,
    NUMBERS,
    WEIGHTS,
    AttentionCall,
    KeyBlocks,
    ScoreBias,
    Scoring,
    quick,
)
from pagefold._contract.geometry import Geometry, Pool
from pagefold._contract.schedule import Schedule
from pagefold._core import validate
from pagefold._core.bias import Bias, checked_bias
from pagefold._core.blocks import Blocks, checked_blocks
from pagefold._core.cache import Cache
from pagefold._core.memo import UNREADABLE, bound_once, checked_calls, layout_of
from pagefold._core.plan import Plan, check_geometry, geometry_of
from pagefold._torch import operator
from pagefold._torch.allocate import allocator
from pagefold._torch.gate import admit, mark_written, readmitter
from pagefold._torch.overlap import overlap, reach, require_separate
from pagefold._torch.tracing import traced

_PLAIN = (type(None), float, int)  # not bool, which is refused although True equals 1


@overload
def attention(
    q: Tensor | tuple[Tensor, Tensor],
    cache: Cache,
    plan: Plan,
    *,
    scale: float | None = ...,
    sink_logits: Tensor | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    blocks: Blocks | None = ...,
    bias: Bias | None = ...,
    out: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...


@overload
def attention(
    q: Tensor | tuple[Tensor, Tensor],
    cache: Cache,
    plan: Plan,
    *,
    scale: float | None = ...,
    sink_logits: Tensor | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    blocks: Blocks | None = ...,
    bias: Bias | None = ...,
    out: Tensor | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor | tuple[Tensor, Tensor],
    cache: Cache,
    plan: Plan,
    *,
    scale: float | None = None,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    blocks: Blocks | None = None,
    bias: Bias | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends from `q` to the keys that `plan` makes visible. A row that sees nothing gives 0, with an LSE of -inf.

    A score is `scale * q.k`, then `softcap * tanh(score / softcap)`, then less `slope * |position - key|`, and
    plus its bias.

    Args:
        q: `[tokens, heads, dim]`, with at most as many rows as were planned. Over a latent cache it may be a pair
            `(q_latent, q_rope)`: the first `v_dim` columns and the rest, each with its own strides.
        cache: This layer's keys and values, the new tokens' included.
        plan: From `pagefold.plan`, for this geometry.
        scale: The default is `dim ** -0.5`. A latent cache has none, since its width is not that of the model's heads.
        sink_logits: `[heads]`, one more term in each softmax's denominator, neither scaled nor capped.
        softcap: Bounds the scores.
        alibi_slopes: `[heads]`, or `[tokens, heads]`.
        blocks: Of the keys that the plan shows, the ones that each token sees.
        bias: Terms for the scores.
        out: Where to write the result.
        return_lse: Return `(out, lse)`. The LSE is float32 `[tokens, heads]`, a natural log, without sink logits.

    Returns:
        `[tokens, heads, v_dim]` in the dtype of `q`.
    """
    if type(cache) is not Cache:
        validate.instance("cache", cache, Cache)
    given = scale, softcap, sink_logits, alibi_slopes  # the fields of a `Scoring`, unchecked
    q_rope = None
    if type(q) is not Tensor and isinstance(q, tuple):  # the first is the quicker test
        q, q_rope = as_pair(q)
    if traced(q, cache._k, cache._v, q if out is None else out) or (q_rope is not None and traced(q_rope)):
        call = _checked(q, q_rope, cache, plan, given, out, return_lse, blocks, bias, is_traced=True)
        _operator(call)
    else:
        signature = _signature(q_rope, cache, plan, given, out, return_lse)
        if chooses := blocks is not None or bias is not None:
            signature = _with_choices(signature, blocks, bias)
        bound = checked_calls.get(signature)
        if bound is None or not bound.takes(q, out, q_rope):
            bound = _Bound(_checked(q, q_rope, cache, plan, given, out, return_lse, blocks, bias, is_traced=False), out)
            checked_calls.remember(signature, bound)
        call = bound.call_of(plan._schedule, q, q_rope, cache._pool, given, out)
        if chooses:
            call = _choosing(call, blocks, bias)
        bound.launch(call)
    return (call.out, call.lse) if return_lse else call.out  # type: ignore[return-value]


def as_pair(q: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    if len(q) != 2 or q[1] is None:
        kinds = ", ".join([type(part).__name__ for part in q])
        raise TypeError(f"q is a tuple of ({kinds}): pass one tensor, or the two of (q_latent, q_rope)")
    return q


def _signature(
    q_rope: Tensor | None, cache: Cache, plan: Plan, given: tuple[Any, ...], out: Tensor | None, return_lse: bool
) -> Hashable:
    """All that `_checked` and `_Bound` read, but for the layouts of `q` and `out`, which the latter compares."""
    scale, softcap, sink_logits, alibi_slopes = given
    plain_scale = type(scale) in _PLAIN or isinstance(scale, float)  # as NumPy's float64 is
    if not plain_scale or type(softcap) not in _PLAIN or type(return_lse) is not bool:
        return None
    cache_layout = (cache._watch or cache._new_watch()).signature()
    try:
        return (
            "attention",
            cache_layout,
            plan._signature,
            q_rope is None,
            out is None,
            return_lse,
            sink_logits is None or layout_of(sink_logits),
            alibi_slopes is None or layout_of(alibi_slopes),
            scale,
            softcap,
            is_grad_enabled(),
        )
    except UNREADABLE:
        return None


def _with_choices(signature: Hashable, blocks: Blocks | None, bias: Bias | None) -> Hashable:
    if type(blocks) not in (type(None), Blocks) or type(bias) not in (type(None), Bias):
        return None
    of_blocks = blocks and (layout_of(blocks.ids), blocks.size, blocks.tail)
    return signature and (signature, of_blocks, bias and (layout_of(bias.values), bias.by))


def _choosing(call: AttentionCall, blocks: Blocks | None, bias: Bias | None) -> AttentionCall:
    """Adds those of a call whose layouts have passed the checks."""
    listed, added = blocks._record() if blocks else NO_BLOCKS, bias._record() if bias else NO_BIAS
    for name, tensor in (read := _choices_of(listed, added)).items():
        if tensor is not None:
            admit(name, tensor)
    require_separate("out", call.out, read)
    return quick(AttentionCall, (*call[:-2], listed, _with_unit_stride(added)))


def _checked(
    q: Tensor,
    q_rope: Tensor | None,
    cache: Cache,
    plan: Plan,
    given: tuple[Any, ...],
    out: Tensor | None,
    return_lse: bool,
    blocks: Blocks | None = None,
    bias: Bias | None = None,
    *,
    is_traced: bool,
) -> AttentionCall:
    geometry, scoring, listed, added = checked_inputs(q, q_rope, cache, plan, given, blocks, bias)
    validate.flag("return_lse", return_lse)
    shape = q.shape[0], geometry.heads, geometry.value_dim
    if out is not None:
        validate.output(out, shape, q, "q")
        validate.no_gradient(out=out)
    lse = q.new_empty(shape[:2], dtype=torch.float32) if return_lse else None
    out = q.new_empty(shape) if out is None else out
    return AttentionCall(plan._schedule, q, cache._pool_for(is_traced), scoring, out, lse, q_rope, listed, added)


def checked_inputs(
    q: Tensor,
    q_rope: Tensor | None,
    cache: Cache,
    plan: Plan,
    given: tuple[Any, ...],
    blocks: Blocks | None,
    bias: Bias | None,
) -> tuple[Geometry, Scoring, KeyBlocks, ScoreBias]:
    """All that the scores depend on."""
    geometry = geometry_of(q, cache) if q_rope is None else geometry_of_pair(q, q_rope, cache)
    validate.memory("q", q)
    check_geometry("plan", plan, geometry)
    tokens, device = q.shape[0], plan._device
    if tokens > plan._capacity.tokens:
        raise ValueError(f"q has {tokens} rows but the plan was made for {plan._capacity.tokens}: plan with this q")
    validate.on_device("q", q, device, "the plan's batch")
    validate.on_device("cache", cache._k, device, "the plan's batch")
    scoring = scoring_of(q, cache, *given)
    for name, value in {"alibi_slopes": scoring.alibi_slopes, "blocks": blocks, "bias": bias}.items():
        if value is not None and plan._sharded:
            raise ValueError(
                f"{name} is given but the plan was made for a shard, whose keys lack their positions: "
                "pass a Batch without one"
            )
        if value is not None and plan._cached_drafts:
            raise ValueError(
                f"{name} is given but the plan was made with tree_offsets, whose earlier drafts lack their positions: "
                "pass a Batch without, and feed each tree whole"
            )
    validate.no_gradient(q=q, **_tensors_of(scoring), **cache._given)
    listed = NO_BLOCKS if blocks is None else checked_blocks(blocks, q, geometry)
    return geometry, scoring, listed, NO_BIAS if bias is None else checked_bias(bias, q)


def geometry_of_pair(q: Tensor, q_rope: Tensor, cache: Cache) -> Geometry:
    if not cache._pool.latent:
        raise ValueError("q is a pair but the cache is not latent: pass one tensor, or a Cache.latent")
    key_dim, value_dim = cache._pool.widths()
    validate.layout("q[0]", q, validate.FLOAT_DTYPES, ("tokens", "heads", "v_dim"))
    validate.shape("q[0]", q, (*q.shape[:2], value_dim), "as wide as the cache's values")
    validate.tensor("q[1]", q_rope, (q.dtype,))
    validate.shape("q[1]", q_rope, (*q.shape[:2], key_dim - value_dim), "the rest of the keys' width for each of q[0]")
    validate.on_device("q[1]", q_rope, q.device, "q[0]")
    validate.no_gradient(**{"q[1]": q_rope})
    return geometry_of(q, cache, key_dim - value_dim)


def scoring_of(
    q: Tensor,
    cache: Cache,
    scale: float | None,
    softcap: float | None,
    sink_logits: Tensor | None,
    alibi_slopes: Tensor | None,
) -> Scoring:
    heads, dim = q.shape[1], cache._pool.widths()[0]
    if scale is None and cache._pool.latent:
        raise ValueError(
            f"scale=None with a latent cache, whose width of {dim} is not that of the model's heads: "
            "pass the model's own, such as (qk_nope_head_dim + qk_rope_head_dim) ** -0.5"
        )
    return Scoring(
        dim**-0.5 if scale is None else validate.real("scale", scale),
        None if softcap is None else validate.real("softcap", softcap, positive=True),
        validate.per_head("sink_logits", sink_logits, heads, q.device),
        validate.per_head("alibi_slopes", alibi_slopes, heads, q.device, ("row of q", q.shape[0])),
    )


def _tensors_of(scoring: Any) -> dict[str, Tensor | None]:
    return dict(zip(WEIGHTS, scoring[NUMBERS:], strict=True))


def _choices_of(blocks: KeyBlocks, bias: ScoreBias) -> dict[str, Tensor | None]:
    return {"blocks.ids": blocks.ids, "bias.values": bias.values}


def _with_weights(scoring: Scoring, given: tuple[Any, ...]) -> Scoring:
    """The numbers of the first, and the tensors of the second."""
    return quick(Scoring, (*scoring[:NUMBERS], *map(validate.as_float32, WEIGHTS, given[NUMBERS:])))


def _with_unit_stride(bias: ScoreBias) -> ScoreBias:
    """Axes that were expanded are copied once."""
    if (values := bias.values) is None or values.stride(-1) == 1:
        return bias
    tokens, heads = (None if stride else 1 for stride in values.stride()[:2])
    return bias._replace(values=values[:tokens, :heads].contiguous())


def for_kernels(scoring: Scoring, bias: ScoreBias) -> tuple[Scoring, ScoreBias]:
    """With the dtypes and the strides that back ends read."""
    return _with_weights(scoring, scoring), _with_unit_stride(bias)


def _check_out(call: AttentionCall) -> None:
    _, q, pool, scoring, out, _, q_rope, blocks, bias = call
    read = {"q": q, "q[1]": q_rope, "cache.k": pool.k, "cache.v": pool.v, **pool.scales(), **_tensors_of(scoring)}
    require_separate("out", out, read | _choices_of(blocks, bias))


def _launchable(call: AttentionCall) -> AttentionCall:
    schedule, q, pool, scoring, out, lse, q_rope, blocks, bias = call
    (q, q_rope), (scoring, bias) = with_unit_strides(q, q_rope), for_kernels(scoring, bias)
    call = quick(AttentionCall, (schedule, q, pool, scoring, out, lse, q_rope, blocks, bias))
    _check_out(call)
    return call


def with_unit_strides(q: Tensor, q_rope: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return validate.with_unit_stride(q), None if q_rope is None else validate.with_unit_stride(q_rope)


class _Bound:
    """For eager calls that differ from a checked one only in addresses and values. It keeps none of its tensors."""

    def __init__(self, call: AttentionCall, given_out: Tensor | None) -> None:
        _, q, pool, scoring, out, lse, q_rope, _, _ = call
        self.takes = readmitter(q, given_out, q_rope)  # whether a later call's have these layouts, and their memory
        self.launch = dispatch.bind(_launchable(call))
        self._new_out = allocator(tuple(out.shape), q.dtype, q.device)
        self._new_lse = None if lse is None else allocator(tuple(lse.shape), lse.dtype, q.device)
        self._scoring = Scoring._make(scoring[:NUMBERS] + (None,) * len(WEIGHTS))
        self._has_weights = any(each is not None for each in _tensors_of(scoring).values())
        self._has_small_inputs = self._has_weights or any(each is not None for each in pool.scales().values())
        self._copies_q = q.stride(-1) != 1 or (q_rope is not None and q_rope.stride(-1) != 1)
        self._reaches = reach(out), reach(q), reach(pool.k), reach(pool.v)

    def call_of(
        self,
        schedule: Schedule,
        q: Tensor,
        q_rope: Tensor | None,
        pool: Pool,
        given: tuple[Any, ...],
        out: Tensor | None,
    ) -> AttentionCall:
        scoring = _with_weights(self._scoring, given) if self._has_weights else self._scoring
        if self._copies_q:
            q, q_rope = with_unit_strides(q, q_rope)
        lse = self._new_lse and self._new_lse()
        if out is None:
            return quick(AttentionCall, (schedule, q, pool, scoring, self._new_out(), lse, q_rope, NO_BLOCKS, NO_BIAS))
        call = quick(AttentionCall, (schedule, q, pool, scoring, out, lse, q_rope, NO_BLOCKS, NO_BIAS))
        begin, (out_bytes, q_bytes, k_bytes, v_bytes) = out.data_ptr(), self._reaches
        if (  # the check can fail only where ranges of addresses meet
            -q_bytes < q.data_ptr() - begin < out_bytes
            or -k_bytes < pool.k.data_ptr() - begin < out_bytes
            or -v_bytes < pool.v.data_ptr() - begin < out_bytes
            or (self._has_small_inputs and _meets_small_inputs(out, scoring, pool))
            or (q_rope is not None and overlap(out, q_rope))
        ):
            _check_out(call)
        mark_written((out,))
        return call


class Repeat:
    """An eager call that passed, to be made again over other keys of the same layouts, which have no scales.

    It is for adapters that get new K and V at each layer: making a `Cache` of them takes longer than the call.
    """

    def __init__(self, q: Tensor, cache: Cache, plan: Plan, scale: float, out: Tensor | None, return_lse: bool) -> None:
        self._given, self._schedule, self._format = (scale, None, None, None), plan._schedule, cache._pool.format
        known = checked_calls.get(_signature(None, cache, plan, self._given, out, return_lse))
        self._bound = known or _Bound(
            _checked(q, None, cache, plan, self._given, out, return_lse, is_traced=False), out
        )
        self._takes_keys, self._has_out = readmitter(cache._k, cache._v), out is not None

    def takes(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> bool:
        if self._has_out is (out is None) or traced(q, k, v, q if out is None else out):
            return False
        return self._bound.takes(q, out) and self._takes_keys(k, v)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> Any:
        """Returns what `attention` does."""
        call = self._bound.call_of(self._schedule, q, None, Pool(k, v, None, None, self._format), self._given, out)
        self._bound.launch(call)
        return call.out if call.lse is None else (call.out, call.lse)


def _meets_small_inputs(out: Tensor, scoring: Any, pool: Pool) -> bool:
    for each in (*scoring[NUMBERS:], pool.k_scale, pool.v_scale, pool.k_token_scales, pool.v_token_scales):
        if each is not None and overlap(out, each):
            return True
    return False


def _run(call: AttentionCall, layouts: Hashable) -> None:
    bound_once(layouts, dispatch.bind, call := _launchable(call))(call)


_operator = operator.define("attend", _run)
