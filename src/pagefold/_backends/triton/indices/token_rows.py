"""Rows of a window and of picks, a program for each token: as slots of two caches, or as rows of a workspace.

A `REACH` is a power of two that covers some columns. As a constant, it spares most rows a loop.
"""

import triton
import triton.language as tl

from pagefold._backends.triton.indices.launcher import launcher, reach
from pagefold._backends.triton.indices.tokens import BAD_BATCH, bad_pages, find_request, locate, report_offsets
from pagefold._backends.triton.indices.views import (
    aligned,
    as_index,
    await_inputs,
    blame,
    clamp,
    first_of,
    lacks_slot,
    load,
    load_count,
    load_index,
    no_fault,
    report,
    size_of,
    slots_of,
    store,
    unsigned,
)
from pagefold._backends.triton.records import MAX_LENGTH
from pagefold._contract.index_calls import Launch, Site, SlotRows, WorkspaceRows

_BLOCK, _WARP = tl.constexpr(1024), tl.constexpr(32)
_TAIL = tl.constexpr(128)  # a block of columns past the picks
_COLUMNS_OF_A_WARP = 512  # every warp works out its token's bounds anew: with 128, long prefills took a sixth longer

_BAD_WINDOW = {
    "left": "{left}[{index}] is out of range: pass how far the token sees to the left, from 0",
    "right": "{right}[{index}] is negative or reaches past the request's keys: prefill an image in one step",
    "out": "{out} has no room for the window of token {index}: pass a wider row, or an image of at most window_size + "
    "max_image_tokens tokens",
}


def _warps(columns: int) -> int:
    return min(max(columns // _COLUMNS_OF_A_WARP, 1), 4)


def list_slot_rows(call: SlotRows, site: Site) -> Launch:
    window_reach = reach(call.window_columns)
    pick_reach = reach(call.out[3] - (call.window if call.given_blocks else call.window_columns))
    return _list_slot_rows.bind(
        call,
        site,
        (call.rows, 1),
        _warps(max(window_reach, pick_reach)),
        call.window_page_size,
        call.window_pitch,
        call.pick_page_size,
        call.pick_pitch,
        call.window_columns,
        call.ratio,
        call.given_blocks,
        call.blocks,
        window_reach,
        pick_reach,
        aligned(call.out, call.given_window, call.given_picks, call.picks),
    )


def list_workspace_rows(call: WorkspaceRows, site: Site) -> Launch:
    columns = max(reach(min(call.topk, call.picks[3])), _TAIL.value)
    constants = (call.ratio, columns, aligned(call.out, call.picks))
    programs = call.out[6] + call.seq_lens[3] // _WARP.value + 1
    return _list_workspace_rows.bind(call, site, (programs, 1), _warps(columns), *constants)


@triton.jit
def _window(
    left: tl.tuple,
    right: tl.tuple,
    index: tl.tensor,
    position: tl.tensor,
    seq_len: tl.tensor,
    window: tl.tensor,
    real: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first key, its end, and the fault."""
    back, fault = load_count(left, index, real, no_fault(index))
    ahead, fault = load_count(right, index, real, fault)
    fault = blame(fault, right, index, real & (ahead >= seq_len - position))
    return position - tl.maximum(window - 1, back), position + 1 + ahead, fault


@triton.jit
def _picks_taken(position: tl.tensor, topk: tl.tensor, RATIO: tl.constexpr) -> tl.tensor:
    return topk * 0 if RATIO == 0 else tl.minimum(tl.maximum(position + 1, 0) // RATIO, topk)


@triton.jit
def _respaced(slot: tl.tensor, PAGE_SIZE: tl.constexpr, PITCH: tl.constexpr) -> tl.tensor:
    if PITCH == PAGE_SIZE:
        moved = tl.maximum(slot, -1)
    else:
        page = slot.to(tl.uint32) // PAGE_SIZE
        fits = (slot >= 0) & (page <= (2**31 - PAGE_SIZE) // PITCH)
        moved = tl.where(fits, slot + page.to(tl.int32) * (PITCH - PAGE_SIZE), -1)
    return moved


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
    PITCH: tl.constexpr,
    REACH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Fills the row from column `start`. Counts the picks, and says whether one of them has no slot.

    With None for `taken` all are. With None for `request`, they are slots already.
    """
    count, lacks = row * 0, row < 0
    if REACH:
        for first in range(0, REACH, _BLOCK):
            column = first + tl.arange(0, min(REACH, _BLOCK))
            entry = load(picks, picks_row, column, -1, None, ALIGNED)
            if taken is not None:
                entry = tl.where(column < taken, entry, -1)
            pick = as_index(entry)
            if request is None:
                slot = _respaced(pick, PAGE_SIZE, PITCH)
            else:
                slot = slots_of(table, request, pick, PAGE_SIZE, PITCH)
            store(out, row, start + column, slot, None, ALIGNED)
            count += min(REACH, _BLOCK) + tl.sum(pick >> 31)
            if request is not None or PITCH != PAGE_SIZE:
                lacks |= lacks_slot(tl.where(entry < 0, -1, 0) if entry.dtype == tl.int64 else pick, slot)
    return count, lacks


@launcher(
    **BAD_BATCH,
    **_BAD_WINDOW,
    given_picks="{given_picks}[{index}] names an entry that {pick_table} gives no page, or a slot that passes int32: "
    "name an entry on a page of the cache, or pass -1",
    given_lens="{given_lens}[{index}] is negative, or more than the columns of {given_picks}: count only those",
    given_window="{given_window}[{index}] is too narrow for its draft block, or holds a slot that passes int32 once "
    "pages are spaced out: pass rows as wide as the window and the block, or use a smaller cache",
    window_table=bad_pages("window_table"),
    valid="{valid}[{index}] marks a token as real that {query_offsets} gives to no request: mark it as padding",
    first_key="{first_key}[{index}] is missing, negative or past the cached keys: start a replay at or before the "
    "request's first new token",
    picks="{picks}[{index}] names an entry that {pick_table} gives no page: name an entry on a page of the cache, or "
    "pass -1",
)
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
    topk: tl.tensor,
    word: tl.tensor,
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PITCH: tl.constexpr,
    PICK_PAGE_SIZE: tl.constexpr,
    PICK_PITCH: tl.constexpr,
    WINDOW_COLUMNS: tl.constexpr,
    RATIO: tl.constexpr,
    GIVEN_BLOCKS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WINDOW_REACH: tl.constexpr,
    PICK_REACH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token, fault = first_token + row, no_fault(row)
    await_inputs(EARLY)
    request = load_index(requests, None, token, None)

    if given_window[1] + given_picks[1] != 0 and (window_table[1] == 0 or row < given):
        taken, start, picking = size_of(given_picks), WINDOW_COLUMNS, load(given_valid, None, row, 1, None) != 0
        if given_valid[1] == 0:
            counted = taken
            if given_lens[1] != 0:
                counted, fault = load_count(given_lens, row, taken > 0, fault)
                fault = blame(fault, given_lens, row, (taken > 0) & (counted > taken))
                counted = tl.minimum(counted, taken)
        if GIVEN_BLOCKS:
            real, position, cached, seq_len, cause = locate(query_offsets, seq_lens, requests, request, token, row >= 0)
            kept = tl.where(real, clamp(position + 1, window), 0)
            spilled = tl.where(real, seq_len - tl.maximum(cached - window, 0) - kept, 0)
            narrow = (window + spilled > WINDOW_COLUMNS) | (kept + spilled > size_of(given_window))
            start = clamp(window + spilled, WINDOW_COLUMNS)
            fault = first_of(cause, blame(fault, given_window, row, narrow))
        if WINDOW_REACH:
            for first in range(0, WINDOW_REACH, _BLOCK):
                column = first + tl.arange(0, min(WINDOW_REACH, _BLOCK))
                source = column
                if GIVEN_BLOCKS:
                    source = tl.where(column < kept, column, tl.where(column < window, -1, column - window + kept))
                plain = load_index(given_window, row, source, None, ALIGNED)
                slot = _respaced(plain, PAGE_SIZE, PITCH)
                store(out, row, column, slot, column < start, ALIGNED)
                if PITCH != PAGE_SIZE:
                    fault = blame(fault, given_window, row, lacks_slot(tl.where(column < start, plain, -1), slot))
        if given_valid[1] != 0:
            counted, lacks = _write_picks(
                out, row, start, given_picks, row, None, pick_table, tl.where(picking, request, -1),
                PICK_PAGE_SIZE, PICK_PITCH, PICK_REACH, ALIGNED,
            )  # fmt: skip
            counted, fault = tl.where(picking, counted, 0), blame(fault, given_picks, row, picking & lacks)
            fault = blame(fault, requests, row, picking & (request.to(tl.uint32) > MAX_LENGTH))
        else:
            _, lacks = _write_picks(
                out, row, start, given_picks, row, None, pick_table, None,
                PICK_PAGE_SIZE, PICK_PITCH, PICK_REACH, ALIGNED,
            )  # fmt: skip
            fault = blame(fault, given_picks, row, lacks)
        store(lens, None, row, start + counted, None)

    elif window_table[1] != 0:
        wanted = load(valid, None, token, 1, None) != 0
        real, position, cached, seq_len, cause = locate(query_offsets, seq_lens, requests, request, token, wanted)
        lo, hi, bad_sides = _window(left, right, token, position, seq_len, window, real)
        replayed = load(first_key, None, request, -1 if first_key[1] != 0 else 0, None)
        lo = tl.maximum(cached - window if BLOCKS else lo, replayed.to(tl.int32))
        seen = tl.where(real, (seq_len if BLOCKS else hi) - lo, 0)
        keys = clamp(seen, most_keys)
        fault = blame(blame(fault, out, token, seen > most_keys), valid, token, wanted & ~real)
        fault = blame(fault, first_key, request, real & (unsigned(replayed) > tl.maximum(cached, 0)))
        cause, fault = first_of(cause, first_of(bad_sides, fault)), no_fault(row)
        taken = tl.where(real, _picks_taken(position, topk, RATIO), 0)
        if WINDOW_REACH:
            for first in range(0, WINDOW_REACH, _BLOCK):
                column = first + tl.arange(0, min(WINDOW_REACH, _BLOCK))
                key = tl.where(column < keys, lo + column, -1)
                slot = slots_of(window_table, request, key, PAGE_SIZE, PITCH)
                store(out, row, column, slot, column < WINDOW_COLUMNS, ALIGNED)
                fault = blame(fault, window_table, request, lacks_slot(key, slot))
        _, lacks = _write_picks(
            out, row, WINDOW_COLUMNS, picks, row - given, taken, pick_table, request,
            PICK_PAGE_SIZE, PICK_PITCH, PICK_REACH, ALIGNED,
        )  # fmt: skip
        fault = first_of(cause, blame(fault, picks, row - given, lacks))
        store(lens, None, row, keys if pick_table[1] == 0 else WINDOW_COLUMNS + taken, None)
    report(word, fault)


@launcher(
    **BAD_BATCH,
    **_BAD_WINDOW,
    covered="{covered}[{index}] is negative, or more than M - N: make room for every gathered key",
    picks="{picks} has fewer columns than token {index} takes: pass as many as topk",
)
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
    word: tl.tensor,
    EARLY: tl.constexpr,
    RATIO: tl.constexpr,
    REACH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    # The checkers follow the rows, and start first: a long prefill then takes 5% less time.
    row, requests = tl.num_programs(0) - 1 - tl.program_id(0), size_of(seq_lens)
    await_inputs(EARLY)
    origin = load(query_offsets, None, row * 0, 0, None)
    if row >= out[6]:
        end = tl.minimum(clamp(origin, MAX_LENGTH) + tl.cast(picks[6], tl.int64), MAX_LENGTH)
        checker = row - tl.cast(out[6], tl.int32)
        report_offsets(word, query_offsets, None, requests, checker, tl.maximum(origin, 0), end, _WARP)
        return
    column = tl.arange(0, min(REACH, _BLOCK))
    pick = load_index(picks, row, column, None, ALIGNED)  # arrives during the search
    token = origin.to(tl.int32) + row
    request = find_request(query_offsets, requests, token)
    real, position, _, seq_len, cause = locate(query_offsets, seq_lens, None, request, token, row >= 0)
    lo, hi, bad_sides = _window(left, right, row, position, seq_len, window, real)
    gathered, room = load(covered, None, request, 0, None), tl.minimum(request_rows - window_row, MAX_LENGTH)
    first_key = seq_len - gathered.to(tl.int32)
    lo = tl.maximum(lo, tl.maximum(first_key, 0))
    seen, taken = tl.where(real, hi - lo, 0), tl.where(real, _picks_taken(position, topk, RATIO), 0)
    length, base = taken + clamp(seen, most_keys), request * request_rows
    shift = base + window_row + (lo - first_key) - taken

    for first in range(0, REACH, _BLOCK):
        if first > 0:
            pick = load_index(picks, row, first + column, None, ALIGNED)
        place, value = first + column, tl.where(pick < 0, -1, base + pick)
        if taken < first + min(REACH, _BLOCK):  # only early in a request
            value = tl.where(place < taken, value, tl.where(place < length, shift + place, -1))
        store(out, row, place, value, None, ALIGNED)
    for first in range(REACH, size_of(out), _TAIL):
        place = tl.multiple_of(tl.cast(first, tl.int32), _TAIL) + tl.arange(0, _TAIL)
        store(out, row, place, tl.where(place < length, shift + place, -1), None, ALIGNED)
    store(lens, None, row, length, None)
    fault = blame(blame(no_fault(row), picks, row, taken > size_of(picks)), out, row, seen > most_keys)
    fault = blame(first_of(bad_sides, fault), covered, request, real & (unsigned(gathered) > room))
    report(word, first_of(cause, fault))
