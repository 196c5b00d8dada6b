"""The Hopper kernel for sparse attention. Compiling needs NVRTC but no GPU."""

import math
import re
from dataclasses import replace

import pytest
import torch
from backends.test_hopper import BF16, E4M3, FP16, needs_hopper, needs_nvrtc
from support.cases import assert_same_bits, decoded, make_case, parts_of, random_step
from support.gpu import captured
from support.sparse_cases import SparseCase, make_sparse, packed_pages

import pagefold as pf
from pagefold._backends.hopper import compiler, sparse
from pagefold._backends.triton import sparse as triton_sparse
from pagefold._contract.formats import PACKINGS
from pagefold._core.sparse import Options, attend

V32 = {"heads": 128, "dims": (576, 512)}
MODELS = {
    "v4": {"kinds": [(None, 130), (None, 300)], "heads": 64},
    "v4-fp8": {"kinds": [("fp8_584", 130), ("fp8_584", 300)], "heads": 64},
    "v41": {"kinds": [("fp8_528", 64), ("nvfp4_288", 200)], "heads": 5, "page_size": 7, "index_dtype": torch.int64},
    "v41-fp16": {"kinds": [("nvfp4_288", 70), ("fp8_584", 200)], "heads": 16, "dtype": FP16, "sinks": False},
    "v41-interleaved": {"kinds": [("fp8_528_interleaved", 64), ("nvfp4_288_interleaved", 200)], "page_size": 7},
    "no-rope-fp8": {"kinds": [("fp8_528_group128", 130)], "heads": 64},
    "plain-then-packed": {"kinds": [(None, 100), ("fp8_584", 100)], "heads": 130},
    "v32": {"kinds": [(None, 330)], "page_size": None, "pages": 90, **V32},
    "v32-fp8": {"kinds": [("fp8_656", 330)], "lens": False, **V32},
    "v32-fp4": {"kinds": [("nvfp4_352", 330)], **V32},
    "packed-then-plain": {"kinds": [("fp8_656", 65), (None, 1)], **V32, "heads": 71, "dtype": FP16},
}


@needs_nvrtc
def test_the_fullest_variant_compiles_cleanly_without_spills():
    storages = sparse.Storage("table", 64, None), sparse.Storage("slots64", 7, PACKINGS["fp8_656"])
    _, report = compiler.build("sparse/attend.cu", sparse.Variant(128, 576, BF16, storages, True).header(132))
    assert not re.search("warning|Performance Loss", report), report
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report


@pytest.mark.parametrize(
    ("tiles", "blocks", "whole", "split"),
    [(1, 10, 0, True), (1, 2, 1, False), (128, 10, 128, False), (264, 32, 264, False), (140, 10, 132, True)],
)
def test_only_a_last_round_that_leaves_processors_idle_is_split(tiles, blocks, whole, split):
    kept, pieces = sparse.cut(tiles, blocks, 64, 132)
    assert (kept, pieces > 1) == (whole, split)
    assert pieces == 1 or (pieces <= blocks and (tiles - kept) * pieces <= 132)


def with_tops(case):
    options = Options(case.options["scale"], case.options.get("sink_logits"), None, True, return_max_logits=True)
    call = attend(case.q, case.selections, options)
    return call.out, call.lse, call.max_logits


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setattr(triton_sparse, "bind", lambda *_: pytest.fail("Triton ran"))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.usefixtures("without_triton")
class TestOnHopper:
    @pytest.mark.parametrize("model", MODELS)
    def test_models_in_any_cut(self, force_splits, model):
        for tokens, splits in ((3, None), (5, 32), (270, None), (150, 3)):
            force_splits(splits)
            case = make_sparse(device="cuda", tokens=tokens, seed=tokens, **MODELS[model])
            case.check(result := case.run())
            for _ in range(5):
                assert_same_bits(case.run(), result)

    @pytest.mark.parametrize("splits", [1, 3])
    def test_the_largest_scores(self, force_splits, splits):
        force_splits(splits)
        case = make_sparse(device="cuda", tokens=140, **MODELS["v32"])
        (selection,) = case.selections
        selection.lens[1] = 0
        out, lse, tops = with_tops(case)
        case.check((out, lse))
        chosen = (torch.arange(330, device="cuda") < selection.lens[:, None]) & (selection.slots >= 0)
        keys = decoded(selection.cache)[0][selection.slots * chosen, 0]
        scores = torch.where(chosen[:, None], case.q.double() @ keys.mT, -math.inf) * case.options["scale"]
        torch.testing.assert_close(tops.double(), scores.amax(2), rtol=0, atol=2e-5)

    @pytest.mark.parametrize("model", ["v4", "v41-fp16"])
    @pytest.mark.parametrize("scale", [1e-9, 0.5, 30.0, 1e6])
    def test_scores_of_any_size(self, model, scale):
        case = make_sparse(device="cuda", tokens=4, **MODELS[model])
        case.q[..., 8:] = 0  # so that float32 sums the products exactly enough
        case.q.round_()
        replace(case, options=case.options | {"scale": scale}).check()

    @pytest.mark.parametrize(("page_size", "index_dtype"), [(16, torch.int32), (3, torch.int64), (None, torch.int32)])
    def test_a_plan_stands_for_the_keys_that_it_shows(self, page_size, index_dtype):
        tree = {"requests": [(4, 237)], "tree": [1, 3, 5, 11], "mask": pf.Mask(window=120, sink_tokens=2)}
        layout = {"heads": (16, 1), "dims": (512, 512), "page_size": page_size, "index_dtype": index_dtype}
        for step in (tree, *(random_step(seed, longest=200) for seed in range(6))):
            case = make_case(device="cuda", latent=True, **layout | step)
            case.check(pf.sparse_attention(case.q, (case.cache, case.plan()), return_lse=True, **case.options))

    def test_plans_that_differ_only_in_the_dtype_of_their_table(self):
        for index_dtype in (torch.int32, torch.int64, torch.int32):
            case = make_case([(1, 60)], "cuda", latent=True, heads=(16, 1), dims=(512, 512), index_dtype=index_dtype)
            case.check(pf.sparse_attention(case.q, (case.cache, case.plan()), return_lse=True, **case.options))

    @pytest.mark.parametrize("model", ["v4", "v32-fp8"])
    def test_any_aligned_strides_give_the_same_bits_and_stay_within_them(self, model):
        case = make_sparse(device="cuda", tokens=133, **MODELS[model])
        expected = case.run()
        q = case.q.transpose(0, 1).contiguous().transpose(0, 1)
        room = torch.ones((135, q.shape[1] + 2, 528), dtype=q.dtype, device="cuda")
        out = room[1:-1, 1:-1, 8:-8]
        strided = [replace(each, slots=each.slots.T.contiguous().T) for each in case.selections]
        assert_same_bits(pf.sparse_attention(q, *strided, out=out, return_lse=True, **case.options), expected)
        assert (out.fill_(1)._base == 1).all()

    @pytest.mark.parametrize("model", ["v32", "v32-fp8", "packed-then-plain", "v4"])
    @pytest.mark.parametrize("tokens", [3, 270])
    def test_the_parts_of_q_are_read_where_they_lie(self, model, tokens, monkeypatch):
        case = make_sparse(device="cuda", tokens=tokens, **MODELS[model])
        expected, pair = case.run(), parts_of(case.q, 512)
        with monkeypatch.context() as patch:
            patch.delattr(torch, "cat")
            result = pf.sparse_attention(pair, *case.selections, return_lse=True, **case.options)
        assert_same_bits(result, expected)

    @pytest.mark.parametrize("model", ["v4-fp8", "v41", "v41-interleaved", "no-rope-fp8", "v32-fp8"])
    def test_every_code_and_scale_decodes_as_the_reference_does(self, model):
        """Each token selects one key of random bytes with a query of zeros, so its output is that key."""
        case = make_sparse(device="cuda", tokens=35, **MODELS[model])
        generator = torch.Generator("cuda").manual_seed(0)
        for index, selection in enumerate(case.selections):
            raw = selection.cache.k
            raw.copy_(torch.randint(256, raw.shape, generator=generator, device="cuda"))
            rows = [replace(each, slots=each.slots * 0 - 1, lens=None) for each in case.selections]
            rows[index].slots[:, 0] = torch.arange(35)
            keys = decoded(selection.cache)[0][:35, 0].to(BF16)
            out = pf.sparse_attention(torch.zeros_like(case.q), *rows, scale=1.0)[:, 0]
            finite = keys.isfinite().all(1)
            assert out[~finite].isnan().all()
            torch.testing.assert_close(out[finite], keys[finite, :512], rtol=0, atol=2**-100)

    def test_another_thread_may_launch_before_the_fold(self, force_splits, monkeypatch):
        from pagefold._backends.hopper.driver import Kernel

        force_splits(3)
        case, other = (make_sparse([(None, 200)], "cuda", seed=seed) for seed in range(2))
        launch = Kernel.launch

        def launch_and_interrupt(*arguments):
            monkeypatch.setattr(Kernel, "launch", launch)
            launch(*arguments)
            other.run()

        monkeypatch.setattr(Kernel, "launch", launch_and_interrupt)
        case.check()

    def test_slots_past_4_gib(self):
        raw = packed_pages("fp8_584", 5, 16, "cuda", gap=2**30 + 2**29)
        case = make_sparse(device="cuda", **MODELS["v4-fp8"])
        expected, (first, second) = case.run(), case.selections
        raw.copy_(second.cache.k[..., 0, :])
        assert_same_bits(case.run(first, replace(second, cache=pf.Cache.packed(raw, "fp8_584"))), expected)

    def test_a_graph_follows_slots_and_lengths_that_its_own_kernels_write(self):
        case, *later = (make_sparse(device="cuda", tokens=9, seed=seed, **MODELS["v4"]) for seed in range(3))
        for each in case.selections:
            each.cache.k.normal_()
        staged = [(each.slots.clone(), each.lens.clone()) for each in case.selections]

        def step():
            for each, (slots, lens) in zip(case.selections, staged, strict=True):
                each.slots.copy_(slots), each.lens.copy_(lens)
            return case.run()

        graph, result = captured(step)
        for other in later:
            for each, (slots, lens) in zip(other.selections, staged, strict=True):
                slots.copy_(each.slots), lens.copy_(each.lens)
            graph.replay()
            case.check(result)


@pytest.mark.gpu
@needs_hopper
def test_what_it_declines_falls_to_triton():
    make_sparse([(E4M3, 20)], "cuda").check()
    case = make_sparse([(None, 20)], "cuda")
    replace(case, options=case.options | {"scale": -0.1}).check()
    SparseCase(case.q, case.selections * 3, case.options).check()
    case.check()
    shifted = case.q.new_empty(case.q.numel() + 1)[1:].view_as(case.q).copy_(case.q)
    replace(case, q=shifted).check()
