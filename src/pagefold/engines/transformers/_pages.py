"""Which pages hold each row of a batch. It lives on the host, and all layers of a cache share it."""

import torch
from torch import Tensor

PAGE_SIZE = 16


class PageTable:
    """transformers counts a row's columns, padding included. Only real tokens take slots, one after another.

    Rows may share pages, as beams do. A shared page is copied before it is written.
    """

    def __init__(self) -> None:
        self.real = torch.zeros((0, 0), dtype=torch.bool, device="cpu")  # [rows, columns], False for padding
        self.pages: list[list[int]] = []  # of each row
        self._users: list[int] = []  # of each page
        self._free: list[int] = []

    @property
    def columns(self) -> int:
        return self.real.shape[1]

    @property
    def capacity(self) -> int:
        """The pages that each layer's pool must have."""
        return len(self._users)

    def extend(self, real: Tensor) -> list[tuple[int, int]]:
        """Finds pages for the tokens that `real` adds. Returns the pages to copy first, as (from, to)."""
        if not self.columns:
            self.real, self.pages = real[:, :0], [[] for _ in range(len(real))]
        if len(real) != len(self.pages):
            raise ValueError(f"the batch has {len(real)} rows but the cache has {len(self.pages)}: start a new cache")
        if not torch.equal(real[:, : self.columns], self.real):
            raise ValueError(
                "attention_mask marks other cached tokens as padding than it did when they were cached: "
                "pass the earlier mask with the new columns added, or start a new cache"
            )
        held, wanted = self.real.sum(1).tolist(), real.sum(1).tolist()
        missing = [_pages_for(length) - len(row) for row, length in zip(self.pages, wanted, strict=True)]
        self._reserve(sum(missing))
        self.real, copies = real, []
        for row, before, after, count in zip(self.pages, held, wanted, missing, strict=True):
            if after > before and before % PAGE_SIZE and self._users[row[-1]] > 1:
                shared, row[-1] = row[-1], self._take()
                self._release([shared])
                copies.append((shared, row[-1]))
            row.extend(self._take() for _ in range(count))
        return copies

    def truncate(self, columns: int) -> None:
        if columns < self.columns:
            self.real = self.real[:, :columns]
            for row, length in zip(self.pages, self.real.sum(1).tolist(), strict=True):
                self._release(row[_pages_for(length) :])
                del row[_pages_for(length) :]

    def select(self, rows: Tensor) -> None:
        """Keeps the rows that `rows` indexes, in that order and as often as it names them."""
        kept = torch.arange(len(self.pages), device="cpu")[rows.cpu()]
        earlier, self.pages, self.real = self.pages, [list(self.pages[row]) for row in kept.tolist()], self.real[kept]
        for row in self.pages:
            for page in row:
                self._users[page] += 1
        for row in earlier:
            self._release(row)

    def as_tensor(self) -> Tensor:
        """`[rows, width]`, with -1 past a row's last page."""
        width = max(1, *map(len, self.pages))
        return torch.tensor([row + [-1] * (width - len(row)) for row in self.pages], dtype=torch.int32, device="cpu")

    def _reserve(self, count: int) -> None:
        """Growing copies the pools, so each time it leaves a quarter to spare."""
        if count > len(self._free):
            needed = self.capacity + count - len(self._free)
            added = range(self.capacity, needed + needed // 4)
            self._free[:0] = reversed(added)
            self._users += [0] * len(added)

    def _take(self) -> int:
        self._reserve(1)
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _release(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
