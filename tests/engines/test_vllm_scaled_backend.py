"""The dense backend over vLLM's caches with scales beside their tokens, with no engine around it."""

import sys
from unittest.mock import Mock

import pytest
import torch
from support import vllm_runner
from support.cases import assert_same_bits, make_case
from support.codings import stored_in
from support.vllm_interface import needs_interface
from support.vllm_runner import SCALED, Runner, as_scaled, capture, check, last_token_alone, make_invariant, rehearsed

import pagefold as pf

pytestmark = needs_interface
vllm = vllm_runner.vllm  # a fixture

STEP = [(1, 40), (18, 18), (4, 35)]
LAYER = {"heads": (4, 2), "dims": (128, 128), "dtype": torch.bfloat16}
orders = pytest.mark.parametrize("heads_first", [False, True], ids=["NHD", "HND"])


def written(vllm, case, scaled, **options):
    runner = Runner(vllm, case, scaled=scaled, **options)
    runner.write(case)
    return runner


def attended(runner, case):
    return runner.forward(case.q, runner.builder.build(0, runner.step(case)))


@orders
@pytest.mark.parametrize("scaled", SCALED)
def test_a_step_matches_the_reference(vllm, device, scaled, heads_first):
    features = {"mask": pf.Mask(window=20), "sink_logits": torch.linspace(-1, 3, 4)} if heads_first else {}
    case = make_case(STEP, device, **LAYER, **features)
    runner = written(vllm, case, scaled, heads_first=heads_first, graph_tokens=64, images=False)
    metadata = runner.builder.build_for_cudagraph_capture(runner.step(case))
    check(as_scaled(case, scaled), capture(runner, case.q, metadata)())


@orders
@pytest.mark.parametrize("scaled", SCALED)
def test_pages_hold_vllms_bytes(vllm, device, scaled, heads_first):
    """Values are narrower where they may be."""
    case = make_case(STEP[:1], device, heads=(3, 3), dims=(32, 32 if scaled == "nvfp4" else 20), poison=1.0)
    runner, expected = written(vllm, case, scaled, heads_first=heads_first), as_scaled(case, scaled)

    def in_memory(by_token):
        return by_token.transpose(1, 2) if heads_first else by_token

    k, v, k_scales, v_scales = stored = stored_in(expected.cache)[::2] + stored_in(expected.cache)[1::2]
    parts = [in_memory(each.reshape(*k.shape[:3], -1).view(torch.uint8)) for each in (k, k_scales, v, v_scales)]
    pages = torch.cat([part.flatten(1) for part in parts], 1) if scaled == "nvfp4" else torch.cat(parts, 3).flatten(1)
    memory = in_memory(runner.pages.transpose(1, 2)).view(torch.uint8).flatten(1)
    assert torch.equal(memory[: len(pages)], pages) and (memory[len(pages) :] == 255).all()
    check(expected, attended(runner, case))
    if scaled == "nvfp4":  # a connector gets each part by KV head
        sliced = vllm.dense.Nvfp4Spec.slice_for_tp_transfer(None, runner.pages[: len(pages)])
        for name, part in zip(("k_data", "v_data", "k_scale", "v_scale"), stored, strict=True):
            assert torch.equal(sliced[name], part.view(torch.uint8).transpose(1, 2))


@pytest.mark.parametrize("scaled", SCALED)
def test_batch_invariance(vllm, device, monkeypatch, scaled):
    make_invariant(monkeypatch)
    case = make_case(STEP, device, **LAYER)
    runner, (single, row) = written(vllm, case, scaled), last_token_alone(case, 1)
    check(as_scaled(case, scaled), together := attended(runner, case))
    assert_same_bits(attended(runner, single)[0], together[row])


@pytest.mark.parametrize("scaled", SCALED)
def test_the_log_names_the_format_and_its_kernel(vllm, device, monkeypatch, scaled):
    kinds = sys.modules["pagefold.engines.vllm._kinds"]
    monkeypatch.setattr(kinds, "_reported", set())
    monkeypatch.setattr(kinds, "_logger", logger := Mock())
    case = make_case(STEP[:1], device, **LAYER)
    rehearsed(Runner(vllm, case, scaled=scaled).layer, case.q.device)
    kernel = "cpu" if device == "cpu" else "hopper" if torch.cuda.get_device_capability() == (9, 0) else "triton"
    assert [(call.args[0] % call.args[1:]).partition(":")[0] for call in logger.info.call_args_list] == [
        f"pagefold runs {work} of 4/2 heads of 128/128 ({SCALED[scaled]} pages) on {kernel}"
        for work in ("decode", "prefill")
    ]


@pytest.mark.parametrize(
    ("scaled", "layer", "reason"),
    [
        ("nvfp4", {"head_size": 72, "head_size_v": 72}, "needs heads that are a multiple of 16 wide, not 72/72"),
        ("nvfp4", {"head_size": 192}, "needs keys and values of one width, not 192/128"),
        ("int8_per_token_head", {"head_size_v": 50}, "needs heads that are a multiple of 4 wide, not 128/50"),
        ("fp8_per_token_head", {"sink_len": 16}, "cannot hold the sink keys that this model writes itself"),
    ],
)
def test_a_layer_without_a_layout_is_refused_at_start_up(vllm, scaled, layer, reason):
    runner = Runner(vllm, make_case(STEP[:1], **LAYER), scaled=scaled)
    vars(runner.layer).update(layer)
    with pytest.raises(ValueError, match=f"kv_cache_dtype={scaled} {reason}: choose another"):
        rehearsed(runner.layer, "cpu")


def test_pages_of_another_layout_are_refused(vllm):
    case = make_case(STEP[:1], **LAYER)
    rows, nvfp4 = (Runner(vllm, case, scaled=each) for each in ("int8_per_token_head", "nvfp4"))
    rows.pages = rows.pages[..., :256]
    with pytest.raises(ValueError, match=r"int8_per_token takes bytes \[pages, 2, page_size, 264\]"):
        rows.write(case)
    nvfp4.pages = nvfp4.pages.transpose(0, 1).contiguous().transpose(0, 1)
    with pytest.raises(ValueError, match="keeps each in one piece"):
        nvfp4.write(case)
