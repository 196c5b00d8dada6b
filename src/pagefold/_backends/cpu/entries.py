"""The CPU's kernels for compressed entries. Fields follow the structs of the same names in csrc/arguments.h."""

from pagefold._backends.cpu import chosen_isa, library
from pagefold._backends.cpu.arguments import DTYPES, address, bind_pool, block, optional_view, view
from pagefold._backends.entry_interface import Compression, EntryScores


def score_entries(call: EntryScores) -> None:
    core, q, weights = library.load(), call.q, call.weights.float()
    fields = block(
        *(chosen_isa(core), *core.threads(), *bind_pool(call.pool)(call.pool)),
        *(DTYPES[q.dtype], *q.shape[:2], *view(q)),
        *(*view(weights), *view(call.page_table), *optional_view(call.within, 2), *view(call.scores)),
        *(address(call.requests), address(call.counts), call.scores.shape[1], call.block_size, call.unscored),
    )
    core.raise_for(core.score_entries(fields))


def compress(call: Compression) -> None:
    core = library.load()
    fields = block(
        *(chosen_isa(core), *core.threads(), *bind_pool(call.state)(call.state)),
        *(call.out.shape[0], call.ratio, *view(call.page_table)),
        *map(address, (call.requests, call.positions, call.bias, call.out)),
    )
    core.raise_for(core.compress(fields))
