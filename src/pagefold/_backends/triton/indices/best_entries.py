"""The top-k of each row of the indexer's scores, by one program a row that reads the row twice and sorts nothing.

The first pass keeps the best score of each of `LANES >= 2k` interleaved parts. The k-th best of those is a floor that
about 1.4k scores reach. The second pass lists these finalists, among which bisection finds the k-th best score.
"""

import torch
import triton
import triton.language as tl

from pagefold._backends.index_interface import BestEntries, Launch
from pagefold._backends.triton.indices.launcher import Launcher, reach
from pagefold._backends.triton.indices.views import await_inputs, load, load_index, size_of, slots_of, store

# A rank is a score as an int32 that orders it wholly.
_HIDDEN, _NAN, _ALWAYS = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 2), tl.constexpr(2**31 - 1)
_FEWEST_LANES, _MOST_LANES = 2048, 8192


def pick_best_entries(call: BestEntries, device: torch.device) -> Launch:
    lanes = min(max(2 * reach(call.out[3]), _FEWEST_LANES), _MOST_LANES) if call.scores[1] else 256
    constants = (call.page_size, call.block_size, call.block_size if call.whole_blocks else 0, lanes)
    return _pick_best_entries.bind(call, device, (call.rows, 1), min(max(lanes // 256, 4), 16), *constants)


@triton.jit
def _candidates(within: tl.tuple, place: tl.tuple, column: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """The entry or block that each column stands for, or -1."""
    _, token, seen, size = place
    found = tl.where((column >= 0) & (column < size), column, -1)
    if within[1] != 0:
        block = load_index(within, token, found // BLOCK_SIZE, found >= 0)
        entry = block.to(tl.int64) * BLOCK_SIZE + found % BLOCK_SIZE
        found = tl.where((block >= 0) & (entry < seen), entry, -1).to(tl.int32)
    return found


@triton.jit
def _load_ranks(scores: tl.tuple, row: tl.tensor, column: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    bits = load(scores, row, column, 0, wanted)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(wanted, tl.where(magnitude > 0x7F800000, _NAN, tl.where(bits < 0, -magnitude, magnitude)), _HIDDEN)


@triton.jit
def _ranks(
    scores: tl.tuple,
    within: tl.tuple,
    place: tl.tuple,
    column: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    row, _, seen, size = place
    exists = _candidates(within, place, column, BLOCK_SIZE) >= 0
    if GROUP:
        ranks = tl.where(exists & (column == size - 1), _ALWAYS, _HIDDEN)
        for member in range(GROUP):
            entry = column * GROUP + member
            ranks = tl.maximum(ranks, _load_ranks(scores, row, entry, exists & (entry < seen)))
    else:
        ranks = _load_ranks(scores, row, column, exists)
    return ranks


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def _bisect(
    ranks: tl.tensor,
    finalists: tl.tensor,
    k: tl.tensor,
    scores: tl.tuple,
    spare: tl.tuple,
    within: tl.tuple,
    place: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A rank that the best `k` reach, and how many of that very rank may be kept without passing `k`.

    `ranks` are those of the first finalists. Only many equal scores, or a very large k, make more than it holds.
    """
    LANES: tl.constexpr = ranks.shape[0]
    lowest, bit, ties = tl.full([], _HIDDEN, tl.int32), tl.full([], _HIDDEN, tl.int32), k
    while bit != 0:
        trial = lowest ^ bit  # the first step clears the sign, and the others each add a bit
        reached = _count(ranks >= trial)
        for first in range(LANES, finalists, LANES):
            index = first + tl.arange(0, LANES)
            column = load(spare, place[0], index, -1, index < finalists)
            reached += _count(_ranks(scores, within, place, column, BLOCK_SIZE, GROUP) >= trial)
        lowest = tl.where(reached >= k, trial, lowest)
        ties = tl.where(reached < k, k - reached, tl.where(reached == k, k, ties))  # the last to fail is `lowest + 1`
        bit = tl.where(reached == k, 0, (bit >> 1) & ~bit)
    return lowest, ties


@Launcher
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
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lane, k = tl.program_id(0), tl.arange(0, LANES), size_of(out)
    token = first_token + row
    await_inputs(EARLY)
    request, seen = load_index(requests, None, token, None), load_index(counts, None, token, None)
    if within[1] != 0:
        size = size_of(within) * BLOCK_SIZE
    elif GROUP:
        size = tl.cdiv(seen, GROUP)
    else:
        size = seen
    place = (row, token, seen, size)

    finalists, lowest, ties = size, tl.full([], _HIDDEN, tl.int32), k  # the lowest rank that is kept, and how often
    if scores[1] != 0:  # noqa: SIM102 (the first test is made when compiling)
        if size > k:
            floor = tl.full([], _HIDDEN + 1, tl.int32)
            if size > LANES:
                best = tl.full([LANES], _HIDDEN, tl.int32)
                for first in range(0, size, LANES):
                    best = tl.maximum(best, _ranks(scores, within, place, first + lane, BLOCK_SIZE, GROUP))
                floor = tl.maximum(_bisect(best, 0, k, scores, spare, within, place, BLOCK_SIZE, GROUP)[0], floor)
            finalists = 0
            for first in range(0, size, LANES):
                passes = _ranks(scores, within, place, first + lane, BLOCK_SIZE, GROUP) >= floor
                store(spare, row, finalists + tl.cumsum(passes.to(tl.int32)) - 1, first + lane, passes)
                finalists += _count(passes)
            tl.debug_barrier()
            leading = _ranks(scores, within, place, load(spare, row, lane, -1, lane < finalists), BLOCK_SIZE, GROUP)
            lowest, ties = _bisect(leading, finalists, k, scores, spare, within, place, BLOCK_SIZE, GROUP)

    kept = 0
    for first in range(0, finalists, LANES):
        column = first + lane
        wins = column < finalists
        if scores[1] != 0:  # noqa: SIM102
            if size > k:
                column = load(spare, row, column, -1, wins)
                ranks = _ranks(scores, within, place, column, BLOCK_SIZE, GROUP)
                tied = ranks == lowest
                wins = (ranks > lowest) | (tied & (tl.cumsum(tied.to(tl.int32)) <= ties))
                ties -= _count(tied)
        found = _candidates(within, place, column, BLOCK_SIZE)
        wins &= found >= 0
        target = kept + tl.cumsum(wins.to(tl.int32)) - 1
        store(out, token, target, found, wins)
        store(out_slots, token, target, slots_of(table, request, tl.where(wins, found, -1), PAGE_SIZE, PAGE_SIZE), wins)
        kept += _count(wins)
    for first in range(kept, k, LANES):
        store(out, token, first + lane, tl.full([LANES], -1, tl.int32), None)
        store(out_slots, token, first + lane, tl.full([LANES], -1, tl.int32), None)
    store(out_lens, None, token, kept, None)
