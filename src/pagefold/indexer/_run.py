"""From checked arguments to kernels: count what each token sees, then score and pick for a run of tokens at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.calls import EntryScores
from pagefold._contract.geometry import Pool
from pagefold._contract.index_calls import MAX_INDEX, NO_MATRIX, NO_VECTOR, BestEntries, Matrix, SeenEntries
from pagefold._contract.limits import MAX_LENGTH
from pagefold._contract.marks import Size, Written
from pagefold._core import validate
from pagefold._torch import operator
from pagefold.indices._arguments import FLOAT32, Arguments

# The scores that exist at once, unless one token has more. A GPU needs a few hundred rows to be busy.
_SCORES_AT_ONCE = {"cpu": 2**22, "cuda": 2**26}


class Queries(NamedTuple):
    """What every call that scores entries is given."""

    pool: Pool
    q: Tensor
    weights: Tensor
    query_offsets: Tensor
    seq_lens: Tensor
    table: Tensor
    ratio: Size
    fp8_arithmetic: bool


class TopKCall(NamedTuple):
    queries: Queries
    block_size: Size
    within: Tensor | None
    slots: Written[Tensor]
    lens: Written[Tensor]
    entries: Written[Tensor]
    blocks: Written[Tensor | None]


class ScoresCall(NamedTuple):
    queries: Queries
    scores: Written[Tensor]


class _Step:
    """Each token's request, and how many entries it sees. Making it checks the batch's values."""

    def __init__(
        self,
        query_offsets: Tensor,
        seq_lens: Tensor,
        table: Tensor,
        tokens: int,
        pages: int,
        page_size: int,
        ratio: int,
        most: int,
        pool: Pool | None = None,
        scores: Tensor | None = None,
    ) -> None:
        scale_name, scale = ("", None) if pool is None else ("kv_scale" if pool.latent else "k_scale", pool.k_scale)
        self.arguments = arguments = Arguments("the indexer", "the batch", seq_lens)
        self._seen = SeenEntries(
            arguments.vector("query_offsets", query_offsets),
            arguments.vector("seq_lens", seq_lens),
            arguments.matrix("page_table", table),
            arguments.optional(scale_name, scale, 0, FLOAT32),
            arguments.new_vector("requests", tokens),
            arguments.new_vector("counts", tokens),
            NO_MATRIX if scores is None else arguments.matrix("scores", scores, 0, FLOAT32),
            page_size=page_size,
            pages=min(pages, (MAX_INDEX + 1) // page_size),
            ratio=ratio,
            most=most,
        )
        self.requests, self.counts = arguments.run(self._seen).results.values()

    def matrix(self, value: Tensor | None, name: str = "") -> Matrix:
        return NO_MATRIX if value is None else self.arguments.matrix(name, value)

    def picking(
        self, out: Tensor, slots: Tensor | None = None, lens: Tensor | None = None, within: Tensor | None = None
    ) -> BestEntries:
        """The call that keeps every entry of every token, or all `within` its blocks."""
        seen = self._seen
        return BestEntries(
            scores=NO_MATRIX,
            spare=NO_MATRIX,
            requests=seen.out_requests,
            counts=seen.out_counts,
            within=self.matrix(within, "within"),
            table=NO_MATRIX if slots is None else seen.table,
            out=self.matrix(out),
            out_slots=self.matrix(slots),
            out_lens=NO_VECTOR if lens is None else self.arguments.vector("", lens),
            first_token=0,
            rows=out.shape[0],
            page_size=seen.page_size,
        )

    def pick(self, call: BestEntries) -> None:
        self.arguments.bind(call)()


def top_k(call: TopKCall) -> None:
    queries, block_size, within, slots, lens, entries, blocks = call
    pool, q, weights, query_offsets, seq_lens, table, ratio, fp8 = queries
    q = validate.with_unit_stride(q)
    _check_blocks(within)
    (tokens, unscored), (pages, page_size), device = slots.shape, pool.k.shape[:2], q.device
    columns = min(table.shape[1] * page_size, MAX_LENGTH // ratio)
    step = _Step(query_offsets, seq_lens, table, tokens, pages, page_size, ratio, MAX_LENGTH // ratio, pool)
    calls = [step.picking(entries, slots, lens, within)]
    if blocks is not None:
        calls.append(step.picking(blocks)._replace(whole_blocks=True))
        unscored = min(unscored, blocks.shape[1] * block_size)
    if within is not None:
        columns, unscored = within.shape[1] * block_size, 0

    width = -(-columns // 32) * 32
    rows = max(min(_SCORES_AT_ONCE[device.type] // max(width, 1), tokens), 1)
    score_bits, spare = (step.arguments.new_matrix("", rows, width) for _ in range(2))  # the CPU never touches `spare`
    scored = step.arguments.result(score_bits).view(torch.float32)
    for first in range(0, tokens, rows):
        count = min(rows, tokens - first)
        if columns > unscored:
            own: list[Any] = [q, weights, step.requests, step.counts, within]
            if count < tokens:
                own = [None if each is None else each[first : first + count] for each in own]
            target = scored if (count, columns) == (rows, width) else scored[:count, :columns]
            scoring = EntryScores(
                own[0], own[1], pool, table, own[2], own[3], target, unscored, own[4], block_size, fp8
            )
            dispatch.follow_up(scoring, device)
        for each in calls:
            step.pick(
                each._replace(scores=score_bits, spare=spare, first_token=first, rows=count, block_size=block_size)
            )


def scores(call: ScoresCall) -> None:
    (pool, q, weights, query_offsets, seq_lens, table, ratio, fp8), out = call
    q = validate.with_unit_stride(q)
    (tokens, width), (pages, page_size) = out.shape, pool.k.shape[:2]
    step = _Step(query_offsets, seq_lens, table, tokens, pages, page_size, ratio, width, pool, out)
    if out.numel():
        scoring = EntryScores(q, weights, pool, table, step.requests, step.counts, out, fp8_arithmetic=fp8)
        dispatch.follow_up(scoring, q.device)


top_k_operator, scores_operator = operator.define("index_top_k", top_k), operator.define("index_scores", scores)


def all_entries(
    query_offsets: Tensor,
    seq_lens: Tensor,
    table: Tensor,
    page_size: int,
    ratio: int,
    slots: Tensor,
    lens: Tensor,
    entries: Tensor,
) -> None:
    tokens, width = slots.shape
    step = _Step(query_offsets, seq_lens, table, tokens, MAX_INDEX, page_size, ratio, width)
    step.pick(step.picking(entries, slots, lens))


def _check_blocks(within: Tensor | None) -> None:
    """Where the host does not check values, the kernel that picks does."""
    if within is not None and dispatch.checks_values(within.device):
        for place in (within < -1).nonzero()[:1].tolist():
            raise ValueError(f"within{place} is {within[tuple(place)]}: name a block, or pass -1 to skip the column")
