"""DeepSeek-V3.2 and GLM-5 in the real vLLM, with PAGEFOLD_VLLM=1, against transformers in float32."""

import contextlib

import pytest
import torch
from engines.test_vllm_models import (  # noqa: F401
    DEEPSEEK,
    STEPS,
    YARN,
    calls,
    check_serving,
    engine,
    generate,
    inspect_here,
    random_prompts,
    save,
)
from support.vllm_engine import assert_logprobs, distance, needs_vllm

pytestmark = needs_vllm

V32, GLM = "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"
SPARSE = DEEPSEEK | {"index_topk": 24, "index_n_heads": 32}  # with few heads, many scores would tie at 0


@pytest.fixture(autouse=True)
def inspected_here(monkeypatch):
    """The plugin registers these models anew, and vLLM would start a process to look at each."""
    from vllm.model_executor.models import registry

    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())


def as_fp8(rows, least):
    """Groups of 128 under a scale that is a power of two."""
    groups = rows.unflatten(-1, (-1, 128))
    scale = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=least).log2().ceil().exp2()
    return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


def cached_as_in_vllm(model, packed=False):
    """The indexer's keys are always FP8 there."""
    from transformers import DynamicCache

    class Rounding(DynamicCache):
        def update_indexer(self, keys, layer):
            return super().update_indexer(as_fp8(keys, 1e-4 / 448), layer)

        def update(self, latents, rotated, *others, **options):
            if packed:
                latents, rotated = as_fp8(latents, 1e-4), rotated.bfloat16().float()
            return super().update(latents, rotated, *others, **options)

    return lambda ids: model(ids, past_key_values=Rounding(config=model.config))


def test_deepseek_v32(save, tmp_path, calls):
    model = save(V32, **SPARSE, rope_parameters=YARN)
    with engine(tmp_path, enforce_eager=False) as llm:
        check_serving(llm, cached_as_in_vllm(model))
        (prompt,) = random_prompts(100)
        ((tokens, logprobs, _),) = generate(llm, [prompt], prompt_logprobs=0)
    assert calls["sparse_attention"] > 4 * STEPS and not calls["attention"]
    for layer in model.model.layers:
        layer.self_attn.indexer.index_topk = 512
    assert distance(model, prompt, tokens, logprobs).max() > 0.1  # the selection matters


def test_glm5s_layers_share_an_indexer(save, tmp_path):
    layers = {"num_hidden_layers": 3, "first_k_dense_replace": 3, "index_topk_pattern": "FSF"}
    model = save(GLM, {"indexer_rope_interleave": True}, **SPARSE | layers)
    assert model.model.layers[1].self_attn.indexer is None
    with engine(tmp_path) as llm:
        check_serving(llm, cached_as_in_vllm(model))


def test_a_packed_cache_on_larger_pages(save, tmp_path):
    model = save(V32, **SPARSE | {"num_hidden_layers": 1})
    with engine(tmp_path, kv_cache_dtype="fp8_ds_mla", block_size=32) as llm:
        check_serving(llm, cached_as_in_vllm(model, packed=True))


def test_drafts_are_verified(save, tmp_path):
    model = save(V32, **SPARSE)
    prompt = [*range(3, 128), *range(127, 2, -1)]  # so that almost any token has a draft
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 1}
    with engine(tmp_path, speculative_config=drafts, disable_log_stats=False) as llm:
        ((tokens, logprobs, _),) = generate(llm, [prompt])
        assert any(each.name == "vllm:spec_decode_num_draft_tokens" and each.value for each in llm.get_metrics())
    assert_logprobs(cached_as_in_vllm(model), prompt, tokens, logprobs)
