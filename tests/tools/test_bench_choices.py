"""The benchmark's rows for blocks, biases and key mass."""

from dataclasses import replace

import pytest
import torch

from pagefold._tools.bench import selection
from pagefold._tools.bench.choices import SUITE, Chosen
from pagefold._tools.bench.workload import Group, Heads

CPU = torch.device("cpu")
ROWS = {row.name: row for row in SUITE.rows(CPU)}


@pytest.mark.parametrize("name", ["step5-decode", "qwen3.8-flash-prefill", "bias-window-prefill", "mass-prefill"])
def test_a_right_answer_passes_and_a_shifted_one_fails(name):
    row = ROWS[name]._replace(
        workload=replace(ROWS[name].workload, heads=Heads(4, 2, 32, 32), groups=(Group(2, 9, 200),))
    )
    contest = (row._replace(k=5) if isinstance(row, Chosen) else row).contest(torch.bfloat16, CPU)
    (peer,) = selection.choose_peers(CPU, ["*"], SUITE.peers)
    plain = [] if peer.declines("plain", row, torch.bfloat16) else [peer.prepare("plain", contest.problem)]
    for call in (contest.ours, *plain):
        out = call.run(0)
        assert contest.error(call.answer(out)) < contest.tolerance < contest.error(call.answer(out.roll(1, 0)))


@pytest.mark.parametrize(("name", "joined"), [("step5-prefill", 1.8), ("minimax-m3-prefill-random", 5.0)])
def test_neighbours_share_blocks_as_the_row_says_and_none_lists_one_twice(name, joined):
    row = ROWS[name]
    row = row._replace(workload=replace(row.workload, groups=(Group(1, 8, 2**14 if "random" in name else 2**17),)))
    ids = row.ids(CPU)
    assert (ids.diff() > 0).all()
    key_bytes = row.work(ids, torch.bfloat16).bytes - row.workload.query_and_out_bytes(torch.bfloat16)
    keys = key_bytes / row.workload.bytes_per_key(torch.bfloat16)
    assert keys / (row.k * row.size) == pytest.approx(joined, rel=0.06)
