"""What follows from a token's place in its request, for a block of tokens at a time."""

import torch
import triton
import triton.language as tl

from pagefold._backends.triton.indices import images
from pagefold._backends.triton.indices.launcher import launcher
from pagefold._backends.triton.indices.tokens import BAD_BATCH, bad_pages, find_requests, locate, report_offsets
from pagefold._backends.triton.indices.views import (
    MAX_INDEX,
    await_inputs,
    blame,
    load,
    load_count,
    load_index,
    report,
    size_of,
    store,
)
from pagefold._backends.triton.records import MAX_LENGTH
from pagefold._contract.index_calls import Launch, Site, TokenFacts

_BLOCK = 128


def describe_tokens(call: TokenFacts, site: Site) -> Launch:
    tokens = call.end_token - call.first_token
    lanes = max(tokens, call.seq_lens[3] if call.out_covered[1] else 0)
    grid = (-(-lanes // _BLOCK) + (0 if call.requests[1] else call.seq_lens[3] // _BLOCK + 1), 1)
    constants = (call.page_size, call.ratio, call.ranks, call.interleave, _BLOCK)
    if call.span_starts[3] <= images.FEW_SPANS:
        return _describe_tokens.bind(call, site, grid, 4, *constants)

    def launch() -> None:
        tree = torch.zeros(2 * tokens, dtype=torch.int32, device=site[0])
        with_tree = call._replace(span_tree=(tree.data_ptr(), 4, 1, 2 * tokens, 0))
        images.mark_spans(with_tree, site)()
        _describe_tokens.bind(with_tree, site, grid, 4, *constants)()

    return launch


@triton.jit
def _entry_slot(
    table: tl.tuple,
    out: tl.tuple,
    request: tl.tensor,
    token: tl.tensor,
    entry: tl.tensor,
    completes: tl.tensor,
    fault: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    page = load_index(table, request, (entry // PAGE_SIZE).to(tl.int32), completes)
    slot = tl.where(page < 0, -1, page.to(tl.int64) * PAGE_SIZE + entry % PAGE_SIZE)
    fault = blame(fault, table, request, completes & (page < 0))
    if out[1] == 4:
        slot, fault = tl.where(slot > MAX_INDEX, -1, slot), blame(fault, out, token, slot > MAX_INDEX)
    return slot, fault


@launcher(
    **BAD_BATCH,
    span_offsets="{span_offsets}[{index}] is missing or out of order: pass the running sum of each request's spans",
    span_starts="{span_starts} gives request {index} a span that is missing, out of range, or only in part among its "
    "new tokens: prefill an image in one step",
    entry_table=bad_pages("entry_table"),
    out_entry_slots="{out_entry_slots} is int32 but the slot of token {index} is larger: pass an int64 tensor",
    first_key="{first_key}[{index}] is out of range: pass a position of the request",
    out_covered="query_start_loc_cpu ends the decodes elsewhere than {query_offsets} does, at token {index}: pass this "
    "step's copy, and replay a graph only with the split that it was captured with",
    host_offsets="{host_offsets}[{index}] differs from {query_offsets}[{index}]: pass this step's copy, or None",
    host_lens="{host_lens}[{index}] is below {seq_lens}[{index}]: pass this step's copy, or None",
)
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
    span_tree: tl.tuple,
    out_left: tl.tuple,
    out_right: tl.tuple,
    entry_table: tl.tuple,
    out_entry_slots: tl.tuple,
    first_key: tl.tuple,
    out_covered: tl.tuple,
    host_offsets: tl.tuple,
    host_lens: tl.tuple,
    end_token: tl.tensor,
    first_token: tl.tensor,
    span_reach: tl.tensor,
    first_prefill_token: tl.tensor,
    first_prefill: tl.tensor,
    window: tl.tensor,
    word: tl.tensor,
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    RANKS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lane `index` serves that token from `first_token`, and also the request of that number."""
    count, block = size_of(seq_lens), tl.program_id(0)
    await_inputs(EARLY)
    if requests[1] == 0:
        block -= count // BLOCK + 1
        if block < 0:
            end = tl.minimum(size_of(own_slots), MAX_LENGTH)
            report_offsets(word, query_offsets, host_offsets, count, tl.program_id(0), 0, end, BLOCK)
            return
    index = block * BLOCK + tl.arange(0, BLOCK)
    token = first_token + index
    wanted = token < end_token
    own_slot = load(own_slots, None, token, -1, None)
    if requests[1] != 0:
        request = load_index(requests, None, token, wanted)
        real, position, cached, seq_len, fault = locate(query_offsets, seq_lens, requests, request, token, wanted)
    else:
        request = find_requests(query_offsets, count, token)
        real, position, cached, seq_len, fault = locate(query_offsets, seq_lens, None, request, token, wanted)

    if out_entry_slots[1] != 0:
        place = position.to(tl.uint32)
        completes = real & (own_slot >= 0) & (position >= 0) & (place % RATIO == RATIO - 1)
        entry = (place // INTERLEAVE // RANKS * INTERLEAVE + place % INTERLEAVE) // RATIO
        slot, fault = _entry_slot(entry_table, out_entry_slots, request, token, entry, completes, fault, PAGE_SIZE)

    if out_left[1] != 0:
        prefills = wanted & (token >= first_prefill_token)
        node = end_token - first_token + index
        left, right, fault = images.see_spans(
            span_offsets, span_starts, span_ends, span_tree, node, span_reach,
            request, position, cached, seq_len, real & prefills, fault,
        )  # fmt: skip

    if out_covered[1] != 0:
        fault = blame(fault, out_covered, token, real & ((token < first_prefill_token) != (request < first_prefill)))
        is_prefill = (index >= first_prefill) & (index < count)
        start, stop = load(query_offsets, None, index, 0, None), load(query_offsets, None, index + 1, 0, None)
        replayed, fault = load_count(first_key, index, is_prefill, fault)
        length, fault = load_count(seq_lens, index, is_prefill, fault)
        query_len = tl.maximum(stop - start, 0).to(tl.int32)
        covered = query_len + tl.minimum(tl.maximum(length - query_len - replayed, 0), window - 1)
        fault = blame(fault, host_lens, index, is_prefill & (load(host_lens, None, index, 0, None) < length))

    store(out_requests, None, token, tl.where(real, request, 0), wanted)
    store(out_valid, None, token, own_slot >= 0, wanted)
    if out_entry_slots[1] != 0:
        store(out_entry_slots, None, token, slot, wanted)
    if out_left[1] != 0:
        store(out_left, None, token, left, prefills)
        store(out_right, None, token, right, prefills)
    if out_covered[1] != 0:
        store(out_covered, None, index - first_prefill, covered, None)
    report(word, fault)
