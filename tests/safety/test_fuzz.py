"""The fuzzer on each kernel. `make fuzz` runs many more cases."""

import pytest
from support import fuzz
from support.cases import TARGETS

from pagefold._backends import cpu, dispatch

PARTS = 4


def seeds(config, target, part):
    """The instruction sets share all the cases. Each GPU back end gets a tenth as many, and the interpreter fewer."""
    share = len(cpu.supported_isas()) if target.isa else 50 if target.interpreted else 10
    count = -(-config.getoption("--fuzz-cases") // (share * PARTS))
    first = config.getoption("--fuzz-seed") + (TARGETS.index(target) * PARTS + part) * 10**6
    return range(first, first + count)


@pytest.mark.parametrize("part", range(PARTS))
def test_the_references_answer_or_a_clear_error(pytestconfig, target, part):
    for seed in seeds(pytestconfig, target, part):
        fuzz.run(seed, target)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of overflows
@pytest.mark.parametrize("part", range(PARTS))
def test_unchecked_bad_values_are_reported_and_write_nowhere_else(pytestconfig, unchecked, part):
    for seed in seeds(pytestconfig, unchecked, part):
        fuzz.run(seed, unchecked, checked=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("checked", [True, False])
def test_requests_that_share_pages(pytestconfig, monkeypatch, backend, checked):
    """These cases are longer, and so fewer. The CPU always checks."""
    if backend.interpreted:
        monkeypatch.setattr(dispatch, "checks_values", lambda *_: False)
    first = pytestconfig.getoption("--fuzz-seed")
    for seed in range(first, first + pytestconfig.getoption("--fuzz-cases") // (50 if backend.interpreted else 10)):
        fuzz.run(seed, backend, checked or backend.backend == "cpu", fuzz.attend_to_prefixes)
