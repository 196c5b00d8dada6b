"""The expanded form: latents become each head's keys and values, a chunk of pages and some heads at a time.

Consecutive requests that fit the workspace together are one chunk. A longer request's pages are dealt across several
chunks, as if each were a rank, so that every chunk is a `Batch` with a shard and needs no mask of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._attention import attention as attend_pages
from pagefold._batch import Batch
from pagefold._cache import Cache
from pagefold._mask import Mask
from pagefold._parts import Part, merge_into
from pagefold._plan import plan as plan_kernel
from pagefold.mla._layer import Layer, Weights
from pagefold.mla._operands import in_whole_tiles

_CHUNK_KEYS = 8192  # enough that merging is a few percent of a chunk's time
_PAGE_UNIT = 16  # the quickest loaders need pages that are a multiple of this


class Workspace(NamedTuple):
    """How much is expanded at a time. No length sets it, so no batch needs a kernel of its own."""

    page_size: int  # a multiple of the cache's
    pages: int
    heads: int

    @staticmethod
    def within(limit: int, layer: Layer, world: int) -> "Workspace":
        """Fewer heads at a time come before fewer keys, since only chunks of keys need merging."""
        page_size = math.lcm(layer.page_size, _PAGE_UNIT) if world == 1 else layer.page_size
        pages = min(-(-_CHUNK_KEYS // page_size), limit // layer.workspace_bytes(page_size, 1))
        if not pages:
            least = layer.workspace_bytes(page_size, 1)
            raise ValueError(f"workspace_bytes={limit}: pass at least {least}, which holds one page of one head")
        divisors = (heads for heads in range(layer.heads, 0, -1) if layer.heads % heads == 0)
        heads = next(heads for heads in divisors if layer.workspace_bytes(pages * page_size, heads) <= limit)
        return Workspace(page_size, pages, heads)


class _Chunk(NamedTuple):
    pages: Tensor  # of the cache, in the workspace's order. Those with no seen key may be garbage
    batch: Batch  # whose table names the workspace's pages


class _Run(NamedTuple):
    """Consecutive requests. Any among them that are not expanded have no keys here."""

    tokens: slice
    chunks: list[_Chunk]


class Expansion:
    """The expanded requests of a step. `offsets` and `page_counts`, which is 0 for other requests, are the host's."""

    def __init__(
        self, layer: Layer, batch: Batch, mask: Mask, workspace: Workspace, offsets: list[int], page_counts: list[int]
    ) -> None:
        self._layer, self._mask = layer, mask
        self._workspace = workspace._replace(pages=min(workspace.pages, sum(page_counts)))
        self._runs = [
            _run_of(batch, requests, offsets, page_counts[requests], workspace, layer.page_size)
            for requests in _pack(page_counts, workspace.pages)
        ]
        # A plan holds scratch memory, so several chunks take turns in one, which each layer refills.
        batches = [chunk.batch for run in self._runs for chunk in run.chunks]
        self._refills = len(batches) > 1
        tokens = max(run.tokens.stop - run.tokens.start for run in self._runs)
        q = torch.empty((tokens, workspace.heads, layer.key_dim), dtype=layer.q_dtype, device="meta")
        first = _room_for(batches) if self._refills else batches[0]
        self._plan = plan_kernel(q, self._new_cache(q), first, mask, max_query_len=tokens)

    def explain(self) -> str:
        page_size, pages, heads = self._workspace
        size = self._layer.workspace_bytes(pages * page_size, heads)
        chunks = sum(len(run.chunks) for run in self._runs)
        kernel = self._plan.explain().partition("\n")[0]
        return f"{chunks} x up to {pages * page_size} keys, {heads} heads at a time, in {size} bytes; {kernel}"

    def attend(self, q: Tensor, cache: Cache, weights: Weights, scale: float, out: Tensor, lse: Tensor) -> None:
        """Writes the rows of `out` and `lse` from each run's first token to its last."""
        layer, (page_size, pages, heads) = self._layer, self._workspace
        latents, expanded = q.new_empty((pages * page_size, layer.latent_dim)), self._new_cache(q)
        ups = list(zip(*(up.mT.split(heads) for up in weights), strict=True))
        for tokens, chunks in self._runs:
            queries, outs, lses = (each[tokens].split(heads, 1) for each in (q, out, lse))
            sums = [torch.empty_like(each, dtype=torch.float32) for each in outs] if len(chunks) > 1 else []
            so_far: list[list[Part]] = [[] for _ in outs]
            for chunk in chunks:
                if self._refills:
                    plan_kernel(queries[0], expanded, chunk.batch, self._mask, reuse=self._plan)
                for group in _expand_in_turn(cache, chunk.pages, ups, latents, expanded):
                    direct = None if sums else outs[group]
                    part = attend_pages(queries[group], expanded, self._plan, scale=scale, out=direct, return_lse=True)
                    if sums:
                        part = merge_into((outs if chunk is chunks[-1] else sums)[group], [*so_far[group], part])
                    so_far[group] = [part]
            for target, [(_, final)] in zip(lses, so_far, strict=True):
                target.copy_(final)

    def _new_cache(self, like: Tensor) -> Cache:
        """Head by head, so that each head's product fills consecutive rows."""
        page_size, pages, heads = self._workspace
        widths = self._layer.key_dim, self._layer.v_dim
        return Cache(*(like.new_empty((heads, pages, page_size, width)).permute(1, 2, 0, 3) for width in widths))


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the device."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


def _pack(page_counts: list[int], room: int) -> Iterator[slice]:
    """Runs of requests that fit `room` together, or that are one request. The first and last have pages."""
    first = end = held = 0
    for request, count in enumerate(page_counts):
        if not count:
            continue
        if held and held + count > room:
            yield slice(first, end)
            held = 0
        first, end, held = first if held else request, request + 1, held + count
    yield slice(first, end)


def _run_of(
    batch: Batch, requests: slice, offsets: list[int], page_counts: list[int], workspace: Workspace, cache_page: int
) -> _Run:
    assert batch.page_table is not None
    table, (rank, world), device = batch.page_table[requests], batch.shard or (0, 1), batch.seq_lens.device
    tokens = slice(offsets[requests.start], offsets[requests.stop])
    counts = torch.tensor(page_counts, device="cpu")
    whole = Batch(
        upload(torch.tensor(offsets[requests.start : requests.stop + 1], device="cpu") - tokens.start, device),
        batch.seq_lens[requests] * upload(counts > 0, device),
        spans=None if batch.spans is None else batch.spans[requests].clone(),
        first_key=None if batch.first_key is None else batch.first_key[requests].clone(),
        tree=None if batch.tree is None else batch.tree[tokens].clone(),
    )
    ways, joined = -(-sum(page_counts) // workspace.pages), workspace.page_size // cache_page
    chunks = []
    for way in range(ways):
        held = torch.arange(way, max(page_counts), ways, device="cpu") < counts[:, None]  # [requests, columns]
        places = torch.where(held, held.flatten().cumsum(0).view_as(held) - 1, -1)
        request, column = held.nonzero().T[..., None]
        columns = (way + column * ways) * joined + torch.arange(joined, device="cpu")
        pages = table[upload(request, device), upload(columns.clamp(max=table.shape[1] - 1), device)].flatten()
        shard = rank + world * way, world * ways
        chunks.append(_Chunk(pages, replace(whole, page_table=upload(places.int(), device), shard=shard)))
    return _Run(tokens, chunks)


def _room_for(batches: list[Batch]) -> Batch:
    """A batch without tokens, whose plan can be refilled with any of these."""
    shapes = [batch.page_table.shape for batch in batches if batch.page_table is not None]
    requests, width = map(max, zip(*shapes, strict=True))
    zeros = torch.zeros(requests + 1, dtype=torch.int32, device=batches[0].seq_lens.device)
    return Batch(zeros, zeros[1:], zeros[1:, None].expand(-1, width), shard=(0, 2))


def _gather(cache: Cache, pages: Tensor, latents: Tensor) -> None:
    """The values of `pages` as `latents [keys, dim]`. A page that does not exist reads as zeros, as in any kernel."""
    pool, scale = cache.k[:, :, 0], cache._pool.k_scale
    latents, existing = latents.unflatten(0, (len(pages), -1)), pages.clamp(0, len(pool) - 1)
    if not len(pool):
        latents.zero_()
    elif scale is None:
        torch.index_select(pool, 0, existing, out=latents)
    else:
        latents.copy_(pool.view(torch.uint8).index_select(0, existing).view(pool.dtype)).mul_(scale)
    latents.masked_fill_((pages != existing)[:, None, None], 0)


def _expand_in_turn(cache: Cache, pages: Tensor, ups: list[Weights], latents: Tensor, expanded: Cache) -> Iterator[int]:
    """Fills `expanded` from `pages` by each of `ups`, two of `[heads, rank, width]`, and yields its index."""
    count, (heads, rank, nope_dim) = len(pages) * cache.k.shape[1], ups[0][0].shape
    _gather(cache, pages, latents[:count])
    keys, values = (side.flatten(0, 1)[:count].transpose(0, 1) for side in (expanded.k, expanded.v))
    keys[..., nope_dim:] = latents[:count, rank:]
    source, targets = latents[:count, :rank].expand(heads, -1, -1), (keys[..., :nope_dim], values)
    for index, pair in enumerate(ups):
        for up, target in zip(pair, targets, strict=True):
            if source.is_cpu:  # where a batched product would copy the latents for each head
                for head in range(heads):
                    torch.mm(*in_whole_tiles(source[head], up[head]), out=target[head])
            else:
                torch.bmm(source, up, out=target)
        yield index
