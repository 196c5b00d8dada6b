"""The attention kernel. A program takes one stripe for one head group; see `scheduler` and `tuning.Packing`."""

import triton
import triton.language as tl

from pagefold._backends.triton import biases, epilogue, lines, prefix_tiles, prologue, ranges, runs, segments, softmax
from pagefold._backends.triton.faults import cut_request, judge
from pagefold._backends.triton.launch import kernel
from pagefold._backends.triton.records import CUT, ROW, TILE, field

_AUDITED = tl.constexpr(16)  # tokens at a time


@kernel("tiles", "cuts", "partials", "rows", "q", "sides", "out")
def attend_dense(
    tiles: tl.tensor,
    cuts: tl.tensor,
    counts: tl.tensor,  # the audit's, the seats', and then each stripe's arrivals for the split tile that begins in it
    partials: tl.tensor,  # two for each seat, and then two for each stripe
    fault_word: tl.tensor,
    rows: tl.tensor,
    planned_tokens: tl.tensor,
    demands: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    head_groups: tl.tensor,
    seats: tl.tensor,  # see `runs`
    tokens: tl.tensor,
    pages: tl.tensor,
    prefixes: tl.tuple,  # see `prefix_tiles`; or None
    q: tl.tuple,  # these three as `prologue` takes them
    sides: tl.tuple,
    scales: tl.tuple,
    results: tl.tuple,  # `epilogue.Results`
    score_options: tl.tuple,  # `Scoring`, less the sink logits
    bias: tl.tuple,  # `biases.Terms`, or None
    S: tl.constexpr,
    P: tl.constexpr,  # of prefix tiles
) -> None:
    lines.fetch_whole()
    # Head groups vary fastest, so a page's heads are read together. Later tiles see more keys, so they start first.
    head_group = tl.program_id(0) % head_groups
    stripe = (tl.num_programs(0) - 1 - tl.program_id(0)) // head_groups
    kv_head, ahead, head_count = prologue.heads_of(head_group, S)
    first_head = kv_head.to(tl.int32) * S.group + ahead
    keys, values, k_scale, v_scale = prologue.cache_of(sides, scales, kv_head, fault_word, S)
    scale = score_options.scale * k_scale if S.k.head_scale else score_options.scale
    rate = scale if S.raw_scores else 1.0

    cut = cuts + stripe.to(tl.int64) * CUT.WIDTH
    first_tile, first_block = field(cut, CUT.TILE), field(cut, CUT.BLOCK)
    last_tile, last_block = field(cut + CUT.WIDTH, CUT.TILE), field(cut + CUT.WIDTH, CUT.BLOCK)
    audits = (tl.load(cut + CUT.DEMAND) > pages) | (cut_request(rows, tokens, planned_tokens) >= 0)
    arrivals, seat, number, resumed, end_tile = counts + 1, -1, first_tile, 0, last_tile + (last_block > 0)
    if table is None:
        number = _next_within(tiles, number, end_tile, pages)
    if P is not None:
        shared = prefix_tiles.of_program(prefixes, cut, arrivals, partials, seats, head_group, head_groups, S)
        layer = (q, keys, values, score_options, scale, rate, bias)
        prefix_tiles.attend(shared, layer, (table, table_width, pages), rows, tokens, P)
    first_left, end_left = end_tile, 0  # the tiles that share a prefix, and that this program is to finish
    repeats = tl.zeros([], tl.int1)  # the last trip; see `_sweep_run`
    # A trip for each tile, or unless S.segment for each of its runs. What is hoisted out of it spills in the main loop.
    while tl.condition(number < end_tile, disable_licm=P is not None or not S.hoists):
        tile = tiles + number.to(tl.int64) * TILE.WIDTH
        blocks, first_token = field(tile, TILE.BLOCKS), tl.load(tile + TILE.TOKEN)
        begin = tl.where(number == first_tile, first_block, 0)
        end = tl.where(number == last_tile, last_block, blocks)
        token_count = tl.minimum(tl.load(tile + TILE.COUNT), tokens - first_token).to(tl.int32)  # see `prefix_tiles`
        members = (first_token, token_count, first_head, head_count)

        tile_rows = prologue.rows_in(_all_rows(number, S), members, S)
        token, _, live = tile_rows
        queries = prologue.load_queries(q, tile_rows, S)
        scoring = (score_options, scale, rate, tile_rows, bias)
        origin = tl.load(tile + TILE.SOURCE)
        source = origin if table is None else table + origin * table_width
        task = (tile, (queries, keys, values, scoring), (table, source, pages), rows, token, live, tokens)

        if S.segment:
            while begin < end:
                run = segments.run_at(tile, begin, S)
                state = _sweep_in_order(begin, run[1], task, S)
                room = (arrivals, partials, seat, seats, head_group, head_groups)
                whole, seat, state = segments.climb(state, tile, run, room, live, rate, S)
                if whole:
                    epilogue.store(state, rate, v_scale, tile_rows, results, S)
                begin = run[1]
        else:
            start = tl.maximum(begin, resumed)
            stop = tl.minimum(start + S.run_keys // S.keys, end)
            state, is_spoilt = _sweep_run(start, stop, task, members, v_scale, repeats, S)
            if S.keeps_max:  # a loop that carries a needless variable is rebuilt, and loses `disable_licm`
                repeats = is_spoilt

            place = -1 if P is None else field(tile, TILE.PLACE)
            tile_rows = prologue.rows_in(_all_rows(stop, S), members, S)
            if repeats:
                stop = resumed
            elif (stop - start == blocks) & (place < 0):
                epilogue.store(state, rate, v_scale, tile_rows, results, S)
            else:
                # The runs of a split add up in its own partial, and those of a whole tile in a seat, or in its place.
                if stop - start < end - begin:
                    seat = runs.take_seat(seat, arrivals, seats)
                    tl.debug_barrier()  # it may just have been read
                stripe_blocks, work = tl.load(cut + CUT.STRIPE_BLOCKS), tl.load(tile + TILE.START)
                is_split = end - begin < blocks
                first_stripe = tl.where(is_split, work // stripe_blocks, 0).to(tl.int32)
                last_stripe = tl.where(is_split, (work + blocks - 1) // stripe_blocks, 0).to(tl.int32)
                # A stripe's slot for a split tile: a tile's slots lie below those of any later tile.
                slot = tl.where(is_split, 2 * seats + head_group, 2 * seat)
                own = runs.slot_of(partials, (first_stripe + tl.where(is_split, stripe, 0)) * head_groups + slot, S)
                if P is not None:
                    own = tl.where(is_split | (place < 0), own, prefix_tiles.own_partial(shared, tile, S))
                spare = runs.slot_of(partials, 2 * seat + 1, S)
                partial = runs.row_in(tl.where(resumed > 0, spare, own), _all_rows(stop, S), S)
                runs.store(state, partial, tile_rows[2], S)
                if resumed > 0:
                    runs.add_partial(own, spare, members, rate, S)
                combines, count, step = stop == end, last_stripe - first_stripe + 1, head_groups * S.rows
                arrived = arrivals + seats + first_stripe * head_groups + head_group
                first = runs.slot_of(partials, 2 * first_stripe * head_groups + slot, S)
                if S.team and combines & (count > 2 * S.team) & (place < 0):
                    # Neighbours first. No split tile begins in the inner stripes, so their counters are free.
                    team = (stripe - first_stripe) // S.team
                    size = tl.minimum(count - team * S.team, S.team)
                    combines = runs.arrives_last(arrived + (1 + team) * head_groups, size)
                    if combines:
                        runs.add_splits(runs.row_in(first, team * S.team * step, S), step, size, members, rate, S)
                    count, step = tl.cdiv(count, S.team), step * S.team
                if combines & is_split:
                    combines = runs.arrives_last(arrived, count)
                if P is not None and combines & (place >= 0):
                    first_left, end_left = tl.minimum(first_left, number), number + 1
                elif combines:
                    _finish_split((first, step, count), members, rate, v_scale, results, S)
            resumed = tl.where(stop < end, stop, 0)
        number += tl.where((resumed == 0) & ~repeats, 1, 0)
        if table is None:
            number = _next_within(tiles, number, end_tile, pages)
    runs.leave_seat(arrivals, seat)
    if P is not None:
        left = (tiles, first_left, end_left, runs.slot_of(partials, 2 * seats + head_group, S))
        prefix_tiles.finish(shared, left, tokens, rate, v_scale, results, S, P)

    # Bad requests get NaN at no cost to good steps: the last program to end overwrites their rows.
    if audits:
        tl.debug_barrier()
        if tl.atomic_add(counts, 1, sem="acq_rel") == tl.num_programs(0) - 1:
            tl.store(counts, 0)
            lacking = cut_request(rows, tokens, planned_tokens)
            for first in range(0, tokens, _AUDITED):
                judged = tl.minimum(first + tl.arange(0, _AUDITED), tokens - 1).to(tl.int64)
                bad = judge(fault_word, demands, rows, judged, lacking, pages, table is not None)
                if tl.max(bad.to(tl.int32)) > 0:
                    epilogue.store_nan(judged, bad, head_groups // tl.cdiv(S.group, S.tile_heads) * S.group, results, S)


@triton.jit
def _all_rows(count: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """As if they depended on a `count`, which is never negative.

    The compiler would work out all their addresses ahead of the main loop, and spill them.
    """
    return (count >> 31 & S.rows if S.spares_registers else 0) + tl.arange(0, S.rows)


@triton.jit
def _next_within(tiles: tl.tensor, number: tl.tensor, end: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Skips tiles whose keys pass the end of a ragged cache: nothing bounds their number, and their rows get NaN."""
    overruns = True
    while overruns & (number < end):
        tile = tiles + number.to(tl.int64) * TILE.WIDTH
        overruns = tl.load(tile + TILE.HI) > tl.maximum(slots - tl.load(tile + TILE.SOURCE), 0)
        number += overruns.to(tl.int32)
    return number


@triton.jit
def _inner_blocks(task: tl.tuple, begin: tl.tensor, end: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of those from `begin` to `end`: the ones that need neither a mask nor a bias."""
    tile, rows, bias = task[0], task[3], task[1][3][4]
    if bias is not None:
        lo, hi = biases.out_of_reach(bias, rows + tl.load(tile + TILE.TOKEN) * ROW.WIDTH)
        origin = field(tile, TILE.SINK_BLOCKS) - field(tile, TILE.LO) // S.keys
        begin = tl.minimum(tl.maximum(origin + tl.cdiv(lo, S.keys), begin), end)
        end = tl.minimum(tl.maximum(origin + hi // S.keys, begin), end)
    inner_begin = tl.minimum(tl.maximum(field(tile, TILE.INNER_BEGIN), begin), end)
    return inner_begin, tl.minimum(tl.maximum(field(tile, TILE.INNER_END), inner_begin), end)


@triton.jit
def _less_the_likely_peak(
    task: tl.tuple, begin: tl.tensor, end: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The inner blocks that may keep the others' maximum. Every row sees one that is left out, and so has a maximum.

    That is the first, where models park their attention. With ALiBi it is the last, and all from the tile's own on.
    """
    tile, rows, options = task[0], task[3], task[1][3][0]
    if options.alibi_slopes is None:
        begin = tl.minimum(begin + 1, end)
    else:
        position = tl.load(rows + tl.load(tile + TILE.TOKEN) * ROW.WIDTH + ROW.POSITION)
        own = field(tile, TILE.SINK_BLOCKS) - field(tile, TILE.LO) // S.keys + position // S.keys
        end = tl.maximum(tl.minimum(end - 1, own), begin)
    return begin, end


@triton.jit
def _sweep_run(
    begin: tl.tensor,
    end: tl.tensor,
    task: tl.tuple,
    members: tl.tuple,
    v_scale: tl.tensor,
    is_repeat: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """The state of a run, and whether it is of no use. A repeat then takes all its blocks in the masked loop."""
    state, is_spoilt = softmax.start(S.rows, S.value_width), tl.zeros([], tl.int1)
    if S.unmasked_inner:
        inner_begin, inner_end = _inner_blocks(task, begin, end, S)
        if S.keeps_max:
            inner_begin, inner_end = _less_the_likely_peak(task, inner_begin, inner_end, S)
            inner_end = tl.where(is_repeat, inner_begin, inner_end)
        edges, inner = (begin, inner_begin, inner_end, end), (inner_begin, inner_end, inner_end, inner_end)
        if S.keeps_max or not S.skips_empty or inner_end - inner_begin < end - begin:
            state = ranges.sweep(state, edges, task, S, True)
        if not S.skips_empty or inner_begin < inner_end:
            state = ranges.sweep(state, inner, task, S, False, S.keeps_max)
            if S.keeps_max:
                live, rate = prologue.rows_in(_all_rows(inner_end, S), members, S)[2], task[1][3][2]
                is_spoilt = (inner_begin < inner_end) & ~softmax.is_sound(state, live, rate, v_scale, S.raw_scores)
    else:
        state = ranges.sweep(state, (begin, end, end, end), task, S, True)
    return state, is_spoilt


@triton.jit
def _sweep_in_order(begin: tl.tensor, end: tl.tensor, task: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The state of a segment. Which blocks are inner depends on the tile, so it must not decide the order of a sum."""
    row_max, _, weighted = softmax.start(S.rows, S.value_width)
    state = (row_max, tl.zeros([S.rows, S.sum_lanes], tl.float32), weighted)
    if S.unmasked_inner:
        inner_begin, inner_end = _inner_blocks(task, begin, end, S)
        edge, inner = (begin, inner_begin, inner_begin, inner_begin), (inner_begin, inner_end, inner_end, inner_end)
        if begin < inner_begin:  # even an empty sweep fills its pipeline
            state = ranges.sweep(state, edge, task, S, True)
        if inner_begin < inner_end:
            state = ranges.sweep(state, inner, task, S, False)
        begin = inner_end
    if begin < end:
        state = ranges.sweep(state, (begin, end, end, end), task, S, True)
    row_max, row_sums, weighted = state
    return row_max, tl.sum(row_sums, 1), weighted


@triton.jit
def _finish_split(
    splits: tl.tuple, members: tl.tuple, rate: tl.tensor, v_scale: tl.tensor, results: tl.tuple, S: tl.constexpr
) -> None:
    """Most tiles have two splits, whose rows need not wait for one another."""
    if S.pair_rows > S.combine_rows and splits[2] <= 2:
        _finish_rows(splits, members, rate, v_scale, results, 1, S.pair_rows, S)
    else:
        _finish_rows(splits, members, rate, v_scale, results, S.combine_splits, S.combine_rows, S)


@triton.jit
def _finish_rows(
    splits: tl.tuple,
    members: tl.tuple,
    rate: tl.tensor,
    v_scale: tl.tensor,
    results: tl.tuple,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """A few rows at a time, so as to spare registers."""
    first, step, count = splits
    for first_row in range(0, members[1] * S.tile_heads, ROWS):
        tile_row = first_row + tl.arange(0, ROWS)
        tile_rows = prologue.rows_in(tile_row, members, S)
        state = runs.combine_splits(runs.row_in(first, tile_row, S), step, count, tile_rows[2], rate, SPLITS, S)
        epilogue.store(state, rate, v_scale, tile_rows, results, S)
