"""Hostile steps for the indexer, and its rule in float64."""

import itertools
import math
import os
from dataclasses import dataclass
from unittest import mock

import torch

import pagefold as pf
from pagefold.reference._caches import gather

PACKED = {"fp8_132": 132, "mxfp4_68": 68}


def shuffled_table(needed, pages, generator):
    """Gives request `r` the columns `needed[r]`. The other entries are garbage."""
    order = iter(torch.randperm(pages, generator=generator).tolist())
    width = max((max(columns, default=0) for columns in needed), default=0) + 2
    rows = [[next(order) if c in columns else (-7, 2**31 - 1)[c % 2] for c in range(width)] for columns in needed]
    return torch.tensor(rows, dtype=torch.int32).view(len(needed), width)


def slots_of(row, page_size, keys):
    return row[keys // page_size].long() * page_size + keys % page_size


def batch_of(requests, table, device, **options):
    """From `(query_len, seq_len)` pairs."""
    offsets = [0, *itertools.accumulate(query_len for query_len, _ in requests)]
    lengths = (torch.tensor(each, dtype=table.dtype, device=device) for each in (offsets, [n for _, n in requests]))
    return pf.Batch(*lengths, table.to(device), **options)


@dataclass
class IndexCase:
    q: torch.Tensor
    weights: torch.Tensor
    cache: pf.Cache
    batch: pf.Batch
    ratio: int

    @property
    def arguments(self):
        return self.q, self.weights, self.cache, self.batch

    def top_k(self, k, **options):
        return pf.indexer.top_k(*self.arguments, k, ratio=self.ratio, **options)

    def scores(self, **options):
        width = max(self.batch.seq_lens.tolist(), default=0) // self.ratio + 1
        return pf.indexer.scores(*self.arguments, width=width, ratio=self.ratio, **options)

    def exact(self):
        """For each token: its request, the scores of the entries it sees, and what float32 sums may move each by."""
        offsets, rows = self.batch.query_offsets.tolist(), []
        q, weights = self.q.cpu().double(), self.weights.cpu().double()
        for request, length in enumerate(self.batch.seq_lens.tolist()):
            tokens = range(offsets[request], offsets[request + 1])
            entries = torch.arange(length // self.ratio if tokens else 0, device=self.q.device)
            keys = gather(self.cache, self.batch, request, entries)[0][:, 0].cpu()
            own = slice(tokens.start, tokens.stop)
            scores = (weights[own, None] @ (q[own] @ keys.T).relu_())[:, 0]
            allowed = 2**-20 * (weights[own, None].abs() @ q[own].abs())[:, 0] @ keys.abs().T
            for index, position in enumerate(range(length - len(tokens), length)):
                seen = (entries.cpu() + 1) * self.ratio - 1 <= position
                rows.append((request, scores[index, seen], allowed[index, seen]))
        return rows + [(0, torch.zeros(0), torch.zeros(0))] * (len(q) - len(rows))

    def check_scores(self):
        scores = self.scores().cpu()
        assert scores.dtype == torch.float32
        for row, (_, exact, allowed) in zip(scores, self.exact(), strict=True):
            assert ((row[: len(exact)] - exact).abs() <= allowed).all()
            assert (row[len(exact) :] == -math.inf).all()

    def check_picks(self, picks, candidates=None):
        """No entry that was left out is better than one that was picked, as far as float32 can tell."""
        k, table = picks.entries.shape[1], self.batch.page_table.cpu()
        assert picks.slots.dtype == picks.lens.dtype == picks.entries.dtype == torch.int32
        for token, (request, exact, allowed) in enumerate(self.exact()):
            eligible = set(range(len(exact))) if candidates is None else candidates[token] & set(range(len(exact)))
            count = min(k, len(eligible))
            entries, slots = picks.entries[token].cpu().long(), picks.slots[token].cpu()
            kept = entries[:count]
            assert picks.lens[token] == count and (entries[count:] == -1).all() and (slots[count:] == -1).all()
            assert (kept.diff() > 0).all() and set(kept.tolist()) <= eligible
            if count:
                assert torch.equal(slots[:count].long(), slots_of(table[request], self.cache.k.shape[1], kept))
            if others := list(eligible - set(kept.tolist())):
                assert (exact + allowed)[kept].min() >= (exact - allowed)[others].max(), f"token {token}"


def make_index_case(
    requests,
    device="cpu",
    *,
    ratio=1,
    heads=8,
    dim=128,
    dtype=torch.bfloat16,
    format=None,
    page_size=16,
    padding=0,
    index_dtype=torch.int32,
    keys=None,
    seed=0,
):
    """Slots that no token sees hold NaN, and so do `padding` rows of q. `format` is a packed one, or an FP8 dtype."""
    generator = torch.Generator().manual_seed(seed)
    counts = [seq_len // ratio if query_len else 0 for query_len, seq_len in requests]
    needed = [range(-(-count // page_size)) for count in counts]
    pages = sum(map(len, needed)) + 1
    table = shuffled_table(needed, pages, generator).to(index_dtype)
    if format in PACKED:
        memory = torch.full((pages, page_size * PACKED[format] + 16), 255, dtype=torch.uint8)
    else:
        memory = torch.full((pages, page_size, dim + 16), math.nan).to(format or dtype)

    def cache_in(memory):
        if format in PACKED:
            return pf.Cache.packed(memory[:, :-16].unflatten(1, (page_size, -1)), format)
        return pf.Cache.latent(memory[..., :dim], dim, kv_scale=format and 0.75)

    with mock.patch.dict(os.environ, PAGEFOLD_BACKEND="cpu"):  # the quickest writer
        for row, count in zip(table, counts, strict=True):
            new = torch.randn((count, dim), generator=generator) if keys is None else keys
            slots = slots_of(row, page_size, torch.arange(count))
            pf.append(cache_in(memory), new[:, None].to(torch.bfloat16 if format else dtype), None, slots)

    tokens = sum(query_len for query_len, _ in requests)
    fused = torch.randn((tokens + padding, heads, dim + 16), generator=generator)
    fused[tokens:] = math.nan
    q, weights = fused.to(dtype).to(device)[..., :dim], fused.to(device)[..., -1]
    return IndexCase(q, weights, cache_in(memory.to(device)), batch_of(requests, table, device), ratio)
