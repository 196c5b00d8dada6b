"""What the benchmark needs of another library."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._bench.problem import Problem
from pagefold._bench.workload import Workload


class Call(NamedTuple):
    run: Callable[[int], Any]  # one layer's attention, given the layer's index: all that is timed
    answer: Callable[[Any], Tensor] = lambda out: out  # turns what `run` returned into [tokens, heads, v_dim]


class Peer(NamedTuple):
    name: str
    device_type: str
    paged: bool  # False if it works on a contiguous copy made beforehand, which is an easier job
    module: str  # imported once, to learn whether the peer is there
    distributions: tuple[str, ...]  # whichever is installed gives the version
    paths: tuple[str, ...]  # its kernels or settings. Each is timed, and the fastest stands for the peer
    declines: Callable[[str, Workload, torch.dtype], str | None]  # why a path does not serve a row
    prepare: Callable[[str, Problem], Call]  # copies, plans and metadata, none of which is timed
