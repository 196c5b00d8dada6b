"""Where a paged layer's columns lie."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagefold.engines.transformers._format import Format
from pagefold.engines.transformers._pages import Kind, Pages, batch_of, slots_of


@dataclass(eq=False)
class Layout:
    """Each change makes a new one. transformers crops or reorders layer by layer, and all get the first one's."""

    real: np.ndarray  # bool [rows, columns]
    padding: np.ndarray  # likewise, the padding whose keys are kept. A call keeps none before a row's first token
    pages: dict[Kind, Pages]
    format: Format | None = None
    settled: int = 0  # windows hold all that this column and later ones see
    floor: int = 0  # earlier columns see keys that were gone before the cache was paged
    copies: int = 1  # `generate` has repeated each row this often, and the copies have not parted yet
    _last: tuple[Any, "Layout"] | None = field(default=None, init=False, repr=False)

    @classmethod
    def empty(cls, rows: int, format: Format | None, copies: int = 1) -> "Layout":
        return cls(np.zeros((rows, 0), bool), np.zeros((rows, 0), bool), {}, format, copies=copies)

    @property
    def columns(self) -> int:
        return self.real.shape[1]

    def first_column(self, window: int | None) -> int:
        """Of those that transformers' own layer would hold."""
        return max(0, self.settled + 1 - window) if window else 0

    def slots(self, kind: Kind, first: int, device: torch.device) -> Tensor:
        """`[rows * columns]` from column `first` on, with -1 for those that the kind does not hold."""
        held = self.padding if kind.padding else self.real
        return slots_of(batch_of(held[:, first:].sum(1), held.sum(1), self.pages[kind].table, device), held[:, first:])

    def cut(self, columns: int, settled: int) -> "Layout":
        return replace(self, real=self.real[:, :columns], padding=self.padding[:, :columns], settled=settled)

    def cropped(self, columns: int) -> "Layout":
        if self._last is None or type(self._last[0]) is not int or self._last[0] != columns:
            lengths, windows = self.real[:, :columns].sum(1), (each for each in self.pages.values() if each.kind.window)
            if 0 < columns < self.floor or not all(pages.can_continue(lengths) for pages in windows):
                raise ValueError(
                    f"the cache cannot be cropped to {columns} tokens, since its sliding windows have freed those "
                    "pages: call activate_past_recording() on it before the tokens are added"
                )
            self._last = columns, self.cut(columns, columns)
        return self._last[1]

    def selected(self, rows: Any) -> "Layout":
        """With the rows that `rows` indexes, in that order and as often as it names them."""
        if self._last is None or self._last[0] is not rows:
            self._last = rows, self._of_rows(rows.cpu().numpy() if isinstance(rows, Tensor) else rows)
        return self._last[1]

    def repeated(self, repeats: int) -> "Layout":
        if self._last is None or type(self._last[0]) is not range or self._last[0] != range(repeats):
            self._last = range(repeats), self._of_rows(np.arange(len(self.real)).repeat(repeats))
        return self._last[1]

    def _of_rows(self, rows: Any) -> "Layout":
        pages = {kind: each._replace(table=each.table[rows]) for kind, each in self.pages.items()}
        return replace(self, real=self.real[rows], padding=self.padding[rows], pages=pages, copies=1)
