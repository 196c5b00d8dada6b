"""Attention on the CPU: the argument struct `Attention` of csrc/arguments.h."""

from torch import get_num_threads

from pagefold._backends.cpu import arguments, library
from pagefold._backends.cpu.arguments import DTYPES, real, view
from pagefold._backends.cpu.checks import check_scales
from pagefold._contract.calls import NO_ADDRESSES, AttentionCall, Launch


def bind(like: AttentionCall) -> Launch[AttentionCall]:
    schedule, q, pool, scoring, out, *_ = like
    core, (isa, forced_splits), (tokens, heads, _) = library.load(), schedule.variant, q.shape
    first = arguments.pack(
        *(isa, *core.threads(), forced_splits, schedule.invariant),
        *arguments.reads(schedule.rows, schedule.page_table, tokens),
        *(*arguments.bind_pool(pool)(pool), DTYPES[q.dtype], heads, *view(q), *view(out), 0),
        *(*map(real, scoring.numbers()), *NO_ADDRESSES),
    )
    repack, attend = arguments.repeating(first, 12 + len(NO_ADDRESSES)), core.attend
    value_offset, has_weights = arguments.value_offset(pool), any(scoring.addresses())

    # Spelt out, since each call of a helper would add a hundredth to a small step.
    def launch(call: AttentionCall) -> None:
        schedule, pool, lse = call.schedule, call.pool, call.lse
        table, (keys, values, k_scale, v_scale, _, _, k_token_scales, v_token_scales) = schedule.page_table, pool
        if k_scale is not None or v_scale is not None:
            check_scales(pool)
        fields = repack(
            get_num_threads(),
            schedule.rows.data_ptr(),
            0 if table is None else table.data_ptr(),
            keys.data_ptr(),
            values.data_ptr() + value_offset,
            0 if k_scale is None else k_scale.data_ptr(),
            0 if v_scale is None else v_scale.data_ptr(),
            0 if k_token_scales is None else k_token_scales.data_ptr(),
            0 if v_token_scales is None else v_token_scales.data_ptr(),
            call.q.data_ptr(),
            call.out.data_ptr(),
            0 if lse is None else lse.data_ptr(),
            *(call.scoring.addresses() if has_weights else NO_ADDRESSES),
        )
        if status := attend(fields):
            core.raise_for(status)

    return launch
