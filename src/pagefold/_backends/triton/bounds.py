"""The planner's first kernel: the visibility rule becomes a row of bounds for each token.

Index values are not trusted. Whatever they are, loads stay inside their tensors and ranges inside the page table.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from pagefold._backends import faults, spans
from pagefold._backends.triton import tuning
from pagefold._backends.triton.launch import Arguments, Variants, kernel
from pagefold._backends.triton.reach import (
    clamped,
    depth_of,
    given_length,
    load_given,
    load_index,
    local_key,
    reach_of,
    rule_of,
)
from pagefold._backends.triton.records import MAX_LENGTH, MAX_TREE_TOKENS, ROW
from pagefold._backends.triton.snapshot import take_snapshot
from pagefold._contract import limits, schedule
from pagefold._contract.schedule import Step

_TOKENS = 128
_NO_SPANS = None, 0, 0, 0, 0


def write_rows(
    rows: Tensor, step: Step, page_size: int | None, demands: Tensor | None = None, own_table: Tensor | None = None
) -> None:
    """The same launch checks the step, and takes its snapshot if given a schedule's `demands` and `own_table`."""
    offsets, seq_lens, table, given_spans, first_key, tree, tree_offsets, causal, sink_tokens, rule, shard = step[:-2]
    if table is not None and page_size is not None:
        key_ends, key_limit = None, min(table.shape[1] * page_size, limits.MAX_LENGTH)
    else:
        key_ends = seq_lens.cumsum(0, dtype=torch.int64) if step.key_offsets is None else None
        key_limit = limits.MAX_LENGTH
    tokens, requests, device = rows.shape[0], seq_lens.shape[0], rows.device
    checkers = max(min(requests, tuning.gpu_of(device).processors // 2, schedule.SUMMARY_WORDS), 1)
    kinds: list[Any] = [device, demands is None, key_ends is None]

    def strided(value: Tensor | None, absent: Arguments = (None, 0)) -> Arguments:
        if value is None:
            kinds.append(None)
            return absent
        strides = value.stride()
        kinds.append(value.dtype if max(strides) < 2**31 else (value.dtype, strides))
        return value, *strides

    both_spans: Arguments = _NO_SPANS, _NO_SPANS
    if given_spans is not None:
        count = given_spans.shape[1]
        both_spans = (*strided(given_spans), count), (*strided(spans.searchable(given_spans)), count)
    arguments = (
        (*strided(own_table)[:2], *strided(table, (None, 0, 0))),
        (tokens, requests, requests.bit_length(), key_limit),
        (*strided(offsets), *strided(seq_lens), *strided(first_key), *strided(step.key_offsets)),
        *both_spans,
        (*strided(tree), 0 if tree is None else min(tree.shape[0], limits.MAX_LENGTH), *strided(tree_offsets)),
        key_ends,
        strided(step.token_ranges, (None, 0, 0)),
        (*rule,),
        (*strided(causal), *strided(sink_tokens)),
        (*shard, page_size or 1),
    )
    kind, grid = (*kinds, rows.data_ptr() % 16), (checkers + -(-tokens // _TOKENS), 1, 1)
    _row_writer.launch(kind, grid, rows, checkers, faults.word_for(device), demands, *arguments, _TOKENS)


@kernel("rows")
def _write_rows(
    rows: tl.tensor,
    checkers: tl.tensor,  # the first programs, which take the snapshot
    fault_word: tl.tensor,
    demands: tl.tensor,
    tables: tl.tuple,  # the plan's own and the step's. In all these a pointer, or None, is followed by its strides
    sizes: tl.tuple,
    lengths: tl.tuple,
    given: tl.tuple,  # the step's spans
    spans: tl.tuple,  # and the same made searchable
    drafts: tl.tuple,
    key_ends: tl.tensor,
    ranges: tl.tuple,
    rule: tl.tuple,
    own: tl.tuple,  # see `rule_of`
    shard: tl.tuple,
    TOKENS: tl.constexpr,
) -> None:
    if tl.program_id(0) < checkers:
        take_snapshot(checkers, fault_word, demands, (tables, sizes, lengths, given, spans, drafts, rule, own, shard))
        return
    tokens, requests, search_steps, key_limit = sizes
    offsets, offsets_stride, _seq_lens, _stride, first_key, first_key_stride, key_offsets, key_offsets_stride = lengths
    tree, tree_stride, tree_len, tree_offsets, tree_offsets_stride = drafts
    rank, world, page_size = shard
    token = (tl.program_id(0) - checkers).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    zero = tl.zeros([TOKENS], tl.int64)

    # The last request that starts at or before the token; `requests` stands for the padding after them all.
    request = zero
    for step in range(search_steps):
        later = request + (1 << (search_steps - 1 - step))
        exists = later <= requests
        request = tl.where(exists & (load_index(offsets, later, offsets_stride, exists) <= token), later, request)
    start = tl.minimum(load_index(offsets, request, offsets_stride, request <= requests), token)
    real = request < requests
    end = tl.where(real, load_index(offsets, request + 1, offsets_stride, real), tokens)
    query_len = tl.maximum(end, token + 1) - start
    seq_len = clamped(given_length(lengths, request, real))
    first = zero if first_key is None else load_index(first_key, request, first_key_stride, real)
    own_rule = rule_of(rule, own, request, real)
    cached, sink_tokens = seq_len - query_len, own_rule[3]

    position = cached + token - start
    word, tree_start = zero, zero + MAX_LENGTH
    if tree is not None:
        first_word = load_index(tree_offsets, request, tree_offsets_stride, real)
        size = tl.minimum(load_index(tree_offsets, request + 1, tree_offsets_stride, real), tree_len) - first_word
        draft, root = size - query_len + token - start, seq_len - size
        word = tl.load(tree + (first_word + draft) * tree_stride, mask=(seq_len > 0) & (draft >= 0), other=0)
        in_tree = word != 0
        position = tl.where(in_tree, root + depth_of(word), position)
        tree_start = tl.where(in_tree, root, tree_start)

    back, ahead = reach_of(position, request, real, own_rule, spans)
    floor = position - back
    lo = tl.maximum(tl.minimum(floor, tree_start), first)
    hi = tl.minimum(position + ahead + 1, seq_len)

    if tree is not None:
        hi = tl.where(in_tree, seq_len, hi)
        kept, place = zero, zero  # a shard's word has bits for its own keys alone
        for bit in range(tl.minimum(tl.max(tl.where(in_tree, size, 0)), MAX_TREE_TOKENS)):
            other = tl.load(tree + (first_word + bit) * tree_stride, mask=bit < size, other=0)
            other_position = root + depth_of(other)
            visible = (root + bit >= first) & ((other_position >= floor) | (other_position < sink_tokens))
            held = (root + bit).to(tl.int32) // page_size % world == rank
            kept |= (word >> bit & (visible & held).to(tl.int64)) << place
            place += held.to(tl.int64)
        word = kept

    sink_lo, sink_hi = first, tl.minimum(lo, sink_tokens)
    if world > 1:  # the map keeps the keys' order, so ranges stay ranges and unions stay whole
        lo, hi = local_key(lo, shard), local_key(hi, shard)
        sink_lo, sink_hi = local_key(sink_lo, shard), local_key(sink_hi, shard)
        tree_start = tl.where(tree_start < MAX_LENGTH, local_key(tree_start, shard), tree_start)
    hi = tl.minimum(hi, key_limit)
    if ranges[0] is not None:
        lo = tl.maximum(lo, load_index(ranges[0], token, ranges[1], token < tokens))
        hi = tl.minimum(hi, load_index(ranges[0] + ranges[2], token, ranges[1], token < tokens))
    sees_sinks = (sink_lo < sink_hi) & (lo <= hi)
    sees = (lo < hi) | sees_sinks
    key_offset = zero
    if key_ends is not None:
        key_offset = tl.load(key_ends + request - 1, mask=real & (request > 0), other=0)
    if key_offsets is not None:
        key_offset = load_given(key_offsets, request, key_offsets_stride, real)
    key_offset = tl.minimum(tl.maximum(key_offset, 0), 2**31 - 1)

    row, planned = rows + token * ROW.WIDTH, token < tokens
    tl.store(row + ROW.REQUEST, tl.where(real, request, -1), mask=planned)
    tl.store(row + ROW.INDEX, token - start, mask=planned)
    tl.store(row + ROW.QUERY_LEN, query_len, mask=planned)
    tl.store(row + ROW.POSITION, position, mask=planned)
    tl.store(row + ROW.LO, tl.where(sees, lo, 0), mask=planned)
    tl.store(row + ROW.HI, tl.where(sees, hi, 0), mask=planned)
    tl.store(row + ROW.SINK_LO, tl.where(sees_sinks, sink_lo, 0), mask=planned)
    tl.store(row + ROW.SINK_HI, tl.where(sees_sinks, sink_hi, 0), mask=planned)
    tl.store(row + ROW.KEY_OFFSET, key_offset, mask=planned)
    tl.store(row + ROW.TREE_START, tree_start, mask=planned)
    tl.store(row + ROW.TREE_LOW, word, mask=planned)
    tl.store(row + ROW.TREE_HIGH, word >> 32, mask=planned)


_row_writer = Variants(_write_rows, enable_fp_fusion=False)
