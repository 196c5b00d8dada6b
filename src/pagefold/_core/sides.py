"""The keys or the values of a dense cache: which coding the caller's tensors declare, and new tensors for one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._contract.formats import BY_DTYPE, BY_NAME, NVFP4, PER_TOKEN, Coding
from pagefold._contract.limits import MAX_KEY_DIM, MAX_VALUE_DIM
from pagefold._core import validate
from pagefold._core.validate import FLOAT_DTYPES, FP8_DTYPES

Scale = float | Tensor | None

_WIDEST = {"k": MAX_KEY_DIM, "v": MAX_VALUE_DIM}


class Side(NamedTuple):
    """The last two as a `Pool` holds them."""

    coding: Coding
    head_scale: Tensor | None
    token_scales: Tensor | None


def check_codes(name: str, codes: Tensor, scale: Scale, block_scales: Tensor | None) -> None:
    """The dtype of `k` or `v`, given its scales."""
    dtype = codes.dtype if isinstance(codes, Tensor) else None
    if block_scales is not None and dtype not in (None, torch.uint8):
        raise TypeError(
            f"{name} has dtype {dtype} beside {name}_block_scales: pass {name}.view(torch.uint8) if it holds pairs of "
            f"e2m1 codes, and otherwise {name}_block_scales=None"
        )
    if block_scales is not None or (dtype == torch.int8 and scale is not None):
        validate.layout(name, codes, (torch.uint8, torch.int8))
    elif dtype in (torch.uint8, torch.int8):
        raise TypeError(
            f"{name} has dtype {dtype}: {validate.dtype_remedy(name, dtype, FP8_DTYPES)}. int8 codes need a "
            f"{name}_scale for each token and head, and NVFP4 codes go to Cache.nvfp4 with their block scales"
        )
    else:
        validate.layout(name, codes, FLOAT_DTYPES + FP8_DTYPES)


def side_of(name: str, codes: Tensor, scale: Scale, block_scales: Tensor | None) -> Side:
    """For codes whose dtype and outer axes were checked."""
    scale_name = f"{name}_scale"
    per_token = codes.dtype == torch.int8 or (isinstance(scale, Tensor) and scale.ndim > 1 and codes.dtype in PER_TOKEN)
    coding = NVFP4 if block_scales is not None else (PER_TOKEN if per_token else BY_DTYPE)[codes.dtype]
    dim = coding.width(codes)
    check_width(name, f"{name} has head size {dim}", dim, coding)
    validate.unit_stride(name, codes)
    if coding.token_scales is None:
        return Side(coding, head_scale(scale_name, scale, codes, coding), None)
    places = tuple(codes.shape[:-1])
    if block_scales is not None:
        blocks_name, meaning = f"{name}_block_scales", f"one for each {coding.scale_group} elements of {name}"
        _check_token_scales(blocks_name, block_scales, coding, (*places, coding.groups(dim)), meaning, codes)
        validate.unit_stride(blocks_name, block_scales)
        return Side(coding, head_scale(scale_name, scale, codes, coding), block_scales)
    if not isinstance(scale, Tensor):
        raise TypeError(f"{scale_name}={scale!r} with int8 codes: pass a float32 tensor {list(places)}")
    meaning = "one for each token and head" + ("" if codes.dtype == torch.int8 else ", or a vector for the heads")
    _check_token_scales(scale_name, scale, coding, places, meaning, codes)
    return Side(coding, None, scale.unsqueeze(-1))


def check_width(side: str, subject: str, dim: int, coding: Coding) -> None:
    step, widest = coding.scale_group or 1, _WIDEST[side]
    if not step <= dim <= widest or dim % step:
        multiple = f" that are a multiple of {step}, or use another format than {coding}" if step > 1 else ""
        raise ValueError(f"{subject}: pass heads of {step} to {widest} elements{multiple}")


def _check_token_scales(
    name: str, scales: Tensor, coding: Any, shape: tuple[int, ...], meaning: str, codes: Tensor
) -> None:
    validate.layout(name, scales, (coding.token_scales,))
    validate.shape(name, scales, shape, meaning)
    validate.on_device(name, scales, codes.device, "k")


def head_scale(name: str, scale: Scale, codes: Tensor, coding: Coding) -> Tensor | None:
    """float32 `[kv_heads]`. A tensor stays a view, so that the caller's later writes to it are seen."""
    kv_heads = codes.shape[-2]
    if not coding.has_head_scale:
        if scale is not None:
            given = f"{name} is a tensor" if isinstance(scale, Tensor) else f"{name}={scale}"
            raise ValueError(f"{given} with a {codes.dtype} cache: only quantised caches have scales, so leave it out")
        return None
    if not isinstance(scale, Tensor):
        value = 1.0 if scale is None else validate.real(name, scale, positive=True)
        return torch.full((kv_heads,), value, dtype=torch.float32, device=codes.device)
    validate.tensor(name, scale, (torch.float32,))
    validate.on_device(name, scale, codes.device, "k")
    if scale.ndim > 1 or scale.numel() not in (1, kv_heads):
        raise ValueError(f"{name} has shape {list(scale.shape)}: pass one element, or [{kv_heads}] for one a KV head")
    return scale.expand(kv_heads)


def codings_of(format: Any, name: str = "format") -> list[Coding]:
    """Of K and V, for the `format` of `Cache.zeros`."""
    codings = []
    for each in format if isinstance(format, (tuple, list)) and len(format) == 2 else (format, format):
        known: Any = BY_NAME if isinstance(each, str) else BY_DTYPE if isinstance(each, torch.dtype) else {}
        if not known or each not in known:
            choices = ", ".join([repr(choice) for choice in (*BY_DTYPE, *BY_NAME)])
            raise ValueError(f"{name}={format!r}: pass one of {choices}, or a pair of them for K and V")
        codings.append(known[each])
    if codings[0] != codings[1] and not codings[0].is_quantised and not codings[1].is_quantised:
        raise ValueError(f"{name}={format!r}: q has the dtype of a side that is not quantised, so pass only one such")
    return codings


def zeros(places: list[int], dim: int, coding: Coding, device: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A side's codes, its scales for each token and head, and its block scales."""
    codes = torch.zeros((*places, dim * coding.bits // 8 // coding.dtype.itemsize), dtype=coding.dtype, device=device)
    if coding.token_scales is None:
        return codes, None, None
    # A GPU's tile reads one head of many tokens, so there those scales lie together. Hopper copies them by words.
    by_head = codes.is_cuda and len(places) == 3
    outer = [places[0], places[2], places[1]] if by_head else places
    groups = coding.groups(dim)
    padded = groups + -groups % 4 if codes.is_cuda and coding.scale_group else groups
    scales = torch.zeros((*outer, padded), dtype=coding.token_scales, device=device)[..., :groups]
    scales = scales.transpose(1, 2) if by_head else scales
    return (codes, None, scales) if coding.scale_group else (codes, scales[..., 0], None)
