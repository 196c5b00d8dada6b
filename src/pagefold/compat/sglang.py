"""SGLang's KV index kernels, under their own names and arguments. Call them as `name[grid](...)`.

`req_to_token[row, p]` is the slot of position `p`. Batch item `b`, of `grid[0]`, uses row `req_pool_indices[b]`. A
length counts tokens from the start; one of 0 or less writes nothing. Elements that no item lists keep their contents.
"""

from torch import Tensor

from pagefold import _validate
from pagefold._backends.index_interface import SegmentNames, Segments
from pagefold._backends.interface import MAX_LENGTH
from pagefold.compat._kernel import Grid, Kernel
from pagefold.indices._segments import as_rows, copy_segments

__all__ = [
    "FLASHMLA_CREATE_KV_BLOCK_SIZE_TRITON",
    "create_chunked_prefix_cache_kv_indices",
    "create_flashinfer_kv_indices_triton",
    "create_flashmla_kv_indices_triton",
    "get_num_kv_index_blocks_flashmla",
    "get_num_page_per_block_flashmla",
]

FLASHMLA_CREATE_KV_BLOCK_SIZE_TRITON = _FLASHMLA_CREATE_KV_BLOCK_SIZE = 4096  # tokens in one block of the grid

_NAMES = SegmentNames(
    table="req_to_token_ptr",
    rows="req_pool_indices_ptr",
    starts="kv_start_idx",
    lens="page_kernel_lens_ptr",
    offsets="kv_indptr",
    mapping="token_mapping",
    out="kv_indices_ptr",
)
_CHUNK_NAMES = _NAMES._replace(
    starts="chunk_start_idx_ptr", lens="chunk_seq_lens_ptr", offsets="chunk_cu_seq_lens_ptr", out="chunk_kv_indices_ptr"
)


@Kernel
def create_flashinfer_kv_indices_triton(
    grid: Grid,
    req_to_token_ptr: Tensor,
    req_pool_indices_ptr: Tensor,
    page_kernel_lens_ptr: Tensor,
    kv_indptr: Tensor,
    kv_start_idx: Tensor | None,
    kv_indices_ptr: Tensor,
    req_to_token_ptr_stride: int,
    ENTRY_PAGE_SIZE: int = 1,
    TOKEN_BLOCK_PARALLEL: bool = False,
    token_mapping: Tensor | None = None,
) -> None:
    """`kv_indices[kv_indptr[b] + j] = req_to_token[row, start[b] + j]` for `j < len[b]`.

    With `ENTRY_PAGE_SIZE` above 1 the table holds pages of that size. `token_mapping` translates each slot, and makes
    negative ones -1. `TOKEN_BLOCK_PARALLEL` changes no result: long segments are always shared among threads.
    """
    _require(_NAMES, rows=req_pool_indices_ptr, lens=page_kernel_lens_ptr, offsets=kv_indptr)
    segments = Segments(
        batch=_batch(grid),
        table=_table(req_to_token_ptr, req_to_token_ptr_stride),
        rows=req_pool_indices_ptr,
        starts=kv_start_idx,
        lens=page_kernel_lens_ptr,
        offsets=kv_indptr,
        out=kv_indices_ptr,
        expand=_validate.integer("ENTRY_PAGE_SIZE", ENTRY_PAGE_SIZE, 1, MAX_LENGTH),
        mapping=token_mapping,
    )
    copy_segments(segments, _NAMES)


@Kernel
def create_chunked_prefix_cache_kv_indices(
    grid: Grid,
    req_to_token_ptr: Tensor,
    req_pool_indices_ptr: Tensor,
    chunk_start_idx_ptr: Tensor,
    chunk_seq_lens_ptr: Tensor,
    chunk_cu_seq_lens_ptr: Tensor,
    chunk_kv_indices_ptr: Tensor,
    req_to_token_ptr_stride: int,
) -> None:
    """`chunk_kv_indices[chunk_cu_seq_lens[b] + j] = req_to_token[row, start[b] + j]` for `j < len[b]`."""
    _require(
        _CHUNK_NAMES,
        rows=req_pool_indices_ptr,
        starts=chunk_start_idx_ptr,
        lens=chunk_seq_lens_ptr,
        offsets=chunk_cu_seq_lens_ptr,
    )
    segments = Segments(
        batch=_batch(grid),
        table=_table(req_to_token_ptr, req_to_token_ptr_stride),
        rows=req_pool_indices_ptr,
        starts=chunk_start_idx_ptr,
        lens=chunk_seq_lens_ptr,
        offsets=chunk_cu_seq_lens_ptr,
        out=chunk_kv_indices_ptr,
    )
    copy_segments(segments, _CHUNK_NAMES)


@Kernel
def create_flashmla_kv_indices_triton(
    grid: Grid,
    req_to_token_ptr: Tensor,
    req_pool_indices_ptr: Tensor,
    page_kernel_lens_ptr: Tensor,
    kv_start_idx: Tensor | None,
    kv_indices_ptr: Tensor,
    req_to_token_ptr_stride: int,
    kv_indices_ptr_stride: int,
    PAGED_SIZE: int = 64,
) -> None:
    """A dense page table: `kv_indices[b, j] = req_to_token[row, start[b] + j * PAGED_SIZE] // PAGED_SIZE`.

    Only the columns that `grid[1]` covers are written: take it from `get_num_kv_index_blocks_flashmla`.
    """
    _require(_NAMES, rows=req_pool_indices_ptr, lens=page_kernel_lens_ptr)
    page_size = _validate.integer("PAGED_SIZE", PAGED_SIZE, 1)
    if _FLASHMLA_CREATE_KV_BLOCK_SIZE % page_size:
        raise ValueError(f"PAGED_SIZE={page_size}: pass a divisor of {_FLASHMLA_CREATE_KV_BLOCK_SIZE}")
    segments = Segments(
        batch=_batch(grid),
        table=_table(req_to_token_ptr, req_to_token_ptr_stride),
        rows=req_pool_indices_ptr,
        starts=kv_start_idx,
        lens=page_kernel_lens_ptr,
        offsets=None,
        out=as_rows(_NAMES.out, kv_indices_ptr, "kv_indices_ptr_stride", kv_indices_ptr_stride),
        sample=page_size,
        max_count=grid.y * get_num_page_per_block_flashmla(page_size),
    )
    copy_segments(segments, _NAMES)


def get_num_page_per_block_flashmla(page_size: int = 64) -> int:
    """The columns that one block of the grid covers."""
    return _FLASHMLA_CREATE_KV_BLOCK_SIZE // page_size


def get_num_kv_index_blocks_flashmla(kv_indices_width: int, page_size: int) -> int:
    """The blocks that cover `kv_indices_width` columns: `grid[1]` of `create_flashmla_kv_indices_triton`."""
    return -(-kv_indices_width // get_num_page_per_block_flashmla(page_size))


def _batch(grid: Grid) -> int:
    return grid.x if grid.y and grid.z else 0


def _table(req_to_token: Tensor, stride: int) -> Tensor:
    return as_rows(_NAMES.table, req_to_token, "req_to_token_ptr_stride", stride)


def _require(names: SegmentNames, **tensors: Tensor | None) -> None:
    """To `copy_segments`, None would mean that the argument is left out."""
    for field, value in tensors.items():
        if value is None:
            raise TypeError(f"{getattr(names, field)} is None: pass a torch.Tensor")
