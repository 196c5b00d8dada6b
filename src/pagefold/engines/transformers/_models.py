"""Which models can be served, and their parts."""

from typing import Any

import transformers
from transformers import DynamicCache, PreTrainedModel

from pagefold.engines.transformers._deepseek import FORWARDS

IMPLEMENTATION = "pagefold"
_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_VERSIONS = range(17, 28)  # of transformers 5


def is_on(model: Any) -> bool:
    return model.config.get_text_config(decoder=True)._attn_implementation == IMPLEMENTATION


def decoder_of(model: Any) -> Any:
    """The stack of text layers. `base_model` will not do: some heads call past it."""
    text = type(model.config.get_text_config(decoder=True))
    stacks = [part for part in model.modules() if isinstance(part, PreTrainedModel) and type(part.config) is text]
    return stacks[-1] if stacks else model


def forward_for(module: Any) -> Any:
    """What replaces this module's forward call, or None."""
    return FORWARDS.get(f"{type(module).__module__}.{type(module).__name__}")


def check(model: Any) -> None:
    if reason := _unserved(model):
        raise ValueError(f"pagefold cannot serve {type(model).__name__}, which {reason}: keep its own attention")


def _unserved(model: Any) -> str | None:
    decoder = decoder_of(model)
    if model.config.is_encoder_decoder or getattr(decoder.config, "add_cross_attention", False):
        return "is an encoder-decoder or has cross-attention"
    if not (decoder.is_backend_compatible() and decoder._can_set_attn_implementation()):
        return "does not route its attention through transformers' AttentionInterface"
    if any(map(forward_for, decoder.modules())):
        major, minor = map(int, transformers.__version__.split(".")[:2])
        known = major == 5 and minor in _VERSIONS
        return None if known else f"may compute something else in transformers {major}.{minor} than in 5.17 to 5.27"
    kinds = {type(layer).__name__ for layer in DynamicCache(config=decoder.config).layers} - _PLAIN_LAYERS
    if kinds or getattr(decoder, "_is_stateful", False):
        return f"caches more than keys and values ({', '.join(sorted(kinds)) or 'a recurrent state'})"
    return None
