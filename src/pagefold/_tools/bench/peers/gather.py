"""Sparse rows in plain torch: copy each token's keys together, then SDPA with its heads as query rows."""

import torch
from torch import Tensor

from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.sparse import SparseProblem, SparseWorkload


def _declines(path: str, row: object, dtype: torch.dtype) -> str | None:
    if not isinstance(row, SparseWorkload):
        return "is for sparse rows"
    return "reads no packed cache" if row.format else None


def joined(problem: SparseProblem) -> tuple[list[Tensor], Tensor]:
    """Each layer's caches copied into one `[slots, dim]`, and the rows of slots in it."""
    rows, first = [], 0
    for each in problem.layers[0].selections:
        rows.append(torch.where(each.slots < 0, -1, each.slots + first))
        first += each.cache.k.shape[:2].numel()
    pools = [torch.cat([each.cache.k.flatten(0, 2) for each in layer.selections]) for layer in problem.layers]
    return pools, torch.cat(rows, 1)


def _prepare(path: str, problem: SparseProblem) -> Call:
    (pools, rows), heads = joined(problem), problem.row.heads
    seen = None if (rows >= 0).all() else (rows >= 0)[:, None, None]
    rows, at_once = rows.clamp(min=0), int(path.removeprefix("by"))
    out = pools[0].new_empty((len(rows), heads.query, heads.value_dim))
    value_dim = heads.value_dim if out.is_cuda else heads.key_dim  # the CPU's fast kernel needs equal widths

    def run(layer: int) -> Tensor:
        for first in range(0, len(rows), at_once):
            tokens = slice(first, first + at_once)
            keys = torch.nn.functional.embedding(rows[tokens], pools[layer])[:, None]
            mask = None if seen is None else seen[tokens]
            q = problem.layers[layer].q[tokens, None]
            result = torch.nn.functional.scaled_dot_product_attention(q, keys, keys[..., :value_dim], mask)
            out[tokens] = result[:, 0, :, : heads.value_dim]
        return out

    return Call(run)


# A path is the number of tokens that are gathered at a time.
CPU_PEER = Peer("gather", "cpu", True, "torch", ("torch",), ("by4", "by32"), _declines, _prepare)
GPU_PEER = CPU_PEER._replace(device_type="cuda", paths=("by1024",))
