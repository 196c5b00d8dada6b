"""Models that need no download: their weights are random, which does not change the time of a dense model."""

import json
from pathlib import Path
from typing import Any, NamedTuple

_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
}
_QWEN = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
_MLA = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 27,
    "first_k_dense_replace": 27,
    "moe_layer_freq": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
}
# DeepSeek-V3.2's attention as one of 8 ranks has it, with the whole indexer.
_SPARSE = _MLA | {
    "model_type": "deepseek_v32",
    "architectures": ["DeepseekV32ForCausalLM"],
    "num_hidden_layers": 8,
    "index_topk": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
}
LONGEST = 65536  # request
DRAFTS, ACCEPTED = 3, 2.5  # tokens a step. The rate is set, so that both engines do the same work

SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": _LLAMA,
    "llama-8b-eagle": _LLAMA,
    "qwen3-0.6b": _QWEN,
    "mla-2b": _MLA,
    "sparse-mla-1b": _SPARSE,
}


class Model(NamedTuple):
    path: str
    is_random: bool = False
    drafter: str | None = None  # an EAGLE head


def model_named(name: str, folder: Path) -> Model:
    """A shape's configuration is written under `folder`."""
    if name not in SHAPES:
        return Model(name)
    head = SHAPES[name] | {"num_hidden_layers": 1}
    drafter = _written(folder / f"{name}-head", head) if name.endswith("-eagle") else None
    return Model(_written(folder / name, SHAPES[name]), True, drafter)


def _written(folder: Path, config: dict[str, Any]) -> str:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131072}))
    return str(folder)
