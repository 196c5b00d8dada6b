"""The scheduler's tasks for a step, listed and not run."""

import ctypes

import torch
from torch import Tensor

from pagefold._backends.cpu import arguments, chosen_isa, library
from pagefold._contract.geometry import Pool


def list_jobs(rows: Tensor, q: Tensor, pool: Pool, threads: int) -> tuple[list[tuple[int, int]], int]:
    """Each task's first token and estimated cost, in the order in which threads take them; and how many threads do.

    Only the layouts of `q` and `pool` are read.
    """
    core, workers = library.load(), ctypes.c_int64()
    step = chosen_isa(core), threads, *arguments.reads(rows, None, len(q)), *arguments.bind_pool(pool)(pool)

    def fill(jobs: Tensor) -> int:
        count = ctypes.c_int64()
        results = len(jobs), jobs.data_ptr(), ctypes.addressof(count), ctypes.addressof(workers)
        core.raise_for(core.list_jobs(arguments.pack(*step, arguments.DTYPES[q.dtype], q.shape[1], *results)))
        return count.value

    jobs = torch.empty((fill(torch.empty(0)), 2), dtype=torch.int64, device="cpu")
    fill(jobs)
    return [(token, cost) for token, cost in jobs.tolist()], workers.value
