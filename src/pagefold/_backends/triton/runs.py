"""Partials, which are softmax states that wait in memory. And runs: a long sum starts afresh every `tuning.run_keys`.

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
def row_of(partials: tl.tensor, slot: tl.tensor, row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A row is its weighted values, its `row_max` and its `row_sum`."""
    return partials + (slot.to(tl.int64) * S.rows + row) * (S.value_width + 4)


@triton.jit
def rows_of(partials: tl.tensor, slot: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return row_of(partials, slot, tl.arange(0, S.rows), S)


@triton.jit
def store(state: tl.tuple, partial: tl.tensor, live: tl.tensor, S: tl.constexpr) -> None:
    row_max, row_sum, weighted = state
    tl.store(partial[:, None] + tl.arange(0, S.value_width)[None, :], weighted, mask=live[:, None])
    tl.store(partial + S.value_width, row_max, mask=live)
    tl.store(partial + S.value_width + 1, row_sum, mask=live)
    tl.debug_barrier()


@triton.jit
def load(partial: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Past L1, which other processors' stores do not reach."""
    column = tl.arange(0, S.value_width)[None, :]
    weighted = tl.load(partial[:, None] + column, mask=live[:, None], other=0.0, cache_modifier=".cg")
    row_max = tl.load(partial + S.value_width, mask=live, other=0.0, cache_modifier=".cg")
    return row_max, tl.load(partial + S.value_width + 1, mask=live, other=0.0, cache_modifier=".cg"), weighted


@triton.jit
def combine(
    state: tl.tuple, partial: tl.tensor, live: tl.tensor, rate: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Without fused multiply-adds the two sides may change places, and one that saw nothing changes no bit."""
    row_max, row_sum, weighted = state
    other_max, other_sum, other_weighted = load(partial, live, S)
    tl.debug_barrier()  # the slot may now be written
    new_max = tl.maximum(row_max, other_max)
    own, other = softmax.weight(row_max, new_max, rate), softmax.weight(other_max, new_max, rate)
    return new_max, row_sum * own + other_sum * other, weighted * own[:, None] + other_weighted * other[:, None]


@triton.jit
def add_partial(
    partials: tl.tensor, slot: tl.tensor, other: tl.tensor, members: tl.tuple, rate: tl.tensor, S: tl.constexpr
) -> None:
    """Adds the partial in slot `other` to that in `slot`, a few rows at a time, so as to spare registers."""
    _, token_count, _, head_count = members
    for first in range(0, token_count * S.tile_heads, S.combine_rows):
        row = first + tl.arange(0, S.combine_rows)
        live = (row // S.tile_heads < token_count) & (row % S.tile_heads < head_count)
        own = row_of(partials, slot, row, S)
        store(combine(load(own, live, S), row_of(partials, other, row, S), live, rate, S), own, live, S)
