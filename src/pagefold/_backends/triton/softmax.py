"""Online softmax. A state is each row's `row_max`, its `row_sum` of weights, and its weighted sum of values.

Scores keep their own unit, in which `rate` times a difference is a natural log. Subtracting before scaling costs one
more instruction than a fused multiply-add, but gives the largest score a weight of exactly 1 however large it is.
In float16, where a weight of 2^-25 would round to 0, it gives 2^`_LIFT` instead.
"""

import math

import torch
import triton
import triton.language as tl

from pagefold._contract.limits import LARGEST_RATE

_LOG2_E = tl.constexpr(1.4426950408889634)
_LIFT, _LIFTED_UNIT = tl.constexpr(14.0), tl.constexpr(2.0**14)
_LARGEST_KEPT = tl.constexpr(2.0**11)  # scaling it first moves a weight by up to 2^-13
_LARGEST_SUM = tl.constexpr(2.0**80)  # should its factor underflow in `combine`, it is under 2^-46 of the other state


def query_factor(scale: float, dtype: torch.dtype) -> float:
    """The power of two to move from an extreme scale into `q`, so that products stay in range, as float16's do."""
    is_usual = dtype == torch.float16 or 1 / LARGEST_RATE < abs(scale) < LARGEST_RATE
    return 1.0 if is_usual else 2.0 ** (math.frexp(scale)[1] // 2)


@triton.jit
def start(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def weight(score: tl.tensor, row_max: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """exp(rate * (score - row_max)), and 0 where both are -inf."""
    return tl.exp2((score - tl.where(row_max == float("-inf"), 0.0, row_max)) * (rate * _LOG2_E))


@triton.jit
def key_weight(score: tl.tensor, row_max: tl.tensor, rate: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`weight`, for a product in `DTYPE`, which `finish` must be told."""
    if tl.float16 == DTYPE:
        lifted = tl.exp2(tl.fma(score - tl.where(row_max == float("-inf"), 0.0, row_max), rate * _LOG2_E, _LIFT))
    else:
        lifted = weight(score, row_max, rate)
    return lifted


@triton.jit
def kept_weight(score: tl.tensor, row_max: tl.tensor, rate: tl.tensor, RAW: tl.constexpr) -> tl.tensor:
    """`weight`, for a score that may pass `row_max`. Only `is_sound` says whether such weights were of any use.

    bfloat16 rounds a weight of 2^40 as finely as one of 1. So a row can keep the maximum of some blocks, and the others
    need neither their own nor a rescaling of the sums, which are a third of a trip's instructions.
    """
    unit = rate * _LOG2_E
    return tl.exp2(tl.fma(score, unit, row_max * -unit) if RAW else (score - row_max) * unit)


@triton.jit
def is_sound(state: tl.tuple, live: tl.tensor, rate: tl.tensor, v_scale: tl.tensor, RAW: tl.constexpr) -> tl.tensor:
    """Of a state with `kept_weight`s: no sum is near overflow or NaN, and no maximum was too large to scale first."""
    row_max, row_sum, weighted = state
    is_small = row_sum + tl.sum(tl.abs(weighted), 1) * tl.maximum(v_scale, 1.0) < _LARGEST_SUM
    if RAW:
        is_small &= tl.abs(row_max * rate) < _LARGEST_KEPT
    return tl.max((live & ~is_small).to(tl.int32)) == 0


@triton.jit
def whole_score(lse: tl.tensor, sink_logit: tl.tensor) -> tl.tensor:
    """The score, as a natural log, that has a weight of 1 in a finished row. None reaches that of an empty one."""
    total = tl.maximum(lse, sink_logit) + tl.log(1.0 + tl.exp(-tl.abs(lse - sink_logit)))
    return tl.where(lse == float("-inf"), float("inf"), total)


@triton.jit
def final_weight(score: tl.tensor, whole: tl.tensor, rate: tl.tensor, RAW: tl.constexpr) -> tl.tensor:
    """Given a `whole_score`. That was rounded, so a score may pass it."""
    if RAW:
        power = tl.fma(score, rate * _LOG2_E, tl.where(whole < -2e38, 3e38, whole * -_LOG2_E))
    else:
        power = (score - whole) * _LOG2_E
    return tl.exp2(tl.minimum(power, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def as_column(x: tl.tensor) -> tl.tensor:
    """A number for each row, to meet the rows' values. States that lie side by side have that last axis already."""
    return x[:, None] if len(x.shape) == 1 else x


@triton.jit
def combine(state: tl.tuple, other: tl.tuple, rate: tl.tensor) -> tuple[tl.tensor, ...]:
    """Without fused multiply-adds the two may change places, and one that saw nothing changes no bit."""
    new_max = tl.maximum(state[0], other[0])
    own, others = weight(state[0], new_max, rate), weight(other[0], new_max, rate)
    return new_max, state[1] * own + other[1] * others, state[2] * as_column(own) + other[2] * as_column(others)


@triton.jit
def capped(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """The soft cap in the products' own unit, where a huge one underflows nothing that counts.

    To about 1e-7 of its value, which the cap multiplies. The series serves where the quotient cancels.
    """
    size = tl.maximum(tl.abs(tl.cast(scale, tl.float32)), 2e-38)
    x, limit = products * tl.minimum(size / softcap, 1e38), tl.minimum(softcap / size, 1.7e38)
    square = x * x
    series = products + products * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, limit - 2.0 * limit / (tl.exp2(x * (2 * _LOG2_E)) + 1.0))


@triton.jit
def finish(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    values: tl.tensor,
    rate: tl.tensor,
    sink_logit: tl.tensor,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`(out, lse)` of a state. A row that saw nothing gives 0 and -inf."""
    UNIT: tl.constexpr = _LIFTED_UNIT if tl.float16 == DTYPE else 1.0
    empty = row_sum == 0.0
    peak = tl.where(empty, 0.0, row_max) * rate
    factor = 1.0 / tl.where(empty, 1.0, row_sum + UNIT * tl.exp(sink_logit - peak))
    lse = tl.where(empty, float("-inf"), peak + tl.log(tl.where(empty, 1.0, row_sum * (1 / UNIT))))
    return tl.where(empty[:, None], 0.0, values * factor[:, None]), lse
