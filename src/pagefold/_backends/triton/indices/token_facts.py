"""What follows from a token's place in its request, for a block of tokens at a time."""

import torch
import triton
import triton.language as tl

from pagefold._backends.index_interface import Launch, TokenFacts
from pagefold._backends.triton.indices.launcher import Launcher
from pagefold._backends.triton.indices.views import await_inputs, load, load_count, load_index, size_of, store

_BLOCK = 128
_PROBES = tl.constexpr(32)


def describe_tokens(call: TokenFacts, device: torch.device) -> Launch:
    grid = (-(-max(call.end_token - call.first_token, call.out_covered[3]) // _BLOCK), 1)
    return _describe_tokens.bind(call, device, grid, 4, call.page_size, call.ratio, call.ranks, call.interleave, _BLOCK)


@triton.jit
def find_request(query_offsets: tl.tuple, requests: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The last request that starts at or before one token, or 0. Each step narrows the search 32 times."""
    low, step = requests * 0, requests
    while step > 1:
        step = tl.cdiv(step, _PROBES)
        probe = low + (1 + tl.arange(0, _PROBES)) * step
        low += step * tl.sum(((probe < requests) & (load_count(query_offsets, probe) <= token)).to(tl.int32))
    return low


@triton.jit
def locate(
    query_offsets: tl.tuple, seq_lens: tl.tuple, request: tl.tensor, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Whether the token is the request's; its position; and the request's cached keys, and all its keys."""
    start, end = load_count(query_offsets, request), load_count(query_offsets, request + 1)
    seq_len = load_count(seq_lens, request)
    return (request >= 0) & (start <= token) & (token < end), seq_len - (end - token), seq_len - (end - start), seq_len


@Launcher
def _describe_tokens(
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    requests: tl.tuple,
    own_slots: tl.tuple,
    out_requests: tl.tuple,
    out_valid: tl.tuple,
    span_offsets: tl.tuple,
    span_starts: tl.tuple,
    span_ends: tl.tuple,
    out_left: tl.tuple,
    out_right: tl.tuple,
    entry_table: tl.tuple,
    out_entry_slots: tl.tuple,
    first_key: tl.tuple,
    out_covered: tl.tuple,
    end_token: tl.tensor,
    first_token: tl.tensor,
    span_reach: tl.tensor,
    first_span_token: tl.tensor,
    first_request: tl.tensor,
    window: tl.tensor,
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    RANKS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = first_token + index
    wanted = token < end_token
    await_inputs(EARLY)
    own_slot = load(own_slots, None, token, -1, None)
    if requests[1] != 0:
        request = load_index(requests, None, token, wanted)
    else:
        request, step = tl.zeros([BLOCK], tl.int32), size_of(seq_lens)
        while step > 1:  # the three loads of a step wait together
            step = tl.cdiv(step, 4)
            passed = tl.zeros([BLOCK], tl.int32)
            for quarter in tl.static_range(1, 4):
                probe = request + quarter * step
                passed += ((probe < size_of(seq_lens)) & (load_count(query_offsets, probe) <= token)).to(tl.int32)
            request += passed * step
    real, position, _, _ = locate(query_offsets, seq_lens, request, token)
    store(out_requests, None, token, tl.where(real, request, 0), wanted)
    store(out_valid, None, token, own_slot >= 0, wanted)

    if out_left[1] != 0:
        first_span = load_count(span_offsets, request)
        spans = tl.minimum(load_count(span_offsets, request + 1), size_of(span_starts)) - first_span
        spans = tl.where(real & wanted & (span_reach > 0), spans, 0)
        left, right = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
        for span in range(tl.max(spans)):
            start, last = load_count(span_starts, first_span + span), load_count(span_ends, first_span + span)
            inside = (span < spans) & (start <= position) & (position <= last)
            left = tl.where(inside, tl.minimum(position - start, span_reach - 1), left)
            right = tl.where(inside, tl.minimum(last - position, span_reach), right)
        store(out_left, None, token, left, wanted & (token >= first_span_token))
        store(out_right, None, token, right, wanted & (token >= first_span_token))

    if out_entry_slots[1] != 0:
        completes = real & (own_slot >= 0) & (position >= 0) & ((position + 1) % RATIO == 0)
        entry = (position // INTERLEAVE // RANKS * INTERLEAVE + position % INTERLEAVE) // RATIO
        page = load_index(entry_table, request, entry // PAGE_SIZE, completes).to(tl.int64)
        store(out_entry_slots, None, token, tl.where(page < 0, -1, page * PAGE_SIZE + entry % PAGE_SIZE), wanted)

    if out_covered[1] != 0:
        own = first_request + index
        query_len = tl.maximum(load_count(query_offsets, own + 1) - load_count(query_offsets, own), 0)
        context = tl.maximum(load_count(seq_lens, own) - query_len - load_count(first_key, own), 0)
        store(out_covered, None, index, query_len + tl.minimum(context, window - 1), None)
