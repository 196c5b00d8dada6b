"""What an attention kernel loads before its main loop. `S` is a `constants.Constants`."""

import triton
import triton.language as tl

from pagefold._backends.triton import formats
from pagefold._backends.triton.faults import checked_scales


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
    """Their head and tail (see `tuning.Widths`), and a pointer that gives their dtype."""
    data, token_stride, head_stride = q
    token, head, live = tile_rows
    q_rows = data + (token * token_stride + head.to(tl.int64) * head_stride) * S.q_unit
    query = _load_query(q_rows, live, 0, S.key_head, S)
    return query, _load_query(q_rows, live, S.key_head, S.key_tail, S) if S.key_tail else query, data


@triton.jit
def _load_query(
    q_rows: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    column = FIRST + tl.arange(0, WIDTH)[None, :]
    query = tl.load(q_rows[:, None] + column, mask=live[:, None] & (column < S.key_dim), other=0.0)
    return formats.to_operand(query, query.dtype)


@triton.jit
def cache_of(
    sides: tl.tuple, scales: tl.tuple, kv_head: tl.tensor, fault_word: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A KV head's keys and values, each with its strides of pages and slots, and then their scales."""
    k, k_page_stride, k_slot_stride, k_head_stride, v, v_page_stride, v_slot_stride, v_head_stride = sides
    keys = (k + kv_head * k_head_stride * S.kv_unit, k_page_stride, k_slot_stride)
    values = (v + kv_head * v_head_stride * S.kv_unit, v_page_stride, v_slot_stride)
    k_scale, v_scale = 1.0, 1.0
    if S.fp8:
        k_scales, k_stride, v_scales, v_stride = scales
        k_scale, v_scale = tl.load(k_scales + kv_head * k_stride), tl.load(v_scales + kv_head * v_stride)
        k_scale, v_scale = checked_scales(fault_word, k_scale, v_scale, kv_head, S.latent)
    return keys, values, k_scale, v_scale
