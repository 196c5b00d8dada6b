"""The positions, slots and tree words of a step's new tokens."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from pagefold._core.batch import Batch
from pagefold.indices._arguments import checked_page_size
from pagefold.indices._tree import check_parents
from pagefold.reference._masks import positions_in


def positions(batch: Batch, *, tokens: int) -> Tensor:
    """What `indices.positions` gives."""
    result = batch.seq_lens.new_zeros(tokens, dtype=torch.int64)
    for request, rows, seq_len in _requests(batch, tokens):
        result[rows.start : rows.stop] = positions_in(batch, request, rows, seq_len)[0].clamp(min=0)
    return result


def slots(batch: Batch, page_size: int | None, *, tokens: int) -> Tensor:
    """What `indices.slots` gives."""
    result, (rank, world) = batch.seq_lens.new_full((tokens,), -1, dtype=torch.int64), batch.shard or (0, 1)
    size = checked_page_size(page_size, batch.page_table)
    for request, rows, seq_len in _requests(batch, tokens):
        for row, key in zip(reversed(rows), reversed(range(seq_len)), strict=False):
            if batch.page_table is None:
                result[row] = batch.seq_lens[:request].sum() + key
            elif key // size % world == rank:
                result[row] = int(batch.page_table[request, key // size // world]) * size + key % size
    return result


def tree(parents: Tensor, query_offsets: Tensor) -> Tensor:
    """What `indices.tree` gives."""
    check_parents(parents, query_offsets)
    result = torch.zeros_like(parents, dtype=torch.int64)
    for start, end in itertools.pairwise(checked_offsets(query_offsets, len(parents))):
        if (parents[start:end] == -2).all():
            continue
        own, nodes = parents[start:end], torch.arange(end - start, device=parents.device)
        if len(own) > 64 or ((own < -1) | (own >= len(own))).any():
            raise ValueError(f"parents[{start}:{end}] is {own}: name at most 64 tokens' parents among them, or -1")
        is_parent = (own[:, None] == nodes).double()
        if is_parent.matrix_power(len(own)).any():
            raise ValueError(f"parents[{start}:{end}] is {own}, which has a cycle: let each path end at -1")
        paths = torch.stack([is_parent.matrix_power(steps) for steps in range(len(own))]).sum(0)
        result[start:end] = (paths.long() << nodes).sum(1)
    return result


def checked_offsets(query_offsets: Tensor, rows: int) -> list[int]:
    offsets = query_offsets.tolist()
    if offsets[0] != 0 or offsets != sorted(offsets) or offsets[-1] > rows:
        raise ValueError(f"query_offsets is {query_offsets}: it must rise from 0 to at most the call's {rows} rows")
    return offsets


def checked_lengths(batch: Batch) -> list[int]:
    if (batch.seq_lens < 0).any():
        raise ValueError(f"seq_lens is {batch.seq_lens}: pass no negative length")
    return batch.seq_lens.tolist()


def _requests(batch: Batch, tokens: int) -> Iterator[tuple[int, range, int]]:
    """The number, the rows and the length of each that has new tokens and keys."""
    rows = itertools.starmap(range, itertools.pairwise(checked_offsets(batch.query_offsets, tokens)))
    return (each for each in zip(itertools.count(), rows, checked_lengths(batch)) if each[1] and each[2])
