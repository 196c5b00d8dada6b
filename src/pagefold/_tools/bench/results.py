"""What a run finds. Times are seconds for one layer."""

import statistics
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from pagefold._tools.bench.ceilings import Ceilings
from pagefold._tools.bench.workload import Work

Status = Literal["ok", "declined", "failed", "wrong"]
KINDS = {True: "paged", False: "unpaged", None: ""}  # by `Peer.paged`


@dataclass
class Outcome:
    """Of pagefold, or of one path of a peer, on one row. Only a right answer has samples."""

    status: Status
    reason: str | None = None
    error: float | None = None
    samples: list[float] = field(default_factory=list)
    extra_bytes: int | None = None
    host_seconds: float | None = None  # of an eager call on a GPU, where the contest asks for it

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


class Fastest(NamedTuple):
    peer: str
    path: str
    outcome: Outcome


@dataclass
class RowResult:
    name: str
    dtype: torch.dtype
    ours: Outcome
    work: Work | None = None
    layers: int | None = None
    kernel: str | None = None
    plan_host_seconds: float | None = None
    plan_device_seconds: float | None = None  # this and the next: on a GPU only
    attention_host_seconds: float | None = None
    peers: dict[str, dict[str, Outcome]] = field(default_factory=dict)  # by peer, then by path

    def fastest(self, *peers: str) -> Fastest | None:
        """The best of all the paths of `peers`."""
        paths = [Fastest(peer, *found) for peer in peers for found in self.peers.get(peer, {}).items()]
        return min(
            (path for path in paths if path.outcome.samples), key=lambda path: path.outcome.seconds, default=None
        )

    def lead(self, *peers: str) -> float | None:
        """The time of the fastest of `peers` over ours: above 1, pagefold is ahead."""
        best = self.fastest(*peers)
        return best.outcome.seconds / self.ours.seconds if best and self.ours.samples else None


@dataclass
class Run:
    hardware: dict[str, Any]  # from `machine.hardware`
    ceilings: Ceilings
    peers: dict[str, bool | None]  # whether each is paged
    absent: dict[str, str]  # peers that were asked for and cannot run, with the reason
    rows: list[RowResult] = field(default_factory=list)

    @property
    def on_cpu(self) -> bool:
        return self.hardware["device"] == "cpu"

    def peer_kinds(self) -> list[bool | None]:
        return [paged for paged in KINDS if paged in self.peers.values()]

    def peers_of_kind(self, paged: bool | None) -> list[str]:
        return [peer for peer, kind in self.peers.items() if kind is paged]


def one_line(error: BaseException) -> str:
    first = next(iter(str(error).strip().splitlines()), "")
    return first if isinstance(error, MemoryError) else f"{type(error).__name__}: {first[:300]}"
