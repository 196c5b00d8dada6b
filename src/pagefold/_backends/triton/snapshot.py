"""The planner's other programs: each request is checked, its seen pages are copied, and its demand is noted.

The checks are those of csrc/checks.cpp. `Schedule` describes the demands.
"""

import triton
import triton.language as tl

from pagefold._backends.triton.faults import report
from pagefold._backends.triton.reach import (
    clamped,
    depth_of,
    given_length,
    is_bad_word,
    load_given,
    load_index,
    local_key,
    reach_of,
    rule_of,
)
from pagefold._backends.triton.records import FAULT, MAX_TREE_TOKENS, SUMMARY_WORDS

_REQUESTS = tl.constexpr(16)  # that a program checks at once
_AT_ONCE = tl.constexpr(1024)


@triton.jit
def take_snapshot(programs: tl.tensor, word: tl.tensor, demands: tl.tensor, step: tl.tuple) -> None:
    """Takes every `programs`-th request. They are at most SUMMARY_WORDS. Without `demands` it only checks."""
    tables, sizes, lengths, given_spans, spans, drafts, rule, own, shard = step
    own_table, _own_width, table, _row_stride, _stride = tables
    tokens, requests, _search_steps, key_limit = sizes
    offsets, offsets_stride, seq_lens, seq_lens_stride, first_key, first_key_stride, key_offsets, key_stride = lengths
    program = tl.program_id(0)
    lane, member = tl.arange(0, _AT_ONCE).to(tl.int64), tl.arange(0, _REQUESTS).to(tl.int64)

    # Offsets that fall leave no row's owner certain, so every program looks for them.
    falls, keys = tl.load(offsets) != 0, tl.zeros([], tl.int64)
    keys_fall = keys < 0
    if key_offsets is not None:
        keys_fall = tl.load(key_offsets) < 0
        keys = tl.load(key_offsets + tl.cast(requests, tl.int64) * key_stride).to(tl.int64)
    for base in range(0, requests, _AT_ONCE):
        index = base + lane
        start = load_given(offsets, index, offsets_stride, index < requests)
        falls |= tl.max((load_given(offsets, index + 1, offsets_stride, index < requests) < start).to(tl.int32)) > 0
        if key_offsets is not None:
            row = load_given(key_offsets, index, key_stride, index < requests)
            next_row = load_given(key_offsets, index + 1, key_stride, index < requests)
            keys_fall |= tl.max((next_row < row).to(tl.int32)) > 0
        elif table is None:
            keys += tl.sum(load_index(seq_lens, index, seq_lens_stride, index < requests))
    everyones = tl.where(falls, FAULT.QUERY_OFFSETS, tl.where(keys_fall, FAULT.KEY_OFFSETS, 0))
    report(word, everyones, program, everyones > 0)
    summary = tl.where(everyones > 0, 2**31, tl.minimum(keys, 2**31))

    for base in range(program, requests, programs * _REQUESTS):
        request = base + member * programs
        real = request < requests
        given_len = given_length(lengths, request, real)
        given_end = load_given(offsets, request + 1, offsets_stride, real)
        first_token, seq_len = load_index(offsets, request, offsets_stride, real), clamped(given_len)
        count, depth, first, fault = clamped(given_end) - first_token, member * 0, member * 0, member * 0
        cached, sink_tokens = seq_len - count, rule_of(rule, own, request, real)[3]
        fault = tl.where(sink_tokens < 0, FAULT.SINK_TOKENS, fault)
        if drafts[0] is not None:
            bad, cached, depth = _check_tree(drafts, request, count, seq_len)
            fault = tl.where(bad, FAULT.TREE, fault)
        if given_spans[0] is not None:
            fault = tl.where(_has_bad_span(given_spans, request, real), FAULT.SPANS, fault)
        if first_key is not None:
            first = load_given(first_key, request, first_key_stride, real)
            fault = tl.where(first < 0, FAULT.FIRST_KEY, fault)
        first, hi = clamped(first), local_key(seq_len, shard)
        fault = tl.where((given_len != seq_len) | (hi > key_limit), FAULT.SEQ_LENS, fault)
        fault = tl.where(everyones > 0, everyones, tl.where(given_end > tokens, FAULT.QUERY_OFFSETS, fault))
        report(word, fault, request, real & (fault > 0))

        sees = (count > 0) & (first < seq_len) & (fault == 0)
        demand = tl.where(sees, seq_len, 0)
        if own_table is not None:
            # No token looks further back than the one at the least position, and the last key is seen.
            back, _ = reach_of(cached + depth, request, real, rule, spans)
            lo = tl.maximum(tl.minimum(cached + depth - back, cached), first)
            ranges = local_key(first, shard), local_key(tl.minimum(lo, sink_tokens), shard), local_key(lo, shard), hi
            demand = _copy_pages(tables, base, programs, sees, ranges, shard[2])
            fault = tl.where(demand >= 2**31, FAULT.PAGE_TABLE, fault)
        summary = tl.maximum(summary, tl.max(tl.where(fault > 0, 2**31, demand)))
        if demands is not None:
            tl.store(demands + SUMMARY_WORDS + 1 + request, tl.where(fault > 0, -fault, demand), mask=real)

    if demands is not None:
        tl.store(demands + lane, summary, mask=(lane < SUMMARY_WORDS) & (lane % programs == program))
        tl.store(demands + SUMMARY_WORDS, -everyones)


@triton.jit
def _check_tree(drafts: tl.tuple, request: tl.tensor, count: tl.tensor, seq_len: tl.tensor) -> tuple[tl.tensor, ...]:
    """For each request: whether its words are bad, the keys before its tree, and its new tokens' least depth.

    One that is no tree has its cached keys there, and a depth of 0.
    """
    tree, stride, tree_len, offsets, offsets_stride = drafts
    has_words = (count > 0) & (seq_len > 0)
    first_word = load_given(offsets, request, offsets_stride, has_words)
    end_word = load_given(offsets, request + 1, offsets_stride, has_words)
    fits = (first_word >= 0) & (first_word <= end_word) & (end_word <= tree_len)
    size, index = tl.where(fits, end_word - first_word, 0), tl.arange(0, MAX_TREE_TOKENS).to(tl.int64)[None, :]
    read = index < size[:, None]
    words = load_given(tree, first_word[:, None] + index, stride, read)
    union = words
    for base in range(MAX_TREE_TOKENS, tl.max(size), MAX_TREE_TOKENS):
        union |= load_given(tree, first_word[:, None] + base + index, stride, base + index < size[:, None])
    is_tree = tl.max((union != 0).to(tl.int32), 1) > 0
    bad = tl.max((read & is_bad_word(words, index, size[:, None])).to(tl.int32), 1) > 0
    bad |= (size < count) | (size > tl.minimum(seq_len, MAX_TREE_TOKENS))
    depth = tl.min(tl.where(read & (index >= (size - count)[:, None]), depth_of(words), MAX_TREE_TOKENS), 1)
    return ~fits | (is_tree & bad), seq_len - tl.where(is_tree, size, count), tl.where(is_tree, depth, 0)


@triton.jit
def _has_bad_span(given: tl.tuple, request: tl.tensor, real: tl.tensor) -> tl.tensor:
    spans, request_stride, stride, end_stride, count = given
    starts, bad = (spans + request * request_stride)[:, None], request < 0
    for base in range(0, count, _AT_ONCE // _REQUESTS):
        span = base + tl.arange(0, _AT_ONCE // _REQUESTS).to(tl.int64)[None, :]
        exists = real[:, None] & (span < count)
        start, end = load_given(starts, span, stride, exists), load_given(starts + end_stride, span, stride, exists)
        bad |= tl.max(((start > end) | ((start < 0) & (start != end))).to(tl.int32), 1) > 0
    return bad


@triton.jit
def _copy_pages(
    tables: tl.tuple, first: tl.tensor, apart: tl.tensor, sees: tl.tensor, ranges: tl.tuple, page_size: tl.tensor
) -> tl.tensor:
    """Of each request's two ranges of keys. Returns the pages that each needs, or 2^31 if no cache has one of them."""
    own_table, own_width, table, row_stride, stride = tables
    sink_lo, sink_hi, lo, hi = ranges
    member, demand = tl.arange(0, _REQUESTS), lo * 0
    sink_count = tl.where(sees & (sink_lo < sink_hi), (sink_hi - 1) // page_size + 1 - sink_lo // page_size, 0)
    count = tl.where(sees & (lo < hi), (hi - 1) // page_size + 1 - lo // page_size, 0)
    sinks, others = sink_lo // page_size << 32 | sink_count, lo // page_size << 32 | count  # a first column, a count
    for place in range(tl.max(tl.where(sees, member + 1, 0))):
        own_sinks = tl.sum(tl.where(member == place, sinks, 0))
        own_others = tl.sum(tl.where(member == place, others, 0))
        leading, request = own_sinks & 0x7FFFFFFF, tl.cast(first + place * apart, tl.int64)
        entries, most = leading + (own_others & 0x7FFFFFFF), tl.zeros([_AT_ONCE], tl.int64)
        for base in range(0, entries, _AT_ONCE):
            index = base + tl.arange(0, _AT_ONCE).to(tl.int64)
            column = index + tl.where(index < leading, own_sinks >> 32, (own_others >> 32) - leading)
            page = load_given(table + request * row_stride, column, stride, index < entries)
            page = tl.minimum(tl.maximum(page, -(2**31)), 2**31 - 1)
            tl.store(own_table + request * own_width + column, page, mask=index < entries)
            most = tl.maximum(most, tl.where(page < 0, 2**31, page + 1))
        demand = tl.where((member == place) & (entries > 0), tl.max(most), demand)
    return demand
