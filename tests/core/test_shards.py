"""`Batch(shard=...)`: each rank attends to its own pages, and the merged results are attention over all of them."""

import math
import random
from dataclasses import replace

import pytest
import torch
from support.cases import assert_probe, assert_same_bits, make_case, random_step
from support.sharding import shard_of

import pagefold as pf

MODELS = {"pages-of-16": {}, "pages-of-3": {"heads": (2, 1), "page_size": 3}}


def random_shard(seed):
    rng = random.Random(seed)
    world = rng.choice([2, 2, 3, 5, 100])
    return rng.randrange(min(world, 6)), world


@pytest.mark.parametrize("model", MODELS)
def test_a_shard_matches_the_reference(backend, model, force_splits):
    for seed in range(4 if backend.interpreted else 40):
        force_splits([None, None, 3][seed % 3])
        arguments = MODELS[model] | random_step(
            seed, longest=80 if backend.interpreted else 300, cached_drafts=seed % 5 == 3
        )
        try:
            shard_of(make_case(device=backend.device, **arguments), *random_shard(seed)).check()
        except AssertionError as error:
            error.add_note(f"seed {seed}: {arguments}, shard {random_shard(seed)}")
            raise


@pytest.mark.parametrize("model", MODELS)
def test_planners_write_the_same_rows(unchecked, monkeypatch, model):
    for seed in range(15 if unchecked.interpreted else 60):
        whole = MODELS[model] | random_step(seed, cached_drafts=seed % 5 == 4)
        monkeypatch.setenv("PAGEFOLD_BACKEND", unchecked.backend)
        rows = shard_of(make_case(device=unchecked.device, **whole), *random_shard(seed)).plan()._schedule.rows
        monkeypatch.setenv("PAGEFOLD_BACKEND", "cpu")
        assert torch.equal(rows.cpu(), shard_of(make_case(**whole), *random_shard(seed)).plan()._schedule.rows), seed


def test_the_references_shards_add_up_to_the_whole():
    for seed in range(40):
        case, world = make_case(page_size=4, **random_step(seed, longest=60)), 2 + seed % 3
        parts = [shard_of(case, rank, world).exact() for rank in range(world)]
        out, lse = case.exact()
        torch.testing.assert_close(sum(part_lse.exp() for _, part_lse in parts), lse.exp())
        weighted = sum(part * part_lse.exp()[..., None] for part, part_lse in parts)
        torch.testing.assert_close(weighted, out * lse.exp()[..., None])


def test_positions_stay_global(backend):
    """Rank 1 of 2 holds keys 16 to 31 and 48 to 49. The queries stand at 47, 48 and 49."""
    case = make_case([(3, 50)], backend.device, probe=True)
    own = sum(range(16, 32))
    assert_probe(shard_of(case, 1, 2).run(), [own / 16, (own + 48) / 17, (own + 97) / 18], [16, 17, 18])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("query_len", [1, 2, 40])
def test_sink_tokens_are_seen_where_the_window_lies_on_other_ranks(backend, model, query_len):
    mask = pf.Mask(window=2, sink_tokens=2)
    case = make_case([(query_len, 96)], backend.device, **MODELS[model], mask=mask, probe=True)
    shard = shard_of(case, 0, 2)
    out, lse = shard.run()
    assert_probe((out[-1:], lse[-1:]), [0.5], [2])
    shard.check((out, lse))


def test_a_tree_of_64_tokens_is_dealt_too(backend):
    chain = [2 ** (depth + 1) - 1 for depth in range(63)] + [-1]
    case = make_case([(64, 70)], backend.device, tree=chain)
    for rank in range(2):
        shard_of(case, rank, 2).check()


def test_a_rank_without_keys_needs_no_pages(backend):
    case = make_case([(2, 9), (1, 16)], backend.device)
    nothing = pf.Cache(case.cache.k[:0], case.cache.v[:0])
    batch = replace(case.batch, page_table=case.batch.page_table[:, :0], shard=(1, 3))
    out, lse = replace(case, cache=nothing, batch=batch).run()
    assert (out == 0).all() and (lse == -math.inf).all()


def test_a_world_of_one_changes_nothing(backend):
    case = make_case([(5, 40), (1, 33)], backend.device, alibi_slopes=torch.rand(8))
    assert_same_bits(replace(case, batch=replace(case.batch, shard=(0, 1))).run(), case.run())


def test_reuse_follows_another_shard(backend):
    case = make_case([(5, 70), (1, 33)], backend.device)
    plan = shard_of(case, 0, 2).plan()
    other = shard_of(case, 2, 3)
    other.check(other.run(other.plan(reuse=plan)))


class TestRefusals:
    @pytest.mark.parametrize(
        ("shard", "error", "words"),
        [
            (1, TypeError, "shard=1"),
            ((0, 2, 1), TypeError, "a pair"),
            ((0.0, 2), TypeError, "shard's rank=0.0"),
            ((2, 2), ValueError, "shard's rank=2: pass at most 1"),
            ((-1, 2), ValueError, "shard's rank=-1"),
            ((0, 0), ValueError, "shard's world=0"),
        ],
    )
    def test_a_malformed_shard(self, shard, error, words):
        with pytest.raises(error, match=words):
            replace(make_case([(1, 5)]).batch, shard=shard)

    def test_a_ragged_cache(self):
        with pytest.raises(ValueError, match=r"shard=\(0, 2\) but page_table is None"):
            replace(make_case([(1, 5)], page_size=None).batch, shard=(0, 2))

    def test_alibi(self):
        with pytest.raises(ValueError, match=r"alibi_slopes .* shard"):
            shard_of(make_case([(1, 40)], alibi_slopes=torch.ones(8)), 0, 2).run()

    def test_reuse_of_a_plan_for_whole_requests(self):
        case = make_case([(1, 40)])
        with pytest.raises(ValueError, match=r"shard=\(0, 2\) but reuse"):
            shard_of(case, 0, 2).plan(reuse=case.plan())

    def test_a_table_too_narrow_for_the_shard(self):
        case = make_case([(1, 33)])
        table = case.batch.page_table[:, 1:2]
        replace(case, batch=replace(case.batch, page_table=table, shard=(1, 2))).check()
        with pytest.raises(ValueError, match=r"seq_lens\[0\] is 33 but page_table has 1 columns .* its shard"):
            replace(case, batch=replace(case.batch, page_table=table, shard=(0, 2))).plan()

    def test_a_page_list(self):
        with pytest.raises(ValueError, match="shard"):
            pf.indices.page_list(shard_of(make_case([(1, 40)]), 0, 2).batch, 16)
