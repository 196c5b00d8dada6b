"""`compat.flash_attn` under torch.compile(fullgraph=True), and it and a whole step under torch.export."""

import io

import pytest
import torch
from compiling.test_compile import fresh_compiler  # noqa: F401
from compiling.test_compiled_steps import one_trace_for_each_graph  # noqa: F401
from support.cases import assert_same_bits, indices, make_case
from support.flash_attn_cases import angles, cumulative, maker
from torch._dynamo.testing import CompileCounterWithBackend

import pagefold as pf
from pagefold.compat import flash_attn, flash_mla
from pagefold.compat.flash_attn import cute, sglang, v3, vllm


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def compiled(function, _):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def exported(function, tensors):
    return torch.export.export(Model(function), tuple(tensors)).module()


def exported_strictly(function, tensors):
    return torch.export.export(Model(function), tuple(tensors), strict=True).module()


def inductor(function, _):
    return torch.compile(function, fullgraph=True)


def readers(q, kv, offsets, lengths, table, slopes):
    """One call of each build, and of each way to the core."""
    k, v, rows = kv[:, :, 0], kv[:, :, 1], q.flatten(0, 1)
    parts = torch.stack((q, 2 * q)).float()
    counts, meta = table.new_ones(len(q), 4, 1), flash_mla.get_mla_metadata()[0]
    return (
        flash_attn.flash_attn_kvpacked_func(q, kv, causal=True, alibi_slopes=slopes),
        *v3.flash_attn_with_kvcache(q, k, v, cache_seqlens=5, window_size=(3, 0), return_softmax_lse=True)[:2],
        *cute.flash_attn_func(q, k, v, window_size=(None, -2), num_splits=0, return_lse=True),
        vllm.flash_attn_varlen_func(
            rows, k, v, q.shape[1], offsets, 16, None, lengths, block_table=table, out=torch.empty_like(rows)
        ),
        sglang.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, page_table=table, sinks=slopes[0]),
        *flash_mla.flash_attn_varlen_func(rows, rows[:, :2], rows[:, 2:], offsets, offsets, 3, 3),
        *flash_mla.flash_mla_with_kvcache(q, k, table, lengths, 64, meta),
        *flash_mla.flash_mla_with_kvcache(
            q, k[:, :, :1], None, None, 64, meta, indices=table[:, None].expand(-1, 3, 1)
        ),
        *v3.flash_attn_combine(parts, parts[..., 0]),
        vllm.sparse_attn_func(q, k, v, counts, counts[..., None], counts, counts[..., None] - 1),
    )


def read_tensors(device, seed=0, requests=2, length=3):
    new, table = maker(device, seed=seed), indices([[request] for request in range(requests)], device).flip(0)
    lengths = indices([9 + seed + request for request in range(requests)], device)
    tensors = new(requests, length, 4, 64), new(requests, 16, 2, 2, 64), cumulative([length] * requests, device)
    return *tensors, lengths, table, new(requests, 4).float().abs()


def writer(q, pool, k, v, cos, sin, lengths):
    return flash_attn.flash_attn_with_kvcache(q, pool[:, 0], pool[:, 1], k, v, cos, sin, lengths, causal=True)


def written_tensors(device, seed=0):
    new = maker(device, seed=seed)
    tokens = new(2, 3, 4, 64), new(2, 2, 16, 2, 64), new(2, 3, 2, 64), new(2, 3, 2, 64)
    return *tokens, *angles(16, 8, device), indices([seed, 9], device)


TRACERS = [compiled, exported, *(pytest.param(each, marks=pytest.mark.slow) for each in (exported_strictly, inductor))]


@pytest.mark.parametrize("trace", TRACERS)
def test_every_build_is_one_graph(device, trace):
    traced = trace(readers, read_tensors(device))
    for seed in (0, 1):
        tensors = read_tensors(device, seed)
        assert_same_bits(traced(*tensors), readers(*tensors))


@pytest.mark.parametrize("trace", TRACERS)
def test_a_graph_appends_to_the_callers_pool(device, trace):
    traced = trace(writer, written_tensors(device))
    for seed in (0, 1):
        given, eager = written_tensors(device, seed), written_tensors(device, seed)
        assert_same_bits((traced(*given), *given), (writer(*eager), *eager))
    if device == "cpu":
        given[-1][1], before = 14, given[1].clone()
        with pytest.raises(ValueError, match=r"^cache_seqlens\[1\] is 14"):
            traced(*given)
        assert_same_bits(given[1], before)


@pytest.mark.slow
def test_a_graph_rotates_uneven_queries_and_writes_out(device):
    def step(q, k_cache, v_cache, k, cos, sin, lengths, offsets, out):
        options = {"rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": lengths, "cu_seqlens_q": offsets}
        return v3.flash_attn_with_kvcache(q, k_cache, v_cache, k, -k, num_splits=0, out=out, **options)

    def tensors():
        q, pool, k, _, *rest = written_tensors(device)
        caches = [side.clone() for side in pool.unbind(1)]
        return q.flatten(0, 1), *caches, k, *rest, cumulative([2, 4], device), q.new_zeros(6, 4, 64)

    given, eager = tensors(), tensors()
    assert_same_bits((compiled(step, given)(*given), *given), (step(*eager), *eager))


@pytest.mark.slow
def test_shapes_and_lengths_change_without_a_new_graph():
    def step(q, kv, length):
        k, v = kv.unbind(2)
        return flash_attn.flash_attn_func(q, k, v, causal=True), v3.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=length
        )

    counter = CompileCounterWithBackend("aot_eager")
    traced = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    for requests, length in ((3, 5), (6, 7), (9, 11)):
        q, kv, *_ = read_tensors("cpu", 0, requests, length)
        assert_same_bits(traced(q, kv, length + 1), step(q, kv, length + 1))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_an_exported_call_takes_any_shape_and_can_be_saved():
    def step(q, kv, offsets):
        rows = q.flatten(0, 1)
        varlen = v3.flash_attn_varlen_func(rows, rows, rows, offsets, offsets, q.shape[1], q.shape[1], causal=True)
        return flash_attn.flash_attn_kvpacked_func(q, kv), varlen

    any_size, file = torch.export.Dim.DYNAMIC, io.BytesIO()
    shapes = ({0: any_size, 1: any_size}, {0: any_size}, {0: any_size})
    program = torch.export.export(Model(step), read_tensors("cpu", 0, 3, 5)[:3], dynamic_shapes=(shapes,))
    torch.export.save(program, file)
    file.seek(0)
    tensors = read_tensors("cpu", 1, 6, 7)[:3]
    assert_same_bits(torch.export.load(file).module()(*tensors), step(*tensors))


@pytest.mark.parametrize("trace", [exported, exported_strictly])
def test_a_step_is_exported_with_its_plan(backend, trace):
    def step(q, k, v, offsets, seq_lens, table):
        cache = pf.Cache(k, v)
        planned = pf.plan(q, cache, pf.Batch(offsets, seq_lens, table), max_query_len=q.shape[0])
        return pf.attention(q, cache, planned, return_lse=True)

    def tensors(case):
        batch = case.batch
        return case.q, case.cache.k.clone(), case.cache.v.clone(), batch.query_offsets, batch.seq_lens, batch.page_table

    first, second = (make_case(requests, backend.device) for requests in ([(3, 37), (1, 9)], [(1, 35), (3, 12)]))
    second.check(trace(step, tensors(first))(*tensors(second)))
