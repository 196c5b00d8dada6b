"""Where an invariant plan cuts a tile's keys, and in what order splits combine. See docs/internals/invariance.md.

A position numbers a request's blocks of keys. A node at `level` is the positions that agree but for that many low bits.
Segments are the leaves, and sink tokens lie at position 0. Splits are the nodes at a tile's `SPLIT_LEVEL`.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import runs, softmax
from pagefold._backends.triton.records import TILE, field

_OCTAVE_BITS = tl.constexpr(4)  # far out, segments grow: there are 16 to each doubling of the position
STACK = _OCTAVE_BITS.value + 2  # so a program has at most this many partials that wait: for a sibling, or for a run
SLOTS = 3  # for each seat, for the partials of split tiles
_STACK, _SLOTS, _WHOLE = tl.constexpr(STACK), tl.constexpr(SLOTS), tl.constexpr(30)


@triton.jit
def _log2(count: tl.tensor) -> tl.tensor:
    """Rounded down, below 2^24. Negative for 0."""
    return (count.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _leaf_level(position: tl.tensor, SEGMENT_BLOCKS: tl.constexpr) -> tl.tensor:
    return _log2(tl.maximum(position >> _OCTAVE_BITS, SEGMENT_BLOCKS))


@triton.jit
def _extent(tile: tl.tensor, KEYS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first and last position of the blocks that follow a tile's sink blocks, and the number of those."""
    first, sink_blocks = field(tile, TILE.LO) // KEYS, field(tile, TILE.SINK_BLOCKS)
    return first, first + field(tile, TILE.BLOCKS) - sink_blocks - 1, sink_blocks


@triton.jit
def choose_splits(
    tiles: tl.tensor,
    tile_count: tl.tensor,
    stripe_blocks: tl.tensor,
    stripes: tl.tensor,
    KEYS: tl.constexpr,
    SEGMENT_BLOCKS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Sets `SPLIT_LEVEL` and `SLOT`. Splits are a quarter of a stripe or so, or longer until the slots suffice."""
    level, needed = _log2(tl.minimum(stripe_blocks // 4 + 1, 2**24)), stripes.to(tl.int64) * _SLOTS + 1
    while needed > stripes * _SLOTS:
        needed *= 0
        for base in range(0, tile_count, AT_ONCE):
            number = base + tl.arange(0, AT_ONCE)
            tile, exists = tiles + tl.minimum(number, tile_count - 1).to(tl.int64) * TILE.WIDTH, number < tile_count
            first, last, sink_blocks = _extent(tile, KEYS)
            split_level = tl.maximum(level, _leaf_level(last, SEGMENT_BLOCKS))
            splits = (last >> split_level) - (first >> split_level) + 1
            is_split = exists & (splits > 1) & ((last - first) >> level > 0)
            own = tl.where(is_split, splits + (sink_blocks > 0), 0).to(tl.int64)
            tl.store(tile + TILE.SPLIT_LEVEL, tl.where(is_split, split_level, _WHOLE), mask=exists)
            tl.store(tile + TILE.SLOT, needed + tl.cumsum(own, 0) - own, mask=exists)
            needed += tl.sum(own)
        level += 1
    tl.debug_barrier()


@triton.jit
def nearest_cut(
    tiles: tl.tensor, tile_count: tl.tensor, number: tl.tensor, block: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Moves a cut, at a `block` of tile `number`, to where a split begins."""
    tile = tiles + tl.maximum(tl.minimum(number, tile_count - 1), 0) * TILE.WIDTH
    first, last, sink_blocks = _extent(tile, KEYS)
    split_level, position = field(tile, TILE.SPLIT_LEVEL), first + tl.maximum(block - sink_blocks, 0)
    before = tl.maximum(position >> split_level << split_level, first)
    after = tl.minimum(((position >> split_level) + 1) << split_level, last + 1)
    position = tl.where(position - before <= after - position, before, after)
    ends, within = (number < tile_count) & (position > last), (first < position) & (position <= last)
    return number + ends, tl.where((number < tile_count) & within, position - first + sink_blocks, 0)


@triton.jit
def _end_of_node(tile: tl.tensor, position: tl.tensor, level: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """As a block of the tile."""
    first, last, sink_blocks = _extent(tile, S.keys)
    return sink_blocks + tl.maximum(tl.minimum(((position >> level) + 1) << level, last + 1) - first, 0)


@triton.jit
def run_at(tile: tl.tensor, block: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Of the run that begins at a tile's `block`: its position, its end, and if its segment has runs before and after.

    A run ends with its segment, at a multiple of `S.run_keys`, or with the sinks.
    """
    RUN: tl.constexpr = S.run_keys // S.keys
    first, _, sink_blocks = _extent(tile, S.keys)
    position = tl.where(block < sink_blocks, 0, first + block - sink_blocks)
    leaf = _leaf_level(position, S.segment // S.keys)
    segment_begin = tl.where(position >> leaf > 0, sink_blocks + tl.maximum((position >> leaf << leaf) - first, 0), 0)
    segment_end = _end_of_node(tile, position, leaf, S)
    end = tl.where(block < sink_blocks, tl.minimum(block + RUN, sink_blocks), block + RUN - position % RUN)
    return position, tl.minimum(end, segment_end), block > segment_begin, end < segment_end


@triton.jit
def climb(
    state: tl.tuple,
    tile: tl.tensor,
    run: tl.tuple,
    scratch: tl.tuple,
    live: tl.tensor,
    rate: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Takes a run's state up the tree, until it has to wait. Returns if it reached the root, the seat and the state.

    `run` is a result of `run_at`. The counters are the seats' and then the slots'; the partials, the slots' and then
    the seats' stacks. A segment's runs combine in a row, on top of the stack.
    """
    position, _, follows, precedes = run
    arrivals, partials, seat, seats, head_group, head_groups = scratch
    first, last, sink_blocks = _extent(tile, S.keys)
    has_sinks, split_level = sink_blocks > 0, field(tile, TILE.SPLIT_LEVEL)
    leaf = _leaf_level(position, S.segment // S.keys)
    if follows | precedes:
        seat = runs.take_seat(seat, arrivals, seats)
        waiting = runs.rows_of(partials, seats * _SLOTS + seat * _STACK + _STACK - 1, S)
        if follows:
            state = softmax.combine(state, runs.take(waiting, live, S), rate)
        if precedes:
            runs.store(state, waiting, live, S)
    level, climbs = leaf, ~precedes
    while climbs & (tl.where(has_sinks, 0, first) >> level != last >> level):
        node = position >> level
        sibling = node ^ 1
        if ((first >> level <= sibling) & (sibling <= last >> level)) | (has_sinks & (sibling == 0)):
            # Within a split, the earlier of the two waits on this program's stack. Above, both go to the tile's slots.
            within = level < split_level
            if within:
                seat = runs.take_seat(seat, arrivals, seats)
            stacked = seats * _SLOTS + seat * _STACK + tl.where(node < 2, _OCTAVE_BITS, level - leaf)
            own = _slot(tile, node, level, S) * head_groups + head_group
            other = _slot(tile, sibling, level, S) * head_groups + head_group
            if ~within | (node < sibling):
                partial = runs.rows_of(partials, tl.where(within, stacked, own), S)
                runs.store(state, partial, live, S)
            climbs = node > sibling
            if ~within:
                climbs = tl.atomic_xor(arrivals + seats + tl.maximum(own, other), 1, sem="acq_rel") == 1
            if climbs:
                partial = runs.rows_of(partials, tl.where(within, stacked, other), S)
                state = softmax.combine(state, runs.take(partial, live, S), rate)
        level += 1
    return climbs, seat, state


@triton.jit
def _slot(tile: tl.tensor, node: tl.tensor, level: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A node has the slot of its first split. Sink tokens have one of their own, ahead of the others."""
    first, _, sink_blocks = _extent(tile, S.keys)
    split_level = field(tile, TILE.SPLIT_LEVEL)
    split = (tl.maximum(node << level, first) >> split_level) - (first >> split_level)
    return field(tile, TILE.SLOT) + split + ((sink_blocks > 0) & (node > 0))
