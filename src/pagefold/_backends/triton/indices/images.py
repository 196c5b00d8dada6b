"""How far each token sees in the last of its request's spans that holds it.

A token tries every span of its request if the step has few. With more, each span first leaves its number on the nodes
of a segment tree that cover its tokens, and a token tries only the highest number above its leaf.
"""

import triton
import triton.language as tl

from pagefold._backends.triton.indices.launcher import launcher
from pagefold._backends.triton.indices.lists import sharers
from pagefold._backends.triton.indices.views import MAX_INDEX, await_inputs, blame, clamp, load, size_of, unsigned
from pagefold._backends.triton.records import MAX_LENGTH
from pagefold._contract.index_calls import Launch, Site, TokenFacts

FEW_SPANS = 64
_BLOCK = 128


def mark_spans(call: TokenFacts, site: Site) -> Launch:
    requests = call.seq_lens[3]
    return _mark_spans.bind(call, site, (requests, sharers(requests, call.span_starts[3], _BLOCK)), 4, _BLOCK)


@launcher()
def _mark_spans(
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    span_offsets: tl.tuple,
    span_starts: tl.tuple,
    span_ends: tl.tuple,
    span_tree: tl.tuple,
    end_token: tl.tensor,
    first_token: tl.tensor,
    word: tl.tensor,
    EARLY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A node holds one more than a span's number. A bad span leaves MAX_INDEX, which has its tokens try them all.

    Token `first_token + i` of `n` has the leaf `n + i`, and node `j` has the parent `j // 2`.
    """
    request, tree = tl.program_id(0), tl.cast(span_tree[0], tl.int64).to(tl.pointer_type(tl.int32))
    await_inputs(EARLY)
    begin = clamp(load(query_offsets, None, request, 0, None), MAX_LENGTH).to(tl.int64)
    end = clamp(load(query_offsets, None, request + 1, 0, None), MAX_LENGTH).to(tl.int64)
    seq_len = clamp(load(seq_lens, None, request, 0, None), MAX_LENGTH)
    first_span = clamp(load(span_offsets, None, request, 0, None), size_of(span_starts))
    end_span = clamp(load(span_offsets, None, request + 1, 0, None), size_of(span_starts))
    end_span = tl.where(tl.maximum(begin, first_token) < tl.minimum(end, end_token), end_span, 0)
    for first in range(first_span + tl.program_id(1) * BLOCK, end_span, tl.num_programs(1) * BLOCK):
        span = first + tl.arange(0, BLOCK)
        start, last = load(span_starts, None, span, 0, None), load(span_ends, None, span, 0, None)
        wild = (unsigned(start) > MAX_LENGTH) | (unsigned(last) > MAX_LENGTH)
        low, high = tl.where(wild, begin, end - seq_len + start), tl.where(wild, end, end - seq_len + last + 1)
        mark = tl.where(wild | (low < begin) | (high > end), MAX_INDEX, span + 1)
        low = tl.maximum(low, tl.maximum(begin, first_token)) + end_token - first_token - first_token
        high = tl.minimum(high, tl.minimum(end, end_token)) + end_token - first_token - first_token
        high = tl.where(span < end_span, high, low)
        while tl.max(high - low) > 0:
            tl.atomic_max(tree + low, mark, mask=(low < high) & (low % 2 == 1), sem="relaxed")
            tl.atomic_max(tree + high - 1, mark, mask=(low < high) & (high % 2 == 1), sem="relaxed")
            low, high = (low + 1) >> 1, high >> 1


@triton.jit
def see_spans(
    span_offsets: tl.tuple,
    span_starts: tl.tuple,
    span_ends: tl.tuple,
    span_tree: tl.tuple,
    leaf: tl.tensor,
    span_reach: tl.tensor,
    request: tl.tensor,
    position: tl.tensor,
    cached: tl.tensor,
    seq_len: tl.tensor,
    wanted: tl.tensor,
    fault: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The reach to the left and to the right, and the fault."""
    first, end = load(span_offsets, None, request, 0, None), load(span_offsets, None, request + 1, -1, None)
    ordered = (unsigned(first) <= unsigned(end)) & (unsigned(end) <= MAX_LENGTH)
    missing = (first < end) & (end > size_of(span_starts))
    spans, first = tl.where(wanted & ordered & ~missing, end - first, 0).to(tl.int32), first.to(tl.int32)
    if span_tree[1] != 0:
        best = tl.max(load(span_tree, None, leaf[:, None] >> tl.arange(0, 32), 0, None), 1) - 1
        start, last = load(span_starts, None, best, 0, None), load(span_ends, None, best, -1, None)
        # Offsets that no token needs may be anything, so another request may have left the mark.
        own = (unsigned(best - first) < spans) & (start <= position) & (position <= last)
        own &= (cached <= start) & (last < seq_len)
        first, spans = tl.where(own, best, first), tl.where(own, 1, tl.where(best < 0, 0, spans))

    left, right, wrong = tl.zeros_like(position), tl.zeros_like(position), wanted & missing
    reached = tl.where(span_reach > 0, position, -1)
    for span in range(tl.max(spans)):
        start = load(span_starts, None, first + span, 1, span < spans)
        last = load(span_ends, None, first + span, 0, span < spans)
        inside = (start <= reached) & (reached <= last)
        wrong |= (unsigned(start) > MAX_LENGTH) | (unsigned(last) > MAX_LENGTH)
        wrong |= inside & ((start < cached) | (last >= seq_len))
        left = tl.where(inside, position - start.to(tl.int32), left)
        right = tl.where(inside, last.to(tl.int32) - position, right)
    fault = blame(blame(fault, span_starts, request, wrong), span_offsets, request, wanted & ~ordered)
    return tl.maximum(tl.minimum(left, span_reach - 1), 0), clamp(right, span_reach), fault
