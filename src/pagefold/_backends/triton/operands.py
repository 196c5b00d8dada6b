"""The host's part of what the kernels that read a plan have in common: `q`, the cache, and the scores' options."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

from pagefold._backends.triton import codings, packed, prologue, tuning
from pagefold._backends.triton.biases import Terms
from pagefold._backends.triton.constants import Constants, constants, is_compact
from pagefold._backends.triton.epilogue import Results
from pagefold._backends.triton.launch import Arguments, Kernel, Variants, alignments, as_bytes, outer_strides
from pagefold._backends.triton.softmax import query_factor
from pagefold._contract.calls import AttentionCall, Launch, MassCall, broadcast_strides
from pagefold._contract.geometry import Pool
from pagefold._contract.limits import LARGEST_RATE, MAX_PAGES, SMALLEST_RATE

Scored = TypeVar("Scored", AttentionCall, MassCall)


def with_usual_scale(bind: Callable[[Scored], Launch[Scored]], like: Scored) -> Launch[Scored]:
    """`bind(like)`, after some of an extreme scale has moved into `q`."""
    if (factor := query_factor(like.scoring.scale, like.q.dtype)) == 1:
        return bind(like)

    def rescaled(call: Scored) -> Scored:
        scoring = call.scoring._replace(scale=call.scoring.scale / factor)
        return call._replace(q=call.q.contiguous() * factor, scoring=scoring)

    usual = bind(rescaled(like))
    return lambda call: usual(rescaled(call))


def pages_of(pool: Pool) -> int:
    """Or the rows of a ragged cache, as far as kernels can number them."""
    return min(pool.k.shape[0], MAX_PAGES)


class Operands:
    """For one kernel, and calls of one layout. `wide`, `segment` and `changes` go to `constants`."""

    def __init__(self, like: Any, out: Tensor, wide: int, segment: int = 0, **changes: Any) -> None:
        q, pool, scoring, terms = like.q, like.pool, like.scoring, like.bias.values
        self._gpu, geometry, (k, v) = tuning.gpu_of(q.device), pool.geometry(q), packed.sides(pool)
        self.pages, self._heads = pages_of(pool), geometry.heads
        q_unit, (self._q_strides, self._out_strides) = outer_strides(q, out)
        kv_unit, (self._k_strides, self._v_strides) = outer_strides(k, v)
        compact = is_compact(k, self._k_strides, self._v_strides)
        raw_scores = SMALLEST_RATE < scoring.scale < LARGEST_RATE and scoring.alibi_slopes is None and terms is None
        # Fusing the scale, or a key's own, into `score - row_max` would leave the rounding error of a huge maximum in
        # the exponent. Nor may an invariant kernel round one sum in two ways.
        self._fuses = raw_scores and not like.schedule.invariant and not codings.side(pool.format.k).token_scale
        self._bias = terms is not None and (*broadcast_strides(terms)[:2], terms.shape[2], int(like.bias.by_distance))
        self._common, self._changes = (
            (self._gpu, geometry, wide, q_unit, kv_unit, compact, raw_scores, segment),
            changes | {"slope_step": scoring.slope_step()},
        )
        self._known: dict[Hashable, Constants] = {}  # by the pointers' alignments

    def variants(self, kernel: Kernel, tile: tuning.Tiling, **options: Any) -> Variants:
        threads = tuning.threads(self._gpu, tile.warps, tile.resident)
        return Variants(kernel, num_stages=tile.stages, enable_fp_fusion=self._fuses, **threads, **options)

    def of(self, call: Any, out: Tensor) -> tuple[Hashable, Arguments, Arguments]:
        """A key for `variants`; a kernel's `q`, `sides` and `scales`; and its `score_options`, `bias` and `S`."""
        q, pool, scoring = call.q, call.pool, call.scoring
        k, v, k_scales, v_scales = as_bytes(pool.k), as_bytes(pool.v), pool.k_token_scales, pool.v_token_scales
        kind = alignments(q, k, v, out, k if k_scales is None else k_scales, v if v_scales is None else v_scales)
        if (fixed := self._known.get(kind)) is None:
            layouts = codings.layout_of(k, k_scales), codings.layout_of(v, v_scales)
            fixed = self._known[kind] = constants(*self._common, *layouts, **self._changes)
        options = scoring if scoring.sink_logits is None else scoring._replace(sink_logits=None)
        is_shared = fixed.shares_offsets and self._k_strides[:2] == self._v_strides[:2]
        v_strides = (None, None, self._v_strides[2]) if is_shared else self._v_strides
        return (
            kind,
            ((q, *self._q_strides), (k, *self._k_strides, v, *v_strides), prologue.scales_of(pool)),
            (options, Terms(call.bias.values, *self._bias) if self._bias else None, fixed),
        )

    def results(self, call: AttentionCall, absent: Tensor) -> Results:
        """`absent` is a float32 pointer that is never followed, so that an option needs no kernel of its own."""
        sink_logits = call.scoring.sink_logits
        lse, lse_heads = (absent, 0) if call.lse is None else (call.lse, self._heads)
        sinks, sink_heads = (absent, 0) if sink_logits is None else (sink_logits, self._heads)
        return Results(call.out, self._out_strides, lse, lse_heads, sinks, sink_heads, None)
