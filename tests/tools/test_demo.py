"""`pagefold demo` passes when the step is right, and only then."""

import re

import pytest

import pagefold as pf
from pagefold._tools.cli.main import main


def test_reports_the_kernel_the_error_and_the_speed(device, capsys):
    assert main(["demo", "--device", device]) == 0
    output = capsys.readouterr().out
    assert re.search("kernel  cpu: " if device == "cpu" else "kernel  (triton|hopper): ", output)
    assert "allowed): right" in output and "times its speed" in output


@pytest.mark.parametrize("fault", ["append writes nothing", "padding is not zero"])
def test_a_wrong_step_fails_and_is_not_timed(monkeypatch, capsys, fault):
    attention = pf.attention

    def dirty_padding(*arguments):
        out = attention(*arguments)
        out[-1] = 1
        return out

    if fault == "append writes nothing":
        monkeypatch.setattr(pf, "append", lambda *_: None)
    else:
        monkeypatch.setattr(pf, "attention", dirty_padding)
    assert main(["demo", "--device", "cpu"]) == 1
    output = capsys.readouterr().out
    assert "WRONG" in output and "speed" not in output
