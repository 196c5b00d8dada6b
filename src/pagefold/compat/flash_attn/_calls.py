"""The three calls. Positional arguments are FlashAttention 2's; those of version 3 and of vLLM's fork go by name."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pagefold._core import validate
from pagefold._core.append import append
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.mask import Mask
from pagefold._core.validate import with_unit_stride
from pagefold._torch import tracing
from pagefold._torch.overlap import require_separate
from pagefold.compat.flash_attn import _requests
from pagefold.compat.flash_attn._layer import Layer, Options, as_rows, check_tensors, mask_of, refuse_unserved
from pagefold.compat.flash_attn._limits import Limits
from pagefold.compat.flash_attn._rotary import Rotary


@tracing.outside_graphs
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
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
    **unserved: Any,
) -> Any:
    """Requests of one length: `q [batch, s_q, heads, dim]`, and `k` and `v` `[batch, s_k, kv_heads, dim]`.

    Returns `out [batch, s_q, heads, v_dim]`, or with `return_attn_probs` also `lse [batch, heads, s_q]` and an empty
    tensor, as upstream does without dropout.
    """
    refuse_unserved("flash_attn_func", {"dropout_p": dropout_p, **unserved})
    _check_flags(deterministic=deterministic, return_attn_probs=return_attn_probs)
    check_tensors(q, ("batch", "s_q"), ("batch", "s_k"), k=k, v=v)
    (requests, query_len), seq_len = q.shape[:2], k.shape[1]
    validate.shape("k", k, (requests, *k.shape[1:]), "one row for each request of q")
    mask = mask_of(causal, window_size, attention_chunk)
    # Ragged and not a page for each request, since a GPU compiles a kernel for each page size.
    keys, values = (with_unit_stride(side.flatten(0, 1)) for side in (k, v))
    options = Options(softmax_scale, softcap, alibi_slopes, qv, q_descale, k_descale, v_descale)
    layer = Layer(q, keys, values, requests, options)
    batch = Batch(_requests.even_offsets(requests, query_len, q.device), _requests.even(requests, seq_len, q.device))
    out, lse = _shaped(q, *layer.attend(*layer.plan(as_rows(q), batch, mask, query_len, seq_len), return_attn_probs))
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


@tracing.outside_graphs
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
    window_size: Sequence[int] | None = (-1, -1),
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
    **unserved: Any,
) -> Any:
    """Requests of any lengths: `q [tokens, heads, dim]`, and `k` and `v` likewise, or paged with `block_table`.

    Returns `out [tokens, heads, v_dim]`; with `return_softmax_lse` also `lse [heads, tokens]`; and with
    `return_attn_probs` both and an empty tensor. A row without keys has an LSE of -inf, or +inf with `fa_version=2`.
    """
    refuse_unserved("flash_attn_varlen_func", {"dropout_p": dropout_p, **unserved})
    _check_flags(
        deterministic=deterministic, return_attn_probs=return_attn_probs, return_softmax_lse=return_softmax_lse
    )
    if return_attn_probs and return_softmax_lse:
        raise ValueError("return_attn_probs and return_softmax_lse are both True: pass one, as each returns the LSE")
    validate.integer("fa_version", fa_version, 2, 4)
    check_tensors(q, ("tokens",), ("keys",) if block_table is None else ("pages", "page_size"), k=k, v=v)
    mask, limits = mask_of(causal, window_size, attention_chunk), Limits(q.device)
    query_offsets = _requests.offsets_from_zero(limits, "cu_seqlens_q", cu_seqlens_q, len(q), q.device)
    batch = _requests.varlen(limits, query_offsets, cu_seqlens_k, seqused_q, seqused_k, block_table, k)
    if q_v is not None and softmax_scale is None:  # vLLM's fork counts only q, where version 3 counts qv too
        softmax_scale = q.shape[2] ** -0.5
    _, qv = _requests.either(qv=qv, q_v=q_v)
    options = Options(softmax_scale, softcap, alibi_slopes, qv, q_descale, k_descale, v_descale, s_aux)
    layer = Layer(q, with_unit_stride(k), with_unit_stride(v), len(query_offsets) - 1, options)
    rows = as_rows(q)
    if out is not None:  # the core sees only copies of some of these
        validate.tensor("out", out, (rows.dtype,))
        lengths = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_q": seqused_q}
        require_separate("out", out, {"q": q, "k": k, "v": v, "qv": qv, **lengths, "seqused_k": seqused_k})
    with limits:
        planned = layer.plan(rows, batch, mask, max_seqlen_q, max_seqlen_k)
        out, lse = layer.attend(*planned, return_attn_probs or return_softmax_lse, out)
    if block_table is not None:
        limits.require_pages("block_table", planned[1], len(k))
    limits.enforce(query_offsets, out, lse)
    out, lse = _shaped(q, out, lse)
    if lse is None:
        return out
    if fa_version == 2:
        lse = lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)
    return (out, lse, out.new_empty(0)) if return_attn_probs else (out, lse)


@tracing.outside_graphs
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
    window_size: Sequence[int] | None = (-1, -1),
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
    **unserved: Any,
) -> Any:
    """Writes `k` and `v`, if given, after each request's `cache_seqlens` keys, and attends to the cache.

    Caches are `[rows, length, kv_heads, dim]`, or `[pages, page_size, kv_heads, dim]` with a table. `q`, `k` and `v`
    are `[batch, s, heads, dim]`, or `[tokens, heads, dim]` beside their `cu_seqlens`. Returns `out`, shaped like `q`,
    or with `return_softmax_lse` also `lse`: `[batch, heads, s]` or `[heads, tokens]`.
    """
    refuse_unserved("flash_attn_with_kvcache", {"num_splits": num_splits, **unserved})
    _check_flags(return_softmax_lse=return_softmax_lse)
    q_axes = ("batch", "s_q") if cu_seqlens_q is None else ("tokens",)
    check_tensors(q, q_axes, ("rows or pages", "length"), k_cache=k_cache, v_cache=v_cache)
    validate.unit_stride("k_cache", k_cache)
    validate.unit_stride("v_cache", v_cache)
    _require("k", k, v=v, rotary_cos=rotary_cos)
    _require("cache_seqlens", cache_seqlens, k=k)
    _require("rotary_cos", rotary_cos, rotary_sin=rotary_sin, rotary_seqlens=rotary_seqlens)
    _require("rotary_sin", rotary_sin, rotary_cos=rotary_cos)
    mask, device, limits = mask_of(causal, window_size, attention_chunk), q.device, Limits(q.device)

    query_offsets = _requests.of_tokens(limits, "cu_seqlens_q", cu_seqlens_q, q)
    requests, rows = len(query_offsets) - 1, as_rows(q)
    table_name, given_table = _requests.either(block_table=block_table, page_table=page_table)
    table = _requests.cache_table(limits, table_name, given_table, cache_batch_idx, requests, k_cache)
    capacity = table.shape[1] * k_cache.shape[1]
    seq_lens = cached = _requests.cache_lengths(limits, cache_seqlens, requests, capacity, device)
    if cache_leftpad is not None:
        if mask.chunk:
            raise ValueError(
                f"attention_chunk={mask.chunk} with cache_leftpad: chunks count from key 0, so pass only one"
            )
        _requests.vector("cache_leftpad", cache_leftpad, requests, device)
        limits.require("cache_leftpad", cache_leftpad, cached, "its cache_seqlens, which counts the padding")
    options = Options(softmax_scale, softcap, alibi_slopes, qv, q_descale, k_descale, v_descale)
    layer = Layer(q, k_cache, v_cache, requests, options)

    if k is not None:
        new_keys, new_values = _new_rows(k, v, k_cache, v_cache, None if cu_seqlens_k_new is not None else requests)
        for name, side in (("k_cache", k_cache), ("v_cache", v_cache)):
            require_separate(name, side, {"q": q, "qv": qv})
        new_offsets = _requests.of_tokens(limits, "cu_seqlens_k_new", cu_seqlens_k_new, k, requests)
        seq_lens = _requests.grown(limits, cached, new_offsets, capacity)
        if rotary_cos is not None and rotary_sin is not None:
            name, starts = ("cache_seqlens", cached) if rotary_seqlens is None else ("rotary_seqlens", rotary_seqlens)
            _requests.vector(name, starts, requests, device)
            rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, starts, name, limits)
            new_keys = rotary.turned(new_keys, new_offsets, advancing=True)
            rows = rotary.turned(rows, query_offsets, advancing=mask != Mask(causal=False))
        cache = Cache(k_cache, v_cache)  # without scales: FP8 comes as codes
        slots = limits.slots(table_name, Batch(new_offsets, seq_lens, table), len(new_keys), cache)

    batch = Batch(query_offsets, seq_lens, table, first_key=cache_leftpad)
    with limits:
        planned = layer.plan(rows, batch, mask, max_seqlen_q if q.ndim == 3 else q.shape[1], None)
        if k is not None:
            layer.check_reads(*planned)
            append(cache, new_keys, new_values, slots)
        out, lse = layer.attend(*planned, return_softmax_lse)
    if given_table is not None:
        limits.require_pages(table_name, planned[1], len(k_cache))
    limits.enforce(query_offsets, out, lse)
    out, lse = _shaped(q, out, lse)
    return (out, lse) if return_softmax_lse else out


def _check_flags(**flags: bool) -> None:
    for name, value in flags.items():
        validate.flag(name, value)


def _require(name: str, value: object, **dependents: object) -> None:
    for dependent, given in dependents.items():
        if value is None and given is not None:
            raise ValueError(f"{dependent} is given but {name} is None: pass both, or leave {dependent} out")


def _new_rows(k: Tensor, v: Any, k_cache: Tensor, v_cache: Tensor, requests: int | None) -> tuple[Tensor, Tensor]:
    """`requests` is None if the new tokens come with offsets."""
    axes = ("tokens",) if requests is None else ("batch", "s_new")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        validate.tensor(name, new, (cache.dtype,), (*axes, "kv_heads", "dim"))
        tokens = k.shape[:1] if requests is None else (requests, k.shape[1])
        validate.shape(name, new, (*tokens, *cache.shape[2:]), f"to match q and {name}_cache")
        validate.on_device(name, new, cache.device, "q")
    validate.no_gradient(k=k, v=v)
    return as_rows(k), as_rows(v)


def _shaped(q: Tensor, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The core's results in upstream's layouts, where the LSE has heads before tokens."""
    if q.ndim == 4:
        out = out.unflatten(0, q.shape[:2])
    return out, None if lse is None else lse.view(q.shape[:-1]).mT.contiguous()
