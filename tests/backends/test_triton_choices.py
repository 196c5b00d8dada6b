"""How Triton shares out chosen blocks and `key_mass`, and those at sizes that only a GPU has time for."""

from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, make_case, pending_fault
from support.choices import check_mass, with_bias, with_blocks

import pagefold as pf
from pagefold import reference
from pagefold._backends.triton import unions
from pagefold._backends.triton.records import Choice

HERE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS = {  # and their blocks' size
    "128": ({"heads": (32, 2), "dims": (128, 128), "page_size": 128}, 128),
    "256": ({"heads": (24, 2), "dims": (256, 256)}, 4),
    "fp8": ({"heads": (8, 2), "dims": (128, 128), "kv_dtype": torch.float8_e4m3fn}, 16),
    "latent": ({"heads": (96, 1), "dims": (576, 512), "latent": True, "page_size": 64}, 8),
}


@pytest.fixture
def triton(monkeypatch):
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")


def mass_of(case, plan, lse, width):
    return pf.key_mass(case.q, case.cache, plan, lse, width=width, **case.options)


@pytest.mark.usefixtures("triton")
def test_neighbours_share_one_sorted_union(on_call):
    """The last id lies beyond the first bitmap."""
    far, calls = 40_000, []
    case = make_case([(1, 1)], HERE, heads=(32, 1), dims=(16, 16), poison=1.0)
    batch = pf.Batch(*(torch.tensor(each, device=HERE) for each in ([0, 3], [far + 9], [[0] * (far // 16 + 1)])))
    ids = torch.tensor([[[far, 5, 5]], [[2, -1, 5]], [[far, 2 * far, 70]]], device=HERE)
    on_call(calls.append)
    replace(case, q=case.q.repeat(3, 1, 1), batch=batch, options={"blocks": pf.Blocks(ids, 1)}).check()
    united = unions.bind(calls[-1])(calls[-1], 4)
    choices = united.choices.view(3, len(Choice))
    assert choices[:, Choice.TOKENS].tolist() == [3, 0, 0] and choices[0, Choice.ENTRIES] == 4
    assert [divmod(each, 2**32) for each in united.entries[:4].tolist()] == [(2, 2), (5, 3), (70, 4), (far, 5)]


@pytest.mark.usefixtures("triton")
def test_mass_adds_up_over_periods_and_stretches(force_splits):
    """The long request has tiles in three periods, under a window with inner blocks that leaves its sinks behind."""
    force_splits(3)
    mask = pf.Mask(window=150, sink_tokens=3)
    case = make_case([(1, 9), (20, 330), (2, 9)], HERE, heads=(4, 1), dims=(16, 16), mask=mask)
    check_mass(with_bias(case, "distance", 5), 325)


def test_mass_of_a_bad_list_or_a_cut_request_is_nan(unchecked):
    ids = torch.zeros((4, 1, 2), dtype=torch.int32, device=unchecked.device)  # of a block that holds all keys
    case = make_case([(1, 20), (1, 9), (2, 20)], ids.device, heads=(1, 1), dims=(16, 16), blocks=pf.Blocks(ids, 32))
    plan, lse = case.plan(), case.exact()[1].float()
    exact = reference.key_mass(case.q, case.cache, case.batch, width=9, **case.options).float()
    ids[0, 0, 1] = -2
    mass = mass_of(case, plan, lse, 9)
    assert pending_fault().startswith("blocks.ids[0]") and mass[0].isnan().all()
    torch.testing.assert_close(mass[1:], exact[1:])
    mass = pf.key_mass(case.q[:3], case.cache, plan, lse[:3], width=9)
    assert pending_fault().startswith("q lacks rows") and mass[2].isnan().all()
    torch.testing.assert_close(mass[:2], exact[:2])


@pytest.mark.parametrize("chooses", [False, True], ids=["all", "blocks"])
@pytest.mark.parametrize("model", MODELS)
def test_long_steps_on_a_gpu(gpu_backend, model, chooses):
    """A mixed step and a decode, whose masses repeat bit for bit."""
    arguments, size = MODELS[model]
    for requests in ([(1, 3000), (300, 2500), (4, 700)], [(1, 3000), (1, 77)]):
        case = make_case(requests, "cuda", dtype=torch.bfloat16, **arguments)
        if chooses:
            case = with_blocks(case, size, 512 // size, tail=True)
        case.check(result := case.run(plan := case.plan()))
        assert_same_bits(check_mass(case, 2900, plan), mass_of(case, plan, result[1], 2900))
