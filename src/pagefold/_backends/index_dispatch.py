"""Chooses the back end of an index builder, and has index values checked before it runs."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._backends.cpu import indices as cpu_indices
from pagefold._backends.index_interface import Call, IndexBuilder, Operand
from pagefold._backends.interface import Step

_HOST = torch.device("cpu")


def run(call: Call, device: torch.device, operands: Sequence[Operand]) -> None:
    name = dispatch.general_backend(device)
    if name == "cpu":
        _run_on_host(call, operands)
        return
    if dispatch._needs_host_check(name, device):
        copies = [_host_copy(operand) for operand in operands]
        _run_on_host(type(call)(*[_moved(field, copies) for field in call]), operands)
    _load(name).run(call, device)


@functools.cache
def _load(name: str) -> IndexBuilder:
    return cast(IndexBuilder, importlib.import_module(f"pagefold._backends.{name}.indices"))


def _run_on_host(call: Call, operands: Sequence[Operand]) -> None:
    try:
        cpu_indices.run(call, _HOST)
    except ValueError as error:
        raise ValueError(str(error).format(*(name for name, *_ in operands))) from None


def _host_copy(operand: Operand) -> Tensor:
    """All the memory from a tensor's first element to its last, so that its strides stay true."""
    _, tensor, begin, end = operand
    return tensor.as_strided(((end - begin) // tensor.itemsize,), (1,)).to(_HOST, copy=True)


def _moved(field: Any, copies: Sequence[Tensor]) -> Any:
    if isinstance(field, Step):
        parts: list[Any] = [part.cpu() if isinstance(part, Tensor) else part for part in field]
        return Step(*parts)
    if isinstance(field, tuple) and field[1]:
        return (copies[field[4]].data_ptr(), *field[1:])
    return field
