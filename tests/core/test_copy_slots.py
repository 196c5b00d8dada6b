"""Copying tokens within caches, byte for byte."""

import pytest
import torch
from core.test_bad_input import refused
from support.cases import assert_same_bits, indices
from support.codings import label
from support.gpu import captured, launches, no_synchronising
from support.reported import unraised
from support.writes import KINDS, PAGE, make_cache

import pagefold as pf

# A swap, a chain, one source for two targets, a slot onto itself, and skipped pairs.
SOURCE, TARGET = [0, 11, 1, 2, 2, 5, -1, 6, 2**31 - 1], [11, 0, 2, 4, 9, 5, 7, -1, -1]


def caches_and_pools(kinds, device, **options):
    made = [make_cache(kind, device, **options) for kind in kinds]
    return [cache for cache, _ in made], [pool for _, pools in made for pool in pools]


def check(kinds, device, source=SOURCE, target=TARGET, copy=pf.copy_slots, **options):
    (caches, pools), (expected, expected_pools) = (caches_and_pools(kinds, device, **options) for _ in range(2))
    source, target = indices(source, device), torch.tensor(target, device=device).repeat_interleave(2)[::2]
    pf.reference.copy_slots(expected, source, target)
    copy(caches, source, target)
    assert_same_bits(pools, expected_pools)


@pytest.mark.parametrize("kind", KINDS, ids=label)
def test_the_reference_moves_what_is_read(kind):
    cache, slots, moved = make_cache(kind)[0], torch.arange(12), [11, 1, 1, 3, 2, 5, 6, 7, 8, 2, 10, 0]
    expected = pf.reference.read(cache, slots[moved])
    pf.reference.copy_slots([cache], indices(SOURCE), indices(TARGET))
    torch.testing.assert_close(pf.reference.read(cache, slots), expected, rtol=0, atol=0, equal_nan=True)


def test_every_format_and_layout_in_one_call(backend):
    """The interpreter gets one of each way to lay a slot out, which are still more than one launch takes."""
    few = ["paged", "latent", "int8_per_token", "vllm-nvfp4", "mxfp4_68"]
    check(few if backend.interpreted else KINDS, backend.device)


def test_a_cycle_of_many_pairs(backend):
    order = torch.randperm(72, generator=torch.Generator().manual_seed(0)).tolist()
    check(["latent", "vllm-int8_per_token"], backend.device, order[1:] + order[:1], order, pages=72 // PAGE)


def test_the_layers_of_a_large_model(device):
    """They interleave in one pool, and are enough for several threads, and for two launches."""
    pool = torch.randn(5, 200, 2, 16, 2, 16, device=device)
    expected, slots = pool.roll(1, 0), torch.arange(80, device=device)
    pf.copy_slots([pf.Cache(*layer.unbind(1)) for layer in pool.unbind(1)], slots, slots.roll(-16))
    assert_same_bits(pool, expected)


def test_a_cache_that_layers_share_is_copied_once(backend):
    def copy(caches, *pairs):
        pf.copy_slots([*caches, *caches, pf.Cache(caches[0].k[:], caches[0].k[:])], *pairs)

    check(["ragged"], backend.device, copy=copy)


def test_no_pairs_and_no_caches(backend):
    (cache, pools), none = make_cache("paged", backend.device), indices([], backend.device)
    pf.copy_slots([cache], none, none)
    pf.copy_slots([], *indices([[0], [1]], backend.device))
    assert_same_bits(pools, make_cache("paged")[1])


BAD_PAIRS = pytest.mark.parametrize(
    ("name", "pair"), [("source", (-2, 3)), ("target", (3, 12)), ("source", (2**32, 3))]
)


@BAD_PAIRS
def test_a_slot_that_any_cache_lacks_is_refused_before_any_write(device, monkeypatch, name, pair):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    (large, pools), small = make_cache("paged", device, pages=9), make_cache("latent", device)[0]
    with refused(f"{name}[1]"):
        pf.copy_slots([large, small], *torch.tensor([(0, 1), pair], device=device).T)
    assert_same_bits(pools, make_cache("paged", pages=9)[1])


@BAD_PAIRS
def test_a_kernel_reports_a_bad_pair_and_copies_the_others(unchecked, name, pair):
    def copy(caches, *_):
        with pytest.raises(ValueError, match=rf"^{name}\[1\] is outside a cache"), unraised():
            pf.copy_slots(caches, *torch.tensor([(0, 1), pair], device=unchecked.device).T)

    check(["paged"], unchecked.device, [0], [1], copy)


def test_bad_arguments_are_refused_by_name():
    pool = torch.randn(2, 4, 1, 8)
    cache, before, wide = pf.Cache(*pool), pool.clone(), torch.zeros(1, 1, 8).expand(4, 1, 8)
    good = {"caches": [cache], "source": indices([0, 1]), "target": indices([0, 1])}
    pf.copy_slots(**good)
    for name, bad in (
        ("caches", {"caches": cache}),
        ("caches[1]", {"caches": [cache, pool]}),
        ("caches[0]", {"caches": [pf.Cache(*pool.to("meta"))]}),
        ("caches[0].v", {"caches": [pf.Cache(pool[0], pool[1].clone().requires_grad_())]}),
        ("caches[0].k", {"caches": [pf.Cache(wide, pool[1])]}),
        ("caches[1].k", {"caches": [cache, pf.Cache(*pool[:, 1:])]}),
        ("caches[0].v", {"source": pool.view(torch.int32)[1, 0, 0, :2]}),
        ("source", {"source": [0, 1]}),
        ("source", {"source": indices([[0, 1]])}),
        ("target", {"target": torch.zeros(2)}),
        ("target", {"target": indices([0])}),
    ):
        with refused(name):
            pf.copy_slots(**good | {"target": indices([1, 0])} | bad)
    assert_same_bits(pool, before)


@pytest.mark.gpu
@pytest.mark.parametrize("pairs", [9, 4000])
def test_a_graph_replays_with_new_pairs(pairs):
    def replayed(caches, source, target):
        real = source.clone()
        source.fill_(-1)
        graph, _ = captured(lambda: pf.copy_slots(caches, source, target))
        with no_synchronising():
            pf.copy_slots(caches, source, target)
        assert launches(lambda: pf.copy_slots(caches[:3], source, target)) == 1
        source.copy_(real)
        graph.replay()

    check(KINDS, "cuda", *(torch.randperm(4000)[:pairs].tolist() for _ in range(2)), replayed, pages=1000)
