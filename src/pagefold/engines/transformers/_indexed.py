"""One call of a layer whose forward call is ours, and which keeps an indexer's state in pages beside its keys."""

from typing import Any, NamedTuple

from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._attention import check_call
from pagefold.engines.transformers._layers import Paged, Site
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._padded import PaddedStep
from pagefold.engines.transformers._pages import PAGE_SIZE, Kind
from pagefold.engines.transformers._step import View


class Call(NamedTuple):
    step: PaddedStep
    layer: Paged | None
    site: Site
    view: View
    hidden: Tensor  # packed

    def store(self, site: Site, k: Tensor, v: Tensor | int, slots: Tensor | None = None) -> pf.Cache:
        if self.layer and (held := self.layer.pools.get(site)) and held.k.dtype != k.dtype:
            raise ValueError(
                f"the cache holds {held.k.dtype} but this call computes in {k.dtype}, and an indexer's pages cannot "
                "be converted: use one autocast setting throughout, or start a new cache"
            )
        if self.layer:
            self.layer.indexed = True
        return self.step.store(self.layer, site, k, v, slots)

    def angles(self, rope: tuple[Tensor, Tensor]) -> list[Tensor]:
        """The new tokens' cosines and sines. Some models give the cached tokens' too."""
        rows, columns = self.step.shape
        return [self.step.pack(angle[:, -columns:].expand(rows, -1, -1)) for angle in rope]

    def plan_for_blocks(self, q: Tensor, cache: pf.Cache) -> pf.Plan:
        """Its tokens have the positions that the indexer gave them, which decide their unfinished blocks."""
        return self.step.plan(self.step.causal_view(self.site.kind, q.device), q, cache)

    def compress(self, name: str, values: Tensor, gates: Tensor, ratio: int, bias: Tensor | None) -> Any:
        """The entries that the step completes, from each token's `[tokens, 1 or 2, dim]`."""
        step, device = self.step, values.device
        freed = self.site.kind.window  # or else a crop may go back to any token
        kind = Kind(freed and max(freed, values.shape[1] * ratio))
        state, table = self.store(Site(kind, f"{name} state"), values, gates), step.batch(Kind(None, ratio), device)
        assert table.page_table is not None
        tokens = step.batch(kind, device)
        return pf.compress(state, tokens, table.page_table, PAGE_SIZE, ratio=ratio, tokens=len(values), bias=bias)

    def store_entries(self, name: str, entries: Tensor, slots: Tensor, ratio: int) -> tuple[pf.Cache, pf.Batch]:
        """`[entries, 1, dim]`. The batch is an indexer's."""
        cache = self.store(Site(Kind(None, ratio), f"{name} entries"), entries, entries.shape[2], slots)
        return cache, self.step.queries(Kind(None, ratio), entries.device)


def begin(module: Any, hidden: Tensor, mask: Any, kwargs: dict[str, Any]) -> Call | None:
    """Checks the call, and packs its tokens. None if pages cannot serve it."""
    cache, step = kwargs.pop("past_key_values", kwargs.pop("cache", None)), kwargs.pop("pagefold_step", None)
    if not isinstance(step, PaddedStep) or hidden.shape[:2] != step.shape:
        return None
    layer = None if cache is None else _layer_of(cache, module.layer_idx)
    if cache is not None and not (isinstance(layer, Paged) and layer.step is step and step.awaits(layer)):
        return None
    if layer is not None and step.before.columns and not layer.indexed:
        return None  # its own forward call filled the cache
    if isinstance(mask, Tensor) and mask.ndim == 2:  # some pass only the padding, or a running count of real tokens
        mask = step.causal_mask()
    site = Site() if layer is None else layer.site
    packed = kwargs.get("cu_seq_lens_q") is not None
    if packed or not (
        isinstance(mask, LayerMask) and mask.plain and (view := step.view(layer, site, mask, hidden.device))
    ):
        return None
    check_call(module, module.attention_dropout if module.training else 0.0, kwargs)
    return Call(step, layer, site, view, step.pack(hidden))


def _layer_of(cache: Any, index: int) -> Any:
    while cache.layer_class_to_replicate and len(cache.layers) <= index:  # as its `update` does
        cache.layers.append(cache.layer_class_to_replicate())
    return cache.layers[index]
