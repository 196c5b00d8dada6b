"""One forward call as pagefold sees it."""

import abc
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

import pagefold as pf
from pagefold.engines.transformers._format import Format
from pagefold.engines.transformers._layers import STAYS_DENSE, Paged, Side, Site, page
from pagefold.engines.transformers._layout import Layout
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._terms import Choice

_Method = TypeVar("_Method", bound=Callable[..., Any])


def once(method: _Method) -> _Method:
    """The first layer to ask a step works the answer out for all."""

    @functools.wraps(method)
    def remembering(step: "PagedStep", *arguments: Any) -> Any:
        try:
            return step.answers[method, arguments]  # a mask's hash is that of its identity
        except KeyError:
            pass
        return step.answers.setdefault((method, arguments), method(step, *arguments))

    return remembering  # type: ignore[return-value]


class View(NamedTuple):
    """What the layers of one kind see."""

    batch: pf.Batch
    mask: pf.Mask
    max_query_len: int
    max_seq_len: int
    blind: Tensor | None = None  # `[rows, new columns, 1]`: the padding that sees no key, if its result may matter


class Step:
    """All that a call needs whose layers attend to transformers' own tensors. A compiler can trace it."""

    def __init__(self) -> None:
        self.dense_plans: list[Any] = []

    def plans(self) -> list[Any]:
        return [plan for each in self.dense_plans for plan in each.plans]


class PagedStep(Step, abc.ABC):
    """A call whose keys go to pages, one request after another. `shape` is the model's `(rows, new columns)`."""

    def __init__(self, shape: tuple[int, int], format: Format | None = None) -> None:
        super().__init__()
        self.shape, self.format = shape, format
        self.one_token_a_row = False  # if so, packing only drops the axis of columns
        self.answers: dict[tuple[object, ...], Any] = {}
        self.lent: list[weakref.ref[Side]] = []
        self._plans: dict[tuple[object, ...], Any] = {}
        self._cache: Any = None
        self._bound: list[Any] = []

    @abc.abstractmethod
    def takes(self, layer: Paged, k: Tensor, v: Tensor) -> bool:
        """Whether these are the layer's keys for the step's tokens."""

    @abc.abstractmethod
    def store(self, layer: Paged | None, site: Site, k: Tensor, v: Tensor | int) -> pf.Cache:
        """Caches `[tokens, kv_heads, dim]`, and returns what to attend to. An int is the `v_dim` of latents.

        Without a layer, the keys are not kept.
        """

    @abc.abstractmethod
    def view(self, layer: Paged | None, site: Site, mask: LayerMask, device: torch.device) -> View | None:
        """The same object for all layers of a kind, or None if pages cannot serve the mask."""

    @abc.abstractmethod
    def terms(self, first_column: int, bias: Any, choice: Choice | None) -> dict[str, Any]:
        """As `attention`'s options, for keys that transformers would count from `first_column`."""

    @abc.abstractmethod
    def readable(self) -> Layout:
        """That of the layers that have stored."""

    def pack(self, states: Tensor) -> Tensor:
        """`[rows, columns, ...]` to `[tokens, ...]`."""
        return states.flatten(0, 1)

    def unpack(self, out: Tensor) -> Tensor:
        return out.unflatten(0, self.shape)

    def plan(self, view: View, q: Tensor, cache: pf.Cache, weights: Any = None) -> Any:
        """For `attention`, or with `weights` for `mla.attention`."""
        v_shape = cache.v.shape
        kind = (id(view), q.shape, q.dtype, v_shape[-2], v_shape[-1], weights and weights[1].shape)
        if kind not in self._plans:
            hints: dict[str, Any] = {"max_query_len": view.max_query_len, "max_seq_len": view.max_seq_len}
            self._plans[kind] = (
                pf.mla.plan(q, cache, weights, view.batch, view.mask)
                if weights
                else pf.plan(q, cache, view.batch, view.mask, **hints)
            )
        return self._plans[kind]

    def plans(self) -> list[Any]:
        return [*self._plans.values(), *super().plans()]

    def leave(self, layer: Paged | None, reason: str) -> None:
        """Before a layer goes on without pages."""
        if self.format:
            self.format.refuse(reason)
        if layer is not None:
            setattr(layer, STAYS_DENSE, True)

    def begin(self, cache: Any, layers: dict[int, Any]) -> None:
        """Takes those layers of the cache, and any that it adds during the call."""
        self._cache, self._replicated = cache, cache.layer_class_to_replicate
        for index, layer in layers.items():
            self._bind(layer, index)
        if self._replicated is DynamicLayer:
            cache.layer_class_to_replicate = lambda: self._bind(DynamicLayer(), len(cache.layers))

    def end(self, succeeded: bool) -> None:
        if self._cache is not None:
            self._cache.layer_class_to_replicate = self._replicated
        for layer in self._layers():
            layer.step = layer.new = None
            if layer.layout is None:
                layer.unpage()

    def _bind(self, layer: Any, index: int) -> Paged:
        paged = layer if isinstance(layer, Paged) else page(layer, index)
        paged.step, paged.index = self, index
        self._bound.append(paged)
        return paged

    def _layers(self) -> list[Paged]:
        return [layer for layer in self._bound if isinstance(layer, Paged) and layer.step is self]
