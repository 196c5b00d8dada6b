"""One MLA layer's attention."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pagefold._core import validate
from pagefold._core.cache import Cache
from pagefold._core.plan import Plan as KernelPlan
from pagefold._torch import tracing
from pagefold.mla import _absorbed, _mixed
from pagefold.mla._layer import Weights, layer_of
from pagefold.mla._operands import check_out
from pagefold.mla._plan import Plan, check_layer


def attention(
    q: Tensor,
    cache: Cache,
    weights: Weights,
    plan: Plan,
    *,
    scale: float,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attends from `q` to the keys and values that the cache's latents stand for, without waiting for the device.

    Args:
        q: `[tokens, heads, nope_dim + rope_dim]`, its rotated part last.
        cache: A paged `Cache.latent` of `rank + rope_dim`, the new tokens' included.
        weights: The up-projections of keys, `[heads, nope_dim, rank]`, and of values, `[heads, v_dim, rank]`, with any
            strides: `kv_b_proj.weight.view(heads, -1, rank).split([nope_dim, v_dim], 1)`.
        plan: From `mla.plan`, for these dimensions.
        scale: The model's own: `(nope_dim + rope_dim) ** -0.5`, times any factor of YaRN.
        out: Where to write the result.
        return_lse: Return `(out, lse)`, as `pagefold.attention` does.

    Returns:
        `[tokens, heads, v_dim]` in the dtype of `q`.
    """
    layer = layer_of(q, cache, weights)
    check_layer("plan", plan, layer)
    weights = weights[0], weights[1]  # an operator would take a named tuple for a record
    tokens, (fewest, most) = q.shape[0], plan._rows
    if not fewest <= tokens <= most:
        raise ValueError(f"q has {tokens} rows: pass {fewest} to {most}, or plan with this q")
    inputs = {"q": q, "cache": cache._k, "weights[0]": weights[0], "weights[1]": weights[1]}
    for name, value in inputs.items():
        validate.on_device(name, value, plan._device, "the plan's batch")
    scale, shape = validate.real("scale", scale), (tokens, layer.heads, layer.v_dim)
    validate.flag("return_lse", return_lse)
    if out is not None:
        validate.output(out, shape, q, "q")
    for name in ("q", "weights[0]", "weights[1]"):
        validate.memory(name, inputs[name])
    if not (compiling := is_dynamo_compiling()):
        tracing.refuse_tracers("mla.attention", inputs)
        cache._signature()  # refuses one that was changed in place, or has lost its memory
        if out is not None:
            check_out(out, q, cache._pool, weights)
    validate.no_gradient(**inputs | cache._given, out=out)

    out = q.new_empty(shape) if out is None else out
    if isinstance(plan._step, KernelPlan):
        lse = _absorbed.attend(q, cache, weights, plan._step, scale, out)
    else:
        lse = q.new_empty(shape[:2], dtype=torch.float32)
        if compiling:
            assert plan._key is not None
            _mixed.trace(_mixed.MixedCall(plan._key, q, cache._pool_for(True), weights, scale, out, lse))
        else:
            plan._step.attend(q, cache, weights, scale, out, lse)
    return (out, lse) if return_lse else out
