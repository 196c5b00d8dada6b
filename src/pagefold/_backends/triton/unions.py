"""Turns lists of chosen blocks into tiles of tokens, each with the sorted union of its tokens' lists.

An *entry* of a union is an int64: a block's id in the high half, and a bit for each token that lists it in the low one.
Blocks that the mask hides are left out. Those that hold a tail or draft keys are added, without a bit. With a union's
blocks laid end to end, a key's *rank* is its place among their keys.

Ids are sorted and made unique in a bitmap, in which an id's place is the number of bits below its own.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends import faults
from pagefold._backends.triton import tuning, visibility
from pagefold._backends.triton.faults import cut_request, judge, report
from pagefold._backends.triton.launch import Variants, kernel
from pagefold._backends.triton.operands import pages_of
from pagefold._backends.triton.reach import depth_of
from pagefold._backends.triton.records import CHOICE, FAULT, MAX_LENGTH, MAX_TREE_TOKENS, ROW, Choice
from pagefold._contract.calls import AttentionCall, MassCall, broadcast_strides

MOST_TOKENS = tl.constexpr(32)  # of a tile
_WORDS = tl.constexpr(512)  # of a bitmap, with 64 ids each. Ids that lie further apart take another round
_AT_ONCE, _BESIDE_DRAFTS = tl.constexpr(512), tl.constexpr(32)  # ids
_NONE = tl.constexpr(2**31 - 1)  # in place of an id
_WARPS, _RESIDENT = 8, 3


class Unions(NamedTuple):
    choices: Tensor  # [lists, tokens, len(Choice)]
    entries: Tensor  # [lists, tokens, room]. A tile has the room of all its tokens
    room: int
    lists: int


def bind(like: AttentionCall | MassCall) -> Callable[[AttentionCall | MassCall, int], Unions]:
    """The launch takes the most tokens of a tile. Requests that would not half fill one get a tile for each token."""
    ids, size, tail = like.blocks
    assert ids is not None
    (tokens, lists, columns), strides, word = ids.shape, broadcast_strides(ids), faults.word_for(ids.device)
    room = columns + 3 + (MAX_TREE_TOKENS.value - 1) // size  # see `_candidates`
    gpu = tuning.gpu_of(ids.device)
    share = triton.cdiv(tokens * lists, gpu.processors * _RESIDENT)
    programs, pages = triton.cdiv(tokens, share) * lists, pages_of(like.pool)
    write = Variants(_write_unions, enable_fp_fusion=False, **tuning.threads(gpu, _WARPS, _RESIDENT))
    lengths = tokens * lists * len(Choice), tokens * lists * room, programs * 2 * _WORDS.value

    def launch(call: AttentionCall | MassCall, tile_tokens: int) -> Unions:
        _, _, _, rows, buffers, table = call.schedule
        choices, entries, bitmaps = (rows.new_empty(length, dtype=torch.int64) for length in lengths)
        unions, given = Unions(choices, entries, room, lists), (call.blocks.ids, *strides, columns, size, int(tail))
        sizes = rows.shape[0], tokens, pages, share, tile_tokens
        write.launch((), (programs, 1, 1), unions, bitmaps, given, word, rows, buffers[0], *sizes, table is not None)
        return unions

    return launch


@triton.jit
def of_token(unions: tl.tuple, own: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `Choice` and the room of a token's list number `own`."""
    place = own.to(tl.int64) * tokens + token
    return unions.choices + place * CHOICE.WIDTH, unions.entries + place * unions.room


@triton.jit
def spoilers(unions: tl.tuple, token: tl.tensor, live: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """NaN for the tokens that have any bad list, and else 0."""
    bad, choice = token * 0, unions.choices + token * CHOICE.WIDTH
    for own in range(unions.lists):
        bad |= tl.load(choice + tokens.to(tl.int64) * own * CHOICE.WIDTH + CHOICE.BAD, mask=live, other=0)
    return tl.where(bad != 0, float("nan"), 0.0)


@triton.jit
def ranks_of(keys: tl.tuple, entries: tl.tensor, count: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, ...]:
    """How many of a union's keys lie below each of four `keys`."""
    which = tl.arange(0, 4)
    key = tl.where(which < 2, tl.where(which == 0, keys[0], keys[1]), tl.where(which == 2, keys[2], keys[3]))
    below = tl.zeros([4, _AT_ONCE], tl.int32)
    for first in range(0, count, _AT_ONCE):
        index = first + tl.arange(0, _AT_ONCE)
        entry = tl.load(entries + index, mask=index < count, other=0, cache_modifier=".cg")
        start = tl.where(index < count, (entry >> 32).to(tl.int32) * size, MAX_LENGTH)
        below += tl.minimum(tl.maximum(key[:, None] - start[None, :], 0), size)
    rank = tl.sum(below, 1)
    return (
        tl.sum(rank * (which == 0)),
        tl.sum(rank * (which == 1)),
        tl.sum(rank * (which == 2)),
        tl.sum(rank * (which == 3)),
    )


@kernel()
def _write_unions(
    unions: tl.tuple,
    bitmaps: tl.tensor,  # for each program: its words, and how many entries come before each
    given: tl.tuple,  # the ids, their strides and their columns, the blocks' size, and whether they have a tail
    fault_word: tl.tensor,
    rows: tl.tensor,
    demands: tl.tensor,
    planned_tokens: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    share: tl.tensor,  # a program takes the tiles that begin among so many tokens, for one list
    tile_tokens: tl.tensor,
    PAGED: tl.constexpr,
) -> None:
    ids, token_stride, list_stride, column_stride, columns, size, has_tail = given
    own, token = tl.program_id(0) % unions.lists, (tl.program_id(0) // unions.lists).to(tl.int64) * share
    end, cut = tl.minimum(token + share, tokens), cut_request(rows, tokens, planned_tokens)
    bitmap = bitmaps + tl.program_id(0).to(tl.int64) * (2 * _WORDS)
    while token < end:
        row = rows + token * ROW.WIDTH
        index, query_len = tl.load(row + ROW.INDEX), tl.load(row + ROW.QUERY_LEN)
        bad = judge(fault_word, demands, rows, token, cut, pages, PAGED)
        most = tl.where(bad | (2 * query_len < tile_tokens), 1, tile_tokens)  # a bad request's rows may not agree
        count = tl.minimum(tl.minimum(most - index % most, query_len - index), (tokens - token).to(tl.int32))
        if index % most == 0:
            choice, entries = of_token(unions, own, token, tokens)
            slot = tl.arange(0, MOST_TOKENS)
            choices, member = choice + slot * CHOICE.WIDTH, slot < count
            lo, hi, sink_lo, sink_hi, _, _ = visibility.load_bounds(row + slot * ROW.WIDTH, member)
            tail = _tail_of(tl.load(row + slot * ROW.WIDTH + ROW.POSITION, mask=member, other=0), size, has_tail)
            tl.store(choices + CHOICE.TOKENS, tl.where(slot == 0, count, 0), mask=member)
            tl.store(choices + CHOICE.BAD, slot * 0 + bad.to(tl.int32), mask=member)
            tl.store(choices + CHOICE.TAIL, tail, mask=member)

            lists = ids + token * token_stride + own.to(tl.int64) * list_stride
            tile = (row, count, lists, token_stride, column_stride, columns, size, has_tail)
            found, tree_start = 0, tl.load(row + ROW.TREE_START)
            if (tl.load(row + ROW.REQUEST) >= 0) & ~bad:
                found = _unite(tile, entries, bitmap, (fault_word, choice, token))
                if tree_start < MAX_LENGTH:
                    _choose_drafts(tile, choice, visibility.drafts_of(rows, token, tokens))
            first_key = tl.min(tl.where(member, tl.where(sink_lo < sink_hi, sink_lo, lo), MAX_LENGTH))
            inner_hi = tl.minimum(tl.min(tl.where(member, tl.minimum(hi, tail), MAX_LENGTH)), tree_start // size * size)
            ranks = ranks_of((first_key, tl.max(lo), inner_hi, tl.max(hi)), entries, found, size)
            tl.store(choice + CHOICE.ENTRIES, found)
            for each in tl.static_range(4):
                tl.store(choice + CHOICE.BEGIN + each, ranks[each])
        token += tl.maximum(count, 1)


@triton.jit
def _tail_of(position: tl.tensor, size: tl.tensor, has_tail: tl.tensor) -> tl.tensor:
    first = tl.maximum(position + 1, 0) // size * size
    return tl.where((has_tail != 0) & (first <= position), first, MAX_LENGTH)


@triton.jit
def _candidates(tile: tl.tuple, first: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each token has `width` of them: its ids, its tail's block, and the blocks of any draft keys.

    Returns each one's id or `_NONE`, its token in the tile, whether that lists it, and whether the id is bad.
    """
    first_row, count, lists, token_stride, column_stride, columns, size, has_tail = tile
    index = first + tl.arange(0, _AT_ONCE)
    slot, column = index // width, index % width
    row, exists, is_listed = first_row + slot * ROW.WIDTH, slot < count, column < columns
    offset = slot.to(tl.int64) * token_stride + column.to(tl.int64) * column_stride
    listed = tl.load(lists + offset, mask=exists & is_listed, other=-1)
    bounds = visibility.load_bounds(row, exists)
    tail = _tail_of(tl.load(row + ROW.POSITION, mask=exists, other=0), size, has_tail)
    added = tl.where(
        column == columns, tl.where(tail < MAX_LENGTH, tail // size, -1), bounds[4] // size + column - columns - 1
    )
    block = tl.where(is_listed, tl.minimum(tl.maximum(listed, -1), MAX_LENGTH).to(tl.int32), added)
    start = block.to(tl.int64) * size
    return tl.where(visibility.meets(start, start + size, bounds), block, _NONE), slot, is_listed, listed < -1


@triton.jit
def _unite(tile: tl.tuple, entries: tl.tensor, bitmap: tl.tensor, blame: tl.tuple) -> tl.tensor:
    """Writes a tile's entries, and returns their number. The atomics only set bits, so their order changes nothing."""
    row, count, columns, size = tile[0], tile[1], tile[5], tile[6]
    fault_word, choice, token = blame
    width = columns + 1 + tl.where(tl.load(row + ROW.TREE_START) < MAX_LENGTH, (MAX_TREE_TOKENS - 1) // size + 2, 0)
    word, lane = tl.arange(0, _WORDS), tl.arange(0, _AT_ONCE)
    found, least = 0, 0
    while least < _NONE:  # a round for the ids from `least` on that the bitmap holds
        tl.store(bitmap + word, 0)
        tl.debug_barrier()
        later = tl.full([_AT_ONCE], _NONE, tl.int32)
        for first in range(0, count * width, _AT_ONCE):
            block, slot, is_listed, bad = _candidates(tile, first, width)
            report(fault_word, FAULT.BLOCK_IDS, token + slot, bad)
            tl.store(choice + slot * CHOICE.WIDTH + CHOICE.BAD, 1, mask=bad)
            own, bit, held = _bit_of(block, least)
            tl.atomic_or(bitmap + own, bit, mask=held, sem="relaxed")
            later = tl.minimum(later, tl.where(held | (block < least), _NONE, block))
        tl.debug_barrier()

        counts = (depth_of(tl.load(bitmap + word, cache_modifier=".cg")) + 1).to(tl.int32)
        tl.store(bitmap + _WORDS + word, found + tl.cumsum(counts, 0) - counts)
        total = found + tl.sum(counts)
        for first in range(found, total, _AT_ONCE):
            tl.store(entries + first + lane, 0, mask=first + lane < total)
        tl.debug_barrier()

        for first in range(0, count * width, _AT_ONCE):
            block, slot, is_listed, bad = _candidates(tile, first, width)
            own, bit, held = _bit_of(block, least)
            below = tl.load(bitmap + own, mask=held, other=0, cache_modifier=".cg") & (bit - 1)
            place = tl.load(bitmap + _WORDS + own, mask=held, other=0, cache_modifier=".cg") + depth_of(below) + 1
            entry = block.to(tl.int64) << 32 | is_listed.to(tl.int64) << (slot % MOST_TOKENS).to(tl.int64)
            tl.atomic_or(entries + place, entry, mask=held, sem="relaxed")
        tl.debug_barrier()
        found, least = total, tl.min(later)
    return found


@triton.jit
def _bit_of(block: tl.tensor, least: tl.tensor) -> tuple[tl.tensor, ...]:
    """A block's word and bit in a bitmap that begins at `least`, and whether it has one."""
    offset = block - least
    return offset >> 6, 1 << (offset & 63).to(tl.int64), (offset >= 0) & (offset < 64 * _WORDS)


@triton.jit
def _choose_drafts(tile: tl.tuple, choice: tl.tensor, drafts: tl.tuple) -> None:
    """Writes `TREE`. A draft key is chosen by the block of its position, which need not be that of its index."""
    first_row, count, lists, token_stride, column_stride, columns, size, has_tail = tile
    bit = tl.arange(0, MAX_TREE_TOKENS)
    key_position = visibility.position_of(drafts[2] + bit, drafts)
    for slot in range(count):
        row = first_row + slot * ROW.WIDTH
        position = tl.load(row + ROW.POSITION)
        chosen = ((_tail_of(position, size, has_tail) <= key_position) & (key_position <= position)).to(tl.int32)
        for first in range(0, columns, _BESIDE_DRAFTS):
            column = (first + tl.arange(0, _BESIDE_DRAFTS)).to(tl.int64)
            own = lists + tl.cast(slot, tl.int64) * token_stride + column * column_stride
            listed = tl.load(own, mask=column < columns, other=-1)
            chosen |= tl.max((listed[None, :] == (key_position // size)[:, None]).to(tl.int32), 1)
        tree = tl.load((row + ROW.TREE_LOW).to(tl.pointer_type(tl.int64)))
        tl.store(choice + slot * CHOICE.WIDTH + CHOICE.TREE, tree & tl.sum(chosen.to(tl.int64) << bit.to(tl.int64)))
