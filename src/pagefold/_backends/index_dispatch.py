"""Chooses the back end of an index builder, and has index values checked before it runs."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from pagefold._backends import dispatch, settings
from pagefold._backends.cpu import indices as cpu_indices
from pagefold._backends.index_interface import Call, IndexBuilder, Launch, Operand, Site, WindowSlots
from pagefold._backends.interface import Step

_HOST = torch.device("cpu")


def site_of(device: torch.device, operands: Sequence[Operand]) -> Site:
    return device, tuple([operand[0] for operand in operands])


def run(calls: Sequence[Call], device: torch.device, operands: Sequence[Operand]) -> list[Launch]:
    """In order, since a call may read what the last one wrote. Returns their launches."""
    name, site, launches = dispatch.general_backend(device), site_of(device, operands), []
    builder, checks = _load(name), dispatch.screen(name, device)
    for call in calls:
        if checks:
            _run_on_host_copies(call, operands)
        launches.append(launch := builder.bind(call, site))
        launch()
    return launches


def variable_of_repeats(device: torch.device) -> bytes | None:
    """Launches may stand in for `run` while this variable stays as it is. None if it checks values on host copies."""
    if dispatch.general_backend(device) == "cpu":
        return b"PAGEFOLD_BACKEND"
    return None if device == _HOST or settings.enabled("PAGEFOLD_CHECK") else b"PAGEFOLD_CHECK"  # a GPU has one builder


def reports_faults(device: torch.device) -> bool:
    """If so, what is pending must be raised before a launch, as `run` does."""
    return dispatch.general_backend(device) != "cpu"


def bind(call: Call, site: Site) -> Launch:
    return _load(dispatch.general_backend(site[0])).bind(call, site)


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


def _run_on_host_copies(call: Call, operands: Sequence[Operand]) -> None:
    copies = [_host_copy(operand) for operand in operands]
    call = relocated(call, {label: copy.data_ptr() for label, copy in enumerate(copies)})
    if isinstance(call, WindowSlots):
        parts: list[Any] = [part.cpu() if isinstance(part, Tensor) else part for part in call.step]
        call = call._replace(step=Step(*parts))
    cpu_indices.bind(call, site_of(_HOST, operands))()


def _host_copy(operand: Operand) -> Tensor:
    """All the memory from a tensor's first element to its last, so that its strides stay true."""
    _, tensor, begin, end = operand
    return tensor.as_strided(((end - begin) // tensor.itemsize,), (1,)).to(_HOST, copy=True)
