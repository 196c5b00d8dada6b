"""A forked process gets its parent's results, where torch's own threads would hang."""

import sys

from support import output_of

CALLERS = [
    *("before-import", "before-first-call", "after-a-call", "with-a-grandchild", "grandchild", "from-two-threads"),
    *(f"during-a-call-{attempt}" for attempt in range(3)),
    "parent-again",
]


def test_children_compute_what_their_parent_does_on_the_threads_that_they_ask_for():
    printed = dict(line.split() for line in output_of("-m", "programs.forking").splitlines())
    assert {name: printed[name] for name in CALLERS} == dict.fromkeys(CALLERS, printed["parent"])
    if sys.platform == "linux":
        assert printed["started"] == "0,2,4"
