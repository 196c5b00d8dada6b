"""Page tables, from the slots that SGLang keeps for each position of each request.

Only the entries within a request's length are written, so a table as wide as the model's context, which a CUDA graph
needs, takes no longer than a narrow one.
"""

import torch
from torch import Tensor

from pagefold.compat import sglang as kernels

LARGEST_PAGE = kernels.FLASHMLA_CREATE_KV_BLOCK_SIZE_TRITON  # and every page size divides it


def page_table(slots: Tensor, rows: Tensor, lens: Tensor, longest: int, page_size: int) -> Tensor:
    """Request `r` has the slots `slots[rows[r], :lens[r]]`, of which there are at most `longest`."""
    requests, width = len(lens), -(-longest // page_size)
    table = slots.new_empty(requests, width)
    grid = requests, kernels.get_num_kv_index_blocks_flashmla(width, page_size)
    kernels.create_flashmla_kv_indices_triton[grid](slots, rows, lens, None, table, slots.stride(0), width, page_size)
    return table


def window_table(slots: Tensor, rows: Tensor, lens: Tensor, longest: int, page_size: int, mapping: Tensor) -> Tensor:
    """Likewise, in the pool of the windowed layers, where slot `s` is `mapping[s]`."""
    requests, device = len(lens), slots.device
    mapped, starts = slots.new_empty(requests, longest), torch.arange(0, requests * longest, longest, device=device)
    kernels.create_flashinfer_kv_indices_triton[(requests,)](
        slots, rows, lens, starts, None, mapped.view(-1), slots.stride(0), token_mapping=mapping
    )
    if page_size == 1:
        return mapped
    return page_table(mapped, torch.arange(requests, device=device), lens, longest, page_size)


def branch_table(slots: Tensor, rows: Tensor, lens: Tensor, longest: int, branches: int, levels: int) -> Tensor:
    """A row for each branch of each request's drafts, on pages of 1: the request's `lens` keys, and then its own.

    SGLang lays the branches' `levels` slots one after another, behind those keys.
    """
    own = torch.arange(branches * levels, device=slots.device)
    drafted = slots[rows[:, None], lens[:, None] + own].view(-1, levels)
    rows, lens = (each[:, None].expand(-1, branches).flatten() for each in (rows, lens))
    return page_table(slots, rows, lens, longest, 1).scatter_(1, lens[:, None].long() + own[:levels], drafted)
