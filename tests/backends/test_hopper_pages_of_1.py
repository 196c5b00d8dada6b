"""Pages of 1 on Hopper: boxes of consecutive slots among scattered keys, and keys that are gathered ahead."""

import random
from dataclasses import replace

import pytest
import torch
from backends.test_hopper import BF16, E4M3, hopper_plan, needs_hopper, queued_jobs
from support.cases import assert_same_bits, make_case, pending_fault, random_step

import pagefold as pf

pytestmark = [pytest.mark.gpu, needs_hopper]

LATENT = {"dims": (576, 512), "latent": True}
MODELS = {
    "128": {"heads": (8, 2), "dims": (128, 128)},
    "192-e4m3": {"heads": (8, 2), "dims": (192, 128), "kv_dtype": E4M3},
    "bf16+int8": {"dims": (80, 48), "kv_dtype": (BF16, "int8_per_token")},
    "nvfp4": {"dims": (64, 64), "kv_dtype": "nvfp4"},
    "512": {"heads": (8, 1), "dims": (512, 512)},
    "latent": LATENT | {"heads": (16, 1)},
    "latent-128": LATENT | {"heads": (128, 1)},
    "latent-128-e4m3": LATENT | {"heads": (128, 1), "kv_dtype": E4M3},
}


def case_of(model, **arguments):
    return make_case(device="cuda", dtype=BF16, page_size=1, **MODELS[model] | arguments)


@pytest.mark.parametrize("model", MODELS)
def test_random_batches(model, force_splits):
    for seed in range(16):
        rng = random.Random(seed)
        force_splits(rng.choice([None, None, 1, 3]))
        case = case_of(model, consecutive=rng.choice([10, 40, 10**6]), **random_step(seed, rng.choice([80, 700])))
        case.check(case.run(hopper_plan(case)))


@pytest.mark.parametrize("model", ["128", "bf16+int8", "512"])
def test_gathering_ahead_changes_no_bit(model, force_splits):
    force_splits(1)
    requests = [(1, 300), (700, 2100), (9, 500)]
    scattered, consecutive = (case_of(model, requests=requests, consecutive=each) for each in (2, 10**6))
    plan = hopper_plan(scattered)
    assert queued_jobs(plan, "widening") > 0 and "by TMA where slots are consecutive" in plan.explain()
    scattered.check(result := scattered.run(plan))
    if "kv_dtype" not in MODELS[model]:  # whose keys are sized by their slots, and are widened wherever they lie
        assert queued_jobs(hopper_plan(consecutive), "widening") == 0
        assert_same_bits(consecutive.run(), result)


@pytest.mark.parametrize("model", ["128", "latent"])
@pytest.mark.parametrize("bits", [31, 32])
def test_slots_beyond_32_bit_offsets(model, bits):
    case = case_of(model, requests=[(1, 900), (70, 600)], consecutive=40)
    shift = 2**bits // case.cache.k[0].nbytes - 500
    pool = case.q.new_empty((shift + len(case.cache.k), *case.cache.k.shape[1:]))
    pool[shift:] = case.cache.k
    near, far = (
        pf.Cache.latent(k[:, :, 0], 512) if model == "latent" else pf.Cache(k, k) for k in (case.cache.k, pool)
    )
    moved = replace(case, cache=far, batch=replace(case.batch, page_table=case.batch.page_table + shift))
    assert_same_bits(moved.run(hopper_plan(moved)), replace(case, cache=near).run())


@pytest.mark.parametrize("model", ["128", "latent-128"])
def test_an_invariant_plan_has_the_same_bits_wherever_keys_lie(model, force_splits):
    requests, results = [(1, 2300), (700, 2100), (3, 500)], []
    for consecutive, splits in ((2, 1), (2, None), (40, 3), (10**6, None)):
        force_splits(splits)
        case = case_of(model, requests=requests, consecutive=consecutive)
        results.append(case.run(case.plan(invariant=True)))
        assert_same_bits(results[-1], results[0])
    case.check(results[0])


@pytest.mark.parametrize("model", ["128", "latent-128"])
@pytest.mark.parametrize("first", [-1, 90])
def test_consecutive_slots_that_leave_the_cache(model, first):
    case = case_of(model, requests=[(1, 64), (1, 32)], consecutive=10**6)
    expected, _ = case.run()
    case.batch.page_table[1, :32] = torch.arange(first, first + 32)
    out, _ = case.run()
    assert pending_fault().startswith("page_table") and out[1].isnan().all()
    assert_same_bits(out[0], expected[0])
