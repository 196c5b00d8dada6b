"""Prefixes that the CPU reads once for all their requests, at any depth of a radix tree."""

import ctypes
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from backends.test_cpu_resources import POOL
from support.cases import assert_same_bits, decoded, random_tree
from support.choices import check_mass, with_bias
from support.radix import random_paths, tree_case
from support.sharding import shard_of
from support.sparse_cases import packed_pages, quantise

import pagefold as pf
from pagefold._backends.cpu import library, supported_isas
from pagefold._backends.cpu.jobs import list_jobs

BF16 = torch.bfloat16
SMALL = {"heads": (4, 2), "dims": (16, 16)}
LAYERS = {
    "bf16": {"heads": (8, 2), "dims": (32, 32), "dtype": BF16},
    "fp32-pages-of-1": {"heads": (3, 3), "dims": (24, 8), "dtype": torch.float32, "page_size": 1},
    "fp8-pages-of-7": SMALL | {"kv_dtype": torch.float8_e4m3fn, "page_size": 7},
    "int8-pages-of-256": SMALL | {"kv_dtype": "int8_per_token", "page_size": 256},
    "nvfp4": SMALL | {"kv_dtype": "nvfp4", "dtype": BF16},
    "latent": {"heads": (16, 1), "dims": (48, 32), "dtype": BF16, "latent": True},
}
NESTED = [(("prompt", 640), (index % 2, 128), (index % 4, 128)) for index in range(9)]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def jobs_of(case):
    schedule = case.plan()._schedule
    return list_jobs(schedule.rows, case.q, case.cache._pool, 1, schedule.page_table)[0]


def prefixes(case):
    """How many tokens read each `(first key, end)` that ends before their own keys do. Tiles must not be split."""
    ends, rows = case.plan()._schedule.rows[:, 5].tolist(), Counter()
    for job in jobs_of(case):
        if job.end_key < ends[job.first_token]:
            rows[job.first_key, job.end_key] += job.rows
    return {keys: count / case.q.shape[1] for keys, count in rows.items()}


def random_case(seed, layer):
    rng = random.Random(seed)
    counts, dtype = rng.choices([1, 1, 1, 2, 3, 0, 40], k=7), rng.choice([torch.int32, torch.int64])
    paths = [(("pair", 800),)] * 2 + random_paths(seed, 6)
    arguments = LAYERS[layer] | {"index_dtype": dtype, "padding": seed % 2, "seed": seed}
    return tree_case(paths, "cpu", [1, 1, *counts], rng.randint(0, 100), **arguments)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))])
@pytest.mark.parametrize("layer", LAYERS)
def test_random_trees(layer, seed, force_splits, threads):
    seed += 100 * list(LAYERS).index(layer)
    case = random_case(seed, layer)
    force_splits(1)
    assert prefixes(case)
    force_splits(random.Random(seed).choice([1, 3, 40]))
    threads(3)
    case.check(result := case.run())
    assert_same_bits(case.run(), result)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_steps_that_are_large_enough_to_share_unforced(seed, threads):
    """Tiles of many rows, which end inside tokens, on many threads."""
    rng = random.Random(seed)
    group, kv_heads, dim = rng.choice([1, 3, 4, 7, 16, 40]), rng.choice([1, 2, 3]), rng.choice([64, 80, 128])
    layer = {"heads": (group * kv_heads, kv_heads), "dims": (dim, dim), "latent": kv_heads == 1 and seed % 2 == 0}
    layer |= {"dtype": rng.choice([BF16, BF16, torch.float32]), "page_size": rng.choice([1, 16, 48])}
    paths = [(("prompt", rng.randint(512, 1500)),)] * 48
    paths += [(*paths[0], *path) if rng.random() < 0.5 else path for path in random_paths(seed, 8)]
    counts = rng.choices([1, 1, 1, 2, 5, 0, 20], k=6)
    case = tree_case(rng.sample(paths, len(paths)), "cpu", [1, *counts], rng.randint(1, 300), seed=seed, **layer)
    threads(rng.choice([2, 5, 16]))
    result = case.run()
    assert_same_bits(case.run(), result)
    threads(1)
    case.check(result)


@pytest.mark.parametrize("requests", [2, 9, 41])
@pytest.mark.parametrize("isa", supported_isas())
def test_every_instruction_set(isa, requests, force_splits, monkeypatch):
    monkeypatch.setenv("PAGEFOLD_CPU_ISA", isa)
    force_splits(1 + requests % 2)
    paths = [(("prompt", 640), (index % 2, 128)) for index in range(requests)]
    tree_case(paths, "cpu", own=3, heads=(4, 1), dims=(32, 32), dtype=BF16).check()


def test_only_what_pays_is_shared(threads):
    """A prompt does. A pair's one block is too little, and so is the whole of a small step."""
    paths = [(("prompt", 1024), (index // 2, 128)) for index in range(16)]
    case = tree_case(paths, "cpu", heads=(4, 1), dims=(64, 64))
    assert prefixes(case) == {(0, 1024): 16}
    for count in (1, 4):
        threads(count)
        case.check(result := case.run())
        assert_same_bits(case.run(), result)
    assert not prefixes(tree_case(paths[:2], "cpu", **SMALL))


def test_all_levels_take_one_round_of_the_threads(force_splits, threads, monkeypatch):
    """A round waits for every thread, even one that has no core."""
    rounds = []

    @POOL
    def pool(begin, end, grain, job, context):
        rounds.append(end)
        job(end - 1, end, context)
        return 0

    force_splits(3)
    threads(3)
    case = tree_case(NESTED, "cpu", heads=(16, 2), dims=(64, 64))
    expected = case.run()
    monkeypatch.setattr(library.load(), "parallel_for", ctypes.cast(pool, ctypes.c_void_p).value)
    force_splits(3)  # binds calls anew
    assert_same_bits(case.run(), expected)
    assert rounds == [3]


def test_a_table_that_is_no_tree_shares_up_to_its_first_difference(force_splits):
    force_splits(1)
    case = tree_case([(("prompt", 1024),)] * 4, "cpu", **SMALL)
    table = case.batch.page_table
    table[0, 3], table[1, 41] = table[0, 4], table[1, 42]
    assert prefixes(case) == {(0, 640): 3, (640, 1024): 2}
    case.check()


def test_requests_may_have_no_keys_of_their_own(force_splits):
    force_splits(1)
    case = tree_case([(("prompt", 640),)] * 3, "cpu", own=0, **SMALL)
    case.batch.seq_lens.fill_(640)
    assert [job.rows for job in jobs_of(case) if job.first_key < job.end_key] == [12]
    case.check()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_shard_shares_its_own_pages(rank, force_splits):
    force_splits(1)
    case = shard_of(tree_case([(("prompt", 1280),)] * 3, "cpu", **SMALL), rank, 2)
    assert prefixes(case) == {(0, 640): 3}
    case.check()


@pytest.mark.parametrize("splits", [1, 2])
def test_a_prefix_and_own_keys_of_several_runs(splits, force_splits):
    force_splits(splits)
    tree_case([(("prompt", 13000),)] * 2, "cpu", own=13000, heads=(1, 1), dims=(8, 8)).check()


def test_a_chain_deeper_than_the_levels(force_splits):
    force_splits(1)
    paths = [(("prompt", 512), *[(turn, 128) for turn in range(turns)]) for turns in range(67)]
    case = tree_case(paths, "cpu", heads=(1, 1), dims=(8, 8), page_size=128)
    assert len(prefixes(case)) == 64
    case.check()


@pytest.mark.parametrize(
    ("rule", "tokens"),
    [
        ({"mask": pf.Mask(False)}, 13),
        ({"mask": pf.Mask(window=937)}, 5),
        ({"mask": pf.Mask(window=300, sink_tokens=600)}, 0),
        ({"mask": pf.Mask(chunk=700)}, 0),
        ({"first_key": [9, 0, 700] + [0] * 6}, 11),
    ],
    ids=str,
)
def test_only_requests_that_see_a_prefix_share_it(rule, tokens, force_splits):
    """Those of even number have 937 keys, and the others one more."""
    force_splits(1)
    case = tree_case(NESTED, "cpu", [1, 2], **SMALL)
    first_key = torch.tensor(rule["first_key"], dtype=torch.int32) if "first_key" in rule else None
    case = replace(case, mask=rule.get("mask", case.mask), batch=replace(case.batch, first_key=first_key))
    assert sum(count for (first, _), count in prefixes(case).items() if first == 0) == tokens
    case.check()


@pytest.mark.parametrize("by", ["distance", "position"])
@pytest.mark.parametrize("heads", [(2, 2), (8, 1)], ids=str)
def test_each_token_keeps_its_scoring_and_its_tree(heads, by, force_splits):
    force_splits(2)
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    tree = [word for request in range(9) for word in random_tree(rng, [1, 3][request % 2])]
    slopes = torch.rand((len(tree), heads[0]), generator=generator) / 64
    options = {"alibi_slopes": slopes, "sink_logits": slopes[0] * 500, "softcap": 3.0}
    case = tree_case(NESTED, "cpu", [1, 3], heads=heads, dims=(16, 16), tree=tree)
    replace(case, options=options).check()
    with_bias(case, by, 700).check()


def test_a_prefix_ends_before_a_tree_of_cached_drafts(force_splits):
    force_splits(1)
    tree = random_tree(random.Random(0), 50) * 3
    case = tree_case([(("prompt", 768),)] * 3, "cpu", own=9, tree=tree, tree_offsets=[0, 50, 100, 150], **SMALL)
    assert prefixes(case) == {(0, 640): 3}
    case.check()


def test_blocks_and_masses_over_shared_pages(force_splits):
    force_splits(1)
    case = tree_case(NESTED, "cpu", **SMALL)
    check_mass(case, 937)
    ids = torch.randint(58, (9, 2, 20), generator=torch.Generator().manual_seed(0))
    replace(case, options={"blocks": pf.Blocks(ids, 16)}).check()


def test_a_packed_cache(force_splits):
    force_splits(2)
    layout = {"heads": (8, 1), "dims": (512, 512), "dtype": BF16, "latent": True, "page_size": 12}
    case = tree_case(NESTED[:5], "cpu", poison=1.0, **layout)
    latents, raw = case.cache.k.flatten(0, 2), packed_pages("fp8_584", *case.cache.k.shape[:2])
    quantise(raw, "fp8_584", latents, torch.arange(len(latents)))
    packed = replace(case, cache=pf.Cache.packed(raw, "fp8_584"))
    plain = pf.Cache.latent(decoded(packed.cache)[0].view(case.cache.k.shape)[:, :, 0].to(BF16), 512)
    replace(case, cache=plain).check(packed.run())


def test_bits_do_not_depend_on_the_numbers_of_pages(force_splits):
    force_splits(1)
    case = tree_case([(("prompt", 512), (index % 5, 128)) for index in range(35)], "cpu", heads=(16, 1), dims=(8, 8))
    batch = replace(case.batch, page_table=len(case.cache.k) - 1 - case.batch.page_table)
    assert_same_bits(
        replace(case, cache=pf.Cache(case.cache.k.flip(0), case.cache.v.flip(0)), batch=batch).run(), case.run()
    )


def test_an_invariant_plan_shares_nothing(force_splits):
    force_splits(1)
    case = tree_case(NESTED, "cpu", **SMALL)
    batch = pf.Batch(case.batch.query_offsets[:2], case.batch.seq_lens[:1], page_table=case.batch.page_table[:1])
    alone = replace(case, q=case.q[:1], batch=batch)
    together = case.run(case.plan(invariant=True))
    assert_same_bits([part[:1] for part in together], alone.run(alone.plan(invariant=True)))
