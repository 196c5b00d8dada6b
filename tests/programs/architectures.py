"""Builds a tiny random model of each architecture that transformers has, and compares pagefold with eager attention.

    PYTHONPATH=tests python -m programs.architectures [MODEL_TYPE ...]

Each must be right or refused. Run it for a new version of transformers: it takes a few minutes.
"""

import collections
import copy
import sys

import torch
from support.tiny_models import GREEDY, cache_of, enable, left_padded, pages_of, transformers

# Configs differ in what they call their sizes.
_NAMES_BY_VALUE = {
    0: "pad_token_id",
    1: "bos_token_id depth n_group topk_group",
    2: "eos_token_id num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts num_kv_shared_layers "
    "max_window_layers num_layers zero_expert_num",
    4: "num_hidden_layers n_layer num_attention_heads n_head num_heads num_experts n_routed_experts num_local_experts "
    "moe_num_experts laurel_rank",
    8: "sliding_window attention_chunk_size qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    16: "head_dim v_head_dim q_lora_rank moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size",
    32: "intermediate_size ffn_dim ffn_hidden_size global_head_dim kv_lora_rank",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim out_hidden_size",
    128: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}
SIZES |= {"initializer_range": 0.2, "init_std": 0.2, "attn_logit_softcapping": 1.0}
SIZES |= dict.fromkeys(["use_sliding_window", "is_decoder", "scale_attn_by_inverse_layer_idx"], True)
ATTEMPTS = [  # a config may take only some changes. None keeps the default
    {},
    {"layer_types": None, "sliding_window": None},
    {"layer_types": None, "num_hidden_layers": None, "num_kv_shared_layers": None},
    {"layer_types": None, "head_dim": None, "hidden_size": 512},
]
MOST_PARAMETERS = 60_000_000
LENGTHS = [3, 20]


def classes():
    auto = transformers.models.auto.modeling_auto
    return {**auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}


def shrunk(config_class, attempt):
    default = config_class()
    fields = vars(default) | {alias: vars(default).get(name) for alias, name in default.attribute_map.items()}
    options = {name: size for name, size in SIZES.items() if name in fields and not isinstance(fields[name], list)}
    if fields.get("layer_types"):
        options["layer_types"] = (list(dict.fromkeys(fields["layer_types"])) * 4)[:4]
    if "kv_lora_rank" in fields:
        attempt = attempt | {"num_key_value_heads": 4, "head_dim": None}
    options |= {name: shrunk(type(fields[name]), attempt) for name in default.sub_configs if fields.get(name)}
    options = {name: attempt.get(name, value) for name, value in options.items()}
    return config_class(**{name: value for name, value in options.items() if value is not None})


def logits_of(model):
    """Of real tokens: with a cache, without, and generated."""
    inputs = left_padded(LENGTHS if model.config.model_type != "deepseek_v4" else LENGTHS[1:])  # it compresses padding
    outputs = [model(**inputs, use_cache=use_cache) for use_cache in (True, False)]
    generated = torch.cat(model.generate(**inputs, **GREEDY, max_new_tokens=6).logits)
    return torch.cat([*(output.logits[inputs["attention_mask"].bool()] for output in outputs), generated]), outputs[0]


def eager_model(model_class, attempt):
    config = shrunk(model_class.config_class, attempt)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        if model_class(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            raise MemoryError("it stays large")
    torch.manual_seed(0)
    model = model_class(config).eval()
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():  # such as sinks and biases
            parameter.normal_(std=0.2)
    return model


@torch.no_grad()
def verdict(model_type):
    for attempt in ATTEMPTS:
        try:
            model = eager_model(getattr(transformers, classes()[model_type]), attempt)
            expected, _ = logits_of(model)
            break
        except Exception as error:
            failure = error
    else:
        return f"not built: {failure!r}"
    try:
        logits, output = logits_of(enable(model))
    except ValueError as error:
        return f"refused: {error}"
    error = (logits - expected).abs().max() / expected.abs().max()
    return "right" if error < 2e-4 and pages_of(cache_of(output)) else f"WRONG: by {error:.1e}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    counts = collections.Counter()
    for name in sys.argv[1:] or classes():
        print(name, found := verdict(name).partition("\n")[0], flush=True)
        counts[found.partition(":")[0]] += 1
    print(dict(counts))
    sys.exit(bool(counts["WRONG"]))
