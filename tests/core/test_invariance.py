"""With `invariant=True` a token's bits depend on its own request alone."""

import math
import platform
import random

import pytest
import torch
from support.cases import assert_same_bits, make_case, random_step
from support.invariance_cases import check_each_request_alone, chunk_of, invariant

import pagefold as pf

SEGMENT = 768  # where csrc/cuts.h cuts
GEOMETRIES = {
    "bf16": {"dtype": torch.bfloat16, "heads": (8, 2), "dims": (128, 128)},
    "fp32": {"dtype": torch.float32, "heads": (3, 1), "dims": (40, 72), "page_size": 7},
    "fp16": {"dtype": torch.float16, "heads": (2, 2), "dims": (9, 33), "page_size": None},
    "fp8": {"dtype": torch.bfloat16, "kv_dtype": torch.float8_e4m3fn, "heads": (10, 2), "dims": (80, 64)},
    "latent": {"dtype": torch.bfloat16, "latent": True, "heads": (6, 1), "dims": (576, 512)},
    "latent-fp32": {"dtype": torch.float32, "latent": True, "heads": (8, 1), "dims": (72, 40)},
}
RULES = {
    "causal": {},
    "window": {"mask": pf.Mask(window=SEGMENT + 50), "softcap": 3.0},
    "sinks-in-the-same-block": {"mask": pf.Mask(window=2 * SEGMENT + 10, sink_tokens=5)},
    "sinks-apart": {"mask": pf.Mask(window=100, sink_tokens=40), "alibi": True},
    "chunks": {"mask": pf.Mask(chunk=2 * SEGMENT + 20), "first_key": [3], "sinks": True},
}


@pytest.fixture
def isa(target):
    if target.backend != "cpu":
        pytest.skip("the GPU back ends have tests of their own")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_prefill_chunks_and_decodes_agree(isa, geometry, rule):
    arguments = {**GEOMETRIES[geometry], **RULES[rule]}
    per_head = torch.linspace(0.001, 0.02, arguments["heads"][0])
    for flag, name in (("alibi", "alibi_slopes"), ("sinks", "sink_logits")):
        if arguments.pop(flag, False):
            arguments[name] = per_head
    case = make_case([(70, 2 * SEGMENT + 60)], **arguments)
    whole = invariant(case)
    case.check(whole)
    for first, end in [(0, 1), (1, 3), (3, 9), (9, 10), (10, 11), (11, 31), (31, 32), (32, 69), (69, 70)]:
        assert_same_bits(invariant(chunk_of(case, first, end)), [part[first:end] for part in whole])


def test_ordinary_plans_do_differ():
    case = make_case([(70, 2 * SEGMENT + 60)], dtype=torch.float32)
    assert not torch.equal(chunk_of(case, 69, 70).run()[0], case.run()[0][69:])


@pytest.mark.parametrize("geometry", ["bf16", "latent"])
@pytest.mark.parametrize("query_len", [1, 40])
def test_threads_and_splits_change_nothing(isa, geometry, query_len, set_threads, force_splits):
    case = make_case([(query_len, 7 * SEGMENT + 1)], first_key=[SEGMENT - 1], **GEOMETRIES[geometry])
    set_threads(1)
    alone = invariant(case)
    case.check(alone)
    for threads, splits in [(2, None), (5, None), (1, 2), (3, 3), (2, 100)]:
        set_threads(threads)
        force_splits(splits)
        assert_same_bits(invariant(case), alone)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 kernels set how subnormal numbers are taken")
def test_a_thread_that_flushes_subnormal_numbers_gets_the_same_bits(isa, set_threads):
    case = make_case([(1, 50), (20, 50)], dtype=torch.float32)
    case.cache.v.abs_().mul_(4 * torch.finfo(torch.float32).tiny)
    set_threads(1)
    usual = invariant(case)
    assert usual[0].any()
    assert torch.set_flush_denormal(True)
    try:
        flushing = invariant(case)
        assert torch.tensor(1e-39).mul(1e9) == 0, "the caller's setting is gone"
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(flushing, usual)


@pytest.mark.parametrize("seed", range(12))
def test_a_request_is_the_same_alone_and_on_other_pages(isa, seed):
    rng = random.Random(seed)
    geometry = {**rng.choice(list(GEOMETRIES.values())), "page_size": 16}
    case = make_case(**random_step(seed, longest=rng.choice([150, 900])), **geometry)
    check_each_request_alone(case)


def test_errors_do_not_grow_with_the_length(isa):
    case = make_case([(1, 40 * SEGMENT), (20, 40 * SEGMENT)], dtype=torch.float32, heads=(1, 1), dims=(16, 16))
    case.q.zero_()
    case.cache.v.fill_(math.pi)
    case.check(invariant(case))


def test_reuse_keeps_the_choice():
    case = make_case([(1, 5)])
    plan = case.plan(invariant=True)
    assert "invariant" in case.plan(invariant=True, reuse=plan).explain().splitlines()[0]
    with pytest.raises(ValueError, match="invariant=False but reuse was made with True"):
        case.plan(reuse=plan)
    with pytest.raises(ValueError, match="invariant=True but reuse was made with False"):
        case.plan(invariant=True, reuse=case.plan())
    with pytest.raises(TypeError, match="invariant"):
        case.plan(invariant="yes")


def test_sparse_attention_refuses_an_invariant_plan():
    case = make_case([(1, 5)])
    with pytest.raises(ValueError, match=r"selections\[0\] has invariant=True"):
        pf.sparse_attention(case.q, (case.cache, case.plan(invariant=True)), scale=1.0)
