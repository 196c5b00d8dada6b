"""The layers of a paged cache, as transformers sees them."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

import pagefold as pf
from pagefold.engines.transformers._pages import PAGE_SIZE, PageTable

_ORIGIN = "_pagefold_origin"


class PagedLayer(CacheLayerMixin):
    """One layer's pool of pages.

    The attention function is not given the cache. So `update` only labels the new keys with this layer, and the
    attention function, which knows the step, stores them.
    """

    is_sliding = False  # a windowed layer keeps all its pages too
    is_croppable = True
    supports_early_init = False

    def __init__(self, table: PageTable, first: bool) -> None:
        super().__init__()
        self.table = table
        self.pool: pf.Cache | None = None
        self._first = first  # transformers tells every layer to reorder its rows, but there is one table
        self._columns = 0
        self._unstored = False  # from `update` until `store`

    @torch.compiler.disable  # a graph would drop the label
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._unstored or self._columns + key_states.shape[-2] != self.table.columns:
            raise ValueError(
                "the cache is paged, but this model does not run on pagefold or an earlier call failed midway: "
                "start a new cache"
            )
        self._columns, self._unstored = self.table.columns, True
        labelled = key_states.view(key_states.shape)
        setattr(labelled, _ORIGIN, (self, value_states))
        return labelled, value_states

    def store(self, k: Tensor, v: Tensor, slots: Tensor) -> pf.Cache:
        """Writes the step's tokens, `[tokens, kv_heads, dim]`, once however many layers share them."""
        if self.pool is None:
            self.pool = self._empty_pool(k, v)
        if self._unstored:
            pf.append(self.pool, k, v, slots)
            self._unstored = False
        return self.pool

    def follow_table(self, copies: list[tuple[int, int]]) -> None:
        """Grows the pool to the table's capacity, and copies pages as (from, to)."""
        if self.pool is None:
            return
        if (held := self.pool.k.shape[0]) < self.table.capacity:
            grown = self._empty_pool(self.pool.k, self.pool.v)
            grown.k[:held], grown.v[:held] = self.pool.k, self.pool.v
            self.pool = grown
        for shared, own in copies:
            with torch.inference_mode():  # the pool may have been made in it
                self.pool.k[own], self.pool.v[own] = self.pool.k[shared], self.pool.v[shared]

    def _empty_pool(self, k: Tensor, v: Tensor) -> pf.Cache:
        return pf.Cache(*(side.new_empty((self.table.capacity, PAGE_SIZE, *side.shape[-2:])) for side in (k, v)))

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing to do: `store` makes the pool."""

    def get_seq_length(self) -> int:
        return self._columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._columns + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.pool, self._columns, self._unstored = None, 0, False

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a negative number of columns goes, and a positive number stays."""
        kept = int(tokens_to_remove if tokens_to_remove > 0 else self._columns + tokens_to_remove)
        self._columns = max(0, min(kept, self._columns))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._first and self._columns:
            self.table.select(torch.as_tensor(indices))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.table.pages)).repeat_interleave(repeats))


def adopt(cache: Any, layers: int) -> None:
    """Gives an empty cache paged layers in place, since its owner expects it to fill. Refuses a foreign one."""
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "an offloaded cache" if type(cache) is DynamicCache else f"a {type(cache).__name__}"
        raise ValueError(
            f"past_key_values is {kind}, but pagefold keeps its own pages: "
            "leave out past_key_values and cache_implementation, or pass an empty DynamicCache"
        )
    if not cache.get_seq_length():
        table = PageTable()
        cache.layers = [PagedLayer(table, first=index == 0) for index in range(len(cache.layers) or layers)]
        cache.layer_class_to_replicate = None
    if not isinstance(cache.layers[0], PagedLayer):
        raise ValueError(
            f"past_key_values holds {cache.get_seq_length()} tokens that another attention cached: "
            "pass an empty DynamicCache, or one that a model on pagefold filled"
        )


def make_room(cache: Any, real: Tensor) -> Tensor:
    """Finds pages in an adopted cache for the tokens that `real` adds, and returns the page table."""
    table = cache.layers[0].table
    table.truncate(cache.get_seq_length())  # frees what was cropped, or reserved for a call that was then refused
    copies = table.extend(real)
    for layer in cache.layers:
        layer.follow_table(copies)
    return table.as_tensor()


def layer_of(key: Tensor, value: Tensor) -> PagedLayer | None:
    """The layer whose `update` returned exactly these."""
    layer, its_value = getattr(key, _ORIGIN, (None, None))
    return layer if its_value is value else None
