"""The reader of a bias, for every kernel."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends.triton import formats
from pagefold._backends.triton.records import MAX_LENGTH, ROW


class Terms(NamedTuple):
    """A `ScoreBias` as kernels take it."""

    terms: Tensor
    token_stride: int
    head_stride: int
    width: int
    by_distance: int


@triton.jit
def add(scores: tl.tensor, bias: tl.tuple, tile_rows: tl.tuple, positions: tl.tuple) -> tl.tensor:
    token, head, live = tile_rows
    position, key_position = positions[0], positions[1]
    row = bias.terms + (token * bias.token_stride + head.to(tl.int64) * bias.head_stride)
    index = (position * bias.by_distance)[:, None] + (key_position * (1 - 2 * bias.by_distance))[None, :]
    exists = formats.unsigned(index) < formats.unsigned(tl.where(live, bias.width, 0))[:, None]
    term = formats.load_in_place(row[:, None] + index, exists)
    return tl.where(term == float("-inf"), term, scores + term)


@triton.jit
def out_of_reach(bias: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A range of keys, drafts aside, that get nothing from the token of a `row`, or from its request's later ones."""
    least = tl.minimum(tl.load(row + ROW.POSITION), tl.load(row + ROW.TREE_START))
    by_distance = bias.by_distance != 0
    return tl.where(by_distance, 0, bias.width), tl.where(
        by_distance, tl.maximum(least + 1 - bias.width, 0), MAX_LENGTH
    )
