"""A run as JSON, for programs. docs/benchmarks.md describes the format."""

import json
import math
import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args

import torch

from pagefold._bench.ceilings import Ceilings
from pagefold._bench.peers.interface import Peer
from pagefold._bench.results import Outcome, RowResult, Run, Status, one_line
from pagefold._bench.selection import version
from pagefold._bench.workload import DTYPES, Work, dtype_name

FORMAT_VERSION = 1  # rises when a key goes or changes its meaning, not when one is added


def to_json(run: Run, peers: Sequence[Peer]) -> str:
    """Of a run on this machine."""
    document = {
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": run.hardware,
        "versions": {
            "pagefold": version("pagefold"),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "triton": version("triton"),
            "cuda": torch.version.cuda,
            "cudnn": None if run.on_cpu else torch.backends.cudnn.version(),
        },
        "ceilings": {
            "bytes_per_second": run.ceilings.bytes_per_second,
            "flops_per_second": {dtype_name(dtype): rate for dtype, rate in run.ceilings.flops_per_second.items()},
        },
        "peers": {peer.name: {"paged": peer.paged, "version": version(*peer.distributions)} for peer in peers},
        "absent_peers": run.absent,
        "rows": [_row(run, row) for row in run.rows],
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _row(run: Run, row: RowResult) -> dict[str, Any]:
    floor, bound = run.ceilings.floor(row.work, row.dtype) if row.work else (0.0, None)
    return {
        "name": row.name,
        "dtype": dtype_name(row.dtype),
        "bytes": row.work.bytes if row.work else None,
        "flops": row.work.flops if row.work else None,
        "layers": row.layers,
        "kernel": row.kernel,
        "pagefold": _outcome(row.ours),
        "bound": bound,
        "share_of_ceiling": floor / row.ours.seconds if row.ours.samples else None,
        "plan_host_seconds": row.plan_host_seconds,
        "plan_device_seconds": row.plan_device_seconds,
        "attention_host_seconds": row.attention_host_seconds,
        "peers": {peer: {path: _outcome(found) for path, found in paths.items()} for peer, paths in row.peers.items()},
        "lead_paged": row.lead(*run.peers_of_kind(True)),
        "lead_unpaged": row.lead(*run.peers_of_kind(False)),
    }


def _outcome(outcome: Outcome) -> dict[str, Any]:
    return {
        "status": outcome.status,
        "reason": outcome.reason,
        "error": outcome.error if outcome.error is not None and math.isfinite(outcome.error) else None,
        "seconds": outcome.seconds if outcome.samples else None,
        "samples": outcome.samples,
        "extra_bytes": outcome.extra_bytes,
        "host_seconds": outcome.host_seconds,
    }


def load(path: Path) -> Run:
    """What `to_json` wrote, in this version or an earlier one."""
    try:
        document = json.loads(path.read_bytes())
        if (found := document["format_version"]) == FORMAT_VERSION:
            return _read_run(document)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is not a result ({one_line(error)}): pass a file that --json wrote") from None
    raise ValueError(
        f"{path} has format_version {found!r}, not {FORMAT_VERSION}: open it with the pagefold that wrote it"
    )


def _read_run(document: dict[str, Any]) -> Run:
    hardware = {key: document["hardware"][key] for key in ("device", "gpu", "cpu", "threads")}
    rates = {_dtype(name): _positive(rate) for name, rate in document["ceilings"]["flops_per_second"].items()}
    ceilings = Ceilings(_positive(document["ceilings"]["bytes_per_second"]), rates)
    peers = {name: None if peer["paged"] is None else bool(peer["paged"]) for name, peer in document["peers"].items()}
    run = Run(hardware, ceilings, peers, dict(document["absent_peers"]), list(map(_read_row, document["rows"])))
    if not run.rows:
        raise ValueError("it has no rows")
    for row in run.rows:
        if row.work and ((row.work.flops and row.dtype not in rates) or not all(map(row.peers.get, peers))):
            raise ValueError(f"{row.name} lacks a ceiling or a peer")
    return run


def _read_row(row: dict[str, Any]) -> RowResult:
    times = (row[f"{name}_seconds"] for name in ("plan_host", "plan_device", "attention_host"))
    plan_host, plan_device, attention_host = (None if time is None else _positive(time) for time in times)
    return RowResult(
        str(row["name"]),
        _dtype(row["dtype"]),
        _read_outcome(row["pagefold"]),
        None if row["bytes"] is None else Work(int(row["bytes"]), int(row["flops"])),
        row["layers"],
        str(row["kernel"]) if row["kernel"] else None,
        plan_host,
        plan_device,
        attention_host,
        {peer: {path: _read_outcome(found) for path, found in paths.items()} for peer, paths in row["peers"].items()},
    )


def _read_outcome(outcome: dict[str, Any]) -> Outcome:
    status, samples, extra = outcome["status"], list(map(_positive, outcome["samples"])), outcome.get("extra_bytes")
    if status not in get_args(Status) or (status == "ok") != bool(samples):
        raise ValueError(f"an outcome has status {status!r} and {len(samples)} samples")
    host = None if outcome.get("host_seconds") is None else _positive(outcome["host_seconds"])
    return Outcome(status, outcome["reason"], outcome["error"], samples, None if extra is None else int(extra), host)


def _dtype(name: str) -> torch.dtype:
    dtype = DTYPES.get(name) or getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def _positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{value} is no time or rate")
    return value
