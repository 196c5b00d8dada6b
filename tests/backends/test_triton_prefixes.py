"""Prefixes that Triton reads once for a tile of tokens, at any depth of a radix tree."""

import random
from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, pending_fault, random_tree
from support.choices import with_bias
from support.gpu import captured, no_synchronising, replayed
from support.radix import common_keys, random_paths, tree_case, triton_reads
from support.sharding import shard_of

import pagefold as pf
from pagefold._backends import dispatch
from pagefold._backends.triton.records import Cut

HERE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = torch.bfloat16
TINY = {"heads": (2, 1), "dims": (16, 16)}
LLAMA = {"heads": (32, 8), "dims": (128, 128), "dtype": BF16}
LAYERS = {
    "128": LLAMA | {"heads": (8, 2)},
    "pages-of-1": {"heads": (8, 2), "dims": (64, 64), "page_size": 1},
    "fp8-pages-of-7": {"heads": (6, 2), "dims": (72, 40), "kv_dtype": torch.float8_e4m3fn, "page_size": 7},
    "int8-pages-of-256": {"heads": (16, 2), "dims": (128, 128), "kv_dtype": "int8_per_token", "page_size": 256},
    "nvfp4": {"heads": (4, 1), "dims": (128, 128), "dtype": BF16, "kv_dtype": "nvfp4"},
    "fp32": {"heads": (3, 3), "dims": (24, 8), "dtype": torch.float32},
    "256": {"heads": (4, 2), "dims": (256, 256), "dtype": BF16},
    "latent": {"heads": (16, 1), "dims": (576, 512), "dtype": BF16, "latent": True, "page_size": 64},
}
NESTED = [(("prompt", 640), (index % 2, 128), (index % 4, 128)) for index in range(9)]
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def triton_plans(default_settings, monkeypatch):
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")


def found(case):
    return triton_reads(case.plan())


def check_random_tree(seed, layer, most, force_splits):
    rng = random.Random(seed)
    force_splits(rng.choice([1, 3, 40]))
    counts, dtype = rng.choices([1, 1, 1, 2, 2, 0, 4, 40], k=7), [torch.int32, torch.int64][seed % 4 == 3]
    paths = [(("pair", 700),)] * 2 + random_paths(seed, most)
    arguments = layer | {"index_dtype": dtype, "padding": seed % 2, "seed": seed}
    case = tree_case(paths, HERE, [1, 1, *counts], rng.randint(0, 200), **arguments)
    plan, common = case.plan(max_query_len=1), common_keys(case)
    reads = triton_reads(plan)
    assert reads and all(common[requests[0], list(requests)].min() >= hi for _, hi, requests in reads), seed
    case.check(result := case.run(plan))
    return case, result


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_random_trees(layer, force_splits):
    for seed in range(8):
        case, result = check_random_tree(seed, LAYERS[layer], 14, force_splits)
        assert_same_bits(case.run(case.plan(max_query_len=1)), result)


@slow
@pytest.mark.parametrize("seed", range(8))
def test_random_trees_of_a_small_layer(seed, force_splits):
    check_random_tree(seed, TINY | {"page_size": [1, 7, 16, 200][seed % 4]}, 4, force_splits)


@pytest.mark.parametrize("by", ["distance", pytest.param("position", marks=slow)])
def test_each_token_keeps_its_scoring_and_its_tree(by, force_splits):
    """A tile holds ten tokens, so one request's lie in two."""
    force_splits(3)
    rng, paths = random.Random(0), [(("prompt", 512), (index % 2, 128)) for index in range(4)]
    tree = [word for count in (3, 3, 3, 3) for word in random_tree(rng, count)]
    slopes = torch.rand((12, 3), generator=torch.Generator().manual_seed(0)).to(HERE) / 64
    case = tree_case(paths, HERE, [3], own=3, heads=(3, 1), dims=(128, 128), tree=tree)
    options = {"alibi_slopes": slopes, "sink_logits": slopes[0] * 500, "softcap": 3.0}
    case = with_bias(replace(case, options=options), by, 600)
    plan = case.plan(max_query_len=3)
    assert len(triton_reads(plan)) == 4
    case.check(case.run(plan))


def test_a_level_that_saves_nothing_is_left_to_the_next():
    """Each document fills a tile, so the prompt is read once for each in any case. A pair's one block is too little."""
    paths = [(("prompt", 1024), (index % 2, 2048), (index % 8, 128)) for index in range(16)]
    case = tree_case(paths, HERE, **LLAMA if HERE == "cuda" else LLAMA | {"heads": (4, 1)})
    assert found(case) == [(0, 3072, tuple(range(first, 16, 2))) for first in (0, 1)]


def test_a_small_step_shares_nothing():
    assert not found(tree_case(NESTED[:3], HERE, **TINY))


def test_a_table_that_is_no_tree_shares_up_to_its_first_difference(force_splits):
    force_splits(1)
    case = tree_case([(("prompt", 1024),)] * 4, HERE, **TINY)
    case.batch.page_table[3, 3], case.batch.page_table[1, 41] = case.batch.page_table[0, [4, 42]]
    assert found(case) == [(0, 640, (0, 1, 2)), (640, 1024, (0, 2))]


@slow
@pytest.mark.parametrize("key", [0, 700, 1100])
def test_the_first_request_of_a_table_that_is_no_tree(key, force_splits):
    force_splits(2)
    case = tree_case([(("prompt", 1024), (index % 2, 256)) for index in range(6)], HERE, page_size=1, **TINY)
    case.batch.page_table[[0, 3], key] = case.batch.page_table[[0, 3], 1281]
    assert all(hi <= key for _, hi, requests in found(case) if {0, 3} & {*requests})
    case.check()


@slow
def test_requests_may_have_no_keys_of_their_own(force_splits):
    force_splits(4)
    case = tree_case([(("prompt", 640),)] * 3, HERE, own=0, **TINY)
    case.batch.seq_lens.fill_(640)
    assert found(case) == [(0, 640, (0, 1, 2))]
    case.check()


@slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_shard_shares_its_own_pages(rank, force_splits):
    force_splits(1)
    case = shard_of(tree_case([(("prompt", 1280),)] * 3, HERE, **TINY), rank, 2)
    assert found(case) == [(0, 640, (0, 1, 2))]
    case.check()


@slow
@pytest.mark.parametrize("splits", [1, 2])
def test_a_prefix_and_own_keys_of_several_runs(splits, force_splits):
    force_splits(splits)
    tree_case([(("prompt", 9000),)] * 2, HERE, own=4200, **LAYERS["fp32"] | {"heads": (1, 1)}).check()


@slow
def test_a_prefix_ends_before_a_tree_of_cached_drafts(force_splits):
    force_splits(1)
    tree = random_tree(random.Random(0), 50) * 3
    case = tree_case([(("prompt", 768),)] * 3, HERE, own=9, tree=tree, tree_offsets=[0, 50, 100, 150], **TINY)
    assert found(case) == [(0, 640, (0, 1, 2))]
    case.check()


@slow
@pytest.mark.parametrize("key", [100, 700, 900])
@pytest.mark.parametrize("page", [-1, 10**6])
def test_a_bad_page_spoils_the_requests_that_have_it(key, page, force_splits, monkeypatch):
    force_splits(2)
    monkeypatch.setattr(dispatch, "checks_values", lambda *_: False)
    case = tree_case(NESTED[:6], HERE, page_size=1, **TINY)
    expected, table = case.run()[0], case.batch.page_table
    spoilt = table[:, key] == table[0, key]
    plan = replace(case, batch=replace(case.batch, page_table=table.where(table != table[0, key], page))).plan()
    out, _ = case.run(plan)
    assert pending_fault().startswith("page_table") and out[spoilt].isnan().all()
    torch.testing.assert_close(out[~spoilt], expected[~spoilt], rtol=2**-6, atol=2**-9)


@slow
def test_q_may_lack_the_last_requests_that_share(force_splits, monkeypatch):
    force_splits(2)
    monkeypatch.setattr(dispatch, "checks_values", lambda *_: False)
    case = tree_case(NESTED[:5], HERE, **TINY)
    plan, out = case.plan(), torch.zeros_like(case.q)
    expected = case.run(plan)[0]
    pf.attention(case.q[:3], case.cache, plan, out=out[:3])
    assert pending_fault().startswith("q ") and torch.equal(out[:3], expected[:3]) and not out[3:].any()


@slow
def test_a_refill_forgets_the_last_tree(force_splits):
    force_splits(2)
    case = tree_case(NESTED[:4], HERE, **TINY)
    plan, (offsets, lengths) = case.plan(), (case.batch.query_offsets, case.batch.seq_lens)
    alone = replace(case, q=case.q[:1], batch=pf.Batch(offsets[:2], lengths[:1], case.batch.page_table[:1]))
    windowed = replace(case, mask=pf.Mask(window=100))
    for later in (alone, windowed):
        assert triton_reads(case.plan(reuse=plan)) and not triton_reads(later.plan(reuse=plan))
        later.check(later.run(plan))


@slow
def test_one_compiled_step_shares_at_any_size(force_splits):
    force_splits(2)
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True)
    def step(q, cache, batch):
        plan = pf.plan(q, cache, batch, max_query_len=1)
        return plan._schedule.buffers[2], pf.attention(q, cache, plan, return_lse=True)

    for requests in (5, 7):
        case = tree_case(NESTED[:requests], HERE, **TINY)
        cuts, result = step(case.q, case.cache, case.batch)
        assert cuts[Cut.PREFIX_STRIPES] == 2
        assert_same_bits(result, case.run())
    assert len(graphs) == 1


@pytest.mark.gpu
def test_levels_make_way_where_partials_have_no_room(force_splits):
    force_splits(60)
    paths = [(("prompt", 512), (index % 4, 256), (index % 50, 1024)) for index in range(700)]
    case = tree_case(paths, "cuda", [2, 4], own=3, heads=(32, 8), dims=(16, 16))
    plan = case.plan(max_query_len=4)
    reads = triton_reads(plan)
    assert {request for read in reads for request in read.requests} == set(range(700))
    assert max(hi for _, hi, _ in reads) == 1792
    case.check(case.run(plan))


@pytest.mark.gpu
def test_a_chain_of_turns_that_each_save_too_little():
    paths = [(("prompt", 1024), *[(turn, 128) for turn in range(turns)]) for turns in range(48)]
    case = tree_case(random.Random(0).sample(paths, 48), "cuda", **LLAMA)
    ends = {hi for _, hi, _ in found(case)}
    assert 6 <= len(ends) <= 24 and max(ends) >= 1024 + 40 * 128
    case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["pages-of-1", "latent"])
def test_a_graph_plans_for_each_tree_anew(layer, force_splits):
    force_splits(3)
    case = tree_case([(("prompt", 640), (index % 3, 384)) for index in range(9)], "cuda", **LAYERS[layer])
    plan, table = case.plan(), case.batch.page_table
    graph, result = captured(lambda: case.run(case.plan(reuse=plan, max_query_len=1)))
    whole = 1064 // case.cache.k.shape[1]
    for changed in (table.flip(0), table.roll(4, 0), table[:, :whole].roll(3, 1)):
        table[:, : changed.shape[1]] = changed
        with no_synchronising():
            replayed(graph, result)
        case.check(result)


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [None, 700])
def test_no_partial_is_read_before_it_has_come(splits, force_splits):
    """Two streams compete, and with 700 splits most programs wait for a processor. Own tiles end early."""
    force_splits(splits)
    case = tree_case([(("prompt", 4096), (index % 3, 2048)) for index in range(24)], "cuda", own=3, **LLAMA)
    plan, cases = case.plan(), [case, replace(case, q=-case.q)]
    assert triton_reads(plan)
    expected, streams = [each.run(plan) for each in cases], [torch.cuda.Stream() for _ in range(2)]
    case.check(expected[0])
    torch.cuda.synchronize()
    results = []
    for turn in range(600):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(cases[turn // 2 % 2].run(case.plan() if turn % 3 else plan))
    torch.cuda.synchronize()
    for turn, result in enumerate(results):
        assert_same_bits(result, expected[turn // 2 % 2])
