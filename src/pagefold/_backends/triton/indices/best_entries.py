"""The top-k of each row of the indexer's scores, by one program a row that reads the row twice and sorts nothing.

The first pass keeps the best score of each of `LANES >= 1.75k` interleaved parts. The k-th best of those is a floor
that about 1.4k scores reach. The second pass lists these finalists, among which bisection finds the k-th best score.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pagefold._backends.triton import tuning
from pagefold._backends.triton.indices.launcher import launcher, reach
from pagefold._backends.triton.indices.views import (
    await_inputs,
    blame,
    load,
    load_index,
    no_fault,
    report,
    size_of,
    slots_of,
    store,
    unsigned,
)
from pagefold._contract.index_calls import BestEntries, Launch, Site

# A rank is a score as an int32 that orders it wholly.
_HIDDEN, _NAN, _ALWAYS = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 2), tl.constexpr(2**31 - 1)
_INFINITY = tl.constexpr(0x7F800000)
_NO_SCORE = tl.constexpr(-0x800000)  # the bits of -inf
_MOST_LANES, _MOST_WARPS = 8192, 16
_STEPS_BY_VALUE = tl.constexpr(6)  # of a bisection. Most ranks lie near zero, but only halving them is sure to end soon


class _Shape(NamedTuple):
    """A program's size, and what each of its threads takes."""

    fewest_lanes: int
    lanes: int
    loaded: int  # scores at a time
    placed: int  # finalists at a time


# A program mostly waits. So with more rows than processors, it is small enough for several to share one.
# With many more and a small k it is one warp, which needs no barriers.
_ALONE, _SHARING, _CROWDED = _Shape(1024, 4, 32, 4), _Shape(1024, 16, 16, 4), _Shape(128, 16, 32, 2)


def pick_best_entries(call: BestEntries, site: Site) -> Launch:
    processors = tuning.gpu_of(site[0]).processors
    shape = _ALONE if call.rows <= processors else _SHARING if call.rows < 16 * processors else _CROWDED
    lanes = min(max(reach(call.out[3] * 7 // 4), shape.fewest_lanes), _MOST_LANES) if call.scores[1] else 256
    fewest_warps = min(triton.cdiv(lanes, 256), 4) if call.scores[1] else 4
    warps = min(max(lanes // shape.lanes // 32, fewest_warps), _MOST_WARPS)
    group, threads = call.block_size if call.whole_blocks else 0, min(32 * warps, lanes // 2)
    loaded = lanes if group or call.within[1] else max(shape.loaded * threads, lanes)
    constants = (call.page_size, call.block_size, group, lanes, loaded, threads, min(shape.placed * threads, lanes))
    return _pick_best_entries.bind(call, site, (call.rows, 1), warps, *constants, call.groups, call.first, call.last)


@triton.jit
def _candidates(within: tl.tuple, place: tl.tuple, column: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """The entry or block that each column stands for, or -1."""
    _, token, seen, size, _ = place
    found = tl.where(unsigned(column) < unsigned(size), column, -1)
    if within[1] != 0:
        block = load_index(within, token, found // BLOCK_SIZE, found >= 0)
        entry = block.to(tl.int64) * BLOCK_SIZE + found % BLOCK_SIZE
        found = tl.where((block >= 0) & (entry < seen), entry, -1).to(tl.int32)
    return found


@triton.jit
def _load_before(
    view: tl.tuple, row: tl.tensor, index: tl.tensor, end: tl.tensor, other: tl.tensor, ALIGNED: tl.constexpr = False
) -> tl.tensor:
    """`other` from `end` on. The view is cut there, so that one comparison tests both bounds."""
    return load(view[:3] + (tl.minimum(size_of(view), end),) + view[4:], row, index, other, None, ALIGNED)  # noqa: RUF005


@triton.jit
def _scores(
    scores: tl.tuple,
    within: tl.tuple,
    place: tl.tuple,
    column: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    IN_FOURS: tl.constexpr,
) -> tl.tensor:
    """Each column's score: -inf if it is no candidate, and NaN if it is forced.

    `IN_FOURS` lets four columns share a load. Then those that share one with the last may hold anything.
    """
    row, _, seen, size, _ = place
    if GROUP:
        exists = unsigned(column) < unsigned(size)
        values = tl.full(column.shape, float("-inf"), tl.float32)
        for member in range(GROUP):
            bits = _load_before(scores, row, tl.where(exists, column * GROUP + member, -1), seen, _NO_SCORE)
            values = _better(values, bits.to(tl.float32, bitcast=True))
    else:
        bits = _load_before(scores, row, column, (size + 3) // 4 * 4 if IN_FOURS else size, _NO_SCORE, IN_FOURS)
        values = bits.to(tl.float32, bitcast=True)
        if within[1] != 0:
            values = tl.where(_candidates(within, place, column, BLOCK_SIZE) >= 0, values, float("-inf"))
    return _unless_forced(values, float("nan"), place, column)


@triton.jit
def _unless_forced(values: tl.tensor, best: tl.constexpr, place: tl.tuple, column: tl.tensor) -> tl.tensor:
    """`best` in the row's forced columns, as far as they lie before the size in `place`."""
    if len(place[4]) > 0:
        first, last_begin = place[4]
        forced = (unsigned(column) < unsigned(place[3])) & ((column < first) | (column >= last_begin))
        values = tl.where(forced, best, values)
    return values


@triton.jit
def _better(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _rank_of(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > _INFINITY, _NAN, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _ranks(
    scores: tl.tuple,
    within: tl.tuple,
    place: tl.tuple,
    column: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    ranks = _rank_of(_scores(scores, within, place, column, BLOCK_SIZE, GROUP, False))
    exists = unsigned(column) < unsigned(place[3])
    if within[1] != 0:
        exists = _candidates(within, place, column, BLOCK_SIZE) >= 0
    return tl.where(exists, _unless_forced(ranks, _ALWAYS, place, column), _HIDDEN)


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | _HIDDEN, rank).to(tl.float32, bitcast=True)


@triton.jit
def _between(low: tl.tensor, high: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The rank that a bisection tries: above `low`, and at most `high`."""
    trial = (low >> 1) + (high >> 1) + ((low | high) & 1)
    if (step < _STEPS_BY_VALUE) & (low > -_INFINITY) & (high < _INFINITY):
        trial = tl.minimum(tl.maximum(_rank_of(_score_of(low) * 0.5 + _score_of(high) * 0.5), low + 1), high)
    return trial


@triton.jit
def _first_trial(ranks: tl.tensor, low: tl.tensor, high: tl.tensor, place: tl.tuple) -> tl.tensor:
    """Forced columns rank above all numbers, so it first sets them apart, and the later steps can go by value."""
    trial = _between(low, high, 0)
    if len(place[4]) > 0:
        trial = tl.minimum(tl.max(tl.where(ranks < _INFINITY, tl.maximum(ranks, low), low)), high - 1) + 1
    return trial


@triton.jit
def _best_of_parts(
    scores: tl.tuple,
    within: tl.tuple,
    place: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    LOADED: tl.constexpr,
) -> tl.tensor:
    row, token, seen, size, forced = place
    if not GROUP:
        size = size // 4 * 4  # leaving scores out can only lower the floor
    best = tl.full([LANES], float("-inf"), tl.float32)
    for first in range(0, size, LOADED):
        for part in tl.static_range(0, LOADED, LANES):
            column = first + part + tl.arange(0, LANES)
            values = _scores(scores, within, (row, token, seen, size, forced), column, BLOCK_SIZE, GROUP, True)
            best = _better(best, values)
    return best


@triton.jit
def _floor(best: tl.tensor, k: tl.tensor, place: tl.tuple) -> tl.tensor:
    """A score that at least `k` of `best` reach, and if it can be had, few more. -inf if there are not as many."""
    ranks = tl.minimum(_rank_of(best), _INFINITY)
    low, high, step = tl.where(k <= best.shape[0], tl.min(ranks), -_INFINITY), tl.max(ranks), 0
    trial = _first_trial(ranks, low, high, place)
    while low < high:
        reached = _count(ranks >= trial)
        low = tl.where(reached >= k, trial, low)
        high = tl.where(reached < k, trial - 1, tl.where(reached - k <= k // 16, trial, high))
        step += 1
        trial = _between(low, high, step)
    return _score_of(low)


@triton.jit
def _ones(word: tl.tensor) -> tl.tensor:
    """How many bits are set."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    word = (word + (word >> 4)) & 0x0F0F0F0F
    word += word >> 8
    return (word + (word >> 16)) & 63


@triton.jit
def _list_finalists(
    floor: tl.tensor,
    scores: tl.tuple,
    spare: tl.tuple,
    within: tl.tuple,
    place: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    LOADED: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tensor:
    """Lists the columns that reach `floor` in the row of `spare`, rising, and returns their number.

    They are first marked in words of 32 bits, since a running sum costs far more than a comparison. The words lie at
    the row's end, where the list reaches none that is still to be read.
    """
    row, _, _, size, _ = place
    words, bit = tl.cdiv(size, 32), tl.arange(0, 32)
    marks = size_of(spare) - words
    for first in range(0, words, LOADED // 32):
        index = first + tl.arange(0, LOADED // 32)
        values = _scores(scores, within, place, index[:, None] * 32 + bit, BLOCK_SIZE, GROUP, True)
        store(spare, row, marks + index, tl.sum(tl.where(values < floor, 0, 1 << bit), 1), None)
    tl.debug_barrier()
    finalists = 0
    for first in range(0, words, THREADS):
        index = first + tl.arange(0, THREADS)
        word = load(spare, row, marks + index, 0, None)
        word &= tl.where(index == size // 32, ~(-1 << size % 32), -1)
        tl.debug_barrier()
        ones = _ones(word)
        target = finalists + tl.cumsum(ones) - ones
        for nth in range(tl.max(ones)):
            rest = word & (word - 1)
            lowest = ((word ^ rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
            store(spare, row, target + nth, index * 32 + lowest, word != 0)
            word = rest
        finalists += tl.sum(ones)
    tl.debug_barrier()
    return finalists


@triton.jit
def _finalist(spare: tl.tuple, place: tl.tuple, index: tl.tensor, finalists: tl.tensor) -> tl.tensor:
    """Its column, or -1. Where all columns are finalists, they need no list."""
    row, _, _, size, _ = place
    listed = tl.where(finalists < size, finalists, 0)
    return _load_before(spare, row, index, listed, tl.where(finalists < size, -1, index))


@triton.jit
def _bisect(
    finalists: tl.tensor,
    floor: tl.tensor,
    k: tl.tensor,
    scores: tl.tuple,
    spare: tl.tuple,
    within: tl.tuple,
    place: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    PLACED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A rank that the best `k` reach, and how many of that very rank may be kept without passing `k`.

    Registers hold the ranks of the first `LANES` finalists. Only a very large k makes more, or many scores that equal
    the floor, as a ReLU's zeros do. One trial settles the latter.
    """
    ranks = _ranks(scores, within, place, _finalist(spare, place, tl.arange(0, LANES), finalists), BLOCK_SIZE, GROUP)
    low = tl.where(finalists > LANES, _rank_of(floor), tl.min(tl.where(ranks == _HIDDEN, _ALWAYS, ranks)))
    high, ties, step = tl.where(finalists > LANES, _ALWAYS, tl.max(ranks)), k, 0
    trial = tl.where(finalists > LANES, low + 1, _first_trial(ranks, low, high, place))
    while low < high:
        reached = _count(ranks >= trial)
        for first in range(LANES, finalists, PLACED):
            column = _finalist(spare, place, first + tl.arange(0, PLACED), finalists)
            reached += _count(_ranks(scores, within, place, column, BLOCK_SIZE, GROUP) >= trial)
        low = tl.where(reached >= k, trial, low)
        high = tl.where(reached < k, trial - 1, tl.where(reached == k, trial, high))
        ties = tl.where(reached < k, k - reached, tl.where(reached == k, k, ties))  # the last to fail is `high + 1`
        step += 1
        trial = _between(low, high, step)
    return low, ties


@launcher(within="{within}[{index}] holds a number below -1: name a block, or pass -1 to skip the column")
def _pick_best_entries(
    scores: tl.tuple,
    spare: tl.tuple,
    requests: tl.tuple,
    counts: tl.tuple,
    within: tl.tuple,
    table: tl.tuple,
    out: tl.tuple,
    out_slots: tl.tuple,
    out_lens: tl.tuple,
    first_token: tl.tensor,
    word: tl.tensor,
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    LOADED: tl.constexpr,
    THREADS: tl.constexpr,
    PLACED: tl.constexpr,
    ROWS: tl.constexpr,  # of a token
    FIRST: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    row, lane, k = tl.program_id(0), tl.arange(0, PLACED), size_of(out)
    token, out_row = first_token + row // ROWS, first_token * ROWS + row
    await_inputs(EARLY)
    request, seen = load_index(requests, None, token, None), load_index(counts, None, token, None)
    if within[1] != 0:
        size = size_of(within) * BLOCK_SIZE
    elif GROUP:
        size = tl.cdiv(seen, GROUP)
    else:
        size = seen
    place = (row, token, seen, size, (FIRST, size - LAST) if FIRST + LAST else ())

    # Finalists are kept if they pass the rank `lowest`, or are among the first `ties` to have it.
    finalists, lowest, ties = size, tl.full([], _HIDDEN, tl.int32), tl.zeros_like(k)
    if scores[1] != 0:  # noqa: SIM102 (the first test is made when compiling)
        if size > k:
            floor = tl.full([], float("-inf"), tl.float32)
            if size > LANES:
                floor = _floor(_best_of_parts(scores, within, place, BLOCK_SIZE, GROUP, LANES, LOADED), k, place)
                finalists = _list_finalists(floor, scores, spare, within, place, BLOCK_SIZE, GROUP, LOADED, THREADS)
            lowest, ties = _bisect(finalists, floor, k, scores, spare, within, place, BLOCK_SIZE, GROUP, LANES, PLACED)

    kept, written = tl.minimum(size, k), 0
    if (size > k) | (within[1] != 0):  # else each column is kept in its own place
        for first in range(0, finalists, PLACED):
            column = first + lane
            if scores[1] != 0:
                column = _finalist(spare, place, column, finalists)
            found = _candidates(within, place, column, BLOCK_SIZE)
            slot = slots_of(table, request, found, PAGE_SIZE, PAGE_SIZE)
            ranks = tl.where(found >= 0, _ALWAYS, _HIDDEN)
            if scores[1] != 0:  # noqa: SIM102
                if size > k:
                    ranks = _ranks(scores, within, place, column, BLOCK_SIZE, GROUP)
            marks = tl.where(ranks == lowest, 1 << 16, (ranks > lowest).to(tl.int32))  # one sum counts both kinds
            before, total = tl.cumsum(marks) - marks, tl.sum(marks)
            wins = (ranks > lowest) | ((ranks == lowest) & (before >> 16 < ties))
            target = written + (before & 0xFFFF) + tl.minimum(before >> 16, ties)
            store(out, out_row, target, found, wins)
            store(out_slots, token, target, slot, wins)
            tied = tl.minimum(total >> 16, ties)
            written += (total & 0xFFFF) + tied
            ties -= tied
        kept = written
    for first in range(written, k, PLACED):
        found = tl.where(first + lane < kept, first + lane, -1)
        slot = slots_of(table, request, found, PAGE_SIZE, PAGE_SIZE)
        store(out, out_row, first + lane, found, None)
        store(out_slots, token, first + lane, slot, None)
    store(out_lens, None, token, kept, None)
    if within[1] != 0:
        for first in range(0, size_of(within), PLACED):
            report(word, blame(no_fault(token), within, token, tl.min(load(within, token, first + lane, 0, None)) < -1))
