"""A call's stages in order: at once, or in a trace as an operator before the core's `append` and one after it.

Only the core's `append` writes the cache, so that a compiled graph treats that memory as it does any cache's.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from pagefold._backends.choice import forced_choice
from pagefold._contract.marks import Written
from pagefold._core.memo import UNREADABLE, checked_calls, layout_of
from pagefold._torch import operator
from pagefold._torch.gate import admit, mark_written
from pagefold._torch.overlap import reach, require_separate
from pagefold._torch.tracing import traced
from pagefold.compat.flash_attn import _writing
from pagefold.compat.flash_attn._call import Call, result_dtype, token_count
from pagefold.compat.flash_attn._checks import check
from pagefold.compat.flash_attn._limits import Limits
from pagefold.compat.flash_attn._reading import Reader
from pagefold.compat.flash_attn._requests import Requests, keys_of, requests_of
from pagefold.compat.flash_attn._writing import NOWHERE, Places

__all__ = ["attend", "check"]


def attend(call: Call, out: Tensor | None, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The LSE is the core's: `[tokens, heads]`, without the sink."""
    t = call.tensors
    q, v, writes = t.q, t.v, t.new_k is not None
    if is_traced := traced(q, t.k, v, q if out is None else out):
        check(call, out)
    else:
        reader = _reader_of(call, out, with_lse, is_checked=False)
        if out is not None:
            _require_own_memory(call, out)
            mark_written((out,))
    result = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=result_dtype(q)) if out is None else out
    lse = q.new_empty((token_count(q), q.shape[-2]), dtype=torch.float32) if with_lse else None
    places = _writing.empty_places(call) if writes else NOWHERE
    if is_traced:
        if writes:
            _locate_operator(_Locating(call, places))
            call = _writing.write(call, places)
        _read_operator(_Reading(call, places, result, lse))
        return result, lse
    stages = _Stages(call, reader)
    if writes:
        stages.locate(call, places)
        call = _writing.write(call, places)
    stages.read(call, places, result, lse)
    return result, lse


class _Stages:
    def __init__(self, call: Call, reader: Reader) -> None:
        self._reader, self.limits = reader, Limits(call.tensors.q.device, reader.route.by_core)
        k, v, key_step = keys_of(call)
        self._keys = k, v
        self.requests: Requests = requests_of(call, self.limits, key_step)

    def locate(self, call: Call, places: Places) -> None:
        t = call.tensors
        _writing.locate(call, self.limits, self.requests, places)
        if self.limits.on_host and any(each is not None for each in (t.table, t.q_descale, t.k_descale, t.v_descale)):
            self._reader.read(call, self.limits, self._keys, self.requests._replace(lengths=places.lengths), None)

    def read(self, call: Call, places: Places, out: Tensor, lse: Tensor | None) -> None:
        requests = self.requests
        if places.lost is not None:
            self.limits.require_written(call.options.names.table, places.lost)
            requests = requests._replace(lengths=places.lengths)
        rows = out if out.ndim == 3 else out.flatten(0, 1)
        self._reader.read(call, self.limits, self._keys, requests, (rows, lse))
        if rows.data_ptr() != out.data_ptr():  # its tokens do not lie at equal distances
            out.copy_(rows.view(out.shape))


class _Known(NamedTuple):
    reader: Reader
    reaches: list[tuple[int, str, int]]  # of the tensors that are there, with their places and names


def _reader_of(call: Call, out: Tensor | None, with_lse: bool, *, is_checked: bool) -> Reader:
    """It takes the tensors through the gate."""
    tensors = *call.tensors, out
    signature: Hashable = None
    try:
        layouts = [None if each is None else layout_of(each) for each in tensors]
        settings = with_lse, is_checked, call.sizes.cache_seqlens is None, is_grad_enabled(), forced_choice()
        signature = "flash_attn", call.options, *settings, *layouts
    except UNREADABLE:
        pass
    if (known := checked_calls.get(signature)) is None:
        if not is_checked:
            check(call, out)
        named = enumerate(zip((*call.options.names.of_all(), "out"), tensors, strict=True))
        reaches = [(place, name, reach(each)) for place, (name, each) in named if each is not None]
        checked_calls.remember(signature, known := _Known(Reader(call), reaches))
    for place, name, size in known.reaches:
        admit(name, tensors[place], size)  # type: ignore[arg-type]
    return known.reader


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
    _Stages(call, _reader_of(call, None, False, is_checked=True)).locate(call, places)


def _read(reading: _Reading) -> None:
    call, places, out, lse = reading
    _require_own_memory(call, out)
    stages = _Stages(call, _reader_of(call, out, lse is not None, is_checked=True))
    if places.lost is not None:
        _writing.require_room(call, stages.limits, stages.requests)
    stages.read(call, places, out, lse)


_locate_operator = operator.define("flash_attn_locate", _locate)
_read_operator = operator.define("flash_attn_read", _read)
