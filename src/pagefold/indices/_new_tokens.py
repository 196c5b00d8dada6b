"""Where each new token stands in its request, and where it is stored."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._contract.index_calls import NO_MATRIX, NewPositions, NewSlots, Vector
from pagefold._contract.limits import MAX_LENGTH
from pagefold._contract.marks import Size, Written
from pagefold._core import validate
from pagefold._core.batch import Batch, review, word_offsets
from pagefold._torch import operator
from pagefold._torch.tracing import traced
from pagefold.indices._arguments import INT64, Arguments, Ran, checked_page_size
from pagefold.indices._remembered import remembered


def positions(batch: Batch, *, tokens: int) -> Tensor:
    """int64 `[tokens]`: each new token's position, as for RoPE. A draft stands at its depth, and padding gets 0.

    Args:
        batch: The requests. Its table is not read.
        tokens: At least `query_offsets[-1]`.
    """
    review(batch)
    tokens = validate.integer("tokens", tokens, 0, MAX_LENGTH)
    given = batch.query_offsets, batch.seq_lens, batch.tree, word_offsets(batch), tokens
    if not traced(*[each for each in given if isinstance(each, Tensor)]):
        return _list_positions(*given)[0]
    result = batch.seq_lens.new_empty(tokens, dtype=torch.int64)
    _positions_operator(_PositionsCall(*given, result))
    return result


def slots(batch: Batch, page_size: int | None, *, tokens: int) -> Tensor:
    """int64 `[tokens]`: where `append` is to store each new token. Drafts lie in row order, and padding gets -1.

    Args:
        batch: The requests. In a shard, the tokens of other ranks' pages get -1.
        page_size: Slots in a page. None for a batch without a table, whose slots are the rows of a ragged cache.
        tokens: At least `query_offsets[-1]`.
    """
    review(batch)
    size, (rank, world) = checked_page_size(page_size, batch.page_table), batch.shard or (0, 1)
    tokens = validate.integer("tokens", tokens, 0, MAX_LENGTH)
    given = batch.query_offsets, batch.seq_lens, batch.page_table, size, rank, world, tokens
    if not traced(*[each for each in given if isinstance(each, Tensor)]):
        return _list_slots(*given)[0]
    result = batch.seq_lens.new_empty(tokens, dtype=torch.int64)
    _slots_operator(_SlotsCall(*given, result))
    return result


class _PositionsCall(NamedTuple):
    query_offsets: Tensor
    seq_lens: Tensor
    tree: Tensor | None
    tree_offsets: Tensor | None
    tokens: Size
    result: Written[Tensor]


class _SlotsCall(NamedTuple):
    query_offsets: Tensor
    seq_lens: Tensor
    page_table: Tensor | None
    page_size: Size
    rank: Size
    world: Size
    tokens: Size
    result: Written[Tensor]


def _begin(call: str, query_offsets: Tensor, seq_lens: Tensor) -> tuple[Arguments, Vector, Vector]:
    arguments = Arguments(call, "the batch", seq_lens)
    return arguments, arguments.vector("query_offsets", query_offsets), arguments.vector("seq_lens", seq_lens)


@remembered("positions")
def _list_positions(
    query_offsets: Tensor,
    seq_lens: Tensor,
    tree: Tensor | None,
    tree_offsets: Tensor | None,
    tokens: int,
    result: Tensor | None = None,
) -> Ran:
    arguments, offsets, lengths = _begin("positions", query_offsets, seq_lens)
    words = arguments.optional("tree", tree, 0, INT64), arguments.optional("tree_offsets", tree_offsets)
    return arguments.run(NewPositions(offsets, lengths, *words, arguments.int64_result("positions", tokens, result)))


@remembered("slots")
def _list_slots(
    query_offsets: Tensor,
    seq_lens: Tensor,
    page_table: Tensor | None,
    page_size: int,
    rank: int,
    world: int,
    tokens: int,
    result: Tensor | None = None,
) -> Ran:
    arguments, offsets, lengths = _begin("slots", query_offsets, seq_lens)
    table = NO_MATRIX if page_table is None else arguments.matrix("page_table", page_table)
    out = arguments.int64_result("slots", tokens, result)
    return arguments.run(NewSlots(offsets, lengths, table, out, page_size, rank, world))


def _run_positions(call: _PositionsCall) -> None:
    _list_positions(*call)


def _run_slots(call: _SlotsCall) -> None:
    _list_slots(*call)


_positions_operator = operator.define("positions", _run_positions)
_slots_operator = operator.define("slots", _run_slots)
