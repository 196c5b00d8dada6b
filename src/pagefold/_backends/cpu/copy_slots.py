"""`copy_slots` on the CPU: the argument structs `Copy` and `SlotBytes` of csrc/arguments.h."""

from pagefold._backends.cpu import arguments, library
from pagefold._backends.cpu.arguments import pack
from pagefold._contract.calls import CopyCall, Launch
from pagefold._contract.slot_bytes import common_slots, parts_of


def bind(like: CopyCall) -> Launch[CopyCall]:
    core, parts, capacity = library.load(), parts_of(like.stored, like.codings), common_slots(like.stored)

    def launch(call: CopyCall) -> None:
        fields = [each for place, offset, rows in parts for each in (call.stored[place].data_ptr() + offset, *rows)]
        copy = pack(*core.threads(), *arguments.pairs(call.source, call.target, capacity), len(parts))
        core.raise_for(core.copy_slots(copy, pack(*fields)))

    return launch
