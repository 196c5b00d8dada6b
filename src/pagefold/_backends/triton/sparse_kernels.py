"""The kernels of sparse attention. A program takes some heads of one token through a split of its selected keys.

The keys of two selections, `a` and `b`, are cut into blocks and laid end to end. `A` and `B` are their
`constants.Constants`, which agree in the tile and the widths.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import epilogue, prologue, runs, selections, softmax
from pagefold._backends.triton.faults import report
from pagefold._backends.triton.launch import kernel


@kernel("q", "out", "partials", "waiting", "sides")
def attend(
    q: tl.tuple,  # as `prologue` takes it
    results: tl.tuple,  # `epilogue.Results`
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
    score_options: tl.tuple,  # `Scoring`, of a scale alone
    a: tl.tuple,  # `selections.Selected`
    b: tl.tuple,  # None without a second selection
    A: tl.constexpr,
    B: tl.constexpr,
) -> None:
    # Head groups vary fastest, so that programs which read the same keys run together.
    head_group, split = tl.program_id(0) % head_groups, tl.program_id(0) // head_groups % splits
    token = (tl.program_id(0) // head_groups // splits).to(tl.int64)
    kv_head, ahead, head_count = prologue.heads_of(head_group, A)
    member = ahead + tl.arange(0, A.rows)
    head, live = kv_head * A.group + member, member < A.group

    a_count, bad = selections.count(a, token, tokens, fault_word, A)
    a_blocks = tl.cdiv(a_count, A.keys)
    blocks = a_blocks
    if B is not None:
        b_count, b_bad = selections.count(b, token, tokens, fault_word, B)
        blocks, bad = blocks + tl.cdiv(b_count, A.keys), bad | b_bad
    first_block = (blocks.to(tl.int64) * split // splits).to(tl.int32)
    last_block = (blocks.to(tl.int64) * (split + 1) // splits).to(tl.int32)

    a_first, a_end = first_block * A.keys, tl.minimum(last_block * A.keys, a_count)
    outside = selections.outside(a, token, a_first, a_end)
    if B is not None:
        b_first = tl.maximum(first_block - a_blocks, 0) * A.keys
        b_end = tl.minimum((last_block - a_blocks) * A.keys, b_count)
        outside = tl.maximum(outside, selections.outside(b, token, b_first, b_end))
    # Here, so that they and the slots are on their way together.
    queries = prologue.load_queries(q, (token, head, live), A) if waiting is None else None
    for done in range(selections.CHECKED, (last_block - first_block) * A.keys, selections.CHECKED):
        outside = tl.maximum(outside, selections.outside(a, token, a_first + done, a_end))
        if B is not None:
            outside = tl.maximum(outside, selections.outside(b, token, b_first + done, b_end))
    fault = tl.max(outside)
    report(fault_word, fault, token, fault > 0)
    spoiler = tl.where(bad | (fault > 0), float("nan"), 0.0)  # a sum of weights that starts as NaN stays so

    RUN: tl.constexpr = A.run_keys // A.keys
    seat, run_count = -1, 1 if waiting is None else tl.maximum(tl.cdiv(last_block - first_block, RUN), 1)
    for run in range(run_count):
        # Among runs the queries are loaded anew, or they would hold shared memory throughout.
        own = queries if waiting is None else prologue.load_queries(q, (token, head, live), A)
        begin = first_block + run * RUN
        end = last_block if waiting is None else tl.minimum(begin + RUN, last_block)
        task = (own, (token, head, live), kv_head, score_options, fault_word, spoiler)
        a_walk, b_walk = (a, token, begin * A.keys, tl.minimum(end * A.keys, a_count)), None
        if B is not None:
            b_begin = tl.maximum(begin - a_blocks, 0) * A.keys
            b_walk = (b, token, b_begin, tl.minimum((end - a_blocks) * A.keys, b_count))
        if A.keeps_max and results.max_logits is None:
            state, attempt = softmax.start(A.rows, A.value_width), 0
            while tl.condition(attempt < 2, disable_licm=True):
                state = _sweep_both(task, a_walk, b_walk, attempt > 0, A, B)
                attempt += tl.where(softmax.is_sound(state, live, 1.0, 1.0, False), 2, 1)
        else:
            state = _sweep_both(task, a_walk, b_walk, None, A, B)
        if waiting is not None and run_count > 1:
            seat = runs.take_seat(seat, taken, seats)
            state = runs.add_run(state, run, waiting, seat, (token, 1, 0, head_count), live, A)
        if run == run_count - 1:
            if partials is None:
                epilogue.store(state, 1.0, 1.0, (token, head, live), results, A)
            else:
                partial = partials + ((token * heads + head) * all_splits + first_split + split) * (A.value_width + 4)
                runs.store(state, partial, live, A)
    if waiting is not None:
        runs.leave_seat(taken, seat)


@triton.jit
def _sweep_both(
    task: tl.tuple, a_walk: tl.tuple, b_walk: tl.tuple, is_repeat: tl.tensor, A: tl.constexpr, B: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The state of a run; see `selections.sweep`."""
    queries, tile_rows, kv_head, options, fault_word, spoiler = task
    keys, values, k_scale, v_scale = prologue.cache_of(a_walk[0].sides, a_walk[0].scales, kv_head, fault_word, A)
    row_max, row_sum, weighted = softmax.start(A.rows, A.value_width)
    operands = (queries, keys, values, (options, options.scale * k_scale, 1.0, tile_rows, None))
    state = selections.sweep((row_max, row_sum + spoiler, weighted), operands, a_walk, is_repeat, A)
    if B is not None:
        a_v_scale = v_scale
        keys, values, k_scale, v_scale = prologue.cache_of(b_walk[0].sides, b_walk[0].scales, kv_head, fault_word, B)
        if A.v.head_scale or B.v.head_scale:  # the sums change their unit
            state = (state[0], state[1], state[2] * (a_v_scale / v_scale))
        operands = (queries, keys, values, (options, options.scale * k_scale, 1.0, tile_rows, None))
        state = selections.sweep(state, operands, b_walk, is_repeat, B)
    return state[0], state[1], state[2] * v_scale


@kernel("out", "partials")
def combine(results: tl.tuple, partials: tl.tensor, heads: tl.tensor, all_splits: tl.tensor, S: tl.constexpr) -> None:
    """A program combines the partials of one head of one token."""
    row = tl.program_id(0).to(tl.int64) + tl.zeros([1], tl.int64)
    first, live = partials + row * all_splits * (S.value_width + 4), row >= 0
    state = runs.combine_splits(first, 1, all_splits, live, 1.0, S.combine_splits, S)
    epilogue.store(state, 1.0, 1.0, (row // heads, row % heads, live), results, S)
