"""One MLA layer's attention."""

from typing import Any

import torch
from torch import Tensor

from pagefold import _eager, _validate
from pagefold._backends import dispatch
from pagefold._cache import Cache
from pagefold._overlap import require_separate
from pagefold.mla import _absorbed
from pagefold.mla._layer import Weights, layer_of
from pagefold.mla._plan import Plan, check_layer


@_eager.outside_graphs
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
    if len(q) not in plan._rows:
        raise ValueError(f"q has {len(q)} rows: pass {plan._rows[0]} to {plan._rows[-1]}, or plan with this q")
    inputs = {"q": q, "cache": cache.k, "weights[0]": weights[0], "weights[1]": weights[1]}
    for name, value in inputs.items():
        _validate.on_device(name, value, plan._device, "the plan's batch")
    scale, shape = _validate.real("scale", scale), (len(q), layer.heads, layer.v_dim)
    _validate.flag("return_lse", return_lse)
    _eager.refuse_tracers("mla.attention", inputs)
    cache._signature()  # refuses one that was changed in place, or has lost its memory
    if out is not None:
        _validate.output(out, shape, q, "q")
        require_separate("out", out, inputs)
    _validate.no_gradient(**inputs | cache._given, out=out)

    out = q.new_empty(shape) if out is None else out
    if plan._expansion is None:
        assert plan._absorbed is not None
        lse = _absorbed.attend(q, cache, weights, plan._absorbed, scale, out)
        return (out, lse) if return_lse else out

    if plan._whole is not None and dispatch.checks_values(q.device):
        dispatch.check_reads(plan._whole._schedule, len(q), cache._pool)
    lse = q.new_empty(shape[:2], dtype=torch.float32)
    plan._expansion.attend(q, cache, weights, scale, out, lse)
    if plan._absorbed is not None and (rows := plan._absorbed_tokens) is not None:
        part = out.new_empty((len(rows), *shape[1:]))
        lse[rows] = _absorbed.attend(q[rows], cache, weights, plan._absorbed, scale, part)
        out[rows] = part
    out[plan._rows[0] :], lse[plan._rows[0] :] = 0, -torch.inf  # padding
    return (out, lse) if return_lse else out
