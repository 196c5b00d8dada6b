"""Times attention on 1, 2, 4, ... of the CPU's threads, beside torch's matrix product and its sum.

    python benchmarks/cpu_threads.py [--threads 1 8 16]

Each round takes every thread count and every row in turn, from cold caches, so that a drift in the host's speed falls
on all alike. A cell is the median rate, and in brackets its ratio to the first column.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from pagefold._tools.bench import check, machine
from pagefold._tools.bench.problem import COLD_BYTES, Problem
from pagefold._tools.bench.workload import Group, Heads, Workload

CPU, DTYPE, HEADS = torch.device("cpu"), torch.bfloat16, Heads(32, 8, 128, 128)
GEMM_SIZE = 2048
READ_BYTES = 2**28  # as much as the long decode reads


class Row(NamedTuple):
    name: str
    work: int  # bytes or FLOPs, as the name says
    run: Callable[[], object]


def attention_row(name: str, *groups: Group) -> Row:
    problem = Problem(Workload(name, HEADS, groups, page_size=32), DTYPE, CPU)
    attend = problem.attend(problem.plan())
    if (error := check.Expected(problem).error(attend(0))) > check.TOLERANCE[DTYPE]:
        raise SystemExit(f"{name} is off by {error:.2g}")
    if problem.workload.max_query_len == 1:
        return Row(f"{name}, GB/s", problem.work.bytes, lambda: attend(0))
    return Row(f"{name}, GFLOP/s", problem.work.flops, lambda: attend(0))


def make_rows() -> list[Row]:
    data = torch.randn(2**14).repeat(READ_BYTES // 2**16, 1)
    a, b, product = torch.randn(3, GEMM_SIZE, GEMM_SIZE).to(DTYPE)
    return [
        Row("torch's sum, GB/s", data.nbytes, data.sum),
        attention_row("One decode of 64k keys", Group(1, 1, 65536)),
        attention_row("Skewed decodes", Group(1, 1, 32768), Group(4, 1, 4096), Group(64, 1, 256)),
        Row("torch's GEMM, GFLOP/s", 2 * GEMM_SIZE**3, lambda: torch.mm(a, b.T, out=product)),
        attention_row("Prefill of 2k tokens", Group(1, 2048, 2048)),
    ]


def measure(rows: list[Row], counts: list[int], rounds: int) -> list[list[float]]:
    """The median seconds, by row and count of threads. One more round comes first, to warm up."""
    other_data = torch.ones(COLD_BYTES // 4)
    samples: list[list[list[float]]] = [[[] for _ in counts] for _ in rows]
    for _ in range(rounds + 1):
        for column, count in enumerate(counts):
            torch.set_num_threads(count)
            for row, own in zip(rows, samples, strict=True):
                other_data.sum()  # also starts the threads
                start = time.perf_counter()
                row.run()
                own[column].append(time.perf_counter() - start)
    return [[statistics.median(cell[1:]) for cell in own] for own in samples]


def main() -> None:
    most = torch.get_num_threads()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    doubling = sorted({most, *(2**power for power in range(most.bit_length()))})
    parser.add_argument("--threads", type=int, nargs="+", default=doubling, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    options = parser.parse_args()
    if min(options.rounds, *options.threads) < 1:
        parser.error("pass at least 1 for each number")

    print(f"{machine.hardware(CPU)['cpu']}, torch {torch.__version__}, bf16\n")
    rows = make_rows()
    print("| Threads |", " | ".join(map(str, options.threads)), "|")
    print("|---" * (len(options.threads) + 1) + "|")
    for row, seconds in zip(rows, measure(rows, options.threads, options.rounds), strict=True):
        cells = (f"{float(f'{row.work / each / 1e9:.3g}'):g} ({seconds[0] / each:.1f})" for each in seconds)
        print(f"| {row.name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
