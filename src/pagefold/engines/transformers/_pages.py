"""A page table on the host, and the pools that it describes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._format import Format

PAGE_SIZE = 16


class Site(NamedTuple):
    """Names a pool. Those with the same window and ratio share a page table."""

    layer: int | None = None  # None in a call without a cache, whose pools are not kept
    window: int | None = None  # tokens that lie further back are freed
    ratio: int = 1  # tokens to a slot
    name: str = "keys"


class Pages:
    """A page is free if the table does not name it. Rows may share pages, which are copied before they are written.

    transformers counts a row's columns, padding included. Lengths here count real tokens, which alone take slots.
    """

    def __init__(self, rows: int, window: int | None, ratio: int, format: Format | None) -> None:
        self.table = np.full((rows, 0), -1, np.int32)
        self.capacity = 0
        self.pools: dict[Site, pf.Cache] = {}
        self._window, self._ratio, self._format = window, ratio, format

    def advance(self, settled: np.ndarray, held: np.ndarray, wanted: np.ndarray, copies: int) -> np.ndarray:
        """Gives each row pages of its own for the tokens from `held` to `wanted`, and returns the table.

        Pages past `held` are freed, and so are those that the window has left at `settled`. The arguments and the
        result have one row for each `copies` equal rows of the table.
        """
        held, wanted = held[:, None] // self._ratio, wanted[:, None] // self._ratio
        starts = np.arange(0, max(wanted.max(), 1), PAGE_SIZE)
        ends, known = starts + PAGE_SIZE, self.table[::copies, : len(starts)]
        table = np.full((len(held), len(starts)), -1, np.int32)
        table[:, : known.shape[1]] = known
        table[(starts >= held) | (ends <= self._first_seen(settled)[:, None])] = -1
        users = np.bincount(table[table >= 0], minlength=self.capacity + 1)  # the last is that of -1
        fresh = (wanted > held) & (ends > held) & (starts < wanted) & (users[table] != 1)

        used, kept = np.flatnonzero(users), None
        needed = len(used) + int(fresh.sum())
        ample = needed + needed // 4 + len(table)  # resizing copies the pools, so it leaves room
        if not max(needed, 1) <= self.capacity <= 2 * ample:
            table[table >= 0] = np.searchsorted(used, table[table >= 0])
            self.capacity, kept, used = ample, used, np.arange(len(used))
        shared = table[fresh]
        table[fresh] = own = np.delete(np.arange(self.capacity), used)[: len(shared)]
        self.table = table.repeat(copies, 0)
        self._move(kept, shared[shared >= 0], own[shared >= 0])
        return table

    def can_continue(self, lengths: np.ndarray) -> bool:
        """Whether rows that were cut to `lengths` have the pages that their next tokens see."""
        first = self._first_seen(lengths)
        rows = np.flatnonzero(first < lengths // self._ratio)
        return bool((self.table[rows, first[rows] // PAGE_SIZE] >= 0).all())

    def empty_pool(self, like: Tensor, key_dim: int, value_dim: int, latent: bool) -> pf.Cache:
        """With the KV heads and the device of `like`, and its dtype unless there is a format."""
        places = self.capacity, PAGE_SIZE, like.shape[-2]
        if self._format:
            self._format.check_widths(key_dim, value_dim)  # `enable` knows only those that a layer declares
            return pf.Cache.zeros((*places, key_dim), self._format.given, v_dim=value_dim, device=like.device)
        k = like.new_empty((*places, key_dim))
        return pf.Cache.latent(k.squeeze(2), value_dim) if latent else pf.Cache(k, like.new_empty((*places, value_dim)))

    def _first_seen(self, lengths: np.ndarray) -> np.ndarray:
        return np.maximum(lengths + 1 - self._window, 0) if self._window else np.zeros_like(lengths)

    def _move(self, kept: np.ndarray | None, sources: np.ndarray, targets: np.ndarray) -> None:
        """Starts resized pools with the pages `kept`, unless that is None, and then copies pages."""
        if kept is None and not len(sources):
            return
        earlier, self.pools = self.pools, {}  # if memory runs out midway, a pool is missing rather than stale
        while earlier:
            site, old = earlier.popitem()
            new = old if kept is None else self.empty_pool(old.k, *old._pool.widths(), old._pool.latent)
            for before, after in zip(old._pool.stored().values(), new._pool.stored().values(), strict=True):
                with torch.inference_mode():  # the pool may have been made in it
                    if kept is not None:
                        after[: len(kept)] = before[kept]
                    after[targets] = after[sources]
            self.pools[site] = new
