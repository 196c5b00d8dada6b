"""Launches the attention kernel, once for each of a plan's passes."""

from torch import Tensor

from pagefold._backends import faults, scratch
from pagefold._backends.triton import block_attention, flash, plan, prefix_tiles, prefixes, segments, tuning
from pagefold._backends.triton.launch import Arguments, with_stride
from pagefold._backends.triton.operands import Operands, with_usual_scale
from pagefold._backends.triton.records import Cut
from pagefold._backends.triton.scheduler import Planned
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
    passes = [_bind_pass(each, like) for each in plan.passes_of(like.schedule, like.pool.geometry(like.q))]

    def launch(call: AttentionCall) -> None:
        for run_pass in passes:
            run_pass(call)

    return launch if passes[1:] else passes[0]


def _bind_pass(planned: Planned, like: AttentionCall) -> Launch[AttentionCall]:
    (launch, tile, work, prefix_tile), q, buffers = planned, like.q, like.schedule.buffers
    operands, geometry = Operands(like, like.out, launch.wide, launch.segment), like.pool.geometry(q)
    head_groups, row_floats = tuning.packing(tile, geometry).head_groups, tuning.widths(geometry).value + 4
    seats, word, device = (launch.stripes + 1) * head_groups, faults.word_for(q.device), q.get_device()
    counts, slots = (1 + segments.SLOTS, segments.SLOTS + segments.STACK) if launch.segment else (2, 4)  # a seat's
    words, floats, sizes = 1 + seats * counts, seats * slots * tile.rows * row_floats, (q.shape[0], operands.pages)
    if prefix_tile and (table := like.schedule.page_table) is not None:
        prefix_operands = Operands(like, like.out, 1, tile=prefix_tile)
        shared = prefixes.sizes_of(tuning.gpu_of(q.device), planned, geometry, len(like.schedule.rows), len(table))
        partials = shared.places + shared.members + launch.stripes * tuning.packing(prefix_tile, geometry).tokens
        words, floats = words + prefix_tiles.COUNTERS * head_groups, floats + partials * geometry.heads * row_floats

    def arguments_of(call: AttentionCall, counters: Tensor, partials: Tensor) -> Arguments:
        _, _, _, rows, buffers, table = call.schedule
        _, inputs, options = operands.of(call, call.out)
        return (
            *(*buffers[work], counters, partials, word),
            *(rows, rows.shape[0], buffers[0], *with_stride(table), head_groups, seats, *sizes),
            prefix_tile and (buffers[-1], shared.layout, shared.places),
            *(*inputs, operands.results(call, partials), *options),
            prefix_tile and prefix_operands.of(call, call.out)[2][-1],
        )

    grid = (buffers[work][1].numel() // len(Cut) - 1) * head_groups, 1, 1
    options = tuning.sparing_registers(tuning.gpu_of(q.device), tile, geometry)
    attend = operands.variants(flash.attend_dense, tile, **options).repeating(device, grid, arguments_of)

    def run_pass(call: AttentionCall) -> None:
        (_, _, _, rows, buffers, table), q, pool, scoring, out, lse, _, _, bias = call
        k, v, k_scale, v_scale, _, _, k_token_scales, v_token_scales = pool
        stream, sink_logits = scratch.current_stream(device), scoring.sink_logits
        counters, partials, _, _ = scratch.for_launch(device, stream, words, floats)
        tiles, cuts = buffers[work]
        tensors = (
            tiles, cuts, counters, partials, word, rows, buffers[0], table, prefix_tile and buffers[-1],
            q, k, v, k_scale, v_scale, k_token_scales, v_token_scales,
            out, partials if lse is None else lse, partials if sink_logits is None else sink_logits,
            scoring.alibi_slopes, bias.values,
        )  # fmt: skip
        attend(stream, tensors, call, counters, partials)

    return run_pass
