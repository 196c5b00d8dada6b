"""The dense backend under decode context parallelism, with a thread for each rank and stand-ins for the collectives."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import vllm_runner
from support.cases import decoded, make_case
from support.vllm_interface import needs_interface
from support.vllm_runner import (
    IMAGES,
    MIXED,
    Runner,
    as_scaled,
    check,
    deal,
    make_invariant,
    slots_of,
)

import pagefold as pf

pytestmark = needs_interface
vllm = vllm_runner.vllm  # a fixture

WORLD, HEADS = 2, 4
MODEL = {"heads": (WORLD * HEADS, 1), "dtype": torch.float32}


class Group(threading.local):
    """vLLM's group of ranks, and its reduction of their partial results."""

    barrier, posted = None, None

    def all_gather(self, part, dim):
        self.posted[self.rank] = part
        self.barrier.wait()
        whole = torch.cat(self.posted, dim)
        self.barrier.wait()
        return whole

    def reduce(self, out, lse, group, return_lse):
        own = slice(self.rank * HEADS, (self.rank + 1) * HEADS)
        outs, lses = (self.all_gather(part[None], 0)[:, :, own] for part in (out, lse))
        return (outs * lses.softmax(0).nan_to_num()[..., None]).sum(0), lses.logsumexp(0)


@pytest.fixture
def group(vllm, monkeypatch):
    group, shards = Group(), sys.modules["pagefold.engines.vllm._shards"]
    group.rank, group.vllm = 0, vllm
    monkeypatch.setattr(Group, "barrier", threading.Barrier(WORLD, timeout=60))
    monkeypatch.setattr(Group, "posted", [None] * WORLD)
    monkeypatch.setattr(vllm.dense, "get_dcp_world_size_and_rank", lambda on: (WORLD, group.rank) if on else (1, 0))
    monkeypatch.setattr(shards, "get_dcp_group", lambda: group)
    monkeypatch.setattr(shards, "cp_lse_ag_out_rs", group.reduce)
    return group


def rank_of(interface, case, rank, run=1, **options):
    """A runner with that rank's share of the heads."""
    own = slice(rank * HEADS, (rank + 1) * HEADS)
    scoring = {name: value[own] if torch.is_tensor(value) else value for name, value in case.options.items()}
    runner = Runner(interface, part := replace(case, q=case.q[:, own], options=scoring), images=False, **options)
    runner.builder.vllm_config.parallel_config = SimpleNamespace(cp_kv_cache_interleave_size=run, dcp_comm_backend="")
    return runner, part


@pytest.mark.parametrize(
    ("run", "options", "feature"),
    [
        (1, {}, {}),
        (4, {"graph_tokens": 64}, {"scale": 0.3, "softcap": 2.0, "sink_logits": torch.linspace(-1, 3, 8)}),
        (16, {}, {"mask": pf.Mask(False), "dims": (96, 64)}),
        (1, {}, {"causal": [1, 0, 1, 0, 1, 0]}),
        (1, {"scaled": "nvfp4"}, {}),
    ],
    ids=["plain", "scoring", "not causal", "causal by request", "nvfp4"],
)
def test_the_ranks_together_match_the_reference(group, device, run, options, feature):
    requests, interface = [*MIXED, (1, 2), (0, 0)], group.vllm  # rank 1 has no cached key of the fifth
    case = make_case(requests, device, **MODEL | feature)
    k, v = case.cache.k.flatten(0, 1), case.cache.v.flatten(0, 1)
    spans = [torch.arange(length - count, length, device=device) for count, length in requests]
    new = torch.cat([slots_of(case, request, positions) for request, positions in enumerate(spans)])

    def serve(rank):
        group.rank = rank
        (runner, part), (whole, shard) = (
            rank_of(interface, case, rank, run, **options),
            deal(case, rank, run),
        )
        runner.layer.impl.do_kv_cache_update(runner.layer, k[whole], v[whole], runner.pages, shard)
        return runner.forward(part.q, runner.builder.build(0, runner.step(part)), k[new], v[new])

    with ThreadPoolExecutor(WORLD) as ranks:
        out = torch.cat(list(ranks.map(serve, range(WORLD))), 1)
    if scaled := options.get("scaled"):  # the step's own keys are attended as they came
        for side, kept in zip((k, v), decoded(as_scaled(case, scaled).cache), strict=True):
            side.copy_(kept.float().index_copy(0, new, side[new]))
    check(case, out)


def test_a_cache_that_every_rank_has_whole_is_attended_as_usual(group):
    runner, part = rank_of(group.vllm, make_case(MIXED, **MODEL), 0)
    runner.builder.kv_cache_spec.dcp_sharded = False
    runner.write(part)
    check(part, runner.forward(part.q, runner.builder.build(0, runner.step(part))))


@pytest.mark.parametrize(
    ("feature", "layer", "cause"),
    [
        ({"mask": pf.Mask(window=20)}, {}, "a window"),
        ({"mask": pf.Mask(window=20), "sink_tokens": [3] * 4}, {}, "R-SWA"),
        ({"spans": IMAGES}, {}, "spans"),
        ({"alibi_slopes": torch.linspace(0.01, 0.5, 8)}, {}, "ALiBi"),
        ({"heads": (8, 2)}, {}, "several KV heads on a rank"),
        ({}, {"attention_chunk_size": 32}, "chunks"),
        ({}, {"attn_type": "encoder_decoder"}, "cross attention"),
        ({}, {"kv_sharing_target_layer_name": "other"}, "layers that share a cache"),
        ({}, {}, "VLLM_BATCH_INVARIANT"),
    ],
)
def test_what_a_shard_cannot_serve_is_refused(group, monkeypatch, feature, layer, cause):
    if cause == "VLLM_BATCH_INVARIANT":
        make_invariant(monkeypatch)
    runner, part = rank_of(group.vllm, make_case(MIXED, **MODEL | feature), 0)
    vars(runner.layer).update(layer)
    with pytest.raises(ValueError, match=f"no decode context parallelism with {cause}: set decode_context_parallel"):
        runner.forward(part.q, runner.builder.build(0, runner.step(part)))
