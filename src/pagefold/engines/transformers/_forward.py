"""The start of a forward call: its arguments are checked, its cache is paged, and its step goes to every layer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from pagefold import Plan
from pagefold.engines.transformers._layers import adopt, make_room
from pagefold.engines.transformers._step import Step

IMPLEMENTATION = "pagefold"
_STEP_KEYWORD = "pagefold_step"  # a decoder passes unknown keywords on to the attention function


def decoder_of(model: Any) -> Any:
    """The stack of layers. `base_model` will not do: some heads call past it."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)][-1]


@torch.compiler.disable  # host work, between the graphs of a compiled model
def begin_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]] | None:
    """The decoder's forward pre-hook."""
    config = decoder.config
    if config._attn_implementation != IMPLEMENTATION:
        return None
    names = _parameters(type(decoder).forward)
    kwargs = dict(zip(names[: len(args)], args, strict=True), **kwargs)
    tokens = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
    if tokens is None:
        raise ValueError("input_ids and inputs_embeds are both None: pass one of them")
    if kwargs.get("output_attentions", config.output_attentions):
        raise ValueError('output_attentions=True, but pagefold forms no attention weights: use "eager" attention')

    # Later versions of transformers call it `cache`, and take the earlier name too.
    given = [kwargs.pop(name, None) for name in ("cache", "past_key_values")]
    cache = next((cache for cache in given if cache is not None), None)
    use_cache = kwargs.get("use_cache")
    if cache is None and (getattr(config, "use_cache", False) if use_cache is None else use_cache):
        cache = DynamicCache(config=config)
    if cache is not None:
        adopt(cache, config.num_hidden_layers)
    rows, columns = tokens.shape[:2]
    real = _real_tokens(kwargs.get("attention_mask"), rows, 0 if cache is None else cache.get_seq_length(), columns)
    step = Step(real, columns, None if cache is None else make_room(cache, real))
    return (), kwargs | {"cache" if "cache" in names else "past_key_values": cache, _STEP_KEYWORD: step}


def watch_plans(model: Any, watcher: Callable[[Plan], object]) -> None:
    """Shows `watcher` the plans of each later forward call of an enabled model."""

    def after_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        for plan in kwargs[_STEP_KEYWORD].plans.values():
            watcher(plan)

    decoder_of(model).register_forward_hook(after_step, with_kwargs=True)


@functools.cache
def _parameters(forward: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _real_tokens(attention_mask: Any, rows: int, past: int, new: int) -> Tensor:
    """bool `[rows, past + new]` on the host. Fetching it is the one synchronisation of a step."""
    expected = (rows, past + new)
    if attention_mask is None:
        return torch.ones(expected, dtype=torch.bool, device="cpu")
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        kind = (
            f"{attention_mask.ndim}-D tensor" if isinstance(attention_mask, Tensor) else type(attention_mask).__name__
        )
        raise ValueError(
            f"attention_mask is a {kind}, but pagefold takes no custom mask: "
            'pass a 2-D padding mask, or use "sdpa" attention'
        )
    if attention_mask.shape != expected:
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}: "
            f"pass {list(expected)}, a column for each of {past} cached and {new} new tokens"
        )
    return attention_mask.cpu() != 0
