"""Binds an index kernel to the views of a call, and gives each view its message."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton.language as tl

from pagefold._backends import faults
from pagefold._backends.triton.launch import ANY_NUMBER, ANY_OFFSET, INTERPRETED, Kernel
from pagefold._contract.index_calls import MAX_INDEX, Launch, Site
from pagefold._torch.private import cuda_device, cuda_stream


class Launcher:
    """Wraps a kernel whose parameters are views of a call, its numbers, `word`, then `EARLY` and other constants.

    Views are marked `tl.tuple`, and numbers fit int32. The kernel is compiled for its constants, its views' types,
    whether their strides are 1 and whether all their sizes fit int32, and for nothing else. With `EARLY` it may start
    before the kernel ahead of it ends, so it begins with `views.await_inputs`.

    `messages` says, by view, what it means when the kernel blames that view. `{view}` stands for what the caller calls
    it. In place of its operand's number, a view brings its message's code to the kernel.
    """

    def __init__(self, function: Callable[..., None], messages: Mapping[str, str]) -> None:
        parameters = [p for p in inspect.signature(function).parameters.values() if not p.name.isupper()][:-1]
        views = [p.name for p in parameters if p.annotation is tl.tuple]
        self._kernel, self._messages = Kernel(function), {view: messages.get(view) for view in views}
        self._fields, self._views = operator.attrgetter(*(p.name for p in parameters)), len(views)
        self._codes: dict[tuple[str | None, ...], list[int]] = {}
        self._loaded: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._bound = functools.lru_cache(64)(self._bind)  # allocators come back to the same few addresses

    def bind(self, call: Any, site: Site, grid: tuple[int, int], warps: int, *constants: int) -> Launch:
        return _nothing if 0 in grid else self._bound(self._fields(call), site, grid, warps, constants)

    def _bind(
        self, own: tuple[Any, ...], site: Site, grid: tuple[int, int], warps: int, constants: tuple[int, ...]
    ) -> Launch:
        device, names = site
        fields, views, index = [*own, _address_of_word(device)], own[: self._views], device.index
        given = tuple([names[view[4]] if view[1] else None for view in views])
        layouts, sizes = [], 0
        for place, code in enumerate(self._codes.get(given) or self._register(given)):
            view = views[place]
            if view[1]:
                fields[place] = (*view[:4], code, *view[5:])
                sizes |= view[3] | view[-1]
            layouts.append(view[1] if view[2] == 1 else -view[1])
        if INTERPRETED:
            if device.type != "cpu":  # it would take the addresses for the host's
                raise ValueError(f"TRITON_INTERPRET=1 but the tensors are on {device}: unset it, or use CPU tensors")
            values = [_with_constants(field, field) for field in fields]
            return functools.partial(self._kernel.interpret, grid, (*values, False, *constants))

        key = (index, warps, sizes > MAX_INDEX, *constants, *layouts)
        if (loaded := self._loaded.get(key)) is None:
            with torch.cuda.device(index):
                early = torch.version.hip is None and torch.cuda.get_device_capability() >= (9, 0)
                loaded = self._loaded[key] = self.load(own, warps, early, constants, huge=sizes > MAX_INDEX)
        run, head = loaded
        arguments = (*head, *fields, None, *constants)  # EARLY is not read
        current_device, current_stream = cuda_device, cuda_stream
        last: tuple[Any, ...] = (None,) * 4

        def launch() -> None:
            nonlocal last
            given, stream = last, current_stream(index)
            if given[3] != stream:
                given = last = (*grid, 1, stream, *arguments)
            if current_device() == index:
                run(*given)
            else:
                with torch.cuda.device(index):
                    run(*given)

        return launch

    def load(self, fields: tuple[Any, ...], warps: int, early: bool, constants: tuple[int, ...], huge: bool) -> Any:
        size = ANY_OFFSET if huge else ANY_NUMBER
        matrix = (ANY_OFFSET, 0, ANY_OFFSET, size, ANY_NUMBER, ANY_OFFSET, size)
        samples = [
            _with_constants(field, matrix[: len(field)] if type(field) is tuple else ANY_NUMBER) for field in fields
        ]
        options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}
        options |= {"launch_pdl": True} if early else {}
        return self._kernel.load((*samples, ANY_OFFSET, early, *constants), options)

    def _register(self, given: tuple[str | None, ...]) -> list[int]:
        names = dict(zip(self._messages, given, strict=True))
        codes = self._codes[given] = [
            faults.code_of(message.format(**names, index="{index}")) if message and names[view] else 0
            for view, message in self._messages.items()
        ]
        return codes


def launcher(**messages: str) -> Callable[[Callable[..., None]], Launcher]:
    return functools.partial(Launcher, messages=messages)


def _nothing() -> None:
    pass


@functools.cache
def _address_of_word(device: torch.device) -> int:
    return faults.word_for(device).data_ptr()


def _with_constants(field: Any, values: Any) -> Any:
    """`values`, but with those parts of a view that a kernel is compiled for as constants."""
    if type(field) is not tuple:
        return int(values)
    if not field[1]:
        return (tl.constexpr(0),) * len(field)
    stride = tl.constexpr(1) if field[2] == 1 else values[2]
    return (values[0], tl.constexpr(field[1]), stride, *values[3:])


def reach(width: int) -> int:
    """The power of two that covers `width`, or 0."""
    return width and 1 << (width - 1).bit_length()
