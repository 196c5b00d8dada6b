"""`indices.window_slots`, against the reference's predicates."""

from dataclasses import replace

import pytest
import torch
from support.cases import indices, make_case, random_step
from support.index_tensors import batch_on, on_builders, seeded

import pagefold as pf
from pagefold.indices import window_slots
from pagefold.reference._masks import visibility

BATCH = pf.Batch(indices([0, 2, 3]), indices([14, 2]), indices([[7, -7, 9, 4], [3, -7, -7, -7]]))


def assert_lists_what_is_seen(case, page_size, device="cpu", spare_columns=0):
    batch, offsets, seq_lens = case.batch, case.batch.query_offsets.tolist(), case.batch.seq_lens.tolist()
    expected = [[] for _ in case.q]
    for request, seq_len in enumerate(seq_lens):
        tokens, keys = range(offsets[request], offsets[request + 1]), torch.arange(seq_len)
        if not tokens or not seq_len:
            continue
        seen, _ = visibility(batch, case.mask, request, tokens, seq_len, slice(None))
        if page_size:
            own = batch.page_table[request, keys // page_size] * page_size + keys % page_size
        else:
            own = sum(seq_lens[:request]) + keys
        expected[tokens.start : tokens.stop] = [own[row].tolist() for row in seen]
    width = max(map(len, expected), default=0) + spare_columns
    slots, lens = window_slots(batch_on(batch, device), case.mask, page_size, tokens=len(expected), width=width)
    assert slots.dtype == lens.dtype == torch.int32
    assert lens.tolist() == [len(row) for row in expected]
    assert slots.tolist() == [row + [-1] * (width - len(row)) for row in expected]


@on_builders("backend")
def test_sink_tokens_come_before_the_window_and_padding_after_it(backend):
    batch = batch_on(BATCH, backend.device)
    slots, lens = window_slots(batch, pf.Mask(window=3, sink_tokens=1), 4, tokens=4, width=5)
    assert slots.tolist() == [[28, 38, 39, 16, -1], [28, 39, 16, 17, -1], [12, 13, -1, -1, -1], [-1] * 5]
    assert lens.tolist() == [4, 4, 2, 0]


@seeded(cpu=150, triton=5)
def test_random_batches_under_every_rule(backend, seed):
    page_size, dtype = [1, 3, 16, 64, None][seed % 5], [torch.int32, torch.int64][seed % 2]
    step = random_step(seed, cached_drafts=seed % 7 == 2)
    case = make_case(**step, heads=(1, 1), dims=(1, 1), page_size=page_size, index_dtype=dtype)
    if page_size and seed % 3 == 0:
        case.batch = replace(case.batch, page_table=case.batch.page_table.T.contiguous().T)
    assert_lists_what_is_seen(case, page_size, backend.device, spare_columns=seed % 4)


@on_builders("backend")
def test_a_tree_of_64_tokens(backend):
    chain = [2 ** (token + 1) - 1 for token in range(63)] + [-1]
    assert_lists_what_is_seen(
        make_case([(64, 70)], tree=chain, mask=pf.Mask(window=40, sink_tokens=8)), 16, backend.device
    )


@on_builders("backend")
def test_ancestors_lie_across_the_blocks_of_a_wide_row(backend):
    case = make_case([(4, 1026)], heads=(1, 1), dims=(1, 1), tree=[1, 3, 5, 13])
    assert_lists_what_is_seen(case, 16, backend.device, spare_columns=3)


def test_rows_shared_among_threads():
    case = make_case([(300, 900), (1, 700)], heads=(1, 1), dims=(1, 1), mask=pf.Mask(window=500), padding=9)
    assert_lists_what_is_seen(case, 16)


def test_pages_whose_bits_together_pass_the_limit():
    batch = pf.Batch(indices([0, 1]), indices([4]), indices([[2**29, 2**28]]))
    slots, _ = window_slots(batch, pf.Mask(window=2), 3, tokens=1, width=2)
    assert slots.tolist() == [[3 * 2**29 + 2, 3 * 2**28]]


@on_builders("backend")
def test_the_last_slot_of_int32(backend, monkeypatch):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    batch = batch_on(pf.Batch(indices([0, 1]), indices([4]), indices([[2**29 - 1]])), backend.device)
    assert window_slots(batch, pf.Mask(window=1), 4, tokens=1, width=1)[0].item() == 2**31 - 1
    batch.page_table[0, 0] += 1
    with pytest.raises(ValueError, match=r"^page_table\[0, 0\] is 536870912"):
        window_slots(batch, pf.Mask(window=1), 4, tokens=1, width=1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"width": 2}, ValueError, "width=2 but token 0 sees 3 keys"),
        ({"width": -1}, ValueError, "width=-1"),
        ({"tokens": 2}, ValueError, "tokens=2 but query_offsets end at 3"),
        ({"tokens": torch.tensor(3)}, TypeError, "tokens="),
        ({"mask": 3}, TypeError, "mask is a int"),
        ({"mask": pf.Mask(window=6), "width": 6}, ValueError, r"page_table\[0, 1\] is -7"),
        ({"page_size": None}, TypeError, "page_size=None"),
        ({"page_size": 3}, ValueError, r"seq_lens\[0\] is 14"),
        ({"batch": replace(BATCH, page_table=None)}, ValueError, "page_size=4 but page_table is None"),
        ({"batch": replace(BATCH, tree=torch.tensor([1, 1, 1]))}, ValueError, r"tree\[1\] is 1"),
        (
            {"batch": pf.Batch(indices([0], "meta"), indices([], "meta")), "page_size": None},
            ValueError,
            "no back end serves device meta",
        ),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=f"^{message}"):
        window_slots(**{"batch": BATCH, "mask": pf.Mask(window=3), "page_size": 4, "tokens": 3, "width": 3} | change)
