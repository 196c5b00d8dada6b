"""Comparing an answer with the float64 reference."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import pagefold as pf
from pagefold._tools.bench import caches
from pagefold._tools.bench.problem import Problem

# Rounding gives a row an error of about 0.003 in bf16; losing one key in a thousand gives some head 0.1 or more.
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-3}
FP8_PEER_TOLERANCE = 0.25  # beside an FP8 cache, peers also round q and the softmax weights to FP8

_WHOLE_UP_TO_FLOPS = {"cpu": 5e8, "cuda": 2e10}
_RUN = 4  # consecutive tokens of a sample, which share the cost of gathering their keys


class Expected:
    """The reference's answer for layer 0: for every token if `whole` or if that is quick, else for a sample.

    `options_of(tokens)` gives any further options of attention for those rows of q.
    """

    def __init__(
        self, problem: Problem, *, whole: bool = False, options_of: Callable[[slice], dict[str, Any]] = lambda _: {}
    ) -> None:
        q, cache = problem.layers[0]
        workload = problem.workload
        if whole or problem.work.flops <= _WHOLE_UP_TO_FLOPS[problem.device.type]:
            self.tokens = torch.arange(workload.tokens, device=problem.device)
            self.out = pf.reference.attention(
                q, cache, problem.batch, problem.mask, **problem.scoring, **options_of(slice(None))
            )
        else:
            runs = list(_sample(problem))
            self.tokens = problem.indices([token for _, tokens, _ in runs for token in tokens]).long()
            self.out = torch.cat([_reference_of_run(problem, *run, options_of) for run in runs])
        bounds = [(group, *workload.bounds(group)) for group in workload.groups]
        keys = torch.cat([(hi - lo).repeat(group.requests) for group, lo, hi in bounds]).to(problem.device)
        self._norms = norms(self.out, keys[self.tokens, None])

    def error(self, out: Tensor) -> float:
        return worst_error(out, self.tokens, self.out, self._norms)


def norms(exact: Tensor, keys: Tensor) -> Tensor:
    """At least the usual norm of a mean of `keys` random values. A row may cancel to less, but not its error."""
    return torch.maximum(exact.norm(dim=-1), (max(exact.shape[-1], 16) / keys).sqrt())


def worst_error(out: Tensor, tokens: Tensor | list[int], exact: Tensor, norms: Tensor) -> float:
    """The worst `|out - exact| / |exact|` of any head of `tokens`. Infinite if any element of `out` is not finite."""
    if not out.isfinite().all():
        return math.inf
    return float(((out[tokens].double() - exact).norm(dim=-1) / norms).max())


def _sample(problem: Problem) -> Iterator[tuple[int, range, int]]:
    """Runs of tokens at the ends of each group, at random places and at an image: (request, tokens, keys so far)."""
    rng, spans = random.Random(0), problem.workload.spans
    for group, requests, tokens in problem.placed_groups():
        cached, last = group.seq_len - group.query_len, group.requests - 1
        places = {(0, cached), (last, max(cached, group.seq_len - _RUN))}
        places |= {(rng.randint(0, last), rng.randrange(cached, group.seq_len)) for _ in range(3)}
        places |= {(0, start - 1) for start, _ in spans[-1:] if cached < start < group.seq_len}
        for member, start in sorted(places):
            # The request is cut after the run, which hides nothing from it unless the cut falls inside a span.
            stop = start + _RUN
            stop = min(next((end for begin, end in spans if begin < stop < end), stop), group.seq_len)
            first = tokens.start + member * group.query_len + start - cached
            yield requests.start + member, range(first, first + stop - start), stop


def _reference_of_run(
    problem: Problem, request: int, tokens: range, seq_len: int, options_of: Callable[[slice], dict[str, Any]]
) -> Tensor:
    q, cache = problem.layers[0]
    table, spans = (
        None if rows is None else rows[request : request + 1]
        for rows in (problem.batch.page_table, problem.batch.spans)
    )
    if table is None:
        start = sum(problem.seq_lens[:request])
        cache = caches.mapped(cache, lambda stored: stored[start:])
    batch = pf.Batch(problem.offsets([len(tokens)]), problem.indices([seq_len]), table, spans=spans)
    rows = slice(tokens.start, tokens.stop)
    return pf.reference.attention(q[rows], cache, batch, problem.mask, **problem.scoring, **options_of(rows))
