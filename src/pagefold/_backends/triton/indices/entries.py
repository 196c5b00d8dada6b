"""Which compressed entries a step's tokens see, and which they complete.

A program takes a request, so that it knows whether all of it is good before it writes. One more takes the padding.
"""

import triton
import triton.language as tl

from pagefold._backends.triton.faults import is_bad_scale
from pagefold._backends.triton.indices.launcher import launcher
from pagefold._backends.triton.indices.tokens import BAD_BATCH, bad_pages, check_offsets, tokens_of
from pagefold._backends.triton.indices.views import (
    await_inputs,
    blame,
    is_fault,
    load,
    load_count,
    load_slice,
    no_fault,
    report,
    size_of,
    slots_of,
    store,
    unsigned,
)
from pagefold._contract import index_calls
from pagefold._contract.index_calls import Launch, NewEntries, SeenEntries, Site

_PAGES_AT_ONCE, _ROWS_AT_ONCE = tl.constexpr(2048), tl.constexpr(256)
_WARPS = 8
_BAD_REQUEST = tl.constexpr(index_calls.BAD_REQUEST)
_NAN = tl.constexpr(0x7FC00000)


def count_seen_entries(call: SeenEntries, site: Site) -> Launch:
    return _count_seen_entries.bind(call, site, (call.seq_lens[3] + 1, 1), _WARPS)


def list_new_entries(call: NewEntries, site: Site) -> Launch:
    return _list_new_entries.bind(call, site, (call.seq_lens[3] + 1, 1), _WARPS, call.page_size)


@triton.jit
def _lacks_page(
    table: tl.tuple, request: tl.tensor, first: tl.tensor, end: tl.tensor, page_size: tl.tensor, pages: tl.tensor
) -> tl.tensor:
    """Whether any of the keys `[first, end)` lies past the table's columns, or on none of `pages` pages."""
    begin, columns = first // page_size, tl.where(first < end, (end - 1) // page_size + 1, 0)
    lane, lacks = tl.arange(0, _PAGES_AT_ONCE), tl.zeros([_PAGES_AT_ONCE], tl.int1)
    for column in range(begin, tl.minimum(columns, size_of(table)), _PAGES_AT_ONCE):
        lacks |= unsigned(load_slice(table, request, tl.cast(column, tl.int32), columns - column, lane)) >= pages
    return (columns > size_of(table)) | (tl.max(lacks.to(tl.int32)) != 0)


@launcher(
    **BAD_BATCH,
    table=bad_pages("table"),
    scale="{scale}[{index}] is not finite and positive: pass such a scale",
    out_counts="width is less than the entries of request {index}: pass at least as many as any request has",
)
def _count_seen_entries(
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    table: tl.tuple,
    scale: tl.tuple,
    out_requests: tl.tuple,
    out_counts: tl.tuple,
    out_blocks: tl.tuple,
    out_scores: tl.tuple,
    page_size: tl.tensor,
    pages: tl.tensor,
    ratio: tl.tensor,
    most: tl.tensor,
    block_size: tl.tensor,
    word: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    request, requests, tokens = tl.program_id(0), size_of(seq_lens), size_of(out_counts)
    await_inputs(EARLY)
    begin, end = tokens_of(query_offsets, requests, request, tokens)
    real = (request < requests) & (begin < end)
    seq_len, fault = load_count(seq_lens, request, real, no_fault(request))
    fault = check_offsets(query_offsets, requests, request, 0, tokens, fault)
    if scale[1] != 0:
        for index in range(size_of(scale)):
            head = request * 0 + index
            bits = load(scale, None, head, 0, None)
            fault = blame(fault, scale, head, is_bad_scale(bits.to(tl.float32, bitcast=True)))
    entries = tl.where(real & ~is_fault(fault), seq_len // ratio, 0)
    fault = blame(fault, out_counts, request, entries > most)
    fault = blame(fault, table, request, _lacks_page(table, request, request * 0, entries, page_size, pages))

    good, lane = ~is_fault(fault), tl.arange(0, _ROWS_AT_ONCE)
    low, high = tl.minimum(begin, end), tl.maximum(begin, end)
    for first in range(low, high, _ROWS_AT_ONCE):
        token = first + lane
        seen = tl.where(real & good, tl.maximum(seq_len - end + token + 1, 0), 0)
        store(out_requests, None, token, lane * 0 + tl.where(real, request, 0), token < tl.where(good, high, 0))
        store(out_counts, None, token, seen // ratio, token < high)
        store(out_blocks, None, token, tl.cdiv(seen, block_size), token < high)
    if out_scores[1] != 0:
        for row in range(low, tl.where(good | (request == requests), low, high)):
            for column in range(0, size_of(out_scores), _ROWS_AT_ONCE):
                store(out_scores, row, column + lane, lane * 0 + _NAN, None)
    report(word, fault)


@launcher(
    **BAD_BATCH,
    first_key="{first_key}[{index}] is out of range: pass a position of the request, or 0 to hide no key",
    state_table=bad_pages("state_table"),
    entry_table=bad_pages("entry_table"),
)
def _list_new_entries(
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    first_key: tl.tuple,
    state_table: tl.tuple,
    entry_table: tl.tuple,
    out_requests: tl.tuple,
    out_positions: tl.tuple,
    out_slots: tl.tuple,
    tokens: tl.tensor,
    state_page_size: tl.tensor,
    state_pages: tl.tensor,
    ratio: tl.tensor,
    lead: tl.tensor,
    word: tl.tensor,
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    request, requests = tl.program_id(0), size_of(seq_lens)
    await_inputs(EARLY)
    begin, end = tokens_of(query_offsets, requests, request, tokens)
    replayed, fault = load_count(first_key, request, request < requests, no_fault(request))
    seq_len, fault = load_count(seq_lens, request, request < requests, fault)
    fault = check_offsets(query_offsets, requests, request, 0, tokens, fault)

    oldest = tl.maximum(seq_len - (end - begin), 0) // ratio  # the entry of the request's first row
    end_entry = tl.where(is_fault(fault), 0, seq_len // ratio)
    unhidden = tl.where(replayed > 0, (replayed - 1 + lead) // ratio, -1).to(tl.int64) + 1
    first_entry = tl.minimum(tl.maximum(oldest, unhidden), end_entry).to(tl.int32)
    first_token = tl.where(first_entry < end_entry, tl.maximum(first_entry * ratio - lead, 0), end_entry * ratio)
    lacks_state = _lacks_page(state_table, request, first_token, end_entry * ratio, state_page_size, state_pages)
    entry_pages: tl.constexpr = min(2**31 // PAGE_SIZE, 2**31 - 1)
    lacks_entry = _lacks_page(entry_table, request, first_entry, end_entry, PAGE_SIZE, entry_pages)
    fault = blame(blame(fault, entry_table, request, lacks_entry), state_table, request, lacks_state)

    first_row, end_row = begin // ratio + request, end // ratio + request + 1
    low, high = tl.minimum(first_row, end_row), tl.maximum(first_row, end_row)
    for first in range(low, high, _ROWS_AT_ONCE):
        row = first + tl.arange(0, _ROWS_AT_ONCE)
        entry = oldest + row - first_row
        real = (first_entry <= entry) & (entry < end_entry)
        slot = slots_of(entry_table, request, tl.where(real, entry, -1), PAGE_SIZE, PAGE_SIZE)
        owner = tl.where(is_fault(fault), _BAD_REQUEST, tl.where(real, request, -1))
        store(out_requests, None, row, owner, row < high)
        store(out_positions, None, row, tl.where(real, entry * ratio, 0), row < high)
        store(out_slots, None, row, slot, row < high)
    report(word, fault)
