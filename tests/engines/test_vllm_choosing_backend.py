"""What pagefold puts into the layers that choose or weigh their keys, through vLLM's attention interface alone."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.cases import make_case
from support.choices import with_bias
from support.vllm_interface import BACKEND, alone, needs_interface
from support.vllm_runner import MIXED, PAGES, Runner, capture, check, common_metadata, rehearsed

import pagefold as pf
from pagefold import reference

pytestmark = needs_interface

SHARED = "_dense", "_mla", "_sparse", "_indexer", "_ring", "_model_layer", "_block_sparse"
MODELS = "_inkling", "_minimax_m3", "_qwen4_exp", "_step5"
E4M3, K, SHAPE = torch.float8_e4m3fn, 3, (8, 64, 0.125, 2)  # heads, their size, the scale and KV heads


@pytest.fixture(scope="module")
def vllm():
    with alone(*SHARED, *MODELS):
        modules = {name[1:]: sys.modules[f"pagefold.engines.vllm.{name}"] for name in SHARED + MODELS}
        yield SimpleNamespace(interface=sys.modules[BACKEND], **modules)


@pytest.fixture(autouse=True)
def config(vllm):
    config = Mock(
        attention_config=Mock(minimax_m3_indexer_cp=False, resolve_indexer_kv_dtype=lambda default: default),
        kernel_config=Mock(step5_attention_backend="native"),
        model_config=Mock(dtype=torch.bfloat16, is_mm_prefix_lm=False),
        parallel_config=Mock(decode_context_parallel_size=1, prefill_context_parallel_size=1, use_ubatching=False),
        num_speculative_tokens=0,
    )
    vllm.model_layer.get_current_vllm_config.return_value = config
    return config


def case_on(device, **options):
    torch.manual_seed(0)
    return make_case(MIXED, device, dtype=torch.bfloat16, padding=2, **options)


def layer_and_step(vllm, case, impl, backend):
    """The layer, with the case's keys in its pages, and the step that `backend` builds."""
    runner = Runner(vllm, case, images=False)
    runner.write(case)
    layer, stock = runner.layer, runner.builder
    layer.impl, layer.kv_cache = impl, runner.pages
    builder = backend.get_builder_cls()(stock.kv_cache_spec, ["layer"], stock.vllm_config, runner.device)
    step = builder.build(0, runner.step(case))
    vllm.dense.get_forward_context().attn_metadata = {"layer": step}
    return layer, step


def whole_numbers(case, *shape, dtype=torch.bfloat16):
    """Their products are exact, and so is the order of scores."""
    return torch.randint(-4, 5, shape).to(case.q.device, dtype)


def with_reference_blocks(case, q, keys, k, size, tail=False, **options):
    cache = pf.Cache.latent(keys.float(), keys.shape[2])
    ids = reference.top_blocks(q.float(), cache, case.batch, k, block_size=size, **options)
    return replace(case, options=case.options | {"blocks": pf.Blocks(ids, size, tail=tail)})


def m3_impl(vllm, cache_dtype="auto"):
    sparsity = {"topk_blocks": K, "sparse_block_size": 16, "msa_decode_backend": "cutlass"}
    return vllm.minimax_m3.M3Impl(*SHAPE, kv_cache_dtype=cache_dtype, **sparsity)


def step5_impl(vllm):
    sparsity = SimpleNamespace(topk=K, region_block_size=8, sparse_indexer_num_heads=8, index_tp_size=2)
    return vllm.step5.SparseImpl(*SHAPE, None, None, "auto", sparse_config=sparsity)


def own_layer(**more):
    names = "num_heads", "head_dim", "scaling", "num_kv_heads"
    return SimpleNamespace(**dict(zip(names, SHAPE, strict=True)), **{"kv_cache_dtype": "auto"} | more)


@pytest.mark.parametrize("window", [None, 24])
def test_inklings_relative_logits(vllm, device, window):
    case = with_bias(case_on(device, mask=pf.Mask(window=window)), "distance", 24, hides=0)
    impl = vllm.inkling.InklingImpl(own_layer(local_extent=window, rel_extent=24))
    layer, step = layer_and_step(vllm, case, impl, vllm.dense.PagefoldBackend)
    check(case, impl.attend(layer, case.q, step, torch.empty_like(case.q), bias=case.options["bias"]))


@pytest.mark.parametrize(("cache_dtype", "index_dtype"), [("auto", torch.bfloat16), ("fp8", E4M3)])
def test_minimax_m3s_blocks_for_each_kv_head(vllm, device, cache_dtype, index_dtype):
    case = case_on(device, kv_dtype=E4M3 if cache_dtype == "fp8" else None)
    layer, _ = layer_and_step(vllm, case, m3_impl(vllm, cache_dtype), vllm.minimax_m3.M3Backend)
    q, keys = (whole_numbers(case, *shape, dtype=index_dtype) for shape in ((len(case.q), 2, 64), (PAGES, 16, 64)))
    choice = {"groups": 2, "last_blocks": 1}
    layer.topk_indices_buffer = vllm.block_sparse.BlockPicker(K, 16, "max", **choice)(q, keys, case.batch)
    out = layer.impl.forward(layer, case.q.flatten(1), layer.kv_cache, torch.empty_like(case.q).flatten(1))
    check(with_reference_blocks(case, q, keys, K, 16, score="max", **choice), out.view_as(case.q))


def test_qwens_pooled_keys_have_a_table_of_their_own(vllm, device):
    """On a GPU, from a graph."""
    case, indexer = case_on(device), SimpleNamespace(block_topk=K, compress_ratio=4)
    impl = vllm.qwen4_exp.QwenImpl(own_layer(indexer=indexer, index_group=None, layer_name="layer"))
    layer, step = layer_and_step(vllm, case, impl, vllm.block_sparse.PooledBackend)
    q, keys = whole_numbers(case, len(case.q), 4, 64), whole_numbers(case, PAGES, 4, 1, 64)
    ids = torch.empty(len(q), K, dtype=torch.int32, device=device)
    pages, table = keys.flip(0), PAGES - 1 - step.step.block_table_tensor
    gates = torch.zeros_like(case.q).flatten(1)  # each halves its result

    def forward(query, step):
        impl.pick(q, pages, table, ids)
        return impl.forward(layer, query, None, step, torch.empty_like(query), output_gate=gates, block_indices=ids)

    out = capture(SimpleNamespace(forward=forward), case.q, step)()
    check(with_reference_blocks(case, q, keys[:, :, 0], K, 4, tail=True, score="relu"), 2 * out)


def test_step5s_own_block_is_one_more(vllm, device):
    case = case_on(device)
    layer, step = layer_and_step(vllm, case, step5_impl(vllm), vllm.step5.SparseBackend)
    q, weights = whole_numbers(case, len(case.q), 2, 8, 256, dtype=E4M3), whole_numbers(case, len(case.q), 2, 8).float()
    keys = whole_numbers(case, PAGES, 2, 256, dtype=E4M3)
    layer.impl.summary_cache = Mock(mean=keys.view(torch.uint8))
    index = {"dsa_proxy_query": q, "dsa_proxy_weights": weights, "dsa_proxy_key": q, "dsa_proxy_z": q}
    rest = {"dsa_summary_updated": False, "defer_inactive_clear": False, "dsa_gate": torch.zeros_like(case.q[..., 0])}
    out = layer.impl.forward(layer, case.q, None, None, None, step, torch.empty_like(case.q), **index, **rest)

    choice = {"score": "relu", "groups": 2, "last_blocks": 1, "weights": weights[:, :, :4].flatten(1, 2)}
    check(with_reference_blocks(case, q[:, :, :4].flatten(1, 2), keys, K + 1, 8, **choice), 2 * out)
    positions = [position for new, length in MIXED for position in range(length - new, length)]
    assert layer.impl.summary_cache.update_prefill.call_args.args[3][: len(positions)].tolist() == positions


@pytest.mark.parametrize(
    ("ring_size", "steps"),
    [
        (4, [(3, 0), (1, 18), (1, 11), (1, 1), (9, 1), (1, 1), (2, 2)]),
        (
            8,
            [(6, 5), (4, 4), (-3, -1), (4, 4), (-2, -3), (4, 4), (0, -3), (4, 4)],
        ),  # drafts, of which some are rejected
    ],
)
def test_glms_ring_completes_the_pools_that_steps_cut(vllm, device, ring_size, steps):
    config = Mock(speculative_config=None, **{"compilation_config.max_cudagraph_capture_size": 0})
    config.model_config.hf_text_config.index_kpool = 4
    builder = vllm.ring.RingBuilder(SimpleNamespace(block_size=ring_size), [], config, torch.device(device))
    ring = pf.Cache(*torch.full((2, 3, ring_size, 1, 16), torch.nan, dtype=torch.bfloat16, device=device))
    histories, finished = [[], []], 0
    for counts in steps:
        if min(counts) < 0:
            histories = [each[: len(each) + count] for each, count in zip(histories, counts, strict=True)]
            continue
        new = [list(torch.randn(count, 2, 16).bfloat16()) for count in counts]
        histories = [old + rows for old, rows in zip(histories, new, strict=True)]
        rows = torch.stack([*new[0], *new[1], torch.full((2, 16), torch.nan).bfloat16()]).to(device)  # one pads
        indices = [0, counts[0], sum(counts)], list(map(len, histories)), [[2], [1]]
        batch = pf.Batch(*(torch.tensor(each, dtype=torch.int32, device=device) for each in indices))
        step = builder.build(0, common_metadata(vllm, SimpleNamespace(batch=batch, q=rows, mask=pf.Mask())))
        pools = torch.stack(vllm.ring.gather_and_keep(ring, step.members(), *rows.unbind(1)), 2).cpu()
        ends = [(each, len(each) - back) for each, n in zip(histories, counts, strict=True) for back in range(n)[::-1]]
        for pool, (history, end) in zip(pools, ends, strict=False):
            if end % 4 == 0:
                assert torch.equal(pool, torch.stack(history[end - 4 : end]))
                finished += 1
    assert finished > 8 and ring.k[0].isnan().all()


def test_a_rehearsal_attends_with_blocks(vllm, device, monkeypatch):
    monkeypatch.setattr(
        sys.modules["pagefold.engines.vllm._rehearsal"], "attention", attend := Mock(wraps=pf.attention)
    )
    rehearsed(SimpleNamespace(impl=m3_impl(vllm)), torch.device(device))
    assert [call.kwargs["blocks"].ids.shape for call in attend.call_args_list] == [(1, 2, K)] * 2


@pytest.mark.parametrize(
    ("setting", "value", "said"),
    [
        ("kernel_config.step5_attention_backend", "prims_ts", "step5_attention_backend=prims_ts"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.use_ubatching", True, "microbatches"),
        ("model_config.is_mm_prefix_lm", True, "images"),
    ],
)
def test_settings_are_refused(vllm, config, setting, value, said):
    config.configure_mock(**{setting: value})
    with pytest.raises(ValueError, match=f"{said}.*unset PAGEFOLD_VLLM"):
        step5_impl(vllm)


def test_caches_that_pagefold_would_misread_are_refused(vllm, config):
    with pytest.raises(ValueError, match=r"kv_cache_dtype=nvfp4 \(pass one of auto, bfloat16, fp8"):
        m3_impl(vllm, "nvfp4")
    with pytest.raises(ValueError, match=r"kv_cache_dtype=fp8 \(pass one of auto, bfloat16\)"):
        vllm.inkling.InklingImpl(own_layer(kv_cache_dtype="fp8", local_extent=None, rel_extent=24))
    config.attention_config.resolve_indexer_kv_dtype = lambda default: "nvfp4"
    with pytest.raises(ValueError, match="indexer_kv_dtype=nvfp4"):
        m3_impl(vllm)
