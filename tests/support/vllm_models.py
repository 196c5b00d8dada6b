"""Tiny random models in the real vLLM, and their comparison with transformers."""

import contextlib
import gc
import json
import random

import pytest
import torch
from support.cases import decoded
from support.codings import quantised_cache
from support.compressed_models import as_fp8
from support.vllm_engine import assert_logprobs, count_calls, plugin_variable

CHUNK, STEPS = 160, 4
TINY = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOWED = TINY | {"head_dim": 32, "sliding_window": 24}
DEEPSEEK = TINY | {"num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2, "initializer_range": 0.1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "mscale": 1, "mscale_all_dim": 1}


@pytest.fixture
def calls(monkeypatch):
    return count_calls(monkeypatch)


def random_model(architecture, **settings):
    import transformers

    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    return kind._from_config(kind.config_class(**settings), attn_implementation="eager").eval()


def save_model(model, path, config_extras=None):
    model.save_pretrained(path)
    config = path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | (config_extras or {})))


@pytest.fixture
def save(tmp_path):
    """Makes a random transformers model, and leaves it in `tmp_path` for vLLM."""

    def make(architecture, config_extras=None, **settings):
        save_model(model := random_model(architecture, **settings), tmp_path, config_extras)
        inspect_here(architecture)
        return model

    return make


def mimo_v2(settings):
    """transformers' settings for a full and a windowed layer, and the checkpoint's names, which vLLM reads."""
    rotary, types = {"rope_theta": 10000.0, "partial_rotary_factor": 0.5}, ["full_attention", "sliding_attention"]
    layers = {"layer_types": types, "mlp_layer_types": ["dense"] * 2}
    layers["rope_parameters"] = dict.fromkeys(types, rotary | {"rope_type": "default"})
    published = {f"swa_{name}": settings[name] for name in ("num_attention_heads", "head_dim", "v_head_dim")}
    published |= {"swa_num_key_value_heads": 2 * settings["num_key_value_heads"], "add_swa_attention_sink_bias": True}
    published |= {"hybrid_layer_pattern": [0, 1], "sliding_window_size": settings["sliding_window"]}
    return settings | layers, published | rotary | {"layernorm_epsilon": 1e-5}


def inspect_here(architecture):
    """vLLM would start a process to look at a class that it has not imported."""
    from vllm import ModelRegistry

    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


@contextlib.contextmanager
def engine(path, variable="1", **options):
    from vllm import LLM

    settings = {
        "dtype": "float32",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "max_model_len": 512,
        "max_num_batched_tokens": CHUNK,
        "max_num_seqs": 8,
        "block_size": 16,
        "num_gpu_blocks_override": 200,
    }
    gc.collect()  # or an earlier engine might, as it goes, close this one's process groups
    with plugin_variable(variable):
        llm = LLM(str(path), **settings | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()


def random_prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(3, 128), k=length) for length in lengths]


def generate(llm, prompts, prompt_logprobs=None):
    """For each prompt: its new tokens, the logprobs that were asked for, and how many tokens came from the cache."""
    from vllm import SamplingParams

    options = {"temperature": 0, "max_tokens": STEPS, "ignore_eos": True, "detokenize": False}
    sampling = SamplingParams(logprobs=0, prompt_logprobs=prompt_logprobs, **options)
    for result in llm.generate(prompts, sampling, use_tqdm=False):
        (output,) = result.outputs
        steps = [*(result.prompt_logprobs or [])[1:], *output.logprobs]
        yield output.token_ids, [step.popitem()[1].logprob for step in steps], result.num_cached_tokens


def check_serving(llm, model, tolerance=1e-4):
    """Prefill in chunks beside decodes, and then a short and a long turn after a cached prefix."""
    *prompts, short_turn, long_turn = random_prompts(5, 310, 33, 9, 140)
    for prompt, (tokens, logprobs, _) in zip(prompts, generate(llm, prompts, prompt_logprobs=0), strict=True):
        assert len(logprobs) == len(prompt) - 1 + STEPS
        assert_logprobs(model, prompt, tokens, logprobs, tolerance)
    prompts = [prompts[1] + long_turn, prompts[1] + short_turn]
    for prompt, (tokens, logprobs, cached) in zip(prompts, generate(llm, prompts), strict=True):
        assert cached in (288, 304)  # whole pages, of 32 where heads differ in size
        assert_logprobs(model, prompt, tokens, logprobs, tolerance)


def check_decoding(llm, model):
    prompts = random_prompts(5, 310, 33)
    for prompt, (tokens, logprobs, _) in zip(prompts, generate(llm, prompts), strict=True):
        assert_logprobs(model, prompt, tokens, logprobs)


def check_drafts(path, model):
    """Drafts from the prompt's n-grams are verified, in a new engine."""
    from vllm.platforms import current_platform

    prompt = [*range(3, 128), *range(127, 2, -1)]  # so that almost any token has a draft
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 1}
    with engine(path, speculative_config=drafts, disable_log_stats=False) as llm:
        # Once is enough, and vLLM fails at a second time if numba is loaded, as it now is.
        type(current_platform).register_triton_kernel_overrides = staticmethod(lambda: None)
        ((tokens, logprobs, _),) = generate(llm, [prompt])
        assert any(each.name == "vllm:spec_decode_num_draft_tokens" and each.value for each in llm.get_metrics())
    assert_logprobs(model, prompt, tokens, logprobs)


def cached_as_in_vllm(model, packed=False):
    """The indexer's keys are always FP8 there."""
    from transformers import DynamicCache

    class Rounding(DynamicCache):
        def update_indexer(self, keys, layer):
            return super().update_indexer(as_fp8(keys), layer)

        def update(self, latents, rotated, *others, **options):
            if packed:
                latents, rotated = as_fp8(latents, least=1e-4), rotated.bfloat16().float()
            return super().update(latents, rotated, *others, **options)

    return lambda ids: model(ids, past_key_values=Rounding(config=model.config))


def with_cache_format(model, format, layers=None):
    """Its keys and values, in those `layers` or in all, are what a cache of pagefold's `format` would give back."""
    from transformers import DynamicCache

    class Rounding(DynamicCache):
        def update(self, keys, values, layer, *others, **options):
            if layers is None or layer in layers:
                cache = quantised_cache(keys[0].transpose(0, 1), values[0].transpose(0, 1), format)
                keys, values = (side.transpose(0, 1)[None].to(keys) for side in decoded(cache))
            return super().update(keys, values, layer, *others, **options)

    return lambda ids: model(ids, past_key_values=Rounding())


class RoundingQueries(torch.overrides.TorchFunctionMode):
    """The CUDA model's indexer has FP8 queries. In transformers only theirs is a product of heads with a single one."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.matmul and arguments[1].shape[1:3] == (1, 128) and arguments[0].shape[-1] == 128:
            arguments = as_fp8(arguments[0]), arguments[1]
        return function(*arguments, **options or {})
