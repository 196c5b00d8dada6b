"""The attention kernel. A program takes one stripe for one head group; see `scheduler` and `tuning.Packing`."""

import triton
import triton.language as tl

from pagefold._backends.triton import formats, runs, segments, softmax
from pagefold._backends.triton.faults import checked_scales, cut_request, judge
from pagefold._backends.triton.launch import kernel
from pagefold._backends.triton.main_loop import sweep
from pagefold._backends.triton.records import CUT, TILE, field

_AUDITED = tl.constexpr(16)  # tokens at a time


@kernel("tiles", "cuts", "partials", "rows", "q", "k", "v", "out")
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
    q: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k: tl.tensor,
    k_page_stride: tl.tensor,
    k_slot_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v: tl.tensor,
    v_page_stride: tl.tensor,
    v_slot_stride: tl.tensor,
    v_head_stride: tl.tensor,
    out: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    k_scales: tl.tensor,
    k_scales_stride: tl.tensor,
    v_scales: tl.tensor,
    v_scales_stride: tl.tensor,
    lse: tl.tensor,
    lse_heads: tl.tensor,  # 0 if there is no LSE to write
    sink_logits: tl.tensor,
    sink_heads: tl.tensor,  # 0 without sink logits
    scale: tl.tensor,
    softcap: tl.tensor,
    slopes: tl.tensor,
    S: tl.constexpr,
) -> None:
    # Head groups vary fastest, so a page's heads are read together. Later tiles see more keys, so they start first.
    head_group = tl.program_id(0) % head_groups
    stripe = (tl.num_programs(0) - 1 - tl.program_id(0)) // head_groups
    PER_KV_HEAD: tl.constexpr = (S.group + S.tile_heads - 1) // S.tile_heads  # head groups
    kv_head = (head_group // PER_KV_HEAD).to(tl.int64)
    first_head = kv_head.to(tl.int32) * S.group + head_group % PER_KV_HEAD * S.tile_heads
    # Interpreted, a constant less a tensor is a wrapped tensor until it is assigned, which Triton 3.7 and 3.8 refuse.
    heads_left = S.group - head_group % PER_KV_HEAD * S.tile_heads
    head_count = tl.minimum(heads_left, S.tile_heads)
    keys = (k + kv_head * k_head_stride * S.kv_unit, k_page_stride, k_slot_stride)
    values = (v + kv_head * v_head_stride * S.kv_unit, v_page_stride, v_slot_stride)

    v_scale = 1.0
    if S.fp8:
        k_scale, v_scale = tl.load(k_scales + kv_head * k_scales_stride), tl.load(v_scales + kv_head * v_scales_stride)
        k_scale, v_scale = checked_scales(fault_word, k_scale, v_scale, kv_head, S.latent)
        scale *= k_scale
    rate = scale if S.raw_scores else 1.0
    results = (out, out_token_stride, out_head_stride, lse, lse_heads, sink_logits, sink_heads, v_scale)

    cut = cuts + stripe.to(tl.int64) * CUT.WIDTH
    first_tile, first_block = field(cut, CUT.TILE), field(cut, CUT.BLOCK)
    last_tile, last_block = field(cut + CUT.WIDTH, CUT.TILE), field(cut + CUT.WIDTH, CUT.BLOCK)
    audits = (tl.load(cut + CUT.DEMAND) > pages) | (cut_request(rows, tokens, planned_tokens) >= 0)
    arrivals, seat, number, resumed = counts + 1, -1, first_tile, 0
    while number < last_tile + (last_block > 0):  # a trip for each tile, or unless S.segment for each of its runs
        tile = tiles + number.to(tl.int64) * TILE.WIDTH
        blocks, first_token = field(tile, TILE.BLOCKS), tl.load(tile + TILE.TOKEN)
        begin = tl.where(number == first_tile, first_block, 0)
        end = tl.where(number == last_tile, last_block, blocks)
        token_count = tl.minimum(field(tile, TILE.COUNT), tokens - first_token.to(tl.int32))
        members = (first_token, token_count, first_head, head_count)

        token, head, live = _members(tl.arange(0, S.rows), members, S)
        q_rows = q + (token * q_token_stride + head.to(tl.int64) * q_head_stride) * S.q_unit
        query = _load_query(q_rows, live, 0, S.key_head, S)
        query_tail = _load_query(q_rows, live, S.key_head, S.key_tail, S) if S.key_tail else query
        slope = None if slopes is None else tl.load(slopes + head, mask=live, other=0.0)
        origin = tl.load(tile + TILE.SOURCE)
        source = origin if table is None else table + origin * table_width
        # What a sweep works on: the queries, the cache, the tokens' rows of bounds, and how products become scores.
        task = (tile, query, query_tail, keys, values, pages, source, rows, token, live, tokens, scale, rate)

        if S.segment:
            while begin < end:
                run = segments.run_at(tile, begin, S)
                state = _sweep_in_order(begin, run[1], task, q, table, softcap, slope, S)
                room = (arrivals, partials, seat, seats, head_group, head_groups)
                whole, seat, row_max, row_sum, weighted = segments.climb(state, tile, run, room, live, rate, S)
                if whole:
                    _store(row_max, row_sum, weighted, rate, token, head, live, results, S)
                begin = run[1]
        else:
            start = tl.maximum(begin, resumed)
            stop = tl.minimum(start + S.run_keys // S.keys, end)
            state = softmax.start(S.rows, S.value_width)
            if S.unmasked_inner:
                inner_begin, inner_end = _inner_blocks(tile, start, stop)
                edges, inner = (start, inner_begin, inner_end, stop), (inner_begin, inner_end, inner_end, inner_end)
                state = sweep(state, edges, task, q, table, softcap, slope, S, True)
                state = sweep(state, inner, task, q, table, softcap, slope, S, False)
            else:
                state = sweep(state, (start, stop, stop, stop), task, q, table, softcap, slope, S, True)
            row_max, row_sum, weighted = state

            if stop - start == blocks:
                _store(row_max, row_sum, weighted, rate, token, head, live, results, S)
            else:
                # The runs of a split add up in its own partial, and those of a whole tile in a seat.
                if stop - start < end - begin:
                    seat = runs.take_seat(seat, arrivals, seats)
                    tl.debug_barrier()  # it may just have been read
                stripe_blocks, work = tl.load(cut + CUT.STRIPE_BLOCKS), tl.load(tile + TILE.START)
                is_split = end - begin < blocks
                first_stripe = tl.where(is_split, work // stripe_blocks, 0).to(tl.int32)
                last_stripe = tl.where(is_split, (work + blocks - 1) // stripe_blocks, 0).to(tl.int32)
                splits = (first_stripe, last_stripe, tl.where(is_split, 2 * seats + head_group, 2 * seat), head_groups)
                own = _slot(tl.where(is_split, stripe, 0), splits)
                runs.store(state, runs.rows_of(partials, tl.where(resumed > 0, 2 * seat + 1, own), S), live, S)
                if resumed > 0:
                    runs.add_partial(partials, own, 2 * seat + 1, members, rate, S)
                combines = stop == end
                if combines & is_split:  # published by the store's barrier and the atomic's release
                    arrived = arrivals + seats + first_stripe * head_groups + head_group
                    combines = tl.atomic_add(arrived, 1, sem="acq_rel") == last_stripe - first_stripe
                    tl.store(arrived, 0, mask=combines)
                if combines:  # the last to arrive
                    _combine(partials, splits, members, rate, results, S)
            resumed = tl.where(stop < end, stop, 0)
        number += tl.where(resumed == 0, 1, 0)
    runs.leave_seat(arrivals, seat)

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
                    _store_nan(judged, bad, head_groups // PER_KV_HEAD * S.group, results, S)


@triton.jit
def _store_nan(token: tl.tensor, bad: tl.tensor, heads: tl.tensor, results: tl.tuple, S: tl.constexpr) -> None:
    out, token_stride, head_stride, lse, lse_heads, _, _, _ = results
    column = tl.arange(0, S.value_width)[None, :]
    nan = formats.to_result(tl.full([1, S.value_width], float("nan"), tl.float32), out.dtype.element_ty)
    for head in range(heads):
        out_rows = out + (token * token_stride + tl.cast(head, tl.int64) * head_stride) * S.q_unit
        tl.store(out_rows[:, None] + column, nan, mask=bad[:, None] & (column < S.value_dim))
        tl.store(lse + token * lse_heads + head, float("nan"), mask=bad & (token * 0 < lse_heads))


@triton.jit
def _inner_blocks(tile: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    inner_begin = tl.minimum(tl.maximum(field(tile, TILE.INNER_BEGIN), begin), end)
    return inner_begin, tl.minimum(tl.maximum(field(tile, TILE.INNER_END), inner_begin), end)


@triton.jit
def _sweep_in_order(
    begin: tl.tensor,
    end: tl.tensor,
    task: tl.tuple,
    q: tl.tensor,
    table: tl.tensor,
    softcap: tl.tensor,
    slope: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The state of a segment. Which blocks are inner depends on the tile, so it must not decide the order of a sum."""
    row_max, _, weighted = softmax.start(S.rows, S.value_width)
    state = (row_max, tl.zeros([S.rows, S.sum_lanes], tl.float32), weighted)
    if S.unmasked_inner:
        inner_begin, inner_end = _inner_blocks(task[0], begin, end)
        edge, inner = (begin, inner_begin, inner_begin, inner_begin), (inner_begin, inner_end, inner_end, inner_end)
        if begin < inner_begin:  # even an empty sweep fills its pipeline
            state = sweep(state, edge, task, q, table, softcap, slope, S, True)
        if inner_begin < inner_end:
            state = sweep(state, inner, task, q, table, softcap, slope, S, False)
        begin = inner_end
    if begin < end:
        state = sweep(state, (begin, end, end, end), task, q, table, softcap, slope, S, True)
    row_max, row_sums, weighted = state
    return row_max, tl.sum(row_sums, 1), weighted


@triton.jit
def _members(tile_row: tl.tensor, members: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The token and the query head of a tile's rows, and which rows are in use."""
    first_token, token_count, first_head, head_count = members
    token, head = tile_row // S.tile_heads, tile_row % S.tile_heads
    return first_token + token, first_head + head, (token < token_count) & (head < head_count)


@triton.jit
def _load_query(
    q_rows: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    column = FIRST + tl.arange(0, WIDTH)[None, :]
    query = tl.load(q_rows[:, None] + column, mask=live[:, None] & (column < S.key_dim), other=0.0)
    return formats.to_operand(query, query.dtype)


@triton.jit
def _slot(stripe: tl.tensor, splits: tl.tuple) -> tl.tensor:
    """Where a stripe leaves its partial of a split tile: a tile's slots lie below those of any later tile."""
    first_stripe, _, first_slot, head_groups = splits
    return (first_stripe + stripe) * head_groups + first_slot


@triton.jit
def _combine(
    partials: tl.tensor,
    splits: tl.tuple,
    members: tl.tuple,
    rate: tl.tensor,
    results: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Combines a tile's splits in their own order, whichever arrived last, so that results repeat bit for bit."""
    for first_row in range(0, members[1] * S.tile_heads, S.combine_rows):
        tile_row = first_row + tl.arange(0, S.combine_rows)
        token, head, live = _members(tile_row, members, S)
        # `combine_splits` states run side by side and meet at the end, so threads exchange nothing inside the loop.
        maxes = tl.full([S.combine_splits, S.combine_rows, 1], float("-inf"), tl.float32)
        sums = tl.zeros([S.combine_splits, S.combine_rows, 1], tl.float32)
        values = tl.zeros([S.combine_splits, S.combine_rows, S.value_width], tl.float32)
        for first_stripe in range(splits[0], splits[1] + 1, S.combine_splits):
            stripe = first_stripe + tl.arange(0, S.combine_splits)[:, None, None]
            partial = runs.row_of(partials, _slot(stripe, splits), tile_row[None, :, None], S)
            exists = (stripe <= splits[1]) & live[None, :, None]
            # ".cg" reads past L1, which other processors' stores do not reach.
            split_values = tl.load(partial + tl.arange(0, S.value_width), mask=exists, other=0.0, cache_modifier=".cg")
            split_maxes = tl.load(partial + S.value_width, mask=exists, other=float("-inf"), cache_modifier=".cg")
            split_sums = tl.load(partial + S.value_width + 1, mask=exists, other=0.0, cache_modifier=".cg")
            new_maxes = tl.maximum(maxes, split_maxes)
            weights, decay = softmax.weight(split_maxes, new_maxes, rate), softmax.weight(maxes, new_maxes, rate)
            maxes, sums = new_maxes, sums * decay + split_sums * weights
            values = values * decay + split_values * weights
        row_max = tl.max(maxes, 0)
        weights = softmax.weight(maxes, row_max[None, :, :], rate)
        row_max, row_sum = tl.max(row_max, 1), tl.sum(tl.sum(sums * weights, 0), 1)
        weighted = tl.sum(values * weights, 0)
        _store(row_max, row_sum, weighted, rate, token, head, live, results, S)


@triton.jit
def _store(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    weighted: tl.tensor,
    rate: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    results: tl.tuple,
    S: tl.constexpr,
) -> None:
    out, token_stride, head_stride, lse, lse_heads, sink_logits, sink_heads, v_scale = results
    sink_logit = tl.load(sink_logits + head, mask=live & (head < sink_heads), other=float("-inf"))
    result, row_lse = softmax.finish(row_max, row_sum, weighted * v_scale, rate, sink_logit, out.dtype.element_ty)
    column = tl.arange(0, S.value_width)[None, :]
    out_rows = out + (token * token_stride + head.to(tl.int64) * head_stride) * S.q_unit
    result = formats.to_result(result, out.dtype.element_ty)
    tl.store(out_rows[:, None] + column, result, mask=live[:, None] & (column < S.value_dim))
    tl.store(lse + token * lse_heads + head, row_lse, mask=live & (head < lse_heads))
