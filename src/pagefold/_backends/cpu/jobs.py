"""The scheduler's tasks for a step, listed and not run."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._backends.cpu import arguments, chosen_isa, library
from pagefold._contract import settings
from pagefold._contract.geometry import Pool


class Job(NamedTuple):
    first_token: int
    cost: int  # estimated
    rows: int  # over all its KV heads
    first_key: int
    end_key: int


def list_jobs(
    rows: Tensor, q: Tensor, pool: Pool, threads: int, page_table: Tensor | None = None
) -> tuple[list[Job], int]:
    """The tasks, in the order in which threads take them; and how many threads do.

    Only the layouts of `q` and `pool` are read. Without the plan's `page_table`, no prefix is shared.
    """
    core, workers = library.load(), ctypes.c_int64()
    reads, forced_splits = arguments.reads(rows, page_table, len(q)), settings.forced_splits or 0
    step = chosen_isa(core), threads, forced_splits, *reads, *arguments.bind_pool(pool)(pool)

    def fill(jobs: Tensor) -> int:
        count = ctypes.c_int64()
        results = len(jobs), jobs.data_ptr(), ctypes.addressof(count), ctypes.addressof(workers)
        core.raise_for(core.list_jobs(arguments.pack(*step, arguments.DTYPES[q.dtype], q.shape[1], *results)))
        return count.value

    jobs = torch.empty((fill(torch.empty(0)), len(Job._fields)), dtype=torch.int64, device="cpu")
    fill(jobs)
    return [Job(*fields) for fields in jobs.tolist()], workers.value
