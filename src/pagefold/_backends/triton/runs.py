"""Softmax states that wait in memory. And runs: a long sum starts afresh every `tuning.run_keys`.

A grid may have far more programs than run at once, so room to wait in belongs to *seats*. A program's is -1 until it
needs one.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import softmax


@triton.jit
def take_seat(seat: tl.tensor, taken: tl.tensor, seats: tl.tensor) -> tl.tensor:
    if seat < 0:
        seat = tl.program_id(0) % seats
        while tl.atomic_xchg(taken + seat, 1, sem="acquire") == 1:
            seat = (seat + 1) % seats
    return seat


@triton.jit
def leave_seat(taken: tl.tensor, seat: tl.tensor) -> None:
    if seat >= 0:
        tl.debug_barrier()
        tl.atomic_xchg(taken + seat, 0, sem="release")


@triton.jit
def row_of(states: tl.tensor, slot: tl.tensor, row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A row is its weighted values, its top score and its sum of weights."""
    return states + (slot.to(tl.int64) * S.rows + row) * (S.value_width + 4)


@triton.jit
def rows_of(states: tl.tensor, slot: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return row_of(states, slot, tl.arange(0, S.rows), S)


@triton.jit
def store(state: tl.tuple, stored: tl.tensor, live: tl.tensor, S: tl.constexpr) -> None:
    top, total, weighted = state
    tl.store(stored[:, None] + tl.arange(0, S.value_width)[None, :], weighted, mask=live[:, None])
    tl.store(stored + S.value_width, top, mask=live)
    tl.store(stored + S.value_width + 1, total, mask=live)
    tl.debug_barrier()


@triton.jit
def load(stored: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Past L1, which other processors' stores do not reach."""
    column = tl.arange(0, S.value_width)[None, :]
    weighted = tl.load(stored[:, None] + column, mask=live[:, None], other=0.0, cache_modifier=".cg")
    top = tl.load(stored + S.value_width, mask=live, other=0.0, cache_modifier=".cg")
    return top, tl.load(stored + S.value_width + 1, mask=live, other=0.0, cache_modifier=".cg"), weighted


@triton.jit
def absorb(
    state: tl.tuple, stored: tl.tensor, live: tl.tensor, rate: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Without fused multiply-adds the two sides may change places, and one that saw nothing changes no bit."""
    top, total, weighted = state
    other_top, other_total, other_weighted = load(stored, live, S)
    tl.debug_barrier()  # the slot may now be written
    new_top = tl.maximum(top, other_top)
    own, other = softmax.weight(top, new_top, rate), softmax.weight(other_top, new_top, rate)
    return new_top, total * own + other_total * other, weighted * own[:, None] + other_weighted * other[:, None]


@triton.jit
def add_stored(
    states: tl.tensor, slot: tl.tensor, other: tl.tensor, members: tl.tuple, rate: tl.tensor, S: tl.constexpr
) -> None:
    """Adds the state in slot `other` to that in `slot`, a few rows at a time, so as to spare registers."""
    _, token_count, _, head_count = members
    for first in range(0, token_count * S.tile_heads, S.fold_rows):
        row = first + tl.arange(0, S.fold_rows)
        live = (row // S.tile_heads < token_count) & (row % S.tile_heads < head_count)
        own = row_of(states, slot, row, S)
        store(absorb(load(own, live, S), row_of(states, other, row, S), live, rate, S), own, live, S)
