"""Launches the attention kernel, once for each of a plan's passes."""

from pagefold._backends import faults, scratch
from pagefold._backends.triton import codings, flash, packed, plan, prologue, segments, tuning
from pagefold._backends.triton.constants import Constants, constants, is_compact
from pagefold._backends.triton.epilogue import Results
from pagefold._backends.triton.launch import Variants, alignments, as_bytes, on_device_of, outer_strides, with_stride
from pagefold._backends.triton.records import CUT
from pagefold._backends.triton.softmax import query_factor
from pagefold._contract.calls import AttentionCall, Launch
from pagefold._contract.limits import LARGEST_RATE, SMALLEST_RATE


def bind(like: AttentionCall) -> Launch[AttentionCall]:
    schedule, q, _, scoring, *_ = like
    if not q.shape[0]:
        return lambda _: None
    if schedule.backend != "triton":
        return _attend_by_foreign_plan
    if (factor := query_factor(scoring.scale, q.dtype)) != 1:

        def rescaled(call: AttentionCall) -> AttentionCall:
            scoring = call.scoring._replace(scale=call.scoring.scale / factor)
            return call._replace(q=call.q.contiguous() * factor, scoring=scoring)

        usual = bind(rescaled(like))
        return lambda call: usual(rescaled(call))
    passes = [_bind_pass(each, work, like) for each, work in plan.passes_of(schedule)]

    def launch(call: AttentionCall) -> None:
        with on_device_of(call.q):
            for run_pass in passes:
                run_pass(call)

    return launch


def _attend_by_foreign_plan(call: AttentionCall) -> None:
    call = call._replace(schedule=plan.adopt(call.schedule, call.pool.geometry(call.q)))
    bind(call)(call)


def _bind_pass(launch: tuning.Pass, work: slice, like: AttentionCall) -> Launch[AttentionCall]:
    _, q, pool, scoring, out, *_ = like
    gpu, geometry, tokens = tuning.gpu_of(q.device), pool.geometry(q), q.shape[0]
    tile = tuning.tiling(gpu, geometry, launch.wide)
    k, v = packed.sides(pool)
    head_groups, pages = tuning.packing(tile, geometry).head_groups, min(k.shape[0], 2**31 - 1)
    q_unit, (q_strides, out_strides) = outer_strides(q, out)
    kv_unit, (k_strides, v_strides) = outer_strides(k, v)
    compact = is_compact(k, k_strides, v_strides)
    raw_scores = SMALLEST_RATE < scoring.scale < LARGEST_RATE and scoring.alibi_slopes is None
    common = gpu, geometry, launch.wide, q_unit, kv_unit, compact, raw_scores, launch.segment
    known: dict[tuple[int, ...], Constants] = {}  # by the pointers' alignments
    attend = Variants(
        flash.attend_dense,
        num_stages=tile.stages,
        # Fusing the scale, or a key's own, into `score - row_max` would leave the rounding error of a huge maximum in
        # the exponent. Nor may an invariant kernel round one sum in two ways.
        enable_fp_fusion=raw_scores and not launch.segment and not codings.side(pool.format.k).token_scale,
        **tuning.threads(gpu, tile.warps, tile.resident),
    )
    seats, word, device = (launch.stripes + 1) * head_groups, faults.word_for(q.device), q.get_device()
    counts, slots = (1 + segments.SLOTS, segments.SLOTS + segments.STACK) if launch.segment else (2, 4)  # a seat's
    needs = 1 + seats * counts, seats * slots * tile.rows * (tuning.widths(geometry).value + 4)

    def run_pass(call: AttentionCall) -> None:
        schedule, q, pool, scoring, out, lse, *_ = call
        k, v, rows, table = as_bytes(pool.k), as_bytes(pool.v), schedule.rows, schedule.page_table
        tiles, cuts = schedule.buffers[work]
        counters, partials, _, _ = scratch.for_launch(device, scratch.current_stream(device), *needs)
        absent = partials  # a float32 pointer that is never followed, so that an option needs no kernel of its own
        lses = (absent, 0) if lse is None else (lse, geometry.heads)
        sinks = (absent, 0) if scoring.sink_logits is None else (scoring.sink_logits, geometry.heads)
        k_scales, v_scales = pool.k_token_scales, pool.v_token_scales
        kind = alignments(q, k, v, out, k if k_scales is None else k_scales, v if v_scales is None else v_scales)
        if (fixed := known.get(kind)) is None:
            fixed = known[kind] = constants(*common, codings.layout_of(k, k_scales), codings.layout_of(v, v_scales))
        attend.launch(
            kind,
            ((cuts.numel() // CUT.WIDTH - 1) * head_groups, 1, 1),
            *(tiles, cuts, counters, partials, word),
            *(rows, rows.shape[0], schedule.buffers[0], *with_stride(table), head_groups, seats, tokens, pages),
            (q, *q_strides),
            (k, *k_strides, v, *v_strides),
            prologue.scales_of(pool),
            Results(out, out_strides, *lses, *sinks, None),
            *(scoring if scoring.sink_logits is None else scoring._replace(sink_logits=None), fixed),
        )

    return run_pass
