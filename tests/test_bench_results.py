"""Opening an earlier result of `pagefold bench`, and its chart."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pagefold._cli.main import main

# Written by the first version that had --json, with made-up times. It must open for as long as the format is 1.
FIRST_FORMAT = Path(__file__).with_name("bench_results_v1.json")


def test_a_result_of_the_first_format_gives_its_tables(capsys):
    assert main(["bench", "--load", str(FIRST_FORMAT), "won", "sp*"]) == 0
    _, table, _, notes = capsys.readouterr().out.split("\n\n")
    won, sparse = (line.replace(" ", "") for line in table.splitlines()[2:])
    assert (won, sparse) == ("|won|bf16|1.00|0.144|0.000553|14%read|20.0|20.00x|", "|sparse|bf16|notrun||||||")
    assert "vllm is left out" in notes


def test_the_chart_shows_won_lost_and_missing_rows(tmp_path):
    path = tmp_path / "chart.SVG"
    assert main(["bench", "--load", str(FIRST_FORMAT), "--chart", str(path)]) == 0
    chart = ElementTree.parse(path)
    texts = {text.text: text for text in chart.iterfind("{*}text")}
    for row, label, style in [("won", "20.00x", "ahead"), ("lost <&>", "0.75x", "behind")]:
        assert (texts[label].get("y"), texts[label].get("class")) == (texts[row].get("y"), style)
    assert texts["declined"].get("y") == texts["sparse"].get("y")

    half, one, four = (float(texts[tick].get("x")) for tick in ("0.5x", "1x", "4x"))
    won, lost = (re.match(r"M(\S+) .*L(\S+) .*L", bar.get("d")).groups() for bar in chart.iterfind("{*}path"))
    assert [float(x) for x in won] == [one, four]
    assert [float(x) for x in lost] == [one, pytest.approx(one - 0.415 * (one - half), abs=0.1)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda result: result.update(format_version=2), "has format_version 2, not 1"),
        (lambda result: result.pop("ceilings"), "is not a result (KeyError: 'ceilings')"),
        (lambda result: result["rows"].clear(), "has no rows"),
        (lambda result: result["rows"][0].update(dtype="mm"), "'mm' is no dtype"),
        (lambda result: result["rows"][0].update(peers={}), "won lacks a ceiling or a peer"),
        (lambda result: result["rows"][0]["pagefold"].update(samples=[0]), "0 is no time"),
        (lambda result: result["rows"][0]["pagefold"].update(samples=[]), "status 'ok' and 0 samples"),
    ],
)
def test_a_damaged_result_is_explained_and_draws_nothing(tmp_path, capsys, damage, message):
    result, path, chart = json.loads(FIRST_FORMAT.read_text()), tmp_path / "results.json", tmp_path / "chart.svg"
    damage(result)
    path.write_text(json.dumps(result))
    assert main(["bench", "--load", str(path), "--chart", str(chart)]) == 2
    assert message in capsys.readouterr().err and not chart.exists()


def test_a_chart_does_not_replace_the_result_that_it_is_drawn_from(tmp_path, capsys):
    path = tmp_path / "results.svg"
    path.write_bytes(FIRST_FORMAT.read_bytes())
    assert main(["bench", "--load", str(path), "--chart", str(path)]) == 2
    assert "names the file of --load" in capsys.readouterr().err and path.read_bytes() == FIRST_FORMAT.read_bytes()
