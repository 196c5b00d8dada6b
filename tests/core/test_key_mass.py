"""`key_mass`: the weights that each key received."""

import math
from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, make_case, parts_of, pending_fault
from support.choices import check_mass, random_choices

import pagefold as pf

PER_HEAD = torch.linspace(0.01, 0.5, 8)
GEOMETRIES = {
    "options": {"scale": -0.3, "softcap": 2.0, "alibi_slopes": PER_HEAD, "sink_logits": PER_HEAD * 9},
    "fp8": {"kv_dtype": torch.float8_e4m3fn, "dtype": torch.bfloat16},
    "int8": {"kv_dtype": "int8_per_token"},
    "nvfp4": {"kv_dtype": "nvfp4"},
    "latent": {"latent": True, "heads": (4, 1), "dims": (576, 512), "dtype": torch.bfloat16},
    "fp32-ragged": {"dtype": torch.float32, "page_size": None, "heads": (3, 3), "dims": (40, 8)},
}


def test_weights_add_up_over_tokens_and_the_group(backend):
    """Two tokens spread 1 evenly over 2 and 3 keys, in each of a group's 4 heads. Of the third's, a sink takes half."""
    case = make_case([(2, 3), (0, 5), (1, 0)], backend.device, probe=True)
    expected = torch.tensor([[10 / 3, 10 / 3, 4 / 3, 0], [0] * 4, [0] * 4])[:, None].expand(3, 2, 4)
    torch.testing.assert_close(check_mass(case, 4).cpu(), expected)
    case = make_case([(1, 2)], backend.device, probe=True, sink_logits=torch.full((8,), math.log(2)))
    torch.testing.assert_close(check_mass(case, 2).cpu(), torch.ones(1, 2, 2))


@pytest.mark.parametrize("hidden", [torch.finfo(torch.float32).min, -1e9])
def test_a_row_that_a_finite_bias_masks_wholly_adds_nothing(backend, hidden):
    """Two tokens of left padding see only each other, and the third sees itself in each of a group's 4 heads."""
    bias = pf.Bias(torch.tensor([[[hidden, hidden]]], device=backend.device), "position")
    case, expected = make_case([(3, 3)], backend.device, probe=True, bias=bias), torch.tensor([[[0.0, 0, 4]] * 2])
    torch.testing.assert_close(check_mass(case, 3).cpu(), expected)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_formats_and_options(backend, geometry):
    check_mass(make_case([(1, 150), (20, 100)], backend.device, padding=2, **GEOMETRIES[geometry]), 160)


@pytest.mark.parametrize("seed", range(40, 52))
def test_random_steps(target, seed):
    if target.interpreted and seed >= 43:
        pytest.skip("the interpreter is slow")
    check_mass(random_choices(seed, target.device, blocks=seed % 2 == 1, bias=seed % 3 == 0), [170, 33][seed % 4 == 0])


def test_a_refilled_plan_reports_its_own_requests(backend):
    large, small = (make_case(each, backend.device) for each in ([(2, 40)] * 3, [(1, 20), (2, 30)]))
    assert check_mass(small, 0, small.plan(reuse=large.plan())).shape == (2, 2, 0)
    check_mass(small, 30, small.plan(reuse=large.plan()))


def test_a_pair_of_queries_a_strided_lse_and_autocast_give_the_same_bits(backend):
    case = make_case([(3, 50)], backend.device, **GEOMETRIES["latent"])
    plan = case.plan()
    parts, lse = parts_of(case.q, 512), case.run(plan)[1].T.contiguous().T
    with torch.autocast(backend.device, torch.float16):
        mass = pf.key_mass(parts, case.cache, plan, lse, width=50, **case.options)
    assert_same_bits(mass, check_mass(case, 50, plan))


def test_a_bad_page_spoils_only_its_request(unchecked):
    case = make_case([(3, 70), (1, 20)], unchecked.device)
    (_, lse), good = case.run(), check_mass(case, 70)
    table = case.batch.page_table.clone()
    table[0, 1] = 10**6
    plan = replace(case, batch=replace(case.batch, page_table=table)).plan()
    mass = pf.key_mass(case.q, case.cache, plan, lse, width=70)
    assert pending_fault().startswith("page_table[0]") and mass[0].isnan().all()
    assert_same_bits(mass[1], good[1])
