"""The Triton back end's index builders. They trust no value, and report each that the CPU's would refuse."""

from pagefold._backends.triton.indices import (
    best_entries,
    entries,
    lists,
    new_tokens,
    slices,
    token_facts,
    token_rows,
    window_slots,
)
from pagefold._contract.index_calls import BUILDERS, Call, Launch, Site

_MODULES = best_entries, entries, lists, new_tokens, slices, token_facts, token_rows, window_slots
_BINDERS = {kind: getattr(each, name) for kind, name in BUILDERS.items() for each in _MODULES if hasattr(each, name)}


def bind(call: Call, site: Site) -> Launch:
    return _BINDERS[type(call)](call, site)
