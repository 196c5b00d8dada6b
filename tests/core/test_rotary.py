"""`append` with rotary: it stores what a plain one would of the rotated keys."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from core.test_bad_input import refused
from support.cases import Guarded, assert_same_bits, indices
from support.codings import E4M3, label
from support.gpu import captured, launches, no_synchronising
from support.reported import unraised
from support.sparse_cases import KEY_DIMS
from support.writes import KINDS, VLLM, make_cache, new_tokens, rotated, table

import pagefold as pf
from pagefold._backends import dispatch
from pagefold._contract.calls import RotaryCall
from pagefold._core.memo import checked_calls

SLOTS, POSITIONS = [7, -1, 2], [5, 3, 0]


def rotary_of(dim, device="cpu", positions=POSITIONS, dtype=torch.float32, **options):
    return pf.Rotary(table(6, dim).to(device, dtype), indices(positions, device), **options)


def check(kind, rotary, dtype=torch.bfloat16, heads=3, slots=SLOTS, append=pf.append):
    """`q` and the keys are cut from one tensor, as a fused projection leaves them."""
    device = rotary.cos_sin.device
    (cache, pools), (expected, expected_pools) = (make_cache(kind, device, dtype) for _ in range(2))
    k, v = new_tokens(cache, len(slots), dtype)
    fused = Guarded(torch.cat([torch.randn(len(slots), heads, k.shape[2]).to(k), k], 1))
    q, slots = fused.view[:, :heads], indices(slots, device)
    expected_q = rotated(q, rotary)
    pf.append(expected, rotated(k, rotary), v, slots)
    append(cache, fused.view[:, heads:], v, slots, rotary=rotary, q=q)
    assert_same_bits([*pools, fused.view], [*expected_pools, torch.cat([expected_q, k], 1)])
    fused.assert_intact()


@pytest.mark.parametrize("interleaved", [False, True])
def test_every_dtype_and_part_of_a_head(target, interleaved):
    for dtype, dim in ((torch.float32, 32), (torch.float16, 22), (torch.bfloat16, 2)):
        check("paged", rotary_of(dim, target.device, dtype=dtype, interleaved=interleaved), dtype)


@pytest.mark.parametrize("kind", KINDS, ids=label)
def test_every_format_and_layout(backend, kind):
    if backend.interpreted and kind not in ("latent", *VLLM, "fp8_656", "fp8_584"):
        pytest.skip("the interpreter is slow, and every coding gets its keys from one of the same two loads")
    width = make_cache(kind)[0]._pool.widths()[0]  # past a packed format's codes, and with more heads than fit at once
    check(kind, rotary_of(width - 6, backend.device, interleaved=KINDS.index(kind) % 2 == 1), heads=5)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("kind", ["paged", "latent", "fp8_656", "fp8_584", "nvfp4_288"])
def test_the_last_elements(backend, kind, interleaved):
    """The latent's begin at an odd one. Those of `fp8_656` lie apart from its codes."""
    dim = 64 if kind in KEY_DIMS else 18
    check(kind, rotary_of(dim, backend.device, interleaved=interleaved, last=True))


@pytest.mark.parametrize("width", [8, 21, 64])
def test_the_last_elements_of_queries_of_another_width(backend, width):
    cache, rotary = make_cache("latent", backend.device)[0], rotary_of(8, backend.device, interleaved=True, last=True)
    q = Guarded(torch.randn(3, 5, width).to(cache.k))
    expected = rotated(q.view, rotary)
    pf.append(cache, *new_tokens(cache, 3), indices(SLOTS, backend.device), rotary=rotary, q=q.view)
    assert_same_bits(q.view, expected)
    q.assert_intact()


def test_without_q_the_position_of_padding_is_not_read(backend):
    (cache, pools), (expected, expected_pools) = (make_cache("paged", backend.device) for _ in range(2))
    (k, v), slots = new_tokens(cache, 3), indices(SLOTS, backend.device)
    pf.append(expected, rotated(k, rotary_of(8, backend.device)), v, slots)
    pf.append(cache, k.mT.contiguous().mT, v, slots, rotary=rotary_of(8, backend.device, [5, -(2**31), 0]))
    pf.append(cache, k[:0], v[:0], slots[:0], rotary=rotary_of(8, backend.device, []), q=k[:0].clone())
    assert_same_bits(pools, expected_pools)


def test_any_number_of_tokens_is_bound_once(backend, monkeypatch):
    bound, bind = [], dispatch.bind
    checked_calls.clear()
    monkeypatch.setattr(dispatch, "bind", lambda like: bound.append(type(like)) or bind(like))
    for slots in ([7, 3], [1, 0, -1, 5], [2, 4, 6]):
        check("paged", rotary_of(8, backend.device, [5, 0, 2, 1][: len(slots)]), slots=slots)
    assert bound.count(RotaryCall) == 1


def test_keys_that_move_within_the_cache_are_read_first(backend):
    pool, rotary = torch.randn(2, 4, 1, 8, device=backend.device), rotary_of(8, backend.device)
    expected = [rotated(pool[0, :3], rotary), pool[1, :3].clone()]
    pf.append(pf.Cache(*pool), *pool[:, :3], indices([1, 2, 3], backend.device), rotary=rotary)
    assert_same_bits(pool[:, 1:].unbind(), expected)


def appended(k, q, rotary):
    cache, q = pf.Cache(torch.zeros_like(k), torch.zeros_like(k)), q.clone()
    pf.append(cache, k, k, torch.arange(len(k)), rotary=rotary, q=q)
    return q, cache.k


def test_the_conventions_of_transformers():
    """Llama rotates whole heads by halves, GPT-NeoX a part, and GPT-J a part by neighbours."""
    pytest.importorskip("transformers")
    llama, neox, gptj = (
        importlib.import_module(f"transformers.models.{name}.modeling_{name}") for name in ("llama", "gpt_neox", "gptj")
    )
    q, k = torch.randn(2, 3, 2, 16)
    for model, dim in ((llama, 16), (neox, 8)):
        rotary = rotary_of(dim)
        cos, sin = (each.repeat(1, 2)[None] for each in rotary.cos_sin[POSITIONS].chunk(2, 1))
        theirs = model.apply_rotary_pos_emb(q[None], k[None], cos, sin, unsqueeze_dim=2)
        assert_same_bits(appended(k, q, rotary), [each[0] for each in theirs])
    cos, sin = rotary.cos_sin[None, POSITIONS].chunk(2, 2)
    theirs = [torch.cat([gptj.apply_rotary_pos_emb(x[None, ..., :8], sin, cos)[0], x[..., 8:]], 2) for x in (q, k)]
    assert_same_bits(appended(k, q, replace(rotary, interleaved=True)), theirs)


@pytest.mark.parametrize("position", [-1, 6, 2**32])
def test_a_bad_position_is_refused_before_any_write(device, monkeypatch, position):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    cache, pools = make_cache("paged", device)
    (k, v), rotary = new_tokens(cache, 3), pf.Rotary(table(6, 8).to(device), torch.tensor([1, position, 1]).to(device))
    q, before = k.clone(), [each.clone() for each in pools]
    with refused("rotary.positions[1]"):
        pf.append(cache, k, v, indices(SLOTS, device), rotary=rotary, q=q)
    assert_same_bits([q, *pools], [k, *before])


@pytest.mark.parametrize("kind", ["paged", "fp8_132"])
def test_a_kernel_reports_a_bad_position_and_gives_nan(unchecked, kind):
    cache, slots = make_cache(kind, unchecked.device)[0], indices([7, 3, 2], unchecked.device)
    k, v = new_tokens(cache, 3)
    with pytest.raises(ValueError, match=r"^rotary.positions\[1\] is outside"), unraised():
        pf.append(cache, k, v, slots, rotary=rotary_of(8, unchecked.device, [5, 2**31 - 1, 0]), q=(q := k.clone()))
    for result in (q, pf.reference.read(cache, slots)[0]):
        assert result[1, :, :8].isnan().all() and not result[::2].isnan().any()


def test_bad_arguments_are_refused_by_name():
    cache, pools = make_cache("paged")
    (k, v), rotary, before = new_tokens(cache, 3), rotary_of(8), [each.clone() for each in pools]
    good = {"rotary": rotary, "q": k.clone()}
    pf.append(cache, k, v, indices([-1] * 3), **good)
    for name, bad in (
        ("q", {"rotary": None}),
        ("rotary", {"rotary": (rotary.cos_sin, rotary.positions)}),
        ("rotary.cos_sin", {"rotary": rotary_of(34)}),
        ("rotary.cos_sin", {"rotary": replace(rotary, cos_sin=table(6, 8).requires_grad_())}),
        ("rotary.positions", {"rotary": rotary_of(8, positions=[0, 1])}),
        ("q", {"q": [1.0]}),
        ("q", {"q": k.float()}),
        ("q", {"q": k[:2].clone()}),
        ("q", {"q": k[..., :16].clone()}),
        ("rotary.cos_sin", {"rotary": replace(rotary, last=True), "q": k[..., :6].clone()}),
        ("q", {"rotary": replace(rotary, last=True), "q": k[:2].clone()}),
        ("q", {"q": k.mT.contiguous().mT}),
        ("q", {"q": k[:, :1].clone().expand(-1, 2, -1)}),
        ("q", {"q": k}),
        ("q", {"q": cache.k[0, :3]}),
    ):
        with refused(name):
            pf.append(cache, k, v, indices(SLOTS), **good | bad)
    assert_same_bits(pools, before)
    for name, bad in (
        ("cos_sin", table(6, 8)[:, :7]),
        ("cos_sin", table(0, 8)),
        ("cos_sin", table(6, 8).to(E4M3)),
        ("cos_sin", table(6, 8).T),
        ("positions", torch.zeros(3)),
        ("positions", indices([[0] * 3] * 3)),
        ("interleaved", 1),
        ("last", None),
    ):
        with refused(name):
            replace(rotary, **{name: bad})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["paged", "vllm-int8_per_token", "fp8_656"])
def test_a_graph_replays_with_new_positions(kind):
    def replayed(cache, k, v, slots, rotary, q):
        real = slots.clone(), rotary.positions.clone(), q.clone()
        slots.fill_(-1), rotary.positions.zero_()
        graph, _ = captured(lambda: pf.append(cache, k, v, slots, rotary=rotary, q=q))
        with no_synchronising():
            pf.append(cache, k, v, slots, rotary=rotary, q=q)
        assert launches(lambda: pf.append(cache, k, v, slots, rotary=rotary, q=q)) == 1
        for tensor, values in zip((slots, rotary.positions, q), real, strict=True):
            tensor.copy_(values)
        graph.replay()

    check(kind, rotary_of(32, "cuda"), heads=200, append=replayed)


@pytest.mark.gpu
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "last"), [(128, False), (64, True)])
def test_a_long_prefill(dim, last, interleaved):
    k, q = (torch.randn(4099, heads, 128, device="cuda").bfloat16() for heads in (24, 96))
    cache, slots = pf.Cache.zeros(k.shape, k.dtype, device="cuda"), torch.arange(len(k), device="cuda")
    rotary = pf.Rotary(table(len(k), dim).cuda(), slots.flip(0), interleaved=interleaved, last=last)
    expected = [rotated(each, rotary) for each in (k, q)]
    pf.append(cache, k, k, slots, rotary=rotary, q=q)
    assert_same_bits([cache.k, q], expected)
