"""Times the bench's GPU rows on pages of 1 beside pages of 16, in turns, and prints CSV in microseconds.

    python benchmarks/pages_of_1.py [ROW ...]

Rows are those of the built-in suite and of sweep.toml. Their pages of 1 are shuffled one by one, which is the worst
case, and in ranges of 500: an engine's allocator gives a prompt consecutive slots while its free list has them.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from pagefold._tools.bench import check, timing, workload_file
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Workload

LAYOUTS = {"pages of 16": (16, 1), "consecutive": (1, 500), "scattered": (1, 1)}  # a page's size, and a range's
ROWS = """
    decode-64x4k decode-1x32k decode-8x1k decode-skewed decode-window decode-64x16k decode-speculative
    decode-shared-prefix decode-nested-prefixes prefill-8k prefill-ragged prefill-cached-prefix prefill-window mixed
    decode-fp8 prefill-fp8 mixed-fp8 mla-decode-16h mla-decode-128h mla-decode-nested-prefixes
"""
REFILLS = 16  # of a plan in one graph, to outweigh its launch
REST_SECONDS = 0.1  # a card that meets its limit on power lowers its clocks for a while


def measure(row: Workload, device: torch.device) -> list[float]:
    """For each layout the time of a layer, and then for each that of the planner."""
    rows = [replace(row, page_size=size, consecutive_pages=together) for size, together in LAYOUTS.values()]
    problems = [Problem(each, torch.bfloat16, device) for each in rows]
    plans = [problem.plan() for problem in problems]
    calls = [problem.attend(plan) for problem, plan in zip(problems, plans, strict=True)]
    for layout, problem, call in zip(LAYOUTS, problems, calls, strict=True):
        if not check.Expected(problem).error(call(0)) <= check.TOLERANCE[torch.bfloat16]:
            raise SystemExit(f"{row.name}, {layout}: the answer is wrong")

    def medians(runs: list[Callable[[int], object]], count: int) -> list[float]:
        graphs = [timing.replayable(run, count, device) for run in runs]
        time.sleep(REST_SECONDS)
        return [1e6 * statistics.median(samples) / count for samples in timing.interleaved(graphs, device)]

    refills = [lambda _, each=each: each[0].plan(reuse=each[1]) for each in zip(problems, plans, strict=True)]
    return medians(calls, len(problems[0].layers)) + medians(refills, REFILLS)


def main() -> None:
    files = workload_file.BUILT_IN, Path(__file__).with_name("sweep.toml")
    rows = {row.name: row for file in files for row in workload_file.load(file)["gpu"]}
    paged = {name: row for name, row in rows.items() if isinstance(row, Workload) and row.page_size}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=ROWS.split())
    names = parser.parse_args().rows
    if unknown := set(names) - set(paged):
        parser.error(f"no paged row is named {min(unknown)}: choose from {', '.join(paged)}")
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA GPU")
    print("row", *LAYOUTS, *(f"planner with {name}" for name in LAYOUTS), sep=",")
    for name in names:
        print(name, *(f"{each:.1f}" for each in measure(paged[name], torch.device("cuda", 0))), sep=",", flush=True)


if __name__ == "__main__":
    main()
