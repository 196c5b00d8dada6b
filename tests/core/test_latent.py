"""Absorbed MLA: `Cache.latent` under `plan`, `attention` and `append`."""

import copy
import math
import pickle
from dataclasses import replace

import pytest
import torch
from support.cases import Guarded, assert_probe, assert_same_bits, check_later_pairs, indices, make_case, parts_of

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


@pytest.mark.parametrize("dims", [(576, 512), (512, 512)], ids=str)
def test_q_in_two_parts_gives_the_bits_of_the_whole(backend, dims):
    case = deepseek([(1, 20), (2, 9)], backend.device, dims=dims, page_size=16)
    plan = case.plan()
    expected, (latent, rope) = case.run(plan), parts_of(case.q, 512)
    unaligned = rope.new_empty(rope.numel() + 1)[1:].view(rope.shape).copy_(rope)
    pairs = [(latent, each) for each in (rope, rope.contiguous(), unaligned, rope.mT.contiguous().mT)]
    for pair in (*pairs, case.q.split([512, dims[0] - 512], 2)):
        out = torch.full_like(expected[0], math.nan)
        assert_same_bits(pf.attention(pair, case.cache, plan, out=out, return_lse=True, **case.options), expected)
        assert plan.explain().startswith(backend.backend)
    assert_same_bits(case.run(plan), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_later_pair_is_read_and_checked_like_the_first(device, compiled):
    case = deepseek([(1, 20), (2, 9)], device)
    plan, out = case.plan(), torch.empty_like(case.q[..., :512])

    def attend(latent, rope):
        return pf.attention((latent, rope), case.cache, plan, out=out, return_lse=True, **case.options)

    check_later_pairs(case, attend, compiled)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda a, b, out: (a,), TypeError, r"q is a tuple of \(Tensor\)"),
        (lambda a, b, out: (a, None), TypeError, r"q is a tuple of \(Tensor, NoneType\)"),
        (lambda a, b, out: (None, b), TypeError, r"q\[0\] is a NoneType"),
        (lambda a, b, out: (a, 1.0), TypeError, r"q\[1\] is a float"),
        (lambda a, b, out: (b, a), ValueError, r"q\[0\] has shape \[2, 8, 16\]: pass \[2, 8, 32\]"),
        (lambda a, b, out: (a, b[:1]), ValueError, r"q\[1\] has shape \[1, 8, 16\]: pass \[2, 8, 16\]"),
        (lambda a, b, out: (a, b.half()), TypeError, r"q\[1\] has dtype torch.float16"),
        (lambda a, b, out: (a, b.to("meta")), ValueError, r"q\[1\] is on meta"),
        (lambda a, b, out: (a, b.to_sparse()), TypeError, r"q\[1\] is torch.sparse_coo"),
        (lambda a, b, out: (a, b.requires_grad_()), ValueError, r"q\[1\] has requires_grad"),
        (lambda a, b, out: (a, out[..., 16:]), ValueError, r"out .* shares memory with q\[1\]"),
        (lambda a, b, out: a, ValueError, "q has head size 32"),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_bad_pair_is_refused_after_a_good_one(spoil, error, message, sparse):
    case = make_case([(2, 5)], dims=(48, 32), dtype=torch.float32, latent=True)
    plan, pair, out = case.plan(), parts_of(case.q, 32), torch.empty(2, 8, 32)
    attend, keys = (pf.sparse_attention, [(case.cache, plan)]) if sparse else (pf.attention, [case.cache, plan])
    attend(pair, *keys, out=out, scale=1.0)
    with pytest.raises(error, match=f"^{message}"):
        attend(spoil(*pair, out), *keys, out=out, scale=1.0)


def test_a_remembered_sparse_call_finds_its_out_in_the_second_part():
    case = make_case([(2, 5)], dims=(48, 32), dtype=torch.float32, latent=True)
    keys, (out, other) = (case.cache, case.plan()), torch.zeros(2, 2, 8, 32)
    pf.sparse_attention((case.q[..., :32], other[..., 16:]), keys, out=out, scale=1.0)
    with pytest.raises(ValueError, match=r"shares memory with q\[1\]"):
        pf.sparse_attention((case.q[..., :32], out[..., 16:]), keys, out=out, scale=1.0)


def test_only_a_latent_cache_takes_a_pair():
    case = make_case([(2, 5)], dims=(48, 32))
    with pytest.raises(ValueError, match=r"^q is a pair but the cache is not latent"):
        pf.attention(parts_of(case.q, 32), case.cache, case.plan())
    with pytest.raises(ValueError, match=r"^q is a pair but the cache is not latent"):
        pf.sparse_attention(parts_of(case.q, 32), (case.cache, case.plan()), scale=1.0)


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
