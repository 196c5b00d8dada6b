"""A forward call on a rectangular batch, over pages of our own."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionCacheLayerMixin
from transformers.masking_utils import causal_mask_function

import pagefold as pf
from pagefold._core.next_layers import NextLayers
from pagefold.engines.transformers._layers import KEYS, TIED, NewKeys, Paged, Site
from pagefold.engines.transformers._layout import Layout
from pagefold.engines.transformers._lazy import made
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._pages import Kind, Move, Pages, batch_of, empty_pool, slots_of, upload
from pagefold.engines.transformers._requests import Requests, Tokens, real_tokens
from pagefold.engines.transformers._step import PagedStep, View, once
from pagefold.engines.transformers._terms import ByDistance, Choice

LayerKind = tuple[Site, LayerMask, float, float | None]  # with the scale and the soft cap
_PADDING = Kind(padding=True)


class PaddedStep(PagedStep):
    """Takes layers from the layout `before` to `after`. `real` and `padding` are the new columns' part of a layout.

    Padding after a row's first token attends, as in eager attention, and its keys lie apart from the real ones. Of the
    copies that `generate` makes of a prompt, only the first is stored and attended to.
    """

    def __init__(self, before: Layout, real: np.ndarray, padding: np.ndarray, recording: bool = False) -> None:
        super().__init__(real.shape, before.format)  # type: ignore[arg-type]
        real, padding = np.hstack([before.real, real]), np.hstack([before.padding, padding])
        settled = before.settled if recording else real.shape[1]
        self.before, self.after = before, replace(before, real=real, padding=padding, pages={}, settled=settled)
        self._peaks: list[tuple[str, float, Tensor]] = []
        self._copies, self._cached, self._recording = before.copies, before.columns, recording
        self._tokens = Tokens(real[:: self._copies], padding[:: self._copies], self._cached)
        self._has_padding = not self._tokens.is_real.all()
        self.one_token_a_row = self.shape[1] == 1 and len(self._tokens.rows) == len(real)
        self.repeats = self.one_token_a_row and self._cached > 0 and not (self._has_padding or self.format)
        self._next_layers: dict[LayerKind, NextLayers] = {}

    def positions(self, device: torch.device) -> Tensor:
        """`[rows, new columns]`, not counting padding."""
        return self.unpack(pf.indices.positions(self.queries(Kind(), device), tokens=len(self._tokens.rows)))

    @once
    def causal_mask(self) -> LayerMask:
        rows, columns = self.after.real.shape
        sizes = {"batch_size": rows, "q_length": self.shape[1], "kv_length": columns, "q_offset": self._cached}
        return LayerMask(causal_mask_function, torch.from_numpy(self.after.real), sizes)

    def pack(self, states: Tensor) -> Tensor:
        packed, tokens = super().pack(states[:: self._copies]), self._present(states.device)
        return packed if tokens is None else packed.index_select(0, tokens)

    def unpack(self, out: Tensor) -> Tensor:
        """Padding before a row's first token gets zeros."""
        shape = self._tokens.present.shape
        if (tokens := self._present(out.device)) is not None:
            out = out.new_zeros((shape[0] * shape[1], *out.shape[1:])).index_copy_(0, tokens, out)
        out = out.unflatten(0, shape)
        return out if self._copies == 1 else out.repeat_interleave(self._copies, 0)

    def awaits(self, layer: Paged) -> bool:
        """Whether the layer holds the earlier columns, and no more."""
        return layer.layout is self.before if self._cached else layer.layout is not self.after

    def takes(self, layer: Paged, k: Tensor, v: Tensor) -> bool:
        shaped = type(k) is type(v) is Tensor and k.ndim == 4 and k.shape[:3] == v.shape[:3]
        return shaped and (k.shape[0], k.shape[2]) == self.shape and self.awaits(layer)

    def store(
        self, layer: Paged | None, site: Site, k: Tensor, v: Tensor | int, slots: Tensor | None = None
    ) -> pf.Cache:
        """Entries, which stand for several tokens, come with their `slots`."""
        if layer is not None:
            self._enter(layer, k, v)
        if self.format and not isinstance(v, int):
            self._peaks += self.format.peaks(k, v)
        if self._has_padding and layer is not None and site.name in (KEYS, TIED):
            self._append(layer, Site(_PADDING, site.name), k, v, None)
        return self._append(layer, site, k, v, slots)

    def remember(self, kind: LayerKind, q: Tensor, k: Tensor, v: Tensor, cache: pf.Cache, plan: pf.Plan) -> None:
        """The first layer of its kind has stored and attended so."""
        if kind not in self._next_layers:
            self._next_layers[kind] = NextLayers(q, k, v, cache, self._slots(kind[0].kind, k.device), plan, kind[2:])

    def repeat(self, kind: LayerKind, new: NewKeys, query: Tensor) -> Tensor | None:
        """Stores and attends as that layer did. None if there was none, or this one differs from it."""
        layer, next_layers = new.layer, self._next_layers.get(kind)
        if next_layers is None or self._moves_pools() or (cache := layer.pools.get(new.site)) is None:
            return None
        if (out := next_layers(query.squeeze(2), new.k.squeeze(2), new.v.squeeze(2), cache)) is None:
            return None
        layer.new, layer.layout, new.cache, new.pools = None, self.after, cache, layer.pools
        return out.unsqueeze(1)

    @once
    def batch(self, kind: Kind, device: torch.device) -> pf.Batch:
        """Of the tokens that the kind holds."""
        counts = self._counts(kind)
        return batch_of(counts[:, -1] - counts[:, self._cached], counts[:, -1], self._table(kind), device)

    @once
    def queries(self, kind: Kind, device: torch.device) -> pf.Batch:
        """Of all packed tokens, as an indexer takes it: causal, with no first key."""
        return self._batch_of(self._tokens.causal(), kind, device) if self._has_padding else self.batch(kind, device)

    @once
    def causal_view(self, kind: Kind, device: torch.device) -> View:
        return View(self.queries(kind, device), pf.Mask(), self.shape[1], int(self._tokens.before[:, -1].max()))

    def view(self, layer: Paged | None, site: Site, mask: LayerMask, device: torch.device) -> View | None:
        return self._view(site.kind, mask, device)

    def terms(self, first_column: int, bias: Any, choice: Choice | None) -> dict[str, Any]:
        options: dict[str, Any] = {}
        shifted = first_column or not self.after.real.all()  # so keys are not numbered as their columns are
        if isinstance(bias, ByDistance) and not bias.changed() and not self.after.padding.any():
            options["bias"] = pf.Bias(self.pack(bias.terms.transpose(1, 2)), "distance")
        elif bias is not None:
            values = self.pack(made(bias).expand(self.shape[0], -1, self.shape[1], -1).transpose(1, 2))
            if shifted:
                values = values.gather(2, self._columns(first_column, values.device).expand(-1, values.shape[1], -1))
            options["bias"] = pf.Bias(values, "position")
        if choice:
            ids, size = self.pack(choice.ids), choice.size
            if shifted:
                keys, rows = self._keys(first_column, ids.device)
                columns = (ids[..., None] * size + torch.arange(size, device=ids.device)).flatten(2)
                ids, size = keys[rows[:, None, None], columns.clamp(-1, keys.shape[1] - 1)], 1
            options["blocks"] = pf.Blocks(ids, size)
        return options

    def readable(self) -> Layout:
        return self.after

    def end(self, succeeded: bool) -> None:
        """A call counts only once it has succeeded. A recurrent state cannot be set back, so its cache stays in use."""
        try:
            if succeeded:
                succeeded = False
                self._finish()
                succeeded = True
        finally:
            layers = self._layers()
            if not succeeded:
                self._undo()
            super().end(succeeded)
            if not succeeded and self._cached and self._has_recurrent_state():
                for layer in (each for each in layers if isinstance(each, Paged)):
                    layer.step = self

    def _has_recurrent_state(self) -> bool:
        linear = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in self._cache.layers)
        return linear or hasattr(self._cache, "linear_cache")  # MiniMax's

    def _finish(self) -> None:
        if self.format and self._peaks:
            self.format.check_peaks(self._peaks)
        for layer in self._layers():
            if layer.new:  # it cached keys and did not attend
                layer.unpage()
        for lent in self.lent:
            if (side := lent()) is not None:  # the model's output holds it, and the pages are about to change
                side.tensor()

    def _undo(self) -> None:
        earlier = self.after.cut(self._cached, self.before.settled)
        for layer in self._layers():
            if not self._cached:
                layer.layout, layer.pools, layer.indexed = None, {}, False
            elif layer.layout in (self.before, self.after):
                self._move(layer)
                layer.layout = earlier

    def _enter(self, layer: Paged, k: Tensor, v: Tensor | int) -> None:
        new, layer.new = layer.new, None
        if layer.layout is None and not layer.is_initialized:  # type: ignore[attr-defined]
            layer.initialise(*((new.k, new.v) if new else (k, k if isinstance(v, int) else v)))
        self._move(layer)

    def _move(self, layer: Paged) -> None:
        if layer.layout is not self.after:
            if not self._cached or self._moves_pools():
                pools = layer.pools.items() if self._cached else ()
                layer.pools = {site: self._advance(site.kind).applied(pool, self.format) for site, pool in pools}
            layer.layout = self.after

    @once
    def _moves_pools(self) -> bool:
        return any(self._advance(kind).is_needed for kind in self.before.pages)

    def _append(self, layer: Paged | None, site: Site, k: Tensor, v: Tensor | int, slots: Tensor | None) -> pf.Cache:
        pools, latent = {} if layer is None else layer.pools, isinstance(v, int)
        if (pool := pools.get(site)) is None:
            if self._counts(site.kind)[:, self._cached].any():
                raise ValueError(f"the cache lacks a layer's earlier {site.name}: start a new cache")
            v_dim = v if isinstance(v, int) else v.shape[-1]
            capacity = self._advance(site.kind).capacity
            pool = pools[site] = empty_pool(capacity, k, k.shape[-1], v_dim, latent, self.format)
        slots = self._slots(site.kind, k.device) if slots is None else slots
        pf.append(pool, k, None if isinstance(v, int) else v, slots)
        return pool

    @once
    def _present(self, device: torch.device) -> Tensor | None:
        """The packed ones among the new columns, or None if all are."""
        present = self._tokens.present
        return None if present.all() else torch.as_tensor(np.flatnonzero(present), device=device)

    @once
    def _counts(self, kind: Kind) -> np.ndarray:
        """The tokens that the kind holds before each column."""
        if not kind.padding:
            return self._tokens.before
        return np.pad(self.after.padding[:: self._copies].cumsum(1), ((0, 0), (1, 0)))

    @once
    def _advance(self, kind: Kind) -> Move:
        pages = self.before.pages.get(kind) or Pages(kind, np.full((self.shape[0], 0), -1, np.int32))
        counts, settled = self._counts(kind), self.before.settled if self._recording else self._cached
        held = counts[:, self._cached]
        self.after.pages[kind], move = pages.advanced(counts[:, settled], held, counts[:, -1], self._copies)
        return move

    def _table(self, kind: Kind) -> np.ndarray:
        self._advance(kind)
        return self.after.pages[kind].table[:: self._copies]

    @once
    def _slots(self, kind: Kind, device: torch.device) -> Tensor:
        return slots_of(self.batch(kind, device), self._tokens.is_real != kind.padding)

    @once
    def _view(self, kind: Kind, mask: LayerMask, device: torch.device) -> View | None:
        mask.describe()
        reach, real = mask.window or mask.chunk, self.after.real
        if not mask.causal or (kind.window and self._cached >= kind.window and not (reach and reach <= kind.window)):
            return None
        sizes = mask.first_column + mask.lead, mask.shape[2], mask.first_column + mask.shape[3]
        if sizes != (self._cached, self.shape[1], real.shape[1]):
            return None
        if (given := real_tokens(mask.padding, *real.shape)) is None or not np.array_equal(given, real):
            return None
        if (requests := self._tokens.under(mask)) is None:
            return None
        longest = int(requests.new.max()), int(requests.lengths.max())
        return View(self._batch_of(requests, kind, device), mask.rule(), *longest, self._blind(requests, device))

    def _blind(self, requests: Requests, device: torch.device) -> Tensor | None:
        """`generate` continues from right padding, whose mean of all values takes in the left padding's."""
        if not self._has_padding:
            return None
        blind = ~self._tokens.present
        blind[self._tokens.present] = (requests.first_key >= requests.lengths).repeat(requests.new)
        return torch.from_numpy(blind.repeat(self._copies, 0)[..., None]).to(device) if blind.any() else None

    def _batch_of(self, requests: Requests, kind: Kind, device: torch.device) -> pf.Batch:
        if requests.first_key is None and requests.spans is None and not self._has_padding:
            return self.batch(kind, device)
        return requests.batch(self._table(kind), device)

    @once
    def _columns(self, first_column: int, device: torch.device) -> Tensor:
        """`[tokens, 1, keys]`: the column of each key of a token's row, counted from `first_column`."""
        columns = np.argsort(~self._tokens.real, 1, kind="stable")[:, : max(1, self._tokens.before[:, -1].max())]
        return upload(np.maximum(columns - first_column, 0), device).long()[self._tokens.rows, None]

    @once
    def _keys(self, first_column: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The key in each column from `first_column` on, or -1, and then one more -1. And each token's row."""
        keys = np.where(self._tokens.real, self._tokens.before[:, :-1], -1)[:, first_column:]
        return upload(np.pad(keys, ((0, 0), (0, 1)), constant_values=-1), device), upload(self._tokens.rows, device)
