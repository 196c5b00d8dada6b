"""The benchmark's rows for the indexer, at a small size."""

import pytest
import torch

from pagefold._tools.bench.indexer import Indexing
from pagefold._tools.bench.suites import SUITES


@pytest.mark.parametrize(
    "row", [Indexing("decode", 3, 1, 256, 16, None), Indexing("prefill", 1, 5, 256, 16, "fp8_132")]
)
def test_right_answers_pass_and_another_tokens_does_not(row):
    contest = row.contest(torch.bfloat16, torch.device("cpu"))
    peer = SUITES["indexer"].peers[0]
    for call in (contest.ours, peer.prepare(peer.name, contest.problem)):
        picks = call.answer(call.run(0))
        assert contest.error(picks) < contest.tolerance < contest.error(picks.roll(1, 0))
