"""Choosing each token's best blocks."""

import torch
from torch import Tensor

from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold.reference._caches import gather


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
        keys, values = gather(cache, batch, request, stored)
        for token, position in zip(tokens, range(length - len(tokens), length), strict=True):
            if position < 0:
                continue
            seen, own = (position + 1) // (1 if score == "max" else block_size), position // block_size
            factors = None if weights is None else weights[token]
            scores = block_scores(q[token], factors, keys[:seen], values[:seen], score, block_size, groups)
            block = torch.arange(own + 1 if last_blocks else scores.shape[1], device=q.device)
            scores = torch.nn.functional.pad(scores, (0, len(block) - scores.shape[1]))
            order = scores.argsort(dim=1, descending=True, stable=True)  # NaN comes first
            forced = (block < first_blocks) | (block > own - last_blocks)
            best = order.gather(1, forced[order].int().argsort(dim=1, descending=True, stable=True))[:, :k]
            ids[token, :, : best.shape[1]] = best.sort().values
    return ids


def block_scores(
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
