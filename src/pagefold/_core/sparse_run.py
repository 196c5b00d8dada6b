"""From a checked call of sparse attention to the dispatcher: directly, or through its operator."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.calls import Source, SparseCall
from pagefold._contract.formats import FORMATS
from pagefold._contract.marks import Size
from pagefold._contract.schedule import Schedule
from pagefold._core import validate
from pagefold._core.attention import with_unit_strides
from pagefold._core.memo import bound_once
from pagefold._torch import operator
from pagefold._torch.allocate import allocator
from pagefold._torch.gate import mark_written
from pagefold._torch.overlap import reach, require_all_separate
from pagefold._torch.placement import PlacedPool

_TENSORS = 9  # of a source: six of its cache, and three of its slots or its plan
_SLOTS, _LENIENT_SLOTS, _PLAN = range(3)


class Bound:
    """For eager calls that differ from a checked one only in addresses and values. It keeps none of its tensors."""

    def __init__(self, call: SparseCall) -> None:
        call, device = _launchable(call), call.q.device
        self._launch, self._scale, self._invariant = dispatch.bind(call), call.scale, call.invariant
        self._new_out = allocator(tuple(call.out.shape), call.out.dtype, device)
        self._new_rows = allocator(tuple(call.out.shape[:2]), torch.float32, device)
        self._extras, self._out_bytes = (call.lse is not None, call.max_logits is not None), reach(call.out)
        self._reaches = [(place, reach(each)) for place, each in enumerate(_read(call)) if isinstance(each, Tensor)]

    def run(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        sources: Sequence[Source],
        sink_logits: Tensor | None,
        out: Tensor | None,
    ) -> SparseCall:
        (q, q_rope), sink_logits = with_unit_strides(q, q_rope), validate.as_float32("sink_logits", sink_logits)
        lse, max_logits = [self._new_rows() if wanted else None for wanted in self._extras]
        result = self._new_out() if out is None else out
        call = SparseCall(q, sources, self._scale, sink_logits, result, lse, max_logits, q_rope, self._invariant)
        if out is not None:
            begin, read = out.data_ptr(), _read(call)
            for place, size in self._reaches:
                if -size < read[place].data_ptr() - begin < self._out_bytes:
                    _check_out(call)
            mark_written((out,))
        self._launch(call)
        return call


def _read(call: SparseCall) -> list[Any]:
    selected = [each for pool, *keys, _ in call.sources for each in (*pool[:4], *pool[6:], *keys)]
    return [call.q, call.q_rope, call.sink_logits, *selected]


def _check_out(call: SparseCall) -> None:
    read = {"q": call.q, "q[1]": call.q_rope, "sink_logits": call.sink_logits}
    for index, (pool, keys, lens, _) in enumerate(call.sources):
        slots = keys if isinstance(keys, Tensor) else None
        parts = {"cache.k": pool.k, "cache.v": None if pool.latent else pool.v, "slots": slots, "lens": lens}
        read |= {f"selections[{index}].{name}": part for name, part in (parts | pool.scales()).items()}
    require_all_separate({"out": call.out}, {name: part for name, part in read.items() if part is not None})


def _launchable(call: SparseCall) -> SparseCall:
    sink_logits = validate.as_float32("sink_logits", call.sink_logits)
    q, q_rope = with_unit_strides(call.q, call.q_rope)
    _check_out(call := call._replace(q=q, q_rope=q_rope, sink_logits=sink_logits))
    return call


class _FlatSources(NamedTuple):
    """Any number of sources, as an operator takes them."""

    tensors: Sequence[Tensor]  # those that are there
    present: Sequence[int]  # 0 where None stands among them
    views: Sequence[Size]
    layout: Sequence[int]  # of each source: its kind, and how many of `views` each of its four memories takes
    formats: str  # with blanks between

    def restored(self) -> list[Source]:
        remaining, views, sources = iter(self.tensors), self.views, []
        tensors: list[Any] = [next(remaining) if given else None for given in self.present]
        for index, format in enumerate(self.formats.split()):
            kind, *counts = self.layout[5 * index :][:5]
            *memories, k_scale, v_scale, first, second, demands = tensors[_TENSORS * index :][:_TENSORS]
            parts: list[Any] = []
            for memory, count in zip(memories, counts, strict=True):
                parts, views = [*parts, memory, views[:count]], views[count:]
            placed = PlacedPool._make([*parts, k_scale, v_scale, FORMATS[format]])
            if kind == _PLAN:  # its kernel choices are of no use here
                first, second = Schedule("", (), False, first, () if demands is None else (demands,), second), None
            sources.append(Source(placed.restored(), first, second, kind == _LENIENT_SLOTS))
        return sources


def trace(call: SparseCall) -> None:
    """Its pools are placed."""
    tensors: list[Any] = []
    views, layout, formats = [], [], []
    for pool, keys, lens, lenient in call.sources:
        placed: Any = pool
        own_views = placed.k_view, placed.v_view, placed.k_scales_view, placed.v_scales_view
        tensors += [placed.k_memory, placed.v_memory, placed.k_scales_memory, placed.v_scales_memory]
        tensors += [placed.k_scale, placed.v_scale]
        if isinstance(keys, Tensor):
            tensors += [keys, lens, None]
        else:
            tensors += [keys.rows, keys.page_table, keys.buffers[0] if keys.buffers else None]
        views += [each for view in own_views for each in view]
        layout += [_PLAN if isinstance(keys, Schedule) else _LENIENT_SLOTS if lenient else _SLOTS]
        layout += [len(view) for view in own_views]
        formats.append(placed.format.name)
    present = [int(tensor is not None) for tensor in tensors]
    flat: Any = _FlatSources([each for each in tensors if each is not None], present, views, layout, " ".join(formats))
    _operator(SparseCall(call.q, flat, *call[2:]))


def _run(call: SparseCall, layouts: Hashable) -> None:
    bound_once(layouts, dispatch.bind, call := _launchable(call))(call)


_operator = operator.define("attend_sparse", _run, stand_ins={Sequence[Source]: _FlatSources})
