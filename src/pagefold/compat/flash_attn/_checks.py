"""All that a call's layouts and options must meet, under the caller's names. torch.compile traces this."""

from typing import Any

import torch
from torch import Tensor

from pagefold._contract.limits import MAX_KEY_DIM, MAX_LENGTH, MAX_PAGES, MAX_VALUE_DIM
from pagefold._core import validate
from pagefold._core.validate import FLOAT_DTYPES, FP8_DTYPES, INDEX_DTYPES
from pagefold.compat.flash_attn._call import Call, request_count, result_dtype, token_count


def check(call: Call, out: Tensor | None) -> None:
    """It reads nothing of `call.sizes` but whether `cache_seqlens` is there."""
    t, names = call.tensors, call.options.names
    _check_operands(call)
    _check_requests(call)
    _check_scores(call)
    _check_combinations(call)
    if t.new_k is not None:
        _check_new_tokens(call)
    if out is not None:
        validate.tensor("out", out, (result_dtype(t.q),))
        validate.shape("out", out, (*t.q.shape[:-1], t.v.shape[-1]), "like q with the head size of the values")
        validate.unit_stride("out", out)
    for name, value in zip((*names.of_all(), "out"), (*t, out), strict=True):
        if value is not None:
            validate.on_device(name, value, t.q.device, names.q)
            validate.no_gradient(**{name: value})


def _check_operands(call: Call) -> None:
    t, names, cached = call.tensors, call.options.names, call.options.cached
    q, k, v = t.q, t.k, t.v
    q_axes = ("batch", "s_q") if t.cu_seqlens_q is None else ("tokens",)
    paged, ragged = cached or t.table is not None, t.cu_seqlens_k is not None
    axes = ("rows or pages", "length") if paged else ("keys",) if ragged else ("batch", "s_k")
    validate.tensor(names.q, q, FLOAT_DTYPES + FP8_DTYPES, (*q_axes, "heads", "dim"))
    if not paged and not ragged and q.ndim == 3 and isinstance(k, Tensor) and k.ndim == 3:
        validate.tensor("cu_seqlens_k", None, INDEX_DTYPES)
    dtypes = (q.dtype,) if q.dtype in FP8_DTYPES else (q.dtype, *FP8_DTYPES)
    validate.tensor(names.k, k, dtypes, (*axes, "kv_heads", "dim"))
    validate.tensor(names.v, v, (k.dtype,), (*axes, "kv_heads", "v_dim"))
    validate.shape(names.k, k, (*k.shape[:-1], q.shape[-1]), f"with the head size of {names.q}")
    validate.shape(names.v, v, (*k.shape[:-1], v.shape[-1]), f"to match {names.k}")
    heads, kv_heads, dim, v_dim = q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
    if kv_heads == 0 or (paged and k.shape[1] == 0) or k.shape[0] > MAX_PAGES:
        raise ValueError(f"{names.k} has shape {list(k.shape)}: pass no empty axis, and at most {MAX_PAGES} rows")
    if heads == 0 or heads % kv_heads:
        raise ValueError(f"{names.q} has {heads} heads: pass a positive multiple of the {kv_heads} KV heads")
    if token_count(q) > MAX_LENGTH:
        raise ValueError(f"{names.q} has {token_count(q)} rows: pass at most {MAX_LENGTH} at a time")
    if t.qv is not None:
        validate.tensor(names.qv, t.qv, (q.dtype,))
        validate.shape(names.qv, t.qv, (*q.shape[:-1], v_dim), "like q with the head size of the values")
    if v_dim == 0 or v_dim > MAX_VALUE_DIM:
        raise ValueError(f"{names.v} has head size {v_dim}: pass heads of 1 to {MAX_VALUE_DIM} elements")
    least, most = (1, MAX_KEY_DIM) if t.qv is None else (0, MAX_KEY_DIM - v_dim)
    if dim < least or dim > most:
        raise ValueError(f"{names.k} has head size {dim}: pass heads of {least} to {most} elements")
    if cached:
        validate.unit_stride(names.k, k)
        validate.unit_stride(names.v, v)


def _check_requests(call: Call) -> None:
    t, names = call.tensors, call.options.names
    if t.cu_seqlens_q is not None:
        validate.tensor("cu_seqlens_q", t.cu_seqlens_q, INDEX_DTYPES, ("batch + 1",))
        if t.cu_seqlens_q.shape[0] == 0:
            validate.shape("cu_seqlens_q", t.cu_seqlens_q, (1,), "one entry more than there are requests")
    requests = request_count(t)
    for name, value in (("cu_seqlens_k", t.cu_seqlens_k), ("cu_seqlens_k_new", t.cu_seqlens_k_new)):
        _check_indices(name, value, (requests + 1,), "one entry more than there are requests")
    for name, value in (
        (names.lengths, t.lengths),
        ("seqused_q", t.seqused_q),
        ("cache_batch_idx", t.cache_batch_idx),
        ("cache_leftpad", t.cache_leftpad),
        ("rotary_seqlens", t.rotary_seqlens),
        ("cp_tot_seqused_k", t.cp_tot_seqused_k),
    ):
        _check_indices(name, value, (requests,), "one entry for each request")
    if t.dynamic_causal is not None:
        validate.tensor("dynamic_causal", t.dynamic_causal, (torch.bool, *INDEX_DTYPES))
        validate.shape("dynamic_causal", t.dynamic_causal, (requests,), "one entry for each request")
    if t.table is not None:
        validate.tensor(names.table, t.table, INDEX_DTYPES, ("batch", "pages of a request"))
        if t.cache_batch_idx is None:
            validate.shape(names.table, t.table, (requests, t.table.shape[1]), "one row for each request")
    elif call.options.cached and t.cache_batch_idx is None and t.k.shape[0] < requests:
        rows = t.k.shape[0]
        raise ValueError(f"{names.k} has {rows} rows for {requests} requests: pass a row for each, or a block_table")
    elif not call.options.cached and t.cu_seqlens_k is None:
        validate.shape(names.k, t.k, (requests, *t.k.shape[1:]), "one row for each request of q")
    if t.gather_kv_indices is not None:
        rows_of_q = t.q.shape[:-2]
        validate.tensor("gather_kv_indices", t.gather_kv_indices, INDEX_DTYPES)
        wanted = (*rows_of_q, *(t.gather_kv_indices.shape[-1:] or (1,)))
        validate.shape("gather_kv_indices", t.gather_kv_indices, wanted, "a list for each token of q")
        _check_indices("gather_kv_valid_length", t.gather_kv_valid_length, rows_of_q, "one for each token of q")


def _check_indices(name: str, value: Tensor | None, shape: tuple[int, ...], meaning: str) -> None:
    if value is not None:
        validate.tensor(name, value, INDEX_DTYPES)
        validate.shape(name, value, shape, meaning)


def _check_scores(call: Call) -> None:
    t, requests = call.tensors, request_count(call.tensors)
    heads, device = t.q.shape[-2], t.q.device
    validate.per_head(call.options.names.sinks, t.sinks, heads, device)
    validate.per_head("alibi_slopes", t.alibi_slopes, heads, device, ("request", requests))
    for name, value in (("q_descale", t.q_descale), ("k_descale", t.k_descale), ("v_descale", t.v_descale)):
        if value is not None:
            validate.tensor(name, value, (torch.float32,))
            validate.shape(name, value, (requests, t.k.shape[-2]), "one value for each request and KV head")
    if t.rel_bias is not None:
        validate.tensor("rel_bias", t.rel_bias, FLOAT_DTYPES)
        wanted = (*t.q.shape[:-1], *(t.rel_bias.shape[-1:] or (1,)))
        validate.shape("rel_bias", t.rel_bias, wanted, "the terms by distance for each token and head of q")


def _check_combinations(call: Call) -> None:
    """No build serves what the second half refuses."""
    t, options = call.tensors, call.options
    _require("k", t.new_k, v=t.new_v, rotary_cos=t.rotary_cos)
    _require("cache_seqlens", call.sizes.cache_seqlens if t.lengths is None else t.lengths, k=t.new_k)
    _require("rotary_cos", t.rotary_cos, rotary_sin=t.rotary_sin)
    _require("rotary_sin", t.rotary_sin, rotary_cos=t.rotary_cos)
    _require("gather_kv_indices", t.gather_kv_indices, gather_kv_valid_length=t.gather_kv_valid_length)

    by_position = {"alibi_slopes": t.alibi_slopes, "rel_bias": t.rel_bias}
    if options.cp_world_size > 1:
        _require("cp_tot_seqused_k", t.cp_tot_seqused_k, cp_world_size=options.cp_world_size)
        others = {"k": t.new_k, "cache_leftpad": t.cache_leftpad, "gather_kv_indices": t.gather_kv_indices}
        _exclude(f"cp_world_size={options.cp_world_size}", **by_position, **others)
    if t.gather_kv_indices is not None:
        _exclude("gather_kv_indices", **by_position, softcap=options.softcap, **{options.names.table: t.table})


def _require(name: str, value: object, **dependents: object) -> None:
    for dependent, given in dependents.items():
        if value is None and given is not None:
            raise ValueError(f"{dependent} is given but {name} is None: pass both, or leave {dependent} out")


def _exclude(subject: str, **others: object) -> None:
    for name, given in others.items():
        if given is not None:
            raise ValueError(f"{name} is given with {subject}, which cannot serve it: pass only one of the two")


def _check_new_tokens(call: Call) -> None:
    t: Any = call.tensors
    axes = ("batch", "s_new") if t.cu_seqlens_k_new is None else ("tokens",)
    for name, new, cache in (("k", t.new_k, t.k), ("v", t.new_v, t.v)):
        validate.tensor(name, new, (cache.dtype,), (*axes, "kv_heads", "dim"))
        tokens = (request_count(t), t.new_k.shape[1]) if t.cu_seqlens_k_new is None else t.new_k.shape[:1]
        validate.shape(name, new, (*tokens, *cache.shape[2:]), f"to match q and {name}_cache")
    if t.rotary_cos is not None:
        for name, value in (("rotary_cos", t.rotary_cos), ("rotary_sin", t.rotary_sin)):
            validate.tensor(name, value, FLOAT_DTYPES + FP8_DTYPES, ("positions", "rotary_dim / 2"))
        validate.shape("rotary_sin", t.rotary_sin, t.rotary_cos.shape, "to match rotary_cos")
        (positions, pairs), dim = t.rotary_cos.shape, t.q.shape[-1]
        if positions == 0 or 2 * pairs > dim:
            raise ValueError(
                f"rotary_cos has shape {[positions, pairs]}: pass at least one row, and at most {dim // 2} columns "
                f"for heads of {dim}"
            )
