"""A run as an SVG chart: for each row, pagefold's lead over the fastest peer of each kind, on a logarithmic axis."""

import math
from collections.abc import Iterator
from html import escape

from pagefold._tools.bench import machine, report
from pagefold._tools.bench.results import KINDS, RowResult, Run
from pagefold._tools.bench.workload import dtype_name

# In pixels.
_MARGIN, _HEADER, _ROW, _CHARACTER = 14, 88, 22, 7.5
_TIME_COLUMN, _DOUBLING, _LABELS = 90, 56, 196
_TICKS = (0.5, 1, 2, 4)  # a bar that would pass the first or last ends there, in a point
_PANEL = _DOUBLING * (len(_TICKS) - 1) + _LABELS

# The chart brings its own background, so it is legible even on a page whose theme is not the system's.
_STYLE = """
svg{font:12px sans-serif;fill:#1f2328}.page{fill:#fff}.band{fill:#8c959f;opacity:.12}.note{fill:#59636e}
.ahead{fill:#0969da}.behind{fill:#c2410c;font-weight:bold}.title{font-weight:bold}line{stroke:#8c959f}
@media(prefers-color-scheme:dark){
svg{fill:#e6edf3}.page{fill:#0d1117}.note{fill:#9198a1}.ahead{fill:#4493f8}.behind{fill:#fb923c}}
"""


def svg(run: Run) -> str:
    one_dtype = len({row.dtype for row in run.rows}) == 1
    names = [row.name if one_dtype else f"{row.name}, {dtype_name(row.dtype)}" for row in run.rows]
    times_end = _MARGIN + round(_CHARACTER * max(map(len, names))) + _TIME_COLUMN
    panels = {paged: times_end + 24 + index * _PANEL for index, paged in enumerate(run.peer_kinds())}
    title = machine.hardware_name(run.hardware) + (f", {dtype_name(run.rows[0].dtype)}" if one_dtype else "")
    legend = "Lead: the peer's time over pagefold's. Left of 1x, in orange, pagefold is slower." if panels else ""
    width = round(max(times_end + 24 + len(panels) * _PANEL, 2 * _MARGIN + _CHARACTER * len(title)))
    bottom = _HEADER + _ROW * len(names)

    parts = [_text(_MARGIN, 24, title, "title"), _text(_MARGIN, 42, legend, "note")]
    parts.append(_text(times_end, _HEADER - 24, "pagefold", "title", "end"))
    for paged, left in panels.items():
        parts.append(_text(left, _HEADER - 24, " ".join(f"Lead over the best {KINDS[paged]} peer".split()), "title"))
        for tick in _TICKS:
            x, opacity = _position(left, tick), 1 if tick == 1 else 0.3
            parts.append(f'<line x1="{x}" x2="{x}" y1="{_HEADER}" y2="{bottom}" opacity="{opacity}"/>')
            parts.append(_text(x, _HEADER - 6, f"{tick}x", "note", "middle"))
    for index, (name, row) in enumerate(zip(names, run.rows, strict=True)):
        top = _HEADER + index * _ROW
        if index % 2 == 0:
            parts.append(f'<rect class="band" y="{top}" width="{width}" height="{_ROW}"/>')
        time = (report.duration(row.ours.seconds), "") if row.ours.samples else (row.ours.status, "behind")
        parts += [_text(_MARGIN, top + 15, name), _text(times_end, top + 15, *time, "end")]
        for paged, left in panels.items():
            parts += _lead(row, run.peers_of_kind(paged), left, top)
    size = f'width="{width}" height="{bottom + _MARGIN}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {bottom + _MARGIN}" role="img">'
    page = f'<title>{_escaped(title)}</title><style>{_STYLE}</style><rect class="page" {size} rx="6"/>'
    return "\n".join([head, page, *parts, "</svg>\n"])


def _lead(row: RowResult, peers: list[str], left: int, top: int) -> Iterator[str]:
    labels = _position(left, _TICKS[-1]) + 52
    best, lead = row.fastest(*peers), row.lead(*peers)
    if best is None or lead is None:
        yield _text(labels, top + 15, "-", "note", "end")
        return
    shown = round(lead, 2)
    style = "ahead" if shown > 1 else "behind" if shown < 1 else "note"
    cut = min(max(lead, _TICKS[0]), _TICKS[-1])
    start, tip = _position(left, 1), _position(left, cut)
    end = tip if cut == lead else tip - math.copysign(7, tip - start)
    yield f'<path class="{style}" d="M{start} {top + 4}H{end}L{tip} {top + 11}L{end} {top + 18}H{start}z"/>'
    yield _text(labels, top + 15, f"{lead:.2f}x", style, "end")
    error = f", error {best.outcome.error:.1g}" if report.caveat(row, best.outcome) else ""
    yield _text(labels + 8, top + 15, best.peer + error, "note")


def _position(left: int, lead: float) -> float:
    return round(left + _DOUBLING * math.log2(lead / _TICKS[0]), 1)


def _text(x: float, y: float, text: str, style: str = "", anchor: str = "") -> str:
    options = "".join(f' {name}="{value}"' for name, value in (("class", style), ("text-anchor", anchor)) if value)
    return f'<text x="{x}" y="{y}"{options}>{_escaped(text)}</text>'


def _escaped(text: str) -> str:
    return escape(report.printable(text), quote=False)
