"""The specification: attention in float64, written from predicates. It shares no index arithmetic with the planner."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._contract.calls import Scoring
from pagefold._core import sparse, validate
from pagefold._core.attention import scoring_of
from pagefold._core.batch import Batch
from pagefold._core.bias import Bias, checked_bias
from pagefold._core.blocks import Blocks, checked_blocks
from pagefold._core.cache import Cache
from pagefold._core.copy_slots import check_copy
from pagefold._core.mask import CAUSAL, Mask
from pagefold._core.plan import check_batch, geometry_of
from pagefold._core.read import check_slots
from pagefold._core.rotary import Rotary, check_rotary
from pagefold._core.selection import Selection
from pagefold.indices._arguments import checked_page_size
from pagefold.indices._tree import check_parents
from pagefold.reference._formats import decode, decode_side, token_bytes

__all__ = [
    "attention",
    "copy_slots",
    "key_mass",
    "positions",
    "read",
    "rotate",
    "slots",
    "sparse_attention",
    "top_blocks",
    "tree",
]

_SCORES_AT_ONCE = 2**24
_NEVER = 2**62  # a distance that no limit of a mask needs to pass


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
        mass[part.request][:, part.keys[reported]] += part.weights.sum((0, 2))[:, reported]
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
    offsets, seq_lens = _offsets(batch.query_offsets, len(q)), _lengths(batch)
    if batch.sink_tokens is not None and (batch.sink_tokens < 0).any():
        raise ValueError(f"sink_tokens is {batch.sink_tokens}: pass no negative count")
    if blocks is not None and checked_blocks(blocks, q, geometry) and (blocks.ids[: offsets[-1]] < -1).any():
        raise ValueError("blocks.ids holds an id below -1: name a block, or pass -1 to skip the column")
    if bias is not None:
        checked_bias(bias, q)

    def part_of(request: int, tokens: range, new: slice) -> _Weighed:
        seq_len, rows = seq_lens[request], slice(tokens[new].start, tokens[new].stop)
        shown, distance = _visibility(batch, mask, request, tokens, seq_len, new)
        if batch.shard is not None:
            shown &= torch.arange(seq_len, device=q.device) // cache.k.shape[1] % batch.shard[1] == batch.shard[0]
        position, key = _positions(batch, request, tokens, seq_len)
        seen = shown[:, None].expand(-1, geometry.kv_heads, -1)
        if blocks is not None:
            seen = seen & _listed(blocks, rows, position[new], key)
        keys = seen.any(1).any(0).nonzero()[:, 0]  # the others may hold anything
        k, v = _gather(cache, batch, request, keys)
        added = None if bias is None else _bias(bias, rows, key[keys], distance[:, keys])
        weights, lse = _softmax(q[rows].double(), k, seen[..., keys], distance[:, keys], scoring, added)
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


def positions(batch: Batch, *, tokens: int) -> Tensor:
    """What `indices.positions` gives."""
    result = batch.seq_lens.new_zeros(tokens, dtype=torch.int64)
    for request, rows, seq_len in _requests(batch, tokens):
        result[rows.start : rows.stop] = _positions(batch, request, rows, seq_len)[0].clamp(min=0)
    return result


def slots(batch: Batch, page_size: int | None, *, tokens: int) -> Tensor:
    """What `indices.slots` gives."""
    result, (rank, world) = batch.seq_lens.new_full((tokens,), -1, dtype=torch.int64), batch.shard or (0, 1)
    size = checked_page_size(page_size, batch.page_table)
    for request, rows, seq_len in _requests(batch, tokens):
        for row, key in zip(reversed(rows), reversed(range(seq_len)), strict=False):
            if batch.page_table is None:
                result[row] = batch.seq_lens[:request].sum() + key
            elif key // size % world == rank:
                result[row] = int(batch.page_table[request, key // size // world]) * size + key % size
    return result


def tree(parents: Tensor, query_offsets: Tensor) -> Tensor:
    """What `indices.tree` gives."""
    check_parents(parents, query_offsets)
    result = torch.zeros_like(parents, dtype=torch.int64)
    for start, end in itertools.pairwise(_offsets(query_offsets, len(parents))):
        if (parents[start:end] == -2).all():
            continue
        own, nodes = parents[start:end], torch.arange(end - start, device=parents.device)
        if len(own) > 64 or ((own < -1) | (own >= len(own))).any():
            raise ValueError(f"parents[{start}:{end}] is {own}: name at most 64 tokens' parents among them, or -1")
        is_parent = (own[:, None] == nodes).double()
        if is_parent.matrix_power(len(own)).any():
            raise ValueError(f"parents[{start}:{end}] is {own}, which has a cycle: let each path end at -1")
        paths = torch.stack([is_parent.matrix_power(steps) for steps in range(len(own))]).sum(0)
        result[start:end] = (paths.long() << nodes).sum(1)
    return result


def _offsets(query_offsets: Tensor, rows: int) -> list[int]:
    offsets = query_offsets.tolist()
    if offsets[0] != 0 or offsets != sorted(offsets) or offsets[-1] > rows:
        raise ValueError(f"query_offsets is {query_offsets}: it must rise from 0 to at most the call's {rows} rows")
    return offsets


def _lengths(batch: Batch) -> list[int]:
    if (batch.seq_lens < 0).any():
        raise ValueError(f"seq_lens is {batch.seq_lens}: pass no negative length")
    return batch.seq_lens.tolist()


def _requests(batch: Batch, tokens: int) -> Iterator[tuple[int, range, int]]:
    """The number, the rows and the length of each that has new tokens and keys."""
    rows = itertools.starmap(range, itertools.pairwise(_offsets(batch.query_offsets, tokens)))
    return (each for each in zip(itertools.count(), rows, _lengths(batch)) if each[1] and each[2])


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """`x [tokens, heads, dim]` in float64, as `pagefold.append` rotates keys and queries before it rounds them."""
    validate.tensor("x", x, validate.FLOAT_DTYPES, ("tokens", "heads", "dim"))
    check_rotary(rotary, "x", x)
    (rows, dim), positions = rotary.cos_sin.shape, rotary.positions.long()
    if ((positions < 0) | (positions >= rows)).any():
        raise ValueError(f"rotary.positions names a row outside the {rows} of cos_sin: name one inside")
    turn = torch.complex(*rotary.cos_sin[positions, None].double().chunk(2, -1))
    real, imaginary = (
        (slice(0, dim, 2), slice(1, dim, 2)) if rotary.interleaved else (slice(dim // 2), slice(dim // 2, dim))
    )
    result = x.double()
    turned = torch.complex(result[..., real], result[..., imaginary]) * turn
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


def copy_slots(caches: Sequence[Cache], source: Tensor, target: Tensor) -> None:
    """What `pagefold.copy_slots` writes."""
    check_copy(caches, source, target)
    named = (source != -1) & (target != -1)
    pairs, writes = torch.stack([source[named].long(), target[named].long()]), []
    for cache in caches:
        cache._signature()
        capacity, format = cache.k.shape[:-2].numel(), cache._pool.format
        if ((pairs < 0) | (pairs >= capacity)).any():
            raise ValueError(f"source or target names a slot outside a cache's {capacity}: name one inside, or pass -1")
        for stored in cache._pool.stored().values():
            if format.packing:
                tensor = stored[:, :, 0]
                old, new = (token_bytes(tensor, format.name, slots) for slots in pairs)
            else:
                tensor = stored.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[stored.itemsize])
                old, new = (torch.unravel_index(slots, tensor.shape[:-2]) for slots in pairs)
            writes.append((tensor, new, tensor[old]))
    for tensor, place, values in writes:
        tensor[place] = values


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


def _ancestors(batch: Batch, request: int, tokens: range, seq_len: int) -> Tensor | None:
    """Which drafts of a request each one sees. None if the request is no tree."""
    if batch.tree is None:
        return None
    offsets = batch.tree_offsets
    start, end = (tokens.start, tokens.stop) if offsets is None else offsets[request : request + 2].tolist()
    words = batch.tree[start:end]
    if not 0 <= start <= end <= len(batch.tree) or (words.any() and not len(tokens) <= len(words) <= min(64, seq_len)):
        raise ValueError(f"tree does not fit request {request}: give a word to each of at most 64 last keys, or zeros")
    return (words[:, None] >> torch.arange(len(words), device=words.device) & 1).bool() if words.any() else None


def _positions(batch: Batch, request: int, tokens: range, seq_len: int) -> tuple[Tensor, Tensor]:
    """Of a request's new `tokens`, and of its keys. A draft token stands at its depth."""
    key, cached = torch.arange(seq_len, device=batch.seq_lens.device), seq_len - len(tokens)
    if (ancestors := _ancestors(batch, request, tokens, seq_len)) is None:
        return cached + torch.arange(len(tokens), device=key.device), key
    key[-len(ancestors) :] = seq_len - len(ancestors) + ancestors.sum(1) - 1
    return key[cached:], key


def _listed(blocks: Blocks, rows: slice, position: Tensor, key: Tensor) -> Tensor:
    """Which of the keys at positions `key` the tokens at `position` have chosen. `[tokens, 1 or kv_heads, keys]`."""
    size, ids = min(blocks.size, _NEVER), blocks.ids[rows].long()
    listed = torch.stack([torch.stack([torch.isin(key // size, own) for own in token]) for token in ids])
    position = position[:, None, None]
    return listed | (((position + 1) // size * size <= key) & (key <= position) & blocks.tail)


def _bias(bias: Bias, rows: slice, key: Tensor, distance: Tensor) -> Tensor:
    """`[tokens, heads or 1, keys]`."""
    values = (bias.values if len(bias.values) == 1 else bias.values[rows]).double().expand(len(distance), -1, -1)
    index, count = distance if bias.by == "distance" else key.expand_as(distance), values.shape[2]
    index = torch.where((index >= 0) & (index < count), index, count)[:, None].expand(-1, values.shape[1], -1)
    return torch.nn.functional.pad(values, (0, 1)).gather(2, index)


def _visibility(
    batch: Batch, mask: Mask, request: int, tokens: range, seq_len: int, new: slice
) -> tuple[Tensor, Tensor]:
    """For the `new` ones of a request's `tokens`: which keys each sees, and how far back they lie. `[new, keys]`."""
    index = torch.arange(seq_len, device=batch.seq_lens.device)
    position, key = _positions(batch, request, tokens, seq_len)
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
    if (ancestors := _ancestors(batch, request, tokens, seq_len)) is not None:
        root = seq_len - len(ancestors)
        seen[:, root:] = ancestors[-len(tokens) :][new] & (behind | (distance < 0))[:, root:]
    if batch.first_key is not None:
        seen &= index >= batch.first_key[request]
    return seen, distance


def top_blocks(
    q: Tensor,
    cache: Cache,
    batch: Batch,
    k: int,
    *,
    block_size: int,
    score: str,
    groups: int | None = None,
    weights: Tensor | None = None,
    first_blocks: int = 0,
    last_blocks: int = 0,
) -> Tensor:
    """`indexer.top_blocks`, with scores in float64."""
    groups, offsets = groups or cache.k.shape[2], batch.query_offsets.tolist()
    ids = torch.full((len(q), groups, k), -1, dtype=torch.int32, device=q.device)
    for request, length in enumerate(batch.seq_lens.tolist()):
        tokens = range(offsets[request], offsets[request + 1])
        stored = torch.arange(length // (1 if score == "max" else block_size) if tokens else 0, device=q.device)
        keys, values = _gather(cache, batch, request, stored)
        for token, position in zip(tokens, range(length - len(tokens), length), strict=True):
            if position < 0:
                continue
            seen, own = (position + 1) // (1 if score == "max" else block_size), position // block_size
            factors = None if weights is None else weights[token]
            scores = _block_scores(q[token], factors, keys[:seen], values[:seen], score, block_size, groups)
            block = torch.arange(own + 1 if last_blocks else scores.shape[1], device=q.device)
            scores = torch.nn.functional.pad(scores, (0, len(block) - scores.shape[1]))
            order = scores.argsort(dim=1, descending=True, stable=True)  # NaN comes first
            forced = (block < first_blocks) | (block > own - last_blocks)
            best = order.gather(1, forced[order].int().argsort(dim=1, descending=True, stable=True))[:, :k]
            ids[token, :, : best.shape[1]] = best.sort().values
    return ids


def _block_scores(
    q: Tensor, weights: Tensor | None, keys: Tensor, values: Tensor, score: str, block_size: int, groups: int
) -> Tensor:
    """`[groups, blocks]` of one token, from the entries that it sees."""
    q = q.double().unflatten(0, (keys.shape[1], -1))  # [kv_heads, its heads, dim]
    if score == "bounds":
        terms = torch.maximum(q * keys[:, :, None], q * values[:, :, None]).sum(-1).flatten(1).T
    else:
        terms = torch.einsum("hgd,khd->hgk", q, keys).flatten(0, 1)
    if score == "max":
        terms = torch.nn.functional.pad(terms, (0, -len(keys) % block_size), value=-torch.inf)
        return terms.unflatten(1, (-1, block_size)).amax(2).unflatten(0, (groups, -1)).amax(1)
    terms = (terms.relu() if score == "relu" else terms) * (1 if weights is None else weights.double()[:, None])
    return terms.unflatten(0, (groups, -1)).sum(1)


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
    q: Tensor, k: Tensor, seen: Tensor, distance: Tensor, scoring: Scoring, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The weights and the LSE. `seen` is `[tokens, kv_heads, keys]`."""
    grouped = (k.shape[1], q.shape[1] // k.shape[1])  # query heads as [kv_heads, group]
    scores = scoring.scale * torch.einsum("thgd,khd->thgk", q.unflatten(1, grouped), k).flatten(1, 2)
    seen = seen.repeat_interleave(grouped[1], 1)
    if scoring.softcap is not None:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if scoring.alibi_slopes is not None:
        scores = scores - scoring.alibi_slopes.double()[:, None] * distance.abs()[:, None]
    if bias is not None:
        scores, seen = scores + bias, seen & (bias != -torch.inf)
    scores = scores.masked_fill(~seen, -torch.inf)
    sinks = scores.new_full(scores.shape[1:2], -torch.inf) if scoring.sink_logits is None else scoring.sink_logits
    sinks = sinks.double().clamp(max=torch.finfo(torch.float64).max)  # +inf takes all the weight
    terms = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], -1)
    return terms.softmax(-1)[..., :-1].masked_fill(~seen, 0.0).unflatten(1, grouped), scores.logsumexp(-1)


def _weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("thgk,khd->thgd", weights, v).flatten(1, 2)
