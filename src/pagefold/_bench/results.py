"""What a run finds. Times are seconds for one layer."""

import statistics
from dataclasses import dataclass, field
from typing import Literal

import torch

from pagefold._bench.ceilings import Ceilings
from pagefold._bench.peers.interface import Peer
from pagefold._bench.workload import Work

Status = Literal["ok", "declined", "failed", "wrong"]


@dataclass
class Outcome:
    """Of pagefold, or of one path of a peer, on one row. Only a right answer has samples."""

    status: Status
    reason: str | None = None
    error: float | None = None
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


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

    def fastest(self, peer: str) -> tuple[float, str] | None:
        """A peer's best time, and the path that gave it."""
        paths = self.peers.get(peer, {})
        return min(((outcome.seconds, path) for path, outcome in paths.items() if outcome.samples), default=None)

    def lead(self, peers: list[Peer]) -> float | None:
        """The time of the fastest of `peers` over ours: above 1, pagefold is ahead."""
        times = [best[0] for peer in peers if (best := self.fastest(peer.name))]
        return min(times) / self.ours.seconds if times and self.ours.samples else None


@dataclass
class Run:
    device: torch.device
    ceilings: Ceilings
    peers: list[Peer]
    absent: dict[str, str]  # peers that were asked for and cannot run, with the reason
    rows: list[RowResult] = field(default_factory=list)


def one_line(error: BaseException) -> str:
    first = next(iter(str(error).strip().splitlines()), "")
    return first if isinstance(error, MemoryError) else f"{type(error).__name__}: {first[:300]}"
