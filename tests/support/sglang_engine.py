"""SGLang's real engine on the CPU, and the comparison of its answers with transformers'."""

import collections
import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support import environment_with_tests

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
_MODELS = (
    "llama",
    "llama4",
    "llama_eagle",
    "gemma2",
    "gemma3_causal",
    "gemma3_mm",
    "gemma4_causal",
    "gemma4_mm",
    "gpt_oss",
    "deepseek_v2",
)


def environment(folder):
    """With no socket but on loopback. Importing SGLang's other models would take most of a start."""
    files = (Path(_SPEC.origin).parent / "srt/models").glob("*.py")
    return environment_with_tests() | {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(file.stem for file in files if file.stem not in _MODELS),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "TRITON_INTERPRET": "1",
    }


class Served(NamedTuple):
    answers: list[list[dict]]  # by round and request
    calls: collections.Counter  # the words of `programs/serve_sglang.py`

    def cached(self):
        return [[answer["meta_info"]["cached_tokens"] for answer in answers] for answers in self.answers]


def serve(folder, model, rounds, new_tokens=NEW_TOKENS, **options):
    """`rounds` are keywords of `Engine.generate`, or lists of prompts. Every layer must have called pagefold."""
    rounds = [each if isinstance(each, dict) else {"input_ids": each} for each in rounds]
    options = OPTIONS | {"model_path": str(model), "skip_tokenizer_init": True} | options
    (folder / "job.json").write_text(json.dumps({"options": options, "rounds": rounds, "new_tokens": new_tokens}))
    command = [sys.executable, "-m", "programs.serve_sglang", str(folder)]
    # SGLang ends a failed start by signalling its parent process.
    ran = subprocess.run(command, env=environment(folder), capture_output=True, text=True, start_new_session=True)
    assert (folder / "answers.json").exists(), (ran.stdout + ran.stderr)[-3000:]
    calls = collections.Counter((folder / "calls").read_text().split())
    assert calls["attention"] == calls["layer"] > 0
    return Served(json.loads((folder / "answers.json").read_text()), calls)


def prompts(vocabulary=90):
    """Two rounds. The second repeats one prompt, and leaves another at two depths of the radix tree."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(5, vocabulary, (142,), generator=generator)
    short, long, other, tail = (each.tolist() for each in tokens.split([5, 75, 41, 21]))
    return [[short, long, other], [long[:50] + tail, long[:33] + tail, other]]


def errors(model, prompt, answer):
    """Of each new token's logprob, which must also be the best that `model` has there, or as good."""
    logprobs, tokens, _ = zip(*answer["meta_info"]["output_token_logprobs"], strict=True)
    with torch.no_grad():
        exact = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    found = torch.tensor(logprobs)
    return torch.maximum((exact[range(len(tokens)), tokens] - found).abs(), exact.amax(1) - found)


def all_errors(model, rounds, served):
    pairs = (pair for each in zip(rounds, served.answers, strict=True) for pair in zip(*each, strict=True))
    return torch.cat([errors(model, *pair) for pair in pairs])
