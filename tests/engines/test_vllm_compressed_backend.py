"""What pagefold puts into DeepSeek-V4's and V4.1's layers, through vLLM's attention interface, on every device."""

import itertools
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.cases import assert_earned
from support.vllm_interface import BACKEND, alone, needs_interface
from support.vllm_runner import capture, rehearsed

import pagefold as pf

pytestmark = needs_interface

HEADS, WINDOW, K, TOKENS, REQUESTS, LONGEST = 8, 6, 4, 12, 3, 512
MIXED = [(1, 300), (9, 130), (0, 0)]  # new tokens and keys, and two rows of padding


@pytest.fixture(scope="module")
def vllm():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "vllm.v1.kv_cache_layout", Mock())
        with alone("_mla", "_sparse", "_indexer", "_compressed", "_compressor", "_compressed_layer") as layer:
            sys.modules["vllm"].__version__ = "0.36.0"
            names = {"caches": "_compressed", "indexer": "_indexer", "compressor": "_compressor"}
            modules = {name: sys.modules[f"pagefold.engines.vllm.{file}"] for name, file in names.items()}
            yield SimpleNamespace(interface=sys.modules[BACKEND], layer=layer, **modules)


def configuration(cache_dtype="auto"):
    return Mock(
        attention_config=Mock(indexer_kv_dtype="auto", hisparse_config=None),
        cache_config=Mock(cache_dtype=cache_dtype, block_size=256),
        compilation_config=Mock(
            max_cudagraph_capture_size=TOKENS, static_forward_context={"": Mock(window_size=WINDOW)}
        ),
        model_config=Mock(dtype=torch.bfloat16, is_mm_prefix_lm=False),
        parallel_config=Mock(decode_context_parallel_size=1, prefill_context_parallel_size=1, use_ubatching=False),
        scheduler_config=Mock(max_num_batched_tokens=TOKENS),
        speculative_config=None,
    )


class Group:
    """One of vLLM's groups of caches, with its own table. `slots[r, e]` is where a request's entry lies."""

    def __init__(self, runner, backend, tokens, ratio=1):
        self.runner, self.page_size, self.ratio, pages = runner, tokens // ratio, ratio, REQUESTS * LONGEST // tokens
        self.table = torch.randperm(pages).int().view(REQUESTS, -1).to(runner.device)
        self.slots = (
            (self.table[..., None] * self.page_size + torch.arange(self.page_size).to(self.table)).flatten(1).long()
        )
        self.slot_mapping = self.slots.new_full((TOKENS,), -1)
        spec = SimpleNamespace(block_size=tokens, tokens_per_state=ratio)
        self.builder = backend.get_builder_cls()(spec, [""], configuration(), self.table.device)

    def pages(self, width, dtype=torch.uint8):
        """Of NaN, and apart, as in a block that layers share."""
        size = self.page_size * width
        block = torch.full(
            (self.table.numel(), size * dtype.itemsize + 64), 255, dtype=torch.uint8, device=self.runner.device
        )
        return block.view(dtype)[:, :size].unflatten(1, (-1, width))

    def filled(self, width, name):
        """Pages, and the values that they hold exactly."""
        values = torch.randint(-4, 5, (*self.slots.shape, 128 if width == 132 else 512)).to(self.runner.device) / 4
        pages = self.pages(width, torch.bfloat16 if name is None else torch.uint8)
        cache = pf.Cache.latent(pages, 512) if name is None else pf.Cache.packed(pages, name)
        pf.append(cache, values.flatten(0, 1)[:, None].bfloat16(), None, self.slots.flatten())
        return pages, values

    def build(self, causal=True, has_slots=True, **extras):
        runner, (new, lens) = self.runner, zip(*self.runner.requests, strict=True)
        self.slot_mapping.fill_(-1)
        for token, (request, position) in enumerate(runner.places if has_slots else ()):
            self.slot_mapping[token] = self.slots[request, position // self.ratio]
        sizes = runner.offsets, None, runner.lens, REQUESTS, TOKENS, max(new), max(lens)
        common = runner.vllm.interface.CommonAttentionMetadata(*sizes, self.table, self.slot_mapping, causal)
        return self.builder.build(0, common, **extras)


class Runner:
    def __init__(self, vllm, device):
        torch.manual_seed(0)
        self.vllm, self.device = vllm, device
        self.offsets, self.lens = (
            torch.zeros(size, dtype=torch.int32, device=device) for size in (REQUESTS + 1, REQUESTS)
        )
        self.context = vllm.layer.get_forward_context()

    def schedule(self, requests):
        new, lens = torch.tensor(requests).T
        self.offsets[1:], self.lens[:], self.requests = new.cumsum(0), lens, requests
        self.places = [(r, p) for r, (new, length) in enumerate(requests) for p in range(length - new, length)]


class Layer(Runner):
    """Attends to a window, and with a `ratio` to entries."""

    def __init__(self, vllm, device, ratio, formats=((584, "fp8_584"),) * 2):
        super().__init__(vllm, device)
        self.ratio, self.q = ratio, torch.randn(TOKENS, HEADS, 512).bfloat16().to(device)
        self.groups = {"window": Group(self, vllm.caches.WindowBackend, 32)}
        self.groups["entries"] = Group(self, vllm.caches.EntryBackend, 256, ratio or 1)
        (pages, self.keys), (entries, self.entries) = (
            g.filled(*f) for g, f in zip(self.groups.values(), formats, strict=True)
        )

        class Stock:
            indexer, scale, compress_ratio, padded_heads, window_size = None, 0.1, ratio, HEADS, WINDOW
            attn_sink, topk_indices_buffer = torch.randn(HEADS).to(device), torch.full((TOKENS, K), -1, device=device)
            (swa_bytes_per_token, _), (compressed_bytes_per_token, _) = formats

            def __init__(self, config):
                self.swa_cache_layer = Mock(
                    prefix="window", kv_cache=pages, block_size=32, cache_config=config.cache_config
                )

        class Served(vllm.layer.CompressedLayer, Stock):
            backend_cls = vllm.caches.EntryBackend

            def entries_owner(self):
                return Mock(prefix="entries", kv_cache=entries, compress_ratio=ratio) if ratio else None

        self.layer = Served(configuration("auto" if formats[0][1] else "bfloat16"))

    def build(self, causal=True, **extras):
        self.layer.topk_indices_buffer.fill_(-1)
        for token, (_, position) in enumerate(self.places if self.ratio else ()):
            picks = torch.randperm((position + 1) // self.ratio)[:K]
            self.layer.topk_indices_buffer[token, : len(picks)] = picks
        return {"window": self.groups["window"].build(causal, **extras), "entries": self.groups["entries"].build()}

    def forward(self, q, steps):
        self.context.attn_metadata, out = steps, torch.empty_like(q)
        self.layer.forward_mqa(q, None, None, out)
        return out

    def check(self, out, window=lambda request, position: range(max(position + 1 - WINDOW, 0), position + 1)):
        chosen, first_entry = torch.full((TOKENS, 32), -1), REQUESTS * LONGEST
        for token, (request, position) in enumerate(self.places):
            picks = [each for each in self.layer.topk_indices_buffer[token].tolist() if each >= 0]
            picks = range((position + 1) // 128) if self.ratio == 128 else picks
            row = [request * LONGEST + each for each in window(request, position)]
            row += [first_entry + request * self.entries.shape[1] + each for each in picks]
            chosen[token, : len(row)] = torch.tensor(row)
        keys = torch.cat([self.keys.flatten(0, 1), self.entries.flatten(0, 1)])[:, None]

        def exact(values):
            selection, sinks = pf.Selection(pf.Cache(keys, values), chosen.to(self.device)), self.layer.attn_sink
            return pf.reference.sparse_attention(
                self.q.float(), selection, scale=0.1, sink_logits=sinks, return_lse=True
            )

        (expected, lse), (magnitude, _) = exact(keys), exact(keys.abs())
        assert_earned(out, lse.float(), expected, lse, magnitude, torch.bfloat16)  # vLLM takes no LSE


@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_a_graph_attends_to_the_windows_and_entries_of_later_steps(vllm, device, ratio):
    runner = Layer(vllm, device, ratio)
    runner.schedule([(4, 4)] * 3)
    steps = runner.build()
    graph = capture(runner, runner.q, steps) if device == "cuda" else None
    for requests in (MIXED, [(3, 3), (1, 512), (8, 260)]):
        runner.schedule(requests)
        steps = runner.build()
        runner.check(graph() if graph else runner.forward(runner.q, steps))


@pytest.mark.parametrize(
    ("version", "formats"),
    [
        ("0.32.0", [(528, "fp8_528"), (288, "nvfp4_288")]),
        ("0.33.0", [(528, "fp8_528_interleaved"), (288, "nvfp4_288_interleaved")]),
        ("0.36.0", [(512, None)] * 2),
    ],
)
def test_v41s_caches_are_read_as_each_release_writes_them(vllm, device, monkeypatch, version, formats):
    monkeypatch.setattr(sys.modules["vllm"], "__version__", version)
    runner = Layer(vllm, device, 2, formats)
    if formats[1][0] == 288:  # which holds these inexactly
        runner.entries = runner.entries.sign() * 1.5
        cache = pf.Cache.packed(runner.layer.entries_owner().kv_cache, formats[1][1])
        pf.append(cache, runner.entries.flatten(0, 1)[:, None], None, runner.groups["entries"].slots.flatten())
    runner.schedule(MIXED)
    runner.check(runner.forward(runner.q, runner.build()))
    (kind,) = runner.layer.kinds(runner.layer)
    assert kind.caches == ((formats[0][1] or "bfloat16", 32), (formats[1][1] or "bfloat16", 128))


def test_a_window_ends_where_a_replay_starts_even_in_a_graph_captured_without(vllm, device):
    runner, starts = Layer(vllm, device, 0), [298, 121, 0]
    runner.schedule(MIXED)
    captured = runner.build()
    runner.build(replay_start=torch.tensor(starts[:2], device=device))
    runner.check(runner.forward(runner.q, captured), lambda r, p: range(max(p + 1 - WINDOW, starts[r]), p + 1))


def test_a_block_of_drafts_sees_itself_and_a_window_before_it(vllm, device):
    runner, requests = Layer(vllm, device, 0), [(4, 100), (4, 6), (0, 0)]
    runner.schedule(requests)
    out = runner.forward(runner.q, runner.build(causal=False))
    runner.check(out, lambda r, _: range(max(requests[r][1] - 4 - WINDOW, 0), requests[r][1]))


def test_a_drafter_advances_its_window_in_place(vllm, device):
    runner = Layer(vllm, device, 0)
    runner.schedule([(1, 32), (1, 3), (1, 16)])
    runner.forward(runner.q, steps := runner.build())
    runner.schedule([(1, 33), (1, 4), (1, 17)])
    runner.groups["window"].builder.update_draft_decode_metadata(steps["window"])
    runner.check(runner.forward(runner.q, steps))


def test_a_rehearsal_holds_the_largest_steps_memory(vllm, device):
    runner = Layer(vllm, device, 4)
    (room,) = rehearsed(runner.layer, runner.q.device)
    assert room.numel() == 128 * (2 * HEADS * 512 + 4 * WINDOW + 8 * (32 // 4 + K))


def test_a_pair_of_tokens_has_a_slot_in_a_lasting_buffer(vllm, device):
    runner = Runner(vllm, device)
    group = Group(runner, vllm.caches.PairBackend, 64, ratio=2)
    runner.schedule([(4, 4)] * 3)
    captured = group.build().slot_mapping
    runner.schedule(MIXED)
    group.build()
    assert captured.tolist() == [int(group.slots[r, p // 2]) if p % 2 else -1 for r, p in runner.places] + [-1, -1]


def test_a_later_layer_picks_within_an_earlier_ones_blocks(vllm, device):
    runner = Runner(vllm, device)
    group, blocks = (
        Group(runner, vllm.caches.PairBackend, 64, ratio=2),
        torch.empty((TOKENS, 3), dtype=torch.int32, device=device),
    )
    (pages, keys), picks = group.filled(132, "fp8_132"), blocks.new_empty(TOKENS, K)
    runner.schedule(MIXED)
    allowed = torch.ones(TOKENS, LONGEST // 2, dtype=torch.bool)
    for writes in (True, False):
        q, weights = torch.randint(-2, 3, (TOKENS, 16, 128)) * 1.0, torch.randint(-4, 9, (TOKENS, 16)) * 1.0
        picker = vllm.indexer.Picker(configuration(), 128, K, 2, vllm.indexer.Candidates(blocks, 8, writes))
        picker(q.to(device, torch.float8_e4m3fn), weights.to(device), None, pages, group.build(), picks)
        for token, (request, position) in enumerate(runner.places):
            seen = (position + 1) // 2
            scores = (weights[token] @ (q[token] @ keys[request].cpu().T).relu()).where(allowed[token], -torch.inf)[
                :seen
            ]
            assert picks[token].tolist() == sorted(scores.argsort(descending=True, stable=True)[:K].tolist())
            best = torch.tensor([each.max() for each in scores.split(8)[:-1]] + [torch.inf])
            allowed[token] = torch.isin(torch.arange(LONGEST // 2) // 8, best.argsort(descending=True, stable=True)[:3])


@pytest.mark.parametrize(("ratio", "heads"), [(4, 2), (128, 1)])
def test_the_compressor_completes_entries_across_steps(vllm, device, ratio, heads):
    runner, length = Runner(vllm, device), 2 * ratio + 1 if ratio == 4 else 129
    groups = {
        "state": Group(runner, vllm.caches.StateBackend, 8),
        "entries": Group(runner, vllm.caches.EntryBackend, 256, ratio),
    }
    state, entries = groups["state"].pages(2 * heads * 512, torch.float32), groups["entries"].pages(512, torch.bfloat16)
    rows, bias, weight = (torch.randn(shape) for shape in ((length, 2, heads, 512), (ratio, heads, 512), (512,)))
    module = Mock(
        state_cache=Mock(prefix="state", kv_cache=state), k_cache_prefix="entries", ape=bias.flatten(1).to(device)
    )
    module.configure_mock(head_dim=512, compress_ratio=ratio, rms_norm_eps=1e-6, norm=Mock(weight=weight.to(device)))
    compressor, runner.context.no_compile_layers = (
        vllm.compressor.Compressor(module),
        {"entries": Mock(kv_cache=entries)},
    )
    turns = torch.tensor([1, 1j, -1, -1j])[torch.randint(4, (length, 32))]  # by quarters, which round nothing
    rotary = Mock(cos_sin_cache=torch.cat([turns.real, turns.imag], 1).to(device))

    def step(first, last, has_slots=True):
        runner.schedule([(0, 0), (last - first, last), (0, 0)])
        runner.context.attn_metadata = {name: group.build(has_slots=has_slots) for name, group in groups.items()}
        projected = torch.nn.functional.pad(rows[first:last].flatten(1), (0, 0, 0, TOKENS - last + first)).to(device)
        compressor(projected, None, rotary)

    step(ratio - 2, ratio, has_slots=False)  # a dummy run
    assert entries.isnan().all()
    cuts = [0, *range(3, length, 11), length]
    for first, last in itertools.pairwise(cuts):
        step(first, last)
    runs = rows[: length // ratio * ratio].unflatten(0, (-1, ratio)).double()
    for entry, slot in enumerate(groups["entries"].slots[1, : len(runs)].tolist()):
        parts = [(runs[entry], heads - 1)] + [(runs[entry - 1], 0)] * (heads == 2 and entry > 0)
        values = torch.cat([run[:, 0, head] for run, head in parts])
        gates = torch.cat([run[:, 1, head] + bias[:, head] for run, head in parts])
        expected = torch.nn.functional.rms_norm((gates.softmax(0) * values).sum(0), [512], weight.double(), 1e-6)
        torch.view_as_complex(expected[-64:].view(32, 2)).mul_(turns[entry * ratio])
        torch.testing.assert_close(entries[divmod(slot, entries.shape[1])].cpu(), expected.bfloat16())
    assert entries.isfinite().all(2).sum() == len(runs)


@pytest.mark.parametrize(
    ("setting", "value", "said"),
    [
        ("model_config.dtype", torch.float16, "dtype=torch.float16"),
        ("cache_config.block_size", 64, "block_size=64 .pass a multiple of 256"),
        ("model_config.is_mm_prefix_lm", True, "images"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.prefill_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.use_ubatching", True, "microbatches"),
    ],
)
def test_what_is_not_served_is_refused(vllm, setting, value, said):
    config = configuration()
    config.configure_mock(**{setting: value})
    with pytest.raises(ValueError, match=f"with {said}.*unset PAGEFOLD_VLLM"):
        type("Layer", (vllm.layer.CompressedLayer,), {"backend_cls": vllm.caches.EntryBackend})(config)
