"""The CPU's index builders. A call's fields, laid end to end, are a struct of csrc/indices/builders.h."""

import struct
from typing import Any

from torch import get_num_threads

from pagefold._backends.cpu import arguments, library
from pagefold._contract.index_calls import BUILDERS, Call, Launch, Site, WindowSlots

_pack_threads = struct.Struct("=2q").pack


def bind(call: Call, site: Site) -> Launch:
    members: tuple[Any, ...] = call
    if isinstance(call, WindowSlots):
        members = (*call[:-1], arguments.step(call.step, call.lens[3], call.page_size))
    fields: list[int] = []
    for member in members:
        if type(member) is tuple:
            fields += member
        else:
            fields.append(member)
    core, packed = library.load(), arguments.pack(*fields)
    function = getattr(core, BUILDERS[type(call)])
    last = (0, 0, b"")  # the threads that it last ran on, and its whole struct then

    def launch() -> None:
        nonlocal last
        pool, threads, given = last
        if threads != get_num_threads() or pool != core.parallel_for:
            pool, threads = core.parallel_for, get_num_threads()
            last = pool, threads, (given := _pack_threads(pool, threads) + packed)
        if status := function(given):
            try:
                core.raise_for(status)
            except ValueError as error:
                raise ValueError(str(error).format(*site[1])) from None

    return launch
