"""The MLA backend's absorbed steps through vLLM's own builder, on every device, with no engine around it."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from engines.test_vllm_mla_prefill import prepared, ragged
from support.cases import FP8, assert_same_bits, indices, make_case
from support.gpu import no_synchronising
from support.vllm_interface import BACKEND, MLA, alone, needs_interface
from support.vllm_runner import (
    DIMS,
    HEADS,
    PAGES,
    SCALE,
    check,
    check_draft_steps,
    check_replays,
    common_metadata,
    deal,
    last_token_alone,
    make_invariant,
    rehearsed,
)

import pagefold as pf

pytestmark = needs_interface

MODEL = {"heads": (HEADS, 1), "dims": (576, 512), "dtype": torch.bfloat16, "latent": True, "scale": SCALE}


@pytest.fixture(scope="module")
def vllm():
    with alone("_mla") as mla:
        mla.get_current_vllm_config().model_config.dtype = MODEL["dtype"]
        yield SimpleNamespace(interface=sys.modules[BACKEND], backend=mla.PagefoldMLABackend)


class Runner:
    """Does what vLLM's model runner and its `MLAAttention` do for one layer that is like `case`."""

    def __init__(self, vllm, case, graph_tokens=0, world=1, drafts=None):
        self.vllm, self.device, k = vllm, case.q.device, case.cache.k
        absent = ("alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name", "kv_b_proj")
        shape = {"num_heads": HEADS // world, "head_size": 576, **DIMS}
        self.impl = vllm.backend.get_impl_cls()(
            **shape | dict.fromkeys(absent),
            scale=SCALE,
            num_kv_heads=1,
            kv_cache_dtype=dict(zip(FP8, ("fp8", "fp8_e5m2"), strict=True)).get(k.dtype, "auto"),
            attn_type="decoder",
            qk_head_dim=192,
        )
        self.impl.dcp_world_size = world
        pages = torch.full((PAGES, 16, 576 * k.itemsize), 255, dtype=torch.uint8, device=self.device)  # NaN
        self.layer = SimpleNamespace(
            impl=self.impl,
            kv_cache=pages if k.dtype in FP8 else pages.view(k.dtype),
            _k_scale=torch.as_tensor(case.cache.k_scale or 1.0, device=self.device),
            prefill_backend=Mock(),
            dcp_manager=Mock(),
            **shape | {"num_heads": 2 * HEADS},  # Kimi K3's layer counts those of all ranks
        )
        config = Mock(speculative_config=drafts)
        config.model_config = Mock(dtype=case.q.dtype, max_model_len=256, get_head_size=lambda: 576)
        config.parallel_config = Mock(
            prefill_context_parallel_size=1, decode_context_parallel_size=world, cp_kv_cache_interleave_size=1
        )
        config.compilation_config = Mock(
            static_forward_context={"layer": self.layer}, max_cudagraph_capture_size=graph_tokens
        )
        config.scheduler_config = SimpleNamespace(max_num_seqs=4, max_num_batched_tokens=256)
        config.cache_config.block_size, config.attention_config.use_prefill_query_quantization = 16, False
        spec = SimpleNamespace(block_size=16, dcp_sharded=True)
        self.builder = vllm.backend.get_builder_cls()(spec, ["layer"], config, self.device)

    def write(self, case):
        """All slots of its cache, with two rows that pad the step."""
        rows = (case.cache.k.float().flatten(0, 1) * self.layer._k_scale).to(case.q.dtype)
        latents, rotated = torch.cat([rows, rows[:2]]).split([512, 64], 2)
        slots, layer = torch.arange(len(rows), device=self.device), self.layer
        self.impl.do_kv_cache_update(latents[:, 0], rotated, layer.kv_cache, slots, "", layer._k_scale)

    def step(self, case, **changes):
        return common_metadata(self.vllm, case, **changes)

    def forward(self, q, metadata):
        return self.attend(q, metadata)[0]

    def attend(self, q, metadata):
        pages = self.layer.kv_cache
        pages = pages.view(self.impl.fp8_dtype) if self.impl.fp8_dtype else pages
        return self.impl.forward_mqa(q.split([512, 64], 2), pages, metadata, self.layer)


@pytest.mark.parametrize("kv_dtype", [None, FP8[0]], ids=str)
def test_short_requests_are_absorbed(vllm, device, kv_dtype):
    case = make_case([(1, 70), (37, 37), (3, 130)], device, kv_dtype=kv_dtype, **MODEL)
    runner = Runner(vllm, case)
    runner.write(case)
    check(case, runner.forward(case.q, runner.builder.build(0, runner.step(case))))


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, FP8[0]], ids=str)
def test_a_captured_graph_plans_each_step_itself(vllm, kv_dtype):
    steps = ([(2, 2)] * 4, 0), ([(2, 150), (2, 3), (0, 0), (0, 0)], 4), ([(2, 40), (2, 17), (2, 64), (2, 90)], 0)
    dummy, *cases = (make_case(each, "cuda", padding=padding, kv_dtype=kv_dtype, **MODEL) for each, padding in steps)
    cases = [
        replace(each, cache=pf.Cache.latent(each.cache.k[:, :, 0], 512, kv_scale=dummy.cache.k_scale)) for each in cases
    ]
    runner = Runner(vllm, dummy, graph_tokens=8)
    assert runner.builder.get_cudagraph_support(None, None) is vllm.interface.AttentionCGSupport.UNIFORM_BATCH
    check_replays(runner, dummy, cases)


@pytest.mark.parametrize("tokens", [3, pytest.param(4100, marks=pytest.mark.gpu)])
def test_expanded_keys_get_the_rotated_part_for_each_head(vllm, tokens):
    device = "cpu" if tokens == 3 else "cuda"
    impl = Runner(vllm, make_case([(1, 3)], device, **MODEL)).impl
    unrotated = torch.randn(tokens, 16, 256, device=device).bfloat16()[..., :128]
    rotated = torch.randn(tokens, 1, 576, device=device).bfloat16()[..., 512:]
    keys = impl._concat_k_nope_k_pe(unrotated, rotated)
    assert torch.equal(keys[..., :128], unrotated) and torch.equal(keys[..., 128:], rotated.expand(-1, 16, -1))


def test_prompts_without_a_context_attend_straight_into_the_output(vllm, device):
    case, _, prefill = ragged([(5, 5), (140, 140)], device, causal=True)
    impl, (tokens, heads, _) = Runner(vllm, make_case([(1, 3)], device, **MODEL)).impl, case.q.shape
    impl.num_heads, impl.kv_b_proj = heads, lambda expanded: (expanded, None)
    vars(prefill).update(chunked_context=None, q_data_type=case.q.dtype, prefill_backend=prepared(prefill))
    for _ in range(2):  # layers
        expanded, k_pe = (torch.randn(tokens, *shape).to(case.q) for shape in ((heads, 256), (1, 64)))
        output = case.q.new_full((tokens, heads * 128), torch.nan)
        impl.forward_mha(case.q, expanded, k_pe, None, SimpleNamespace(prefill=prefill), None, output=output)
        keys = torch.cat([expanded[..., :128], k_pe.expand(-1, heads, -1)], 2)
        check(replace(case, cache=pf.Cache(keys, expanded[..., 128:])), output.view(tokens, heads, 128))


def test_a_drafter_advances_the_lengths_in_place(vllm, device):
    case = make_case([(1, 17), (1, 3)], device, **MODEL)
    check_draft_steps(Runner(vllm, case, graph_tokens=8), case)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal": False}, "Non-causal"),
        ({"causal": indices([1, 0])}, "causal differs from request to request"),
        ({"mm_req_doc_ranges": {0: [], 1: [(2, 30)]}}, "images are seen both ways"),
    ],
)
def test_a_step_that_is_not_causal_is_refused(vllm, changes, message):
    case = make_case([(1, 70), (37, 37)], **MODEL)
    runner = Runner(vllm, case)
    with pytest.raises(ValueError, match=message):
        runner.builder.build(0, runner.step(case, **changes))


def test_batch_invariance_absorbs_a_long_prefill_and_gives_it_a_decodes_bits(vllm, device, monkeypatch):
    make_invariant(monkeypatch)
    case = make_case([(3, 40), (130, 150)], device, **MODEL)
    runner = Runner(vllm, case)
    runner.write(case)
    together = runner.forward(case.q, runner.builder.build(0, runner.step(case)))
    check(case, together)
    single, row = last_token_alone(case, 1)
    assert_same_bits(runner.forward(single.q, runner.builder.build(0, runner.step(single)))[0], together[row])


@pytest.fixture
def two_ranks(vllm, monkeypatch):
    monkeypatch.setattr(sys.modules[MLA], "get_dcp_group", lambda: Mock(world_size=2))
    monkeypatch.setattr(sys.modules[MLA], "MLADCPManager", Mock)


@pytest.mark.usefixtures("two_ranks")
def test_the_shards_of_two_ranks_merge_into_the_whole(vllm, device):
    case, parts = make_case([(1, 70), (1, 1), (1, 131)], device, **MODEL), []  # rank 1 has no key of the second
    for rank in range(2):
        runner, (whole, shard) = Runner(vllm, case, world=2), deal(case, rank, run=1)
        latents, rotated = case.cache.k.flatten(0, 1)[whole].split([512, 64], 2)
        runner.impl.do_kv_cache_update(latents[:, 0], rotated, runner.layer.kv_cache, shard, "", None, True)
        step = runner.step(case, dcp_local_seq_lens=(case.batch.seq_lens + 1 - rank) // 2)
        parts.append(runner.attend(case.q, runner.builder.build(0, step)))
    assert runner.builder.reorder_batch_threshold == 1  # the mask of a shard suits single tokens alone
    check(case, pf.merge(*zip(*parts, strict=True))[0])


@pytest.mark.usefixtures("two_ranks")
def test_shards_refuse_drafts_and_batch_invariance(vllm, monkeypatch):
    make_invariant(monkeypatch)
    with pytest.raises(ValueError, match="context parallelism with VLLM_BATCH_INVARIANT, drafts under MLA"):
        Runner(vllm, make_case([(1, 70)], **MODEL), world=2, drafts=Mock(num_speculative_tokens=None))


def test_a_rehearsal_holds_both_forms_and_what_absorbing_takes_beyond_expanding(vllm, device):
    case = make_case([(1, 70)], device, **MODEL)
    *plans, room = rehearsed(Runner(vllm, case).layer, case.q.device)
    assert [plan._geometry.key_dim for plan in plans] == [576, 576, 192, 192]
    assert room.numel() == 2 * HEADS * (128 * (512 + 576 + 512) - 256 * (128 + 128))  # vLLM expands 256 keys at once


def test_a_layer_that_writes_its_own_latents_is_refused_e5m2(vllm):
    with pytest.raises(ValueError, match="fp8_e5m2, but this model writes its latents itself"):
        Runner(vllm, make_case([(1, 70)], kv_dtype=FP8[1], **MODEL))


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu(vllm):
    case = make_case([(1, 70), (3, 130)], "cuda", **MODEL)
    runner = Runner(vllm, case, graph_tokens=8)
    runner.write(case)
    step = runner.step(case)
    runner.forward(case.q, runner.builder.build(0, step))
    with no_synchronising():
        out = runner.forward(case.q, runner.builder.build(0, step))
    check(case, out)
