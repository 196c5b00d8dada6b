"""Copying tokens within caches."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.calls import CopyCall
from pagefold._contract.formats import BY_DTYPE, CODINGS, Coding
from pagefold._contract.geometry import Pool
from pagefold._contract.marks import Size, Written
from pagefold._core import validate
from pagefold._core.cache import Cache
from pagefold._core.memo import bound_once
from pagefold._core.validate import INDEX_DTYPES
from pagefold._torch import operator
from pagefold._torch.gate import mark_written
from pagefold._torch.overlap import reach, require_separate
from pagefold._torch.placement import cut, moved_into, rebase
from pagefold._torch.tracing import traced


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
        _operator(_placed(caches, source, target))
        return
    layouts = "copy_slots", *[cache._signature() for cache in caches], source.dtype, target.dtype
    stored = [each for cache in caches for each in cache._pool.stored().values()]
    _bound_for(layouts, stored, caches, source, target).run(stored, source, target)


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


def _parts_of(pools: Sequence[Pool]) -> tuple[list[str], list[Coding]]:
    """The name of each tensor of `Pool.stored`, and its coding. That of token scales is their dtype's."""
    names, codings = [], []
    for index, pool in enumerate(pools):
        sides = [pool.format.k] if pool.latent else [pool.format.k, pool.format.v]
        codings += sides + [BY_DTYPE[side.token_scales] for side in sides if side.token_scales is not None]
        names += [f"caches[{index}]{name.removeprefix('cache')}" for name in pool.stored()]
    return names, codings


class _Bound:
    """For calls with these layouts and addresses of the caches, and any number of pairs. It keeps no tensor."""

    def __init__(self, call: CopyCall, names: Sequence[str]) -> None:
        stored, codings, source, target = call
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


def _bound_for(layouts: Hashable, stored: list[Tensor], caches: Sequence[Cache], *slots: Tensor) -> _Bound:
    def bind(_: None) -> _Bound:
        names, codings = _parts_of([cache._pool for cache in caches])
        return _Bound(CopyCall(stored, codings, *slots), names)

    return bound_once((layouts, *map(Tensor.data_ptr, stored)), bind, None)


class _PlacedCopy(NamedTuple):
    """A `CopyCall` as an operator takes it: see `placement`."""

    memories: Written[Sequence[Tensor]]
    views: Sequence[Size]  # end to end
    view_lengths: Sequence[int]
    names: str  # these two with blanks between
    codings: str
    source: Tensor
    target: Tensor


def _placed(caches: Sequence[Cache], source: Tensor, target: Tensor) -> _PlacedCopy:
    placements = [each for cache in caches for each in cache._traced_placements()]
    names, codings = _parts_of([cache._pool for cache in caches])
    return _joined([*zip(placements, names, [each.name for each in codings], strict=True)], source, target)


def _joined(parts: Sequence[tuple[Any, str, str]], source: Tensor, target: Tensor) -> _PlacedCopy:
    """Of each tensor's placement, name and coding."""
    memories, views = [part[0][0] for part in parts], [part[0][1] for part in parts]
    names, codings = " ".join([part[1] for part in parts]), " ".join([part[2] for part in parts])
    flat = [number for view in views for number in view]
    return _PlacedCopy(memories, flat, [len(view) for view in views], names, codings, source, target)


def _split(call: _PlacedCopy) -> list[tuple[Any, str, str]]:
    """The inverse."""
    numbers = iter(call.views)
    views = [[next(numbers) for _ in range(length)] for length in call.view_lengths]
    return [*zip(zip(call.memories, views, strict=True), call.names.split(), call.codings.split(), strict=True)]


def _run(call: _PlacedCopy, layouts: Hashable) -> None:
    placements, names, coding_names = zip(*_split(call), strict=True)
    codings = [CODINGS[name] for name in coding_names]
    stored = [cut(*placement, coding.dtype) for placement, coding in zip(placements, codings, strict=True)]
    whole = CopyCall(stored, codings, call.source, call.target)
    bound = bound_once((layouts, *map(Tensor.data_ptr, stored)), lambda like: _Bound(like, names), whole)
    bound.run(stored, call.source, call.target)


def _aliases_apart(whole: operator.Arguments) -> list[operator.Arguments]:
    """An operator that wrote two inputs of one storage would get a copy of the second, so that goes to another call."""
    given = _PlacedCopy(**whole)
    parts = [(rebase(*placement), *labels) for placement, *labels in _split(given)]
    calls: list[list[Any]] = []
    for placement, *labels in sorted(parts, key=lambda part: part[0].memory.itemsize):
        for call in calls:
            host = next((each for (each, _), *_ in call if operator.are_distinct_aliases(each, placement.memory)), None)
            if fitting := (placement if host is None else moved_into(host, *placement)):
                call.append((fitting, *labels))
                break
        else:
            calls.append([(placement, *labels)])
    return [_joined(call, given.source, given.target)._asdict() for call in calls]


_operator = operator.define("copy_slots", _run, apart=_aliases_apart)
