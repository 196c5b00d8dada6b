"""The CPU's index builders. A call's fields, laid end to end, are a struct of csrc/indices/builders.h."""

import struct
from typing import Any

from torch import get_num_threads

from pagefold._backends.cpu import arguments, library
from pagefold._contract.index_calls import (
    BestEntries,
    Call,
    Launch,
    NewEntries,
    Pages,
    SeenEntries,
    Site,
    Slices,
    SlotRows,
    TokenFacts,
    WindowSlots,
    WorkspaceRows,
)

_FUNCTIONS = {
    Pages: "list_pages",
    WindowSlots: "list_window_slots",
    Slices: "copy_slices",
    TokenFacts: "describe_tokens",
    SlotRows: "list_slot_rows",
    WorkspaceRows: "list_workspace_rows",
    SeenEntries: "count_seen_entries",
    NewEntries: "list_new_entries",
    BestEntries: "pick_best_entries",
}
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
    function = getattr(core, _FUNCTIONS[type(call)])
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
