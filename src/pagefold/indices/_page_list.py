"""A page table as CSR lists."""

from typing import NamedTuple

from torch import Tensor

from pagefold._contract.index_calls import MAX_INDEX, Pages, Vector
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._core.batch import Batch, review
from pagefold._torch import tracing
from pagefold.indices._arguments import INT32, Arguments, Ran
from pagefold.indices._remembered import remembered


class PageList(NamedTuple):
    """Request `r` has the pages `indices[indptr[r]:indptr[r + 1]]`, which hold `kv_lens[r]` keys. All are int32."""

    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor
    kv_lens: Tensor


@tracing.outside_graphs
def page_list(
    batch: Batch,
    page_size: int,
    *,
    window: int | None = None,
    num_decodes: int | None = None,
    shared_prefix: int = 0,
    out: PageList | None = None,
) -> PageList:
    """Each request's pages in FlashInfer's form: the named tuple `(indptr, indices, last_page_len, kv_lens)`, int32.

    `indices` is unwritten from `indptr[-1]` on. `kv_lens` counts the keys in the listed pages, and goes with them in
    place of `seq_lens`. Table entries that are not listed are never read.

    Args:
        batch: The requests, with a page table.
        page_size: Slots in a page.
        window: How many keys a token sees looking back, its own included (`window_left + 1`). Pages that no new token
            sees are skipped. The consumer must still mask, since the first page may begin with hidden keys.
        num_decodes: Only this many leading requests skip pages outside the window. By default all do.
        shared_prefix: Tokens, in whole pages, to leave out at the start of every request.
        out: An earlier result to refill and return. Requests that it has to spare become padding.
    """
    if type(batch) is not Batch:
        validate.instance("batch", batch, Batch)
    if batch.page_table is None:
        raise ValueError("page_table is None, so there are no pages to list: give the Batch a table")
    if batch.shard is not None:
        raise ValueError(f"shard={batch.shard}: page_list lists whole requests, so pass a batch without a shard")
    if window is not None and batch.spans is not None:
        raise ValueError(f"spans may reach beyond window={window}: list all pages, or use window_slots")
    if batch.first_key is not None:
        raise ValueError("first_key is given, but a page list cannot hide keys: leave it out, or use window_slots")
    if batch.sink_tokens is not None:
        raise ValueError("sink_tokens is given, but a page list has no gaps: leave it out, or use window_slots")
    if out is not None and not isinstance(out, PageList):
        raise TypeError(f"out is a {type(out).__name__}: pass an earlier result of page_list")
    # These change no request's pages. The others are checked as they are passed on.
    if batch.spans is not None or batch.tree is not None or batch.causal is not None:
        review(batch)
    offsets, table = batch.query_offsets, batch.page_table
    new = _list_pages(offsets, batch.seq_lens, table, page_size, window, num_decodes, shared_prefix, *out or ())
    return out or PageList(*new)


@remembered("page_list")
def _list_pages(
    query_offsets: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    page_size: int,
    window: int | None,
    num_decodes: int | None,
    shared_prefix: int,
    *out: Tensor,
) -> Ran:
    arguments = Arguments("page_list", "the batch", seq_lens)
    lengths = arguments.vector("seq_lens", seq_lens)
    requests = lengths[3]
    offsets, table = arguments.vector("query_offsets", query_offsets), arguments.matrix("page_table", page_table)
    if offsets[3] != requests + 1 or table[6] != requests:
        Batch(query_offsets, seq_lens, page_table)  # says which was resized since the batch was made

    page_size = validate.integer("page_size", page_size, 1, MAX_LENGTH)
    back = min((validate.limit("window", window, 1) or MAX_LENGTH + 1) - 1, MAX_LENGTH)
    windowed = requests if num_decodes is None else validate.integer("num_decodes", num_decodes, 0, requests)
    shared_prefix = validate.integer("shared_prefix", shared_prefix, 0, MAX_LENGTH)
    if shared_prefix % page_size:
        raise ValueError(f"shared_prefix={shared_prefix}: round it down to a multiple of page_size={page_size}")
    if window is not None and shared_prefix:
        raise ValueError(
            f"shared_prefix={shared_prefix} is seen whole, which window={window} forbids: pass only one of them"
        )

    if out:
        indptr, indices, last_page_len, kv_lens = _views_of(PageList(*out), requests, arguments)
    else:
        # Room for the whole table, so that any later batch of this shape can refill it.
        sizes = (requests + 1, min(page_table.numel(), MAX_INDEX), requests, requests)
        indptr, indices, last_page_len, kv_lens = map(arguments.new_vector, PageList._fields, sizes)
    lists = (indptr, indices, last_page_len, kv_lens)
    return arguments.run(Pages(offsets, lengths, table, *lists, page_size, back, windowed, shared_prefix))


def _views_of(out: PageList, requests: int, arguments: Arguments) -> tuple[Vector, Vector, Vector, Vector]:
    indptr = arguments.written(arguments.vector("out.indptr", out.indptr, 0, INT32))
    indices = arguments.written(arguments.vector("out.indices", out.indices, 0, INT32))
    last_page_len = arguments.written(arguments.vector("out.last_page_len", out.last_page_len, 0, INT32))
    kv_lens = arguments.written(arguments.vector("out.kv_lens", out.kv_lens, 0, INT32))
    held = kv_lens[3]
    if held < requests:
        raise ValueError(
            f"out.kv_lens holds {held} requests but the batch has {requests}: "
            "make the first list with the largest batch, or leave out unset"
        )
    if indptr[3] != held + 1 or last_page_len[3] != held:
        validate.shape("out.indptr", out.indptr, (held + 1,), "one entry more than out.kv_lens")
        validate.shape("out.last_page_len", out.last_page_len, (held,), "the shape of out.kv_lens")
    return indptr, indices, last_page_len, kv_lens
