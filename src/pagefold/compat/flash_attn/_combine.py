"""`flash_attn_combine`, which is the core's merge of any number of parts into any dtype."""

import torch
from torch import Tensor

from pagefold._contract.calls import MergeCall
from pagefold._core import validate
from pagefold._core.merge import run_merge
from pagefold._core.validate import FLOAT_DTYPES


def combine(parts: Tensor, lses: Tensor, out: Tensor | None, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    validate.tensor("out_partial", parts, FLOAT_DTYPES)
    if parts.ndim not in (4, 5) or parts.shape[0] == 0:
        raise ValueError(
            f"out_partial has shape {list(parts.shape)}: pass [splits, batch, s, heads, dim] or "
            "[splits, tokens, heads, dim], with at least one split"
        )
    validate.tensor("lse_partial", lses, (torch.float32,))
    validate.shape("lse_partial", lses, parts.shape[:-1], "to match out_partial")
    validate.on_device("lse_partial", lses, parts.device, "out_partial")
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype={dtype!r}: pass one of {', '.join(map(str, FLOAT_DTYPES))}, or None")
    if out is not None:
        validate.tensor("out", out, FLOAT_DTYPES if dtype is None else (dtype,))
        validate.shape("out", out, parts.shape[1:], "like one split of out_partial")
        validate.on_device("out", out, parts.device, "out_partial")
        dtype = out.dtype
    validate.no_gradient(out_partial=parts, lse_partial=lses, out=out)

    dtype = dtype or parts.dtype
    if parts.ndim == 5 and parts.stride(2) < parts.stride(3):  # upstream's layout: copy the result, and not each part
        result, lse = (each.transpose(1, 2) for each in _merged(parts.transpose(2, 3), lses.mT, None, dtype))
        return result.contiguous() if out is None else out.copy_(result), lse
    return _merged(parts, lses, out, dtype)


def _merged(parts: Tensor, lses: Tensor, out: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    direct = out is not None and out.is_contiguous()
    result = out if out is not None and direct else parts.new_empty(parts.shape[1:], dtype=dtype)
    lse = lses.new_empty(lses.shape[1:])
    rows = (parts if parts.dtype == dtype else parts.float()).flatten(1, -3)
    merged = result.flatten(0, -3), lse.flatten(0, -2)
    run_merge(MergeCall(list(rows.unbind()), list(lses.flatten(1, -2).unbind()), None, *merged))
    return result if out is None or direct else out.copy_(result), lse
