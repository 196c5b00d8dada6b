"""`pagefold info` passes when the installation works, and names what does not."""

import re

import pytest
import torch
from core.test_environment import as_in_a_new_process

import pagefold as pf
from pagefold._backends import cpu
from pagefold._tools.cli.main import main


@pytest.fixture
def info(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    as_in_a_new_process()

    def run(status):
        assert main(["info", "--device", "cpu"]) == status
        return capsys.readouterr().out

    return run


def test_versions_back_ends_and_reasons(info):
    output = info(0)
    assert f"torch          {torch.__version__}, built for" in output
    assert re.search(r"^cpu +right to 0.000\d on cpu: (\w+)", output, re.MULTILINE)[1] in cpu.supported_isas()
    assert re.search("^hopper +unavailable: .*not on an NVIDIA GPU\ntriton +unavailable: .*needs a GPU", output, re.M)
    assert output.endswith("cpu, on cpu\n\nself-check passed\n")


def test_every_back_end_of_the_device_is_run(device, capsys):
    assert main(["info", "--device", device]) == 0
    if device == "cuda" or not torch.cuda.is_available():  # else Triton is not interpreted
        assert re.search(f"^triton +right to .* on {device}", capsys.readouterr().out, re.MULTILINE)


def test_a_wrong_result_fails(monkeypatch, info):
    monkeypatch.setattr(pf, "append", lambda *_: None)
    assert re.search(r"^cpu +FAILED: .*wrong by 1 ", info(1), re.MULTILINE)


def test_a_missing_core_leaves_the_other_lines(monkeypatch, info):
    monkeypatch.setattr(cpu.library, "_FILE_NAME", "absent.so")
    monkeypatch.setattr(cpu.library, "load", cpu.library.load.__wrapped__)
    output = info(1)
    assert "native core, absent.so, is not in" in output and "hopper" in output and output.endswith("FAILED\n")


@pytest.mark.parametrize("variable", ["PAGEFOLD_BACKEND", "PAGEFOLD_CPU_ISA", "PAGEFOLD_CHECK"])
def test_a_bad_variable_fails(monkeypatch, info, variable):
    monkeypatch.setenv(variable, "fastest")
    assert f"FAILED: ValueError: {variable}='fastest'" in info(1)


@pytest.mark.filterwarnings("ignore:PAGEFOLD_TOKEN")
def test_the_report_names_no_home_and_no_foreign_value(monkeypatch, info):
    for name, value in (("HOME", "/home/ada"), ("PAGEFOLD_CACHE_DIR", "/home/ada/k"), ("PAGEFOLD_TOKEN", "secret")):
        monkeypatch.setenv(name, value)
    output = info(0)
    assert "PAGEFOLD_CACHE_DIR=~/k" in output and "PAGEFOLD_TOKEN is set but has no effect" in output
    assert "/home/ada" not in output and "secret" not in output
