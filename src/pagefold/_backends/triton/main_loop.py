"""The main loop of attention: a tile of queries over an iterator of key blocks. `S` is a `constants.Constants`.

An iterator, such as those of `ranges`, `selections` and `blocks`, is a tuple `walk` of its own and these functions:

    FIND(trip, last, walk, S, MASKED)      loads where a block lies, and nothing past the last trip. `last` is what it
                                           found for the trip before, or None
    PLACE(trip, found, walk, S, MASKED)    turns that into each key's `(page, slot, readable)`
    POSITIONS(trip, walk, S, MASKED)       gives the rows' and the keys' positions, and perhaps one near those keys
    HIDE(scores, trip, readable, walk, S)  sets the scores of unseen keys to -inf, in a `MASKED` loop
"""

import triton
import triton.language as tl

from pagefold._backends.triton import biases, codings, planes, products, softmax


@triton.jit
def sweep(
    state: tl.tuple,
    operands: tl.tuple,
    trips: tl.tuple,
    walk: tl.tuple,
    FIND: tl.constexpr,
    PLACE: tl.constexpr,
    POSITIONS: tl.constexpr,
    HIDE: tl.constexpr,
    S: tl.constexpr,
    MASKED: tl.constexpr,
    KEEPS_MAX: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    """Adds a block to a softmax `state` for each `trip` of `range(*trips)`.

    Only a `MASKED` loop adds the bias, so other blocks must lie out of its reach.
    With `KEEPS_MAX` the state's `row_max` stays, and the caller must ask `softmax.is_sound`.
    In an invariant plan the state's `row_sum` stays in its `S.sum_lanes` columns.
    Masking is a property of the loop, since a branch inside it makes the compiler repeat the softmax in three layouts.
    But with `S.shares_rows`, `HIDE` must branch; see `products.of_keys`.
    """
    row_max, row_sum, weighted = state
    queries, keys, values, scoring = operands
    options, _, rate, tile_rows, bias = scoring
    slope = None if options.alibi_slopes is None else slopes_of(options, tile_rows, S)
    DTYPE: tl.constexpr = queries[2].dtype.element_ty
    keys, values = planes.prepared(keys, S.k), planes.prepared(values, S.v)
    weighted = products.sums_in_parts(weighted, S)
    begin, end, step = trips
    found = FIND(begin, None, walk, S, MASKED)
    row_sums = row_sum if S.segment else tl.zeros([S.rows, S.sum_lanes], tl.float32) + row_sum[:, None] / S.sum_lanes
    for trip in range(begin, end, step):
        place = PLACE(trip, found, walk, S, MASKED)
        key_block = products.load_keys(keys, place, DTYPE, S)
        if not S.spares_registers:
            value_block = key_block[0] if S.latent else products.load_values(values, place, DTYPE, S)
        key_scales = codings.load_token_scales(keys, place, S.scale_columns) if S.k.token_scale else None
        if S.v.token_scale:
            value_scales = codings.load_token_scales(values, place, S.scale_columns)
        # A trip early, so that the compiler gives all its pipeline stages to K and V.
        found = FIND(trip + step, found, walk, S, MASKED)

        scores = scores_of(queries, key_block, key_scales, scoring, S)
        if slope is not None or (MASKED and bias is not None):
            scores = positioned(scores, POSITIONS(trip, walk, S, MASKED), slope, scoring, MASKED)
        if MASKED:
            scores = HIDE(scores, trip, place[2], walk, S)

        if KEEPS_MAX:
            weights = softmax.kept_weight(scores, row_max[:, None], rate, S.raw_scores)
            decay = tl.full([S.rows], 1.0, tl.float32)
        else:
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = softmax.key_weight(scores, new_max[:, None], rate, DTYPE)
            row_max, decay = new_max, softmax.weight(row_max, new_max, rate)
        sums = tl.sum(tl.reshape(weights, [S.rows, S.keys // S.sum_lanes, S.sum_lanes]), 1)
        row_sums = row_sums * decay[:, None] + sums
        if S.v.token_scale:
            weights *= value_scales[None, :]
        if S.spares_registers:  # earlier, the block would wait in registers at the barriers of the mask
            value_block = key_block[0] if S.latent else products.load_values(values, place, DTYPE, S)
        weighted = products.add_values(weighted, decay, weights, value_block, S)
    return row_max, row_sums if S.segment else tl.sum(row_sums, 1), products.whole_sums(weighted, S)


@triton.jit
def scores_of(
    queries: tl.tuple, key_block: tl.tuple, key_scales: tl.tensor, scoring: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """`[rows, keys]`, up to the soft cap. `scoring` is the options, the scale, the rate, a tile's rows and the bias."""
    options, scale = scoring[0], scoring[1]
    scores = products.of_keys(queries, key_block, S)
    if S.k.token_scale:
        scores *= key_scales[None, :]
    if options.softcap is not None:
        scores = softmax.capped(scores, scale, options.softcap)
    if not S.raw_scores:
        scores *= scale
    return scores


@triton.jit
def slopes_of(options: tl.tuple, tile_rows: tl.tuple, S: tl.constexpr) -> tl.tensor:
    slopes = options.alibi_slopes + tile_rows[1]
    if S.slope_step:
        slopes += tile_rows[0].to(tl.int64) * S.slope_step
    return tl.load(slopes, mask=tile_rows[2], other=0.0)


@triton.jit
def positioned(
    scores: tl.tensor, positions: tl.tuple, slope: tl.tensor, scoring: tl.tuple, BIASED: tl.constexpr
) -> tl.tensor:
    """With the terms that depend on the rows' and the keys' `positions`."""
    if slope is not None:
        row, key = positions[0][:, None], positions[1][None, :]
        if len(positions) > 2:  # so each row and each key becomes a float, and not each pair
            row, key = (row - positions[2]).to(tl.float32), (key - positions[2]).to(tl.float32)
        scores = tl.fma(-slope[:, None], tl.abs((row - key).to(tl.float32)), scores)
    if BIASED and scoring[4] is not None:
        scores = biases.add(scores, scoring[4], scoring[3], positions)
    return scores
