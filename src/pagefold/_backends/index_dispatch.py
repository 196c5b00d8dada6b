"""Chooses the back end of an index builder, and has index values checked before it runs."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from pagefold._backends import dispatch, settings
from pagefold._backends.cpu import indices as cpu_indices
from pagefold._backends.index_interface import Call, IndexBuilder, Launch, Operand, WindowSlots
from pagefold._backends.interface import Step

_HOST = torch.device("cpu")


def environment() -> list[object]:
    """Changes whenever a call would go elsewhere, or be checked otherwise."""
    return [dispatch.forced_choice(), settings.raw_value(b"PAGEFOLD_CHECK")]


def run(calls: Sequence[Call], device: torch.device, operands: Sequence[Operand]) -> list[Launch]:
    """In order, since a call may read what the last one wrote. Returns their launches."""
    name, names, launches = dispatch.general_backend(device), [operand[0] for operand in operands], []
    builder, checks = _load(name), dispatch.screen(name, device)
    for call in calls:
        if checks:
            _run_on_host_copies(call, operands, names)
        launches.append(launch := builder.bind(call, device, names))
        launch()
    return launches


def never_checks_on_host(device: torch.device) -> bool:
    """If so, a launch is all that `run` does in this `environment`, whether or not a graph is being captured."""
    return dispatch.general_backend(device) == "cpu" or not (device == _HOST or settings.enabled("PAGEFOLD_CHECK"))


def bind(call: Call, device: torch.device, names: Sequence[str]) -> Launch:
    return _load(dispatch.general_backend(device)).bind(call, device, names)


def relocated(call: Call, addresses: Mapping[int, int]) -> Call:
    """The call with other addresses for some operands, by their places."""
    fields: list[Any] = [*call]
    for index, field in enumerate(fields):
        if type(field) is tuple and field[1] and field[4] in addresses:
            fields[index] = (addresses[field[4]], *field[1:])
    return type(call)(*fields)


@functools.cache
def _load(name: str) -> IndexBuilder:
    return cast(IndexBuilder, importlib.import_module(f"pagefold._backends.{name}.indices"))


def _run_on_host_copies(call: Call, operands: Sequence[Operand], names: Sequence[str]) -> None:
    copies = [_host_copy(operand) for operand in operands]
    call = relocated(call, {label: copy.data_ptr() for label, copy in enumerate(copies)})
    if isinstance(call, WindowSlots):
        parts: list[Any] = [part.cpu() if isinstance(part, Tensor) else part for part in call.step]
        call = call._replace(step=Step(*parts))
    cpu_indices.bind(call, _HOST, names)()


def _host_copy(operand: Operand) -> Tensor:
    """All the memory from a tensor's first element to its last, so that its strides stay true."""
    _, tensor, begin, end = operand
    return tensor.as_strided(((end - begin) // tensor.itemsize,), (1,)).to(_HOST, copy=True)
