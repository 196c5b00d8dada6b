"""What an attention kernel loads before its main loop. `S` is a `constants.Constants`."""

from typing import Any

import triton
import triton.language as tl

from pagefold._backends.triton import codings, formats, planes, products, slices
from pagefold._backends.triton.faults import checked_scales
from pagefold._backends.triton.launch import with_stride
from pagefold._contract.geometry import Pool


@triton.jit
def heads_of(head_group: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A head group's KV head, how many query heads of that come before its own, and how many it has."""
    PER_KV_HEAD: tl.constexpr = (S.group + S.tile_heads - 1) // S.tile_heads  # head groups
    kv_head, ahead = head_group // PER_KV_HEAD, head_group % PER_KV_HEAD * S.tile_heads
    # Interpreted, a constant less a tensor is a wrapped tensor until it is assigned, which Triton 3.7 and 3.8 refuse.
    heads_left = S.group - ahead
    return kv_head.to(tl.int64), ahead, tl.minimum(heads_left, S.tile_heads)


@triton.jit
def rows_in(tile_row: tl.tensor, members: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The token and the query head of a tile's rows, and which rows are in use."""
    first_token, token_count, first_head, head_count = members
    token, head = tile_row // S.tile_heads, tile_row % S.tile_heads
    return first_token + token, first_head + head, (token < token_count) & (head < head_count)


@triton.jit
def load_queries(q: tl.tuple, tile_rows: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The parts (see `products`) of their head and of their tail, and a pointer that gives their dtype."""
    data, token_stride, head_stride = q
    token, head, live = tile_rows
    q_rows = data + (token * token_stride + head.to(tl.int64) * head_stride) * S.q_unit
    PIECE: tl.constexpr = S.piece if S.latent else S.key_head
    parts: tl.tuple = ()
    if S.slices > 1 and not S.parks:  # in one load, since each change of layout waits for its own
        sliced = slices.of_queries(_load_query(q_rows, live, 0, S.key_head, S), PIECE, S)
        parts = products.in_pieces(sliced, PIECE // S.slices)
    else:
        for first in tl.static_range(0, S.key_head, PIECE):
            parts += _parts_of(_load_query(q_rows, live, first, PIECE, S), S)
    tail = _parts_of(_load_query(q_rows, live, S.key_head, S.key_tail, S), S) if S.key_tail else parts
    return parts, tail, data


@triton.jit
def _parts_of(query: tl.tensor, S: tl.constexpr) -> tl.tuple:
    return (slices.of_queries(query, query.shape[1], S),) if S.slices > 1 else planes.split(query, S.k.planes)


@triton.jit
def _load_query(
    q_rows: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    column = FIRST + tl.arange(0, WIDTH)[None, :]
    query = tl.load(q_rows[:, None] + column, mask=live[:, None] & (column < S.key_dim), other=0.0)
    return formats.to_operand(query, query.dtype)


def scales_of(pool: Pool) -> tuple[Any, ...]:
    """As `cache_of` takes them."""
    k_tokens, v_tokens = codings.with_strides(pool.k_token_scales), codings.with_strides(pool.v_token_scales)
    return *with_stride(pool.k_scale), *with_stride(pool.v_scale), k_tokens, v_tokens


@triton.jit
def cache_of(
    sides: tl.tuple, scales: tl.tuple, kv_head: tl.tensor, fault_word: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A KV head's keys and values, as `codings.load` takes them, and then the head's two scales."""
    k, k_page_stride, k_slot_stride, k_head_stride, v, v_page_stride, v_slot_stride, v_head_stride = sides
    if v_page_stride is None:  # the same as K's, so that their offsets are worked out once
        v_page_stride, v_slot_stride = k_page_stride, k_slot_stride
    keys = codings.head_of((k, k_page_stride, k_slot_stride, k_head_stride), scales[4], kv_head, S.kv_unit)
    values = codings.head_of((v, v_page_stride, v_slot_stride, v_head_stride), scales[5], kv_head, S.kv_unit)
    k_scale, v_scale = 1.0, 1.0
    if S.k.head_scale or S.v.head_scale:
        k_scale = tl.load(scales[0] + kv_head * scales[1]) if S.k.head_scale else tl.full([], 1.0, tl.float32)
        v_scale = tl.load(scales[2] + kv_head * scales[3]) if S.v.head_scale else tl.full([], 1.0, tl.float32)
        k_scale, v_scale = checked_scales(fault_word, k_scale, v_scale, kv_head, S.latent)
    return keys, values, k_scale, v_scale
