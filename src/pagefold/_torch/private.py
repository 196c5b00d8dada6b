"""The private names of torch that code outside this package needs, each because the public one is slower or absent."""

from typing import Any, TypeVar

import torch

_C: Any = torch._C
_Function = TypeVar("_Function")

extension_file: str = _C.__file__
has_storage = _C._has_storage
dispatch_modes = _C._len_torch_dispatch_stack  # how many are active
is_any_autocast_enabled = _C._is_any_autocast_enabled
sdpa_choice = torch._fused_sdp_choice
# A build without CUDA lacks these.
cuda_device: Any = getattr(_C, "_cuda_getDevice", None)
cuda_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # of a device, as an address
cuda_is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def graph_break(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


def constant_in_graphs(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
