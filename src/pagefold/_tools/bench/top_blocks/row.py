"""A row of `indexer.top_blocks`: its data, and the check of an answer."""

import functools
import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold._contract.formats import PACKINGS
from pagefold._tools.bench.contest import Contest
from pagefold._tools.bench.peers.interface import Call
from pagefold._tools.bench.workload import Work
from pagefold.reference._caches import gather
from pagefold.reference._top_blocks import block_scores

_TOLERANCE = 0.1  # of the scores' deviation, which leaves room for products that are rounded to bf16
_FP8 = torch.float8_e4m3fn


class Model(NamedTuple):
    name: str
    score: Literal["max", "relu", "bounds"]
    block_size: int
    k: int
    heads: int
    groups: int
    dim: int
    page_size: int  # in entries
    last_blocks: int = 0
    weighted: bool = False
    format: torch.dtype | str | None = None  # of the keys. With one, `q` is FP8 and so is the arithmetic
    kv_heads: int = 1

    @property
    def ratio(self) -> int:
        """Tokens for each entry."""
        return 1 if self.score == "max" else self.block_size


MINIMAX = Model("minimax", "max", 128, 16, heads=4, groups=4, dim=128, page_size=128, last_blocks=1)
MODELS = (
    MINIMAX,
    MINIMAX._replace(name="minimax-fp8", format=_FP8),
    Model("qwen", "relu", 4, 512, heads=4, groups=1, dim=128, page_size=64),
    Model("step", "relu", 8, 513, heads=16, groups=4, dim=256, page_size=8, last_blocks=1, weighted=True, format=_FP8),
    Model("glm", "relu", 4, 512, heads=32, groups=1, dim=128, page_size=64, weighted=True, format="fp8_132"),
    Model("quest", "bounds", 16, 128, heads=32, groups=8, dim=128, page_size=64, last_blocks=1, kv_heads=8),
)


class Problem(NamedTuple):
    row: "Row"
    q: Tensor
    weights: Tensor | None
    cache: pf.Cache
    batch: pf.Batch
    table: Tensor  # the batch's
    positions: Tensor  # of each token

    def entries(self, request: int) -> tuple[Tensor, Tensor]:
        """Its keys, or its lows and highs: float64 `[entries, kv_heads, dim]`."""
        entries = torch.arange(self.row.length // self.row.model.ratio, device=self.q.device)
        return gather(self.cache, self.batch, request, entries)


class Row(NamedTuple):
    """Equal requests, of whole pages, in which every token has more than `k` blocks to choose from."""

    name: str
    model: Model
    requests: int
    new: int
    length: int

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest:
        model, problem = self.model, self._problem(dtype, device)
        _, q, weights, cache, batch, _, positions = problem
        tokens = sorted({0, len(q) // 2, len(q) - 1})
        exact = [_exact_scores(problem, token) for token in tokens]

        def error(ids: Tensor) -> float:
            return max(_shortfall(ids[token], scores, model) for token, scores in zip(tokens, exact, strict=True))

        choose = functools.partial(
            pf.indexer.top_blocks,
            *(q, cache, batch, model.k),
            block_size=model.block_size,
            score=model.score,
            groups=model.groups,
            weights=weights,
            last_blocks=model.last_blocks,
            fp8_arithmetic=True,
        )
        sides, pairs = 2 if model.score == "bounds" else 1, int(((positions + 1) // model.ratio).sum())
        work = Work(sides * cache.k.nbytes + q.nbytes, 2 * sides * model.heads * model.dim * pairs)
        return Contest(work, Call(lambda _: choose()), error, _TOLERANCE, problem)

    def _problem(self, dtype: torch.dtype, device: torch.device) -> Problem:
        model, generator = self.model, torch.Generator(device).manual_seed(0)
        pages = self.requests * self.length // model.ratio // model.page_size

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)

        keys = draw(pages, model.page_size, model.kv_heads, model.dim)
        if isinstance(model.format, str):
            shape = (pages, model.page_size, PACKINGS[model.format].token_bytes)
            cache = pf.Cache.packed(torch.empty(shape, dtype=torch.uint8, device=device), model.format)
            pf.append(cache, keys.flatten(0, 1), None, torch.arange(pages * model.page_size, device=device))
        elif model.score == "bounds":
            cache = pf.Cache(keys, draw(*keys.shape).abs_().add_(keys))
        else:
            cache = pf.Cache.latent(keys[:, :, 0].to(model.format or dtype), model.dim)

        table = torch.randperm(pages, generator=generator, dtype=torch.int32, device=device).view(self.requests, -1)
        offsets = torch.arange(self.requests + 1, dtype=torch.int32, device=device) * self.new
        batch = pf.Batch(offsets, torch.full_like(offsets[1:], self.length), table)
        positions = torch.arange(self.length - self.new, self.length, dtype=torch.int32, device=device)
        q = draw(self.requests * self.new, model.heads, model.dim).to(_FP8 if model.format else dtype)
        weights = draw(*q.shape[:2]).float() if model.weighted else None
        return Problem(self, q, weights, cache, batch, table, positions.repeat(self.requests))


def _exact_scores(problem: Problem, token: int) -> Tensor:
    """`[groups, blocks]` of the blocks that compete. The forced ones follow them."""
    model, position = problem.row.model, int(problem.positions[token])
    keys, highs = [side[: (position + 1) // model.ratio] for side in problem.entries(token // problem.row.new)]
    weights = None if problem.weights is None else problem.weights[token]
    scores = block_scores(problem.q[token], weights, keys, highs, model.score, model.block_size, model.groups)
    return scores[:, : position // model.block_size + 1 - model.last_blocks]


def _shortfall(ids: Tensor, scores: Tensor, model: Model) -> float:
    """How far a token's worst pick falls short of the worst that it should be. `ids` may be in any order."""
    ids, blocks, free = ids.long().sort().values, scores.shape[1], model.k - model.last_blocks
    picked, forced = ids[:, :free], torch.arange(blocks, blocks + model.last_blocks, device=ids.device)
    if ids.shape[1] != model.k or (ids.diff() == 0).any() or (ids[:, free:] != forced).any():
        return math.inf
    if picked.min() < 0 or picked.max() >= blocks:
        return math.inf
    return float(((scores.topk(free).values[:, -1] - scores.gather(1, picked).amin(1)) / scores.std(1)).max())


def rows(device: torch.device) -> list[Row]:
    """Time is proportional to tokens, so a CPU gets few."""
    decodes, new = (64, 8192) if device.type == "cuda" else (2, 32)
    return [
        Row(f"{model.name}-{phase}-{thousands}k", model, *step, thousands * 1024)
        for model in MODELS
        for phase, step in (("decode", (decodes, 1)), ("prefill", (1, new)))
        for thousands in (64, 128)
    ]
