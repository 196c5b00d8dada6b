"""Softmax states that wait in memory. And runs: a long sum starts afresh every `RUN_KEYS` keys.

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
def rows_of(states: tl.tensor, slot: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A row is its weighted values, its top score and its sum of weights."""
    return states + (slot.to(tl.int64) * S.rows + tl.arange(0, S.rows)) * (S.value_width + 4)


@triton.jit
def store(state: tl.tuple, stored: tl.tensor, live: tl.tensor, S: tl.constexpr) -> None:
    top, total, weighted = state
    tl.store(stored[:, None] + tl.arange(0, S.value_width)[None, :], weighted, mask=live[:, None])
    tl.store(stored + S.value_width, top, mask=live)
    tl.store(stored + S.value_width + 1, total, mask=live)
    tl.debug_barrier()


@triton.jit
def absorb(
    state: tl.tuple, stored: tl.tensor, live: tl.tensor, rate: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Without fused multiply-adds the two sides may change places, and one that saw nothing changes no bit."""
    top, total, weighted = state
    column = tl.arange(0, S.value_width)[None, :]
    other_weighted = tl.load(stored[:, None] + column, mask=live[:, None], other=0.0, cache_modifier=".cg")
    other_top = tl.load(stored + S.value_width, mask=live, other=0.0, cache_modifier=".cg")
    other_total = tl.load(stored + S.value_width + 1, mask=live, other=0.0, cache_modifier=".cg")
    tl.debug_barrier()  # the slot may now be written
    new_top = tl.maximum(top, other_top)
    own, other = softmax.weight(top, new_top, rate), softmax.weight(other_top, new_top, rate)
    return new_top, total * own + other_total * other, weighted * own[:, None] + other_weighted * other[:, None]


@triton.jit
def end_run(
    state: tl.tuple,
    follows: tl.tensor,
    precedes: tl.tensor,
    stored: tl.tensor,
    live: tl.tensor,
    rate: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The state with the runs that it `follows`. If it `precedes` another, it also waits at `stored`."""
    top, total, weighted = state
    if follows:
        top, total, weighted = absorb(state, stored, live, rate, S)
    if precedes:
        store((top, total, weighted), stored, live, S)
    return top, total, weighted
