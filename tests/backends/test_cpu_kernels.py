"""The edges of the CPU kernels' own tiles, panels, bundles and vectors, and their number formats."""

import ctypes
import math
import mmap
from dataclasses import replace

import pytest
import torch
from support.cases import FP8, TARGETS, assert_same_bits, make_case
from support.codings import E4M3, E5M2, NAMED, Side, cache_of, label, mapped, quantised_cache, sides_of, stored_in
from support.invariance_cases import chunk_of, invariant
from support.sparse_cases import make_sparse

import pagefold as pf
from pagefold._backends import cpu

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FORMATS = [*((dtype, dtype) for dtype in FLOATS), *((torch.bfloat16, fp8) for fp8 in FP8), (torch.float16, FP8[0])]
NARROW_AND_WIDE = [(1, 70), (37, 70)]
# Each kind of side as K and as V, beside one whose columns the narrow kernel takes in another order.
MIXED = [("int8_per_token", "nvfp4"), ("nvfp4", "fp8_per_token"), ("fp8_e5m2_per_token", FLOATS[2]), (FLOATS[2], E4M3)]


@pytest.fixture(autouse=True, params=[target.isa for target in TARGETS if target.isa])
def isa(request, monkeypatch):
    if request.param not in cpu.supported_isas():
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setenv("PAGEFOLD_CPU_ISA", request.param)


def before_a_closed_page(tensor):
    """A copy of `tensor` whose last byte is followed by memory that cannot be touched."""
    size, start = tensor.nbytes, -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, start + size + mmap.PAGESIZE), dtype=torch.uint8, count=size, offset=start)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def every_code(dtype):
    bits = torch.int16 if dtype.itemsize == 2 else torch.int8
    return torch.arange(torch.iinfo(bits).min, torch.iinfo(bits).max + 1).to(bits).view(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_count_of_rows_up_to_two_panels(dtype):
    requests = [(rows, 97 + rows) for rows in [*range(1, 35), 47, 48, 49, 63, 64, 65, 127, 128, 129]]
    make_case(requests, heads=(2, 2), dims=(24, 24), dtype=dtype).check()


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("mask", [pf.Mask(), pf.Mask(window=95, sink_tokens=3), pf.Mask(False, chunk=193)], ids=str)
def test_prefill_of_several_tiles(mask, splits, force_splits):
    force_splits(splits)
    make_case([(411, 700)], heads=(3, 1), dims=(16, 16), dtype=torch.bfloat16, mask=mask).check()


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"page_size": 16},
        {"page_size": 24},
        {"kv_dtype": FP8[0]},
        {"softcap": 3.0, "alibi_slopes": torch.ones(22) / 9},
        {"kv_dtype": "int8_per_token"},
        {"kv_dtype": ("nvfp4", E5M2)},
    ],
    ids=["even-keys", "uneven-keys", "fp8", "adjusted", "token-scales", "nvfp4"],
)
def test_drafts_over_many_kv_heads(options, splits, force_splits):
    """With AMX a tile of few rows has several heads, and loads keys in place if they are evenly spaced."""
    force_splits(splits)
    requests = [(5, 290), (9, 256), (17, 150)]
    make_case(requests, heads=(22, 11), dims=(160, 72), dtype=torch.bfloat16, **options).check()


@pytest.mark.parametrize(("value_dim", "page_size"), [(32, 16), (96, None), (128, 24), (224, 32)])
def test_values_of_up_to_eight_rows(value_dim, page_size, force_splits):
    """With AMX they are multiplied where they lie, some squares at a time, or copied if they are not evenly spaced."""
    force_splits(2)
    requests = [(5, 290), (6, 64), (7, 17), (8, 150), (9, 70)]
    shape = {"heads": (3, 3), "dims": (40, value_dim), "dtype": torch.bfloat16, "page_size": page_size}
    make_case(requests, mask=pf.Mask(window=130, sink_tokens=3), **shape).check()


@pytest.mark.parametrize("tokens", [7, 20, 70])
@pytest.mark.parametrize(
    "shift",
    [lambda key: key / 8, lambda key: -key / 8, lambda key: 3.0 * (key % 97 == 5), lambda key: 200.0 * (key == 300)],
    ids=["rising", "falling", "bumps", "spike"],
)
def test_scores_that_move_along_the_keys(shift, tokens):
    """With AMX a row's top lags behind its largest score, and is raised once a weight has come out too large."""
    case = make_case([(tokens, 600)], heads=(1, 1), dtype=torch.bfloat16, page_size=None)
    case.q[::3, 0, 0], case.cache.k[:600, 0, 0] = 8, shift(torch.arange(600))
    case.q[1::3, 0, 0] = case.q[2::3, 0, 0] = 0
    case.check()


def test_a_group_larger_than_a_tile():
    make_case([(1, 40), (2, 100)], heads=(600, 1), dims=(8, 8), alibi_slopes=torch.rand(600)).check()


@pytest.mark.parametrize("splits", [1, 2])
def test_more_kv_heads_than_a_narrow_tile_holds(splits, force_splits):
    force_splits(splits)
    options = {"alibi_slopes": torch.rand(75), "sink_logits": torch.randn(75)}
    make_case([(1, 40), (2, 33)], heads=(75, 25), dims=(256, 256), kv_dtype=FP8[0], **options).check()


def test_a_head_major_cache_is_read_a_few_heads_at_a_time():
    case = make_case([(1, 70), (2, 33)], heads=(10, 5), dims=(128, 128), dtype=torch.bfloat16)
    k, v = (side.transpose(1, 2).contiguous().transpose(1, 2) for side in (case.cache.k, case.cache.v))
    replace(case, cache=pf.Cache(k, v)).check()


@pytest.mark.parametrize("dims", [(1, 1), (2, 15), (31, 17), (33, 65), (63, 97), (575, 511), (576, 512)], ids=str)
@pytest.mark.parametrize(("dtype", "kv_dtype"), FORMATS, ids=str)
def test_nothing_past_a_row_is_touched(dims, dtype, kv_dtype):
    case = make_case(NARROW_AND_WIDE, heads=(1, 1), dims=dims, dtype=dtype, kv_dtype=kv_dtype, page_size=None)
    for request in range(2):  # each kernel in turn gets the last rows
        rows, keys = slice(*case.batch.query_offsets[request : request + 2]), slice(70 * request, 70 * request + 70)
        q, k, v = (before_a_closed_page(part) for part in (case.q[rows], case.cache.k[keys], case.cache.v[keys]))
        batch = pf.Batch(torch.tensor([0, len(q)]), torch.tensor([70]))
        alone = replace(case, q=q, cache=replace(case.cache, k=k, v=v), batch=batch)
        out = before_a_closed_page(q.new_zeros(len(q), 1, dims[1]))
        _, lse = pf.attention(q, alone.cache, alone.plan(), out=out, return_lse=True)
        alone.check((out, lse))

    before = out.clone()
    pf.merge([out, out], [lse, lse], out=out)
    assert torch.equal(out, before)
    pf.append(alone.cache, q[-1:].zero_(), out[-1:].zero_(), torch.tensor([69]))
    assert not k[69].float().any() and not v[69].float().any()


@pytest.mark.parametrize("dims", [(1, 1), (15, 2), (33, 33), (48, 31), (575, 511), (576, 512)], ids=str)
@pytest.mark.parametrize(("dtype", "kv_dtype"), FORMATS, ids=str)
def test_nothing_past_a_latent_is_touched(dims, dtype, kv_dtype):
    for rows in (1, 6, 8, 130):
        shape = {"heads": (rows, 1), "dims": dims, "dtype": dtype, "kv_dtype": kv_dtype, "page_size": None}
        case = make_case([(1, 37)], latent=True, **shape)
        kv = before_a_closed_page(case.cache.k[:37, 0])
        cache = pf.Cache.latent(kv, dims[1], kv_scale=case.cache.k_scale)
        replace(case, q=before_a_closed_page(case.q), cache=cache).check()


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8[0]], ids=str)
def test_every_count_of_rows_over_a_latent(kv_dtype):
    requests = [(rows, 97 + rows) for rows in [*range(1, 35), 63, 64, 65, 129, 513]]
    make_case(requests, heads=(1, 1), dims=(40, 24), dtype=torch.bfloat16, kv_dtype=kv_dtype, latent=True).check()


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    ("dtype", "kv_dtype"), [(torch.float16, torch.float16), *((q, fp8) for fp8 in FP8 for q in FLOATS[::2])], ids=str
)
def test_every_code_of_a_cache_is_read_exactly(dtype, kv_dtype, rows):
    """With one key each, requests return their values."""
    v = every_code(kv_dtype).view(-1, 1, 256)
    q, cache = torch.zeros(len(v), rows, 1, dtype=dtype), pf.Cache(torch.zeros(len(v), 1, 1).to(kv_dtype), v)
    batch = pf.Batch(torch.arange(len(v) + 1), torch.ones(len(v), dtype=torch.int32))
    out = pf.attention(q, cache, pf.plan(q, cache, batch))
    expected = v.to(dtype).expand_as(out)
    finite = expected.isfinite()
    assert torch.equal(out[finite], expected[finite])
    assert out[expected.isnan()].isnan().all()
    assert not out[~finite].isfinite().any()  # an infinity becomes NaN where it meets a weight of 0


@pytest.mark.parametrize("format", MIXED, ids=label)
def test_every_size_of_bundle_and_panel_over_sides_with_scales(format):
    requests = [(rows, 97 + rows) for rows in (1, 2, 3, 4, 6, 8, 16, 17, 33, 49, 70)]
    make_case(requests, heads=(2, 2), dims=(48, 80), dtype=torch.bfloat16, kv_dtype=format).check()


@pytest.mark.parametrize("format", [*MIXED, "fp8_per_token"], ids=label)
def test_both_kernels_apply_scales_in_one_order(format):
    case = make_case([(40, 140)], heads=(2, 2), dims=(80, 48), dtype=torch.bfloat16, kv_dtype=format)
    whole = invariant(case)
    case.check(whole)
    for first, end in ((0, 1), (37, 40)):
        assert_same_bits(invariant(chunk_of(case, first, end)), [part[first:end] for part in whole])


@pytest.mark.parametrize(("format", "dims"), [("int8_per_token", (33, 7)), ("nvfp4", (16, 48)), ("nvfp4", (80, 16))])
def test_nothing_past_the_last_codes_and_scales_is_touched(format, dims):
    for tokens in (1, 37):
        case = make_case([(tokens, 70)], heads=(1, 1), dims=dims, dtype=FLOATS[2], kv_dtype=format, page_size=None)
        cache = mapped(case.cache, lambda stored: before_a_closed_page(stored[:70]))
        replace(case, cache=cache).check()
    new, last = [torch.ones(1, 1, dim) for dim in dims], torch.tensor([69])
    pf.append(cache, *new, last)
    alone = quantised_cache(*new, format, head_scales=(cache.k_scale, cache.v_scale))
    assert_same_bits(pf.read(cache, last), pf.read(alone, torch.tensor([0])))


@pytest.mark.parametrize("rows", [1, 20])
def test_every_nvfp4_code_is_attended_to_exactly_under_every_scale(rows):
    """With one key each, requests return their values."""
    every = torch.arange(256, dtype=torch.uint8)
    v = Side(every.repeat(256, 1, 1), None, every[:, None, None].repeat(1, 1, 32).view(E4M3))
    q, cache = torch.zeros(256, rows, 1), cache_of(Side(torch.zeros(256, 1, 1)), v)
    out = pf.attention(q, cache, pf.plan(q, cache, pf.Batch(torch.arange(257), torch.ones(256, dtype=torch.int32))))
    expected = pf.reference.read(cache, every.long())[1].float().expand_as(out)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", NAMED)
def test_ties_and_their_neighbours_are_quantised_by_the_formulas(format):
    """Every bf16 up to the largest code, beside that code, so that each scale is 1."""
    most = {"int8_per_token": 127, "fp8_per_token": 448, "fp8_e5m2_per_token": 57344, "nvfp4": 6}[format]
    numbers = every_code(torch.bfloat16).float()
    numbers = numbers[(numbers.abs() <= most) & (numbers.abs() >= 2**-18)]
    numbers = torch.cat([numbers, numbers.nextafter(numbers * 0), numbers.nextafter(numbers * 2).clamp(-most, most)])
    new = torch.nn.functional.pad(numbers[: len(numbers) // 15 * 15].view(-1, 1, 15), (0, 1), value=most)
    cache = pf.Cache.zeros(new.shape, format)
    pf.append(cache, new, new, torch.arange(len(new)))
    assert_same_bits(stored_in(cache), stored_in(quantised_cache(new, new, format)))


@pytest.mark.parametrize("heads", [2, 40])
@pytest.mark.parametrize("format", ["int8_per_token", "nvfp4"])
def test_selections_of_one_format_are_read_in_place_unless_their_scales_lie_otherwise(format, heads):
    case = make_sparse([(format, 50)] * 2, heads=heads, kv_heads=2, dims=(32, 16))
    if format == "nvfp4":  # one loop serves two caches only if they share their heads' scales
        shared = torch.tensor([0.5, 2.0])
        for index, each in enumerate(case.selections):
            sides = (side._replace(scale=shared) for side in sides_of(each.cache))
            case.selections[index] = replace(each, cache=cache_of(*sides))
    first, second = case.selections

    def by_head(stored):
        is_scales = stored.is_floating_point()
        return stored.transpose(1, 2).contiguous().transpose(1, 2) if is_scales else stored

    for cache in (second.cache, mapped(second.cache, by_head)):
        replace(case, selections=[first, replace(second, cache=cache)]).check()


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_results_round_to_nearest_even(dtype):
    """The mean of two neighbouring numbers is a tie; weights of 1 to 3 give a number beside it."""
    numbers = every_code(dtype)
    numbers = numbers[numbers.isfinite() & (numbers.float().abs() > 1e-30)].sort().values.view(-1, 1, 1)
    lower, upper = numbers[:-1], numbers[1:]
    lse = torch.zeros(len(lower), 1)
    for parts in ([lower, upper], [lower, upper, upper, upper]):
        mean = torch.stack(parts).double().mean(0)
        assert torch.equal(pf.merge(parts, [lse] * len(parts))[0], mean.to(dtype))


@pytest.mark.parametrize("fp8", FP8, ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.37])
def test_every_half_precision_number_is_quantised_as_torch_does(fp8, scale):
    new, most = every_code(torch.float16).view(-1, 1, 256), torch.finfo(fp8).max
    k, v = torch.zeros(2, *new.shape).to(fp8)
    pf.append(pf.Cache(k, v, k_scale=scale), new, new, torch.arange(len(new)))
    expected = (new.float() / torch.tensor([scale])).clamp(-most, most).to(fp8)
    assert torch.equal(k.float().isnan(), new.isnan())
    assert torch.equal(k.view(torch.int8)[~new.isnan()], expected.view(torch.int8)[~new.isnan()])


@pytest.mark.parametrize("softcap", [1e-37, 0.5, 50.0, 1e4, 3e38])
def test_soft_caps_of_any_size(softcap):
    make_case(NARROW_AND_WIDE, dtype=torch.float32, softcap=softcap, scale=0.3).check()


def test_the_callers_floating_point_mode_is_restored():
    make_case(NARROW_AND_WIDE).run()
    assert math.ldexp(float(len(NARROW_AND_WIDE)), -1022) / 8 > 0  # a subnormal, which kernels flush to 0
