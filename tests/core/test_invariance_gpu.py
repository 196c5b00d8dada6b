"""`invariant=True` in the GPU back ends. Under the interpreter, segments are one block long and cases are few."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, indices, make_case, random_step
from support.invariance_cases import check_each_request_alone, chunk_of, invariant

import pagefold as pf
from pagefold._backends.hopper import variant

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
LATENT = {"latent": True, "dims": (576, 512), "page_size": 64}
MODELS = {
    "bf16_128": {"dtype": BF16, "heads": (8, 2), "dims": (128, 128)},
    "fp16_64": {"heads": (3, 1), "page_size": 7, "softcap": 30.0},
    "fp8_128": {"dtype": BF16, "kv_dtype": E4M3, "heads": (20, 1), "dims": (128, 128)},
    "ragged_192": {"heads": (2, 2), "dims": (192, 128), "page_size": None},
    "bf16_256": {"dtype": BF16, "heads": (2, 1), "dims": (256, 256)},
    "fp8_512": {"dtype": BF16, "kv_dtype": E4M3, "heads": (8, 1), "dims": (512, 512)},
    "fp16_96": {"heads": (2, 2), "dims": (96, 96)},
    "latent_16": {"dtype": BF16, "heads": (16, 1), **LATENT},
    "latent_128": {"heads": (128, 1), **LATENT},
    "latent_fp8": {"dtype": BF16, "kv_dtype": E4M3, "heads": (20, 1), **LATENT, "page_size": 5},
    "fp32_odd": {"dtype": torch.float32, "heads": (1, 1), "dims": (41, 73)},
}


pytestmark = pytest.mark.usefixtures("rows_round_alike")


@pytest.fixture
def segment(unchecked, monkeypatch):
    """The keys of the back end's shortest segment."""
    from pagefold._backends.triton import tuning

    if unchecked.interpreted:
        monkeypatch.setattr(tuning, "SEGMENT_KEYS", 64)
    return variant.SEGMENT_KEYS if unchecked.backend == "hopper" else tuning.SEGMENT_KEYS


@pytest.fixture(params=MODELS)
def model(request, unchecked):
    if unchecked.interpreted and request.param != "fp16_64":
        pytest.skip("the interpreter is slow")
    if unchecked.backend == "hopper" and request.param == "fp32_odd":
        pytest.skip("Triton serves it")
    return {"device": unchecked.device, **MODELS[request.param]}


def roughen(case):
    """Some rows then move their tops often, and a few have huge ones, beside rows that do neither."""
    factors = torch.tensor([1.0, 0.1, 1.0, 4.0, 1.0, 30.0, 1.0, 1.0, 0.0, 1.0, 8000.0], device=case.q.device)
    rows = torch.arange(case.q.shape[0] * case.q.shape[1], device=case.q.device).view(-1, case.q.shape[1], 1)
    case.q *= factors[rows % 53 % 11 * (rows % 53 < 11)]
    return case


@pytest.mark.parametrize("rule", ["causal", "window", "sinks-in-the-window", "sinks-apart"])
def test_prefill_chunks_and_decodes_agree(unchecked, model, segment, rule, force_splits):
    new = 30 if unchecked.interpreted else 150
    length = 2 * segment + new - 20  # the first tokens end in one segment, and the others in the next
    arguments = {
        "causal": {},
        "window": {"mask": pf.Mask(window=segment + 5), "sink_logits": torch.linspace(-1, 2, model["heads"][0])},
        "sinks-in-the-window": {"mask": pf.Mask(window=length - new - 10, sink_tokens=25), "first_key": [3]},
        "sinks-apart": {"mask": pf.Mask(window=40, sink_tokens=5)},
    }[rule]
    case = make_case([(new, length)], **model, **arguments)
    case.check(invariant(case))
    whole = invariant(roughen(case))
    assert whole[0].isfinite().all()
    cuts = [0, 1, 19, 20, new] if unchecked.interpreted else [0, 1, 3, 9, 10, 19, 20, 21, 22, 60, new - 1, new]
    for index, (first, end) in enumerate(itertools.pairwise(cuts)):
        force_splits([None, 1, 3][index % 3])
        result = invariant(chunk_of(case, first, end), max_query_len=[1, None, 512, None][index % 4])
        assert_same_bits(result, [part[first:end] for part in whole])


@pytest.mark.parametrize("sink_tokens", [0, 3])
def test_splits_change_nothing_where_segments_grow(unchecked, model, segment, sink_tokens, force_splits):
    if unchecked.interpreted and not sink_tokens:
        pytest.skip("the interpreter is slow")
    length = (37 if unchecked.interpreted else 67) * segment + 1
    mask = pf.Mask(window=length - 21 * segment, sink_tokens=sink_tokens) if sink_tokens else pf.Mask()
    case = make_case([(2, length)], mask=mask, **model)
    force_splits(1)
    alone = invariant(case)
    case.check(alone)
    for splits in [5] if unchecked.interpreted else [None, 2, 5, 11, 100, None]:
        force_splits(splits)
        assert_same_bits(invariant(case), alone)


def test_a_request_is_the_same_alone_and_on_other_pages(unchecked, model, segment):
    if model.get("page_size", 16) is None:
        pytest.skip("it has no pages")
    for seed in range(2 if unchecked.interpreted else 12):
        arguments, rng = random_step(seed, 20 if unchecked.interpreted else 150), random.Random(seed)
        longer = [(new, length + rng.choice([0, rng.randrange(3 * segment)])) for new, length in arguments["requests"]]
        check_each_request_alone(make_case(**model | arguments | {"requests": longer}))


def test_a_hint_beyond_the_tokens_may_leave_a_pass_without_tiles(unchecked, monkeypatch):
    """On sm_90, Triton has a pass of its own for long queries."""
    from pagefold._backends.triton import tuning

    if unchecked.interpreted:
        monkeypatch.setattr(tuning, "gpu_of", lambda _: tuning.Gpu(90, 2, 227 * 1024))
    case = make_case([(4, 40)], unchecked.device, heads=(8, 2), dims=(88, 88), page_size=11)
    hinted = invariant(case, max_query_len=512)
    case.check(hinted)
    assert_same_bits(hinted, invariant(case))


@pytest.mark.parametrize("name", ["bf16_128", "latent_16"])
class TestOnAGpu:
    def test_ordinary_plans_do_differ(self, gpu_backend, name):
        case = make_case([(150, 5000)], "cuda", **MODELS[name])
        assert not torch.equal(chunk_of(case, 149, 150).run()[0], case.run()[0][149:])

    def test_more_work_than_processors(self, gpu_backend, name):
        requests = [(1, 30000), (300, 4200), *((1, 1 + 37 * index) for index in range(140)), (70, 9000), (3, 3)]
        case = make_case(requests, "cuda", **MODELS[name])
        assert case.plan(invariant=True).explain().startswith(gpu_backend.backend)
        check_each_request_alone(case)

    def test_a_graph_gives_the_same_bits_as_a_prompt_goes_by(self, gpu_backend, name):
        case = make_case([(200, 4200)], "cuda", **MODELS[name])
        whole, step = invariant(case), replace(chunk_of(case, 0, 120), q=case.q[:120].clone())
        plan, graph = step.plan(invariant=True), torch.cuda.CUDAGraph()
        step.run(plan)
        with torch.cuda.graph(graph):
            result = step.run(step.plan(invariant=True, reuse=plan))
        for first, end in [(0, 1), (1, 121), (121, 124), (124, 199), (199, 200)]:
            step.q[: end - first] = case.q[first:end]
            step.batch.query_offsets.copy_(indices([0, end - first]))
            step.batch.seq_lens.fill_(4000 + end)
            graph.replay()
            assert_same_bits([part[: end - first] for part in result], [part[first:end] for part in whole])

    def test_a_layer_with_alibi_which_hopper_leaves_to_triton(self, gpu_backend, name):
        slopes = torch.linspace(0.0001, 0.002, MODELS[name]["heads"][0])
        case = make_case([(100, 4150)], "cuda", alibi_slopes=slopes, **MODELS[name])
        whole = invariant(case)
        case.check(whole)
        for first, end in [(0, 1), (1, 70), (99, 100)]:
            assert_same_bits(invariant(chunk_of(case, first, end)), [part[first:end] for part in whole])
