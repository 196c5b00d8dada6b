"""Folding partial results."""

import math
from dataclasses import replace

import pytest
import torch
from support.cases import Guarded, assert_probe, assert_same_bits, indices, make_case

import pagefold as pf
from pagefold._core.parts import merge_into


def constant(value, lse, device):
    return torch.full((2, 8, 64), value, dtype=torch.float16, device=device), torch.full((2, 8), lse, device=device)


def merged(*parts, **options):
    return pf.merge(*zip(*parts, strict=True), **options)


def random_parts(count, dtype, device, shape=(5, 3, 40)):
    generator = torch.Generator().manual_seed(count)
    outs = torch.randn((count, *shape), generator=generator).to(dtype).to(device)
    return list(outs), list(3 * torch.randn((count, *shape[:2]), generator=generator).to(device))


@pytest.mark.parametrize("stale", [0.0, math.nan, math.inf])
@pytest.mark.parametrize("mark", [-math.inf, math.inf])
def test_an_empty_part_is_the_identity(target, stale, mark):
    empty, part = constant(stale, mark, target.device), constant(3.0, 1.5, target.device)
    assert_same_bits(merged(empty, empty), constant(0.0, -math.inf, target.device))
    torch.testing.assert_close(merged(empty, part), part)
    torch.testing.assert_close(merged(part, empty, empty), part)


@pytest.mark.parametrize("merged_by", ["a back end", "torch"])
def test_either_infinity_is_empty_and_nan_stays(backend, monkeypatch, merged_by):
    """Each pair of LSEs, with a sink of weight 1, through the merge of `distributed` and `sliced_attention`."""
    monkeypatch.setattr("pagefold._core.parts.has_backend", lambda _: merged_by == "a back end")
    marks = torch.tensor([0.0, -math.inf, math.inf, math.nan], device=backend.device)
    lses = marks[:, None].expand(4, 4), marks.expand(4, 4)
    parts = [(torch.where(lse.isinf(), math.nan, 6.0)[..., None], lse) for lse in lses]
    out, lse = merge_into(torch.empty_like(parts[0][0]), parts, torch.zeros_like(marks))
    count = sum(torch.where(each.isnan(), math.nan, (each == 0).float()) for each in lses)
    torch.testing.assert_close((out[..., 0], lse), (6 * count / (count + 1), count.log()), equal_nan=True)


def test_two_ranges_of_keys(target):
    early = make_case([(1, 48)], target.device, probe=True).run()
    late = make_case([(1, 64)], target.device, probe=True, first_key=[48]).run()
    both = merged(early, late)
    assert [round(lse[0, 0].item(), 3) for _, lse in (early, late, both)] == [3.871, 2.773, 4.159]
    assert_probe(both, [31.5], [64])


def test_context_chunks_and_new_tokens_equal_one_pass(backend):
    device, prefixes, sinks = backend.device, [0, 40], torch.linspace(-1, 3, 8, device=backend.device)
    case = make_case([(4, prefix + 4) for prefix in prefixes], device)
    parts = [replace(case, batch=replace(case.batch, first_key=indices(prefixes, device))).run()]
    for page in range(3):
        lengths = indices([min(max(prefix - 16 * page, 0), 16) for prefix in prefixes], device)
        chunk = replace(case.batch, seq_lens=lengths, page_table=case.batch.page_table[:, page : page + 1])
        parts.append(replace(case, batch=chunk, mask=pf.Mask(causal=False)).run())
    for options in ({}, {"sink_logits": sinks}):
        (out, lse), (exact, exact_lse) = merged(*parts, **options), replace(case, options=options).exact()
        torch.testing.assert_close(out.double(), exact, rtol=0, atol=3e-3)
        torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=1e-5)


@pytest.mark.parametrize("count", [2, 3, 11])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_matches_a_softmax_over_the_parts(target, count, dtype):
    outs, lses = random_parts(count, dtype, target.device)
    sinks = torch.tensor([-math.inf, 0.0, 4.0], device=target.device)
    logits = torch.stack([*lses, sinks.expand(5, 3)]).double()
    exact = (logits.softmax(0)[:-1, ..., None] * torch.stack(outs).double()).sum(0)
    out, lse = pf.merge(outs, lses, sink_logits=sinks)
    assert out.dtype == dtype
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)
    torch.testing.assert_close(lse, logits[:-1].logsumexp(0).float())


@pytest.mark.parametrize("level", [-1e30, -1e4, 1e4, 1e30])
def test_lses_far_outside_the_range_of_exp(target, level):
    lower = constant(100.0, level - max(200, abs(level) / 2), target.device)
    out, lse = merged(constant(1.0, level, target.device), lower, constant(3.0, level, target.device))
    torch.testing.assert_close((out, lse), constant(2.0, level + math.log(2), target.device))


def test_very_many_faint_parts_count(backend):
    """Beside the first, any three are below half the last place of a float32 sum, and of its LSE."""
    count, faint = (70, -4.0) if backend.interpreted else (2**13, -17.75)
    ones = torch.ones(2, 3, 20, device=backend.device)
    strong, weak = (-ones, 2 * ones[..., 0]), (ones, (2 + faint) * ones[..., 0])
    out, lse = merged(strong, *[weak] * count)
    rest = count * math.exp(faint)
    torch.testing.assert_close(out, torch.full_like(out, (rest - 1) / (rest + 1)), rtol=0, atol=1e-5)
    torch.testing.assert_close(lse, torch.full_like(lse, 2 + math.log1p(rest)), rtol=0, atol=1e-5)


def test_each_part_has_strides_of_its_own(backend):
    outs, lses = random_parts(3, torch.float16, backend.device)
    strided_outs = [
        Guarded(outs[0]).view,
        outs[1].transpose(0, 1).contiguous().transpose(0, 1),
        outs[2].mT.contiguous().mT,
    ]
    strided_lses = [lses[0].T.contiguous().T, Guarded(lses[1]).view, lses[2]]
    out = Guarded(torch.zeros_like(outs[0]))
    result = pf.merge(strided_outs, strided_lses, out=out.view)
    assert result[0] is out.view
    torch.testing.assert_close(result, pf.merge(outs, lses))
    out.assert_intact()


@pytest.mark.parametrize(("count", "reused"), [(2, 0), (2, 1), (11, 0), (11, 10)])
def test_out_may_be_one_of_the_parts(backend, count, reused):
    outs, lses = random_parts(count, torch.float16, backend.device)
    expected = pf.merge(outs, lses)
    assert_same_bits(pf.merge(outs, lses, out=outs[reused]), expected)


def test_no_tokens(backend):
    out, lse = pf.merge(*random_parts(2, torch.float16, backend.device, shape=(0, 3, 40)))
    assert (out.shape, lse.shape) == ((0, 3, 40), (0, 3))


def test_more_tokens_than_a_grid_axis_holds(device):
    outs, lses = random_parts(2, torch.float16, device, shape=(66_000, 1, 40))
    out, _ = pf.merge(outs, [lses[0], lses[0]])
    torch.testing.assert_close(out, ((outs[0].float() + outs[1].float()) / 2).half())
