"""Choosing an instruction set, and finding the native core."""

import platform
from pathlib import Path

import pytest
import torch
from support.cases import ISAS, make_case

import pagefold as pf
from pagefold._backends import cpu
from pagefold._backends.cpu import library


def test_supported_isas_come_newest_first_and_end_with_portable():
    supported = cpu.supported_isas()
    assert supported and supported == ISAS[-len(supported) :]


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_detection_agrees_with_the_operating_system():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    needs = {"amx": avx512 | {"avx512vbmi", "avx512_bf16", "amx_tile", "amx_bf16"}}
    needs |= {"avx512_bf16": avx512 | {"avx512vbmi", "avx512_bf16"}, "avx512": avx512, "avx2": avx2}
    needs |= {"neon_bf16": {"asimd", "bf16"}, "neon": {"asimd"}, "portable": set()}
    assert cpu.supported_isas() == tuple(isa for isa, needed in needs.items() if needed <= flags)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_the_default_is_the_newest_that_is_fast():
    left_out = {"avx512_bf16"} if "GenuineIntel" in Path("/proc/cpuinfo").read_text() else set()
    best = next(isa for isa in cpu.supported_isas() if isa not in left_out)
    assert make_case([(1, 5)]).plan().explain().startswith(f"cpu: {best},")


def test_a_plan_keeps_the_isa_it_was_made_with(monkeypatch):
    case = make_case([(1, 50), (40, 40)], dtype=torch.float32)
    monkeypatch.setenv("PAGEFOLD_CPU_ISA", " Portable ")
    plan = case.plan()
    forced, _ = case.run(plan)
    monkeypatch.delenv("PAGEFOLD_CPU_ISA")
    assert case.plan(reuse=plan).explain().startswith("cpu: portable,")
    assert torch.equal(case.run(plan)[0], forced)
    if len(cpu.supported_isas()) > 1:  # other widths add in another order, which shows that other code ran
        assert not torch.equal(case.run()[0], forced)


def test_an_unknown_isa_is_refused(monkeypatch):
    monkeypatch.setenv("PAGEFOLD_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match=r"PAGEFOLD_CPU_ISA='sse9'.*avx512, avx2, neon_bf16, neon, portable"):
        make_case([(1, 5)]).plan()


def test_an_isa_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(library.load(), "supported_isas", ("portable",))
    monkeypatch.setenv("PAGEFOLD_CPU_ISA", "avx2")
    case, new = make_case([(1, 5)]), torch.zeros(1, 2, 64, dtype=torch.float16)
    for call in (case.plan, lambda: pf.append(case.cache, new, new, torch.tensor([0]))):
        with pytest.raises(ValueError, match="PAGEFOLD_CPU_ISA=avx2, which this CPU lacks: set it to one of portable"):
            call()


def test_a_missing_library_says_how_to_build_it(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu, "__path__", [str(tmp_path)])
    with pytest.raises(ImportError, match=rf"libpagefold_cpu\.so, is not in {tmp_path}.*pip install"):
        library.load.__wrapped__()
