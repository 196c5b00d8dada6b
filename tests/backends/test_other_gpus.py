"""The hot Triton kernels, compiled for GPUs that are not here: their shared memory, spills and instructions."""

import json

import pytest
from support import output_of

SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_89": 99, "sm_100": 227, "sm_120": 99, "gfx942": 64}
ALL = "decode,decode-fp8,decode-int8,decode-nvfp4,prefill,prefill-fp8,prefill-192,prefill-256"
ALL += ",mla-16,mla-128,sparse,sparse-fp8"
# CI has time for one or two on each.
SAMPLE = "sm_75:prefill sm_80:prefill,decode-fp8 sm_89:sparse sm_100:prefill sm_120:prefill-fp8 gfx942:prefill"
MOST_SPILLS = {"sm_75": 0.3}  # of a trip's instructions. There a product is unrolled, with all its operands in float32
# Instructions in a trip, if the compiler decodes planes in registers. Otherwise they are half as many again.
LONGEST_LOOPS = {"decode-fp8": 1250, "decode-int8": 1150, "decode-nvfp4": 2300}


@pytest.mark.parametrize(
    "wanted",
    [pytest.param(SAMPLE, id="sample")]
    + [pytest.param(f"{target}:{ALL}", id=target, marks=pytest.mark.slow) for target in SHARED_KIB],
)
def test_hot_kernels_compile_and_fit(wanted):
    report = json.loads(output_of("-m", "programs.compile_targets", *wanted.split()))
    assert sum(map(len, report.values())) == wanted.count(":") + wanted.count(",")
    for target, kernels in report.items():
        for variant, kernel in kernels.items():
            name = f"{variant} for {target}: {kernel}"
            assert kernel["shared"] <= SHARED_KIB[target] * 1024, name
            assert kernel["tensor_cores"] == (target != "sm_75"), name
            assert kernel["loop"] and kernel["loop_spills"] <= kernel["loop"] * MOST_SPILLS.get(target, 0.1), name
            if variant in LONGEST_LOOPS and target not in ("sm_75", "gfx942"):
                assert kernel["loop"] <= LONGEST_LOOPS[variant], name
