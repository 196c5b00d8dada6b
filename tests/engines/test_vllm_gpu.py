"""Tiny random bfloat16 models in the real CUDA vLLM, with its default compilation and graphs, beside stock.

Each engine has a process of its own. The cases may run side by side, but for those that fill the card.
"""

import contextlib
import copy
import functools
import importlib.util
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from support import TESTS, choosing_models, compressed_models, environment_with_tests
from support.vllm_engine import distance, logprobs_of, needs_vllm
from support.vllm_models import (
    TINY,
    RoundingQueries,
    cached_as_in_vllm,
    mimo_v2,
    random_model,
    save_model,
    with_cache_format,
)

pytestmark = needs_vllm

SECONDS = 500  # for an engine to start and serve
# Multiples of stock's mean distance. Two engines that are equally right differ by chance, the more over fewer tokens.
LIMITS = {"prompts": 1.25, "new tokens": 1.25, "worst request": 2.0}


class Case(NamedTuple):
    architecture: str
    settings: dict
    published: dict | None = None  # what vLLM reads in the configuration, and transformers does not write
    options: dict = {}  # noqa: RUF012
    invariant: bool = False


def choosing(architecture, sizes, **options):
    return Case(architecture, sizes | choosing_models.SETTINGS[architecture], options=options)


# Heads are as wide as published ones, to get the same kernels. Scores are spread enough for every key to matter.
SMALL = TINY | {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 8}
SMALL |= {"max_position_embeddings": 131072, "initializer_range": 0.06}
WINDOW = SMALL | {"sliding_window": 200}
LATENT = SMALL | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 256, "first_k_dense_replace": 2}
LLAMA, DEEPSEEK = Case("LlamaForCausalLM", SMALL | {"head_dim": 128}), Case("DeepseekV3ForCausalLM", LATENT)
# Its embeddings are its output weights too, so with large ones it would only repeat a token, with certainty.
GEMMA = {"head_dim": 256, "initializer_range": 0.02, "query_pre_attn_scalar": 3, "attn_logit_softcapping": 5.0}
GEMMA2 = Case("Gemma2ForCausalLM", WINDOW | GEMMA)
HYBRID = {"head_dim": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 2, "initializer_range": 0.04}
CHUNKS = {"no_rope_layers": [1, 0], "moe_layers": [], "interleave_moe_layer_step": 0, "intermediate_size_mlp": 512}
FP8, NVFP4 = {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "nvfp4"}
DRAFTS = {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 3}, "disable_log_stats": False}
# For stock, where FlashAttention 3 lacks a feature and its others are slow to compile. pagefold takes its place.
TRITON = {"attention_backend": "TRITON_ATTN"}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
GEMMA4 |= {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 0, "initializer_range": 0.02}
BLOOM = {"vocab_size": 1024, "hidden_size": 512, "n_layer": 2, "n_head": 8, "initializer_range": 0.1}
# The decoder of Unlimited-OCR, whose dense layers are Llama's.
RSWA = {"architectures": ["DeepseekForCausalLM"], "rswa_window": 16, "n_routed_experts": 4, "first_k_dense_replace": 2}
RSWA |= {"qk_nope_head_dim": 0, "qk_rope_head_dim": 0}
SPARSE = LATENT | {"index_topk": 512, "index_n_heads": 32}
GLM = {"num_hidden_layers": 3, "first_k_dense_replace": 3, "index_topk_pattern": "FSF"}  # the second reuses picks
# With fewer picks, those that rounding flips would hide a fault. Every long request still has more entries than these.
COMPRESSED = {"vocab_size": 1024, "max_position_embeddings": 4096, "index_topk": 128}
TWO_LEVELS = {"index_topk": 256, "candidate_topk_blocks": 64}
# vLLM would compile its own compressors and builders ahead, which pagefold does not use.
UNWARMED = {"language_model_only": True, "kernel_config": {"enable_jit_warmup": False}}
V4, V41 = "DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM"
WRITTEN_OUT = {V4: compressed_models.v4, V41: compressed_models.v41}  # their references, of our own checkpoints
GDN = {"additional_config": {"gdn_prefill_backend": "triton"}}  # which needs no FlashInfer
CASES = {
    "llama": LLAMA,
    "llama-fp8": LLAMA._replace(options=FP8),
    "llama-int8-per-token": LLAMA._replace(options=TRITON | {"kv_cache_dtype": "int8_per_token_head"}),
    "llama-fp8-per-token": LLAMA._replace(options=TRITON | {"kv_cache_dtype": "fp8_per_token_head"}),
    "llama-nvfp4": LLAMA._replace(options=NVFP4),
    "llama-drafts": LLAMA._replace(options=DRAFTS),
    "llama-invariant": LLAMA._replace(invariant=True),
    "gemma2": GEMMA2,
    "gemma2-fp8": GEMMA2._replace(options=FP8),
    "gemma4": Case("Gemma4ForCausalLM", WINDOW | GEMMA4, options=TRITON),
    "bloom": Case("BloomForCausalLM", BLOOM, {"seq_length": 4096}, TRITON),
    "r-swa": Case("LlamaForCausalLM", SMALL | {"hidden_size": 1024, "initializer_range": 0.04}, RSWA, TRITON),
    "deepseek-v2": Case("DeepseekV2ForCausalLM", LATENT | {"q_lora_rank": None}),
    "deepseek-v3": DEEPSEEK,
    "deepseek-v3-fp8": DEEPSEEK._replace(options=FP8),
    "deepseek-v32": Case("DeepseekV32ForCausalLM", SPARSE),
    "glm5": Case("GlmMoeDsaForCausalLM", SPARSE | GLM, {"indexer_rope_interleave": True}),
    "deepseek-v4": Case(V4, compressed_models.V4 | COMPRESSED, options=UNWARMED),
    "deepseek-v41": Case(V41, compressed_models.V41 | COMPRESSED | TWO_LEVELS, options=UNWARMED),
    "qwen3.5": Case(
        "Qwen3_5ForCausalLM",
        SMALL | HYBRID | {"layer_types": ["linear_attention", "full_attention"]},
        options=GDN,
    ),
    "mimo-v2": Case("MiMoV2FlashForCausalLM", *mimo_v2(WINDOW | {"head_dim": 192, "v_head_dim": 128})),
    # Every token takes both experts, since a choice that rounding flips would drown all else.
    "gpt-oss": Case("GptOssForCausalLM", WINDOW | {"head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "llama4": Case("Llama4ForCausalLM", SMALL | CHUNKS | {"head_dim": 128, "attention_chunk_size": 256}),
    "inkling": choosing(choosing_models.INKLING, SMALL, tokenizer_mode="hf"),  # its own mode needs a tokenizer
    "minimax-m3": choosing(choosing_models.M3, SMALL),
    "qwen3.8": choosing(choosing_models.QWEN, SMALL | HYBRID, **GDN),
    "step5": choosing(choosing_models.STEP5, WINDOW),
    # It has no linear layer, without which vLLM caches no prefix of this architecture.
    "glm5.3": choosing(choosing_models.GLM, SPARSE, enable_prefix_caching=False),
}


@pytest.fixture
def folder():
    """For a model, so that `tmp_path` keeps only logs and figures."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def saved(case, folder):
    """With weights that bfloat16 holds exactly. Returns transformers' model in float32, if that made them."""
    if case.architecture in choosing_models.FOLDERS:
        pytest.importorskip(f"transformers.models.{choosing_models.FOLDERS[case.architecture]}")
        return choosing_models.save_checkpoint(folder, case.architecture, copy.deepcopy(case.settings))
    if case.architecture != V41 and not hasattr(pytest.importorskip("transformers"), case.architecture):
        pytest.skip(f"this transformers has no {case.architecture}")
    if case.architecture in WRITTEN_OUT:
        return compressed_models.save_checkpoint(folder, case.settings)
    model = random_model(case.architecture, **copy.deepcopy(case.settings))
    for name, parameter in model.named_parameters():
        if "sink" in name:
            parameter.data.normal_(6)  # as heavy as a window of keys
        if name.endswith("self_attn.k_norm.weight"):
            parameter.data /= 8  # Gemma 4's scores have no other scale
        parameter.data.copy_(parameter.bfloat16())
    save_model(model, folder, case.published)
    return model


def serve(engines, case, folder, rounds, logs, **options):
    """Side by side. Returns the results of those that served, and the end of each other one's log."""
    options = {"model": str(folder), "dtype": "bfloat16", "skip_tokenizer_init": True} | options | case.options
    if drafts := options.get("speculative_config"):
        options["speculative_config"] = drafts | {"model": str(folder)}
        # Beside a draft model, stock too gives a prompt the logprobs of other tokens.
        rounds = [[(prompt, new, False) for prompt, new, _ in requests] for requests in rounds]
    work = {"options": options, "rounds": rounds, "has_streams": case.architecture in WRITTEN_OUT}
    (job := folder / "job.json").write_text(json.dumps(work))
    results, failures, processes, deadline = {}, [], {}, time.monotonic() + SECONDS
    with contextlib.ExitStack() as running:
        for name in engines:
            switches = {"PAGEFOLD_VLLM": name == "pagefold", "VLLM_BATCH_INVARIANT": case.invariant}
            environment = environment_with_tests() | {key: str(int(on)) for key, on in switches.items()}
            command = [sys.executable, "-uX", "faulthandler", TESTS / "programs/serve_vllm.py", job, folder / name]
            log = running.enter_context((logs / f"{name}.log").open("w"))
            processes[name] = running.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
            running.callback(processes[name].kill)
        for name, process in processes.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            lines = (logs / f"{name}.log").read_text(errors="replace").splitlines()
            print(*(line[line.index("pagefold runs") :] for line in lines if "pagefold runs" in line), sep="\n")
            if process.returncode == 0:
                results[name] = json.loads((folder / name).read_text())
            else:
                end = "ran out of time" if process.returncode is None else f"ended with status {process.returncode}"
                failures.append("\n".join([f"The {name} engine {end}:", *lines[-80:]]))
    return results, failures


def draw(count, seed):
    return random.Random(seed).choices(range(3, SMALL["vocab_size"]), k=count)


def publish(logs, lines):
    (logs / "figures.txt").write_text(text := "".join(f"{line}\n" for line in lines))
    print(text)


# A prefix is cached. Requests that share it then run beside prompts of up to five chunks, and end at different steps.
# Last, two of them run alone.
PREFIX = draw(600, "prefix")
SHARING = [(PREFIX + draw(5 + 15 * index, index), 40 + 5 * index, False) for index in range(12)]
MIXED = SHARING + [(draw(length, length), 64, True) for length in (1, 17, 130, 900, 2100)]
ALONE = 15, 11
ROUNDS = [[(PREFIX, 1, False)], MIXED, *([MIXED[index]] for index in ALONE)]
SHARED_CARD = {"kv_cache_memory_bytes": 1 << 29, "gpu_memory_utilization": 0.01}  # which must then only be free
LIMITED = {"max_model_len": 4096, "max_num_seqs": 12, "max_num_batched_tokens": 512, "enable_prefix_caching": True}


def reference(case, folder, model, dtype):
    """From a prompt and its answer to the model that scores them, on the GPU if there is one."""
    device, is_sparse = "cuda" if torch.cuda.is_available() else "cpu", "index_topk" in case.settings
    if case.architecture in WRITTEN_OUT:
        written_out = WRITTEN_OUT[case.architecture](folder, dtype, device=device)
    elif case.architecture in choosing_models.FOLDERS:
        model, is_sparse = choosing_models.with_weights_in(copy.deepcopy(model), dtype).to(device), False
    elif dtype == torch.float32:
        model.to(device)
    else:
        model = type(model).from_pretrained(folder, dtype=dtype, attn_implementation="eager").to(device)

    def logits(ids, prompt_length, cached):
        if case.architecture in WRITTEN_OUT:
            return written_out(ids[0], hit=cached)[None]
        if is_sparse:  # as in vLLM, an indexer's keys are FP8, and on a GPU its queries too
            with RoundingQueries() if device == "cuda" else contextlib.nullcontext():
                return cached_as_in_vllm(model)(ids).logits
        if window := (case.published or {}).get("rswa_window"):
            key = torch.arange(ids.shape[1], device=device)
            seen = (key <= key[:, None]) & ((key < prompt_length) | (key[:, None] - key < window))
            return model(ids, attention_mask=torch.where(seen, 0.0, -torch.inf)[None, None]).logits
        return (with_cache_format(model, "nvfp4") if case.options is NVFP4 else model)(ids).logits

    def forward(ids, **request):
        return SimpleNamespace(logits=logits(ids.to(device), **request).cpu())

    return lambda prompt, answer: functools.partial(forward, prompt_length=len(prompt), cached=answer["cached"])


def gaps(scorer, prompts, answers):
    pairs = zip(prompts, answers, strict=True)
    return [distance(scorer(prompt, each), prompt, each["tokens"], each["logprobs"]) for prompt, each in pairs]


def distances(scorer, answers):
    """Means, by the keys of `LIMITS`."""
    prompts, counts, _ = zip(*MIXED, strict=True)
    pairs = list(zip(gaps(scorer, prompts, answers), counts, strict=True))
    earlier = torch.cat([each[:-new] for each, new in pairs])
    return {
        "prompts": float(earlier.mean()) if len(earlier) else 0.0,
        "new tokens": float(torch.cat([each[-new:] for each, new in pairs]).mean()),
        "worst request": float(torch.stack([each.mean() for each, _ in pairs]).max()),
    }


def distance_of_a_fault(scorer, answers):
    """Of the new tokens, had attention read other keys in a fifth of the prefix, which only full layers see."""
    wrong = [prompt[:128] + draw(128, "wrong") + prompt[256:] for prompt, *_ in SHARING[:4]]
    return float(torch.cat(gaps(scorer, wrong, answers[:4])).mean())


def rescored(scorer, answers):
    """The same tokens, with the logprobs that `scorer` gives them."""
    return [
        each | {"logprobs": logprobs_of(scorer(prompt, each), prompt, each["tokens"])[-len(each["logprobs"]) :]}
        for (prompt, *_), each in zip(MIXED, answers, strict=True)
    ]


def stock_serves(case):
    """Its indexer needs DeepGEMM, and its NVFP4 nvcc. V4, V4.1 and `choosing_models` are not tried on it."""
    if case.architecture in choosing_models.FOLDERS:
        return False
    if "index_topk" not in case.settings:
        return case.options is not NVFP4
    bundled = Path(importlib.util.find_spec("vllm").origin).with_name("third_party") / "deep_gemm"
    has_deep_gemm = importlib.util.find_spec("deep_gemm") or any(bundled.glob("*.so"))
    return has_deep_gemm and torch.cuda.is_available() and case.architecture not in WRITTEN_OUT


def compare(case, folder, logs, **options):
    """Returns the result of pagefold's engine.

    The reference in bfloat16 sets a limit too for sparse models, and for R-SWA, whose decodes stock gets far off.
    For NVFP4 it sets the only one, and both references round their keys and values to that format.
    """
    model, engines = saved(case, folder), ["pagefold", "stock"] if stock_serves(case) else ["pagefold"]
    results, failures = serve(engines, case, folder, ROUNDS, logs, **SHARED_CARD | LIMITED | options)
    answers = {name: result["rounds"][1]["answers"] for name, result in results.items()}
    if ("index_topk" in case.settings or case.published is RSWA or len(engines) == 1) and "pagefold" in answers:
        rounding = reference(case, folder, model, torch.bfloat16)
        answers["the reference in bfloat16"] = rescored(rounding, answers["pagefold"])
    exact = reference(case, folder, model, torch.float32)
    figures = {name: distances(exact, each) for name, each in answers.items()}
    lines = [f"{name}: " + ", ".join(f"{key} {each[key]:.4f}" for key in LIMITS) for name, each in figures.items()]
    if failures:
        publish(logs, lines)
        pytest.fail("\n\n".join(failures), pytrace=False)
    fault = distance_of_a_fault(exact, answers["pagefold"])
    publish(logs, [*lines, f"with wrong keys: new tokens {fault:.4f}"])

    ours, *others = figures.values()
    theirs = {key: min(each[key] for each in others) for key in LIMITS}
    assert all(ours[key] <= limit * theirs[key] for key, limit in LIMITS.items()), figures
    assert fault > 2 * LIMITS["new tokens"] * theirs["new tokens"], "this case would not notice a fault"
    for name, result in results.items():
        _, mixed, *_ = result["rounds"]
        hits = all(each["cached"] >= 256 for each in mixed["answers"][: len(SHARING)])
        assert hits == case.options.get("enable_prefix_caching", True), name
        assert bool({"attention", "sparse_attention"} & mixed["calls"].keys()) == (name == "pagefold")
    result = results["pagefold"]
    if case.invariant:
        assert [each["answers"][0]["logprobs"] for each in result["rounds"][2:]] == [
            answers["pagefold"][index]["logprobs"] for index in ALONE
        ]
    if "speculative_config" in case.options:  # the model drafts for itself, and a drafter's faults would only cost time
        accepted, drafted = (result["metrics"][f"vllm:spec_decode_num_{each}_tokens"] for each in ("accepted", "draft"))
        assert accepted > 0.8 * drafted
    return result


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_logprobs_are_as_close_as_stocks(name, folder, tmp_path):
    result = compare(CASES[name], folder, tmp_path)
    assert result["full graphs"] == (name != "llama4")  # vLLM keeps chunked attention out of them, for any backend
    if name in ("deepseek-v32", "glm5"):  # every key of the prefix's first chunk is picked, but not of its second
        assert {"attention", "sparse_attention"} <= result["rounds"][0]["calls"].keys()
    if result["full graphs"] and "speculative_config" not in CASES[name].options:  # a drafter may begin outside them
        (_, steps, _), calls = MIXED[ALONE[-1]], result["rounds"][-1]["calls"]
        assert calls.get("plan", 0) + calls.get("sparse_attention", 0) < steps / 4, "decodes run outside the graphs"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the CPU's vLLM")
@pytest.mark.parametrize("name", ["llama", "llama-nvfp4"])
def test_the_comparison_also_runs_on_the_cpu(name, folder, tmp_path):
    compare(CASES[name], folder, tmp_path, enforce_eager=True, block_size=32)


def fill(case, folder, logs, length, requests, **options):
    """Two long prompts in the largest chunks, and then a step of that size in which all requests follow one of them."""
    saved(case, folder)
    step, first = 64 * requests, draw(length, "first")
    rounds = [
        [(first, 8, False), (draw(length, "second"), 8, False)],
        [(first + draw(64, index), 8, False) for index in range(requests)],
    ]
    options |= {"max_model_len": length + 128, "max_num_seqs": requests, "max_num_batched_tokens": step}
    results, failures = serve(["pagefold"], case, folder, rounds, logs, **options)
    if failures:
        pytest.fail(*failures, pytrace=False)
    served, share = results["pagefold"]["rounds"], results["pagefold"]["share in use"]
    publish(logs, [f"{share:.4f} of the card was in use at the end"])
    assert all({"attention", "sparse_attention"} & each["calls"].keys() for each in served)
    assert [each["cached"] for each in served[1]["answers"]] == [length] * requests
    logprobs = [value for each in served for answer in each["answers"] for value in answer["logprobs"]]
    assert len(logprobs) == 8 * (2 + requests) and all(map(math.isfinite, logprobs))
    return share


@pytest.mark.gpu
@pytest.mark.skipif(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1") != "1", reason="needs the GPU to itself")
@pytest.mark.parametrize(
    ("name", "heads"), [("llama", (64, 8)), ("deepseek-v3", (128, 128)), ("deepseek-v32", (128, 128))]
)
def test_a_full_card_does_not_run_out(name, heads, folder, tmp_path):
    """With vLLM's default sizing, and the largest models' heads, so that attention takes most of a step's memory."""
    settings = CASES[name].settings | dict(zip(("num_attention_heads", "num_key_value_heads"), heads, strict=True))
    torch.cuda.empty_cache()  # of earlier tests
    assert fill(CASES[name]._replace(settings=settings), folder, tmp_path, 61440, 256) > 0.85
