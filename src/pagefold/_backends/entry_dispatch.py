"""Chooses the back end whose kernels score and compress entries."""

import functools
import importlib
from typing import cast

import torch

from pagefold._backends import dispatch
from pagefold._backends.entry_interface import EntryKernels


def kernels_for(device: torch.device) -> EntryKernels:
    return _load(dispatch.general_backend(device))


@functools.cache
def _load(name: str) -> EntryKernels:
    return cast(EntryKernels, importlib.import_module(f"pagefold._backends.{name}.entries"))
