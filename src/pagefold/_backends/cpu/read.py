"""`read` on the CPU: the argument struct `Read` of csrc/arguments.h."""

from pagefold._backends.cpu import arguments, chosen_isa, library
from pagefold._backends.cpu.arguments import DTYPES, optional_view, pack, view
from pagefold._backends.cpu.checks import check_scales
from pagefold._contract.calls import Launch, ReadCall


def bind(like: ReadCall) -> Launch[ReadCall]:
    core, pool_fields = library.load(), arguments.bind_pool(like.pool)

    def launch(call: ReadCall) -> None:
        pool, slots, k, v = call
        check_scales(pool)
        work, results = (chosen_isa(core), *core.threads()), (DTYPES[k.dtype], *view(k), *optional_view(v, 3))
        core.raise_for(core.read(pack(*work, *pool_fields(pool), *arguments.slots(slots), *results)))

    return launch
