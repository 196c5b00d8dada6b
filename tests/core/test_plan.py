"""What a plan copies, borrows, keeps and tolerates."""

from dataclasses import replace

import pytest
import torch
from support.cases import assert_probe, assert_same_bits, indices, make_case

import pagefold as pf

STEP = [(6, 50), (1, 33), (1, 5)]


def test_one_plan_serves_every_layer_of_its_geometry(backend, force_splits):
    force_splits(3)
    case = make_case(STEP, backend.device)
    plan = case.plan()
    for layer in (
        case,
        replace(case, q=-case.q, cache=pf.Cache(case.cache.v, case.cache.k), options={"scale": 0.3}),
        replace(case, cache=pf.Cache(*(torch.cat([side, side]) for side in (case.cache.k, case.cache.v)))),
    ):
        layer.check(layer.run(plan))


def test_meta_tensors_are_enough_to_plan(backend):
    case = make_case(STEP, backend.device)
    meta = pf.Cache(case.cache.k[:0].to("meta"), case.cache.v[:0].to("meta"))
    assert_same_bits(case.run(pf.plan(case.q.to("meta"), meta, case.batch)), case.run())


def test_q_may_have_fewer_rows_than_were_planned(backend):
    case = make_case(STEP, backend.device, padding=70)
    plan = case.plan()
    for rows in (8, 11):
        shorter = replace(case, q=case.q[:rows])
        shorter.check(shorter.run(plan))


def test_lengths_are_copied(backend):
    extras = {"spans": [[(0, 0)], [(0, 0)]], "first_key": [0, 2], "tree": [0b1, 0b10, 0b1]}
    case = make_case([(2, 5), (1, 9)], backend.device, probe=True, **extras)
    plan = case.plan()
    for name in ("query_offsets", "seq_lens", *extras):
        getattr(case.batch, name).fill_(1)
    assert_probe(case.run(plan), [1.5, 1.75, 5], [4, 4, 7])


@pytest.mark.parametrize("max_query_len", [None, 0, 1, 2**40])
@pytest.mark.parametrize("max_seq_len", [0, 2**40])
def test_a_wrong_hint_costs_only_time(backend, max_query_len, max_seq_len):
    case = make_case([(20, 90), (1, 33)], backend.device)
    case.check(case.run(case.plan(max_query_len=max_query_len, max_seq_len=max_seq_len)))


@pytest.mark.parametrize("max_query_len", [None, 1])
def test_reuse_follows_every_change_within_its_capacity(backend, max_query_len):
    """Each step has a table of its own, and leaves nothing behind for the next."""
    first = make_case([(1, 100)] * 4, backend.device, padding=20)
    plan = first.plan(max_query_len=max_query_len)
    kernel = plan.explain()
    for step in (
        {"requests": STEP},
        {"requests": [(24, 24)], "index_dtype": torch.int64},
        {"requests": [(3, 20), (1, 9)], "tree": [0b1, 0b11, 0b101, 0b1]},
        {"requests": [(3, 20), (1, 9)], "padding": 20},
        {"requests": [(9, 20)], "spans": [[(12, 18)]], "first_key": [4]},
        {"requests": [(9, 20)], "mask": pf.Mask(window=3, sink_tokens=2)},
        {"requests": [(4, 60), (5, 40)], "mask": pf.Mask(window=3), "causal": [0, 1], "sink_tokens": [18, 0]},
        {"requests": [], "padding": 3},
        {"requests": [(1, 100)] * 4},
    ):
        case = make_case(device=backend.device, **step)
        assert case.plan(reuse=plan, max_query_len=24) is plan
        case.check(case.run(plan))
    assert plan.explain() == kernel


@pytest.mark.parametrize(
    ("requests", "named"),
    [([(9, 50)], "tokens=8"), ([(1, 5)] * 4, "requests=3"), ([(1, 200)], "table_width=6")],
)
def test_a_step_beyond_the_capacity_is_refused_and_the_plan_survives(backend, requests, named):
    case = make_case(STEP, backend.device)
    plan = case.plan()
    with pytest.raises(ValueError, match=f"^reuse has a capacity of {named}"):
        make_case(requests, backend.device).plan(reuse=plan)
    case.check(case.run(plan))


def test_a_refill_with_bad_lengths_leaves_the_plan_intact(backend, monkeypatch):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    case, other = make_case(STEP, backend.device), make_case([(1, 9), (2, 9), (1, 9)], backend.device)
    plan = case.plan()
    other.batch.seq_lens[2] = -1
    with pytest.raises(ValueError, match=r"^seq_lens"):
        other.plan(reuse=plan)
    case.check(case.run(plan))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"heads": (4, 2)}, "heads=8, not 4"),
        ({"heads": (8, 4)}, "kv_heads=2, not 4"),
        ({"dims": (32, 64)}, "key_dim=64, not 32"),
        ({"dims": (64, 32)}, "value_dim=64, not 32"),
        ({"dtype": torch.bfloat16}, "q_dtype=torch.float16, not torch.bfloat16"),
        ({"kv_dtype": torch.float8_e5m2}, "format=float16, not float8_e5m2"),
        ({"page_size": 32}, "page_size=16, not 32"),
        ({"page_size": None}, "page_size=16, not None"),
    ],
)
def test_another_geometry_is_refused(device, change, named):
    plan, other = make_case(STEP, device).plan(), make_case(STEP, device, **change)
    with pytest.raises(ValueError, match=f"^plan .*{named}"):
        other.run(plan)
    with pytest.raises(ValueError, match=f"^reuse .*{named}"):
        other.plan(reuse=plan)


@pytest.mark.parametrize("page_size", [16, None])
@pytest.mark.parametrize(("requests", "padding"), [([], 0), ([], 3), ([(0, 9), (0, 0)], 0), ([(2, 0)], 0)], ids=str)
def test_batches_with_nothing_to_do(backend, requests, padding, page_size):
    case = make_case(requests, backend.device, padding=padding, page_size=page_size)
    out, lse = case.run()
    assert (out.shape, lse.shape) == (case.q.shape, case.q.shape[:2])
    assert_probe((out, lse), [0] * len(out), [0] * len(out))


def test_a_cache_without_pages_and_a_table_without_columns(backend):
    case = make_case([(2, 0)], backend.device)
    cache, table = pf.Cache(case.cache.k[:0], case.cache.v[:0]), indices([[]], backend.device)
    assert_probe(replace(case, cache=cache, batch=replace(case.batch, page_table=table)).run(), [0, 0], [0, 0])


def test_requests_without_new_tokens_between_others(backend):
    case = make_case([(0, 9), (1, 5), (0, 0), (0, 40), (2, 17), (0, 3)], backend.device, probe=True)
    assert_probe(case.run(), [2, 7.5, 8], [5, 16, 17])


def test_explain_names_the_kernel_and_why_the_others_declined(target):
    chosen, _, *others = make_case(STEP, target.device).plan().explain().splitlines()
    reasons = dict(line.split(" declined: ") for line in others)
    assert chosen.startswith(f"cpu: {target.isa}," if target.isa else f"{target.backend}: ")
    assert reasons.keys() == {"cpu", "hopper", "triton"} - {target.backend}
    assert target.backend in reasons["hopper" if target.backend == "cpu" else "cpu"]


def test_a_plan_crosses_the_border_of_inference_mode(backend):
    case = make_case(STEP, backend.device)
    with torch.inference_mode():
        plan = case.plan()
        inside = case.run(plan)
    assert_same_bits(case.run(case.plan(reuse=plan)), inside)


def test_fp8_arithmetic_changes_nothing_without_an_fp8_cache_and_is_never_inherited(target):
    case = make_case([(20, 50)], target.device)
    plan = case.plan(fp8_arithmetic=True)
    assert_same_bits(case.run(plan), case.run())
    with pytest.raises(ValueError, match=r"^fp8_arithmetic=False but reuse was made with True"):
        case.plan(reuse=plan)
    with pytest.raises(TypeError, match=r"^fp8_arithmetic"):
        case.plan(fp8_arithmetic=1)
