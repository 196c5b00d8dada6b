"""The benchmark's rows for slicing and for the MLA layer, with few new tokens."""

import pytest
import torch

from pagefold._tools.bench import selection
from pagefold._tools.bench.long_context import Mla, Sliced
from pagefold._tools.bench.suites import SUITES


@pytest.mark.parametrize("row", [Sliced("sliced", 5, 8200, 2, 1), Mla("mla", 5, 300, 2)], ids=lambda row: row.name)
def test_right_answers_pass_and_another_tokens_does_not(row):
    cpu = torch.device("cpu")
    contest = row.contest(torch.bfloat16, cpu)
    peers = selection.choose_peers(cpu, ["*"], SUITES["long-context"].peers)
    peers = [peer for peer in peers if not peer.declines(peer.name, row, torch.bfloat16)]
    assert len(peers) == (2 if row.name == "sliced" else 0)
    for call in (contest.ours, *(peer.prepare(peer.name, contest.problem) for peer in peers)):
        out = call.run(0)
        assert contest.error(out) < contest.tolerance < contest.error(out.roll(1, 0))
