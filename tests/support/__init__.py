"""What tests share."""

import os
import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent


def environment_with_tests():
    """For a process that imports `support` or `programs`."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))}


def output_of(*arguments):
    """Of a new Python with these arguments, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=environment_with_tests())
    assert process.returncode == 0, process.stderr
    return process.stdout


def exported_calls():
    """The functions of the CPU's core that take a struct."""
    return re.findall(r"(?m)^\w+_CALL\((\w+)", (ROOT / "csrc/api.cpp").read_text())
