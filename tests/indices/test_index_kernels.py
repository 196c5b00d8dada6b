"""What is particular to the index builders on a GPU: graphs, streams, compiling, and FlashInfer as a consumer."""

import itertools
import json
import random

import pytest
import torch
from support import output_of
from support.cases import Guarded, assert_same_bits, pending_fault
from support.deepseek_steps import Request, Step
from support.index_tensors import on_builders, placer

import pagefold as pf
from pagefold import reference
from pagefold.compat import deepseek_v4, sglang

WILD = [-(2**31), -1, 0, 3, 1000, 2**30, 2**31 - 1]


@on_builders("unchecked")
def test_unchecked_values_stay_inside(unchecked):
    rng, place = random.Random(0), placer(unchecked.device)
    table = Guarded(place([range(8)] * 3))
    for _ in range(4 if unchecked.interpreted else 100):
        rows, starts, lens, offsets = (place(rng.choices([*WILD, 1, 2, 5], k=4)) for _ in range(4))
        flat, dense = Guarded(place([0] * 9)), Guarded(place([[0] * 3] * 3))
        stride, mapping = table.view.stride(0), place([1] * 5)
        sglang.create_flashinfer_kv_indices_triton[(3,)](
            table.view, rows, lens, offsets, starts, flat.view, stride, 2, token_mapping=mapping
        )
        pending_fault()
        sglang.create_flashmla_kv_indices_triton[(3, 1)](
            table.view, rows, lens, starts, dense.view, stride, dense.view.stride(0), 2
        )
        pending_fault()
        assert set(flat.view.tolist()) <= {-1, 0, 1}

        batch = pf.Batch(offsets, lens[:3], table.view)
        lists = [Guarded(place([0] * size)) for size in (4, 9, 3, 3)]
        out = pf.indices.page_list(batch, 2)._make(guard.view for guard in lists)
        pending_fault()
        pf.indices.page_list(batch, 2, window=5, out=out)
        pending_fault()
        assert (out.indptr.diff() >= 0).all() and out.indptr[-1] <= 9 and out.indices.min() >= 0
        slots, counts = pf.indices.window_slots(batch, pf.Mask(), 2, tokens=4, width=6)
        pending_fault()
        assert slots.min() >= -1 and slots.max() < 16 and counts.min() >= 0 and counts.max() <= 6
        for guard in (table, flat, dense, *lists):
            guard.assert_intact()


class Engine:
    """Runs every builder on buffers that stay where they are, as an engine's graph does."""

    def __init__(self, device, decodes=2):
        place, self.decodes = placer(device), decodes
        self.step = Step([Request(1, 1, [])] * decodes + [Request(3, 3, [])], 4, 4)
        self.host_offsets, requests = torch.tensor(self.step.offsets), decodes + 1
        self.batch = pf.Batch(place(self.step.offsets), place([0] * requests), place([[0] * 8] * requests))
        self.builder = deepseek_v4.SparseSWAMetadataBuilder(4, 4, 64, 48, 4)
        self.flat, self.starts = place([0] * 8 * requests), place(range(0, 8 * requests, 8))
        self.rows, self.zeros = place(range(requests)), place([0] * (decodes + 3))
        self.picks = place([[0, -1, 0, -1]] * (decodes + 3))

    def advance(self, seed):
        generator, batch = torch.Generator().manual_seed(seed), self.batch
        batch.seq_lens.copy_(torch.randint(3, 9, batch.seq_lens.shape, generator=generator))
        batch.page_table.copy_(torch.randint(99, batch.page_table.shape, generator=generator))
        return self

    def run(self, **options):
        offsets, seq_lens, table = self.batch.query_offsets, self.batch.seq_lens, self.batch.page_table
        copies = {"query_start_loc_cpu": self.host_offsets, "seq_lens_cpu": self.host_offsets[1:] + 8}
        built = self.builder.build(offsets, seq_lens, table, self.zeros, **copies | options)
        owners, valid, picks, tokens = built.token_to_req_indices, built.is_valid_token, self.picks, len(self.zeros)
        pages = pf.indices.page_list(self.batch, 4, window=3)
        sglang.create_flashinfer_kv_indices_triton[(len(table),)](
            table, self.rows, seq_lens, self.starts, None, self.flat.zero_(), 8
        )
        decodes = (built.decode_swa_indices[:, 0], picks[: self.decodes], None, picks[self.decodes :])
        return [
            *(pages.indptr, pages.indices[: len(table)], pages.kv_lens, self.flat),
            *pf.indices.window_slots(self.batch, pf.Mask(window=4), 4, tokens=tokens, width=4),
            *(built.decode_swa_indices, built.prefill_swa_indices, built.prefill_gather_lens, built.replay_start),
            *deepseek_v4.compute_global_topk_indices_and_lens(picks, owners, table, 2, valid),
            *deepseek_v4.combine_topk_swa_indices(picks, offsets, seq_lens, seq_lens, 4, 2, 4, 12, 4),
            *deepseek_v4.build_flashinfer_mixed_sparse_indices(
                *decodes, offsets, seq_lens, owners, table, 4, None, 2, 4, 2, 4, True, valid
            ),
            deepseek_v4.get_compressed_slot_mapping(tokens, self.zeros, offsets, seq_lens, table, 2, 2),
            pf.indices.slots(self.batch, 4, tokens=tokens),
            words := pf.indices.tree(self.zeros - 1, offsets),
            pf.indices.positions(pf.Batch(offsets, seq_lens, tree=words), tokens=tokens),
        ]


@pytest.mark.gpu
@pytest.mark.parametrize("check", ["0", "1"])
def test_a_graph_follows_new_lengths_and_tables(monkeypatch, check):
    monkeypatch.setenv("PAGEFOLD_CHECK", check)
    engine, graph = Engine("cuda").advance(0), torch.cuda.CUDAGraph()
    engine.run()
    engine.run()  # the capture then meets calls that are remembered, and new ones
    with torch.cuda.graph(graph):
        results = engine.run()
    for seed in range(1, 4):
        engine.advance(seed)
        graph.replay()
        assert_same_bits(results, Engine("cpu").advance(seed).run())


@pytest.mark.gpu
def test_builders_wait_on_the_current_stream_and_never_sync():
    engine, later, images = Engine("cuda").advance(0), Engine("cuda").advance(1), {"mm_req_doc_ranges": {2: [(5, 7)]}}
    later.batch.seq_lens.fill_(8)
    later.run(**images)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        engine.batch.seq_lens.copy_(later.batch.seq_lens)
        engine.batch.page_table.copy_(later.batch.page_table)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = engine.run(**images)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    expected = Engine("cpu").advance(1)
    expected.batch.seq_lens.fill_(8)
    assert_same_bits(results, expected.run(**images))


@pytest.mark.gpu
def test_a_build_on_another_stream_waits_for_the_readers_of_the_last():
    engine, later = Engine("cuda").advance(0), Engine("cuda").advance(1)
    later.builder = engine.builder
    later.run()
    torch.cuda.synchronize()
    rows = engine.run()[6]
    torch.cuda._sleep(10**8)
    read = rows.clone()
    with torch.cuda.stream(torch.cuda.Stream()):
        later.run()
    torch.cuda.synchronize()
    assert_same_bits([read, rows], [Engine("cpu").advance(seed).run()[6] for seed in (0, 1)])


@pytest.mark.gpu
def test_a_replayed_build_may_have_other_offsets_but_not_another_split():
    engine, graph = Engine("cuda").advance(0), torch.cuda.CUDAGraph()
    batch, copies = engine.batch, {"query_start_loc_cpu": engine.host_offsets, "seq_lens_cpu": torch.tensor([8] * 3)}
    slots = engine.zeros.clone()
    arguments = (batch.query_offsets, batch.seq_lens, batch.page_table, slots)
    engine.builder.build(*arguments, **copies)
    with torch.cuda.graph(graph):
        engine.builder.build(*arguments, **copies)
    batch.query_offsets[3], slots[4] = 4, -1
    graph.replay()
    assert not pending_fault()
    batch.query_offsets[2] = 1
    graph.replay()
    assert pending_fault().startswith("query_start_loc_cpu ends the decodes elsewhere")


@pytest.mark.gpu
def test_without_host_copies_the_builder_syncs_once():
    engine = Engine("cuda").advance(0)
    engine.run()
    with pytest.warns(UserWarning) as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            engine.run(query_start_loc_cpu=None, seq_lens_cpu=None)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in seen) == 1


@pytest.mark.gpu
def test_no_batch_size_compiles_anything(monkeypatch):
    Engine("cuda").advance(0).run()
    monkeypatch.delattr("pagefold._backends.triton.indices.launcher.Launcher.load")
    for decodes in (1, 13, 16, 32):
        assert_same_bits(Engine("cuda", decodes).advance(1).run(), Engine("cpu", decodes).advance(1).run())


@pytest.mark.gpu
@pytest.mark.parametrize(("query_lens", "window"), [([1, 1, 1, 1], 100), ([3, 1, 70, 5], 33), ([4, 4, 4, 4], 1)])
def test_flashinfer_gives_the_same_output_from_the_short_list(query_lens, window):
    flashinfer, place = pytest.importorskip("flashinfer"), placer("cuda")
    generator, seq_lens = torch.Generator("cuda").manual_seed(0), [1000, 16, 777, 132]
    q, k, v = (
        torch.randn(*shape, 128, generator=generator, dtype=torch.bfloat16, device="cuda")
        for shape in ((sum(query_lens), 8), (256, 16, 2), (256, 16, 2))
    )
    table = torch.randperm(256, generator=generator, device="cuda").view(4, 64)
    batch = pf.Batch(place([0, *itertools.accumulate(query_lens)]), place(seq_lens), table)
    workspace = torch.zeros(2**27, dtype=torch.uint8, device="cuda")

    def attend(pages):
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
        lists = (batch.query_offsets, pages.indptr, pages.indices[: pages.indptr[-1]], pages.last_page_len)
        wrapper.plan(*lists, 8, 2, 128, 16, causal=True, window_left=window - 1, q_data_type=q.dtype)
        return wrapper.run(q, (k, v)).double()

    full, short = pf.indices.page_list(batch, 16), pf.indices.page_list(batch, 16, window=window)
    assert short.indptr[-1] < full.indptr[-1] // 4
    # The lists start FlashInfer's tiles at different keys, so each result has its own rounding of weights and output.
    exact, magnitude = (reference.attention(q, pf.Cache(k, x), batch, pf.Mask(window=window)) for x in (v, v.abs()))
    allowed = magnitude * torch.finfo(q.dtype).eps
    assert ((attend(full) - exact).abs() <= allowed).all() and ((attend(short) - exact).abs() <= allowed).all()
    too_short = pf.indices.page_list(batch, 16, window=max(window - 32, 1))
    assert window == 1 or ((attend(too_short) - exact).abs() > allowed).any()


# sm_80 gets int64 inputs with strides, and sizes that may pass int32.
@pytest.mark.parametrize("arch", [80, 90])
def test_kernels_compile_without_spills(arch):
    kernels = json.loads(output_of("-m", "programs.compile_indices", arch))
    rows = {"_list_window_slots", "_list_slot_rows", "_list_workspace_rows"}
    assert {kernel["name"] for kernel in kernels} > rows | {"_list_pages", "_copy_slices", "_describe_tokens"}
    assert not any(kernel["stack"] for kernel in kernels), kernels
    assert arch == 80 or all(kernel["wide_stores"] for kernel in kernels if kernel["name"] in rows), kernels
