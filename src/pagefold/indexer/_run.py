"""From checked arguments to kernels: count what each token sees, then score and pick for a run of tokens at a time."""

import torch
from torch import Tensor

from pagefold._backends import dispatch, index_dispatch
from pagefold._backends.entry_dispatch import kernels_for
from pagefold._backends.entry_interface import EntryScores
from pagefold._backends.index_interface import MAX_INDEX, NO_MATRIX, NO_VECTOR, BestEntries, Matrix, SeenEntries
from pagefold._backends.interface import MAX_LENGTH, Pool
from pagefold._entries import cache_operator
from pagefold.indices._arguments import Arguments

# The scores that exist at once, unless one token has more. A GPU needs a few hundred rows to be busy.
_SCORES_AT_ONCE = {"cpu": 2**22, "cuda": 2**25}
_STEP = "Tensor q, Tensor weights, Tensor query_offsets, Tensor seq_lens, Tensor table, SymInt ratio"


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
    ) -> None:
        self.arguments = arguments = Arguments("the indexer", "the batch", seq_lens)
        self._seen = SeenEntries(
            arguments.vector("query_offsets", query_offsets),
            arguments.vector("seq_lens", seq_lens),
            arguments.matrix("page_table", table),
            arguments.new_vector("requests", tokens),
            arguments.new_vector("counts", tokens),
            page_size=page_size,
            pages=pages,
            ratio=ratio,
            most=most,
        )
        self.requests, self.counts = arguments.run(self._seen).results.values()

    def matrix(self, value: Tensor | None) -> Matrix:
        return NO_MATRIX if value is None else self.arguments.matrix("", value)

    def picking(self, out: Tensor, slots: Tensor | None = None, lens: Tensor | None = None) -> BestEntries:
        """The call that keeps every entry of every token."""
        seen = self._seen
        return BestEntries(
            scores=NO_MATRIX,
            spare=NO_MATRIX,
            requests=seen.out_requests,
            counts=seen.out_counts,
            within=NO_MATRIX,
            table=NO_MATRIX if slots is None else seen.table,
            out=self.matrix(out),
            out_slots=self.matrix(slots),
            out_lens=NO_VECTOR if lens is None else self.arguments.vector("", lens),
            first_token=0,
            rows=out.shape[0],
            page_size=seen.page_size,
        )

    def pick(self, call: BestEntries) -> None:
        index_dispatch.bind(call, self.arguments.device, ())()


@cache_operator(
    "index_top_k",
    f"{_STEP}, SymInt block_size, Tensor? within, "
    "Tensor(a!) slots, Tensor(b!) lens, Tensor(c!) entries, Tensor(d!)? blocks",
)
def top_k(
    pool: Pool,
    q: Tensor,
    weights: Tensor,
    query_offsets: Tensor,
    seq_lens: Tensor,
    table: Tensor,
    ratio: int,
    block_size: int,
    within: Tensor | None,
    slots: Tensor,
    lens: Tensor,
    entries: Tensor,
    blocks: Tensor | None,
) -> None:
    _check_scale(pool)
    _check_blocks(within)
    (tokens, unscored), (pages, page_size), device = slots.shape, pool.k.shape[:2], q.device
    columns = min(table.shape[1] * page_size, MAX_LENGTH // ratio)
    step = _Step(query_offsets, seq_lens, table, tokens, pages, page_size, ratio, MAX_LENGTH // ratio)
    calls = [step.picking(entries, slots, lens)._replace(within=step.matrix(within))]
    if blocks is not None:
        calls.append(step.picking(blocks)._replace(whole_blocks=True))
        unscored = min(unscored, blocks.shape[1] * block_size)
    if within is not None:
        columns, unscored = within.shape[1] * block_size, 0

    width = -(-columns // 32) * 32
    rows = max(min(_SCORES_AT_ONCE[device.type] // max(width, 1), tokens), 1)
    work = torch.empty((2, rows, width), dtype=torch.int32, device=device)  # the CPU never touches the second half
    scored = work[0, :, :columns].view(torch.float32)
    score_bits, spare = step.matrix(work[0]), step.matrix(work[1])
    for first in range(0, tokens, rows):
        run, count = slice(first, first + rows), min(rows, tokens - first)
        if columns > unscored:
            own = (step.requests[run], step.counts[run], scored[:count], unscored)
            limits = (None if within is None else within[run], block_size)
            kernels_for(device).score_entries(EntryScores(q[run], weights[run], pool, table, *own, *limits))
        for call in calls:
            step.pick(
                call._replace(scores=score_bits, spare=spare, first_token=first, rows=count, block_size=block_size)
            )


@cache_operator("index_scores", f"{_STEP}, Tensor(a!) out")
def scores(
    pool: Pool,
    q: Tensor,
    weights: Tensor,
    query_offsets: Tensor,
    seq_lens: Tensor,
    table: Tensor,
    ratio: int,
    out: Tensor,
) -> None:
    _check_scale(pool)
    (tokens, width), (pages, page_size) = out.shape, pool.k.shape[:2]
    step = _Step(query_offsets, seq_lens, table, tokens, pages, page_size, ratio, width)
    if out.numel():
        kernels_for(q.device).score_entries(EntryScores(q, weights, pool, table, step.requests, step.counts, out))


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


def _check_scale(pool: Pool) -> None:
    if pool.k_scale is not None and dispatch.checks_values(pool.k.device):
        dispatch.check_scales(pool)


def _check_blocks(within: Tensor | None) -> None:
    if within is not None and dispatch.checks_values(within.device):
        for place in (within < -1).nonzero()[:1].tolist():
            raise ValueError(f"within{place} is {within[tuple(place)]}: name a block, or pass -1 to skip the column")
