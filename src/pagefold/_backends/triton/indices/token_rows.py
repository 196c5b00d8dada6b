"""Rows of a window and of picks, a program for each token: as slots of two caches, or as rows of a workspace.

A `REACH` is a power of two that covers some columns. As a constant, it spares most rows a loop.
"""

import torch
import triton
import triton.language as tl

from pagefold._backends.index_interface import Launch, SlotRows, WorkspaceRows
from pagefold._backends.triton.indices.launcher import Launcher, reach
from pagefold._backends.triton.indices.token_facts import find_request, locate
from pagefold._backends.triton.indices.views import (
    aligned,
    await_inputs,
    load,
    load_count,
    load_index,
    size_of,
    slots_of,
    store,
)

_BLOCK = tl.constexpr(1024)
_TAIL = tl.constexpr(128)  # a block of columns past the picks
_COLUMNS_OF_A_WARP = 512  # every warp works out its token's bounds anew: with 128, long prefills took a sixth longer


def _warps(columns: int) -> int:
    return min(max(columns // _COLUMNS_OF_A_WARP, 1), 4)


def list_slot_rows(call: SlotRows, device: torch.device) -> Launch:
    window_reach = reach(call.window_columns)
    pick_reach = reach(call.out[3] - (call.window if call.given_blocks else call.window_columns))
    return _list_slot_rows.bind(
        call,
        device,
        (call.rows, 1),
        _warps(max(window_reach, pick_reach)),
        call.window_page_size,
        call.window_span,
        call.pick_page_size,
        call.pick_span,
        call.window_columns,
        call.ratio,
        call.given_blocks,
        window_reach,
        pick_reach,
        aligned(call.out, call.given_window, call.given_picks, call.picks),
    )


def list_workspace_rows(call: WorkspaceRows, device: torch.device) -> Launch:
    columns = max(reach(min(call.topk, call.picks[3])), _TAIL.value)
    constants = (call.ratio, columns, aligned(call.out, call.picks))
    return _list_workspace_rows.bind(call, device, (call.out[6], 1), _warps(columns), *constants)


@triton.jit
def _window(
    left: tl.tuple, right: tl.tuple, token: tl.tensor, position: tl.tensor, seq_len: tl.tensor, window: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    lo = position - tl.maximum(window - 1, load_count(left, token))
    return lo, position + 1 + tl.minimum(load_count(right, token), seq_len - 1 - position)


@triton.jit
def _picks_taken(position: tl.tensor, topk: tl.tensor, RATIO: tl.constexpr) -> tl.tensor:
    return topk * 0 if RATIO == 0 else tl.minimum(tl.maximum(position + 1, 0) // RATIO, topk)


@triton.jit
def _respaced(slot: tl.tensor, PAGE_SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    page = slot.to(tl.uint32) // PAGE_SIZE
    fits = (slot >= 0) & (page <= (2**31 - PAGE_SIZE) // SPAN)
    return tl.where(fits, slot + page.to(tl.int32) * (SPAN - PAGE_SIZE), -1)


@triton.jit
def _write_picks(
    out: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    picks: tl.tuple,
    picks_row: tl.tensor,
    taken: tl.tensor,
    table: tl.tuple,
    request: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    REACH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Fills the row from column `start`, and counts the picks. With None for `request`, they are slots already."""
    count = row * 0
    if REACH:
        for first in range(0, REACH, _BLOCK):
            column = first + tl.arange(0, min(REACH, _BLOCK))
            pick = tl.where(column < taken, load_index(picks, picks_row, column, None, ALIGNED), -1)
            if request is None:
                slot = _respaced(pick, PAGE_SIZE, SPAN)
            else:
                slot = slots_of(table, request, pick, PAGE_SIZE, SPAN)
            store(out, row, start + column, slot, None, ALIGNED)
            count += tl.sum((pick >= 0).to(tl.int32))
    return count


@Launcher
def _list_slot_rows(
    out: tl.tuple,
    lens: tl.tuple,
    requests: tl.tuple,
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    pick_table: tl.tuple,
    given_picks: tl.tuple,
    given_valid: tl.tuple,
    given_lens: tl.tuple,
    given_window: tl.tuple,
    window_table: tl.tuple,
    valid: tl.tuple,
    first_key: tl.tuple,
    left: tl.tuple,
    right: tl.tuple,
    picks: tl.tuple,
    given: tl.tensor,
    window: tl.tensor,
    most_keys: tl.tensor,
    first_token: tl.tensor,
    blocks: tl.tensor,
    topk: tl.tensor,
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    PICK_PAGE_SIZE: tl.constexpr,
    PICK_SPAN: tl.constexpr,
    WINDOW_COLUMNS: tl.constexpr,
    RATIO: tl.constexpr,
    GIVEN_BLOCKS: tl.constexpr,
    WINDOW_REACH: tl.constexpr,
    PICK_REACH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token = first_token + row
    await_inputs(EARLY)
    request = load_index(requests, None, token, None)

    if given_window[1] + given_picks[1] != 0 and (window_table[1] == 0 or row < given):
        taken = size_of(given_picks)
        if given_valid[1] != 0:
            taken = tl.where(load(given_valid, None, row, 0, None) != 0, taken, 0)
        counted = taken if given_lens[1] == 0 else tl.minimum(load_count(given_lens, row), taken)
        start = WINDOW_COLUMNS
        if GIVEN_BLOCKS:
            real, position, cached, seq_len = locate(query_offsets, seq_lens, request, token)
            kept = tl.where(real, tl.minimum(tl.maximum(position + 1, 0), window), 0)
            spilled = tl.where(real, seq_len - tl.maximum(cached - window, 0) - kept, 0)
            start = tl.minimum(window + spilled, WINDOW_COLUMNS)
        if WINDOW_REACH:
            for first in range(0, WINDOW_REACH, _BLOCK):
                column = first + tl.arange(0, min(WINDOW_REACH, _BLOCK))
                source = column
                if GIVEN_BLOCKS:
                    source = tl.where(column < kept, column, tl.where(column < window, -1, column - window + kept))
                slot = _respaced(load_index(given_window, row, source, None, ALIGNED), PAGE_SIZE, SPAN)
                store(out, row, column, slot, column < start, ALIGNED)
        if given_valid[1] != 0:
            counted = _write_picks(
                out, row, start, given_picks, row, taken, pick_table, request,
                PICK_PAGE_SIZE, PICK_SPAN, PICK_REACH, ALIGNED,
            )  # fmt: skip
        else:
            _write_picks(
                out, row, start, given_picks, row, taken, pick_table, None,
                PICK_PAGE_SIZE, PICK_SPAN, PICK_REACH, ALIGNED,
            )  # fmt: skip
        store(lens, None, row, start + counted, None)

    elif window_table[1] != 0:
        real, position, cached, seq_len = locate(query_offsets, seq_lens, request, token)
        real &= load(valid, None, token, 1, None) != 0
        lo, hi = _window(left, right, token, position, seq_len, window)
        lo = tl.maximum(tl.where(blocks != 0, cached - window, lo), load_count(first_key, request))
        keys = tl.where(real, tl.minimum(tl.maximum(tl.where(blocks != 0, seq_len, hi) - lo, 0), most_keys), 0)
        taken = tl.where(real, _picks_taken(position, topk, RATIO), 0)
        if WINDOW_REACH:
            for first in range(0, WINDOW_REACH, _BLOCK):
                column = first + tl.arange(0, min(WINDOW_REACH, _BLOCK))
                slot = slots_of(window_table, request, tl.where(column < keys, lo + column, -1), PAGE_SIZE, SPAN)
                store(out, row, column, slot, column < WINDOW_COLUMNS, ALIGNED)
        _write_picks(
            out, row, WINDOW_COLUMNS, picks, row - given, taken, pick_table, request,
            PICK_PAGE_SIZE, PICK_SPAN, PICK_REACH, ALIGNED,
        )  # fmt: skip
        store(lens, None, row, keys if pick_table[1] == 0 else WINDOW_COLUMNS + taken, None)


@Launcher
def _list_workspace_rows(
    out: tl.tuple,
    lens: tl.tuple,
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    covered: tl.tuple,
    left: tl.tuple,
    right: tl.tuple,
    picks: tl.tuple,
    window: tl.tensor,
    most_keys: tl.tensor,
    topk: tl.tensor,
    request_rows: tl.tensor,
    window_row: tl.tensor,
    EARLY: tl.constexpr,
    RATIO: tl.constexpr,
    REACH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    await_inputs(EARLY)
    column = tl.arange(0, min(REACH, _BLOCK))
    pick = load_index(picks, row, column, None, ALIGNED)  # arrives during the search
    token = load_count(query_offsets, row * 0) + row
    request = find_request(query_offsets, size_of(seq_lens), token)
    real, position, _, seq_len = locate(query_offsets, seq_lens, request, token)
    first_key = seq_len - tl.minimum(load_count(covered, request), request_rows - window_row)
    lo, hi = _window(left, right, row, position, seq_len, window)
    lo = tl.maximum(lo, tl.maximum(first_key, 0))
    taken = tl.where(real, _picks_taken(position, topk, RATIO), 0)
    length = taken + tl.where(real, tl.minimum(tl.maximum(hi - lo, 0), most_keys), 0)
    base = request * request_rows
    shift = base + window_row + (lo - first_key) - taken

    for first in range(0, REACH, _BLOCK):
        if first > 0:
            pick = load_index(picks, row, first + column, None, ALIGNED)
        place = first + column
        key = tl.where(place < length, shift + place, -1)
        store(out, row, place, tl.where(place < taken, tl.where(pick < 0, -1, base + pick), key), None, ALIGNED)
    for first in range(REACH, size_of(out), _TAIL):
        place = tl.multiple_of(tl.cast(first, tl.int32), _TAIL) + tl.arange(0, _TAIL)
        store(out, row, place, tl.where((taken <= place) & (place < length), shift + place, -1), None, ALIGNED)
    store(lens, None, row, length, None)
