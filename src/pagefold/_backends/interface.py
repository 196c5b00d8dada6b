"""What the public API hands to a back end, and what a back end provides. Shapes and dtypes are already checked."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pagefold._backends import packed

MAX_KEY_DIM = 576
MAX_VALUE_DIM = 512
MAX_LENGTH = 2**30  # keys of a request, and tokens or requests of a step: the difference of two positions fits int32
MAX_PAGES = 2**31 - 1  # or rows of a ragged cache: GPU kernels number them in int32
MAX_TREE_TOKENS = 64
SUMMARY_WORDS = 128  # see `Schedule`
# GPU kernels sum at most this many keys in one accumulator: tensor cores drop what is below 2^-25 of a sum.
RUN_KEYS = 2**14
SMALLEST_RATE = 1e-12  # a scale above this stays positive beside an FP8 scale, so the top product is the top score
LARGEST_RATE = 2.0**96  # beyond it and its reciprocal, a product that counts may lie outside float32


class Row(IntEnum):
    """The int32 columns of `Schedule.rows`: the whole visibility rule, as data, one row for each planned token.

    A token sees `key` if `SINK_LO <= key < SINK_HI`, or if `LO <= key < HI` and either `key < TREE_START` or bit
    `key - TREE_START` of its tree word is set. Keys count from the start of the request; in a shard, they count only
    the keys of its own pages, and `POSITION` alone still counts all.

    A sink range ends at or before `LO`. An empty range is (0, 0), except that in a shard a token may see sinks alone,
    and then `LO == HI` marks where its other keys would be. The `[LO, HI)` of consecutive tokens of a request join
    without a gap, and some token of the request sees each key of that union; the same holds for their sink ranges.
    So a tile of tokens may load both unions whole, and nothing else.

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
    TREE_START = 9  # the request's first new key; MAX_LENGTH without a tree
    TREE_LOW = 10  # the halves of the tree word, less the ancestors that the mask hides; 0 without a tree
    TREE_HIGH = 11


class Geometry(NamedTuple):
    """What the layers that share a plan have in common."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    page_size: int | None  # None if ragged
    latent: bool = False  # see `Pool`
    format: str | None = None  # of a packed cache


class Capacity(NamedTuple):
    tokens: int
    requests: int
    table_width: int


class Hints(NamedTuple):
    """What chooses kernels, beside shapes. The upper bounds may be wrong; `invariant` is met or declined."""

    max_query_len: int | None
    max_seq_len: int | None
    invariant: bool = False

    def likely_query_len(self, capacity: Capacity) -> int:
        """The hint, or a guess at the longest query: with no more tokens than requests, a step decodes."""
        if self.max_query_len is not None:
            return self.max_query_len
        return 1 if capacity.tokens <= capacity.requests else capacity.tokens


class Rule(NamedTuple):
    """A mask as distances in keys, each at most MAX_LENGTH, which stands for no limit."""

    back: int
    ahead: int
    chunk: int  # 0 without chunks
    sink_tokens: int
    span_back: int
    span_ahead: int


class Step(NamedTuple):
    """What a planner reads: the tensors of a `Batch`, and the mask."""

    query_offsets: Tensor
    seq_lens: Tensor
    page_table: Tensor | None
    spans: Tensor | None
    first_key: Tensor | None
    tree: Tensor | None
    rule: Rule
    shard: tuple[int, int] = (0, 1)  # (rank, world): the table holds pages rank, rank + world, ... of each request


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
    rows: Tensor  # int32 [planned tokens, len(Row)], contiguous
    buffers: tuple[Tensor, ...]  # vectors: the back end's work lists
    # The entries with a seen key, at their places, and anything in the others. None if ragged.
    page_table: Tensor | None  # [planned requests, planned columns], contiguous; int32, but int64 on the CPU back end

    def tensors(self) -> tuple[Tensor, ...]:
        return self.rows, *self.buffers, *(() if self.page_table is None else (self.page_table,))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Schedule":
        table = None if self.page_table is None else function(self.page_table)
        return Schedule(self.backend, self.variant, function(self.rows), tuple(map(function, self.buffers)), table)


Vectors = tuple[tuple[int, torch.dtype], ...]  # the lengths and dtypes of buffers


class Pool(NamedTuple):
    """A cache. `k` and `v` are 4-D if paged and 3-D if ragged, with a last stride of 1.

    A packed cache is latent, and both are uint8 `[pages, page_size, 1, bytes]`.
    """

    k: Tensor
    v: Tensor
    k_scale: Tensor | None  # float32 [kv_heads] with any stride, 0 included; None unless FP8
    v_scale: Tensor | None
    latent: bool = False  # one KV head, `v` is `k[..., :value_dim]`, and the two scales are one
    format: packed.Format | None = None  # of a packed cache

    def geometry(self, q: Tensor) -> Geometry:
        k, format = self.k.shape, self.format
        page_size = k[1] if len(k) == 4 else None
        name = None if format is None else format.name
        return Geometry(q.shape[1], k[-2], *self.widths(), q.dtype, self.k.dtype, page_size, self.latent, name)

    def widths(self) -> tuple[int, int]:
        """The elements of a key and of a value."""
        format = self.format
        return (self.k.shape[-1], self.v.shape[-1]) if format is None else (format.key_dim, format.value_dim)


class Scoring(NamedTuple):
    scale: float  # finite; may be 0 or negative
    softcap: float | None
    sink_logits: Tensor | None  # float32 [heads], contiguous
    alibi_slopes: Tensor | None


def demands_of(capacity: Capacity) -> tuple[int, torch.dtype]:
    """In whole lines of 128 bytes."""
    return SUMMARY_WORDS + (capacity.requests // 32 + 1) * 32, torch.int32


class Source(NamedTuple):
    """One selection of sparse attention."""

    pool: Pool
    keys: Tensor | Schedule  # slots `[tokens, width]`; or a plan of any back end, whose rows say what a token sees
    lens: Tensor | None = None
    lenient: bool = False  # a slot outside the cache is skipped, as -1 is, and not refused


class Results(NamedTuple):
    out: Tensor
    lse: Tensor | None
    tops: Tensor | None  # like `lse`: each row's largest score


# Takes `(q, sources, sink_logits, results)`, and writes every row of the last.
SparseLaunch = Callable[[Tensor, Sequence[Source], Tensor | None, Results], None]
# Takes `(schedule, q, pool, scoring, out, lse)`. Writes every row of the last two, or returns why it declines.
Launch = Callable[[Schedule, Tensor, Pool, Scoring, Tensor, Tensor | None], str | None]
# Takes `(pool, k, v, slots)`, with at least one token. Without `v`, only `pool.k` is written.
Write = Callable[[Pool, Tensor, Tensor | None, Tensor], None]


class Backend(Protocol):
    """The functions of a back end's package. Float tensors have a last stride of 1; a result `lse` is contiguous.

    A back end for hot shapes alone has no `bind_append` and no `merge`.
    """

    def prepare(
        self, geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
    ) -> tuple[tuple[int, ...], Vectors]:
        """Chooses kernels: a schedule's `variant`, and what its `buffers` are to be."""

    def describe(self, schedule: Schedule, geometry: Geometry) -> str:
        """The kernels that will run, in one line."""

    def fill(self, schedule: Schedule, geometry: Geometry, step: Step) -> None:
        """Rewrites the schedule's tensors in place."""

    def bind(self, schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, out: Tensor) -> Launch:
        """Does the part of attending that needs no address.

        The result keeps no tensor. It serves these arguments, and any schedule of the same variant, with
        tensors of the same layouts, scale and soft cap. `q` has from none to as many rows as `schedule.rows`.
        """

    def bind_append(self, pool: Pool, k: Tensor, v: Tensor | None, slots: Tensor) -> Write:
        """Likewise, for any tensors of these layouts."""

    def merge(
        self, outs: list[Tensor], lses: list[Tensor], sink_logits: Tensor | None, out: Tensor, lse: Tensor
    ) -> None:
        """`lses` have any strides. `out` may be one of `outs`. There is at least one part and one row.

        Any of `outs` and `out` may be float32; the others share a dtype.
        """
