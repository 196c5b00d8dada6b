"""What the indexer and the compressor share: their checks of a batch."""

from torch import Tensor

from pagefold._core import validate
from pagefold._core.batch import Batch, review
from pagefold._core.cache import Cache


def table_of(call: str, batch: Batch, honours: tuple[str, ...] = ()) -> Tensor:
    """The batch's table. An entry is seen by position alone, so the other options of a batch are refused."""
    review(batch)
    if batch.page_table is None:
        raise ValueError(f"page_table is None but {call} reads pages: give the Batch a table")
    for name in ("spans", "first_key", "tree", "shard", "causal", "sink_tokens"):
        if getattr(batch, name) is not None and name not in honours:
            raise ValueError(f"batch has {name}, which {call} does not take: pass it a Batch without")
    return batch.page_table


def paged_table(call: str, name: str, cache: Cache, batch: Batch, honours: tuple[str, ...] = ()) -> Tensor:
    """`table_of`, for a call that reads `cache` through it."""
    validate.instance(name, cache, Cache)
    table = table_of(call, batch, honours)
    if cache._pool.k.ndim != 4:
        raise ValueError(f"{name} is ragged, {cache}: view it as pages")
    if not cache._pool.format.is_uniform:
        raise ValueError(
            f"{name} is of format {cache._pool.format}, which {call} does not read: "
            "pass one whose sides have one dtype and no scales for each token"
        )
    validate.on_device(name, cache._k, table.device, "the batch")
    return table
