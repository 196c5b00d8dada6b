"""How much attention each key received."""

from collections.abc import Hashable

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.calls import MassCall
from pagefold._contract.limits import LEAST_BIASED_LSE, MAX_LENGTH
from pagefold._core import validate
from pagefold._core.attention import as_pair, checked_inputs, for_kernels
from pagefold._core.bias import Bias
from pagefold._core.blocks import Blocks
from pagefold._core.cache import Cache
from pagefold._core.memo import bound_once
from pagefold._core.plan import Plan
from pagefold._torch import operator
from pagefold._torch.tracing import traced


def key_mass(
    q: Tensor | tuple[Tensor, Tensor],
    cache: Cache,
    plan: Plan,
    lse: Tensor,
    *,
    width: int,
    scale: float | None = None,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    blocks: Blocks | None = None,
    bias: Bias | None = None,
) -> Tensor:
    """The softmax weights that each key received, summed over its request's new tokens and its group's query heads.

    All arguments but `lse` and `width` are those of the `attention` call whose weights are meant.

    Args:
        lse: That call's. A row in which `bias` has pushed it below -2^17 counts as masked, and adds nothing.
        width: How many of each request's first keys to report.

    Returns:
        float32 `[requests, kv_heads, width]`, with 0 for keys that no token saw, and past a request's last.
    """
    validate.instance("cache", cache, Cache)
    q, q_rope = as_pair(q) if isinstance(q, tuple) else (q, None)
    given = scale, softcap, sink_logits, alibi_slopes
    geometry, scoring, listed, added = checked_inputs(q, q_rope, cache, plan, given, blocks, bias)
    if plan._sharded:
        raise ValueError("plan was made for a shard, whose keys lack their positions: pass a Batch without one")
    validate.tensor("lse", lse, (torch.float32,))
    validate.shape("lse", lse, q.shape[:2], "as attention returned it for this q")
    validate.on_device("lse", lse, q.device, "q")
    validate.no_gradient(lse=lse)
    mass = lse.new_empty((plan._requests, geometry.kv_heads, validate.integer("width", width, 0, MAX_LENGTH)))
    if q_rope is not None:  # `out` keeps autocast away
        q = torch.cat((q, q_rope), 2, out=q.new_empty((*q.shape[:2], geometry.key_dim)))
    is_traced = traced(q, cache._k, cache._v, lse)
    call = MassCall(plan._schedule, q, cache._pool_for(is_traced), scoring, listed, added, lse, mass)
    if is_traced:
        _operator(call)
    else:
        _run(call, ("eager key_mass", *operator.layouts_of(operator.flatten(call))))
    return mass


def _launchable(call: MassCall) -> MassCall:
    scoring, bias = for_kernels(call.scoring, call.bias)
    lse = call.lse if bias.values is None else call.lse.masked_fill(call.lse < LEAST_BIASED_LSE, -torch.inf)
    return call._replace(q=validate.with_unit_stride(call.q), scoring=scoring, bias=bias, lse=lse.contiguous())


def _run(call: MassCall, layouts: Hashable) -> None:
    bound_once(layouts, dispatch.bind, call := _launchable(call))(call)


_operator = operator.define("key_mass", _run)
