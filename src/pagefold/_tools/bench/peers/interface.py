"""What the benchmark needs of another library."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Call(NamedTuple):
    run: Callable[[int], Any]  # one layer's work, given the layer's index: all that is timed
    answer: Callable[[Any], Any] = lambda out: out  # what is checked, from what `run` returned


class Peer(NamedTuple):
    """For attention, `declines` is given a `Workload`, `prepare` a `Problem`, and an answer is shaped as our `out`."""

    name: str
    device_type: str
    paged: bool | None  # False if it gets a contiguous copy beforehand, which is an easier job. None in other suites
    module: str  # imported once, to learn whether the peer is there
    distributions: tuple[str, ...]  # whichever is installed gives the version
    paths: tuple[str, ...]  # its kernels or settings. Each is timed, and the fastest stands for the peer
    declines: Callable[[str, Any, torch.dtype], str | None]  # why a path does not serve a row
    prepare: Callable[[str, Any], Call]  # copies, plans and metadata, none of which is timed
