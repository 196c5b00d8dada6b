"""What the indexer and the compressor share: their checks of a batch, and the list of entries that it completes."""

from typing import NamedTuple

from torch import Tensor

from pagefold._contract.index_calls import NewEntries
from pagefold._contract.marks import Size, Written
from pagefold._core import validate
from pagefold._core.batch import Batch, review
from pagefold._core.cache import Cache
from pagefold.indices._arguments import Arguments


class Listing(NamedTuple):
    """The tensors and numbers of a `NewEntries`."""

    call: str
    entry_table_name: str
    query_offsets: Tensor
    seq_lens: Tensor
    first_key: Tensor | None
    table: Tensor
    entry_table: Tensor
    tokens: Size
    state_page_size: Size
    state_pages: Size
    page_size: Size
    ratio: Size
    lead: Size
    requests: Written[Tensor]
    positions: Written[Tensor]
    slots: Written[Tensor]


def list_new_entries(call: Listing) -> None:
    arguments = Arguments(call.call, "the batch", call.seq_lens)
    listing = NewEntries(
        arguments.vector("query_offsets", call.query_offsets),
        arguments.vector("seq_lens", call.seq_lens),
        arguments.optional("first_key", call.first_key),
        arguments.matrix("page_table", call.table),
        arguments.matrix(call.entry_table_name, call.entry_table),
        arguments.vector("requests", call.requests),
        arguments.vector("positions", call.positions),
        arguments.vector("slots", call.slots),
        *(call.tokens, call.state_page_size, call.state_pages, call.page_size, call.ratio, call.lead),
    )
    arguments.run(listing)


def check_entry_table(name: str, entry_table: Tensor, table: Tensor) -> None:
    validate.tensor(name, entry_table, validate.INDEX_DTYPES, ("requests", "width"))
    validate.shape(name, entry_table, (table.shape[0], entry_table.shape[1]), "one row for each entry of seq_lens")
    validate.on_device(name, entry_table, table.device, "the batch")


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
