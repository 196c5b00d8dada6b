"""Repeating a builder's call without checking its arguments again.

Engines call a builder on the same buffers for every layer or step, and the checks take longer than the kernel. All
that the host does follows from the tensors' layouts and addresses, the other arguments and the environment.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, ParamSpec

from torch import Tensor

from pagefold._backends import dispatch, faults
from pagefold._backends.choice import general_backend
from pagefold._contract.index_calls import relocated, site_of
from pagefold._contract.settings import raw_value
from pagefold._core.memo import UNREADABLE, Memo
from pagefold._torch import tracing
from pagefold._torch.allocate import allocator
from pagefold._torch.gate import guard_of, mark_written
from pagefold._torch.private import dispatch_modes
from pagefold._torch.tracing import refuse_transforms
from pagefold.indices._arguments import Ran

_Arguments = ParamSpec("_Arguments")
_Pick = Callable[[Sequence[Any]], Sequence[Any]]
_Repeat = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # given the call's tensors, runs it and returns new results
# A variable and the value that it must keep, whether tensors have the layouts that were checked, and the repeat.
_Known = tuple[bytes, bytes | None, Callable[..., bool], _Repeat]

_PLACEMENTS = 64  # of a call's results that are remembered. Allocators come back to the same few
_PLAIN = {Tensor, int, bool, type(None)}


def remembered(call: str) -> Callable[[Callable[_Arguments, Ran]], Callable[_Arguments, Sequence[Tensor]]]:
    """For a function that ends in `Arguments.run`, and that users know as `call`. It returns its new tensors.

    Its outputs are all new, or all the caller's.
    """

    def decorate(function: Callable[_Arguments, Ran]) -> Callable[_Arguments, Sequence[Tensor]]:
        # By a call's memory and numbers, the last that had them; and by those and its shapes, each. Most calls that are
        # new never come again, so of a first one only its coming is noted. They would crowd out `checked_calls`.
        memo: Memo[_Known | tuple[()]] = Memo()

        @functools.wraps(function)
        def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Sequence[Tensor]:
            values = (*args, *kwargs.values()) if kwargs else args
            try:
                pick_tensors, pick_others = _sorters[tuple(map(type, values))]
                tensors = pick_tensors(values)
                memory: list[Any] = [pick_tensors, *pick_others(values), *kwargs]  # the picker stands for the types
                for tensor in tensors:  # the gate went by a storage's size, which may change at one address
                    storage = tensor.untyped_storage()
                    memory += storage.data_ptr(), storage.nbytes(), tensor.storage_offset(), tensor.is_nested
            except UNREADABLE:
                tensors = ()
            if not tensors:
                return [*function(*args, **kwargs).results.values()]
            known = memo.get(key := tuple(memory))
            if not (known and raw_value(known[0]) == known[1] and known[2](*tensors)):
                nested = any(tensor.is_nested for tensor in tensors)  # which has no shape, and is refused
                known = memo.get(shaped := None if nested else (key, *map(Tensor.size, tensors)))
                if not (known and raw_value(known[0]) == known[1] and known[2](*tensors)):
                    ran = function(*args, **kwargs)
                    variable = known is not None and dispatch.variable_of_repeats(ran.device)
                    repeat = variable and (variable, raw_value(variable), _guard(tensors), _repeater(ran, tensors))
                    memo.remember(shaped, repeat or ())
                    return [*ran.results.values()]
                memo.remember(key, known)
            refuse_transforms()
            if dispatch_modes():
                tracing.refuse_tracers(call, {})
            return known[3](tensors)

        return run

    return decorate


class _Sorters(dict[tuple[type, ...], tuple[_Pick, _Pick]]):
    """By the types of a call's values, what picks its tensors and the rest. Types count, since True equals 1."""

    def __missing__(self, kinds: tuple[type, ...]) -> tuple[_Pick, _Pick]:
        if not _PLAIN.issuperset(kinds):
            raise TypeError("a value may change, or run code of its own")
        pickers = _picker([kind is Tensor for kind in kinds]), _picker([kind is not Tensor for kind in kinds])
        return self.setdefault(kinds, pickers)


_sorters = _Sorters()


def _picker(wanted: Sequence[bool]) -> _Pick:
    """Takes a tuple from a tuple."""
    places = [place for place, flag in enumerate(wanted) if flag]
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """`guard_of`, which takes each tensor once, for a call that may pass one several times."""
    identities = [*map(id, tensors)]
    if len(set(identities)) == len(tensors):
        return guard_of(*tensors)
    firsts = [identities.index(identity) for identity in identities]
    again = [place for place, first in enumerate(firsts) if first < place]
    distinct = _picker([place not in again for place in range(len(tensors))])
    guard = guard_of(*distinct(tensors))

    def check(*given: Tensor) -> bool:
        for place in again:
            if given[place] is not given[firsts[place]]:
                return False
        return guard(*distinct(given))

    return check


def _repeater(ran: Ran, given: Sequence[Tensor]) -> _Repeat:
    """It holds no tensor. Results are made anew each time, and launches are bound for each place where they land."""
    results, calls, launches, device, operands, written = ran
    site, screens = site_of(device, operands), general_backend(device) != "cpu"
    labels, layouts = [*results], [(result.shape, result.dtype) for result in results.values()]
    placements = {tuple(map(Tensor.data_ptr, results.values())): launches}
    allocators: list[Callable[[], Tensor]] = []
    # What was written may be a view of an argument. Nothing else begins where it does.
    outputs = {tensor.data_ptr() for tensor in written if tensor.numel()}
    pick_written = _picker([tensor.data_ptr() in outputs for tensor in given])

    def repeat(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if screens:
            faults.raise_pending()
        if not labels:
            mark_written(pick_written(tensors))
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
            bound = [dispatch.bind_builder(relocated(call, moves), site) for call in calls]
            placements[addresses] = bound
        for launch in bound:
            launch()
        return new

    return repeat
