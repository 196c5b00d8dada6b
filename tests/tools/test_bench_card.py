"""`pagefold bench --card` and `--as`."""

import json
import subprocess
import sys

import pytest
import torch

from pagefold._backends.triton import tuning
from pagefold._tools.bench import card, selection, workload_file


def test_the_rows_and_peers_exist():
    rows = selection.choose_rows(workload_file.load(workload_file.BUILT_IN)["gpu"], card.ROWS)
    assert len(rows) == len(card.ROWS)
    assert {peer.name for peer in selection.choose_peers(torch.device("cuda"), card.PEERS)} == set(card.PEERS)


def test_an_earlier_result_is_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = []
    for _ in range(3):
        (path := card.result_path("NVIDIA A100-SXM4/80GB")).touch()
        names.append(path.name.removeprefix("pagefold-nvidia-a100-sxm4-80gb"))
    assert names == [".json", "-2.json", "-3.json"]


def test_a_gpu_stands_in_only_for_an_older_one_with_no_more_shared_memory():
    hopper, ada, amd = tuning.Gpu(90, 132, 227 * 1024), tuning.Gpu(89, 142, 99 * 1024), tuning.Gpu(0, 304, 64 * 1024)
    older = tuning.imitation(hopper, 80)
    assert older[:3] == (80, 132, 163 * 1024)
    assert tuning.threads(older, 4, 2)["arch"] == "sm80" and "arch" not in tuning.threads(hopper, 4, 2)
    for present, arch in ((ada, 80), (older, 89), (amd, 75)):
        with pytest.raises(ValueError, match=f"older than sm_{arch}, or has less shared memory"):
            tuning.imitation(present, arch)


@pytest.mark.gpu
def test_the_file_says_what_ran_and_where(tmp_path):
    command = [sys.executable, "-m", "pagefold", "bench", "--card", "decode-8x1k", "--as", "sm_75", "--peers", "none"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    (path,) = tmp_path.iterdir()
    result = json.loads(path.read_text())
    assert path.name in done.stderr and "as a proxy for sm" in done.stdout
    assert result["hardware"]["as"] == "sm_75" and result["hardware"]["processors"] > 0
    assert [(row["pagefold"]["status"], row["kernel"][:6]) for row in result["rows"]] == [("ok", "triton")]
