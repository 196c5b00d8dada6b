"""A cache's views in the form in which they enter a compiled graph.

torch.compile copies a graph's inputs if it is to write several that share a storage, as K and V of a fused pool do.
So all views of a storage enter as one and the same tensor, and the operator cuts them out of it again. Where their
dtypes differ, as when scales lie between codes, that tensor has the narrowest.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._contract.calls import quick
from pagefold._contract.formats import KvFormat
from pagefold._contract.geometry import Pool
from pagefold._contract.marks import Size
from pagefold._torch.overlap import reach


class Placement(NamedTuple):
    memory: Tensor
    # (offset, *shape, *strides), or () for `memory` as it is. The offset is from the start of `memory` and counts its
    # elements, and the rest count those of the view.
    view: tuple[int, ...]


class PlacedPool(NamedTuple):
    """A `Pool` as an operator takes it. A latent cache has no memory for V, and in place of its view V's width."""

    k_memory: Tensor
    k_view: Sequence[Size]
    v_memory: Tensor | None
    v_view: Sequence[Size]
    k_scales_memory: Tensor | None  # of the token scales
    k_scales_view: Sequence[Size]
    v_scales_memory: Tensor | None
    v_scales_view: Sequence[Size]
    k_scale: Tensor | None
    v_scale: Tensor | None
    format: KvFormat

    def restored(self) -> Pool:
        k_memory, k_view, v_memory, v_view, k_scales, k_scales_view, v_scales, v_scales_view, *rest = self
        _, keys, values = self.format
        k = cut(k_memory, k_view, keys.dtype)
        if keys.packing and k.data_ptr() % 4:  # which `Cache.packed` cannot tell while it is compiled
            raise ValueError(f"raw starts at byte {k.storage_offset()}: place each token at a multiple of 4 bytes")
        v = k[..., : v_view[0]] if v_memory is None else cut(v_memory, v_view, values.dtype)
        k_scales = None if k_scales is None else cut(k_scales, k_scales_view, keys.token_scales)
        v_scales = None if v_scales is None else cut(v_scales, v_scales_view, values.token_scales)
        return quick(Pool, (k, v, *rest, v_memory is None, k_scales, v_scales))


# A value keeps its storage alive, so a key's storage address is never stale.
_flat_views: weakref.WeakValueDictionary[tuple[int, int, torch.dtype], Tensor] = weakref.WeakValueDictionary()


def locate_all(views: Sequence[Tensor]) -> tuple[Placement, ...]:
    """Views made inside a graph are left for `rebase`, since only the compiler knows what their base is there."""
    if torch.compiler.is_compiling():
        return tuple([Placement(view, ()) for view in views])
    memories: dict[int, Tensor] = {}  # by storage
    placements = {}
    for view in sorted(views, key=Tensor.element_size):
        if type(view) is not Tensor or view.is_meta or view.requires_grad:
            placements[id(view)] = Placement(view, ())
            continue
        if (memory := memories.get(storage := view.untyped_storage()._cdata)) is None:
            memory = memories[storage] = _memory_of(view)
        offset = int(view.storage_offset()) * view.itemsize // memory.itemsize
        placements[id(view)] = Placement(memory, () if memory is view else (offset, *view.shape, *view.stride()))
    return tuple([placements[id(view)] for view in views])


def _memory_of(side: Tensor) -> Tensor:
    """All of its storage, in its dtype."""
    storage = side.untyped_storage()
    elements = storage.nbytes() // side.itemsize
    # The caller's own pool is best, as the graph may take it too. Inference tensors do not remember theirs.
    memory = side if side._base is None else side._base
    if not (_holds(memory, side, side.dtype) and fills_storage(memory)):
        memory = _flat_views.setdefault((storage._cdata, elements, side.dtype), side.as_strided((elements,), (1,), 0))
    return memory


def fills_storage(view: Tensor) -> bool:
    return view.is_contiguous() and view.numel() == view.untyped_storage().nbytes() // view.itemsize


def _holds(memory: Tensor, side: Tensor, dtype: torch.dtype) -> bool:
    """A tensor that was changed in place is still the `_base` of the views that were cut from it before."""
    return memory.untyped_storage() is side.untyped_storage() and memory.dtype is dtype


def require_placed(name: str, side: Tensor, memory: Tensor, dtype: torch.dtype) -> None:
    """For a side that is as it was. Its memory, once of `dtype`, may be the caller's pool, which eager calls ignore."""
    if memory is side or (_holds(memory, side, dtype) and (fills_storage(memory) or _covers(memory, side))):
        return
    raise ValueError(
        f"the tensor that {name} was cut from was changed in place, as by set_ or resize_, and is now "
        f"{list(memory.shape)} of {memory.dtype}: make a new Cache of it"
    )


def _covers(memory: Tensor, side: Tensor) -> bool:
    """As it does after its storage has grown."""
    end = int(side.storage_offset()) * side.itemsize + reach(side)
    return memory.is_contiguous() and memory.storage_offset() == 0 and end <= memory.nbytes


def in_graph(placement: Placement, dtype: torch.dtype) -> Tensor:
    """`cut` for a result of `locate_all`, whose memory begins its storage: a trace cannot read an offset."""
    memory, view = placement
    if not view:
        return memory
    axes, ratio = len(view) // 2, dtype.itemsize // memory.dtype.itemsize
    if memory.dtype != dtype:
        memory = memory.view(-1)[: memory.numel() // ratio * ratio].view(dtype)
    return memory.as_strided(view[1 : 1 + axes], view[1 + axes :], view[0] // ratio)


def rebase(memory: Any, view: Sequence[int]) -> Placement:
    """While functionalising: a view that was made inside the graph, as a part of its base.

    Inductor would cut the view itself, but it misplaces one whose offset is symbolic or whose base has an offset.
    """
    base = None if memory is None else memory._base
    if base is None or base.dtype != memory.dtype:
        return Placement(memory, tuple(view))
    offset, *layout = view or (0, *memory.shape, *memory.stride())
    return Placement(base, (offset + memory.storage_offset() - base.storage_offset(), *layout))


def moved_into(host: Any, memory: Any, view: Sequence[int]) -> Placement | None:
    """While functionalising, for two parts of one storage: the view as a part of `host`, if that holds all `memory`.

    A view of another dtype has no base, so `rebase` cannot find that codes and scales were cut from one pool.
    """
    (begin, end), (host_begin, host_end) = byte_range(memory), byte_range(host)
    if host.itemsize > memory.itemsize or not host.is_contiguous() or begin < host_begin or end > host_end:
        return None
    offset, *layout = view or (0, *memory.shape, *memory.stride())
    return Placement(host, ((begin - host_begin + offset * memory.itemsize) // host.itemsize, *layout))


def byte_range(view: Any) -> tuple[int, int]:
    """In its storage."""
    begin = view.storage_offset() * view.itemsize
    return begin, begin + reach(view)


def cut(memory: Tensor, view: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """The view that a `Placement` stands for, by default in the dtype of its memory."""
    if not view:
        return memory
    axes, offset = len(view) // 2, memory.storage_offset() + view[0]
    if dtype is None or dtype is memory.dtype:
        return memory.as_strided(view[1 : 1 + axes], view[1 + axes :], offset)
    if 0 in view[1 : 1 + axes]:
        return memory.new_empty(view[1 : 1 + axes], dtype=dtype)
    first: Any = memory.as_strided((dtype.itemsize // memory.itemsize,), (1,), offset).view(dtype)
    return first.as_strided(view[1 : 1 + axes], view[1 + axes :])
