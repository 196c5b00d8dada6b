"""Sparse attention on the CPU: the argument structs `SparseAttention` and `Selection` of csrc/arguments.h."""

from pagefold._backends.cpu import arguments, chosen_isa, library
from pagefold._backends.cpu.arguments import DTYPES, address, bind_pool, pack, real, view
from pagefold._backends.cpu.checks import check_scales
from pagefold._contract import settings
from pagefold._contract.calls import Launch, SparseCall


def bind(like: SparseCall) -> Launch[SparseCall]:
    core, pools = library.load(), [bind_pool(source.pool) for source in like.sources]
    sizes = (1 if like.invariant else settings.forced_splits or 0, DTYPES[like.q.dtype], *like.q.shape[:2], len(pools))
    tokens, scale = len(like.q), real(like.scale)

    def launch(call: SparseCall) -> None:
        work, selections = (chosen_isa(core), *core.threads()), []
        for fields, source in zip(pools, call.sources, strict=True):
            check_scales(source.pool)
            selections.append(pack(*fields(source.pool), *arguments.selected_keys(source, tokens)))
        places = *view(call.q), *view(call.out), address(call.lse), address(call.max_logits), address(call.sink_logits)
        core.raise_for(core.attend_sparse(pack(*work, *sizes, *places, scale), b"".join(selections)))

    return launch
