"""Tells torch.compile's current trace which memory pagefold reads and writes, and which caches come from outside.

`input_review` imports the compiler, which is slow, so this imports it only once a trace is under way.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def note_writes(schema: torch.FunctionSchema, arguments: Sequence[Any]) -> None:
    """For an operator's fake arguments."""
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    tracer = dynamo and getattr(dynamo.tls, "current_tx", None)
    if not tracer:
        return
    from pagefold._torch.input_review import Review

    for parameter, argument in zip(schema.arguments, arguments, strict=True):
        if argument is not None and parameter.alias_info is not None and parameter.alias_info.is_write:
            for each in [argument] if isinstance(argument, Tensor) else argument:
                if isinstance(each, Tensor):
                    Review.of(tracer.output).add_write(schema.name, each)


def note_read(tensor: Tensor) -> None:
    """For code that is being traced. The graph may copy or convert the tensor before any operator can admit it."""
    from torch._dynamo.comptime import comptime

    comptime(_note_read)


def _note_read(context: Any) -> None:
    from pagefold._torch.input_review import Review

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    Review.of(tracer.output).add_read(context.get_local("tensor").as_fake())


def note_cache(cache: object) -> None:
    """For code that is being traced. It leaves nothing in the graph, and no guard on which cache this is."""
    from torch._dynamo.comptime import comptime

    comptime(_note_cache)


def _note_cache(context: Any) -> None:
    from pagefold._torch.input_review import Review

    cache = context.get_local("cache")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if cache.source is not None:  # one that the function makes is new at each call
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        Review.of(tracer.output).add_cache(cache.source, cache.value)
