"""A model's kinds of attention layer, from its Hugging Face configuration."""

import importlib.util
import json
from pathlib import Path
from typing import Any, NamedTuple

from pagefold._tools.bench.results import one_line
from pagefold._tools.bench.workload import Heads

_WITHOUT_ATTENTION = ("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe")
_FULL = ("full_attention", "attention", "hybrid", "global")
_WINDOWED = ("sliding_attention", "hybrid_sliding", "local")
_LISTS_OF_TYPES = ("layer_types", "layers_block_type", "attention_layers")
_BY_HAND = "write its shapes in a workload file, for --file"


class Layer(NamedTuple):
    heads: Heads
    window: int | None = None
    chunk: int | None = None
    latent: bool = False
    expanded: Heads | None = None  # of MLA's prompts
    ratio: int | None = None  # if sparse: the tokens of an entry
    top_k: int | None = None  # if sparse; None for all entries


class Model(NamedTuple):
    layers: list[Layer]  # each kind once
    unknown: list[str]  # the types of attention that no `Layer` describes


def read(name: str) -> Model:
    """`name` is a model on the hub, its folder or `config.json`, or a model type, which has transformers' defaults."""
    if not importlib.util.find_spec("transformers"):
        raise ValueError(f"--model {name} needs transformers: install pagefold[transformers]")
    try:
        config = _configuration(name)
    except Exception as error:  # the hub and each model's own checks have types of their own
        remedy = "pass a model's name on the hub, its folder or config.json, or a model type such as llama"
        raise ValueError(f"--model {name} was not read ({one_line(error)}): {remedy}") from None
    if config is None:
        raise ValueError(f"--model {name} is of a type that transformers does not know: {_BY_HAND}")
    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder or not hasattr(text, "num_hidden_layers"):
        raise ValueError(f"--model {name} is no decoder of text: {_BY_HAND}")
    types = next(filter(None, (getattr(text, each, None) for each in _LISTS_OF_TYPES)), None)
    layers, unknown = [], []
    for index, own in enumerate(text.per_layer_config):
        kind = types[index] if types else "sliding_attention" if getattr(own, "sliding_window", None) else "attention"
        if kind in _WITHOUT_ATTENTION or not hasattr(own, "num_attention_heads"):
            continue
        if (layer := _layer(own, kind)) is None:
            unknown.append(kind)
        elif min(layer.heads) < 1 or layer.heads.query % layer.heads.kv:
            raise ValueError(f"--model {name} has {layer.heads}: correct its configuration")
        else:
            layers.append(layer)
    return Model(list(dict.fromkeys(layers)), list(dict.fromkeys(unknown)))


def _configuration(name: str) -> Any:
    """None if only the model's own code describes it."""
    from transformers import CONFIG_MAPPING, AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from transformers.utils import cached_file

    if name in CONFIG_MAPPING and not Path(name).exists():
        return AutoConfig.for_model(name)
    file = Path(name if Path(name).is_file() else str(cached_file(name, "config.json")))
    # transformers saves an infinity as {"__float__": "Infinity"}.
    settings = json.loads(file.read_bytes(), object_hook=lambda own: float(own.get("__float__", 0)) or own)
    # A model may name another's class, as Kimi K2 does DeepSeek-V3's.
    alike = (
        kind for kind, cls in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if cls in settings.get("architectures", ())
    )
    kind = settings["model_type"] if settings.get("model_type") in CONFIG_MAPPING else next(alike, None)
    return kind and CONFIG_MAPPING[kind].from_dict(settings | {"model_type": kind})


def _layer(config: Any, kind: str) -> Layer | None:
    def setting(*names: str) -> Any:
        """The first that is set."""
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    query = config.num_attention_heads
    window = setting("sliding_window", "sliding_window_size", "window_size") if kind in _WINDOWED else None
    window = window or setting("attention_window_size")
    if ratios := setting("compress_rates"):  # DeepSeek-V4
        top_k = config.index_topk if kind == "compressed_sparse_attention" else None
        heads = Heads(query, 1, config.head_dim, config.head_dim)
        return Layer(heads, config.sliding_window, latent=True, ratio=ratios.get(kind), top_k=top_k)
    rank = setting("kv_lora_rank")
    absorbed = rank and Heads(query, 1, rank + config.qk_rope_head_dim, rank)
    if rank and kind == "indexed_attention":
        return Layer(absorbed, latent=True, ratio=1, top_k=config.index_topk)
    if kind not in (*_FULL, *_WINDOWED, "chunked_attention"):
        return None
    if rank:
        expanded = Heads(query, query, config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim)
        return Layer(absorbed, window, latent=True, expanded=expanded)

    own = "swa_" if window else ""  # some models give their windowed layers other heads
    query = setting(f"{own}num_attention_heads") or query
    kv = setting(f"{own}num_key_value_heads", "num_key_value_heads", "num_kv_heads") or query
    if setting("multi_query") and not setting("new_decoder_architecture"):
        kv = 1
    if window and config.model_type == "mimo_v2_flash":  # which its configuration does not say
        kv = 2 * config.num_key_value_heads
    dim = setting(f"{own}head_dim", "head_dim") or config.hidden_size // max(query, 1)
    chunk = config.attention_chunk_size if kind == "chunked_attention" else None
    return Layer(Heads(query, kv, dim, setting("v_head_dim") or dim), window, chunk)
