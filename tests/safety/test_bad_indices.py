"""Bad index values where nothing checks them on the host: a later call raises, and the request's rows are NaN."""

import math
from dataclasses import replace

import pytest
import torch
from support.cases import Guarded, assert_probe, assert_same_bits, indices, make_case, pending_fault

import pagefold as pf

E4M3 = torch.float8_e4m3fn
DENSE, LATENT = {}, {"heads": (16, 1), "dims": (576, 512), "latent": True, "scale": 1.0}


def three_requests(device, **options):
    """Each fills both columns of the table, and a row of padding follows."""
    case = make_case([(2, 32)] * 3, device, probe=True, padding=1, **options)
    table = case.batch.page_table
    return case if table is None else replace(case, batch=replace(case.batch, page_table=table[:, :2]))


def attend(q, cache, plan, **options):
    return pf.attention(q, cache, plan, return_lse=True, **options)


def attend_sparse(q, cache, plan, **options):
    return pf.sparse_attention(q, (cache, plan), return_lse=True, **{"scale": 1.0} | options)


def run_spoilt(case, call=attend, invariant=False, **changes):
    """With every tensor between guards, after `name=(index, value)` in the batch. Returns the planner's fault too."""
    batch = {name: Guarded(value) for name, value in vars(case.batch).items() if value is not None}
    for name, (index, value) in changes.items():
        batch[name].view[index] = value
    q, out = Guarded(case.q), Guarded(case.q.new_zeros(*case.q.shape[:2], case.cache.v.shape[-1]))
    step = pf.Batch(**{name: tensor.view for name, tensor in batch.items()})
    plan = pf.plan(q.view, case.cache, step, invariant=invariant)
    planned = pending_fault()
    result = call(q.view, case.cache, plan, out=out.view, **case.options)
    for tensor in (q, out, *batch.values()):
        tensor.assert_intact()
    return result, planned


def assert_only_nan(result, request):
    """Of `three_requests`."""
    good = [row for row in range(7) if row // 2 != request]
    assert all(part[2 * request : 2 * request + 2].isnan().all() for part in result)
    assert_probe([part[good] for part in result], [15, 15.5, 15, 15.5, 0], [31, 32, 31, 32, 0])


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("seq_lens", 1, 33),
        ("seq_lens", 1, 2**32 + 5),
        ("seq_lens", 1, -5),
        ("page_table", (1, 1), 8),  # the first page past the pool
        ("page_table", (1, 0), -1),
        ("page_table", (1, 1), 2**31 - 1),
        ("page_table", (1, 1), 2**32 + 1),
        ("first_key", 1, -40),
        ("sink_tokens", 1, -(2**32)),
        ("spans", (1, 0, 0), -(2**31)),
        ("spans", (1, 0, 0), 9),
        ("tree", 3, 0b01),
        ("tree", 2, 0b101),
        ("tree", 2, 0),
    ],
)
def test_a_bad_value_is_named_and_spoils_its_request_alone(unchecked, force_splits, name, index, value):
    force_splits(1 + value % 2)
    extras = {"first_key": [0] * 3, "spans": [[(4, 8)]] * 3, "tree": [0b1, 0b11] * 3, "sink_tokens": [0] * 3}
    case = three_requests(unchecked.device, index_dtype=torch.int64, **extras)
    result, planned = run_spoilt(case, **{name: (index, value)})
    assert_only_nan(result, 1)
    for message in [pending_fault()] + [planned] * (name != "page_table"):  # a plan does not know the cache's size
        assert message.startswith(f"{name}[1]" if name != "tree" else "tree is bad for request 1")


@pytest.mark.parametrize("model", [DENSE, LATENT], ids=["dense", "latent"])
@pytest.mark.parametrize(("call", "invariant"), [(attend, False), (attend, True), (attend_sparse, False)])
def test_every_kernel_judges_its_plan(unchecked, model, call, invariant):
    if unchecked.interpreted and model:
        model = model | {"dims": (24, 16)}
    case = three_requests(unchecked.device, **model)
    for name, change in (("page_table", ((2, 1), 8)), ("seq_lens", (2, 33))):
        assert_only_nan(run_spoilt(case, call, invariant, **{name: change})[0], 2)
        assert pending_fault().startswith(f"{name}[2]")

    ragged = three_requests(unchecked.device, page_size=None, **model)
    for seq_len in 200, 2**30 - 64:  # the interpreter would take days over that many keys
        assert_only_nan(run_spoilt(ragged, call, invariant, seq_lens=(2, seq_len))[0], 2)
        assert pending_fault().startswith("seq_lens[2] takes the keys past the ragged cache's end")

    out, lse = call(case.q[:3], case.cache, case.plan(invariant=invariant), **case.options)
    assert_probe((out[:2], lse[:2]), [15, 15.5], [31, 32])
    assert out[2].isnan().all() and pending_fault().startswith("q lacks rows")


@pytest.mark.parametrize(("index", "value"), [(2, 1), (1, -3), (1, 2**31 - 1), (0, 1), (3, 0)])
def test_offsets_that_fall_spoil_every_row(unchecked, index, value):
    result, planned = run_spoilt(three_requests(unchecked.device), query_offsets=(index, value))
    assert all(part.isnan().all() for part in result)
    assert planned.startswith("query_offsets") and pending_fault().startswith("query_offsets")


def test_offsets_past_the_tokens_spoil_the_last_request(unchecked):
    (out, lse), planned = run_spoilt(three_requests(unchecked.device), query_offsets=(3, 9))
    assert_probe((out[:4], lse[:4]), [15, 15.5] * 2, [31, 32] * 2)
    assert out[4:].isnan().all() and planned.startswith("query_offsets") and pending_fault()


def test_pages_are_judged_against_each_layers_cache(unchecked):
    case = three_requests(unchecked.device)
    plan, last = case.plan(), case.batch.page_table.max(1).values
    smaller = pf.Cache(case.cache.k[: last.max()], case.cache.v[: last.max()])
    assert_only_nan(replace(case, cache=smaller).run(plan), int(last.argmax()))
    assert pending_fault().startswith("page_table")
    case.check(case.run(plan))


@pytest.mark.parametrize("scale", [0.0, -1.0, math.inf, math.nan])
def test_a_bad_fp8_scale(unchecked, scale):
    case = make_case([(1, 20), (9, 9)], unchecked.device, dims=(128, 128), kv_dtype=E4M3)
    plan, new = case.plan(), case.q.new_zeros(1, 2, 128)
    case.cache.k_scale[1] = scale
    for call in (attend, attend_sparse):
        assert call(case.q, case.cache, plan)[0][:, 4:].isnan().all()
        assert pending_fault().startswith("k_scale[1]")
    pf.append(case.cache, new, new, indices([0], unchecked.device))
    assert pending_fault().startswith("k_scale[1]")


@pytest.mark.parametrize("slot", [64, -2, -16, 2**31 - 1, 2**32 + 3])
def test_a_bad_slot_is_named_and_writes_nothing(unchecked, slot):
    zeros = torch.zeros(4, 16, 2, 64, dtype=torch.float16, device=unchecked.device)
    k, v, new = Guarded(zeros), Guarded(zeros), zeros.new_ones(4, 2, 64)
    pf.append(pf.Cache(k.view, v.view), new, new, torch.tensor([0, slot, 63, -1], device=unchecked.device))
    assert pending_fault().startswith("slots[1]")
    zeros[0, 0] = zeros[3, 15] = 1
    for side in (k, v):
        side.assert_intact()
        assert_same_bits(side.view, zeros)


@pytest.mark.parametrize("splits", [None, 1, 3])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_a_bad_selection_spoils_its_token_alone(unchecked, force_splits, splits, index_dtype):
    force_splits(splits)
    dim, repeats = (16, 1) if unchecked.interpreted else (512, 100)  # many jobs for each of a GPU's processors
    values = torch.arange(8.0, device=unchecked.device).view(2, 4, 1).repeat(1, 1, dim).half()
    cache, info = pf.Cache.latent(Guarded(values).view, dim), torch.iinfo(index_dtype)
    bad = [8, -2, info.min, info.max, 9 if index_dtype == torch.int32 else 2**32 - 1]

    def run(rows, lens):
        rows, lens = (torch.tensor(each * repeats, dtype=index_dtype, device=values.device) for each in (rows, lens))
        selections = pf.Selection(cache, rows[:, :0]), pf.Selection(cache, rows, lens)
        return pf.sparse_attention(values.new_zeros(len(rows), 2, dim), *selections, scale=1.0, return_lse=True)

    for name, rows, lens in (
        ("slots", [row for slot in bad for row in ([3, slot, 5, 0], [3, -1, 5, slot])], [3] * 10),
        ("lens", [[3, -1, 5, 0]] * 6, [5, 3, -1, 3, info.max, 3]),
    ):
        out, lse = run(rows, lens)
        assert pending_fault().startswith(f"selections[1].{name}[")
        assert out[::2].isnan().all() and lse[::2].isnan().all()
        assert_probe((out[1::2], lse[1::2]), [4] * (len(out) // 2), [2] * (len(out) // 2))


def test_any_later_call_raises_once_and_writes_nothing(unchecked):
    case = three_requests(unchecked.device)
    plan, new, out = case.plan(), case.q.new_ones(1, 2, 64), torch.zeros_like(case.q)
    part, lse = case.run(plan)
    slots = indices([0, 10**6], unchecked.device)
    for call in (
        case.plan,
        lambda: pf.attention(case.q, case.cache, plan, out=out),
        lambda: pf.sparse_attention(case.q, (case.cache, plan), scale=1.0, out=out),
        lambda: pf.merge([part, part], [lse, lse], out=out),
        lambda: pf.append(pf.Cache(out[:, :2], out[:, 2:4]), new, new, slots[:1]),
    ):
        pf.append(case.cache, new, new, slots[1:])
        out.any().item()  # waits for the kernel
        with pytest.raises(ValueError, match=r"^slots\[0\] is outside the cache: .*PAGEFOLD_CHECK=1"):
            call()
        assert not out.any() and pending_fault() is None


def test_a_bad_request_among_many(unchecked):
    count = 40 if unchecked.interpreted else 5000
    case = make_case([(1, 3)] * 2, unchecked.device, heads=(1, 1), probe=True)
    table = case.batch.page_table[:1].repeat(count, 1)
    table[count - 3, 0] = 99
    offsets = torch.arange(count + 1, device=table.device)
    case = replace(case, q=case.q[:1].repeat(count, 1, 1), batch=pf.Batch(offsets, offsets[1:] * 0 + 3, table))
    out, _ = case.run()
    assert pending_fault().startswith(f"page_table[{count - 3}]")
    assert out.isnan().all(2)[:, 0].nonzero().tolist() == [[count - 3]] and out.nansum() == (count - 1) * 64


def test_a_replayed_graph_is_loud(gpu_backend):
    case = three_requests("cuda")
    plan, graph = case.plan(), torch.cuda.CUDAGraph()
    case.run(plan)
    with torch.cuda.graph(graph):
        result = case.run(case.plan(reuse=plan))
    for tensor, name in ((case.batch.page_table[1], "page_table"), (case.batch.seq_lens[1:], "seq_lens")):
        good = tensor[0].item()
        tensor[0] = 1000
        graph.replay()
        assert_only_nan(result, 1)
        assert pending_fault().startswith(f"{name}[1]")
        tensor[0] = good
        graph.replay()
        case.check(result)


def test_one_word_late_in_an_ordinary_request_is_bad(unchecked):
    case = make_case([(1, 5), (140, 140)], unchecked.device, heads=(1, 1), dims=(16, 16), tree=[1] + [0] * 140)
    case.batch.tree[139] = 1 << 10  # its own bit, if the count wrapped
    case.plan()
    assert pending_fault().startswith("tree is bad for request 1")
    pf.indices.positions(case.batch, tokens=141)
    assert pending_fault().startswith("tree is bad for request 1")
