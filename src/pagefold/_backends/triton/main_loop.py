"""The main loop of attention: a tile of queries over an iterator of key blocks. `S` is a `constants.Constants`.

An iterator, such as those of `ranges`, `selections` and `blocks`, is a tuple `walk` of its own and these functions:

    FIND(trip, last, walk, S, MASKED)      loads where a block lies, and nothing past the last trip. `last` is what it
                                           found for the trip before, or None
    PLACE(trip, found, walk, S, MASKED)    turns that into each key's `(page, slot, readable)`
    POSITIONS(trip, walk, S, MASKED)       gives the rows' and the keys' positions, if the scores depend on them
    HIDE(scores, trip, readable, walk, S)  sets the scores of unseen keys to -inf, in a `MASKED` loop
"""

import triton
import triton.language as tl

from pagefold._backends.triton import biases, codings, softmax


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
) -> tuple[tl.tensor, ...]:
    """Adds a block to a softmax `state` for each `trip` of `range(*trips)`.

    Only a `MASKED` loop adds the bias, so other blocks must lie out of its reach.
    In an invariant plan the state's `row_sum` stays in its `S.sum_lanes` columns.
    Masking is a property of the loop, since a branch inside it makes the compiler repeat the softmax in three layouts.
    But if a product feeds another directly, the compiler shares it out by rows alone, and with too few rows two groups
    of warps compute the same scores. There (`S.shares_rows`) `HIDE` must branch, which hides the one from the other.
    """
    row_max, row_sum, weighted = state
    queries, keys, values, scoring = operands
    options, _, rate, tile_rows, bias = scoring
    slope = None if options.alibi_slopes is None else slopes_of(options, tile_rows, S)
    DTYPE: tl.constexpr = queries[2].dtype.element_ty
    begin, end, step = trips
    found = FIND(begin, None, walk, S, MASKED)
    row_sums = row_sum if S.segment else tl.zeros([S.rows, S.sum_lanes], tl.float32) + row_sum[:, None] / S.sum_lanes
    for trip in range(begin, end, step):
        place = PLACE(trip, found, walk, S, MASKED)
        key_block = load_keys(keys, place, DTYPE, S)
        if S.latent:
            value_block = key_block[0]
        else:
            value_block = codings.load(values, place, 0, S.value_width, S.value_dim, DTYPE, S.v, S)
        key_scales = codings.load_token_scales(keys, place) if S.k.token_scale else None
        if S.v.token_scale:
            value_scales = codings.load_token_scales(values, place)
        # A trip early, so that the compiler gives all its pipeline stages to K and V.
        found = FIND(trip + step, found, walk, S, MASKED)

        scores = scores_of(queries, key_block, key_scales, scoring, S)
        if slope is not None or (MASKED and bias is not None):
            scores = positioned(scores, POSITIONS(trip, walk, S, MASKED), slope, scoring, MASKED)
        if MASKED:
            scores = HIDE(scores, trip, place[2], walk, S)

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = softmax.key_weight(scores, new_max[:, None], rate, DTYPE)
        decay = softmax.weight(row_max, new_max, rate)
        sums = tl.sum(tl.reshape(weights, [S.rows, S.keys // S.sum_lanes, S.sum_lanes]), 1)
        row_max, row_sums = new_max, row_sums * decay[:, None] + sums
        if S.v.token_scale:
            weighted = _add_scaled(weighted * decay[:, None], weights * value_scales[None, :], value_block)
        else:
            weighted = _dot(weights.to(value_block.dtype), value_block, weighted * decay[:, None])
    return row_max, row_sums if S.segment else tl.sum(row_sums, 1), weighted


@triton.jit
def load_keys(keys: tl.tuple, place: tl.tuple, DTYPE: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Their head and tail; see `tuning.Widths`."""
    head = codings.load(keys, place, 0, S.key_head, S.key_dim, DTYPE, S.k, S)
    return head, codings.load(keys, place, S.key_head, S.key_tail, S.key_dim, DTYPE, S.k, S) if S.key_tail else head


@triton.jit
def scores_of(
    queries: tl.tuple, key_block: tl.tuple, key_scales: tl.tensor, scoring: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """`[rows, keys]`, up to the soft cap. `scoring` is the options, the scale, the rate, a tile's rows and the bias."""
    options, scale = scoring[0], scoring[1]
    left, right = (key_block, queries) if S.transposed else (queries, key_block)
    scores = _dot(left[0], tl.trans(right[0]), None)
    if S.key_tail and S.shares_rows:  # the compiler would make a sum into one product that feeds another
        scores = tl.fma(_dot(left[1], tl.trans(right[1]), None), 1.0, scores)
    elif S.key_tail:
        scores = _dot(left[1], tl.trans(right[1]), scores)
    if S.transposed:
        scores = tl.trans(scores)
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
        scores -= slope[:, None] * tl.abs(positions[0][:, None] - positions[1][None, :]).to(tl.float32)
    if BIASED and scoring[4] is not None:
        scores = biases.add(scores, scoring[4], scoring[3], positions)
    return scores


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, addend, input_precision="ieee")  # the default would round float32 to 10 bits


@triton.jit
def _add_scaled(weighted: tl.tensor, weights: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Adds the product with `weights` that carry each key's scale, so that they are rounded once and the codes never.

    float16 lacks the range of such weights, so there each row's largest becomes 2^15 for the product. That depends on
    the row and the block alone, as an invariant plan needs.
    """
    if codes.dtype == tl.float16:
        unit = tl.maximum(tl.max(tl.abs(weights), 1), 2.0**-100) * 2.0**-15
        weighted += _dot((weights * (1.0 / unit)[:, None]).to(tl.float16), codes, None) * unit[:, None]
    else:
        weighted = _dot(weights.to(codes.dtype), codes, weighted)
    return weighted
