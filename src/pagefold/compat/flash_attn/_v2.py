"""FlashAttention 2's calls, which also take the other builds' keywords."""

from typing import Any

from torch import Tensor

from pagefold.compat.flash_attn._keywords import Given, WindowSize, attend, flag, served_by, unpacked


def _serve(given: Given) -> Any:
    with_probabilities, with_lse = flag(given, "return_attn_probs"), flag(given, "return_softmax_lse")
    if with_probabilities and with_lse:
        raise ValueError("return_attn_probs and return_softmax_lse are both True: pass one, as each returns the LSE")
    with_lse |= flag(given, "return_lse")
    out, lse = attend(given, with_probabilities or with_lse)
    if lse is None:
        return out
    return (out, lse, out.new_empty(0)) if with_probabilities else (out, lse)


def _serve_qkv(given: Given) -> Any:
    return _serve(unpacked(given, "qkv", ("batch", "s")))


def _serve_kv(given: Given) -> Any:
    return _serve(unpacked(given, "kv", ("batch", "s_k")))


def _serve_varlen_qkv(given: Given) -> Any:
    offsets, longest = given.pop("cu_seqlens"), given.pop("max_seqlen", None)
    lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return _serve(unpacked(given, "qkv", ("tokens",)) | lengths)


def _serve_varlen_kv(given: Given) -> Any:
    return _serve(unpacked(given, "kv", ("keys",)))


@served_by(_serve)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    **others: Any,
) -> Any:
    """Requests of one length: `q [batch, s_q, heads, dim]`, and `k` and `v` `[batch, s_k, kv_heads, dim]`.

    Returns `out [batch, s_q, heads, v_dim]`, or with `return_attn_probs` also `lse [batch, heads, s_q]` and an empty
    tensor, as upstream does without dropout.
    """


@served_by(_serve_qkv)
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """`flash_attn_func` of `qkv [batch, s, 3, heads, dim]`."""


@served_by(_serve_kv)
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """`flash_attn_func` with `kv [batch, s_k, 2, kv_heads, dim]`."""


@served_by(_serve)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    qv: Tensor | None = None,
    q_v: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    fa_version: int = 3,
    **others: Any,
) -> Any:
    """Requests of any lengths: `q [tokens, heads, dim]`, and `k` and `v` likewise, or paged with `block_table`.

    Returns `out [tokens, heads, v_dim]`; with `return_softmax_lse` also `lse [heads, tokens]`; and with
    `return_attn_probs` both and an empty tensor. A row without keys has an LSE of -inf, or +inf with `fa_version=2`.
    """


@served_by(_serve_varlen_qkv)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """`flash_attn_varlen_func` of `qkv [tokens, 3, heads, dim]`."""


@served_by(_serve_varlen_kv)
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """`flash_attn_varlen_func` with `kv [keys, 2, kv_heads, dim]`."""


@served_by(_serve)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    qv: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    **others: Any,
) -> Any:
    """Writes `k` and `v`, if given, after each request's `cache_seqlens` keys, and attends to the cache.

    Caches are `[rows, length, kv_heads, dim]`, or `[pages, page_size, kv_heads, dim]` with a table. `q`, `k` and `v`
    are `[batch, s, heads, dim]`, or `[tokens, heads, dim]` beside their `cu_seqlens`. Returns `out`, shaped like `q`,
    or with `return_softmax_lse` also `lse`: `[batch, heads, s]` or `[heads, tokens]`.
    """
