"""What keeps `compat.flash_attn` quick: its one launch for new tokens, its plans' sizes, and what it remembers."""

import math

import pytest
import torch
from support.cases import Guarded, assert_same_bits, indices
from support.flash_attn_cases import angles, check, cumulative, maker, rotated

from pagefold._contract.calls import AppendCall, PlanCall, RotaryCall
from pagefold._core.memo import checked_calls
from pagefold.compat.flash_attn import _keywords, _run, flash_attn_varlen_func, flash_attn_with_kvcache, v3


@pytest.mark.parametrize(
    ("count", "heads", "dims", "dtype", "pairs", "options"),
    [
        (1, (4, 2), (64, 64), torch.bfloat16, 0, {}),
        (3, (2, 1), (48, 16), torch.float16, 8, {"causal": True}),
        (2, (6, 3), (32, 32), torch.float16, 16, {"rotary_interleaved": False}),
        pytest.param(5, (40, 20), (128, 128), torch.bfloat16, 32, {"causal": True}, marks=pytest.mark.slow),
        pytest.param(2, (4, 2), (64, 64), torch.float8_e4m3fn, 0, {}, marks=pytest.mark.slow),
    ],
)
def test_even_tokens_take_no_append(unchecked, on_call, count, heads, dims, dtype, pairs, options):
    device, (heads, kv_heads), seen = unchecked.device, heads, []
    new, cached, table = maker(device, dtype), [15, 0], [[3, 1], [2, -1]]
    on_call(lambda call: seen.append(type(call)))
    q, k = new(2, count, heads + kv_heads, dims[0]).split((heads, kv_heads), 2)
    v, pools = new(2, count, kv_heads, dims[1]), [Guarded(new(4, 16, kv_heads, dim)) for dim in dims]
    keys, values = (pool.view.clone() for pool in pools)
    rotary, causal = angles(32, pairs, device, dtype) if pairs else (None, None), options.get("causal", False)
    given = indices(cached, device), None, None, indices(table, device)
    caches = [pool.view for pool in pools]
    result = flash_attn_with_kvcache(q, *caches, k, v, *rotary, *given, return_softmax_lse=True, **options)
    assert not {AppendCall, RotaryCall} & set(seen)

    requests = []
    for r, first in enumerate(cached):
        own_q, own_k, places = q[r], k[r], first + torch.arange(count)
        if pairs:
            interleaved = options.get("rotary_interleaved", True)
            own_q = rotated(own_q, *rotary, places if causal else places[:1].expand(count), interleaved)
            own_k = rotated(own_k, *rotary, places, interleaved).to(device)
        for index, key in enumerate(places.tolist()):
            keys[table[r][key // 16], key % 16], values[table[r][key // 16], key % 16] = own_k[index], v[r, index]
        requests.append((own_q, *(side.float()[table[r]].flatten(0, 1)[: first + count] for side in (keys, values))))
    assert_same_bits(caches, [keys, values])
    check(*result, requests, causal=causal)
    for pool in pools:
        pool.assert_intact()


def test_new_tokens_that_lie_in_the_cache_are_read_first(unchecked):
    new = maker(unchecked.device)
    q, pool, lengths = new(1, 3, 2, 16), new(2, 1, 16, 1, 16), indices([1], unchecked.device)
    for fresh in (new(2, 1, 16, 1, 16)[:, :, :3], pool[:, :, :3]):
        expected = fresh.clone()
        flash_attn_with_kvcache(q, *pool, *fresh, cache_seqlens=lengths)
        assert_same_bits(pool[:, :, 1:4], expected)


@pytest.mark.parametrize("causal", [False, True])
def test_chunks_after_padding_plan_a_row_of_the_table_for_each_request(backend, on_call, causal):
    """Neither the padding nor the pages of earlier chunks may be read."""
    device, planned = backend.device, []
    new, pads, lengths = maker(device), [5, 18], [90, 47]
    on_call(lambda call: isinstance(call, PlanCall) and planned.append(call.schedule.page_table.shape))
    q, (k, v), table = new(2, 35, 4, 64), new(2, 2, 96, 2, 64), torch.arange(12, device=device).view(2, 6)
    requests = [(q[r], k[r, pads[r] : lengths[r]].clone(), v[r, pads[r] : lengths[r]].clone()) for r in range(2)]
    table[0, :3], v[0, :53], v[1, :18], v[1, 47:] = -1, math.nan, math.nan, math.nan
    options = {"causal": causal, "attention_chunk": 12}
    given = {"cache_seqlens": indices(lengths, device), "cache_leftpad": indices(pads, device), "page_table": table}
    caches = (side.view(12, 16, 2, 64) for side in (k, v))
    check(*flash_attn_with_kvcache(q, *caches, return_softmax_lse=True, **given, **options), requests, **options)
    assert planned == [(2, 6)]


def test_ragged_keys_lie_where_their_offsets_say(backend):
    device, (query_lens, key_lens) = backend.device, ([2, 0, 40, 1], [19, 3, 50, 0])
    q, (k, v) = maker(device)(43, 4, 64), maker(device, seed=1)(2, 80, 2, 64)
    v[:5], v[24:27], v[77:] = math.nan, math.nan, math.nan
    offsets = cumulative(query_lens, device), cumulative(key_lens, device, start=5)
    result = flash_attn_varlen_func(q, k, v, *offsets, causal=True, return_softmax_lse=True)
    parts = q.split(query_lens), *(side[5:77].split(key_lens) for side in (k, v))
    check(*result, zip(*parts, strict=True), causal=True)


def test_later_steps_are_neither_parsed_nor_checked(monkeypatch):
    new, slow = maker(), []
    checked_calls.clear()
    for module, name in ((_keywords, "_parsed"), (_run, "check")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real: slow.append(1) or real(*given))
    for length in (5, 9, 14):
        q, (k, v) = new(2, 1, 4, 16), new(2, 2, 16, 2, 16)
        out, lse, *_ = v3.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=length, max_seqlen_q=length, window_size=[20, 0], return_softmax_lse=True
        )
        check(out, lse, zip(q, k[:, :length], v[:, :length], strict=True))
    assert len(slow) == 2


def test_what_is_remembered_stands_for_no_other_call():
    new, offsets = maker(), cumulative([3, 3])
    q, k, v = new(3, 6, 2, 16)

    def attend(k=k, v=v, cu_seqlens_k=offsets, **options):
        result = flash_attn_varlen_func(q, k, v, offsets, cu_seqlens_k, return_softmax_lse=True, **options)
        keys = (side.split(cu_seqlens_k.diff().tolist()) for side in (k, v))
        check(*result, zip(q.split(3), *keys, strict=True), **options)

    attend(v=k, causal=True, window_size=(1, 0))  # tensors that are given twice
    attend(cu_seqlens_k=cumulative([1, 5]), causal=True, window_size=(1, 0))
    attend(v=Guarded(v).view, causal=True, window_size=(1, 0))
    attend(causal=False, window_size=(2, 1))
    for bad in ({"causal": 1}, {"window_size": (True, 0)}, {"window_size": (1.0, 0)}):
        with pytest.raises(TypeError, match=f"^{next(iter(bad))}"):
            attend(**{"causal": True, "window_size": (1, 0)} | bad)
    attend(causal=True, window_size=(1, 0))
    freed = k.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^k lies outside its storage"):
        attend(k=freed, causal=True, window_size=(1, 0))
