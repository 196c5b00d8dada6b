"""A call's stages in order: at once, or in a trace as an operator before the core's `append` and one after it.

A trace writes the cache only by the core's `append`, so that a compiled graph treats that memory as any cache's.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from pagefold._backends.choice import forced_choice
from pagefold._contract.marks import Written
from pagefold._core.memo import UNREADABLE, checked_calls, layout_of
from pagefold._torch import operator
from pagefold._torch.allocate import allocator
from pagefold._torch.gate import admit, list_readmitter, mark_written
from pagefold._torch.overlap import require_separate
from pagefold._torch.tracing import traced
from pagefold.compat.flash_attn import _writing
from pagefold.compat.flash_attn._call import Call, Tensors, result_dtype, token_count
from pagefold.compat.flash_attn._checks import check
from pagefold.compat.flash_attn._direct import Direct, is_direct
from pagefold.compat.flash_attn._limits import Limits
from pagefold.compat.flash_attn._reading import Reader
from pagefold.compat.flash_attn._requests import Requests, keys_of, requests_of
from pagefold.compat.flash_attn._writing import NOWHERE, Places

__all__ = ["attend", "check"]


def attend(call: Call, out: Tensor | None, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The LSE is the core's: `[tokens, heads]`, without the sink."""
    t = call.tensors
    if traced(t.q, t.k, t.v, t.q if out is None else out):
        return _trace(call, out, with_lse)
    reader, direct, new_out, new_lse = _bound_of(call, out, with_lse, is_checked=False)
    if direct is None or not direct.serves(call, out):
        direct = None
        if out is not None:
            _require_own_memory(call, out)
    if out is not None:
        mark_written((out,))
    result, lse = new_out() if out is None else out, new_lse() if with_lse else None
    if direct is not None:
        rows = _rows_of(result)
        direct.run(call, rows, lse)
        if out is not None:
            _copy_back(rows, out)
        return result, lse
    stages, places = _Stages(call, reader), NOWHERE
    if t.new_k is not None:
        stages.locate(call, places := _writing.empty_places(call))
        call = _writing.write(call, places)
    stages.read(call, places, result, lse)
    return result, lse


def _trace(call: Call, out: Tensor | None, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    check(call, out)
    t, places = call.tensors, NOWHERE
    result = t.q.new_empty(_result_shape(t), dtype=result_dtype(t.q)) if out is None else out
    lse = t.q.new_empty(_lse_shape(t), dtype=torch.float32) if with_lse else None
    if t.new_k is not None:
        _locate_operator(_Locating(call, places := _writing.empty_places(call)))
        call = _writing.write(call, places)
    _read_operator(_Reading(call, places, result, lse))
    return result, lse


def _result_shape(t: Tensors) -> tuple[int, ...]:
    return *t.q.shape[:-1], t.v.shape[-1]


def _lse_shape(t: Tensors) -> tuple[int, ...]:
    return token_count(t.q), t.q.shape[-2]


def _rows_of(out: Tensor) -> Tensor:
    return out if out.ndim == 3 else out.flatten(0, 1)


def _copy_back(rows: Tensor, out: Tensor) -> None:
    if rows is not out and rows.data_ptr() != out.data_ptr():  # its tokens do not lie at equal distances
        out.copy_(rows.view(out.shape))


class _Stages:
    def __init__(self, call: Call, reader: Reader) -> None:
        self._reader, self.limits = reader, Limits(call.tensors.q.device)
        k, v, key_step = keys_of(call)
        self._keys = k, v
        self.requests: Requests = requests_of(call, self.limits, key_step)

    def locate(self, call: Call, places: Places) -> None:
        t = call.tensors
        try:
            _writing.locate(call, self.limits, self.requests, places)
        except ValueError as error:
            if self.limits.on_host:
                self.limits.explain(error, call.options.names.table, False)
            raise
        if self.limits.on_host and any(each is not None for each in (t.table, t.q_descale, t.k_descale, t.v_descale)):
            self._reader.read(call, self.limits, self._keys, self.requests._replace(lengths=places.lengths), None)

    def read(self, call: Call, places: Places, out: Tensor, lse: Tensor | None) -> None:
        requests = self.requests
        if places.lost is not None:
            self.limits.require_written(call.options.names.table, places.lost)
            requests = requests._replace(lengths=places.lengths)
        self._reader.read(call, self.limits, self._keys, requests, (rows := _rows_of(out), lse))
        _copy_back(rows, out)


class _Bound(NamedTuple):
    """For calls that differ from a checked one only in addresses, values and `Sizes`."""

    reader: Reader
    direct: Direct | None
    new_out: Callable[[], Tensor]
    new_lse: Callable[[], Tensor]


def _bound_of(call: Call, out: Tensor | None, with_lse: bool, *, is_checked: bool) -> _Bound:
    """It takes the tensors through the gate. A guard tests for the last call of these shapes, which is the quicker."""
    t, tensors = call.tensors, (*call.tensors, out)
    settings = call.options, with_lse, is_checked, call.sizes.cache_seqlens is None, is_grad_enabled(), forced_choice()
    signature: Hashable = None
    try:
        shapes = "flash_attn's last", *settings, t.q.shape, t.k.shape, *map(type, tensors)
        if (last := checked_calls.get(shapes)) is not None and last[0](tensors):
            return last[1]
        signature = "flash_attn", *settings, *[None if each is None else layout_of(each) for each in tensors]
    except UNREADABLE:
        pass
    if (bound := checked_calls.get(signature)) is None:
        if not is_checked:
            check(call, out)
        reader, device = Reader(call), t.q.device
        direct = Direct(call, out, reader) if is_direct(call, out, reader) else None
        new = allocator(_result_shape(t), result_dtype(t.q), device), allocator(_lse_shape(t), torch.float32, device)
        checked_calls.remember(signature, bound := _Bound(reader, direct, *new))
    for name, each in zip((*call.options.names.of_all(), "out"), tensors, strict=True):
        if each is not None:
            admit(name, each)
    checked_calls.remember(signature and shapes, (list_readmitter(tensors), bound))
    return bound


def _require_own_memory(call: Call, out: Tensor) -> None:
    named = zip(call.options.names.of_all(), call.tensors, strict=True)
    require_separate("out", out, {name: each for name, each in named if each is not None})


class _Locating(NamedTuple):
    call: Call
    places: Written[Places]


class _Reading(NamedTuple):
    call: Call
    places: Places
    out: Written[Tensor]
    lse: Written[Tensor | None]


def _locate(locating: _Locating) -> None:
    call, places = locating
    _Stages(call, _bound_of(call, None, False, is_checked=True).reader).locate(call, places)


def _read(reading: _Reading) -> None:
    call, places, out, lse = reading
    reader, direct, _, _ = _bound_of(call, out, lse is not None, is_checked=True)
    if direct is not None and places.lost is None and direct.serves(call, out):
        direct.run(call, rows := _rows_of(out), lse)
        return _copy_back(rows, out)
    _require_own_memory(call, out)
    stages = _Stages(call, reader)
    if places.lost is not None:
        _writing.require_room(call, stages.limits, stages.requests)
    return stages.read(call, places, out, lse)


_locate_operator = operator.define("flash_attn_locate", _locate)
_read_operator = operator.define("flash_attn_read", _read)
