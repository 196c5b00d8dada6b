"""What a planner reads, and what it leaves for attention."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._contract.marks import Size

SUMMARY_WORDS = 128  # see `Schedule`


class Row(IntEnum):
    """The int32 columns of `Schedule.rows`: the whole visibility rule, as data, one row for each planned token.

    A token sees `key` if `SINK_LO <= key < SINK_HI`, or if `LO <= key < HI` and either `key < TREE_START` or bit
    `key - TREE_START` of its tree word is set. Keys count from the start of the request; in a shard, they count only
    the keys of its own pages, and `POSITION` alone still counts all.

    A sink range ends at or before `LO`. An empty range is (0, 0), except that in a shard a token may see sinks alone,
    and then `LO == HI` marks where its other keys would be. The `[LO, HI)` of consecutive tokens of a request join
    without a gap, and some token of the request sees each key of that union; the same holds for their sink ranges.
    So a tile of tokens may load both unions whole, and nothing else.

    With `Batch.tree_offsets` a tree may begin before the new tokens. Its earlier keys then count as seen, and no row
    holds their `POSITION`, so the plan refuses whatever reads keys' positions.

    Tokens past `query_offsets[-1]` form a request -1 of their own, which has no keys.
    """

    REQUEST = 0
    INDEX = 1  # among the request's new tokens
    QUERY_LEN = 2  # the request's new tokens
    POSITION = 3  # for ALiBi; a key at or past TREE_START has the POSITION of new token `key - TREE_START`
    LO = 4
    HI = 5
    SINK_LO = 6
    SINK_HI = 7
    KEY_OFFSET = 8  # ragged caches: the row of the request's key 0. Else 0
    TREE_START = 9  # the first key of the request's tree; MAX_LENGTH without one
    TREE_LOW = 10  # the halves of the tree word, less the ancestors that the mask hides; 0 without a tree
    TREE_HIGH = 11


class Capacity(NamedTuple):
    tokens: Size
    requests: Size
    table_width: Size


class Hints(NamedTuple):
    """What chooses kernels, beside shapes. The upper bounds may be wrong; `invariant` is met or declined."""

    max_query_len: Size | None
    max_seq_len: Size | None
    invariant: bool = False
    fp8_arithmetic: bool = False  # a back end may ignore it
    long_segments: bool = False  # likewise. With `invariant`: other bits, for quicker prefills and slower lone decodes

    def likely_query_len(self, capacity: Capacity) -> int:
        """The hint, or a guess at the longest query: with no more tokens than requests, a step decodes."""
        if self.max_query_len is not None:
            return self.max_query_len
        return 1 if capacity.tokens <= capacity.requests else capacity.tokens


class Sharing(NamedTuple):
    """How a plan reads the prefixes that its requests share."""

    request_tokens: int  # the most new tokens of a request that takes part
    tile_tokens: int | None  # that one read serves, if there is a limit


class Rule(NamedTuple):
    """A mask as distances in keys, each at most MAX_LENGTH, which stands for no limit.

    Beside a step's `causal`, `ahead` is for the requests that are not. Beside its `sink_tokens`, that has no limit.
    """

    back: Size
    ahead: Size
    chunk: Size  # 0 without chunks
    sink_tokens: Size
    span_back: Size
    span_ahead: Size


class Step(NamedTuple):
    """What a planner reads: the tensors of a `Batch`, the mask, and what only `one_shot` gives."""

    query_offsets: Tensor
    seq_lens: Tensor
    page_table: Tensor | None
    spans: Tensor | None
    first_key: Tensor | None
    tree: Tensor | None
    tree_offsets: Tensor | None  # given with `tree`: the batch's, or else its `query_offsets`
    causal: Tensor | None
    sink_tokens: Tensor | None
    rule: Rule
    shard: tuple[Size, Size] = (0, 1)  # (rank, world): the table holds a request's pages rank, rank + world, ...
    # [requests + 1], ragged: where each request's rows begin. It has them all, but no more than `seq_lens` says.
    key_offsets: Tensor | None = None
    # [tokens, 2]: a token sees only keys in this range. Those in the gaps between ranges are read, and must be finite.
    token_ranges: Tensor | None = None


class Schedule(NamedTuple):
    """A plan as back ends see it: tensors and constants, so that it can pass through a torch operator.

    It holds no address, and all that it needs of the step. Attention only reads it.

    On a GPU the first buffer is int32, and begins with the *demands*. From `SUMMARY_WORDS` on they have a word for the
    padding and then one for each request: how many pages the cache must have, or in a ragged cache how many rows after
    `KEY_OFFSET`; or the negated `Fault` of a bad request. The words before bound them all, as unsigned numbers and with
    the offsets.
    """

    backend: str
    variant: tuple[int, ...]  # the back end's kernel choices. No lengths: torch.compile specialises on these
    invariant: bool
    rows: Tensor  # int32 [planned tokens, len(Row)], contiguous
    buffers: tuple[Tensor, ...]  # vectors: the back end's work lists
    # The entries with a seen key, at their places, and anything in the others. None if ragged.
    page_table: Tensor | None  # [planned requests, planned columns], contiguous; int32, but int64 on the CPU back end

    def tensors(self) -> tuple[Tensor, ...]:
        return self.rows, *self.buffers, *(() if self.page_table is None else (self.page_table,))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Schedule":
        table = None if self.page_table is None else function(self.page_table)
        rows, buffers = function(self.rows), tuple(map(function, self.buffers))
        return Schedule(self.backend, self.variant, self.invariant, rows, buffers, table)


Vectors = tuple[tuple[int, torch.dtype], ...]  # the lengths and dtypes of buffers


def demands_of(capacity: Capacity) -> tuple[int, torch.dtype]:
    """In whole lines of 128 bytes."""
    return SUMMARY_WORDS + (capacity.requests // 32 + 1) * 32, torch.int32
