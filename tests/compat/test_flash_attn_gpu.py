"""`compat.flash_attn` on a GPU: beside the real FlashAttention 3, without a sync, and in a graph."""

import functools

import pytest
import torch
from support.cases import assert_same_bits, indices
from support.flash_attn_cases import angles, cumulative, maker
from support.gpu import DELAY_CYCLES, captured, no_synchronising

from pagefold._contract.calls import PlanCall
from pagefold.compat import flash_attn
from pagefold.compat.flash_attn import _kept, cute, v3, vllm

pytestmark = pytest.mark.gpu

# The `fa3-fwd` wheel has bfloat16 alone, and no pages, windows or chunks.
OPTIONS = [{}, {"causal": True}, {"causal": True, "softmax_scale": 0.2, "softcap": 5.0}]


@pytest.fixture
def upstream():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return pytest.importorskip("fa3_fwd_interface")


@pytest.fixture
def new():
    return maker("cuda", torch.bfloat16)


def assert_agree(ours, theirs, magnitude, lse_error=1e-4):
    """`magnitude` is the result with |v| for v. Each side may be off by an epsilon of it, as in `Case.check`."""
    assert ours[0].shape == theirs[0].shape and ours[0].dtype == theirs[0].dtype
    allowed = (2 * torch.finfo(torch.bfloat16).eps + 2 * lse_error) * magnitude.float()
    assert ((ours[0].float() - theirs[0].float()).abs() <= allowed).all()
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=lse_error)


def lse_error(options):
    """Upstream's soft cap uses the hardware's tanh, which has 11 bits."""
    return 1e-4 + 2 * 2**-11 * options.get("softcap", 0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("query_len", "seq_len"), [(1, 700), (300, 300), (130, 517), (200, 70)])
def test_equal_lengths_match_upstream(upstream, new, query_len, seq_len, options):
    q, (k, v) = new(3, query_len, 8, 128), new(2, 3, seq_len, 2, 128)
    ours, theirs = (each.flash_attn_func(q, k, v, return_attn_probs=True, **options) for each in (flash_attn, upstream))
    assert_agree(ours, theirs, flash_attn.flash_attn_func(q, k, v.abs(), **options), lse_error(options))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("used", [None, [500, 60, 1, 33]])
def test_ragged_requests_match_upstream(upstream, new, used, options):
    q, (k, v) = new(340, 8, 64), new(2, 905, 2, 64)
    lengths = indices([0, 1, 201, 205, 340], "cuda"), indices([5, 605, 805, 807, 905], "cuda"), 200, 600
    given = options | {"seqused_k": used and indices(used, "cuda")}
    ours, theirs = (
        each.flash_attn_varlen_func(q, k, v, *lengths, return_attn_probs=True, **given)
        for each in (flash_attn, upstream)
    )
    assert_agree(ours, theirs, flash_attn.flash_attn_varlen_func(q, k, v.abs(), *lengths, **given), lse_error(options))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("interleaved", [None, False, True], ids=["no-rotary", "halves", "interleaved"])
@pytest.mark.parametrize("query_len", [1, 7])
def test_an_append_matches_upstream(upstream, new, query_len, interleaved, causal):
    q, (k, v), pool = new(3, query_len, 8, 128), new(2, 3, query_len, 2, 128), new(2, 5, 512, 2, 128)
    arguments = {
        "cache_seqlens": indices([40, 255, 500], "cuda"),
        "cache_batch_idx": indices([4, 0, 2], "cuda"),
        "cache_leftpad": indices([0, 17, 300], "cuda"),
        "causal": causal,
    }
    if interleaved is not None:  # both round a float32 rotation, which these angles make exact
        cos, sin = angles(512, 32, "cuda", torch.bfloat16)
        arguments |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    our_pool, their_pool = pool.clone(), pool.clone()
    ours = flash_attn.flash_attn_with_kvcache(q, *our_pool, k=k, v=v, return_softmax_lse=True, **arguments)
    theirs = upstream.flash_attn_with_kvcache(q, *their_pool, k=k, v=v, return_softmax_lse=True, **arguments)
    torch.testing.assert_close(our_pool, their_pool, rtol=0, atol=0)
    assert_agree(ours, theirs, flash_attn.flash_attn_with_kvcache(q, pool[0], pool[1].abs(), k, v.abs(), **arguments))


def test_nothing_synchronises(new):
    q, (k, v), pool = new(2, 3, 8, 64), new(2, 2, 3, 2, 64), new(2, 6, 16, 2, 64)
    offsets, lengths, rows = (indices(values, "cuda") for values in ([0, 3, 6], [3, 2], [1, 0]))
    table, rotary = indices([[0, 1, 2], [5, 4, 3]], "cuda"), angles(48, 16, "cuda")
    packed = [each.flatten(0, 1) for each in (q, k, v)]

    def calls():
        return (
            flash_attn.flash_attn_func(q, k, v, causal=True),
            flash_attn.flash_attn_varlen_func(*packed, offsets, offsets, offsets[1], offsets[1]),
            flash_attn.flash_attn_varlen_func(*packed, offsets, offsets, seqused_q=lengths, seqused_k=lengths),
            flash_attn.flash_attn_varlen_func(packed[0], *pool, offsets, seqused_k=lengths, block_table=table),
            flash_attn.flash_attn_with_kvcache(q, *pool, k, v, *rotary, lengths, rows, rows, table, causal=True),
            flash_attn.flash_attn_with_kvcache(q, *pool, cache_seqlens=2),
            flash_attn.flash_attn_with_kvcache(q, *pool, cache_seqlens=lengths, cache_leftpad=rows, attention_chunk=2),
            cute.flash_attn_varlen_func(q, *pool, page_table=table, window_size=(-1, 3), num_splits=0)[0],
        )

    calls()
    expected = calls()
    with no_synchronising():
        results = calls()
    assert_same_bits(results, expected)


def test_a_graph_of_a_decode_follows_new_lengths(new):
    q, (k, v), pool = new(2, 1, 8, 128), new(2, 2, 1, 2, 128), new(2, 2, 256, 2, 128)
    lengths, rotary = indices([1, 1], "cuda"), angles(256, 64, "cuda")
    graph, out = captured(lambda: flash_attn.flash_attn_with_kvcache(q, *pool, k, v, *rotary, lengths))
    for values in ([200, 0], [17, 255]):
        lengths.copy_(indices(values))
        eager_pool = pool.clone()
        expected = flash_attn.flash_attn_with_kvcache(q, *eager_pool, k, v, *rotary, lengths)
        graph.replay()
        assert_same_bits((out, pool), (expected, eager_pool))


def test_one_split_of_long_ragged_keys_has_the_same_bits_in_any_step(new):
    """They pass several of the long segments, which a lone token splits and a prefill does not."""
    q, (k, v) = new(1500, 32, 128), new(2, 70_000, 8, 128)

    def attend(rows, query_lens, key_lens, **options):
        offsets = cumulative(query_lens, "cuda"), cumulative(key_lens, "cuda")
        return v3.flash_attn_varlen_func(
            rows, k, v, *offsets, None, None, causal=True, return_attn_probs=True, **options
        )

    out, lse = attend(q, [1400, 100], [49_200, 20_000])
    for first, end in ((1399, 1400), (1351, 1353), (1000, 1360)):
        own, own_lse = attend(q[first:end], [end - first], [47_800 + end])
        assert_same_bits((own, own_lse.flatten()), (out[first:end], lse[:, first:end].flatten()))
    split = attend(q, [1400, 100], [49_200, 20_000], num_splits=0)
    v.abs_()
    assert_agree((out, lse), split, attend(q, [1400, 100], [49_200, 20_000], num_splits=0)[0])


def kernels_of(call):
    call(), call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def test_the_usual_calls_take_few_launches(new):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    q, (k, v), pool = new(2, 1, 8, 64), new(2, 2, 2, 40, 64).transpose(2, 3), new(2, 6, 16, 2, 64)
    offsets, lengths, table = (indices(values, "cuda") for values in ([0, 1, 2], [30, 2], [[0, 1, 2], [5, 4, 3]]))
    assert kernels_of(lambda: flash_attn.flash_attn_func(q, k, v, causal=True)) == ["attend"]
    for call in (
        lambda: v3.flash_attn_with_kvcache(q, *pool, cache_seqlens=lengths, page_table=table),
        lambda: vllm.flash_attn_varlen_func(q[:, 0], *pool, 1, offsets, 30, seqused_k=lengths, block_table=table),
        lambda: flash_attn.flash_attn_varlen_func(q[:, 0], k[:, 0], v[:, 0], offsets, offsets),
    ):
        assert kernels_of(call) == ["plan", "attend"]
    new_k, rotary = new(2, 1, 2, 64), angles(48, 16, "cuda")
    cached = {"k": new_k, "v": new_k, "cache_seqlens": lengths, "block_table": table}
    for options in (cached, cached | {"rotary_cos": rotary[0], "rotary_sin": rotary[1]}):
        call = functools.partial(flash_attn.flash_attn_with_kvcache, q, *pool, **options)
        assert kernels_of(call) == ["_append_even", "plan", "attend"]


def test_a_graph_keeps_the_plan_of_its_shapes_when_others_displace_it(new, on_call, monkeypatch):
    q, (k, v), planned = new(2, 3, 8, 64), new(2, 2, 40, 2, 64), []
    monkeypatch.setattr(_kept, "_MOST_VALUES", 8)
    on_call(lambda call: isinstance(call, PlanCall) and planned.append(len(call.schedule.rows)))
    graph, out = captured(lambda: flash_attn.flash_attn_func(q, k, v, causal=True))
    assert planned == [6]
    for length in range(1, 30):
        flash_attn.flash_attn_func(q, k[:, :length], v[:, :length])
    assert len(_kept._entries) == 8
    q.neg_()
    graph.replay()
    assert_same_bits(out, flash_attn.flash_attn_func(q, k, v, causal=True))


def test_shapes_that_are_first_met_in_a_capture_are_not_kept(new):
    q, (k, v), graph = new(2, 3, 8, 64), new(2, 2, 40, 2, 64), torch.cuda.CUDAGraph()
    flash_attn.flash_attn_func(q, k, v)
    with torch.cuda.graph(graph):
        out = flash_attn.flash_attn_func(q, k[:, :37], v[:, :37])
    eager = flash_attn.flash_attn_func(q, k[:, :37], v[:, :37])
    graph.replay()
    assert_same_bits(out, eager)


def test_a_stream_waits_for_the_plan_that_a_slower_one_is_making(new):
    q, (k, v) = new(3, 5, 8, 64), new(2, 3, 41, 2, 64)
    flash_attn.flash_attn_func(q[:2], k[:2], v[:2])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        slow = flash_attn.flash_attn_func(q, k, v)
    with torch.cuda.stream(torch.cuda.Stream()):
        quick = flash_attn.flash_attn_func(q, k, v)
    torch.cuda.synchronize()
    assert_same_bits(quick, slow)


def test_inductor_replays_the_call_in_graphs_of_its_own(new):
    q, (k, v) = new(2, 7, 8, 64), new(2, 2, 43, 2, 64)
    step = torch.compile(lambda q: flash_attn.flash_attn_func(q, k, v), fullgraph=True, mode="reduce-overhead")
    for factor in range(4):
        assert_same_bits(step(q * factor).clone(), flash_attn.flash_attn_func(q * factor, k, v))
