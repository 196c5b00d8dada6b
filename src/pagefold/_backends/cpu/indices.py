"""The CPU's index builders. A call's fields, laid end to end, are a struct of csrc/indices/builders.h."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from pagefold._backends.cpu import arguments, library
from pagefold._backends.index_interface import Call, Pages, Segments, SlotRows, TokenFacts, WindowSlots, WorkspaceRows

_FUNCTIONS = {
    Pages: "list_pages",
    WindowSlots: "list_window_slots",
    Segments: "copy_segments",
    TokenFacts: "describe_tokens",
    SlotRows: "list_slot_rows",
    WorkspaceRows: "list_workspace_rows",
}


def run(call: Call, device: torch.device) -> None:
    core = library.load()
    parts: tuple[Any, ...] = call
    if isinstance(call, WindowSlots):
        parts = (*call[:-1], arguments.step(call.step, call.lens[3], call.page_size))
    fields = [*core.threads()]
    for part in parts:
        if type(part) is tuple:
            fields += part
        else:
            fields.append(part)
    if status := getattr(core, _FUNCTIONS[type(call)])(_packer(len(fields))(*fields)):
        core.raise_for(status)


@functools.cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"={count}q").pack
