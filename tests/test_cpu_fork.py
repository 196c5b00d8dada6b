"""A forked process gets its parent's results, where torch's own threads would hang."""

import subprocess
import sys
from pathlib import Path

CALLERS = [
    *("before-import", "before-first-call", "after-a-call", "with-a-grandchild", "grandchild", "from-two-threads"),
    *(f"during-a-call-{attempt}" for attempt in range(3)),
    "parent-again",
]


def test_children_compute_what_their_parent_does_on_the_threads_that_they_ask_for():
    script = Path(__file__).with_name("forking.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    printed = dict(line.split() for line in result.stdout.splitlines())
    assert {name: printed[name] for name in CALLERS} == dict.fromkeys(CALLERS, printed["parent"])
    if sys.platform == "linux":
        assert printed["started"] == "0,2,4"
