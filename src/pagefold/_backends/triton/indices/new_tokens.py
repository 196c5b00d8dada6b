"""The positions, slots and tree words of a step's new tokens.

A program takes a request, and one more takes the padding. Several share each, so that a long one fills the GPU.
"""

import triton
import triton.language as tl

from pagefold._backends.faults import BAD_TREE
from pagefold._backends.triton.indices.launcher import launcher
from pagefold._backends.triton.indices.lists import PROGRAMS, sharers
from pagefold._backends.triton.indices.tokens import BAD_BATCH, bad_pages, check_offsets, tokens_of
from pagefold._backends.triton.indices.views import (
    MAX_INDEX,
    await_inputs,
    blame,
    clamp,
    is_fault,
    load,
    load_count,
    load_index,
    no_fault,
    report,
    size_of,
    store,
    unsigned,
)
from pagefold._backends.triton.reach import depth_of, is_bad_word
from pagefold._backends.triton.records import MAX_LENGTH, MAX_TREE_TOKENS
from pagefold._contract.index_calls import Ancestors, Launch, NewPositions, NewSlots, Site

_BLOCK, _WARPS = tl.constexpr(256), 4
_CHILD_OF_CACHE, _NO_TREE = tl.constexpr(-1), tl.constexpr(-2)


def list_positions(call: NewPositions, site: Site) -> Launch:
    return _list_positions.bind(call, site, _grid(call.query_offsets[3], call.out[3]), _WARPS)


def list_slots(call: NewSlots, site: Site) -> Launch:
    programs = call.query_offsets[3] if call.page_size else min(call.query_offsets[3], PROGRAMS)
    return _list_slots.bind(call, site, _grid(programs, call.out[3]), _WARPS)


def list_ancestors(call: Ancestors, site: Site) -> Launch:
    return _list_ancestors.bind(call, site, _grid(call.query_offsets[3], call.out[3]), _WARPS)


def _grid(programs: int, tokens: int) -> tuple[int, int]:
    return programs, sharers(programs, tokens, _BLOCK.value)


@triton.jit
def _open(
    query_offsets: tl.tuple, seq_lens: tl.tuple, request: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The rows that a request writes, its keys, and its fault. The padding and a bad request have no keys."""
    requests = size_of(query_offsets) - 1
    begin, end = tokens_of(query_offsets, requests, request, tokens)
    seq_len, fault = load_count(seq_lens, request, request < requests, no_fault(request))
    fault = check_offsets(query_offsets, requests, request, 0, tokens, fault)
    return tl.minimum(begin, end), tl.maximum(begin, end), tl.where(is_fault(fault), 0, seq_len), fault


@launcher(query_offsets=BAD_BATCH["query_offsets"], seq_lens=BAD_BATCH["seq_lens"], tree=BAD_TREE)
def _list_positions(
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    tree: tl.tuple,
    tree_offsets: tl.tuple,
    out: tl.tuple,
    word: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, _BLOCK)
    share, apart = tl.program_id(1) * _BLOCK, tl.num_programs(1) * _BLOCK
    await_inputs(EARLY)
    begin, end, seq_len, fault = _open(query_offsets, seq_lens, request, size_of(out))
    if tree[1] != 0:
        first_word = load_index(tree_offsets, None, request, None)
        end_word = load_index(tree_offsets, None, request + 1, None)
        has_words = (begin < end) & (seq_len > 0)
        fits = (first_word >= 0) & (first_word <= end_word) & (end_word <= tl.minimum(size_of(tree), MAX_LENGTH))
        size = tl.where(has_words & fits, end_word - first_word, 0)
        is_tree = load(tree, None, first_word, 0, size > 0) != 0
        misfit = (size < end - begin) | (size > tl.minimum(seq_len, MAX_TREE_TOKENS))
        fault = blame(fault, tree, request, (has_words & ~fits) | (is_tree & misfit))
        for first in range(share, size, apart):
            index = first + lane
            bits = load(tree, None, first_word + index, 0, index < size)
            wrong = tl.where(is_tree, is_bad_word(bits, index, size), bits != 0)
            report(word, blame(no_fault(request), tree, request, (index < size) & wrong))
    for first in range(begin + share, end, apart):
        token = first + lane
        position = seq_len - end + token
        if tree[1] != 0:
            own = load(tree, None, end_word - end + token, 0, token < tl.where(is_tree, end, 0))
            position = tl.where(is_tree, seq_len - size + depth_of(own).to(tl.int32), position)
        store(out, None, token, clamp(position, tl.maximum(seq_len - 1, 0)), token < end)
    report(word, fault)


@triton.jit
def _keys_of(seq_lens: tl.tuple, request: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """As int64. A bad length counts as more than a ragged cache holds, since no later request's rows are known."""
    length = load(seq_lens, None, request, 0, wanted)
    return tl.where(unsigned(length) <= MAX_LENGTH, length.to(tl.int64), MAX_INDEX + 1)


@launcher(
    query_offsets=BAD_BATCH["query_offsets"],
    seq_lens=BAD_BATCH["seq_lens"],
    table=bad_pages("table"),
    out="{seq_lens} up to request {index} is out of range, or takes a ragged batch past "
    f"{MAX_INDEX.value} keys: correct the lengths, or pass fewer at a time",
)
def _list_slots(
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    table: tl.tuple,
    out: tl.tuple,
    page_size: tl.tensor,
    rank: tl.tensor,
    world: tl.tensor,
    word: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    """Without a table a program sums the keys before it, which saves a launch. So few programs take all requests."""
    group = tl.cdiv(size_of(query_offsets), tl.num_programs(0))
    leader, lane = tl.program_id(0) * group, tl.arange(0, _BLOCK)
    await_inputs(EARLY)
    sums = tl.zeros([_BLOCK], tl.int64)
    if table[1] == 0:
        for earlier in range(0, leader, _BLOCK):
            sums += _keys_of(seq_lens, earlier + lane, earlier + lane < leader)
    end_row = tl.sum(sums)

    for each in range(leader, tl.minimum(leader + group, size_of(query_offsets))):
        request = tl.cast(each, tl.int32)
        begin, end, seq_len, fault = _open(query_offsets, seq_lens, request, size_of(out))
        if table[1] == 0:
            end_row += _keys_of(seq_lens, request, None)
            fault = blame(fault, out, request, (seq_len > 0) & (end_row > MAX_INDEX))
        for first in range(begin + tl.program_id(1) * _BLOCK, end, tl.num_programs(1) * _BLOCK):
            token = first + lane
            key = seq_len - end + token
            stored = (token < tl.where(is_fault(fault), 0, end)) & (key >= 0)
            if table[1] == 0:
                slot = end_row - seq_len + key
            else:
                column = key // page_size
                stored &= column % world == rank
                page = load_index(table, request, column // world, stored)
                report(word, blame(no_fault(request), table, request, stored & (page < 0)))
                stored &= page >= 0
                slot = page.to(tl.int64) * page_size + key % page_size
            store(out, None, token, tl.where(stored, slot, -1), token < end)
        report(word, fault)


@launcher(
    query_offsets=BAD_BATCH["query_offsets"],
    parents="{parents} is bad for request {index}: pass -2 for all its tokens, or a tree of at most 64 in which each "
    "names another, counted from the request's first, and each path ends at -1",
)
def _list_ancestors(
    query_offsets: tl.tuple, parents: tl.tuple, out: tl.tuple, word: tl.tensor, EARLY: tl.constexpr
) -> None:
    """A bad token's word lacks its own bit, so that a plan refuses its request too."""
    request, requests = tl.program_id(0), size_of(query_offsets) - 1
    await_inputs(EARLY)
    begin, end = tokens_of(query_offsets, requests, request, size_of(out))
    fault = check_offsets(query_offsets, requests, request, 0, size_of(out), no_fault(request))
    real, count = (request < requests) & ~is_fault(fault), end - begin
    is_tree = load(parents, None, begin, _NO_TREE, real) != _NO_TREE
    low, high = tl.minimum(begin, end), tl.maximum(begin, end)
    for first in range(low + tl.program_id(1) * _BLOCK, high, tl.num_programs(1) * _BLOCK):
        token = first + tl.arange(0, _BLOCK)
        read, in_tree = token < tl.where(real, high, 0), token < tl.where(is_tree, high, 0)
        own = 1 << ((token - begin) & 63).to(tl.int64)
        node = load(parents, None, token, _NO_TREE, read).to(tl.int64)
        bad = tl.where(in_tree, token < tl.where(count > MAX_TREE_TOKENS, high, 0), node != _NO_TREE)
        bits, climbs = tl.where(in_tree, own, 0), in_tree & ~bad & (node != _CHILD_OF_CACHE)
        while tl.max(climbs.to(tl.int32)) != 0:  # each turn sets a new bit
            bit = 1 << (node & 63)
            bad |= climbs & ((node < 0) | (node >= count) | ((bits & bit) != 0))
            climbs &= ~bad
            bits |= tl.where(climbs, bit, 0)
            node = load(parents, None, begin + node, _CHILD_OF_CACHE, climbs).to(tl.int64)
            climbs &= node != _CHILD_OF_CACHE
        store(out, None, token, tl.where(bad, ~own, bits), token < high)
        report(word, blame(no_fault(request), parents, request, bad))
    report(word, fault)
