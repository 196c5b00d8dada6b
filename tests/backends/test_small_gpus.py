"""Triton's tiles on GPUs with little shared memory: 64 KiB on sm_75, and 99 KiB on sm_86 and sm_120."""

import itertools

import pytest
import torch
from support import output_of
from support.cases import FP8, make_case
from support.indexer_cases import make_index_case

from pagefold._backends.triton import sparse, tuning
from pagefold._contract.formats import PLAIN
from pagefold._contract.geometry import Geometry

SM_75, SM_86, SM_120 = (tuning.Gpu(arch, 2, kib * 1024) for arch, kib in ((75, 64), (86, 99), (120, 99)))

# A process of its own, like compile_triton.py.
COMPILE_FOR_SM_75 = """
from programs import compile_triton as harness

kernels = harness.compile_instead_of_launching(75)
harness.make_case([(40, 40)], heads=(4, 1), dims=(128, 128)).run()
harness.make_sparse([("fp8_656", 64)], tokens=1, page_size=64).run()
harness.make_case([(1, 5)], dims=(16, 16), dtype=harness.torch.bfloat16, kv_dtype=harness.torch.float8_e5m2).run()
print(*(kernel.metadata.shared for kernel in kernels if "attend" in kernel.name))
"""


@pytest.mark.slow
def test_prefill_the_widest_packed_format_and_fp8_compile_and_fit_on_sm_75():
    needs = list(map(int, output_of("-c", COMPILE_FOR_SM_75).split()))
    assert len(needs) == 3 and max(needs) <= SM_75.shared_bytes


@pytest.mark.parametrize("gpu", [SM_75, SM_86, SM_120], ids=lambda gpu: f"sm_{gpu.arch}")
def test_only_the_widest_float32_heads_on_sm_75_are_refused_and_16_bits_mend_that(gpu):
    for dtype, fp8, latent, kind in itertools.product((torch.float16, torch.float32), (0, 1), (False, True), (0, 1, 2)):
        geometry = Geometry(128, 1, 576, 512, dtype, PLAIN[FP8[0] if fp8 else dtype], 16, latent)
        if gpu == SM_75 and dtype == torch.float32 and not latent:
            with pytest.raises(ValueError, match=r"576/512 needs more than this GPU's 64 KiB.*: use float16"):
                tuning.tiling(gpu, geometry, kind)
        else:
            assert tuning.shared_bytes(gpu, tuning.tiling(gpu, geometry, kind), geometry) <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("dims", "latent", "tile", "compiled"),
    [((144, 256), False, (128, 32, 8, 3, 1), 131072), ((272, 256), True, (128, 32, 8, 2, 1), 131072)],
)
def test_the_estimate_covers_what_triton_took_for_wide_values(dims, latent, tile, compiled):
    geometry = Geometry(4, 1, *dims, torch.bfloat16, PLAIN[torch.bfloat16], 16, latent)
    assert tuning.shared_bytes(SM_86, tuning.Tiling(*tile), geometry) >= compiled


@pytest.mark.parametrize(
    ("rows", "model"), [(8, {"dims": (576, 512), "latent": True}), (2, {"dims": (384, 512), "dtype": torch.float32})]
)
def test_tiles_of_under_16_rows_are_right(monkeypatch, force_splits, rows, model):
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")
    monkeypatch.setattr(tuning, "gpu_of", lambda _: SM_75)
    force_splits(2)
    case = make_case([(3, 40)], "cuda" if torch.cuda.is_available() else "cpu", heads=(3, 1), page_size=19, **model)
    assert f" {rows} rows x 16 keys" in case.plan().explain()
    case.check()
    case.check(case.run(case.plan(invariant=True)))


def test_caches_of_two_dtypes_leave_room_for_a_second_layout_of_the_query():
    plain, fp8 = (
        Geometry(16, 1, 576, 512, torch.bfloat16, PLAIN[dtype], 64, True) for dtype in (torch.bfloat16, FP8[0])
    )
    tile = sparse.tiling(SM_86, [plain, fp8])
    assert tuning.shared_bytes(SM_86, tile, plain) + tile.rows * 576 * 2 <= SM_86.shared_bytes


def test_an_indexer_that_sm_75_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")
    monkeypatch.setattr(tuning, "gpu_of", lambda _: SM_75)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with pytest.raises(ValueError, match="64 KiB of shared memory: pass fewer heads in a group"):
        make_index_case([(1, 20)], device, heads=65).check_scores()
    make_index_case([(1, 20)], device, heads=64).check_scores()
