"""The attention function that transformers calls in every layer."""

from typing import Any

import torch
from torch import Tensor, nn

import pagefold as pf
from pagefold._torch.private import is_any_autocast_enabled
from pagefold.engines.transformers._layers import Label, label_of
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._pages import Site
from pagefold.engines.transformers._step import Step

_UNEXPANDED = "_pagefold_unexpanded"

# Keywords that reach a layer without changing what eager attention computes. The mask states the window and causality.
_INERT = frozenset(
    {
        "cache_position",
        "is_causal",
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "output_attentions",  # refused at the start of the step if set
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "sliding_window",
        "token_type_ids",
        "use_cache",
    }
)


@torch.compiler.disable  # it plans, and planning cannot be traced
def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    pagefold_step: Step | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From the new tokens' `[rows, heads, columns, dim]` to `[rows, columns, heads, v_dim]`, and no weights."""
    latent = "expand_kv" in vars(module)
    if latent:
        others |= {"softcap": softcap, "s_aux": s_aux}
    step = check_call(module, pagefold_step, attention_mask, dropout, others)
    label = label_of(key, value) if step.state else Label(Site(), value)
    (rows, columns), q_shape, k_shape, v_shape = step.shape, query.shape, key.shape, value.shape
    fits = rows == q_shape[0] == k_shape[0] == v_shape[0] and columns == q_shape[2] == k_shape[2] == v_shape[2]
    if label is None or not fits or (latent and getattr(key, _UNEXPANDED, None) is not value):
        raise ValueError(
            f"{type(module).__name__} attends to other keys or values than it caches for the input's tokens, which "
            "pagefold cannot follow: keep the model's own attention"
        )

    # A decode step's weights push this code out of the CPU's caches, so each operator saved counts in every layer.
    if step.one_token_a_row:
        q, k, v = query.squeeze(2), key.squeeze(2), value.squeeze(2)
    else:
        q, k, v = (step.pack(states.transpose(1, 2)) for states in (query, key, value))
    if is_any_autocast_enabled():
        q, k, v = map(autocast, (q, k, v))
    dtype = q.dtype
    if step.format:
        q, k, v = map(step.format.cast, (q, k, v))
    site, stored = label.site, (torch.cat([k, v], -1), k.shape[-1]) if latent else (k, v)
    cache = label.cache = label.cache or step.store(site, *stored)
    if latent:
        weights = up_projections(module, k)
        plan = step.plan(site, attention_mask, q, cache, weights)
        out = pf.mla.attention(q, cache, weights, plan, scale=scaling or q.shape[-1] ** -0.5)
    else:
        plan = step.plan(site, attention_mask, q, cache)
        out = pf.attention(q, cache, plan, scale=scaling, softcap=softcap, sink_logits=s_aux)
    if step.format:
        out = out.to(dtype)
    return out.unsqueeze(1) if step.one_token_a_row else step.unpack(out), None


@torch.compiler.disable  # a graph would drop the label
def keep_latents(module: Any, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """Stands for an MLA layer's `expand_kv`, so that `attend` gets these two as the keys and the values."""
    setattr(latents, _UNEXPANDED, rotated)
    return latents, rotated


def up_projections(module: Any, latents: Tensor) -> tuple[Tensor, Tensor]:
    """An MLA layer's, as `mla.attention` takes them."""
    linear, rank = module.kv_b_proj, latents.shape[-1]
    hooked = linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear)
    if type(linear) is nn.Linear and type(linear.weight) is nn.Parameter and linear.bias is None and not hooked:
        weight = linear.weight
    else:  # quantised, adapted or offloaded: its matrix is what it makes of the identity, less what it makes of zero
        images = linear(torch.eye(rank + 1, rank, dtype=latents.dtype, device=latents.device))
        if images[-1].any():
            raise ValueError("kv_b_proj has a bias, which absorbed attention cannot add: keep the model's attention")
        weight = images[:-1].T
    widths = [module.qk_nope_head_dim, module.v_head_dim]
    key_up, value_up = weight.to(latents.dtype).unflatten(0, (-1, sum(widths))).split(widths, 1)
    return key_up, value_up


def autocast(states: Tensor) -> Tensor:
    """Under autocast, norms and rotary embeddings leave some states in float32."""
    kind = states.device.type
    return states.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else states


def check_call(module: Any, step: Any, attention_mask: Any, dropout: float, others: dict[str, Any]) -> Any:
    """Returns the step."""
    name = type(module).__name__
    if step is None:
        raise ValueError(
            f"{name} was not handed pagefold's step: call pagefold.engines.transformers.enable(model), then the "
            "model itself. If its layers drop keyword arguments, keep the model's own attention"
        )
    if not isinstance(attention_mask, LayerMask):
        raise ValueError(f"{name} uses a mask of its own making, or none: keep the model's own attention")
    if dropout:
        raise ValueError(f"dropout={dropout}, but pagefold is for inference: call model.eval()")
    if not _INERT.issuperset(others) and (
        unknown := [keyword for keyword, value in others.items() if value is not None and keyword not in _INERT]
    ):
        raise ValueError(
            f"{name} passes {', '.join(unknown)} to its attention, which pagefold cannot honour: "
            "leave that out of the call, or keep the model's own attention"
        )
    return step
