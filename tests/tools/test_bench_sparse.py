"""The benchmark's sparse rows."""

import pytest
import torch

from pagefold._tools.bench import runner, selection, workload_file

CPU = torch.device("cpu")
ROW = '[cpu.row]\nkind = "sparse"\nheads = [4, 1, 512, 512]\nrequests = [[2, 1, 100], [1, 9, 11]]\n'


def load(tmp_path, text):
    (tmp_path / "rows.toml").write_text(text)
    return workload_file.load(tmp_path / "rows.toml")["cpu"][0]


@pytest.mark.parametrize(("extra", "paths"), [("window = 6", 2), ('window = 6\nkv_dtype = "fp8_584"', 0)])
def test_right_answers_pass_and_another_tokens_does_not(tmp_path, extra, paths):
    row = load(tmp_path, f"{ROW}top_k = 8\n{extra}")
    contest = runner.sparse_contest(row, torch.bfloat16, CPU)
    window, entries = (each.slots for each in contest.problem.layers[0].selections)
    assert (window >= 0).sum(1).tolist() == [6, 6, 3, 4, 5, 6, 6, 6, 6, 6, 6]
    assert [len(slots[slots >= 0].unique()) for slots in entries] == [8, 8, 0, 1, 1, 1, 1, 2, 2, 2, 2]
    keys = (6 + 6 + 11) + (8 + 8 + 2)
    assert contest.work == (keys * (1024 if paths else 584) + 11 * 4 * 2048, (60 + 28) * 4 * 2048)
    peers = [
        peer.prepare(path, contest.problem)
        for peer in selection.choose_peers(CPU, ["*"])
        for path in peer.paths
        if not peer.declines(path, row, torch.bfloat16)
    ]
    assert len(peers) == paths
    for call in (contest.ours, *peers):
        out = call.run(0)
        assert contest.error(out) < contest.tolerance < contest.error(out.roll(1, 0))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("", "has no top_k"),
        ('top_k = 8\nkv_dtype = "fp8_656"', "widths of fp8_656, 576 and 512"),
        ('top_k = 8\nkv_dtype = "fp8_e4m3"', 'write "fp8_656" or'),
        ("top_k = 8\nshared_prefix = 16", "shared_prefix = 16: that key is unknown"),
    ],
)
def test_bad_rows_are_refused(tmp_path, extra, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, ROW + extra)
