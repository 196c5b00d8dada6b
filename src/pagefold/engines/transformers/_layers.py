"""A paged cache, as transformers sees it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

import pagefold as pf
from pagefold.engines.transformers._format import Format
from pagefold.engines.transformers._pages import Pages, Site

_LABEL = "_pagefold_label"


@dataclass
class Label:
    """On the keys that `update` returns."""

    site: Site
    values: Tensor
    cache: pf.Cache | None = None  # once they are stored, for later layers that share them


class State:
    """What the layers of a cache share. A forward call counts only once it has succeeded."""

    def __init__(self) -> None:
        self.recording = False  # if so, windows free only what lay behind them at the last crop
        self.reset()

    def reset(self) -> None:
        self.real = np.zeros((0, 0), bool)  # [rows, columns], False for padding
        self.pages: dict[tuple[int | None, int], Pages] = {}  # by window and ratio
        self.layers: set[int | None] = set()  # that hold those columns
        self.format: Format | None = None  # in which they do
        self.settled = 0  # the columns at the last crop
        self.copies = 1  # `generate` has repeated each row this often, and the copies have not parted yet
        self.pending: int | None = None  # the new columns, during a forward call
        self.updated: set[int] = set()  # the layers that have been given them

    @property
    def columns(self) -> int:
        return self.real.shape[1]

    def crop(self, columns: int) -> None:
        lengths = self.real[:, :columns].sum(1)
        if not all(pages.can_continue(lengths) for pages in self.pages.values()):
            raise ValueError(
                f"the cache cannot be cropped to {columns} tokens, since its sliding windows have freed those pages: "
                "call activate_past_recording() on it before the tokens are added"
            )
        self.real, self.settled = self.real[:, :columns], columns

    def select(self, rows: Any) -> None:
        """Keeps the rows that `rows` indexes, in that order and as often as it names them."""
        if self.columns:
            rows = torch.as_tensor(rows).cpu().numpy()
            self.real, self.copies = self.real[rows], 1
            for pages in self.pages.values():
                pages.table = pages.table[rows]


class PagedLayer(CacheLayerMixin):
    """The attention function is not given the cache. So `update` only labels the new keys with their site, and the
    attention function stores them. transformers tells every layer to crop or reorder, and the first does it for all.
    """

    is_sliding = False  # it would only shorten dense masks
    is_croppable = True
    supports_early_init = False

    def __init__(self, state: State, index: int, window: int | None) -> None:
        super().__init__()
        self.state, self.index, self.site = state, index, Site(index, window)

    @torch.compiler.disable  # a graph would drop the label
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.state.pending is None:
            raise ValueError("the cache is paged, but this model does not run on pagefold: start a new cache")
        if self.index in self.state.updated:
            raise ValueError(f"layer {self.index} caches keys twice in one call: keep the model's own attention")
        self.state.updated.add(self.index)
        setattr(key_states, _LABEL, Label(self.site, value_states))
        return key_states, value_states

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing to do: a step makes the pools."""

    def get_seq_length(self) -> int:
        return self.state.columns + (self.index in self.state.updated) * (self.state.pending or 0)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    @property
    def record_past(self) -> bool:
        """transformers stops recording by setting this."""
        return self.state.recording

    @record_past.setter
    def record_past(self, recording: bool) -> None:
        if recording != self.state.recording:
            self.state.recording, self.state.settled = recording, self.state.columns

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def reset(self) -> None:
        self.state.reset()

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a negative number of columns goes, and a positive number stays."""
        if not self.index:
            kept = int(tokens_to_remove if tokens_to_remove > 0 else self.state.columns + tokens_to_remove)
            self.state.crop(max(0, min(kept, self.state.columns)))

    def batch_select_indices(self, indices: Any) -> None:
        if not self.index:
            self.state.select(indices)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(np.arange(len(self.state.real)).repeat(repeats))


def adopt(cache: Any, config: Any) -> State:
    """Gives an empty cache paged layers in place, since its owner expects it to fill. Refuses a foreign one."""
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "an offloaded cache" if type(cache) is DynamicCache else f"a {type(cache).__name__}"
        raise ValueError(
            f"past_key_values is {kind}, but pagefold keeps its own pages: "
            "leave out past_key_values and cache_implementation, or pass an empty DynamicCache. To quantise those "
            "pages, give enable a cache_format"
        )
    if not (cache.layers and isinstance(cache.layers[0], PagedLayer)):
        if cache.get_seq_length():
            raise ValueError(
                f"past_key_values holds {cache.get_seq_length()} tokens that another attention cached: "
                "pass an empty DynamicCache, or one that a model on pagefold filled in the same cache_format"
            )
        state, layers = State(), cache.layers or [None] * config.num_hidden_layers
        state.recording = any(getattr(layer, "record_past", False) for layer in layers)
        cache.layers = [PagedLayer(state, i, getattr(layer, "sliding_window", None)) for i, layer in enumerate(layers)]
        cache.layer_class_to_replicate = None
    return cache.layers[0].state


def label_of(key: Tensor, value: Tensor) -> Label | None:
    """None unless a layer's `update` returned exactly these."""
    label = getattr(key, _LABEL, None)
    return label if label and label.values is value else None
