"""Where a token stands in its request, with the checks of csrc/indices/tokens.h."""

import triton
import triton.language as tl

from pagefold._backends.triton.indices.views import blame, clamp, load, load_count, no_fault, report, size_of, unsigned
from pagefold._backends.triton.records import MAX_LENGTH

_PROBES = tl.constexpr(32)

# For the `launcher` of a kernel that calls these functions.
BAD_BATCH = {
    "query_offsets": "{query_offsets} is bad at request {index}: pass the running sum of the query lengths, for no "
    "more tokens than the call has",
    "seq_lens": f"{{seq_lens}}[{{index}}] is out of range: pass a length from 0 to {MAX_LENGTH.value}",
    "requests": "{requests}[{index}] is not the token's request: name the one whose tokens include it",
}


def bad_pages(table: str) -> str:
    return (
        f"{{{table}}}[{{index}}] is too short for the request's length, or holds a page that is out of range: name a "
        "page of the cache wherever a key is seen"
    )


@triton.jit
def tokens_of(
    query_offsets: tl.tuple, requests: tl.tensor, request: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where its tokens begin and end. Whatever the offsets are, every token lies between those of some program."""
    begin = tl.where(request == 0, 0, clamp(load(query_offsets, None, request, 0, None), tokens))
    return begin, tl.where(request == requests, tokens, clamp(load(query_offsets, None, request + 1, 0, None), tokens))


@triton.jit
def check_offsets(
    query_offsets: tl.tuple, requests: tl.tensor, request: tl.tensor, first: tl.tensor, end: tl.tensor, fault: tl.tensor
) -> tl.tensor:
    """Offsets rise from `first` to at most `end`. Call it for each request, and for request 0 even if there is none."""
    start, stop = load(query_offsets, None, request, 0, None), load(query_offsets, None, request + 1, 0, None)
    wrong = (request < requests) & ((unsigned(start) > unsigned(stop)) | (unsigned(stop) > end))
    return blame(fault, query_offsets, request, wrong | ((request == 0) & (start != first)))


@triton.jit
def report_offsets(
    word: tl.tensor,
    query_offsets: tl.tuple,
    copy: tl.tuple,
    requests: tl.tensor,
    checker: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    """`check_offsets` in `requests // THREADS + 1` programs that no result waits for. A `copy` must equal them."""
    request = checker * THREADS + tl.arange(0, THREADS)
    fault = check_offsets(query_offsets, requests, request, first, end, no_fault(request))
    if copy is not None:
        differs = load(copy, None, request, 0, None) != load(query_offsets, None, request, 0, None)
        fault = blame(fault, copy, request, differs)
    report(word, fault)


@triton.jit
def find_request(query_offsets: tl.tuple, requests: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The last request that starts at or before one token, or 0. Each step narrows the search 32 times."""
    low, step = requests * 0, requests
    while step > 1:
        step = tl.cdiv(step, _PROBES)
        probe = low + (1 + tl.arange(0, _PROBES)) * step
        low += step * tl.sum(((probe < requests) & (load(query_offsets, None, probe, 0, None) <= token)).to(tl.int32))
    return low


@triton.jit
def find_requests(query_offsets: tl.tuple, requests: tl.tensor, token: tl.tensor) -> tl.tensor:
    """`find_request` for many tokens. The three loads of a step wait together."""
    request, step = tl.zeros_like(token), requests
    while step > 1:
        step = (step + 3) >> 2
        passed = tl.zeros_like(token)
        for quarter in tl.static_range(1, 4):
            probe = request + quarter * step
            passed += ((probe < requests) & (load(query_offsets, None, probe, 0, None) <= token)).to(tl.int32)
        request += passed * step
    return request


@triton.jit
def locate(
    query_offsets: tl.tuple,
    seq_lens: tl.tuple,
    requests: tl.tuple,
    request: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Whether a wanted token is the request's; its position; the cached keys; all keys; the fault.

    `request` is from `requests`. If those are None it is from a search, and the caller has the offsets checked whole.
    """
    start, end = load(query_offsets, None, request, 0, None), load(query_offsets, None, request + 1, 0, None)
    real = wanted & (unsigned(request) < size_of(seq_lens)) & (start <= token) & (token < end)
    fault = no_fault(request)
    if requests is not None:
        count = tl.minimum(size_of(seq_lens), size_of(query_offsets) - 1)
        fault = blame(fault, requests, token, wanted & ~real & (token < load(query_offsets, None, count, 0, None)))
    seq_len, fault = load_count(seq_lens, request, real, fault)
    if requests is not None:
        fault = blame(fault, query_offsets, request, real & ((start < 0) | (end > MAX_LENGTH)))
    beyond = seq_len - end.to(tl.int32)
    return real, beyond + token, beyond + start.to(tl.int32), seq_len, fault
