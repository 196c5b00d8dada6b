"""The records that the planner's kernels write and the attention kernel reads."""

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


class Cut(IntEnum):
    """int64 columns: where a stripe begins. It ends where the next begins."""

    TILE = 0
    BLOCK = 1
    STRIPE_BLOCKS = 2  # the work of one stripe
    DEMAND = 3  # the most of the plan's summary, here so that a program needs no other load


def _columns(record: type[IntEnum]) -> tl.constexpr:
    """A constant whose attributes kernels can read, and whose value enters the key of Triton's compile cache."""
    columns = {"WIDTH": len(record), **{column.name: column.value for column in record}}
    constant = tl.constexpr(SimpleNamespace(**columns))
    vars(constant).update(columns)  # the pass that finds a kernel's globals looks here, and the compiler in the value
    return constant


ROW, TILE, CUT = _columns(schedule.Row), _columns(Tile), _columns(Cut)
FAULT = _columns(faults.Fault)
SUMMARY_WORDS = tl.constexpr(schedule.SUMMARY_WORDS)
MAX_LENGTH = tl.constexpr(limits.MAX_LENGTH)
MAX_TREE_TOKENS = tl.constexpr(limits.MAX_TREE_TOKENS)


@triton.jit
def field(record: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(record + COLUMN).to(tl.int32)
