"""Packs the kernels' argument structs."""

import struct

from torch import Tensor

from pagefold._backends.hopper.variant import BOX_KEYS
from pagefold._backends.interface import MAX_LENGTH, Pool, Schedule, Scoring, Step

_STEP = struct.Struct("=18q 2q 4q 2q 12i")  # `Step` of bounds.cuh
_LAYER = struct.Struct("=456s 14q 2i 2f 56x")  # `Layer` of layer.cuh
_ABSENT = (0, 0, 0)

Side = tuple[int, tuple[int, ...], tuple[int, ...]]  # K or V: its address, shape and strides


def _indices(values: Tensor | None) -> tuple[int, int, int]:
    return _ABSENT if values is None else (values.data_ptr(), values.stride(0), values.element_size())


def _address(values: Tensor | None) -> int:
    return 0 if values is None else values.data_ptr()


def pack_step(schedule: Schedule, step: Step, page_size: int | None, key_ends: Tensor | None) -> bytes:
    table, spans, tree = step.page_table, step.spans, step.tree
    return _STEP.pack(
        *_indices(step.query_offsets),
        *_indices(step.seq_lens),
        *_indices(step.first_key),
        *_indices(spans),
        *_indices(tree),
        *_indices(key_ends),
        *((0, 0) if spans is None else spans.stride()[1:]),
        *((0, 0, 0, 0) if table is None else (table.data_ptr(), *table.stride(), table.element_size())),
        schedule.rows.data_ptr(),
        schedule.buffers[0].data_ptr(),
        schedule.rows.shape[0],
        step.seq_lens.shape[0],
        0 if spans is None else spans.shape[1],
        0 if tree is None else min(tree.shape[0], MAX_LENGTH),
        MAX_LENGTH if table is None or page_size is None else min(table.shape[1] * page_size, MAX_LENGTH),
        *step.rule,
        *schedule.variant,
    )


def pack_cache(device: int, item: int, k: Side, v: Side) -> bytes | None:
    """The fields of `Layer` that describe the cache. None unless its rows start at multiples of 16 bytes."""
    from pagefold._backends.hopper.driver import tensor_map

    maps, sides = b"", b""
    for (address, shape, strides), boxes in ((k, [BOX_KEYS]), (v, [BOX_KEYS, 1])):
        # A ragged cache is one page. An axis of one element may have any stride, and gets one that TMA takes.
        pages, slots, heads, dim = (1, *shape)[-4:]
        axes = zip((pages, slots, heads), (0, *strides)[-4:], strict=False)
        page, slot, head = steps = [stride * item if size > 1 else 16 for size, stride in axes]
        if address % 16 or not all(0 < step < 2**40 and step % 16 == 0 for step in steps) or max(page, slot) >= 2**32:
            return None
        if not 0 < min(pages, slots) <= max(pages, slots) < 2**31 - BOX_KEYS:
            return None
        for rows in boxes:
            maps += tensor_map(device, address, item, [dim, slots, heads, pages], [slot, head, page], rows)
        sides += struct.pack("=4q", address, page, slot, head)
    return maps + sides + struct.pack("=q", pages)


def pack_layer(
    schedule: Schedule, cache: bytes, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor, lse: Tensor | None
) -> bytes | None:
    """None unless the rows of `q` and `out` start at multiples of 16 bytes."""
    q_address, (q_token, q_head, _) = q.data_ptr(), q.stride()
    out_address, (out_token, out_head, _) = out.data_ptr(), out.stride()
    if (q_address | out_address) % 16 or (q_token | q_head | out_token | out_head) % 8:
        return None
    k_scale, v_scale = pool.k_scale, pool.v_scale
    return _LAYER.pack(
        cache,
        *(q_address, q_token, q_head),
        *(out_address, out_token, out_head),
        _address(lse),
        _address(scoring.sink_logits),
        _address(k_scale),
        _address(v_scale),
        0 if k_scale is None else k_scale.stride(0),
        0 if v_scale is None else v_scale.stride(0),
        schedule.rows.data_ptr(),
        schedule.buffers[0].data_ptr(),
        q.shape[0],
        schedule.rows.shape[0],
        scoring.scale,
        scoring.softcap or 0.0,
    )
