"""Argument checks that the host can make. Every message names the argument, its value and the remedy."""

import numbers
import operator
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pagefold._contract.formats import BY_DTYPE, KvFormat
from pagefold._torch.gate import admit, has_address
from pagefold._torch.graph_inputs import note_read

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8_DTYPES = tuple(dtype for dtype, coding in BY_DTYPE.items() if coding.is_quantised)
INDEX_DTYPES = (torch.int32, torch.int64)

_INTEGERS = (numbers.Integral, torch.SymInt)  # torch.export hands over the second as it is
_FLOAT32_MAX = torch.finfo(torch.float32).max
_FLOAT32_TINY = torch.finfo(torch.float32).tiny


def dtypes_beside(format: KvFormat) -> tuple[torch.dtype, ...]:
    """Of `q` and of new tokens: that of a side that is not quantised, or any."""
    _, k, v = format
    return (k.dtype,) if not k.is_quantised else (v.dtype,) if not v.is_quantised else FLOAT_DTYPES


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}: pass a pagefold.{kind.__name__}")


def tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...], axes: tuple[str, ...] | None = None) -> None:
    """`layout`, for a tensor whose elements are read or written."""
    layout(name, value, dtypes, axes)
    memory(name, value)


def memory(name: str, value: Tensor) -> None:
    if is_dynamo_compiling():
        note_read(value)
    elif has_address(value):  # an operator admits the others when it runs
        admit(name, value)


def layout(name: str, value: object, dtypes: tuple[torch.dtype, ...], axes: tuple[str, ...] | None = None) -> None:
    """`value` is a dense tensor of one of `dtypes`, with one dimension for each of `axes`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}: pass a torch.Tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}: {dtype_remedy(name, value.dtype, dtypes)}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is {'nested' if value.is_nested else value.layout}: pass a dense tensor")
    if axes is not None and value.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(value.shape)}: pass [{', '.join(axes)}]")


def dtype_remedy(name: str, given: torch.dtype, dtypes: tuple[torch.dtype, ...]) -> str:
    """Never a bare conversion, which would spoil codes, drop their scale, or leave a write in a copy."""
    wanted, codes = " or ".join(map(str, dtypes)), [dtype for dtype in dtypes if dtype in FP8_DTYPES]
    if name == "out":
        return f"allocate it as {wanted}"
    if dtypes == (torch.uint8,):
        return f"pass {name}.view(torch.uint8) if it holds a packed format's bytes, and plain values to Cache.latent"
    if codes and given in (torch.uint8, torch.int8):
        views = " or ".join(f"{name}.view({dtype})" for dtype in codes)
        packed = "" if name == "q" or name.endswith("_scales") else ". A packed format's bytes go to Cache.packed"
        return f"if it holds FP8 codes, pass {views}, which keeps the bytes as they are{packed}"
    if given.itemsize == 1 and given != torch.bool and dtypes and all(dtype in FLOAT_DTYPES for dtype in dtypes):
        return f"pass its values, each code times its scale, as {wanted}"
    return f"pass a tensor of {wanted}"


def broadcasts(size: int, to: int) -> bool:
    return size == 1 or size == to  # Dynamo finds no number `in` a tuple of symbolic sizes


def shape(name: str, value: Tensor, expected: tuple[int, ...], meaning: str) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} has shape {list(value.shape)}: pass {list(expected)}, {meaning}")


def on_device(name: str, value: Tensor, device: torch.device, owner: str) -> None:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device} but {owner} is on {device}: move them to one device")


def no_gradient(**tensors: Tensor | None) -> None:
    if torch.is_grad_enabled():
        for name, value in tensors.items():
            if value is not None and value.requires_grad:
                raise ValueError(
                    f"{name} has requires_grad=True, but pagefold computes no gradients: "
                    "call it under torch.no_grad() or torch.inference_mode(), or detach the tensor"
                )


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r}: pass True or False")


def integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    # A tensor is refused because reading it would synchronise with its device.
    if type(value) is not int and (isinstance(value, (bool, Tensor)) or not isinstance(value, _INTEGERS)):
        raise TypeError(f"{name}={value!r}: pass an int")
    if value < minimum:
        raise ValueError(f"{name}={value}: pass at least {minimum}")
    number = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if maximum is not None and number > maximum:
        raise ValueError(f"{name}={value}: pass at most {maximum}")
    return cast(int, number)


def limit(name: str, value: Any, minimum: int) -> int | None:
    try:
        return None if value is None else integer(name, value, minimum)
    except (TypeError, ValueError) as error:  # other libraries write -1, 0 or infinity for no limit
        raise type(error)(f"{error}, or None for no limit") from None


def real(name: str, value: Any, *, positive: bool = False) -> float:
    """A number that float32, in which kernels use it, can hold."""
    if type(value) is not float and (isinstance(value, bool) or not issubclass(type(value), numbers.Real)):
        raise TypeError(f"{name}={value!r}: pass a float")
    if value > _FLOAT32_MAX or not value >= (_FLOAT32_TINY if positive else -_FLOAT32_MAX):
        wanted = "finite, positive float32 number, or None for none" if positive else "finite float32 number"
        raise ValueError(f"{name}={value}: pass a {wanted}")
    return float(value)


def per_head(
    name: str, value: Tensor | None, heads: int, device: torch.device, rows: tuple[str, int] | None = None
) -> Tensor | None:
    """One number for each query head. With `rows`, which is what they stand for and how many, it may have such rows."""
    if value is not None:
        tensor(name, value, (*FLOAT_DTYPES, torch.float64))
        if rows is not None and value.ndim == 2:
            shape(name, value, (rows[1], heads), f"one value for each {rows[0]} and query head, or just [{heads}]")
        else:
            shape(name, value, (heads,), "one value for each query head")
        on_device(name, value, device, "the input")
    return value


def as_float32(name: str, value: Tensor | None) -> Tensor | None:
    """An optional weight of a real call, as kernels read it."""
    if value is None:
        return None
    admit(name, value)
    return value if value.dtype is torch.float32 and value.is_contiguous() else value.float().contiguous()


def unit_stride(name: str, value: Tensor) -> None:
    if value.stride(-1) != 1 and value.shape[-1] > 1 and value.numel():
        raise ValueError(f"{name} has strides {value.stride()}: the last must be 1, so lay it out with dim innermost")


def output(out: Tensor, expected: tuple[int, ...], like: Tensor, owner: str) -> None:
    """`out` can take a result of shape `expected` with the dtype and device of `like`."""
    tensor("out", out, (like.dtype,))
    shape("out", out, expected, "which is [tokens, heads, v_dim]")
    on_device("out", out, like.device, owner)
    unit_stride("out", out)


def with_unit_stride(value: Tensor) -> Tensor:
    """An input as kernels read it. Inputs are small beside the cache, so an unusual one is copied."""
    return value if value.stride(-1) == 1 else value.contiguous()
