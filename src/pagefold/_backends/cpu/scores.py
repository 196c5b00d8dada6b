"""The CPU's indexer: the argument struct `EntryScores` of csrc/arguments.h."""

from pagefold._backends.cpu import chosen_isa, library
from pagefold._backends.cpu.arguments import DTYPES, address, bind_pool, optional_view, pack, view
from pagefold._contract.calls import INDEX_SCORES, EntryScores


def run(call: EntryScores) -> None:
    core, q, weights = library.load(), call.q, None if call.weights is None else call.weights.float()
    fields = pack(
        *(chosen_isa(core), *core.threads(), *bind_pool(call.pool)(call.pool)),
        *(DTYPES[q.dtype], *q.shape[:2], *view(q)),
        *(*optional_view(weights, 2), *view(call.page_table), *optional_view(call.within, 2), *view(call.scores)),
        *(address(call.requests), address(call.counts), call.scores.shape[1], call.block_size, call.unscored),
        *(call.groups, INDEX_SCORES.index(call.score)),
    )
    core.raise_for(core.score_entries(fields))
