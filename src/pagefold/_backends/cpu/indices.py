"""The CPU's index builders. A call's fields, laid end to end, are a struct of csrc/indices/builders.h."""

import struct
from collections.abc import Sequence
from typing import Any

import torch

from pagefold._backends.cpu import arguments, library
from pagefold._backends.index_interface import (
    BestEntries,
    Call,
    Launch,
    NewEntries,
    Pages,
    SeenEntries,
    Segments,
    SlotRows,
    TokenFacts,
    WindowSlots,
    WorkspaceRows,
)

_FUNCTIONS = {
    Pages: "list_pages",
    WindowSlots: "list_window_slots",
    Segments: "copy_segments",
    TokenFacts: "describe_tokens",
    SlotRows: "list_slot_rows",
    WorkspaceRows: "list_workspace_rows",
    SeenEntries: "count_seen_entries",
    NewEntries: "list_new_entries",
    BestEntries: "pick_best_entries",
}
_pack_threads = struct.Struct("=2q").pack


def bind(call: Call, device: torch.device, names: Sequence[str]) -> Launch:
    parts: tuple[Any, ...] = call
    if isinstance(call, WindowSlots):
        parts = (*call[:-1], arguments.step(call.step, call.lens[3], call.page_size))
    fields: list[int] = []
    for part in parts:
        if type(part) is tuple:
            fields += part
        else:
            fields.append(part)
    core, block = library.load(), arguments.block(*fields)
    function = getattr(core, _FUNCTIONS[type(call)])

    def launch() -> None:
        if status := function(_pack_threads(core.parallel_for, torch.get_num_threads()) + block):
            try:
                core.raise_for(status)
            except ValueError as error:
                raise ValueError(str(error).format(*names)) from None

    return launch
