"""A page table on the host, and the pools that it describes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._format import Format

PAGE_SIZE = 16


class Kind(NamedTuple):
    """Pools of one kind share a page table."""

    window: int | None = None  # tokens that lie further back are freed
    ratio: int = 1  # tokens to a slot
    padding: bool = False  # holds the padding's keys, which no token sees, and not the real tokens'


class Move:
    """What a pool undergoes from one table to the next."""

    def __init__(self, capacity: int, kept: np.ndarray | None, sources: np.ndarray, targets: np.ndarray) -> None:
        """A resized pool starts with the pages `kept`. Then `sources` are copied to `targets`."""
        self.capacity, self.is_needed, self._kept = capacity, kept is not None or len(sources) > 0, kept
        self._copied = np.stack([sources, targets])
        self._uploaded: dict[torch.device, tuple[Any, ...]] = {}  # once for all layers

    def applied(self, old: pf.Cache, format: Format | None) -> pf.Cache:
        if not self.is_needed:
            return old
        pool, device = old._pool, old.k.device
        if device not in self._uploaded:
            slots = (self._copied[..., None] * PAGE_SIZE + np.arange(PAGE_SIZE)).reshape(2, -1)
            self._uploaded[device] = self._kept is None or upload(self._kept, device), *upload(slots, device)
        new, (kept, sources, targets) = old, self._uploaded[device]
        if self._kept is not None:
            new = empty_pool(self.capacity, old.k, *pool.widths(), pool.latent, format)
            for before, after in zip(pool.stored().values(), new._pool.stored().values(), strict=True):
                after[: len(kept)] = before[kept]
        if len(sources):
            pf.copy_slots([new], sources, targets)
        return new


class Pages(NamedTuple):
    """A page is free if the table does not name it. Rows may share pages, which are copied before they are written.

    transformers counts a row's columns, padding included. Lengths here count the tokens that the kind holds.
    """

    kind: Kind
    table: np.ndarray
    capacity: int = 0

    def advanced(self, settled: np.ndarray, held: np.ndarray, wanted: np.ndarray, copies: int) -> tuple["Pages", Move]:
        """Gives each row pages of its own for the tokens from `held` to `wanted`.

        Pages past `held` are freed, and so are those that the window has left at `settled`. The arguments have one row
        for each `copies` equal rows of the table.
        """
        held, wanted = held[:, None] // self.kind.ratio, wanted[:, None] // self.kind.ratio
        starts = np.arange(0, max(wanted.max(), 1), PAGE_SIZE)
        ends, known = starts + PAGE_SIZE, self.table[::copies, : len(starts)]
        table = np.full((len(held), len(starts)), -1, np.int32)
        table[:, : known.shape[1]] = known
        table[(starts >= held) | (ends <= self._first_seen(settled)[:, None])] = -1
        users = np.bincount(table[table >= 0], minlength=self.capacity + 1)  # the last is that of -1
        fresh = (wanted > held) & (ends > held) & (starts < wanted) & (users[table] != 1)

        used, kept, capacity = np.flatnonzero(users), None, self.capacity
        needed = len(used) + int(fresh.sum())
        ample = needed + needed // 4 + len(table)  # resizing copies the pools, so it leaves room
        if not max(needed, 1) <= capacity <= 2 * ample:
            table[table >= 0] = np.searchsorted(used, table[table >= 0])
            capacity, kept, used = ample, used, np.arange(len(used))
        shared = table[fresh]
        table[fresh] = own = np.delete(np.arange(capacity), used)[: len(shared)]
        move = Move(capacity, kept, shared[shared >= 0], own[shared >= 0])
        return Pages(self.kind, table.repeat(copies, 0), capacity), move

    def can_continue(self, lengths: np.ndarray) -> bool:
        """Whether rows that were cut to `lengths` have the pages that their next tokens see."""
        first = self._first_seen(lengths)
        rows = np.flatnonzero(first < lengths // self.kind.ratio)
        return bool((self.table[rows, first[rows] // PAGE_SIZE] >= 0).all())

    def _first_seen(self, lengths: np.ndarray) -> np.ndarray:
        return np.maximum(lengths + 1 - self.kind.window, 0) if self.kind.window else np.zeros_like(lengths)


def empty_pool(pages: int, like: Tensor, key_dim: int, value_dim: int, latent: bool, format: Format | None) -> pf.Cache:
    """With the KV heads and the device of `like`, and its dtype unless there is a format."""
    places = pages, PAGE_SIZE, like.shape[-2]
    if format:
        format.check_widths(key_dim, value_dim)  # `enable` knows only those that a layer declares
        return pf.Cache.zeros((*places, key_dim), format.given, v_dim=value_dim, device=like.device)
    k = like.new_empty((*places, key_dim))
    return pf.Cache.latent(k.squeeze(2), value_dim) if latent else pf.Cache(k, like.new_empty((*places, value_dim)))


def slots_of(batch: pf.Batch, held: np.ndarray) -> Tensor:
    """For each element of `held`: the slot of the batch's next new token where it is True, and else -1."""
    slots = pf.indices.slots(batch, PAGE_SIZE, tokens=int(held.sum()))
    if held.all():
        return slots
    return slots.new_full([held.size], -1).index_copy_(0, torch.as_tensor(np.flatnonzero(held)).to(slots), slots)


def batch_of(new: np.ndarray, lengths: np.ndarray, table: np.ndarray, device: torch.device, **more: Any) -> pf.Batch:
    """From each request's counts of new tokens and of keys."""
    joined = upload(np.concatenate([table.ravel(), [0], new.cumsum(), lengths], dtype=np.int32), device)  # one wait
    pages, offsets, seq_lens = joined.split_with_sizes([table.size, len(new) + 1, len(new)])
    return pf.Batch(offsets, seq_lens, pages.view(table.shape), **more)


def upload(index: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(index.astype(np.int32)).to(device)
