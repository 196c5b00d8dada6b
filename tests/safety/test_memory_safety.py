"""Memory that must not be read, rows that must be written, and indices that point where they should not."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.cases import assert_probe, assert_same_bits, indices, make_case

import pagefold as pf


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_unseen_slots_do_not_reach_the_result(target, poison):
    result = make_case([(1, 13)], target.device, probe=True, poison=poison).run()
    assert_probe(result, [6], [13])
    assert_same_bits(result, make_case([(1, 13)], target.device, probe=True, poison=0.0).run())


@pytest.mark.parametrize("kv_dtype", [torch.float16, torch.float8_e4m3fn])
def test_slots_before_the_window_do_not_reach_the_result(target, kv_dtype):
    options = {"mask": pf.Mask(window=10, sink_tokens=3), "first_key": [1, 0], "kv_dtype": kv_dtype}
    poisoned, zeroed = (make_case([(20, 90), (1, 70)], target.device, poison=p, **options) for p in (math.nan, 0.0))
    assert_same_bits(poisoned.run(), zeroed.run())


@pytest.mark.parametrize("splits", [1, 4])
def test_empty_rows_are_written_whatever_scratch_held(target, force_splits, splits):
    force_splits(splits)
    case = make_case([(1, 5), (1, 17), (1, 33), (1, 0)], target.device, probe=True, padding=2)
    # A run on NaN keys and values leaves NaN in whatever scratch the back end keeps.
    full = replace(case.batch, seq_lens=torch.full_like(case.batch.seq_lens, 33))
    full = replace(full, page_table=torch.zeros_like(full.page_table))
    nan = pf.Cache(torch.full_like(case.cache.k, math.nan), torch.full_like(case.cache.v, math.nan))
    plan = pf.plan(case.q, nan, full)
    pf.attention(case.q, nan, plan)
    assert_probe(case.run(case.plan(reuse=plan)), [2, 8, 16, 0, 0, 0], [5, 17, 33, 0, 0, 0])


@pytest.mark.parametrize("splits", [1, 3])
def test_a_request_is_untouched_by_nan_in_its_batch_mates(backend, force_splits, splits):
    force_splits(splits)
    case = make_case([(3, 21), (2, 40), (1, 9)], backend.device)
    plan = case.plan()
    clean = case.run(plan)
    for request, tokens, pages in ((0, slice(0, 3), 2), (2, slice(5, 6), 1)):
        case.q[tokens] = math.nan
        for side in (case.cache.k, case.cache.v):
            side[case.batch.page_table[request, :pages]] = math.nan
    assert_same_bits([part[3:5] for part in case.run(plan)], [part[3:5] for part in clean])


def test_attention_writes_to_none_of_its_inputs(backend):
    case = make_case([(20, 40), (1, 100)], backend.device, sink_logits=torch.ones(8))
    batch = case.batch
    inputs = [case.q, case.cache.k, case.cache.v, batch.query_offsets, batch.seq_lens, batch.page_table]
    inputs.append(case.options["sink_logits"])
    before = [tensor.clone() for tensor in inputs]
    case.run()
    assert_same_bits(inputs, before)


@pytest.mark.parametrize("page", [0, 131_072, 262_144])
def test_offsets_past_32_bits(device, page):
    """The pool is 4 GiB a side, of which a CPU touches, and so commits, one page."""
    q, k, v = torch.randn(3, 16, 8, 128, generator=torch.Generator().manual_seed(page)).half().to(device)

    def serve(pages, used):
        cache = pf.Cache(*(torch.empty(pages, 16, 8, 128, dtype=torch.float8_e4m3fn, device=device) for _ in "kv"))
        pf.append(cache, k, v, indices([16 * used + offset for offset in range(16)], device))
        batch = pf.Batch(indices([0, 15, 16], device), indices([15, 16], device), indices([[used]] * 2, device))
        return pf.attention(q, cache, pf.plan(q, cache, batch)), cache.k[used], cache.v[used]

    assert_same_bits(serve(262_145, page), serve(1, 0))


def test_threads_with_a_plan_each_do_not_disturb_one_another(device):
    cases = [make_case([(1, 900 + 100 * seed), (30, 60)], device, seed=seed) for seed in range(4)]
    alone = [case.run() for case in cases]
    with ThreadPoolExecutor(len(cases)) as pool:
        together = list(pool.map(lambda case: [case.run() for _ in range(20)], cases))
    for results, expected in zip(together, alone, strict=True):
        for result in results:
            assert_same_bits(result, expected)
