"""`indices.page_list`: worked examples, brute force and bad input."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from support.cases import Guarded, indices
from support.index_tensors import batch_on, on_builders, seeded
from torch.fx.experimental.proxy_tensor import make_fx

import pagefold as pf
from pagefold.indices import page_list

STALE = -7  # refused wherever it is needed


def batch_of(query_lens, seq_lens, rows, **extras):
    width = max(map(len, rows), default=0)
    table = indices([row + [STALE] * (width - len(row)) for row in rows]).reshape(len(rows), width)
    return pf.Batch(indices([0, *itertools.accumulate(query_lens)]), indices(seq_lens), table, **extras)


def example(**extras):
    return batch_of([1, 1, 0, 1], [14, 12, 0, 6], [[7, 2, 9, 4], [5, 1, 8], [], [3, 6]], **extras)


def as_lists(result):
    assert all(part.dtype == torch.int32 for part in result)
    return [part.tolist() for part in result._replace(indices=result.indices[: result.indptr[-1]])]


@on_builders("backend")
def test_full_lists(backend):
    result = page_list(batch_on(example(), backend.device), 4)
    assert result._fields == ("indptr", "indices", "last_page_len", "kv_lens")
    assert as_lists(result) == [[0, 4, 7, 7, 9], [7, 2, 9, 4, 5, 1, 8, 3, 6], [2, 4, 0, 2], [14, 12, 0, 6]]


@on_builders("backend")
def test_a_window_skips_stale_pages_and_changes_no_input(backend):
    batch = batch_on(example(), backend.device)
    batch.page_table[0, :2] = batch.page_table[1, 0] = STALE
    table = batch.page_table.clone()
    assert as_lists(page_list(batch, 4, window=6)) == [[0, 2, 4, 4, 6], [9, 4, 1, 8, 3, 6], [2, 4, 0, 2], [6, 8, 0, 6]]
    assert torch.equal(batch.page_table, table) and batch.seq_lens.tolist() == [14, 12, 0, 6]


@pytest.mark.parametrize(
    ("query_len", "seq_len", "window", "first"),
    [(3, 14, 6, 1), (1, 13, 6, 1), (1, 13, 1, 3), (0, 12, 1, 2), (0, 13, 6, 1), (20, 14, 2, 0), (1, 14, 2**70, 0)],
)
@on_builders("backend")
def test_the_first_query_decides_what_is_skipped(backend, query_len, seq_len, window, first):
    result = page_list(batch_on(batch_of([query_len], [seq_len], [[0, 1, 2, 3]]), backend.device), 4, window=window)
    assert (result.indices[0], result.kv_lens[0]) == (first, seq_len - 4 * first)


@on_builders("backend")
def test_only_decodes_skip_and_the_rest_keep_even_their_stale_entries(backend):
    batch = batch_on(example(), backend.device)
    batch.page_table[1, 0] = STALE
    assert as_lists(page_list(batch, 4, window=6, num_decodes=1))[1] == [9, 4, STALE, 1, 8, 3, 6]


@on_builders("backend")
def test_both_levels_of_a_shared_prefix(backend, monkeypatch):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    batch = batch_on(batch_of([1, 2, 0], [14, 9, 0], [[7, 2, 9, 4], [STALE, 2, 5], []]), backend.device)
    assert as_lists(page_list(batch, 4, shared_prefix=4)) == [[0, 3, 5, 5], [2, 9, 4, 2, 5], [2, 1, 0], [10, 5, 0]]
    shared = pf.Batch(indices([0, 3], backend.device), indices([4], backend.device), batch.page_table[:1])
    assert as_lists(page_list(shared, 4)) == [[0, 1], [7], [4], [4]]
    with pytest.raises(ValueError, match=r"^shared_prefix=8 but request 1 has 7 keys"):
        page_list(batch, 4, shared_prefix=8)


@on_builders("backend")
def test_no_requests(backend):
    assert as_lists(page_list(batch_on(batch_of([], [], []), backend.device), 4, window=3)) == [[0], [], [], []]


@pytest.mark.parametrize("page_size", [1, 2, 3, 4, 8])
def test_every_small_window_lists_just_the_pages_with_a_visible_key(page_size):
    requests = list(itertools.product(range(1, 6), range(1, 30)))
    batch = batch_of(*zip(*requests, strict=True), [list(range(29))] * len(requests))
    for window in range(1, 12):
        indptr, pages, last_page_len, kv_lens = as_lists(page_list(batch, page_size, window=window))
        for request, (query_len, seq_len) in enumerate(requests):
            keys = {key for p in range(seq_len - query_len, seq_len) for key in range(seq_len) if 0 <= p - key < window}
            own = pages[indptr[request] : indptr[request + 1]]
            assert own == sorted({key // page_size for key in keys})
            assert len(own) <= -(-(window + query_len - 2) // page_size) + 1
            assert kv_lens[request] == (len(own) - 1) * page_size + last_page_len[request]
            assert kv_lens[request] == seq_len - own[0] * page_size >= min(query_len, seq_len)


@seeded(cpu=40, triton=4)
def test_random_batches_in_any_layout(backend, seed):
    rng = random.Random(seed)
    shared = 100_000 if backend.backend == "cpu" else 3000  # among threads, or programs
    page_size, longest = (1, shared) if seed % 10 == 0 else (rng.choice([1, 3, 16]), 90)
    seq_lens = [rng.choice([0, *rng.choices(range(1, longest), k=4)]) for _ in range(rng.randint(1, 9))]
    query_lens = [rng.choice([0, 1, 4, seq_len]) for seq_len in seq_lens]
    window, num_decodes = rng.choice([None, rng.randint(1, longest)]), rng.randint(0, len(seq_lens))
    dtype = rng.choice([torch.int32, torch.int64])
    table = torch.randint(2**31, (len(seq_lens), longest), generator=torch.Generator().manual_seed(seed)).to(dtype)
    offsets, lens = (
        torch.tensor(values, dtype=dtype).repeat_interleave(2)[::2]
        for values in ([0, *itertools.accumulate(query_lens)], seq_lens)
    )
    batch = batch_on(pf.Batch(offsets, lens, rng.choice([table, table.T.contiguous().T])), backend.device)

    expected = [[0], [], [], []]
    for request, (query_len, seq_len) in enumerate(zip(query_lens, seq_lens, strict=True)):
        pages = [range(seq_len)[start : start + page_size] for start in range(0, seq_len, page_size)]
        if window and request < num_decodes:
            pages = [keys for keys in pages if seq_len - max(query_len, 1) - keys[-1] < window]
        expected[1] += table[request, [keys[0] // page_size for keys in pages]].tolist()
        expected[0].append(len(expected[1]))
        expected[2].append(len(pages[-1]) if pages else 0)
        expected[3].append(sum(map(len, pages)))
    result = page_list(batch, page_size, window=window, num_decodes=num_decodes)
    assert as_lists(result) == expected
    strided = result._make(part.new_zeros(len(part), 3)[:, 1] for part in result)
    assert as_lists(page_list(batch, page_size, window=window, num_decodes=num_decodes, out=strided)) == expected


@on_builders("backend")
def test_more_requests_than_programs(backend, monkeypatch):
    if backend.interpreted:
        monkeypatch.setattr("pagefold._backends.triton.indices.lists.PROGRAMS", 3)
    counts = [request % 3 for request in range(8 if backend.interpreted else 2500)]
    batch = batch_of([1] * len(counts), [4 * count for count in counts], [[r, r + 1] for r in range(len(counts))])
    indptr, pages, _, _ = as_lists(page_list(batch_on(batch, backend.device), 4))
    assert indptr == [0, *itertools.accumulate(counts)]
    assert pages == [request + page for request, count in enumerate(counts) for page in range(count)]


def test_a_long_list_is_checked_and_copied_across_threads():
    table = torch.arange(3 * 100_001, dtype=torch.int32).view(3, -1)
    batch = pf.Batch(indices([0, 1, 2, 3]), indices([100_001] * 3), table)
    out = page_list(batch, 1)
    assert torch.equal(out.indices, table.view(-1))
    out.indices.fill_(99)
    for row, column in ((2, 100_000), (1, 50_000), (0, 17)):
        table[row, column] = -1
        with pytest.raises(ValueError, match=rf"^page_table\[{row}, {column}\] is -1"):
            page_list(batch, 1, out=out)
        table[row, column] = 0
    assert (out.indices == 99).all()


def test_a_compiled_function_calls_it_outside_the_graph():
    batch = example()
    doubled = torch.compile(lambda: 2 * page_list(batch, 4, window=6).kv_lens, backend="eager")
    assert doubled().tolist() == [12, 16, 0, 12]
    batch.seq_lens[0] = 3
    assert doubled().tolist() == [6, 16, 0, 12]


@on_builders("backend")
def test_a_refill_may_list_more_pages_or_fewer_requests(backend):
    batch = batch_on(example(), backend.device)
    first = page_list(batch, 4, window=1)
    guards = [Guarded(part.fill_(99)) for part in first]
    out = first._make(guard.view for guard in guards)
    assert page_list(batch, 4, out=out) is out
    assert out.indices.tolist() == [7, 2, 9, 4, 5, 1, 8, 3, 6] + [99] * 7
    page_list(batch_on(batch_of([1], [5], [[11, 12]]), backend.device), 4, out=out)
    assert as_lists(out) == [[0, 2, 2, 2, 2], [11, 12], [1, 0, 0, 0], [5, 0, 0, 0]]
    for guard in guards:
        guard.assert_intact()


def with_entry(value):
    table = example().page_table.long()
    table[3, 1] = value
    return replace(example(), page_table=table)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"batch": None}, TypeError, "batch is a NoneType"),
        ({"batch": replace(example(), page_table=None)}, ValueError, "page_table is None"),
        ({"batch": replace(example(), seq_lens=indices([14, 12, 0, 17]))}, ValueError, r"seq_lens\[3\] is 17"),
        ({"batch": replace(example(), seq_lens=indices([14, 12, -1, 6]))}, ValueError, r"seq_lens\[2\] is -1"),
        ({"batch": replace(example(), query_offsets=indices([0, 2, 1, 3, 4]))}, ValueError, r"query_offsets\[2\]"),
        ({"batch": with_entry(-1)}, ValueError, r"page_table\[3, 1\] is -1"),
        ({"batch": with_entry(2**31)}, ValueError, r"page_table\[3, 1\] is 2147483648"),
        ({"batch": example(first_key=indices([0] * 4))}, ValueError, "first_key"),
        ({"batch": example(sink_tokens=indices([0] * 4))}, ValueError, "sink_tokens"),
        ({"batch": example(spans=indices([[[0, 9]]] * 4)), "window": 6}, ValueError, "spans"),
        ({"page_size": 0}, ValueError, "page_size=0"),
        ({"page_size": 2**63}, ValueError, "page_size="),
        ({"page_size": 4.0}, TypeError, "page_size=4.0"),
        ({"window": 0}, ValueError, "window=0"),
        ({"window": -1}, ValueError, "window=-1"),
        ({"num_decodes": 5}, ValueError, "num_decodes=5"),
        ({"shared_prefix": 2}, ValueError, "shared_prefix=2"),
        ({"shared_prefix": 8}, ValueError, "shared_prefix=8 but request 3"),
        ({"shared_prefix": 4, "window": 6}, ValueError, "shared_prefix=4.*window=6"),
        ({"out": ()}, TypeError, "out is a tuple"),
    ],
)
def test_bad_input_writes_nothing(change, error, message):
    out = page_list(example(), 4)
    for part in out:
        part.fill_(99)
    with pytest.raises(error, match=f"^{message}"):
        page_list(**{"batch": example(), "page_size": 4, "out": out} | change)
    assert all((part == 99).all() for part in out)


@pytest.mark.parametrize(
    ("field", "make", "message"),
    [
        ("indices", lambda out, _: out.indices[:8], "has 8 elements"),
        ("indices", lambda out, _: out.indices.long(), "has dtype"),
        ("indices", lambda out, _: out.indices[None], "has shape"),
        ("indices", lambda out, _: out.indices[:1].expand(16), "has strides"),
        ("indices", lambda out, _: out.indices.to("meta"), "is on meta"),
        ("indices", lambda _, batch: batch.page_table.view(-1), "is written but shares memory with page_table"),
        ("indptr", lambda out, _: out.indptr[:4], "has shape"),
        ("last_page_len", lambda out, _: out.last_page_len[:3], "has shape"),
        ("kv_lens", lambda out, _: out.kv_lens[:3], "holds 3 requests"),
        ("kv_lens", lambda _, batch: batch.seq_lens, "is written but shares memory with seq_lens"),
        ("kv_lens", lambda out, _: out.indptr[1:], "is written but shares memory with out.indptr"),
    ],
)
def test_a_bad_out_is_left_as_it_was(field, make, message):
    batch = example()
    out = page_list(batch, 4)
    for part in out:
        part.fill_(99)
    with pytest.raises((TypeError, ValueError), match=f"^out.{field} {message}"):
        page_list(batch, 4, out=out._replace(**{field: make(out, batch)}))
    assert all((part == 99).all() for part in out)


def test_other_devices_and_tracers_are_refused():
    elsewhere = pf.Batch(**{name: value.to("meta") for name, value in vars(example()).items() if value is not None})
    with pytest.raises(ValueError, match=r"^no back end serves device meta"):
        page_list(elsewhere, 4)
    batch = example()
    with pytest.raises(ValueError, match=r"^page_list cannot run under make_fx"):
        make_fx(lambda: page_list(batch, 4).indptr)()
