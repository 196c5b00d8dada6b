"""Remembering what depends on layouts alone, so that a repeated call compares one signature and reads addresses.

A signature holds all that a call's checks read. Only calls that passed them are remembered, so a bad call meets the
checks themselves every time.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from pagefold._overlap import require_allocated

_Value = TypeVar("_Value")
_CAPACITY = 4096
_address_of = Tensor.data_ptr

# What reading the layout of a list, or of a nested or sparse tensor, raises. The checks then say what is wrong.
UNREADABLE = (AttributeError, RuntimeError, TypeError)


def layout_of(value: Any) -> tuple[object, ...]:
    """All that the host knows of a tensor but its address."""
    return type(value), value.layout, value.shape, value.stride(), value.dtype, value.device, value.requires_grad


def guard_of(*tensors: Tensor) -> Callable[..., bool]:
    """torch.compile's test that as many distinct tensors have these layouts, in a third of the time of `layout_of`.

    It aborts the process on a nested or sparse tensor, so rule those out first.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class Memo(Generic[_Value]):
    """By signature, of which None is never known. Threads need no lock, since each step is one operation of a dict."""

    def __init__(self) -> None:
        self._values: dict[Hashable, _Value] = {}
        self.get = self._values.get

    def remember(self, signature: Hashable, value: _Value) -> None:
        if len(self._values) >= _CAPACITY:
            self._values.clear()
        if signature is not None:
            self._values[signature] = value


class Watch:
    """The tensors of a cache. Their storage may move, but all else was checked, and views were cut, as they were."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._named = [(name, tensor, _place(tensor)) for name, tensor in tensors.items()]
        self._tensors = tuple({id(tensor): tensor for tensor in tensors.values()}.values())  # a guard takes each once
        self._reviewed: tuple[list[int] | None, Any, Hashable] = (None, None, None)

    def signature(self) -> Hashable:
        """Stands for the tensors' layouts. Raises if one was changed in place, or has lost its memory."""
        addresses = [*map(_address_of, self._tensors)]
        reviewed_addresses, same_layouts, signature = self._reviewed
        if addresses != reviewed_addresses or not same_layouts(*self._tensors):
            signature = self._review()
            self._reviewed = addresses, guard_of(*self._tensors), signature
        return signature

    def _review(self) -> Hashable:
        for name, tensor, place in self._named:
            if _place(tensor) != place:
                raise ValueError(
                    f"cache.{name} was changed in place, as by set_ or resize_, and is now {list(tensor.shape)} of "
                    f"{tensor.dtype}: make a new Cache of it"
                )
            require_allocated(f"cache.{name}", tensor)
        return token(*((name, layout_of(tensor)) for name, tensor, _ in self._named))


def _place(view: Tensor) -> tuple[object, ...]:
    return view.untyped_storage()._cdata, view.storage_offset(), view.shape, view.stride(), view.dtype


@functools.lru_cache(_CAPACITY)
def token(*_: Hashable) -> object:
    """Equal only for equal arguments, and quicker to hash."""
    return object()
