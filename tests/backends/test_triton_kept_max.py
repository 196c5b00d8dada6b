"""Inner blocks that keep the maximum of a row's other blocks, and the second sweep where that overflows."""

from dataclasses import replace

import pytest
import torch
from support.cases import make_case

import pagefold as pf
from pagefold._backends.triton import softmax, tuning
from pagefold._backends.triton.constants import constants
from pagefold._core.memo import checked_calls

HERE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = {"heads": (4, 1), "dims": (128, 128), "dtype": torch.bfloat16}
PEAK = 100  # a key of an inner block


def wider(*values):
    """Too slow for CI's interpreter."""
    return pytest.param(*values, marks=pytest.mark.gpu if HERE == "cuda" else pytest.mark.slow)


@pytest.fixture(params=[80, pytest.param(90, marks=pytest.mark.gpu)], ids="sm_{}".format)
def repeats(request, monkeypatch):
    """With runs of four blocks. Gives `assert_repeats(bool)`, for which only the interpreter can count."""
    gpu = tuning.gpu_of(torch.zeros(1, device=HERE).device)
    if gpu.arch != request.param:
        if request.param == 90 or gpu.arch < 80 or gpu.shared_bytes < 163 * 1024:
            pytest.skip(f"this GPU cannot stand in for sm_{request.param}")
        gpu = tuning.imitation(gpu, 80)
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")
    monkeypatch.setattr(tuning, "gpu_of", lambda _: gpu)
    monkeypatch.setattr(tuning, "RUN_KEYS", 128 if request.param == 80 else 256)
    monkeypatch.setattr("pagefold._backends.triton.operands.constants", constants.__wrapped__)
    verdicts, is_sound = [], softmax.is_sound

    def recorded(*arguments):
        verdicts.append(bool(verdict := is_sound(*arguments)))
        return verdict

    if HERE == "cpu":
        monkeypatch.setattr(softmax, "is_sound", recorded)

    def assert_repeats(expected):
        assert HERE == "cuda" or (verdicts and all(verdicts) != expected)

    checked_calls.clear()
    yield assert_repeats
    checked_calls.clear()


def with_peak(gap, base=0.0, value=1.0, key=PEAK):
    """Each score is about `base`, but for one key's, which for odd tokens is `gap` more."""
    case = make_case([(20, 230)], HERE, scale=0.125, **MODEL)
    page = case.batch.page_table[0, key // 16]
    case.q[..., :2], case.cache.k[..., :2] = 0, 0
    case.q[1::2, :, 0], case.cache.k[page, key % 16, :, 0] = 8, gap
    case.q[..., 1], case.cache.k[..., 1] = 8, base
    case.cache.v[page, key % 16] *= value
    return case


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@pytest.mark.parametrize("splits", [1, wider(3)])
@pytest.mark.parametrize(
    ("peak", "overflows"),
    [
        ({"gap": 40}, False),
        ({"gap": 200, "key": 170}, True),  # in the second run
        wider({"gap": 200}, True),
        wider({"gap": 70}, True),
        wider({"gap": 200, "key": 0}, False),
        wider({"gap": 10, "base": 1000}, False),
        wider({"gap": 10, "base": -1000}, False),
        wider({"gap": 10, "base": 30000}, True),
        wider({"gap": 40, "value": 1e30}, True),
    ],
    ids=str,
)
def test_a_peak_among_the_inner_keys(repeats, force_splits, peak, overflows, splits):
    force_splits(splits)
    with_peak(**peak).check()
    if splits == 1:  # else the peak may begin a split
        repeats(overflows)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_a_peak_times_a_huge_scale_of_values(repeats, force_splits):
    force_splits(1)
    case = with_peak(48)
    k, v = (side.to(torch.float8_e4m3fn) for side in (case.cache.k, case.cache.v))
    replace(case, cache=pf.Cache(k, v, k_scale=1.0, v_scale=1e20)).check()
    repeats(True)


@pytest.mark.parametrize("splits", [1, wider(3)])
@pytest.mark.parametrize(
    ("request_", "options"),
    [
        ((20, 211), {}),  # the first token sees nothing past the inner blocks
        ((20, 230), {"alibi_slopes": torch.tensor([4.0, 2.0, 1.0, 0.0])}),
        wider((200, 230), {"alibi_slopes": torch.tensor([4.0, 2.0, 1.0, 0.0]), "mask": pf.Mask(causal=False)}),
        wider((70, 400), {"mask": pf.Mask(window=200, sink_tokens=3), "softcap": 5.0}),
    ],
    ids=["edge", "alibi", "alibi-both-ways", "window"],
)
@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_ordinary_scores_take_one_sweep(repeats, force_splits, request_, options, splits):
    force_splits(splits)
    make_case([request_], HERE, **MODEL, **options).check()
    repeats(False)
