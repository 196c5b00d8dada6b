"""Attention on the CPU: the argument struct `Attention` of csrc/arguments.h."""

from torch import get_num_threads

from pagefold._backends.cpu import arguments, library
from pagefold._backends.cpu.arguments import address
from pagefold._backends.cpu.checks import check_scales
from pagefold._contract.calls import NO_ADDRESSES, AttentionCall, Launch

_NO_OPTIONS = (0, 0, *NO_ADDRESSES)


def _options_of(call: AttentionCall) -> arguments.Fields:
    """The addresses of the tensors that most calls lack."""
    return address(call.blocks.ids), address(call.bias.values), *call.scoring.addresses()


def bind(like: AttentionCall) -> Launch[AttentionCall]:
    core = library.load()
    first = arguments.pack(*arguments.attention(like, core.threads(), like.out))
    repack, attend = arguments.repeating(first, 12 + len(_NO_OPTIONS)), core.attend
    value_offset, has_options = arguments.value_offset(like.pool), any(_options_of(like))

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
            *(_options_of(call) if has_options else _NO_OPTIONS),
        )
        if status := attend(fields):
            core.raise_for(status)

    return launch
