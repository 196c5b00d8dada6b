"""Absorbed MLA: `Cache.latent` under `plan`, `attention` and `append`."""

import copy
import pickle

import pytest
import torch
from support import assert_same_bits, indices, make_case

import pagefold as pf

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize("kv_dtype", [None, E4M3])
@pytest.mark.parametrize("page_size", [16, None])
def test_each_kind_of_latent_cache(backend, kv_dtype, page_size):
    shape = {"heads": (5, 1), "dims": (48, 32), "kv_dtype": kv_dtype, "page_size": page_size}
    make_case([(1, 40), (3, 19)], backend.device, latent=True, **shape).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_append_writes_whole_latents(backend, dtype):
    kv = torch.zeros(3, 4, 48, device=backend.device).to(dtype)
    scale = 0.5 if dtype == E4M3 else None
    new = torch.randn(3, 1, 48, generator=torch.Generator().manual_seed(0)).bfloat16()
    pf.append(pf.Cache.latent(kv, 32, kv_scale=scale), new.to(backend.device), None, indices([9, -1, 2], kv.device))
    expected = torch.zeros(12, 48)
    expected[[9, 2]] = new[[0, 2], 0].float() / (scale or 1)
    assert_same_bits(kv.flatten(0, 1), expected.to(dtype))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_is_still_latent(clone):
    case = make_case([(2, 20)], dims=(48, 32), kv_dtype=E4M3 if clone is copy.deepcopy else None, latent=True)
    plan, expected = case.plan(), case.run()
    case.cache = clone(case.cache)
    assert case.cache.v.data_ptr() == case.cache.k.data_ptr()
    assert_same_bits(case.run(plan), expected)


@pytest.mark.parametrize("made_inside", [False, True])
def test_compiled(made_inside):
    case = make_case([(1, 20)], dims=(48, 32), latent=True)
    kv, plan, new = case.cache.k[:, :, 0], case.plan(), case.q[:, :1] + 1
    slots = case.batch.page_table[:, 1] * 16 + 3

    def layer(q):
        cache = pf.Cache.latent(kv, 32) if made_inside else case.cache
        pf.append(cache, new, None, slots)
        return pf.attention(q, cache, plan, return_lse=True, **case.options)

    result = torch.compile(layer, fullgraph=True, backend="aot_eager")(case.q)
    assert_same_bits(kv.flatten(0, 1)[slots], new[0])
    case.check(result)
