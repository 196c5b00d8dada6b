"""`pagefold bench --suite indices`."""

import pytest
import torch

from pagefold._tools.bench import ceilings, record, report, timing
from pagefold._tools.bench.indices import SUITE
from pagefold._tools.bench.indices.row import Case, Row
from pagefold._tools.cli.main import main

SMALL = [row for row in SUITE.rows(None) if not row.name.endswith(("-8k", "128k"))]


@pytest.mark.parametrize("row", SMALL, ids=lambda row: row.name)
def test_plain_torch_agrees_with_the_builders(row, device):
    contest = row.contest(torch.int32, torch.device(device))
    assert contest.error(contest.ours.run(0)) == 0


def test_one_wrong_index_is_an_error():
    row = Row("off", lambda _: Case(lambda: [torch.tensor([1, 2])], lambda: [torch.tensor([1, 3])]), {})
    contest = row.contest(torch.int32, torch.device("cpu"))
    assert contest.error(contest.ours.run(0)) > contest.tolerance


def test_the_command_reports_host_times_on_a_gpu_alone(device, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ceilings, "_READ_BYTES", {device: 2**20})
    monkeypatch.setattr(timing, "ROUNDS", 1)
    path = tmp_path / "run.json"
    options = ["--suite", "indices", "--device", device, "--peers", "torch", "--json", str(path)]
    assert main(["bench", *options, "deepseek-topk-8x4k"]) == 0
    tables = capsys.readouterr().out
    assert ("host us: pagefold" in tables) == (device == "cuda")
    assert report.markdown(record.load(path)) + "\n" == tables
