"""Timing several functions in turns, from cold caches. All times are in seconds."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence

import torch

from pagefold._tools.bench.problem import COLD_BYTES

ROUNDS = 15
_FEWEST_CPU_ROUNDS = 5
_CPU_SECONDS = 1.0  # for each function, after which slow rows stop short of ROUNDS
_HOST_CALLS = 51
_WARM_SECONDS = 2e-3  # of a turn

Action = Callable[[], object]


def replayable(run: Callable[[int], object], layers: int, device: torch.device) -> Action:
    """`run` for each layer in turn: on a GPU as a CUDA graph, so that the host's share of a call is left out."""

    def all_layers() -> None:
        for layer in range(layers):
            run(layer)

    if device.type != "cuda":
        return all_layers
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # torch.cuda.graph would also empty the allocator each time, and stay on the side stream after a failure.
    with torch.cuda.stream(torch.cuda.Stream()):
        all_layers()  # libraries keep handles and workspaces for each stream
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            all_layers()
        finally:
            graph.capture_end()
    return graph.replay


def interleaved(actions: Sequence[Action], device: torch.device, *, cold: bool = True) -> list[list[float]]:
    """The samples of each action. They take turns, so that a drift in clocks or load falls on all alike.

    With `cold`, a CPU's caches are swept before each turn. A GPU's are left to the actions, which span many layers.
    """
    return _gpu_samples(actions) if device.type == "cuda" else _cpu_samples(actions, cold)


def _gpu_samples(actions: Sequence[Action]) -> list[list[float]]:
    # Nothing waits until the end, so each launch is queued before its turn. The first round is a warm-up.
    marks = [torch.cuda.Event(enable_timing=True) for _ in range((ROUNDS + 1) * len(actions) + 1)]
    for turn, mark in enumerate(marks[:-1]):
        mark.record()
        actions[turn % len(actions)]()
    marks[-1].record()
    torch.cuda.synchronize()
    turns = [marks[turn].elapsed_time(marks[turn + 1]) / 1e3 for turn in range(len(actions), len(marks) - 1)]
    return [turns[index :: len(actions)] for index in range(len(actions))]


def _cpu_samples(actions: Sequence[Action], cold: bool) -> list[list[float]]:
    other_data = torch.ones(COLD_BYTES // 4 if cold else 0)
    samples: list[list[float]] = [[] for _ in actions]
    deadline = time.perf_counter() + (_CPU_SECONDS * len(actions) if cold else 0)
    for done in range(ROUNDS):
        if done >= _FEWEST_CPU_ROUNDS and time.perf_counter() > deadline:
            break
        for action, own in zip(actions, samples, strict=True):
            other_data.sum()  # displaces the KV cache from L3, as a model's weights do between two layers
            own.append(_host_seconds(action))
    return samples


def interleaved_warm(actions: Sequence[Action], device: torch.device) -> list[list[float]]:
    """Like `interleaved`, on a CPU whose caches hold the data. A turn repeats its action, and gives the mean."""
    counts = [math.ceil(_WARM_SECONDS / host_time(action, device)) for action in actions]
    samples: list[list[float]] = [[] for _ in actions]
    for _ in range(ROUNDS):
        for action, count, own in zip(actions, counts, samples, strict=True):
            action()
            own.append(timeit.timeit(action, number=count) / count)
    return samples


def host_time(action: Action, device: torch.device) -> float:
    """The median time until `action` returns, without waiting for a GPU to finish it."""
    median = statistics.median(_host_seconds(action) for _ in range(_HOST_CALLS))
    if device.type == "cuda":
        torch.cuda.synchronize()
    return median


def _host_seconds(action: Action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
