"""Attention, and the weights that it gives keys."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._contract.calls import Scoring
from pagefold._contract.limits import LEAST_BIASED_LSE
from pagefold._core import sparse, validate
from pagefold._core.attention import scoring_of
from pagefold._core.batch import Batch
from pagefold._core.bias import Bias, checked_bias
from pagefold._core.blocks import Blocks, checked_blocks
from pagefold._core.cache import Cache
from pagefold._core.mask import CAUSAL, Mask
from pagefold._core.plan import check_batch, geometry_of
from pagefold._core.selection import Selection
from pagefold.reference._caches import gather, read_slots
from pagefold.reference._indices import checked_lengths, checked_offsets
from pagefold.reference._masks import listed, positions_in, visibility

_SCORES_AT_ONCE = 2**24


class _Weighed(NamedTuple):
    """Some new tokens of one request, and the keys that any of them sees."""

    request: int
    rows: slice
    keys: Tensor
    weights: Tensor  # [rows, kv_heads, group, keys]
    v: Tensor
    lse: Tensor


def attention(
    q: Tensor,
    cache: Cache,
    batch: Batch,
    mask: Mask = CAUSAL,
    *,
    scale: float | None = None,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    blocks: Blocks | None = None,
    bias: Bias | None = None,
    return_lse: bool = False,
) -> Any:
    """What `pagefold.attention` approximates: `out`, or `(out, lse)`, in float64 on the device of `q`. Slow."""
    parts = _weighed(q, cache, batch, mask, (scale, softcap, sink_logits, alibi_slopes), blocks, bias)
    out = q.new_zeros((*q.shape[:2], cache._pool.widths()[1]), dtype=torch.float64)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float64)
    for part in parts:
        out[part.rows], lse[part.rows] = _weighted_sum(part.weights, part.v), part.lse
    return (out, lse) if return_lse else out


def key_mass(
    q: Tensor,
    cache: Cache,
    batch: Batch,
    mask: Mask = CAUSAL,
    *,
    width: int,
    scale: float | None = None,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    blocks: Blocks | None = None,
    bias: Bias | None = None,
) -> Tensor:
    """What `pagefold.key_mass` approximates, likewise."""
    parts = _weighed(q, cache, batch, mask, (scale, softcap, sink_logits, alibi_slopes), blocks, bias)
    shape = len(batch.seq_lens), cache.k.shape[-2], validate.integer("width", width, 0)
    mass = q.new_zeros(shape, dtype=torch.float64)
    for part in parts:
        reported = part.keys < width
        masked = (part.lse < LEAST_BIASED_LSE).view(*part.weights.shape[:3], 1) & (bias is not None)
        mass[part.request][:, part.keys[reported]] += part.weights.masked_fill(masked, 0.0).sum((0, 2))[:, reported]
    return mass


def _weighed(
    q: Tensor, cache: Cache, batch: Batch, mask: Mask, given: tuple[Any, ...], blocks: Blocks | None, bias: Bias | None
) -> Iterator[_Weighed]:
    """Checks the arguments at once."""
    geometry = geometry_of(q, cache)
    check_batch(batch, cache, mask)
    validate.memory("q", q)
    cache._signature()  # raises if its tensors were changed in place, or have lost their memory
    validate.on_device("cache", cache.k, q.device, "q")
    validate.on_device("batch", batch.seq_lens, q.device, "q")
    scoring = scoring_of(q, cache, *given)
    offsets, seq_lens = checked_offsets(batch.query_offsets, len(q)), checked_lengths(batch)
    if batch.sink_tokens is not None and (batch.sink_tokens < 0).any():
        raise ValueError(f"sink_tokens is {batch.sink_tokens}: pass no negative count")
    if blocks is not None and checked_blocks(blocks, q, geometry) and (blocks.ids[: offsets[-1]] < -1).any():
        raise ValueError("blocks.ids holds an id below -1: name a block, or pass -1 to skip the column")
    if bias is not None:
        checked_bias(bias, q)

    def part_of(request: int, tokens: range, new: slice) -> _Weighed:
        seq_len, rows = seq_lens[request], slice(tokens[new].start, tokens[new].stop)
        shown, distance = visibility(batch, mask, request, tokens, seq_len, new)
        if batch.shard is not None:
            shown &= torch.arange(seq_len, device=q.device) // cache.k.shape[1] % batch.shard[1] == batch.shard[0]
        position, key = positions_in(batch, request, tokens, seq_len)
        seen = shown[:, None].expand(-1, geometry.kv_heads, -1)
        if blocks is not None:
            seen = seen & listed(blocks, rows, position[new], key)
        keys = seen.any(1).any(0).nonzero()[:, 0]  # the others may hold anything
        k, v = gather(cache, batch, request, keys)
        added = None if bias is None else _bias(bias, rows, key[keys], distance[:, keys])
        slopes = scoring.alibi_slopes
        own = scoring if slopes is None or slopes.ndim == 1 else scoring._replace(alibi_slopes=slopes[rows])
        weights, lse = _softmax(q[rows].double(), k, seen[..., keys], distance[:, keys], own, added)
        return _Weighed(request, rows, keys, weights, v.masked_fill(~seen[..., keys].any(0).T[..., None], 0.0), lse)

    def parts() -> Iterator[_Weighed]:
        for request, seq_len in enumerate(seq_lens):
            tokens = range(offsets[request], offsets[request + 1] if seq_len else 0)
            rows_at_once = max(1, _SCORES_AT_ONCE // max(seq_len * geometry.heads, 1))
            for start in range(0, len(tokens), rows_at_once):
                yield part_of(request, tokens, slice(start, start + rows_at_once))

    return parts()


def sparse_attention(
    q: Tensor, *selections: Selection, scale: float, sink_logits: Tensor | None = None, return_lse: bool = False
) -> Any:
    """What `pagefold.sparse_attention` approximates, likewise. For a plan, pass the slots of `indices.window_slots`."""
    for index, selection in enumerate(selections):
        validate.instance(f"selections[{index}]", selection, Selection)
    call = sparse.checked(q, selections, sparse.Options(scale, sink_logits, None, return_lse))
    shape, scoring = call.out.shape, Scoring(call.scale, None, call.sink_logits, None)
    out = q.new_zeros(shape, dtype=torch.float64)
    lse = q.new_full(shape[:2], -torch.inf, dtype=torch.float64)
    for token in range(len(q)):
        k, v = (torch.cat(parts) for parts in zip(*(_selected(each, token) for each in selections), strict=True))
        seen, row = q.new_ones((1, k.shape[1], len(k)), dtype=torch.bool), slice(token, token + 1)
        weights, lse[row] = _softmax(q[row].double(), k, seen, seen, scoring)
        out[row] = _weighted_sum(weights, v)
    return (out, lse) if return_lse else out


def _selected(selection: Selection, token: int) -> tuple[Tensor, Tensor]:
    """As `gather`, for one token's slots."""
    row, places = selection.slots[token].flatten().long(), selection.cache.k.shape[:-2]
    length = len(row) if selection.lens is None else int(selection.lens[token])
    slots = row[:length][row[:length] != -1]
    if not 0 <= length <= len(row) or ((slots < 0) | (slots >= places.numel())).any():
        raise ValueError(f"slots or lens takes token {token} outside its row or the cache's {places.numel()} slots")
    return read_slots(selection.cache, slots)


def _bias(bias: Bias, rows: slice, key: Tensor, distance: Tensor) -> Tensor:
    """`[tokens, heads or 1, keys]`."""
    values = (bias.values if len(bias.values) == 1 else bias.values[rows]).double().expand(len(distance), -1, -1)
    index, count = distance if bias.by == "distance" else key.expand_as(distance), values.shape[2]
    index = torch.where((index >= 0) & (index < count), index, count)[:, None].expand(-1, values.shape[1], -1)
    return torch.nn.functional.pad(values, (0, 1)).gather(2, index)


def _softmax(
    q: Tensor, k: Tensor, seen: Tensor, distance: Tensor, scoring: Scoring, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The weights and the LSE. `seen` is `[tokens, kv_heads, keys]`."""
    grouped = (k.shape[1], q.shape[1] // k.shape[1])  # query heads as [kv_heads, group]
    scores = scoring.scale * torch.einsum("thgd,khd->thgk", q.unflatten(1, grouped), k).flatten(1, 2)
    seen = seen.repeat_interleave(grouped[1], 1)
    if scoring.softcap is not None:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if scoring.alibi_slopes is not None:
        scores = scores - scoring.alibi_slopes.double()[..., None] * distance.abs()[:, None]
    if bias is not None:
        scores, seen = scores + bias, seen & (bias != -torch.inf)
    scores = scores.masked_fill(~seen, -torch.inf)
    sinks = scores.new_full(scores.shape[1:2], -torch.inf) if scoring.sink_logits is None else scoring.sink_logits
    sinks = sinks.double().clamp(max=torch.finfo(torch.float64).max)  # +inf takes all the weight
    terms = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], -1)
    return terms.softmax(-1)[..., :-1].masked_fill(~seen, 0.0).unflatten(1, grouped), scores.logsumexp(-1)


def _weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("thgk,khd->thgd", weights, v).flatten(1, 2)
