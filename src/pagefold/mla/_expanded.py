"""The expanded form: latents become each head's keys and values, a chunk of pages and some heads at a time.

Consecutive pieces that fit the workspace together are one chunk. A longer piece's pages are dealt across several
chunks, as if each were a rank, so that every chunk is a `Batch` with a shard and needs no mask of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._core.attention import attention as attend_pages
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.mask import Mask
from pagefold._core.parts import RunningMerge, merge_into
from pagefold._core.plan import Plan as KernelPlan
from pagefold._core.plan import plan as plan_kernel
from pagefold.mla._layer import Layer, Weights
from pagefold.mla._operands import in_whole_tiles
from pagefold.mla._pieces import Cutter, Piece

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
    """Consecutive pieces, each a request of its chunks. Tokens between them are requests without keys."""

    tokens: slice
    chunks: list[_Chunk]
    plan: KernelPlan | None = None  # of a single chunk. Those of several would take memory for tokens times chunks


class Expansion:
    """The expanded requests of a step. No call changes it, and it holds none of the batch's tensors.

    `sound` says which requests have only good values, or is None if all have. The others get no keys.
    """

    def __init__(
        self,
        layer: Layer,
        batch: Batch,
        mask: Mask,
        workspace: Workspace,
        cutter: Cutter,
        pieces: list[Piece],
        sound: Tensor | None,
    ) -> None:
        self._layer, self._mask = layer, mask
        self._workspace = workspace._replace(pages=min(workspace.pages, sum(piece.pages for piece in pieces)))
        runs = [_run_of(batch, sound, cutter, each, workspace, layer) for each in _pack(pieces, workspace.pages)]
        self._runs = [run if run.chunks[1:] else run._replace(plan=self._plan(run, run.chunks[0])) for run in runs]

    def tensors(self) -> Iterator[Tensor]:
        """All that calls read, but for the kernels' plans."""
        for run in self._runs:
            for pages, batch in run.chunks:
                yield from (pages, *(each for each in vars(batch).values() if isinstance(each, Tensor)))

    def explain(self) -> str:
        (page_size, pages, heads), first = self._workspace, self._runs[0]
        size = self._layer.workspace_bytes(pages * page_size, heads)
        chunks = sum(len(run.chunks) for run in self._runs)
        kernel = (first.plan or self._plan(first, first.chunks[0])).explain().partition("\n")[0]
        return f"{chunks} x up to {pages * page_size} keys, {heads} heads at a time, in {size} bytes; {kernel}"

    def attend(self, q: Tensor, cache: Cache, weights: Weights, scale: float, out: Tensor, lse: Tensor) -> None:
        """Writes the rows of `out` and `lse` from each run's first token to its last."""
        layer, (page_size, pages, heads) = self._layer, self._workspace
        latents, expanded = q.new_empty((pages * page_size, layer.latent_dim)), self._new_cache(q)
        ups = list(zip(*(up.mT.split(heads) for up in weights), strict=True))
        for run in self._runs:
            tokens, chunks, _ = run
            queries, outs, lses = (each[tokens].split(heads, 1) for each in (q, out, lse))
            sums = [RunningMerge(torch.empty_like(each, dtype=torch.float32)) for each in outs if len(chunks) > 1]
            for chunk in chunks:
                plan = run.plan or self._plan(run, chunk, expanded)
                for group in _expand_in_turn(cache, chunk.pages, ups, latents, expanded):
                    direct = None if sums else outs[group]
                    part = attend_pages(queries[group], expanded, plan, scale=scale, out=direct, return_lse=True)
                    if chunk is not chunks[-1]:
                        sums[group].add([part])
                    else:
                        lses[group].copy_((merge_into(outs[group], [*sums[group].parts(), part]) if sums else part)[1])

    def _plan(self, run: _Run, chunk: _Chunk, expanded: Cache | None = None) -> KernelPlan:
        layer, tokens = self._layer, run.tokens.stop - run.tokens.start
        q = torch.empty((tokens, self._workspace.heads, layer.key_dim), dtype=layer.q_dtype, device="meta")
        return plan_kernel(q, expanded or self._new_cache(q), chunk.batch, self._mask, max_query_len=tokens)

    def _new_cache(self, like: Tensor) -> Cache:
        """Head by head, so that each head's product fills consecutive rows."""
        page_size, pages, heads = self._workspace
        widths = self._layer.key_dim, self._layer.v_dim
        return Cache(*(like.new_empty((heads, pages, page_size, width)).permute(1, 2, 0, 3) for width in widths))


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the device."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


def _pack(pieces: list[Piece], room: int) -> Iterator[list[Piece]]:
    """Runs of pieces that fit `room` together and share no token, or that are one piece."""
    run: list[Piece] = []
    held = 0
    for piece in pieces:
        if run and (held + piece.pages > room or piece.start < run[-1].stop):
            yield run
            run, held = [], 0
        if run and run[-1].stop < piece.start:
            run.append(piece._replace(start=run[-1].stop, stop=piece.start, pages=0))
        run.append(piece)
        held += piece.pages
    yield run


def _run_of(
    batch: Batch, sound: Tensor | None, cutter: Cutter, pieces: list[Piece], workspace: Workspace, layer: Layer
) -> _Run:
    assert batch.page_table is not None
    table, (rank, world), device = batch.page_table, batch.shard or (0, 1), batch.seq_lens.device
    requests, *_, counts = torch.tensor(pieces, device="cpu").T
    whole, gaps = _as_requests(batch, sound, cutter, pieces)
    ways, joined = -(-int(counts.sum()) // workspace.pages), workspace.page_size // layer.page_size
    skipped, chunks = gaps // (layer.page_size * world), []  # columns of the table
    for way in range(ways):
        held = torch.arange(way, int(counts.max()), ways, device="cpu") < counts[:, None]  # [pieces, their pages]
        places = torch.where(held, held.flatten().cumsum(0).view_as(held) - 1, -1)
        piece, page = held.nonzero().repeat_interleave(joined, 0).T
        page = way + page * ways
        column = page * joined + torch.arange(len(page), device="cpu") % joined
        past_sinks = page >= cutter.sinks // cutter.round
        request, piece, column, past_sinks = upload(torch.stack([requests[piece], piece, column, past_sinks]), device)
        pages = table[request, (column + skipped[piece] * past_sinks).clamp(max=table.shape[1] - 1)]
        shard = rank + world * way, world * ways
        chunks.append(_Chunk(pages, replace(whole, page_table=upload(places.int(), device), shard=shard)))
    return _Run(slice(pieces[0].start, pieces[-1].stop), chunks)


def _as_requests(batch: Batch, sound: Tensor | None, cutter: Cutter, pieces: list[Piece]) -> tuple[Batch, Tensor]:
    """The pieces of a run as a batch without a table, with their gaps closed, and how many keys each gap held."""
    first, device = pieces[0].start, batch.seq_lens.device
    facts = [(each.request, each.later, each.stop - each.start + each.back, each.pages > 0) for each in pieces]
    request, later, unbroken, has_keys = upload(torch.tensor(facts, device="cpu"), device).T
    if sound is not None:
        has_keys = has_keys * sound[request]
    lengths = ((batch.seq_lens[request] - later) * has_keys).clamp(min=0)
    gaps, spans, first_key = cutter.gaps(lengths - unbroken), batch.spans, batch.first_key
    if spans is not None:
        spans = (spans[request].clamp(min=0) - gaps[:, None, None]).clamp(min=0) * has_keys[:, None, None]
    if first_key is not None:
        first_key = first_key[request].clamp(min=0)
        first_key = (first_key - gaps).clamp(min=cutter.sinks).minimum(first_key)
    offsets = upload(torch.tensor([0, *(each.stop - first for each in pieces)], device="cpu"), device)
    # Beside `tree_offsets`, only requests that are too long for a tree are expanded.
    tree = None if batch.tree is None or batch.tree_offsets is not None else batch.tree[first : pieces[-1].stop].clone()
    causal = None if batch.causal is None else batch.causal[request]
    sinks = None if batch.sink_tokens is None else batch.sink_tokens[request].clamp(min=0)
    lengths = lengths - gaps
    return Batch(offsets, lengths, spans=spans, first_key=first_key, tree=tree, causal=causal, sink_tokens=sinks), gaps


def _gather(cache: Cache, pages: Tensor, latents: Tensor) -> None:
    """The values of `pages` as `latents [keys, dim]`. A page that does not exist is unseen, or its request refused."""
    pool, scale = cache.k[:, :, 0], cache._pool.k_scale
    latents, existing = latents.unflatten(0, (len(pages), -1)), pages.clamp(0, len(pool) - 1)
    if not len(pool):
        latents.zero_()
    elif scale is None:
        torch.index_select(pool, 0, existing, out=latents)
    else:
        latents.copy_(pool.view(torch.uint8).index_select(0, existing).view(pool.dtype)).mul_(scale)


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
