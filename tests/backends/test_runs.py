"""Sums of more keys than one accumulator takes, on the GPU back ends. `test_rounding.py` shows what that is for."""

from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, make_case
from support.choices import chosen

import pagefold as pf
from pagefold._backends.triton.constants import constants
from pagefold._contract.limits import RUN_KEYS

MODELS = {
    "dense": {"heads": (4, 1)},
    "pages-of-1": {"heads": (8, 2), "dims": (128, 128), "dtype": torch.bfloat16, "page_size": 1},
    "fp8": {"heads": (20, 4), "dims": (128, 128), "dtype": torch.bfloat16, "kv_dtype": torch.float8_e4m3fn},
    "512": {"heads": (4, 1), "dims": (512, 512)},
    "latent": {"heads": (16, 1), "dims": (576, 512), "latent": True, "page_size": 64},
}


@pytest.fixture
def run_keys(unchecked, monkeypatch):
    if not unchecked.interpreted:
        return RUN_KEYS
    for module in ("operands", "sparse"):  # whose cache holds the true length
        monkeypatch.setattr(f"pagefold._backends.triton.{module}.constants", constants.__wrapped__)
    monkeypatch.setattr("pagefold._backends.triton.tuning.RUN_KEYS", 128)
    monkeypatch.setattr("pagefold._backends.triton.tuning.SEGMENT_KEYS", 256)
    return 128


@pytest.fixture(params=MODELS)
def model(request, unchecked):
    if unchecked.interpreted and request.param != "dense":
        pytest.skip("one model is enough for the interpreter")
    return {"device": unchecked.device, **MODELS[request.param]}


def test_runs_of_whole_and_split_tiles(model, run_keys, force_splits):
    mask = pf.Mask(window=2 * run_keys + 90, sink_tokens=3)
    case = make_case([(20, 2 * run_keys + 200), (1, run_keys + 1), (1, run_keys), (2, 9)], mask=mask, **model)
    for splits in (1, 2):
        force_splits(splits)
        case.check()
    force_splits(1)
    case.check(pf.sparse_attention(case.q, (case.cache, case.plan()), return_lse=True, scale=scale_of(case)))


def test_runs_of_chosen_blocks(model, run_keys, force_splits):
    """Of a tile that tokens share, and of one token's."""
    force_splits(1)
    case = make_case([(16, run_keys + 90), (1, run_keys + 70)], **model)
    ids = torch.arange(1, run_keys // 32 + 3, device=case.q.device).expand(17, 1, -1)
    chosen(case, pf.Blocks(ids, 32)).check()


def scale_of(case):
    return case.options.get("scale", case.q.shape[2] ** -0.5)


def test_runs_of_two_selections(model, run_keys, force_splits):
    case = make_case([(3, 2 * run_keys + 70)], **model)
    page_size, width = case.cache.k.shape[1], 2 * run_keys + 70
    slots, lens = pf.indices.window_slots(case.batch, case.mask, page_size, tokens=3, width=width)
    halves = pf.Selection(case.cache, slots[:, :100]), pf.Selection(case.cache, slots[:, 100:], lens - 100)
    for splits in (1, 2):
        force_splits(splits)
        case.check(pf.sparse_attention(case.q, *halves, scale=scale_of(case), return_lse=True))


@pytest.mark.parametrize("sink_runs", [0, 0.1, 1.5])
@pytest.mark.usefixtures("rows_round_alike")
def test_runs_leave_a_plan_invariant(model, run_keys, force_splits, sink_runs):
    """Far enough out for a segment to hold several runs."""
    length = 600 if run_keys < RUN_KEYS else 34 * run_keys + 5
    mask = pf.Mask(window=2 * run_keys + 90, sink_tokens=int(sink_runs * run_keys))
    case = make_case([(1, 20), (1, 20)], poison=0.5, **model)
    generator, pages = torch.Generator().manual_seed(0), len(case.cache.k)
    table = torch.randint(pages, (1, length // case.cache.k.shape[1] + 1), generator=generator).to(case.q.device)

    def last_tokens(count):
        batch = pf.Batch(table.new_tensor([0, count]), table.new_tensor([length]), table)
        step = replace(case, q=case.q[:1].repeat(count, 1, 1), batch=batch, mask=mask)
        return step, step.run(step.plan(invariant=True))

    step, alone = last_tokens(1)
    step.check(alone)
    for splits, count in ((1, 20), (3, 2)):
        force_splits(splits)
        assert_same_bits([part[-1:] for part in last_tokens(count)[1]], alone)


@pytest.mark.parametrize("tokens", [1, 2])
def test_runs_of_a_decode_and_of_a_shared_prefix(gpu_backend, force_splits, tokens):
    """Hopper's decode gives each warp an eighth of the keys."""
    force_splits(1)
    case = make_case([(tokens, 17 * RUN_KEYS + 9)] * 2, "cuda", heads=(4, 1))
    case.check()
    case.batch.page_table[1, : RUN_KEYS // 6] = case.batch.page_table[0, : RUN_KEYS // 6]
    case.check()
