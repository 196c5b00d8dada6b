"""Copying tokens within caches."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.calls import CopyCall
from pagefold._contract.formats import BY_DTYPE, CODINGS
from pagefold._contract.marks import Size, Written
from pagefold._core import validate
from pagefold._core.cache import Cache
from pagefold._core.memo import bound_once
from pagefold._core.validate import INDEX_DTYPES
from pagefold._torch import operator
from pagefold._torch.gate import mark_written
from pagefold._torch.overlap import reach, require_separate
from pagefold._torch.placement import Placement, cut, moved_into, rebase
from pagefold._torch.tracing import traced

_Labels = list[tuple[str, str]]  # of each tensor of `Pool.stored`: its name in messages, and that of its coding


def copy_slots(caches: Sequence[Cache], source: Tensor, target: Tensor) -> None:
    """Within each cache, copies the stored bytes of each slot of `source`, scales included, to that of `target`.

    All reads precede all writes, so slots may be swapped or shifted.

    Args:
        caches: Of any formats and layouts, on one device. Each is the same memory as another, or shares none with it.
        source: `[pairs]` of slots, as `append` takes them, which every cache has.
        target: Likewise. A pair with a -1 is skipped. If pairs share a target, each byte comes from one of them.
    """
    check_copy(caches, source, target)
    if not caches:
        return
    if traced(source, target, *[cache._k for cache in caches], *[cache._v for cache in caches]):
        placements = [each for cache in caches for each in cache._traced_placements()]
        parts = [_Part(each, *label) for each, label in zip(placements, _labels_of(caches), strict=True)]
        _operator(_placed(parts, source, target))
        return
    layouts = "copy_slots", *[cache._signature() for cache in caches], source.dtype, target.dtype
    stored = [each for cache in caches for each in cache._pool.stored().values()]
    _copy(layouts, stored, lambda: _labels_of(caches), source, target)


def check_copy(caches: Sequence[Cache], source: Tensor, target: Tensor) -> None:
    if not isinstance(caches, Sequence):
        raise TypeError(f"caches is a {type(caches).__name__}: pass a list of pagefold.Cache")
    validate.tensor("source", source, INDEX_DTYPES, ("pairs",))
    validate.tensor("target", target, INDEX_DTYPES)
    validate.shape("target", target, source.shape, "one slot for each of source")
    validate.on_device("target", target, source.device, "source")
    for index, cache in enumerate(caches):
        validate.instance(f"caches[{index}]", cache, Cache)
        validate.on_device(f"caches[{index}]", cache._k, source.device, "source")
        for name, tensor in cache._given.items():
            if tensor.requires_grad:
                validate.no_gradient(**{f"caches[{index}].{name}": tensor})


def _labels_of(caches: Sequence[Cache]) -> _Labels:
    labels = []
    for index, cache in enumerate(caches):
        pool = cache._pool
        sides = [pool.format.k] if pool.latent else [pool.format.k, pool.format.v]
        codings = sides + [BY_DTYPE[side.token_scales] for side in sides if side.token_scales is not None]
        for name, coding in zip(pool.stored(), codings, strict=True):
            labels.append((f"caches[{index}]{name.removeprefix('cache')}", coding.name))
    return labels


def _copy(
    layouts: Hashable, stored: list[Tensor], labels: Callable[[], _Labels], source: Tensor, target: Tensor
) -> None:
    signature = layouts, *map(Tensor.data_ptr, stored)
    bound_once(signature, lambda _: _Bound(stored, labels(), source, target), None).run(stored, source, target)


class _Bound:
    """For calls with these layouts and addresses of the caches, and any number of pairs. It keeps no tensor."""

    def __init__(self, stored: Sequence[Tensor], labels: _Labels, source: Tensor, target: Tensor) -> None:
        names, codings = [name for name, _ in labels], [CODINGS[coding] for _, coding in labels]
        distinct: dict[Hashable, int] = {}  # layers may share a cache, in which a second swap would undo the first
        for place, (each, coding) in enumerate(zip(stored, codings, strict=True)):
            distinct.setdefault((each.data_ptr(), each.shape, each.stride(), each.itemsize, coding.packing), place)
        self._places, self._names = [*distinct.values()], names
        self._spans = sorted(((at := stored[i].data_ptr()), at + reach(stored[i]), i) for i in self._places)
        near: list[tuple[int, int]] = []  # the ends and places of those that began earlier and have not ended
        for begin, end, place in self._spans:
            near = [each for each in near if each[0] > begin]
            require_separate(names[place], stored[place], {names[other]: stored[other] for _, other in near})
            near.append((end, place))
        self._codings = [codings[place] for place in self._places]
        self._launch = dispatch.bind(self._call(stored, source, target))

    def _call(self, stored: Sequence[Tensor], source: Tensor, target: Tensor) -> CopyCall:
        return CopyCall([stored[place] for place in self._places], self._codings, source, target)

    def run(self, stored: Sequence[Tensor], source: Tensor, target: Tensor) -> None:
        for name, slots in (("source", source), ("target", target)):
            low, high = slots.data_ptr(), slots.data_ptr() + reach(slots)
            for begin, end, place in self._spans:
                if begin < high and low < end:
                    require_separate(self._names[place], stored[place], {name: slots})
        mark_written(stored)
        self._launch(self._call(stored, source, target))


class _Part(NamedTuple):
    """A tensor of `Pool.stored`, in a trace."""

    placement: Placement
    name: str
    coding: str


class _PlacedCopy(NamedTuple):
    """Any number of parts, as an operator takes them."""

    memories: Written[Sequence[Tensor]]
    views: Sequence[Size]  # end to end
    view_lengths: Sequence[int]
    names: str  # these two with blanks between
    codings: str
    source: Tensor
    target: Tensor

    def parts(self) -> list[_Part]:
        numbers = iter(self.views)
        views = [tuple([next(numbers) for _ in range(length)]) for length in self.view_lengths]
        return [*map(_Part, map(Placement, self.memories, views), self.names.split(), self.codings.split())]


def _placed(parts: Sequence[_Part], source: Tensor, target: Tensor) -> _PlacedCopy:
    memories, views = [part.placement.memory for part in parts], [part.placement.view for part in parts]
    names, codings = " ".join([part.name for part in parts]), " ".join([part.coding for part in parts])
    numbers = [number for view in views for number in view]
    return _PlacedCopy(memories, numbers, [len(view) for view in views], names, codings, source, target)


def _run(placed: _PlacedCopy, layouts: Hashable) -> None:
    parts = placed.parts()
    stored = [cut(*part.placement, CODINGS[part.coding].dtype) for part in parts]
    _copy(layouts, stored, lambda: [(part.name, part.coding) for part in parts], placed.source, placed.target)


def _aliases_apart(whole: operator.Arguments) -> list[operator.Arguments]:
    """An operator that wrote two inputs of one storage would get a copy of the second, so that goes to another call."""
    placed = _PlacedCopy(**whole)
    parts = [part._replace(placement=rebase(*part.placement)) for part in placed.parts()]
    calls: list[list[_Part]] = []
    for part in sorted(parts, key=lambda part: part.placement.memory.itemsize):
        for call in calls:
            if placement := _beside(call, part.placement):
                call.append(part._replace(placement=placement))
                break
        else:
            calls.append([part])
    return [_placed(call, placed.source, placed.target)._asdict() for call in calls]


def _beside(parts: Sequence[_Part], placement: Placement) -> Placement | None:
    """The same view, in a memory that can share a call with theirs."""
    memory, view = placement
    for (host, _), _, _ in parts:
        if operator.are_distinct_aliases(host, memory):
            host_layout, layout = ((x.storage_offset(), x.shape, x.stride(), x.dtype) for x in (host, memory))
            return Placement(host, view) if host_layout == layout else moved_into(host, memory, view)
    return placement


_operator = operator.define("copy_slots", _run, apart=_aliases_apart)
