"""The two kernels for compressed entries: the indexer's scores, and the compressor. Arguments are checked."""

from typing import NamedTuple, Protocol

from torch import Tensor

from pagefold._backends.interface import Pool


class EntryScores(NamedTuple):
    """Writes the score of each entry that a token sees. Other columns of `scores` are left as they are.

    With `within`, column `j` stands for entry `j % block_size` of block `within[token, j // block_size]`, and the
    columns that stand for no seen entry are unspecified.
    """

    q: Tensor
    weights: Tensor
    pool: Pool
    page_table: Tensor
    requests: Tensor  # these two are from `SeenEntries`
    counts: Tensor
    scores: Tensor  # float32 [tokens, columns], with a last stride of 1
    unscored: int = 0  # a token that sees at most this many entries may be skipped
    within: Tensor | None = None
    block_size: int = 1


class Compression(NamedTuple):
    """Writes all of `out`, with zeros in the rows whose request is -1, and NaN where it is `BAD_REQUEST`."""

    state: Pool  # values as keys, and gates as values
    page_table: Tensor
    requests: Tensor  # these two are from `NewEntries`
    positions: Tensor
    ratio: int
    bias: Tensor | None  # float32 and contiguous, like `out`
    out: Tensor


class EntryKernels(Protocol):
    """A back end's `entries` module."""

    def score_entries(self, call: EntryScores) -> None: ...

    def compress(self, call: Compression) -> None: ...
