"""A run as JSON, for programs. docs/guides/benchmarking.md describes the format."""

import json
import math
import platform
import textwrap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar, get_args

import torch

from pagefold._tools.bench.ceilings import Ceilings
from pagefold._tools.bench.peers.interface import Peer
from pagefold._tools.bench.results import Outcome, RowResult, Run, Status, one_line
from pagefold._tools.bench.selection import version
from pagefold._tools.bench.workload import DTYPES, Work, dtype_name

FORMAT_VERSION = 1  # rises when a key goes or changes its meaning, not when one is added

_LARGEST = 1e30  # of the numbers that are read, so that their quotients are finite
_ANOTHER_FILE = "pass a file as --json wrote it"
_Value = TypeVar("_Value")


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
        document = _Field("", json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a result ({one_line(error)}): {_ANOTHER_FILE}") from None
    try:
        if (found := document["format_version"].count()) == FORMAT_VERSION:
            return _read_run(document)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    raise ValueError(
        f"{path} has format_version {found}, not {FORMAT_VERSION}: open it with the pagefold that wrote it"
    )


@dataclass(frozen=True)
class _Field:
    """A value of a result, or one that it lacks. Every complaint names its place, the value and the remedy."""

    place: str
    value: Any = None
    missing: bool = False

    def error(self, wanted: str) -> ValueError:
        found = "missing" if self.missing else textwrap.shorten(json.dumps(self.value), 60)
        return ValueError(f"{self.place or 'the content'} is {found}: write {wanted}, or {_ANOTHER_FILE}")

    def __getitem__(self, key: str) -> "_Field":
        members = self._of_type(dict, "an object")
        return _Field(f"{self.place}.{key}".removeprefix("."), members.get(key), key not in members)

    def members(self) -> dict[str, "_Field"]:
        return {key: self[key] for key in self._of_type(dict, "an object")}

    def elements(self) -> list["_Field"]:
        return [_Field(f"{self.place}[{index}]", each) for index, each in enumerate(self._of_type(list, "a list"))]

    def optional(self, read: Callable[["_Field"], _Value]) -> _Value | None:
        return None if self.value is None else read(self)

    def text(self) -> str:
        return self._of_type(str, "text in quotes")

    def flag(self) -> bool:
        return self._of_type(bool, "true or false")

    def count(self) -> int:
        if type(self.value) not in (int, float) or not 0 <= self.value <= _LARGEST or self.value % 1:
            raise self.error(f"a whole number from 0 to {_LARGEST}, without quotes")
        return int(self.value)

    def positive(self) -> float:
        if type(self.value) not in (int, float) or not 1 / _LARGEST <= self.value <= _LARGEST:
            raise self.error(f"a number from {1 / _LARGEST:.0e} to {_LARGEST}, without quotes")
        return self.value

    def dtype(self) -> torch.dtype:
        dtype = DTYPES.get(self.text()) or vars(torch).get(self.text())
        if not isinstance(dtype, torch.dtype):
            raise self.error('a dtype, such as "bf16"')
        return dtype

    def _of_type(self, kind: type[_Value], wanted: str) -> _Value:
        if not isinstance(self.value, kind):
            raise self.error(wanted)
        return self.value


def _read_run(document: _Field) -> Run:
    machine, ceilings = document["hardware"], document["ceilings"]
    hardware: dict[str, Any] = {"device": machine["device"].text(), "gpu": machine["gpu"].optional(_Field.text)}
    hardware["as"] = machine["as"].optional(_Field.text)
    if not hardware["gpu"]:
        hardware |= {"cpu": machine["cpu"].text(), "threads": machine["threads"].count()}
    rates = {
        _Field(f"a key of {ceilings.place}.flops_per_second", name).dtype(): rate.positive()
        for name, rate in ceilings["flops_per_second"].members().items()
    }
    peers = {name: peer["paged"].optional(_Field.flag) for name, peer in document["peers"].members().items()}
    absent = {name: reason.text() for name, reason in document["absent_peers"].members().items()}
    rows = [_read_row(row, peers, rates) for row in document["rows"].elements()]
    if not rows:
        raise document["rows"].error("at least one row")
    return Run(hardware, Ceilings(ceilings["bytes_per_second"].positive(), rates), peers, absent, rows)


def _read_row(row: _Field, peers: Collection[str], rates: Collection[torch.dtype]) -> RowResult:
    """Leaves out what neither the tables nor the chart show."""
    result = RowResult(
        row["name"].text(),
        row["dtype"].dtype(),
        _read_outcome(row["pagefold"]),
        kernel=row["kernel"].optional(_Field.text),
        plan_host_seconds=row["plan_host_seconds"].optional(_Field.positive),
        plan_device_seconds=row["plan_device_seconds"].optional(_Field.positive),
        attention_host_seconds=row["attention_host_seconds"].optional(_Field.positive),
    )
    if row["bytes"].value is None and not result.ours.samples:  # it was not run
        return result
    result.work = Work(row["bytes"].count(), row["flops"].count())
    if result.work.flops and result.dtype not in rates:
        raise row["dtype"].error("a dtype that ceilings.flops_per_second has")
    for peer in peers:
        paths = row["peers"][peer]
        result.peers[peer] = {path: _read_outcome(found) for path, found in paths.members().items()}
        if not result.peers[peer]:
            raise paths.error("an outcome for each path")
    return result


def _read_outcome(outcome: _Field) -> Outcome:
    status, samples = outcome["status"].value, [sample.positive() for sample in outcome["samples"].elements()]
    if status not in get_args(Status):
        raise outcome["status"].error(" or ".join(map(json.dumps, get_args(Status))))
    if (status == "ok") != bool(samples):
        raise outcome["samples"].error(f'{"[]" if samples else "at least one time"} where the status is "{status}"')
    return Outcome(
        status,
        outcome["reason"].optional(_Field.text),
        outcome["error"].optional(_Field.positive) if samples and outcome["error"].value != 0 else None,
        samples=samples,
        extra_bytes=outcome["extra_bytes"].optional(_Field.count),
        host_seconds=outcome["host_seconds"].optional(_Field.positive) if samples else None,
    )
