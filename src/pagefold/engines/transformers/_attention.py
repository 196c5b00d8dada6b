"""The attention function that transformers calls in every layer."""

from typing import Any

import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._layers import layer_of
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._step import Step

# Keywords that reach a layer without changing what eager attention computes. The mask states the window and causality.
_INERT = frozenset(
    {
        "cache_position",
        "is_causal",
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
    module: torch.nn.Module,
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
    step, name = pagefold_step, type(module).__name__
    if step is None:
        raise ValueError(
            f"{name} was not handed pagefold's step: call pagefold.engines.transformers.enable(model), then the "
            "model itself. If its layers drop keyword arguments, keep the model's own attention"
        )
    _check_options(name, attention_mask, dropout, others)
    layer = layer_of(key, value)
    if (step.paged and layer is None) or any((len(x), x.shape[2]) != step.shape for x in (query, key, value)):
        raise ValueError(
            f"{name} attends to other keys or values than it caches for the input's tokens, which pagefold cannot "
            "follow: keep the model's own attention"
        )

    q, k, v = step.pack(query), step.pack(key), step.pack(value)
    if torch.is_autocast_enabled(q.device.type):  # rotary embeddings leave q and k in float32
        q, k, v = (states.to(torch.get_autocast_dtype(q.device.type)) for states in (q, k, v))
    slots = step.indices(q.device).slots
    cache = pf.Cache(k, v) if layer is None or slots is None else layer.store(k, v, slots)
    plan = step.plan(q, cache, attention_mask.window)
    return step.unpack(pf.attention(q, cache, plan, scale=scaling, softcap=softcap, sink_logits=s_aux)), None


def _check_options(name: str, attention_mask: Any, dropout: float, others: dict[str, Any]) -> None:
    if not isinstance(attention_mask, LayerMask):
        raise ValueError(f"{name} uses a mask of its own making, or none: keep the model's own attention")
    if dropout:
        raise ValueError(f"dropout={dropout}, but pagefold is for inference: call model.eval()")
    if unknown := [keyword for keyword, value in others.items() if value is not None and keyword not in _INERT]:
        raise ValueError(
            f"{name} passes {', '.join(unknown)} to its attention, which pagefold cannot honour: "
            "leave that out of the call, or keep the model's own attention"
        )
