"""Which models can be served, and switching one over."""

import copy
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from pagefold.engines.transformers._attention import attend
from pagefold.engines.transformers._forward import IMPLEMENTATION, begin_step, decoder_of
from pagefold.engines.transformers._masks import describe_mask


def enable(model: PreTrainedModel) -> None:
    """Puts this model's `generate` and forward calls on pagefold, over a paged cache. Inference only.

    Other models are not affected, and a second call does nothing. `model.set_attn_implementation("sdpa")` undoes it.
    What pagefold cannot honour raises `ValueError`: here if it is a property of the model, else at the call.

    Args:
        model: A decoder-only text model, such as `AutoModelForCausalLM` loads.
    """
    _check(model)
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    decoder = decoder_of(model)
    if begin_step not in decoder._forward_pre_hooks.values():
        decoder.register_forward_pre_hook(begin_step, with_kwargs=True)
    if model.config._attn_implementation != IMPLEMENTATION:
        _unshare_config(model)
        model.set_attn_implementation(IMPLEMENTATION)


def _check(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}: pass a transformers PreTrainedModel")
    if reason := _unserved(model):
        raise ValueError(f"pagefold cannot serve {type(model).__name__}, which {reason}: keep its own attention")


def _unserved(model: Any) -> str | None:
    config = model.config
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "is an encoder-decoder or has cross-attention"
    if config.get_text_config(decoder=True) is not config:
        return "is multimodal"
    if not (model.is_backend_compatible() and model._can_set_attn_implementation()):
        return "does not route its attention through transformers' AttentionInterface"
    kinds = {type(layer) for layer in DynamicCache(config=config).layers} - {DynamicLayer, DynamicSlidingWindowLayer}
    if kinds or getattr(model, "_is_stateful", False):
        names = ", ".join(sorted(kind.__name__ for kind in kinds)) or "a recurrent state"
        return f"caches more than keys and values ({names})"
    return None


def _unshare_config(model: Any) -> None:
    """The config names the attention, and models built from one config object share it."""
    shared, own = model.config, copy.deepcopy(model.config)
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = own
