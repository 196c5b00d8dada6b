"""A run as Markdown, for people."""

import math
import re

from pagefold._tools.bench import check, machine
from pagefold._tools.bench.results import KINDS, Outcome, RowResult, Run
from pagefold._tools.bench.workload import dtype_name

_CELLS = {"declined": "-", "failed": "failed", "wrong": "WRONG"}
_MIB = 2**20


def figure(value: float) -> str:
    """At least three significant digits, without an exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def duration(seconds: float) -> str:
    return f"{figure(seconds * 1e6)} us" if seconds < 1e-3 else f"{figure(seconds * 1e3)} ms"


def printable(text: str) -> str:
    """With escapes for what would end a line, steer a terminal or spoil XML: names and reasons are others' text."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def summary(row: RowResult) -> str:
    """One line of progress."""
    ours = duration(row.ours.seconds) if row.ours.samples else f"{row.ours.status}: {row.ours.reason}"
    fastest = filter(None, map(row.fastest, row.peers))
    peers = (f"{b.peer}/{b.path} {duration(b.outcome.seconds)}{caveat(row, b.outcome)}" for b in fastest)
    return ", ".join([f"pagefold {ours}", *peers])


def caveat(row: RowResult, outcome: Outcome) -> str:
    """A peer's error beside ours, if it is more than pagefold is allowed: such a peer does a cheaper job."""
    if not outcome.error or outcome.error <= check.TOLERANCE.get(row.dtype, math.inf):
        return ""
    return f" (error {outcome.error:.2g}" + (f", ours {row.ours.error:.2g})" if row.ours.error else ")")


def markdown(run: Run) -> str:
    read, rates = figure(run.ceilings.bytes_per_second / 1e9), run.ceilings.flops_per_second
    gemms = "".join(f", {dtype_name(dtype)} GEMM {figure(rate / 1e12)} TFLOP/s" for dtype, rate in rates.items())
    header = ["row", "dtype", f"pagefold, {'ms' if run.on_cpu else 'us'}", "GB/s", "TFLOP/s", "of ceiling"]
    header += [peer if paged is None else f"{peer} ({KINDS[paged]})" for peer, paged in run.peers.items()]
    header += ["lead" if paged is None else f"lead, {KINDS[paged]}" for paged in run.peer_kinds()]
    overheads = [["row", "dtype", "plan, host us", "plan, GPU us", "attention, host us", "kernel"]]
    overheads += [_overheads(row) for row in run.rows if row.kernel]
    if run.on_cpu:
        overheads = [cells[:3] + cells[5:] for cells in overheads]
    memory = [["row", "dtype", "extra MiB: pagefold", *run.peers]]
    memory += filter(None, (_memory(run, row) for row in run.rows))
    hosts = [["row", "dtype", "host us: pagefold", *run.peers]]
    hosts += [_host_times(run, row) for row in run.rows if row.ours.host_seconds]
    parts = [
        f"{_literal(machine.hardware_name(run.hardware))}. Ceilings: read {read} GB/s{gemms}.",
        table([header, *(_timings(run, row, len(header)) for row in run.rows)]),
        *(table(rows) for rows in (overheads, hosts, memory) if len(rows) > 1),
        "\n".join(f"- {_literal(note)}" for note in _notes(run)),
    ]
    return "\n\n".join(part for part in parts if part)


def _timings(run: Run, row: RowResult, columns: int) -> list[str]:
    per_second = 1e3 if run.on_cpu else 1e6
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
        if best := row.fastest(peer):
            path = f" {best.path}" if len(row.peers[peer]) > 1 else ""
            cells.append(figure(best.outcome.seconds * per_second) + path + caveat(row, best.outcome))
        else:
            statuses = {outcome.status for outcome in row.peers[peer].values()}
            cells.append(next(cell for status, cell in reversed(_CELLS.items()) if status in statuses))
    for peers in map(run.peers_of_kind, run.peer_kinds()):
        lead, best = row.lead(*peers), row.fastest(*peers)
        cells.append("-" if lead is None else f"{lead:.2f}x" + (f" {best.peer}" if best and len(peers) > 1 else ""))
    return cells


def _memory(run: Run, row: RowResult) -> list[str] | None:
    """None if no one takes as much as a MiB."""
    sizes = [
        row.ours.extra_bytes,
        *(best.outcome.extra_bytes if best else None for best in map(row.fastest, run.peers)),
    ]
    if all(size is None or size < _MIB for size in sizes):
        return None
    return [row.name, dtype_name(row.dtype), *("-" if size is None else f"{size / _MIB:.1f}" for size in sizes)]


def _host_times(run: Run, row: RowResult) -> list[str]:
    """Each peer's shortest, whichever path has it."""
    entrants = [[row.ours], *(row.peers[peer].values() for peer in run.peers)]
    times = [min(filter(None, (outcome.host_seconds for outcome in paths)), default=None) for paths in entrants]
    return [row.name, dtype_name(row.dtype), *("-" if time is None else figure(time * 1e6) for time in times)]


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


def _literal(text: str) -> str:
    """`text` as Markdown that starts no cell, tag, link or emphasis."""
    return printable(re.sub(r"[\\|<\[*`]", r"\\\g<0>", text))


def table(rows: list[list[str]]) -> str:
    rows = [list(map(_literal, cells)) for cells in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in rows)
