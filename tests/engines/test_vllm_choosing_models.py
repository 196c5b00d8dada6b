"""The models that choose or weigh their keys, in the real vLLM with PAGEFOLD_VLLM=1: its CUDA models, on the CPU.

Serving them needs the newest release's Python over the CPU wheel's binaries: see docs/internals/testing.md.
"""

import copy
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from engines.test_vllm_compressed_models import serve
from support import choosing_models, vllm_models
from support.choosing_models import GLM, INKLING, M3, QWEN, STEP5, with_weights_in
from support.vllm_choosing_kernels import run_on_the_cpu
from support.vllm_engine import needs_vllm, plugin_variable
from support.vllm_models import TINY, engine, random_prompts

pytestmark = needs_vllm
calls = vllm_models.calls  # a fixture


class Case(NamedTuple):
    settings: dict  # that differ from those for a GPU
    wrong: dict  # the same weights, with keys that are chosen or weighed otherwise
    options: dict
    length: int = 45  # Triton's interpreter takes up to a second for each token


FEW_HEADS = {"num_attention_heads": 4, "initializer_range": 0.1}
REACH = {"sliding_window_size": 16, "rel_extent": 32, "log_scaling_n_floor": 8, "initializer_range": 0.2}
REACH |= {f"{kind}num_{heads}_heads": 1 for kind in ("", "swa_") for heads in ("attention", "key_value")}
QSA = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "hc_lowrank": 64}
QSA |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
# GLM's FP8 indexer flips a choice in ten. In a second layer, the keys of such tokens would move all later ones.
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "mlp_layer_types": ["dense"]}
REGIONS = {"sparse_indexer_num_heads": 8, "index_tp_size": 2}
NO_HITS = {"enable_prefix_caching": False}  # a hybrid model's would need checkpoints of its linear layers
CASES = {
    INKLING: Case(REACH, {"log_scaling_alpha": 2.0}, {"tokenizer_mode": "hf"}, 36),
    M3: Case(
        FEW_HEADS | {"index_topk_blocks": 2},
        {"index_topk_blocks": 1},
        {"block_size": 128, "max_num_batched_tokens": 150},
        420,
    ),
    QWEN: Case(FEW_HEADS | QSA | {"indexer_budget": 16}, {"indexer_budget": 12}, NO_HITS),
    STEP5: Case(
        FEW_HEADS | {"num_attention_heads": 8, "sliding_window": 12, "sparse_config": REGIONS | {"topk": 2}},
        {"sparse_config": REGIONS | {"topk": 1}},
        {},
    ),
    GLM: Case(
        FEW_HEADS | ONE_LAYER | {"num_key_value_heads": 4, "q_lora_rank": 64, "index_topk": 16, "index_n_heads": 16},
        {"index_topk": 12},
        NO_HITS | {"block_size": 512},
    ),
}
# Chunks end within blocks.
OPTIONS = {"dtype": "bfloat16", "max_num_batched_tokens": 19, "max_num_seqs": 2, "max_logprobs": 128}
STEPS = 9


def saved(path, architecture, **changes):
    settings = TINY | choosing_models.SETTINGS[architecture] | CASES[architecture].settings | changes
    return choosing_models.save_checkpoint(path, architecture, copy.deepcopy(settings))


def is_served():
    from pagefold.engines.vllm._plugin import _declines_recent_models

    return not _declines_recent_models()


@torch.no_grad()
@pytest.mark.parametrize("architecture", CASES)
def test_logprobs_are_as_close_as_bfloat16_allows(tmp_path, monkeypatch, calls, architecture):
    """vLLM may be twice as far off as the reference is in bfloat16. A model that takes other keys is further.

    Where two blocks nearly tie, rounding flips the choice and that token is far off, in either. Hence the medians.
    """
    if not is_served() or torch.cuda.is_available():
        pytest.skip("needs the newest vLLM on the CPU")
    run_on_the_cpu(monkeypatch, architecture)
    case = CASES[architecture]
    wrong, exact = saved(tmp_path, architecture, **case.wrong), saved(tmp_path, architecture)
    references = exact, with_weights_in(copy.deepcopy(exact), torch.bfloat16), wrong
    *prompts, turn = random_prompts(3, case.length, 6)
    with engine(tmp_path, **OPTIONS | case.options) as llm:
        served = list(serve(llm, prompts, STEPS, whole=True))
        if architecture in (M3, STEP5):  # Inkling's first hit would take 128 tokens
            served += serve(llm, [prompts[1] + turn], STEPS, whole=False)
            assert served[2][2] >= case.length * 2 // 3
    assert calls["sparse_attention" if architecture == GLM else "attention"]

    def distances(ids, logprobs, _):
        expected, *others = (each(ids[None]).logits[0, -len(logprobs) :].double().log_softmax(1) for each in references)
        return (torch.stack([logprobs, *others]) - expected).abs().mean(2)

    short, long, *after_a_hit = (distances(*each) for each in served)
    assert short[0].mean() <= 2 * short[1].mean()
    for stage in (long[:, case.length * 2 // 3 : -STEPS], long[:, -STEPS:], *after_a_hit):
        ours, plain, other_keys = stage.median(1).values
        assert ours <= 2 * plain < other_keys


def model_config(architecture, **settings):
    """All that the plugin reads of one before it refuses."""
    return SimpleNamespace(architecture=architecture, hf_text_config=SimpleNamespace(**settings))


@pytest.mark.parametrize("architecture", CASES)
def test_an_earlier_release_is_refused(monkeypatch, architecture):
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    monkeypatch.setattr("vllm.__version__", "0.35.0")
    model = model_config(architecture, **choosing_models.SETTINGS[architecture])
    with plugin_variable("1"), pytest.raises(ValueError, match=rf"{architecture} in vLLM 0.35.0.*needs 0.36.*unset"):
        load_general_plugins()
        current_platform.check_and_update_config(SimpleNamespace(model_config=model))


@pytest.mark.parametrize("architecture", [M3, QWEN, GLM])
def test_without_an_indexer_a_model_is_an_ordinary_one(monkeypatch, architecture):
    from pagefold.engines.vllm import _plugin

    monkeypatch.setattr("vllm.__version__", "0.35.0")
    model = model_config(architecture, layer_types=["full_attention"], index_topk=None)
    _plugin._refuse_release(model)
    assert not _plugin._is_sparse(model)
    assert _plugin._is_sparse(model_config(GLM, index_topk=2048))
