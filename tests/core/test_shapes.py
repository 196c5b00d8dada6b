"""Head sizes, head counts, page sizes, strides and sheer size."""

import math
from dataclasses import replace

import pytest
import torch
from support.cases import Case, Guarded, assert_probe, assert_same_bits, indices, make_case

import pagefold as pf

STEP = [(3, 37), (1, 20), (18, 18)]


@pytest.mark.parametrize("dims", [*((dim, dim) for dim in (1, 40, 72, 80, 96, 112, 224, 512)), (192, 128), (576, 512)])
def test_head_sizes_with_nan_just_past_each_row(target, dims):
    case = make_case([(3, 37)], target.device, dims=dims)
    q, k, v, out = map(Guarded, (case.q, case.cache.k, case.cache.v, case.q.new_zeros(3, 8, dims[1])))
    case.check(pf.attention(q.view, pf.Cache(k.view, v.view), case.plan(), out=out.view, return_lse=True))
    out.assert_intact()


@pytest.mark.parametrize("heads", [(40, 8), (24, 4), (28, 4), (64, 4), (71, 1)])
def test_each_query_head_reads_its_own_kv_head(backend, heads):
    case = make_case([(1, 20), (3, 5)], backend.device, heads=heads)
    case.check()
    case.cache.v[:] = torch.arange(heads[1], device=backend.device)[:, None]
    out, _ = case.run()
    expected = torch.arange(heads[0], device=backend.device) // (heads[0] // heads[1])
    torch.testing.assert_close(out, expected[:, None].half().expand_as(out), rtol=2**-10, atol=0)


@pytest.mark.parametrize("page_size", [1, 61, None])
def test_page_sizes(backend, page_size):
    make_case([(1, 130), (20, 70)], backend.device, page_size=page_size, mask=pf.Mask(window=100)).check()


def fused_in_the_page(k, v):
    return torch.stack([k, v], 1).unbind(1)


def fused_in_the_row_with_heads_first(k, v):
    return torch.cat([k, v], -1).transpose(1, 2).contiguous().transpose(1, 2).chunk(2, -1)


def unequal_strides(k, v):
    return k.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3), Guarded(v).view


@pytest.mark.parametrize("layout", [fused_in_the_page, fused_in_the_row_with_heads_first, unequal_strides])
def test_strided_views_equal_contiguous_copies(target, layout):
    case = make_case(STEP, target.device)
    qkv = torch.cat([case.q, case.q.new_full((len(case.q), 4, 64), math.nan)], 1)
    out = Guarded(torch.zeros_like(case.q))
    cache = pf.Cache(*layout(case.cache.k, case.cache.v))
    result = pf.attention(qkv[:, :8], cache, case.plan(), out=out.view, return_lse=True)
    assert result[0] is out.view
    assert_same_bits(result, case.run())
    out.assert_intact()


def test_views_at_odd_addresses_after_aligned_ones(target):
    case = make_case(STEP, target.device)
    plan = case.plan()
    case.run(plan)
    q, k, v, out = (Guarded(t, margin=1) for t in (case.q, case.cache.k, case.cache.v, torch.zeros_like(case.q)))
    case.check(pf.attention(q.view, pf.Cache(k.view, v.view), plan, out=out.view, return_lse=True))
    out.assert_intact()


def test_a_query_whose_last_axis_is_strided(backend):
    case = make_case(STEP, backend.device)
    assert_same_bits(replace(case, q=case.q.mT.contiguous().mT).run(), case.run())


def test_index_tensors_with_any_strides(backend):
    extras = {"spans": [[(30, 36)], [(0, 0)], [(2, 9)]], "first_key": [3, 0, 1]}
    case = make_case(STEP, backend.device, **extras)
    tensors = {name: value for name, value in vars(case.batch).items() if value is not None}
    spread = {name: torch.stack([value, value - 999], -1)[..., 0] for name, value in tensors.items()}
    spread["page_table"] = tensors["page_table"].long().T.contiguous().T
    assert_same_bits(replace(case, batch=pf.Batch(**spread)).run(), case.run())


def test_requests_may_share_pages_through_an_expanded_table(backend):
    case = make_case([(3, 40)], backend.device, probe=True)
    offsets, lengths = indices([0, 1, 2, 3], backend.device), indices([40, 7, 17], backend.device)
    shared = replace(case, batch=pf.Batch(offsets, lengths, case.batch.page_table.expand(3, -1)))
    assert_probe(shared.run(), [19.5, 3, 8], [40, 7, 17])


def decodes_of_one_request(case, lengths):
    """Decodes over the leading keys of a case's only request."""
    offsets = torch.arange(len(lengths) + 1, device=lengths.device)
    batch = pf.Batch(offsets, lengths, case.batch.page_table.repeat(len(lengths), 1))
    return Case(case.q.repeat(len(lengths), 1, 1), case.cache, batch, case.mask)


@pytest.mark.parametrize("requests", [1, 33, 528])
def test_scratch_is_never_the_callers_business(device, requests):
    case = make_case([(1, 64)], device, heads=(64, 4), dims=(256, 256), probe=True)
    result = decodes_of_one_request(case, indices([64] * requests, device)).run()
    assert_probe(result, [31.5] * requests, [64] * requests)


def test_more_requests_than_a_grid_axis_holds(device):
    lengths = torch.arange(66_000, device=device) % 7 + 1
    out, lse = decodes_of_one_request(make_case([(1, 7)], device, probe=True), lengths).run()
    assert_probe((out[..., ::63], lse), ((lengths - 1) / 2).tolist(), lengths.tolist())


def test_a_table_far_wider_than_its_requests(device):
    case = decodes_of_one_request(make_case([(1, 2)], device, probe=True), indices([2] * 130, device))
    table = torch.nn.functional.pad(case.batch.page_table, (0, 10_000), value=-1)
    assert_probe(replace(case, batch=replace(case.batch, page_table=table)).run(), [0.5] * 130, [2] * 130)
