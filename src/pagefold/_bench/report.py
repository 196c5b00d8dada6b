"""A run as Markdown, for people."""

import math

from pagefold._bench import machine
from pagefold._bench.results import RowResult, Run
from pagefold._bench.workload import dtype_name

_UNITS = {"cpu": ("ms", 1e3), "cuda": ("us", 1e6)}
_CELLS = {"declined": "-", "failed": "failed", "wrong": "WRONG"}


def figure(value: float) -> str:
    """At least three significant digits, without an exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def duration(seconds: float) -> str:
    return f"{figure(seconds * 1e6)} us" if seconds < 1e-3 else f"{figure(seconds * 1e3)} ms"


def summary(row: RowResult) -> str:
    """One line of progress."""
    ours = duration(row.ours.seconds) if row.ours.samples else f"{row.ours.status}: {row.ours.reason}"
    peers = [f"{peer}/{best[1]} {duration(best[0])}" for peer in row.peers if (best := row.fastest(peer))]
    return ", ".join([f"pagefold {ours}", *peers])


def markdown(run: Run) -> str:
    unit, _ = _UNITS[run.device.type]
    read, rates = figure(run.ceilings.bytes_per_second / 1e9), run.ceilings.flops_per_second
    gemms = ", ".join(f"{dtype_name(dtype)} GEMM {figure(rate / 1e12)} TFLOP/s" for dtype, rate in rates.items())
    header = ["row", "dtype", f"pagefold, {unit}", "GB/s", "TFLOP/s", "of ceiling"]
    header += [f"{peer.name} ({'paged' if peer.paged else 'unpaged'})" for peer in run.peers]
    header += [f"lead, {'paged' if paged else 'unpaged'}" for paged in _peer_kinds(run)]
    overheads = [["row", "dtype", "plan, host us", "plan, GPU us", "attention, host us", "kernel"]]
    overheads += [_overheads(row) for row in run.rows if row.kernel]
    if run.device.type == "cpu":
        overheads = [cells[:3] + cells[5:] for cells in overheads]
    parts = [
        f"{machine.hardware_name(run.device)}. Ceilings: read {read} GB/s, {gemms}.",
        _table([header, *(_timings(run, row, len(header)) for row in run.rows)]),
        _table(overheads) if len(overheads) > 1 else "",
        "\n".join(f"- {note}" for note in _notes(run)),
    ]
    return "\n\n".join(part for part in parts if part)


def _peer_kinds(run: Run) -> list[bool]:
    return sorted({peer.paged for peer in run.peers}, reverse=True)


def _timings(run: Run, row: RowResult, columns: int) -> list[str]:
    _, per_second = _UNITS[run.device.type]
    cells = [row.name, dtype_name(row.dtype)]
    if row.work is None:
        return [*cells, "not run", *[""] * (columns - 3)]
    if row.ours.samples:
        seconds, (floor, bound) = row.ours.seconds, run.ceilings.floor(row.work, row.dtype)
        cells += map(figure, (seconds * per_second, row.work.bytes / seconds / 1e9, row.work.flops / seconds / 1e12))
        cells.append(f"{floor / seconds:.0%} {bound}")
    else:
        cells += [_CELLS[row.ours.status], "", "", ""]
    for peer in run.peers:
        if best := row.fastest(peer.name):
            cells.append(figure(best[0] * per_second) + (f" {best[1]}" if len(peer.paths) > 1 else ""))
        else:
            statuses = {outcome.status for outcome in row.peers[peer.name].values()}
            cells.append(next(cell for status, cell in reversed(_CELLS.items()) if status in statuses))
    for paged in _peer_kinds(run):
        lead = row.lead([peer for peer in run.peers if peer.paged == paged])
        cells.append("-" if lead is None else f"{lead:.2f}x")
    return cells


def _overheads(row: RowResult) -> list[str]:
    times = (row.plan_host_seconds, row.plan_device_seconds, row.attention_host_seconds)
    return [row.name, dtype_name(row.dtype), *("-" if t is None else figure(t * 1e6) for t in times), row.kernel or ""]


def _notes(run: Run) -> list[str]:
    """The reason for each empty cell and for each path that went wrong, with the rows that it holds for."""
    rows_by_note: dict[tuple[str, str], list[str]] = {}
    for row in run.rows:
        outcomes = [] if row.ours.samples else [("pagefold", row.ours)]
        for peer, paths in row.peers.items():
            one_reason = len({(outcome.status, outcome.reason) for outcome in paths.values()}) == 1
            for path, outcome in paths.items():
                if outcome.status in ("failed", "wrong") or not row.fastest(peer):
                    outcomes.append((peer if one_reason else f"{peer}/{path}", outcome))
        for who, outcome in outcomes:
            rows_by_note.setdefault((f"{who} {outcome.status}", outcome.reason or ""), []).append(row.name)
    notes = [f"{who} on {', '.join(dict.fromkeys(rows))}: {reason}" for (who, reason), rows in rows_by_note.items()]
    return [f"{peer} is left out: {reason}" for peer, reason in run.absent.items()] + notes


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in rows)
