"""The kernels of sparse attention. A program takes some heads of one token through a split of its selected keys.

The keys of two selections, `a` and `b`, are cut into blocks and laid end to end. A selection is `slots` and `lens`, or
else a plan's `rows` and `table`. `A` and `B` are their `constants.Constants`, which agree in the tile and the widths.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import formats, runs, softmax
from pagefold._backends.triton.faults import checked_scales, cut_request, judge, report
from pagefold._backends.triton.flash import _load_query
from pagefold._backends.triton.launch import kernel
from pagefold._backends.triton.main_loop import _dot, _load_block, _unsigned
from pagefold._backends.triton.records import ROW

SOURCE_ARGUMENTS = 24
_CHECKED = tl.constexpr(2048)  # slots at a time
_COMBINED = tl.constexpr(4)  # partials at a time


@kernel("q", "out", "partials", "waiting", "a_k", "a_v", "b_k", "b_v")
def attend(
    q: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    out: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    lse: tl.tensor,
    max_logits: tl.tensor,
    sink_logits: tl.tensor,
    partials: tl.tensor,  # [tokens, heads, all_splits, value_width + 4], or None to write the results
    waiting: tl.tensor,  # two partials for each seat, or None if no split can be longer than a run
    taken: tl.tensor,
    seats: tl.tensor,
    fault_word: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    head_groups: tl.tensor,
    splits: tl.tensor,  # of this pair of selections
    first_split: tl.tensor,
    all_splits: tl.tensor,
    scale: tl.tensor,
    # Not tuples, whose integers Triton would specialise on.
    a_k: tl.tensor,
    a_k_page_stride: tl.tensor,
    a_k_slot_stride: tl.tensor,
    a_k_head_stride: tl.tensor,
    a_v: tl.tensor,
    a_v_page_stride: tl.tensor,
    a_v_slot_stride: tl.tensor,
    a_v_head_stride: tl.tensor,
    a_capacity: tl.tensor,  # in slots
    a_k_scales: tl.tensor,
    a_k_scales_stride: tl.tensor,
    a_v_scales: tl.tensor,
    a_v_scales_stride: tl.tensor,
    a_slots: tl.tensor,
    a_token_stride: tl.tensor,  # or that of a plan's table
    a_column_stride: tl.tensor,  # None for 1
    a_width: tl.tensor,  # or a plan's tokens
    a_lens: tl.tensor,
    a_lens_stride: tl.tensor,
    a_slots_fault: tl.tensor,
    a_lens_fault: tl.tensor,
    a_rows: tl.tensor,
    a_demands: tl.tensor,
    a_table: tl.tensor,
    b_k: tl.tensor,
    b_k_page_stride: tl.tensor,
    b_k_slot_stride: tl.tensor,
    b_k_head_stride: tl.tensor,
    b_v: tl.tensor,
    b_v_page_stride: tl.tensor,
    b_v_slot_stride: tl.tensor,
    b_v_head_stride: tl.tensor,
    b_capacity: tl.tensor,
    b_k_scales: tl.tensor,
    b_k_scales_stride: tl.tensor,
    b_v_scales: tl.tensor,
    b_v_scales_stride: tl.tensor,
    b_slots: tl.tensor,
    b_token_stride: tl.tensor,
    b_column_stride: tl.tensor,
    b_width: tl.tensor,
    b_lens: tl.tensor,
    b_lens_stride: tl.tensor,
    b_slots_fault: tl.tensor,
    b_lens_fault: tl.tensor,
    b_rows: tl.tensor,
    b_demands: tl.tensor,
    b_table: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,  # None without a second selection
) -> None:
    # Head groups vary fastest, so that programs which read the same keys run together.
    head_group, split = tl.program_id(0) % head_groups, tl.program_id(0) // head_groups % splits
    token = (tl.program_id(0) // head_groups // splits).to(tl.int64)
    PER_KV_HEAD: tl.constexpr = (A.group + A.tile_heads - 1) // A.tile_heads  # head groups
    kv_head = (head_group // PER_KV_HEAD).to(tl.int64)
    member = head_group % PER_KV_HEAD * A.tile_heads + tl.arange(0, A.rows)
    head, live = kv_head * A.group + member, member < A.group
    q_rows = q + (token * q_token_stride + head * q_head_stride) * A.q_unit
    queries = _queries(q_rows, live, A) if waiting is None else None

    a_count, bad = _count(token, a_width, a_lens, a_lens_stride, a_rows, fault_word, a_lens_fault)
    bad |= _judge(token, tokens, a_rows, a_demands, a_table, a_width, a_capacity, fault_word, A)
    a_blocks = tl.cdiv(a_count, A.keys)
    blocks = a_blocks
    if B is not None:
        b_count, b_bad = _count(token, b_width, b_lens, b_lens_stride, b_rows, fault_word, b_lens_fault)
        bad |= b_bad | _judge(token, tokens, b_rows, b_demands, b_table, b_width, b_capacity, fault_word, B)
        blocks += tl.cdiv(b_count, A.keys)
    first_block = (blocks.to(tl.int64) * split // splits).to(tl.int32)
    last_block = (blocks.to(tl.int64) * (split + 1) // splits).to(tl.int32)

    a_listed = (first_block * A.keys, tl.minimum(last_block * A.keys, a_count), token * a_token_stride, a_capacity)
    outside = _outside(a_listed[0], a_listed, a_slots, a_column_stride, a_slots_fault)
    if B is not None:
        b_first, b_last = tl.maximum(first_block - a_blocks, 0) * A.keys, (last_block - a_blocks) * A.keys
        b_listed = (b_first, tl.minimum(b_last, b_count), token * b_token_stride, b_capacity)
        outside = tl.maximum(outside, _outside(b_first, b_listed, b_slots, b_column_stride, b_slots_fault))
    for done in range(_CHECKED, (last_block - first_block) * A.keys, _CHECKED):
        outside = tl.maximum(outside, _outside(a_listed[0] + done, a_listed, a_slots, a_column_stride, a_slots_fault))
        if B is not None:
            outside = tl.maximum(outside, _outside(b_first + done, b_listed, b_slots, b_column_stride, b_slots_fault))
    fault = tl.max(outside)
    report(fault_word, fault, token, fault > 0)
    spoiler = tl.where(bad | (fault > 0), float("nan"), 0.0)  # a sum of weights that starts as NaN stays so

    RUN: tl.constexpr = A.run_keys // A.keys
    seat, run_count = -1, 1 if waiting is None else tl.maximum(tl.cdiv(last_block - first_block, RUN), 1)
    for run in range(run_count):
        own = queries if waiting is None else _queries(q_rows, live, A)  # or they would hold shared memory throughout
        begin = first_block + run * RUN
        end = last_block if waiting is None else tl.minimum(begin + RUN, last_block)
        k = (a_k + kv_head * a_k_head_stride * A.kv_unit, a_k_page_stride, a_k_slot_stride)
        v = (a_v + kv_head * a_v_head_stride * A.kv_unit, a_v_page_stride, a_v_slot_stride)
        a_columns = (begin * A.keys, tl.minimum(end * A.keys, a_count), token, a_token_stride, a_capacity)
        k_scale, v_scale = _scales(a_k_scales, a_k_scales_stride, a_v_scales, a_v_scales_stride, kv_head, fault_word, A)
        row_max, row_sum, weighted = softmax.start(A.rows, A.value_width)
        state, rate = (row_max, row_sum + spoiler, weighted), scale * k_scale
        state = _sweep(state, own, k, v, rate, a_columns, a_slots, a_column_stride, a_rows, a_table, q, A)

        if B is not None:
            k = (b_k + kv_head * b_k_head_stride * B.kv_unit, b_k_page_stride, b_k_slot_stride)
            v = (b_v + kv_head * b_v_head_stride * B.kv_unit, b_v_page_stride, b_v_slot_stride)
            first, last = tl.maximum(begin - a_blocks, 0) * A.keys, tl.minimum((end - a_blocks) * A.keys, b_count)
            b_columns, a_v_scale = (first, last, token, b_token_stride, b_capacity), v_scale
            k_scale, v_scale = _scales(
                b_k_scales, b_k_scales_stride, b_v_scales, b_v_scales_stride, kv_head, fault_word, B
            )
            if A.fp8 or B.fp8:  # the sums change their unit
                state = (state[0], state[1], state[2] * (a_v_scale / v_scale))
            rate = scale * k_scale
            state = _sweep(state, own, k, v, rate, b_columns, b_slots, b_column_stride, b_rows, b_table, q, B)

        row_max, row_sum, weighted = state[0], state[1], state[2] * v_scale
        if waiting is not None and run_count > 1:
            seat = runs.take_seat(seat, taken, seats)
            runs.store((row_max, row_sum, weighted), runs.rows_of(waiting, 2 * seat + tl.minimum(run, 1), A), live, A)
            if run > 0:
                heads_here = tl.minimum(A.group - head_group % PER_KV_HEAD * A.tile_heads, A.tile_heads)
                runs.add_partial(waiting, 2 * seat, 2 * seat + 1, (token, 1, 0, heads_here), 1.0, A)
            row_max, row_sum, weighted = runs.load(runs.rows_of(waiting, 2 * seat, A), live, A)
        if run == run_count - 1:
            if partials is None:
                out_rows = out + (token * out_token_stride + head * out_head_stride) * A.q_unit
                row = token * heads + head
                _store((row_max, row_sum, weighted), out_rows, row, head, live, lse, max_logits, sink_logits, A)
            else:
                partial = partials + ((token * heads + head) * all_splits + first_split + split) * (A.value_width + 4)
                runs.store((row_max, row_sum, weighted), partial, live, A)
    if waiting is not None:
        runs.leave_seat(taken, seat)


@triton.jit
def _queries(q_rows: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    query = _load_query(q_rows, live, 0, S.key_head, S)
    return query, _load_query(q_rows, live, S.key_head, S.key_tail, S) if S.key_tail else query


@triton.jit
def _scales(
    k_scales: tl.tensor,
    k_stride: tl.tensor,
    v_scales: tl.tensor,
    v_stride: tl.tensor,
    kv_head: tl.tensor,
    word: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    k_scale, v_scale = 1.0, 1.0
    if S.fp8:
        k_scale, v_scale = tl.load(k_scales + kv_head * k_stride), tl.load(v_scales + kv_head * v_stride)
        k_scale, v_scale = checked_scales(word, k_scale, v_scale, kv_head, S.latent)
    return k_scale, v_scale


@triton.jit
def _count(
    token: tl.tensor,
    width: tl.tensor,
    lens: tl.tensor,
    lens_stride: tl.tensor,
    rows: tl.tensor,
    word: tl.tensor,
    fault: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A token's columns, and whether its length is bad. Those of a plan are its sink keys and then its other keys."""
    bad = token < 0
    if rows is not None:
        row = rows + token * ROW.WIDTH
        count = tl.load(row + ROW.SINK_HI) - tl.load(row + ROW.SINK_LO) + tl.load(row + ROW.HI) - tl.load(row + ROW.LO)
    elif lens is not None:
        given = tl.load(lens + token * lens_stride)
        bad = (given < 0) | (given > width)
        report(word, fault, token, bad)
        count = tl.where(bad, 0, given).to(tl.int32)
    else:
        count = width
    return count, bad


@triton.jit
def _judge(
    token: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    demands: tl.tensor,
    table: tl.tensor,
    planned_tokens: tl.tensor,
    capacity: tl.tensor,
    word: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Whether the selection is a plan in which the token's request is bad."""
    bad = token < 0
    if rows is not None:
        cut = cut_request(rows, tokens, planned_tokens)
        bad = judge(word, demands, rows, token, cut, capacity // S.page_size, table is not None)
    return bad


@triton.jit
def _outside(
    first: tl.tensor, listed: tl.tuple, slots: tl.tensor, column_stride: tl.tensor, fault: tl.tensor
) -> tl.tensor:
    """For the columns from `first` on: `fault` where a slot is bad, and else 0. A look in the main loop costs more."""
    _, end, offset, capacity = listed
    column = first + tl.arange(0, _CHECKED)
    found = column * 0
    if slots is not None:
        slot = _listed(column, column < end, slots + offset, column_stride)
        found = tl.where((slot < -1) | (slot >= capacity), fault, 0)
    return found


@triton.jit
def _listed(column: tl.tensor, wanted: tl.tensor, row: tl.tensor, column_stride: tl.tensor) -> tl.tensor:
    place = row + (column if column_stride is None else column.to(tl.int64) * column_stride)
    return tl.load(place, mask=wanted, other=-1)


@triton.jit
def _slots(
    first: tl.tensor,
    columns: tl.tuple,
    slots: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Of the block of columns from `first` on. Unsigned, and at least the capacity where there is no key."""
    _, end, token, token_stride, capacity = columns
    column = first + tl.arange(0, S.keys)
    if rows is None:
        slot = _listed(column, column < end, slots + token * token_stride, column_stride)
    else:
        row = rows + token * ROW.WIDTH
        sink_lo, tree_start = tl.load(row + ROW.SINK_LO), tl.load(row + ROW.TREE_START)
        past_sinks = column - (tl.load(row + ROW.SINK_HI) - sink_lo)
        key = tl.where(past_sinks < 0, sink_lo + column, tl.load(row + ROW.LO) + past_sinks)
        tree = tl.load((row + ROW.TREE_LOW).to(tl.pointer_type(tl.int64)))
        is_ancestor = (tree >> ((key - tree_start) & 63).to(tl.int64)) & 1 != 0
        seen = (column < end) & ((past_sinks < 0) | (key < tree_start) | is_ancestor)
        if table is None:
            slot = tl.where(seen, tl.load(row + ROW.KEY_OFFSET) + key.to(tl.int64), -1)
        else:
            entry = tl.load(row + ROW.REQUEST).to(tl.int64) * token_stride + key // S.page_size
            page = tl.load(table + entry, mask=seen, other=-1).to(tl.int64)
            slot = tl.where((page >= 0) & (page < 2**31 - 1), page * S.page_size + key % S.page_size, -1)
    if not S.compact:
        slot = slot.to(tl.int64)
    elif slot.dtype == tl.int64:
        slot = tl.minimum(_unsigned(slot), capacity.to(tl.uint64)).to(tl.int32)
    return _unsigned(slot)


@triton.jit
def _sweep(
    state: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    scale: tl.tensor,
    columns: tl.tuple,
    slots: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    q: tl.tensor,  # for its type alone
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Adds a range of one selection's columns to a softmax `state`. `main_loop.sweep` explains the loop's form."""
    row_max, row_sum, weighted = state
    begin, end, _, _, capacity = columns
    slot = _slots(begin, columns, slots, column_stride, rows, table, S)
    row_sums = tl.zeros([S.rows, S.sum_lanes], tl.float32) + row_sum[:, None] / S.sum_lanes
    for first in range(begin, end, S.keys):
        readable = slot < capacity.to(slot.dtype)  # any other key loads as zeros: its memory may hold NaN
        place = (slot // S.page_size, slot % S.page_size, readable)
        key_block = _load_block(keys, place, q, 0, S.key_head, S.key_dim, S)
        if S.key_tail:
            key_tail = _load_block(keys, place, q, S.key_head, S.key_tail, S.key_dim, S)
        value_block = key_block if S.latent else _load_block(values, place, q, 0, S.value_width, S.value_dim, S)
        slot = _slots(first + S.keys, columns, slots, column_stride, rows, table, S)

        scores = _dot(queries[0], tl.trans(key_block), None)
        if S.key_tail and S.shares_rows:
            scores = tl.fma(_dot(queries[1], tl.trans(key_tail), None), 1.0, scores)
        elif S.key_tail:
            scores = _dot(queries[1], tl.trans(key_tail), scores)
        if S.shares_rows:
            if capacity >= 0:  # always, but the branch hides the first product from the second
                scores = tl.where(readable[None, :], scores * scale, float("-inf"))
        else:
            scores = tl.where(readable[None, :], scores * scale, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = softmax.key_weight(scores, new_max[:, None], 1.0, q.dtype.element_ty)
        decay = softmax.weight(row_max, new_max, 1.0)
        sums = tl.sum(weights, 1, keep_dims=True) if S.sum_lanes == 1 else weights
        row_max, row_sums = new_max, row_sums * decay[:, None] + sums
        weighted = _dot(weights.to(value_block.dtype), value_block, weighted * decay[:, None])
    return row_max, tl.sum(row_sums, 1), weighted


@triton.jit
def _store(
    state: tl.tuple,
    out_rows: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    lse: tl.tensor,
    max_logits: tl.tensor,
    sink_logits: tl.tensor,
    S: tl.constexpr,
) -> None:
    row_max, row_sum, weighted = state
    sink_logit = float("-inf") if sink_logits is None else tl.load(sink_logits + head, mask=live, other=0.0)
    result, row_lse = softmax.finish(row_max, row_sum, weighted, 1.0, sink_logit, out_rows.dtype.element_ty)
    column = tl.arange(0, S.value_width)[None, :]
    result = formats.to_result(result, out_rows.dtype.element_ty)
    tl.store(out_rows[:, None] + column, result, mask=live[:, None] & (column < S.value_dim))
    if lse is not None:
        tl.store(lse + row, row_lse, mask=live)
    if max_logits is not None:
        tl.store(max_logits + row, tl.where(row_sum == row_sum, row_max, row_sum), mask=live)


@kernel("out", "partials")
def combine(
    out: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    lse: tl.tensor,
    max_logits: tl.tensor,
    sink_logits: tl.tensor,
    partials: tl.tensor,
    heads: tl.tensor,
    all_splits: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A program combines the partials of one head of one token, in their order."""
    row = tl.program_id(0).to(tl.int64) + tl.zeros([1], tl.int64)
    row_max, row_sum, weighted = softmax.start(1, S.value_width)
    for first in range(0, all_splits, _COMBINED):
        split = first + tl.arange(0, _COMBINED)
        partial, exists = partials + (row * all_splits + split) * (S.value_width + 4), split < all_splits
        values = tl.load(partial[:, None] + tl.arange(0, S.value_width)[None, :], mask=exists[:, None], other=0.0)
        split_maxes = tl.load(partial + S.value_width, mask=exists, other=float("-inf"))
        split_sums = tl.load(partial + S.value_width + 1, mask=exists, other=0.0)
        new_max = tl.maximum(row_max, tl.max(split_maxes, 0))
        weights, decay = softmax.weight(split_maxes, new_max, 1.0), softmax.weight(row_max, new_max, 1.0)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(split_sums * weights, 0)
        weighted = weighted * decay[:, None] + tl.sum(values * weights[:, None], 0, keep_dims=True)
    token, head = row // heads, row % heads
    out_rows = out + (token * out_token_stride + head * out_head_stride) * S.q_unit
    _store((row_max, row_sum, weighted), out_rows, row, head, head >= 0, lse, max_logits, sink_logits, S)
