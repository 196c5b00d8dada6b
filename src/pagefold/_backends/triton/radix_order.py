"""The radix tree of a plan's page table, whatever the order of its requests.

Requests meet `COHORT` at a time, one in each lane of a vector. Each finds where it branches off the earlier ones. That
gives the *radix order*, in which the requests under any node are neighbours, and then the nodes.
"""

import triton
import triton.language as tl

from pagefold._backends.triton.reach import load_index
from pagefold._backends.triton.records import BRANCH, PREFIX_BLOCK, ROW, SHORTEST_PREFIX, SUMMARY_WORDS

COHORT = tl.constexpr(512)
_FEWEST_BLOCKS = tl.constexpr(SHORTEST_PREFIX.value // PREFIX_BLOCK.value)
_MOST_BLOCKS = tl.constexpr(2**21)  # so that a count and a lane fit one word
_NOBODY = tl.constexpr(2**31 - 1)
_COMPARED, _MET = tl.constexpr(4096), tl.constexpr(32)  # at a time: entries of two rows, and requests that all meet


@triton.jit
def sharers(request: tl.tensor, real: tl.tensor, step: tl.tuple) -> tuple[tl.tensor, ...]:
    """Each request's first token, its count of those, and the leading blocks that they all see. Counts may be 0.

    Only a good request shares: the plan's table has its seen pages.
    """
    rows, tokens, demands, offsets, offsets_stride, most_tokens = step
    first = load_index(offsets, request.to(tl.int64), offsets_stride, real)
    real &= (first < tokens) & (tl.load(demands + SUMMARY_WORDS + 1 + request, mask=real, other=0) > 0)
    row = rows + first * ROW.WIDTH
    count = tl.load(row + ROW.QUERY_LEN, mask=real, other=0)
    real &= (tl.load(row + ROW.REQUEST, mask=real, other=-1) == request) & (count <= most_tokens)
    count, keys = tl.where(real, count, 0), tl.where(real, _MOST_BLOCKS * PREFIX_BLOCK, 0)
    for index in range(tl.max(count)):
        own, exists = row + index * ROW.WIDTH, index < count
        seen = tl.minimum(tl.load(own + ROW.HI, mask=exists), tl.load(own + ROW.TREE_START, mask=exists))
        seen = tl.where(tl.load(own + ROW.LO, mask=exists) == 0, seen, 0)
        keys = tl.where(exists, tl.minimum(keys, seen), keys)
    return first.to(tl.int32), count, keys // PREFIX_BLOCK


@triton.jit
def write_branch(branches: tl.tensor, request: tl.tensor, step: tl.tuple, paging: tl.tuple) -> None:
    table, width, page_size = paging
    lane, own = tl.arange(0, COHORT), request % COHORT
    pages, others = table + request.to(tl.int64) * width, table + (request - own + lane).to(tl.int64) * width
    parent, blocks = -1, 0
    # An entry that is not seen may hold anything, which here costs only time.
    alike = _agree(pages, others, lane * 0 + _FEWEST_BLOCKS, lane < own, page_size)
    if tl.max(alike.to(tl.int32)) > 0:
        reach = sharers(request - own + lane, alike | (lane == own), step)[2]
        left = tl.sum(tl.where(lane == own, reach, 0))
        most = tl.minimum(reach, left)
        alike &= most >= _FEWEST_BLOCKS
        # In a radix tree, two requests that have one page in common have all before it. Other tables make this a guess.
        guess, most = tl.where(alike, _FEWEST_BLOCKS, 0), tl.where(alike, most, 0)
        while left > 0:
            middle = (guess + most + 1) // 2
            agrees = _agree(pages, others, middle, guess < most, page_size)
            guess, most = tl.where(agrees, middle, guess), tl.where(agrees, most, tl.maximum(middle - 1, guess))
            left //= 2
        deepest = tl.max(guess)
        parent = tl.min(tl.where(guess == deepest, lane, COHORT))
        blocks = _common_blocks(pages, table + (request - own + parent).to(tl.int64) * width, deepest, page_size)
    branch = branches + request * BRANCH.WIDTH
    tl.store(branch + BRANCH.PARENT, tl.where(blocks >= _FEWEST_BLOCKS, parent, -1))
    tl.store(branch + BRANCH.BLOCKS, tl.where(blocks >= _FEWEST_BLOCKS, blocks, 0))
    tl.store(branch + BRANCH.SHARED_KEYS, 0)


@triton.jit
def _agree(pages: tl.tensor, others: tl.tensor, blocks: tl.tensor, asked: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    """On the page of the last key of so many blocks."""
    column = (blocks * PREFIX_BLOCK - 1) // page_size
    return asked & (tl.load(pages + column, mask=asked) == tl.load(others + column, mask=asked))


@triton.jit
def _common_blocks(pages: tl.tensor, others: tl.tensor, most: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    entries = tl.cdiv(most * PREFIX_BLOCK, page_size)
    same = tl.zeros([_COMPARED], tl.int32) + entries
    for base in range(0, entries, _COMPARED):
        column = base + tl.arange(0, _COMPARED)
        exists = column < entries
        differs = exists & (tl.load(pages + column, mask=exists) != tl.load(others + column, mask=exists))
        same = tl.where(differs, tl.minimum(same, column), same)
    return tl.minimum(tl.min(same) * page_size // PREFIX_BLOCK, most)


@triton.jit
def at(values: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.gather(values, tl.minimum(tl.maximum(lane, 0), COHORT - 1), 0)


@triton.jit
def follow(link: tl.tensor, weight: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The end of each lane's chain, which links to itself, and the sum of the weights before that end."""
    weight, length = tl.where(link == tl.arange(0, COHORT), 0, weight), 1
    while length < count:
        weight, link, length = weight + at(weight, link), at(link, link), 2 * length
    return link, weight


@triton.jit
def _rank(blocks: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Among siblings: those that branch off deeper come first."""
    return lane - (blocks - _MOST_BLOCKS) * COHORT


@triton.jit
def write_order(branches: tl.tensor, parent: tl.tensor, blocks: tl.tensor, count: tl.tensor) -> None:
    """`VISITED` and `COMMON`, of a cohort of `count`. A request comes after its parent, and its children after it."""
    lane = tl.arange(0, COHORT)
    own, real = branches + lane * BRANCH.WIDTH, lane < count
    # One that leaves before its parent does, as after a wrong guess, is its sibling.
    strays = (parent >= 0) & (at(blocks, parent) >= blocks)
    while tl.max(strays.to(tl.int32)) > 0:
        parent = tl.where(strays, at(parent, parent), parent)
        strays = (parent >= 0) & (at(blocks, parent) >= blocks)
    tl.store(own + BRANCH.PARENT, parent, mask=real)
    tl.debug_barrier()

    child, sibling = tl.full([COHORT], _NOBODY, tl.int32), tl.full([COHORT], _NOBODY, tl.int32)  # the first; the next
    for base in range(0, count, _MET):
        other = base + tl.arange(0, _MET)[:, None]
        above = tl.load(branches + other * BRANCH.WIDTH + BRANCH.PARENT, mask=other < count, other=-2)
        rank = _rank(tl.load(branches + other * BRANCH.WIDTH + BRANCH.BLOCKS, mask=other < count, other=0), other)
        is_later = (above == parent[None, :]) & (rank > _rank(blocks, lane)[None, :])
        child = tl.minimum(child, tl.min(tl.where(above == lane[None, :], rank, _NOBODY), 0))
        sibling = tl.minimum(sibling, tl.min(tl.where(is_later, rank, _NOBODY), 0))
    ancestor, _ = follow(tl.where((sibling == _NOBODY) & (parent >= 0), parent, lane), lane, count)
    after = tl.where(child == _NOBODY, at(sibling, ancestor), child)
    _, later = follow(tl.where(after == _NOBODY, lane, after % COHORT), lane * 0 + 1, count)
    place = branches + (count - 1 - later) * BRANCH.WIDTH
    tl.store(place + BRANCH.VISITED, lane, mask=real)
    tl.store(place + BRANCH.COMMON, blocks, mask=real)
    tl.debug_barrier()


@triton.jit
def neighbours(branches: tl.tensor, common: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each place of the order, the nearest before and after it whose `COMMON` is no greater; or 0 and `count`.

    A place begins a child of the node whose depth is its `COMMON`. These two begin the children on either side.
    """
    lane = tl.arange(0, COHORT)
    before, after = lane * 0, lane * 0 + count
    for base in range(0, count, _MET):
        other = base + tl.arange(0, _MET)[:, None]
        depth = tl.load(branches + other * BRANCH.WIDTH + BRANCH.COMMON, mask=other < count, other=_NOBODY)
        parts = depth <= common[None, :]
        before = tl.maximum(before, tl.max(tl.where(parts & (other < lane[None, :]), other, 0), 0))
        after = tl.minimum(after, tl.min(tl.where(parts & (other > lane[None, :]), other, _NOBODY), 0))
    return before, after
