"""A page table as CSR lists. Several programs share a request, so that a long one fills the GPU."""

import triton
import triton.language as tl

from pagefold._backends.triton.indices.launcher import launcher
from pagefold._backends.triton.indices.tokens import BAD_BATCH, check_offsets
from pagefold._backends.triton.indices.views import (
    as_index,
    await_inputs,
    blame,
    clamp,
    load,
    load_slice,
    no_fault,
    report,
    report_negative,
    size_of,
    store,
    store_slice,
    unsigned,
)
from pagefold._backends.triton.records import MAX_LENGTH
from pagefold._contract.index_calls import Launch, Pages, Site

PROGRAMS = 512  # enough to fill a GPU: 2,048 were no faster
_BLOCK = 1024
_WARPS = 4


def sharers(rows: int, longest: int, block: int) -> int:
    """Programs for each row. The host does not know the lengths, so they take the row's blocks in turn."""
    return max(min(-(-longest // block), PROGRAMS // (rows or 1)), 1)


def list_pages(call: Pages, site: Site) -> Launch:
    groups = min(max(call.kv_lens[3], 1), PROGRAMS)
    return _list_pages.bind(
        call, site, (groups, sharers(groups, call.table[3], _BLOCK)), _WARPS, call.page_size, _BLOCK
    )


@triton.jit
def _pages_of(
    request: tl.tensor,
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    capacity: tl.tensor,
    back: tl.tensor,
    windowed_requests: tl.tensor,
    shared_prefix: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first page that a request lists, how many it lists, the keys in them, and its keys before any query."""
    length = load(seq_lens, None, request, 0, None)
    seq_len = tl.where(unsigned(length) <= capacity, length, 0).to(tl.int32)
    query_len = load(query_offsets, None, request + 1, 0, None) - load(query_offsets, None, request, 0, None)
    cached = clamp(seq_len - tl.maximum(query_len, 1), seq_len)
    first = tl.maximum(tl.where(request < windowed_requests, cached - back, 0), shared_prefix) // PAGE_SIZE
    keys = tl.maximum(seq_len - first * PAGE_SIZE, 0)
    return first, (keys + (PAGE_SIZE - 1)) // PAGE_SIZE, keys, cached


@launcher(
    query_offsets=BAD_BATCH["query_offsets"],
    seq_lens="{seq_lens}[{index}] is negative, or more than {table}'s columns hold: widen the table, or correct the "
    "length",
    table="{table}[{index}] holds a page that is negative or beyond int32: name a page wherever a key is seen",
    indices="{indices} is too short from request {index} on: make the first list with the largest table, or leave out "
    "unset",
    kv_lens="shared_prefix passes the first query of request {index}: end the prefix before every query",
)
def _list_pages(
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    table: tl.tuple,
    indptr: tl.tuple,
    indices: tl.tuple,
    last_page_len: tl.tuple,
    kv_lens: tl.tuple,
    back: tl.tensor,
    windowed_requests: tl.tensor,
    shared_prefix: tl.tensor,
    word: tl.tensor,
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program serves a few consecutive requests. It sums the counts before them itself, which saves a launch."""
    requests, room = tl.maximum(size_of(kv_lens), 1), size_of(indices)
    capacity = tl.minimum(size_of(table).to(tl.int64) * PAGE_SIZE, MAX_LENGTH).to(tl.int32)
    group = tl.cdiv(requests, tl.num_programs(0))
    begin = tl.minimum(tl.program_id(0) * group, requests)
    leads, lane = tl.program_id(1) == 0, tl.arange(0, BLOCK)
    await_inputs(EARLY)

    counts = tl.zeros([BLOCK // 4], tl.int64)
    for first in range(0, begin, BLOCK // 4):
        earlier = first + tl.arange(0, BLOCK // 4)
        _, count, _, _ = _pages_of(
            earlier, query_offsets, seq_lens, capacity, back, windowed_requests, shared_prefix, PAGE_SIZE
        )
        counts += tl.where(earlier < begin, count, 0)
    offset = tl.sum(counts)
    store(indptr, None, begin, offset, leads & (begin == 0))

    for request in range(begin, tl.minimum(begin + group, requests)):
        own = tl.cast(request, tl.int32)
        first_page, pages, keys, cached = _pages_of(
            own, query_offsets, seq_lens, capacity, back, windowed_requests, shared_prefix, PAGE_SIZE
        )
        seq_len = load(seq_lens, None, own, 0, None)
        fault = blame(no_fault(own), indices, own, offset + pages > room)
        fault = blame(fault, kv_lens, own, (seq_len > 0) & (shared_prefix > cached))
        fault = blame(fault, seq_lens, own, unsigned(seq_len) > capacity)
        fault = check_offsets(query_offsets, size_of(seq_lens), own, 0, MAX_LENGTH, fault)
        unseen = tl.maximum(cached - back, 0) // PAGE_SIZE - first_page  # listed, but free to hold anything
        for first in range(tl.program_id(1) * BLOCK, pages, tl.num_programs(1) * BLOCK):
            page = load_slice(table, own, first_page + first, pages - first, lane)
            store_slice(indices, None, offset + first, pages - first, lane, page)
            report_negative(word, table, own, tl.where(lane < unseen - first, 0, as_index(page)))
        offset += pages
        store(indptr, None, own + 1, tl.minimum(offset, room), leads)
        store(last_page_len, None, own, keys - tl.maximum(pages - 1, 0) * PAGE_SIZE, leads)
        store(kv_lens, None, own, keys, leads)
        report(word, fault)
