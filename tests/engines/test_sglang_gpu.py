"""Tiny random bfloat16 models in SGLang's real CUDA engine, with its default graphs and overlap scheduler.

Each test starts an engine, and they may run side by side.
"""

import copy
import random

import pytest
import torch
from support.sglang_engine import (
    ON_A_GPU,
    OPTIONS,
    Served,
    all_errors,
    http_server,
    needs_sglang,
    rounding_its_cache,
    serve,
)
from support.tiny_models import transformers
from support.vllm_models import TINY, YARN, random_model

pytestmark = [needs_sglang, pytest.mark.gpu]

LIMIT = 2  # times the mean error of transformers in bfloat16
NEW_TOKENS = 24
# Heads are as wide as published ones, to get the same kernels. Scores are spread enough for every key to matter.
SMALL = TINY | {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 16}
SMALL |= {"max_position_embeddings": 4096, "initializer_range": 0.06, "num_key_value_heads": 8}
LLAMA = "LlamaForCausalLM", SMALL | {"head_dim": 128}
# Its embeddings are its output weights too, so with large ones it would only repeat a token, with certainty.
GEMMA = {"head_dim": 128, "initializer_range": 0.02, "query_pre_attn_scalar": 3, "attn_logit_softcapping": 5.0}
GEMMA |= {"sliding_window": 200, "hidden_act": "gelu_pytorch_tanh"}
LATENT = {"num_key_value_heads": 16, "q_lora_rank": 256, "first_k_dense_replace": 2, "moe_layer_freq": 1}
LATENT |= {"rope_parameters": YARN | {"rope_theta": 10000.0, "original_max_position_embeddings": 1024}}
TREES = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 12}


def draw(count, seed):
    return random.Random(seed).choices(range(3, SMALL["vocab_size"]), k=count)


# A prefix is cached. Requests then leave it at two depths, beside prompts of up to four chunks. One runs again alone.
PREFIX = draw(900, "prefix")
SHARING = [PREFIX[: 600 if index % 3 else 900] + draw(5 + 15 * index, index) for index in range(9)]
ROUNDS = [[PREFIX], [*SHARING, *(draw(length, length) for length in (2, 130, 1900))], [SHARING[4]]]


def saved(folder, architecture, settings):
    """With weights that bfloat16 holds exactly."""
    model = random_model(architecture, **copy.deepcopy(settings))
    for parameter in model.parameters():
        parameter.data.copy_(parameter.bfloat16())
    model.save_pretrained(folder / "model")
    return model


def rounded(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder / "model", dtype=torch.bfloat16, attn_implementation="eager")


def assert_right(folder, model, wrap=lambda model: model, **options):
    """Within `LIMIT`, which other keys in a tenth of the prefix would exceed. Returns what was served."""
    served = serve(folder, folder / "model", ROUNDS, NEW_TOKENS, **ON_A_GPU | options)
    theirs = served.by(wrap(rounded(folder)), ROUNDS)
    found, allowed = (all_errors(wrap(model), ROUNDS, each).mean() for each in (served, theirs))
    wrong = [[prompt[:100] + draw(90, "wrong") + prompt[190:] for prompt in SHARING]]
    fault = all_errors(wrap(model), wrong, served._replace(answers=[served.answers[1][: len(SHARING)]])).mean()
    print(f"mean error {found:.4f}, of transformers {allowed:.4f}, of a fault {fault:.4f}; {dict(served.calls)}")
    assert found <= LIMIT * allowed < fault
    assert served.calls["hopper"] == served.calls["plan"] and all(served.cached()[1][: len(SHARING)])
    return served


def test_llama_with_chunked_prefill_and_the_radix_cache(tmp_path):
    assert assert_right(tmp_path, saved(tmp_path, *LLAMA)).calls["replayed_DECODE"]


def test_mixed_steps_on_pages_of_16(tmp_path):
    options = {"enable_mixed_chunk": True, "page_size": 16, "disable_overlap_schedule": True}
    assert assert_right(tmp_path, saved(tmp_path, *LLAMA), **options).calls["step_MIXED"]


def test_an_fp8_cache(tmp_path):
    def wrap(model):
        return rounding_its_cache(model, torch.float8_e4m3fn)

    served = assert_right(tmp_path, saved(tmp_path, *LLAMA), wrap, kv_cache_dtype="fp8_e4m3")
    assert served.calls["torch.float8_e4m3fn"] == served.calls["plan"]


def test_gemma2s_soft_cap_and_windows_with_their_own_pool(tmp_path):
    served = assert_right(tmp_path, saved(tmp_path, "Gemma2ForCausalLM", SMALL | GEMMA))
    assert all(served.calls[word] for word in ("window", "window_pool", "softcap", "replayed_DECODE"))


def test_deepseek_absorbs_and_expands_cached_keys_at_once_in_chunks_and_in_groups(tmp_path, monkeypatch):
    """Only its long steps leave their graph, which absorbs."""
    monkeypatch.setenv("SGLANG_MAX_KV_CHUNK_CAPACITY", "1000")
    model = saved(tmp_path, "DeepseekV3ForCausalLM", SMALL | LATENT)
    served = assert_right(tmp_path, model, cuda_graph_max_bs_prefill=128)
    assert all(served.calls[word] for word in ("replayed_DECODE", "at_once", "in_chunks", "in_groups"))


def test_deterministic_mode_gives_a_request_the_same_bits_alone(tmp_path):
    served = assert_right(tmp_path, saved(tmp_path, *LLAMA), enable_deterministic_inference=True)
    among_others, alone = (each["meta_info"] for each in (served.answers[1][4], served.answers[2][0]))
    assert among_others["output_token_logprobs"] == alone["output_token_logprobs"]
    assert served.calls["invariant"] == served.calls["plan"]


def test_eagle_trees(tmp_path):
    """The drafter's weights are random, so this shows only that it runs, and that the model's answers stay."""
    model = saved(tmp_path, *LLAMA)
    config = copy.deepcopy(model.config)
    config.architectures, config.num_hidden_layers = ["LlamaForCausalLMEagle"], 1
    config.save_pretrained(drafter := tmp_path / "drafter")
    drafts = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(drafter)}
    served = assert_right(tmp_path, model, speculative_draft_load_format="dummy", **drafts | TREES)
    assert all(served.calls[word] for word in ("tree", "replayed_TARGET_VERIFY", "replayed_DRAFT_EXTEND_V2"))


@pytest.mark.parametrize("branches", [1, 3])
def test_the_model_as_its_own_drafter(tmp_path, branches):
    """It lacks each prompt's first token, which changes little. So most drafts are accepted, if it attends rightly."""
    drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tmp_path / "model")}
    drafts |= TREES | ({"speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4} if branches == 1 else {})
    served = assert_right(tmp_path, saved(tmp_path, *LLAMA), **drafts)
    steps = [answer["meta_info"]["spec_verify_ct"] for answer in served.answers[1][: len(SHARING)]]
    print(f"steps {steps}")
    assert served.calls["replayed_TARGET_VERIFY"] and sum(steps) <= len(steps) * NEW_TOKENS / 2


def test_the_server(tmp_path):
    model, prompt = saved(tmp_path, *LLAMA), SHARING[1]
    given = OPTIONS | ON_A_GPU | {"model_path": tmp_path / "model", "skip_tokenizer_init": True}
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    with http_server(tmp_path, given) as post:
        answer = post("/generate", input_ids=prompt, sampling_params=sampling, return_logprob=True)
    served, log = Served([[answer]], None), (tmp_path / "server.log").read_text()
    found, allowed = (
        all_errors(model, [[prompt]], each) for each in (served, served.by(rounded(tmp_path), [[prompt]]))
    )
    assert found.mean() <= LIMIT * allowed.mean()
    assert "pagefold runs decode of 16/8 heads of 128/128 (bfloat16 pages) on hopper" in log
