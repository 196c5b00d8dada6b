"""The compressor of DeepSeek-V4, which folds each run of tokens into one entry."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.calls import Compression
from pagefold._contract.geometry import Pool
from pagefold._contract.limits import MAX_LENGTH
from pagefold._contract.marks import Size, Written
from pagefold._core import validate
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.validate import FLOAT_DTYPES
from pagefold._torch import operator
from pagefold._torch.tracing import traced
from pagefold.indexer._entries import Listing, check_entry_table, list_new_entries, paged_table


class Entries(NamedTuple):
    """A row for each entry that a step may complete, in order. A row without one holds zeros, and has slot -1."""

    values: Tensor  # float32 [rows, dim], before the model's norm and RoPE
    positions: Tensor  # int32 [rows], of each entry's first own token: where RoPE puts it
    slots: Tensor  # int32 [rows], for `append`


def compress(
    state: Cache,
    batch: Batch,
    entry_table: Tensor,
    entry_page_size: int,
    *,
    ratio: int,
    tokens: int,
    bias: Tensor | None = None,
) -> Entries:
    """The entries that the new tokens complete. However a request is cut into steps, they have the same bits.

    Entry `e` stands for positions `[e * ratio, (e + 1) * ratio)`. In each channel it is the sum of their values,
    weighted by the softmax of `gate + bias[position % ratio]`.

    Args:
        state: Paged, with each token's value as its key and its gate as its value, the new tokens' included. With two
            KV heads entries overlap: the softmax spans head 0 of the `ratio` tokens before, and head 1 of its own.
        batch: The requests, with the table of `state`. An entry that needs a token below `first_key` is left out.
        entry_table: `[requests, width]`, the pages of the cache that is to take the entries.
        entry_page_size: Entries in one of them.
        ratio: Tokens for each entry.
        tokens: At least `query_offsets[-1]`. The result has `tokens // ratio + requests` rows.
        bias: `[ratio, kv_heads * dim]`.
    """
    table = paged_table("compress", "state", state, batch, honours=("first_key",))
    k, device, requests = state._k, table.device, table.shape[0]
    if k.dtype not in FLOAT_DTYPES or state._pool.latent or k.shape[2] > 2 or k.shape != state._v.shape:
        raise ValueError(
            f"state is {state}: pass a Cache(values, gates) of two float tensors [pages, page_size, 1 or 2, dim]"
        )
    check_entry_table("entry_table", entry_table, table)
    page_size = validate.integer("entry_page_size", entry_page_size, 1, MAX_LENGTH)
    ratio = validate.integer("ratio", ratio, 1, MAX_LENGTH)
    tokens = validate.integer("tokens", tokens, 0, MAX_LENGTH)
    if bias is not None:
        validate.tensor("bias", bias, FLOAT_DTYPES)
        validate.shape("bias", bias, (ratio, k.shape[2] * k.shape[3]), "which is [ratio, kv_heads * dim]")
        validate.on_device("bias", bias, device, "the batch")
    validate.no_gradient(bias=bias, **state._given)

    rows = tokens // ratio + requests
    result = Entries(
        table.new_empty((rows, k.shape[3]), dtype=torch.float32),
        table.new_empty(rows, dtype=torch.int32),
        table.new_empty(rows, dtype=torch.int32),
    )
    step = (batch.query_offsets, batch.seq_lens, batch.first_key, table, entry_table)
    is_traced = traced(k, state._v, *[each for each in (*step, bias) if each is not None])
    call = _Call(state._pool_for(is_traced), *step, page_size, ratio, tokens, bias, result)
    (_operator if is_traced else _run)(call)
    return result


class _Call(NamedTuple):
    state: Pool
    query_offsets: Tensor
    seq_lens: Tensor
    first_key: Tensor | None
    table: Tensor
    entry_table: Tensor
    page_size: Size
    ratio: Size
    tokens: Size
    bias: Tensor | None
    result: Written[Entries]


def _run(call: _Call) -> None:
    state, query_offsets, seq_lens, first_key, table, entry_table, page_size, ratio, tokens, bias, result = call
    values, positions, slots = result
    (pages, state_page_size, heads, _), requests = state.k.shape, torch.empty_like(slots)
    bias, step = validate.as_float32("bias", bias), (query_offsets, seq_lens, first_key, table, entry_table)
    sizes = tokens, state_page_size, pages, page_size, ratio, (heads - 1) * ratio
    list_new_entries(Listing("compress", "entry_table", *step, *sizes, requests, positions, slots))
    if values.shape[0]:
        dispatch.follow_up(Compression(state, table, requests, positions, ratio, bias, values), values.device)


_operator = operator.define("compress", _run)
