"""SGLang's real engine, and the comparison of its answers with transformers'."""

import collections
import copy
import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support import environment_with_tests
from support.servers import server

_SPEC = importlib.util.find_spec("sglang")
needs_sglang = pytest.mark.skipif(_SPEC is None, reason="run `make test-sglang`")

NEW_TOKENS = 8
OPTIONS = {
    "attention_backend": "pagefold",
    "device": "cpu",
    "dtype": "float32",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "context_length": 512,
    "max_total_tokens": 4096,
    "max_running_requests": 8,
    "host": "127.0.0.1",
}
ON_A_GPU = {"device": "cuda", "dtype": "bfloat16", "disable_overlap_schedule": False, "chunked_prefill_size": 512}
ON_A_GPU |= {"context_length": 2048, "max_total_tokens": 16384, "max_running_requests": 16, "sleep_on_idle": True}
_MODELS = (
    "llama",
    "llama4",
    "llama_eagle",
    "llama_eagle3",
    "gemma2",
    "gemma3_causal",
    "gemma3_mm",
    "gemma4_causal",
    "gemma4_mm",
    "gpt_oss",
    "deepseek_v2",
    "deepseek_nextn",
)


def environment(folder, device="cpu"):
    """With no socket but on loopback. Importing SGLang's other models would take most of a start."""
    files = (Path(_SPEC.origin).parent / "srt/models").glob("*.py")
    on_a_cpu = {"SGLANG_USE_CPU_ENGINE": "1", "TRITON_INTERPRET": "1"} if device == "cpu" else {}
    return environment_with_tests() | {
        **on_a_cpu,
        "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(file.stem for file in files if file.stem not in _MODELS),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }


class Served(NamedTuple):
    answers: list[list[dict]]  # by round and request
    calls: collections.Counter  # the words of `programs/serve_sglang.py`

    def cached(self):
        return [[answer["meta_info"]["cached_tokens"] for answer in answers] for answers in self.answers]

    def by(self, model, rounds):
        """The same tokens, with the logprobs that `model` gives them."""
        answers = copy.deepcopy(self.answers)
        for prompt, answer in _pairs(rounds, answers):
            tokens = answer["output_ids"]
            own = _logprobs(model, prompt, tokens)[range(len(tokens)), tokens].tolist()
            answer["meta_info"]["output_token_logprobs"] = [(*each, None) for each in zip(own, tokens, strict=True)]
        return self._replace(answers=answers)


def serve(folder, model, rounds, new_tokens=NEW_TOKENS, **options):
    """`rounds` are keywords of `Engine.generate`, or lists of prompts. Every layer must have called pagefold."""
    rounds = [each if isinstance(each, dict) else {"input_ids": each} for each in rounds]
    options = OPTIONS | {"model_path": str(model), "skip_tokenizer_init": True} | options
    (folder / "job.json").write_text(json.dumps({"options": options, "rounds": rounds, "new_tokens": new_tokens}))
    command = [sys.executable, "-m", "programs.serve_sglang", str(folder)]
    # SGLang ends a failed start by signalling its parent process.
    with (folder / "engine.log").open("w") as log:
        variables = environment(folder, options["device"])
        subprocess.run(command, env=variables, stdout=log, stderr=log, start_new_session=True)
    assert (folder / "answers.json").exists(), (folder / "engine.log").read_text()[-4000:]
    calls = collections.Counter((folder / "calls").read_text().split())
    # A prefill's graph attends without calling the layer.
    assert calls["attention"] and (calls["attention"] == calls["layer"] or options["device"] == "cuda")
    return Served(json.loads((folder / "answers.json").read_text()), calls)


def http_server(folder, options):
    """On loopback, with the overlap scheduler. It logs to `server.log`."""
    ours = {name: value for name, value in options.items() if name not in ("host", "disable_overlap_schedule")}
    words = (f"--{name.replace('_', '-')} {'' if value is True else value}" for name, value in ours.items())
    return server("sglang.launch_server", " ".join(words), environment(folder, ours["device"]), folder / "server.log")


def prompts(vocabulary=90):
    """Two rounds. The second repeats one prompt, and leaves another at two depths of the radix tree."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(5, vocabulary, (142,), generator=generator)
    short, long, other, tail = (each.tolist() for each in tokens.split([5, 75, 41, 21]))
    return [[short, long, other], [long[:50] + tail, long[:33] + tail, other]]


def rounding_its_cache(model, dtype):
    """`model`, with its keys and values rounded to `dtype`."""
    from transformers import DynamicCache

    def forward(tokens):
        cache = DynamicCache(config=model.config)
        cache.update = lambda k, v, *_, **__: tuple(each.to(dtype).to(each.dtype) for each in (k, v))
        return model(tokens, past_key_values=cache)

    return forward


def _pairs(rounds, answers):
    return (pair for each in zip(rounds, answers, strict=True) for pair in zip(*each, strict=True))


@torch.no_grad()
def _logprobs(model, prompt, tokens):
    return model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].float().log_softmax(1)


def errors(model, prompt, answer):
    """Of each new token's logprob, which must also be the best that `model` has there, or as good."""
    logprobs, tokens, _ = zip(*answer["meta_info"]["output_token_logprobs"], strict=True)
    exact, found = _logprobs(model, prompt, tokens), torch.tensor(logprobs)
    return torch.maximum((exact[range(len(tokens)), tokens] - found).abs(), exact.amax(1) - found)


def all_errors(model, rounds, served):
    return torch.cat([errors(model, *pair) for pair in _pairs(rounds, served.answers)])
