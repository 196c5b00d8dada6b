"""The Triton back end's index builders. They trust no value, and report each that the CPU's would refuse."""

from collections.abc import Callable
from typing import Any

from pagefold._backends.triton.indices import (
    best_entries,
    entries,
    lists,
    slices,
    token_facts,
    token_rows,
    window_slots,
)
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

_BUILDERS: dict[type, Callable[[Any, Site], Launch]] = {
    Pages: lists.list_pages,
    Slices: slices.copy_slices,
    WindowSlots: window_slots.list_window_slots,
    TokenFacts: token_facts.describe_tokens,
    SlotRows: token_rows.list_slot_rows,
    WorkspaceRows: token_rows.list_workspace_rows,
    SeenEntries: entries.count_seen_entries,
    NewEntries: entries.list_new_entries,
    BestEntries: best_entries.pick_best_entries,
}


def bind(call: Call, site: Site) -> Launch:
    return _BUILDERS[type(call)](call, site)
