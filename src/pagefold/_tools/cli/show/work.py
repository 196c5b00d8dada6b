"""Each processor's work. The tasks are a real scheduler's; which processor is free for the next one is estimated."""

import bisect
import heapq
import importlib.util
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold._backends.cpu import jobs
from pagefold._contract.schedule import Hints
from pagefold._core.plan import step_of

_H100 = (90, 132, 227 * 1024)  # a `Gpu` of the Triton back end
_READ_APART = " This scheduler reads the row's shared pages for each request."

_Task = Sequence[tuple[int, float]]  # its parts, each a token of the request that it serves and a cost


class Step(NamedTuple):
    q: Tensor
    cache: pf.Cache
    batch: pf.Batch
    plan: pf.Plan
    shares_pages: bool
    max_query_len: int
    group_ends: list[int]  # in tokens


class Chart(NamedTuple):
    """One launch."""

    title: str
    processor: str  # what one is called
    unit: str
    work: Tensor  # float64 [processors, groups of requests]

    def balance(self) -> str:
        totals = self.work.sum(1)
        return f"the mean is {totals.mean() / totals.max():.0%} of the peak"


def on_threads(step: Step, threads: int | None) -> tuple[list[Chart], str]:
    threads = threads or torch.get_num_threads()
    inputs = step.plan._schedule.rows.cpu(), step.q, step.cache._pool, threads
    apart, _ = listed, workers = jobs.list_jobs(*inputs)
    if step.shares_pages and step.batch.page_table is not None:
        listed, workers = jobs.list_jobs(*inputs, step.batch.page_table.cpu().long())
    work = _deal([[(job.first_token, job.cost)] for job in listed], workers, threads, step.group_ends)
    source = (
        "Tasks and their estimated costs are the CPU scheduler's own. A thread takes the next task when it is free, "
        "which is drawn as if those costs were exact."
    )
    if listed != apart:
        share = sum(job.cost for job in listed) / sum(job.cost for job in apart)
        source += (
            f" Shared prefixes are read together, which leaves {share:.0%} of the cost. Their tasks count for their "
            "first request, and the wait after each level of them is not drawn."
        )
    elif step.shares_pages:
        source += _READ_APART
    return [Chart(f"{len(listed):,} tasks on {threads} threads", "thread", "estimated cost", work)], source


def on_sms(step: Step, sms: int | None) -> tuple[list[Chart], str]:
    plan, rows = step.plan, step.plan._schedule.rows
    if importlib.util.find_spec("triton") is None:
        raise ValueError("--planner triton needs the triton package: install it, or pass --planner cpu")
    if not rows.is_cuda:
        os.environ["TRITON_INTERPRET"] = "1"  # read as the kernels are imported
    from pagefold._backends.triton import programs, tuning

    gpu = tuning.gpu_of(rows.device) if rows.is_cuda else tuning.Gpu(*_H100)
    gpu = gpu._replace(processors=sms or gpu.processors)
    charts, sharing = [], _READ_APART * step.shares_pages
    shared = step_of(step.batch, pf.Mask()) if step.shares_pages else None  # the rows have the mask
    hints = Hints(step.max_query_len, None)
    for launch in programs.list_programs(rows, shared, gpu, plan._geometry, plan._capacity, hints):
        if launch.visits:
            work = _deal(launch.visits, gpu.processors * launch.tiling.resident, gpu.processors, step.group_ends)
            kind = "prefill" if launch.wide else "decode"
            title = f"{kind} launch, {len(launch.visits):,} programs on {gpu.processors} SMs"
            charts.append(Chart(title, "SM", f"blocks of {launch.tiling.keys} keys", work))
            if launch.prefix_blocks:
                sharing = (
                    f" Shared prefixes are read together, in {launch.prefix_blocks / work.sum():.0%} of the {kind} "
                    "blocks. Those count for their tile's first request."
                )
    place = f"run on {torch.cuda.get_device_name(rows.device)}" if rows.is_cuda else "interpreted for an H100"
    source = (
        f"Programs and their blocks are the Triton planner's own, {place}. The GPU starts the next program where there "
        "is room, which is drawn as if all blocks took equally long."
    )
    hopper = " The hopper back end cuts a step its own way, which is not drawn." if gpu.arch == 90 else ""
    return charts, source + sharing + hopper


def _deal(tasks: Sequence[_Task], places: int, processors: int, group_ends: list[int]) -> Tensor:
    """Gives each task in turn to the first of `places` to be free. Place `p` is on processor `p % processors`."""
    work = [[0.0] * len(group_ends) for _ in range(processors)]
    free = [(0.0, place) for place in range(places)]
    for task in tasks:
        time, place = free[0]
        for token, cost in task:
            work[place % processors][bisect.bisect(group_ends, token)] += cost
        heapq.heapreplace(free, (time + sum(cost for _, cost in task), place))
    return torch.tensor(work, dtype=torch.float64)
