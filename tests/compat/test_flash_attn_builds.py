"""Each build's order of arguments, defaults and results, and the options that only some builds have."""

import math

import numpy as np
import pytest
import torch
from support.cases import assert_same_bits, indices
from support.flash_attn_cases import angles, brute_force, check, cumulative, maker, rotated, threads

from pagefold.compat import flash_attn
from pagefold.compat.flash_attn import cute, sglang, v3, vllm

E4M3 = torch.float8_e4m3fn
LENGTHS = (20, 33, 5)  # of the keys, in every form of `FORMS`
FORMS = ["batch", "ragged", "paged"]


def in_form(form, k, v):
    """Keywords of `cute`'s varlen call that hold each request's first `LENGTHS` of `[3, 48, ...]`, and else NaN."""
    device, (k, v) = k.device, (side.float().clone() for side in (k, v))
    for side in (k, v):
        for own, length in zip(side, LENGTHS, strict=True):
            own[length:] = math.nan
    if form == "ragged":
        k, v = (torch.cat([own[:length] for own, length in zip(side, LENGTHS, strict=True)]) for side in (k, v))
        return k, v, {"cu_seqlens_k": cumulative(LENGTHS, device)}
    keywords = {"seqused_k": indices(LENGTHS, device)}
    if form == "paged":  # in a pool that is larger than the table
        k, v = (torch.cat([side.flatten(0, 1).unflatten(0, (9, 16)).flip(0)] * 2) for side in (k, v))
        keywords["page_table"] = torch.arange(8, -1, -1, device=device).view(3, 3)
    return k, v, keywords


def attend(form, q, k, v, **options):
    """`(out, lse)` with the LSE's heads first."""
    *sides, keywords = in_form(form, k, v)
    out, lse = cute.flash_attn_varlen_func(
        q, *(side.to(k.dtype) for side in sides), return_lse=True, num_splits=0, **keywords, **options
    )
    return out, lse.mT.contiguous() if "qv" in options else lse


def requests_of(q, k, v, own=lambda request: {}):
    return [(q[r], k[r, :length], v[r, :length], own(r)) for r, length in enumerate(LENGTHS)]


def test_packed_calls_take_their_parts_in_turn(device):
    qkv, offsets = maker(device)(2, 9, 3, 4, 64), cumulative([9, 9], device)
    (q, k, v), rows, options = qkv.unbind(2), qkv.flatten(0, 1), (0.0, 0.2, True, (6, 0), 0.0, None, False, True)
    for out, lse, *_ in (
        flash_attn.flash_attn_qkvpacked_func(qkv, *options),
        flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *options),
        flash_attn.flash_attn_varlen_qkvpacked_func(rows, offsets, 9, *options),
        flash_attn.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], offsets, offsets, 9, 9, *options),
        v3.flash_attn_qkvpacked_func(qkv, 0.2, True, window_size=(6, 0), return_attn_probs=True),
        v3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), 0.2, True, *[None] * 3, (6, 0), 0, 0.0, False, 4, 0, True),
    ):
        check(out, lse, zip(q, k, v, strict=True), softmax_scale=0.2, causal=True, window_size=(6, 0))
    with pytest.raises(ValueError, match=r"^kv has shape .*with k, v in turn"):
        flash_attn.flash_attn_kvpacked_func(q, qkv)
    with pytest.raises(ValueError, match=r"^num_heads_q=5 leaves 7 heads"):
        v3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), num_heads_q=5)


def test_each_build_has_its_own_order_and_results():
    new, none = maker(), [None] * 3
    q, (k, v), sinks = new(1, 5, 4, 64), new(2, 1, 20, 2, 64), new(4)
    rows, cu_q, cu_k, window = (q[0], k[0], v[0]), cumulative([5]), cumulative([20]), (6, 0)
    second = 0.0, 0.2, True, [6, 0], 3.0, None, False, True
    third = 0.2, True, None, *none, window, 0, 3.0, 3, False
    cached = q, k, v, *[None] * 5, 20, *[None] * 10, 0.2, True, window, 0, 3.0, True, None, 3, False
    fourth = 0.2, True, window, sinks, 3.0, 3, False, True
    for count, results in (
        (2, v3.flash_attn_func(q, k, v, *third, True, 8, True, sinks=sinks)),
        (2, v3.flash_attn_varlen_func(*rows, cu_q, cu_k, 5, 20, None, None, *third, True, 8, True, s_aux=sinks)),
        (4, v3.flash_attn_with_kvcache(*cached, 8, True, sinks=sinks)),
        (4, sglang.flash_attn_with_kvcache(*cached, False, 8, True, sinks)),
        (2, sglang.flash_attn_with_kvcache(*cached, False, 8, True, sinks, ver=4)),
        (4, sglang.flash_attn_varlen_func(*rows, cu_q, cu_k, 5, 20, *none, *third, False, 8, True, sinks)),
        (2, cute.flash_attn_func(q, k, v, None, None, *fourth, *[None] * 7, True)),
        (2, cute.flash_attn_varlen_func(*rows, None, cu_q, cu_k, 5, 20, 20, *[None] * 4, *fourth, return_lse=True)),
        (2, vllm.flash_attn_varlen_func(*rows, 5, cu_q, 20, cu_k, None, None, *second, None, True, s_aux=sinks)),
    ):
        assert len(results) == count
        check(*results[:2], [rows], softmax_scale=0.2, causal=True, window_size=window, softcap=3.0, s_aux=sinks)
    assert cute.flash_attn_func(q, k, v)[1] is None and v3.flash_attn_func(q, k, v).shape == q.shape
    with torch.no_grad():
        assert cute.flash_attn_func(q.clone().requires_grad_(), k, v)[1].shape == (1, 4, 5)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'v'"):
        v3.flash_attn_func(q, k)


def test_vllms_default_version_gives_an_empty_row_an_infinite_lse():
    q, k, v = maker()(3, 1, 4, 64)
    given = q, k, v, 1, cumulative([1]), 1, cumulative([0])
    assert (vllm.flash_attn_varlen_func(*given, return_softmax_lse=True)[1] == math.inf).all()
    assert (vllm.flash_attn_varlen_func(*given, return_softmax_lse=True, fa_version=3)[1] == -math.inf).all()
    assert all(map(vllm.is_fa_version_supported, (2, 3, 4)))


def test_hints_and_the_descales_of_plain_tensors_change_nothing():
    q, (k, v), lengths = maker()(2, 1, 4, 64), maker(seed=1)(2, 2, 16, 2, 64), indices([9, 16])
    metadata = v3.get_scheduler_metadata(2, 1, 16, 4, 2, 64, lengths, q.dtype, causal=True)
    hints = {"scheduler_metadata": metadata, "pack_gqa": False, "sm_margin": 8, "num_splits": 3, "ver": 3}
    hints |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), torch.full((2, 2), 3.0))
    out = torch.empty(1, 4, 2, 64, dtype=q.dtype).permute(2, 0, 1, 3)
    assert flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, out=out, **hints) is out
    assert_same_bits(out, flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths))


@pytest.mark.parametrize("window", [torch.tensor([3, 1]), tuple(torch.tensor([3, 1])), [np.int64(3), 1]], ids=type)
def test_a_window_may_come_in_any_kind_of_integers(window):
    q, k, v = maker()(3, 2, 9, 4, 64)
    out = torch.empty(9, 2, 4, 64, dtype=q.dtype).transpose(0, 1)  # whose tokens do not lie at equal distances
    flash_attn.flash_attn_func(q, k, v, window_size=window, out=out)
    assert_same_bits(out, flash_attn.flash_attn_func(q, k, v, window_size=(3, 1)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("window", "causal", "left", "right"),
    [
        ((None, 2), False, 99, 2),
        ((None, -7), False, 99, -7),
        ((9, -4), False, 9, -4),
        ((-3, None), False, -3, 99),
        ((-3, 4), False, -3, 4),
        ((-30, None), False, -30, 99),
        ((-1, -1), False, 99, 99),
        ((-1, -1), True, 99, 0),
    ],
    ids=str,
)
def test_a_negative_side_is_an_offset_in_version_4(device, form, window, causal, left, right):
    q, (k, v) = maker(device)(3, 8, 4, 64), maker(device, seed=1)(2, 3, 48, 2, 64)
    result = attend(form, q, k, v, window_size=window, causal=causal)
    check(*result, requests_of(q, k, v), sees=lambda i, j: (i - left <= j) & (j <= i + right))


def test_a_negative_side_does_not_move_the_chunks():
    q, (k, v) = maker()(3, 8, 4, 64), maker(seed=1)(2, 3, 48, 2, 64)
    result = attend("paged", q, k, v, window_size=(None, -2), attention_chunk=7)
    check(*result, requests_of(q, k, v), attention_chunk=7, sees=lambda i, j: j <= i - 2)


@pytest.mark.parametrize("form", FORMS)
def test_unused_rows_and_causality_by_request(device, form):
    q, (k, v) = maker(device)(3, 8, 4, 64), maker(device, seed=1)(2, 3, 48, 2, 64)
    used, causal = [8, 3, 0], [0, 1, 1]
    options = {"seqused_q": indices(used, device), "dynamic_causal": indices(causal, device), "causal": True}
    requests = []
    for r, (rows, keys, values, _) in enumerate(requests_of(q, k, v)):
        requests += (rows[: used[r]], keys, values, {"causal": causal[r]}), (rows[used[r] :], keys[:0], values[:0])
    check(*attend(form, q, k, v, **options), requests)


@pytest.mark.parametrize("form", FORMS)
def test_slopes_for_each_request(device, form):
    q, (k, v) = maker(device)(3, 8, 4, 64), maker(device, seed=1)(2, 3, 48, 2, 64)
    slopes = torch.linspace(0.01, 0.6, 12, device=device).view(3, 4)
    check(*attend(form, q, k, v, alibi_slopes=slopes), requests_of(q, k, v, lambda r: {"alibi_slopes": slopes[r]}))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("absorbed", [False, True])
def test_descales_for_each_request(device, form, absorbed):
    (q, qv), (k, v) = maker(device, E4M3)(2, 3, 8, 4, 64), maker(device, E4M3, 1)(2, 3, 48, 2, 64)
    of_q, of_k, of_v = descales = torch.linspace(0.1, 1.9, 18, device=device).view(3, 3, 2)
    options = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    out, lse = attend(form, q, k, v, **options, **({"qv": qv} if absorbed else {}))
    q, qv = (each.double() * of_q.repeat_interleave(2, 1)[:, None, :, None] for each in (q, qv))
    k, v = k.double() * of_k[:, None, :, None], v.double() * of_v[:, None, :, None]
    check(out, lse, requests_of(*((torch.cat((q, qv), 3), torch.cat((k, v), 3)) if absorbed else (q, k)), v))


def test_a_lone_key_gives_its_descaled_value_rounded_once(device):
    q, (k, v) = maker(device, E4M3)(3, 8, 4, 64), maker(device, E4M3, 1)(2, 3, 1, 2, 64)
    descale = torch.linspace(0.1, 1.9, 6, device=device).view(3, 2)
    out = v3.flash_attn_func(q, k, v, k_descale=descale, v_descale=descale, num_splits=0)
    assert_same_bits(out[:, :1, ::2], (v.float() * descale[:, None, :, None]).bfloat16())


def test_requests_that_share_a_page_keep_their_own_descales(device):
    q, (k, v) = maker(device)(2, 1, 4, 64), maker(device, E4M3)(2, 1, 16, 2, 64)
    descale, table = torch.tensor([[0.5, 0.7], [3.0, 0.2]], device=device), indices([[0], [0]], device)
    out, lse, *_ = v3.flash_attn_with_kvcache(q, k, v, page_table=table, v_descale=descale, return_softmax_lse=True)
    check(out, lse, [(rows, k[0], v[0].double() * own[:, None]) for rows, own in zip(q, descale, strict=True)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_qv_beside_keys_and_values_that_lie_apart(device, form, kv_heads):
    new = maker(device)
    q, qv, k, v = new(3, 2, 4, 64), new(3, 2, 4, 256), new(3, 48, kv_heads, 64), new(3, 48, kv_heads, 256)
    requests = requests_of(torch.cat((q, qv), 3), torch.cat((k, v), 3), v)
    check(*attend(form, q, k, v, qv=qv, causal=True), requests, causal=True)


def test_the_values_may_be_the_keys(device):
    new = maker(device)
    qv, v = new(2, 3, 4, 512), new(2, 16, 1, 512)
    for out, lse in (
        cute.flash_attn_func(None, None, v, qv, return_lse=True),
        cute.flash_attn_func(qv, v, v, return_lse=True),
        sglang.flash_attn_with_kvcache(qv[..., :0], None, v, qv=qv, only_qv=True, return_softmax_lse=True, ver=4),
    ):
        check(out, lse.mT.contiguous(), zip(qv, v, v, strict=True))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rank", "causal"), [(0, True), (2, True), (1, False)])
def test_a_rank_holds_every_third_key(device, form, rank, causal):
    q, (k, v), totals = maker(device)(3, 8, 4, 64), maker(device, seed=1)(2, 3, 48, 2, 64), [60, 101, 6]

    def sees(r):
        return {"sees": lambda i, j: (3 * j + rank <= i - LENGTHS[r] + totals[r]) | (not causal)}

    options = {"cp_world_size": 3, "cp_rank": rank, "cp_tot_seqused_k": indices(totals, device), "causal": causal}
    check(*attend(form, q, k, v, **options), requests_of(q, k, v, sees))


@pytest.mark.parametrize("form", ["batch", "ragged"])
def test_listed_keys_are_seen_if_the_mask_shows_them(device, form):
    new = maker(device)
    q, qv, k, v = new(3, 8, 4, 64), new(3, 8, 4, 512), new(3, 48, 1, 64), new(3, 48, 1, 512)
    listed = (new(3, 8, 40).float().argsort(2)[..., :12] - 3).int()
    counts = torch.arange(24, device=device).view(3, 8) % 13

    def sees(r):
        kept = listed[r].masked_fill(torch.arange(12, device=device) >= counts[r, :, None], -1).cpu()
        return {"sees": lambda i, j: (kept[..., None] == j).any(1)}

    result = attend(form, q, k, v, qv=qv, gather_kv_indices=listed, gather_kv_valid_length=counts, causal=True)
    check(*result, requests_of(torch.cat((q, qv), 3), torch.cat((k, v), 3), v, sees), causal=True)


def test_vllms_lists_name_rows_of_the_whole_cache(device):
    whole, latents, listed = maker(device)(2, 4, 576), maker(device, seed=1)(30, 1, 576), [[29, 0, -1], [7, 8, 9]]
    (qv, q), (v, k) = whole.split((512, 64), 2), latents.split((512, 64), 2)
    lengths = 1, cumulative([1, 1], device), 30, indices([0, 0, 0], device), indices([30, 30], device)
    options = {"gather_kv_indices": indices(listed, device), "fa_version": 4, "return_softmax_lse": True}
    out, lse = vllm.flash_attn_varlen_func(q, k, v, *lengths, qv, **options)
    requests = [(whole[r : r + 1], latents[rows], v[rows]) for r, rows in enumerate(([29, 0], [7, 8, 9]))]
    check(out, lse.T.contiguous(), requests, softmax_scale=64**-0.5)


def test_a_relative_bias_reaches_back_as_far_as_it_is_wide(device):
    q, (k, v), bias = maker(device)(3, 8, 4, 64), maker(device, seed=1)(2, 3, 48, 2, 64), maker(device)(3, 8, 4, 6)

    def terms(r):
        own = torch.nn.functional.pad(bias[r].cpu().double(), (0, 1)).transpose(0, 1)
        return {"terms": lambda i, j: own.gather(2, (i - j).clamp(0, 6).expand(4, -1, -1))}

    check(*attend("paged", q, k, v, rel_bias=bias, causal=True), requests_of(q, k, v, terms), causal=True)


def test_an_output_scale_gives_saturated_codes(device):
    q, k, v = maker(device)(3, 2, 9, 4, 64)
    out, scale = torch.empty(q.shape, dtype=E4M3, device=device), torch.tensor(2.0**-9, device=device)
    assert cute.flash_attn_func(q, k, v, out=out, output_scale=scale, num_splits=0)[0] is out
    assert_same_bits(out, (flash_attn.flash_attn_func(q, k, v).float() * 512).clamp(-448, 448).to(E4M3))
    assert out.float().abs().max() == 448


def test_fp8_keys_and_angles_are_rotated(device):
    new, rotary = maker(device, E4M3), [each.to(E4M3) for each in angles(8, 16, device)]
    q, (k, v), (k_cache, v_cache) = new(1, 2, 4, 64), new(2, 1, 2, 2, 64), new(2, 1, 16, 2, 64)
    out, lse = flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, *rotary, 3, return_softmax_lse=True)
    assert_same_bits(k_cache[0, 3:5], rotated(k[0].bfloat16(), *rotary, [3, 4], True).to(E4M3))
    check(out, lse, [(rotated(q[0].bfloat16(), *rotary, [3, 3], True), k_cache[0, :5], v_cache[0, :5])])


@pytest.mark.parametrize("layout", ["heads first", "a slice"])
def test_keys_of_a_batch_are_read_where_they_lie(device, on_call, layout):
    q, pool, read = maker(device)(3, 2, 4, 64), maker(device, seed=1)(2, 3, 2, 20, 64).transpose(2, 3), []
    pool = pool if layout == "heads first" else pool.contiguous()
    pool[:, :, 17:] = math.nan
    k, v = pool[:, :, :17]
    on_call(lambda call: hasattr(call, "pool") and read.append(call.pool.k.data_ptr()))
    check(*flash_attn.flash_attn_func(q, k, v, return_attn_probs=True)[:2], zip(q, k, v, strict=True))
    assert read == [k.data_ptr()]


@pytest.mark.parametrize("way", ["default of version 3", "cache", "seqlen_k_per_split"])
def test_one_split_gives_the_same_bits_in_any_batch(device, way):
    new = maker(device, torch.float32 if device == "cpu" else torch.float16)
    q, (k, v), lengths = new(9, 1, 16, 128), new(2, 9, 3008, 1, 128), indices([3000] + [2500] * 8, device)

    def call(count, **options):
        given, used = (q[:count], k[:count], v[:count]), lengths[:count]
        if way == "cache":
            return flash_attn.flash_attn_with_kvcache(*given, cache_seqlens=used, **{"num_splits": 1} | options)[0]
        if way == "seqlen_k_per_split":
            options = options or {"num_splits": 8, "seqlen_k_per_split": 512}
        return v3.flash_attn_varlen_func(*given, None, None, 1, 3000, seqused_k=used, **options)[0]

    with threads(4):
        assert_same_bits(call(1), call(9))
        assert device != "cpu" or not torch.equal(call(1, num_splits=0), call(9, num_splits=0))


@pytest.mark.parametrize("form", ["batch", "cache"])
def test_descales_do_not_make_one_split_depend_on_the_batch(device, form):
    q, (k, v) = maker(device, E4M3)(3, 8, 4, 64), maker(device, E4M3, 1)(2, 3, 16, 2, 64)
    descales = torch.linspace(0.3, 1.9, 6, device=device).view(3, 2)
    call = v3.flash_attn_func if form == "batch" else v3.flash_attn_with_kvcache
    alone, among = (
        call(q[:n], k[:n], v[:n], k_descale=descales[:n], v_descale=descales[:n], num_splits=1, return_softmax_lse=True)
        for n in (1, 3)
    )
    assert_same_bits([each[0] for each in alone[:2]], [each[0] for each in among[:2]])


@pytest.mark.parametrize(("splits", "dtype"), [(1, None), (3, torch.float16), (40, torch.bfloat16)])
def test_partials_combine(device, splits, dtype):
    new = maker(device, torch.float32)
    parts, lses = new(splits, 2, 4, 3, 64).transpose(2, 3), new(splits, 2, 4, 3).mT
    parts[1:, 0], lses[1:, 0] = math.nan, -math.inf
    expected = (lses.double().softmax(0)[..., None] * parts.double().nan_to_num()).sum(0).to(dtype or torch.float32)
    out, lse = v3.flash_attn_combine(parts, lses, out_dtype=dtype)
    torch.testing.assert_close((out, lse), (expected, lses.logsumexp(0)))
    given = torch.empty_like(out.flatten(0, 1).mT.contiguous()).mT
    assert cute.flash_attn_combine(parts.flatten(1, 2), lses.flatten(1, 2), given, return_lse=False) == (given, None)
    assert_same_bits(given.contiguous(), out.flatten(0, 1))
    with pytest.raises(ValueError, match=r"^lse_partial has shape"):
        v3.flash_attn_combine(parts, lses.mT)


@pytest.mark.parametrize(("causal", "sloped"), [(False, False), (True, False), (False, True), (True, True)])
def test_vertical_and_slash_lists(device, causal, sloped):
    new, generator, shapes = maker(device), torch.Generator().manual_seed(0), [(70, 150), (100, 66), (3, 0)]
    q, (k, v) = new(173, 4, 64), new(2, 216, 2, 64)
    offsets, columns = (torch.randint(0, 160, (3, 4, 2, most), generator=generator) for most in (2, 9))
    counts = [torch.randint(0, most + 1, (3, 4, 2), generator=generator) for most in (2, 9)]
    lists = [each.int().to(device) for each in (counts[0], offsets, counts[1], columns)]
    ends = [cumulative(lengths, device) for lengths in zip(*shapes, strict=True)]
    scoring = {"causal": causal, "alibi_slopes": torch.linspace(0.01, 0.1, 4, device=device) if sloped else None}
    options = scoring | {"return_softmax_lse": True}
    out, lse = vllm.sparse_attn_varlen_func(q, k, v, *lists, *ends, 100, 150, **options)

    for r, (rows, keys) in enumerate(shapes):
        times = torch.zeros(4, 2, 224)
        for head, block in np.ndindex(4, 2):
            for first in offsets[r, head, block, : counts[0][r, head, block]]:
                times[head, block, first : first + 64] += 1
            for column in columns[r, head, block, : counts[1][r, head, block]]:
                times[head, block, column] += 1
        terms = times.repeat_interleave(64, 1)[:, :rows, :keys].log()
        own, seen = slice(*ends[0][r : r + 2].tolist()), slice(*ends[1][r : r + 2].tolist())
        exact, exact_lse, _ = brute_force(q[own], k[seen], v[seen], **scoring, terms=lambda *_, t=terms: t)
        torch.testing.assert_close(out[own].cpu().double(), exact.nan_to_num(), rtol=2e-3, atol=2e-3)
        torch.testing.assert_close(lse[:, own].T.cpu(), exact_lse.float().nan_to_num(neginf=math.inf))
    alone = vllm.sparse_attn_func(q[None, :70], k[None, :150], v[None, :150], *(each[:1] for each in lists), **options)
    torch.testing.assert_close((alone[0][0], alone[1][0]), (out[:70], lse[:, :70]))


@pytest.mark.parametrize("module", [flash_attn, v3, cute, vllm, sglang], ids=lambda module: module.__name__)
def test_a_builds_keywords_keep_their_meanings_in_every_module(device, module):
    (q, k, v, q_v), offsets = maker(device)(4, 9, 2, 64), cumulative([9], device)
    lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 9, "max_seqlen_k": 9}
    asking = {v3: "return_attn_probs", cute: "return_lse"}.get(module, "return_softmax_lse")

    def call(**options):
        return module.flash_attn_varlen_func(q, k, v, **lengths, **{asking: True}, **options)

    out, lse = call(ver=4, window_size=(3, -1), fa_version=2)[:2]
    assert not out[0].any() and lse[:, 0].isposinf().all()  # the first token sees no key, and the second just one
    torch.testing.assert_close(out[1], v[0])
    assert_same_bits(call(q_v=q_v)[0], call(q_v=q_v, softmax_scale=64**-0.5)[0])
    with pytest.raises(ValueError, match=r"^ver"):
        call(ver=5)
