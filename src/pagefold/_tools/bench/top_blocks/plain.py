"""Blocks chosen by plain torch, on a decoded, contiguous copy of the keys."""

import math

import torch
from torch import Tensor

from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.top_blocks.row import Problem

_PRODUCTS_AT_ONCE = {"cpu": 2**23, "cuda": 2**29}


def _prepare(path: str, problem: Problem) -> Call:
    (_, model, requests, new, _), device = problem.row, problem.q.device

    def copy(request: int) -> Tensor:
        sides = problem.entries(request)[: 2 if model.score == "bounds" else 1]
        return torch.cat(sides, 2).transpose(0, 1).bfloat16()

    keys = torch.stack([copy(request) for request in range(requests)])  # [requests, kv_heads, entries, width]
    q = problem.q.bfloat16().view(requests, new, model.kv_heads, -1, model.dim)
    weights = None if problem.weights is None else problem.weights.bfloat16().view(requests, new, model.groups, 1, -1)
    entry, positions = torch.arange(keys.shape[2], device=device), problem.positions[:new, None, None]
    tokens = max(_PRODUCTS_AT_ONCE[device.type] // (model.heads * len(entry)), 1)
    together = max(tokens // new, 1)

    def pick(request: int, token: int) -> Tensor:
        part = slice(request, request + together), slice(token, token + tokens)
        rows, position = q[part], positions[part[1]]
        if model.score == "bounds":
            rows = torch.cat([rows.clamp(max=0), rows.clamp(min=0)], 4)
        terms = torch.einsum("rtkhd,rked->rtkhe", rows, keys[part[0]]).flatten(2, 3).unflatten(2, (model.groups, -1))
        if model.score == "relu":
            terms.relu_()
        if model.score == "max":
            scores = terms.amax(3)
        else:
            scores = terms.sum(3) if weights is None else (weights[part] @ terms)[:, :, :, 0]
        scores.masked_fill_(entry >= (position + 1) // model.ratio, -math.inf)
        if model.score == "max":
            scores = scores.unflatten(3, (-1, model.block_size)).amax(4)
        if model.last_blocks:
            behind = position // model.block_size - entry[: scores.shape[3]]
            scores.masked_fill_((behind >= 0) & (behind < model.last_blocks), math.inf)
        return scores.topk(model.k, sorted=False).indices.flatten(0, 1)

    parts = [(request, token) for request in range(0, requests, together) for token in range(0, new, tokens)]
    return Call(lambda _: torch.cat([pick(*part) for part in parts]))


PEERS = [
    Peer("torch", kind, None, "torch", ("torch",), ("torch",), lambda *_: None, _prepare) for kind in ("cpu", "cuda")
]
