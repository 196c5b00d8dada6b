"""Which compressed entries a step's tokens see, and which they complete."""

import torch
import triton
import triton.language as tl

from pagefold._backends.index_interface import Launch, NewEntries, SeenEntries
from pagefold._backends.triton.indices.launcher import Launcher
from pagefold._backends.triton.indices.token_facts import locate
from pagefold._backends.triton.indices.views import await_inputs, load_count, size_of, slots_of, store

_BLOCK = 128


def count_seen_entries(call: SeenEntries, device: torch.device) -> Launch:
    call = call._replace(most=min(call.most, call.table[3] * call.page_size))
    return _count_seen_entries.bind(call, device, (triton.cdiv(call.out_counts[3], _BLOCK), 1), 4, _BLOCK)


def list_new_entries(call: NewEntries, device: torch.device) -> Launch:
    return _list_new_entries.bind(call, device, (triton.cdiv(call.out_slots[3], _BLOCK), 1), 4, call.page_size, _BLOCK)


@triton.jit
def _owners(
    query_offsets: tl.tuple, requests: tl.tensor, row: tl.tensor, ratio: tl.tensor, SPARE: tl.constexpr
) -> tl.tensor:
    """The request of each row, if request `r` begins at row `query_offsets[r] // ratio + SPARE * r`."""
    request, step = tl.zeros_like(row), requests
    while step > 1:
        step = tl.cdiv(step, 2)
        probe = request + step
        passed = (probe < requests) & (load_count(query_offsets, probe) // ratio + SPARE * probe <= row)
        request = tl.where(passed, probe, request)
    return request


@Launcher
def _count_seen_entries(
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    out_requests: tl.tuple,
    out_counts: tl.tuple,
    ratio: tl.tensor,
    most: tl.tensor,
    EARLY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    request = _owners(query_offsets, size_of(seq_lens), token, 1, 0)
    real, position, _, _ = locate(query_offsets, seq_lens, request, token)
    store(out_requests, None, token, tl.where(real, request, 0), None)
    store(out_counts, None, token, tl.where(real, tl.minimum(tl.maximum(position + 1, 0) // ratio, most), 0), None)


@Launcher
def _list_new_entries(
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    first_key: tl.tuple,
    entry_table: tl.tuple,
    out_requests: tl.tuple,
    out_positions: tl.tuple,
    out_slots: tl.tuple,
    ratio: tl.tensor,
    lead: tl.tensor,
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    request = _owners(query_offsets, size_of(seq_lens), row, ratio, 1)
    start = load_count(query_offsets, request)
    _, _, cached, seq_len = locate(query_offsets, seq_lens, request, start)
    index = row - start // ratio - request
    entry = tl.maximum(cached, 0) // ratio + index
    real = (index >= 0) & (entry >= 0) & (entry < seq_len // ratio)
    real &= tl.maximum(entry * ratio - lead, 0) >= load_count(first_key, request)
    slot = slots_of(entry_table, request, tl.where(real, entry, -1), PAGE_SIZE, PAGE_SIZE)
    store(out_requests, None, row, tl.where(real, request, -1), None)
    store(out_positions, None, row, tl.where(real, entry * ratio, 0), None)
    store(out_slots, None, row, slot, None)
