"""FlashAttention's ways of saying where requests lie, as a `Batch`. Nothing is read back unless values are checked."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefold._core import validate
from pagefold._core.batch import Batch
from pagefold._core.validate import INDEX_DTYPES
from pagefold.compat.flash_attn._limits import Limits


def either(**spellings: Tensor | None) -> tuple[str, Tensor | None]:
    """The one of these that is given, and its name."""
    given = [(name, value) for name, value in spellings.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(spellings)} are both given, and say the same thing: pass only one")
    return given[0] if given else (next(iter(spellings)), None)


def vector(name: str, value: Any, requests: int, device: torch.device) -> Tensor:
    validate.tensor(name, value, INDEX_DTYPES)
    validate.shape(name, value, (requests,), "one entry for each request")
    validate.on_device(name, value, device, "q")
    return value


def offsets(
    limits: Limits, name: str, value: Any, rows: int, device: torch.device, requests: int | None = None
) -> Tensor:
    """Cumulative lengths that stay within `rows`."""
    validate.tensor(name, value, INDEX_DTYPES, ("batch + 1",))
    size = max(len(value), 1) if requests is None else requests + 1
    validate.shape(name, value, (size,), "one entry more than there are requests")
    validate.on_device(name, value, device, "q")
    limits.require(name, value, rows, "the number of rows that there are", cumulative=True)
    limits.require(name, value[:-1], value[1:], "the next offset", cumulative=True)
    return value


def offsets_from_zero(
    limits: Limits, name: str, value: Any, rows: int, device: torch.device, requests: int | None = None
) -> Tensor:
    checked = offsets(limits, name, value, rows, device, requests)
    limits.require(name, checked[:1], 0, "the row at which the first request begins, which is 0", cumulative=True)
    return checked


def even_offsets(requests: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(0, requests * length + 1, length, device=device) if length else even(requests + 1, 0, device)


def even(requests: int, length: int, device: torch.device) -> Tensor:
    return torch.full((requests,), length, device=device)


def table(name: str, value: Any, requests: int | None, device: torch.device) -> Tensor:
    validate.tensor(name, value, INDEX_DTYPES, ("batch", "pages of a request"))
    if requests is not None:
        validate.shape(name, value, (requests, value.shape[1]), "one row for each request")
    validate.on_device(name, value, device, "q")
    return value


def of_tokens(limits: Limits, name: str, given: Tensor | None, tokens: Tensor, requests: int | None = None) -> Tensor:
    """The offsets of `tokens`, which without given ones is `[batch, s, heads, dim]`."""
    if given is None:
        return even_offsets(len(tokens), tokens.shape[1], tokens.device)
    return offsets_from_zero(limits, name, given, len(tokens), tokens.device, requests)


def varlen(
    limits: Limits,
    query_offsets: Tensor,
    cu_seqlens_k: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    block_table: Tensor | None,
    k: Tensor,
) -> Batch:
    requests, device = len(query_offsets) - 1, k.device
    if block_table is None:
        key_offsets = offsets(limits, "cu_seqlens_k", cu_seqlens_k, len(k), device, requests)
        return _ragged(limits, query_offsets, key_offsets, seqused_q, seqused_k)
    if seqused_q is not None:
        raise ValueError("seqused_q is given with block_table: leave the unused rows out of q and cu_seqlens_q")
    capacity = table("block_table", block_table, requests, device).shape[1] * k.shape[1]
    name, lengths = either(cu_seqlens_k=cu_seqlens_k, seqused_k=seqused_k)
    if seqused_k is None:
        name, lengths = f"{name}.diff()", offsets(limits, name, lengths, requests * capacity, device, requests).diff()
    lengths = vector(name, lengths, requests, device)
    limits.require(name, lengths, capacity, "as many keys as a row of block_table holds")
    return Batch(query_offsets, lengths, block_table)


def _ragged(
    limits: Limits, query_offsets: Tensor, key_offsets: Tensor, seqused_q: Tensor | None, seqused_k: Tensor | None
) -> Batch:
    """The core's requests lie one after another, so rows that FlashAttention skips become requests of their own.

    Those have either no queries or no keys. The first holds the keys before `key_offsets[0]`.
    """
    if seqused_q is None and seqused_k is None:
        return Batch(pad(query_offsets, (1, 0)), pad(key_offsets, (1, 0)).diff())
    query_lens, key_lens = query_offsets.diff(), key_offsets.diff()
    used_q, used_k = _used(limits, "seqused_q", seqused_q, query_lens), _used(limits, "seqused_k", seqused_k, key_lens)
    nothing = torch.zeros_like(key_lens)
    ends = torch.stack((query_offsets[:-1] + used_q, query_offsets[1:], query_offsets[1:]), 1)
    lengths = torch.stack((used_k, nothing, key_lens - used_k), 1)
    return Batch(pad(ends.flatten(), (2, 0)), torch.cat((key_offsets[:1], lengths.flatten())))


def _used(limits: Limits, name: str, used: Tensor | None, lengths: Tensor) -> Tensor:
    if used is None:
        return lengths
    limits.require(name, vector(name, used, len(lengths), lengths.device), lengths, "the rows that the request has")
    return used.clamp(min=0).minimum(lengths)  # on a GPU, a bad one must not move the later requests


def cache_table(
    limits: Limits, name: str, given: Tensor | None, rows: Tensor | None, requests: int, k_cache: Tensor
) -> Tensor:
    """The table of `flash_attn_with_kvcache`. Without a given one, each row of the cache is one long page."""
    device = k_cache.device
    if given is not None:
        table(name, given, requests if rows is None else None, device)
    held = len(k_cache if given is None else given)
    if rows is None:
        if held < requests:
            raise ValueError(f"k_cache has {held} rows for {requests} requests: pass a row for each, or a block_table")
        return torch.arange(requests, device=device)[:, None] if given is None else given
    vector("cache_batch_idx", rows, requests, device)
    limits.require("cache_batch_idx", rows, held - 1, f"the last row of {'k_cache' if given is None else name}")
    # On a GPU, a bad row meets one of the rows of -1 on either side.
    return rows[:, None] if given is None else pad(given, (0, 0, 1, 1), value=-1)[rows.clamp(-1, held) + 1]


def cache_lengths(
    limits: Limits, value: Tensor | int | None, requests: int, capacity: int, device: torch.device
) -> Tensor:
    if not isinstance(value, Tensor):
        length = capacity if value is None else validate.integer("cache_seqlens", value, 0, capacity)
        return even(requests, length, device)
    vector("cache_seqlens", value, requests, device)
    limits.require("cache_seqlens", value, capacity, "as many keys as the cache holds for a request")
    return value


def grown(limits: Limits, cached: Tensor, new_offsets: Tensor, capacity: int) -> Tensor:
    """The lengths once the new tokens are in, as a new tensor."""
    counts = new_offsets.diff().long()
    limits.require("cache_seqlens", cached, capacity - counts, "the room that its new keys leave in the cache")
    return cached + counts
