"""A picture as PNG."""

import io
import textwrap
from typing import Any

import torch
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from pagefold._tools.cli.show.picture import Panel, Picture
from pagefold._tools.cli.show.work import Chart

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")  # Okabe and Ito's, for any eyes
_UNSEEN, _READ = "#e9e9ee", "#3a3a44"
_COLUMNS, _LINES = 1024, 192  # of a panel's image, at most
_STRIP, _TITLE = 0.1, 0.3  # inches
_TEXT = {"fontsize": 9, "loc": "left"}


def draw(picture: Picture) -> bytes:
    longest = max(panel.group.query_len for panel in picture.panels)
    heights = [max(1.3 * panel.group.query_len / longest if longest > 1 else 0, 0.16) for panel in picture.panels]
    inches = max(sum(heights) + len(heights) * (_TITLE + 2 * _STRIP), 1.9 * len(picture.charts)) + 1.2
    figure = Figure(figsize=(12, inches), dpi=110)
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.06)
    figure.suptitle(picture.title, x=0.006, ha="left", fontweight="bold", parse_math=False)
    figure.supxlabel(textwrap.fill(picture.source, 200), x=0.006, ha="left", fontsize=8, color="#55555f")
    halves = figure.add_gridspec(1, 2, width_ratios=(6, 5))
    left, right = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    colours = [_COLOURS[index % len(_COLOURS)] for index in range(len(heights))]

    ratios = [height + 2 * _STRIP for height in heights]
    axes = left.subplots(len(heights), sharex=True, squeeze=False, height_ratios=ratios)[:, 0]
    for each, panel, height, colour in zip(axes, picture.panels, heights, colours, strict=True):
        _panel(each, panel, picture.keys, height, colour)
    axes[-1].tick_params(bottom=True)
    axes[-1].set_xlabel("Keys across, new tokens down. Coloured: seen. Dark: pages that are read", fontsize=8)
    for each, chart in zip(right.subplots(len(picture.charts), squeeze=False)[:, 0], picture.charts, strict=True):
        _chart(each, chart, colours)

    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def _panel(axes: Any, panel: Panel, keys: int, height: float, colour: str) -> None:
    """The vertical unit is about an inch."""
    seq_len = panel.group.seq_len
    seen = panel.seen(min(panel.group.query_len, _LINES), min(seq_len, _COLUMNS), seq_len)
    shades = LinearSegmentedColormap.from_list("seen", [_UNSEEN, colour])
    axes.imshow(seen.tolist(), shades, vmin=0, vmax=1, aspect="auto", extent=(0, seq_len, height, 0))
    if panel.page_size:
        first, end, pages = (page * panel.page_size for page in panel.pages())
        axes.broken_barh([(0, pages), (first, end - first)], (height + _STRIP / 2, _STRIP), facecolors=[_UNSEEN, _READ])
    axes.set(xlim=(0, keys), ylim=(height + 2 * _STRIP, 0), yticks=[], frame_on=False)
    axes.tick_params(bottom=False, labelsize=8)
    axes.set_title(panel.label(), **_TEXT)


def _chart(axes: Any, chart: Chart, colours: list[str]) -> None:
    processors = len(chart.work)
    bottoms = torch.nn.functional.pad(chart.work.cumsum(1), (1, 0))
    for group, colour in enumerate(colours):
        heights, bottom = chart.work[:, group].tolist(), bottoms[:, group].tolist()
        axes.bar(range(processors), heights, 0.85 if processors <= 64 else 1.0, bottom, color=colour)
    axes.set_title(f"{chart.title}: {chart.balance()}", **_TEXT)
    axes.set_xlabel(chart.processor, fontsize=8)
    axes.set_ylabel(chart.unit, fontsize=8)
    axes.set(xlim=(-0.6, processors - 0.4), ylim=(0, 1.05 * float(bottoms.max())))
    axes.locator_params(integer=True)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
