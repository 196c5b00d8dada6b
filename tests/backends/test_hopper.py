"""What is particular to the Hopper back end. Compiling needs NVRTC but no GPU."""

import functools
import math
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, make_case, pending_fault, random_step

import pagefold as pf
from pagefold._backends import hopper, scratch
from pagefold._backends.hopper import compiler, sparse, variant
from pagefold._backends.hopper import plan as planner
from pagefold._contract.formats import FORMATS, PLAIN
from pagefold._contract.geometry import Geometry
from pagefold._contract.schedule import demands_of

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2
LLAMA = Geometry(32, 8, 128, 128, BF16, PLAIN[BF16], 16)
HOT = {
    "128": LLAMA,
    "128-fp8": LLAMA._replace(format=PLAIN[E4M3]),
    "128-pages-of-1": LLAMA._replace(page_size=1),
    "64": Geometry(64, 8, 64, 64, BF16, PLAIN[BF16], 16),
    "192-ragged": Geometry(32, 32, 192, 128, BF16, PLAIN[BF16], None),
    "256": Geometry(16, 8, 256, 256, BF16, PLAIN[BF16], 16),
    "256-fp8": Geometry(16, 2, 256, 256, BF16, PLAIN[E4M3], 16),
    "64-fp8": Geometry(64, 8, 64, 64, BF16, PLAIN[E4M3], 16),
    "96-fp16": Geometry(32, 32, 96, 96, FP16, PLAIN[FP16], 16),
    "512": Geometry(32, 4, 512, 512, BF16, PLAIN[BF16], 16),
}
SLOW = {"128-fp8", "128-pages-of-1", "64", "192-ragged", "256"}  # the others have their widths and codings
MODELS = {
    "128": {"heads": (32, 8), "dims": (128, 128), "dtype": BF16},
    "64": {},
    "pages-of-1": {"heads": (8, 2), "dims": (128, 128), "dtype": BF16, "page_size": 1},
    "pages-of-7": {"heads": (3, 1), "dims": (256, 256), "page_size": 7},
    "256-softcap": {"heads": (4, 2), "dims": (256, 256), "dtype": BF16, "page_size": 64, "softcap": 5.0},
    "192-ragged": {"heads": (3, 3), "dims": (192, 128), "page_size": None},
    "71-heads": {"heads": (71, 1), "page_size": 48, "index_dtype": torch.int64},
    "e4m3": {"heads": (20, 4), "dims": (128, 128), "dtype": BF16, "kv_dtype": E4M3},
    "e5m2-ragged-128": {"heads": (24, 1), "dims": (128, 128), "kv_dtype": E5M2, "page_size": None},
    "e5m2-ragged": {"heads": (2, 1), "dims": (256, 256), "kv_dtype": E5M2, "page_size": None},
    "96": {"heads": (3, 3), "dims": (96, 96), "dtype": BF16},
    "192": {"heads": (8, 2), "dims": (192, 192), "page_size": 32},
    "16-240-pages-of-3": {"heads": (6, 2), "dims": (16, 240), "page_size": 3},
    "208-48-e4m3-ragged": {"heads": (6, 3), "dims": (208, 48), "dtype": BF16, "kv_dtype": E4M3, "page_size": None},
    "64-e4m3": {"heads": (16, 2), "dtype": BF16, "kv_dtype": E4M3},
    "192-e4m3-pages-of-1": {"heads": (8, 2), "dims": (192, 128), "dtype": BF16, "kv_dtype": E4M3, "page_size": 1},
    "256-e4m3": {"heads": (16, 2), "dims": (256, 256), "dtype": BF16, "kv_dtype": E4M3},
    "512": {"heads": (16, 2), "dims": (512, 512), "dtype": BF16},
    "512-e4m3-softcap": {"heads": (8, 1), "dims": (512, 512), "dtype": BF16, "kv_dtype": E4M3, "softcap": 5.0},
    "more-heads-than-processors": {"heads": (150, 150), "dims": (16, 16)},
    "int8": {"heads": (32, 8), "dims": (128, 128), "dtype": BF16, "kv_dtype": "int8_per_token"},
    "int8-fp16": {"heads": (8, 2), "dims": (128, 128), "kv_dtype": "int8_per_token"},
    "fp8-fp16-256": {"heads": (12, 1), "dims": (192, 256), "kv_dtype": "fp8_per_token", "page_size": 32},
    "nvfp4": {"heads": (32, 8), "dims": (128, 128), "dtype": BF16, "kv_dtype": "nvfp4"},
    "nvfp4-256-pages-of-5": {"heads": (4, 1), "dims": (256, 256), "kv_dtype": "nvfp4", "page_size": 5},
    "512-fp8+nvfp4": {"dims": (512, 512), "dtype": BF16, "kv_dtype": ("fp8_per_token", "nvfp4")},
    "bf16+int8-ragged": {"dims": (80, 48), "dtype": BF16, "kv_dtype": (BF16, "int8_per_token"), "page_size": None},
    "320-256": {"heads": (4, 2), "dims": (320, 256)},
    "288-96-pages-of-5": {"heads": (40, 2), "dims": (288, 96), "page_size": 5},
}

needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)
needs_nvrtc = pytest.mark.skipif(compiler.unavailable() is not None, reason="needs NVRTC")


def hopper_plan(case):
    plan = case.plan(max_query_len=1)
    assert plan.explain().startswith("hopper: "), plan.explain()
    return plan


def assert_same_bits_on_a_crowded_gpu(case):
    plan, streams = hopper_plan(case), [torch.cuda.Stream() for _ in range(8)]
    alone = case.run(plan)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
    for result in [case.run(plan) for _ in range(5)]:
        assert_same_bits(result, alone)


def assert_decode_comes_first(cubin, path):
    """Its consumers' products and its producers' copies lie ahead of all of prefill's."""
    path.write_bytes(cubin)
    code = subprocess.check_output([pytest.importorskip("triton").knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    assert max(code.index("HMMA"), code.index("UTMALDG")) < code.index("HGMMA")


def queued_jobs(plan, round):
    """By `Workspace::queues`."""
    place = 4 * ["prefix", "prefill", "widening"].index(round)
    return plan._schedule.buffers[0][demands_of(plan._capacity)[0] + place].item()


@needs_nvrtc
@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("plan/plan.cu", "128"),
        *(pytest.param("dense/attend.cu", name, marks=[pytest.mark.slow] * (name in SLOW)) for name in HOT),
    ],
)
def test_hot_variants_compile_cleanly_without_spills(source, name, tmp_path):
    cubin, report = compiler.build(source, variant.Variant(HOT[name], 132).header())
    assert not re.search("warning|Performance Loss", report), report
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    if (source, name) == ("dense/attend.cu", "128"):
        assert_decode_comes_first(cubin, tmp_path / "attend.cubin")


@needs_nvrtc
@pytest.mark.parametrize("source", [pytest.param("plan/plan.cu", marks=pytest.mark.slow), "dense/attend.cu"])
def test_the_invariant_variant_compiles_cleanly_without_spills(source):
    _, report = compiler.build(source, variant.Variant(LLAMA, 132, invariant=True).header(), invariant=True)
    assert not re.search(r"warning|Performance Loss|[1-9]\d* bytes spill", report), report


@needs_nvrtc
@pytest.mark.parametrize(
    ("geometry", "options", "most"),
    [
        pytest.param(HOT["128-fp8"], {"fp8_scores": True}, 0, marks=pytest.mark.slow),
        (LLAMA._replace(key_dim=192, value_dim=192), {"options": frozenset({"alibi_slopes"}), "bias": (BF16, True)}, 0),
        pytest.param(HOT["512"]._replace(format=PLAIN[E4M3]), {}, 48, marks=pytest.mark.slow),  # outside inner loops
        (LLAMA._replace(format=FORMATS["nvfp4"]), {}, 0),
        pytest.param(LLAMA._replace(format=FORMATS["int8_per_token"]), {"skewed": True}, 64, marks=pytest.mark.slow),
    ],
    ids=["fp8-arithmetic", "192-alibi-and-bias", "512-fp8", "nvfp4", "int8-rows"],
)
def test_further_variants_compile_cleanly_within_their_spills(geometry, options, most):
    _, report = compiler.build("dense/attend.cu", variant.Variant(geometry, 132, **options).header())
    assert not re.search("warning|Performance Loss", report), report
    assert max(map(int, re.findall(r"(\d+) bytes spill", report))) <= most, report


@needs_nvrtc
@pytest.mark.parametrize("widths", [(384, 256), (384, 128), (256, 512), (512, 256), (192, 128), (208, 128), (16, 256)])
def test_the_tightest_widths_fit_shared_memory(monkeypatch, widths):
    """The kernel's source up to that assertion."""
    ahead, assertion, _ = compiler._sources()["dense/attend.cu"].partition(b"sizeof(Shared) <= kSharedBytes);")
    sources = compiler._sources() | {"shared.cu": ahead + assertion}
    monkeypatch.setattr(compiler, "_sources", lambda: sources)
    for format in ("bfloat16", "float8_e4m3fn", "int8_per_token" if math.gcd(*widths) % 128 else "nvfp4"):
        geometry = Geometry(8, 2, *widths, BF16, FORMATS[format], 16)
        assert assertion and variant.declines(geometry) is None
        assert compiler.build("shared.cu", variant.Variant(geometry, 132).header())[0]


@needs_nvrtc
@pytest.mark.parametrize(("processors", "invariant"), [(16, False), (26, True), (144, False)])
def test_the_records_fit_on_any_number_of_processors(monkeypatch, processors, invariant):
    """The header alone holds the assertions."""
    sources = compiler._sources() | {"records.cu": b'#include "common/records.cuh"'}
    monkeypatch.setattr(compiler, "_sources", lambda: sources)
    latents = [Geometry(heads, 1, 576, 512, BF16, PLAIN[BF16], 64, True) for heads in (1, 256)]
    for geometry in (*latents, HOT["512"], LLAMA._replace(heads=1, kv_heads=1), LLAMA._replace(heads=1024)):
        assert compiler.build("records.cu", variant.Variant(geometry, processors, invariant=invariant).header())[0]
        words = variant.sizes(geometry, processors, invariant).counter_words
        assert words * variant.halves(geometry) <= scratch.SET_WORDS


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"q_dtype": torch.float32, "format": PLAIN[torch.float32]}, "float32"),
        ({"key_dim": 72, "value_dim": 72}, "72/72"),
        ({"key_dim": 272}, "272/128"),
        ({"key_dim": 80, "format": FORMATS["nvfp4"]}, "in NVFP4"),
        ({"heads": 256, "kv_heads": 1}, "256 query heads"),
    ],
)
def test_a_refusal_gives_its_reason(change, named):
    assert variant.declines(LLAMA) is None
    assert named in variant.declines(LLAMA._replace(**change))


class TestCubinCache:
    @pytest.fixture(autouse=True)
    def builds(self, monkeypatch, tmp_path):
        headers = []
        monkeypatch.setenv("PAGEFOLD_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(compiler, "_version", lambda: (13, 0))
        monkeypatch.setattr(compiler, "build", lambda _, text, __: (headers.append(text) or text.encode() * 999, ""))
        return headers

    def test_each_variant_is_built_once(self, builds):
        assert [compiler.cubin_of("plan.cu", header)[:1] for header in "abab"] == [b"a", b"b", b"a", b"b"]
        assert builds == ["a", "b"]

    def test_a_truncated_file_is_rebuilt(self, builds, tmp_path):
        whole = compiler.cubin_of("plan.cu", "a")
        (stored,) = (tmp_path / "cubins").iterdir()
        stored.write_bytes(stored.read_bytes()[:100])
        assert compiler.cubin_of("plan.cu", "a") == compiler.cubin_of("plan.cu", "a") == whole
        assert len(builds) == 2

    def test_ranks_that_start_together_leave_one_whole_file(self, tmp_path):
        with ThreadPoolExecutor(8) as ranks:
            assert set(ranks.map(lambda _: compiler.cubin_of("plan.cu", "a"), range(64))) == {b"a" * 999}
        assert len(list((tmp_path / "cubins").iterdir())) == 1

    def test_a_folder_that_cannot_be_made_costs_only_time(self, builds, tmp_path):
        (tmp_path / "cubins").touch()
        with pytest.warns(UserWarning, match=f"^PAGEFOLD_CACHE_DIR='{tmp_path}'.*File exists"):
            assert compiler.cubin_of("plan.cu", "a") == compiler.cubin_of("plan.cu", "a") == b"a" * 999
        assert len(builds) == 2

    def test_a_folder_that_others_can_write_is_not_trusted(self, builds, tmp_path):
        compiler.cubin_of("plan.cu", "a")
        (tmp_path / "cubins").chmod(0o777)
        with pytest.warns(UserWarning, match="others can write"):
            compiler.cubin_of("plan.cu", "a")
        assert len(builds) == 2

    @pytest.mark.parametrize("shared", ["", "~/.cache"])
    def test_the_default_folder_is_private_and_under_the_home(self, monkeypatch, tmp_path, shared):
        for name, value in (("PAGEFOLD_CACHE_DIR", " "), ("XDG_CACHE_HOME", shared), ("HOME", str(tmp_path))):
            monkeypatch.setenv(name, value)
        compiler.cubin_of("plan.cu", "a")
        (stored,) = tmp_path.glob(".cache/pagefold/cubins/*")
        assert [folder.stat().st_mode & 0o777 for folder in stored.parents[:2]] == [0o700, 0o700]


@pytest.mark.gpu
@needs_hopper
class TestOnHopper:
    @pytest.mark.parametrize("model", MODELS)
    def test_random_batches(self, model, force_splits):
        for seed in range(30):
            rng = random.Random(seed)
            arguments = MODELS[model] | random_step(seed, longest=rng.choice([80, 400, 900]))
            force_splits(rng.choice([None, None, 1, 2, 5]))
            case = make_case(device="cuda", **arguments)
            plan = hopper_plan(case)
            assert torch.equal(plan._schedule.rows.cpu(), make_case(**arguments).plan()._schedule.rows), f"seed {seed}"
            case.check(case.run(plan))

    @pytest.mark.parametrize(
        "requests",
        [
            [(1, 1 + 37 * index % 300) for index in range(700)],
            [(40 + index, 60 + 9 * index) for index in range(60)],
            [(1, 9000), (600, 2500), *[(1, 700)] * 30, (70, 9000), (3, 3)],
            [(100, 20000)],
            [(5 + index % 3, 20 + 41 * index) for index in range(70)],
        ],
        ids=["many-decodes", "many-prefills", "mixed", "long-prefix", "many-drafts"],
    )
    @pytest.mark.parametrize("model", [{"heads": (32, 8)}, MODELS["512"], MODELS["64-e4m3"]], ids=["64", "512", "fp8"])
    def test_more_work_than_processors(self, requests, model):
        case = make_case(requests, "cuda", **model)
        plan = hopper_plan(case)
        result = case.run(plan)
        case.check(result)
        for again in [case.run(plan) for _ in range(10)] + [case.run()]:
            assert_same_bits(again, result)

    @pytest.mark.parametrize(
        "model", ["128", "64", "pages-of-1", "256-softcap", "e4m3", "96", "64-e4m3", "512", "int8", "nvfp4"]
    )
    @pytest.mark.parametrize("splits", [None, 3])
    def test_shared_prefixes(self, model, splits, force_splits):
        """Interleaved groups, one within another, beside requests that share nothing, prefill and padding."""
        force_splits(splits)
        requests = [(1 + index % 5 // 4, 4200 + 31 * index) for index in range(60)] + [(50, 4300), (1, 4096), (1, 9)]
        case = make_case(requests, "cuda", padding=2, **MODELS[model])
        table, size = case.batch.page_table, case.cache.k.shape[1]
        table[0:60:2, : 4096 // size] = table[61, : 4096 // size] = table[0, : 4096 // size].clone()
        table[1:30:2, : 1344 // size] = table[0, : 1344 // size]
        table[31:50:2, : 2500 // size] = table[60, : 2500 // size]
        table[51, 1 : 4096 // size] = table[53, 1 : 4096 // size]  # the same but for the first page
        plan = hopper_plan(case)
        assert queued_jobs(plan, "prefix") > 0 or (splits is None and model != "128")
        result = case.run(plan)
        case.check(result)
        for again in [case.run(plan) for _ in range(5)] + [case.run()]:
            assert_same_bits(again, result)

    @pytest.mark.parametrize("requests", [[(4, 30000)], [(1, 700), (3, 9000), (4, 12000), (2, 40)]])
    def test_many_parts_fold_in_groups(self, requests):
        case = make_case(requests, "cuda", **MODELS["pages-of-1"])
        plan = hopper_plan(case)
        result = case.run(plan)
        case.check(result)
        for _ in range(10):
            assert_same_bits(case.run(plan), result)

    def test_the_halves_of_wide_heads_never_mix_up_their_scores(self):
        """A race between them shows once in some thousands of blocks."""
        case = make_case([(2000, 2000)], "cuda", **MODELS["512"])
        plan = hopper_plan(case)
        result = case.run(plan)
        case.check(result)
        for _ in range(50):
            assert_same_bits(case.run(plan), result)

    def test_a_ragged_step_of_several_chunks_of_tokens_and_requests(self):
        requests = [((0, 1, 2, 37, 1, 0, 150)[index % 7], 150 + index % 13) for index in range(30)]
        requests += [(index % 3, 2 + index % 5) for index in range(1200)]
        arguments = {"heads": (4, 1), "dtype": BF16, "page_size": None, "padding": 3}
        case = make_case(requests, "cuda", **arguments)
        plan = hopper_plan(case)
        assert torch.equal(plan._schedule.rows.cpu(), make_case(requests, **arguments).plan()._schedule.rows)
        case.check(case.run(plan))

    @pytest.mark.parametrize("dtype", [BF16, FP16])
    @pytest.mark.parametrize("rise", [0.01, 0.05, 0.1, 1.0, 1000.0, -1.0])
    def test_scores_that_climb_from_block_to_block(self, rise, dtype, force_splits):
        force_splits(1)
        case = make_case([(200, 1000)], "cuda", heads=(4, 1), dtype=dtype, page_size=None, scale=1.0)
        case.q.mul_(0.1)[..., 0] = rise
        case.cache.k[:1000, 0, 0] = torch.arange(1000, device="cuda") // 4 * 4 - 128
        case.check(case.run(hopper_plan(case)))

    @pytest.mark.parametrize("model", [{"heads": (32, 8)}, MODELS["512"]], ids=["64", "512"])
    def test_a_mixed_step_beside_a_kernel_that_holds_processors(self, model):
        """Some blocks then share a processor, one after the other, and must still take different roles."""
        case = make_case([(1, 3000)] * 8 + [(300, 900)], "cuda", **model)
        assert_same_bits_on_a_crowded_gpu(case)

    @pytest.mark.parametrize("request_index", [0, 5])
    def test_a_shared_prefix_that_changes_after_planning(self, request_index, force_splits):
        force_splits(1)
        case = make_case([(2, 700)] * 6, "cuda")
        table = case.batch.page_table
        table[:, :40] = table[0, :40].clone()
        plan, planned = hopper_plan(case), replace(case, batch=replace(case.batch, page_table=table.clone()))
        table[request_index] = table[request_index].flip(0)
        assert queued_jobs(plan, "prefix") > 0
        planned.check(case.run(plan))

    @pytest.mark.parametrize(("name", "value"), [("seq_lens", 10**6), ("first_key", -1)])
    def test_a_bad_request_may_lead_a_shared_prefix(self, name, value, force_splits):
        force_splits(1)
        case = make_case([(1, 700)] * 6, "cuda", first_key=[0] * 6)
        plan, table = hopper_plan(case), case.batch.page_table
        table[:, :40] = table[1, :40].clone()
        expected = case.run(hopper_plan(case))[0]
        getattr(case.batch, name)[0] = value
        assert queued_jobs(case.plan(reuse=plan), "prefix") > 0 and pending_fault().startswith(f"{name}[0]")
        out, _ = case.run(plan)
        assert pending_fault() and out[0].isnan().all()
        torch.testing.assert_close(out[1:], expected[1:], rtol=0, atol=4e-3)

    def test_more_sharing_than_there_is_room_for(self):
        case = make_case([(2, 600)] * 700, "cuda", heads=(32, 8))
        assert queued_jobs(hopper_plan(case), "prefix") == 0
        case.batch.page_table[:, :33] = case.batch.page_table[:3, :33].repeat(234, 1)[:700]
        plan = hopper_plan(case)
        assert queued_jobs(plan, "prefix") > 0
        case.check(case.run(plan))

    @pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
    def test_bfloat16_queries_beyond_float16_meet_an_fp8_cache(self, factor):
        case = make_case([(1, 300), (2, 77)], "cuda", scale=0.1 / factor if factor < 1 else 2e-12, **MODELS["e4m3"])
        case.q *= factor
        case.check(case.run(hopper_plan(case)))

    @pytest.mark.parametrize("factor", [2.0**-40, 2.0**35])
    @pytest.mark.parametrize("model", ["e4m3", "512-e4m3-softcap"])
    def test_such_queries_keep_a_scale_for_each_row_and_half(self, factor, model):
        case = make_case([(40, 400), (2, 90)], "cuda", scale=0.1 / factor, **MODELS[model])
        case.q *= factor
        case.q[::3] /= 1024
        case.q[::2, :, 256:] /= 64
        case.check(case.run(hopper_plan(case)))

    @pytest.mark.parametrize("model", ["e4m3", "e5m2-ragged", "192-e4m3-pages-of-1", "512-e4m3-softcap"])
    def test_fp8_arithmetic_costs_the_rounding_of_q_and_little_else(self, model):
        case = make_case([(1, 300), (150, 700), (40, 40)], "cuda", **MODELS[model])
        case.q[1::2] /= 1024
        plan = case.plan(fp8_arithmetic=True)
        assert plan.explain().partition("\n")[0].endswith("with q in FP8")

        def worst_error():
            exact, _ = case.exact()
            return ((case.run(plan)[0] - exact).norm(dim=-1) / exact.norm(dim=-1)).max()

        assert 2**-6 < worst_error() < 2**-2  # e4m3 rounds by up to 2**-4
        case.q.copy_((32 * torch.randn_like(case.q)).clamp(-128, 128).to(E4M3).float() / 32)
        assert worst_error() < 2**-7

    def test_one_plan_serves_layers_that_it_declines(self):
        case = make_case([(1, 500), (90, 200)], "cuda")
        plan = hopper_plan(case)
        unaligned = torch.nn.functional.pad(case.cache.k, (1, 0))[..., 1:]
        for layer, runs in (
            (replace(case, options={"scale": -0.1}), "triton: .*its scale"),
            (replace(case, options={"alibi_slopes": torch.rand(8, device="cuda") / 8}), "hopper: "),
            (replace(case, cache=pf.Cache(unaligned, case.cache.v)), "triton: .*its cache"),
        ):
            layer.check(layer.run(plan))
            assert re.match(runs, plan.explain())

    @pytest.mark.parametrize("model", ["128", "e4m3", "pages-of-7"])
    def test_alibi_under_every_mask_and_over_shared_prefixes(self, model, force_splits):
        model = MODELS[model] | {"alibi_slopes": torch.rand(MODELS[model]["heads"][0]) / 16}
        for seed in range(20):
            case = make_case(device="cuda", **model | random_step(seed, longest=400))
            case.check(case.run(hopper_plan(case)))
        force_splits(2)
        case = make_case([(2, 700), (1, 800), (3, 750)], "cuda", padding=1, **model)
        shared = 640 // case.cache.k.shape[1]
        case.batch.page_table[:, :shared] = case.batch.page_table[0, :shared].clone()
        plan = hopper_plan(case)
        case.check(case.run(plan))
        assert queued_jobs(plan, "prefix") > 0 and plan.explain().startswith("hopper: ")

    @pytest.mark.parametrize("processors", [16, 26])
    def test_a_slice_of_the_chip(self, processors, monkeypatch):
        """As MIG gives. Layouts follow the processors, or a call that was bound for others would be repeated."""
        monkeypatch.setattr(hopper, "processors", lambda _: processors)
        monkeypatch.setattr(planner, "_planner", functools.cache(planner._planner.__wrapped__))
        monkeypatch.setattr(sparse, "_kernels", functools.cache(sparse._kernels.__wrapped__))
        latent = {"heads": (128, 1), "dims": (576, 512), "latent": True, "scale": 0.1}
        for model in (MODELS["128"], MODELS["e5m2-ragged"], MODELS["512"], latent):
            case = make_case([(1, 3000), (40, 500), *[(2, 300)] * processors], "cuda", **model)
            plan = hopper_plan(case)
            case.check(case.run(plan))
        q, scale = case.q[:5].clone(), 0.1 + processors / 1000
        step = replace(make_case([(5, 900)], "cuda", **latent), q=q, options={"scale": scale})
        step.check(pf.sparse_attention(q, (step.cache, step.plan()), scale=scale, return_lse=True))
