"""Which keys each token sees, as predicates of their positions."""

import torch
from torch import Tensor

from pagefold._core.batch import Batch
from pagefold._core.blocks import Blocks
from pagefold._core.mask import Mask

_NEVER = 2**62


def visibility(
    batch: Batch, mask: Mask, request: int, tokens: range, seq_len: int, new: slice
) -> tuple[Tensor, Tensor]:
    """For the `new` ones of a request's `tokens`: which keys each sees, and how far back they lie. `[new, keys]`."""
    index = torch.arange(seq_len, device=batch.seq_lens.device)
    position, key = positions_in(batch, request, tokens, seq_len)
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
    if (ancestors := drafts_seen(batch, request, tokens, seq_len)) is not None:
        root = seq_len - len(ancestors)
        seen[:, root:] = ancestors[-len(tokens) :][new] & (behind | (distance < 0))[:, root:]
    if batch.first_key is not None:
        seen &= index >= batch.first_key[request]
    return seen, distance


def positions_in(batch: Batch, request: int, tokens: range, seq_len: int) -> tuple[Tensor, Tensor]:
    """Of a request's new `tokens`, and of its keys. A draft token stands at its depth."""
    key, cached = torch.arange(seq_len, device=batch.seq_lens.device), seq_len - len(tokens)
    if (ancestors := drafts_seen(batch, request, tokens, seq_len)) is None:
        return cached + torch.arange(len(tokens), device=key.device), key
    key[-len(ancestors) :] = seq_len - len(ancestors) + ancestors.sum(1) - 1
    return key[cached:], key


def drafts_seen(batch: Batch, request: int, tokens: range, seq_len: int) -> Tensor | None:
    """Which drafts of a request each one sees. None if the request is no tree."""
    if batch.tree is None:
        return None
    offsets = batch.tree_offsets
    start, end = (tokens.start, tokens.stop) if offsets is None else offsets[request : request + 2].tolist()
    words = batch.tree[start:end]
    if not 0 <= start <= end <= len(batch.tree) or (words.any() and not len(tokens) <= len(words) <= min(64, seq_len)):
        raise ValueError(f"tree does not fit request {request}: give a word to each of at most 64 last keys, or zeros")
    return (words[:, None] >> torch.arange(len(words), device=words.device) & 1).bool() if words.any() else None


def listed(blocks: Blocks, rows: slice, position: Tensor, key: Tensor) -> Tensor:
    """Which of the keys at positions `key` the tokens at `position` have chosen. `[tokens, 1 or kv_heads, keys]`."""
    size, ids = min(blocks.size, _NEVER), blocks.ids[rows].long()
    named = torch.stack([torch.stack([torch.isin(key // size, own) for own in token]) for token in ids])
    position = position[:, None, None]
    return named | (((position + 1) // size * size <= key) & (key <= position) & blocks.tail)
