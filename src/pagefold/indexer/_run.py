"""From checked arguments to kernels: count what each token sees, then score and pick for a run of tokens at a time."""

from collections.abc import Callable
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
_Scoring = Callable[[int, Tensor], EntryScores]  # the call that fills these rows, from that token on


class Queries(NamedTuple):
    """What every call that scores entries is given."""

    pool: Pool
    q: Tensor
    weights: Tensor | None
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


class TopBlocksCall(NamedTuple):
    queries: Queries
    score: str
    block_size: Size
    first_blocks: Size
    last_blocks: Size
    ids: Written[Tensor]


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
        block_size: int = 0,
    ) -> None:
        """With `block_size`, the candidates are not the seen entries but the blocks up to each token's own."""
        scale_name, scale = ("", None) if pool is None else ("kv_scale" if pool.latent else "k_scale", pool.k_scale)
        self.arguments = arguments = Arguments("the indexer", "the batch", seq_lens)
        self._seen = SeenEntries(
            arguments.vector("query_offsets", query_offsets),
            arguments.vector("seq_lens", seq_lens),
            arguments.matrix("page_table", table),
            arguments.optional(scale_name, scale, 0, FLOAT32),
            arguments.new_vector("requests", tokens),
            arguments.new_vector("counts", tokens),
            arguments.new_vector("blocks", tokens) if block_size else NO_VECTOR,
            NO_MATRIX if scores is None else arguments.matrix("scores", scores, 0, FLOAT32),
            page_size=page_size,
            pages=min(pages, (MAX_INDEX + 1) // page_size),
            ratio=ratio,
            most=most,
            block_size=block_size or 1,
        )
        self.requests, self.counts, *_ = arguments.run(self._seen).results.values()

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
            counts=seen.out_blocks if seen.out_blocks[1] else seen.out_counts,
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
    _check_blocks(within)
    step, columns = _step_of(queries, MAX_LENGTH // queries.ratio), _most_entries(queries)
    calls, unscored = [step.picking(entries, slots, lens, within)._replace(block_size=block_size)], slots.shape[1]
    if blocks is not None:
        calls.append(step.picking(blocks)._replace(block_size=block_size, whole_blocks=True, last=1))
        unscored = min(unscored, blocks.shape[1] * block_size)
    if within is not None:
        columns, unscored = within.shape[1] * block_size, 0
    scoring = _scoring(queries, step, unscored=unscored, within=within, block_size=block_size)
    _score_and_pick(step, scoring if columns > unscored else None, columns, calls)


def top_blocks(call: TopBlocksCall) -> None:
    queries, score, block_size, first, last, ids = call
    (_, groups, k), entries = ids.shape, _most_entries(queries)
    if score == "max":
        columns, unscored = -(-entries // block_size), min(k * block_size, MAX_LENGTH)
    else:  # a token's own block may have no entry yet
        columns, unscored = entries + min(last, 1), k - min(last, 1)
    step = _step_of(queries, MAX_LENGTH // queries.ratio, block_size=block_size if score == "max" or last else 0)
    picking = step.picking(ids.flatten(0, 1))._replace(groups=groups, first=first, last=last)
    pooled = block_size if score == "max" else 1
    scoring = _scoring(queries, step, unscored=unscored, block_size=pooled, score=score, groups=groups)
    _score_and_pick(step, scoring if columns > k else None, columns, [picking])


def scores(call: ScoresCall) -> None:
    queries, out = call
    step = _step_of(queries, out.shape[1], out)
    if out.numel():
        dispatch.follow_up(_scoring(queries, step)(0, out), out.device)


top_k_operator, scores_operator = operator.define("index_top_k", top_k), operator.define("index_scores", scores)
top_blocks_operator = operator.define("index_top_blocks", top_blocks)


def _most_entries(queries: Queries) -> int:
    return min(queries.table.shape[1] * queries.pool.k.shape[1], MAX_LENGTH // queries.ratio)


def _step_of(queries: Queries, most: int, scores: Tensor | None = None, block_size: int = 0) -> _Step:
    pool, q, _, query_offsets, seq_lens, table, ratio, _ = queries
    pages, page_size = pool.k.shape[:2]
    return _Step(query_offsets, seq_lens, table, q.shape[0], pages, page_size, ratio, most, pool, scores, block_size)


def _scoring(queries: Queries, step: _Step, within: Tensor | None = None, groups: int = 1, **options: Any) -> _Scoring:
    pool, q, weights, query_offsets, _, table, _, fp8 = queries
    by_token: list[Any] = [validate.with_unit_stride(q), weights, step.requests, step.counts, within]

    def call(first: int, out: Tensor) -> EntryScores:
        own, count = by_token, out.shape[0] // groups
        if count < q.shape[0]:
            own = [None if each is None else each[first : first + count] for each in own]
        return EntryScores(pool, table, query_offsets, q.shape[0], first, out, fp8, groups, *own, **options)

    return call


def _score_and_pick(step: _Step, scoring: _Scoring | None, columns: int, calls: list[BestEntries]) -> None:
    """For as many tokens at a time as `_SCORES_AT_ONCE` allows. `scoring` is None if every candidate is kept."""
    tokens, groups, device = step.counts.shape[0], calls[0].groups, step.counts.device
    width = -(-columns // 32) * 32
    most = max(min(_SCORES_AT_ONCE[device.type] // max(groups * width, 1), tokens), 1)
    # The CPU never touches `spare`.
    score_bits, spare = (step.arguments.new_matrix("", most * groups, width) for _ in range(2))
    scored = step.arguments.result(score_bits).view(torch.float32)
    for first in range(0, tokens, most):
        rows = min(most, tokens - first) * groups
        if scoring is not None:
            target = scored if (rows, columns) == scored.shape else scored[:rows, :columns]
            dispatch.follow_up(scoring(first, target), device)
        for each in calls:
            step.pick(each._replace(scores=score_bits, spare=spare, first_token=first, rows=rows))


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
