"""Launches the attention kernel, once for each of a plan's passes."""

from pagefold._backends import faults, scratch
from pagefold._backends.triton import block_attention, flash, plan, segments, tuning
from pagefold._backends.triton.launch import on_device_of, with_stride
from pagefold._backends.triton.operands import Operands, with_usual_scale
from pagefold._backends.triton.records import CUT
from pagefold._contract.calls import AttentionCall, Launch


def bind(like: AttentionCall) -> Launch[AttentionCall]:
    if not like.q.shape[0]:
        return lambda _: None
    if like.blocks.ids is not None:
        return with_usual_scale(block_attention.bind, like)
    if like.schedule.backend != "triton":
        return _attend_by_foreign_plan
    return with_usual_scale(_bind_passes, like)


def _attend_by_foreign_plan(call: AttentionCall) -> None:
    call = call._replace(schedule=plan.adopt(call.schedule, call.pool.geometry(call.q)))
    bind(call)(call)


def _bind_passes(like: AttentionCall) -> Launch[AttentionCall]:
    passes = [_bind_pass(each, work, like) for each, work in plan.passes_of(like.schedule)]

    def launch(call: AttentionCall) -> None:
        with on_device_of(call.q):
            for run_pass in passes:
                run_pass(call)

    return launch


def _bind_pass(launch: tuning.Pass, work: slice, like: AttentionCall) -> Launch[AttentionCall]:
    q, operands = like.q, Operands(like, like.out, launch.wide, launch.segment)
    geometry, tokens, pages = like.pool.geometry(q), q.shape[0], operands.pages
    tile = tuning.tiling(tuning.gpu_of(q.device), geometry, launch.wide)
    head_groups, attend = tuning.packing(tile, geometry).head_groups, operands.variants(flash.attend_dense, tile)
    seats, word, device = (launch.stripes + 1) * head_groups, faults.word_for(q.device), q.get_device()
    counts, slots = (1 + segments.SLOTS, segments.SLOTS + segments.STACK) if launch.segment else (2, 4)  # a seat's
    needs = 1 + seats * counts, seats * slots * tile.rows * (tuning.widths(geometry).value + 4)

    def run_pass(call: AttentionCall) -> None:
        _, _, _, rows, buffers, table = call.schedule
        tiles, cuts = buffers[work]
        counters, partials, _, _ = scratch.for_launch(device, scratch.current_stream(device), *needs)
        kind, inputs, options = operands.of(call, call.out)
        attend.launch(
            kind,
            ((cuts.numel() // CUT.WIDTH - 1) * head_groups, 1, 1),
            *(tiles, cuts, counters, partials, word),
            *(rows, rows.shape[0], buffers[0], *with_stride(table), head_groups, seats, tokens, pages),
            *inputs,
            operands.results(call, partials),
            *options,
        )

    return run_pass
