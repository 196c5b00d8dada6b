"""Packed caches: their bytes, and ordinary attention over them."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, decoded, indices, make_case
from support.sparse_cases import KEY_DIMS, LATENT_FORMATS, make_sparse, packed_pages, quantise

import pagefold as pf


def appended(format, values, slots, pages=3, page_size=5):
    raw = packed_pages(format, pages, page_size, values.device)
    pf.append(pf.Cache.packed(raw, format), values[:, None], None, indices(slots, values.device))
    return raw


def hard_values(dim, dtype):
    """Groups of every size, zeros, tops on and beside a power of two, and ties of both kinds of code."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(8, dim, generator=generator)
    values[:2] *= 2.0 ** torch.randint(-24, 13, (2, dim // 64), generator=generator).repeat_interleave(64, 1)
    values[2] = torch.tensor([0.0, -0.0]).repeat(dim // 2)
    values[3] *= 1e-3
    values[4, ::16], values[5, ::16] = 448.0, 450.0
    values[4, 1::16], values[4, 2::16], values[4, 3::16] = 17.0, -19.0, 3 * 2.0**-10
    values[6] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(dim // 8) * (-1) ** torch.arange(dim)
    return values.to(dtype)


@pytest.mark.parametrize("format", KEY_DIMS)
def test_append_writes_the_bytes_of_the_formulas_and_no_others(target, format):
    for dtype in [torch.bfloat16] if target.backend != "cpu" else [torch.bfloat16, torch.float16, torch.float32]:
        values, slots = hard_values(KEY_DIMS[format], dtype), [14, 0, 4, 5, 7, 9, 10, -1]
        expected = packed_pages(format, 3, 5)
        quantise(expected, format, values, torch.tensor(slots))
        assert_same_bits(appended(format, values.to(target.device), slots)._base, expected._base)


def test_the_worked_example_of_fp8_584(backend):
    pool = torch.full((3 * 37440,), 9, dtype=torch.uint8, device=backend.device)
    cache = pf.Cache.packed(pool.as_strided((3, 64, 584), (37440, 584, 1)), "fp8_584")
    k = torch.zeros(1, 1, 512, dtype=torch.bfloat16, device=backend.device)
    k[..., 0] = 3
    pf.append(cache, k, None, indices([133], backend.device))
    assert (pool != 9).nonzero()[:, 0].tolist() == [*range(77760, 77760 + 576), *range(111784, 111784 + 8)]
    assert pool[77760] == 0x7C and pool[111784:111792].tolist() == [120, *[105] * 6, 0]
    assert torch.equal(decoded(cache)[0][133], k[0].double())


@pytest.mark.parametrize(
    ("format", "data_at", "codes", "scales_at", "scales"),
    [
        ("fp8_528", 512, [0x7C] * 512, 3 * 512 + 16, [120] * 16),  # 384 / 128
        ("fp8_528_interleaved", 528, [0x7C] * 512, 528 + 512, [120] * 16),
        ("fp8_528_group128", 528, [0x7C] * 512, 528 + 512, [0, 0, 0, 0x3C] * 4),
        ("nvfp4_288", 256, [0x77] * 256, 3 * 256 + 32, [0x30] * 32),  # 6 / 2
        ("nvfp4_288_interleaved", 288, [0x77] * 256, 288 + 256, [0x30] * 32),
    ],
)
def test_formats_of_one_width_each_have_their_own_bytes(backend, format, data_at, codes, scales_at, scales):
    """The second of a page's three tokens is all 3."""
    raw = appended(format, torch.full((1, 512), 3.0, device=backend.device), [1], pages=1, page_size=3)
    expected = [255] * raw.numel()
    expected[data_at : data_at + len(codes)], expected[scales_at : scales_at + len(scales)] = codes, scales
    assert raw.flatten().tolist() == expected
    assert (decoded(pf.Cache.packed(raw, format))[0][1] == 3).all()


def test_nvfp4_352_has_its_rest_in_fp8_and_then_its_scales_transposed(backend):
    """The second group of 16 is all 3, the fifth all 6, and the rest all 2."""
    values = torch.zeros(1, 576, device=backend.device)
    values[0, 16:32], values[0, 64:80], values[0, 512:] = 3, 6, 2
    raw = appended("nvfp4_352", values, [0], pages=1, page_size=1)
    assert raw[0, 0, 256:].tolist() == [0x40] * 64 + [1, 0x38, *[1] * 6, 0x30, *[1] * 23]
    assert torch.equal(pf.read(pf.Cache.packed(raw, "nvfp4_352"), indices([0], backend.device))[0][0], values)


@pytest.mark.parametrize("format", ["fp8_528_interleaved", "fp8_528_group128", "nvfp4_288_interleaved"])
def test_tokens_that_hold_their_own_scales_may_lie_apart(backend, format):
    case = make_sparse([(format, 20)], backend.device, tokens=2, heads=4)
    (chosen,), new = case.selections, torch.randn(2, 1, 512, device=backend.device)
    raw = chosen.cache.k[:, :, 0]
    spread = pf.Cache.packed(torch.nn.functional.pad(raw, (0, 48), value=255)[..., :-48], format)
    for cache in (chosen.cache, spread):
        pf.append(cache, new, None, indices([17, 79], backend.device))
    assert_same_bits(spread.k, chosen.cache.k)
    case.check(case.run(replace(chosen, cache=spread)))


@pytest.mark.parametrize("bad", [8, -2, -5, 2**40])
def test_a_write_outside_the_cache_is_reported_and_the_others_are_made(unchecked, bad):
    raw, expected = packed_pages("fp8_584", 4, 4, unchecked.device), packed_pages("fp8_584", 4, 4)
    cache, k = pf.Cache.packed(raw[1:3], "fp8_584"), torch.ones(3, 1, 512, device=unchecked.device)
    good, slots = (torch.tensor([7, -1, last], device=unchecked.device) for last in (-1, bad))
    quantise(expected[1:3], "fp8_584", k[:, 0], good)
    pf.append(cache, k, None, slots)
    assert_same_bits(raw._base, expected._base)  # which waits for the kernel
    with pytest.raises(ValueError, match=r"slots\[2\] is outside the cache"):
        pf.append(cache, k, None, good)
    for _ in range(2):  # -1 is no fault
        pf.append(cache, k, None, good)
        assert_same_bits(raw._base, expected._base)


@pytest.mark.parametrize("format", KEY_DIMS)
def test_nan_stays_visible_and_spoils_no_other_group(backend, format):
    values = torch.ones(1, KEY_DIMS[format], dtype=torch.bfloat16, device=backend.device) * 3
    values[0, 3] = math.nan
    key = decoded(pf.Cache.packed(appended(format, values, [2]), format))[0][2, 0]
    assert not key[3].isfinite() and (key[32:] == 3).all()


@pytest.mark.parametrize("format", LATENT_FORMATS[1:])
def test_every_code_is_read(target, format):
    raw = packed_pages(format, 1, 1, target.device)
    codes, scale = torch.arange(256), 0x44 if format.startswith("nvfp4") else 125
    raw[:] = scale
    raw[0, 0, :256] = codes if format.startswith("nvfp4") else torch.where(codes % 128 == 127, 0, codes)
    if format == "fp8_528_group128":
        raw[0, 0, 512:].view(torch.float32).fill_(0.25)
    cache, q = pf.Cache.packed(raw, format), raw.new_zeros(1, 1, KEY_DIMS[format], dtype=torch.bfloat16)
    out = pf.sparse_attention(q, pf.Selection(cache, indices([[0]], target.device)), scale=1.0)
    assert torch.equal(out.double(), decoded(cache)[1])


@pytest.mark.parametrize("format", ["fp8_656", "fp8_528_group128"])
def test_any_float32_scale_is_read(backend, format):
    case = make_sparse([(format, 20)], backend.device, dtype=torch.float32, tokens=1)
    case.selections[0].cache.k[..., 512:528].view(torch.float32).mul_(1.37)
    case.check()


@pytest.mark.parametrize(
    ("format", "heads", "dtype"),
    [
        ("fp8_656", 16, torch.bfloat16),
        ("fp8_584", 3, torch.float32),
        ("fp8_528", 33, torch.float16),
        ("nvfp4_288", 8, torch.bfloat16),
        ("fp8_528_interleaved", 4, torch.bfloat16),
        ("fp8_528_group128", 4, torch.float16),
        ("nvfp4_288_interleaved", 4, torch.bfloat16),
        ("nvfp4_352", 4, torch.bfloat16),
    ],
)
def test_ordinary_attention_reads_a_packed_cache(backend, force_splits, format, heads, dtype):
    force_splits(2)
    dim, mask = KEY_DIMS[format], pf.Mask(window=100, sink_tokens=3)
    layout = {"heads": (heads, 1), "dims": (dim, min(dim, 512)), "latent": True, "page_size": 12}
    case = make_case([(1, 130), (2, 9)], backend.device, dtype=dtype, mask=mask, softcap=20.0, **layout)
    latents = case.cache.k.flatten(0, 2)
    slots, raw = latents[:, 0].isfinite().nonzero()[:, 0], packed_pages(format, *case.cache.k.shape[:2], backend.device)
    quantise(raw, format, latents[slots], slots)
    cache = pf.Cache.packed(raw, format)
    plan = pf.plan(case.q, cache, case.batch, mask)
    result = pf.attention(case.q, cache, plan, return_lse=True, **case.options)
    plain = replace(case, cache=pf.Cache.latent(decoded(cache)[0].view(*raw.shape[:2], dim).to(dtype), min(dim, 512)))
    plain.check(result)
    assert torch.equal(replace(case, cache=cache).exact()[0], plain.exact()[0])


def test_pages_beyond_32_bits(device):
    stride = 2**31 + 2**16
    pool = torch.empty(2 * stride + 4 * 584, dtype=torch.uint8, device=device)  # mostly never touched
    cache = pf.Cache.packed(pool.as_strided((3, 4, 584), (stride, 584, 1)), "fp8_584")
    k, slots = torch.tensor([1.0, 2.0, 6.0], device=pool.device), indices([1, 6, 11], pool.device)
    pf.append(cache, k[:, None, None].repeat(1, 1, 512), None, slots)
    out = pf.sparse_attention(k.new_zeros(3, 1, 512), pf.Selection(cache, slots[:, None]), scale=1.0)
    assert (out == k[:, None, None]).all()


def test_a_packed_cache_can_be_pickled_and_shown():
    cache = pf.Cache.packed(appended("fp8_528", torch.randn(1, 512), [3]), "fp8_528")
    copy = pickle.loads(pickle.dumps(cache))
    assert repr(copy) == "Cache.packed(raw=[3, 5, 528], format='fp8_528', device=cpu)"
    assert_same_bits(copy.k, cache.k)
