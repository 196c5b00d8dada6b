"""The bytes of the quantised formats: what `append` writes, and what `read` and the reference make of them."""

import copy
import io
import math

import pytest
import torch
from support.cases import Guarded, as_bytes, assert_same_bits, indices, pending_fault
from support.codings import (
    E4M3,
    E5M2,
    NAMED,
    PER_TOKEN,
    Side,
    cache_of,
    encode,
    label,
    mapped,
    pair_of,
    quantised_cache,
    sides_of,
    stored_in,
    vllm_pool,
)
from support.sparse_cases import KEY_DIMS, make_cache

import pagefold as pf
from pagefold import reference

BF16 = torch.bfloat16
MIXED = [("fp8_per_token", "nvfp4"), (E4M3, "nvfp4"), ("nvfp4", E5M2), (BF16, "int8_per_token"), (E4M3, BF16)]
each_format = pytest.mark.parametrize("format", NAMED + MIXED, ids=label)


def varied(*shape, seed=0):
    """Sizes differ between tokens, heads and blocks, so that no scale serves for another."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 2.0 ** torch.randint(-6, 7, (*shape[:-1], -(-shape[-1] // 16)), generator=generator)
    return torch.randn(shape, generator=generator) * sizes.repeat_interleave(16, -1)[..., : shape[-1]]


def hex_of(tensor):
    return bytes(as_bytes(tensor.cpu()).flatten().tolist()).hex(" ")


def assert_same_values(actual, expected):
    """NaN has several codes, and any will do."""
    for a, b in zip(actual, expected, strict=True):
        a, b = a.cpu(), b.cpu()
        nan = b.float().isnan()
        assert torch.equal(a.float().isnan(), nan)
        assert_same_bits(a[~nan], b[~nan])


# Worked out by hand from the definitions. The first 8 of 16 elements, their codes, the scale, and what they stand for.
PINNED = {
    "int8_per_token": ([254, -254, 1, -1, 3, 0.9, 5, -100], "7f 81 01 ff 02 00 03 ce", "00 00 00 40"),
    "fp8_per_token": ([224, -224, 0.5, 8.5, 9.5, 2**-10, -3, 0], "7e fe 38 58 5a 01 cc 00", "00 00 00 3f"),
    "fp8_e5m2_per_token": ([14336, -14336, 0.25, 2.25, 2.75, 2**-18, -3, 0], "7b fb 3c 48 4a 01 ca 00", "00 00 80 3e"),
    "nvfp4": ([18, -18, 1.5, 3, 7.5, 10.5, -4.5, 0.7], "f7 21 64 0b", "44"),
}
DECODED = {
    "int8_per_token": [254, -254, 2, -2, 4, 0, 6, -100],
    "fp8_per_token": [224, -224, 0.5, 8, 10, 2**-10, -3, 0],
    "fp8_e5m2_per_token": [14336, -14336, 0.25, 2, 3, 2**-18, -3, 0],
    "nvfp4": [18, -18, 1.5, 3, 6, 12, -4.5, 0],
}


@pytest.mark.parametrize("format", NAMED)
def test_the_reference_and_the_tests_writer_know_the_pinned_bytes(format):
    values, codes, scale = PINNED[format]
    side = encode(torch.tensor([[values + [0] * 8]]), format)
    assert hex_of(side.codes).startswith(codes) and hex_of(side.stored()[1]) == scale
    assert reference.read(cache_of(side, side), indices([0]))[1].flatten().tolist() == DECODED[format] + [0] * 8


@pytest.mark.parametrize("format", NAMED)
def test_pinned_bytes(target, format):
    (values, codes, scale), device = PINNED[format], target.device
    cache, slots = pf.Cache.zeros((1, 1, 1, 16), format, device=device), indices([0], device)
    new = torch.tensor([[values + [0] * 8]], device=device)
    pf.append(cache, new, new, slots)
    for side, decoded in zip(sides_of(cache), pf.read(cache, slots), strict=True):
        assert hex_of(side.codes) == codes + " 00" * len(codes.split()) and hex_of(side.stored()[1]) == scale
        assert decoded.flatten().tolist() == DECODED[format] + [0] * 8


@pytest.mark.parametrize("format", ["int8_per_token", "fp8_per_token", "nvfp4"])
def test_vllms_pages_are_written_and_read_in_place(target, format):
    pool, cut = vllm_pool(format, 3, 4, 2, 128, target.device)
    new, slots = varied(2, 1, 2, 128).to(target.device), indices([4 * 2 + 1], target.device)
    pf.append(cut(pool), *new, slots)
    expected = torch.full((3, pool[0].numel()), 255, dtype=torch.uint8)
    for side, head in ((0, 0), (0, 1), (1, 0), (1, 1)):
        codes, scales = (as_bytes(part[0, head, None]).flatten() for part in encode(new[side], format).stored())
        row = 4 * head + 1
        places = (576 * side + 64 * row, 576 * side + 512 + 8 * row) if format == "nvfp4" else ()
        for place, part in zip(
            places or (264 * row + 132 * side, 264 * row + 132 * side + 128), (codes, scales), strict=True
        ):
            expected[2, place : place + len(part)] = part
    assert_same_bits(pool.flatten(1), expected)
    assert_same_bits(pf.read(cut(pool), slots), [side.float() for side in reference.read(cut(pool), slots)])


@each_format
@pytest.mark.parametrize("outer", [(5, 7), (35,)], ids=["paged", "ragged"])
def test_append_writes_the_named_slots_and_nothing_else(target, format, outer):
    dims = [48 if "nvfp4" in pair_of(format) else 37, 80]
    device, head_scales, guards = target.device, (torch.tensor([1.0, 0.37, 5.0]), 0.11), []
    old, new = [varied(*outer, 3, dim) for dim in dims], varied(6, 3, 9 + sum(dims), seed=1).to(device, BF16)

    def guarded(tensor):
        guards.append(Guarded(tensor))
        return guards[-1].view

    cache = mapped(quantised_cache(*old, format, device, head_scales), guarded)
    new = new[..., 9:].split(dims, -1)
    pf.append(cache, *new, torch.tensor([34, 0, -1, 0, 7, 0, 0, 0, -1, 0, 6, 0], device=device)[::2])
    for side, rows in zip(old, new, strict=True):
        side.flatten(0, -3)[[34, 7, 0, 6]] = rows[[0, 2, 3, 5]].float().cpu()
    assert_same_bits(stored_in(cache), stored_in(quantised_cache(*old, format, "cpu", head_scales)))
    for guard in guards:
        guard.assert_intact()


@pytest.mark.parametrize("format", NAMED)
def test_zeros_outliers_and_nan_saturate_or_stay_in_their_head(target, format):
    new, device = varied(9, 2, 32), target.device
    new[0, 0], new[1, 0], new[2, 0], new[3, 0] = 0.0, 1e-42, new[2, 0] * 1e-20, math.nan
    new[4, 0, 3], new[5, 0, 3], new[6, 0, 3], new[7, 0, 3] = 3e38, math.inf, -math.inf, math.nan
    cache, slots = pf.Cache.zeros((9, 2, 32), format, device=device), torch.arange(9, device=device)
    pf.append(cache, new.to(device), new.to(device), slots)
    assert_same_values(stored_in(cache), stored_in(quantised_cache(new, new, format)))
    decoded = pf.read(cache, slots)[0].cpu()
    assert not decoded[0, 0].any() and decoded[3, 0].isnan().all() and decoded[7, 0, 3].isnan()
    assert decoded[[0, 1, 2, 4, 5, 6, 8]].isfinite().all()
    assert decoded[5, 0, 3] == decoded[5, 0].abs().max() and decoded[6, 0, 3] == -decoded[6, 0].abs().max()
    # Half of the widest step between codes, over the largest code. NVFP4's scale is rounded too.
    half_step = {"int8_per_token": 0.501 / 127, "fp8_per_token": 1 / 28, "fp8_e5m2_per_token": 1 / 14, "nvfp4": 0.18}
    for kept in ((slice(None), 1), *([] if format == "nvfp4" else [([2, 4], 0)])):
        assert ((decoded - new)[kept].abs() <= half_step[format] * new[kept].abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize("format", NAMED)
def test_every_code_and_every_block_scale_is_read(target, format):
    every = torch.arange(256, dtype=torch.uint8, device=target.device)
    if format == "nvfp4":
        side = Side(
            every.repeat(16, 1, 1), 0.3, torch.stack([every.roll(n) for n in (0, 5)], 1).view(16, 1, 32).view(E4M3)
        )
    else:
        side = Side(every.view(16, 1, 16).view(PER_TOKEN[format][0]), varied(16, 1).to(every.device))
    cache, slots = cache_of(side, side), every[:16].int()
    assert_same_values(pf.read(cache, slots), [each.float() for each in reference.read(cache, slots)])


def assert_reads(cache, slots):
    slots = torch.tensor(slots, device=cache.k.device).repeat_interleave(2)[::2]
    exact = reference.read(cache, slots)
    assert not exact[0][slots == -1].any() and exact[0][slots != -1].any(-1).all()
    for dtype in (torch.float32, BF16):
        k, v = pf.read(cache, slots, dtype=dtype)
        assert (v is None) is (exact[1] is None) is cache._pool.latent
        for side, expected in zip((k, v), exact, strict=True):
            assert side is None or (side.dtype == dtype and torch.equal(side, expected.float().to(dtype)))


@each_format
def test_read_decodes_the_named_slots(target, format):
    k, v = varied(5, 7, 3, 528), varied(5, 7, 3, 48)
    k[0, 0] = v[0, 0] = k[4, 6] = v[4, 6] = math.nan
    cache = quantised_cache(k, v, format, target.device, (torch.tensor([1.0, 0.37, 5.0]), 0.11))
    assert_reads(cache, [-1, *range(33, 15, -1), 8, 8, -1, 1])


@pytest.mark.parametrize(
    "kind", [torch.float32, torch.float16, BF16, E4M3, E5M2, "latent", "ragged", *KEY_DIMS], ids=str
)
def test_read_decodes_uniform_and_packed_caches(backend, kind):
    slots, layout = torch.tensor([79, 3, 16, 40]), {"dims": (72, 40), "kv_heads": 2}
    if kind in KEY_DIMS:
        layout = {"dims": (KEY_DIMS[kind], 0)}
    elif kind in ("latent", "ragged"):
        kind, layout = E4M3, {"dims": (576, 512)} if kind == "latent" else layout | {"pages": 80, "page_size": None}
    cache = make_cache(kind, slots, torch.Generator().manual_seed(0), backend.device, **layout)
    assert_reads(cache, [79, -1, 3, 16, 40, 3])
    assert pf.read(cache, indices([], backend.device))[0].shape == (0, cache.k.shape[-2], layout["dims"][0])


@pytest.mark.parametrize("slot", [-2, 8])
def test_read_refuses_a_slot_outside_the_cache(backend, monkeypatch, slot):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    cache, slots = pf.Cache.zeros((2, 4, 1, 16), BF16, device=backend.device), indices([7, slot], backend.device)
    with pytest.raises(ValueError, match=rf"^slots\[1\] is {slot} but the cache has 8 slots"):
        pf.read(cache, slots)
    with pytest.raises(ValueError, match=r"^slots names a slot outside"):
        reference.read(cache, slots)


@pytest.mark.parametrize("slot", [-2, 8, 2**40])
def test_kernels_report_a_slot_outside_the_cache(unchecked, slot):
    pool, cut = vllm_pool("int8_per_token", 3, 4, 1, 16, unchecked.device)
    cache, new, slots = cut(pool[:2]), pool.new_ones(2, 1, 16).float(), torch.tensor([7, slot], device=pool.device)
    pf.append(cache, new, new, slots)
    assert pending_fault().startswith("slots[1] is outside the cache") and (pool[2] == 255).all()
    k, v = pf.read(cache, slots)
    assert pending_fault().startswith("slots[1] is outside the cache: name one of its slots, or pass -1 for zeros")
    assert (k[0] == 1).all() and k[1].isnan().all() and v[1].isnan().all()


def test_kernels_report_a_bad_scale_of_the_one_side_that_has_it(unchecked):
    new, slots = torch.ones(1, 2, 16, device=unchecked.device), indices([0], unchecked.device)
    cache = quantised_cache(new, new, ("int8_per_token", "nvfp4"), unchecked.device, (None, torch.ones(2)))
    cache.v_scale[1] = 0.0
    for call in (lambda: pf.read(cache, slots), lambda: pf.append(cache, new, new, slots)):
        call()
        assert pending_fault().startswith("v_scale[1] is not finite and positive")


def test_new_tokens_may_lie_among_the_scales(target):
    scales = torch.arange(1.0, 13.0, device=target.device).view(2, 6, 1) * 127
    codes = scales.new_zeros((2, 6, 1, 1), dtype=torch.int8)
    cache = pf.Cache(*codes, k_scale=scales[0], v_scale=scales[1])
    pf.append(cache, scales[0, :4, None], scales[1, :4, None], torch.arange(1, 5, device=codes.device))
    assert scales[:, 1:5, 0].tolist() == [[1, 2, 3, 4], [7, 8, 9, 10]]


@pytest.mark.parametrize(
    ("format", "head_bytes"),
    [
        (torch.float32, 768),
        (BF16, 384),
        (E4M3, 192),
        ("int8_per_token", 200),
        ("fp8_per_token", 200),
        ("nvfp4", 108),
        (("fp8_per_token", "nvfp4"), 168),
        ([BF16, "nvfp4"], 292),
    ],
    ids=str,
)
def test_zeros_reads_as_zeros_and_counts_its_bytes(device, format, head_bytes):
    cache = pf.Cache.zeros((3, 5, 2, 128), format, v_dim=64, device=device)
    assert cache.nbytes == 30 * head_bytes == sum(each.untyped_storage().nbytes() for each in stored_in(cache))
    k, v = reference.read(cache, torch.arange(15, device=device))
    assert (k.shape, v.shape) == ((15, 2, 128), (15, 2, 64)) and not k.any() and not v.any()


def test_a_latent_counts_its_bytes_once():
    assert pf.Cache.latent(torch.zeros(3, 5, 576, dtype=BF16), 512).nbytes == 15 * 1152
    assert pf.Cache.packed(torch.zeros(3, 5, 584, dtype=torch.uint8), "fp8_584").nbytes == 15 * 584


def saved_and_loaded(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("format", ["int8_per_token", (E4M3, "nvfp4")], ids=label)
def test_a_duplicate_has_the_format_and_the_values(duplicate, format):
    cache, slots = quantised_cache(*varied(2, 2, 3, 1, 16), format, head_scales=(0.5, 2.0)), torch.arange(6)
    twin = duplicate(cache)
    assert repr(twin) == repr(cache) and "format=" in repr(cache) and twin.k.data_ptr() != cache.k.data_ptr()
    assert_same_bits(reference.read(twin, slots), reference.read(cache, slots))
