"""Tensors as the fields of the structs in csrc/arguments.h, whose order these functions follow."""

import functools
import struct
from collections.abc import Callable, Sequence

from torch import Tensor

from pagefold._contract.calls import Source
from pagefold._contract.formats import BY_DTYPE, CODINGS, Packing
from pagefold._contract.geometry import Pool
from pagefold._contract.schedule import Step

Fields = tuple[int, ...]

_NUMBERS = {name: number for number, name in enumerate(CODINGS)}  # `Dtype`
DTYPES = {dtype: _NUMBERS[each.name] for dtype, each in BY_DTYPE.items()}

_NO_SCALES = (0,) * 6  # two views of rank 1
_NO_READS, _NO_SLOTS = (0,) * 7, (0,) * 9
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
    """The fields of any cache with the layout of this one. Unless it is uniform, they serve only for its extent."""
    if like.format.packing is not None:
        return _bind_packed(like.k, _NUMBERS[like.format.name], like.format.packing)
    k, v = like.k, like.v
    k_strides, v_strides, item_size = k.stride(), v.stride(), k.itemsize
    shape: Fields = k.shape
    if len(shape) == 3:  # a ragged cache is one page
        shape, k_strides, v_strides = (1, *shape), (0, *k_strides), (0, *v_strides)
    sizes = (_NUMBERS[like.format.k.name], *shape, v.shape[-1], like.latent)

    def fields(cache: Pool) -> Fields:
        k, v, k_scale, v_scale = cache[:4]
        scales = _NO_SCALES if k_scale is None or v_scale is None else view(k_scale) + view(v_scale)
        return (*sizes, k.data_ptr(), item_size, *k_strides, v.data_ptr(), item_size, *v_strides, *scales)

    return fields


def _bind_packed(like: Tensor, number: int, packing: Packing) -> Callable[[Pool], Fields]:
    (data_step, first_scale, scale_step), page_step = packing.places(like), like.stride(0)
    sizes = (number, *like.shape[:3], packing.key_dim, packing.value_dim, True)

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


def slots(values: Tensor) -> Fields:
    return (values.shape[0], *view(values))


def step(batch: Step, tokens: int, page_size: int | None, own_table: Tensor | None = None) -> Fields:
    offsets, seq_lens, table, spans, first_key, tree, causal, sink_tokens, rule, shard = batch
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
        *rule,
        *shard,
        *((0, 0) if own_table is None else (own_table.data_ptr(), own_table.shape[1])),
    )


def selected_keys(source: Source, tokens: int) -> Fields:
    keys = source.keys
    if isinstance(keys, Tensor):
        return 0, *_NO_READS, keys.shape[1], *view(keys), *optional_view(source.lens, 1), source.lenient
    return 1, *reads(keys.rows, keys.page_table, tokens), *_NO_SLOTS
