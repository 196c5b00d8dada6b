"""Import this before vLLM: it keeps vLLM in one process, on loopback, and from reporting usage."""

import collections
import contextlib
import importlib.util
import os
from unittest import mock

import pytest
import torch

import pagefold as pf
from pagefold._core.attention import Repeat

HAS_VLLM = importlib.util.find_spec("vllm") is not None
needs_vllm = pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM: run `make test-vllm`")

os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}

_HOOKS = "check_and_update_config update_block_size_for_backend get_attn_backend_cls"


@contextlib.contextmanager
def plugin_variable(value):
    """vLLM loads its plugins anew with PAGEFOLD_VLLM set so, and is as it was afterwards."""
    from vllm import ModelRegistry, plugins
    from vllm.platforms import current_platform
    from vllm.v1.attention import selector
    from vllm.v1.attention.backends import registry
    from vllm.v1.attention.backends.mla.prefill import registry as prefill_registry
    from vllm.v1.attention.backends.mla.prefill import selector as prefill_selector

    from pagefold.engines.vllm._plugin import _MODELS

    with mock.patch.dict(os.environ), pytest.MonkeyPatch.context() as patch:  # vLLM sets variables for some models
        patch.setenv("PAGEFOLD_VLLM", value)
        patch.setattr(plugins, "plugins_loaded", False)
        patch.setattr(registry, "_ATTN_OVERRIDES", {})
        patch.setattr(prefill_registry, "_MLA_PREFILL_OVERRIDES", {})
        for name in _MODELS.keys() & ModelRegistry.models.keys():
            patch.setitem(ModelRegistry.models, name, ModelRegistry.models[name])
        for hook in _HOOKS.split():
            patch.setattr(type(current_platform), hook, getattr(current_platform, hook))
        try:
            yield
        finally:
            selector._cached_get_attn_backend.cache_clear()
            prefill_selector._auto_select_mla_prefill_backend.cache_clear()


def count_calls(monkeypatch):
    """A counter, by name, of pagefold's calls from now on."""
    calls = collections.Counter()

    def counted(name, function):
        def call(*arguments, **options):
            calls[name] += 1
            return function(*arguments, **options)

        return call

    for name in ("plan", "append", "attention", "sparse_attention"):
        monkeypatch.setattr(pf, name, counted(name, getattr(pf, name)))
    monkeypatch.setattr(Repeat, "__call__", counted("attention", Repeat.__call__))
    return calls


def _expected(model, prompt, tokens):
    """transformers' logprobs after each token, and those of the tokens that follow."""
    ids = torch.tensor([*prompt, *tokens])
    with torch.no_grad():
        expected = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
    return expected, expected.gather(1, ids[1:, None])[:, 0]


def logprobs_of(model, prompt, tokens):
    return _expected(model, prompt, tokens)[1]


def distance(model, prompt, tokens, logprobs):
    return (torch.as_tensor(logprobs) - logprobs_of(model, prompt, tokens)[-len(logprobs) :]).abs()


def assert_logprobs(model, prompt, tokens, logprobs, tolerance=1e-4):
    """`logprobs` are what transformers' `model` gives the last of `prompt + tokens`, and `tokens` are its choice."""
    expected, chosen = _expected(model, prompt, tokens)
    torch.testing.assert_close(torch.tensor(logprobs), chosen[-len(logprobs) :], rtol=0, atol=tolerance)
    assert (expected.amax(1) - chosen)[-len(tokens) :].max() <= 2 * tolerance
