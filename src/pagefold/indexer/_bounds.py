"""Quest's bounds: the least and the greatest value of each channel over a block's keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._contract.geometry import Pool
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._core.append import append
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.read import read
from pagefold._torch import operator
from pagefold._torch.overlap import require_all_separate
from pagefold._torch.tracing import traced
from pagefold.indexer._entries import Listing, check_entry_table, list_new_entries, paged_table


class _Finished(NamedTuple):
    """The blocks that a step finishes. Only an operator sees addresses in a graph, so it takes the caches too."""

    listing: Listing
    bounds: Pool
    cache: Pool


def update_bounds(
    bounds: Cache, cache: Cache, batch: Batch, *, block_size: int, tokens: int, bounds_table: Tensor | None = None
) -> None:
    """Writes the bounds of each block that the new tokens finish, for `top_blocks`. Call it after their `append`.

    They depend on the block's keys alone, so any chunking gives the same bits, and rejected drafts need no undoing.

    Args:
        bounds: `Cache(lows, highs)`, two float tensors `[pages, blocks in a page, kv_heads, dim]`.
        cache: The layer's keys: paged, and of any format.
        batch: The requests, with the table of `cache`.
        block_size: Tokens in a block.
        tokens: At least `query_offsets[-1]`.
        bounds_table: `[requests, width]`, the pages of `bounds`. Without it they are numbered as those of `cache`, and
            a page of each stands for the same tokens.
    """
    table = paged_table("update_bounds", "bounds", bounds, batch)
    check_bounds("bounds", bounds)
    validate.instance("cache", cache, Cache)
    validate.on_device("cache", cache._k, table.device, "the batch")
    if cache._k.ndim != 4 or (cache._k.shape[2], cache._pool.widths()[0]) != bounds._k.shape[2:]:
        raise ValueError(f"cache is {cache} but bounds is {bounds}: pass a paged cache, and bounds of its keys' shape")
    validate.no_gradient(bounds=bounds._k if bounds._k.requires_grad else bounds._v)
    block_size = validate.integer("block_size", block_size, 1, MAX_LENGTH)
    tokens = validate.integer("tokens", tokens, 0, MAX_LENGTH)
    (pages, page_size), page_blocks = cache._k.shape[:2], bounds._k.shape[1]
    if bounds_table is not None:
        check_entry_table("bounds_table", bounds_table, table)
    elif page_blocks * block_size != page_size or bounds._k.shape[0] < pages:
        raise ValueError(
            f"bounds is {bounds}: give it {pages} pages of {page_size} / block_size blocks, or pass a bounds_table"
        )

    rows = tokens // block_size + table.shape[0]
    requests, positions, slots = [table.new_empty(rows, dtype=torch.int32) for _ in range(3)]
    name, own_table = ("page_table", table) if bounds_table is None else ("bounds_table", bounds_table)
    step = batch.query_offsets, batch.seq_lens, None, table, own_table
    sizes = tokens, page_size, pages, page_blocks, block_size, 0
    listing = Listing("update_bounds", name, *step, *sizes, requests, positions, slots)
    is_traced = traced(batch.query_offsets, batch.seq_lens, table, own_table, bounds._k, bounds._v, cache._k, cache._v)
    (_operator if is_traced else _list)(_Finished(listing, bounds._pool_for(is_traced), cache._pool_for(is_traced)))
    if table.numel():
        finished = slots[:, None] >= 0
        keys = (positions[:, None] + torch.arange(block_size, device=table.device)) * finished
        places = table[requests[:, None] * finished, keys // page_size].long() * page_size + keys % page_size
        blocks = read(cache, places.where(finished, -1).flatten(), dtype=bounds._k.dtype)[0]
        lows, highs = blocks.unflatten(0, (rows, block_size)).aminmax(dim=1)
        append(bounds, lows, highs, slots)


def check_bounds(name: str, bounds: Cache) -> None:
    if bounds._k.dtype not in validate.FLOAT_DTYPES or bounds._pool.latent or bounds._k.shape != bounds._v.shape:
        raise ValueError(
            f"{name} is {bounds}: pass a Cache(lows, highs) of two float tensors [pages, blocks, kv_heads, dim]"
        )


def _list(call: _Finished) -> None:
    listing, bounds, cache = call
    kept = {"cache.k": cache.k, "cache.v": cache.v} | cache.token_scales()
    require_all_separate({"bounds.k": bounds.k, "bounds.v": bounds.v}, kept)
    list_new_entries(listing)


_operator = operator.define("list_finished_blocks", _list)
