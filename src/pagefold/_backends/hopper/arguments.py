"""Packs the kernels' argument structs."""

import functools
import math
import struct
from collections.abc import Sequence

from torch import Tensor

from pagefold._backends import faults
from pagefold._backends.hopper import structs, variant
from pagefold._backends.hopper.variant import BOX_KEYS
from pagefold._contract.calls import AttentionCall, broadcast_strides
from pagefold._contract.formats import Coding
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import MAX_LENGTH
from pagefold._contract.schedule import Schedule, Step

_NO_VECTOR, _NO_TABLE, _NO_SPANS = (0,) * 3, (0,) * 4, (0,) * 10
_BOX = BOX_KEYS, 1, 1, 1

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and strides
Side = tuple[int, tuple[int, ...], tuple[int, ...]]  # K, V or their scales: an address, shape and strides


def fault_word() -> int:
    return faults.word_on("cuda").data_ptr()


def _indices(values: Tensor) -> tuple[int, ...]:
    return values.data_ptr(), values.itemsize, *values.stride()


def step_fields(
    schedule: Schedule,
    tokens: int,
    workspace_bytes: int,
    code_bytes: int,
    step: Step,
    ordered_spans: Tensor | None,
    page_size: int | None,
) -> list[int]:
    """Those of `structs.STEP`, with 0 for the arrivals and the notes."""
    offsets, seq_lens, table, spans, first_key, tree, tree_offsets, causal, sink_tokens, rule, shard = step[:-2]
    key_offsets, token_ranges = step[-2:]
    forced_splits, (buffer,), own_table = schedule.variant[0], schedule.buffers, schedule.page_table
    demands = buffer.data_ptr()
    return [
        *_indices(offsets),
        *_indices(seq_lens),
        *(_NO_VECTOR if first_key is None else _indices(first_key)),
        *(_NO_VECTOR if tree is None else _indices(tree)),
        *(_NO_VECTOR if tree_offsets is None else _indices(tree_offsets)),
        *(_NO_VECTOR if causal is None else _indices(causal)),
        *(_NO_VECTOR if sink_tokens is None else _indices(sink_tokens)),
        *(_NO_VECTOR if key_offsets is None else _indices(key_offsets)),
        *(_NO_SPANS if spans is None or ordered_spans is None else _indices(spans) + _indices(ordered_spans)),
        *(_NO_TABLE if table is None else _indices(table)),
        *(_NO_TABLE if token_ranges is None else _indices(token_ranges)),
        schedule.rows.data_ptr(),
        demands + buffer.nbytes - workspace_bytes,
        demands,
        *((0, 0) if own_table is None else (own_table.data_ptr(), own_table.shape[1])),
        fault_word(),
        *(0, 0, 0),
        code_bytes,
        tokens,
        seq_lens.numel(),
        0 if spans is None else spans.shape[1],
        0 if tree is None else min(tree.shape[0], MAX_LENGTH),
        MAX_LENGTH if table is None or page_size is None else min(table.shape[1] * page_size, MAX_LENGTH),
        *rule,
        *shard,
        forced_splits,
    ]


def _latent_sides(geometry: Geometry, k: Side) -> tuple[Side, Side]:
    """What mla/attend.cu copies: the two halves of the value as two heads, and the key's last 128 bytes."""
    address, (*slots, _, dim), (*strides, _, _) = k
    item, half = geometry.format.dtype.itemsize, geometry.value_dim // 2
    halves = address, (*slots, 2, half), (*strides, half, 1)
    return halves, (address + dim * item - 128, (*slots, 1, 128 // item), k[2])


def _byte_strides(side: Side, item: int) -> tuple[int, ...]:
    """Of pages, slots and heads. A ragged cache is one page. An axis of one element gets a stride that TMA takes."""
    _, shape, strides = side
    axes = zip((1, *shape)[-4:-1], (0, *strides)[-4:], strict=False)
    return tuple(stride * item if size > 1 else 128 for size, stride in axes)


def _scales_fields(coding: Coding, scales: Side | None, half: int) -> tuple[int, ...]:
    if scales is None or coding.token_scales is None:
        return 0, 0, 0, 0
    return scales[0] + half * (scales[1][-1] // 2), *_byte_strides(scales, coding.token_scales.itemsize)


def pack_cache(
    device: int, chosen: variant.Variant, sides: Sequence[Side], scales: Sequence[Side | None], half: int
) -> bytes | None:
    """The fields of `Layer` that describe the cache, or None if the variant cannot address it. See `Side`."""
    from pagefold._backends.hopper.driver import tensor_map

    packed, geometry = b"", chosen.geometry
    sides = _latent_sides(geometry, sides[0]) if geometry.latent else sides
    for side, own_scales, coding in zip(sides, scales, geometry.format[1:], strict=True):
        item, (*_, pages, slots, heads, columns) = coding.dtype.itemsize, (1, *side[1])
        (page, slot, head), width = _byte_strides(side, item), columns // variant.halves(geometry)
        address, panels = side[0] + half * width * item, width * item // 128
        whole, of_scales = variant.whole_boxes(geometry, coding, width), _scales_fields(coding, own_scales, half)
        keys, key = (BOX_KEYS, page) if geometry.page_size == 1 else (slots, slot)  # see `kFindsBoxes`
        by_rows = [width, keys, heads, 1, pages], [key, head, 128, page]
        by_boxes = [128 // item, keys, (heads - 1) * head // 128 + panels, 2, pages], [key, 128, 8 * key, page]
        aligned = math.gcd(address, page, slot, head) % 16 == math.gcd(*of_scales) % 4 == 0
        panel, tail, origin, rows = 128 // item, width % (128 // item), address, _BOX
        if chosen.skewed:
            # A copy may pass the codes by 16 bytes, so a token's scale must follow its last.
            aligned = coding.bits == 8 and of_scales == (side[0] + columns, page, slot, head)
            aligned &= math.gcd(page, 2 * slot, 4 * head, 4 * address) % 16 == (geometry.page_size or 1) % BOX_KEYS == 0
            by_rows = [width + 16, slots // 2, (heads * head + slot) // 16 + 1, 1, pages], [2 * slot, 16, 128, page]
            panel, tail, origin, rows = panel + 16, tail and tail + 16, address // 16 * 16, (BOX_KEYS // 2, 1, 1, 1)
        sizes, map_strides = by_boxes if whole else by_rows
        fits = max(sizes) < 2**31 - BOX_KEYS and max(page, slot, *of_scales[1:3]) < 2**32
        if not aligned or (whole and head % 128) or not fits or min(*sizes, page, slot, head) == 0:
            return None
        encode = functools.partial(tensor_map, device, origin, item, swizzles=not chosen.skewed)
        boxes = encode(sizes, map_strides, [panel, *([8, panels, 2, 1] if whole else rows)])
        tails = encode(*by_rows, [tail, *rows]) if tail else boxes
        packed += structs.SIDE.pack(boxes, tails, address, page, slot, head, *of_scales)
    return packed + struct.pack("=2q", pages, slots)


def pack_shared(call: AttentionCall) -> bytes:
    """The fields of `Layer` that follow the cache's, and that all calls of these layouts share."""
    schedule, q, pool, scoring, out, _, q_rope, _, _ = call
    rope_strides = (q if q_rope is None else q_rope).stride()[:2]
    scale_strides = [0 if scales is None else scales.stride(0) for scales in (pool.k_scale, pool.v_scale)]
    return structs.SHARED.pack(
        *(*q.stride()[:2], *rope_strides, *out.stride()[:2], *scale_strides, fault_word()),
        *(q.shape[0], schedule.rows.shape[0], *scoring.numbers()),
        0 if schedule.page_table is None else schedule.page_table.shape[1],
    )


def bias_layout(values: Tensor) -> tuple[int, int, int]:
    token, head, _ = broadcast_strides(values)
    return token * values.itemsize, head * values.itemsize, values.shape[2]
