"""Scale, soft cap, ALiBi, sink logits, FP8 scales and the LSE, on every path through the kernels."""

import math
from dataclasses import replace

import pytest
import torch
from support.cases import Case, assert_probe, assert_same_bits, indices, make_case

import pagefold as pf

E4M3 = torch.float8_e4m3fn
SINKS, SLOPES = torch.linspace(-2, 5, 8), torch.linspace(0.01, 0.5, 8)
OPTIONS = {
    "scale": {"scale": 0.3},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": SLOPES},
    "sinks": {"sink_logits": SINKS},
    "all-on-fp8": {"scale": 0.3, "softcap": 1.5, "alibi_slopes": SLOPES, "sink_logits": SINKS, "kv_dtype": E4M3},
}


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("requests", [[(1, 140), (1, 0)], [(20, 140), (1, 30)]], ids=["decode", "mixed"])
@pytest.mark.parametrize("option", OPTIONS)
def test_no_path_drops_an_option(backend, force_splits, option, requests, splits):
    force_splits(splits)
    case = make_case(requests, backend.device, **OPTIONS[option])
    plan = case.plan(max_query_len=requests[0][0])
    result = case.run(plan)
    case.check(result)
    assert_same_bits(pf.attention(case.q, case.cache, plan, **case.options), result[0])


def test_a_sink_joins_the_denominator_but_not_the_lse(backend):
    """Five keys of score 0 and a sink of ln 5, which neither the scale nor the cap may touch."""
    options = {"sink_logits": torch.full((8,), math.log(5)), "scale": 3.0, "softcap": 0.5}
    assert_probe(make_case([(1, 5), (1, 0)], backend.device, probe=True, **options).run(), [1, 0], [5, 0])


def test_alibi_lowers_a_score_by_its_distance_either_way(backend):
    """A slope of ln 2 gives three keys the weights 1, 1/2 and 1/4, from the token's own outwards."""
    slopes = torch.full((8,), math.log(2))
    case = make_case([(3, 3)], backend.device, mask=pf.Mask(False), probe=True, alibi_slopes=slopes)
    assert_probe(case.run(), [1 / 1.75, 1, 2.5 / 1.75], [1.75, 2, 1.75])


@pytest.mark.parametrize("latent", [False, True])
def test_each_token_may_have_slopes_of_its_own(backend, latent):
    slopes = SLOPES * torch.linspace(0.1, 2, 22)[:, None]
    layout = {"heads": (8, 1), "dims": (320, 256), "latent": True, "scale": 0.05} if latent else {}
    case = make_case([(20, 40), (1, 30), (1, 9)], backend.device, alibi_slopes=slopes, **layout)
    case.check()
    last = replace(case, options=case.options | {"alibi_slopes": slopes[-1].to(backend.device)}).exact()[0]
    assert torch.equal(case.exact()[0][-1], last[-1]) and not torch.equal(case.exact()[0][0], last[0])
    with pytest.raises(ValueError, match=r"^alibi_slopes has shape \[3, 8\]: pass \[22, 8\]"):
        replace(case, options=case.options | {"alibi_slopes": slopes[:3].to(backend.device)}).run()


def test_the_cap_comes_after_the_scale_and_before_alibi(backend):
    case = make_case([(1, 2)], backend.device, probe=True, scale=0.25, softcap=2.0, alibi_slopes=torch.full((8,), 3.0))
    case.q[:] = 1
    case.cache.k[:] = 0.25
    weight = math.exp(2 * math.tanh(0.25 * 16 / 2))
    total = weight * (1 + math.exp(-3))
    assert_probe(case.run(), [weight / total], [total])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_per_head_options_in_other_dtypes_and_strides(backend, dtype):
    case = make_case([(2, 20)], backend.device)
    spread = torch.linspace(0.1, 2, 16, dtype=dtype, device=backend.device)
    replace(case, options={"sink_logits": spread[::2], "alibi_slopes": spread[1::2]}).check()


@pytest.mark.parametrize("splits", [1, 4])
def test_the_lse_of_each_token_and_head(device, force_splits, splits):
    force_splits(splits)
    make_case([(1, 600), (1, 1100), (1, 2000)], device).check()


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_outside_the_range_of_exp(target, force_splits, splits, sign):
    """Every score is near +-6,400, and neighbours differ by hundreds."""
    force_splits(splits)
    case = make_case([(1, 140), (20, 40)], target.device, scale=sign * 1.0)
    case.q.abs_().add_(9)
    case.cache.k.add_(10)
    case.check()


def test_scores_below_any_finite_stand_in_for_minus_infinity(target):
    case = make_case([(1, 5), (20, 20)], target.device, probe=True, scale=-(2.0**100))
    case.q[:] = case.cache.k[:] = 1
    out, lse = case.run()
    means = torch.tensor([2, *(token / 2 for token in range(20))])
    torch.testing.assert_close(out.cpu(), means[:, None, None].half().expand_as(out))
    torch.testing.assert_close(lse, torch.full_like(lse, -(2.0**106)))


@pytest.mark.parametrize("softcap", [1e-3, 1e6, torch.finfo(torch.float32).max])
def test_extreme_caps(target, softcap):
    make_case([(1, 40), (20, 20)], target.device, softcap=softcap).check()


@pytest.mark.parametrize("splits", [1, 2])
def test_extreme_sinks(backend, force_splits, splits):
    force_splits(splits)
    sinks = torch.tensor([-math.inf, -1e30, -200, 0, 20, 200, 1e30, 0])
    make_case([(1, 140), (1, 0), (3, 3)], backend.device, sink_logits=sinks).check()


def test_values_near_the_largest_float16_do_not_overflow(target):
    case = make_case([(1, 100), (20, 20)], target.device, probe=True)
    case.cache.v[:] = 60_000
    out, _ = case.run()
    torch.testing.assert_close(out, torch.full_like(out, 60_000))


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_a_scale_tensor_is_read_at_each_call(backend, shape):
    case = make_case([(2, 20)], backend.device, kv_dtype=E4M3)
    k_scale, v_scale = (torch.ones(shape, device=backend.device) for _ in "kv")
    live = replace(case, cache=replace(case.cache, k_scale=k_scale, v_scale=v_scale))
    plan = live.plan()
    live.run(plan)
    k_scale.fill_(0.5)
    v_scale.fill_(3.0)
    replace(case, cache=replace(case.cache, k_scale=0.5, v_scale=3.0)).check(live.run(plan))


@pytest.mark.parametrize("length", [1024, 131_072])
def test_the_error_of_an_fp8_cache_does_not_grow_with_length(device, force_splits, length):
    force_splits(1)
    shape, generator = (length // 16, 16, 1, 64), torch.Generator().manual_seed(0)
    q, ones = torch.zeros(1, 1, 64, dtype=torch.float16, device=device), torch.ones(shape).to(E4M3).to(device)
    batch = pf.Batch(indices([0, 1], device), indices([length], device), indices([range(length // 16)], device))
    assert_probe(Case(q, pf.Cache(ones, ones), batch, pf.Mask()).run(), [1], [length])
    # Positive values: a sum that stalls or drifts shows in full, where values of both signs would hide it.
    values = (2 * torch.rand(shape, generator=generator)).to(E4M3).to(device)
    Case(q, pf.Cache(ones, values), batch, pf.Mask()).check()
