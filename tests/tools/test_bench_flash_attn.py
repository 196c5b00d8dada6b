"""The benchmark's rows for FlashAttention's calls."""

import torch

from pagefold._contract.calls import PlanCall
from pagefold._tools.bench import selection, workload_file
from pagefold._tools.bench.flash_attn import SUITE, forms_of


def test_each_form_plans_in_its_call_and_meets_itself_with_one_split(tmp_path, on_call):
    cpu, file, invariant = torch.device("cpu"), tmp_path / "rows.toml", []
    file.write_text("[cpu.small]\nheads = [4, 2, 32, 32]\nrequests = [[2, 1, 100]]\n")
    forms, (peer,) = forms_of(*workload_file.load(file)["cpu"]), selection.choose_peers(cpu, ["*"], SUITE.peers)
    assert [form.name for form in forms] == ["small-paged", "small-contiguous", "small-append"]
    on_call(lambda call: isinstance(call, PlanCall) and invariant.append(call.schedule.invariant))
    for form in forms:
        contest = form.contest(torch.bfloat16, cpu)
        for call in (contest.ours, peer.prepare(peer.name, contest.problem)):
            out = call.answer(call.run(0))
            assert contest.error(out) < contest.tolerance < contest.error(out.roll(1, 0))
    assert invariant == [False, True] * 3
    assert {"decode-16x4k-append", "prefill-2k-contiguous", "mla-decode-paged"} < {row.name for row in SUITE.rows(cpu)}
