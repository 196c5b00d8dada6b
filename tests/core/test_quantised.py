"""Attention over caches with scales for each token or block, and with K and V in different formats."""

import math
import random
from dataclasses import replace

import pytest
import torch
from support.cases import Case, Guarded, assert_same_bits, indices, make_case, random_step, random_tree
from support.codings import E4M3, E5M2, label, mapped, quantised_cache, stored_in, vllm_pool
from support.invariance_cases import check_each_request_alone, chunk_of, invariant
from support.sharding import shard_of
from support.sparse_cases import make_sparse

import pagefold as pf

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

# A GPU kernel is compiled for each model, so many steps share a few of them.
MODELS = {
    "int8-bf16": {"kv_dtype": "int8_per_token", "dtype": BF16, "dims": (128, 128)},
    "int8-fp16": {"kv_dtype": "int8_per_token", "heads": (3, 1), "dims": (72, 37), "page_size": 7, "softcap": 3.0},
    "fp8-fp16": {"kv_dtype": "fp8_per_token", "page_size": 64, "alibi_slopes": torch.linspace(0, 0.2, 8)},
    "e5m2-fp32": {"kv_dtype": "fp8_e5m2_per_token", "dtype": FP32, "dims": (17, 33), "page_size": None},
    "nvfp4-bf16": {"kv_dtype": "nvfp4", "dtype": BF16, "dims": (128, 128), "sink_logits": torch.linspace(-2, 2, 8)},
    "nvfp4-fp16": {"kv_dtype": "nvfp4", "heads": (2, 2), "dims": (176, 48), "page_size": None, "scale": -0.1},
    "fp8+nvfp4": {"kv_dtype": ("fp8_per_token", "nvfp4"), "dtype": BF16, "page_size": 5},
    "e4m3+nvfp4": {"kv_dtype": (E4M3, "nvfp4"), "dtype": FP32, "dims": (24, 16), "softcap": 20.0},
    "bf16+int8": {"kv_dtype": (BF16, "int8_per_token"), "dtype": BF16, "dims": (40, 64)},
    "nvfp4+fp16": {"kv_dtype": ("nvfp4", FP16), "dims": (32, 24)},
    "int8+e5m2": {"kv_dtype": ("int8_per_token", E5M2), "dtype": BF16},
}


@pytest.mark.parametrize("model", MODELS)
def test_random_steps_match_the_reference(target, model, force_splits):
    base = 1000 * list(MODELS).index(model)
    for seed in range(base, base + (2 if target.interpreted else 6 if target.isa else 30)):
        force_splits(random.Random(seed).choice([None, 1, 2, 5]))
        step = random_step(seed, longest=80 if target.interpreted else 400)
        try:
            make_case(device=target.device, **MODELS[model], **step).check()
        except AssertionError as error:
            error.add_note(f"seed {seed}: {step}")
            raise


@pytest.mark.parametrize("format", ["int8_per_token", "nvfp4"])
def test_drafts_under_a_window_with_sinks_read_no_unseen_scale(target, format):
    tree, mask = [*random_tree(random.Random(0), 9), 1], pf.Mask(window=20, sink_tokens=3)
    case = make_case([(9, 150), (1, 33)], target.device, kv_dtype=format, mask=mask, tree=tree, first_key=[1, 0])
    assert all(scales.float().isnan().any() for scales in stored_in(case.cache)[1::2])
    replace(case, cache=mapped(case.cache, lambda tensor: Guarded(tensor).view)).check()


@pytest.mark.parametrize("format", ["fp8_per_token", "nvfp4"])
def test_the_widest_heads(target, format):
    make_case([(2, 40)], target.device, heads=(2, 1), dims=(576, 512), dtype=BF16, kv_dtype=format).check()


@pytest.mark.parametrize("format", ["int8_per_token", "fp8_per_token", "nvfp4"])
def test_requests_that_share_a_prefix_in_vllms_pages(target, format):
    device, generator = target.device, torch.Generator().manual_seed(0)
    pool, cut = vllm_pool(format, 5, 16, 2, 128, device)
    slots = torch.cat([torch.arange(48, 80), torch.arange(5), torch.arange(16, 19)]).to(device)
    pf.append(cut(pool), *torch.randn(2, 40, 2, 128, generator=generator).to(device, BF16), slots)
    batch = pf.Batch(*(indices(each, device) for each in ([0, 1, 4], [37, 35], [[3, 4, 0], [3, 4, 1]])))
    Case(torch.randn(4, 8, 128, generator=generator).to(device, BF16), cut(pool), batch, pf.Mask()).check()


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("format", ["int8_per_token", "fp8_e5m2_per_token"])
def test_tiny_and_huge_values_keep_their_precision_side_by_side(target, format, dtype):
    """Early rows see only the tiny ones. A weight times its scale lies outside float16 at both ends."""
    generator, device = torch.Generator().manual_seed(0), target.device
    k, v, q = torch.randn(3, 24, 1, 16, generator=generator)
    v *= torch.tensor([2e-4, 1.0, 1e4]).repeat_interleave(8)[:, None, None]
    batch = pf.Batch(indices([0, 24], device), indices([24], device))
    Case(q.to(device, dtype), quantised_cache(k, v, format, device), batch, pf.Mask()).check()


def test_a_key_of_nan_spoils_only_the_rows_that_see_it(target):
    case = make_case([(6, 6), (1, 9)], target.device, kv_dtype="int8_per_token", page_size=None)
    before = case.run()
    case.cache.k_scale[4, 1] = math.nan
    out, _ = case.run()
    spoilt = torch.zeros_like(out, dtype=torch.bool)
    spoilt[4:6, 4:] = True
    assert torch.equal(out.isnan(), spoilt) and torch.equal(out[~spoilt], before[0][~spoilt])


@pytest.mark.parametrize("model", ["int8-fp16", "fp8+nvfp4"])
def test_invariant_plans(target, model, rows_round_alike):
    check_each_request_alone(make_case([(3, 140), (1, 20)], target.device, **MODELS[model]))
    case = make_case([(20, 75)], target.device, **MODELS[model])
    whole = invariant(case)
    for first, end in ((0, 1), (1, 11), (19, 20)):
        assert_same_bits(invariant(chunk_of(case, first, end)), [part[first:end] for part in whole])


def test_shards_merge_to_the_whole(target):
    case = make_case([(2, 70)], target.device, **MODELS["fp8+nvfp4"])
    outs, lses = zip(*(shard_of(case, rank, 2).run() for rank in range(2)), strict=True)
    case.check(pf.merge(outs, lses), roundings=3)


@pytest.mark.parametrize(
    "formats", [("int8_per_token", "nvfp4"), ((E4M3, "nvfp4"), ("nvfp4", "fp8_per_token"), None)], ids=["two", "three"]
)
def test_sparse_attention(target, formats):
    kinds = [(format, 40) for format in formats]
    make_sparse(kinds, target.device, heads=4, kv_heads=2, dims=(48, 32), dtype=FP16).check()


@pytest.mark.parametrize("format", ["int8_per_token", "nvfp4"])
def test_calls_of_one_layout_read_their_own_scales(target, format):
    cases = [make_case([(1, 20)], target.device, kv_dtype=format, seed=seed) for seed in (0, 1)]
    for case in cases:
        case.check()
    for scales in stored_in(case.cache)[1::2]:
        scales.copy_(scales.float() * 2)
    case.check()


def test_one_dtype_with_two_kinds_of_scale_shares_no_plan_and_no_checked_call(target):
    case = make_case([(1, 20)], target.device, kv_dtype="fp8_per_token")
    plain = replace(case, cache=pf.Cache(case.cache.k, case.cache.v))
    for each, other in ((case, plain), (plain, case)):
        each.check()
        with pytest.raises(ValueError, match=r"^plan was made for .* \(format=\w+, not \w+\)"):
            each.run(other.plan())


@pytest.mark.parametrize("format", ["int8_per_token", (E4M3, "nvfp4")], ids=label)
def test_warm_up_leaves_the_cache_alone(target, format):
    case = make_case([(1, 20)], target.device, heads=(1, 1), dims=(16, 16), kv_dtype=format)
    before = [tensor.clone() for tensor in stored_in(case.cache)]
    pf.warm_up(case.q, case.cache, case.batch)
    assert_same_bits(stored_in(case.cache), before)
