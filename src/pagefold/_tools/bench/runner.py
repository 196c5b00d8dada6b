"""Measuring one row: check every answer, then time those that are right."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import torch

import pagefold as pf
from pagefold._tools.bench import check, memory, timing
from pagefold._tools.bench.contest import Contest, Task
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.results import Outcome, RowResult, one_line
from pagefold._tools.bench.sparse import SparseExpected, SparseWorkload
from pagefold._tools.bench.workload import Workload
from pagefold._tools.bench.workload_file import Row

Progress = Callable[[str], None]
_REFILLS = 16  # of a plan in one graph, to outweigh its launch


def run_row(
    row: Row | Task, dtype: torch.dtype, device: torch.device, peers: Sequence[Peer], progress: Progress
) -> RowResult:
    """A row that cannot run is declined or failed in its result, so that the others still do."""
    try:
        if isinstance(row, Workload):
            problem = Problem(row, dtype, device)
            return measure(problem, check.Expected(problem), peers, progress)
        contest = sparse_contest(row, dtype, device) if isinstance(row, SparseWorkload) else row.contest(dtype, device)
        return _hold(contest, row, dtype, device, peers, progress)
    except (MemoryError, torch.OutOfMemoryError) as error:
        reason = f"too big for memory ({one_line(error)}): use fewer or shorter requests"
    except ValueError as error:  # such as a forced back end that does not serve the row
        reason = one_line(error)
    return RowResult(row.name, dtype, Outcome("declined", reason))


def measure(problem: Problem, expected: check.Expected, peers: Sequence[Peer], progress: Progress) -> RowResult:
    """A row of attention, with the cost of its plan and of its call on the host."""
    workload, dtype, device = problem.workload, problem.dtype, problem.device
    plan = problem.plan()
    ours = Call(problem.attend(plan))
    quantised = bool(workload.kv_dtype)
    tolerance = check.FP8_PEER_TOLERANCE if quantised and workload.fp8_arithmetic else check.TOLERANCE[dtype]
    contest = Contest(problem.work, ours, expected.error, tolerance, problem, len(problem.layers))
    result = _hold(contest._replace(rounds_to_fp8=quantised), workload, dtype, device, peers, progress)
    result.kernel = plan.explain().partition("\n")[0]
    if result.ours.samples:
        result.plan_host_seconds = timing.host_time(lambda: problem.plan(reuse=plan), device)
        if device.type == "cuda":
            result.attention_host_seconds = timing.host_time(lambda: ours.run(0), device)
            refills = timing.replayable(lambda _: problem.plan(reuse=plan), _REFILLS, device)
            result.plan_device_seconds = statistics.median(timing.interleaved([refills], device)[0]) / _REFILLS
    return result


def sparse_contest(row: SparseWorkload, dtype: torch.dtype, device: torch.device) -> Contest:
    problem, scale = row.problem(dtype, device), row.heads.scale
    layers = problem.layers
    out = layers[0].q.new_full((*layers[0].q.shape[:2], row.heads.value_dim), math.nan)
    ours = Call(lambda layer: pf.sparse_attention(layers[layer].q, *layers[layer].selections, scale=scale, out=out))
    error = SparseExpected(layers[0], scale).error
    return Contest(problem.work, ours, error, check.TOLERANCE[dtype], problem, len(layers))


def _hold(
    contest: Contest,
    row: Row | Task,
    dtype: torch.dtype,
    device: torch.device,
    peers: Sequence[Peer],
    progress: Progress,
) -> RowResult:
    layers, peer_tolerance = contest.layers, check.FP8_PEER_TOLERANCE if contest.rounds_to_fp8 else contest.tolerance
    # A graph holds no reference to the tensors that it reads, so each Call is kept until the timing is over.
    entrants: list[tuple[Outcome, timing.Action, Call]] = []

    def enter(prepare: Callable[[], Call], tolerance: float) -> Outcome:
        try:
            call = prepare()
            for layer in reversed(range(layers)):  # layer 0, which is checked, shows what earlier calls leave behind
                returned = call.run(layer)
            error = contest.error(call.answer(returned))
            if error > tolerance:
                size = "is not finite" if math.isinf(error) else f"is off by {error:.2g}, where {tolerance} is allowed"
                return Outcome("wrong", f"the answer {size}", error)
            outcome = Outcome("ok", error=error, extra_bytes=memory.extra_bytes(lambda: call.run(0), device))
            entrants.append((outcome, timing.replayable(call.run, layers, device), call))
        except Exception as error:  # costs this contender its cell, and nothing else
            return Outcome("failed", one_line(error))
        return outcome

    progress("pagefold")
    result = RowResult(row.name, dtype, enter(lambda: contest.ours, contest.tolerance), contest.work, layers)
    for peer in peers:
        outcomes = result.peers[peer.name] = {}
        for path in peer.paths:
            if reason := peer.declines(path, row, dtype):
                outcomes[path] = Outcome("declined", reason)
            else:
                progress(f"{peer.name}/{path}")
                outcomes[path] = enter(functools.partial(peer.prepare, path, contest.problem), peer_tolerance)

    if entrants:
        progress("timing")
        take_turns = timing.interleaved_warm if isinstance(row, Workload) and row.warm else timing.interleaved
        all_samples = take_turns([action for _, action, _ in entrants], device)
        for (entrant, _, _), samples in zip(entrants, all_samples, strict=True):
            entrant.samples = [sample / layers for sample in samples]
    if contest.times_host and device.type == "cuda":
        for entrant, _, call in entrants:
            entrant.host_seconds = timing.host_time(functools.partial(call.run, 0), device)
    return result
