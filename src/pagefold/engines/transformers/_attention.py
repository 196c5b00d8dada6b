"""The attention function that transformers calls in every layer."""

from typing import Any

import torch
from torch import Tensor

import pagefold as pf
from pagefold._torch.private import is_any_autocast_enabled
from pagefold.engines.transformers._dense import attend_in_place
from pagefold.engines.transformers._latents import Latents, absorbed, latents_of, up_projections
from pagefold.engines.transformers._layers import Side, Site
from pagefold.engines.transformers._lazy import made
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._padded import PaddedStep
from pagefold.engines.transformers._step import PagedStep, Step
from pagefold.engines.transformers._terms import Choice, attention, has_sink, mean_where_blind

# Keywords that reach a layer without changing what eager attention computes. The mask states the window, causality and
# where packed sequences end.
_INERT = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "is_causal",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "max_seqlen_k",
        "max_seqlen_q",
        "num_items_in_batch",
        "output_attentions",  # refused at the start of the step if set
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "return_shared_kv_states",
        "seq_idx",
        "shift_labels",
        "sliding_window",
        "token_type_ids",
        "use_cache",
    }
)


def attend(
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    *,
    pagefold_step: Step | None = None,
    pagefold_mask: LayerMask | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Any = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From the new tokens' `[rows, heads, columns, dim]` to `[rows, columns, heads, v_dim]`, and no weights."""
    check_call(module, dropout, others)
    options = {
        "scale": query.shape[3] ** -0.5 if scaling is None else scaling,
        "softcap": softcap,
        "sink_logits": s_aux,
        "sinks": None if sinks is None else sinks[..., 0].transpose(1, 2),
    }
    choice = Choice.of(module, indices, block_indices)
    if attention_mask is None and (attention_mask := pagefold_mask) is None and choice:
        raise ValueError(f"{type(module).__name__} chooses keys but passes no mask: keep the model's own attention")
    if latents := latents_of(key, value):
        key, value = latents.latents, latents.rotated
    step = key.new.step if isinstance(key, Side) else pagefold_step or Step()  # some layers drop keyword arguments
    if isinstance(step, PagedStep):
        out = _attend_to_pages(step, module, query, key, value, latents, attention_mask, position_bias, choice, options)
        if out is not None:
            return out, None

    q, key, value = autocast(query).transpose(1, 2), made(key), made(value)
    causal = getattr(module, "is_causal", False) if others.get("is_causal") is None else others["is_causal"]
    rest = attention_mask, causal, position_bias, choice, options
    if latents and q.shape[1] == 1 and (weights := up_projections(module, q.dtype, q.device)):
        rows = torch.cat([key, value], 3).to(q.dtype)
        return absorbed(q, weights, lambda q: attend_in_place(step, q, rows, key.shape[3], *rest)), None
    if latents:
        key, value = latents.expand(key, value)
    return attend_in_place(step, _last_stride_1(q), key.to(q.dtype), value.to(q.dtype), *rest), None


@torch.compiler.disable  # it keeps its tables on the host
def _attend_to_pages(
    step: PagedStep,
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    latents: Latents | None,
    mask: Any,
    bias: Any,
    choice: Choice | None,
    options: dict[str, Any],
) -> Tensor | None:
    """None if pages cannot serve the layer."""
    new, given = key.new if isinstance(key, Side) else None, (key, value)
    if new is None:  # without a cache, the keys get pages for this layer alone
        layer, site, cache = None, Site(), None
        fits = type(key) is type(value) is Tensor and (key.shape[0], key.shape[2]) == step.shape
    else:
        layer, site, cache = new.layer, new.site, new.cache
        fits = new.dense is None and isinstance(value, Side) and value.new is new and key.number < value.number
        key, value = new.k, new.v
    fits = (
        fits and (query.shape[0], query.shape[2]) == step.shape and isinstance(mask, LayerMask) and not mask.changed()
    )
    kind = None  # of a layer in a usual decode step, where the host's time is all that counts
    plain = cache is None and bias is None and not (latents or choice or has_sink(options))
    if fits and plain and new and type(step) is PaddedStep and step.repeats:
        kind = site, mask, options["scale"], options["softcap"]
        if (out := step.repeat(kind, new, query)) is not None:
            return out
    if not fits or (view := step.view(layer, site, mask, query.device)) is None:
        if new is None and getattr(module, "is_causal", True) and getattr(mask, "causal", True):  # its own tokens'
            step.leave(None, f"{type(module).__name__} has keys or a mask that pages cannot stand for")
        return None

    if step.one_token_a_row:
        q, k, v = query.squeeze(2), key.squeeze(2), value.squeeze(2)
    else:
        q, k, v = (_last_stride_1(step.pack(states.transpose(1, 2))) for states in (query, key, value))
    if is_any_autocast_enabled():
        q, k, v = map(autocast, (q, k, v))
    dtype = q.dtype
    if step.format:
        q, k, v = map(step.format.cast, (q, k, v))
    held = cache or (layer.pools.get(site) if layer else None)
    if held and (held._pool.latent != bool(latents) or not (step.format or held._pool.k.dtype == dtype)):
        return None
    weights = up_projections(module, q.dtype, q.device) if latents else None
    if (latents and not weights) or not q.dtype == k.dtype == v.dtype or (choice and k.shape[1] % choice.ids.shape[2]):
        return None

    cache = cache or step.store(layer, site, *((torch.cat([k, v], -1), k.shape[-1]) if latents else (k, v)))
    if new and new.cache is None:
        new.cache, new.pools = cache, new.layer.pools
    if bias is not None or choice:
        options = options | step.terms(new.first_column if new else 0, bias, choice and choice.for_heads(k.shape[1]))
    if options["sinks"] is not None:
        options = options | {"sinks": step.pack(options["sinks"])}
    if not weights:
        out = attention(q, cache, plan := step.plan(view, q, cache), **options)
        if kind:
            step.remember(kind, q, k, v, cache, plan)  # type: ignore[attr-defined]
    elif sum(option is not None for option in options.values()) == 1:
        out = pf.mla.attention(q, cache, weights, step.plan(view, q, cache, weights), scale=options["scale"])
    else:
        out = absorbed(q, weights, lambda q: attention(q, cache, step.plan(view, q, cache), **options))
    if step.format:
        out = out.to(dtype)
    out = out.unsqueeze(1) if step.one_token_a_row else step.unpack(out)
    if view.blind is None or has_sink(options):
        return out
    key, value = made(given) if new and new.columns > step.shape[1] else (key, value)
    if latents:
        value = latents.expand(key.mean(2, keepdim=True), value.mean(2, keepdim=True))[1]
    return mean_where_blind(out, view.blind, value)


def _last_stride_1(states: Tensor) -> Tensor:
    return states if states.stride(-1) == 1 else states.contiguous()


def autocast(states: Tensor) -> Tensor:
    """Under autocast, norms and rotary embeddings leave some states in float32."""
    kind = states.device.type
    return states.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else states


def check_call(module: Any, dropout: float, others: dict[str, Any]) -> None:
    if dropout:
        raise ValueError(f"dropout={dropout}, but pagefold is for inference: call model.eval()")
    if unknown := [keyword for keyword, value in others.items() if value is not None and keyword not in _INERT]:
        raise ValueError(
            f"{type(module).__name__} passes {', '.join(unknown)} to its attention, which pagefold cannot honour: "
            "leave that out of the call, or keep the model's own attention"
        )
