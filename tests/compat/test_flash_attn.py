"""`compat.flash_attn` against brute force."""

import math
import random

import pytest
import torch
from support.cases import Guarded, assert_probe, assert_same_bits, indices, make_case
from support.flash_attn_cases import angles, check, cumulative, maker, rotated
from support.reported import unraised

import pagefold as pf
from pagefold.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache


def random_options(rng, device):
    choices = {
        "causal": True,
        "window_size": (rng.choice([-1, 0, 3, 20, 500]), rng.choice([-1, 0, 2, 500])),
        "softmax_scale": 0.3,
        "softcap": 2.0,
        "alibi_slopes": torch.linspace(0.02, 0.3, 4, device=device),
        "attention_chunk": rng.choice([1, 7, 16]),
    }
    return {name: value for name, value in choices.items() if rng.random() < 0.4}


@pytest.mark.parametrize("seed", range(30))
def test_equal_lengths(device, seed):
    rng = random.Random(seed)
    new = maker(device, rng.choice([torch.float16, torch.bfloat16, torch.float32]), seed)
    requests, query_len, seq_len = rng.randint(1, 3), rng.choice([0, 1, 5, 40]), rng.choice([0, 1, 17, 40, 70])
    dim, v_dim = rng.choice([(64, 64), (40, 40), (192, 128)])
    q = new(requests, 4, query_len, dim).transpose(1, 2)  # as transformers lays it out
    k, v = new(requests, 2, seq_len, dim).transpose(1, 2), new(requests, seq_len, 2, 2 * v_dim)[..., ::2]
    options = random_options(rng, device)
    out, lse, probabilities = flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert out.shape == (requests, query_len, 4, v_dim) and not probabilities.numel()
    check(out, lse, zip(q, k, v, strict=True), **options)
    assert_same_bits(flash_attn_func(q, k, v, deterministic=True, **options), out)


@pytest.mark.parametrize("seed", range(30))
def test_ragged_requests_with_unused_rows(device, seed):
    rng, new = random.Random(seed), maker(device, seed=seed)
    query_lens, key_lens = ([rng.choice([0, 1, 4, 33]) for _ in range(4)] for _ in range(2))
    cu_q, cu_k = cumulative(query_lens, device), cumulative(key_lens, device, start=rng.choice([0, 3]))
    q, k, v = new(sum(query_lens), 4, 64), *(torch.full((int(cu_k[-1]) + 2, 2, 64), math.nan).to(new(0)) for _ in "kv")
    used, options, requests = {}, random_options(rng, device), []
    for name, lengths in (("seqused_q", query_lens), ("seqused_k", key_lens)):
        if rng.random() < 0.5:
            used[name] = indices([rng.randint(0, length) for length in lengths], device)
    for r in range(4):
        count, keys = int(used.get("seqused_q", query_lens)[r]), int(used.get("seqused_k", key_lens)[r])
        own, rows = slice(cu_k[r], cu_k[r] + keys), q[cu_q[r] : cu_q[r + 1]]
        k[own], v[own] = new(2, keys, 2, 64)
        requests += [(rows[:count], k[own], v[own]), (rows[count:], k[:0], v[:0])]
    out, lse, _ = flash_attn_varlen_func(q, k, v, cu_q, cu_k, 33, 33, return_attn_probs=True, **used, **options)
    check(out, lse, requests, **options)


@pytest.mark.parametrize("seed", range(40))
def test_a_cache_is_appended_to_and_read(device, seed):
    """Every slot that no request owns holds NaN, and must keep it."""
    rng, new = random.Random(seed), maker(device, seed=seed)
    options, arguments = random_options(rng, device), {}
    page_size, chosen_rows = rng.choice([None, 1, 16]), rng.random() < 0.5
    rows = rng.sample(range(5), 3) if chosen_rows else [0, 1, 2]
    if chosen_rows:
        arguments["cache_batch_idx"] = indices(rows, device)
    size = page_size or 48
    table = torch.arange(5)[:, None]
    if page_size:
        table = torch.tensor(rng.sample(range(240 // size), 240 // size)).view(5, -1)
        arguments[rng.choice(["block_table", "page_table"])] = table[: 5 if chosen_rows else 3].int().to(device)
    slots = (table[rows, :, None] * size + torch.arange(size)).flatten(1)

    cached, pads = [rng.choice([0, 15, 16, 39]) for _ in rows], [0, 0, 0]
    if rng.random() < 0.4:
        pads = [rng.randint(0, length) for length in cached]
        arguments["cache_leftpad"] = indices(pads, device)
    pool = torch.full((240, 2, 2, 64), math.nan).to(new(0))
    for own, first, end in zip(slots, pads, cached, strict=True):
        pool[own[first:end]] = new(end - first, 2, 2, 64)
    expected = pool.clone()

    def tokens(heads, name):
        """For each request, and as the call takes them."""
        if rng.random() < 0.5:
            whole = new(3, rng.choice([1, 4, 9]), heads, 64)
            return list(whole), whole
        parts = [new(rng.choice([0, 1, 9]), heads, 64) for _ in rows]
        arguments[name] = cumulative(map(len, parts), device)
        return parts, torch.cat(parts)

    (queries, q), ends = tokens(4, "cu_seqlens_q"), cached
    if rng.random() < 0.8:
        (fresh, both), starts, rotary = tokens(4, "cu_seqlens_k_new"), cached, None
        arguments["k"], arguments["v"] = both[..., :2, :], both[..., 2:, :]
        if rng.random() < 0.6:
            rotary, interleaved = angles(60, rng.choice([8, 32]), device), rng.random() < 0.5
            arguments |= {"rotary_cos": rotary[0], "rotary_sin": rotary[1], "rotary_interleaved": interleaved}
            if rng.random() < 0.3:
                starts = [rng.randint(0, 51) for _ in rows]
                arguments["rotary_seqlens"] = indices(starts, device)
        local = options.get("window_size", (-1, -1)) != (-1, -1) or {"causal", "attention_chunk"} & set(options)
        ends = [length + len(part) for length, part in zip(cached, fresh, strict=True)]
        for r, part in enumerate(fresh):
            part = part.unflatten(1, (2, 2)).clone()
            if rotary:
                part[:, 0] = rotated(part[:, 0], *rotary, starts[r] + torch.arange(len(part)), interleaved)
                steps = torch.arange(len(queries[r])) * bool(local)
                queries[r] = rotated(queries[r], *rotary, starts[r] + steps, interleaved)
            expected[slots[r, cached[r] : ends[r]]] = part

    k_cache, v_cache = pool.unflatten(0, (-1, size)).unbind(2)
    lengths = indices(cached, device)
    out, lse = flash_attn_with_kvcache(
        q, k_cache, v_cache, cache_seqlens=lengths, return_softmax_lse=True, **arguments, **options
    )
    assert out.shape == q.shape and lengths.tolist() == cached
    torch.testing.assert_close(pool, expected, rtol=0, atol=0, equal_nan=True)
    seen = (expected[own[first:end]].unbind(1) for own, first, end in zip(slots, pads, ends, strict=True))
    check(out, lse, [(query, *sides) for query, sides in zip(queries, seen, strict=True)], **options)


def probe(query_len, seq_len, device):
    v = torch.arange(seq_len, dtype=torch.float16, device=device)[None, :, None, None].expand(1, -1, 2, 64)
    return v.new_zeros(1, query_len, 8, 64), torch.ones_like(v), v.contiguous()


@pytest.mark.parametrize(
    ("query_len", "seq_len", "options", "means", "counts"),
    [
        (4, 2, {"causal": True}, [0, 0, 0, 0.5], [0, 0, 1, 2]),
        (2, 5, {"causal": True}, [1.5, 2], [4, 5]),
        (1, 10, {"window_size": (3, 0)}, [7.5], [4]),
        (1, 10, {"window_size": (0, 0)}, [9], [1]),
        (1, 10, {"window_size": (9, 0)}, [4.5], [10]),
        (1, 10, {"window_size": (10, 0)}, [4.5], [10]),
        (3, 10, {"window_size": (1, 1)}, [7, 8, 8.5], [3, 3, 2]),
        (3, 10, {"window_size": (1, 1), "causal": True}, [6.5, 7.5, 8.5], [2, 2, 2]),
    ],
)
def test_masks_align_to_the_last_key_in_every_call(backend, query_len, seq_len, options, means, counts):
    q, k, v = probe(query_len, seq_len, backend.device)
    cu_q, cu_k = (cumulative([length], backend.device) for length in (query_len, seq_len))
    for out, lse, *_ in (
        flash_attn_func(q, k, v, return_attn_probs=True, **options),
        flash_attn_varlen_func(q[0], k[0], v[0], cu_q, cu_k, query_len, seq_len, return_softmax_lse=True, **options),
        flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **options),
    ):
        assert_probe((out.flatten(0, -3), lse.mT.flatten(0, -2)), means, counts)


def test_positional_arguments_are_in_the_order_of_version_2():
    new, slopes = maker(), torch.rand(4)
    q, k, v = new(1, 5, 4, 64), *new(2, 1, 20, 2, 64)
    options = {"softmax_scale": 0.2, "causal": True, "window_size": (6, 0), "softcap": 3.0}
    cu_q, cu_k, table = cumulative([5]), cumulative([20]), indices([[0]])
    for out, lse, *_ in (
        flash_attn_func(q, k, v, 0.0, *options.values(), slopes, False, True),
        flash_attn_varlen_func(q[0], k, v, cu_q, cu_k, 5, 20, 0.0, *options.values(), slopes, False, True, table),
        flash_attn_with_kvcache(q, k, v, *[None] * 4, 20, None, None, table, *options.values(), True, slopes, 0, True),
    ):
        check(out, lse, [(q[0], k[0], v[0])], alibi_slopes=slopes, **options)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("fa_version", "empty"), [(2, math.inf), (3, -math.inf)])
def test_vllms_call_on_pages_with_empty_requests(backend, poison, fa_version, empty):
    case = make_case([(1, 5), (1, 17), (1, 33), (1, 0)], backend.device, probe=True, poison=poison, padding=1)
    given = Guarded(torch.full_like(case.q, math.nan))
    out, lse = flash_attn_varlen_func(
        q=case.q,
        k=case.cache.k,
        v=case.cache.v,
        out=given.view,
        cu_seqlens_q=case.batch.query_offsets,
        max_seqlen_q=1,
        seqused_k=case.batch.seq_lens,
        max_seqlen_k=case.batch.seq_lens.max(),
        causal=True,
        window_size=None,
        block_table=case.batch.page_table,
        scheduler_metadata=None,
        fa_version=fa_version,
        num_splits=0,
        cp_world_size=1,
        return_softmax_lse=True,
    )
    assert out is given.view and (lse[:, 3:] == empty).all() and (out[3:] == 0).all()
    assert_probe((out[:3], lse.T[:3]), [2, 8, 16], [5, 17, 33])
    given.assert_intact()


def test_the_lse_counts_a_sink(device):
    new = maker(device)
    q, k, v, sinks = new(5, 4, 64), new(3, 2, 64), new(3, 2, 64), new(4).double()
    offsets = cumulative([5], device), cumulative([3], device)
    out, lse = flash_attn_varlen_func(q, k, v, *offsets, causal=True, s_aux=sinks, return_softmax_lse=True)
    check(out, lse, [(q, k, v)], causal=True, s_aux=sinks)
    assert lse.dtype == torch.float32


def test_slopes_that_are_expanded_over_the_batch(device):
    q, k, v = maker(device)(3, 2, 9, 4, 64)
    slopes = torch.linspace(0.1, 0.4, 4, device=device)
    out, lse, _ = flash_attn_func(q, k, v, alibi_slopes=slopes.expand(2, 4), return_attn_probs=True)
    check(out, lse, zip(q, k, v, strict=True), alibi_slopes=slopes)


@pytest.mark.parametrize("q_dtype", [torch.float8_e4m3fn, torch.float16])
def test_fp8_is_appended_as_codes_and_read_with_its_scales(device, q_dtype):
    new = maker(device, torch.float8_e4m3fn)
    q, (k_cache, v_cache), (k, v) = new(2, 3, 4, 128).to(q_dtype), new(2, 2, 32, 2, 128), new(2, 2, 3, 2, 128)
    scales = dict(zip("kvq", torch.tensor([[0.5, 0.7], [3.0, 0.2], [1.5, 0.3]], device=device), strict=True))
    if q_dtype == torch.float16:
        del scales["q"]
    descales = {f"{name}_descale": scale.expand(2, 2) for name, scale in scales.items()}
    out, lse = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=20, return_softmax_lse=True, **descales)
    assert out.dtype == (torch.bfloat16 if "q" in scales else torch.float16)
    assert_same_bits((k_cache[:, 20:23], v_cache[:, 20:23]), (k, v))
    keys, values = (side[:, :23].double() * scales[name][:, None] for name, side in (("k", k_cache), ("v", v_cache)))
    queries = q.double() * (scales["q"].repeat_interleave(2)[:, None] if "q" in scales else 1)
    check(out, lse, zip(queries, keys, values, strict=True))


def test_qv_is_absorbed_mla(device):
    new = maker(device)
    latents, fresh, whole_q = new(2, 32, 1, 576), new(2, 1, 1, 576), new(2, 1, 16, 576)
    (v_cache, k_cache), (v, k), (qv, q) = (each.split((512, 64), -1) for each in (latents, fresh, whole_q))
    out, lse = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, qv=qv, cache_seqlens=20, return_softmax_lse=True)
    assert_same_bits(latents[:, 20:21], fresh)
    requests = [*zip(whole_q, latents[:, :21], v_cache[:, :21], strict=True)]
    check(out, lse, requests)

    paged = {"block_table": indices([[0], [1]], device), "seqused_k": indices([21, 21], device)}
    offsets = cumulative([1, 1], device)
    result = flash_attn_varlen_func(q[:, 0], k_cache, v_cache, offsets, q_v=qv[:, 0], return_softmax_lse=True, **paged)
    check(*result, requests, softmax_scale=64**-0.5)


def test_parts_merge_to_the_whole(device):
    q, k, v = probe(1, 64, device)
    parts = [
        flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True)
        for keys in map(slice, (0, 48, 64), (48, 64, 64))
    ]
    assert_probe(pf.merge([out[0] for out, *_ in parts], [lse[0].T for _, lse, _ in parts]), [31.5], [64])


def test_no_requests(device):
    new, none = maker(device), indices([], device)
    q, k = new(0, 3, 4, 64), new(0, 3, 2, 64)
    assert flash_attn_func(q, k, k).shape == q.shape
    assert flash_attn_varlen_func(q[:, 0], k[:, 0], k[:, 0], *[indices([0], device)] * 2).shape == (0, 4, 64)
    caches, rotary = new(2, 1, 8, 2, 64), angles(8, 8, device)
    assert flash_attn_with_kvcache(q, *caches, k, k, *rotary, none).shape == q.shape


@pytest.mark.parametrize("paged", [False, True])
def test_unchecked_bad_values_write_no_other_slot(unchecked, paged):
    new, device = maker(unchecked.device), unchecked.device
    pool = Guarded(new(2, 4, 16, 2, 64))
    before = pool.view.clone()
    q, (k, v) = new(5, 2, 4, 64), new(2, 5, 2, 2, 64)
    lengths, rows = indices([3, 16, -9, 0, 0], device), indices([0, 1, 2, 4, -1], device)
    table = indices([[0], [1], [2], [3]], device) if paged else None
    with pytest.raises(ValueError, match=r"^cache_(batch_idx\[[34]|seqlens\[[12])\]"), unraised():
        out = flash_attn_with_kvcache(q, *pool.view, k, v, *angles(16, 8, device), lengths, rows, None, table)
    before[:, 0, 3:5] = pool.view[:, 0, 3:5]
    assert_same_bits((pool.view, pool.view[1, 0, 3:5]), (before, v[0]))
    assert out[0].isfinite().all() and out[1:].isnan().all()
    pool.assert_intact()
