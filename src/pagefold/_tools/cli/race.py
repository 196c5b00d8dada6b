"""Time whole jobs in your vLLM or SGLang, with its own attention and with pagefold's."""

import argparse
import contextlib
import importlib.util
import itertools
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

from pagefold._tools.bench.report import figure, printable, table
from pagefold._tools.race import engine, shapes
from pagefold._tools.race.jobs import JOBS, Job, job_named


class _Entrant(NamedTuple):
    model: str
    on_pagefold: bool


def configure(parser: argparse.ArgumentParser) -> None:
    built_in = ", ".join(shapes.SHAPES)
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"a path, or with random weights {built_in}")
    parser.add_argument("--engine", choices=engine.KINDS, default="vllm", help="(default: %(default)s)")
    parser.add_argument(
        "--jobs", default=",".join(JOBS), help="names or REQUESTSxPROMPT+NEW[:cached] (default: %(default)s)"
    )
    parser.add_argument("--rounds", type=int, default=2, help="of which the best counts (default: %(default)s)")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="of vllm.LLM or sglang.Engine")
    parser.add_argument("--stock", action="append", default=[], metavar="NAME=VALUE", help="one for stock alone")
    parser.add_argument("--together", action="store_true", help="start all engines at once, and let them take turns")


def run(arguments: argparse.Namespace) -> int:
    jobs = {name.strip(): job_named(name.strip()) for name in arguments.jobs.split(",")}
    settings = dict(_setting("--set", each) for each in arguments.set)
    of_stock = dict(_setting("--stock", each) for each in arguments.stock)
    if arguments.rounds < 1:
        raise ValueError(f"--rounds {arguments.rounds}: pass at least 1")
    kind = engine.KINDS[arguments.engine]
    if arguments.together and kind.CACHE_SIZE not in settings:
        raise ValueError(f"--together shares the device: give each engine its part, by --set {kind.CACHE_SIZE}=N")
    if not importlib.util.find_spec(arguments.engine):
        raise ValueError(f"{kind.NAME} is not installed: run this in its environment, or pass another --engine")
    if arguments.together:
        settings = kind.BESIDE_OTHERS | settings

    sides = {False: settings | of_stock, True: settings}
    # pagefold goes first, so that what it refuses costs no wait for stock.
    entrants = [_Entrant(model, ours) for model in dict.fromkeys(arguments.models) for ours in (True, False)]
    best: dict[tuple[str, str], dict[bool, float]] = {}
    try:
        for heat in [entrants] if arguments.together else [[each] for each in entrants]:
            for (model, ours), measure, value in _run_heat(kind, heat, sides, jobs, arguments.rounds):
                print(printable(f"{model}, {'pagefold' if ours else 'stock'}, {measure}: {value:.4g}"), file=sys.stderr)
                both = best.setdefault((model, measure), {})
                both[ours] = min(value, both.get(ours, value))
    except BrokenProcessPool:  # as when SGLang's scheduler fails, which kills its parent
        raise ValueError(f"a process of {kind.NAME} died: its log is above") from None
    finally:
        rows = [
            [*names, figure(both[False]), figure(both[True]), f"{both[False] / both[True]:.2f}x"]
            for names, both in sorted(best.items(), key=lambda row: arguments.models.index(row[0][0]))
            if len(both) == 2
        ]
        if rows:
            print(table([["model", "job", "stock", "pagefold", "lead"], *rows]))
    return 0 if rows else 2


def _setting(option: str, text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise ValueError(f"{option} {text}: pass NAME=VALUE, such as max_num_seqs=128")
    with contextlib.suppress(json.JSONDecodeError):
        value = json.loads(value.lower() if value in ("True", "False") else value)
    return name.strip().replace("-", "_"), value


def _stop(process: ProcessPoolExecutor) -> None:
    with contextlib.suppress(BrokenProcessPool):
        process.submit(engine.stop)


def _run_heat(
    kind: engine.Kind, heat: Sequence[_Entrant], settings: dict[bool, dict[str, Any]], jobs: dict[str, Job], rounds: int
) -> Iterator[tuple[_Entrant, str, float]]:
    """Of engines that are loaded at the same time. One works at a time, and all get the same requests."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        processes, starts = {}, {}
        for each in heat:
            process = running.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            running.callback(_stop, process)
            given = kind.arguments(shapes.model_named(each.model, Path(folder))) | settings[each.on_pagefold]
            processes[each], starts[each] = process, process.submit(engine.start, kind, each.on_pagefold, given)
        longest = {each: start.result() for each, start in starts.items()}
        needed = max(job.length for job in jobs.values())
        for warming in [processes[each].submit(engine.warm_up, min(longest[each], needed)) for each in heat]:
            warming.result()
        for each in heat:
            for name, job in jobs.items():
                if each.on_pagefold and job.length > longest[each]:
                    print(printable(f"{each.model} is too short for {name}, of {job.length} tokens"), file=sys.stderr)
        for number, (name, job) in itertools.product(range(rounds), jobs.items()):
            for repeat, each in itertools.product(range(job.repeats), heat):
                if job.length <= longest[each]:
                    figures = processes[each].submit(engine.run, job, f"{name} {number} {repeat}").result()
                    yield from ((each, f"{name}, {unit}", value) for unit, value in figures.items())
