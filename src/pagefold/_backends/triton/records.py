"""The records that one kernel writes and the next reads."""

from enum import IntEnum
from types import SimpleNamespace

import triton
import triton.language as tl

from pagefold._backends import faults
from pagefold._contract import limits, schedule


class Tile(IntEnum):
    """int64 columns: consecutive tokens of one request, and the blocks of keys that they need.

    Blocks lie at multiples of the block size. A tile's first `SINK_BLOCKS` cover its sink range; the rest, `[LO, HI)`.
    """

    TOKEN = 0
    COUNT = 1
    LO = 2
    HI = 3
    SINK_LO = 4
    SINK_HI = 5
    SINK_BLOCKS = 6
    BLOCKS = 7
    INNER_BEGIN = 8  # every token sees every key of these blocks, so they need no mask
    INNER_END = 9
    START = 10  # the work ahead of the first block, in blocks
    SOURCE = 11  # the request; in a ragged cache, the row of its key 0
    SPLIT_LEVEL = 12  # in an invariant plan: the level of the tile's splits; see `segments`
    SLOT = 13  # and the first of their slots
    PLACE = 14  # if prefix tiles hold the keys before `LO`: its first token's among those that share. Else -1
    FIRST_STRIPE = 15  # and then the stripes that split it
    STRIPES = 16
    MEMBER = 17  # a prefix tile's first. Its tokens are those of `COUNT` members, and `TOKEN` is only the first's


class Cut(IntEnum):
    """int64 columns: where a stripe begins. It ends where the next begins."""

    TILE = 0
    BLOCK = 1
    STRIPE_BLOCKS = 2  # the work of one stripe
    DEMAND = 3  # the most of the plan's summary, here so that a program needs no other load
    PREFIX_STRIPES = 4  # how many the step has, likewise


class Branch(IntEnum):
    """int32 columns, for each request: where it leaves the earlier ones of its cohort. See `radix_order`."""

    PARENT = 0  # the one with which it has most in common, or -1
    BLOCKS = 1  # how much that is, in blocks of `PREFIX_BLOCK` keys
    SHARED_KEYS = 2  # that prefix tiles take from it
    PLACE = 3  # see `Tile`
    VISITED = 4  # the request at this place of the radix order
    COMMON = 5  # and the blocks that it has in common with the one before


class Member(IntEnum):
    """int64 columns: a token in a prefix tile."""

    TOKEN = 0
    FIRST_STRIPE = 1  # of those that split the tile, each of which leaves the member a partial
    STRIPES = 2
    NEXT = 3  # the token's member at the next level down, or -1
    TILE = 4


class Choice(IntEnum):
    """int64 columns, for each token and list of blocks. The last five are at a tile's first token; see `unions`."""

    TOKENS = 0  # of the tile that begins with this token, or 0
    BAD = 1  # 1 if the list holds a bad id, or the request is bad
    TAIL = 2  # the position where the token's tail begins, or MAX_LENGTH
    TREE = 3  # its tree word, less the drafts that it has not chosen
    ENTRIES = 4  # of the tile's union
    BEGIN = 5  # these four are ranks: no token sees a key outside [BEGIN, END)
    INNER_BEGIN = 6  # within these two, a token sees all that it lists
    INNER_END = 7
    END = 8


def _columns(record: type[IntEnum]) -> tl.constexpr:
    """A constant whose attributes kernels can read, and whose value enters the key of Triton's compile cache."""
    columns = {"WIDTH": len(record), **{column.name: column.value for column in record}}
    constant = tl.constexpr(SimpleNamespace(**columns))
    vars(constant).update(columns)  # the pass that finds a kernel's globals looks here, and the compiler in the value
    return constant


ROW, TILE, CUT, CHOICE = _columns(schedule.Row), _columns(Tile), _columns(Cut), _columns(Choice)
BRANCH, MEMBER, FAULT = _columns(Branch), _columns(Member), _columns(faults.Fault)
SUMMARY_WORDS = tl.constexpr(schedule.SUMMARY_WORDS)
MAX_LENGTH = tl.constexpr(limits.MAX_LENGTH)
SHORTEST_PREFIX, PREFIX_BLOCK = tl.constexpr(512), tl.constexpr(128)  # in keys, for all three planners
MAX_TREE_TOKENS = tl.constexpr(limits.MAX_TREE_TOKENS)


@triton.jit
def field(record: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(record + COLUMN).to(tl.int32)
