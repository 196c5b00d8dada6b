"""A paged layer of a cache, as transformers sees it."""

import abc
import copy
import functools
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import pagefold as pf
from pagefold.engines.transformers._layout import Layout
from pagefold.engines.transformers._lazy import Lazy, Watched, made
from pagefold.engines.transformers._pages import Kind

if TYPE_CHECKING:
    from pagefold.engines.transformers._step import PagedStep

KEYS, TIED = "keys", "keys that are the values"
STAYS_DENSE = "_pagefold_stays_dense"  # on a layer whose model needs its tensors, so that paging it would only copy
_PLAIN = DynamicLayer, DynamicSlidingWindowLayer
_STATE = "own_class", "index", "site", "layout", "pools", "step", "new", "lent", "indexed"


class Site(NamedTuple):
    """Names a pool of a layer."""

    kind: Kind = Kind()
    name: str = KEYS


Pools = dict[Site, pf.Cache]


class NewKeys:
    """What `update` was given. The attention function is not given the cache, so this goes to it, and it stores."""

    def __init__(self, layer: "Paged", k: Tensor, v: Tensor) -> None:
        assert layer.step is not None
        self.layer, self.step, self.site, self.k, self.v = layer, layer.step, layer.site, k, v
        self.columns, self.first_column = layer.get_mask_sizes(k.shape[2])  # type: ignore[attr-defined]
        self.cache: pf.Cache | None = None  # once they are stored, for later layers that share them
        self.pools: Pools = {}  # likewise
        self.dense: tuple[Tensor, Tensor] | None = None

    def tensors(self) -> tuple[Tensor, Tensor]:
        """What transformers' own `update` returns."""
        if self.dense is None and self.cache is None:
            self.layer.unpage()
        elif self.dense is None:
            layout, dtypes = self.step.readable(), (self.k.dtype, self.v.dtype)
            self.dense = _read(layout, self.pools, self.site, self.first_column, dtypes)
        assert self.dense is not None
        return self.dense


class Side(Lazy):
    """The keys or the values that `update` returns."""

    def __init__(self, new: NewKeys, number: int) -> None:
        self.new, self.number, self._like = new, number, new.v if number else new.k

    dtype, device = property(lambda side: side._like.dtype), property(lambda side: side._like.device)  # type: ignore[assignment]

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        rows, heads, _, dim = self._like.shape
        return torch.Size([rows, heads, self.new.columns, dim])

    def _make(self) -> Tensor:
        return self.new.tensors()[self.number]

    def tensor(self) -> Tensor:
        return self._make()


def _tensor(name: str) -> property:
    def get(layer: "Paged") -> Any:
        if layer.indexed:
            return layer.lend()[name == "values"].tensor
        return getattr(layer.unpage(), name)

    return property(get, lambda layer, value: setattr(layer.unpage(), name, value))


class Paged(abc.ABC):  # with any other base, Python would not swap a layer's class for it
    """Mixed into the class of a transformers layer, in place, for as long as pages hold its keys and values.

    Whatever needs those as tensors turns it back into that class, so it can be used in every way that the class can.
    The next call on pagefold pages it again. Other state, such as a recurrent one, stays with the class.
    """

    own_class: type
    index: int
    site: Site
    layout: Layout | None  # None only during its first call
    pools: Pools
    step: "PagedStep | None"  # during a call
    new: NewKeys | None  # between `update` and the attention
    lent: list[Watched]
    indexed: bool  # whether it depends on an indexer's state in pages, which no tensor of its class could stand for

    keys, values = _tensor("keys"), _tensor("values")

    @torch.compiler.disable
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if type(key_states) is not Tensor:  # as in 5.17, some layers cache what `expand_kv` returns
            key_states, value_states = made(key_states), made(value_states)
        if self.step is not None:
            if self.new is None and self.step.takes(self, key_states, value_states):
                self.new = new = NewKeys(self, key_states, value_states)
                keys, values = Side(new, 0), Side(new, 1)
                self.step.lent += weakref.ref(keys), weakref.ref(values)
                return keys, values
            self.step.leave(self, f"layer {self.index} caches other keys than one for each of the input's tokens")
        return self.unpage().update(key_states, value_states, *args, **kwargs)

    def get_seq_length(self) -> int:
        return (self.layout.columns if self.layout else 0) + (self.new.k.shape[2] if self.new else 0)

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number of columns goes, and a positive number stays."""
        assert self.layout is not None
        kept = int(tokens_to_remove if tokens_to_remove > 0 else self.layout.columns + tokens_to_remove)
        self._change("crop", tokens_to_remove, self.layout.cropped(max(0, min(kept, self.layout.columns))))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        assert self.layout is not None
        self._change("reorder_cache", beam_idx, self.layout.selected(beam_idx))

    def batch_select_indices(self, indices: Any) -> None:
        assert self.layout is not None
        self._change("batch_select_indices", indices, self.layout.selected(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        assert self.layout is not None
        self._change("batch_repeat_interleave", repeats, self.layout.repeated(repeats))

    def reset(self) -> None:
        self.layout, self.pools, self.new, self.indexed = None, {}, None, False
        self.unpage().reset()

    def initialise(self, k: Tensor, v: Tensor) -> None:
        """The class's own empty tensors stay behind the properties, and remember the dtypes."""
        self._as_own_class("lazy_initialization", k, v)

    def lend(self) -> list[Watched]:
        """Copies of the keys and values, for a layer that cannot leave its pages."""
        if not self.lent:
            self.lent = [Watched(lambda side=side: side) for side in self._tensors()]  # type: ignore[misc]
        return self.lent

    def take_back(self) -> None:
        if any(side.changed() for side in self.lent):
            self._refuse_change()
        self.lent = []

    def unpage(self) -> Any:
        """Returns the layer, which is of its own class again."""
        if self.indexed:
            self._refuse_change()
        new, state = self.new, vars(self)
        if new:
            new.step.leave(self, f"layer {self.index} computes with its cached keys outside the attention function")
        columns = self.layout.columns if self.layout else 0
        state["keys"], state["values"] = self._tensors() if self.layout else (None, None)
        state["is_initialized"] = self.layout is not None
        if "cumulative_length" in state:
            state["cumulative_length"] = columns
        layer: Any = self
        layer.__class__ = self.own_class
        for name in _STATE:
            del state[name]
        if new:
            new.dense = layer.update(new.k, new.v)
        return layer

    def _tensors(self) -> tuple[Tensor, Tensor]:
        assert self.layout is not None
        site, state = (
            next(site for site in self.pools if site.name in (KEYS, TIED) and not site.kind.padding),
            vars(self),
        )
        first = self.layout.first_column(site.kind.window)
        return _read(self.layout, self.pools, site, first, (state["keys"].dtype, state["values"].dtype))

    def _refuse_change(self) -> None:
        raise ValueError(
            f"layer {self.index} of the cache has an indexer's or a compressor's state in its pages, so its keys can "
            "only be read, and only pagefold can continue it, under the same 2-D attention_mask: start a new cache"
        )

    def _change(self, method: str, argument: Any, layout: Layout) -> None:
        assert self.layout is not None
        self.take_back()
        if self.own_class not in _PLAIN and not self.indexed:  # the class changes its other state
            state = vars(self)
            empty = state["keys"], state["values"]
            shape = len(self.layout.real), 1, self.layout.columns, 1
            state["keys"] = state["values"] = empty[0].new_empty((), dtype=torch.uint8).expand(shape)
            try:
                self._as_own_class(method, argument)
            finally:
                state["keys"], state["values"] = empty
        self.layout = layout

    def _as_own_class(self, method: str, *arguments: Any) -> None:
        layer: Any = self
        if "cumulative_length" in vars(self):
            vars(self)["cumulative_length"] = self.get_seq_length()
        paged, layer.__class__ = type(self), self.own_class
        try:
            getattr(layer, method)(*arguments)
        finally:
            layer.__class__ = paged

    def __copy__(self) -> Any:
        """Two layers over one pool would overwrite each other's tokens."""
        return copy.deepcopy(self) if self.indexed else copy.copy(self.unpage())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self.step is not None and not self.indexed:  # a looped model copies layers during a call
            return self.unpage().__reduce_ex__(protocol)
        self.take_back()
        return _blank, (self.own_class,), vars(self) | {"step": None}


def can_page(layer: Any, by_own_forward: bool) -> bool:
    """A forward call of ours never calls `update`, so it serves a class that has its own."""
    plain = getattr(type(layer), "update", None) in (Paged.update, *(each.update for each in _PLAIN))
    return plain or (by_own_forward and isinstance(layer, DynamicLayer))


def page(layer: Any, index: int) -> Paged:
    """As an empty layer. Its tensors are dropped."""
    state, site = vars(layer), Site(Kind(getattr(layer, "sliding_window", None)))
    state.update(zip(_STATE, (type(layer), index, site, None, {}, None, None, [], False), strict=True))
    if layer.is_initialized:
        state["keys"], state["values"] = layer.keys.new_empty(0), layer.values.new_empty(0)
    layer.__class__ = _paged_class(layer.__class__)
    return layer


@functools.cache
def _paged_class(own: Any) -> type:
    members: dict[str, Any] = {"_layer_type": None}  # with one, transformers would register the class
    if issubclass(own, DynamicSlidingWindowLayer):
        members["cumulative_length"] = _tensor("cumulative_length").getter(Paged.get_seq_length)
    return type(f"Paged{own.__name__}", (Paged, own), members)


def _blank(own: type) -> Any:
    return object.__new__(_paged_class(own))


def _read(
    layout: Layout, pools: Pools, site: Site, first: int, dtypes: tuple[torch.dtype, torch.dtype]
) -> tuple[Tensor, Tensor]:
    """`[rows, kv_heads, columns, dim]` from column `first` on. Padding whose keys were not kept gets zeros."""
    pool, dtype = pools[site], torch.promote_types(*dtypes)
    k, v = pf.read(pool, layout.slots(site.kind, first, pool.k.device), dtype=dtype)
    if padding := pools.get(Site(Kind(padding=True), site.name)):
        more = pf.read(padding, layout.slots(Kind(padding=True), first, pool.k.device), dtype=dtype)
        k, v = k + more[0], None if v is None else v + more[1]  # type: ignore[operator]
    if v is None:  # transformers caches a latent as the key, and its rotated part as the value
        k, v = (k, k) if site.name == TIED else k.tensor_split([pool.v.shape[-1]], -1)
    shape = len(layout.real), layout.columns - first
    keys, values = (side.unflatten(0, shape).transpose(1, 2).contiguous() for side in (k, v))
    return keys.to(dtypes[0]), values.to(dtypes[1])
