"""Hopper's special ways to read codes: widened ahead of a long prefill, and in rows that are not aligned."""

import itertools
from dataclasses import replace

import pytest
import torch
from backends.test_hopper import MODELS, assert_same_bits_on_a_crowded_gpu, hopper_plan, needs_hopper, queued_jobs
from support.cases import assert_same_bits, indices, make_case, pending_fault, random_step
from support.codings import PER_TOKEN, stored_in, vllm_rows
from support.invariance_cases import chunk_of, invariant
from support.sharding import shard_of

import pagefold as pf

pytestmark = [pytest.mark.gpu, needs_hopper]

LONG = [(1500, 2100), (1, 90), (40, 300), (1400, 1700)]
RULES = {
    "window": {"mask": pf.Mask(window=600)},
    "sink-tokens": {"mask": pf.Mask(window=600, sink_tokens=4)},
    "chunk": {"mask": pf.Mask(chunk=700)},
    "both-ways": {"mask": pf.Mask(causal=False)},
    "span-that-reaches-further-back": {"mask": pf.Mask(window=500), "spans": [[(0, 0)]] * 3 + [[(900, 1650)]]},
    "first-key": {"first_key": [77, 0, 0, 500]},
    "padding": {"padding": 700},
}


def widening_plan(case):
    plan = hopper_plan(case)
    assert queued_jobs(plan, "widening") > 0
    return plan


class TestWideningAhead:
    @pytest.fixture(autouse=True)
    def whole_tiles(self, force_splits):
        """Forced splits also widen steps that are too small to gain."""
        force_splits(1)

    @pytest.mark.parametrize("model", [name for name, model in MODELS.items() if "kv_dtype" in model])
    def test_each_format(self, model):
        case = make_case(LONG, "cuda", **MODELS[model])
        case.check(case.run(widening_plan(case)))

    @pytest.mark.parametrize("rule", RULES)
    @pytest.mark.parametrize("model", ["int8", "nvfp4"])
    def test_each_rule(self, model, rule):
        case = make_case(LONG, "cuda", **MODELS[model], **RULES[rule])
        case.check(case.run(hopper_plan(case) if rule == "sink-tokens" else widening_plan(case)))

    def test_a_shard(self):
        case = shard_of(make_case(LONG, "cuda", **MODELS["nvfp4"]), 1, 2)
        case.check(case.run(widening_plan(case)))

    def test_keys_beyond_the_room_are_widened_in_place(self):
        case = make_case([(200, 5000), (200, 9000)], "cuda", **MODELS["nvfp4"])
        plan = widening_plan(case)
        assert queued_jobs(plan, "widening") * 512 < 8 * 14000
        case.check(case.run(plan))

    def test_it_changes_no_bit_of_an_invariant_plan(self):
        case = make_case([(600, 2700)], "cuda", **MODELS["int8"])
        assert queued_jobs(case.plan(invariant=True), "widening") > 0
        whole = invariant(case)
        for first, end in ((0, 1), (100, 150), (590, 600)):
            assert_same_bits(invariant(chunk_of(case, first, end)), [part[first:end] for part in whole])

    def test_beside_a_kernel_that_holds_processors(self):
        assert_same_bits_on_a_crowded_gpu(make_case(LONG, "cuda", **MODELS["nvfp4"]))

    def test_a_graph_follows_refills_and_reads_the_cache_anew(self):
        first = make_case([(500, 1500)] * 3, "cuda", poison=1.0, **MODELS["int8"])
        plan = widening_plan(first)
        first.run(plan)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = first.run(plan)
        for counts in ([1, 2, 1], [1, 900, 400], [30, 30, 30], [500, 500, 500]):
            offsets = indices([0, *itertools.accumulate(counts)], "cuda")
            case = replace(first, batch=replace(first.batch, query_offsets=offsets))
            case.plan(reuse=plan)
            assert (queued_jobs(plan, "widening") > 0) == (max(counts) > 30)
            case.cache.v.copy_(case.cache.v.flip(-1))
            graph.replay()
            case.check(result)

    def test_a_request_past_a_ragged_cache_spoils_no_other(self):
        case = make_case([(1400, 1400), (1400, 1400)], "cuda", **MODELS["208-48-e4m3-ragged"])
        good, _ = case.run(widening_plan(case))
        bad = replace(case, batch=replace(case.batch, seq_lens=indices([1400, 5000], "cuda")))
        out = pf.attention(case.q, case.cache, widening_plan(bad))
        assert out[1400:].isnan().all() and torch.equal(out[:1400], good[:1400]) and pending_fault()


def check_steps_in(allocate, force_splits, **model):
    """Random steps and a long one, each copied to the cache that `allocate(pages, page_size, kv_heads)` gives."""
    steps = [random_step(seed, longest=400) for seed in range(5)] + [{"requests": LONG}]
    for step, splits in zip(steps, itertools.cycle([None, 2]), strict=False):
        force_splits(splits)
        case = make_case(device="cuda", **model, **step)
        cache = allocate(*case.cache.k.shape[:3])
        for target, source in zip(stored_in(cache), stored_in(case.cache), strict=True):
            target.copy_(source)
        case = replace(case, cache=cache)
        plan = hopper_plan(case)
        case.check(case.run(plan))
        assert plan.explain().startswith("hopper: "), plan.explain()


@pytest.mark.parametrize("dims", [(96, 96), (32, 224), (160, 32)])
def test_nvfp4_heads_whose_scales_are_no_whole_words(dims, force_splits):
    def allocate(*places):
        return pf.Cache.zeros((*places, dims[0]), "nvfp4", v_dim=dims[1], device="cuda")

    check_steps_in(allocate, force_splits, dims=dims, kv_dtype="nvfp4")


@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize(
    ("format", "heads", "dim", "page_size"),
    [
        ("int8_per_token", (32, 8), 128, 16),
        ("fp8_per_token", (3, 3), 64, 48),
        ("fp8_per_token", (12, 1), 208, 32),
        ("int8_per_token", (8, 2), 512, 16),
    ],
)
def test_vllms_rows_match_the_reference(format, heads, dim, page_size, head_major, force_splits):
    def allocate(*places):
        pool = torch.empty((*places, 2 * dim + 8), dtype=torch.uint8, device="cuda").transpose(1, 2)
        return vllm_rows(pool.contiguous() if head_major else pool, PER_TOKEN[format][0])

    model = {"heads": heads, "dims": (dim, dim), "dtype": torch.float16 if dim == 64 else torch.bfloat16}
    check_steps_in(allocate, force_splits, **model, kv_dtype=format, page_size=page_size)
