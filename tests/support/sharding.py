"""One rank's share of a test case."""

import math
from dataclasses import replace

import torch

import pagefold as pf


def shard_of(case, rank, world):
    """The case with only the rank's columns of the table, and NaN on all other pages."""
    table, cache = case.batch.page_table[:, rank::world], case.cache
    own = torch.isin(torch.arange(len(cache.k), device=table.device), table.contiguous())[:, None, None, None]
    k, v = (side.float().where(own, math.nan).to(side.dtype) for side in (cache.k, cache.v))
    if cache._pool.latent:
        cache = pf.Cache.latent(k[:, :, 0], v.shape[-1], kv_scale=cache.k_scale)
    else:
        cache = replace(cache, k=k, v=v)
    return replace(case, cache=cache, batch=replace(case.batch, page_table=table, shard=(rank, world)))
