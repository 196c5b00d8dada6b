"""`key_mass` on the CPU: the argument struct `KeyMass` of csrc/arguments.h."""

from pagefold._backends.cpu import arguments, library
from pagefold._backends.cpu.checks import check_scales
from pagefold._contract.calls import Launch, MassCall


def bind(like: MassCall) -> Launch[MassCall]:
    core, (requests, _, width) = library.load(), like.mass.shape

    def launch(call: MassCall) -> None:
        check_scales(call.pool)
        attention = arguments.attention(call, core.threads(), None)
        core.raise_for(core.key_mass(arguments.pack(*attention, requests, width, *arguments.view(call.mass))))

    return launch
