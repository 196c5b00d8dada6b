"""Hopper's planner and kernel where their features meet, and at the ends of their ranges."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch
from backends.test_hopper import MODELS, hopper_plan, needs_hopper, queued_jobs
from support.cases import Guarded, assert_same_bits, indices, make_case, pending_fault, random_tree

import pagefold as pf

pytestmark = [pytest.mark.gpu, needs_hopper]

DECODES = [(1 + index % 4, 1500 + 37 * index) for index in range(12)]
RULES = {
    "tree": {"tree": [word for count, _ in DECODES for word in random_tree(random.Random(count), count)]},
    "window-that-some-outgrow": {"mask": pf.Mask(window=1700, sink_tokens=5)},
    "chunk-that-some-outgrow": {"mask": pf.Mask(chunk=1700)},
    "spans": {"mask": pf.Mask(window=64), "spans": [[(index % 3 // 2 * 700, 2000)] for index in range(12)]},
    "first-key": {"first_key": [index % 3 // 2 * 20 for index in range(12)]},
    "both-ways": {"mask": pf.Mask(causal=False), "sink_logits": torch.linspace(-3, 12, 8)},
}


def sharing(requests, keys=1408, **arguments):
    """All requests begin with the first one's pages. A key unseen by that one is finite, since another may see it."""
    case = make_case(requests, "cuda", poison=1.0, **arguments)
    table, pages = case.batch.page_table, keys // case.cache.k.shape[1]
    table[:, :pages] = table[0, :pages].clone()
    return case


@pytest.mark.parametrize("rule", RULES)
def test_shared_prefixes_under_each_rule(rule, force_splits):
    force_splits(3)
    case = sharing(DECODES, **RULES[rule])
    plan = hopper_plan(case)
    assert queued_jobs(plan, "prefix") > 0
    case.check(case.run(plan))


@pytest.mark.parametrize("rank", [0, 1])
def test_shared_prefixes_in_a_shard(rank, force_splits):
    force_splits(3)
    whole = sharing(DECODES)
    case = replace(whole, batch=replace(whole.batch, page_table=whole.batch.page_table[:, rank::2], shard=(rank, 2)))
    plan = hopper_plan(case)
    assert queued_jobs(plan, "prefix") > 0
    case.check(case.run(plan))


@pytest.mark.parametrize("model", ["64", "pages-of-1"])
def test_fewer_rows_leave_the_counters_of_every_round_at_zero(model, force_splits):
    """A q that ends before the offsets do is an error, which must spoil neither the plan nor the whole requests."""
    force_splits(40)
    case = sharing([*DECODES[:6], (70, 1600), (4, 9000), (40, 1500), *DECODES[6:]], **MODELS[model])
    plan = hopper_plan(case)
    assert queued_jobs(plan, "prefix") > 0
    whole = case.run(plan)
    case.check(whole)
    for rows in (1, 13, 83, 87, 127, 130):
        head, out = replace(case, q=case.q[:rows]), Guarded(case.q[:rows])
        pf.attention(head.q, case.cache, plan, out=out.view)
        out.assert_intact()
        kept = max(offset for offset in case.batch.query_offsets.tolist() if offset <= rows)
        assert out.view[kept:].isnan().all() and pending_fault().startswith("q lacks rows")
        # Absent rows are zeros in a tile, and so change when its warps move their tops.
        torch.testing.assert_close(out.view[:kept], whole[0][:kept], rtol=2**-6, atol=2**-9)
        assert_same_bits(case.run(plan), whole)


def test_a_graph_follows_refills_that_add_and_remove_rounds(force_splits):
    force_splits(3)
    apart = make_case([(40, 1500)] * 6, "cuda", poison=1.0)
    own = apart.batch.page_table
    common = torch.cat([own[:1, :64].expand(6, -1), own[:, 64:]], 1)
    plan = hopper_plan(apart)
    apart.run(plan)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = apart.run(plan)
    decodes, mixed, prefills = [1] * 6, [1, 2, 100, 4, 1, 30], [40] * 6
    for counts, table in [(decodes, common), (mixed, own), (mixed, common), (prefills, common), (decodes, own)]:
        offsets = indices([0, *itertools.accumulate(counts)], "cuda")
        case = replace(apart, batch=pf.Batch(offsets, apart.batch.seq_lens, table))
        case.plan(reuse=plan)
        assert (queued_jobs(plan, "prefix") > 0) == (table is common and counts is not prefills)
        for _ in range(3):
            result[0].fill_(math.nan)
            graph.replay()
        case.check(result)


@pytest.mark.parametrize("model", ["64", "128"])
@pytest.mark.parametrize("factor", [30.0, 3e4])
def test_one_warp_meets_extreme_scores_while_its_warpgroup_does_not(model, factor, force_splits):
    force_splits(1)
    case = make_case([(128, 1500)], "cuda", scale=1.0, **MODELS[model])
    case.q.mul_(0.1)[5::37] *= factor
    case.check(case.run(hopper_plan(case)))


@pytest.mark.parametrize("model", ["64", "pages-of-1"])
def test_a_row_of_nan_spoils_no_other(model, force_splits):
    force_splits(3)
    case = sharing([*DECODES[:4], (70, 1600)], **MODELS[model])
    plan, spoiled = hopper_plan(case), [0, 4, 30]
    expected, _ = case.run(plan)
    case.q[spoiled] = expected[spoiled] = math.nan
    torch.testing.assert_close(case.run(plan)[0], expected, rtol=2**-6, atol=2**-9, equal_nan=True)


@pytest.mark.parametrize("model", ["128", "96", "64-e4m3", "256-e4m3", "512"])
@pytest.mark.parametrize("query_len", [1, 40])
def test_what_a_request_leaves_in_shared_memory_spoils_no_other(model, query_len):
    """Long requests of NaN fill every stage, and short ones then use only a part of it."""
    case = make_case([(query_len, 1024), (query_len, 41)] * 150, "cuda", **MODELS[model])
    plan = hopper_plan(case)
    expected = case.run(plan)[0].unflatten(0, (150, 2, -1))
    for side in case.cache.k, case.cache.v:
        side.view(torch.uint8)[case.batch.page_table[::2, :64].flatten()] = 0xFF
    out = case.run(plan)[0].unflatten(0, (150, 2, -1))
    assert out[:, 0].isnan().all() and torch.equal(out[:, 1], expected[:, 1])


@pytest.mark.parametrize("model", ["64-e4m3", "e4m3", "256-e4m3"])
@pytest.mark.parametrize("query_len", [1, 24])
def test_fp8_heads_recall_one_key_of_128k(model, query_len):
    case = make_case([(query_len, 2**17)], "cuda", **MODELS[model])
    (_, heads, dim), kv_heads = case.q.shape, case.cache.k.shape[2]
    sought = torch.linspace(0, 2**17 - query_len, query_len * heads, device="cuda").long().view(query_len, heads)
    kv_head = torch.arange(heads, device="cuda") // (heads // kv_heads)
    place = case.batch.page_table[0, sought // 16], sought % 16, kv_head
    key, value = case.cache.k.float()[place] * case.cache.k_scale[kv_head, None], case.cache.v.float()[place] * 0.75
    case.q[:] = key * 32 * dim**0.5 / key.square().sum(-1, keepdim=True)  # a score of 32, where others are below 25
    exact, size = case.exact()[0], value.norm(dim=-1)
    assert ((exact - value).norm(dim=-1) < 0.01 * size).all()
    # By rows: where the value has a zero, the result is of weights too faint for float16.
    for plan in hopper_plan(case), case.plan(fp8_arithmetic=True):
        assert ((case.run(plan)[0] - exact).norm(dim=-1) < 2**-8 * size).all()


def test_wild_offsets_in_a_step_of_several_chunks_stay_in_bounds():
    case = make_case([(1 + index % 4 * 25, 100) for index in range(40)], "cuda", poison=1.0)
    case.cache.v.fill_(1.0)
    plan, rng, tokens = hopper_plan(case), random.Random(0), len(case.q)
    out = Guarded(torch.zeros_like(case.q))
    for _ in range(50):
        offsets = case.batch.query_offsets.clone()
        for index in rng.sample(range(41), rng.choice([1, 5, 41])):
            offsets[index] = rng.choice([-3, 0, 511, 513, 2**31 - 1, *rng.sample(range(tokens), 5)])
        replace(case, batch=replace(case.batch, query_offsets=offsets)).plan(reuse=plan)
        at_planning = pending_fault()
        pf.attention(case.q, case.cache, plan, out=out.view)
        if offsets[0] == 0 and (offsets.diff() >= 0).all() and offsets[-1] <= tokens:
            assert out.view.min() >= 0 and out.view.max() < 1.01 and at_planning is None
        else:
            assert out.view.isnan().any() and pending_fault().startswith("query_offsets")
            assert out.view.nan_to_num().min() >= 0 and out.view.nan_to_num().max() < 1.01
    out.assert_intact()
    assert_same_bits(case.run(case.plan(reuse=plan)), case.run(hopper_plan(case)))


@pytest.mark.parametrize("query_len", [1, 5])
def test_a_hundred_thousand_requests(query_len):
    """Each has one page, of 7, and sees its first keys."""
    case, requests = make_case([(query_len, 5 + index) for index in range(7)], "cuda"), 7 * 14_300
    plan = hopper_plan(case)
    out, lse = case.run(plan)
    case.check((out, lse))
    offsets = torch.arange(requests + 1, device="cuda") * query_len
    batch = pf.Batch(offsets, case.batch.seq_lens.repeat(14_300), case.batch.page_table.repeat(14_300, 1))
    many = replace(case, q=case.q.repeat(14_300, 1, 1), batch=batch)
    for few, repeated in zip((out, lse), many.run(hopper_plan(many)), strict=True):
        assert (repeated.unflatten(0, (14_300, -1)) == few).all()


@pytest.mark.parametrize("query_len", [1, 40])
def test_a_window_at_the_end_of_the_longest_request(query_len):
    """Every page is the same one, so a request that ends at the same slot of a page has the same result."""
    short = make_case([(query_len, 1024)], "cuda", mask=pf.Mask(window=300, sink_tokens=16))
    page = short.batch.page_table[:, :1]
    short = replace(short, batch=replace(short.batch, page_table=page.expand(1, 64)))
    longest = pf.Batch(short.batch.query_offsets, indices([2**30], "cuda"), page.expand(1, 2**26))
    long = replace(short, batch=longest)
    short.check(long.run(hopper_plan(long)))
