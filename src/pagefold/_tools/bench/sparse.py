"""Rows of sparse attention: each token sees a window of recent keys, and random entries of a compressed cache."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold._contract.formats import PACKINGS
from pagefold._tools.bench import check, machine
from pagefold._tools.bench.problem import layer_count
from pagefold._tools.bench.workload import Group, Heads, Work

RATIO = 4  # tokens for each entry, unless a row has its own
_RANDOM_PAGES = 61  # which a cache repeats: drawing gigabytes of random numbers takes longer than the benchmark
_DRAWS_AT_ONCE = 2**24
_CHECKED_TOKENS = 8


class Side(NamedTuple):
    """One cache's share of a row."""

    pages: int
    slots: Tensor  # int32 [tokens, width], padded with -1


class SparseLayer(NamedTuple):
    q: Tensor
    selections: list[pf.Selection]


class SparseProblem(NamedTuple):
    row: "SparseWorkload"
    layers: list[SparseLayer]
    work: Work


@dataclass(frozen=True)
class SparseWorkload:
    name: str
    heads: Heads
    groups: tuple[Group, ...]
    page_size: int
    window: int | None
    top_k: int
    ratio: int = RATIO
    format: str | None = None  # of both caches. None: the dtype of q

    def problem(self, dtype: torch.dtype, device: torch.device) -> SparseProblem:
        tokens, heads = sum(group.requests * group.query_len for group in self.groups), self.heads
        key_bytes = PACKINGS[self.format].token_bytes if self.format else heads.key_dim * dtype.itemsize
        row_bytes = tokens * heads.query * (heads.key_dim + heads.value_dim) * dtype.itemsize
        held = sum(g.requests * (g.seq_len // self.ratio + g.query_len + (self.window or 0)) for g in self.groups)
        layer_bytes = held * key_bytes + row_bytes
        machine.require_memory(layer_bytes + 16 * tokens * (self.top_k + (self.window or 0)), device)

        generator = torch.Generator(device).manual_seed(0)
        sides = [self._window(self.window, generator)] if self.window else []
        sides.append(self._entries(generator))
        chosen = [side.slots[side.slots >= 0] for side in sides]
        work = Work(
            sum(len(slots.unique()) for slots in chosen) * key_bytes + row_bytes,
            2 * sum(map(len, chosen)) * heads.query * (heads.key_dim + heads.value_dim),
        )
        layers = [
            SparseLayer(
                torch.randn((tokens, heads.query, heads.key_dim), generator=generator, dtype=dtype, device=device),
                [pf.Selection(self._cache(side.pages, dtype, generator), side.slots) for side in sides],
            )
            for _ in range(layer_count(work, layer_bytes, device))
        ]
        return SparseProblem(self, layers, work)

    def _window(self, window: int, generator: torch.Generator) -> Side:
        """The cache holds only the pages that a new token sees."""
        keys = []
        for group in self.groups:
            position = torch.arange(group.seq_len - group.query_len, group.seq_len, device=generator.device)
            first = max(group.seq_len - group.query_len + 1 - window, 0) // self.page_size * self.page_size
            seen = position[:, None] + torch.arange(1 - window, 1, device=generator.device) - first
            keys.append((seen.expand(group.requests, -1, -1), group.seq_len - first))
        return self._on_shuffled_pages(keys, generator)

    def _entries(self, generator: torch.Generator) -> Side:
        keys, device = [], generator.device
        for group in self.groups:
            count = group.seq_len // self.ratio
            seen = torch.arange(group.seq_len - group.query_len + 1, group.seq_len + 1, device=device) // self.ratio
            entry, picks = torch.arange(max(count, self.top_k), device=device), []
            for limits in seen.repeat(group.requests)[:, None].split(max(1, _DRAWS_AT_ONCE // len(entry))):
                draws = torch.rand((len(limits), len(entry)), generator=generator, device=device) + (entry < limits)
                best = draws.topk(self.top_k).indices
                picks.append(torch.where(best < limits, best, -1))
            keys.append((torch.cat(picks).unflatten(0, (group.requests, -1)), count))
        return self._on_shuffled_pages(keys, generator)

    def _on_shuffled_pages(self, groups: list[tuple[Tensor, int]], generator: torch.Generator) -> Side:
        """From each group's keys `[requests, query_len, width]`, negative for none, and how many a request holds."""
        size, rows = self.page_size, []
        counts = [len(keys) * max(1, -(-held // size)) for keys, held in groups]
        order = torch.randperm(sum(counts), generator=generator, device=generator.device)
        for (keys, _), pages in zip(groups, order.split(counts), strict=True):
            page = pages.view(len(keys), -1).gather(1, keys.flatten(1).clamp(min=0) // size).view(keys.shape)
            rows.append(torch.where(keys < 0, -1, page * size + keys % size).flatten(0, 1))
        return Side(sum(counts), torch.cat(rows).int())

    def _cache(self, pages: int, dtype: torch.dtype, generator: torch.Generator) -> pf.Cache:
        size, device = self.page_size, generator.device
        drawn = torch.randn((_RANDOM_PAGES, size, self.heads.key_dim), generator=generator, dtype=dtype, device=device)
        repeats = torch.arange(pages, device=device) % _RANDOM_PAGES
        if self.format is None:
            return pf.Cache.latent(drawn[repeats], self.heads.value_dim)
        name, format = self.format, PACKINGS[self.format]
        page_bytes = size * format.token_bytes
        stride = -(-page_bytes // format.data_bytes) * format.data_bytes  # as vLLM pads pages for FlashMLA

        def cache_of(pool: Tensor) -> pf.Cache:
            return pf.Cache.packed(pool[:, :page_bytes].unflatten(1, (size, -1)), name)

        pool = torch.zeros((_RANDOM_PAGES, stride), dtype=torch.uint8, device=device)
        pf.append(cache_of(pool), drawn.flatten(0, 1)[:, None], None, torch.arange(_RANDOM_PAGES * size, device=device))
        return cache_of(pool[repeats])


class SparseExpected:
    """The reference's answer for the first token, the last and a few at random."""

    def __init__(self, layer: SparseLayer, scale: float) -> None:
        count = len(layer.q)
        self._tokens = tokens = [0, count - 1, *random.Random(0).sample(range(count), min(count, _CHECKED_TOKENS))]
        selections = [pf.Selection(each.cache, each.slots[tokens]) for each in layer.selections]
        self._out = pf.reference.sparse_attention(layer.q[tokens], *selections, scale=scale)
        keys = torch.cat([each.slots for each in selections], 1).ge(0).sum(1, keepdim=True)
        self._norms = check.norms(self._out, keys.clamp(min=1))

    def error(self, out: Tensor) -> float:
        return check.worst_error(out, self._tokens, self._out, self._norms)
