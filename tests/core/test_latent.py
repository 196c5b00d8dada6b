"""Absorbed MLA: `Cache.latent` under `plan`, `attention` and `append`."""

import copy
import math
import pickle
from dataclasses import replace

import pytest
import torch
from support.cases import Guarded, assert_probe, assert_same_bits, indices, make_case

import pagefold as pf

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def deepseek(requests, device, heads=16, **arguments):
    shape = {"heads": (heads, 1), "dims": (576, 512), "dtype": torch.bfloat16, "page_size": 64}
    return make_case(requests, device, latent=True, **shape | arguments)


@pytest.mark.parametrize("heads", [1, 5, 16, 40, 128])
def test_any_count_of_heads_and_of_new_tokens(target, heads):
    deepseek([(1, 130), (3, 65), (1, 0)], target.device, heads, padding=1).check()


@pytest.mark.parametrize("page_size", [1, 16, 61, 256, None])
def test_any_page_size(backend, page_size, force_splits):
    force_splits(3)
    deepseek([(2, 300), (1, 17)], backend.device, page_size=page_size).check()


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [
        (torch.float32, None),
        (torch.float16, None),
        (torch.bfloat16, E4M3),
        (torch.float16, E5M2),
        (torch.float32, E4M3),
    ],
    ids=str,
)
def test_each_format(backend, dtype, kv_dtype, heads):
    deepseek([(1, 70), (2, 33)], backend.device, heads, dtype=dtype, kv_dtype=kv_dtype).check()


@pytest.mark.parametrize("dims", [(1, 1), (48, 32), (288, 256), (320, 256), (512, 512), (576, 8), (576, 200)], ids=str)
def test_other_widths(backend, dims):
    deepseek([(1, 70), (2, 33)], backend.device, 6, dims=dims).check()


def test_latents_cut_from_a_wider_pool(backend):
    case = deepseek([(1, 70), (2, 33)], backend.device)
    replace(case, cache=pf.Cache.latent(Guarded(case.cache.k[:, :, 0]).view, 512)).check()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("heads", "page_size"), [(16, 16), (16, 64), (128, 64)])
def test_unseen_slots_do_not_reach_the_result(target, poison, heads, page_size):
    options = {"heads": heads, "page_size": page_size, "probe": True}
    result = deepseek([(1, 13)], target.device, poison=poison, **options).run()
    assert_probe(result, [6], [13])
    assert_same_bits(result, deepseek([(1, 13)], target.device, poison=0.0, **options).run())


def test_a_wide_table_costs_no_scratch_and_overflows_nothing(device):
    case = deepseek([(1, 2)] * 130, device, 128, probe=True)
    table = case.batch.page_table.new_full((130, 160 * 1024 // 64), -1)
    table[:, 0] = case.batch.page_table[:, 0]
    wide = replace(case, batch=replace(case.batch, page_table=table))
    plans = case.plan(), wide.plan(max_seq_len=160 * 1024)
    assert_probe(wide.run(plans[1]), [0.5] * 130, [2] * 130)
    narrow_bytes, wide_bytes = (sum(buffer.nbytes for buffer in plan._schedule.buffers) for plan in plans)
    assert wide_bytes == narrow_bytes < 2**27


def test_a_latent_cache_needs_a_scale_and_a_plan_of_its_own():
    case = make_case([(1, 5)], dims=(48, 32), latent=True)
    plan = case.plan()
    case.run(plan)
    with pytest.raises(ValueError, match=r"^scale=None with a latent cache"):
        pf.attention(case.q, case.cache, plan)
    with pytest.raises(ValueError, match=r"^scale=None with a latent cache"):
        pf.reference.attention(case.q, case.cache, case.batch)
    with pytest.raises(ValueError, match=r"^plan .*latent=True, not False"):
        pf.attention(case.q, pf.Cache(case.cache.k, case.cache.v), plan, **case.options)


def test_a_scale_in_a_tensor_is_read_at_each_call():
    case = make_case([(1, 5)], dims=(48, 32), kv_dtype=E4M3, latent=True)
    case.run()
    case.cache.k_scale.fill_(3.0)
    replace(case, cache=pf.Cache.latent(case.cache.k[:, :, 0], 32, kv_scale=3.0)).check(case.run())
    case.cache.k_scale.fill_(0.0)
    with pytest.raises(ValueError, match=r"^kv_scale\[0\] is 0"):
        case.run()


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_append_writes_whole_latents(backend, dtype):
    kv = torch.zeros(3, 4, 48, device=backend.device).to(dtype)
    scale = 0.5 if dtype == E4M3 else None
    new = torch.randn(3, 1, 48, generator=torch.Generator().manual_seed(0)).bfloat16()
    pf.append(pf.Cache.latent(kv, 32, kv_scale=scale), new.to(backend.device), None, indices([9, -1, 2], kv.device))
    expected = torch.zeros(12, 48)
    expected[[9, 2]] = new[[0, 2], 0].float() / (scale or 1)
    assert_same_bits(kv.flatten(0, 1), expected.to(dtype))


def test_append_moves_latents_within_the_cache(backend):
    kv = torch.arange(4.0, device=backend.device)[:, None].repeat(1, 48)
    cache = pf.Cache.latent(kv, 32)
    pf.append(cache, cache.k[:3], None, indices([1, 2, 3], kv.device))
    assert kv.tolist() == [[value] * 48 for value in (0, 0, 1, 2)]


# Plain pickling of FP8 tensors fails in torch.
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_is_still_latent(clone):
    case = make_case([(2, 20)], dims=(48, 32), kv_dtype=E4M3 if clone is copy.deepcopy else None, latent=True)
    plan, expected = case.plan(), case.run()
    case.cache = clone(case.cache)
    assert case.cache.v.data_ptr() == case.cache.k.data_ptr()
    assert_same_bits(case.run(plan), expected)


@pytest.mark.parametrize("made_inside", [False, True])
def test_compiled(device, made_inside):
    case = make_case([(1, 20)], device, dims=(48, 32), latent=True)
    kv, plan, new = case.cache.k[:, :, 0], case.plan(), case.q[:, :1] + 1
    slots = case.batch.page_table[:, 1] * 16 + 3

    def layer(q):
        cache = pf.Cache.latent(kv, 32) if made_inside else case.cache
        pf.append(cache, new, None, slots)
        return pf.attention(q, cache, plan, return_lse=True, **case.options)

    result = torch.compile(layer, fullgraph=True)(case.q)
    assert_same_bits(kv.flatten(0, 1)[slots], new[0])
    case.check(result)
