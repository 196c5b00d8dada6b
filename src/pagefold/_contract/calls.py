"""One record for each operation: made by the public call, and read by a back end. Shapes and dtypes are checked.

A back end has a module for each that it serves (see `MODULES`), whose `bind(call)` does all that needs no address. The
resulting `Launch` keeps no tensor, and serves any call with the same layouts and numbers. Float tensors reach it with a
last stride of 1, and results overlap nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from pagefold._contract.formats import Coding
from pagefold._contract.geometry import Geometry, Pool
from pagefold._contract.marks import Written
from pagefold._contract.schedule import Schedule, Step

quick: Any = tuple.__new__  # `quick(Record, fields)` takes half the time of `Record(*fields)`


class PlanCall(NamedTuple):
    """Rewrites the schedule's tensors in place. A back end's `plan` module has `prepare`, `fill` and `describe`."""

    schedule: Written[Schedule]
    geometry: Geometry
    step: Step


class Scoring(NamedTuple):
    """The options of the scores: numbers, and then tensors. Back ends hand them on whole to where scores are made."""

    scale: float  # finite; may be 0 or negative
    softcap: float | None = None
    sink_logits: Tensor | None = None  # float32 [heads], contiguous
    alibi_slopes: Tensor | None = None  # likewise, or [tokens, heads]

    def slope_step(self) -> int:
        """From a token's slopes to the next's."""
        return 0 if self.alibi_slopes is None or self.alibi_slopes.ndim == 1 else self.alibi_slopes.shape[1]

    def numbers(self) -> list[Any]:
        return [0.0 if each is None else each for each in self[:NUMBERS]]

    def addresses(self: Any) -> list[int]:
        return [0 if each is None else each.data_ptr() for each in self[NUMBERS:]]


NUMBERS = Scoring._fields.index("sink_logits")
WEIGHTS = Scoring._fields[NUMBERS:]
NO_ADDRESSES = (0,) * len(WEIGHTS)


class KeyBlocks(NamedTuple):
    """`pagefold.Blocks`, if it has ids. A key's position is as `Row.POSITION` says, and the plan holds no shard."""

    ids: Tensor | None = None  # int32 or int64 [tokens, 1 or kv_heads, k], with any strides. Padding's hold anything
    size: int = 1  # at most MAX_LENGTH
    tail: bool = False


class ScoreBias(NamedTuple):
    """`pagefold.Bias`, if it has values. Positions are likewise."""

    values: Tensor | None = None  # float32, float16 or bfloat16 [tokens or 1, heads or 1, n]
    by_distance: bool = False


NO_BLOCKS, NO_BIAS = KeyBlocks(), ScoreBias()


def broadcast_strides(tensor: Tensor) -> tuple[int, ...]:
    """Of `ids` or of `values`: 0 along an axis of one element."""
    return tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class AttentionCall(NamedTuple):
    """`q` has from none to as many rows as `schedule.rows`."""

    schedule: Schedule
    q: Tensor
    pool: Pool
    scoring: Scoring
    out: Written[Tensor]
    lse: Written[Tensor | None]  # contiguous
    q_rope: Tensor | None  # the columns past a latent's values, if `q` lacks them. Only Hopper gets such a call
    blocks: KeyBlocks = NO_BLOCKS
    bias: ScoreBias = NO_BIAS


class MassCall(NamedTuple):
    """Sums `exp(score - logaddexp(lse, sink logit))` in a fixed order. A row whose `lse` is -inf adds nothing."""

    schedule: Schedule  # of any back end, without a shard
    q: Tensor
    pool: Pool
    scoring: Scoring
    blocks: KeyBlocks
    bias: ScoreBias
    lse: Tensor  # contiguous
    mass: Written[Tensor]  # float32 [requests, kv_heads, width], contiguous, by a key's index in its request


class AppendCall(NamedTuple):
    """A launch that was bound for several tokens serves any positive number."""

    pool: Written[Pool]
    k: Tensor
    v: Tensor | None  # without it, only `pool.k` and its token scales are written
    slots: Tensor


class RotaryCall(NamedTuple):
    """Rotates `q`, and appends the rotated `k`. Each product is rounded to float32, and their sum then to k's dtype.

    As with an `AppendCall`, a launch that was bound for several tokens serves any positive number.
    """

    append: AppendCall
    cos_sin: Tensor  # [max_position, rotary_dim], not empty
    positions: Tensor  # unread for a slot of -1, unless there is a `q`
    interleaved: bool
    last: bool
    q: Written[Tensor | None]

    def first_turned(self) -> tuple[int, int]:
        """The element of a key's head, and that of a query's, at which the rotated ones begin."""
        if not self.last:
            return 0, 0
        dim = self.cos_sin.shape[1]
        return self.append.k.shape[2] - dim, 0 if self.q is None else self.q.shape[2] - dim


class CopyCall(NamedTuple):
    """A launch serves any number of pairs, with any strides."""

    stored: Written[Sequence[Tensor]]  # at least one, each as `Pool.stored` has it, and no two with a byte in common
    codings: Sequence[Coding]  # for token scales, that of their dtype
    source: Tensor
    target: Tensor


class ReadCall(NamedTuple):
    """The results are contiguous `[tokens, kv_heads, width]`, of one float dtype."""

    pool: Pool
    slots: Tensor
    k: Written[Tensor]
    v: Written[Tensor | None]  # None for a latent


class MergeCall(NamedTuple):
    """Of at least one part. Any of `outs` and `out` may be float32; the others share a dtype."""

    outs: Sequence[Tensor]
    lses: Sequence[Tensor]  # with any strides
    sink_logits: Tensor | None
    out: Written[Tensor]  # may be one of `outs`
    lse: Written[Tensor]


class Source(NamedTuple):
    """One selection of sparse attention."""

    pool: Pool
    keys: Tensor | Schedule  # slots `[tokens, width]`; or a plan of any back end, whose rows say what a token sees
    lens: Tensor | None = None
    lenient: bool = False  # a slot outside the cache is skipped, as -1 is, and not refused


class SparseCall(NamedTuple):
    q: Tensor
    sources: Sequence[Source]
    scale: float
    sink_logits: Tensor | None
    out: Written[Tensor]
    lse: Written[Tensor | None]
    max_logits: Written[Tensor | None]  # like `lse`: each row's largest score
    q_rope: Tensor | None = None  # as in an `AttentionCall`
    invariant: bool = False  # no token's keys are split, so its bits do not depend on the other tokens


INDEX_SCORES = ("relu", "max", "bounds")  # as `indexer.top_blocks` defines them


# The next two follow an index builder of the same public call, and their modules have `run(call)` in place of `bind`.
class EntryScores(NamedTuple):
    """Writes the score of each entry that a token sees. Other columns of `scores` are left as they are.

    With `within`, column `j` stands for entry `j % block_size` of block `within[token, j // block_size]`, and the
    columns that stand for no seen entry are unspecified. With "max", it stands for the seen entries of block `j`.
    """

    pool: Pool
    page_table: Tensor
    query_offsets: Tensor  # of the whole step. `SeenEntries` has checked them, but on a GPU they may hold anything
    step_tokens: int
    first_token: int  # of the step, which is token 0 of all that follows
    scores: Tensor  # float32 [tokens * groups, columns], with a last stride of 1
    fp8_arithmetic: bool  # permits FP8 tensor cores, whose sums are less exact
    groups: int  # of consecutive heads, which score apart. Consecutive groups share a KV head
    q: Tensor
    weights: Tensor | None
    requests: Tensor  # these two are from `SeenEntries`
    counts: Tensor
    within: Tensor | None  # only with one group, and "relu"
    unscored: int = 0  # a token that sees at most this many entries may be skipped
    block_size: int = 1
    score: str = "relu"


class Compression(NamedTuple):
    """Writes all of `out`, with zeros in the rows whose request is -1, and NaN where it is `BAD_REQUEST`."""

    state: Pool  # values as keys, and gates as values
    page_table: Tensor
    requests: Tensor  # these two are from `NewEntries`
    positions: Tensor
    ratio: int
    bias: Tensor | None  # float32 and contiguous, like `out`
    out: Tensor


MODULES: dict[type, str] = {
    AttentionCall: "attention",
    MassCall: "key_mass",
    AppendCall: "append",
    RotaryCall: "append",
    CopyCall: "copy_slots",
    ReadCall: "read",
    MergeCall: "merge",
    SparseCall: "sparse",
    EntryScores: "scores",
    Compression: "compressor",
}
Call = TypeVar("Call", AttentionCall, MassCall, AppendCall, RotaryCall, CopyCall, ReadCall, MergeCall, SparseCall)
# Writes every row of the results. A back end for hot shapes may instead return why it declines.
Launch = Callable[[Call], str | None]
