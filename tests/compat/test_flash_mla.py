"""`compat.flash_mla`: its layouts and conventions, and that the rows of DeepSeek's index builders feed it unchanged."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from indices.test_deepseek import EXAMPLE_B, PICKS_B, batch_of, build
from support.cases import assert_probe, assert_same_bits, decoded, indices, make_case
from support.flash_attn_cases import check, cumulative, maker, threads
from support.gpu import captured
from support.index_tensors import placer
from support.sparse_cases import SparseCase, make_cache, make_sparse

import pagefold as pf
from pagefold.compat import deepseek_v41 as v41
from pagefold.compat import flash_mla
from pagefold.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata


def as_ours(out, lse):
    assert lse.is_contiguous() and not (lse == -math.inf).any()
    return out.flatten(0, -3), (lse.mT.flatten(0, 1) if lse.ndim == 3 else lse).nan_to_num(math.nan, posinf=-math.inf)


@pytest.mark.parametrize("causal", [False, True])
def test_dense_calls_share_metadata_whatever_their_lengths(device, causal):
    meta, nothing = get_mla_metadata(torch.zeros(2), 16, 1)
    assert nothing is None
    for lengths in ([70, 0, 5], [3, 66, 64], [9]):
        layout = {"heads": (16, 1), "dims": (576, 512), "latent": True, "page_size": 64, "scale": 576**-0.5}
        case = make_case([(2, length) for length in lengths], device, mask=pf.Mask(causal), **layout)
        q, batch = case.q.unflatten(0, (-1, 2)), case.batch
        out, lse = flash_mla_with_kvcache(q, case.cache.k, batch.page_table, batch.seq_lens, 512, meta, causal=causal)
        assert out.shape == (len(lengths), 2, 16, 512) and lse.shape == (len(lengths), 16, 2)
        case.check(as_ours(out, lse))


def test_a_dense_cache_may_have_several_heads(device):
    new, lengths = maker(device), [70, 9]
    q, pool, table = new(2, 2, 6, 96), new(4, 64, 3, 96), indices([[2, 0], [1, -1]], device)
    out, lse = flash_mla_with_kvcache(q, pool, table, indices(lengths, device), 64, get_mla_metadata()[0], causal=True)
    keys = [pool[pages].flatten(0, 1)[:length] for pages, length in zip(table, lengths, strict=True)]
    check(out, lse, [(rows, k, k[..., :64]) for rows, k in zip(q, keys, strict=True)], causal=True)


def test_dense_prefill_in_its_three_forms(device):
    qkv, offsets = maker(device)(12, 4, 192 + 192 + 128), cumulative([5, 7], device)
    (q, k, v), lengths = qkv.split((192, 192, 128), 2), (offsets, offsets, 7, 7)
    for out, lse in (
        flash_mla.flash_attn_varlen_func(q, k, v, *lengths, 0.0, 0.1, True),
        flash_mla.flash_attn_varlen_kvpacked_func(q, qkv[..., 192:], *lengths, 192, 0.0, 0.1, True),
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, offsets, 7, 192, 0.0, 0.1, True, is_varlen=False),
    ):
        requests = zip(*(each.split((5, 7)) for each in (q, k, v)), strict=True)
        check(out, lse.T.contiguous(), requests, softmax_scale=0.1, causal=True)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_invariant_call_has_the_same_bits_in_any_batch(device, is_sparse):
    new, meta = maker(device, torch.float32 if device == "cpu" else torch.bfloat16), get_mla_metadata()[0]
    q, pool, lengths = new(9, 1, 16, 576), new(47, 64, 1, 576), indices([3000] + [2500] * 8, device)
    table = torch.arange(47, device=device).expand(9, -1)
    slots = torch.arange(2048, device=device).expand(9, 1, -1) if is_sparse else None

    def call(count, *more, **options):
        rest = None, None, False, None, None if slots is None else slots[:count], *[None] * 5
        return flash_mla_with_kvcache(
            q[:count], pool, table[:count], lengths[:count], 512, meta, *rest, *more, **options
        )

    with threads(4):
        alone, among = call(1, enable_batch_invariant=True), call(9, True)  # the second is DeepSeek's order
        ordinary = call(1)[0], call(9)[0][:1]
    assert_same_bits([each.flatten() for each in alone], [each[0].flatten() for each in among])
    assert device != "cpu" or not torch.equal(*ordinary)


def counting_call(meta, length, device):
    """The arguments of a dense call over `length` keys, and the call. A key's value is its position."""
    pool = torch.arange(512, dtype=torch.float16, device=device).view(8, 64, 1, 1).repeat(1, 1, 1, 576)
    step = pool.new_zeros(1, 1, 16, 576), pool, indices([list(range(8))], device), indices([length], device), 512, meta
    return step, lambda: flash_mla_with_kvcache(*step)


def assert_counted(result, length):
    assert_probe(as_ours(*result), [(length - 1) / 2], [length])


def test_a_call_may_come_between_the_planning_and_the_attention_of_another(device, monkeypatch):
    """As another thread's does."""
    meta = get_mla_metadata()[0]
    (_, long), (_, short) = counting_call(meta, 500, device), counting_call(meta, 40, device)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(flash_mla, "attention", pf.attention)
        assert_counted(short(), 40)
        return pf.attention(*arguments, **options)

    monkeypatch.setattr(flash_mla, "attention", interrupted)
    assert_counted(long(), 500)


def test_threads_and_their_streams_share_metadata(device):
    meta = get_mla_metadata()[0]

    def work(length):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            _, call = counting_call(meta, length, device)
            for result in [call() for _ in range(100)]:
                assert_counted(result, length)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(work, [500, 40]))


@pytest.mark.gpu
def test_graphs_that_share_metadata_outlive_it_and_replay_at_once(gpu_backend):
    meta = get_mla_metadata()[0]
    calls = [counting_call(meta, 7, "cuda") for _ in range(2)]
    graphs, tensors = [captured(call) for _, call in calls], [step[:4] for step, _ in calls]
    del meta, calls
    for (_, _, _, seq_lens), length in zip(tensors, [500, 40], strict=True):
        seq_lens.fill_(length)
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for (graph, _), stream in [*zip(graphs, streams, strict=True)] * 20:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for (_, result), length in zip(graphs, [500, 40], strict=True):
        assert_counted(result, length)


@pytest.mark.parametrize(("requests", "query_len"), [(0, 1), (2, 0)])
def test_a_dense_call_may_have_no_tokens(device, requests, query_len):
    (_, pool, table, seq_lens, *rest), _ = counting_call(get_mla_metadata()[0], 3, device)
    q = pool.new_zeros(requests, query_len, 16, 576)
    out, lse = flash_mla_with_kvcache(q, pool, table.expand(requests, -1), seq_lens.expand(requests), *rest)
    assert (out.shape, lse.shape) == ((requests, query_len, 16, 512), (requests, 16, query_len))


@pytest.mark.parametrize(
    ("formats", "named"),
    [
        (["fp8_656"], None),
        (["nvfp4_352"], None),
        (["fp8_584", "fp8_584"], None),
        (["fp8_528", "nvfp4_288"], ("fp8_528", "nvfp4_288")),
        (["fp8_528_interleaved", "nvfp4_288_interleaved"], ["fp8_528_interleaved", "nvfp4_288_interleaved"]),
        (["fp8_528_interleaved"] * 2, "fp8_528_interleaved"),
        (["fp8_528_interleaved"], ("fp8_528_interleaved", "nvfp4_288_interleaved")),  # a layer without entries
        (["fp8_528_group128", "fp8_528"], ("fp8_528_group128", "fp8_528")),
        (["fp8_584", "fp8_528_group128"], (None, "fp8_528_group128")),
    ],
    ids=str,
)
def test_sparse_decode_takes_a_length_for_each_request(device, formats, named):
    made = make_sparse([(format, 64) for format in formats], device, tokens=6, lens=False)
    lengths = [indices(values, device) for values in ([64, 0, 7], [1, 0, 40])]
    pairs = list(zip(made.selections, lengths, strict=False))
    selections = [pf.Selection(each.cache, each.slots, lens.repeat_interleave(2)) for each, lens in pairs]
    names = ("k_cache", "indices", "topk_length"), ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
    arguments = {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "is_fp8_kvcache": True}
    for keywords, (each, lens) in zip(names, pairs, strict=False):
        arguments |= zip(
            keywords, (each.cache.k.view(torch.float8_e4m3fn), each.slots.view(3, 2, 64), lens), strict=True
        )
    given = made.q.new_empty(3, 2, 16, 512)
    out, lse = flash_mla_with_kvcache(
        made.q.unflatten(0, (3, 2)),
        tile_scheduler_metadata=get_mla_metadata()[0],
        attn_sink=made.options["sink_logits"],
        out=given,
        cache_format=named,
        **arguments,
    )
    assert out is given and lse.shape == (3, 16, 2) and (lse[1] == math.inf).all()
    SparseCase(made.q, selections, made.options).check(as_ours(out, lse))


@pytest.mark.parametrize("splits", [1, 2])
def test_sparse_prefill_skips_indices_outside_kv_and_gives_the_top_scores(backend, force_splits, splits):
    force_splits(splits)
    case = make_sparse([(None, 128)], backend.device, page_size=None, pages=50, dims=(80, 64), heads=4)
    (chosen,), scale, sinks = case.selections, case.options["scale"], case.options["sink_logits"]
    chosen.lens[1] = 0
    invalid = indices([-(2**31), -5, 50, 2**31 - 1], backend.device).repeat(32)
    rows = torch.where(chosen.slots == -1, invalid, chosen.slots)[:, None]
    out, tops, lse = flash_mla_sparse_fwd(case.q, chosen.cache.k, rows, scale, 64, sinks, chosen.lens)
    case.check(as_ours(out, lse))
    assert (lse[1] == math.inf).all() and (tops[1] == -math.inf).all()
    scores = scale * case.q[0].double() @ decoded(chosen.cache)[0][chosen.slots[0][chosen.slots[0] >= 0], 0].T
    torch.testing.assert_close(tops[0].double(), scores.amax(1), rtol=0, atol=1e-5)


def test_sparse_prefill_compiles():
    case = make_sparse([(None, 8)], page_size=None, lens=False)
    arguments = case.q, case.selections[0].cache.k, case.selections[0].slots[:, None] * 2 + 1, 0.05
    compiled = torch.compile(flash_mla_sparse_fwd, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*arguments), flash_mla_sparse_fwd(*arguments))


def test_every_kind_of_row_of_a_replaying_step_gives_one_answer(device):
    """The value of a window's key is its position, and that of an entry is 100 plus its number."""
    step, place = EXAMPLE_B, placer(device)
    window, entries = torch.full((2, 40, 1, 512), math.nan, dtype=torch.float32, device=device)
    workspace, seen = torch.full((2, 11, 1, 512), math.nan, device=device), []
    for token, picks in zip(step.tokens, PICKS_B, strict=True):
        keys, picks = step.keys(token), [entry for entry in picks if entry >= 0]
        seen.append([*keys, *(100 + entry for entry in picks)])
        for key in keys:
            window[step.slot(token, key)] = key
            if token.number:
                workspace[token.number - 1, 5 + key - step.requests[token.number].replay] = key
        for entry in picks:
            entries[step.entry_slot(token, entry)] = 100 + entry
            if token.number:
                workspace[token.number - 1, entry] = 100 + entry
    means, counts = [sum(values) / len(values) for values in seen], list(map(len, seen))
    q, meta, picks = window.new_zeros(6, 2, 512), build(step, place, v41), place(PICKS_B)
    (offsets, seq_lens), entry_table = batch_of(step, place), place(step.column("entry_table"))
    window, entries = window.unflatten(0, (10, 4)), entries.unflatten(0, (20, 2))

    owners, valid = meta.token_to_req_indices, meta.is_valid_token
    slots, lens = v41.compute_global_topk_indices_and_lens(picks, owners, entry_table, 2, valid)
    decode = flash_mla_with_kvcache(
        *(q[:1, None], window, None, None, 512, get_mla_metadata()[0]),
        indices=meta.decode_swa_indices,
        topk_length=meta.decode_swa_lens,
        extra_k_cache=entries,
        extra_indices_in_kvcache=slots[:1, None],
        extra_topk_length=lens[:1],
    )
    assert_probe(as_ours(*decode), means[:1], counts[:1])

    gathered = offsets[1:], seq_lens[1:], meta.prefill_gather_lens
    rows, row_lens = v41.combine_topk_swa_indices(picks[1:], *gathered, 4, 2, 2, 11, 5)
    out, _, lse = flash_mla_sparse_fwd(q[1:], workspace.flatten(0, 1), rows[:, None], 1.0, topk_length=row_lens)
    assert_probe((out, lse), means[1:], counts[1:])

    recent, older = (pf.Cache.latent(pool[:, :, 0], 512) for pool in (window, entries))
    in_place = (
        pf.Selection(recent, meta.prefill_swa_indices, meta.prefill_swa_lens),
        pf.Selection(older, slots[1:], lens[1:]),
    )
    assert_probe(pf.sparse_attention(q[1:], *in_place, scale=1.0, return_lse=True), means[1:], counts[1:])

    batch = (offsets, seq_lens, owners, meta.block_table, 4, entry_table, 2)
    rows, row_lens = v41.build_flashinfer_mixed_sparse_indices(
        *(meta.decode_swa_indices[:, 0], picks[:1], None, picks[1:], *batch, 4, 2, 2, True, valid),
        replay_start=meta.replay_start,
    )
    mixed = pf.Selection(recent, rows[:, :4]), pf.Selection(older, rows[:, 4:], row_lens - 4)
    assert_probe(pf.sparse_attention(q, *mixed, scale=1.0, return_lse=True), means, counts)


def pages(width):
    return torch.zeros(1, 4, 1, width, dtype=torch.uint8)


def good_decode():
    cache = make_cache("fp8_584", torch.arange(4), torch.Generator())
    return {
        "q": torch.zeros(2, 2, 4, 512, dtype=torch.bfloat16),
        "k_cache": cache.k,
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": 512,
        "tile_scheduler_metadata": get_mla_metadata()[0],
        "is_fp8_kvcache": True,
        "indices": torch.zeros(2, 2, 3, dtype=torch.int32),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"causal": True}, "causal=True with indices"),
        ({"num_splits": torch.zeros(3)}, "num_splits is a Tensor"),
        ({"tile_scheduler_metadata": torch.zeros(3)}, "tile_scheduler_metadata is a Tensor"),
        ({"is_fp8_kvcache": False}, "is_fp8_kvcache=False but k_cache is torch.uint8"),
        ({"head_dim_v": 448}, "head_dim_v=448"),
        ({"k_cache": pages(512)}, "k_cache has 512 bytes a token"),
        ({"k_cache": pages(528)}, "share: pass cache_format='fp8_528' .*_interleaved' .*FlashMLA since.*_group128' "),
        ({"extra_k_cache": pages(288)}, "extra_k_cache has 288 .*'nvfp4_288' .* or 'nvfp4_288_interleaved' .*a pair"),
        ({"extra_k_cache": pages(528), "cache_format": ("fp8_584", None)}, "extra_k_cache has 528 .*several formats"),
        ({"extra_k_cache": pages(288), "cache_format": "fp8_584"}, "extra_k_cache has 288 .* gives it 'fp8_584'"),
        ({"cache_format": "fp8_528"}, "584 bytes a token, but cache_format gives it 'fp8_528': pass .*'fp8_584'"),
        ({"cache_format": "fp8_132"}, "cache_format='fp8_132': pass one of 'fp8_656'"),
        ({"cache_format": ("fp8_584", ["fp8_584"])}, "cache_format=.*: pass one of"),
        ({"cache_format": ("fp8_584",) * 3}, "cache_format=.*or a pair"),
        ({"cache_format": "fp8_584", "is_fp8_kvcache": False}, "cache_format='fp8_584' but is_fp8_kvcache=False"),
        ({"k_cache": torch.zeros(1, 4, 2, 584, dtype=torch.uint8)}, "has one head"),
        ({"indices": None}, "block_table is a NoneType"),
        ({"indices": None, "block_table": indices([[0]]), "cache_seqlens": indices([1, 1])}, "block_table has shape"),
        ({"indices": None, "attn_sink": torch.zeros(4)}, "attn_sink is given but indices is None"),
        ({"indices": indices([[[0]]])}, r"indices has shape \[1, 1, 1\]"),
        ({"indices": indices([[[0], [80]]] * 2)}, "is 80 but the cache has 80 slots"),
        ({"topk_length": indices([1] * 4)}, r"topk_length has shape \[4\]: pass \[2\]"),
        ({"extra_topk_length": indices([1, 1])}, "extra_topk_length is given but extra_k_cache is None"),
        ({"extra_k_cache": pages(584)}, "extra_indices_in_kvcache is a NoneType"),
        ({"out": torch.zeros(2, 3, 4, 512, dtype=torch.bfloat16)[:, :2]}, "out has strides"),
    ],
)
def test_bad_decode_arguments_are_refused(change, message):
    flash_mla_with_kvcache(**good_decode())
    with pytest.raises((TypeError, ValueError), match=message):
        flash_mla_with_kvcache(**good_decode() | change)


def full_call(kind):
    """A function, and arguments for it with every tensor that it takes."""
    q, rows = torch.zeros(2, 2, 4, 512), indices([[[0], [1]]] * 2)
    if kind == "prefill":
        tensors = {"q": q[0].clone(), "kv": torch.zeros(4, 1, 512), "indices": rows[0, :, None].clone()}
        tensors |= {"attn_sink": torch.zeros(4).half(), "topk_length": indices([1, 1]), "out": q[0].clone()}
        return flash_mla_sparse_fwd, tensors | {"sm_scale": 1.0}
    arguments = good_decode() | {"q": q.transpose(0, 1), "k_cache": pages(584), "out": q.clone()}
    if kind == "dense":
        paging = {"indices": None, "block_table": indices([[0], [0]]), "cache_seqlens": indices([2, 3])}
        return flash_mla_with_kvcache, arguments | paging
    arguments |= {"indices": rows.transpose(0, 1), "topk_length": indices([1, 1]), "attn_sink": torch.zeros(4).half()}
    extra = {
        "extra_k_cache": pages(584),
        "extra_indices_in_kvcache": rows.clone(),
        "extra_topk_length": indices([1, 0]),
    }
    return flash_mla_with_kvcache, arguments | extra


@pytest.mark.parametrize("kind", ["dense", "sparse", "prefill"])
def test_a_freed_tensor_is_refused_by_its_name_in_a_repeated_call(kind):
    for name in [name for name, value in full_call(kind)[1].items() if torch.is_tensor(value)]:
        call, arguments = full_call(kind)
        call(**arguments)
        arguments[name].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=f"^{name} lies outside its storage"):
            call(**arguments)


@pytest.mark.parametrize("kind", ["dense", "sparse", "prefill"])
def test_autograd_notices_that_out_was_written(kind):
    call, arguments = full_call(kind)
    for _ in range(2):
        product = (torch.ones((), requires_grad=True) * arguments["out"]).sum()
        call(**arguments)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()
