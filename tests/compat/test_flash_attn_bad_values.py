"""Index values that `compat.flash_attn` refuses on the CPU are loud on a GPU, under the caller's names."""

import contextlib

import pytest
import torch
from support.cases import assert_same_bits, indices, pending_fault
from support.flash_attn_cases import angles, maker
from support.gpu import captured
from support.reported import assert_spoilt, unraised

import pagefold as pf
from pagefold._backends import faults
from pagefold.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

new = maker(dtype=torch.float32)
OFFSETS, TABLE = [0, 2, 4, 6], [[0, 1], [2, 3], [4, 5]]
RAGGED = {"q": new(6, 1, 16), "k": new(12, 1, 16), "v": new(12, 1, 16), "cu_seqlens_q": OFFSETS}
PAGED = RAGGED | {"k": new(6, 4, 1, 16), "v": new(6, 4, 1, 16), "block_table": TABLE}
RAGGED |= {"cu_seqlens_k": [1, 4, 8, 12]}
READING = {"q": new(3, 2, 1, 16), "k_cache": new(6, 4, 1, 16), "v_cache": new(6, 4, 1, 16), "cache_seqlens": [1, 2, 0]}
WRITING = READING | {"k": new(3, 2, 1, 16), "v": new(3, 2, 1, 16)}
TURNING = WRITING | dict(zip(("rotary_cos", "rotary_sin"), angles(4, 4, dtype=torch.float32), strict=True))
UNEVEN = READING | {name: new(6, 1, 16) for name in "qkv"} | {"cu_seqlens_q": OFFSETS, "cu_seqlens_k_new": OFFSETS}
SECOND, LAST, ALL = slice(2, 4), slice(4, 6), slice(6)


def on(device, arguments):
    """Copies, with lists as index tensors."""
    return {name: (indices(x) if type(x) is list else x).to(device, copy=True) for name, x in arguments.items()}


def attend(arguments):
    """`(out, lse)`, with tokens first."""
    call = flash_attn_with_kvcache if "k_cache" in arguments else flash_attn_varlen_func
    out, lse = call(**arguments, return_softmax_lse=True)
    return out.flatten(0, -3), lse.mT.flatten(0, -2)


def on_the_cpu(arguments, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("PAGEFOLD_BACKEND")
        patch.setattr("pagefold._backends.dispatch.checks_values", lambda device: True)
        return attend(arguments)


BAD = [
    (RAGGED, "cu_seqlens_q", 0, 1, ALL),
    (RAGGED, "cu_seqlens_q", 2, 1, ALL),
    (RAGGED, "cu_seqlens_q", 3, 7, LAST),
    (RAGGED, "cu_seqlens_k", 0, -1, ALL),
    (RAGGED, "cu_seqlens_k", 1, 9, ALL),
    (RAGGED, "cu_seqlens_k", 3, 13, LAST),
    (RAGGED | {"seqused_k": [3, 2, 1]}, "seqused_k", 1, 5, SECOND),
    (RAGGED | {"seqused_q": [2, 1, 2]}, "seqused_q", 1, -1, SECOND),
    (PAGED | {"seqused_k": [3, 8, 5]}, "seqused_k", 1, 9, SECOND),
    (PAGED | {"seqused_k": [3, 8, 5]}, "block_table", (1, 1), 6, SECOND),
    (PAGED | {"cu_seqlens_k": [0, 3, 11, 16]}, "cu_seqlens_k", 3, 20, LAST),
    (PAGED | {"seqused_k": [3, 8, 5], "seqused_q": [2, 1, 2]}, "seqused_k", 1, 9, SECOND),
    (RAGGED | {"seqused_k": [3, 2, 1], "gather_kv_indices": [[0, 1]] * 6}, "seqused_k", 1, 9, SECOND),
    (READING | {"page_table": TABLE}, "page_table", (1, 0), 6, SECOND),
    (READING, "cache_seqlens", 1, 5, SECOND),
    (READING | {"cache_leftpad": [1, 1, 0]}, "cache_leftpad", 1, 3, SECOND),
    (WRITING, "cache_seqlens", 1, 3, SECOND),
    (WRITING, "cache_seqlens", 1, -1, SECOND),
    (WRITING | {"cache_batch_idx": [5, 0, 2]}, "cache_batch_idx", 1, 6, SECOND),
    (WRITING | {"cache_batch_idx": [2, 0, 1], "block_table": TABLE}, "cache_batch_idx", 1, -1, SECOND),
    (WRITING | {"page_table": TABLE}, "page_table", (1, 0), -1, SECOND),
    (TURNING | {"block_table": TABLE}, "cache_seqlens", 1, 3, SECOND),
    (TURNING | {"rotary_seqlens": [2, 0, 1]}, "rotary_seqlens", 1, 3, SECOND),
    (UNEVEN, "cu_seqlens_k_new", 3, 7, LAST),
]


@pytest.mark.parametrize(("good", "name", "index", "value", "rows"), BAD, ids=[f"{each[1:4]}" for each in BAD])
def test_a_bad_value_spoils_its_request_alone(unchecked, monkeypatch, good, name, index, value, rows):
    right, given = on("cpu", good), on(unchecked.device, good)
    expected, given[name][index] = on_the_cpu(right, monkeypatch), value
    with pytest.raises(ValueError, match=rf"^{name}\b.*\[\d"):
        on_the_cpu(on("cpu", given), monkeypatch)
    with pytest.raises(ValueError, match=rf"^{name}\b(.*\[\d\]| is bad)"), unraised():
        result = attend(given)
    assert_spoilt(result, expected, rows)
    if "k_cache" in good and "k" in good:  # the bad request's page is as it was, and the others have their tokens
        request = rows.start // 2
        row = good.get("cache_batch_idx", range(3))[request]
        page = TABLE[row][0] if good.keys() & {"block_table", "page_table"} else row
        for side in ("k_cache", "v_cache"):
            right[side][page] = good[side][page]
            torch.testing.assert_close(given[side].cpu(), right[side])


def test_a_call_that_meets_its_own_report_names_the_callers_argument(unchecked):
    given = on(unchecked.device, PAGED | {"seqused_k": [3, 9, 5]})
    with pytest.raises(ValueError, match=r"^seqused_k\[1\]"):
        attend(given)[0].cpu()
        faults.raise_pending()


def test_the_core_keeps_its_own_names_after_a_call_that_lent_it_others(unchecked):
    given = on(unchecked.device, PAGED | {"seqused_k": [3, 9, 5]})
    with pytest.raises(ValueError, match=r"^seqused_k\[1\]"), unraised():
        attend(given)
    cache, batch = (
        pf.Cache(given["k"], given["v"]),
        pf.Batch(*map(given.get, ("cu_seqlens_q", "seqused_k", "block_table"))),
    )
    with pytest.raises(ValueError, match=r"^seq_lens\[1\]"), unraised():
        pf.attention(given["q"], cache, pf.plan(given["q"], cache, batch))


def test_a_request_that_outgrows_the_cache_costs_the_others_no_token(unchecked):
    given = on(unchecked.device, WRITING | {"cache_seqlens": [1, 3, 0]})
    with pytest.raises(ValueError, match=r"^cache_seqlens\[1\] is negative or too large"), unraised():
        attend(given)
    assert_same_bits((given["v_cache"][0, 1:3], given["v_cache"][2, :2]), WRITING["v"][::2].unbind())


def test_requests_and_tokens_past_one_block_of_the_kernels(unchecked, monkeypatch):
    good = {"q": new(1, 1, 16), "cu_seqlens_q": [0] + [1] * 70, "cache_seqlens": [1] * 70}
    good |= {name: new(70, 2 if name in "kv" else 4, 1, 16) for name in ("k", "v", "k_cache", "v_cache")}
    right, given = on("cpu", good), on(unchecked.device, good)
    on_the_cpu(right, monkeypatch)
    given["cache_seqlens"][66], right["v_cache"][66] = 3, good["v_cache"][66]
    attend(given)
    assert pending_fault().startswith("cache_seqlens[66]")
    assert_same_bits(given["v_cache"], right["v_cache"])


def test_a_token_that_no_query_sees_is_not_lost(unchecked):
    given = on(unchecked.device, UNEVEN | {"cu_seqlens_q": [0, 2, 2, 6], "block_table": [[0, 1], [-1, 3], [4, 5]]})
    with pytest.raises(ValueError, match=r"^block_table\[1\]"), unraised():
        assert attend(given)[0].isfinite().all()


@pytest.mark.parametrize(
    "good",
    [
        RAGGED | {"cu_seqlens_q": [0, 0, 4, 5], "seqused_k": [0, 4, 0]},
        PAGED | {"seqused_k": [0, 8, 4], "block_table": [[-1, 99], [2, 3], [4, -7]]},
        TURNING | {"cache_seqlens": [2, 2, 2], "cache_leftpad": [2, 0, 1], "cache_batch_idx": [5, 0, 2]},
        UNEVEN
        | {"cu_seqlens_k_new": [0, 3, 3, 5], "cache_seqlens": [5, 0, 3], "block_table": [[0, 1], [-1, 9], [4, 5]]},
    ],
    ids=["ragged", "paged", "full", "uneven"],
)
def test_what_the_cpu_accepts_is_served(unchecked, monkeypatch, good):
    right, given = on("cpu", good), on(unchecked.device, good)
    given = {
        name: x.long().repeat_interleave(2, -1)[..., ::2] if x.dtype == torch.int32 else x for name, x in given.items()
    }
    with unraised():
        result = attend(given)
    assert_spoilt(result, on_the_cpu(right, monkeypatch), slice(0))
    for side in right.keys() & {"k_cache", "v_cache"}:
        torch.testing.assert_close(given[side].cpu(), right[side])


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_what_is_written_may_be_an_inference_tensor_and_else_gets_a_new_version(mode):
    with mode():
        given, out = on("cpu", WRITING), torch.zeros(6, 1, 16)
    attend(given)
    assert attend(on("cpu", RAGGED) | {"out": out})[0].data_ptr() == out.data_ptr()
    for written, before in ((out, torch.zeros(())), *((given[side], WRITING[side]) for side in ("k_cache", "v_cache"))):
        assert (written != before).any() and (written.is_inference() or written._version)


def test_what_is_written_holds_no_input():
    given = on("cpu", WRITING)
    with pytest.raises(ValueError, match=r"^k_cache is written but shares memory with q"):
        attend(given | {"q": given["k_cache"][:3, :2]})
    assert_same_bits(given["k_cache"], WRITING["k_cache"])
    wide = new(12, 1, 32)  # keys with gaps are copied, so the core never sees them
    with pytest.raises(ValueError, match=r"^out is written but shares memory with k"):
        attend(on("cpu", RAGGED) | {"k": wide[..., ::2], "out": wide[:6, :, :16]})


@pytest.mark.parametrize(
    "good",
    [
        RAGGED
        | {"seqused_q": [1] * 3, "seqused_k": [1] * 3, "s_aux": new(1), "alibi_slopes": new(1), "out": new(6, 1, 16)},
        PAGED | {"seqused_k": [1] * 3},
        TURNING
        | {"cache_leftpad": [0] * 3, "cache_batch_idx": [0, 1, 2], "block_table": TABLE, "rotary_seqlens": [0] * 3},
        UNEVEN,
    ],
    ids=["ragged", "paged", "turning", "uneven"],
)
def test_every_freed_tensor_is_refused(good):
    for name in good:
        given = on("cpu", good)
        given[name].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=f"^{name} lies outside its storage"):
            attend(given)


@pytest.mark.gpu
def test_a_replayed_graph_is_loud():
    given = on("cuda", TURNING)
    graph, (out, _) = captured(lambda: attend(given))
    given["cache_seqlens"][1] = 3
    graph.replay()
    assert out.isnan().flatten(1).all(1).tolist() == [False, False, True, True, False, False]
    with pytest.raises(ValueError, match=r"^cache_seqlens\[1\] is negative or too large"):
        attend(on("cuda", TURNING))
