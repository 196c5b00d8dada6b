"""Which models can be served, and their parts."""

import inspect
import sys
from typing import Any, NamedTuple

import transformers
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from pagefold.engines.transformers._sparse import FORWARDS

IMPLEMENTATION = "pagefold"
STACK = "_pagefold_stack"
_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_VERSIONS = range(17, 28)  # of transformers 5


class Stack(NamedTuple):
    """What each call needs to know of a stack of layers."""

    parameters: tuple[str, ...]  # of its forward call
    takes_step: bool  # as a keyword. If not, its cache is never paged
    refusal: str | None
    makes_plain_cache: bool  # if given none. Any other is paged at its second call
    latents: frozenset[int]  # the layers that cache them
    indexed: bool  # whether forward calls of ours keep an indexer's state in pages

    @classmethod
    def of(cls, stack: Any) -> "Stack":
        signature = inspect.signature(type(stack).forward).parameters
        parameters, takes_step = tuple(signature)[1:], any(each.kind is each.VAR_KEYWORD for each in signature.values())
        source = vars(sys.modules[type(stack).__module__]).values()
        classes = [each for each in source if isinstance(each, type) and each.__module__ == type(stack).__module__]
        other_cache = any(issubclass(each, Cache) for each in classes) or _has_cross_attention(stack)
        plain = not other_cache and not {"cache", "past_key_values"}.isdisjoint(parameters)
        latents = frozenset(module.layer_idx for module in stack.modules() if expands_latents(module))
        return cls(parameters, takes_step, _refusal(stack), plain, latents, any(map(forward_for, stack.modules())))

    def uses_cache(self, config: Any) -> bool:
        return getattr(config, "use_cache", False) and getattr(config, "is_decoder", True)


def is_on(model: Any) -> bool:
    return model.config.get_text_config(decoder=True)._attn_implementation == IMPLEMENTATION


def decoder_of(model: Any) -> Any:
    """The stack of text layers. `base_model` will not do: some heads call past it."""
    text = type(model.config.get_text_config(decoder=True))
    stacks = [part for part in model.modules() if isinstance(part, PreTrainedModel) and type(part.config) is text]
    return stacks[-1] if stacks else model


def inner_models(decoder: Any) -> tuple[list[Any], list[Any]]:
    """Of those with another kind of config: the stacks that do all of its attention, as in BLT, and the encoders."""
    inner = [part for part in decoder.modules() if isinstance(part, PreTrainedModel)]
    inner = [part for part in inner if type(part.config) is not type(decoder.config)]
    theirs = {module for part in inner for module in part.modules()}
    attends = any(_uses_interface(module, decoder.config) for module in decoder.modules() if module not in theirs)
    return ([], inner) if attends else (inner, [])


def forward_for(module: Any) -> Any:
    """What replaces this module's forward call, or None. Other versions may compute something else."""
    major, minor = map(int, transformers.__version__.split(".")[:2])
    return FORWARDS.get(name_of(module)) if major == 5 and minor in _VERSIONS else None


def name_of(module: Any) -> str | None:
    """That of its class, if transformers defines it."""
    return type(module).__name__ if type(module).__module__.startswith("transformers.models.") else None


def expands_latents(module: Any) -> bool:
    """Each of transformers' models has its own copy of what it takes from another."""
    own, known = getattr(getattr(type(module), "expand_kv", None), "__code__", None), DeepseekV3Attention.expand_kv
    return own is not None and (own.co_code, own.co_names) == (known.__code__.co_code, known.__code__.co_names)


def check(model: Any) -> None:
    if refusal := _refusal(model):
        raise ValueError(refusal)


def check_batching(model: Any) -> None:
    decoder = decoder_of(model)
    kinds = {type(layer).__name__ for layer in DynamicCache(config=decoder.config).layers} - _PLAIN_LAYERS
    if kinds or getattr(decoder, "_is_stateful", False) or _has_cross_attention(decoder):
        raise ValueError(
            f"{type(model).__name__} caches more than its tokens' keys and values, which alone pagefold reads from "
            "generate_batch's pages: use generate"
        )


def _has_cross_attention(stack: Any) -> bool:
    takes_states = "encoder_hidden_states" in inspect.signature(type(stack).forward).parameters
    return stack.config.is_encoder_decoder or getattr(stack.config, "add_cross_attention", takes_states)


def _uses_interface(module: Any, config: Any) -> bool:
    """An encoder of images within the decoder does not count."""
    own = type(getattr(module, "config", None)) is type(config) or getattr(module, "is_causal", False)
    if not own or isinstance(module, PreTrainedModel):
        return False
    methods = (
        inspect.unwrap(each)
        for base in type(module).__mro__
        for each in vars(base).values()
        if inspect.isfunction(each)
    )
    return any("ALL_ATTENTION_FUNCTIONS" in each.__code__.co_names for each in methods)


def _refusal(model: Any) -> str | None:
    decoder = decoder_of(model)
    if any(_uses_interface(module, decoder.config) for module in decoder.modules()):
        return None
    return (
        f"pagefold cannot serve {type(model).__name__}, which does not route its attention through transformers' "
        "AttentionInterface: keep its own attention"
    )
