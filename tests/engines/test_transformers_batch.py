"""transformers' continuous batching on pagefold."""

import importlib.util

import pytest
import torch
from support.models import unavailable
from support.tiny_models import FAMILIES, LAYERS, assert_close, enable, gemma3, left_padded, pair, tiny, transformers

import pagefold as pf

pytestmark = pytest.mark.usefixtures("transformers_inference")


@pytest.fixture(autouse=True)
def needs_psutil():
    if not importlib.util.find_spec("psutil"):
        unavailable("transformers needs psutil to batch on a CPU")


def generate_batch(model, prompts, steps=12, generation=None, **options):
    """Small pages and steps, so that prompts are cut, and decodes share steps with them."""
    pages = {"page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size": 4}
    options = pages | {"num_blocks": 128, "max_batch_tokens": 24, "return_logprobs": True} | options
    generation = transformers.GenerationConfig(max_new_tokens=steps, eos_token_id=-1, **generation or {})
    results = model.generate_batch(prompts, generation, transformers.ContinuousBatchingConfig(**options))
    return list(results.values())


def prompts_of(lengths):
    """They begin alike, so that they can share pages."""
    tokens = left_padded([max(lengths)] * len(lengths))["input_ids"]
    tokens[:, :10] = tokens[0, :10].clone()
    return [row[:length] for row, length in zip(tokens.tolist(), lengths, strict=True)]


def assert_eager_logprobs(eager, results, count):
    assert [result.error for result in results] == [None] * count
    for result in results:
        tokens = torch.tensor(result.prompt_ids + result.generated_tokens, device=eager.device)
        start = len(result.prompt_ids)
        expected = eager(tokens[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, tokens[start:, None])
        assert_close(torch.tensor(result.logprobs), expected[:, 0].cpu())


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generate_batch_matches_eager(device, family):
    model, eager = pair(family, device)
    assert_eager_logprobs(eager, generate_batch(model, prompts_of([3, 50, 17, 30, 1])), 5)
    assert model.config._attn_implementation == "pagefold"


def test_generate_batch_serves_a_multimodal_models_text():
    assert_eager_logprobs(gemma3(), generate_batch(enable(gemma3()), [[5] * 3, [*range(2, 40)]], steps=3), 2)


def test_layers_that_share_a_ring_see_it_as_it_was():
    options = {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 97, "activation_sparsity_pattern": [0.0] * 4}
    model, eager = pair("gemma3n_text", **FAMILIES["gemma3_text"], **options)
    try:
        results = generate_batch(model, prompts_of([3, 50]), steps=3)
    except KeyError:
        pytest.skip("this transformers cannot size a cache for layers that share keys")
    assert_eager_logprobs(eager, results, 2)


def test_forked_requests_match_eager():
    model, eager = pair()
    results = generate_batch(
        model, prompts_of([18, 5]), generation={"do_sample": True, "top_k": 0, "num_return_sequences": 3}
    )
    assert_eager_logprobs(eager, results, 2 if transformers.__version__ < "5.18" else 6)  # it returned no forks


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_decode_reads_transformers_own_pages(family, monkeypatch):
    storages, attention = [], pf.attention

    def noting(q, cache, plan, **options):
        storages.append((len(q), cache.k.untyped_storage().nbytes() // (2 * 32 * 4)))  # in tokens
        return attention(q, cache, plan, **options)

    monkeypatch.setattr(pf, "attention", noting)
    generate_batch(enable(tiny(family)), prompts_of([20]), steps=4)
    decodes = [tokens for queries, tokens in storages if queries == 1]
    assert len(decodes) == 3 * LAYERS and min(decodes) >= 128 * 4


def test_latents_are_read_in_place_where_transformers_pages_them(device):
    model, eager = pair("deepseek_v3", device)
    results = generate_batch(model, prompts_of([3, 50, 17]))
    if hasattr(transformers.generation.continuous_batching.cache, "MLACacheAllocator"):
        assert_eager_logprobs(eager, results, 3)
    else:
        assert results and all("use generate" in result.error for result in results)


def test_compiled_steps_are_refused():
    with pytest.raises(ValueError, match="varlen_compile_config"):
        generate_batch(enable(tiny()), [[5]], default_compile_level=1)


def test_a_manager_that_is_older_than_a_cache_format_refuses_it(monkeypatch):
    model, manager = enable(tiny()), transformers.ContinuousBatchingManager
    start = manager.start
    monkeypatch.setattr(
        manager, "start", lambda self: pf.engines.transformers.enable(model, cache_format="nvfp4") or start(self)
    )
    assert "cache_format='nvfp4'" in generate_batch(model, [[5]])[0].error


@pytest.mark.gpu
def test_captured_steps_are_refused():
    with pytest.raises(ValueError, match="use_cuda_graph"):
        generate_batch(enable(tiny(device="cuda")), [[5]], use_cuda_graph=True)


def test_other_models_keep_their_own_way(calls):
    _, eager = pair()
    assert_eager_logprobs(eager, generate_batch(eager, prompts_of([3, 30]), steps=3), 2)
    assert not calls
