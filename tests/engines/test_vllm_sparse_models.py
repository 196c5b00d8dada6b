"""DeepSeek-V3.2 and GLM-5 in the real vLLM, with PAGEFOLD_VLLM=1, against transformers in float32."""

import os

import pytest
import torch
from support import vllm_models
from support.vllm_cuda_models import interpret_triton
from support.vllm_engine import assert_logprobs, distance, needs_vllm
from support.vllm_models import (
    CHUNK,
    DEEPSEEK,
    STEPS,
    YARN,
    RoundingQueries,
    cached_as_in_vllm,
    check_drafts,
    check_serving,
    engine,
    generate,
    random_prompts,
)

import pagefold as pf

pytestmark = needs_vllm
calls, save = vllm_models.calls, vllm_models.save  # fixtures

V32, GLM = "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"
SPARSE = DEEPSEEK | {"index_topk": 24, "index_n_heads": 32}  # with few heads, many scores would tie at 0


@pytest.fixture(autouse=True)
def inspected_here(monkeypatch):
    """The plugin registers these models anew, and vLLM would start a process to look at each."""
    from vllm.model_executor.models import registry

    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())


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


def test_glm5s_layers_share_an_indexer(save, tmp_path, calls):
    layers = {"num_hidden_layers": 3, "first_k_dense_replace": 3, "index_topk_pattern": "FSF"}
    model = save(GLM, {"indexer_rope_interleave": True}, **SPARSE | layers)
    assert model.model.layers[1].self_attn.indexer is None
    with engine(tmp_path) as llm:
        check_serving(llm, cached_as_in_vllm(model))
        calls.clear()
        prompts = random_prompts(SPARSE["index_topk"])  # all its keys are picked, until the first new token
        ((tokens, logprobs, _),) = generate(llm, prompts, prompt_logprobs=0)
    assert_logprobs(cached_as_in_vllm(model), *prompts, tokens, logprobs)
    assert (calls["attention"], calls["sparse_attention"]) == (3, 3 * (STEPS - 1))
    assert calls["plan"] <= 2  # vLLM groups the layers with an indexer apart from the others


def test_a_packed_cache_on_larger_pages(save, tmp_path):
    model = save(V32, **SPARSE | {"num_hidden_layers": 1})  # in a second, float32's errors would flip FP8 roundings
    with engine(tmp_path, kv_cache_dtype="fp8_ds_mla", block_size=32) as llm:
        check_serving(llm, cached_as_in_vllm(model, packed=True))


def test_drafts_are_verified(save, tmp_path):
    check_drafts(tmp_path, cached_as_in_vllm(save(V32, **SPARSE)))


@pytest.mark.parametrize(("k", "call"), [(8, "sparse_attention"), (256, "attention")])
def test_a_dummy_run_with_more_tokens_than_the_model_takes(save, tmp_path, calls, k, call):
    """Such as precedes the capture of a CUDA graph."""
    save(V32, **SPARSE | {"index_topk": k})
    with engine(tmp_path, max_model_len=64) as llm:
        calls.clear()
        llm.collective_rpc(lambda worker: worker.model_runner._dummy_run(CHUNK, force_attention=True))
    assert calls[call] == 2


def test_two_spawned_workers_share_the_heads(save, tmp_path, monkeypatch):
    model = save(V32, **SPARSE)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        check_serving(llm, cached_as_in_vllm(model))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({"hf_overrides": {"architectures": ["DeepseekV3ForCausalLM"]}}, "sparse not supported"),
    ],
)
def test_what_is_not_served_is_refused(save, tmp_path, options, said):
    save(V32, **SPARSE)
    with pytest.raises(ValueError, match=f"{said}.*unset PAGEFOLD_VLLM"), engine(tmp_path, **options):
        pass


@pytest.mark.parametrize(("options", "said"), [({}, "uncompiled"), ({"cache_layout": "tiled"}, "has cache_layout")])
def test_the_operator_refuses_a_compiler_and_other_models_options(options, said):
    from vllm.config import CompilationMode, VllmConfig, set_current_vllm_config

    from pagefold.engines.vllm._indexer_op import SparseAttnIndexer

    config = VllmConfig()
    config.compilation_config.mode = CompilationMode.VLLM_COMPILE
    with set_current_vllm_config(config), pytest.raises(ValueError, match=said):
        SparseAttnIndexer(None, 128, "ue8m0", 24, 128, 512, 512, None, **options)


def add_mtp_layer(path, model):
    """After the last layer, with the first one's weights. transformers has none."""
    from safetensors.torch import save_file

    weights, size = model.state_dict(), model.config.hidden_size
    first, last = "model.layers.0.", f"model.layers.{model.config.num_hidden_layers}."
    layer = {name.removeprefix(first): each for name, each in weights.items() if name.startswith(first)}
    layer |= {f"{name}.weight": torch.ones(size) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer["eh_proj.weight"] = torch.eye(size, 2 * size)
    save_file(weights | {last + name: each.clone() for name, each in layer.items()}, path / "model.safetensors")


def check_mtp(path, model, reference, monkeypatch, prompts, **options):
    """Wrong drafts would only be rejected, so the drafter's attention is watched too."""
    add_mtp_layer(path, model)
    fewest, attend = [], pf.sparse_attention
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    with engine(path, speculative_config=drafts, disable_log_stats=False, **options) as llm:
        monkeypatch.setattr(
            pf, attend.__name__, lambda q, keys, scale: fewest.append(keys.lens.min()) or attend(q, keys, scale=scale)
        )
        for prompt, (tokens, logprobs, _) in zip(prompts, generate(llm, prompts, prompt_logprobs=0), strict=True):
            assert_logprobs(reference, prompt, tokens, logprobs)
        assert any(each.name == "vllm:spec_decode_num_draft_tokens" and each.value for each in llm.get_metrics())
    assert min(fewest) > 0


MTP = {"num_nextn_predict_layers": 1, "first_k_dense_replace": 3}


def test_the_models_own_drafter(save, tmp_path, monkeypatch):
    model = save(V32, MTP, **SPARSE)
    check_mtp(tmp_path, model, cached_as_in_vllm(model), monkeypatch, random_prompts(5, 200))


@pytest.fixture
def cuda_model(monkeypatch):
    """vLLM's GLM-5 and its drafter as they are on CUDA, with their kernels in Triton's interpreter."""
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs Triton's interpreter")
    from vllm import ModelRegistry
    from vllm.model_executor.models import registry
    from vllm.models.deepseek_v32.nvidia import model, mtp

    from pagefold.engines.vllm import _deepseek_v32

    interpret_triton(monkeypatch, _deepseek_v32.kernels.__name__, "vllm.model_executor.layers.fused_embed_norm")
    monkeypatch.setattr(_deepseek_v32, GLM, model.DeepseekV32ForCausalLM)
    monkeypatch.setattr(registry, "_try_load_model_cls", lambda _, entry: entry.load_model_cls())  # past its cache
    monkeypatch.setitem(ModelRegistry.models, "DeepseekV32MTPModel", None)
    ModelRegistry.register_model("DeepseekV32MTPModel", mtp.DeepseekV32MTP)


@pytest.mark.usefixtures("cuda_model")
@pytest.mark.parametrize(("cache_dtype", "layers"), [("auto", "FS"), ("fp8_ds_mla", "F")])
def test_the_cuda_model(save, tmp_path, monkeypatch, cache_dtype, layers):
    """It is other code than the CPU's: its fused kernels write both caches, and it calls the indexer by itself."""

    def reference(ids):
        with RoundingQueries():
            return cached_as_in_vllm(model, packed=cache_dtype != "auto")(ids)

    published = MTP | {"indexer_rope_interleave": True, "index_share_for_mtp_iteration": True}
    sizes = {"index_topk": 8, "index_n_heads": 16, "index_topk_pattern": layers, "num_hidden_layers": len(layers)}
    model = save(GLM, published, **SPARSE | sizes)
    options = {"max_num_batched_tokens": 32, "max_num_seqs": 2, "kv_cache_dtype": cache_dtype}
    check_mtp(tmp_path, model, reference, monkeypatch, random_prompts(36, 5), **options)
