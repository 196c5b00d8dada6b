"""The specification: attention in float64, written from predicates. It shares no index arithmetic with the planner."""

from typing import Any

import torch
from torch import Tensor

from pagefold._contract.calls import Scoring
from pagefold._core import sparse, validate
from pagefold._core.attention import scoring_of
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.mask import CAUSAL, Mask
from pagefold._core.plan import check_batch, geometry_of
from pagefold._core.read import check_slots
from pagefold._core.selection import Selection
from pagefold.reference._formats import decode, decode_side

__all__ = ["attention", "read", "sparse_attention"]

_SCORES_AT_ONCE = 2**24
_NEVER = 2**62  # a distance that no limit of a mask needs to pass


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
    return_lse: bool = False,
) -> Any:
    """What `pagefold.attention` approximates: `out`, or `(out, lse)`, in float64 on the device of `q`. Slow."""
    geometry = geometry_of(q, cache)
    check_batch(batch, cache, mask)
    validate.memory("q", q)
    cache._signature()  # raises if its tensors were changed in place, or have lost their memory
    validate.on_device("cache", cache.k, q.device, "q")
    validate.on_device("batch", batch.seq_lens, q.device, "q")
    scoring = scoring_of(q, cache, scale, softcap, sink_logits, alibi_slopes)
    offsets, seq_lens = batch.query_offsets.tolist(), batch.seq_lens.tolist()
    if offsets[0] != 0 or offsets != sorted(offsets) or offsets[-1] > len(q):
        raise ValueError(f"query_offsets is {batch.query_offsets}: it must rise from 0 to at most q's {len(q)} rows")
    if min(seq_lens, default=0) < 0:
        raise ValueError(f"seq_lens is {batch.seq_lens}: pass no negative length")
    if batch.sink_tokens is not None and (batch.sink_tokens < 0).any():
        raise ValueError(f"sink_tokens is {batch.sink_tokens}: pass no negative count")

    out = q.new_zeros((len(q), geometry.heads, geometry.value_dim), dtype=torch.float64)
    lse = q.new_full((len(q), geometry.heads), -torch.inf, dtype=torch.float64)
    for request, seq_len in enumerate(seq_lens):
        tokens = range(offsets[request], offsets[request + 1])
        if not seq_len:
            continue
        rows_at_once = max(1, _SCORES_AT_ONCE // (seq_len * geometry.heads))
        for start in range(0, len(tokens), rows_at_once):
            new = slice(start, start + rows_at_once)
            seen, distance = _visibility(batch, mask, request, tokens, seq_len, new)
            if batch.shard is not None:
                seen &= torch.arange(seq_len, device=q.device) // cache.k.shape[1] % batch.shard[1] == batch.shard[0]
            keys = seen.any(0).nonzero()[:, 0]  # the others may hold anything
            k, v = _gather(cache, batch, request, keys)
            rows = slice(tokens[new].start, tokens[new].stop)
            out[rows], lse[rows] = _softmax(q[rows].double(), k, v, seen[:, keys], distance[:, keys], scoring)
    return (out, lse) if return_lse else out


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
        seen, row = q.new_ones((1, len(k)), dtype=torch.bool), slice(token, token + 1)
        out[row], lse[row] = _softmax(q[row].double(), k, v, seen, seen, scoring)
    return (out, lse) if return_lse else out


def read(cache: Cache, slots: Tensor) -> tuple[Tensor, Tensor | None]:
    """What `pagefold.read` rounds, in float64."""
    check_slots(cache, slots)
    cache._signature()
    capacity, live = cache.k.shape[:-2].numel(), slots != -1
    if ((slots < -1) | (slots.long() >= capacity)).any():
        raise ValueError(f"slots names a slot outside the cache's {capacity}: name one inside, or pass -1 for zeros")
    found = _read_slots(cache, slots[live].long())
    k, v = (side.new_zeros((len(slots), *side.shape[1:])).index_put_((live,), side) for side in found)
    return k, None if cache._pool.latent else v


def _selected(selection: Selection, token: int) -> tuple[Tensor, Tensor]:
    """As `_gather`, for one token's slots."""
    row, places = selection.slots[token].flatten().long(), selection.cache.k.shape[:-2]
    length = len(row) if selection.lens is None else int(selection.lens[token])
    slots = row[:length][row[:length] != -1]
    if not 0 <= length <= len(row) or ((slots < 0) | (slots >= places.numel())).any():
        raise ValueError(f"slots or lens takes token {token} outside its row or the cache's {places.numel()} slots")
    return _read_slots(selection.cache, slots)


def _read_slots(cache: Cache, slots: Tensor) -> tuple[Tensor, Tensor]:
    return _read(cache, (slots,) if cache.k.ndim == 3 else (slots // cache.k.shape[1], slots % cache.k.shape[1]))


def _visibility(
    batch: Batch, mask: Mask, request: int, tokens: range, seq_len: int, new: slice
) -> tuple[Tensor, Tensor]:
    """For the `new` ones of a request's `tokens`: which keys each sees, and how far back they lie. `[new, keys]`."""
    index = torch.arange(seq_len, device=batch.seq_lens.device)
    cached = seq_len - len(tokens)
    key, position = index.clone(), cached + torch.arange(len(tokens), device=index.device)
    if batch.tree is not None:
        if len(tokens) > min(64, seq_len) or len(batch.tree) < tokens.stop:
            raise ValueError(f"tree does not fit request {request}: give a word to each of at most 64 new keys")
        bits = batch.tree[tokens.start : tokens.stop, None] >> torch.arange(len(tokens), device=index.device)
        ancestors = (bits & 1).bool()
        key[cached:] = position = cached + ancestors.sum(1) - 1
    position = position[new, None]
    distance = position - key

    def within(steps: Tensor, limit: int | None) -> Tensor:
        return steps <= (_NEVER if limit is None else min(limit, _NEVER))

    causal = mask.causal if batch.causal is None else bool(batch.causal[request])
    sink_tokens = mask.sink_tokens if batch.sink_tokens is None else int(batch.sink_tokens[request])
    behind = within(distance + 1, mask.window)
    ahead = within(-distance, 0 if causal else mask.lookahead)
    if mask.chunk is not None:
        chunk = min(mask.chunk, _NEVER)
        same_chunk = position // chunk == key // chunk
        behind, ahead = behind & same_chunk, ahead & same_chunk
    behind |= within(key + 1, sink_tokens)
    for start, end in [] if batch.spans is None else batch.spans[request].tolist():
        same_span = (start <= position) & (position < end) & (start <= key) & (key < end)
        behind |= same_span & within(distance, mask.span_reach[0])
        ahead |= same_span & within(-distance, mask.span_reach[1])

    seen = torch.where(distance >= 0, behind, ahead)
    if batch.tree is not None:
        seen[:, cached:] = ancestors[new] & (behind | (distance < 0))[:, cached:]
    if batch.first_key is not None:
        seen &= index >= batch.first_key[request]
    return seen, distance


def _gather(cache: Cache, batch: Batch, request: int, keys: Tensor) -> tuple[Tensor, Tensor]:
    """A request's `keys` and their values, each float64 `[keys, kv_heads, dim]`."""

    def checked(name: str, indices: Tensor, count: int, unit: str) -> Tensor:
        if ((indices < 0) | (indices >= count)).any():
            raise ValueError(f"{name} takes request {request} outside the {count} {unit}: correct it")
        return indices.long()

    place: tuple[Tensor, ...]
    if batch.page_table is None:
        place = (checked("seq_lens", batch.seq_lens[:request].sum() + keys, len(cache.k), "rows of the cache"),)
    else:
        table, page_size = batch.page_table[request], cache.k.shape[1]
        columns = keys // page_size // (1 if batch.shard is None else batch.shard[1])
        pages = table[checked("seq_lens", columns, len(table), "columns of page_table")]
        place = (checked("page_table", pages, len(cache.k), "pages of the cache"), keys % page_size)
    return _read(cache, place)


def _read(cache: Cache, place: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    if cache._pool.format.packing:
        latents = decode(cache.k[:, :, 0], cache._pool.format.name, *place)[:, None]
        return latents, latents[..., :512]
    return (
        decode_side(cache.k, cache.k_block_scales, cache.k_scale, place),
        decode_side(cache.v, cache.v_block_scales, cache.v_scale, place),
    )


def _softmax(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, distance: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    grouped = (k.shape[1], q.shape[1] // k.shape[1])  # query heads as [kv_heads, group]
    scores = scoring.scale * torch.einsum("thgd,khd->thgk", q.unflatten(1, grouped), k).flatten(1, 2)
    if scoring.softcap is not None:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if scoring.alibi_slopes is not None:
        scores = scores - scoring.alibi_slopes.double()[:, None] * distance.abs()[:, None]
    scores = scores.masked_fill(~seen[:, None], -torch.inf)
    sinks = scores.new_full(scores.shape[1:2], -torch.inf) if scoring.sink_logits is None else scoring.sink_logits
    sinks = sinks.double().clamp(max=torch.finfo(torch.float64).max)  # +inf takes all the weight
    terms = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], -1)
    weights = terms.softmax(-1)[..., :-1].masked_fill(~seen[:, None], 0.0)
    return torch.einsum("thgk,khd->thgd", weights.unflatten(1, grouped), v).flatten(1, 2), scores.logsumexp(-1)
