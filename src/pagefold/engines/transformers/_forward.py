"""Around a forward call: its arguments are checked, its cache is paged, and its step goes to every layer."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation.continuous_batching import PagedAttentionCache

from pagefold.engines.transformers._continuous import ContinuousStep
from pagefold.engines.transformers._format import Format, format_of, refuse_batching
from pagefold.engines.transformers._layers import State, adopt
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._models import IMPLEMENTATION, check, decoder_of, is_on
from pagefold.engines.transformers._step import PaddedStep, Step, real_tokens

CACHE_NAMES = ("cache", "past_key_values")  # later versions of transformers use the first, and take both
_STEP_KEYWORD = "pagefold_step"  # a decoder passes unknown keywords on to the attention function

_checked: weakref.WeakSet[Any] = weakref.WeakSet()


@torch.compiler.disable  # host work, between the graphs of a compiled model
def begin_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]] | None:
    """The decoder's forward pre-hook."""
    config = decoder.config
    if config._attn_implementation != IMPLEMENTATION:
        return None
    if decoder not in _checked:
        check(decoder)
        _checked.add(decoder)
    names = _parameters(type(decoder).forward)
    kwargs = dict(zip(names[: len(args)], args, strict=True), **kwargs)
    if (tokens := _tokens_in(kwargs)) is None:
        raise ValueError("input_ids and inputs_embeds are both None: pass one of them")
    if kwargs.get("output_attentions", config.output_attentions):
        raise ValueError('output_attentions=True, but pagefold forms no attention weights: use "eager" attention')

    cache, use_cache = _cache_in(kwargs), kwargs.get("use_cache")
    for name in CACHE_NAMES:
        kwargs.pop(name, None)
    if cache is None and (getattr(config, "use_cache", False) if use_cache is None else use_cache):
        cache = DynamicCache(config=config)
    step: Step
    if isinstance(cache, PagedAttentionCache):
        refuse_batching(decoder)  # its manager may be older than the format
        pages, cache = cache, DynamicCache()  # whose layers only label the keys
        step = ContinuousStep(tokens.shape[1], adopt(cache, config), pages, kwargs)
    else:
        measuring = type(cache).__name__ == "HookedDummyCache"  # generate_batch's, which notes shapes and holds nothing
        state = None if cache is None or measuring else adopt(cache, config)
        step = _padded_step(tokens, kwargs.get("attention_mask"), state, format_of(decoder))
        if config.model_type == "deepseek_v4" and kwargs.get("position_ids") is None:  # its entries skip padding
            kwargs["position_ids"] = step.positions(tokens.device)
    if config.model_type.startswith("gemma") and "logits_to_keep" in names:
        # Given an int, its last layers cut queries out of a dense mask. Its head cuts the logits anyway.
        kwargs["logits_to_keep"] = torch.arange(tokens.shape[1], device=tokens.device)
    if step.state:
        step.state.pending = tokens.shape[1]
    return (), kwargs | {"cache" if "cache" in names else "past_key_values": cache, _STEP_KEYWORD: step}


@torch.compiler.disable
def end_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """The decoder's forward hook. After an error there is no `output`, and the cache stays as it was."""
    if step := kwargs.get(_STEP_KEYWORD):
        try:
            if output is not None:
                step.commit()
        finally:
            if step.state:
                step.state.pending, step.state.updated = None, set()


@torch.compiler.disable
def place_images(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Gemma 3's forward pre-hook. `generate` cuts `token_type_ids` to the new tokens, but the mask counts them from
    the first cached one. That would put a later turn's image in the wrong place."""
    types, cache = kwargs.get("token_type_ids"), _cache_in(kwargs)
    if types is None or cache is None or not is_on(wrapper):
        return None
    tokens = args[0] if args else _tokens_in(kwargs)
    if tokens is None or types.shape[1] != tokens.shape[1] or isinstance(cache, PagedAttentionCache):
        return None
    return args, kwargs | {"token_type_ids": torch.nn.functional.pad(types, (cache.get_seq_length(), 0))}


def watch_plans(model: Any, watcher: Callable[[Any], object]) -> None:
    """Shows `watcher` the plans of each later forward call of an enabled model."""

    def after_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        for plan in kwargs[_STEP_KEYWORD].plans.values():
            watcher(plan)

    decoder_of(model).register_forward_hook(after_step, with_kwargs=True)


def _tokens_in(kwargs: dict[str, Any]) -> Tensor | None:
    return kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]


def _cache_in(kwargs: dict[str, Any]) -> Any:
    return next((kwargs[name] for name in CACHE_NAMES if kwargs.get(name) is not None), None)


@functools.cache
def _parameters(forward: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _padded_step(tokens: Tensor, attention_mask: Any, state: State | None, format: Format | None) -> PaddedStep:
    masks = list(attention_mask.values()) if isinstance(attention_mask, dict) else [attention_mask]
    if masks and all(isinstance(mask, LayerMask) for mask in masks):  # a multimodal wrapper has described them
        attention_mask = masks[0].padding
    (rows, columns), cached = tokens.shape[:2], state.columns if state else 0
    if state and state.pending is not None:
        raise ValueError("the cache is in use, or a call on it was interrupted: start a new cache")
    if state and cached and rows != len(state.real):
        raise ValueError(f"the batch has {rows} rows but the cache has {len(state.real)}: start a new cache")
    if state and cached and format != state.format:
        raise ValueError(
            f"the cache was filled with cache_format={state.format!r} but the model has cache_format={format!r}: "
            "start a new cache, or enable the model with the former"
        )
    real = real_tokens(attention_mask, rows, cached + columns)
    if state and cached and not np.array_equal(real[:, :cached], state.real):
        raise ValueError(
            "attention_mask marks other cached tokens as padding than it did when they were cached: "
            "pass the earlier mask with the new columns added, or start a new cache"
        )
    if state and (copies := state.copies) > 1:
        first = np.arange(rows) // copies * copies
        if rows % copies or not (np.array_equal(real, real[first]) and torch.equal(tokens, tokens[first])):
            state.copies = 1
    return PaddedStep(real, columns, state, format)
