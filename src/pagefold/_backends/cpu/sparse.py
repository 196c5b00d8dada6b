"""Sparse attention on the CPU: the argument blocks `SparseAttention` and `Selection` of csrc/arguments.h."""

import struct
from collections.abc import Sequence

from torch import Tensor

from pagefold._backends import cpu, settings
from pagefold._backends.cpu import arguments, library
from pagefold._backends.cpu.arguments import DTYPES, Fields, address, block, optional_view, view
from pagefold._backends.interface import Results, Source, SparseLaunch

_CALL = struct.Struct("=21qd")
_NO_READS, _NO_SLOTS = (0,) * 7, (0,) * 9


def bind(q: Tensor, sources: Sequence[Source], scale: float, results: Results) -> SparseLaunch:
    core, pools = library.load(), [arguments.bind_pool(source.pool) for source in sources]
    sizes = DTYPES[q.dtype], *q.shape[:2], len(sources)

    def launch(q: Tensor, sources: Sequence[Source], sink_logits: Tensor | None, results: Results) -> None:
        work = cpu.chosen_isa(core), *core.threads(), settings.forced_splits or 0
        places = *view(q), *view(results.out), address(results.lse), address(results.tops), address(sink_logits)
        blocks = [block(*pool(each.pool), *_keys(each, len(q))) for pool, each in zip(pools, sources, strict=True)]
        core.raise_for(core.attend_sparse(_CALL.pack(*work, *sizes, *places, scale), b"".join(blocks)))

    return launch


def check_slots(source: Source, index: int, tokens: int) -> None:
    """The checks of one selection's slots and lengths alone, for other back ends. These two are on the host."""
    core, pool = library.load(), arguments.bind_pool(source.pool)(source.pool)
    core.raise_for(core.check_source(block(*pool, *_keys(source, tokens)), block(index, tokens)))


def _keys(source: Source, tokens: int) -> Fields:
    keys = source.keys
    if isinstance(keys, Tensor):
        return 0, *_NO_READS, keys.shape[1], *view(keys), *optional_view(source.lens, 1), source.lenient
    return 1, *arguments.reads(keys.rows, keys.page_table, tokens), *_NO_SLOTS
