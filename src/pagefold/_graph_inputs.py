"""Inputs of a compiled function that overlap in memory, in a storage that an operator writes.

torch.compile replaces such inputs by views of their common base, at the offsets of the first call. Neither its guards
nor its caches look at those offsets, so a later call would read and write another's memory.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors  # type: ignore[attr-defined]


def refuse_overlap(schema: torch.FunctionSchema, arguments: Sequence[Any]) -> None:
    """For an operator's fake arguments. The verdict waits for the end of the trace, when all inputs are known."""
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    tracer = dynamo and getattr(dynamo.tls, "current_tx", None)
    if not tracer:
        return
    for parameter, argument in zip(schema.arguments, arguments, strict=True):
        if isinstance(argument, Tensor) and parameter.alias_info is not None and parameter.alias_info.is_write:
            tracer.output.add_graph_finalizer(functools.partial(_check, schema.name, argument))


def _check(operator: str, written: Any, graph: torch.fx.GraphModule) -> None:
    storage, names, views = written.untyped_storage(), [], []
    for node in graph.graph.find_nodes(op="placeholder"):
        value = node.meta.get("example_value")
        if isinstance(value, Tensor) and not value.is_sparse and value.untyped_storage()._cdata == storage._cdata:
            name = node.meta["grapharg"].source.name
            # torch 2.11 keeps a Cache's own view as an input when only its shape was read.
            if "._pool." not in name or any(user.target != "size" for user in node.users):
                names.append(name)
                views.append(value)
    if len(views) < 2:
        return
    with written.fake_mode.shape_env.suppress_guards():
        whole = all(view.numel() * view.itemsize == storage.nbytes() for view in views)
        overlapping = [names[index] for index in sorted(compute_overlapping_tensors(views, symbolic=True))]
    # A Cache's memory is its whole storage, so a view of that size has no offset to lose. Comparing sets a guard.
    if whole and any("._placements[" in name for name in names) and all(v.numel() == views[0].numel() for v in views):
        return
    if overlapping:
        raise ValueError(
            f"{operator} writes the memory of {' and '.join(overlapping)}, which overlap or interleave, and "
            "torch.compile loses track of such inputs: pass the tensor that holds them and cut it inside the compiled "
            "function, or pass a Cache and read its k and v"
        )
