"""From a rectangular batch and its mask to requests over the real tokens' keys, on the host."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._pages import batch_of, upload


class Requests(NamedTuple):
    """A `Batch` without its table. A row becomes several requests if no one rule gives what its tokens see."""

    rows: np.ndarray
    new: np.ndarray
    lengths: np.ndarray
    first_key: np.ndarray | None = None
    causal: np.ndarray | None = None
    spans: np.ndarray | None = None

    def of_row(self, row: int) -> "Requests":
        own = slice(*np.searchsorted(self.rows, [row, row + 1]))
        return Requests._make(None if each is None else each[own] for each in self)  # type: ignore[index]

    def batch(self, table: np.ndarray, device: torch.device) -> pf.Batch:
        """`table` has the rows' pages."""
        given = {name: getattr(self, name) for name in ("first_key", "causal", "spans")}
        more = {name: upload(index, device) for name, index in given.items() if index is not None}
        return batch_of(self.new, self.lengths, table[self.rows], device, **more)


class Tokens:
    """The new columns that take part in attention, row by row: those that `real` or `padding` marks."""

    def __init__(self, real: np.ndarray, padding: np.ndarray, cached: int, starts: np.ndarray | None = None) -> None:
        """Chunks count from each row's column in `starts`, by default that of its first real token."""
        self.real, self.cached, self._starts = real, cached, starts
        self.before = np.zeros((len(real), real.shape[1] + 1), np.int32)  # real tokens before each column
        real.cumsum(1, out=self.before[:, 1:])
        self.present = real[:, cached:] | padding[:, cached:]
        self.rows, new = self.present.nonzero()  # of each token, as are the next three
        self.columns = new + cached
        self.is_real = real[self.rows, self.columns]
        self._ends = self.before[self.rows, self.columns + 1]

    def by_row(self) -> Requests:
        """Without the padding."""
        lengths = self.before[:, -1]
        return Requests(np.arange(len(lengths)), lengths - self.before[:, self.cached], lengths)

    def causal(self) -> Requests:
        """Each token of padding stands in the place of the real one before it, and so sees what that sees."""
        return self.by_row() if self.is_real.all() else self._split(~self.is_real)[0]

    def under(self, mask: LayerMask) -> Requests | None:
        """For a rule with the mask's window. None if its blocks cannot be spans."""
        first = self._first_keys(mask)
        if first is None:
            requests, starts = self.by_row(), None
        else:
            requests, starts = self._split(np.diff(first, prepend=-1) != 0)
            causal = None if self.is_real.all() else self.is_real[starts]  # a run of padding sees its keys whole
            requests = requests._replace(first_key=first[starts], causal=causal)
        if mask.blocks is None:
            return requests
        spans = self._spans(mask, requests)
        return None if spans is None else requests._replace(spans=spans if spans.size else None)

    def _split(self, breaks: np.ndarray) -> tuple[Requests, np.ndarray]:
        """Starts a request at each of `breaks`, and wherever the row or the kind of token changes."""
        starts = np.flatnonzero(breaks | (np.diff(2 * self.rows + self.is_real, prepend=-1) != 0))
        stops = np.append(starts[1:], len(self.rows))
        return Requests(self.rows[starts], stops - starts, self._ends[stops - 1]), starts

    def _first_keys(self, mask: LayerMask) -> np.ndarray | None:
        """The first key that each token sees, or 0 where the rule gives it. None if whole rows follow the rule.

        A window counts columns in transformers and keys in pagefold, and padding between tokens makes them differ.
        """
        if not (mask.window or mask.chunk) and mask.packs is None and self.is_real.all():
            return None
        column, ruled = np.zeros_like(self.columns), 0
        if mask.window:
            column, ruled = np.maximum(self.columns + 1 - mask.window, 0), np.maximum(self._ends - mask.window, 0)
        if mask.chunk:
            starts = self.real.argmax(1) if self._starts is None else self._starts
            column = np.maximum(self.columns - (self.columns - starts[self.rows]) % mask.chunk, 0)
        if mask.packs is not None:
            begins = np.diff(mask.packs.cpu().numpy(), prepend=-1) != 0
            pack = np.maximum.accumulate(begins * np.arange(begins.shape[1]), 1)
            column = np.maximum(column, pack[self.rows, self.columns])
        first = self.before[self.rows, column]
        first = first * ((first > ruled) | ~self.is_real)
        return first if first.any() or not self.is_real.all() else None

    def _spans(self, mask: LayerMask, requests: Requests) -> np.ndarray | None:
        """The blocks that hold new tokens, as `[requests, spans, 2]`. Each must be a run of one request's tokens."""
        assert mask.blocks is not None
        blocks = mask.blocks.cpu().numpy()
        blocks = blocks[:: len(blocks) // len(self.real), : self.real.shape[1]]  # as for the first of equal rows
        of_tokens, stops = blocks[self.rows, self.columns], requests.new.cumsum()
        found: list[list[tuple[int, int]]] = []
        for index, (row, new, length, stop) in enumerate(zip(*requests[:3], stops, strict=True)):
            numbers, keys = np.unique(of_tokens[stop - new : stop]), blocks[row, self.real[row]]
            members = [own for number in numbers if number >= 0 and len(own := np.flatnonzero(keys == number))]
            first = 0 if requests.first_key is None else requests.first_key[index]
            if requests.causal is not None and not requests.causal[index]:
                if any(own[0] < first or own[-1] >= length for own in members):
                    return None
                members = []
            elif any(own[0] < length - new or own[-1] >= min(own[0] + len(own), length) for own in members):
                return None
            found.append([(own[0], own[-1] + 1) for own in members])
        most = max(map(len, found))
        return np.array([row + [(0, 0)] * (most - len(row)) for row in found])


def by_column(mask: LayerMask) -> Requests | None:
    """Over transformers' own keys, among which the padding lies. They hide only that before the first real key."""
    cached = int(mask.first_column + mask.lead)
    if (real := real_tokens(mask.padding, mask.shape[0], cached + mask.shape[2])) is None:
        return None
    if (requests := Tokens(np.ones_like(real), ~real, cached, real.argmax(1)).under(mask)) is None:
        return None
    first_real = mask.first_column + (~np.logical_or.accumulate(real[:, mask.first_column :], 1)).sum(1)
    first_key = np.maximum(first_real[requests.rows], 0 if requests.first_key is None else requests.first_key)
    keys = {"lengths": requests.lengths, "first_key": first_key, "spans": requests.spans}
    return requests._replace(
        **{name: np.maximum(columns - mask.first_column, 0) for name, columns in keys.items() if columns is not None}
    )


def real_tokens(attention_mask: Any, rows: int, columns: int) -> np.ndarray | None:
    """A padding mask as bool `[rows, columns]` on the host. None if it is anything else."""
    if attention_mask is None:
        return np.ones((rows, columns), bool)
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        return None
    real = attention_mask[:, :columns].bool().cpu().numpy()  # eager attention ignores further columns too
    return real if real.shape == (rows, columns) else None
