"""Rows that are something other than one call of attention. Such a suite is one file, and one entry in `suites.py`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.workload import Work


class Contest(NamedTuple):
    """One row's data, and what the runner needs to check and time pagefold and the peers on it."""

    work: Work  # of one layer. Without FLOPs, only the read ceiling applies
    ours: Call
    error: Callable[[Any], float]  # of a call's answer for layer 0
    tolerance: float
    problem: Any  # what the peers' `prepare` is given
    layers: int = 1  # distinct sets of data, which one turn runs through
    times_host: bool = False  # for calls so short that on a GPU the host's share matters as much as the kernel
    rounds_to_fp8: bool = False  # the peers do, and are held to a wider tolerance


class Task(Protocol):
    """A row, before its data is made. The peers' `declines` is given this."""

    @property
    def name(self) -> str: ...

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest: ...


class Suite(NamedTuple):
    rows: Callable[[torch.device], Sequence[Task]]
    peers: Sequence[Peer]
    dtypes: Sequence[torch.dtype]  # those that `--dtype` may choose. The first is the default
