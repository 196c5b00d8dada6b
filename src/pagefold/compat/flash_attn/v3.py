"""FlashAttention 3's calls, as `flash_attn_interface` has them."""

from typing import Any

import torch
from torch import Tensor

from pagefold._core import validate
from pagefold.compat.flash_attn._combine import combine
from pagefold.compat.flash_attn._keywords import Given, WindowSize, attend, flag, served_by, unpacked, with_no_partials

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _serve(given: Given) -> Any:
    with_lse, with_partials = flag(given, "return_attn_probs"), flag(given, "return_softmax_lse")
    out, lse = attend(given, with_lse or with_partials)
    return out if lse is None else with_no_partials(out, lse) if with_partials else (out, lse)


def _serve_qkv(given: Given) -> Any:
    heads = given.pop("num_heads_q", None)
    if heads is None:
        return _serve(unpacked(given, "qkv", ("batch", "s")))
    qkv, axes = given.pop("qkv"), ("batch", "s", "heads + 2 * kv_heads", "dim")
    validate.tensor("qkv", qkv, validate.FLOAT_DTYPES + validate.FP8_DTYPES, axes)
    rest = qkv.shape[2] - validate.integer("num_heads_q", heads, 1)
    if rest < 2 or rest % 2:
        raise ValueError(f"num_heads_q={heads} leaves {rest} heads of qkv: leave as many for k as for v")
    q, k, v = qkv.split((heads, rest // 2, rest // 2), 2)
    return _serve(given | {"q": q, "k": k, "v": v})


@served_by(_serve)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """Returns `out`, or with `return_attn_probs` also `lse [batch, heads, s_q]`."""


@served_by(_serve_qkv)
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    num_splits: int = 1,
    **others: Any,
) -> Any:
    """`qkv` is `[batch, s, 3, heads, dim]`, or with `num_heads_q` `[batch, s, heads + 2 * kv_heads, dim]`."""


@served_by(_serve)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """Returns `out`, or with `return_attn_probs` also `lse [heads, tokens]`."""


@served_by(_serve)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    **others: Any,
) -> Any:
    """Returns `out`, or with `return_softmax_lse` also the LSE and two empty tensors, for upstream's partials."""


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges `out_partial [splits, batch, s, heads, dim]` by `lse_partial [splits, batch, s, heads]`."""
    return combine(out_partial, lse_partial, out, out_dtype)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """An empty tensor. A plan holds the page numbers, which this call lacks, so each call plans for itself."""
    validate.layout("cache_seqlens", cache_seqlens, validate.INDEX_DTYPES)
    return cache_seqlens.new_empty(0, dtype=torch.int32)
