"""Tensors as the fields of the structs in csrc/arguments.h, whose order these functions follow."""

import functools
import struct
from collections.abc import Callable, Sequence

from torch import Tensor

from pagefold._contract.calls import (
    AttentionCall,
    KeyBlocks,
    MassCall,
    RotaryCall,
    ScoreBias,
    Source,
    broadcast_strides,
)
from pagefold._contract.formats import BY_DTYPE, CODINGS, Packing
from pagefold._contract.geometry import Pool
from pagefold._contract.schedule import Step

Fields = tuple[int, ...]

# `Dtype`. To the core, FP8 with a scale for each token is FP8 in a pool that has such scales.
_KNOWN = [name for name, each in CODINGS.items() if each is BY_DTYPE.get(each.dtype, each)]
CODES = {name: _KNOWN.index(BY_DTYPE.get(each.dtype, each).name) for name, each in CODINGS.items()}
DTYPES = {dtype: CODES[each.name] for dtype, each in BY_DTYPE.items()}

_NO_SCALES = (0,) * 18  # two views of rank 1, and two of rank 4
_NO_READS, _NO_SLOTS = (0,) * 7, (0,) * 9
_NO_BLOCKS, _NO_BIAS = (0,) * 9, (0,) * 8
_NO_VECTOR, _NO_TREE, _NO_TABLE, _NO_SPANS = ((0,) * fields for fields in (3, 4, 5, 6))


def pack(*fields: int) -> bytes:
    return struct.pack(f"={len(fields)}q", *fields)


def real(value: float) -> int:
    """The field of a `double`."""
    return struct.unpack("=q", struct.pack("=d", value))[0]


def repeating(first: bytes, fields: int) -> Callable[..., bytes]:
    """Packs a struct of csrc/repeated.h from that many fields, which follow `first`."""
    return functools.partial(struct.Struct(f"={len(first)}s{fields}q").pack, first)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def view(tensor: Tensor) -> Fields:
    return (tensor.data_ptr(), tensor.itemsize, *tensor.stride())


def optional_view(tensor: Tensor | None, rank: int) -> Fields:
    return (0,) * (2 + rank) if tensor is None else view(tensor)


def extent(k_shape: Sequence[int]) -> Fields:
    return (k_shape[0], k_shape[1]) if len(k_shape) == 4 else (1, k_shape[0])


def bind_pool(like: Pool) -> Callable[[Pool], Fields]:
    """The fields of any cache with the layout of this one."""
    _, k_coding, v_coding = like.format
    if k_coding.packing is not None:
        return _bind_packed(like.k, CODES[k_coding.name], k_coding.packing)
    codes, shape = (CODES[k_coding.name], CODES[v_coding.name]), like.k.shape
    sizes = (*codes, *extent(shape), shape[-2], *like.widths(), like.latent)
    k_layout, v_layout = _paged_layout(like.k), _paged_layout(like.v)
    k_scales_layout, v_scales_layout = _paged_layout(like.k_token_scales), _paged_layout(like.v_token_scales)
    has_scales = any(each is not None for each in like.scales().values())

    def fields(cache: Pool) -> Fields:
        k, v, k_scale, v_scale, _, _, k_scales, v_scales = cache
        scales: Fields = _NO_SCALES
        if has_scales:
            token_scales = address(k_scales), *k_scales_layout, address(v_scales), *v_scales_layout
            scales = optional_view(k_scale, 1) + optional_view(v_scale, 1) + token_scales
        return (*sizes, k.data_ptr(), *k_layout, v.data_ptr(), *v_layout, *scales)

    return fields


def _paged_layout(tensor: Tensor | None) -> Fields:
    """A view of rank 4, but for its address. A ragged cache is one page."""
    return (0,) * 5 if tensor is None else (tensor.itemsize, *(0, *tensor.stride())[-4:])


def _bind_packed(like: Tensor, number: int, packing: Packing) -> Callable[[Pool], Fields]:
    (data_step, first_scale, scale_step), page_step = packing.places(like), like.stride(0)
    sizes = (number, number, *like.shape[:3], packing.key_dim, packing.value_dim, True)

    def fields(cache: Pool) -> Fields:
        data = cache.k.data_ptr()
        scales = (data + first_scale, 1, page_step, scale_step, packing.scale_bytes, 1)
        return (*sizes, data, 1, page_step, data_step, packing.data_bytes, 1, *scales, *_NO_SCALES)

    return fields


def value_offset(like: Pool) -> int:
    """From the address of `Pool.v` to that in its field, which for a packed cache holds the scales."""
    return 0 if like.format.packing is None else like.format.packing.places(like.k)[1]


def reads(rows: Tensor, page_table: Tensor | None, tokens: int) -> Fields:
    return (rows.data_ptr(), rows.shape[0], tokens, *optional_view(page_table, 2))


def key_blocks(blocks: KeyBlocks) -> Fields:
    ids, size, tail = blocks
    return _NO_BLOCKS if ids is None else (*_broadcast_view(ids), *ids.shape[1:], size, tail)


def score_bias(bias: ScoreBias) -> Fields:
    values, by_distance = bias
    if values is None or not values.shape[2]:
        return _NO_BIAS
    return (*_broadcast_view(values), DTYPES[values.dtype], values.shape[2], by_distance)


def _broadcast_view(tensor: Tensor) -> Fields:
    return (tensor.data_ptr(), tensor.itemsize, *broadcast_strides(tensor))


def attention(call: AttentionCall | MassCall, threads: Fields, out: Tensor | None) -> Fields:
    """Those fields of `Attention` that callers pass."""
    schedule, q, pool, scoring = call[:4]
    (isa, forced_splits), (tokens, heads, _) = schedule.variant, q.shape
    return (
        *(isa, *threads, forced_splits, schedule.invariant, *reads(schedule.rows, schedule.page_table, tokens)),
        *(*bind_pool(pool)(pool), DTYPES[q.dtype], heads, *view(q), *optional_view(out, 3), address(call.lse)),
        *(*key_blocks(call.blocks), *score_bias(call.bias), scoring.slope_step()),
        *(*map(real, scoring.numbers()), *scoring.addresses()),
    )


def slots(values: Tensor) -> Fields:
    return (values.shape[0], *view(values))


def rotation(call: RotaryCall) -> Fields:
    _, cos_sin, positions, interleaved, _, q = call
    (max_position, dim), heads = cos_sin.shape, 0 if q is None else q.shape[1]
    table = DTYPES[cos_sin.dtype], dim, interleaved, *call.first_turned(), *view(cos_sin)
    return (max_position, *view(positions), *table, heads, *optional_view(q, 3))


def pairs(source: Tensor, target: Tensor, capacity: int) -> Fields:
    return (source.shape[0], capacity, *view(source), *view(target))


def step(batch: Step, tokens: int, page_size: int | None, own_table: Tensor | None = None) -> Fields:
    offsets, seq_lens, table, spans, first_key, tree, tree_offsets, causal, sink_tokens, rule, shard = batch[:-2]
    return (
        tokens,
        page_size or 0,
        seq_lens.numel(),
        *view(offsets),
        *view(seq_lens),
        *(_NO_TABLE if table is None else (table.shape[1], *view(table))),
        *(_NO_SPANS if spans is None else (spans.shape[1], *view(spans))),
        *(_NO_VECTOR if first_key is None else view(first_key)),
        *(_NO_VECTOR if causal is None else view(causal)),
        *(_NO_VECTOR if sink_tokens is None else view(sink_tokens)),
        *(_NO_TREE if tree is None else (tree.numel(), *view(tree))),
        *(_NO_VECTOR if tree_offsets is None else view(tree_offsets)),
        *(_NO_VECTOR if batch.key_offsets is None else view(batch.key_offsets)),
        *optional_view(batch.token_ranges, 2),
        *rule,
        *shard,
        *((0, 0) if own_table is None else (own_table.data_ptr(), own_table.shape[1])),
    )


def selected_keys(source: Source, tokens: int) -> Fields:
    keys = source.keys
    if isinstance(keys, Tensor):
        return 0, *_NO_READS, keys.shape[1], *view(keys), *optional_view(source.lens, 1), source.lenient
    return 1, *reads(keys.rows, keys.page_table, tokens), *_NO_SLOTS
