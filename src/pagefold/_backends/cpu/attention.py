"""Attention on the CPU: the argument struct `Attention` of csrc/arguments.h."""

from torch import get_num_threads

from pagefold._backends.cpu import arguments, library
from pagefold._backends.cpu.arguments import DTYPES, real, view
from pagefold._backends.cpu.checks import check_scales
from pagefold._contract.calls import AttentionCall, Launch


def bind(like: AttentionCall) -> Launch[AttentionCall]:
    schedule, q, pool, scoring, out, _ = like
    core, (isa, forced_splits), (tokens, heads, _) = library.load(), schedule.variant, q.shape
    first = arguments.pack(
        *(isa, *core.threads(), forced_splits, schedule.invariant),
        *arguments.reads(schedule.rows, schedule.page_table, tokens),
        *(*arguments.bind_pool(pool)(pool), DTYPES[q.dtype], heads, *view(q), *view(out), 0),
        *(real(scoring.scale), real(scoring.softcap or 0.0), 0, 0),
    )
    repack, attend, value_offset = arguments.repeating(first, 12), core.attend, arguments.value_offset(pool)

    # Spelt out, since each call of a helper, and each starred argument, would add a hundredth to a small step.
    def launch(call: AttentionCall) -> None:
        schedule, pool, scoring, lse = call.schedule, call.pool, call.scoring, call.lse
        table, k_scale, v_scale = schedule.page_table, pool.k_scale, pool.v_scale
        if k_scale is not None:
            check_scales(pool)
        fields = repack(
            get_num_threads(),
            schedule.rows.data_ptr(),
            0 if table is None else table.data_ptr(),
            pool.k.data_ptr(),
            pool.v.data_ptr() + value_offset,
            0 if k_scale is None else k_scale.data_ptr(),
            0 if v_scale is None else v_scale.data_ptr(),
            call.q.data_ptr(),
            call.out.data_ptr(),
            0 if lse is None else lse.data_ptr(),
            0 if scoring.sink_logits is None else scoring.sink_logits.data_ptr(),
            0 if scoring.alibi_slopes is None else scoring.alibi_slopes.data_ptr(),
        )
        if status := attend(fields):
            core.raise_for(status)

    return launch
