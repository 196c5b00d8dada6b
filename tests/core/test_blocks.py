"""`Blocks`: a token sees the keys that the mask shows and its list names."""

from dataclasses import replace

import pytest
import torch
from support.cases import assert_probe, assert_same_bits, make_case, pending_fault
from support.choices import chosen, random_choices, with_blocks
from support.invariance_cases import invariant

import pagefold as pf

E4M3 = torch.float8_e4m3fn
GEOMETRIES = {
    "minimax-m3": ({"heads": (32, 2), "dims": (128, 128), "page_size": 128}, 128, True, False),
    "qwen-qsa": ({"heads": (24, 2), "dims": (256, 256)}, 4, False, True),
    "step5": ({"heads": (32, 2), "dims": (192, 192), "page_size": 64}, 8, True, False),
    "glm-flash": ({"heads": (16, 1), "dims": (512, 512), "latent": True, "page_size": 64}, 4, False, True),
    "fp8": ({"kv_dtype": E4M3}, 16, True, False),
    "int8": ({"kv_dtype": "int8_per_token"}, 4, True, True),
    "nvfp4": ({"kv_dtype": "nvfp4"}, 32, True, False),
    "odd-pages": ({"page_size": 7, "heads": (3, 3)}, 5, True, True),
    "ragged": ({"page_size": None}, 16, True, False),
}


def probe(backend, requests, ids, size, tail=False, **arguments):
    case = make_case(requests, backend.device, probe=True, **arguments)
    return chosen(case, pf.Blocks(torch.tensor(ids, device=backend.device)[:, None], size, tail=tail)).run()


def test_lists_have_gaps_repeats_and_any_order(backend):
    """At positions 17 to 19, in blocks of 4."""
    ids = [[2, -1, 0, 2], [4, 9, 2**40, -1], [-1, -1, 5, -1]]
    assert_probe(probe(backend, [(3, 20)], ids, 4), [(6 + 38) / 8, 17, 0], [8, 3, 0])


def test_the_tail_is_the_unfinished_block_and_counts_once(backend):
    """The last token finishes its block, so it has no tail, and does not see itself."""
    assert_probe(probe(backend, [(3, 20)], [[4], [0], [0]], 4, True), [16.5, (6 + 51) / 7, 1.5], [2, 7, 4])


def test_the_tail_ends_at_the_token_where_the_mask_goes_on(backend):
    result = probe(backend, [(3, 7)], [[-1], [1], [-1]], 4, True, mask=pf.Mask(False))
    assert_probe(result, [4, 5, 5], [1, 3, 3])


def test_a_draft_token_lies_in_the_block_of_its_depth(backend):
    """Keys 3 and 4 are siblings at position 3, in block 0. Key 5, the child of 4, is at 4."""
    result = probe(backend, [(3, 6)], [[0], [0], [1]], 4, tree=[0b001, 0b010, 0b110])
    assert_probe(result, [6 / 4, 7 / 4, 5], [4, 4, 1])


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_models_and_formats(backend, geometry):
    arguments, size, each_head, tail = GEOMETRIES[geometry]
    requests = [(1, 300), (3 if backend.interpreted else 11, 140), (2, 9)]
    case = make_case(requests, backend.device, dtype=torch.bfloat16, padding=1, **arguments)
    with_blocks(case, size, max(100 // size, 2), each_head=each_head, tail=tail).check()


@pytest.mark.parametrize("seed", range(12))
def test_random_steps(target, force_splits, seed):
    if target.interpreted and not 1 <= seed <= 3:
        pytest.skip("the interpreter is slow")
    force_splits([None, 3][seed % 2])
    random_choices(seed, target.device, bias=seed % 3 == 0).check()


def test_with_every_option_of_the_scores(backend):
    per_head = torch.linspace(0.01, 0.5, 8)
    case = make_case([(5, 90), (1, 40)], backend.device, softcap=2.0, alibi_slopes=per_head, sink_logits=per_head)
    with_blocks(case, 8, 5, tail=True).check()


@pytest.mark.parametrize("size", [1000, 2**70])
def test_one_block_may_hold_all_keys(backend, size):
    assert_probe(probe(backend, [(2, 9)], [[0], [1]], size), [3.5, 0], [8, 0])


def test_no_ids_leave_the_tail(backend):
    case = make_case([(2, 8)], backend.device, probe=True)
    blocks = pf.Blocks(torch.empty((2, 1, 0), dtype=torch.int32, device=backend.device), 4, tail=True)
    assert_probe(chosen(case, blocks).run(), [5, 0], [3, 0])


def test_ids_have_any_strides_and_are_read_at_each_call(backend):
    case = with_blocks(make_case([(3, 70)], backend.device, poison=0.0), 4, 6, dtype=torch.int64)
    for side in (case.cache.k, case.cache.v):
        side.nan_to_num_(1.0)
    ids, plan = case.options["blocks"].ids.permute(2, 1, 0).contiguous().permute(2, 1, 0), case.plan()
    case = replace(case, options={"blocks": pf.Blocks(ids, 4)})
    case.check(case.run(plan))
    ids.copy_(ids.flip(0, 1) % 17)
    case.check(case.run(plan))


@pytest.mark.parametrize("size", [4, 64])
def test_an_invariant_plan_gives_a_token_the_same_bits_in_any_step(backend, rows_round_alike, size):
    case = with_blocks(make_case([(12, 400)], backend.device, dtype=torch.bfloat16), size, 200 // size, tail=True)
    whole, blocks = invariant(case), case.options["blocks"]
    case.check(whole)
    for first, end in [(0, 1), (3, 8), (11, 12)]:
        batch = pf.Batch(*(case.batch.seq_lens.new_tensor(each) for each in ([0, end - first], [388 + end])))
        batch = replace(batch, page_table=case.batch.page_table)
        own = {"blocks": replace(blocks, ids=blocks.ids[first:end])}
        part = invariant(replace(case, q=case.q[first:end], batch=batch, options=own))
        assert_same_bits(part, [each[first:end] for each in whole])


def test_an_id_below_minus_one_is_refused_before_anything_is_written(backend, monkeypatch):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    case = with_blocks(make_case([(3, 70)], backend.device), 4, 6)
    case.options["blocks"].ids[1, 1, 4], out = -2, torch.zeros_like(case.q)
    with pytest.raises(ValueError, match=r"^blocks\.ids\[1\b.*-1"):
        pf.attention(case.q, case.cache, case.plan(), out=out, **case.options)
    assert not out.any()


@pytest.mark.parametrize("requests", [[(3, 70), (1, 20)], [(1, 70), (1, 20)]], ids=["shared lists", "decodes"])
def test_a_kernel_reports_such_an_id_and_spoils_only_its_token(unchecked, requests):
    case = with_blocks(make_case(requests, unchecked.device), 4, 6)
    good = case.run()
    case.options["blocks"].ids[1, :, 4] = -2
    bad = case.run()
    assert pending_fault().startswith("blocks.ids[1] holds an id below -1")
    assert all(part[1].isnan().all() for part in bad)
    for part, good_part in zip(bad, good, strict=True):
        part[1] = good_part[1]
    torch.testing.assert_close(bad, good, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("new", [3, 1])
def test_a_bad_page_spoils_only_its_request(unchecked, new):
    case = with_blocks(make_case([(new, 70), (1, 20)], unchecked.device), 16, 6)
    good = case.run()
    case.batch.page_table[0, 1] = 10**6
    bad = case.run()
    assert pending_fault().startswith("page_table[0]")
    assert all(part[:new].isnan().all() for part in bad)
    assert_same_bits([part[new:] for part in bad], [part[new:] for part in good])
