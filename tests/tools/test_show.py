"""`pagefold show` draws what a plan holds."""

import io
import sys

import pytest
import torch

from pagefold._tools.bench.workload import Group, Heads, Workload
from pagefold._tools.cli.main import main
from pagefold._tools.cli.show.picture import picture_of

CPU, HEADS = torch.device("cpu"), Heads(32, 8, 128, 128)
ROWS = """
[cpu.small]
heads = [2, 1, 8, 8]
requests = [[1, 4, 30], [2, 1, 10]]
page_size = 5
window = 8

[gpu.sparse]
kind = "sparse"
heads = [2, 1, 8, 8]
requests = [[1, 1, 30]]
top_k = 4

[gpu.huge]
heads = [2, 1, 8, 8]
requests = [[1000000000, 1, 30]]
"""


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.toml").write_text(ROWS)
    return ["show", "--device", "cpu", "--file", str(tmp_path / "rows.toml")]


def test_a_small_batch_key_by_key(monkeypatch, capsys, rows):
    monkeypatch.setenv("COLUMNS", "41")  # a column for each of 30 keys
    assert main([*rows, "small", "--processors", "2"]) == 0
    assert """
A  1 request, 4 new of 30 keys: 3 of 6 pages skipped
          ···················████████···
          ····················████████··
          ·····················████████·
          ······················████████
    pages ---------------===============

B  2 requests, 1 new of 10 keys: 0 of 2 pages skipped
          ··████████
    pages ==========

3 tasks on 2 threads""" in (output := capsys.readouterr().out)
    assert "BB\n        1\n" in output, "so small a step wakes no second thread"


def test_the_picture_is_utf_8_in_any_locale(monkeypatch, rows):
    monkeypatch.setenv("COLUMNS", "41")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main([*rows, "small", "--processors", "40"]) == 0
    assert "··███" in terminal.buffer.getvalue().decode()


@pytest.mark.parametrize("page_size", [16, None])
def test_cells_and_pages_agree_with_the_workloads_own_bounds(page_size):
    groups = (Group(2, 300, 400), Group(3, 1, 1000))
    workload = Workload("w", HEADS, groups, page_size, window=70, spans=((100, 260),))
    for panel, group in zip(picture_of(workload, CPU, "cpu", 2).panels, groups, strict=True):
        lo, hi = (bound[:, None] for bound in workload.bounds(group))
        seen = ((lo <= torch.arange(1000)) & (torch.arange(1000) < hi)).double()
        lines = min(group.query_len, 10)
        torch.testing.assert_close(panel.seen(lines, 20, 1000), seen.view(lines, -1, 20, 50).mean((1, 3)))
        read = (seen.any(0).nonzero() // (page_size or 1)).unique()
        assert read.tolist() == [*range(*panel.pages()[:2])]


def test_lines_take_equal_shares_of_the_tokens():
    (panel,) = picture_of(Workload("w", HEADS, (Group(1, 500, 500),)), CPU, "cpu", 1).panels
    torch.testing.assert_close(
        panel.seen(200, 1, 500)[:, 0], (torch.arange(200.0).double() + 0.5) / 200, atol=0.003, rtol=0
    )


def test_threads_share_one_long_decode():
    def work(threads, window=None):
        workload = Workload("w", HEADS, (Group(1, 1, 32768),), window=window)
        return picture_of(workload, CPU, "cpu", threads).charts[0].work[:, 0]

    alone, shared = work(1), work(8)
    assert len(shared) == 8 and shared.min() > 0.8 * shared.max()
    assert alone.sum() < shared.sum() < 1.1 * alone.sum(), "each split adds a little"
    assert work(1, window=1024).sum() / alone.sum() == pytest.approx(1 / 32, rel=0.1)


def test_the_sms_get_every_block_once(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the Triton kernels run on the GPU here, not under the interpreter")
    groups = (Group(1, 256, 256), Group(1, 1, 65536), Group(5, 1, 1000))
    picture = picture_of(Workload("w", HEADS, groups), torch.device(device), "triton", 16)
    decode, prefill = (chart.work for chart in picture.charts)
    assert [chart.unit for chart in picture.charts] == ["blocks of 64 keys"] * 2
    assert decode.sum(0).tolist() == [0, 8 * 1024, 8 * 5 * 16]
    assert prefill.sum(0).tolist() == [8 * 2 * (1 + 2 + 3 + 4), 0, 0]  # tiles of 32 tokens, for 8 KV heads
    assert len(decode) == 16 and decode.sum(1).min() > 0.9 * decode.sum(1).max()
    assert "Triton planner" in picture.source and ("interpreted" in picture.source) == (device == "cpu")


@pytest.mark.parametrize("planner", ["cpu", "triton"])
def test_shared_pages_are_drawn_as_they_are_read(planner):
    def picture(**fields):
        device = torch.device("cuda" if planner == "triton" and torch.cuda.is_available() else "cpu")
        return picture_of(Workload("w", HEADS, (Group(4, 1, 8256),), **fields), device, planner, 2)

    apart, shared, windowed = picture(), picture(shared_prefix=8192), picture(shared_prefix=8192, window=8000)
    share = shared.charts[0].work.sum() / apart.charts[0].work.sum()
    if planner == "cpu":
        assert share < 0.9 and f"together, which leaves {share:.0%} of the cost" in shared.source
    else:
        assert share == (8192 + 4 * 64) / (4 * 8256) and "together, in 97% of the decode blocks" in shared.source
    assert "8,192 keys on shared pages" in shared.title
    assert "shared pages for each request" in windowed.source and "hared" not in apart.source


def test_a_png(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    assert main(["show", "--device", "cpu", "--png", str(tmp_path / "step.PNG")]) == 0
    pixels = torch.tensor(image.imread(tmp_path / "step.PNG", "png")[..., :3] * 255).round()
    first_group = (pixels == torch.tensor([0, 114, 178])).all(2)
    assert all(half.sum() > 5000 for half in first_group.chunk(2, 1)), "its keys on the left, its work on the right"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name one of sparse, huge, small"),
        (["smal"], "no row matches 'smal'"),
        (["sparse"], "sparse is a sparse row"),
        (["huge"], "huge is too large to draw"),
        (["rows.toml"], "--file rows.toml"),
        (["small", "--processors", "0"], "--processors 0"),
        (["small", "--png", "rows.toml"], "--png rows.toml"),
    ],
)
def test_bad_arguments(capsys, rows, arguments, message):
    assert main([*rows, *arguments]) == 2
    assert message in capsys.readouterr().err
