"""Partials, which are softmax states that wait in memory. And runs: a long sum starts afresh every `tuning.run_keys`.

A grid may have far more programs than run at once, so room to wait in belongs to *seats*. A program's is -1 until it
needs one.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import products, prologue, softmax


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
def slot_of(partials: tl.tensor, slot: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return row_in(partials, tl.cast(slot, tl.int64) * S.rows, S)


@triton.jit
def row_in(partial: tl.tensor, row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A row is its weighted values, its `row_max` and its `row_sum`."""
    return partial + row * (S.value_width + 4)


@triton.jit
def rows_of(partials: tl.tensor, slot: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return row_in(slot_of(partials, slot, S), tl.arange(0, S.rows), S)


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
    values = softmax.as_column(partial) + tl.arange(0, S.value_width)
    weighted = tl.load(values, mask=softmax.as_column(live), other=0.0, cache_modifier=".cg")
    row_max = tl.load(partial + S.value_width, mask=live, other=float("-inf"), cache_modifier=".cg")
    return row_max, tl.load(partial + S.value_width + 1, mask=live, other=0.0, cache_modifier=".cg"), weighted


@triton.jit
def take(partial: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """`load`, after which the slot may be written."""
    state = load(partial, live, S)
    tl.debug_barrier()
    return state


@triton.jit
def add_state(
    state: tl.tuple, partial: tl.tensor, live: tl.tensor, earlier: tl.tensor, rate: tl.tensor, S: tl.constexpr
) -> None:
    """`store`, or if the partial has `earlier` blocks, of the sum of both. A few columns at a time.

    If ptxas lacks registers anywhere in a kernel, it stops loading operands ahead in all its loops.
    """
    COLUMNS: tl.constexpr = min(S.value_width, 64)
    follows = live & (tl.full(live.shape, earlier, tl.int32) > 0)  # the interpreter cannot widen a scalar comparison
    row_max, row_sum, _ = take(partial, follows, S)
    new_max = tl.maximum(state[0], row_max)
    own, others = softmax.weight(state[0], new_max, rate), softmax.weight(row_max, new_max, rate)
    pieces = products.in_pieces(state[2], COLUMNS)
    for piece in tl.static_range(len(pieces)):
        place = partial[:, None] + piece * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        waiting = tl.load(place, mask=follows[:, None], other=0.0, cache_modifier=".cg")
        tl.store(place, pieces[piece] * own[:, None] + waiting * others[:, None], mask=live[:, None])
    tl.store(partial + S.value_width, new_max, mask=live)
    tl.store(partial + S.value_width + 1, state[1] * own + row_sum * others, mask=live)
    tl.debug_barrier()


@triton.jit
def combine_splits(
    first: tl.tensor,
    step: tl.tensor,
    count: tl.tensor,
    live: tl.tensor,
    rate: tl.tensor,
    SPLITS: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Of `count` partials, `step` rows apart from the rows at `first`. In their order, so results repeat bit for bit.

    `SPLITS` states run side by side and meet at the end, so threads exchange nothing inside the loop.
    """
    split, live = tl.arange(0, SPLITS)[:, None, None], live[None, :, None]
    partial, stride = first[None, :, None], tl.cast(step, tl.int64) * (S.value_width + 4)
    states = load(partial + split * stride, (split < count) & live, S)
    split += SPLITS
    other = load(partial + split * stride, (split < count) & live, S)
    for done in range(SPLITS, count, SPLITS):
        states = softmax.combine(states, other, rate)
        # A trip early: to spare registers, the compiler would otherwise make each load wait for the last.
        other = load(partial + (done + split) * stride, (done + split < count) & live, S)
    maxes, sums, values = states
    row_max = tl.max(maxes, 0)
    weights = softmax.weight(maxes, row_max[None, :, :], rate)
    return tl.max(row_max, 1), tl.sum(tl.sum(sums * weights, 0), 1), tl.sum(values * weights, 0)


@triton.jit
def arrives_last(arrived: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Of `count` programs, whose partials their store's barrier and this release publish. It resets the counter."""
    is_last = tl.atomic_add(arrived, 1, sem="acq_rel") == count - 1
    tl.store(arrived, 0, mask=is_last)
    return is_last


@triton.jit
def add_splits(
    first: tl.tensor, step: tl.tensor, count: tl.tensor, members: tl.tuple, rate: tl.tensor, S: tl.constexpr
) -> None:
    """Adds to the `first` of `count` partials the others, which lie `step` rows apart."""
    for ahead in range(0, members[1] * S.tile_heads, S.combine_rows):
        row = ahead + tl.arange(0, S.combine_rows)
        own, live = row_in(first, row, S), prologue.rows_in(row, members, S)[2]
        state = combine_splits(own, step, count, live, rate, S.combine_splits, S)
        tl.debug_barrier()
        store(state, own, live, S)


@triton.jit
def add_partial(partial: tl.tensor, other: tl.tensor, members: tl.tuple, rate: tl.tensor, S: tl.constexpr) -> None:
    """Adds the `other` to the first, a few rows at a time, so as to spare registers."""
    for first in range(0, members[1] * S.tile_heads, S.combine_rows):
        row = first + tl.arange(0, S.combine_rows)
        own, live = row_in(partial, row, S), prologue.rows_in(row, members, S)[2]
        store(softmax.combine(load(own, live, S), take(row_in(other, row, S), live, S), rate), own, live, S)


@triton.jit
def add_run(
    state: tl.tuple,
    run: tl.tensor,
    waiting: tl.tensor,
    seat: tl.tensor,
    members: tl.tuple,
    live: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The sum of a `run`'s state, whose rate is 1, and of the earlier ones, which wait in a seat's two slots."""
    store(state, rows_of(waiting, 2 * seat + tl.minimum(run, 1), S), live, S)
    if run > 0:
        add_partial(slot_of(waiting, 2 * seat, S), slot_of(waiting, 2 * seat + 1, S), members, 1.0, S)
    return load(rows_of(waiting, 2 * seat, S), live, S)
