"""The record that every build's call becomes. It holds only what a torch operator can take."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._contract.marks import Size
from pagefold._core.validate import FP8_DTYPES


class Tensors(NamedTuple):
    """Under upstream's names, where the builds agree. `k` and `v` are the keys that are read, cached or not."""

    q: Tensor  # [batch, s, heads, dim], or [tokens, heads, dim] beside `cu_seqlens_q`
    k: Tensor  # [batch, rows or pages, s, kv_heads, dim], or [keys, kv_heads, dim] beside `cu_seqlens_k` alone
    v: Tensor
    qv: Tensor | None
    lengths: Tensor | None  # `cache_seqlens` or `seqused_k`
    table: Tensor | None
    sinks: Tensor | None
    new_k: Tensor | None
    new_v: Tensor | None
    cu_seqlens_q: Tensor | None
    alibi_slopes: Tensor | None
    rel_bias: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    dynamic_causal: Tensor | None
    cp_tot_seqused_k: Tensor | None
    seqused_q: Tensor | None  # these four are not for a cache
    cu_seqlens_k: Tensor | None
    gather_kv_indices: Tensor | None
    gather_kv_valid_length: Tensor | None
    cache_batch_idx: Tensor | None  # and the rest only for one
    cache_leftpad: Tensor | None
    cu_seqlens_k_new: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_seqlens: Tensor | None


class Names(NamedTuple):
    """What the caller calls the first of those."""

    q: str
    k: str
    v: str
    qv: str
    lengths: str
    table: str
    sinks: str

    def of_all(self) -> tuple[str, ...]:
        return *self, "k", "v", *Tensors._fields[len(self) + 2 :]


class Options(NamedTuple):
    names: Names
    cached: bool  # the call is `flash_attn_with_kvcache`
    shared: bool  # the values are the keys too
    softmax_scale: float | None
    softcap: float | None
    causal: bool
    left: Size | None
    right: Size | None
    signed: bool  # a negative side of the window is an offset, as in version 4, and not an open one
    chunk: Size
    interleaved: bool
    invariant: bool
    cp_rank: int
    cp_world_size: int


class Sizes(NamedTuple):
    """Numbers that change from step to step, and so are in no signature."""

    max_seqlen_q: Size | None
    max_seqlen_k: Size | None
    cache_seqlens: Size | None  # of every request


class Call(NamedTuple):
    tensors: Tensors
    options: Options
    sizes: Sizes


def request_count(tensors: Tensors) -> int:
    return tensors.q.shape[0] if tensors.cu_seqlens_q is None else tensors.cu_seqlens_q.shape[0] - 1


def token_count(tokens: Tensor) -> int:
    return tokens.shape[0] if tokens.ndim == 3 else tokens.shape[0] * tokens.shape[1]


def result_dtype(q: Tensor) -> torch.dtype:
    """FP8 becomes bfloat16, which holds every code and is the dtype of upstream's result."""
    return torch.bfloat16 if q.dtype in FP8_DTYPES else q.dtype


def as_rows(tokens: Tensor) -> Tensor:
    """`[tokens, heads, dim]`, in the dtype of the result."""
    rows = tokens if tokens.ndim == 3 else tokens.flatten(0, 1)
    return rows.bfloat16() if rows.dtype in FP8_DTYPES else rows
