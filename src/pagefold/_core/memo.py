"""Remembering what depends on layouts alone, so that a repeated call compares one signature and reads addresses.

A signature holds all that a call's checks read. Only calls that passed them are remembered, so a bad call meets the
checks themselves every time.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from operator import call
from typing import Any, Generic, TypeVar

from torch import Tensor

from pagefold._backends.choice import forced_choice
from pagefold._torch.gate import admit, guard_of

_Value = TypeVar("_Value")
_CAPACITY = 4096

# What reading the layout of a list, or of a nested or sparse tensor, raises. The checks then say what is wrong.
UNREADABLE = (AttributeError, RuntimeError, TypeError)


def layout_of(value: Any) -> tuple[object, ...]:
    """All that the host knows of a tensor but its address."""
    flags = value.requires_grad, value.is_neg()
    return type(value), value.layout, value.shape, value.stride(), value.dtype, value.device, flags


class Memo(Generic[_Value]):
    """By signature, of which None is never known. Threads need no lock, since each step is one operation of a dict."""

    def __init__(self) -> None:
        self._values: dict[Hashable, _Value] = {}
        self.get, self.clear = self._values.get, self._values.clear

    def remember(self, signature: Hashable, value: _Value) -> None:
        if len(self._values) >= _CAPACITY:  # the oldest goes: freeing all at once would stall a step
            with contextlib.suppress(RuntimeError, StopIteration):  # another thread came between
                self._values.pop(next(iter(self._values)), None)
        if signature is not None:
            self._values[signature] = value


checked_calls: Memo[Any] = Memo()  # a signature holds the name of its call or operator


def bound_once(layouts: Hashable, bind: Callable[[Any], _Value], call: Any) -> _Value:
    """For an operator, whose graph has checked the call."""
    if (bound := checked_calls.get(signature := (layouts, forced_choice()))) is None:
        checked_calls.remember(signature, bound := bind(call))
    return bound


class Watch:
    """The tensors of a cache. Their storage may move, but all else was checked, and views were cut, as they were."""

    def __init__(self, tensors: Mapping[str, Tensor], format: Hashable) -> None:
        self._named, self._format = [(name, tensor, _place(tensor)) for name, tensor in tensors.items()], format
        self._tensors = tuple({id(tensor): tensor for tensor in tensors.values()}.values())  # a guard takes each once
        # The probes hold the storages, so that no later one is taken for one of these.
        storages = {id(each): each for each in map(Tensor.untyped_storage, self._tensors)}.values()
        self._probes = [each.data_ptr for each in self._tensors] + [each.nbytes for each in storages]
        self._reviewed: tuple[list[int] | None, Any, Hashable] = (None, None, None)

    def signature(self) -> Hashable:
        """Stands for the tensors' layouts. Raises if one was changed in place, or has lost its memory."""
        memory = [*map(call, self._probes)]
        reviewed_memory, same_layouts, signature = self._reviewed
        if memory != reviewed_memory or not same_layouts(*self._tensors):
            signature = self._review()
            self._reviewed = memory, guard_of(*self._tensors), signature
        return signature

    def _review(self) -> Hashable:
        for name, tensor, place in self._named:
            if _place(tensor) != place:
                raise ValueError(
                    f"cache.{name} was changed in place, as by set_ or resize_, and is now {list(tensor.shape)} of "
                    f"{tensor.dtype}: make a new Cache of it"
                )
            admit(f"cache.{name}", tensor)
        return token(self._format, *((name, layout_of(tensor)) for name, tensor, _ in self._named))


def _place(view: Tensor) -> tuple[object, ...]:
    return view.untyped_storage()._cdata, view.storage_offset(), view.shape, view.stride(), view.dtype


@functools.lru_cache(_CAPACITY)
def token(*_: Hashable) -> object:
    """Equal only for equal arguments, and quicker to hash."""
    return object()
