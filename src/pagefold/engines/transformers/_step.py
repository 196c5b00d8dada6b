"""One forward call as pagefold sees it: real tokens only, one request after another."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._format import Format
from pagefold.engines.transformers._layers import State
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._pages import PAGE_SIZE, Pages, Site

_Method = TypeVar("_Method", bound=Callable[..., Any])


def once(method: _Method) -> _Method:
    """The first layer to ask a step works the answer out for all."""

    @functools.wraps(method)
    def remembering(step: "Step", *arguments: Any) -> Any:
        try:
            return step.answers[method, arguments]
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


class Step(abc.ABC):
    """`shape` is the model's `(rows, new columns)`. `state` is None in a call without a cache."""

    def __init__(self, shape: tuple[int, int], state: State | None, format: Format | None = None) -> None:
        self.shape, self.state, self.format = shape, state, format
        self.one_token_a_row = False  # if so, packing only drops the axis of columns
        self.plans: dict[tuple[object, ...], Any] = {}
        self.answers: dict[tuple[object, ...], Any] = {}
        self.stored: set[int | None] = set()  # the layers whose keys were

    @abc.abstractmethod
    def store(self, site: Site, k: Tensor, v: Tensor | int) -> pf.Cache:
        """Caches `[tokens, kv_heads, dim]`, and returns what to attend to. An int is the `v_dim` of latents."""

    @abc.abstractmethod
    def view(self, site: Site, mask: LayerMask, device: torch.device) -> View:
        """The same object for all layers of a kind. A model's layers may lie on several devices."""

    def pack(self, states: Tensor) -> Tensor:
        """`[rows, columns, ...]` to `[tokens, ...]`."""
        return states.flatten(0, 1)

    def unpack(self, out: Tensor) -> Tensor:
        return out.unflatten(0, self.shape)

    def plan(self, site: Site, mask: LayerMask, q: Tensor, cache: pf.Cache, weights: Any = None) -> Any:
        """For `attention`, or with `weights` for `mla.attention`."""
        view = self.view(site, mask, q.device)
        v_shape = cache.v.shape
        kind = (id(view), q.shape, q.dtype, v_shape[-2], v_shape[-1], weights and weights[1].shape)
        if kind not in self.plans:
            hints: dict[str, Any] = {"max_query_len": view.max_query_len, "max_seq_len": view.max_seq_len}
            self.plans[kind] = (
                pf.mla.plan(q, cache, weights, view.batch, view.mask)
                if weights
                else pf.plan(q, cache, view.batch, view.mask, **hints)
            )
        return self.plans[kind]

    def commit(self) -> None:
        """After the last layer."""
        if self.state and (bypassed := self.state.updated - self.stored):
            raise ValueError(f"layer {min(bypassed)} caches keys but attends by itself: keep the model's own attention")


class PaddedStep(Step):
    """A rectangular batch. `real` is bool `[rows, cached + new columns]`, False for padding.

    Of the copies that `generate` makes of a prompt, only the first is stored and attended to.
    """

    def __init__(self, real: np.ndarray, columns: int, state: State | None, format: Format | None) -> None:
        super().__init__((len(real), columns), state, format)
        self._peaks: list[tuple[str, float, Tensor]] = []
        self._all_rows, self._cached = real, real.shape[1] - columns
        self._copies = state.copies if state else 1
        self._real = real[:: self._copies]
        self._before = np.zeros((len(self._real), real.shape[1] + 1), np.int32)  # real tokens before each column
        self._real.cumsum(1, out=self._before[:, 1:])
        self._held, self._wanted = self._before[:, self._cached], self._before[:, -1]
        self._rows, new = self._real[:, self._cached :].nonzero()  # of each token, as are the next two
        self._columns = new + self._cached
        self._positions = self._before[self._rows, self._columns]
        self.one_token_a_row = columns == 1 and len(new) == len(real)

    def positions(self, device: torch.device) -> Tensor:
        """`[rows, new columns]`, not counting padding, which gets 0."""
        return self.unpack(pf.indices.positions(self._requests(device), tokens=len(self._rows)))

    @once
    def causal_mask(self) -> LayerMask:
        return LayerMask(torch.from_numpy(self._all_rows))

    def pack(self, states: Tensor) -> Tensor:
        packed, tokens = super().pack(states[:: self._copies]), self._tokens(states.device)
        return packed if tokens is None else packed.index_select(0, tokens)

    def unpack(self, out: Tensor) -> Tensor:
        """Padding gets zeros."""
        shape = len(self._real), self.shape[1]
        if (tokens := self._tokens(out.device)) is not None:
            out = out.new_zeros((shape[0] * shape[1], *out.shape[1:])).index_copy_(0, tokens, out)
        out = out.unflatten(0, shape)
        return out if self._copies == 1 else out.repeat_interleave(self._copies, 0)

    def store(self, site: Site, k: Tensor, v: Tensor | int, slots: Tensor | None = None) -> pf.Cache:
        """Entries, which stand for several tokens, come with their `slots`."""
        pages, _ = self._pages(site.window, site.ratio)
        if (pool := pages.pools.get(site)) is None:
            if self._cached:
                raise ValueError(f"the cache lacks the earlier {site.name} of layer {site.layer}: start a new cache")
            pool = pages.empty_pool(k, k.shape[-1], v if isinstance(v, int) else v.shape[-1], isinstance(v, int))
            if self.state:
                pages.pools[site] = pool
        slots = self._slots(site.window, k.device) if slots is None else slots
        pf.append(pool, k, None if isinstance(v, int) else v, slots)
        if self.format and not isinstance(v, int):
            self._peaks += self.format.peaks(k, v)
        self.stored.add(site.layer)
        return pool

    def batch(self, site: Site, device: torch.device) -> pf.Batch:
        return self._batch(site.window, site.ratio, device)

    def view(self, site: Site, mask: LayerMask, device: torch.device) -> View:
        return self._view(site.window, mask, device)

    def commit(self) -> None:
        super().commit()
        if self.format and self._peaks:
            self.format.check_peaks(self._peaks)
        if self.state:
            if self._cached and self.stored != self.state.layers:
                raise ValueError("the cache was filled by other layers than ran in this call: start a new cache")
            self.state.real, self.state.layers, self.state.format = self._all_rows, self.stored, self.format

    @once
    def _tokens(self, device: torch.device) -> Tensor | None:
        """The real ones among the new tokens, or None if all are."""
        new = self._real[:, self._cached :]
        return None if new.all() else torch.as_tensor(np.flatnonzero(new), device=device)

    @once
    def _pages(self, window: int | None, ratio: int) -> tuple[Pages, np.ndarray]:
        state = self.state or State()
        if not self._cached or (window, ratio) not in state.pages:
            state.pages[window, ratio] = Pages(self.shape[0], window, ratio, self.format)
        pages, settled = state.pages[window, ratio], self._before[:, state.settled] if state.recording else self._held
        return pages, pages.advance(settled, self._held, self._wanted, self._copies)

    @once
    def _slots(self, window: int | None, device: torch.device) -> Tensor:
        return pf.indices.slots(self._batch(window, 1, device), PAGE_SIZE, tokens=len(self._rows))

    @once
    def _requests(self, device: torch.device) -> pf.Batch:
        """Without a table."""
        offsets = np.append(0, (self._wanted - self._held).cumsum())
        return pf.Batch(_upload(offsets, device), _upload(self._wanted, device))

    @once
    def _batch(self, window: int | None, ratio: int, device: torch.device) -> pf.Batch:
        requests = self._requests(device)
        return pf.Batch(requests.query_offsets, requests.seq_lens, _upload(self._pages(window, ratio)[1], device))

    @once
    def _view(self, kept: int | None, mask: LayerMask, device: torch.device) -> View:
        rule, reach = mask.rule(), mask.window or mask.chunk
        if kept and self._cached >= kept and not (reach and reach <= kept):
            raise ValueError(
                f"a layer sees further back than the {kept} tokens that its config has it cache: "
                "pass past_key_values=DynamicCache(), which keeps all"
            )
        if not np.array_equal(real_tokens(mask.padding, *self._all_rows.shape), self._all_rows):
            raise ValueError("the model changes its attention_mask, which pagefold cannot follow: keep its attention")
        batch, longest = self._batch(kept, 1, device), int(self._wanted.max())
        spans = None if mask.blocks is None else self._spans(mask.blocks, device)
        first = self._first_keys(mask)
        if first is None:
            batch = pf.Batch(batch.query_offsets, batch.seq_lens, batch.page_table, spans=spans)
            return View(batch, rule, int((self._wanted - self._held).max()), longest)
        if spans is not None:
            raise ValueError(
                f"attention_mask has holes (padding between tokens) within sliding_window={mask.window} of a call "
                "with images: pad on the left only"
            )
        alone = np.arange(len(first) + 1), self._positions + 1, self._pages(kept, 1)[1][self._rows]
        batch = pf.Batch(*(_upload(index, device) for index in alone), first_key=_upload(first, device))
        return View(batch, pf.Mask(), 1, longest)  # each token is a request

    def _first_keys(self, mask: LayerMask) -> np.ndarray | None:
        """Windows and chunks count columns in transformers, and keys in pagefold. If padding between tokens makes the
        two differ, this is the first key that each token sees."""
        if mask.window:
            column, key = (np.maximum(at + 1 - mask.window, 0) for at in (self._columns, self._positions))
        elif mask.chunk:
            column = self._columns - (self._columns - self._real.argmax(1)[self._rows]) % mask.chunk
            key = self._positions - self._positions % mask.chunk
        else:
            return None
        first = self._before[self._rows, column]
        return None if np.array_equal(first, key) else first

    def _spans(self, blocks: Tensor, device: torch.device) -> Tensor | None:
        """The blocks that hold new tokens, as `[rows, spans, 2]`."""
        found: list[list[tuple[int, int]]] = []
        for numbers, real, held in zip(blocks.cpu().numpy()[:: self._copies], self._real, self._held, strict=True):
            numbers = numbers[: len(real)][real]
            members = [np.flatnonzero(numbers == number) for number in np.unique(numbers[held:]) if number >= 0]
            if any(keys[0] < held or keys[-1] - keys[0] >= len(keys) for keys in members):
                raise ValueError(
                    "tokens that see each other, such as an image's, lie apart or are split between calls: "
                    "pass them side by side in one call, without prefill_chunk_size"
                )
            found.append([(keys[0], keys[-1] + 1) for keys in members])
        most = max(map(len, found))
        return _upload(np.array([row + [(0, 0)] * (most - len(row)) for row in found]), device) if most else None


def real_tokens(attention_mask: Any, rows: int, columns: int) -> np.ndarray:
    """A padding mask as bool `[rows, columns]` on the host."""
    if attention_mask is None:
        return np.ones((rows, columns), bool)
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        tensor = isinstance(attention_mask, Tensor)
        raise ValueError(
            f"attention_mask is a {f'{attention_mask.ndim}-D tensor' if tensor else type(attention_mask).__name__}, "
            'but pagefold takes no custom mask: pass a 2-D padding mask, or use "sdpa" attention'
        )
    if attention_mask.shape != (rows, columns):
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}: "
            f"pass {[rows, columns]}, with a column for each cached and each new token"
        )
    return (attention_mask.cpu() != 0).numpy()


def _upload(index: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(index.astype(np.int32)).to(device)
