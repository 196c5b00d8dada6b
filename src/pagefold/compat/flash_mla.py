"""FlashMLA's forward calls, on any device and for any number of heads, row width and page size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagefold._contract.formats import PACKINGS
from pagefold._core import sparse, validate
from pagefold._core.attention import attention
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.mask import Mask
from pagefold._core.plan import plan
from pagefold._core.selection import Selection
from pagefold._core.validate import FLOAT_DTYPES, INDEX_DTYPES
from pagefold.compat.flash_attn._kept import steps
from pagefold.compat.flash_attn._keywords import Given, attend, empty_as_infinite, served_by

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_BYTE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
_MASKS = {causal: Mask(causal) for causal in (False, True)}
_FORMATS = {name: each.token_bytes for name, each in PACKINGS.items() if each.value_dim == 512}
_NAMES = {width: [name for name in _FORMATS if _FORMATS[name] == width] for width in _FORMATS.values()}
_SPLIT = "FlashMLA before 2026-09-30, vLLM 0.32, SGLang's v41"
_INTERLEAVED = "FlashMLA since 2026-09-30, vLLM from 0.33, SGLang's v41_new"
_WRITERS = {  # of the formats that share a width
    "fp8_528": f"a page's codes, then its scales: {_SPLIT}",
    "fp8_528_interleaved": f"each token's 16 ue8m0 scales after its codes: {_INTERLEAVED}",
    "fp8_528_group128": "each token's 4 float32 scales after its codes: SGLang's V32_NO_ROPE, for latents without RoPE",
    "nvfp4_288": f"a page's codes, then its scales: {_SPLIT}",
    "nvfp4_288_interleaved": f"each token's scales after its codes: {_INTERLEAVED}",
}


class FlashMLASchedMeta:
    """Holds nothing. Each dense call makes its own plan, so one serves any shapes, lengths, threads and streams."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Takes the arguments of FlashMLA's earlier versions, and like FlashMLA needs none of them."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    cache_format: str | tuple[str | None, str | None] | None = None,
) -> tuple[Tensor, Tensor]:
    """`out [b, s_q, h, head_dim_v]` and `lse [b, h, s_q]`, which is +inf for a row without keys.

    `q` is `[b, s_q, h, d]` and caches are `[pages, page_size, kv_heads, d]`, or with `is_fp8_kvcache` packed, as a
    cache of bytes is by default. With `indices [b, s_q, topk]` the call is sparse, has one KV head, and needs no table
    and no lengths. `topk_length` is `[b]`. `enable_batch_invariant` gives a token the same bits in any batch.

    `cache_format` is a format of `Cache.packed` for both caches, or a pair for `k_cache` and `extra_k_cache`. A width
    that several formats share, 528 or 288 bytes, is refused without it.
    """
    validate.tensor("q", q, FLOAT_DTYPES, ("b", "s_q", "h", "d"))
    validate.flag("causal", causal)
    if is_fp8_kvcache is None:  # FlashMLA's releases differ in the default
        is_fp8_kvcache = isinstance(k_cache, Tensor) and k_cache.dtype in _BYTE_DTYPES
    validate.flag("is_fp8_kvcache", is_fp8_kvcache)
    if isinstance(out, bool):  # DeepSeek's build has the flag in the place of vLLM's `out`
        out, enable_batch_invariant = None, out
    validate.flag("enable_batch_invariant", enable_batch_invariant)
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        kind = type(tile_scheduler_metadata).__name__
        raise TypeError(f"tile_scheduler_metadata is a {kind}: pass the first result of this module's get_mla_metadata")
    if num_splits is not None:
        raise ValueError(f"num_splits is a {type(num_splits).__name__}: pass None, as get_mla_metadata returns")
    if indices is None:
        _refuse("indices", attn_sink=attn_sink, extra_k_cache=extra_k_cache, topk_length=topk_length)
    elif causal:
        raise ValueError("causal=True with indices, which alone say what a token sees: pass causal=False")
    if extra_k_cache is None:
        _refuse("extra_k_cache", extra_indices_in_kvcache=extra_indices_in_kvcache, extra_topk_length=extra_topk_length)

    requests, query_len, heads, dim = q.shape
    format, extra_format = _formats(cache_format, is_fp8_kvcache)
    cache = _cache("k_cache", k_cache, head_dim_v, is_fp8_kvcache, format, many_heads=indices is None)
    rows = q.flatten(0, 1)
    scale = dim**-0.5 if softmax_scale is None else validate.real("softmax_scale", softmax_scale)
    sinks = validate.per_head("attn_sink", attn_sink, heads, q.device)
    out_rows = None if out is None else _rows_of(out, (requests, query_len, heads, head_dim_v), q)
    if indices is None:
        batch = _batch(requests, query_len, block_table, cache_seqlens)
        planned = plan(rows, cache, batch, _MASKS[causal], max_query_len=query_len, invariant=enable_batch_invariant)
        result, lse = attention(rows, cache, planned, scale=scale, out=out_rows, return_lse=True)
    else:
        selections = [_selection(q, cache, ("indices", indices), ("topk_length", topk_length))]
        if extra_k_cache is not None:
            extra = _cache("extra_k_cache", extra_k_cache, head_dim_v, is_fp8_kvcache, extra_format)
            named = ("extra_indices_in_kvcache", extra_indices_in_kvcache), ("extra_topk_length", extra_topk_length)
            selections.append(_selection(q, extra, *named))
        options = sparse.Options(scale, sinks, out_rows, True, invariant=enable_batch_invariant)
        call: Any = sparse.attend(rows, selections, options)
        result, lse = call.out, call.lse
    lse = empty_as_infinite(lse).view(requests, query_len, heads).mT.contiguous()
    return result.view(requests, query_len, heads, head_dim_v) if out is None else out, lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`out [s_q, h, d_v]`, and `max_logits` and `lse`, each `[s_q, h]`: -inf and +inf for a row without keys.

    `q` is `[s_q, h, d]`, `kv` is `[s_kv, 1, d]` and `topk_length` is `[s_q]`. Those of `indices [s_q, 1, topk]` that
    are negative, or `s_kv` or more, are skipped.
    """
    validate.tensor("q", q, FLOAT_DTYPES, ("s_q", "h", "d"))
    validate.tensor("kv", kv, (q.dtype,), ("s_kv", "1", "d"))
    validate.shape("kv", kv, (kv.shape[0], 1, q.shape[2]), "one head of the width of q")
    validate.tensor("indices", indices, INDEX_DTYPES, ("s_q", "1", "topk"))
    validate.shape("indices", indices, (q.shape[0], 1, indices.shape[2]), "one row for each token of q")
    _check_lengths("topk_length", topk_length, q)
    cache = Cache.latent(kv[:, 0], validate.integer("d_v", d_v, 1, min(q.shape[2], 512)))
    sinks = validate.per_head("attn_sink", attn_sink, q.shape[1], q.device)
    options = sparse.Options(
        validate.real("sm_scale", sm_scale), sinks, out, True, return_max_logits=True, lenient=True
    )
    call: Any = sparse.attend(q, [Selection(cache, indices, topk_length)], options)
    return call.out, call.max_logits, empty_as_infinite(call.lse)


def _serve_dense(given: Given) -> Any:
    validate.flag("is_varlen", given.pop("is_varlen"))  # a hint: the offsets say it all
    for name in ("cu_seqlens", "max_seqlen"):
        both = given.pop(name, None)
        given[f"{name}_q"], given[f"{name}_k"] = given.pop(f"{name}_qo", both), given.pop(f"{name}_kv", both)
    return attend(given, True, tokens_first=True)


def _serve_packed(given: Given) -> Any:
    name = "qkv" if "qkv" in given else "kv"
    packed, keys = given.pop(name), len(name) - 1
    validate.tensor(name, packed, FLOAT_DTYPES, ("tokens", "heads", "the parts' widths"))
    width = validate.integer("head_dim_qk", given.pop("head_dim_qk"), 1, (packed.shape[2] - 1) // keys)
    parts = packed.split((*[width] * keys, packed.shape[2] - keys * width), 2)
    return _serve_dense(given | dict(zip(name, parts, strict=True)))


@served_by(_serve_dense)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> Any:
    """Dense prefill: `out [tokens, h, d_v]` and `lse [tokens, h]`, which is -inf for a row without keys."""


@served_by(_serve_packed)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> Any:
    """`flash_attn_varlen_func`, where each head of `qkv` holds its query, its key and its value in turn."""


@served_by(_serve_packed)
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> Any:
    """`flash_attn_varlen_func`, where each head of `kv` holds its key and then its value."""


def _refuse(absent: str, **arguments: Tensor | None) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given but {absent} is None: pass both, or neither")


def _formats(given: Any, is_packed: bool) -> Sequence[str | None]:
    """Of `k_cache` and `extra_k_cache`."""
    pair = given if isinstance(given, (tuple, list)) and len(given) == 2 else (given, given)
    for format in pair:
        if format is None:
            continue
        if not isinstance(format, str) or format not in _FORMATS:
            names = ", ".join(map(repr, _FORMATS))
            raise ValueError(f"cache_format={given!r}: pass one of {names}, or a pair for k_cache and extra_k_cache")
        if not is_packed:
            raise ValueError(f"cache_format={given!r} but is_fp8_kvcache=False: name a format just for a packed cache")
    return pair


def _format(name: str, width: int, named: str | None) -> str:
    """Of the packed cache `name`. Its bytes do not tell, so it may go unnamed only if no other format has its width."""
    fitting = _NAMES.get(width)
    if fitting is None:
        raise ValueError(f"{name} has {width} bytes a token: pass one of {', '.join(map(str, _NAMES))}")
    if named in fitting:
        return named
    if named is None and len(fitting) == 1:
        return fitting[0]
    cause = "which several formats share" if named is None else f"but cache_format gives it {named!r}"
    choices = " or ".join(f"{each!r} ({_WRITERS[each]})" if len(fitting) > 1 else repr(each) for each in fitting)
    raise ValueError(
        f"{name} has {width} bytes a token, {cause}: pass cache_format={choices}. "
        "Where k_cache and extra_k_cache differ, pass a pair of names"
    )


def _cache(
    name: str, tensor: Tensor, value_dim: int, is_packed: bool, format: str | None, many_heads: bool = False
) -> Cache:
    validate.tensor(name, tensor, FLOAT_DTYPES + _BYTE_DTYPES, ("pages", "page_size", "kv_heads", "d or bytes"))
    if is_packed or not many_heads:
        validate.shape(name, tensor, (*tensor.shape[:2], 1, tensor.shape[3]), "since such a cache has one head")
    if is_packed != (tensor.itemsize == 1):
        raise ValueError(
            f"is_fp8_kvcache={is_packed} but {name} is {tensor.dtype}: pass True just for a packed cache, "
            "and give plain FP8 codes to Cache.latent and pagefold.attention"
        )
    if not is_packed:
        width = validate.integer("head_dim_v", value_dim, 1, min(tensor.shape[3], 512))
        return Cache.latent(tensor[:, :, 0], width) if tensor.shape[2] == 1 else Cache(tensor, tensor[..., :width])
    validate.integer("head_dim_v", value_dim, 512, 512)
    return Cache.packed(tensor[:, :, 0].view(torch.uint8), _format(name, tensor.shape[3], format))


def _rows_of(out: Tensor, shape: tuple[int, int, int, int], q: Tensor) -> Tensor:
    validate.tensor("out", out, (q.dtype,))
    validate.shape("out", out, shape, "which is [b, s_q, h, head_dim_v]")
    if min(shape[:2]) > 1 and out.stride(0) != shape[1] * out.stride(1):
        raise ValueError(f"out has strides {out.stride()}: lay all its b * s_q tokens out at equal distances")
    return out.flatten(0, 1)


def _check_lengths(name: str, lengths: Tensor | None, q: Tensor) -> None:
    if lengths is not None:
        validate.tensor(name, lengths, INDEX_DTYPES)
        validate.shape(name, lengths, q.shape[:1], "to match the first axis of q")


def _selection(q: Tensor, cache: Cache, slots: tuple[str, Any], lengths: tuple[str, Tensor | None]) -> Selection:
    """`slots` and `lengths` come with their names."""
    (name, rows), lens = slots, lengths[1]
    validate.tensor(name, rows, INDEX_DTYPES, ("b", "s_q", "topk"))
    validate.shape(name, rows, (*q.shape[:2], rows.shape[2]), "one row for each token of q")
    _check_lengths(*lengths, q)
    return Selection(cache, rows.flatten(0, 1), None if lens is None else lens[:, None].expand(q.shape[:2]).flatten())


def _batch(requests: int, query_len: int, table: Any, seq_lens: Any) -> Batch:
    validate.tensor("block_table", table, INDEX_DTYPES, ("b", "pages of a request"))
    validate.tensor("cache_seqlens", seq_lens, INDEX_DTYPES)
    validate.shape("cache_seqlens", seq_lens, (requests,), "to match the first axis of q")
    validate.shape("block_table", table, (requests, table.shape[1]), "one row for each request of q")
    return Batch(steps(requests + 1, query_len, seq_lens.device), seq_lens, table)
