"""A page table as CSR lists."""

import torch
from torch import Tensor

from pagefold import _eager, _validate
from pagefold._backends import index_dispatch
from pagefold._backends.index_interface import PageList
from pagefold._backends.interface import MAX_LENGTH
from pagefold._batch import Batch
from pagefold._mask import CAUSAL, Mask
from pagefold._overlap import require_all_separate
from pagefold._plan import step_of

_MAX_PAGES = 2**31 - 1  # `indptr` is int32


@_eager.outside_graphs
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
    _validate.instance("batch", batch, Batch)
    table, requests = batch.page_table, batch.seq_lens.shape[0]
    if table is None:
        raise ValueError("page_table is None, so there are no pages to list: give the Batch a table")
    if batch.shard is not None:
        raise ValueError(f"shard={batch.shard}: page_list lists whole requests, so pass a batch without a shard")
    page_size = _validate.integer("page_size", page_size, 1, MAX_LENGTH)
    windowed_requests = requests if num_decodes is None else _validate.integer("num_decodes", num_decodes, 0, requests)
    shared_prefix = _validate.integer("shared_prefix", shared_prefix, 0, MAX_LENGTH)
    mask = CAUSAL if window is None else Mask(window=window)
    _check_options(batch, page_size, window, shared_prefix)
    builder = index_dispatch.index_builder("batch", table.device)

    tensors = {name: value for name, value in vars(batch).items() if value is not None}
    if out is None:
        _eager.refuse_tracers("page_list", tensors)
        # Room for the whole table, so that any later batch of this shape can refill it.
        sizes = (requests + 1, min(table.numel(), _MAX_PAGES), requests, requests)
        out = PageList(*(torch.empty(size, dtype=torch.int32, device=table.device) for size in sizes))
    else:
        _check_out(out, requests, tensors)
    builder.list_pages(step_of(batch, mask), page_size, windowed_requests, shared_prefix, out)
    return out


def _check_options(batch: Batch, page_size: int, window: int | None, shared_prefix: int) -> None:
    if shared_prefix % page_size:
        raise ValueError(f"shared_prefix={shared_prefix}: round it down to a multiple of page_size={page_size}")
    if window is not None and shared_prefix:
        raise ValueError(
            f"shared_prefix={shared_prefix} is seen whole, which window={window} forbids: pass only one of them"
        )
    if window is not None and batch.spans is not None:
        raise ValueError(f"spans may reach beyond window={window}: list all pages, or use window_slots")
    if batch.first_key is not None:
        raise ValueError("first_key is given, but a page list cannot hide keys: leave it out, or use window_slots")


def _check_out(out: PageList, requests: int, inputs: dict[str, Tensor]) -> None:
    if not isinstance(out, PageList):
        raise TypeError(f"out is a {type(out).__name__}: pass an earlier result of page_list")
    parts = {f"out.{field}": part for field, part in zip(out._fields, out, strict=True)}
    device = inputs["seq_lens"].device
    for name, part in parts.items():
        _validate.tensor(name, part, (torch.int32,), ("length",))
        _validate.on_device(name, part, device, "the batch")
    held = out.kv_lens.shape[0]
    if held < requests:
        raise ValueError(
            f"out.kv_lens holds {held} requests but the batch has {requests}: "
            "make the first list with the largest batch, or leave out unset"
        )
    _validate.shape("out.indptr", out.indptr, (held + 1,), "one entry more than out.kv_lens")
    _validate.shape("out.last_page_len", out.last_page_len, (held,), "the shape of out.kv_lens")
    _eager.refuse_tracers("page_list", inputs | parts)
    require_all_separate(parts, inputs)
