"""A picture in characters."""

import math
import textwrap
from collections.abc import Iterator

from pagefold._tools.cli.show.picture import Panel, Picture
from pagefold._tools.cli.show.work import Chart

_SHADES, _LEVELS = "·░▒▓█", "·▁▂▃▄▅▆▇█"  # from nothing to all
_LINES = 8  # of a panel, at most
_MOST_BARS = 32  # more processors get a character each
_MARGIN = 10


def draw(picture: Picture, width: int) -> str:
    columns = min(max(width - _MARGIN - 1, 30), 150)
    lines = [
        picture.title,
        f"Keys 0 to {picture.keys:,} run across, new tokens down. █ is seen. Pages: = read, - skipped.",
    ]
    for panel in picture.panels:
        lines += ["", f"{panel.letter}  {panel.label()}", *_panel(panel, columns, picture.keys)]
    for chart in picture.charts:
        lines += ["", f"{chart.title}, by {chart.unit}: {chart.balance()}", *_chart(chart, picture, columns)]
    return "\n".join([*lines, "", *textwrap.wrap(picture.source, columns + _MARGIN)])


def _mark(marks: str, share: float) -> str:
    """The first mark is for nothing at all."""
    return marks[max(round(share * (len(marks) - 1)), share > 0)]


def _panel(panel: Panel, columns: int, keys: int) -> Iterator[str]:
    used = math.ceil(panel.group.seq_len * columns / keys)
    for shares in panel.seen(min(panel.group.query_len, _LINES), columns, keys).tolist():
        yield " " * _MARGIN + "".join(_mark(_SHADES, share) for share in shares[:used])
    if panel.page_size:
        first, end, _ = (page * panel.page_size * columns / keys for page in panel.pages())
        yield "pages ".rjust(_MARGIN) + "".join(
            "=" if first < column + 1 and column < end else "-" for column in range(used)
        )


def _chart(chart: Chart, picture: Picture, columns: int) -> Iterator[str]:
    shares = chart.work / chart.work.sum(1).max()
    if len(shares) > _MOST_BARS:
        for first in range(0, len(shares), columns):
            levels = (_mark(_LEVELS, share) for share in shares[first : first + columns].sum(1).tolist())
            yield f"{first} ".rjust(_MARGIN) + "".join(levels)
        return
    for processor, ends in enumerate((shares.cumsum(1) * columns).round().int().tolist()):
        bar = ""
        for panel, end in zip(picture.panels, ends, strict=True):
            bar = bar.ljust(end, panel.letter)
        yield (f"{processor} ".rjust(_MARGIN) + bar).rstrip()
