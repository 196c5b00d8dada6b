"""Inputs of a compiled function that overlap in memory, of which an operator writes one.

torch.compile replaces such inputs by views of their common base, at the offsets of the first call. Neither its guards
nor its caches look at those offsets, so a later call would read and write another's memory.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors  # type: ignore[attr-defined]
from torch._guards import detect_fake_mode


def refuse_overlap(schema: torch.FunctionSchema, arguments: Sequence[Any]) -> None:
    """For an operator's fake arguments. It sees the inputs themselves, and not views that the graph makes of them."""
    shape_env = getattr(detect_fake_mode(arguments), "shape_env", None)
    if shape_env is None or not shape_env.tracked_fakes:
        return
    sources = {id(tracked.fake): tracked.source for tracked in shape_env.tracked_fakes}
    inputs = [
        (value, parameter.alias_info is not None and parameter.alias_info.is_write)
        for parameter, argument in zip(schema.arguments, arguments, strict=True)
        for value in (argument if isinstance(argument, (list, tuple)) else [argument])
        if isinstance(value, Tensor) and id(value) in sources
    ]
    for (written, writes), (other, _) in itertools.permutations(inputs, 2):
        if not writes or written is other or written.untyped_storage()._cdata != other.untyped_storage()._cdata:
            continue
        with shape_env.suppress_guards():
            overlapping = compute_overlapping_tensors([written, other], symbolic=True)
        if overlapping:
            raise ValueError(
                f"{schema.name} writes {sources[id(written)].name}, which overlaps or interleaves with "
                f"{sources[id(other)].name}, and torch.compile loses track of such inputs: pass the tensor that holds "
                "both and cut it inside the compiled function, or make the Cache outside"
            )
