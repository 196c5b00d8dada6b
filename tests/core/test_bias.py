"""`Bias`, by position and by distance."""

import math
from dataclasses import replace

import pytest
import torch
from support.cases import assert_probe, assert_same_bits, make_case
from support.choices import random_choices, with_bias
from support.invariance_cases import chunk_of, invariant

import pagefold as pf

LN3 = math.log(3)
GEOMETRIES = {
    "fp8": {"kv_dtype": torch.float8_e4m3fn},
    "int8": {"kv_dtype": "int8_per_token"},
    "latent": {"latent": True, "heads": (4, 1), "dims": (576, 512)},
    "fp32-ragged": {"dtype": torch.float32, "page_size": None},
    "bf16-128": {"dtype": torch.bfloat16, "dims": (128, 128)},
}


def probe(backend, requests, values, by, **arguments):
    bias = pf.Bias(torch.tensor([[values]], device=backend.device), by)
    return make_case(requests, backend.device, probe=True, bias=bias, **arguments).run()


def test_by_position(backend):
    """Key 0 is hidden, key 1 weighs three times, and the others lie past the values."""
    assert_probe(probe(backend, [(4, 4)], [-math.inf, LN3], "position"), [0, 1, 5 / 4, 8 / 5], [0, 3, 4, 5])


def test_by_distance_leaves_later_keys_alone(backend):
    result = probe(backend, [(3, 3)], [LN3, -math.inf], "distance", mask=pf.Mask(False))
    assert_probe(result, [3 / 5, 5 / 4, 6 / 4], [5, 4, 4])


def test_it_comes_after_the_scale_and_the_cap(backend):
    assert_probe(probe(backend, [(1, 2)], [LN3], "distance", scale=5.0, softcap=0.1), [3 / 4], [4])


@pytest.mark.parametrize("by", ["position", "distance"])
def test_a_draft_token_stands_at_its_depth(backend, by):
    """Keys 1 and 2 are siblings at position 1."""
    result = probe(backend, [(2, 3)], [0, LN3] if by == "position" else [LN3, 0], by, tree=[0b01, 0b10])
    assert_probe(result, [3 / 4, 6 / 4], [4, 4])


def test_the_lowest_finite_value_hides_a_key_only_beside_others(backend):
    """As in the masks of transformers."""
    out, lse = probe(backend, [(3, 3)], [torch.finfo(torch.float32).min] * 2, "position")
    assert out[:, 0, 0].tolist() == [0, 0.5, 2] and lse[:2].isfinite().all() and (lse[2].abs() < 1e-5).all()


@pytest.mark.parametrize("by", ["position", "distance"])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_formats(backend, geometry, by):
    requests = [(1, 140), (5, 100)] if backend.interpreted else [(1, 300), (20, 200)]
    with_bias(make_case(requests, backend.device, padding=1, **GEOMETRIES[geometry]), by, 70).check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_of_another_dtype_beside_the_other_options(backend, dtype):
    per_head = torch.linspace(0.01, 0.5, 8)
    case = make_case([(5, 90), (1, 40)], backend.device, softcap=2.0, alibi_slopes=per_head, sink_logits=per_head)
    case = with_bias(case, "distance", 50, dtype=dtype)
    values = case.options["bias"].values
    case.check()
    case.options["bias"] = pf.Bias(values.transpose(0, 2).contiguous().transpose(0, 2), "distance")
    case.check()


@pytest.mark.parametrize("shape", [(1, 8), (5, 1)], ids=["tokens", "heads"])
def test_expanded_values_are_copied_once(shape, monkeypatch):
    """As a transposed table of relative biases is. A copy for each token would grow with the square of a prompt."""
    sizes, contiguous = [], torch.Tensor.contiguous
    values = torch.randn(50, *shape).permute(1, 2, 0)
    case = make_case([(5, 90)], bias=pf.Bias(values.expand(5, 8, 50), "distance"))
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "contiguous", lambda view: sizes.append(view.numel()) or contiguous(view))
        result = case.run()
    case.check(result)
    assert max(sizes) == values.numel()


@pytest.mark.parametrize("seed", range(20, 30))
def test_random_steps(target, force_splits, seed):
    if target.interpreted and seed >= 23:
        pytest.skip("the interpreter is slow")
    force_splits([None, 3][seed % 2])
    random_choices(seed, target.device, blocks=False).check()


def test_requests_that_share_a_prefix_keep_their_own_bias(device):
    """On Hopper these are enough to be attended together."""
    requests, length = (96, 4100) if device == "cuda" else (3, 600)
    case = make_case([(1, length)], device, heads=(8, 2), dims=(128, 128))
    offsets = torch.arange(requests + 1, device=device)
    batch = pf.Batch(offsets, case.batch.seq_lens.repeat(requests), case.batch.page_table.repeat(requests, 1))
    for by in ("position", "distance"):
        with_bias(replace(case, q=case.q.repeat(requests, 1, 1), batch=batch), by, length - 50).check()


def test_an_invariant_plan_gives_a_token_the_same_bits_in_any_step(backend, rows_round_alike):
    case = with_bias(make_case([(40, 400)], backend.device, dtype=torch.bfloat16), "distance", 140, each_token=False)
    whole = invariant(case)
    for first, end in [(0, 1), (3, 8), (39, 40)]:
        assert_same_bits(invariant(chunk_of(case, first, end)), [part[first:end] for part in whole])
