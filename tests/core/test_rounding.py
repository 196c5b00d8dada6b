"""Rounding does not grow with the keys, and no scale, cap or slope leaves the range of float32 on its way."""

import math
from dataclasses import replace

import pytest
import torch
from support.cases import Case, assert_earned, assert_same_bits, indices, make_case
from support.invariance_cases import chunk_of

import pagefold as pf

E4M3 = torch.float8_e4m3fn
TINY, LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
PAGE_SIZE = 64
FORMATS = {
    "fp32": (torch.float32, torch.float32),
    "fp16": (torch.float16, torch.float16),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp8-fp16": (torch.float16, E4M3),
    "fp8-bf16": (torch.bfloat16, E4M3),
}
# Tokens and query heads on the CPU, and on a GPU. Between them they meet each kernel. With AMX a draft has its own.
KINDS = {
    "decode": ((1, 1), (1, 4)),
    "draft": ((4, 2), (4, 4)),
    "prefill": ((17, 1), (256, 4)),
    "latent": ((1, 6), (1, 16)),
    "sparse": ((1, 2), (2, 64)),
}


def attend_to_many(target, kind, format, keys, *, gap=0.0, values=(-1.0, 1.0), tokens=None, invariant=False):
    """Key 0 scores `gap` and the others 0, with `values` likewise. Two pages hold them all.

    Returns `(out, lse)` and what they should be.
    """
    (dtype, kv_dtype), device, on_gpu = FORMATS[format], target.device, target.device == "cuda"
    usual_tokens, heads = KINDS[kind][on_gpu]
    dim, v_dim = {"latent": (576, 512), "sparse": (576, 512)}.get(kind, (128, 128)) if on_gpu else (32, 16)
    q = torch.zeros(tokens or usual_tokens, heads, dim, dtype=dtype, device=device)
    k = torch.zeros(2, PAGE_SIZE, 1, dim, device=device)
    k[..., :v_dim], k[0, 0, 0, :v_dim] = values[1], values[0]
    v = k[..., :v_dim].to(kv_dtype, copy=True)
    if kind not in ("latent", "sparse"):
        k.zero_()
    q[..., -1] = k[0, 0, 0, -1] = 1
    k = k.to(kv_dtype)
    cache = pf.Cache.latent(k[:, :, 0], v_dim) if kind in ("latent", "sparse") else pf.Cache(k, v)
    if kind == "sparse":
        slots = torch.arange(keys, dtype=torch.int32, device=device).clamp_(max=1).expand(len(q), -1)
        result = pf.sparse_attention(q, pf.Selection(cache, slots), scale=gap, return_lse=True)
    else:
        table = torch.arange(-(-keys // PAGE_SIZE), dtype=torch.int32, device=device).clamp_(max=1)[None]
        batch = pf.Batch(indices([0, len(q)], device), indices([keys], device), table)
        case = Case(q, cache, batch, pf.Mask(causal=False), {"scale": gap})
        result = case.run(case.plan(max_query_len=len(q), invariant=invariant))
    (first, other), rest = v[0, :2, 0, 0].double().tolist(), (keys - 1) * math.exp(-gap)
    return result, ((first + rest * other) / (1 + rest), gap + math.log1p(rest))


def assert_right(result, expected):
    """Weights and results of size 1 are rounded once each, and a float32 sum may be off by 1e-4."""
    (out, lse), (exact, exact_lse) = result, expected
    assert (out.double() - exact).abs().max() <= torch.finfo(out.dtype).eps + 2e-4
    assert (lse.double() - exact_lse).abs().max() <= 1e-4


@pytest.fixture
def compiled(target, force_splits):
    """Each kernel that is quick enough for millions of keys or many cases, with one processor for each tile."""
    if target.interpreted:
        pytest.skip("too slow under the interpreter")
    force_splits(1)
    return target


@pytest.mark.parametrize("kind", KINDS)
def test_the_mean_of_equal_values(compiled, kind):
    on_gpu = compiled.device == "cuda"
    keys = 2**24 if on_gpu or kind == "decode" else 2**20
    assert_right(*attend_to_many(compiled, kind, "fp16" if on_gpu else "fp32", keys, values=(1.3, 1.3)))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_faint_weights_count_beside_a_dominant_one(compiled, kind, format):
    """At a gap of 17.5 float16 has no such weight. At 21.5, a hundred of them do not move a float32 sum."""
    on_gpu = compiled.device == "cuda"
    if not on_gpu and format not in ("fp32", "bf16"):
        pytest.skip("the CPU sums this format as it does one of those two")
    for gap in (17.5, 21.5) if on_gpu or kind == "decode" else (21.5,):
        assert_right(*attend_to_many(compiled, kind, format, 2**20 if on_gpu else 2**19, gap=gap))


@pytest.mark.parametrize(("kind", "format"), [("decode", "fp16"), ("prefill", "fp8-fp16"), ("sparse", "fp16")])
def test_faint_weights_are_not_rounded_to_zero(backend, force_splits, kind, format):
    force_splits(1)
    (out, _), (exact, _) = attend_to_many(backend, kind, format, 64, gap=17.5, values=(0.0, 256.0))
    torch.testing.assert_close(out, torch.full_like(out, exact), rtol=0.05, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_2048_queries_on_a_million_keys(gpu_backend, format):
    result, expected = attend_to_many(gpu_backend, "prefill", format, 2**20, gap=17.5, tokens=2048)
    assert round(expected[0], 3) == -0.949
    assert_right(result, expected)


@pytest.mark.parametrize(("kind", "splits"), [("decode", None), ("decode", 3), ("decode", 2**14), ("sparse", 3)])
def test_splits_fold_without_loss(backend, force_splits, kind, splits):
    if backend.interpreted or (backend.device == "cuda" and splits == 2**14):
        pytest.skip("too many keys for the interpreter, or too many splits for a GPU")
    force_splits(splits)
    assert_right(*attend_to_many(backend, kind, "fp16", 2**20, gap=21.0))


@pytest.mark.parametrize("kind", ["draft", "latent"])
def test_an_invariant_plan_is_right_and_stays_invariant(compiled, force_splits, kind):
    keys = 2**20 if compiled.device == "cuda" else 2**17
    whole, expected = attend_to_many(compiled, kind, "fp16", keys, gap=17.5, invariant=True)
    assert_right(whole, expected)
    force_splits(5)
    alone, _ = attend_to_many(compiled, kind, "fp16", keys, gap=17.5, tokens=1, invariant=True)
    assert_same_bits(alone, [part[:1] for part in whole])


def test_each_key_of_a_long_request_counts_once(compiled, force_splits):
    """Across the CPU's runs of 6,144 and 24,576 keys, with a gap after the sink tokens and rising scores."""
    options = {"heads": (1, 1), "dims": (8, 8), "dtype": torch.float32, "alibi_slopes": torch.tensor([1e-5])}
    case = make_case([(17, 50_000)], compiled.device, mask=pf.Mask(window=26_000, sink_tokens=70), **options)
    prefill, decode = case.run(), chunk_of(case, 16, 17)
    case.check(prefill)
    for splits in (1, 2):
        force_splits(splits)
        decode.check()


@pytest.mark.parametrize("splits", [1, 2])
def test_each_key_of_long_selections_counts_once(compiled, force_splits, splits):
    force_splits(splits)
    generator, device = torch.Generator().manual_seed(0), compiled.device
    q, kv = (torch.randn(shape, generator=generator).to(device) for shape in ((2, 2, 16), (8, 16, 16)))
    slots = torch.randint(-40, 128, (2, 2, 15_000), generator=generator).clamp(min=-1).to(device)
    selections = [pf.Selection(pf.Cache.latent(kv, 16), each) for each in slots]
    result = pf.sparse_attention(q, *selections, scale=0.3, return_lse=True)
    exact = pf.reference.sparse_attention(q, *selections, scale=0.3, return_lse=True)
    assert_earned(*result, *exact, kv.abs().mean(), q.dtype)

    kv.round_()  # with equal weights, the sums are then exact
    result = pf.sparse_attention(q, *selections, scale=0.0, return_lse=True)
    exact = pf.reference.sparse_attention(q, *selections, scale=0.0, return_lse=True)
    torch.testing.assert_close(result, [part.float() for part in exact], rtol=2e-7, atol=2e-7)


@pytest.mark.parametrize("heads", [1, 2])
def test_the_compressor_with_a_huge_ratio(compiled, heads):
    device, ratio = compiled.device, 2**18 + 3
    values = torch.full((1, PAGE_SIZE, heads, 20), 1.3, device=device)
    table = indices([[0]], device).expand(1, 2 * ratio // PAGE_SIZE + 1)
    batch = pf.Batch(indices([0, 1], device), indices([2 * ratio], device), table)
    entries = pf.compress(pf.Cache(values, torch.zeros_like(values)), batch, table, 2, ratio=ratio, tokens=1)
    torch.testing.assert_close(entries.values, values[0, :1, 0], rtol=2e-5, atol=0)


def test_sliced_attention_over_very_many_tiles(device):
    """Each tile after the first is too faint to move an LSE of 20. Up to 63 of them are lost, and no more."""
    keys, gap = 500, 14.0
    k = torch.full((keys, 1, 1), 20 - gap, device=device)
    v = torch.ones_like(k)
    k[0], v[0] = 20, -1
    rest = (keys - 1) * math.exp(-gap)
    result = pf.sliced_attention(v[-1:], k, v, scale=1.0, slicing=pf.Slicing(1, 1, 1, 1), return_lse=True)
    assert_right(result, ((rest - 1) / (rest + 1), 20 + math.log1p(rest)))


def sized_case(target, size=1.0, dtype=torch.bfloat16, **options):
    """A decode and a prefill, whose queries and keys are about `size`."""
    case = make_case([(1, 40), (9, 40)], target.device, heads=(4, 2), dtype=dtype, **options)
    case.q.mul_(size)
    if case.cache.k.dtype == dtype:
        case.cache.k.mul_(size)
    return case


@pytest.mark.parametrize(("softcap", "dtype"), [(1e30, torch.float16), (3e38, torch.bfloat16)], ids=str)
def test_a_cap_that_dwarfs_the_scale(target, softcap, dtype):
    sized_case(target, 1e4, dtype, scale=1e-9, softcap=softcap).check()


@pytest.mark.parametrize("softcap", [None, 2.0, LARGEST])
@pytest.mark.parametrize("scale", [1e-44, -1e-38, 1e-20, -1e35, LARGEST])
def test_ordinary_scores_from_an_extreme_scale(compiled, scale, softcap):
    sized_case(compiled, (8 * abs(scale)) ** -0.5, scale=scale, softcap=softcap).check()


@pytest.mark.parametrize("scale", [1e-44, -LARGEST])
def test_an_extreme_scale_in_dense_and_sparse_calls(backend, scale):
    case = sized_case(backend, (8 * abs(scale)) ** -0.5, scale=scale)
    plan = case.plan()
    case.check(case.run(plan))
    case.check(pf.sparse_attention(case.q, (case.cache, plan), scale=scale, return_lse=True))


@pytest.mark.parametrize("softcap", [TINY, 2.0, 1e38, LARGEST])
@pytest.mark.parametrize("scale", [0.0, 1e37, -LARGEST])
def test_any_cap_beside_any_scale(compiled, scale, softcap):
    sized_case(compiled, dtype=torch.float32, scale=scale, softcap=softcap).check()


@pytest.mark.parametrize("softcap", [None, 2.0, LARGEST])
@pytest.mark.parametrize(
    ("k_scale", "scale", "size"), [(1e-37, 1e-3, 1e37), (TINY, 1e37, 1.0), (1e37, 1e-38, 1.0), (1e37, 1e-3, 1e-35)]
)
def test_extreme_scales_of_keys(compiled, k_scale, scale, size, softcap):
    if compiled.device == "cuda" and size > 1e30:
        pytest.skip("a GPU sums q times the codes, which float32 cannot hold here")
    case = sized_case(compiled, size, kv_dtype=E4M3, scale=scale, softcap=softcap)
    replace(case, cache=replace(case.cache, k_scale=k_scale)).check()


@pytest.mark.parametrize("v_scale", [1e-30, 3e37])
def test_extreme_scales_of_values(compiled, v_scale):
    case = sized_case(compiled, kv_dtype=E4M3, sink_logits=torch.linspace(0, 6, 4))
    replace(case, cache=replace(case.cache, v_scale=v_scale)).check()


def test_selections_whose_scales_differ_and_are_huge(target):
    q, kv = torch.ones(1, 2, 16, device=target.device), torch.ones(1, 1, 16, device=target.device).to(E4M3)
    slots = indices([[0]], target.device)
    selections = [pf.Selection(pf.Cache.latent(kv, 16, kv_scale=scale), slots) for scale in (4e36, 8e36)]
    out = pf.sparse_attention(q, *selections, scale=math.log(3) / 16 / 4e36)
    torch.testing.assert_close(out, q * 7e36)


def test_extreme_slopes(compiled):
    steepest = LARGEST / 1.5 if compiled.backend == "hopper" else LARGEST  # it takes slopes to base 2, or gives NaN
    sized_case(compiled, alibi_slopes=torch.tensor([1e-44, 1e20, 1e37, steepest]), softcap=5.0).check()


def test_the_cpu_does_not_take_scores_that_overflow_for_an_empty_row(target):
    if target.backend != "cpu":
        pytest.skip("like SDPA, GPU kernels give 0 where every score is -inf")
    case = make_case([(1, 5), (20, 20)], target.device, probe=True, scale=-LARGEST)
    case.q[:] = case.cache.k[:] = 1
    out, _ = case.run()
    means = torch.tensor([2, *(token / 2 for token in range(20))], device=target.device)
    assert (out.isnan() | ((out - means[:, None, None]).abs() < 0.01)).all()
