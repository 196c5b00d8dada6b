"""What is particular to the Triton back end: its planner, and that it compiles for GPUs that are not here."""

import itertools
import json

import pytest
import torch
from support import output_of
from support.cases import make_case, random_step

import pagefold as pf
from pagefold._backends.triton import tuning
from pagefold._backends.triton.records import Cut, Tile
from pagefold._contract.formats import PLAIN
from pagefold._contract.geometry import Geometry

HERE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def triton_plan(monkeypatch):
    def plan(requests, hints=None, **arguments):
        monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")
        return make_case(requests, HERE, **arguments).plan(**hints or {})._schedule

    return plan


@pytest.mark.parametrize("page_size", [16, None])
def test_planner_writes_the_same_rows_as_the_cpu(triton_plan, monkeypatch, page_size):
    for seed in range(30):
        arguments = random_step(seed, cached_drafts=seed % 5 == 4) | {
            "page_size": page_size,
            "heads": (1, 1),
            "dims": (1, 1),
        }
        rows = triton_plan(**arguments).rows.cpu()
        monkeypatch.setenv("PAGEFOLD_BACKEND", "cpu")
        assert torch.equal(rows, make_case(**arguments).plan()._schedule.rows), f"seed {seed}"


def test_a_window_costs_the_same_at_any_length(triton_plan):
    mask = pf.Mask(window=256, sink_tokens=4)
    short, long = (triton_plan([(1, length)], mask=mask, dims=(1, 1)).buffers[1] for length in (2048, 131072))
    assert short[Tile.BLOCKS] == long[Tile.BLOCKS] == 256 // 64 + 1


def test_uneven_requests_are_cut_into_equal_pieces(triton_plan, force_splits):
    force_splits(7)
    lengths = [20000, 64, 3000, 1, 700]
    _, tiles, cuts, *_ = triton_plan([(1, length) for length in lengths], dims=(1, 1)).buffers
    tiles, cuts = tiles.view(-1, len(Tile)), cuts.view(-1, len(Cut))
    blocks = tiles[: len(lengths), Tile.BLOCKS].tolist()
    assert blocks == [-(-length // 64) for length in lengths]
    done = torch.tensor([sum(blocks[:tile]) + block for tile, block in cuts[:, [Cut.TILE, Cut.BLOCK]].tolist()])
    assert done[0] == 0 and done[-1] == sum(blocks)
    assert done.diff().max() <= sum(blocks) / 7 + 2


@pytest.mark.parametrize(("requests", "splits"), [(32, False), (31, False), (20, True)])
def test_tiles_that_are_about_a_stripe_stay_whole(triton_plan, monkeypatch, requests, splits):
    monkeypatch.setattr(tuning, "gpu_of", lambda device, real=tuning.gpu_of: real(device)._replace(processors=8))
    _, _, cuts, *_ = triton_plan([(1, 2048)] * requests, heads=(1, 1), dims=(1, 1)).buffers
    cuts = cuts.view(-1, len(Cut))
    assert len(cuts) == 33 and cuts[-1, Cut.TILE] == requests and cuts[:, Cut.BLOCK].any() == splits


def test_the_list_of_work_is_as_long_for_any_lengths(triton_plan):
    small, large = (triton_plan([(1, length)] * 9, dims=(1, 1)).buffers for length in (1, 3000))
    assert [buffer.shape for buffer in small] == [buffer.shape for buffer in large]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("fp8", [False, True])
def test_the_widest_latent_fits_the_least_shared_memory(dtype, fp8):
    gpu = tuning.Gpu(86, 100, 99 * 1024)
    for heads, wide in itertools.product((1, 16, 128), (0, 1)):
        geometry = Geometry(heads, 1, 576, 512, dtype, PLAIN[torch.float8_e4m3fn if fp8 else dtype], 16, latent=True)
        assert tuning.shared_bytes(gpu, tuning.tiling(gpu, geometry, wide), geometry) <= gpu.shared_bytes


@pytest.mark.skipif(HERE == "cuda", reason="a GPU has a tiling of its own")
@pytest.mark.parametrize("splits", [1, 3])
def test_the_latent_tile_of_sm_90_masks_just_its_edges(monkeypatch, force_splits, splits):
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")
    monkeypatch.setattr(tuning, "gpu_of", lambda _: tuning.Gpu(90, 2, 227 * 1024))
    force_splits(splits)
    mask = pf.Mask(window=200, sink_tokens=3)
    case = make_case([(2, 400), (1, 70)], heads=(33, 1), dims=(280, 264), latent=True, mask=mask)
    assert "64 rows x 64 keys" in case.plan().explain()
    case.check()


# sm_86 has the least shared memory, and sm_80 no instruction for FP8.
@pytest.mark.parametrize(
    ("arch", "shared_kib", "models", "sparse"),
    [
        (86, 99, ["llama"], "packed-fp8_656"),
        (90, 227, ["llama"], "sparse-v4-16h"),
        pytest.param(80, 163, ["llama", "fp8"], "sparse-v41", marks=pytest.mark.slow),
        pytest.param(86, 99, ["llama", "512-fp32"], "packed-fp8_656", marks=pytest.mark.slow),
        pytest.param(90, 227, ["llama", "extras"], "sparse-v4-16h", marks=pytest.mark.slow),
        pytest.param(100, 227, ["llama"], "sparse-v32", marks=pytest.mark.slow),
    ],
)
def test_kernels_compile_and_fit(arch, shared_kib, models, sparse):
    variants = ["invariant-llama", "choices-llama"] * (arch == 90)
    report = json.loads(output_of("-m", "programs.compile_triton", arch, *models, sparse, *variants))
    for model in models:
        assert {kernel["name"] for kernel in report[model]} == {
            "_write_rows",
            "write_work",
            "attend_dense",
            "_merge",
            "_append",
        }
        assert all(kernel["shared"] <= shared_kib * 1024 for kernel in report[model]), report[model]
    assert any(kernel["name"] == "attend" and kernel["tensor_cores"] for kernel in report[sparse])
    assert all(kernel["shared"] <= shared_kib * 1024 for kernel in report[sparse]), report[sparse]
    decode, prefill = (kernel for kernel in report["llama"] if kernel["name"] == "attend_dense")
    others = [kernel for name in variants for kernel in report[name] if kernel["name"].startswith(("attend", "weigh"))]
    assert len(others) == 3 * (arch == 90)
    for kernel in (decode, prefill, *others):
        assert kernel["shared"] <= shared_kib * 1024
        assert kernel["tensor_cores"] and kernel["async_copies"], kernel
        assert kernel["whole_lines"] == (kernel["name"] == "attend_dense"), kernel


@pytest.mark.parametrize(
    ("arch", "shared_kib", "layout", "others"),
    [pytest.param(80, 163, "vllm-nvfp4", ["mixed"], marks=pytest.mark.slow), (90, 227, "vllm-int8_per_token", [])],
)
def test_quantised_kernels_compile_and_fit(arch, shared_kib, layout, others):
    """Neither V at byte 132 of a row nor NVFP4's scales may make a decode load single bytes."""
    report = json.loads(output_of("-m", "programs.compile_triton", arch, layout, *others))
    assert all(kernel["shared"] <= shared_kib * 1024 for kernels in report.values() for kernel in kernels), report
    kernels = {kernel["name"]: kernel for kernel in report[layout]}
    assert {"_append", "_read"} < set(kernels)
    assert kernels["attend_dense"]["tensor_cores"] and not kernels["attend_dense"]["byte_loads"], kernels


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_rotary_and_copies_compile_without_spilling(arch):
    kernels = json.loads(output_of("-m", "programs.compile_triton", arch, "writes"))["writes"]
    assert [(each["name"], each["stack"]) for each in kernels] == [("_append", 0), ("_append_packed", 0), ("_copy", 0)]
