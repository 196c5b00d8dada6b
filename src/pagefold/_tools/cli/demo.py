"""Run one mixed serving step, check it against the reference, and time it beside torch's SDPA."""

import argparse
import math

import torch
from torch import Tensor

import pagefold as pf
from pagefold._tools.bench import check, machine, report, runner, selection
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Group, Heads, Workload

_PREFILL, _CACHED_PREFILL = Group(1, 384, 384), Group(1, 64, 2048)
_DECODES = (Group(2, 1, 3000), Group(4, 1, 1000), Group(6, 1, 250))
_STEP = Workload("demo", Heads(32, 8, 128, 128), (_PREFILL, _CACHED_PREFILL, *_DECODES))
_PADDING = 4  # requests of one token and no keys, with which an engine fills a batch to a fixed size
_DTYPE = torch.bfloat16


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def run(arguments: argparse.Namespace) -> int:
    device, heads = machine.choose_device(arguments.device), _STEP.heads
    print(f"device  {machine.hardware_name(machine.hardware(device))}")
    print(f"model   {heads.query} query and {heads.kv} KV heads of {heads.key_dim}, bf16, pages of {_STEP.page_size}")
    print(
        f"step    a prefill of {_PREFILL.query_len} tokens, {_CACHED_PREFILL.query_len} tokens after a cached prefix, "
        f"{sum(group.requests for group in _DECODES)} decodes and {_PADDING} rows of padding",
        flush=True,
    )
    problem = Problem(_STEP, _DTYPE, device)
    expected = check.Expected(problem, whole=True)
    out, plan = _serve(problem)
    print("kernel ", plan.explain().partition("\n")[0])
    error = math.inf if out[_STEP.tokens :].any() else expected.error(out[: _STEP.tokens])
    allowed = check.TOLERANCE[_DTYPE]
    verdict = "right" if error <= allowed else "WRONG"
    print(f"error   {error:.2g} of the float64 reference in the worst row ({allowed} allowed): {verdict}", flush=True)
    if error > allowed:
        return 1

    peers = selection.choose_peers(device, ["sdpa"])
    result = runner.measure(problem, expected, peers, lambda _: None)
    if not result.ours.samples:
        print(f"speed   not timed: {result.ours.reason}")
        return 1
    print(f"speed   pagefold    {report.duration(result.ours.seconds)}, in one call on shuffled pages")
    if best := result.fastest("sdpa"):
        time = report.duration(best.outcome.seconds)
        print(f"        torch SDPA  {time}, in {len(_STEP.groups)} calls on contiguous copies")
        print(f"        pagefold runs at {result.lead('sdpa'):.2f} times its speed")
    else:
        print(f"        torch SDPA  not timed: {next(iter(result.peers['sdpa'].values())).reason}")
    return 0


def _serve(problem: Problem) -> tuple[Tensor, pf.Plan]:
    """An engine's calls for one layer. The new tokens are first erased from the cache, so that `append` counts."""
    q, cache = problem.layers[0]
    stored = pf.indices.slots(problem.batch, _STEP.page_size, tokens=_STEP.tokens)
    k, v = pf.read(cache, stored, dtype=_DTYPE)
    for side in (cache.k, cache.v):
        side.flatten(0, 1)[stored] = math.nan

    def padded(rows: Tensor | None, value: float) -> Tensor:
        assert rows is not None
        return torch.cat([rows, rows.new_full((_PADDING, *rows.shape[1:]), value)])

    q, k, v = padded(q, math.nan), padded(k, math.nan), padded(v, math.nan)
    query_offsets = problem.offsets(problem.query_lens + [1] * _PADDING)
    batch = pf.Batch(query_offsets, padded(problem.batch.seq_lens, 0), padded(problem.batch.page_table, 0))

    plan = pf.plan(q, cache, batch, max_query_len=_STEP.max_query_len, max_seq_len=_STEP.max_seq_len)
    pf.append(cache, k, v, pf.indices.slots(batch, _STEP.page_size, tokens=len(q)))
    return pf.attention(q, cache, plan), plan
