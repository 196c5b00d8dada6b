"""The benchmark's rows for invariant plans."""

import torch

import pagefold as pf
from pagefold._tools.bench import selection, workload_file
from pagefold._tools.bench.invariance import SUITE, Invariant


def test_an_invariant_plan_meets_an_ordinary_one(tmp_path, monkeypatch):
    cpu, file, asked, plan = torch.device("cpu"), tmp_path / "rows.toml", [], pf.plan
    file.write_text("[cpu.small]\nheads = [4, 2, 32, 32]\nrequests = [[2, 40, 100]]\n")
    monkeypatch.setattr(pf, "plan", lambda *a, **k: asked.append(k.get("invariant", False)) or plan(*a, **k))
    contest = Invariant(*workload_file.load(file)["cpu"]).contest(torch.bfloat16, cpu)
    (peer,) = selection.choose_peers(cpu, ["*"], SUITE.peers)
    for call in (contest.ours, peer.prepare(peer.name, contest.problem)):
        out = call.run(0)
        assert contest.error(out) < contest.tolerance < contest.error(out.roll(1, 0))
    assert asked == [True, False]
    assert {"decode-16x4k", "prefill-2k", "mla-decode"} < {row.name for row in SUITE.rows(cpu)}
