"""vLLM's "vertical and slash" attention, where each query head lists the keys of each block of 64 queries.

Each such block is a request of one head, over pages of one key. Its table holds the listed keys that all its queries
see. Under causality the keys at the queries' own positions follow, and a bias hides those that are not listed.
ALiBi takes a bias for every pair of a query and a listed key.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefold._contract.marks import Written
from pagefold._core import validate
from pagefold._core.attention import attention
from pagefold._core.batch import Batch
from pagefold._core.bias import Bias
from pagefold._core.cache import Cache
from pagefold._core.mask import Mask
from pagefold._core.plan import plan
from pagefold._core.validate import FLOAT_DTYPES, INDEX_DTYPES
from pagefold._torch import operator
from pagefold._torch.tracing import traced
from pagefold.compat.flash_attn import _run
from pagefold.compat.flash_attn._call import Call, request_count, token_count
from pagefold.compat.flash_attn._keywords import Given, call_of, empty_as_infinite, flag, served_by
from pagefold.compat.flash_attn._limits import Limits
from pagefold.compat.flash_attn._requests import keys_of, owners, requests_of

_BLOCK = 64  # queries that share a list, and keys that follow an offset


class _Lists(NamedTuple):
    block_count: Tensor  # [batch, heads, blocks of queries]
    block_offset: Tensor  # [batch, heads, blocks of queries, most]
    column_count: Tensor
    column_index: Tensor


class _Listed(NamedTuple):
    call: Call
    lists: _Lists
    out: Written[Tensor]  # these two in the core's layouts
    lse: Written[Tensor]


def _serve(given: Given) -> Any:
    lists = _Lists(*(given.pop(name) for name in _Lists._fields))
    with_lse, out = flag(given, "return_softmax_lse"), given.pop("out", None)
    flag(given, "return_attn_probs")  # which returns nothing in this build
    call = call_of(given, signed=False)
    _check(call, lists, out)
    q, k, v = call.tensors[:3]
    rows = token_count(q), q.shape[-2]
    result, lse = q.new_empty((*rows, v.shape[-1])), q.new_empty(rows, dtype=torch.float32)
    (_operator if traced(q, k, v) else _attend)(_Listed(call, lists, result, lse))
    result = result.view(*q.shape[:-1], result.shape[-1])
    result = result if out is None else out.copy_(result)
    return (result, empty_as_infinite(lse).view(q.shape[:-1]).mT.contiguous()) if with_lse else result


def _check(call: Call, lists: _Lists, out: Tensor | None) -> None:
    t = call.tensors
    validate.tensor("q", t.q, FLOAT_DTYPES)
    _run.check(call, out)
    validate.tensor("block_count", lists.block_count, INDEX_DTYPES, ("batch", "heads", "blocks of 64 queries"))
    blocks = -(-t.q.shape[1] // _BLOCK) if t.q.ndim == 4 else lists.block_count.shape[2]
    for name, value in zip(_Lists._fields, lists, strict=True):
        validate.tensor(name, value, INDEX_DTYPES)
        most = () if name.endswith("count") else value.shape[-1:]
        validate.shape(name, value, (request_count(t), t.q.shape[-2], blocks, *most), "for each block of 64 queries")
        validate.on_device(name, value, t.q.device, "q")


def _listed_keys(lists: _Lists) -> Tensor:
    """`[batch, heads, blocks, most]`, with -1 for none. A count is taken as at most the width of its list."""
    device = lists.block_count.device

    def counted(values: Tensor, counts: Tensor) -> Tensor:
        return torch.arange(values.shape[-1], device=device) < counts[..., None]

    in_blocks = lists.block_offset[..., None] + torch.arange(_BLOCK, device=device)
    in_blocks = torch.where(counted(lists.block_offset, lists.block_count)[..., None], in_blocks, -1)
    columns = torch.where(counted(lists.column_index, lists.column_count), lists.column_index, -1)
    return torch.cat((in_blocks.flatten(3), columns), 3)


def _alibi(slopes: Tensor, positions: Tensor, keys: Tensor, causal: bool) -> Bias:
    """`positions` is `[batch, 1, blocks, 64]`, and `keys` is `[batch, heads, blocks, most]` in the table's order."""
    distance = positions[..., None] - keys[:, :, :, None]
    terms = -slopes.float()[..., None, None, None] * distance.abs()
    return Bias((terms.masked_fill_(distance < 0, -torch.inf) if causal else terms).flatten(0, 3)[:, None], "position")


def _attend(listed_call: _Listed) -> None:
    call, lists, *results = listed_call
    t, device = call.tensors, call.tensors.q.device
    causal = call.options.causal and t.alibi_slopes is None  # whose bias then holds the mask too
    limits, (k, v, key_step), q = Limits(device), keys_of(call), t.q.flatten(0, -3)
    offsets, _, lengths, _, starts = requests_of(call, limits, key_step)
    assert starts is not None
    (requests, heads, blocks), kv_heads = lists.block_count.shape, k.shape[1]
    limits.require("cu_seqlens_q.diff()", offsets.diff(), blocks * _BLOCK, "the queries that block_count covers")
    if not (len(q) and len(k) and requests and blocks):
        limits.enforce(offsets, results[0].zero_(), results[1].fill_(-torch.inf))
        return

    # Every block has all 64 rows. Those past its request's end are dropped afterwards.
    rows, place = torch.arange(blocks * _BLOCK, device=device), torch.arange(_BLOCK, device=device)
    queries = q[(offsets[:-1, None] + rows).clamp(0, len(q) - 1)].transpose(1, 2).reshape(-1, 1, q.shape[2])
    lengths = (starts.diff() if lengths is None else lengths).view(-1, 1, 1, 1)
    keys = _listed_keys(lists)
    listed, bias = (keys >= 0) & (keys < lengths), None
    first = lengths - offsets.diff().view(-1, 1, 1, 1) + rows[::_BLOCK, None]  # each block's first position
    if causal:
        near = listed & (keys >= first) & (keys < first + _BLOCK)
        times = keys.new_zeros(*keys.shape[:3], _BLOCK).scatter_add_(3, (keys - first) * near, near.to(keys.dtype))
        terms = times.float().log()[..., (place[:, None] - place) % _BLOCK]  # by query, and distance to the key
        bias = Bias(terms.masked_fill(place[:, None] < place, 0).view(-1, 1, _BLOCK), "distance")
        listed &= keys < first
    counts = listed.sum(3, keepdim=True)
    table = pad(keys.gather(3, listed.byte().argsort(dim=3, descending=True, stable=True)), (0, _BLOCK))
    if causal:
        table.scatter_(3, counts + place, (first + place).minimum(lengths - 1).expand(-1, heads, -1, -1))
        counts = counts + _BLOCK
    if t.alibi_slopes is not None:
        bias = _alibi(t.alibi_slopes, first + place, table, call.options.causal)
    kv_head = torch.arange(heads, device=device).view(-1, 1, 1) // (heads // kv_heads)
    table = (starts[:-1].view(-1, 1, 1, 1) + table.clamp(min=0)).clamp(0, len(k) - 1) * kv_heads + kv_head

    cache = Cache(*(side.reshape(-1, 1, 1, side.shape[2]) for side in (k, v)))
    batch = Batch(torch.arange(0, len(queries) + 1, _BLOCK, device=device), counts.flatten(), table.flatten(0, 2))
    planned = plan(queries, cache, batch, Mask(causal), max_query_len=_BLOCK)
    scoring: dict[str, Any] = {"scale": call.options.softmax_scale, "softcap": call.options.softcap, "bias": bias}
    out, lse = attention(queries, cache, planned, return_lse=True, **scoring)

    owner, token = owners(offsets, len(q)), torch.arange(len(q), device=device)
    row, is_padding = (token - offsets[owner]).clamp(0, len(rows) - 1), (token >= offsets[-1])[:, None]
    out = results[0].copy_(out.view(requests, heads, len(rows), -1)[owner, :, row])
    lse = results[1].copy_(lse.view(requests, heads, len(rows))[owner, :, row])
    limits.enforce(offsets, out.masked_fill_(is_padding[..., None], 0), lse.masked_fill_(is_padding, -torch.inf))


_operator = operator.define("flash_attn_slashes", _attend)


@served_by(_serve)
def sparse_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_count: Tensor,
    block_offset: Tensor,
    column_count: Tensor,
    column_index: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """A block of queries sees the 64 keys from each of its offsets on, and its columns. A repeat counts twice."""


@served_by(_serve)
def sparse_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_count: Tensor,
    block_offset: Tensor,
    column_count: Tensor,
    column_index: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`sparse_attn_func` for requests of any lengths."""
