"""What `invariant=True` costs: the built-in rows of attention, beside the same call with an ordinary plan."""

from typing import NamedTuple

import torch

from pagefold._tools.bench import check, workload_file
from pagefold._tools.bench.contest import Contest, Suite
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Workload


class Invariant(NamedTuple):
    workload: Workload

    @property
    def name(self) -> str:
        return self.workload.name

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest:
        problem = Problem(self.workload, dtype, device)
        ours, error = Call(problem.attend(problem.plan(invariant=True))), check.Expected(problem).error
        return Contest(problem.work, ours, error, check.TOLERANCE[dtype], problem, len(problem.layers))


def _rows(device: torch.device) -> list[Invariant]:
    rows = workload_file.load(workload_file.BUILT_IN)[workload_file.section_for(device)]
    return [Invariant(row) for row in rows if isinstance(row, Workload) and not row.warm]


def _ordinary(path: str, problem: Problem) -> Call:
    return Call(problem.attend(problem.plan()))


SUITE = Suite(
    _rows,
    [
        Peer("ordinary", kind, None, "pagefold", ("pagefold",), ("ordinary",), lambda *_: None, _ordinary)
        for kind in ("cpu", "cuda")
    ],
    [torch.bfloat16, torch.float16, torch.float32],
)
