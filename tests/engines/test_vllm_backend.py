"""The dense backend through vLLM's attention interface, on every device, with no engine around it."""

import gc
import re
import sys
import weakref
from dataclasses import fields, replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support import vllm_runner
from support.cases import FP8, assert_same_bits, indices, make_case
from support.vllm_engine import count_calls
from support.vllm_interface import needs_interface
from support.vllm_runner import (
    IMAGES,
    MIXED,
    Runner,
    as_scaled,
    capture,
    check,
    check_draft_steps,
    check_replays,
    last_token_alone,
    make_invariant,
    rehearsed,
)

import pagefold as pf
from pagefold._backends import dispatch, scratch
from pagefold._core.memo import checked_calls

pytestmark = needs_interface
vllm = vllm_runner.vllm  # a fixture


FEATURES = {
    "plain": {},
    "window": {"mask": pf.Mask(window=20)},
    "scoring": {"scale": 0.3, "softcap": 2.0, "sink_logits": torch.linspace(-1, 3, 8)},
    "alibi": {"alibi_slopes": torch.linspace(0.01, 0.5, 8)},
    "e4m3": {"kv_dtype": FP8[0], "dims": (128, 128)},
    "e5m2": {"kv_dtype": FP8[1]},
    "narrower values": {"dims": (192, 128)},
    "images beyond the window": {"mask": pf.Mask(window=8), "spans": IMAGES},
    "images within the window": {"mask": pf.Mask(window=8, span_reach=(0, None)), "spans": IMAGES},
    "not causal": {"mask": pf.Mask(False)},
    "a window both ways": {"mask": pf.Mask(False, 9, lookahead=8)},
    "causal by request": {"causal": [True, False, True, False]},
    "causal by request in a window": {"mask": pf.Mask(False, 9, lookahead=8), "causal": [0, 1, 0, 0]},
    "R-SWA": {"mask": pf.Mask(window=8), "sink_tokens": [17, 5, 40, 90]},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_mixed_step_matches_the_reference(vllm, device, feature):
    case = make_case(MIXED, device, **FEATURES[feature])
    runner = Runner(vllm, case, heads_first=bool(list(FEATURES).index(feature) % 2))
    runner.write(case)
    out = runner.forward(torch.cat([case.q, case.q[:3]]), runner.builder.build(0, runner.step(case)))
    check(case, out[:-3])


@pytest.mark.parametrize("causal", [False, True], ids=["told so", "in a plain Attention, as EmbeddingGemma 2"])
def test_an_encoder_reads_no_cache_and_sees_both_ways(vllm, device, causal):
    mask = pf.Mask(False, 9, lookahead=8)
    case = make_case([(5, 5), (40, 40), (1, 1)], device, page_size=None, mask=mask)
    runner = Runner(vllm, case, attn_type="encoder_only")
    runner.pages = torch.tensor([])
    metadata = runner.builder.build(0, runner.step(case, causal=causal))
    check(case, runner.forward(case.q, metadata, case.cache.k, case.cache.v))


@pytest.mark.parametrize("causal", [False, True])
def test_a_drafter_can_ask_whether_a_step_is_causal(vllm, causal):
    case = make_case(MIXED, mask=pf.Mask(causal))
    runner = Runner(vllm, case)
    assert runner.builder.build(0, runner.step(case), fast_build=True).causal is causal


@pytest.mark.parametrize("difference", [{"mask": pf.Mask(window=20)}, {"heads": (4, 1)}], ids=["window", "heads"])
def test_a_drafter_adds_layers_of_another_kind(vllm, difference):
    cases = make_case(MIXED), make_case(MIXED, **difference)
    first, second = (Runner(vllm, case) for case in cases)
    first.adopt(second)
    for runner, case in zip((first, second), cases, strict=True):
        runner.write(case)
        check(case, runner.forward(case.q, first.builder.build(0, runner.step(case), fast_build=True)))


def without_images(case):
    return replace(case, batch=replace(case.batch, spans=None))


def clear_images(metadata):
    """As Gemma 4 does for each full layer, in its `forward`."""
    for name in ("mm_prefix_range", "mm_prefix_range_tensor", "mm_prefix_query_range_tensor"):
        if hasattr(metadata, name):
            setattr(metadata, name, None)
    return metadata


@pytest.mark.parametrize("copied", [False, True], ids=["as built", "copied as for fast prefill"])
def test_a_layer_whose_images_are_cleared_is_causal(vllm, device, monkeypatch, copied):
    case = make_case(MIXED, device, spans=IMAGES)
    runner, calls = Runner(vllm, case), count_calls(monkeypatch)
    runner.write(case)
    for _ in range(3):
        metadata = runner.builder.build(0, runner.step(case))
        if copied:
            metadata = type(metadata)(**{field.name: getattr(metadata, field.name) for field in fields(metadata)})
        check(without_images(case), runner.forward(case.q, clear_images(clear_images(metadata))))
    assert calls["plan"] == 3


def test_a_windowed_layer_keeps_its_images_in_a_cleared_group(vllm):
    cases = [make_case(MIXED, spans=IMAGES, mask=mask) for mask in (pf.Mask(), pf.Mask(window=8, span_reach=(0, None)))]
    full, windowed = (Runner(vllm, case) for case in cases)
    full.adopt(windowed)
    metadata = clear_images(full.builder.build(0, full.step(cases[0])))
    for runner, case in ((full, without_images(cases[0])), (windowed, cases[1])):
        runner.write(case)
        check(case, runner.forward(case.q, metadata))


def test_a_layer_without_use_mm_prefix_is_causal_beside_one_with_it(vllm):
    case = make_case(MIXED, spans=IMAGES)
    seeing, causal = Runner(vllm, case), Runner(vllm, case)
    causal.layer.use_mm_prefix = False
    seeing.adopt(causal)
    metadata = seeing.builder.build(0, seeing.step(case))
    for runner, expected in ((seeing, case), (causal, without_images(case))):
        runner.write(case)
        check(expected, runner.forward(case.q, metadata))


def test_captured_graphs_with_images_follow_later_steps(vllm, backend):
    def padded(requests, tokens, **options):
        padding = tokens - sum(count for count, _ in requests)
        return make_case(requests, backend.device, mask=pf.Mask(window=50), padding=padding, **options)

    dummies = {tokens: padded([(tokens // 4, tokens // 4)] * 4, tokens) for tokens in (64, 4)}
    runner = Runner(vllm, dummies[4], graph_tokens=64)
    assert runner.builder.get_cudagraph_support(None, None) is vllm.interface.AttentionCGSupport.ALWAYS
    replays = {
        tokens: capture(runner, case.q, runner.builder.build_for_cudagraph_capture(runner.step(case)))
        for tokens, case in dummies.items()
    }
    for case in (
        padded([(1, 150), (1, 3), (0, 0), (0, 0)], 4),
        padded(MIXED, 64, spans=IMAGES, seed=1),
        padded([(100, 120)], 100),  # too large for a graph
        padded([(1, 5)] * 4, 4, seed=2),
    ):
        runner.write(case)
        metadata, tokens = runner.builder.build(0, runner.step(case)), len(case.q)
        if tokens in replays:
            dummies[tokens].q.copy_(case.q)
        check(case, replays[tokens]() if tokens in replays else runner.forward(case.q, metadata))


@pytest.mark.gpu
def test_a_captured_graph_plans_each_step_itself(vllm, gpu_backend):
    steps = [(4, 4)] * 4, [(1, 150), (9, 30), (0, 0), (6, 6)], [(4, 70), (4, 9), (4, 4), (4, 100)]
    dummy, *cases = (make_case(requests, "cuda", seed=seed) for seed, requests in enumerate(steps))
    check_replays(Runner(vllm, dummy, graph_tokens=64, images=False), dummy, cases)


@pytest.mark.parametrize("images", [False, True], ids=["planned in the graph", "planned ahead"])
def test_a_graph_follows_each_requests_causality_and_prompt(vllm, device, images):
    """The flags lie in a lasting buffer. Prompt lengths are absent at the capture, and later lack the padding's."""
    options = {"mask": pf.Mask(window=8), "causal": [False, True, False, False], "sink_tokens": [17, 5, 40, 0]}
    case = make_case([(4, 70), (4, 37), (4, 130), (0, 0)], device, poison=1.0, **options)
    runner, flags = Runner(vllm, case, graph_tokens=64, images=images), ~case.batch.causal
    runner.write(case)
    dummy = runner.step(case, causal=flags, rswa_prefix_lens=None, seq_lens=(lengths := case.batch.seq_lens * 0))
    replay = capture(runner, case.q, runner.builder.build_for_cudagraph_capture(dummy))
    flags.logical_not_()
    lengths.copy_(case.batch.seq_lens)
    prompt_lens = case.batch.sink_tokens[:3].cpu().clone()
    runner.builder.build(0, runner.step(case, causal=flags, rswa_prefix_lens=prompt_lens))
    prompt_lens.zero_()
    check(case, replay())


def test_under_rswa_a_step_without_prompt_lengths_sees_all_keys(vllm):
    case = make_case(MIXED, mask=pf.Mask(window=8), sink_tokens=[200] * 4)
    runner = Runner(vllm, case)
    runner.write(case)
    check(case, runner.forward(case.q, runner.builder.build(0, runner.step(case, rswa_prefix_lens=None))))


@pytest.mark.parametrize("other", ["window", "attention_chunk_size", "attn_type"])
def test_rswa_is_refused_beside_another_limit(vllm, other):
    runner = Runner(vllm, case := make_case(MIXED, **FEATURES["R-SWA"]))
    setattr(runner.layer.impl if other == "window" else runner.layer, other, 32)
    with pytest.raises(ValueError, match="has R-SWA beside another window, chunks or cross attention"):
        runner.builder.build(0, runner.step(case))


def test_a_step_is_planned_once_and_only_if_a_layer_runs(vllm, monkeypatch):
    case = make_case(MIXED)
    runner, calls = Runner(vllm, case, graph_tokens=64, images=False), count_calls(monkeypatch)
    runner.write(case)
    metadata = runner.builder.build(0, step := runner.step(case))
    assert calls["plan"] == 0
    step.seq_lens = step.seq_lens * 0  # for another group
    for _ in range(2):
        check(case, runner.forward(case.q, metadata))
    assert calls["plan"] == 1


def test_spans_that_the_model_has_not_declared_are_seen(vllm, device):
    """As vLLM's slot-decision models pass them, in steps outside full graphs."""
    case = make_case(MIXED, device, spans=IMAGES)
    runner = Runner(vllm, case, graph_tokens=64, images=False)
    runner.write(case)
    for step in (without_images(case), case, without_images(case)):
        check(step, runner.forward(case.q, runner.builder.build(0, runner.step(step))))


def test_a_drafter_advances_the_lengths_in_place(vllm, device):
    case = make_case([(1, 17), (1, 3)], device)
    check_draft_steps(Runner(vllm, case, graph_tokens=64, images=False), case)
    assert not Runner(vllm, case, graph_tokens=64).builder.supports_draft_decode_metadata_update


@pytest.mark.gpu
@pytest.mark.parametrize("images", [False, True])
def test_graphs_that_decode_wide_fp8_heads_stay_on_hopper(vllm, images):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    case = make_case([(1, 70), (1, 130)], "cuda", heads=(2, 1), dims=(256, 256), kv_dtype=FP8[0])
    runner = Runner(vllm, case, graph_tokens=64, images=images)
    runner.write(case)
    metadata = runner.builder.build_for_cudagraph_capture(runner.step(case))
    check(case, capture(runner, case.q, metadata)())
    assert [plan().explain().partition(":")[0] for plan in metadata.plans.values()] == ["hopper"]


def test_images_that_were_cleared_at_capture_stay_so_in_replays(vllm, backend):
    dummy, case = make_case([(16, 16)] * 4, backend.device), make_case(MIXED, backend.device, spans=IMAGES, padding=3)
    runner = Runner(vllm, dummy, graph_tokens=64)
    replay = capture(runner, dummy.q, clear_images(runner.builder.build_for_cudagraph_capture(runner.step(dummy))))
    runner.write(case)
    runner.builder.build(0, runner.step(case))
    dummy.q.copy_(case.q)
    check(without_images(case), replay())


@pytest.mark.parametrize(
    "hints", [{"max_seq_len": 70}, {"max_seq_len": 64, "max_query_len": 70}], ids=["a draft", "a capture"]
)
def test_lengths_that_vllm_takes_past_the_table_end_with_it(vllm, device, hints):
    case = make_case([(3, 64), (2, 40)], device)
    runner = Runner(vllm, case)
    runner.write(case)
    step = runner.step(
        case, seq_lens=indices([70, 40], device), block_table_tensor=case.batch.page_table[:, :4], **hints
    )
    check(case, runner.forward(case.q, runner.builder.build(0, step)))


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu(vllm, gpu_backend):
    case = make_case(MIXED, "cuda", spans=IMAGES)
    runner = Runner(vllm, case, graph_tokens=64)
    runner.write(case)
    step = runner.step(case)
    runner.forward(case.q, runner.builder.build(0, step))
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = runner.forward(case.q, runner.builder.build(0, step))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check(case, out)


@pytest.mark.parametrize("scaled", [None, "nvfp4"], ids=["fp8", "nvfp4"])
def test_a_layer_that_shares_a_cache_takes_its_writers_scales(vllm, monkeypatch, scaled):
    case = make_case(MIXED, kv_dtype=None if scaled else FP8[0])
    writer, reader = (Runner(vllm, case, scaled=scaled) for _ in range(2))
    writer.write(case)
    case = as_scaled(case, scaled) if scaled else case
    reader.pages, reader.layer.kv_sharing_target_layer_name = writer.pages, "writer"
    reader.layer._k_scale = reader.layer._v_scale = torch.tensor(1.0)
    monkeypatch.setattr(vllm.dense, "get_forward_context", lambda: Mock(no_compile_layers={"writer": writer.layer}))
    check(case, reader.forward(case.q, reader.builder.build(0, reader.step(case))))


def test_reloaded_weights_bring_their_scales(vllm):
    case = make_case(MIXED, kv_dtype=FP8[0], dtype=torch.float32)
    runner = Runner(vllm, case)
    runner.write(case)
    metadata = runner.builder.build(0, runner.step(case))
    before = runner.forward(case.q, metadata)
    runner.layer._v_scale = (2 * runner.layer._v_scale).bfloat16()
    runner.layer.impl.process_weights_after_loading(case.q.dtype)
    assert_same_bits(runner.forward(case.q, metadata), 2 * before)


@pytest.mark.parametrize("scaled", [None, "int8_per_token_head", "nvfp4"])
def test_pages_that_vllm_lets_go_are_freed(vllm, scaled):
    case = make_case(MIXED)
    runner = Runner(vllm, case, scaled=scaled)
    runner.write(case)
    runner.forward(case.q, runner.builder.build(0, runner.step(case)))
    memory, runner.pages = weakref.ref(runner.pages.untyped_storage()), None
    gc.collect()
    assert memory() is None


def test_a_warm_up_has_neither_metadata_nor_pages(vllm):
    case = make_case(MIXED)
    runner = Runner(vllm, case)
    runner.pages = torch.tensor([])
    runner.write(case)
    assert (runner.forward(case.q, None) == 0).all()


@pytest.mark.parametrize("graph_tokens", [0, 8])
def test_batch_invariance_gives_a_token_the_same_bits_in_a_prefill_and_alone(vllm, device, monkeypatch, graph_tokens):
    make_invariant(monkeypatch)
    case = make_case(MIXED, device, dtype=torch.float32)
    runner = Runner(vllm, case, graph_tokens=graph_tokens)
    runner.write(case)
    together = runner.forward(case.q, runner.builder.build(0, runner.step(case)))
    check(case, together)
    for request in range(len(MIXED)):
        single, row = last_token_alone(case, request)
        assert_same_bits(runner.forward(single.q, runner.builder.build(0, runner.step(single)))[0], together[row])


@pytest.fixture
def lines(vllm, monkeypatch):
    """Of the log of kernels."""
    kinds, logged = sys.modules["pagefold.engines.vllm._kinds"], []

    def log(text, *values):
        logged.append(text % values)

    monkeypatch.setattr(kinds, "_reported", set())
    monkeypatch.setattr(kinds, "_logger", SimpleNamespace(info=log, warning=log))
    monkeypatch.setattr(dispatch, "on_handover", kinds.report_handover)
    return logged


def test_a_step_logs_a_kernel_once(vllm, lines):
    case = make_case(MIXED, mask=pf.Mask(window=20))
    runner = Runner(vllm, case)
    for step in (case, case, last_token_alone(case, 0)[0]):
        runner.forward(step.q, runner.builder.build(0, runner.step(step)))
    assert [line.split()[2] for line in lines] == ["prefill", "decode"]
    assert all(re.search(r"of 8/2 heads of \d+/\d+ \(\w+ pages, window 20\) on cpu: ", line) for line in lines)


def test_a_handover_to_triton_is_logged_once(vllm, lines, monkeypatch):
    """With Triton's kernel behind one that declines every call."""
    device, module_of = "cuda" if torch.cuda.is_available() else "cpu", dispatch.module_of
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")
    runner = Runner(vllm, case := make_case([(1, 20), (3, 9)], device, heads=(2, 1), dtype=torch.float32))
    runner.write(case)
    for step in (case, last_token_alone(case, 0)[0]):
        metadata, first = runner.builder.build(0, runner.step(step)), [Mock(bind=lambda _: lambda _: "it is odd")]

        def declining(backend, operation, first=first):
            return first.pop() if first and operation == "attention" else module_of(backend, operation)

        checked_calls.clear()
        monkeypatch.setattr(dispatch, "module_of", declining)
        check(step, runner.forward(step.q, metadata))
        assert not first
    checked_calls.clear()
    assert [line for line in lines if "declined" in line] == [
        "pagefold runs attention of 2 heads of 64/64 on triton, since hopper declined: it is odd"
    ]


@pytest.mark.gpu
def test_the_log_names_triton_where_hopper_declines_a_launch(vllm, lines):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    case = make_case(MIXED, "cuda", dtype=torch.bfloat16, scale=1e-13)
    rehearsed(Runner(vllm, case).layer, case.q.device)
    assert len(lines) == 3 and all(" on triton" in line and "its scale" in line for line in lines)
    runner = Runner(vllm, case := make_case(MIXED, "cuda", dtype=torch.bfloat16))
    runner.write(case)
    shifted = case.q.new_empty(case.q.numel() + 1)[1:].view_as(case.q).copy_(case.q)
    check(case, runner.forward(shifted, runner.builder.build(0, runner.step(case))))
    assert " on triton" in lines[-1] and "16 bytes" in lines[-1]


@pytest.mark.parametrize("feature", ["scoring", "alibi"])
def test_a_rehearsal_scores_as_the_layer_does(vllm, monkeypatch, feature):
    case = make_case(MIXED, **FEATURES[feature])
    monkeypatch.setattr(sys.modules["pagefold.engines.vllm._rehearsal"], "attention", attend := Mock())
    rehearsed(Runner(vllm, case).layer, case.q.device)
    given = {name: value for name, value in attend.call_args.kwargs.items() if value is not None}
    assert given.keys() == case.options.keys() | {"scale"} and given["scale"] == case.options.get("scale", 64**-0.5)


@pytest.mark.parametrize("kv_dtype", [None, FP8[0]], ids=str)
def test_a_rehearsal_holds_plans_until_there_is_a_builder(vllm, backend, kv_dtype):
    case = make_case(MIXED, backend.device, kv_dtype=kv_dtype)
    held = rehearsed(Runner(vllm, case).layer, case.q.device)
    assert [plan._capacity for plan in held] == [(128, 4, 2)] * 2
    Runner(vllm, case)
    assert not held


@pytest.mark.gpu
def test_a_step_keeps_no_more_scratch_than_its_rehearsal(vllm, gpu_backend):
    case = make_case(MIXED, "cuda")
    runner, stream = Runner(vllm, case), torch.cuda.current_stream().cuda_stream
    for arena in scratch._arenas.values():
        arena.kept.clear()
    rehearsed(runner.layer, case.q.device)
    room = scratch._arenas[case.q.get_device()].kept[stream]
    runner.write(case)
    check(case, runner.forward(case.q, runner.builder.build(0, runner.step(case))))
    assert scratch._arenas[case.q.get_device()].kept[stream] is room


def test_refusals(vllm):
    case = make_case(MIXED)
    with pytest.raises(ValueError, match="has chunk_lookback, which pagefold does not"):
        Runner(vllm, case, chunk_lookback=1)
    with pytest.raises(ValueError, match="has no kv_cache_dtype=nvfp4_4over6"):
        vllm.dense.PagefoldImpl(8, 64, 0.1, 2, None, None, "nvfp4_4over6")
    runner = Runner(vllm, case)
    with pytest.raises(ValueError, match="sets mm_prefix_range after"):
        runner.builder.build(0, runner.step(case)).mm_prefix_range = {0: [(1, 5)]}
    with pytest.raises(ValueError, match="output_scale is given"):
        runner.forward(case.q, None, output_scale=torch.ones(1))
