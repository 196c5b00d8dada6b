"""Prefixes that are shared at any depth of a radix tree, on Hopper."""

import random
from dataclasses import replace

import pytest
import torch
from backends.test_hopper import BF16, MODELS, hopper_plan, needs_hopper
from support.cases import assert_same_bits, pending_fault
from support.gpu import captured, no_synchronising, replayed
from support.radix import common_keys, random_paths, shared_reads, tree_case

import pagefold as pf
from pagefold._backends import hopper

pytestmark = [pytest.mark.gpu, needs_hopper]

LATENT = {"heads": (16, 1), "dims": (576, 512), "dtype": BF16, "latent": True}
LAYERS = {name: MODELS[name] for name in ("64", "pages-of-1", "pages-of-7", "64-e4m3", "512")}
LAYERS |= {"latent": LATENT | {"page_size": 64}, "latent-pages-of-1": LATENT | {"page_size": 1}}


def found(case, plan=None):
    return shared_reads(plan or hopper_plan(case), case, hopper.processors(0))


def under(paths, *edges):
    return tuple(request for request, path in enumerate(paths) if path[: len(edges)] == edges)


def in_any_order(paths):
    return random.Random(0).sample(paths, len(paths))


@pytest.mark.parametrize("model", LAYERS)
def test_random_trees(model, force_splits):
    for seed in range(8):
        rng = random.Random(seed)
        force_splits(rng.choice([1, 3, 40]))
        counts, dtype = rng.choices([1, 1, 1, 2, 2, 0, 4, 40], k=7), rng.choice([torch.int32, torch.int64])
        arguments = {"index_dtype": dtype, "consecutive": rng.choice([None, 40]), "padding": seed % 2, "seed": seed}
        paths = [(("pair", 700),)] * 2 + random_paths(seed, 14)
        case = tree_case(paths, "cuda", [1, 1, *counts], rng.randint(0, 200), **LAYERS[model] | arguments)
        plan, common = hopper_plan(case), common_keys(case)
        reads = found(case, plan)
        assert reads and all(common[requests[0], list(requests)].min() >= hi for _, hi, requests in reads), seed
        case.check(result := case.run(plan))
        assert_same_bits(case.run(), result)


@pytest.mark.parametrize("model", ["64", "pages-of-1"])
def test_a_prompt_then_documents_then_samples(model):
    prompt = "prompt", 2100
    paths = in_any_order([(prompt, (index // 10, 3000), (index // 5, 1024)) for index in range(30)])
    case = tree_case(paths, "cuda", **LAYERS[model])
    levels = [(0, 2048, 1), (2048, 4992, 2), (4992, 6016, 3)]
    assert found(case) == sorted({(lo, hi, under(paths, *path[:depth])) for lo, hi, depth in levels for path in paths})
    case.check()


@pytest.mark.parametrize("by", ["distance", "position"])
def test_each_level_has_its_bias_and_slopes(by, force_splits):
    force_splits(2)
    paths = [(("prompt", 640), (index % 2, 384), (index % 4, 256)) for index in range(8)]
    case = tree_case(paths, "cuda", [1, 3], alibi_slopes=torch.rand(8) / 64, **LAYERS["64"])
    case.options["bias"] = pf.Bias(torch.randn((16, 8, 800), device="cuda"), by)
    assert len(found(case)) == 7
    case.check()


def test_a_level_that_saves_nothing_is_left_to_the_next():
    """Each document fills a tile, so the prompt is read once for each in any case. A pair's one block is too little."""
    paths = in_any_order([(("prompt", 1024), (index // 32, 1024), (index // 2, 128)) for index in range(64)])
    case = tree_case(paths, "cuda", **LAYERS["64"])
    assert found(case) == sorted({(0, 2048, under(paths, *path[:2])) for path in paths})
    case.check()


def test_a_chain_of_turns_that_each_save_too_little():
    paths = in_any_order([(("prompt", 1024), *[(turn, 128) for turn in range(turns)]) for turns in range(48)])
    case = tree_case(paths, "cuda", **LAYERS["pages-of-1"])
    reads = found(case)
    assert 8 <= len({hi for _, hi, _ in reads}) <= 24 and max(hi for _, hi, _ in reads) >= 1024 + 44 * 128
    case.check()


def test_requests_that_cannot_share_do_not_part_the_others(force_splits):
    """The first, off which the others branch, does not see its first keys."""
    force_splits(1)
    paths = [(("prompt", 640), (index % 2, 256)) for index in range(7)]
    case = tree_case(paths, "cuda", [1, 1, 1, 70, 1, 1, 1], first_key=[9] + [0] * 6, poison=1.0, **LAYERS["64"])
    case.batch.page_table[:, 0] = case.batch.page_table[0, 1]
    assert found(case) == [(0, 640, (1, 2, 4, 5, 6)), (640, 896, (1, 5)), (640, 896, (2, 4, 6))]
    case.check()


@pytest.mark.parametrize("model", ["pages-of-1", "latent-pages-of-1"])
@pytest.mark.parametrize("key", [0, 700, 1300, 4500])
def test_a_table_that_is_no_tree(model, key, force_splits):
    force_splits(2)
    case = tree_case([(("prompt", 1024), (index % 2, 4096)) for index in range(6)], "cuda", **LAYERS[model])
    case.batch.page_table[[0, 3], key] = case.batch.page_table[[0, 3], 5121]
    assert all(hi <= key for _, hi, requests in found(case) if {0, 3} & {*requests})
    case.check()


def test_levels_make_way_where_partials_have_no_room():
    paths = [(("prompt", 512), (index % 4, 256), (index % 50, 384)) for index in range(700)]
    case = tree_case(paths, "cuda", [2, 4], own=3, heads=(8, 2))
    reads = found(case)
    assert {request for read in reads for request in read.requests} == set(range(700))
    assert max(hi for _, hi, _ in reads) == 1152
    case.check()


def test_joint_tiles_take_the_closest_relatives():
    fours = [(("prompt", 2048), (index // 8, 1024), (index // 4, 1024)) for index in range(16)]
    paths = in_any_order([*fours, *[(("prompt", 2048), ("three", 4096))] * 3, (("prompt", 2048),)])
    case = tree_case(paths, "cuda", **LAYERS["latent-pages-of-1"])
    expected = {(0, sum(keys for _, keys in path), under(paths, *path)) for path in paths if len(path) > 1}
    assert found(case) == sorted(expected)
    case.check()


@pytest.mark.parametrize("model", ["pages-of-1", "latent-pages-of-1"])
def test_a_graph_plans_for_each_tree_anew(model, force_splits):
    force_splits(3)
    case = tree_case([(("prompt", 640), (index % 3, 384)) for index in range(9)], "cuda", **LAYERS[model])
    plan, table = hopper_plan(case), case.batch.page_table
    graph, result = captured(lambda: case.run(case.plan(reuse=plan, max_query_len=1)))
    for changed in (table.flip(0), table.roll(4, 0), table[:, :1065].roll(100, 1)):
        table[:, : changed.shape[1]] = changed
        with no_synchronising():
            replayed(graph, result)
        case.check(result)


@pytest.mark.parametrize("key", [100, 800, 1030])
def test_a_bad_page_spoils_the_requests_that_have_it(key, force_splits):
    force_splits(2)
    case = tree_case([(("prompt", 640), (index % 3, 384)) for index in range(9)], "cuda", **LAYERS["pages-of-1"])
    expected, table = case.run()[0], case.batch.page_table
    spoilt = table[:, key] == table[0, key]
    out, _ = replace(case, batch=replace(case.batch, page_table=table.where(table != table[0, key], 10**6))).run()
    assert pending_fault().startswith("page_table") and out[spoilt].isnan().all()
    torch.testing.assert_close(out[~spoilt], expected[~spoilt], rtol=2**-6, atol=2**-9)
