"""`append` on the CPU."""

from collections.abc import Callable
from typing import Any

from torch import get_num_threads

from pagefold._backends.cpu import arguments, chosen_isa, library
from pagefold._backends.cpu.arguments import DTYPES, pack, view
from pagefold._backends.cpu.checks import check_scales
from pagefold._contract.calls import AppendCall, Launch, RotaryCall


def bind(like: AppendCall | RotaryCall) -> Launch[Any]:
    if isinstance(like, AppendCall):
        return _bind(like)
    launch = _bind(like.append)
    return lambda call: launch(call.append, pack(*arguments.rotation(call)))


def _bind(like: AppendCall) -> Callable[..., None]:
    pool, k, v, slots = like
    if not slots.numel():
        return lambda call, *_: check_scales(call.pool)
    core, source = library.load(), (*view(slots), DTYPES[k.dtype], *view(k), *arguments.optional_view(v, 3))
    first = pack(0, *core.threads(), *arguments.bind_pool(pool)(pool))  # `Append`, up to its count of tokens
    repack, value_offset = arguments.repeating(first, 1 + len(source) + 11), arguments.value_offset(pool)

    def launch(call: AppendCall, rotation: bytes | None = None) -> None:
        (keys, values, k_scale, v_scale, _, _, k_token_scales, v_token_scales), k, v, slots = call
        if k_scale is not None or v_scale is not None:
            check_scales(call.pool)
        fields = repack(
            slots.shape[0],
            *source,
            chosen_isa(core),
            get_num_threads(),
            keys.data_ptr(),
            values.data_ptr() + value_offset,
            0 if k_scale is None else k_scale.data_ptr(),
            0 if v_scale is None else v_scale.data_ptr(),
            0 if k_token_scales is None else k_token_scales.data_ptr(),
            0 if v_token_scales is None else v_token_scales.data_ptr(),
            slots.data_ptr(),
            k.data_ptr(),
            0 if v is None else v.data_ptr(),
        )
        if status := core.append(fields) if rotation is None else core.append_rotated(rotation, fields):
            core.raise_for(status)

    return launch
