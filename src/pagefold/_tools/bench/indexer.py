"""DeepSeek's indexer, scores and top-k together, beside plain torch on a decoded, contiguous copy of the keys."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold._contract.formats import PACKINGS
from pagefold._tools.bench.contest import Contest, Suite
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.workload import Work
from pagefold.reference._caches import gather

_HEADS, _DIM, _PAGE_SIZE = 64, 128, 64
_PRODUCTS_AT_ONCE = {"cpu": 2**23, "cuda": 2**29}  # for plain torch
_TOLERANCE = 0.1  # of the scores' deviation. Rounding each product to bf16, as plain torch does, costs up to 0.03


class Problem(NamedTuple):
    q: Tensor  # [requests, new, heads, dim]
    weights: Tensor
    keys: Tensor  # [requests, entries, dim]
    k: int


class Indexing(NamedTuple):
    """Equal requests with one entry a token, as in V3.2."""

    name: str
    requests: int
    new: int
    entries: int
    k: int
    format: str | None

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest:
        generator, pages = torch.Generator(device).manual_seed(0), self.requests * self.entries // _PAGE_SIZE

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)

        if self.format is None:
            cache = pf.Cache.latent(draw(pages, _PAGE_SIZE, _DIM), _DIM)
        else:
            shape = (pages, _PAGE_SIZE, PACKINGS[self.format].token_bytes)
            cache = pf.Cache.packed(torch.empty(shape, dtype=torch.uint8, device=device), self.format)
            pf.append(cache, draw(pages * _PAGE_SIZE, 1, _DIM), None, torch.arange(pages * _PAGE_SIZE, device=device))
        table = torch.randperm(pages, generator=generator, device=device).view(self.requests, -1)
        offsets = torch.arange(self.requests + 1, device=device) * self.new
        batch = pf.Batch(offsets, torch.full_like(offsets[1:], self.entries), table)
        entries = torch.arange(self.entries, device=device)
        keys = torch.stack([gather(cache, batch, r, entries)[0][:, 0].to(dtype) for r in range(len(table))])
        q, weights = draw(self.requests * self.new, _HEADS, _DIM), draw(self.requests * self.new, _HEADS)

        def error(picks: Tensor) -> float:
            """How far the worst pick falls short of the k-th best score, for the first, middle and last token."""
            worst = 0.0
            for token in (0, len(q) // 2, len(q) - 1):
                seen = keys[token // self.new, : self.entries - self.new + token % self.new + 1].float()
                exact, picked = weights[token].float() @ (q[token].float() @ seen.T).relu(), picks[token].unique()
                if len(picked) != self.k or picked[0] < 0 or picked[-1] >= len(seen):
                    return math.inf
                worst = max(worst, float((exact.topk(self.k).values[-1] - exact[picked].min()) / exact.std()))
            return worst

        pairs = len(q) * (2 * self.entries - self.new + 1) // 2
        work = Work(cache.k.nbytes + q.nbytes, 2 * _HEADS * _DIM * pairs)
        ours = Call(lambda _: pf.indexer.top_k(q, weights, cache, batch, self.k), lambda picks: picks.entries)
        by_request = (self.requests, self.new, _HEADS)
        problem = Problem(q.view(*by_request, _DIM), weights.view(by_request), keys, self.k)
        return Contest(work, ours, error, _TOLERANCE, problem)


def _plain(path: str, problem: Problem) -> Call:
    q, weights, keys, k = problem
    (requests, new, heads, _), entries = q.shape, torch.arange(keys.shape[1], device=q.device)
    tokens = max(_PRODUCTS_AT_ONCE[q.device.type] // (heads * len(entries)), 1)
    together = max(tokens // new, 1)

    def pick(request: int, token: int) -> Tensor:
        part = slice(request, request + together), slice(token, token + tokens)
        products = (q[part].flatten(1, 2) @ keys[part[0]].mT).relu_().unflatten(1, (-1, heads))
        scores = (weights[part][:, :, None] @ products)[:, :, 0]
        scores.masked_fill_(entries > entries[-new:][part[1], None], -math.inf)
        return scores.topk(k, sorted=False).indices.flatten(0, 1)

    parts = [(request, token) for request in range(0, requests, together) for token in range(0, new, tokens)]
    return Call(lambda _: torch.cat([pick(*part) for part in parts]))


def _rows(device: torch.device) -> list[Indexing]:
    """Time is proportional to tokens, so a CPU gets few."""
    decodes, new = (64, 8192) if device.type == "cuda" else (4, 64)
    return [
        Indexing("decode-32k-plain", decodes, 1, 2**15, 512, None),
        Indexing("decode-32k-fp8", decodes, 1, 2**15, 512, "fp8_132"),
        Indexing("decode-32k-mxfp4", decodes, 1, 2**15, 512, "mxfp4_68"),
        Indexing("decode-128k-single", 1, 1, 2**17, 2048, "fp8_132"),
        Indexing("prefill-32k", 1, new, 2**15, 512, "fp8_132"),
        Indexing("prefill-128k", 1, new, 2**17, 2048, "fp8_132"),
    ]


SUITE = Suite(
    _rows,
    [Peer("torch", kind, None, "torch", ("torch",), ("torch",), lambda *_: None, _plain) for kind in ("cpu", "cuda")],
    [torch.bfloat16, torch.float16, torch.float32],
)
