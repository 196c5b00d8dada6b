"""Opening an earlier result of `pagefold bench`, and its chart."""

import json
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pagefold._tools.bench import chart, record, report
from pagefold._tools.cli.main import main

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
        (lambda result: result.pop("ceilings"), "ceilings is missing: write an object, or pass a file"),
        (lambda result: result["rows"].clear(), "rows is []: write at least one row"),
        (lambda result: result["rows"][0].update(dtype="mm"), 'rows[0].dtype is "mm": write a dtype'),
        (lambda result: result["rows"][0].update(dtype="fp16"), "a dtype that ceilings.flops_per_second has"),
        (lambda result: result["rows"][0].update(peers={}), "rows[0].peers.sdpa is missing"),
        (lambda result: result["rows"][1].update(flops=None), "rows[1].flops is null: write a whole number"),
        (lambda result: result["rows"][0]["pagefold"].update(samples=[0]), "samples[0] is 0: write a number from"),
        (lambda result: result["rows"][0]["pagefold"].update(samples=[]), 'one time where the status is "ok"'),
    ],
)
def test_a_damaged_result_is_explained_and_draws_nothing(tmp_path, capsys, damage, message):
    result, path, chart = json.loads(FIRST_FORMAT.read_text()), tmp_path / "results.json", tmp_path / "chart.svg"
    damage(result)
    path.write_text(json.dumps(result))
    assert main(["bench", "--load", str(path), "--chart", str(chart)]) == 2
    assert message in capsys.readouterr().err and not chart.exists()


def fields(value, place=""):
    """Each value's place, with the list or object that holds it and its key there."""
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        inner = f"{place}.{key}".removeprefix(".") if isinstance(value, dict) else f"{place}[{key}]"
        yield inner, value, key
        if isinstance(member, (dict, list)):
            yield from fields(member, inner)


@pytest.mark.parametrize("wrong", [None, "12", True, -1, math.nan, 5e-324, 10**400, [None]], ids=lambda v: str(v)[:6])
def test_a_wrong_value_anywhere_is_named_or_shown_as_no_figure(tmp_path, wrong):
    result, path = json.loads(FIRST_FORMAT.read_text()), tmp_path / "results.json"
    del result["rows"][1]
    result["rows"][0]["pagefold"] |= {"extra_bytes": 2**21, "host_seconds": 1e-5}

    def shown():
        path.write_text(json.dumps(result))
        run = record.load(path)
        return report.markdown(run) + chart.svg(run)

    intact = shown()
    for place, holder, key in list(fields(result)):
        right, holder[key] = holder[key], wrong
        try:
            text = shown()
        except ValueError as error:
            assert re.match(rf"{re.escape(f'{path}: {place}')}\S* is .*: write ", str(error))
        else:
            if type(right) in (int, float):
                assert text == intact or (wrong is None and key.endswith(("_seconds", "extra_bytes"))), place
        holder[key] = right


def test_names_stay_text_in_the_tables_and_the_chart(tmp_path, capsys):
    name, path, drawn = "a|<b>\n\x1b[0m\ud800", tmp_path / "results.json", tmp_path / "chart.svg"
    path.write_text(re.sub(r'"(won|sdpa|vllm|Intel.*)"', lambda _: json.dumps(name), FIRST_FORMAT.read_text()))
    assert main(["bench", "--load", str(path), "--chart", str(drawn)]) == 0
    output = capsys.readouterr().out
    assert output.count(r"a\|\<b>\n\x1b\[0m\ud800") == output.count("<b>") == 6 and "\x1b" not in output
    assert r"a|<b>\n\x1b[0m\ud800" in {text.text for text in ElementTree.parse(drawn).iterfind("{*}text")}


def test_a_chart_does_not_replace_the_result_that_it_is_drawn_from(tmp_path, capsys):
    path = tmp_path / "results.svg"
    path.write_bytes(FIRST_FORMAT.read_bytes())
    assert main(["bench", "--load", str(path), "--chart", str(path)]) == 2
    assert "names the file of --load" in capsys.readouterr().err and path.read_bytes() == FIRST_FORMAT.read_bytes()
