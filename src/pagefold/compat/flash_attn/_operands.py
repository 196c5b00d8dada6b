"""A call's queries, keys, scales and options of the scores, as a back end takes them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._contract.calls import NO_BIAS, ScoreBias, Scoring, quick
from pagefold._contract.formats import FORMATS, PER_TOKEN, PLAIN, name_of
from pagefold._contract.geometry import Pool
from pagefold._core.attention import for_kernels
from pagefold._core.validate import FP8_DTYPES, with_unit_stride
from pagefold.compat.flash_attn._call import Call, as_rows, token_count
from pagefold.compat.flash_attn._kept import ones, steps
from pagefold.compat.flash_attn._requests import Requests, owners


class Operands(NamedTuple):
    q: Tensor
    q_rope: Tensor | None
    pool: Pool
    table: Tensor | None  # in place of the requests'
    factors: Tensor | None = None  # [tokens, heads, 1], which the result, in the dtype of this `q`, still lacks


def is_plain(call: Call) -> bool:
    """Whether `operands_of` can do without the requests."""
    return call.tensors.qv is None and call.tensors.k.dtype not in FP8_DTYPES and not call.options.shared


def operands_of(call: Call, k: Tensor, v: Tensor, requests: Requests | None) -> Operands:
    """`k` and `v` are from `keys_of`. The requests' offsets and starts are read only for descales of their own."""
    t, table = call.tensors, None if requests is None else requests.table
    if is_plain(call):
        pool = quick(Pool, (k, v, None, None, PLAIN[k.dtype], False, None, None))
        return quick(Operands, (with_unit_stride(as_rows(t.q)), None, pool, table, None))
    assert requests is not None
    kv_heads = k.shape[-2]
    q, qv = with_unit_stride(as_rows(t.q)), None if t.qv is None else with_unit_stride(as_rows(t.qv))
    if qv is not None:  # a score is `q.k + qv.v`, so the keys are the values and then `k`
        k, table = _joined(k, v, table)
        v = k[..., : v.shape[-1]]
    latent = kv_heads == 1 and (qv is not None or call.options.shared)
    pool, factors = Pool(k, v, None, None, PLAIN[k.dtype], latent), None
    if k.dtype in FP8_DTYPES:
        descales = [each for each in (t.q_descale, t.k_descale, t.v_descale) if each is not None]
        one = ones(kv_heads, k.device)
        pool = pool._replace(k_scale=one, v_scale=one)
        # The ways below round differently, so with invariance the size of the batch must not choose among them.
        is_common = _is_one_number if call.options.invariant else _has_one_row
        if descales and qv is None and all(map(is_common, descales)):
            of_keys = _product(*(None if each is None else each[0] for each in (t.q_descale, t.k_descale)))
            of_values = one if t.v_descale is None else t.v_descale[0]
            pool = pool._replace(k_scale=one if of_keys is None else of_keys, v_scale=of_values, latent=False)
        elif descales:
            owner, of_keys = owners(requests.offsets, len(q)), _product(t.q_descale, t.k_descale)
            factors = _by_row(t.v_descale, q, owner)
            if t.q.dtype in FP8_DTYPES and qv is None and requests.starts is not None and t.gather_kv_indices is None:
                # float16 holds the queries' codes, and a mean of the values' to more bits than the result has.
                q, pool = q.half(), _with_key_scales(pool, of_keys, requests.starts)
            else:  # requests may share a key, so the descales go into the queries, which only float32 keeps exact
                qv = None if qv is None else qv * _by_row(_product(t.q_descale, t.v_descale), q, owner)
                q = q * _by_row(of_keys, q, owner)
    if qv is not None and latent:
        return Operands(qv, q, pool, table, factors)
    return Operands(q if qv is None else _side_by_side(qv, q), None, pool, table, factors)


def scoring_of(call: Call, key_dim: int, requests: Any) -> tuple[Scoring, ScoreBias]:
    """The requests are read only for slopes of their own."""
    t, options = call.tensors, call.options
    slopes, scale = t.alibi_slopes, key_dim**-0.5 if options.softmax_scale is None else options.softmax_scale
    if slopes is not None and slopes.ndim == 2:
        slopes = slopes[0] if _has_one_row(slopes) else slopes[owners(requests.offsets, token_count(t.q))]
    scoring = quick(Scoring, (scale, options.softcap, t.sinks, slopes))
    if t.sinks is None and slopes is None and t.rel_bias is None:
        return scoring, NO_BIAS
    return for_kernels(scoring, NO_BIAS if t.rel_bias is None else ScoreBias(t.rel_bias.flatten(0, -3), True))


def _has_one_row(by_request: Tensor) -> bool:
    """Only the strides can show without a sync that all rows are equal."""
    return by_request.shape[0] == 1 or by_request.stride(0) == 0


def _is_one_number(by_request: Tensor) -> bool:
    return by_request.stride() == (0, 0)


def _product(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a * b


def _with_key_scales(pool: Pool, descale: Tensor | None, starts: Tensor) -> Pool:
    """Each ragged key has one request, and takes its descale."""
    if descale is None:
        return pool
    format = FORMATS[name_of(PER_TOKEN[pool.k.dtype], pool.format.v)]
    scales = descale[owners(starts, len(pool.k))][..., None]
    return pool._replace(k_scale=None, k_token_scales=scales, format=format, latent=False)


def _by_row(descale: Tensor | None, q: Tensor, owner: Tensor) -> Tensor:
    """`[tokens, heads, 1]`."""
    if descale is None:
        return ones(1, q.device).expand(*q.shape[:2], 1)
    return descale[owner][:, :, None, None].expand(-1, -1, q.shape[1] // descale.shape[1], 1).flatten(1, 2)


def _joined(k: Tensor, v: Tensor, table: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Each value and then its key: in place if they lie so. Else a copy, of the table's pages if those are fewer."""
    width, same_storage = v.shape[-1], k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    axes = zip(k.shape[:-1], k.stride(), v.stride(), strict=False)
    alike = all(size == 1 or of_k == of_v for size, of_k, of_v in axes)
    if not k.shape[-1] or (same_storage and alike and k.storage_offset() == v.storage_offset() + width):
        return v.as_strided((*v.shape[:-1], width + k.shape[-1]), (*v.stride()[:-1], 1)), table
    sides = [side.view(torch.uint8) if side.dtype in FP8_DTYPES else side for side in (v, k)]
    if table is not None and table.numel() < len(k):
        pages = table.clamp(0, len(k) - 1)
        sides = [side[pages.flatten()] for side in sides]
        table = torch.where(pages == table, steps(table.numel(), 1, table.device).view(table.shape), -1)
    return _side_by_side(*sides).view(k.dtype), table


def _side_by_side(a: Tensor, b: Tensor) -> Tensor:
    """`out` keeps autocast away."""
    return torch.cat((a, b), -1, out=a.new_empty((*a.shape[:-1], a.shape[-1] + b.shape[-1])))
