"""Chooses the back end of the index builders."""

import torch

from pagefold._backends.cpu import indices as cpu_indices
from pagefold._backends.index_interface import IndexBuilder


def index_builder(owner: str, device: torch.device) -> IndexBuilder:
    """The index builders for the device of the argument `owner`. Only the CPU back end has any."""
    if device.type != "cpu":
        raise ValueError(
            f"{owner} is on {device}, but index builders run only on the CPU: pass CPU tensors, and copy the result"
        )
    return cpu_indices
