"""What the indexer and the compressor share: their checks of a batch, and their way to a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagefold import _ops, _validate
from pagefold._batch import Batch, review
from pagefold._cache import Cache


def table_of(call: str, batch: Batch, honours: tuple[str, ...] = ()) -> Tensor:
    """The batch's table. An entry is seen by position alone, so the other options of a batch are refused."""
    review(batch)
    if batch.page_table is None:
        raise ValueError(f"page_table is None but {call} reads pages: give the Batch a table")
    given = {"spans": batch.spans, "first_key": batch.first_key, "tree": batch.tree, "shard": batch.shard}
    for name, value in given.items():
        if value is not None and name not in honours:
            raise ValueError(f"batch has {name}, which {call} does not take: pass it a Batch without")
    return batch.page_table


def paged_table(call: str, name: str, cache: Cache, batch: Batch, honours: tuple[str, ...] = ()) -> Tensor:
    """`table_of`, for a call that reads `cache` through it."""
    _validate.instance(name, cache, Cache)
    table = table_of(call, batch, honours)
    if cache._pool.k.ndim != 4:
        raise ValueError(f"{name} is ragged, {cache}: view it as pages")
    _validate.on_device(name, cache._k, table.device, "the batch")
    return table


def cache_operator(name: str, arguments: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes `function(pool, ...)` take a `Cache`, and go through a torch operator when it is traced."""

    def wrap(function: Callable[..., None]) -> Callable[..., None]:
        @_ops.operator(name, f"{_ops.CACHE}, {arguments}")
        def _(*values: Any) -> None:
            function(_ops.pool_of(*values[:6]), *values[6:])

        def call(cache: Cache, *values: Any) -> None:
            if _ops.traced(cache._k, cache._v, *[value for value in values if isinstance(value, Tensor)]):
                getattr(torch.ops.pagefold, name)(*_ops.cache_arguments(cache), *values)
            else:
                cache._signature()  # raises if its tensors were changed in place, or have lost their memory
                function(cache._pool, *values)

        return call

    return wrap
