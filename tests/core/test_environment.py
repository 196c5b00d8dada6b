"""Environment variables, and what importing the package needs."""

import os
import subprocess
import sys

import pytest
from support.cases import make_case

from pagefold._backends import choice
from pagefold._contract import settings


def as_in_a_new_process():
    settings.review.cache_clear()
    choice._remembered_choice.cache_clear()


def kernel():
    return make_case([(1, 5)]).plan().explain().splitlines()[0]


@pytest.mark.parametrize("value", ["", "  ", "cpu", " CPU "])
def test_backend_spellings(monkeypatch, value):
    monkeypatch.setenv("PAGEFOLD_BACKEND", value)
    assert kernel().startswith("cpu: ")


def test_the_instruction_set_is_read_at_each_plan(monkeypatch):
    best = kernel()
    monkeypatch.setenv("PAGEFOLD_CPU_ISA", " Portable")
    assert kernel().startswith("cpu: portable")
    monkeypatch.setenv("PAGEFOLD_CPU_ISA", "")
    assert kernel() == best


@pytest.mark.parametrize(("variable", "offered"), [("PAGEFOLD_BACKEND", "triton"), ("PAGEFOLD_CPU_ISA", "portable")])
def test_an_unknown_value_is_refused_with_the_choices(monkeypatch, variable, offered):
    monkeypatch.setenv(variable, "fastest")
    with pytest.raises(ValueError, match=f"^{variable}='fastest'.*{offered}"):
        kernel()


def test_a_forced_backend_that_cannot_run_is_not_replaced(monkeypatch):
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"TRITON_INTERPRET=1.*: unset"):
        kernel()


def test_check_spellings(monkeypatch):
    for value, meaning in {"1": True, "True": True, " on": True, "0": False, "false": False, "": False}.items():
        monkeypatch.setenv("PAGEFOLD_CHECK", value)
        assert settings.enabled("PAGEFOLD_CHECK") is meaning
    monkeypatch.setenv("PAGEFOLD_CHECK", "2")
    with pytest.raises(ValueError, match=r"^PAGEFOLD_CHECK='2'"):
        settings.enabled("PAGEFOLD_CHECK")


def test_a_bad_check_is_refused_on_the_cpu_too(monkeypatch):
    as_in_a_new_process()
    monkeypatch.setenv("PAGEFOLD_CHECK", "always")
    with pytest.raises(ValueError, match=r"^PAGEFOLD_CHECK='always'"):
        kernel()


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("PAGEFOLD_CHEK", r"did you mean PAGEFOLD_CHECK\?"),
        ("pagefold_backend", r"did you mean PAGEFOLD_BACKEND\?"),
        ("PAGEFOLD_DEBUG", "the variables are PAGEFOLD_BACKEND, "),
    ],
)
def test_an_unknown_variable_is_named_once(monkeypatch, name, remedy):
    as_in_a_new_process()
    monkeypatch.setenv(name, "1")
    with pytest.warns(UserWarning, match=f"^{name} is set but has no effect: {remedy}") as caught:
        assert kernel() == kernel()
    assert sum(name in str(each.message) for each in caught) == 1


def test_the_cpu_checks_even_when_told_not_to(monkeypatch):
    monkeypatch.setenv("PAGEFOLD_CHECK", "0")
    case = make_case([(1, 5)])
    case.batch.page_table[0, 0] = 99
    with pytest.raises(ValueError, match=r"^page_table"):
        case.run()


def test_serving_on_a_cpu_needs_no_gpu_compiler_triton_or_transformers():
    program = """
import sys, torch
import pagefold as pf
cache, new = pf.Cache(*torch.zeros(2, 1, 1, 4)), torch.ones(1, 1, 4)
pf.append(cache, new, 3 * new, torch.tensor([0]))
out = pf.attention(new, cache, pf.plan(new, cache, pf.Batch(torch.tensor([0, 1]), torch.tensor([1]))))
print(out.mean().item(), sorted({"triton", "transformers"} & set(sys.modules)), torch.cuda.is_initialized())
"""
    bare = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": ""}
    result = subprocess.run([sys.executable, "-c", program], env=bare, capture_output=True, text=True)
    assert result.stdout.strip() == "3.0 [] False", result.stderr


def test_importing_loads_nothing_beyond_torch_and_opens_neither_the_core_nor_a_gpu():
    """This is what keeps the import quick."""
    program = """
import sys, torch
before = set(sys.modules)
import pagefold
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
opened = pagefold._backends.cpu.library.load.cache_info().currsize
print(loaded - sys.stdlib_module_names, opened, torch.cuda.is_initialized())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "{'pagefold'} 0 False", result.stderr
