"""What vLLM's model runner does to a backend, for tests that have no engine."""

import importlib
import math
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.cases import FP8, assert_earned, indices
from support.codings import quantised_cache
from support.vllm_engine import HAS_VLLM
from support.vllm_interface import BACKEND, alone

import pagefold as pf

MIXED = [(1, 70), (37, 37), (3, 130), (20, 85)]
IMAGES = [[(0, 0), (0, 0)], [(2, 30), (31, 36)], [(0, 0), (0, 0)], [(66, 84), (0, 0)]]
PAGES, WIDTH = 32, 12
SCALED = {"int8_per_token_head": "int8_per_token", "fp8_per_token_head": "fp8_per_token", "nvfp4": "nvfp4"}
# Of the MLA layers.
HEADS, SCALE = 16, 0.07
DIMS = {"q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


@pytest.fixture(scope="module")
def vllm():
    """vLLM's interface, and our module that implements it."""
    with nullcontext(importlib.import_module("pagefold.engines.vllm._dense")) if HAS_VLLM else alone("_dense") as dense:
        yield SimpleNamespace(interface=sys.modules[BACKEND], dense=dense)


def common_metadata(vllm, case, **changes):
    batch, ranges = case.batch, None
    table = torch.zeros(len(batch.seq_lens), WIDTH, dtype=torch.int32, device=case.q.device)
    if batch.page_table is not None:
        table[:, : batch.page_table.shape[1]] = batch.page_table
    if batch.spans is not None:
        rows = [[(start, end - 1) for start, end in row if start < end] for row in batch.spans.tolist()]
        ranges = {request: row for request, row in enumerate(rows) if row}
    values = {
        "query_start_loc": batch.query_offsets,
        "query_start_loc_cpu": batch.query_offsets.cpu(),
        "seq_lens": batch.seq_lens,
        "num_reqs": len(batch.seq_lens),
        "num_actual_tokens": len(case.q),
        "max_query_len": int(batch.query_offsets.diff().max()),
        "max_seq_len": int(batch.seq_lens.max()),
        "block_table_tensor": table,
        "slot_mapping": torch.full((len(case.q),), -1, device=case.q.device),
        "causal": case.mask.causal if batch.causal is None else batch.causal,
        "rswa_prefix_lens": batch.sink_tokens,
        "mm_req_doc_ranges": ranges,
    }
    return vllm.interface.CommonAttentionMetadata(**values | changes)


class Runner:
    """Does what vLLM's model runner does for one layer that is like `case`. With `images` the model declares spans.

    `scaled` is a `kv_cache_dtype` of `SCALED`, to which the layer quantises the case's plain cache.
    """

    def __init__(
        self, vllm, case, *, attn_type="decoder", heads_first=False, graph_tokens=0, images=True, scaled=None, **others
    ):
        self.vllm, self.device, k, v = vllm, case.q.device, case.cache.k, case.cache.v
        (_, heads, dim), kv_heads, options = case.q.shape, k.shape[-2], case.options
        backend, slopes = vllm.dense.PagefoldBackend, options.get("alibi_slopes")
        window, rswa = (case.mask.window, None) if case.batch.sink_tokens is None else (None, case.mask.window)
        impl = backend.get_impl_cls()(
            heads,
            dim,
            options.get("scale", dim**-0.5),
            kv_heads,
            None if slopes is None else slopes.tolist(),
            window,
            scaled or dict(zip(FP8, ("fp8", "fp8_e5m2"), strict=True)).get(k.dtype, "auto"),
            options.get("softcap", 0),
            attn_type,
            None,
            sinks=options.get("sink_logits"),
            **others,
        )
        self.layer = SimpleNamespace(
            impl=impl,
            layer_name="layer",
            attn_type=attn_type,
            use_mm_prefix=True,  # as in an ordinary model
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=dim,
            head_size_v=v.shape[-1],
            dtype=case.q.dtype,
            kv_sharing_target_layer_name=None,
            mm_prefix_clamp_sliding_window=case.mask.span_reach[0] == 0,
            _k_scale=case.cache.k_scale,
            _v_scale=torch.tensor(case.cache.v_scale or 1.0, device=self.device),
        )
        rows, dtype = (kv_heads, (dim + v.shape[-1]) * k.itemsize), torch.uint8 if k.dtype in FP8 else k.dtype
        if scaled:  # only NVFP4 may use the layer's scales
            self.layer._k_scale, self.layer._v_scale = (torch.tensor(each, device=self.device) for each in (0.25, 2.0))
            rows = (2 * kv_heads, dim * 9 // 16) if scaled == "nvfp4" else (kv_heads, dim + v.shape[-1] + 8)
            dtype = torch.int8 if scaled.startswith("int8") else torch.uint8
        # Bytes of all ones are NaN in every dtype.
        pages = torch.full((PAGES, 16, *rows), 255, dtype=torch.uint8).to(self.device).view(dtype).transpose(1, 2)
        self.pages = pages.contiguous() if heads_first else pages
        piecewise = Mock(has_full_cudagraphs=lambda: False)
        compilation = SimpleNamespace(
            static_forward_context={"layer": self.layer},
            cudagraph_mode=Mock(has_full_cudagraphs=lambda: bool(graph_tokens), mixed_mode=lambda: piecewise),
            max_cudagraph_capture_size=graph_tokens,
        )
        config = SimpleNamespace(compilation_config=compilation, scheduler_config=SimpleNamespace(max_num_seqs=4))
        config.model_config, config.speculative_config = SimpleNamespace(is_mm_prefix_lm=images, rswa_window=rswa), None
        spec = SimpleNamespace(block_size=16, dcp_sharded=True)
        self.builder = backend.get_builder_cls()(spec, ["layer"], config, self.device)

    def adopt(self, other):
        """Puts the layer of another runner into this one's group, after the builder was made, as drafters do."""
        other.layer.layer_name = name = "adopted"
        self.builder.vllm_config.compilation_config.static_forward_context[name] = other.layer
        self.builder.layer_names.append(name)

    def write(self, case):
        """All slots of its cache, with two rows of keys that pad the step."""
        rows = []
        for side, scale in ((case.cache.k, case.cache.k_scale), (case.cache.v, case.cache.v_scale)):
            values = side.float().flatten(0, 1) * torch.as_tensor(1 if scale is None else scale).to(side.device).view(
                -1, 1
            )
            rows.append(torch.cat([values, values[:2]]).to(case.q.dtype))
        slots = torch.arange(len(rows[0]) - 2, device=self.device)
        self.layer.impl.do_kv_cache_update(self.layer, *rows, self.pages, slots)

    def step(self, case, **changes):
        return common_metadata(self.vllm, case, **changes)

    def forward(self, q, metadata, key=None, value=None, **options):
        out = q.new_full((*q.shape[:2], self.layer.head_size_v), math.nan)
        assert self.layer.impl.forward(self.layer, q, key, value, self.pages, metadata, out, **options) is out
        return out


def check(case, out):
    exact, lse = case.exact()
    if not case.cache._pool.format.is_uniform:
        case.check((out, lse.float()))
        return
    magnitude, _ = replace(case, cache=replace(case.cache, v=case.cache.v.float().abs().to(case.cache.v.dtype))).exact()
    assert_earned(out, lse.float(), exact, lse, magnitude, case.q.dtype)  # vLLM takes no LSE


def as_scaled(case, kv_cache_dtype):
    """With the cache that a `Runner` should make of its own."""
    cache = quantised_cache(case.cache.k, case.cache.v, SCALED[kv_cache_dtype], case.q.device, (0.25, 2.0))
    return replace(case, cache=cache)


def capture(runner, q, metadata):
    """A function that replays the layer. Without a GPU, a graph is the promise to use the same metadata again."""
    if not q.is_cuda:
        return lambda: runner.forward(q, metadata)
    runner.forward(q, metadata)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = runner.forward(q, metadata)
    return lambda: graph.replay() or out


def check_replays(runner, dummy, cases):
    """vLLM writes each step into the buffers that it captured, and builds metadata that the replay does not use."""
    held = runner.step(dummy)
    replay = capture(runner, dummy.q, runner.builder.build_for_cudagraph_capture(held))
    for case in cases:
        runner.write(case)
        step = runner.step(case)
        for name in ("query_start_loc", "seq_lens", "block_table_tensor"):
            getattr(held, name).copy_(getattr(step, name))
        dummy.q.copy_(case.q)
        check(case, replay())


def check_draft_steps(runner, case):
    """`case` has one token a request, and is the second step."""
    runner.write(case)
    step = runner.step(case, seq_lens=case.batch.seq_lens - 1)
    runner.forward(case.q, metadata := runner.builder.build(0, step))
    step.seq_lens.add_(1)
    assert runner.builder.supports_draft_decode_metadata_update
    runner.builder.update_draft_decode_metadata(metadata)
    check(case, runner.forward(case.q, metadata))


def make_invariant(monkeypatch):
    monkeypatch.setattr(sys.modules["pagefold.engines.vllm._planner"].envs, "VLLM_BATCH_INVARIANT", True)


def last_token_alone(case, request):
    """As a step that decodes it."""
    batch, row = case.batch, int(case.batch.query_offsets[request + 1]) - 1
    one = slice(request, request + 1)
    alone = pf.Batch(indices([0, 1], case.q.device), batch.seq_lens[one], batch.page_table[one])
    return replace(case, q=case.q[row : row + 1], batch=alone), row


def rehearsed(layer, device):
    """What is held for vLLM's memory profile after a rehearsal of that layer."""
    rehearsal, config = sys.modules["pagefold.engines.vllm._rehearsal"], Mock()
    config.device_config.device, config.cache_config.block_size, config.model_config.max_model_len = device, 16, 32
    config.scheduler_config = SimpleNamespace(max_num_seqs=4, max_num_batched_tokens=128)
    config.parallel_config = Mock(decode_context_parallel_size=1, cp_kv_cache_interleave_size=1)
    layer.get_attn_backend = lambda: Mock(is_ssm=lambda: False)
    rehearsal.rehearse(config, [layer])
    return rehearsal._held


def slots_of(case, request, positions):
    return case.batch.page_table[request, positions // 16].long() * 16 + positions % 16


def deal(case, rank, run):
    """The slots of the keys of one of two ranks in the whole cache, and in its shard, which has the same table."""
    whole, shard = [], []
    for request, length in enumerate(case.batch.seq_lens.tolist()):
        positions = torch.arange(length, device=case.q.device)
        own = positions[positions // run % 2 == rank]
        whole.append(slots_of(case, request, own))
        shard.append(slots_of(case, request, positions[: len(own)]))
    return torch.cat(whole), torch.cat(shard)
