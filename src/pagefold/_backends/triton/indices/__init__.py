"""The Triton back end's index builders. They trust no value: a bad read gives -1, and a bad write is dropped."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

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
from pagefold._backends.triton.indices import best_entries, entries, lists, token_facts, token_rows, window_slots

_BUILDERS: dict[type, Callable[[Any, torch.device], Launch]] = {
    Pages: lists.list_pages,
    Segments: lists.copy_segments,
    WindowSlots: window_slots.list_window_slots,
    TokenFacts: token_facts.describe_tokens,
    SlotRows: token_rows.list_slot_rows,
    WorkspaceRows: token_rows.list_workspace_rows,
    SeenEntries: entries.count_seen_entries,
    NewEntries: entries.list_new_entries,
    BestEntries: best_entries.pick_best_entries,
}


def bind(call: Call, device: torch.device, names: Sequence[str]) -> Launch:
    return _BUILDERS[type(call)](call, device)
