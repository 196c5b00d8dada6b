"""Draft trees, from their tokens' parents."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._contract.index_calls import Ancestors
from pagefold._contract.limits import MAX_LENGTH
from pagefold._contract.marks import Written
from pagefold._core import validate
from pagefold._core.validate import INDEX_DTYPES
from pagefold._torch import operator
from pagefold._torch.tracing import traced
from pagefold.indices._arguments import Arguments, Ran
from pagefold.indices._remembered import remembered


def tree(parents: Tensor, query_offsets: Tensor) -> Tensor:
    """int64 `[tokens]`: the `tree` of a `Batch`, in which each token sees itself and its ancestors. Padding gets 0.

    Args:
        parents: `[tokens]`. Each token's parent, counted from its request's first new token; -1 for a child of the
            cached keys; and -2 throughout a request that is no tree. A tree has at most 64 tokens, in any order.
        query_offsets: The batch's. Or its `tree_offsets`, if `parents` also has the trees' earlier levels.
    """
    check_parents(parents, query_offsets)
    if not traced(parents, query_offsets):
        return _list_ancestors(parents, query_offsets)[0]
    result = parents.new_empty(parents.shape, dtype=torch.int64)
    _operator(_Call(parents, query_offsets, result))
    return result


def check_parents(parents: Tensor, query_offsets: Tensor) -> None:
    validate.layout("parents", parents, INDEX_DTYPES, ("tokens",))
    validate.layout("query_offsets", query_offsets, INDEX_DTYPES, ("requests + 1",))
    validate.on_device("query_offsets", query_offsets, parents.device, "parents")
    for name, value, least in (("parents", parents, 0), ("query_offsets", query_offsets, 1)):
        if not least <= value.shape[0] <= MAX_LENGTH + least:
            raise ValueError(f"{name} has {value.shape[0]} entries: pass {least} to {MAX_LENGTH + least}")


class _Call(NamedTuple):
    parents: Tensor
    query_offsets: Tensor
    result: Written[Tensor]


@remembered("tree")
def _list_ancestors(parents: Tensor, query_offsets: Tensor, result: Tensor | None = None) -> Ran:
    arguments = Arguments("tree", "parents", parents)
    offsets, given = arguments.vector("query_offsets", query_offsets), arguments.vector("parents", parents)
    return arguments.run(Ancestors(offsets, given, arguments.int64_result("tree", given[3], result)))


def _run(call: _Call) -> None:
    _list_ancestors(*call)


_operator = operator.define("tree", _run)
