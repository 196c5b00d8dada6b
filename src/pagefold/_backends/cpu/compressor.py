"""The CPU's compressor: the argument struct `Compression` of csrc/arguments.h."""

from pagefold._backends.cpu import chosen_isa, library
from pagefold._backends.cpu.arguments import address, bind_pool, pack, view
from pagefold._contract.calls import Compression


def run(call: Compression) -> None:
    core = library.load()
    fields = pack(
        *(chosen_isa(core), *core.threads(), *bind_pool(call.state)(call.state)),
        *(call.out.shape[0], call.ratio, *view(call.page_table)),
        *map(address, (call.requests, call.positions, call.bias, call.out)),
    )
    core.raise_for(core.compress(fields))
