"""A run as JSON, for programs. docs/benchmarks.md describes the format."""

import json
import math
import platform
from datetime import UTC, datetime
from typing import Any

import torch

from pagefold._bench import machine
from pagefold._bench.results import Outcome, RowResult, Run
from pagefold._bench.selection import version
from pagefold._bench.workload import dtype_name

FORMAT_VERSION = 1  # rises when a key goes or changes its meaning, not when one is added


def to_json(run: Run) -> str:
    on_gpu = run.device.type == "cuda"
    document = {
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": machine.hardware(run.device),
        "versions": {
            "pagefold": version("pagefold"),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "triton": version("triton"),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version() if on_gpu else None,
        },
        "ceilings": {
            "bytes_per_second": run.ceilings.bytes_per_second,
            "flops_per_second": {dtype_name(dtype): rate for dtype, rate in run.ceilings.flops_per_second.items()},
        },
        "peers": {peer.name: {"paged": peer.paged, "version": version(*peer.distributions)} for peer in run.peers},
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
        "lead_paged": row.lead([peer for peer in run.peers if peer.paged]),
        "lead_unpaged": row.lead([peer for peer in run.peers if not peer.paged]),
    }


def _outcome(outcome: Outcome) -> dict[str, Any]:
    return {
        "status": outcome.status,
        "reason": outcome.reason,
        "error": outcome.error if outcome.error is not None and math.isfinite(outcome.error) else None,
        "seconds": outcome.seconds if outcome.samples else None,
        "samples": outcome.samples,
    }
