"""Tiny random transformers models, and their comparison with eager attention."""

import copy
import importlib.util

import torch

import pagefold as pf

transformers = importlib.import_module("transformers") if importlib.util.find_spec("transformers") else None

# As in 5.27, whose indexers count real tokens. Their padding then sees nothing, and they take no 4-D mask.
COUNTED = transformers is not None and hasattr(transformers.masking_utils, "create_compression_mask")
TOLERANCE = 2e-3
LAYERS = 4
IMAGE = 96  # the token
GREEDY = {
    "do_sample": False,
    "pad_token_id": 0,
    "eos_token_id": None,
    "output_logits": True,
    "return_dict_in_generate": True,
}
_PICKED, _COMPRESSED = "compressed_sparse_attention", "heavily_compressed_attention"
_EXPERTS = {"q_lora_rank": 16, "n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12, "head_dim": 8}
_LATENT |= _EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": LAYERS}
_INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 5}  # with few heads, scores would tie at 0
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 7},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 1},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.2},
    "llama4_text": {"attention_chunk_size": 8, "intermediate_size_mlp": 64, "num_local_experts": 2},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | _INDEXER,
    "deepseek_v4": _INDEXER
    | {
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.25,
        "sliding_window": 6,
        "o_groups": 2,
        "o_lora_rank": 8,
        "layer_types": ["sliding_attention", _PICKED, _COMPRESSED, _PICKED],
        "compress_rates": {_PICKED: 4, _COMPRESSED: 8},
        "mlp_layer_types": ["moe"] * LAYERS,
        **_EXPERTS,
    },
}


def enable(model):
    pf.engines.transformers.enable(model)
    return model


def tiny(family="llama", device="cpu", attention="eager", **options):
    """On eager attention, with weights large enough that attention is far from uniform."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": LAYERS, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    options = sizes | heads | tokens | {"initializer_range": 0.2} | FAMILIES.get(family, {}) | options
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "position_bias")):  # some start at zero
            parameter.data.normal_()
    model.get_input_embeddings().weight.data[0].normal_(std=0.2)  # a pad token of zeros would tie an indexer's scores
    return model.to(device).eval()


def gemma3(device="cpu", attention="eager"):
    """An image is 16 tokens, twice the window."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny("gemma3_text").config.to_dict(),
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=16,
        image_token_index=IMAGE,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return model.to(device).eval()


def pair(*arguments, **options):
    eager = tiny(*arguments, **options)
    return enable(copy.deepcopy(eager)), eager


def left_padded(lengths, device="cpu"):
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    tokens = torch.randint(2, 97, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


def assert_same_use(models, use):
    """`use` takes a model, and returns tensors."""
    for ours, theirs in zip(*map(use, models), strict=True):
        assert_close(ours, theirs)


def assert_close(logits, expected):
    assert logits.shape == expected.shape and (logits - expected).abs().max() <= TOLERANCE


def assert_same_generation(model, eager, inputs, steps, **options):
    ours, theirs = (m.generate(**inputs, **GREEDY, max_new_tokens=steps, **options) for m in (model, eager))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    return ours


def assert_same_forward(model, eager, inputs, **options):
    real = inputs["attention_mask"].bool()
    ours, theirs = (m(**inputs, **options).logits for m in (model, eager))
    assert ours.isfinite().all()
    assert_close(ours[real], theirs[real])


def cache_of(output):
    return next((value for value in output.values() if isinstance(value, transformers.Cache)), None)


def stepwise_logits(model, inputs, prefill):
    """The real tokens' logits, from a prefill and then a column at a time."""
    tokens, mask, cache = inputs["input_ids"], inputs["attention_mask"], transformers.DynamicCache(config=model.config)
    ends = range(prefill, tokens.shape[1] + 1)
    logits = [
        model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    return torch.cat(logits, 1)[mask.bool()].float()


def paged_layers(cache):
    return [layer for layer in getattr(cache, "self_attention_cache", cache).layers if "pools" in vars(layer)]


def pages_of(cache):
    """The real tokens' page tables, by `(window, ratio)`."""
    tables = [pages for layer in paged_layers(cache) for pages in layer.layout.pages.values()]
    return {pages.kind[:2]: pages for pages in tables if not pages.kind.padding}


def pools_of(cache, name="keys"):
    return [pool for layer in paged_layers(cache) for site, pool in layer.pools.items() if site.name == name]


def bytes_of(cache):
    sides = [side for pool in pools_of(cache) for side in (pool.k, pool.v)]
    return sum({side.data_ptr(): side.untyped_storage().nbytes() for side in sides}.values())
