"""Runs of a table's rows, copied out. Several programs share a run, so that a long request fills the GPU."""

import torch
import triton
import triton.language as tl

from pagefold._backends.index_interface import Launch, Pages, Segments
from pagefold._backends.triton.indices.launcher import Launcher
from pagefold._backends.triton.indices.views import MAX_INDEX, await_inputs, load, load_count, size_of, store
from pagefold._backends.triton.records import MAX_LENGTH

PROGRAMS = 512  # enough to fill a GPU: 2,048 were no faster
_BLOCK = 1024
_SAMPLED_BLOCK = 128  # each value is a cache line of its own
_WARPS = 4


def sharers(rows: int, longest: int, block: int) -> int:
    """Programs for each row. The host does not know the lengths, so they take the row's blocks in turn."""
    return max(min(-(-longest // block), PROGRAMS // (rows or 1)), 1)


def copy_segments(call: Segments, device: torch.device) -> Launch:
    block = _BLOCK if call.sample == 1 else _SAMPLED_BLOCK
    longest = min(-(-call.table[3] * call.expand // call.sample), call.out[3], call.max_count)
    grid = (call.batch, sharers(call.batch, longest, block))
    return _copy_segments.bind(call, device, grid, _WARPS, call.expand, call.sample, block)


def list_pages(call: Pages, device: torch.device) -> Launch:
    groups = min(max(call.kv_lens[3], 1), PROGRAMS)
    return _list_pages.bind(
        call, device, (groups, sharers(groups, call.table[3], _BLOCK)), _WARPS, call.page_size, _BLOCK
    )


@Launcher
def _copy_segments(
    table: tl.tuple,
    rows: tl.tuple,
    starts: tl.tuple,
    lens: tl.tuple,
    offsets: tl.tuple,
    mapping: tl.tuple,
    out: tl.tuple,
    max_count: tl.tensor,
    EARLY: tl.constexpr,
    EXPAND: tl.constexpr,
    SAMPLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment = tl.program_id(0)
    await_inputs(EARLY)
    row = load(rows, None, segment, -1, None)
    start = load(starts, None, segment, 0, None).to(tl.int64)
    length = load(lens, None, segment, 0, None).to(tl.int64)
    offset = load(offsets, None, segment, 0, None).to(tl.int64)
    positions = tl.minimum(size_of(table).to(tl.int64) * EXPAND, MAX_INDEX)
    length = tl.where(offset < 0, 0, tl.minimum(tl.maximum(length, 0), positions))
    count = tl.minimum((length + (SAMPLE - 1)) // SAMPLE, max_count)
    out_row = segment if offsets[1] == 0 else segment * 0

    lane = tl.arange(0, BLOCK)
    for first in range(tl.program_id(1).to(tl.int64) * BLOCK, count, tl.num_programs(1) * BLOCK):
        wanted = lane < (count - first).to(tl.int32)
        position = (start + first * SAMPLE + lane.to(tl.int64) * SAMPLE).to(tl.uint64)
        value = load(table, row, (position // EXPAND).to(tl.int64), -1, wanted)
        if EXPAND > 1:
            value = value.to(tl.int64) * EXPAND + (position % EXPAND).to(tl.int64)
        if SAMPLE > 1:
            value = tl.where(value < 0, -1, value // SAMPLE)
        if mapping[1] != 0:
            value = load(mapping, None, value, -1, wanted)
        store(out, out_row, offset + first + lane, value, wanted)


@triton.jit
def _pages_of(
    request: tl.tensor,
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    table: tl.tuple,
    back: tl.tensor,
    windowed_requests: tl.tensor,
    shared_prefix: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first page that a request lists, how many it lists, and the keys in them."""
    capacity = tl.minimum(size_of(table).to(tl.int64) * PAGE_SIZE, MAX_LENGTH).to(tl.int32)
    seq_len = tl.minimum(load_count(seq_lens, request), capacity)
    query_len = load_count(query_offsets, request + 1) - load_count(query_offsets, request)
    cached = tl.maximum(seq_len - tl.maximum(query_len, 1), 0)
    first = tl.maximum(tl.where(request < windowed_requests, cached - back, 0), shared_prefix) // PAGE_SIZE
    keys = tl.maximum(seq_len - first * PAGE_SIZE, 0)
    return first, (keys + (PAGE_SIZE - 1)) // PAGE_SIZE, keys


@Launcher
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
    EARLY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program serves a few consecutive requests. It sums the counts before them itself, which saves a launch."""
    requests, room = size_of(kv_lens), size_of(indices)
    group = tl.cdiv(requests, tl.num_programs(0))
    begin = tl.minimum(tl.program_id(0) * group, requests)
    leads = tl.program_id(1) == 0
    await_inputs(EARLY)

    counts = tl.zeros([BLOCK // 4], tl.int64)
    for first in range(0, begin, BLOCK // 4):
        earlier = first + tl.arange(0, BLOCK // 4)
        _, count, _ = _pages_of(
            earlier, query_offsets, seq_lens, table, back, windowed_requests, shared_prefix, PAGE_SIZE
        )
        counts += tl.where(earlier < begin, count, 0)
    offset = tl.sum(counts)
    store(indptr, None, begin, offset, leads & (begin == 0))

    for request in range(begin, tl.minimum(begin + group, requests)):
        own = tl.cast(request, tl.int32)
        first_page, pages, keys = _pages_of(
            own, query_offsets, seq_lens, table, back, windowed_requests, shared_prefix, PAGE_SIZE
        )
        for first in range(tl.program_id(1) * BLOCK, pages, tl.num_programs(1) * BLOCK):
            page = first + tl.arange(0, BLOCK)
            store(indices, None, offset + page, load(table, own, first_page + page, -1, page < pages), page < pages)
        offset += pages
        store(indptr, None, own + 1, tl.minimum(offset, room), leads)
        store(last_page_len, None, own, keys - tl.maximum(pages - 1, 0) * PAGE_SIZE, leads)
        store(kv_lens, None, own, keys, leads)
