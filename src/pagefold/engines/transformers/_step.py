"""One forward call's padded batch as pagefold sees it: real tokens only, one row after another."""

from typing import NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._pages import PAGE_SIZE


class _Indices(NamedTuple):
    batch: pf.Batch
    slots: Tensor | None  # None without a cache
    tokens: Tensor | None  # the real ones among the `rows * columns` new tokens; None if all are


class Step:
    """Worked out once on the host, and shared by all layers.

    Args:
        real: bool `[rows, cached + new columns]` on the host, False for padding.
        columns: How many are new.
        page_table: On the host. Without one, the layers' own keys serve as a ragged cache.
    """

    def __init__(self, real: Tensor, columns: int, page_table: Tensor | None) -> None:
        self.shape = (len(real), columns)
        self.paged = page_table is not None
        self.plans: dict[tuple[object, ...], pf.Plan] = {}
        self._real = real
        self._on_device: dict[torch.device, _Indices] = {}

        cached = real.shape[1] - columns
        new = real[:, cached:]
        query_lens, seq_lens = new.sum(1), real.sum(1)
        self._max_query_len, self._max_seq_len = int(query_lens.max()), int(seq_lens.max())
        slots = None
        if page_table is not None:
            positions = ((seq_lens - query_lens)[:, None] + new.cumsum(1) - 1)[new]
            slots = page_table[new.nonzero()[:, 0], positions // PAGE_SIZE].long() * PAGE_SIZE + positions % PAGE_SIZE
        offsets = torch.nn.functional.pad(query_lens.cumsum(0), (1, 0))
        tokens = None if new.all() else new.flatten().nonzero()[:, 0]
        self._on_host = (offsets.int(), seq_lens.int(), page_table, slots, tokens)

    def indices(self, device: torch.device) -> _Indices:
        """A model's layers may lie on several devices."""
        if device not in self._on_device:
            offsets, seq_lens, *optional = self._on_host
            table, slots, tokens = (None if index is None else index.to(device) for index in optional)
            self._on_device[device] = _Indices(pf.Batch(offsets.to(device), seq_lens.to(device), table), slots, tokens)
        return self._on_device[device]

    def pack(self, states: Tensor) -> Tensor:
        """`[rows, heads, columns, dim]` to `[tokens, heads, dim]`."""
        packed, tokens = states.transpose(1, 2).flatten(0, 1), self.indices(states.device).tokens
        return packed if tokens is None else packed.index_select(0, tokens)

    def unpack(self, out: Tensor) -> Tensor:
        """`[tokens, heads, dim]` to `[rows, columns, heads, dim]`, with zeros for padding."""
        tokens = self.indices(out.device).tokens
        if tokens is not None:
            out = out.new_zeros((self.shape[0] * self.shape[1], *out.shape[1:])).index_copy_(0, tokens, out)
        return out.view(*self.shape, *out.shape[1:])

    def plan(self, q: Tensor, cache: pf.Cache, window: int | None) -> pf.Plan:
        """Made by the first layer of each kind."""
        kind = (window, q.shape, q.dtype, q.device, cache.v.shape[-2:])
        if kind not in self.plans:
            if window is not None:
                self._check_window(window)
            batch, mask = self.indices(q.device).batch, pf.Mask(window=window)
            self.plans[kind] = pf.plan(
                q, cache, batch, mask, max_query_len=self._max_query_len, max_seq_len=self._max_seq_len
            )
        return self.plans[kind]

    def _check_window(self, window: int) -> None:
        """transformers measures a window in columns and pagefold in keys. They differ across padding within a row."""
        real = self._real
        if real.shape[1] > window and (real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1) > 1).any():
            raise ValueError(
                f"attention_mask has holes (padding between tokens), which sliding_window={window} would count: "
                "pad on the left only"
            )
