"""Lets MLA expand a cached prefix once for all the neighbouring requests of a prefill that have it.

SGLang expands cached keys in chunks, and merges the results. Here the first chunk has each group's common keys, which
all its tokens see as one request. The second has what is left of each request's cached keys.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Group(NamedTuple):
    requests: range
    keys: int  # that they have in common. One alone has all its cached keys


def find_groups(table: Tensor, cached: Sequence[int]) -> list[Group]:
    """Request `r` has the slots `table[r, :cached[r]]`. This waits for the device."""
    differs, where = (table[1:] != table[:-1]).max(1)
    alike = list(map(min, where.masked_fill_(~differs, table.shape[1]).tolist(), cached, cached[1:]))
    groups = [Group(range(1), cached[0])]
    for before, keys in enumerate(alike):
        members, common = groups[-1]
        # Requests that share only a first token, say, must not cut short what those beside them share.
        if 2 * keys > max(alike[max(before - 1, 0) : before + 2]):
            groups[-1] = Group(range(members.start, before + 2), min(common, keys))
        else:
            groups.append(Group(range(before + 1, before + 2), cached[before + 1]))
    return groups


def chunk_lens(groups: Sequence[Group], cached: Sequence[int]) -> list[list[int]]:
    """For each group, and then for each request."""
    return [[group.keys for group in groups], [cached[each] - keys for members, keys in groups for each in members]]


def give_chunks(batch: Any, table: Tensor, groups: Sequence[Group]) -> None:
    """Fills the fields by which SGLang's layers go through the chunks, and `pagefold_group_offsets`."""
    cached = batch.extend_prefix_lens_cpu
    common = [table[members.start, :keys] for members, keys in groups]
    own = [table[each, keys : cached[each]] for members, keys in groups for each in members]
    lens = [each for each in chunk_lens(groups, cached) if any(each)]
    batch.num_prefix_chunks = len(lens)
    batch.prefix_chunk_kv_indices = [torch.cat(slots) for slots in (common, own)[: len(lens)]]
    batch.prefix_chunk_seq_lens = [table.new_tensor(each) for each in lens]
    batch.prefix_chunk_seq_lens_cpu = batch.prefix_chunk_starts_cpu = [None] * len(lens)  # for context parallelism
    ends = list(itertools.accumulate(batch.extend_seq_lens_cpu))
    batch.pagefold_group_offsets = table.new_tensor([0, *(ends[members[-1]] for members, _ in groups)])
