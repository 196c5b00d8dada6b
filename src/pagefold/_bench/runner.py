"""Measuring one row: check every answer, then time those that are right."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import torch

import pagefold as pf
from pagefold._bench import check, timing
from pagefold._bench.peers.interface import Call, Peer
from pagefold._bench.problem import Problem
from pagefold._bench.results import Outcome, RowResult, one_line
from pagefold._bench.workload_file import Row, Unserved

Progress = Callable[[str], None]
_REFILLS = 16  # of a plan in one graph, to outweigh its launch


def run_row(row: Row, dtype: torch.dtype, device: torch.device, peers: Sequence[Peer], progress: Progress) -> RowResult:
    """A row that cannot run is declined or failed in its result, so that the others still do."""
    if isinstance(row, Unserved):
        return RowResult(row.name, dtype, Outcome("declined", row.reason))
    try:
        problem = Problem(row, dtype, device)
        return measure(problem, check.Expected(problem), peers, progress)
    except (MemoryError, torch.OutOfMemoryError) as error:
        reason = f"too big for memory ({one_line(error)}): use fewer or shorter requests"
        return RowResult(row.name, dtype, Outcome("declined", reason))


def measure(problem: Problem, expected: check.Expected, peers: Sequence[Peer], progress: Progress) -> RowResult:
    workload, dtype, device, layers = problem.workload, problem.dtype, problem.device, len(problem.layers)
    # A graph holds no reference to the tensors that it reads, so each Call is kept until the timing is over.
    entrants: list[tuple[Outcome, timing.Action, Call]] = []

    def enter(prepare: Callable[[], Call], tolerance: float) -> Outcome:
        try:
            call = prepare()
            for layer in reversed(range(layers)):  # layer 0, which is checked, shows what earlier calls leave behind
                returned = call.run(layer)
            error = expected.error(call.answer(returned))
            if error > tolerance:
                size = "is not finite" if math.isinf(error) else f"is off by {error:.2g}, where {tolerance} is allowed"
                return Outcome("wrong", f"the answer {size}", error)
            outcome = Outcome("ok", error=error)
            entrants.append((outcome, timing.replayable(call.run, layers, device), call))
        except Exception as error:  # costs this contender its cell, and nothing else
            return Outcome("failed", one_line(error))
        return outcome

    progress("pagefold")
    make_plan = functools.partial(
        pf.plan,
        *problem.layers[0],
        problem.batch,
        problem.mask,
        max_query_len=workload.max_query_len,
        max_seq_len=workload.max_seq_len,
    )
    plan, out = make_plan(), problem.new_out()
    ours = Call(lambda layer: pf.attention(*problem.layers[layer], plan, out=out))
    outcome = enter(lambda: ours, check.TOLERANCE[dtype])
    result = RowResult(workload.name, dtype, outcome, problem.work, layers, plan.explain().partition("\n")[0])

    peer_tolerance = check.FP8_PEER_TOLERANCE if workload.kv_dtype else check.TOLERANCE[dtype]
    for peer in peers:
        outcomes = result.peers[peer.name] = {}
        for path in peer.paths:
            if reason := peer.declines(path, workload, dtype):
                outcomes[path] = Outcome("declined", reason)
            else:
                progress(f"{peer.name}/{path}")
                outcomes[path] = enter(functools.partial(peer.prepare, path, problem), peer_tolerance)

    if entrants:
        progress("timing")
        all_samples = timing.interleaved([action for _, action, _ in entrants], device)
        for (entrant, _, _), samples in zip(entrants, all_samples, strict=True):
            entrant.samples = [sample / layers for sample in samples]
    if result.ours.samples:
        result.plan_host_seconds = timing.host_time(lambda: make_plan(reuse=plan), device)
        if device.type == "cuda":
            result.attention_host_seconds = timing.host_time(lambda: ours.run(0), device)
            refills = timing.replayable(lambda _: make_plan(reuse=plan), _REFILLS, device)
            result.plan_device_seconds = statistics.median(timing.interleaved([refills], device)[0]) / _REFILLS
    return result
