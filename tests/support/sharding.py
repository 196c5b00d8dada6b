"""One rank's share of a test case."""

from dataclasses import replace

import torch
from support.codings import mapped


def shard_of(case, rank, world):
    """The case with only the rank's columns of the table, and NaN on all other pages."""
    table, cache = case.batch.page_table[:, rank::world], case.cache
    own = torch.isin(torch.arange(len(cache.k), device=table.device), table.contiguous())

    def poisoned(stored):
        stored = stored.clone(memory_format=torch.contiguous_format)
        stored.view(torch.uint8)[~own] = 255
        return stored

    cache = mapped(cache, poisoned)
    return replace(case, cache=cache, batch=replace(case.batch, page_table=table, shard=(rank, world)))
