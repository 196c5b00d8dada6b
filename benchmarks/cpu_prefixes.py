"""Times the CPU's decode of 32 requests on a prefix of 8k keys: read once, read for each, and on their own pages.

    python benchmarks/cpu_prefixes.py

The three take turns, from cold caches. A cell is the median in milliseconds, and in brackets its ratio to the first.
"""

import argparse
import statistics
from dataclasses import replace

import torch

from pagefold._tools.bench import check, machine, timing
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import DTYPES, Group, Heads, Workload

CPU = torch.device("cpu")
SHARED = Workload("", Heads(32, 8, 128, 128), (Group(32, 1, 8320),), page_size=32, shared_prefix=8192)


def checked_call(problem: Problem) -> timing.Action:
    attend = problem.attend(problem.plan())
    if (error := check.Expected(problem).error(attend(0))) > check.TOLERANCE[problem.dtype]:
        raise SystemExit(f"a result is off by {error:.2g}")
    return lambda: attend(0)


def measure(dtype: torch.dtype) -> list[float]:
    problem = Problem(SHARED, dtype, CPU)
    once = checked_call(problem)
    table = problem.batch.page_table
    assert table is not None
    table[:, [0, -1]] = table[:, [-1, 0]]  # the same pages, but each request now begins with one of its own
    calls = [once, checked_call(problem), checked_call(Problem(replace(SHARED, shared_prefix=0), dtype, CPU))]
    return [statistics.median(samples) for samples in timing.interleaved(calls, CPU)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print(f"{machine.hardware(CPU)['cpu']}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| dtype | Read once | Read for each request | On own pages |\n|---|---|---|---|")
    for name in ("bf16", "fp32"):
        seconds = measure(DTYPES[name])
        print(f"| {name} |", " | ".join(f"{each * 1e3:.3g} ({each / seconds[0]:.2f})" for each in seconds), "|")


if __name__ == "__main__":
    main()
