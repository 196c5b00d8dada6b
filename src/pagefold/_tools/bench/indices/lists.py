"""Rows for `page_list`, `window_slots` and SGLang's kernels. `256x4k` is 256 requests of 4,096 tokens."""

import functools
from typing import Any

import torch
from torch import Tensor

import pagefold as pf
from pagefold._tools.bench.indices.row import SGLANG, Builder, Case, Row, integers, shuffled_table, slots_of
from pagefold.compat import sglang

_SIZES = {"8x1k": (8, 1024), "256x4k": (256, 4096), "4x128k": (4, 131072)}
_CONTEXT = 131072 + 4  # columns of SGLang's table
_FLASHMLA_PAGE = 64


def _places(counts: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """Plain torch: the offsets of lists with these counts, and each element's list and its place there."""
    offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    element = torch.arange(total, dtype=torch.int32, device=counts.device)
    owner = torch.searchsorted(offsets, element, right=True) - 1
    return offsets, owner, element - offsets[owner]


def _sglang(kernel: str, requests: int, length: int, device: torch.device) -> Case:
    table = torch.empty(requests, _CONTEXT, dtype=torch.int32, device=device)
    table[:, :length] = shuffled_table(requests, length, device)
    rows = torch.arange(requests, device=device).flip(0)
    lens, starts = integers([length] * requests, device), integers([0] * requests, device)
    offsets, columns = integers(range(0, requests * length + 1, length), device), length // _FLASHMLA_PAGE

    def plain() -> list[Tensor]:
        if kernel == "flashmla":
            return [table[rows, :length:_FLASHMLA_PAGE] // _FLASHMLA_PAGE]
        _, owner, place = _places(lens, requests * length)
        return [table[rows[owner], starts[owner] + place]]

    def bind(module: Any) -> Builder:
        out = table.new_zeros((requests, columns) if kernel == "flashmla" else (requests * length,))
        grid: tuple[int, ...] = (requests,)
        function = module.create_flashinfer_kv_indices_triton
        arguments: tuple[Any, ...] = (lens, offsets, None, out, _CONTEXT)
        if kernel == "flashmla":
            grid = (requests, module.get_num_kv_index_blocks_flashmla(columns, _FLASHMLA_PAGE))
            function, arguments = module.create_flashmla_kv_indices_triton, (lens, None, out, _CONTEXT, columns)
        elif kernel == "chunked":
            function, arguments = module.create_chunked_prefix_cache_kv_indices, (starts, lens, offsets, out, _CONTEXT)
        elif kernel == "flashinfer-2d":  # the grid that SGLang gives long speculative decodes
            grid, arguments = (requests, min(length // 8192, 512 // requests)), (*arguments, 1, True)

        def run() -> list[Tensor]:
            function[grid](table, rows, *arguments)
            return [out]

        return run

    return Case(bind(sglang), plain, bind)


def _decodes(requests: int, length: int, page_size: int, device: torch.device) -> tuple[pf.Batch, Tensor]:
    table = shuffled_table(requests, length // page_size, device)
    return pf.Batch(integers(range(requests + 1), device), integers([length] * requests, device), table), table


def _page_list(page_size: int, requests: int, length: int, device: torch.device) -> Case:
    batch, table = _decodes(requests, length, page_size, device)
    out = pf.indices.page_list(batch, page_size)

    def plain() -> list[Tensor]:
        counts = (batch.seq_lens + page_size - 1) // page_size
        offsets, owner, place = _places(counts, table.numel())
        return [offsets, table[owner, place], batch.seq_lens - (counts - 1).clamp(min=0) * page_size]

    def upstream(module: Any) -> Builder:
        """vLLM counts pages on the host, uploads the counts, and then copies the pages."""
        indptr, indices, last_page_len, _ = (torch.zeros_like(part) for part in out)
        staged = [torch.zeros(len(part), dtype=torch.int32, pin_memory=True) for part in (indptr, last_page_len)]
        seq_lens, host_indptr, host_last = (part.cpu().numpy() for part in (batch.seq_lens, *staged))

        def run() -> list[Tensor]:
            ((seq_lens + page_size - 1) // page_size).cumsum(out=host_indptr[1:])
            host_last[:] = (seq_lens - 1) % page_size + 1
            indptr.copy_(staged[0], non_blocking=True)
            module._copy_page_indices_kernel[(requests,)](indices, table, table.stride(0), indptr, BLOCK_SIZE=1024)
            return [indptr, indices, last_page_len.copy_(staged[1], non_blocking=True)]

        return run

    return Case(lambda: pf.indices.page_list(batch, page_size, out=out)[:3], plain, upstream)


def _window_slots(requests: int, length: int, device: torch.device) -> Case:
    page_size, mask = 16, pf.Mask(window=length)
    batch, table = _decodes(requests, length, page_size, device)
    owners, columns = (integers(range(count), device) for count in (requests, length))

    def plain() -> list[Tensor]:
        lens = batch.seq_lens.clamp(max=length)
        keys = torch.where(columns < lens[:, None], (batch.seq_lens - lens)[:, None] + columns, -1)
        return [slots_of(table, page_size, owners, keys), lens]

    return Case(lambda: pf.indices.window_slots(batch, mask, page_size, tokens=requests, width=length), plain)


_FROM_SGLANG, _FROM_VLLM = {"sglang": SGLANG}, {"common": "vllm.v1.attention.backends.flashinfer"}

ROWS = [
    *(
        Row(f"sglang-{kernel}-{name}", functools.partial(_sglang, kernel, *size), _FROM_SGLANG)
        for kernel in ("flashinfer", "chunked", "flashmla")
        for name, size in _SIZES.items()
    ),
    Row("sglang-flashinfer-2d-4x128k", functools.partial(_sglang, "flashinfer-2d", *_SIZES["4x128k"]), _FROM_SGLANG),
    *(Row(f"page-list-{name}", functools.partial(_page_list, 16, *size), _FROM_VLLM) for name, size in _SIZES.items()),
    *(
        Row(f"page-list-pages-of-1-{name}", functools.partial(_page_list, 1, *_SIZES[name]), _FROM_VLLM)
        for name in ("256x4k", "4x128k")
    ),
    *(Row(f"window-slots-{name}", functools.partial(_window_slots, *size), {}) for name, size in _SIZES.items()),
]
