"""Sparse attention against the reference, and the worked examples of its specification."""

import math
import random

import pytest
import torch
from support.cases import Guarded, assert_probe, assert_same_bits, indices, make_case, parts_of, random_step
from support.sparse_cases import FORMATS_OF, SparseCase, make_sparse

import pagefold as pf
from pagefold._backends.triton import tuning


def probe(values, device, heads=(8, 2), dim=64):
    """A cache of pages of 4 whose keys are 0 and whose value at slot j is `values[j]`, and a query of zeros."""
    v = torch.tensor(values, dtype=torch.float16, device=device).view(-1, 4, 1, 1).repeat(1, 1, heads[1], dim)
    return v.new_zeros((1, heads[0], dim)), pf.Cache(v * 0, v)


def test_unselected_slots_never_leak(target):
    q, cache = probe([j if j in (5, 9) else math.nan for j in range(12)], target.device)
    row = indices([[5, 9] + [-1] * 62], target.device)
    assert_probe(pf.sparse_attention(q, pf.Selection(cache, row), scale=1.0, return_lse=True), [7], [2])


def test_repeats_count_twice_and_minus_one_is_skipped_in_any_column(backend):
    q, cache = probe(range(12), backend.device)
    rows = indices([[-1, 3, -1, 3, 9, 11], [-1] * 6, [1, 2, 3, 4, 5, 6], [7] * 6], backend.device)
    selection = pf.Selection(cache, rows, indices([5, 6, 0, 1], backend.device))
    q = q.repeat(4, 1, 1)
    assert_probe(pf.sparse_attention(q, selection, scale=1.0, return_lse=True), [5, 0, 0, 7], [3, 0, 0, 1])
    assert_probe(pf.sparse_attention(q, selection, selection, scale=1.0, return_lse=True), [5, 0, 0, 7], [6, 0, 0, 2])


@pytest.mark.parametrize("splits", [1, 2])
def test_the_sink_counts_once_and_stays_out_of_the_lse(backend, force_splits, splits):
    force_splits(splits)
    latents = torch.zeros(2, 17, device=backend.device)
    latents[:, 0], latents[:, 16] = torch.tensor([10.0, 20.0]), torch.tensor([2.0, 3.0]).log()
    q = torch.zeros(1, 3, 17, device=backend.device)
    q[..., 16] = 0.5
    row = indices([[0] + [-1] * 200 + [1]], backend.device)
    sinks = torch.tensor([math.log(3), -math.inf, math.inf], device=backend.device)
    selection = pf.Selection(pf.Cache.latent(latents, 16), row)
    for attend in (pf.sparse_attention, pf.reference.sparse_attention):
        out, lse = attend(q, selection, scale=2.0, sink_logits=sinks, return_lse=True)
        assert out[0, :, 0].tolist() == pytest.approx([10, 16, 0], abs=1e-5)
        assert lse[0].tolist() == pytest.approx([1.6094] * 3, abs=1e-4)


MODELS = {
    "v4": {"kinds": [(None, 20), (None, 110)], "heads": 64, "tokens": 2},
    "v4-fp8": {"kinds": [("fp8_584", 20), ("fp8_584", 110)], "heads": 16},
    "v41": {"kinds": [("fp8_528", 20), ("nvfp4_288", 40)], "heads": 5, "page_size": 7},
    "v32": {"kinds": [(None, 100)], "heads": 128, "dims": (576, 512), "lens": False, "tokens": 2},
    "v32-fp8": {"kinds": [("fp8_656", 100)], "heads": 1, "page_size": 1, "pages": 60, "dtype": torch.float16},
    "unlike": {"kinds": [(None, 9), ("fp8_584", 33), (torch.float8_e4m3fn, 5)], "dtype": torch.float32, "heads": 9},
    "grouped": {"kinds": [(None, 70)], "heads": 6, "kv_heads": 2, "dims": (72, 40), "index_dtype": torch.int64},
    "grouped-unlike": {"kinds": [(None, 7), (torch.float8_e5m2, 40)], "heads": 40, "kv_heads": 2, "dims": (64, 64)},
    "packed-beside-plain": {"kinds": [("fp8_132", 9), (None, 9), ("mxfp4_68", 9)], "kv_heads": 1, "heads": 3},
    "ragged-fp8": {"kinds": [(torch.float8_e4m3fn, 20)] * 2, "dims": (80, 64), "page_size": None, "pages": 50},
}


@pytest.mark.parametrize("model", MODELS)
def test_models_match_the_reference(target, model):
    make_sparse(device=target.device, **MODELS[model]).check()


@pytest.mark.parametrize("model", ["v4-fp8", "grouped"])
def test_split_rows_match_the_reference_and_repeat(backend, force_splits, model):
    force_splits(3)
    case = make_sparse(device=backend.device, **MODELS[model] | {"tokens": 2, "heads": 4})
    case.check(result := case.run())
    assert_same_bits(case.run(), result)


@pytest.mark.parametrize("seed", range(20))
def test_random_selections_on_the_cpu(force_splits, seed):
    rng = random.Random(seed)
    force_splits(rng.choice([None, 1, 2, 5]))
    kinds = rng.choice([[None], [None, *FORMATS_OF[512], torch.float8_e4m3fn], [None, *FORMATS_OF[576]]])
    make_sparse(
        [(rng.choice(kinds), rng.choice([0, 1, 31, 33, 96, 97, 250])) for _ in range(rng.randint(1, 3))],
        tokens=rng.randint(1, 4),
        heads=rng.choice([1, 3, 8, 16, 17, 33, 64, 130]),
        dtype=rng.choice([torch.float32, torch.float16, torch.bfloat16]),
        dims=(576 if "fp8_656" in kinds else 512, 512),
        page_size=rng.choice([2, 16, 61]),
        lens=rng.random() < 0.5,
        sinks=rng.random() < 0.5,
        seed=seed,
    ).check()


@pytest.mark.parametrize("seed", range(6))
def test_a_plan_stands_for_the_keys_that_it_shows(backend, seed):
    step = random_step(seed + 3, longest=40)
    step["requests"] = [(min(new, 4), length) for new, length in step["requests"]]
    if seed == 0 or step["tree"]:
        step = {"requests": [(4, 37)], "tree": [1, 3, 5, 11], "mask": pf.Mask(window=20, sink_tokens=2)}
    case = make_case(device=backend.device, heads=(4, 2), dims=(16, 16), page_size=[16, 3, None][seed % 3], **step)
    case.check(pf.sparse_attention(case.q, (case.cache, case.plan()), scale=0.25, return_lse=True))


def test_a_planned_window_and_chosen_entries_share_one_softmax(backend):
    mask = pf.Mask(window=8)
    window = make_case([(3, 40), (1, 5)], backend.device, heads=(16, 1), dims=(512, 512), latent=True, mask=mask)
    entries = make_sparse([("fp8_584", 20)], backend.device, tokens=4, dtype=torch.float16)
    listed = pf.Selection(window.cache, *pf.indices.window_slots(window.batch, mask, 16, tokens=4, width=8))
    case = SparseCase(window.q, [listed, *entries.selections], entries.options)
    case.check(case.run((window.cache, window.plan()), *entries.selections))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has a tiling of its own")
def test_the_tile_of_sm_90(monkeypatch):
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")
    monkeypatch.setattr(tuning, "gpu_of", lambda _: tuning.Gpu(90, 1, 227 * 1024))
    make_sparse([(None, 70), (None, 9)], tokens=2, heads=33, dims=(280, 264)).check()


def test_any_strides_give_the_same_bits(backend):
    case = make_sparse([(None, 40)], backend.device, dims=(64, 48))
    (selection,), expected = case.selections, case.run()
    q, out = Guarded(case.q), Guarded(torch.zeros_like(expected[0]))
    slots, lens = selection.slots.T.contiguous().T[:, None], selection.lens.repeat_interleave(2)[::2]
    strided = pf.Selection(selection.cache, slots, lens)
    assert_same_bits(pf.sparse_attention(q.view, strided, out=out.view, return_lse=True, **case.options), expected)
    out.assert_intact()


@pytest.mark.parametrize(("tokens", "width"), [(0, 5), (2, 0)])
def test_nothing_to_do(backend, tokens, width):
    make_sparse([(None, width)], backend.device, tokens=tokens, dims=(16, 16)).check()


@pytest.mark.parametrize("scale", [0.0, -0.25, 30.0])
def test_any_scale(backend, scale):
    case = make_sparse([(None, 40)], backend.device, dims=(16, 16), dtype=torch.float32, sinks=False)
    case.options["scale"] = scale
    case.check()


@pytest.mark.parametrize("kind", [None, "fp8_656", "fp8_584", torch.float8_e4m3fn], ids=str)
def test_q_in_two_parts_gives_the_bits_of_the_whole(backend, kind):
    case = make_sparse([(kind, 9)], backend.device, tokens=2, dims=(512 if kind == "fp8_584" else 576, 512))
    expected, (latent, rope) = case.run(), parts_of(case.q, 512)
    unaligned = rope.new_empty(rope.numel() + 1)[1:].view(rope.shape).copy_(rope)
    for each in (rope, rope.contiguous(), unaligned, rope.mT.contiguous().mT):
        out = torch.full_like(expected[0], math.nan)
        result = pf.sparse_attention((latent, each), *case.selections, out=out, return_lse=True, **case.options)
        assert_same_bits(result, expected)
