"""The ordered list of back ends, in which each says why it declines."""

import functools
import importlib
import importlib.util
from collections.abc import Hashable
from typing import Any

import torch

from pagefold._backends import hopper
from pagefold._contract import settings
from pagefold._contract.geometry import Geometry
from pagefold._contract.schedule import Capacity, Hints, Vectors

NAMES = ("cpu", "hopper", "triton")  # in order of preference

# A back end, its variant and its buffers, and why the others declined.
Choice = tuple[str, tuple[int, ...], Vectors, dict[str, str]]


def declines_device(name: str, device: torch.device) -> str | None:
    if name == "cpu":
        return None if device.type == "cpu" else f"the tensors are on {device}, not on the CPU"
    if name == "hopper":
        return hopper.declines_device(device)
    # Triton's reasons stand here, since it is slow to import.
    if device.type != "cuda" and not (device.type == "cpu" and settings.enabled("TRITON_INTERPRET")):
        return f"the tensors are on {device}; it needs a GPU, or CPU tensors and TRITON_INTERPRET=1"
    return None if _installed("triton") else "the triton package is not installed"


def _declines_work(name: str, device: torch.device, geometry: Geometry | None) -> str | None:
    if name != "hopper":
        return None
    return "it only attends" if geometry is None else hopper.declines_step(geometry, device)


@functools.cache
def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@functools.cache
def module_of(backend: str, operation: str) -> Any:
    return importlib.import_module(f"pagefold._backends.{backend}.{operation}")


def _choose(device: torch.device, geometry: Geometry | None = None) -> tuple[str, dict[str, str]]:
    """The first back end that serves, and why each of the others is not used.

    A forced back end must serve the device. Work that it then declines goes on down the list. A call without a plan
    has no `geometry`.
    """
    settings.review()
    forced = settings.choice("PAGEFOLD_BACKEND", NAMES)
    if forced and (reason := declines_device(forced, device)):
        raise ValueError(f"PAGEFOLD_BACKEND={forced} cannot serve device {device} ({reason}): unset it")
    chosen, declined = None, {}
    for name in NAMES:
        if forced and NAMES.index(name) < NAMES.index(forced):
            declined[name] = f"PAGEFOLD_BACKEND={forced}"
        elif reason := declines_device(name, device) or _declines_work(name, device, geometry):
            declined[name] = reason
        elif chosen:
            declined[name] = f"{chosen} comes first"
        else:
            chosen = name
    if chosen is None:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
        raise ValueError(f"no back end serves device {device} ({reasons}): use the CPU, or a GPU with triton installed")
    return chosen, declined


def forced_choice() -> Hashable:
    """Stands for the variables that `_choose` reads."""
    forced = settings.raw_value(b"PAGEFOLD_BACKEND")
    return forced and (forced, settings.raw_value(b"TRITON_INTERPRET"))


def general_backend(device: torch.device) -> str:
    """The name of the back end for all work but attention."""
    return _remembered_choice(device, forced_choice())[0]


def prefers_hopper(device: torch.device) -> bool:
    """For sparse attention, which has no plan to choose its back end."""
    return settings.choice("PAGEFOLD_BACKEND", NAMES) != "triton" and not hopper.declines_device(device)


@functools.lru_cache(1024)
def _remembered_choice(
    device: torch.device, forced: Hashable, geometry: Geometry | None = None
) -> tuple[str, dict[str, str]]:
    return _choose(device, geometry)


def choose_kernels(geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device) -> Choice:
    name, declined = _remembered_choice(device, forced_choice(), geometry)
    variant, vectors = module_of(name, "plan").prepare(geometry, capacity, hints, device)
    return name, variant, vectors, declined
