"""Around a forward call: its arguments are checked, its cache is paged, and its step goes to every layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation.continuous_batching import PagedAttentionCache

from pagefold.engines.transformers._continuous import ContinuousStep
from pagefold.engines.transformers._format import format_of, refuse_batching
from pagefold.engines.transformers._models import IMPLEMENTATION, STACK, Stack, decoder_of, is_on
from pagefold.engines.transformers._paging import COPIES, IN_PLACE, may_page, own_keys, paged_step
from pagefold.engines.transformers._step import PagedStep, Step

CACHE_NAMES = ("cache", "past_key_values")  # later versions of transformers use the first, and take both
STEP_KEYWORD = "pagefold_step"  # a decoder passes unknown keywords on to the attention function


def begin_generation(decoder: Any, kwargs: dict[str, Any], copies: int) -> None:
    """Leaves on the cache what only `generate` knows. It is about to repeat each prompt `copies` times."""
    if (cache := own_keys(_cache_in(kwargs))) is not None:
        setattr(cache, COPIES, copies if copies > 1 and _treats_rows_alike(decoder) else 1)
    if STACK in vars(decoder) and getattr(decoder, STACK).indexed and ends_in_padding(kwargs):
        # The next token follows from the padding's logits, and what padding sees is each indexer's own affair.
        if cache is None or any(getattr(layer, "indexed", False) for layer in cache.layers):
            raise ValueError(
                "attention_mask ends in padding, which a model with an indexer can continue only over a new cache: "
                'pad on the left, as with padding_side="left"'
            )
        setattr(cache, IN_PLACE, "the prompt ends in padding")


def ends_in_padding(kwargs: dict[str, Any]) -> bool:
    mask = kwargs.get("attention_mask")
    return isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, -1:].all()


def _treats_rows_alike(decoder: Any) -> bool:
    """Dropout, or a hook that adds noise or steers, may make equal prompts differ."""
    parts = list(decoder.modules())
    hooks = (hook for part in parts for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values()))
    known = all((getattr(hook, "__module__", None) or "").startswith(("pagefold.", "transformers.")) for hook in hooks)
    return known and not any(part.training for part in parts)


def begin_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]] | None:
    """The forward pre-hook of a stack of layers."""
    config, stack = decoder.config, getattr(decoder, STACK)
    if config._attn_implementation != IMPLEMENTATION:
        return None
    if stack.refusal:
        raise ValueError(stack.refusal)
    kwargs = dict(zip(stack.parameters[: len(args)], args, strict=True), **kwargs)
    asked = kwargs.get("output_attentions")
    if config.output_attentions if asked is None else asked:
        raise ValueError('output_attentions=True, but pagefold forms no attention weights: use "eager" attention')
    if unknown := [
        name for name in ("position_bias", "sinks", "indices", "block_indices") if kwargs.get(name) is not None
    ]:
        raise ValueError(f"{unknown[0]} is for a layer to pass to its attention: put the terms in a 4-D attention_mask")

    cache, use_cache = _cache_in(kwargs), kwargs.get("use_cache")
    plain = stack.makes_plain_cache and kwargs.get("encoder_hidden_states") is None  # MusicGen's config does not tell
    if cache is None and plain and (stack.uses_cache(config) if use_cache is None else use_cache):
        cache = DynamicCache(config=config)
    # A compiler can trace a call only if it needs no pages.
    traced = torch.compiler.is_compiling() and not isinstance(cache, PagedAttentionCache) and not format_of(decoder)
    if _tokens_in(kwargs) is None or (traced and (cache is None or not may_page(own_keys(cache)))):
        return (), kwargs | {STEP_KEYWORD: Step()}
    return (), _with_step(decoder, stack, cache, kwargs)


@torch.compiler.disable  # host work, between the graphs of a compiled model
def _with_step(decoder: Any, stack: Stack, cache: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    tokens, format, config = _tokens_in(kwargs), format_of(decoder), decoder.config
    assert tokens is not None
    step: Step
    if isinstance(cache, PagedAttentionCache):
        refuse_batching(decoder)  # its manager may be older than the format
        step, cache = ContinuousStep(tokens.shape[1], cache, kwargs), DynamicCache(config=config)
        step.begin(cache, {index: each for index, each in enumerate(cache.layers) if hasattr(each, "get_mask_sizes")})
    else:
        measuring = type(cache).__name__ == "HookedDummyCache"  # generate_batch's, which notes shapes and holds nothing
        keys, mask = None if measuring else own_keys(cache), kwargs.get("attention_mask")
        paged = paged_step(tokens, mask, keys, format, stack.latents, stack.indexed)
        if isinstance(paged, str) and format:
            format.refuse(paged)
        step = Step() if isinstance(paged, str) else paged
        if config.model_type == "deepseek_v4" and kwargs.get("position_ids") is None and not isinstance(paged, str):
            kwargs["position_ids"] = paged.positions(tokens.device)  # its entries skip padding
    if config.model_type.startswith("gemma") and "logits_to_keep" in stack.parameters:
        # Given an int, its last layers cut queries out of a dense mask. Its head cuts the logits anyway.
        kwargs["logits_to_keep"] = torch.arange(tokens.shape[1], device=tokens.device)
    if cache is not None:
        kwargs = {name: value for name, value in kwargs.items() if name not in CACHE_NAMES}
        kwargs["cache" if "cache" in stack.parameters else "past_key_values"] = cache
    return kwargs | {STEP_KEYWORD: step}


def end_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """The forward hook. After an error there is no `output`, and paged keys stay as they were."""
    if isinstance(step := kwargs.get(STEP_KEYWORD), PagedStep):
        _end(step, output is not None)


@torch.compiler.disable
def _end(step: PagedStep, succeeded: bool) -> None:
    step.end(succeeded)


def place_images(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Gemma 3's forward pre-hook. `generate` cuts `token_type_ids` to the new tokens, but the mask counts them from
    the first cached one. That would put a later turn's image in the wrong place."""
    types, cache = kwargs.get("token_type_ids"), _cache_in(kwargs)
    if types is None or not isinstance(cache, DynamicCache) or not is_on(wrapper):
        return None
    tokens = args[0] if args else _tokens_in(kwargs)
    if tokens is None or types.shape[1] != tokens.shape[1]:
        return None
    return args, kwargs | {"token_type_ids": torch.nn.functional.pad(types, (cache.get_seq_length(), 0))}


def watch_plans(model: Any, watcher: Callable[[Any], object]) -> None:
    """Shows `watcher` the plans of each later forward call of an enabled model."""

    def after_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        for plan in kwargs[STEP_KEYWORD].plans():
            watcher(plan)

    decoder_of(model).register_forward_hook(after_step, with_kwargs=True)


def _tokens_in(kwargs: dict[str, Any]) -> Tensor | None:
    return kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]


def _cache_in(kwargs: dict[str, Any]) -> Any:
    return kwargs.get(CACHE_NAMES[1]) if kwargs.get(CACHE_NAMES[0]) is None else kwargs[CACHE_NAMES[0]]
