"""Shared prefixes over a latent cache, on Hopper."""

import math
from dataclasses import replace

import pytest
import torch
from backends.test_hopper import hopper_plan, needs_hopper
from backends.test_hopper_edges import DECODES, RULES, sharing
from backends.test_hopper_latent import MODELS, latent_case, latents_of
from support.cases import Guarded, assert_same_bits, pending_fault

import pagefold as pf
from pagefold._backends import hopper
from pagefold._contract.schedule import demands_of

pytestmark = [pytest.mark.gpu, needs_hopper]


def latent_sharing(requests, model, **arguments):
    return sharing(requests, latent=True, **{"dims": (576, 512)} | MODELS[model] | arguments)


def joins(plan):
    """Whether a stripe begins in a joint tile, by `Workspace::stripes`."""
    first = demands_of(plan._capacity)[0] + 20  # past the queues and the empty tile
    stripes = plan._schedule.buffers[0][first:][: 24 * hopper.processors(0)].view(-1, 24)
    prefix, first_tile, end_tile = stripes[:, 3], stripes[:, 12], stripes[:, 14]
    return bool(((prefix >= 0) & (first_tile < end_tile)).any())


def joint_plan(case):
    plan = hopper_plan(case)
    assert joins(plan)
    return plan


@pytest.mark.parametrize("model", ["16", "5-pages-of-7", "24-e4m3", "512"])
@pytest.mark.parametrize("splits", [None, 1, 7, 132])
def test_groups_among_other_requests(model, splits, force_splits):
    """Interleaved groups, one within another, beside requests that share nothing, prefill and padding."""
    force_splits(splits)
    requests = [(1 + index % 5 // 4, 4200 + 31 * index) for index in range(60)] + [(49, 4300), (1, 4097), (1, 9)]
    case = latent_case(requests, model, padding=2, index_dtype=torch.int64 if splits == 7 else torch.int32)
    table, size = case.batch.page_table, case.cache.k.shape[1]
    table[0:60:2, : 4096 // size] = table[61, : 4096 // size] = table[0, : 4096 // size].clone()
    table[1:30:2, : 1344 // size] = table[0, : 1344 // size]
    table[31:50:2, : 2500 // size] = table[60, : 2500 // size]
    table[51, 1 : 4096 // size] = table[53, 1 : 4096 // size]  # the same but for the first page
    case.check(result := case.run(plan := joint_plan(case)))
    for again in [case.run(plan) for _ in range(5)] + [case.run()]:
        assert_same_bits(again, result)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("splits", [3, 132])
def test_each_rule(rule, splits, force_splits):
    force_splits(splits)
    case = latent_sharing(DECODES, "512", **RULES[rule])
    case.check(case.run(joint_plan(case)))


def test_soft_cap_and_alibi(force_splits):
    force_splits(5)
    case = latent_sharing(DECODES, "16", softcap=5.0, alibi_slopes=torch.rand(16) / 64)
    case.check(case.run(joint_plan(case)))


def test_a_shard(force_splits):
    force_splits(3)
    whole = latent_sharing(DECODES, "16")
    case = replace(whole, batch=replace(whole.batch, page_table=whole.batch.page_table[:, 1::2], shard=(1, 2)))
    case.check(case.run(joint_plan(case)))


def test_requests_without_keys_of_their_own_and_with_several_runs(force_splits):
    force_splits(1)
    case = latent_sharing([(1, 1408), (1, 20000), (1, 1408), (1, 18001), (1, 1409), (1, 1408)], "16")
    case.check(case.run(joint_plan(case)))


def test_requests_that_share_little_of_their_keys_stay_apart():
    case = latent_sharing([(1, 1500)] * 40 + [(1, 9000)] * 3, "16")
    case.check(case.run(joint_plan(case)))
    assert not joins(hopper_plan(latent_sharing([(1, 6000)] * 40, "16")))


def test_more_tiles_than_the_planner_has_threads():
    case = latent_case([(1, 530 + index % 90) for index in range(1700)], "16")
    assert not joins(hopper_plan(case))
    case.batch.page_table[500:1100, :8] = case.batch.page_table[:3, :8].repeat(200, 1)
    case.check(case.run(joint_plan(case)))


@pytest.mark.parametrize(("model", "options"), [("16", {}), ("512", {}), ("16", {"softcap": 5.0})])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_only_its_request(model, options, value, force_splits):
    force_splits(2)
    options = options and options | {"alibi_slopes": torch.rand(16) / 64}
    case = latent_sharing([(1, 1500 + 37 * index) for index in range(8)], model, **options)
    plan, size = joint_plan(case), case.cache.k.shape[1]
    case.check(clean := case.run(plan))
    for request, key, column in ((1, 1490, 3), (6, 1700, 500)):
        latents_of(case)[case.batch.page_table[request, key // size], key % size, column] = value
    case.q[2, 0, 0] = value
    out, _ = case.run(plan)
    assert out[[1, 6]].isnan().all()
    torch.testing.assert_close(out[2, 1:], clean[0][2, 1:], rtol=2**-6, atol=2**-9)
    torch.testing.assert_close(out[[0, 3, 4, 5, 7]], clean[0][[0, 3, 4, 5, 7]], rtol=2**-6, atol=2**-9)


@pytest.mark.parametrize("request_index", [0, 2])
def test_a_bad_request_spoils_no_other_member(request_index, force_splits):
    force_splits(3)
    case = latent_sharing([(1, 1500)] * 6, "16")
    expected, others = case.run(joint_plan(case))[0], torch.arange(6) != request_index
    case.batch.page_table[request_index, 23] = 10**6
    out, _ = case.run(joint_plan(case))
    assert pending_fault().startswith("page_table") and out[request_index].isnan().all()
    torch.testing.assert_close(out[others], expected[others], rtol=2**-6, atol=2**-9)


@pytest.mark.parametrize("rows", [1, 6])
def test_fewer_rows_than_were_planned(rows, force_splits):
    force_splits(40)
    case = latent_sharing([(1, 1500 + 37 * index) for index in range(8)], "16")
    whole, out = case.run(plan := joint_plan(case)), Guarded(case.q[:rows, :, :512])
    pf.attention(case.q[:rows], case.cache, plan, out=out.view, **case.options)
    out.assert_intact()
    assert pending_fault().startswith("q lacks rows")
    torch.testing.assert_close(out.view, whole[0][:rows], rtol=2**-6, atol=2**-9)
    assert_same_bits(case.run(plan), whole)
