"""Switching a model over, by `enable` or by `attn_implementation="pagefold"`."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from pagefold.engines.transformers._attention import attend
from pagefold.engines.transformers._continuous import check_options
from pagefold.engines.transformers._format import ATTRIBUTE, Format, refuse_batching
from pagefold.engines.transformers._forward import begin_generation, begin_step, end_step, ends_in_padding, place_images
from pagefold.engines.transformers._latents import keep_latents
from pagefold.engines.transformers._masks import describe_mask
from pagefold.engines.transformers._models import (
    IMPLEMENTATION,
    STACK,
    Stack,
    check,
    check_batching,
    decoder_of,
    expands_latents,
    forward_for,
    inner_models,
    is_on,
    name_of,
)
from pagefold.engines.transformers._pages import PAGE_SIZE
from pagefold.engines.transformers._terms import relative_logits


def enable(
    model: PreTrainedModel, *, cache_format: torch.dtype | str | Sequence[torch.dtype | str] | None = None
) -> None:
    """Puts this model's `generate`, `generate_batch` and forward calls on pagefold, over a paged cache. Inference only.

    Other models are not affected. `model.set_attn_implementation("sdpa")` undoes it.
    What pagefold cannot honour raises `ValueError`: here if it is a property of the model, else at the call.

    Args:
        model: A decoder or an encoder-decoder. An encoder that has a config of its own keeps its attention.
        cache_format: A format of `Cache.zeros`, or None for the model's own dtype. A later call replaces it. Scales of
            heads are 1, and a forward call whose keys or values would saturate raises. Not for latent models or
            `generate_batch`.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}: pass a transformers PreTrainedModel")
    check(model)
    format = None if cache_format is None else _checked_format(model, cache_format)
    if not is_on(model):  # the config names the attention, and models built from one config object share it
        copies: dict[int, Any] = {}
        copy.deepcopy(model.config, copies)
        for module in model.modules():
            if id(config := getattr(module, "config", None)) in copies:
                module.config = copies[id(config)]
    _attach(model)
    setattr(decoder_of(model), ATTRIBUTE, format)


def _checked_format(model: Any, given: Any) -> Format:
    format = Format.of(given)
    stack = Stack.of(decoder_of(model))
    if not stack.takes_step:
        format.refuse(f"the forward call of {type(decoder_of(model)).__name__} takes no further keywords")
    if stack.latents or stack.indexed:
        raise ValueError(
            f"cache_format={format!r}, but {type(model).__name__} caches latents or an indexer's state, which stay "
            "in its own dtype: leave cache_format out"
        )
    for module in decoder_of(model).modules():
        if hasattr(module, "layer_idx") and isinstance(dim := getattr(module, "head_dim", None), int):
            format.check_widths(dim, getattr(module, "v_head_dim", dim))
    return format


def register() -> None:
    """transformers' registries take the two functions. It has none for the rest, so six of its methods are wrapped,
    each of which does for other models just what it did."""
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    _wrap(PreTrainedModel, "post_init", _build)
    _wrap(PreTrainedModel, "set_attn_implementation", _switch)
    _wrap(GenerationMixin, "_prepare_cache_for_generation", _prepare_cache)
    _wrap(GenerationMixin, "_prepare_static_cache", _prepare_static_cache)
    _wrap(ContinuousBatchingManager, "__init__", _start_batching)
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_attention)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _build(original: Any, model: Any) -> None:
    original(model)
    if is_on(model):
        if model.can_generate():  # any other may be an encoder, which its owner will switch back
            check(model)
        _attach(model)


def _switch(original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
    names = attn_implementation.values() if isinstance(attn_implementation, dict) else [attn_implementation]
    if IMPLEMENTATION in names:
        check(model)
    original(model, attn_implementation, *args, **kwargs)
    if isinstance(attn_implementation, str) and attn_implementation != IMPLEMENTATION:
        # transformers misses a copied config, such as T5's decoder's, and those of models that it would not switch.
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and part.config._attn_implementation == IMPLEMENTATION:
                part.config._attn_implementation_internal = part.get_correct_attn_implementation(attn_implementation)
    elif is_on(model):
        _attach(model)


def _prepare_cache(
    original: Any, model: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any
) -> Any:
    result = original(model, generation_config, model_kwargs, *args, **kwargs)
    if is_on(model):
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        begin_generation(decoder_of(model), model_kwargs, copies)
    return result


def _prepare_static_cache(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Kernels read whole pages faster. But padding that sees no key takes a mean over the empty places too."""
    if is_on(model) and "max_cache_len" in kwargs and not ends_in_padding(kwargs.get("model_kwargs", {})):
        kwargs["max_cache_len"] += -kwargs["max_cache_len"] % PAGE_SIZE
    return original(model, *args, **kwargs)


def _start_batching(original: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if is_on(model):
        refuse_batching(decoder_of(model))
        check_batching(model)
    original(manager, model, *args, **kwargs)
    if is_on(manager.model):
        check_options(manager.continuous_batching_config)


def _keep_attention(original: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if not is_on(model):
        original(manager, model, *args, **kwargs)


def _attach(model: Any) -> None:
    decoder = decoder_of(model)
    owners = [part for part in model.modules() if isinstance(part, PreTrainedModel) and decoder in part.modules()]
    stacks, encoders = inner_models(decoder)
    served = {id(getattr(part, "config", None)) for part in (*owners, *decoder.modules())}
    served -= {id(part.config) for part in encoders}
    for part in (*owners, *stacks):
        part.config._attn_implementation_internal = IMPLEMENTATION
    for part in model.modules():  # the name reaches every config, but an encoder with its own is not served
        config = getattr(part, "config", None)
        if id(config) not in served and getattr(config, "_attn_implementation", None) == IMPLEMENTATION:
            own = part.get_correct_attn_implementation(None) if isinstance(part, PreTrainedModel) else "eager"
            config._attn_implementation_internal = own  # type: ignore[union-attr]
    for part in owners:
        placed = place_images in part._forward_pre_hooks.values()
        if part.config.model_type == "gemma3" and decoder in part.children() and not placed:
            part.register_forward_pre_hook(place_images, with_kwargs=True)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.config is decoder.config and decoder_of(part) is part:
            _hook(part)
            if part is not decoder:  # an encoder may attend by itself
                setattr(part, STACK, getattr(part, STACK)._replace(refusal=None))


def _hook(stack: Any) -> None:
    if STACK in vars(stack):
        return
    setattr(stack, STACK, Stack.of(stack))
    if getattr(stack, STACK).takes_step:
        stack.register_forward_pre_hook(begin_step, with_kwargs=True)
        stack.register_forward_hook(end_step, with_kwargs=True, always_call=True)
    for module in stack.modules():
        name = "_old_forward" if hasattr(module, "_old_forward") else "forward"  # accelerate's
        if forward := forward_for(module):
            _override(module, name, forward, module)
        if expands_latents(module):
            _override(module, "expand_kv", keep_latents, module)
        if name_of(getattr(module, "rel_logits_proj", None)) == "InklingRelativeLogits":
            _override(module.rel_logits_proj, name, relative_logits, module)


def _override(module: Any, name: str, method: Any, configured: Any) -> None:
    setattr(module, name, functools.partial(_while_on, method, getattr(module, name), module, configured))


def _while_on(ours: Any, theirs: Any, module: Any, configured: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Ours returns None for a call that it leaves to theirs."""
    result = ours(module, *args, **kwargs) if configured.config._attn_implementation == IMPLEMENTATION else None
    return theirs(*args, **kwargs) if result is None else result
