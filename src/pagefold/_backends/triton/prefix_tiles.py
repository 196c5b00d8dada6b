"""How the attention kernel reads shared prefixes, ahead of its own stripe. `P` is the `Constants` of their tiles.

Each stripe leaves a partial for each member of its tiles, and whoever finishes a token's own tile adds those. It may
have to wait for them. Programs first claim stripes until none is left, so it waits only for ones that are running.
`attend` and `finish` are real calls. Inlined, they would take registers from the main loop of steps that share nothing.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import epilogue, prologue, ranges, runs, softmax
from pagefold._backends.triton.records import CUT, MEMBER, TILE, field

COUNTERS = (
    3  # for each head group: of the stripes that are claimed and that are done, and of the programs that have left
)
_COUNTERS, _DONE, _LEFT = tl.constexpr(COUNTERS), tl.constexpr(1), tl.constexpr(2)
_FEWEST_TO_TURN = tl.constexpr(16)  # blocks of a stripe: all of a shorter one's keys stay in L2


@triton.jit
def of_program(
    prefixes: tl.tuple,
    cut: tl.tensor,
    counters: tl.tensor,
    partials: tl.tensor,
    seats: tl.tensor,
    head_group: tl.tensor,
    head_groups: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The others' `shared`. A head group is here all of a KV head's. Counters and partials follow those of the seats.

    `prefixes` is the plan's buffer, its `Layout`, and the most tokens that share. Their own partials come first.
    """
    cuts, layout, places = prefixes
    lists = (cuts + layout.tiles, cuts, cuts + layout.members, cuts + layout.first_members, places)
    counters += 2 * seats + head_group * _COUNTERS
    partials = runs.slot_of(partials, 4 * seats, S)
    return lists, field(cut, CUT.PREFIX_STRIPES), counters, partials, head_group, head_groups


@triton.jit
def own_partial(shared: tl.tuple, tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Of a tile that shares, and is not split."""
    prefixes, _, _, partials, head_group, _ = shared
    return runs.row_in(partials, (tl.load(tile + TILE.PLACE) + head_group * prefixes[4]) * S.group, S)


@triton.jit
def _partial(shared: tl.tuple, member: tl.tensor, stripe: tl.tensor, head: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Members are in the order of their tiles, so no two stripes meet."""
    prefixes, _, _, partials, _, head_groups = shared
    index = (member + stripe * (P.rows // P.group) + prefixes[4]).to(tl.int64)
    return runs.row_in(partials, index * head_groups * P.group + head, P)


@triton.jit(noinline=True)
def attend(
    shared: tl.tuple,
    layer: tl.tuple,
    paging: tl.tuple,
    rows: tl.tensor,
    tokens: tl.tensor,
    P: tl.constexpr,
) -> None:
    prefixes, stripes, counters, _, _, _ = shared
    if stripes > 0:
        stripe = tl.atomic_add(counters, 1, sem="relaxed")
        while tl.condition(stripe < stripes, disable_licm=True):
            cut = prefixes[1] + stripe * CUT.WIDTH
            number, begin = field(cut, CUT.TILE), field(cut, CUT.BLOCK)
            last_tile, last_block = field(cut + CUT.WIDTH, CUT.TILE), field(cut + CUT.WIDTH, CUT.BLOCK)
            while tl.condition(number < last_tile + (last_block > 0), disable_licm=True):
                tile = prefixes[0] + number * TILE.WIDTH
                end = tl.where(number == last_tile, last_block, field(tile, TILE.BLOCKS))
                _attend_split(shared, (tile, stripe, begin, end), layer, paging, rows, tokens, P)
                number, begin = number + 1, begin * 0
            tl.atomic_add(counters + _DONE, 1, sem="release")  # with the last store's barrier
            stripe = tl.atomic_add(counters, 1, sem="relaxed")


@triton.jit
def _attend_split(
    shared: tl.tuple,
    split: tl.tuple,
    layer: tl.tuple,
    paging: tl.tuple,
    rows: tl.tensor,
    tokens: tl.tensor,
    P: tl.constexpr,
) -> None:
    """It starts at a multiple of the stripes' length and wraps round, so that a level's tiles meet in L2."""
    tile, stripe, begin, end = split
    q, keys, values, options, scale, rate, bias = layer
    table, table_width, pages = paging
    period = field(shared[0][1], CUT.STRIPE_BLOCKS)
    turn = begin + (period - (field(tile, TILE.LO) // P.keys + begin) % period) % period
    turn = tl.where((turn < end) & (period >= _FEWEST_TO_TURN), turn, begin)
    start, done = turn, 0
    while tl.condition(done < end - begin, disable_licm=True):  # a trip for each run
        members = (tl.load(tile + TILE.MEMBER), field(tile, TILE.COUNT), shared[4] * P.group, P.group)
        member, head, live = prologue.rows_in(tl.arange(0, P.rows), members, P)
        token = tl.load(shared[0][2] + member * MEMBER.WIDTH + MEMBER.TOKEN, mask=live, other=0)
        live &= token < tokens
        tile_rows = (token, head, live)
        operands = (prologue.load_queries(q, tile_rows, P), keys, values, (options, scale, rate, tile_rows, bias))
        source = table + tl.load(tile + TILE.SOURCE) * table_width
        task = (tile, operands, (table, source, pages), rows, token, live, tokens)
        state = softmax.start(P.rows, P.value_width)
        run_end, earlier = tl.minimum(done + P.run_keys // P.keys, end - begin), done
        while done < run_end:
            stop = tl.minimum(start + run_end - done, end)
            state = ranges.sweep(state, (start, stop, stop, stop), task, P, P.shares_rows or bias is not None)
            start, done = tl.where(stop == end, begin, stop), done + stop - start
        partial = _partial(shared, member, stripe, head, P)
        runs.add_state(state, partial, live, earlier, rate, P)


@triton.jit(noinline=True)
def finish(
    shared: tl.tuple,
    left: tl.tuple,
    tokens: tl.tensor,
    rate: tl.tensor,
    v_scale: tl.tensor,
    results: tl.tuple,
    S: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Every program ends here. `left` is a range of the own tiles, and the first slot of splits."""
    _, stripes, counters, _, _, head_groups = shared
    tiles, number, end, slots = left
    if stripes > 0:
        done = tl.where(number < end, 0, stripes)
        while done < stripes:
            done = tl.atomic_add(counters + _DONE, 0, sem="acquire")
        while number < end:
            tile = tiles + number.to(tl.int64) * TILE.WIDTH
            first, count = tl.load(tile + TILE.FIRST_STRIPE), field(tile, TILE.STRIPES)
            first_token = tl.load(tile + TILE.TOKEN)
            own = tl.where(count > 1, runs.slot_of(slots, 2 * first * head_groups, S), own_partial(shared, tile, S))
            for index in range(tl.where(field(tile, TILE.PLACE) < 0, 0, field(tile, TILE.COUNT))):
                # Not as the loop's bound: in `min(count, tokens - first_token)`, ptxas 12.8 for sm_90 drops the minus.
                if first_token + index < tokens:
                    splits = (runs.row_in(own, index * S.group, S), head_groups * S.rows, count)
                    _finish_token(shared, first_token + index, splits, rate, v_scale, results, S, P)
            number += 1
        is_last = tl.atomic_add(counters + _LEFT, 1, sem="acq_rel") == tl.num_programs(0) // head_groups - 1
        tl.store(counters, 0, mask=is_last)
        tl.store(counters + _DONE, 0, mask=is_last)
        tl.store(counters + _LEFT, 0, mask=is_last)


@triton.jit
def _finish_token(
    shared: tl.tuple,
    token: tl.tensor,
    splits: tl.tuple,
    rate: tl.tensor,
    v_scale: tl.tensor,
    results: tl.tuple,
    S: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """From the splits of its own keys, and then those of each level, from the top down."""
    prefixes, _, _, _, head_group, head_groups = shared
    _, _, members, first_members, _ = prefixes
    for ahead in range(0, S.group, S.combine_rows):
        row = ahead + tl.arange(0, S.combine_rows)
        state, live = softmax.start(S.combine_rows, S.value_width), row < S.group
        partial, step, count = splits
        member = tl.load(first_members + token).to(tl.int32)
        while count > 0:
            record, exists = members + member * MEMBER.WIDTH, member >= 0
            first = tl.load(record + MEMBER.FIRST_STRIPE, mask=exists, other=0)
            splits_below = tl.load(record + MEMBER.STRIPES, mask=exists, other=0).to(tl.int32)
            below = tl.load(record + MEMBER.NEXT, mask=exists, other=-1).to(tl.int32)
            level = runs.combine_splits(runs.row_in(partial, row, S), step, count, live, rate, S.combine_splits, S)
            state, partial = (
                softmax.combine(state, level, rate),
                _partial(shared, member, first, head_group * S.group, P),
            )
            step, count, member = head_groups * (P.rows // P.group * P.group), splits_below, below
        epilogue.store(state, rate, v_scale, (token + row * 0, head_group * S.group + row, live), results, S)
