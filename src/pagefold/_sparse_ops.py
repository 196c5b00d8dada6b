"""As `_ops`, for sparse attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagefold import _ops
from pagefold._backends import sparse_dispatch
from pagefold._backends.allocate import allocator
from pagefold._backends.interface import Results, Schedule, Source, SparseLaunch
from pagefold._cache import Cache
from pagefold._gate import mark_written
from pagefold._overlap import reach, require_all_separate
from pagefold._placement import cut

_TENSORS = 7  # of a source in an operator's arguments: four of its cache, and three of its slots or its plan
_SLOTS, _LENIENT_SLOTS, _PLAN = range(3)


class BoundSparse:
    """Runs eager calls that differ from a checked one only in addresses and values. It keeps none of its tensors."""

    def __init__(self, q: Tensor, scale: float, shape: tuple[int, ...], with_lse: bool, with_tops: bool) -> None:
        self._scale, self._extras = scale, (with_lse, with_tops)
        self._new_out = allocator(shape, q.dtype, q.device)
        self._new_rows = allocator(shape[:2], torch.float32, q.device)
        self._launch: SparseLaunch | None = None
        self._reaches: Any = None  # of `out`, and of the tensors that are read with their places

    def run(self, q: Tensor, sources: Sequence[Source], sink_logits: Tensor | None, out: Tensor | None) -> Results:
        if out is None:
            out = self._new_out()
        else:
            read = [q, sink_logits, *[each for pool, *keys, _ in sources for each in (*pool[:4], *keys)]]
            if self._reaches is None or self._meets(out, read):
                _check_out(out, q, sources, sink_logits)
                self._reaches = (
                    reach(out),
                    [(i, reach(each)) for i, each in enumerate(read) if isinstance(each, Tensor)],
                )
            mark_written((out,))
        results = Results(out, *[self._new_rows() if wanted else None for wanted in self._extras])
        if self._launch is None:
            self._launch = sparse_dispatch.bind(q, sources, self._scale, results)
        self._launch(q, sources, sink_logits, results)
        return results

    def _meets(self, out: Tensor, read: Sequence[Any]) -> bool:
        begin, (out_bytes, others) = out.data_ptr(), self._reaches
        return any([-size < read[place].data_ptr() - begin < out_bytes for place, size in others])  # noqa: C419


def _check_out(out: Tensor, q: Tensor, sources: Sequence[Source], sink_logits: Tensor | None) -> None:
    read = {"q": q, "sink_logits": sink_logits}
    for index, (pool, keys, lens, _) in enumerate(sources):
        slots = keys if isinstance(keys, Tensor) else None
        parts = {"cache.k": pool.k, "cache.v": None if pool.latent else pool.v, "slots": slots, "lens": lens}
        parts |= _ops.scales_of(pool)
        read |= {f"selections[{index}].{name}": part for name, part in parts.items()}
    require_all_separate({"out": out}, {name: part for name, part in read.items() if part is not None})


def trace(
    q: Tensor,
    caches: Sequence[Cache],
    sources: Sequence[Source],
    scale: float,
    sink_logits: Tensor | None,
    results: Results,
) -> None:
    tensors: list[Any] = []
    views: list[int] = []
    layout: list[int] = []  # of each source: its kind, and how many of `views` its K and its V take
    for cache, (_, keys, lens, lenient) in zip(caches, sources, strict=True):
        k_memory, k_view, v_memory, v_view, k_scale, v_scale = _ops.cache_arguments(cache)
        tensors += [k_memory, v_memory, k_scale, v_scale]
        if isinstance(keys, Tensor):
            tensors += [keys, lens, None]
        else:
            tensors += [keys.rows, keys.page_table, keys.buffers[0] if keys.buffers else None]
        views += [*k_view, *v_view]
        layout += [_PLAN if isinstance(keys, Schedule) else _LENIENT_SLOTS if lenient else _SLOTS]
        layout += [len(k_view), len(v_view)]
    out, lse, tops = results
    present = [tensor for tensor in tensors if tensor is not None]
    mask = [int(tensor is not None) for tensor in tensors]
    torch.ops.pagefold.attend_sparse(q, present, mask, views, layout, scale, sink_logits, tops, out, (), lse)


# The sources' tensors come as those that are `present`, and a `mask` that says where None stands among them.
@_ops.operator(
    "attend_sparse",
    "Tensor q, Tensor[] present, int[] mask, SymInt[] views, int[] layout, float scale, Tensor? sink_logits, "
    f"Tensor(c!)? tops, {_ops.RESULTS}",
)
def _attend_sparse(
    q: Tensor,
    present: list[Tensor],
    mask: list[int],
    views: list[int],
    layout: list[int],
    scale: float,
    sink_logits: Tensor | None,
    tops: Tensor | None,
    out_memory: Tensor,
    out_view: Sequence[int],
    lse: Tensor | None,
) -> None:
    remaining, sources = iter(present), []
    tensors: list[Any] = [next(remaining) if given else None for given in mask]
    for index in range(len(layout) // 3):
        kind, k_count, v_count = layout[3 * index :][:3]
        k_memory, v_memory, k_scale, v_scale, first, second, demands = tensors[_TENSORS * index :][:_TENSORS]
        pool = _ops.pool_of(k_memory, views[:k_count], v_memory, views[k_count:][:v_count], k_scale, v_scale)
        views = views[k_count + v_count :]
        if kind == _PLAN:  # its kernel choices are of no use here
            sources.append(Source(pool, Schedule("", (), first, () if demands is None else (demands,), second)))
        else:
            sources.append(Source(pool, first, second, kind == _LENIENT_SLOTS))
    results = Results(cut(out_memory, out_view), lse, tops)
    _check_out(results.out, q, sources, sink_logits)
    sparse_dispatch.bind(q, sources, scale, results)(q, sources, _ops.weight("sink_logits", sink_logits), results)
