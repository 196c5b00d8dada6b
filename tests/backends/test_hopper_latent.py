"""The Hopper kernel for latent caches. Compiling needs NVRTC but no GPU."""

import operator
import random
import re
from dataclasses import replace

import pytest
import torch
from backends.test_hopper import (
    BF16,
    E4M3,
    E5M2,
    assert_same_bits_on_a_crowded_gpu,
    hopper_plan,
    needs_hopper,
    needs_nvrtc,
)
from support.cases import Guarded, assert_same_bits, indices, make_case, pending_fault, random_step
from support.gpu import captured, replayed
from support.sharding import shard_of

import pagefold as pf
from pagefold._backends.hopper import compiler, own_code, variant
from pagefold._contract.formats import PLAIN
from pagefold._contract.geometry import Geometry

DEEPSEEK = Geometry(128, 1, 576, 512, BF16, PLAIN[BF16], 64, latent=True)
HOT = {
    "128": DEEPSEEK,
    "16-fp8-pages-of-1": DEEPSEEK._replace(heads=16, page_size=1, format=PLAIN[E4M3]),
    "320": DEEPSEEK._replace(heads=32, key_dim=320, value_dim=256),
}
MODELS = {
    "128": {"heads": (128, 1), "dtype": BF16, "page_size": 64},
    "16": {"heads": (16, 1), "dtype": BF16, "page_size": 64},
    "71-softcap": {"heads": (71, 1), "softcap": 5.0, "index_dtype": torch.int64},
    "130": {"heads": (130, 1), "dtype": BF16},
    "256": {"heads": (256, 1), "kv_dtype": E4M3},
    "5-pages-of-7": {"heads": (5, 1), "dtype": BF16, "page_size": 7},
    "24-e4m3": {"heads": (24, 1), "dtype": BF16, "kv_dtype": E4M3},
    "512": {"heads": (8, 1), "dims": (512, 512), "page_size": 48},
    "512-e5m2-ragged": {"heads": (1, 1), "dims": (512, 512), "kv_dtype": E5M2, "page_size": None},
    "320": {"heads": (32, 1), "dims": (320, 256), "dtype": BF16},
    "320-e4m3-paired": {"heads": (96, 1), "dims": (320, 256), "dtype": BF16, "kv_dtype": E4M3},
    "256-e4m3-pages-of-3": {"heads": (4, 1), "dims": (256, 256), "kv_dtype": E4M3, "page_size": 3},
}


def latent_case(requests, model, **arguments):
    return make_case(requests, "cuda", latent=True, **{"dims": (576, 512)} | MODELS[model] | arguments)


def latents_of(case):
    return case.cache.k[..., 0, :]


def with_latents(case, kv):
    return replace(case, cache=pf.Cache.latent(kv, 512, kv_scale=case.cache.k_scale))


@needs_nvrtc
@pytest.mark.parametrize(("source", "name"), [("plan/plan.cu", "128"), *(("mla/attend.cu", name) for name in HOT)])
def test_hot_variants_compile_cleanly_without_spills(source, name):
    cubin, report = compiler.build(source, variant.Variant(HOT[name], 132).header())
    addressable, code_bytes = own_code.addressable(cubin)
    assert len(cubin) // 2 < code_bytes < len(cubin) and sum(map(operator.ne, cubin, addressable)) == 1
    assert not re.search(r"warning|Performance Loss|[1-9]\d* bytes spill", report), report


@needs_nvrtc
def test_the_invariant_variant_compiles_cleanly():
    """Its fold spills a few registers, once for each segment."""
    _, report = compiler.build("mla/attend.cu", variant.Variant(HOT["128"], 132, invariant=True).header(), True)
    assert not re.search("warning|Performance Loss", report), report


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"q_dtype": torch.float32, "format": PLAIN[torch.float32]}, "float32"),
        ({"key_dim": 128, "value_dim": 128}, "128/128"),
        ({"heads": 257}, "257 heads"),
    ],
)
def test_a_refusal_gives_its_reason(change, named):
    assert variant.declines(DEEPSEEK) is None
    assert named in variant.declines(DEEPSEEK._replace(**change))


@pytest.mark.gpu
@needs_hopper
class TestOnHopper:
    @pytest.mark.parametrize("model", MODELS)
    def test_random_batches(self, model, force_splits):
        for seed in range(24):
            rng = random.Random(seed)
            force_splits(rng.choice([None, None, 1, 2, 5, 132]))
            sinks = {"sink_logits": torch.randn(MODELS[model]["heads"][0])} if seed % 3 == 0 else {}
            case = latent_case(model=model, **random_step(seed, longest=rng.choice([80, 400])), **sinks)
            if seed % 4 == 1 and case.batch.page_table is not None:
                case = shard_of(case, seed % 3, 3)
            case.check(case.run(hopper_plan(case)))

    @pytest.mark.parametrize("model", ["128", "16"])
    @pytest.mark.parametrize(
        "requests",
        [
            [(1, 1 + 37 * index % 300) for index in range(150)],
            [(2, 1500)] * 12,
            [(1, 9000), (9, 2500), *[(1, 700)] * 10, (3, 3)],
            [(1, 20000)],
            [(1, 700)],
            [(600, 650)],
        ],
        ids=["many", "drafts", "mixed", "long", "short", "prefill"],
    )
    def test_every_way_of_cutting_repeats_its_bits(self, model, requests):
        case = latent_case(requests, model)
        plan = hopper_plan(case)
        result = case.run(plan)
        case.check(result)
        for again in [case.run(plan) for _ in range(5)] + [case.run()]:
            assert_same_bits(again, result)

    @pytest.mark.parametrize("model", ["128", "16"])
    def test_holders_that_cannot_run_together_still_fold(self, model, force_splits):
        """Beside kernels that hold processors, the last blocks start only when the first have given up waiting."""
        force_splits(132)
        case = latent_case([(1, 9000), (1, 5000)], model)
        assert_same_bits_on_a_crowded_gpu(case)

    @pytest.mark.parametrize("model", ["16", "512"])
    def test_scores_that_climb_from_block_to_block(self, model, force_splits):
        force_splits(1)
        case = latent_case([(3, 960)], model, scale=1.0)
        kv = latents_of(case)
        pages = case.batch.page_table[0, : 960 // kv.shape[1]].long()
        kv[pages, :, -1] = (torch.arange(960, device="cuda") // 4 * 4 - 128).view(len(pages), -1).to(kv.dtype)
        case.q.mul_(0.1)
        for rise in (0.01, 0.1, 1.0, 1000.0, -1.0):
            case.q[..., -1] = rise
            case.check(case.run(hopper_plan(case)))

    @pytest.mark.parametrize("model", ["128", "71-softcap", "24-e4m3"])
    def test_strided_tensors_and_bad_pages_stay_in_bounds(self, model):
        case = latent_case([(2, 200), (1, 300), (2, 130)], model)
        expected, _ = case.run(hopper_plan(case))
        q, kv, out, table = map(Guarded, (case.q, latents_of(case), expected, case.batch.page_table))
        table.view[1, :4] = indices([-1, len(kv.view), 2**31 - 1, -(2**31)])
        case = replace(with_latents(case, kv.view), q=q.view, batch=replace(case.batch, page_table=table.view))
        pf.attention(case.q, case.cache, hopper_plan(case), out=out.view.zero_(), **case.options)
        assert out.view[2].isnan().all() and pending_fault().startswith("page_table[1] ")
        assert_same_bits(out.view[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])
        out.assert_intact()

    @pytest.mark.parametrize("model", ["16", "24-e4m3"])
    def test_pages_beyond_32_bits(self, model):
        case = latent_case([(1, 100)], model)
        kv = latents_of(case)
        shift = 2**32 // kv[0].nbytes
        pool = kv.new_empty(shift + len(kv), *kv.shape[1:])
        pool[shift:] = kv
        far = replace(with_latents(case, pool), batch=replace(case.batch, page_table=case.batch.page_table + shift))
        assert_same_bits(far.run(hopper_plan(far)), case.run())

    @pytest.mark.parametrize("model", ["128", "16"])
    def test_a_graph_follows_new_lengths(self, model):
        case = latent_case([(2, 3000)] * 4, model, padding=2)
        case.q.normal_()
        plan = hopper_plan(case)
        graph, result = captured(lambda: case.run(case.plan(reuse=plan)))
        for offsets, seq_lens in (
            ([0, 1, 2, 3, 4], [3000, 3, 0, 0]),
            ([0, 7, 7, 9, 10], [2000, 5, 65, 2999]),
            ([0, 0, 0, 0, 0], [5, 5, 5, 5]),
        ):
            case.batch.query_offsets.copy_(indices(offsets))
            case.batch.seq_lens.copy_(indices(seq_lens))
            case.check(replayed(graph, result))

    def test_one_plan_serves_fewer_rows_and_layers_that_it_declines(self):
        case = latent_case([(3, 1500), (6, 900)], "16")
        plan = hopper_plan(case)
        whole = case.run(plan)
        out, lse = replace(case, q=case.q[:5]).run(plan)
        assert out[3:].isnan().all() and pending_fault().startswith("q lacks rows")
        assert_same_bits([out[:3], lse[:3]], [part[:3] for part in whole])
        unaligned = with_latents(case, torch.nn.functional.pad(latents_of(case), (1, 0))[..., 1:])
        unaligned.check(unaligned.run(plan))
        assert_same_bits(case.run(plan), whole)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("model", ["16", "130", "24-e4m3", "5-pages-of-7", "512"])
def test_the_parts_of_q_are_read_where_they_lie(model, monkeypatch):
    case = latent_case([(1, 700), (9, 130), (1, 3)], model)
    plan = hopper_plan(case)
    expected, latent = case.run(plan), case.q[..., :512].transpose(0, 1).contiguous().transpose(0, 1)
    rope = torch.cat([torch.full_like(case.q[..., :128], torch.nan), case.q[..., 512:]], 2)[..., 128:]
    with monkeypatch.context() as patch:
        patch.delattr(torch, "cat")
        result = pf.attention((latent, rope), case.cache, plan, return_lse=True, **case.options)
    assert_same_bits(result, expected)
