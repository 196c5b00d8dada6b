"""A cache's views in the form in which they enter a compiled graph.

torch.compile copies a graph's inputs if it is to write several that share a storage, as K and V of a fused pool do.
So all views of a storage enter as one and the same tensor, and the operator cuts them out of it again.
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
    view: tuple[int, ...]  # (offset, *shape, *strides) from the start of `memory`, or () for `memory` as it is


class PlacedPool(NamedTuple):
    """A `Pool` as an operator takes it. A latent cache has no memory for V, and in place of its view V's width."""

    k_memory: Tensor
    k_view: Sequence[Size]
    v_memory: Tensor | None
    v_view: Sequence[Size]
    k_scale: Tensor | None
    v_scale: Tensor | None
    format: KvFormat

    def restored(self) -> Pool:
        k = cut(self.k_memory, self.k_view)
        if self.format.packing and k.data_ptr() % 4:  # which `Cache.packed` cannot tell while it is compiled
            raise ValueError(f"raw starts at byte {k.storage_offset()}: place each token at a multiple of 4 bytes")
        v = k[..., : self.v_view[0]] if self.v_memory is None else cut(self.v_memory, self.v_view)
        return quick(Pool, (k, v, self.k_scale, self.v_scale, self.format, self.v_memory is None))


# A value keeps its storage alive, so a key's storage address is never stale.
_flat_views: weakref.WeakValueDictionary[tuple[int, int, torch.dtype], Tensor] = weakref.WeakValueDictionary()


def locate(side: Tensor) -> Placement:
    """Views made inside a graph are left for `rebase`, since only the compiler knows what their base is there."""
    if torch.compiler.is_compiling() or type(side) is not Tensor or side.is_meta or side.requires_grad:
        return Placement(side, ())
    storage = side.untyped_storage()
    elements = storage.nbytes() // side.itemsize
    # The caller's own pool is best, as the graph may take it too. Inference tensors do not remember theirs.
    memory = side if side._base is None else side._base
    if not (_holds(memory, side) and fills_storage(memory)):
        memory = _flat_views.setdefault((storage._cdata, elements, side.dtype), side.as_strided((elements,), (1,), 0))
    return Placement(memory, () if memory is side else (int(side.storage_offset()), *side.shape, *side.stride()))


def fills_storage(view: Tensor) -> bool:
    return view.is_contiguous() and view.numel() == view.untyped_storage().nbytes() // view.itemsize


def _holds(memory: Tensor, side: Tensor) -> bool:
    """A tensor that was changed in place is still the `_base` of the views that were cut from it before."""
    return memory.untyped_storage() is side.untyped_storage() and memory.dtype is side.dtype


def require_placed(name: str, side: Tensor, placement: Placement) -> None:
    """For a side that is as it was. Its memory may be the caller's pool, of which eager calls know nothing."""
    memory = placement.memory
    if memory is side or (_holds(memory, side) and (fills_storage(memory) or _covers(memory, side))):
        return
    raise ValueError(
        f"the tensor that cache.{name} was cut from was changed in place, as by set_ or resize_, and is now "
        f"{list(memory.shape)} of {memory.dtype}: make a new Cache of it"
    )


def _covers(memory: Tensor, side: Tensor) -> bool:
    """As it does after its storage has grown."""
    end = int(side.storage_offset()) * side.itemsize + reach(side)
    return memory.is_contiguous() and memory.storage_offset() == 0 and end <= memory.nbytes


def in_graph(placement: Placement) -> Tensor:
    """`cut` for a result of `locate`, whose memory begins its storage: a trace cannot read an offset."""
    memory, view = placement
    axes = len(view) // 2
    return memory.as_strided(view[1 : 1 + axes], view[1 + axes :], view[0]) if view else memory


def rebase(memory: Any, view: Sequence[int]) -> Placement:
    """While functionalising: a view that was made inside the graph, as a part of its base.

    Inductor would cut the view itself, but it misplaces one whose offset is symbolic or whose base has an offset.
    """
    base = None if memory is None else memory._base
    if base is None or base.dtype != memory.dtype:
        return Placement(memory, tuple(view))
    offset, *layout = view or (0, *memory.shape, *memory.stride())
    return Placement(base, (offset + memory.storage_offset() - base.storage_offset(), *layout))


def cut(memory: Tensor, view: Sequence[int]) -> Tensor:
    """The view that a `Placement` stands for."""
    if not view:
        return memory
    axes = len(view) // 2
    return memory.as_strided(view[1 : 1 + axes], view[1 + axes :], memory.storage_offset() + view[0])
