"""Repeating a builder's call without checking its arguments again.

Engines call a builder on the same buffers for every layer or step, and the checks take longer than the kernel. All
that the host does follows from the tensors' layouts and addresses, the other arguments and the environment.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec

from torch import Tensor

from pagefold import _eager
from pagefold._backends import index_dispatch
from pagefold._backends.allocate import allocator
from pagefold._memo import UNREADABLE, Memo
from pagefold.indices._arguments import Ran

_Arguments = ParamSpec("_Arguments")
_Repeat = Callable[[], Sequence[Tensor]]  # runs the same calls again, and returns new results

_PLACEMENTS = 64  # of a call's results that are remembered. Allocators come back to the same few


def remembered(call: str) -> Callable[[Callable[_Arguments, Ran]], Callable[_Arguments, Sequence[Tensor]]]:
    """For a function that ends in `Arguments.run`, and that users know as `call`. It returns its new tensors."""

    def decorate(function: Callable[_Arguments, Ran]) -> Callable[_Arguments, Sequence[Tensor]]:
        # By a signature's hash. Most calls that are new never come again, so of a first one only that is kept.
        memo: Memo[tuple[object, _Repeat] | tuple[()]] = Memo()

        @functools.wraps(function)
        def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Sequence[Tensor]:
            try:
                facts = _facts(args, index_dispatch.environment())
                if kwargs:
                    facts += kwargs
                    _facts(kwargs.values(), facts)
                key = hash(tuple(facts))
            except UNREADABLE:
                key = None
            known = memo.get(key)
            if known and known[0] == facts:
                _eager.refuse_tracers(call, {})
                return known[1]()
            ran = function(*args, **kwargs)
            repeats = known is not None and index_dispatch.never_checks_on_host(ran.device)
            memo.remember(key, (facts, _repeater(ran)) if repeats else ())
            return [*ran.results.values()]

        return run

    return decorate


def _facts(values: Iterable[Any], facts: list[object]) -> list[object]:
    """Appends what tells one call from another. True and 1.0 equal 1, but checks refuse them, so types count too."""
    for value in values:
        kind = type(value)
        if kind is Tensor:
            strides = value.is_contiguous() or value.stride()  # a flag is quicker to get, to hash and to compare
            facts += value.data_ptr(), value.shape, strides, value.dtype, value.get_device()
        elif kind is int or value is None:
            facts.append(value)
        elif kind is tuple:
            facts += kind, len(value)
            _facts(value, facts)
        elif kind is bool:
            facts += kind, value
        else:
            raise TypeError(f"a {kind.__name__} may change, or run code of its own")
    return facts


def _repeater(ran: Ran) -> _Repeat:
    """It holds no tensor. Results are made anew each time, and launches are bound for each place where they land."""
    results, calls, launches, device, operands = ran
    names = [name for name, *_ in operands]
    labels, layouts = [*results], [(result.shape, result.dtype) for result in results.values()]
    placements = {tuple(map(Tensor.data_ptr, results.values())): launches}
    allocators: list[Callable[[], Tensor]] = []

    def repeat() -> Sequence[Tensor]:
        if not labels:
            for launch in launches:
                launch()
            return ()
        if not allocators:  # only now, since many calls are never repeated
            allocators[:] = [allocator(tuple(shape), dtype, device) for shape, dtype in layouts]
        new = [allocate() for allocate in allocators]
        addresses = tuple(map(Tensor.data_ptr, new))
        if (bound := placements.get(addresses)) is None:
            if len(placements) >= _PLACEMENTS:
                placements.clear()
            moves = dict(zip(labels, addresses, strict=True))
            bound = [index_dispatch.bind(index_dispatch.relocated(call, moves), device, names) for call in calls]
            placements[addresses] = bound
        for launch in bound:
            launch()
        return new

    return repeat
