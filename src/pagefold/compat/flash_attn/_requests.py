"""FlashAttention's ways of saying where requests lie, as one. Nothing is read back unless values are checked."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefold._contract.calls import quick
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold.compat.flash_attn._call import Call, request_count
from pagefold.compat.flash_attn._kept import even, full, steps
from pagefold.compat.flash_attn._limits import Limits


class Requests(NamedTuple):
    offsets: Tensor  # of the rows of q
    used: Tensor | None  # how many of its rows each has, if not all
    lengths: Tensor | None  # how many keys, left padding included. None if ragged keys fill their places
    table: Tensor | None
    starts: Tensor | None  # without a table: the offsets of the keys' places


def keys_of(call: Call) -> tuple[Tensor, Tensor, int]:
    """As the core takes them, and for keys that come as a batch, the rows from one request's first to the next's.

    Those become ragged and not a page for each request, since a GPU compiles a kernel for each page size.
    """
    t = call.tensors
    k, v = validate.with_unit_stride(t.k), validate.with_unit_stride(t.v)
    if call.options.cached or t.table is not None or k.ndim == 3:
        return k, v, 0
    requests, length = k.shape[:2]
    step = k.stride(0) // max(k.stride(1), 1)
    rows = (requests - 1) * step + length
    in_step = all(side.stride(0) == step * side.stride(1) for side in (k, v))
    if not (in_step and requests > 1 and 1 < length < step and rows <= MAX_LENGTH):
        return k.flatten(0, 1), v.flatten(0, 1), length
    # Such as heads before tokens, or a slice of a longer cache. The rows between requests are never read.
    k, v = (side.as_strided((rows, *side.shape[2:]), side.stride()[1:]) for side in (k, v))
    return k, v, step


def offsets_of(limits: Limits, name: str, given: Tensor | None, tokens: Tensor) -> Tensor:
    """Without given ones, `tokens` is `[batch, s, heads, dim]`."""
    if given is None:
        return steps(tokens.shape[0] + 1, tokens.shape[1], tokens.device)
    limits.require_offsets(name, given, tokens.shape[0], from_zero=True)
    return given


def owners(offsets: Tensor, rows: int) -> Tensor:
    """The request of each row, of which there is at least one. Rows past the end count to the last."""
    return torch.searchsorted(offsets[1:-1].long().contiguous(), steps(rows, 1, offsets.device), right=True)


def requests_of(call: Call, limits: Limits, key_step: int) -> Requests:
    """Before any new tokens. `key_step` is from `keys_of`."""
    t = call.tensors
    offsets, used = offsets_of(limits, "cu_seqlens_q", t.cu_seqlens_q, t.q), None
    if t.seqused_q is not None:
        used = _used(limits, "seqused_q", t.seqused_q, offsets.diff())
    if t.cp_tot_seqused_k is not None and call.options.cp_world_size > 1:
        limits.require("cp_tot_seqused_k", t.cp_tot_seqused_k, MAX_LENGTH, "the most keys of a request")
    if call.options.cached or t.table is not None:
        table = _table(call, limits)
        return Requests(offsets, used, _paged_lengths(call, limits, table.shape[1] * t.k.shape[1]), table, None)
    lengths, starts = t.lengths, t.cu_seqlens_k
    if starts is None:
        whole, starts = _batch_of_keys(call, key_step)
        lengths = whole if lengths is None else _used(limits, "seqused_k", lengths, t.k.shape[1])
        return Requests(offsets, used, lengths, None, starts)
    # With lists of keys, vLLM starts every request at the cache's first row.
    overlapping = t.gather_kv_indices is not None and lengths is not None
    limits.require_offsets("cu_seqlens_k", starts, t.k.shape[0], from_zero=False, rising=not overlapping)
    if lengths is not None:
        lengths = _used(limits, "seqused_k", lengths, t.k.shape[0] - starts[:-1] if overlapping else starts.diff())
    return Requests(offsets, used, lengths, None, starts)


def plain_requests(call: Call, key_step: int) -> Requests:
    """`requests_of` for a call that leaves its checks to the core."""
    t = call.tensors
    q, offsets, lengths, table, starts = t.q, t.cu_seqlens_q, t.lengths, t.table, t.cu_seqlens_k
    if table is None and t.cache_batch_idx is not None:
        table = t.cache_batch_idx.unsqueeze(1)
    if offsets is None:
        offsets, own_rows = even(q.shape[0], q.shape[1], q.device)
        table = own_rows if table is None and call.options.cached else table
    elif table is None and call.options.cached:
        table = even(request_count(t), 1, q.device).table
    if table is None and starts is None:
        lengths, starts = _batch_of_keys(call, key_step)
    elif table is not None and lengths is None:
        lengths = _common_length(call, table.shape[1] * t.k.shape[1])
    return quick(Requests, (offsets, None, lengths, table, starts))


def _batch_of_keys(call: Call, key_step: int) -> tuple[Tensor | None, Tensor]:
    """The lengths, unless they fill their places, and the starts."""
    (count, length, _, _), device = call.tensors.k.shape, call.tensors.k.device
    starts = steps(count + 1, key_step, device, max((count - 1) * key_step + length, 0))
    return None if key_step == length else steps(2, length, device)[1:].expand(count), starts


def _common_length(call: Call, capacity: int) -> Tensor:
    given, name = call.sizes.cache_seqlens, call.options.names.lengths
    length = capacity if given is None else validate.integer(name, given, 0, capacity)
    return full(request_count(call.tensors), length, call.tensors.k.device)


def _used(limits: Limits, name: str, used: Tensor, rows: Tensor | int) -> Tensor:
    limits.require(name, used, rows, "the rows that the request has")
    return used.clamp(min=0).clamp(max=rows)  # on a GPU, a bad one must not move the later requests


def holder_of(call: Call) -> str:
    """The name of what has a row for each paged request."""
    return call.options.names.k if call.tensors.table is None else call.options.names.table


def _table(call: Call, limits: Limits) -> Tensor:
    """Without a given one, each row of the cache is one long page."""
    t = call.tensors
    given, rows = t.table, t.cache_batch_idx
    if rows is None:
        return even(request_count(t), 1, t.k.device).table if given is None else given
    held = len(t.k if given is None else given)
    limits.require("cache_batch_idx", rows, held - 1, f"the last row of {holder_of(call)}")
    # On a GPU, a bad row meets one of the rows of -1 on either side.
    return rows[:, None] if given is None else pad(given, (0, 0, 1, 1), value=-1)[rows.clamp(-1, held) + 1]


def _paged_lengths(call: Call, limits: Limits, capacity: int) -> Tensor:
    t, name, count = call.tensors, call.options.names.lengths, request_count(call.tensors)
    lengths = t.lengths
    if lengths is None and t.cu_seqlens_k is not None:
        limits.require_offsets("cu_seqlens_k", t.cu_seqlens_k, count * capacity, from_zero=False)
        name, lengths = "cu_seqlens_k.diff()", t.cu_seqlens_k.diff()
    if lengths is None:
        lengths = _common_length(call, capacity)
    else:
        limits.require(name, lengths, capacity, f"as many keys as a row of {holder_of(call)} holds")
    if t.cache_leftpad is not None:
        limits.require("cache_leftpad", t.cache_leftpad, lengths, "its cache_seqlens, which counts the padding")
    return lengths
