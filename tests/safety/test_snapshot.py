"""A plan owns its step, and serves any threads, streams and graphs at once."""

import copy
import io
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, make_case

import pagefold as pf
from pagefold._backends import scratch, spans

STEP = [(3, 70), (1, 33)]
DELAY_CYCLES = 10**8


def swapped(case):
    """The same step but for the requests' keys."""
    batch = replace(case.batch, seq_lens=case.batch.seq_lens.flip(0), page_table=case.batch.page_table.flip(0))
    return replace(case, batch=batch)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_nothing_done_to_the_batch_changes_the_answer(backend, index_dtype):
    case = make_case(STEP, backend.device, index_dtype=index_dtype, mask=pf.Mask(window=20, sink_tokens=2))
    given = pf.Batch(*(tensor.clone() for tensor in list(vars(case.batch).values())[:3]))
    plan = replace(case, batch=given).plan()
    expected = case.run(plan)
    case.check(expected)
    for change in (lambda each: each.copy_(each.flip(0)), lambda each: each.untyped_storage().resize_(0)):
        for tensor in (given.page_table, given.seq_lens):
            change(tensor)
        assert_same_bits(case.run(plan), expected)
    case.check(pf.sparse_attention(case.q, (case.cache, plan), scale=1 / 8, return_lse=True))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_goes_its_own_way(backend, duplicate):
    case = make_case(STEP, backend.device, poison=0.0)
    original = case.plan()
    twin, other = duplicate(original), swapped(case)
    other.plan(reuse=original)
    case.check(case.run(twin))
    case.plan(reuse=twin)
    other.check(other.run(original))


@pytest.mark.parametrize("save", [pickle.dumps, lambda plan: torch.save(plan, io.BytesIO())])
def test_a_pickle_is_refused(save):
    with pytest.raises(TypeError, match="cannot be pickled: pickle its Batch"):
        save(make_case(STEP).plan())


@pytest.mark.parametrize("own_streams", [False, True])
def test_a_refill_beside_other_threads_gives_one_step_or_the_other(device, own_streams):
    if own_streams and device == "cpu":
        pytest.skip("the CPU has no streams")
    case = make_case([(300 if device == "cuda" else 20, 900), (1, 40)] * 2, device, poison=0.0)
    steps, done = (case, swapped(case)), threading.Event()
    plan = case.plan()
    answers = [step.run(step.plan(reuse=plan))[0] for step in steps]
    assert not torch.equal(*answers)

    def refill():
        while not done.is_set():
            random.choice(steps).plan(reuse=plan)

    def attend(_):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            outs = [case.run(plan)[0] for _ in range(40)]
            return all(torch.equal(out, answers[0]) or torch.equal(out, answers[1]) for out in outs)

    with ThreadPoolExecutor(3) as threads:
        refilling = threads.submit(refill)
        try:
            assert all(threads.map(attend, range(2)))
        finally:
            done.set()
        refilling.result()


@pytest.mark.parametrize("seed", range(3))
def test_more_spans_than_a_token_tries(backend, seed):
    """In any order, nested, overlapping and empty."""
    rng, count = random.Random(seed), spans.MOST_SCANNED + 1 + 20 * seed
    starts = [[rng.randrange(900) for _ in range(count)] for _ in range(2)]
    own = [[(start, start + rng.choice([0, 0, 1, 3, 9, 9, 70])) for start in row] for row in starts]
    mask = pf.Mask(window=2, span_reach=[(None, None), (5, 30), (40, 0)][seed])
    case = make_case([(60, 300), (2, 800)], backend.device, heads=(1, 1), spans=own, mask=mask)
    case.check()


def long_decodes(**options):
    """Both have their keys split, so that their programs meet in scratch memory."""
    case = make_case([(1, 16384)] * 2, "cuda", **options)
    return case, replace(case, q=-case.q)


@pytest.mark.usefixtures("gpu_backend")
class TestStreams:
    @pytest.mark.parametrize("invariant", [False, True])
    @pytest.mark.parametrize("model", [{}, {"heads": (16, 1), "dims": (576, 512), "latent": True}])
    def test_one_plan_on_two_streams(self, model, invariant):
        layers = long_decodes(**model)
        plan, streams = layers[0].plan(invariant=invariant), [torch.cuda.Stream() for _ in layers]
        expected, results = [layer.run(plan) for layer in layers], []
        torch.cuda.synchronize()
        for call in range(100):
            with torch.cuda.stream(streams[call % 2]):
                torch.cuda._sleep(DELAY_CYCLES if call < 2 else 0)  # so that both queues are full when they start
                results.append(layers[call % 2].run(plan))
        torch.cuda.synchronize()
        for call, result in enumerate(results):
            assert_same_bits(result, expected[call % 2])

    @pytest.mark.parametrize("sets_left", [True, False])
    def test_one_plan_in_two_graphs_that_replay_at_once(self, monkeypatch, sets_left):
        layers = long_decodes()
        plan, graphs = layers[0].plan(), [torch.cuda.CUDAGraph() for _ in layers]
        expected, results = [layer.run(plan) for layer in layers], []
        if not sets_left:
            monkeypatch.setattr(scratch, "_SETS", 0)
        for graph, layer in zip(graphs, layers, strict=True):
            with torch.cuda.graph(graph):
                results.append([layer.run(plan) for _ in range(30)])
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(DELAY_CYCLES // 10)
                graph.replay()
        torch.cuda.synchronize()
        for own, alone in zip(results, expected, strict=True):
            for result in own:
                assert_same_bits(result, alone)

    def test_streams_take_turns_unasked(self):
        case = make_case(STEP, "cuda", poison=0.0)
        other, side = swapped(case), torch.cuda.Stream()
        plan = other.plan()
        case.run(plan), torch.cuda._sleep(1), torch.cuda.synchronize()

        torch.cuda._sleep(DELAY_CYCLES)
        case.plan(reuse=plan)  # is late for the first call
        with torch.cuda.stream(side):
            first = case.run(plan)
            torch.cuda._sleep(DELAY_CYCLES)
            second = case.run(plan)
        other.plan(reuse=plan)  # is early for the second
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY_CYCLES)
            third = other.run(plan)
        del plan
        litter = [case.plan() for _ in range(3)]  # would take its memory before the third
        torch.cuda.synchronize()
        case.check(first), case.check(second), other.check(third)
        del litter
