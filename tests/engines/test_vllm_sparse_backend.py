"""Sparse MLA and its indexer through vLLM's attention interface, on every device, with no engine around them."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.cases import assert_earned
from support.gpu import no_synchronising
from support.vllm_engine import count_calls
from support.vllm_interface import BACKEND, alone, needs_interface
from support.vllm_runner import DIMS, HEADS, SCALE, capture, rehearsed

import pagefold as pf

pytestmark = needs_interface

K, TOKENS, REQUESTS, WIDTH = 8, 8, 3, 3  # the table's columns
KEYS = REQUESTS * WIDTH * 16


@pytest.fixture(scope="module")
def vllm():
    with alone("_mla", "_sparse", "_indexer") as indexer:
        config = sys.modules["pagefold.engines.vllm._mla"].get_current_vllm_config()
        config.model_config.dtype, config.cache_config.block_size = torch.bfloat16, 16
        backend = sys.modules["pagefold.engines.vllm._sparse"].PagefoldSparseBackend
        yield SimpleNamespace(interface=sys.modules[BACKEND], backend=backend, Picker=indexer.Picker)


def configuration(graph_tokens=0, **attention):
    settings = SimpleNamespace(**{"indexer_kv_dtype": "auto", "hisparse_config": None} | attention)
    scheduler = SimpleNamespace(max_num_batched_tokens=TOKENS)
    graphs = Mock(max_cudagraph_capture_size=graph_tokens)
    return Mock(
        attention_config=settings, scheduler_config=scheduler, compilation_config=graphs, speculative_config=None
    )


class Runner:
    """Does what vLLM does for one layer, in lasting buffers. Its two caches are paged by different tables."""

    def __init__(self, vllm, device, cache_dtype="auto", graph_tokens=0):
        torch.manual_seed(0)
        self.vllm, self.device = vllm, device
        with torch.device(self.device):
            self._allocate(cache_dtype)
        self.picker, spec = vllm.Picker(configuration(), 128, K), SimpleNamespace(block_size=16)
        self.builder = vllm.backend.get_builder_cls()(spec, ["layer"], configuration(graph_tokens), self.q.device)

    def _allocate(self, cache_dtype):
        self.offsets, self.lens = torch.zeros(REQUESTS + 1).int(), torch.zeros(REQUESTS).int()
        self.tables = [torch.randperm(REQUESTS * WIDTH).int().view(REQUESTS, WIDTH) for _ in range(2)]
        self.slots, self.index_slots = ((table[..., None] * 16 + torch.arange(16)).flatten() for table in self.tables)
        # Every cache holds these exactly. The scores are whole numbers, so their order is exact too.
        self.latents, self.index_keys = (
            torch.randint(-8, 9, (KEYS, 1, 576)) / 4,
            torch.randint(-8, 9, (KEYS, 128)) * 1.0,
        )
        self.index_q, self.weights = torch.randint(-2, 3, (TOKENS, 16, 128)) * 1.0, torch.randint(-4, 9, (TOKENS, 16))
        self.q, self.weights = torch.randn(TOKENS, HEADS, 576).bfloat16(), self.weights.float()

        absent = ("alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name", "kv_b_proj")
        shape = {"num_heads": HEADS, "head_size": 576, "num_kv_heads": 1, "qk_head_dim": 192, **DIMS}
        unshared, self.picks = torch.zeros(2, TOKENS, K).int()  # a drafter's buffer is replaced
        impl = self.vllm.backend.get_impl_cls()(
            unshared, **shape | dict.fromkeys(absent), scale=SCALE, kv_cache_dtype=cache_dtype, attn_type="decoder"
        )
        width = {"auto": 2 * 576, "fp8": 576, "fp8_ds_mla": 656}[cache_dtype]
        pages, self.index_pages = (torch.full((KEYS // 16, 16, each), 255, dtype=torch.uint8) for each in (width, 132))
        pages, scale = pages.view(torch.bfloat16) if cache_dtype == "auto" else pages, torch.tensor(0.5)
        indexer = SimpleNamespace(topk_indices_buffer=self.picks)
        self.layer = SimpleNamespace(impl=impl, kv_cache=pages, _k_scale=scale, indexer=indexer)
        latents, rotated = self.latents.bfloat16().split([512, 64], 2)
        impl.do_kv_cache_update(latents[:, 0], rotated, pages, self.slots, cache_dtype, scale)

    def schedule(self, requests):
        """Pairs of new tokens and keys."""
        new, lens = torch.tensor(requests).T
        self.offsets[1:], self.lens[:], self.requests = new.cumsum(0), lens, requests

    def build(self, **changes):
        new, lens = zip(*self.requests, strict=True)
        sizes = self.offsets, None, self.lens, REQUESTS, TOKENS, max(new), max(lens)
        pairs = zip(self.tables, (self.slots, self.index_slots), strict=True)
        return [
            self.builder.build(0, self.vllm.interface.CommonAttentionMetadata(*sizes, *p, **changes)) for p in pairs
        ]

    def forward(self, q, steps):
        index_q = self.index_q.to(torch.float8_e4m3fn)
        self.picker(index_q, self.weights, self.index_keys, self.index_pages, steps[1], self.picks)
        return self.layer.impl.forward_mqa(q.split([512, 64], 2), None, steps[0], self.layer)[0]

    def check(self, out):
        chosen, token = torch.full((TOKENS, K), -1), 0
        for request, (new, length) in enumerate(self.requests):
            first = request * WIDTH * 16
            for seen in range(length - new + 1, length + 1):
                scores = self.weights[token] @ (self.index_q[token] @ self.index_keys[first : first + seen].T).relu()
                chosen[token, : min(seen, K)] = first + scores.argsort(descending=True, stable=True)[:K]
                token += 1

        def exact(values):
            keys = pf.Selection(pf.Cache(self.latents, values), chosen.to(self.device))
            return pf.reference.sparse_attention(self.q.float(), keys, scale=SCALE, return_lse=True)

        (expected, lse), (magnitude, _) = exact(self.latents[..., :512]), exact(self.latents[..., :512].abs())
        assert_earned(out, lse.float(), expected, lse, magnitude, torch.bfloat16)  # vLLM takes no LSE


MIXED = [(1, 40), (4, 10), (0, 0)]  # and three rows of padding
SHORT = [(1, K), (4, 6), (0, 0)]


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "fp8_ds_mla"])
def test_tokens_attend_to_their_picks(vllm, device, cache_dtype):
    runner = Runner(vllm, device, cache_dtype)
    runner.schedule(MIXED)
    runner.check(runner.forward(runner.q, runner.build()))


@pytest.mark.parametrize(
    ("cache_dtype", "requests", "dense"),
    [
        ("auto", SHORT, True),
        ("fp8", SHORT, True),
        ("fp8_ds_mla", SHORT, False),
        ("auto", [(1, K + 1), *SHORT[1:]], False),
        ("auto", [(1, 3), (1, 1), (1, 2)], False),  # a drafter may lengthen these
    ],
)
def test_attention_is_dense_where_every_key_is_picked(vllm, device, monkeypatch, cache_dtype, requests, dense):
    runner, calls = Runner(vllm, device, cache_dtype), count_calls(monkeypatch)
    runner.schedule(requests)
    steps = runner.build()
    for _ in range(2):  # layers
        runner.check(runner.forward(runner.q, steps))
    assert (calls["plan"], calls["attention"], calls["sparse_attention"]) == ((1, 2, 0) if dense else (0, 0, 2))
    assert not sys.modules["pagefold.engines.vllm._sparse"]._offered  # or a drafter's later step would take them


def test_a_drafter_advances_the_lengths_in_place(vllm, device):
    runner = Runner(vllm, device)
    runner.schedule([(1, 32), (1, 3), (1, 16)])
    runner.forward(runner.q, steps := runner.build())
    runner.schedule([(1, 33), (1, 4), (1, 17)])
    for step in steps:
        runner.builder.update_draft_decode_metadata(step)
    runner.check(runner.forward(runner.q, steps))


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8_ds_mla"])
def test_a_graph_follows_later_steps(vllm, device, cache_dtype):
    runner = Runner(vllm, device, cache_dtype, graph_tokens=TOKENS)
    runner.schedule([(2, 2), (2, 2), (4, 4)])
    steps = runner.build()
    graph = capture(runner, runner.q, steps) if device == "cuda" else None
    for requests in (MIXED, [(3, 48), (1, 1), (4, 30)]):
        runner.schedule(requests)
        for step in steps:  # without a GPU, a replay is to run all that was captured again
            step.batch.forget()
            step.owners.forget()
        runner.check(graph() if graph else runner.forward(runner.q, steps))


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [MIXED, SHORT])
def test_a_step_does_not_wait_for_the_gpu(vllm, requests):
    runner = Runner(vllm, "cuda")
    runner.schedule(requests)
    runner.forward(runner.q, runner.build())
    with no_synchronising():
        out = runner.forward(runner.q, runner.build())
    runner.check(out)


@pytest.mark.parametrize(
    ("cache_dtype", "name"), [("auto", "bfloat16"), ("fp8", "float8_e4m3fn"), ("fp8_ds_mla", "fp8_656")]
)
def test_a_rehearsal_names_the_kernel_and_holds_the_largest_steps_memory(vllm, backend, cache_dtype, name):
    runner = Runner(vllm, backend.device, cache_dtype)
    *plans, room = rehearsed(runner.layer, runner.q.device)
    dense = [] if cache_dtype == "fp8_ds_mla" else [backend.backend] * 2
    assert [plan.explain().partition(":")[0] for plan in plans] == dense
    assert room.numel() == 128 * (2 * HEADS * (512 + 576 + 512) + 4 * K)
    text, *values = sys.modules["pagefold.engines.vllm._kinds"]._logger.info.call_args.args
    kernel = "triton" if (backend.backend, cache_dtype) == ("hopper", "fp8") else backend.backend
    assert (text % tuple(values)).endswith(f"{HEADS} heads of 576/512 ({name} pages of 16) on {kernel}")


def test_long_contexts_make_the_indexers_scores_the_most_memory(vllm):
    config = configuration()
    config.model_config.max_model_len = 2**17
    assert Runner(vllm, "cpu").layer.impl.unprofiled_elements(config) * 2 == TOKENS * 8 * (2**17 + K)


@pytest.mark.parametrize("changes", [{"causal": False}, {"mm_req_doc_ranges": {1: [(2, 8)]}}], ids=str)
def test_a_step_that_is_not_causal_is_refused(vllm, changes):
    runner = Runner(vllm, "cpu")
    runner.schedule(MIXED)
    with pytest.raises(ValueError, match="indexer is causal"):
        runner.build(**changes)


@pytest.mark.parametrize(
    ("head", "settings", "said"),
    [
        (64, {}, "index_head_dim=64"),
        (128, {"indexer_kv_dtype": "mxfp4"}, "indexer_kv_dtype=mxfp4"),
        (128, {"hisparse_config": Mock()}, "hisparse_config"),
    ],
)
def test_another_indexer_is_refused(vllm, head, settings, said):
    with pytest.raises(ValueError, match=said):
        vllm.Picker(configuration(**settings), head, K)
